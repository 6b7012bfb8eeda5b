"""Transcripts that a program builds, changes, or keeps for itself."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import srt
from transcripts import said, transcript_of

import wavo

TALK = transcript_of(said("The mourning train is late.", 1.0), said("Bring a coat.", 5.0, "2"))


@pytest.mark.parametrize("output_format", wavo.OUTPUT_FORMATS)
def test_a_changed_text_wins_as_it_does_from_json(output_format):
    changed = replace(TALK, segments=[replace(TALK.segments[0], text="The morning bus is late."), TALK.segments[1]])
    edited = TALK.to_dict()
    edited["segments"][0]["text"] = "The morning bus is late."
    text = wavo.format_transcript(changed, output_format)
    assert "bus" in text and "mourning" not in text and "train" not in text
    parsed = json.loads if output_format == "json" else str
    assert parsed(text) == parsed(wavo.format_transcript(wavo.read_transcript(edited), output_format))
    assert [(word.word, word.start) for word in changed.words[1:3]] == [(" morning", 1.5), (" bus", 2)]


def test_a_moved_segment_takes_its_cue_along():
    moved = replace(TALK, segments=[replace(TALK.segments[0], start=11, end=13.5)])
    assert next(srt.parse(wavo.format_transcript(moved, "srt"))).start.total_seconds() == 11


def test_segments_may_be_in_any_order():
    segments = [wavo.Segment(20, 23, "Last."), wavo.Segment(5, 8, "Second."), wavo.Segment(0, 2, "[music]")]
    transcript = wavo.Transcript(segments=segments, duration=30, language="en")
    cues = srt.parse(wavo.format_transcript(transcript, "srt"))
    assert [(cue.start.seconds, cue.end.seconds) for cue in cues] == [(0, 2), (5, 8), (20, 23)]
    assert wavo.format_transcript(transcript) == "[music]\nSecond.\nLast.\n"


@pytest.mark.parametrize("output_format", wavo.OUTPUT_FORMATS)
@pytest.mark.parametrize("change", [{"start": -0.5}, {"end": 0.5}, {"start": np.nan}, {"end": np.inf}, {"speaker": 1}])
def test_nothing_is_written_that_could_not_be_read_back(change, output_format, tmp_path):
    changed = replace(TALK, segments=[replace(TALK.segments[0], **change)])
    with pytest.raises(wavo.UsageError, match="the segment 'The mourning train"):
        wavo.write_transcript(changed, tmp_path / f"talk.{output_format}")
    assert not list(tmp_path.glob("talk*"))


def test_times_may_be_numpy_numbers():
    moved = replace(TALK, segments=[replace(TALK.segments[0], start=np.float32(11), end=np.float32(13.5))])
    (segment,) = json.loads(wavo.format_transcript(moved, "json"))["segments"]
    assert (segment["start"], segment["end"], segment["words"][0]["start"]) == (11, 13.5, 11)


def test_a_segment_needs_only_its_times_and_text():
    segments = [wavo.Segment(1, 3, "Hello there."), wavo.Segment(start=5, end=7, text="Bye.")]
    cues = srt.parse(wavo.format_transcript(wavo.Transcript(segments=segments, duration=9, language="en"), "srt"))
    assert [(cue.start.total_seconds(), cue.content) for cue in cues] == [(1, "Hello there."), (5, "Bye.")]


@pytest.mark.parametrize(
    "source", [lambda text: io.StringIO(text), lambda text: io.StringIO("\ufeff" + text), json.loads]
)
def test_a_text_file_or_a_dict_is_read_back(source):
    assert wavo.read_transcript(source(wavo.format_transcript(TALK, "json"))) == TALK


def test_anything_else_is_refused_by_name():
    with pytest.raises(wavo.UsageError, match="a path, an open file or a dict, not 5"):
        wavo.read_transcript(5)
    with pytest.raises(wavo.WavoError, match=r"'gossip' .*notices\[0\]\.kind"):
        wavo.read_transcript({"segments": [], "notices": [{"kind": "gossip", "message": "", "start": 0, "end": 0}]})
