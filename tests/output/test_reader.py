"""Saved transcripts, as programs write them and as people correct them."""

import io
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transcripts import said, transcript_of

from wavo import OUTPUT_FORMATS, Notice, WavoError, WavoWarning, Word, format_transcript, read_transcript

pytestmark = pytest.mark.filterwarnings("error::wavo.WavoWarning")

TALK = transcript_of(said("The mourning train is late.", 1), said("Bring a café au lait.", 5))


def read(content):
    return read_transcript(io.BytesIO(content if isinstance(content, bytes) else json.dumps(content).encode()))


def corrected(transcript=TALK, **changes):
    """The first segment, after an edit of it in the JSON."""
    content = transcript.to_dict()
    content["segments"][0] |= changes
    return read(content).segments[0]


def timed(segment):
    return [(word.word.strip(), word.start, word.end) for word in segment.words]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_all_comes_back_however_an_editor_saves_it(tmp_path, encoding):
    notice = Notice(kind="track", message="track 2 was read", start=0.0, end=60.0)
    segments = [replace(segment, speaker="2", no_speech_prob=0.25, truncated=True) for segment in TALK.segments]
    result = transcript_of(*segments, notices=[notice], source="talk.mkv", partial=True)
    text = json.dumps(result.to_dict(), indent="\t", ensure_ascii=False, sort_keys=True)
    (tmp_path / "a.json").write_text(text, encoding, newline="\r\n")
    assert read_transcript(tmp_path / "a.json") == result and read_transcript(tmp_path / "a.json").source == "talk.mkv"


@pytest.mark.parametrize("single_pass", [False, True])
def test_an_uncorrected_transcript_renders_as_it_did(tiny, speech, single_pass):
    result = tiny.transcribe(speech, word_timestamps=True, single_pass=single_pass)
    again = read(format_transcript(result, "json").encode())
    for name in OUTPUT_FORMATS:
        assert format_transcript(again, name) == format_transcript(result, name)


def test_the_first_releases_json_and_whispers():
    released = b"""{"language": "en", "segments": [
{"id": 0, "start": 0.5, "end": 2.0, "text": " Hello.", "tokens": [7], "avg_logprob": -0.1, "truncated": false}
], "duration": 3.0, "text": "Hello."}"""
    assert format_transcript(read(released), "tsv") == "start\tend\ttext\n500\t2000\tHello.\n"
    whispers = """{"text": "今日は晴れ", "segments": [{"id": 0, "seek": 0, "start": 0, "end": 2, "text": "今日は晴れ",
    "tokens": [50364, 1], "temperature": 0.2, "avg_logprob": NaN, "compression_ratio": 1.3, "no_speech_prob": 0.5,
    "words": [{"word": "今日は", "start": 0, "end": 1.5, "probability": 0.9},
    {"word": "晴れ", "start": 1.5, "end": 2, "probability": 0.8}]}], "language": "Japanese"}"""
    result = read(whispers.encode())
    assert (result.language, result.duration, result.words[1]) == ("ja", 2, Word("晴れ", 1.5, 2, 0.8))
    assert "NaN" not in format_transcript(result, "json")
    assert timed(corrected(result, text="今日も雨")) == [("今", 0, 0.5), ("日", 0.5, 1), ("も", 1, 1.5), ("雨", 1.5, 2)]


def test_corrected_text_wins_and_unchanged_words_keep_their_times():
    fixed = corrected(text="the morning train, is late")
    assert timed(fixed) == [("the", 1, 1.5), ("morning", 1.5, 2), ("train,", 2, 2.5), ("is", 2.5, 3), ("late", 3, 3.5)]
    assert [word.probability for word in fixed.words] == [0.5, 1, 0.5, 0.5, 0.5] and fixed.tokens == []
    assert timed(corrected(text="The more ning train")) == [
        ("The", 1, 1.5),
        ("more", 1.5, 1.75),
        ("ning", 1.75, 2),
        ("train", 2, 2.5),
    ]
    assert timed(corrected(text="is late. Sorry.", end=4.5)) == [
        ("is", 2.5, 3),
        ("late.", 3, 3.5),
        ("Sorry.", 3.5, 4.5),
    ]
    crowded = corrected(text="The mourning train is late. " + "So we wait and wait. " * 5)
    assert min(word.end - word.start for word in crowded.words) > 0.03


def test_what_other_tools_leave_in_a_segment():
    fixed = corrected(text="The\nmourning\x00train is\tlate.", tokens=[5.0])
    assert fixed == TALK.segments[0] and type(fixed.tokens[0]) is int


def test_words_follow_a_retimed_segment():
    assert [word.start for word in corrected(start=2, end=4.5).words] == [2, 2.5, 3, 3.5, 4]
    assert [word.start for word in corrected(end=2.25).words] == [1, 1.25, 1.5, 1.75, 2]
    assert timed(corrected(text="The morning train is late.", start=2, end=4.5))[1] == ("morning", 2.5, 3)
    assert timed(corrected(text="is late.", start=2.5)) == [("is", 2.5, 3), ("late.", 3, 3.5)]  # half of a split


@given(
    st.text("The mourning is late.,-\n日", max_size=60), st.floats(0, 4), st.floats(0, 1), st.sampled_from(["en", "zh"])
)
def test_any_correction_gives_words_that_spell_it_in_order_inside_the_segment(text, start, seconds, language):
    start, end = round(start, 3), round(start + seconds, 3)
    segment = corrected(replace(TALK, language=language), text=text, start=start, end=end)
    assert "".join(word.word for word in segment.words).split() == text.split()
    times = [start, *(time for word in segment.words for time in (word.start, word.end)), end]
    assert times == sorted(times)


def test_segments_deleted_added_and_emptied():
    content = transcript_of(*TALK.segments, said("Um.", 9)).to_dict()
    content["segments"] = [*content["segments"][1:], {"start": 0, "end": 1, "text": "Hello.", "speaker": 3}]
    content["segments"][1]["text"] = ""
    result = read(content)
    assert format_transcript(result) == "Speaker 3: Hello.\nBring a café au lait.\n"
    assert format_transcript(result, "srt").count("-->") == 2


@pytest.mark.parametrize("has_words", [True, False])
def test_an_edit_of_the_whole_text_alone_is_warned_of(has_words):
    result = TALK if has_words else transcript_of(*(replace(segment, words=[]) for segment in TALK.segments))
    assert corrected(result, text="The morning train is late.").text == "The morning train is late."  # in silence
    for text, near in [(result.text.replace("café", "tea"), "tea au"), (result.text[:-6], "café au")]:
        with pytest.warns(WavoWarning, match=f'top-level "text" differs .*{near}.*only the segments are used'):
            assert read(result.to_dict() | {"text": text}) == result


def test_one_speaker_overlapping_themselves_is_warned_of():
    with pytest.warns(WavoWarning, match="the segment at 5.0 s begins before"):
        corrected(end=7)
    assert corrected(end=7, speaker="1").end == 7


def segment(fields):
    return b'{"segments": [{"start": 0, "end": 1, "text": "a"}, {%s}]}' % fields


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1, column 1: not valid JSON"),
        (b'{"segments": [\n{"text": "say "no""}]}', "line 2, column 16: not valid JSON"),
        (b'{\n"text": "caf\xe9"}', "line 2: not UTF-8"),
        (b"[" * 100_000, "recursion"),
        (b"[1]", "Expected `object`, got `array`"),
        (b'{"text": "a"}', "missing required field `segments`"),
        (b'{"segments": ["a"]}', r"Expected `object`, got `str` .*segments\[0\]"),
        (segment(b'"start": 0, "end": 1'), r"missing required field `text` .*segments\[1\]"),
        (segment(b'"start": "0:01", "end": 1'), r"Expected `float`, got `str` .*segments\[1\].start"),
        (segment(b'"start": 2, "end": 1, "text": ""'), r"end is 1.0, which is before the start.*segments\[1\]"),
        (segment(b'"start": -1, "end": 1'), r">= 0.0 .*segments\[1\].start"),
        (segment(b'"start": 0, "end": NaN'), r">= 0.0 .*segments\[1\].end"),
        (segment(b'"start": 0, "end": 1, "text": "a", "words": [{"word": "a"}]'), r"field `start` .*words\[0\]"),
        (segment(b'"start": 0, "end": 1, "text": "a", "tokens": ["a"]'), r"got `str` .*tokens\[0\]"),
        (segment(b'"start": 0, "end": 1, "text": "a", "text": "b"'), "\"text\" twice, the second time as 'b'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(WavoError, match=rf"a\.json: .*{message}"):
        read_transcript(tmp_path / "a.json")


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "film.mp4").open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(WavoError, match="at most 100 MB"):
        read_transcript(tmp_path / "film.mp4")


def test_a_correction_among_many_alike_words_keeps_the_others_times():
    alike = said("no no yes " * 10_000)
    fixed = corrected(transcript_of(alike), text="no yes " * 10_000)
    assert [word.start for word in fixed.words if word.word == " yes"][:1000] == [1 + 1.5 * at for at in range(1000)]


def test_millions_of_empty_segments_are_refused_before_they_are_parsed():
    with pytest.raises(WavoError, match="at most 2,000,000 objects"):
        read(b'{"segments": [' + b"{}," * 3_000_000 + b"{}]}")
