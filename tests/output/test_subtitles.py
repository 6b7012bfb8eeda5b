"""Subtitles as a viewer meets them: where they break, and how long they stay."""

import itertools
import math
import random
import time
from dataclasses import replace

import pytest
import srt
from transcripts import said, transcript_of

from benchmarks.subtitles import dangles, report
from wavo import format_transcript
from wavo.output.breaks import break_strength
from wavo.output.live_files import TranscriptFile

NOUNS = ["harbour", "train", "keeper", "lamp", "morning", "sailors", "letter", "storm"]
SMALL_WORDS = ["the", "a", "of", "and", "which", "their", "with", "in the", "to his", "but"]


def parsed(text):
    def ms(time):
        return round(1000 * time.total_seconds())

    return [(ms(cue.start), ms(cue.end), cue.content) for cue in srt.parse(text)]


def cues_of(result, width=42, line_count=2):
    return parsed(format_transcript(result, "srt", max_line_width=width, max_line_count=line_count))


def lines_of(result, *layout):
    return [line for _, _, text in cues_of(result, *layout) for line in text.split("\n")]


def story(seed, seconds_each, sentence_count=12):
    """Sentences with pauses between them, in which a noun comes at least every third word."""
    chance, segments, clock = random.Random(seed), [], 0.0
    for _ in range(sentence_count):
        phrases = [f"{chance.choice(SMALL_WORDS)} {chance.choice(NOUNS)}" for _ in range(chance.randint(1, 12))]
        segments.append(said(" ".join(phrases) + chance.choice(".,?"), clock, seconds_each=seconds_each))
        clock = segments[-1].end + chance.choice([0, 0.1, 0.4, 0.9, 1.5, 8])
    return replace(transcript_of(*segments), duration=clock)


@pytest.mark.parametrize(("width", "line_count"), [(42, 2), (42, 1), (24, 1), (20, 2), (16, 3), (30, 4), (80, 2)])
def test_no_line_dangles_where_another_break_will_do(width, line_count):
    for seed in range(10):
        result = story(seed, seconds_each=0.45)
        lines = lines_of(result, width, line_count)
        assert " ".join(lines) == result.text and max(map(len, lines)) <= width
        assert {line.split()[-1].rstrip(".,?") for line in lines} <= set(NOUNS)


@pytest.mark.parametrize("seconds_each", [0.1, 0.2, 0.3])
def test_a_cue_runs_on_until_it_can_be_read_and_no_longer(seconds_each):
    for seed in range(10):
        result = story(seed, seconds_each)
        cues, words = cues_of(result), iter(result.words)
        next_starts = [start for start, _, _ in cues[1:]] + [round(1000 * result.duration)]
        for (start, end, text), next_start in zip(cues, next_starts, strict=True):
            *_, last_word = itertools.islice(words, len(text.split()))
            wanted = max(round(1000 * last_word.end), start + 834, start + math.ceil(1000 * len(text) / 17))
            assert end == min(wanted, next_start, start + 7000)


def test_running_on_has_limits():
    quick = said("Thirty-four characters, no longer.", seconds_each=0.25)
    assert cues_of(transcript_of(quick))[0][:2] == (0, 2000)
    assert cues_of(replace(transcript_of(quick), duration=1.5))[0][:2] == (0, 1500)
    assert cues_of(replace(transcript_of(quick), duration=1.0, partial=True))[0][:2] == (0, 2000)
    assert cues_of(replace(transcript_of(quick), duration=0.0))[0][:2] == (0, 1000)  # a segment was added by hand
    assert cues_of(transcript_of(said("x" * 200)))[0][:2] == (0, 7000)


def test_running_on_leaves_a_brief_reply_its_time():
    turns = said("Did you ever see such a dreadful storm?", 0, "1", 0.125), said("No.", 2, "2"), said("Odd.", 2.5, "1")
    assert [cue[:2] for cue in cues_of(transcript_of(*turns))] == [(0, 1666), (1666, 2500), (2500, 3383)]


def test_wide_characters_take_twice_as_long():
    result = transcript_of(said("今天的天气很好我们去公园散步吧好吗"), language="zh")
    assert cues_of(result)[0][:2] == (0, 2000)


def test_a_hesitation_does_not_leave_a_word_dangling():
    def lines(pause):
        return lines_of(transcript_of(said("We saw the"), said("old lamp.", 1.5 + pause)))

    assert lines(1.5) == ["We saw the old lamp."] and lines(3) == ["We saw the", "old lamp."]


def test_a_word_with_punctuation_does_not_dangle():
    lines = ["That is what the lamp is for,", "sailors tell their children."]
    assert lines_of(transcript_of(said(" ".join(lines), seconds_each=0.3))) == lines


@pytest.mark.parametrize("phrase", ["Mr. Hawkins", "one by one", "cleared out", "1 ,000"])
def test_a_phrase_in_the_middle_is_kept_whole(phrase):
    segment = said(f"Seven sailors quietly {phrase} yesterday evening, too", seconds_each=0.3)
    words = [replace(word, word=word.word.replace(" ,", ",")) for word in segment.words]  # as Whisper splits numbers
    segment = replace(segment, text=segment.text.replace(" ,", ","), words=words)
    assert any(phrase.replace(" ,", ",") in line for line in lines_of(transcript_of(segment)))


def test_a_sentences_first_word_stays_with_it_despite_a_pause():
    first = said("Nobody spoke a word. Then", seconds_each=0.3)
    rest = said("somebody knocked loudly twice.", first.end + 0.5, seconds_each=0.3)
    assert not any(line.endswith("Then") for line in lines_of(transcript_of(first, rest)))


@pytest.mark.parametrize(
    ("language", "is_english"), [("en", True), ("English", True), ("en-GB", True), ("de", False), ("und", False)]
)
def test_the_word_list_is_for_english_only(language, is_english):
    result = transcript_of(said("Morgen fangen wir alle an obwohl niemand Lust hat", seconds_each=0.3))
    assert lines_of(replace(result, language=language))[0].endswith(" an") != is_english


def test_segments_whose_language_is_not_given_are_not_halved_after_an_article():
    def strongest(text):
        return max(itertools.pairwise(said(text).words), key=lambda pair: break_strength(*pair))[0].word

    assert strongest("the lamp burned") == " lamp" and strongest("an obwohl niemand") == " an"


@pytest.mark.parametrize("seed", range(5))
def test_a_live_file_is_whole_at_every_moment_and_delays_no_cue(tmp_path, seed):
    result, path = story(seed, seconds_each=0.22), tmp_path / "a.srt"
    file, texts = TranscriptFile(path, False, "en", None, False), []
    for count, segment in enumerate(result.segments, 1):
        file.add([segment], segment.end, "en")
        cues = parsed(path.read_text())
        assert [cue.index for cue in srt.parse(path.read_text())] == list(range(1, len(cues) + 1))
        assert [text for _, _, text in cues[: len(texts)]] == texts
        assert cues[len(texts)][0] <= round(1000 * segment.start)
        texts = [text for _, _, text in cues]
        assert " ".join(texts).split() == transcript_of(*result.segments[:count]).text.split()
        for (start, end, text), (next_start, _, _) in itertools.pairwise(cues):
            assert start < end <= next_start and (end == next_start or 17 * (end - start) >= 1000 * len(text))
    file.close([], is_complete=True)
    assert parsed(path.read_text())[-1][1] == round(1000 * result.segments[-1].end)


def test_words_without_time_do_not_make_the_layout_slow():
    result, began = transcript_of(said("la " * 1000, seconds_each=0)), time.process_time()
    assert " ".join(lines_of(result, 42, 1000)).split() == result.text.split()
    assert time.process_time() - began < 10


def test_the_benchmark_counts_what_it_says():
    assert all(map(dangles, ["out of", "And", 'said "The'])) and not any(map(dangles, ["what for?", "bathe"]))
    cut_off = replace(transcript_of(said("Fine.", 0), said("Everybody waited for", 5, seconds_each=0.3)), duration=5.9)
    assert report([cut_off]) == "2 cues; 1 of 2 lines dangle (50.0%); 1 cues are rushed, 0 with time to spare"
    assert report([]).startswith("0 cues")


def test_a_tag_that_is_split_across_cues_stays_text():
    tag = said('see <font color="red" face="some very long face name here" size="99" and="yet more of it">big</font>')
    written = format_transcript(transcript_of(tag), "srt", max_line_width=20, max_line_count=1)
    assert written.count("-->") > 2 and "<f" not in written and "</" not in written
