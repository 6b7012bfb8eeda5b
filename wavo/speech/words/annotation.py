"""Gives stitched words their speaker. `segments.py` then begins a new segment wherever the speaker changes."""

from collections.abc import Sequence
from dataclasses import replace

from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.words.timed import TimedWord


def annotate(words: Sequence[TimedWord], latest: Hypothesis) -> list[TimedWord]:
    """Labels the words that are in no segment yet with the latest chunk's channel as their speaker."""
    return [replace(word, speaker=latest.chunk.speaker) for word in words]
