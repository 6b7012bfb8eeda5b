"""Transcribes recordings: keeps the scheduler supplied with chunks, and yields their segments in order."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import wavo
from wavo.audio.recording import Audio
from wavo.engine.runners.overlapped import MAX_SEQUENCES
from wavo.errors import AudioError
from wavo.notices import Notice, NoticeKind, warn_of
from wavo.output.segment import Segment
from wavo.speech.checkpoint import Checkpoint
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.chunking.read_ahead import RUNS_AHEAD, ReadAhead
from wavo.speech.chunking.reader import NOT_YET, ChunkReader
from wavo.speech.options import Options
from wavo.speech.pace import Pace
from wavo.speech.recognize import plans
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.language import LanguageId
from wavo.speech.recognize.questions import Attempt, EncoderCache, Plan
from wavo.speech.recognize.recognizer import Recognition, Recognizer
from wavo.speech.speakers.voices import SpeakerModel, Voices
from wavo.speech.words.assembly import Assembly

Progress = Callable[[float, float | None], object]  # seconds done, and seconds in all if known

_MOST_UNEMBEDDED_SECONDS = 300  # of audio that waits for the speaker model
_BATCHES_PENDING = 2  # batches' worth of chunks that may be in hand; finished ones pile up behind a slow one


class RecordingEnd(NamedTuple):
    """Follows a recording's last segment."""

    duration: float
    source: str | None  # the file's path, if it has one
    notices: list[Notice]
    error: AudioError | None
    language: str  # of the text, in case no segment tells
    translated_from: str | None
    labelled: list[Segment] | None  # if speakers were to be found: all the segments again, now with them


@dataclass(eq=False)
class _ActiveRecording:
    """A recording whose transcript is not complete yet."""

    chunk_reader: ChunkReader
    language_id: LanguageId
    assembly: Assembly
    checkpoint: Checkpoint | None
    voices: Voices | None
    pending: collections.deque[Recognition] = field(default_factory=collections.deque)
    seconds_cut: float = 0.0  # all before this has been submitted, or dropped
    seconds_reported: float = 0.0
    is_cut: bool = False  # all its chunks have been submitted


class Job:
    """One call's transcription of recordings. It advances on the caller's thread, only as results are asked for."""

    def __init__(
        self,
        recognizer: Recognizer,
        speaker_model: SpeakerModel | None,
        options: Options,
        progress: Progress | None,
        is_watched: bool,
    ) -> None:
        """If `is_watched`, the caller shows segments early, so batches are kept small enough to end every moment."""
        self._recognizer = recognizer
        self._speaker_model = speaker_model
        self.options = options
        self._progress = progress
        self._pace = Pace() if is_watched else None
        self._recordings: collections.deque[_ActiveRecording] = collections.deque()
        self._pending: dict[Recognition, int] = {}  # the chunks of all recordings, with their encoder frames
        self._has_submitted = False
        self._is_cancelled = False

    def run(self, audios: Iterable[Audio], may_be_slow: bool = False) -> Generator[Segment | RecordingEnd, None, None]:
        """Yields each recording's segments, then its end. If `may_be_slow`, `audios` is iterated on another thread."""
        try:
            with contextlib.closing(ReadAhead(audios, self._recognizer, self.options, may_be_slow)) as readers:
                while not self._is_cancelled and (self._recordings or not readers.are_done):
                    self._recognizer.scheduler.require_open()
                    if not self._supply(readers):
                        self._wait()
                    yield from self._finished()
            if readers.failure:  # raised last, so that the recordings listed before it are transcribed
                raise readers.failure
        finally:
            for recognition in self._pending:
                recognition.cancel()
            for voices in self._voices():
                voices.cancel()

    def cancel(self) -> None:
        """Makes `run` end soon. Any thread may call it."""
        self._is_cancelled = True
        self._recognizer.wakeups.put(None)

    def _wait(self) -> None:
        """Waits until a request has news. With a progress callback it waits only a moment, since progress moves on."""
        while not (self._recognizer.wait() or self._progress):
            pass

    def _supply(self, readers: ReadAhead) -> bool:
        """Submits the chunks that are ready, as far as there is room. Returns whether to go on without waiting."""
        has_worked = False
        while self._has_room() and (reader := readers.first()):
            if not self._recordings or self._recordings[-1].is_cut:
                self._recordings.append(self._begin(reader.chunk_reader))
            recording = self._recordings[-1]
            cut = next(reader.cuts, None)
            if cut is None:  # the recording's end
                recording.is_cut = True
                readers.finish_first()
            elif cut is not NOT_YET:
                recording.seconds_cut = cut.seconds
                if cut.chunk:
                    self._submit(recording, cut.chunk)
                else:  # only silence was passed; report it now, since much more of it may follow
                    self._report_progress(self._recordings[0])
            if cut is None or not reader.is_on_thread:  # yield results before waiting for more input
                return True
            if cut is NOT_YET:
                break
            has_worked = True
        return has_worked or (readers.are_done and not self._recordings)

    def _begin(self, chunk_reader: ChunkReader) -> _ActiveRecording:
        options = self.options
        source = chunk_reader.recording.source
        checkpoint = None
        if options.checkpoints and source and not options.single_pass:
            checkpoint = Checkpoint(options.checkpoints, source, self._settings)
        voices = Voices(self._speaker_model, self._recognizer.wakeups) if self._speaker_model else None
        return _ActiveRecording(chunk_reader, LanguageId(self._recognizer), Assembly(options), checkpoint, voices)

    def _voices(self) -> list[Voices]:
        return [recording.voices for recording in self._recordings if recording.voices] if self._speaker_model else []

    @functools.cached_property
    def _settings(self) -> int:
        """A checksum of all that decides a chunk's hypotheses, besides its audio. Cached: key terms may be many."""
        options = self.options
        return zlib.crc32(
            f"{wavo.__version__} {self._recognizer.weights_key} {options.vad} {options.decoding}".encode()
        )

    def _submit(self, recording: _ActiveRecording, chunk: Chunk) -> None:
        # A request queues behind its job's waiting samples. 0 marks the first, which may be a whole short clip.
        encoder = self._recognizer.model.encoder
        backlog = max(self._backlog() * encoder.frame_samples, 1) if self._has_submitted else 0
        recognition = Recognition(self._recognizer, chunk, self._plan(recording, chunk), backlog)
        self._pending[recognition] = self._recognizer.frames(len(chunk.samples))
        recording.pending.append(recognition)
        if self._pace:
            self._pace.begin(recognition)
        if recording.voices:
            recording.voices.add(chunk)
        self._has_submitted = True

    def _plan(self, recording: _ActiveRecording, chunk: Chunk) -> Plan:
        language_id = recording.language_id
        if self.options.single_pass:
            attempt = Attempt(chunk, is_single_pass=True, is_aligned=self.options.word_timestamps)
            return language_id.plan_in_one_language(attempt, plans.decode_once)
        if recording.checkpoint and (saved := recording.checkpoint.recall(chunk)):
            language_id.resume(chunk, saved[-1].spoken)
            return plans.from_checkpoint(saved)
        # The first chunk may be a short clip that somebody waits for, so it alone keeps its encoded audio for retries.
        encoder_cache = None if self._has_submitted else EncoderCache()
        attempt = Attempt(chunk, language_id.first_choice, encoder_cache=encoder_cache)
        return language_id.plan(attempt, functools.partial(plans.decode_with_fallback, self._recognizer))

    def _has_room(self) -> bool:
        if self._pace and not self._pace.has_room:
            return False
        budget = self._recognizer.scheduler.budget
        return (
            max(len(self._pending), len(self._recordings)) < _BATCHES_PENDING * MAX_SEQUENCES
            and sum(self._pending.values()) < _BATCHES_PENDING * budget.batch_frames
            and sum(voices.pending_seconds() for voices in self._voices()) < _MOST_UNEMBEDDED_SECONDS
            and self._backlog() < RUNS_AHEAD * self._recognizer.run_frames
        )

    def _backlog(self) -> int:
        """The frames that the encoder has yet to begin."""
        return sum(frames for recognition, frames in self._pending.items() if recognition.is_waiting)

    def _finished(self) -> Iterator[Segment | RecordingEnd]:
        for recognition in self._pending:
            recognition.advance()
        while self._recordings and not self._is_cancelled:
            recording = self._recordings[0]
            while recording.pending and (hypotheses := recording.pending[0].poll()) is not None:
                self._take_first(recording, hypotheses)
                yield from self._ready_segments(recording)
            # Even with no chunk finished, cutting may have passed more silence, which frees split channels' segments.
            yield from self._ready_segments(recording)
            if recording.pending or not recording.is_cut or (recording.voices and recording.voices.pending_seconds()):
                self._report_progress(recording)
                return
            yield from recording.assembly.finish()
            yield self._ended(self._recordings.popleft())
            if recording.checkpoint:  # only now has the caller saved the transcript
                recording.checkpoint.remove()

    def _take_first(self, recording: _ActiveRecording, hypotheses: list[Hypothesis]) -> None:
        recognition = recording.pending.popleft()
        del self._pending[recognition]
        if recording.checkpoint:
            recording.checkpoint.add(recognition.chunk, hypotheses)
        if self._pace:
            self._pace.finish(recognition)
        self._report_progress(recording)
        for hypothesis in hypotheses:
            recording.assembly.add(hypothesis, recording.chunk_reader.recording.notices)
            recording.language_id.add(hypothesis)

    def _ready_segments(self, recording: _ActiveRecording) -> Iterator[Segment]:
        starts = (recognition.chunk.start for recognition in recording.pending)
        uncut_from = math.inf if recording.is_cut else recording.seconds_cut
        return recording.assembly.take(pending_from=min([uncut_from, *starts]))

    def _ended(self, recording: _ActiveRecording) -> RecordingEnd:
        chunk_reader = recording.chunk_reader
        language_id = recording.language_id
        if self._progress and not chunk_reader.error:
            seconds = max(recording.seconds_cut - self.options.start, 0.0)
            self._progress(seconds, seconds)
        notices = chunk_reader.notices(recording.assembly.speakers) + language_id.notices()
        labelled = recording.assembly.with_speakers(recording.voices.windows()) if recording.voices else None
        notices += _too_few_speakers(labelled or [], self.options.speaker_count or 0)
        warn_of(notices, chunk_reader.recording.name)
        spoken = language_id.most_spoken
        decoding = self.options.decoding
        original = spoken if decoding.translates else None
        source = chunk_reader.recording.source
        return RecordingEnd(
            recording.seconds_cut, source, notices, chunk_reader.error, decoding.written(spoken), original, labelled
        )

    def _report_progress(self, recording: _ActiveRecording) -> None:
        """Calls the progress callback. Chunks under way count in part, so that progress moves while a batch fills."""
        if not self._progress:
            return
        unfinished = sum((1 - recognition.share_done) * recognition.chunk.seconds for recognition in recording.pending)
        done = recording.seconds_cut - unfinished - self.options.start
        if done > recording.seconds_reported:
            recording.seconds_reported = done
            stated = recording.chunk_reader.recording.seconds  # the length that the file claims, if any
            self._progress(done, max(stated - self.options.start, done) if stated else None)


def _too_few_speakers(segments: list[Segment], stated: int) -> list[Notice]:
    found = len({segment.speaker for segment in segments if segment.speaker})
    if not 0 < found < stated:
        return []
    message = f"only {found} of {stated} speakers could be told apart; the others may speak little, or sound alike"
    return [Notice(kind=NoticeKind.SPEAKERS, message=message, start=segments[0].start, end=segments[-1].end)]
