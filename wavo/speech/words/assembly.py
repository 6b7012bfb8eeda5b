"""Makes one recording's segments out of its hypotheses, and yields them in order of time."""

import math
from collections.abc import Iterator
from dataclasses import replace

from wavo.notices import Notices
from wavo.output.segment import Segment
from wavo.speech.options import Options
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.speakers.labelling import with_speakers
from wavo.speech.speakers.voices import Windows
from wavo.speech.words import segments
from wavo.speech.words.stitching import stitch
from wavo.speech.words.timed import TimedWord, in_sequence


class _Channel:
    """Takes one channel's words through stitching, and into sentences."""

    def __init__(self, keeps_words: bool) -> None:
        self._keeps_words = keeps_words
        self.given_words: list[TimedWord] = []  # of the segments that have been returned, if they are kept
        self._words: list[TimedWord] = []  # held back, since the next chunk may change their sentences
        self._decoded_until = 0.0  # the latest end of any chunk so far, in seconds
        self._last_word: TimedWord | None = None  # of the segments that have been returned

    @property
    def held_from(self) -> float:
        """The start of the first word that is in no segment yet."""
        return self._words[0].start if self._words else math.inf

    def add(self, hypothesis: Hypothesis) -> list[Segment]:
        """Returns the segments that no later chunk can change."""
        chunk = hypothesis.chunk
        stitched = stitch(self._words, hypothesis.words, chunk.start, self._decoded_until)
        self._words = [replace(word, speaker=chunk.speaker) for word in stitched]
        self._decoded_until = max(self._decoded_until, chunk.end)
        if hypothesis.truncated and not hypothesis.words:  # an empty segment marks the gap
            before = self.finish()
            start = min(max(chunk.start, self._last_word.end if self._last_word else 0.0), chunk.own_end)
            return [*before, replace(segments.whole(hypothesis), start=start, end=chunk.own_end)]
        is_continued = chunk.overlap or chunk.end < self._decoded_until  # whether another chunk covers its end
        return self._take_sentences(chunk.own_end if is_continued else math.inf)

    def finish(self) -> list[Segment]:
        return self._take_sentences(math.inf)

    def _take_sentences(self, until: float) -> list[Segment]:
        """Removes and returns the sentences that begin before `until`, less the last of them; at infinity, all."""
        last = self._last_word
        words = in_sequence([last, *self._words])[1:] if last else self._words  # none may begin before `last` ends
        words = segments.with_capitals(words, last.text if last else None)
        sentences = list(segments.sentences(words))
        if until < math.inf:  # the last sentence is held back, since the next chunk may go on with it
            sentences = [sentence for sentence in sentences if sentence[0].start < until][:-1]
        count = sum(map(len, sentences))
        if self._keeps_words:
            self.given_words += words[:count]
        self._words = words[count:]
        self._last_word = words[count - 1] if count else last
        return list(map(segments.of_words, sentences))


class Assembly:
    """Collects the segments of all of a recording's channels, and merges them by time."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._channels: dict[str | None, _Channel] = {}
        self._held: list[Segment] = []  # they wait until no other channel can still give an earlier one
        self._gaps: list[Segment] = []  # those without words that have been yielded
        self.speakers: set[str | None] = set()  # of the segments that have been yielded

    def add(self, hypothesis: Hypothesis, notices: Notices) -> None:
        hypothesis.note_losses(notices)
        if self._options.single_pass:
            self._held += [segments.whole(hypothesis)] if hypothesis.tokens else []
            return
        channel = self._channels.setdefault(hypothesis.chunk.speaker, _Channel(self._options.finds_speakers))
        self._held += channel.add(hypothesis)

    def take(self, pending_from: float) -> Iterator[Segment]:
        """Yields the segments that nothing can now precede. No chunk still to come begins before `pending_from`."""
        horizon = math.inf
        if self._options.split_channels:
            self._held.sort(key=lambda segment: (segment.start, int(segment.speaker or 0)))
            horizon = min([pending_from, *(channel.held_from for channel in self._channels.values())])
        while self._held and self._held[0].start < horizon:
            segment = self._held.pop(0)
            self.speakers.add(segment.speaker)
            self._gaps += [] if segment.words else [segment]
            yield self._as_asked(segment)

    def finish(self) -> Iterator[Segment]:
        for channel in self._channels.values():
            self._held += channel.finish()
        return self.take(math.inf)

    def with_speakers(self, windows: Windows) -> list[Segment]:
        """All the segments again, each with one speaker. That is known only once the whole recording is heard."""
        words = [word for channel in self._channels.values() for word in channel.given_words]
        labelled = segments.sentences(with_speakers(words, windows, self._options.speaker_count))
        spoken = map(self._as_asked, map(segments.of_words, labelled))
        return sorted([*spoken, *self._gaps], key=lambda segment: segment.start)

    def _as_asked(self, segment: Segment) -> Segment:
        return segment if self._options.word_timestamps else replace(segment, words=[])
