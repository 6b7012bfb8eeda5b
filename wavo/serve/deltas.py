"""Text that only grows, as every streaming protocol wants it."""

from dataclasses import replace

import wavo


class Deltas:
    def __init__(self, language: str) -> None:
        self.language = language  # until a segment tells
        self.text = ""

    def add(self, segment: wavo.Segment) -> str:
        """Returns what it adds: its text, after a space if the language has one."""
        self.language = segment.language
        last = replace(segment, text=self.text[-1:])
        joined = wavo.Transcript(segments=[last, segment], duration=0, language=self.language).text
        self.text += (delta := joined[len(last.text) :])
        return delta
