"""Transcribes recordings: keeps the scheduler supplied with pieces, and gives out their segments in order."""

from __future__ import annotations

import collections
import functools
import math
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import wavo
from wavo.audio.recording import Audio
from wavo.errors import AudioError
from wavo.notices import Notice, warn_of
from wavo.output.transcript import Segment
from wavo.runtime.batch import MAX_LANES
from wavo.speech import plans
from wavo.speech.assembly import Assembly
from wavo.speech.checkpoint import Checkpoint
from wavo.speech.cutting import Cutter
from wavo.speech.hypothesis import Hypothesis
from wavo.speech.options import Options
from wavo.speech.pieces import Piece
from wavo.speech.recognition import Plan, Recognition
from wavo.speech.recognizer import Attempt, Hearing, Recognizer
from wavo.speech.spoken import Spoken

Progress = Callable[[float, float | None], object]  # seconds done, and seconds in all if known

_RUNS_AHEAD = 2  # of the encoder, so that it never waits for a piece
_BATCHES_PENDING = 2  # finished pieces pile up behind one that is slow
NOT_YET: Any = object()  # stands in a list of recordings while the next is slow to come


class RecordingEnd(NamedTuple):
    """Follows a recording's last segment."""

    duration: float
    source: str | None
    notices: list[Notice]
    error: AudioError | None
    language: str  # of the text
    translated_from: str | None


class Job:
    """It runs on its caller's thread, and only while the caller asks for more."""

    def __init__(
        self, recognizer: Recognizer, options: Options, weights_key: str, progress: Progress | None, is_watched: bool
    ) -> None:
        """The first piece of a job that is watched runs by itself, which gives its text soonest."""
        self._recognizer, self._options, self._progress = recognizer, options, progress
        self._weights_key, self._is_first_awaited = weights_key, is_watched
        self._checkpoints: dict[Cutter, Checkpoint] = {}
        self._spoken: dict[Cutter, Spoken] = {}
        self._cutters: collections.deque[Cutter] = collections.deque()  # of the recordings not yet given out
        self._pending: collections.deque[tuple[Cutter, Recognition]] = collections.deque()
        self._held_back: list[tuple[Cutter, Piece]] = []  # the next piece, while its language is awaited
        self._assembly = Assembly(options)  # of the first of those recordings
        self._seconds_reported = 0.0
        self._is_cancelled = False

    def run(self, audios: Iterable[Audio]) -> Generator[Segment | RecordingEnd, None, None]:
        reading, is_all_read, failure = self._read(audios), False, None
        try:
            while not self._is_cancelled and (self._cutters or not is_all_read):
                self._recognizer.scheduler.require_open()
                if is_all_read or not self._has_room():
                    self._recognizer.wait()
                else:
                    try:
                        is_all_read = not next(reading, False)
                    except Exception as error:
                        if self._cutters and not self._cutters[-1].is_done:
                            raise
                        is_all_read, failure = True, error  # the list itself has failed: what it gave comes first
                yield from self._finished()
            if failure:
                raise failure
        finally:
            for _, recognition in self._pending:
                recognition.cancel()

    def cancel(self) -> None:
        """From any thread: `run` ends soon."""
        self._is_cancelled = True
        self._recognizer.wakeups.put(None)

    def _read(self, audios: Iterable[Audio]) -> Iterator[bool]:
        """Submits pieces. It pauses, giving True, after each bit of work."""
        is_first = True
        for audio in audios:
            if audio is NOT_YET:
                yield True
                continue
            cutter = Cutter(audio, self._recognizer.model, self._options)
            self._cutters.append(cutter)
            checkpoint = self._open_checkpoint(cutter)
            spoken = self._spoken[cutter] = Spoken(self._recognizer)
            for piece in cutter.pieces():
                while piece and spoken.is_awaited:
                    self._held_back = [(cutter, piece)]
                    self._recognizer.wait()
                    yield True
                self._held_back = []
                if piece:
                    # Only a first piece may be all that there is, and deserve a short recording's haste.
                    backlog = 0 if is_first else max(self._backlog(), 1)
                    plan = self._plan(piece, spoken, checkpoint.recall(piece) if checkpoint else None, is_first)
                    self._pending.append((cutter, Recognition(self._recognizer, piece, plan, backlog)))
                    is_first = False
                yield True
            yield True

    @functools.cached_property
    def _settings(self) -> int:
        """A checksum of all that decides a piece's hypotheses, besides its audio. There may be many key terms."""
        options = self._options
        return zlib.crc32(f"{wavo.__version__} {self._weights_key} {options.vad} {options.decoding}".encode())

    def _open_checkpoint(self, cutter: Cutter) -> Checkpoint | None:
        options, source = self._options, cutter.recording.source
        if options.checkpoints and source and not options.single_pass:
            self._checkpoints[cutter] = Checkpoint(options.checkpoints, source, self._settings)
        return self._checkpoints.get(cutter)

    def _plan(self, piece: Piece, spoken: Spoken, known: list[Hypothesis] | None, is_first: bool) -> Plan:
        if self._options.single_pass:
            attempt = Attempt(piece, is_single_pass=True, is_aligned=self._options.word_timestamps)
            return spoken.plan(attempt, plans.once, is_checked=False)
        attempt = Attempt(piece, hearing=Hearing() if is_first else None)
        if known:
            return spoken.plan(attempt, lambda _: plans.recalled(known), is_checked=False)
        return spoken.plan(attempt, functools.partial(plans.thoroughly, self._recognizer), is_checked=True)

    def _has_room(self) -> bool:
        if self._is_first_awaited:
            return not self._pending
        budget, frame = self._recognizer.scheduler.budget, self._recognizer.model.encoder.frame_samples
        pending = sum(self._size(recognition) for _, recognition in self._pending)
        return (
            self._backlog() < _RUNS_AHEAD * budget.encoder_frames * frame
            and pending < _BATCHES_PENDING * budget.batch_frames * frame
            and max(len(self._pending), len(self._cutters)) < _BATCHES_PENDING * MAX_LANES
        )

    def _backlog(self) -> int:
        """The samples that the encoder has yet to begin."""
        return sum(self._size(recognition) for _, recognition in self._pending if not recognition.share_done)

    def _size(self, recognition: Recognition) -> int:
        """In samples, with any padding of the encoder's own."""
        encoder = self._recognizer.model.encoder
        return encoder.frames(len(recognition.piece.samples)) * encoder.frame_samples

    def _finished(self) -> Iterator[Segment | RecordingEnd]:
        for _, recognition in self._pending:
            recognition.advance()
        while self._cutters and not self._is_cancelled:
            cutter = self._cutters[0]
            while self._pending and self._pending[0][0] is cutter:
                hypotheses = self._pending[0][1].poll()
                if hypotheses is None:
                    break
                piece = self._pending.popleft()[1].piece
                if checkpoint := self._checkpoints.get(cutter):
                    checkpoint.add(piece, hypotheses)
                self._is_first_awaited = False
                self._report_progress(cutter)
                for hypothesis in hypotheses:
                    self._assembly.add(hypothesis, cutter.recording.notices)
                    if not self._options.single_pass:
                        self._spoken[cutter].add(hypothesis)
                yield from self._in_order(cutter)
            yield from self._in_order(cutter)
            if not cutter.is_done or (self._pending and self._pending[0][0] is cutter):
                self._report_progress(cutter)
                return
            yield from self._assembly.finish()
            yield self._ended(self._cutters.popleft())
            if checkpoint := self._checkpoints.pop(cutter, None):  # only now has the caller saved the transcript
                checkpoint.remove()

    def _in_order(self, cutter: Cutter) -> Iterator[Segment]:
        starts = [recognition.piece.start for owner, recognition in self._pending if owner is cutter]
        starts += [piece.start for owner, piece in self._held_back if owner is cutter]
        return self._assembly.take(unread_from=min([math.inf if cutter.is_done else cutter.seconds_cut, *starts]))

    def _ended(self, cutter: Cutter) -> RecordingEnd:
        if self._progress and not cutter.error:
            seconds = max(cutter.seconds_cut - self._options.start, 0.0)
            self._progress(seconds, seconds)
        spoken = self._spoken.pop(cutter)
        notices = cutter.notices(self._assembly.speakers) + spoken.notices()
        self._assembly, self._seconds_reported = Assembly(self._options), 0.0
        warn_of(notices, cutter.recording.name)
        original = spoken.language if self._options.decoding.translates else None
        source = cutter.recording.source
        return RecordingEnd(cutter.seconds_cut, source, notices, cutter.error, spoken.written, original)

    def _report_progress(self, cutter: Cutter) -> None:
        """Pieces that are under way count in part, so that it moves while a batch fills."""
        if not self._progress:
            return
        own = [recognition for owner, recognition in self._pending if owner is cutter]
        unfinished = sum((1 - recognition.share_done) * recognition.piece.seconds for recognition in own)
        done = cutter.seconds_cut - unfinished - self._options.start
        if done > self._seconds_reported:
            self._seconds_reported = done
            stated = cutter.recording.seconds
            self._progress(done, max(stated - self._options.start, done) if stated else None)
