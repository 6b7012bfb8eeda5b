"""Output formats, read back by other people's parsers; and cues in other scripts."""

import csv
import html
import io
import itertools
import json
import unicodedata

import pytest
import srt
import webvtt
from hypothesis import given
from hypothesis import strategies as st

from wavo import OutputError, Segment, Transcript, UsageError, Word, format_transcript, write_transcript
from wavo.output.breaks import ends_sentence


def transcript(words, language="en", timed=True):
    text = "".join(word.word for word in words).strip()
    fields = {"start": words[0].start, "end": words[-1].end, "text": text, "tokens": [5], "avg_logprob": -0.5}
    segment = Segment(**fields, truncated=False, words=words if timed else [])
    return Transcript(segments=[segment], duration=words[-1].end, language=language)


def evenly(texts, seconds=0.3, start=0.0):
    return [Word(text, start + index * seconds, start + (index + 1) * seconds, 1.0) for index, text in enumerate(texts)]


def spoken(text, **timing):
    return evenly([" " + word for word in text.split(" ")], **timing)


def srt_cues(result, **layout):
    cues = list(srt.parse(format_transcript(result, "srt", **layout)))
    assert [cue.index for cue in cues] == list(range(1, len(cues) + 1))
    return [(cue.start.total_seconds(), cue.end.total_seconds(), cue.content) for cue in cues]


def vtt_cues(result, **layout):
    def seconds(time):
        return round(sum(float(part) * unit for part, unit in zip(time.split(":"), (3600, 60, 1), strict=True)), 3)

    cues = webvtt.from_string(format_transcript(result, "vtt", **layout))
    return [(seconds(cue.start), seconds(cue.end), html.unescape(cue.text)) for cue in cues]


@st.composite
def timed_words(draw):
    words, clock = [], 0.0
    for _ in range(draw(st.integers(1, 40))):
        start = clock + draw(st.sampled_from([0, 0, 0, 0.05, 0.4, 1.2, 3600]))
        clock = start + draw(st.sampled_from([0, 0.02, 0.2, 0.5, 1.0, 9.0]))
        words.append(Word(" " + draw(st.text("abé12.,?&", min_size=1, max_size=14)), start, clock, 1.0))
    return words


@given(timed_words(), st.integers(5, 60), st.integers(1, 3), st.booleans())
def test_cues_never_overlap_are_never_empty_and_lose_no_word(words, width, line_count, timed):
    result, layout = transcript(words, timed=timed), {"max_line_width": width, "max_line_count": line_count}
    cues = srt_cues(result, **layout)
    assert cues == vtt_cues(result, **layout)
    assert " ".join(text for _, _, text in cues).split() == result.text.split()
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(cues))
    for start, end, text in cues:
        lines = text.split("\n")
        assert 0 < end - start <= 7.0001 and all(lines) and len(lines) <= line_count
        assert all(len(line) <= width or " " not in line for line in lines)


def test_cues_follow_the_broadcast_rules():
    first = spoken("We waited by the river for a very long time, and then the morning train came in at last.")
    cues = srt_cues(transcript([*first, *spoken("Yes.", start=20.0), *spoken("It was cold, so we left.", start=21.5)]))
    assert [text for _, _, text in cues] == [
        "We waited by the river\nfor a very long time,",
        "and then the morning\ntrain came in at last.",
        "Yes.",
        "It was cold, so we left.",
    ]
    assert [cue[:2] for cue in cues] == [(0, 3), (3, 5.7), (20, 20.834), (21.5, 23.3)]


def test_times_are_rounded_before_they_are_split():
    assert "01:00:00,000 --> 01:00:02,000" in format_transcript(transcript([Word(" a", 3599.9996, 3602.0, 1)]), "srt")


def test_text_stays_text_in_every_format():
    result = transcript(spoken('a --> b <i>c</i> 1<2 & d\te "f" {\\an8}', seconds=0.1))
    flat = result.text.replace("\t", " ")
    assert [text for _, _, text in vtt_cues(result)] == [flat]
    ((_, _, content),) = srt_cues(result, max_line_width=60)
    assert content.replace("\u2060", "") == flat and "-->" not in content and "<i>" not in content
    rows = list(csv.reader(io.StringIO(format_transcript(result, "tsv")), delimiter="\t", quoting=csv.QUOTE_NONE))
    assert rows == [["start", "end", "text"], ["0", "900", flat]]
    assert json.loads(format_transcript(result, "json"))["text"] == result.text
    assert format_transcript(result) == flat + "\n"


def test_json_has_whispers_shape(tiny, speech):
    result = tiny.transcribe(speech, word_timestamps=True)
    content = json.loads(format_transcript(result, "json"))
    assert (content["text"], content["language"]) == (result.text, "en")
    assert "".join(segment["text"] for segment in content["segments"]).strip() == content["text"]
    for index, segment in enumerate(content["segments"]):
        assert {"start", "end", "text", "tokens", "avg_logprob"} < segment.keys() and segment["id"] == index
        assert "".join(word["word"] for word in segment["words"]) == segment["text"]
        assert all(word.keys() == {"word", "start", "end", "probability"} for word in segment["words"])


def test_an_empty_transcript_is_valid_in_every_format():
    empty = Transcript(segments=[], duration=1.0, language="en")
    assert srt_cues(empty) == vtt_cues(empty) == json.loads(format_transcript(empty, "json"))["segments"] == []


def test_files_are_whole_or_untouched(tmp_path, monkeypatch):
    result, path = transcript(spoken("café")), tmp_path / "new" / "A.TXT"
    write_transcript(result, path)
    assert path.read_bytes() == "café\n".encode()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OutputError, match=r"A\.TXT: cannot write: No space"):
        write_transcript(transcript(spoken("other")), path)
    assert [file.read_text("utf-8") for file in path.parent.iterdir()] == ["café\n"]
    with pytest.raises(UsageError, match="extension"):
        write_transcript(result, tmp_path / "a.doc")
    with pytest.raises(UsageError, match="max_line_width"):
        format_transcript(result, "srt", max_line_width=0)


def test_sentence_ends():
    assert all(map(ends_sentence, [" river.", ' go!"', " I.", "。", " 1999."]))
    assert not any(map(ends_sentence, [" Mr.", " J.", " U.S.", " so,", " e.g."]))


# With a bar between words.
SENTENCES = {
    "zh": "今|天|的|天|气|很|好，|我|们|去|公|园|散|步|吧。|他|用|iPhone|拍|了|12|张|照|片，|鳞|片|闪|闪|发|光。",
    "ja": "「今|日|は|天|気|が|い|い」|と|彼|は|言っ|た。|薔|薇|の|ショー|を|見|に|行|き|ま|しょ|う。",
    "ko": " 오늘은| 날씨가| 좋습니다.| 우리| 함께| 공원에| 산책하러| 갈까요?",
    "ar": " الطقس| جميل| اليوم،| هل| نذهب| إلى| الحديقة| معًا؟",
}


@pytest.mark.parametrize("language", SENTENCES)
def test_other_scripts_as_text_and_subtitles(language):
    words = SENTENCES[language].split("|")
    sentence = "".join(words).strip()
    for timed in (True, False):
        result = transcript(evenly(words), language, timed)
        lines = [line for _, _, text in srt_cues(result, max_line_width=16) for line in text.split("\n")]
        if language == "ar":  # each line is embedded as right-to-left
            assert all(line[0] + line[-1] == "\u202b\u202c" for line in lines)
            lines = [line[1:-1] for line in lines]
        assert ("" if language in ("zh", "ja") else " ").join(lines) == sentence
        assert max(sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in line) for line in lines) <= 16
        assert not any(line[0] in "，。」" for line in lines)
    twice = Transcript(segments=result.segments * 2, duration=1, language=language)
    assert twice.text == sentence + ("" if language in ("zh", "ja") else " ") + sentence
