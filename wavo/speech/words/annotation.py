"""Gives stitched words their language and their speaker. No segment then mixes two of either."""

from collections.abc import Sequence
from dataclasses import replace

from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.words.timed import TimedWord


def annotate(words: Sequence[TimedWord], latest: Hypothesis) -> list[TimedWord]:
    """Labels the words that are in no segment yet with the latest chunk's language, and its channel as the speaker."""
    return [replace(word, language=latest.language, speaker=latest.chunk.speaker) for word in words]
