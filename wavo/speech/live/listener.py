"""Feeds a microphone or a pipe to a stream, and saves its audio and its transcript as they come."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from wavo.audio.live import Source
from wavo.audio.samples import Block
from wavo.errors import AudioError, OutputError, UsageError, WavoError
from wavo.fs import is_among
from wavo.graph.weights import Floats
from wavo.languages import UNDETERMINED
from wavo.notices import Notice, no_speech
from wavo.output.live_files import AudioFile, TranscriptFile
from wavo.output.segment import Event
from wavo.speech.live.stream import Stream
from wavo.speech.options import Decoding

OnAudio = Callable[[Floats, int], object]  # [frames, channels], and their rate
OpenStream = Callable[[Block, float], Stream]  # for blocks like this one, from this time on


@dataclass(frozen=True)
class Outlets:
    """Where the audio and the transcript go, besides the events."""

    audio_file: AudioFile | None
    transcript_file: TranscriptFile | None
    on_audio: OnAudio | None


def outlets_for(
    audio: object,
    decoding: Decoding,
    *,
    save: str | os.PathLike[str] | None,
    output: str | os.PathLike[str] | None,
    overwrite: bool,
    on_audio: OnAudio | None,
) -> Outlets:
    paths = [os.path.realpath(path) for path in (audio, save, output) if isinstance(path, str | os.PathLike)]
    if len(set(paths)) < len(paths):
        raise UsageError("the input, the saved audio and the transcript must be different files")
    source = os.fsdecode(audio) if isinstance(audio, str | os.PathLike) else None
    inputs: list[str | int] = [source] if source else _descriptors(audio)  # paths or file descriptors

    def may_overwrite(path: str | os.PathLike[str]) -> bool:
        return overwrite and not is_among(Path(path), inputs)

    audio_file = None if save is None else AudioFile(Path(save), may_overwrite(save))
    written = decoding.written(decoding.languages.only or UNDETERMINED)
    transcript_file = None
    if output is not None:
        transcript_file = TranscriptFile(Path(output), may_overwrite(output), written, source, decoding.translates)
    return Outlets(audio_file, transcript_file, on_audio)


def _descriptors(audio: Any) -> list[str | int]:
    try:
        return [audio.fileno()]
    except (AttributeError, OSError, ValueError):  # it has no file descriptor
        return []


class Listener:
    """An iterator of events, made by `Transcriber.listen`. Its source is opened when the first event is asked for."""

    def __init__(self, open_source: Callable[[], Source], open_stream: OpenStream, outlets: Outlets) -> None:
        self._open_source = open_source
        self._open_stream = open_stream
        self._outlets = outlets
        self._source: Source | None = None
        self._session: _Session | None = None
        self._events: Generator[Event, None, None] | None = None
        self._is_stopped = self._is_closed = False

    @property
    def name(self) -> str | None:
        """The name of the microphone or the file, once it is open."""
        return self._source.name if self._source else None

    @property
    def notices(self) -> list[Notice]:
        """The notices about the audio so far. They are complete once the events have ended."""
        return self._session.notices if self._session else []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if self._is_closed:
            raise StopIteration
        if not self._events:
            self._source = self._open_source()
            self._session = _Session(self._source, self._open_stream, self._outlets)
            self._events = self._session.events()
            if self._is_stopped:
                self._source.stop()
        event = next(self._events)
        if self._is_closed:  # while the event was awaited
            self._events.close()
            raise StopIteration
        return event

    def stop(self) -> None:
        """Ends the events once the audio so far is transcribed. Safe on any thread, and in a signal handler."""
        self._is_stopped = True
        if self._source:
            self._source.stop()

    def close(self) -> None:
        """Ends the events at once, and closes the source and the files."""
        self._is_closed = True
        self.stop()
        if self._events:
            with contextlib.suppress(ValueError):  # `__next__` is waiting for an event, and will close the generator
                self._events.close()


class _Session:
    """One source, from its first block to its last."""

    def __init__(self, source: Source, open_stream: OpenStream, outlets: Outlets) -> None:
        self._source = source
        self._open_stream = open_stream
        self._outlets = outlets
        self._stream: Stream | None = None
        self._earlier_notices: list[Notice] = []  # of streams that have ended
        self._last_block: Block | None = None
        self._seconds = 0.0  # of audio so far, with its gaps
        self._has_words = False
        self._failures: list[WavoError] = []  # raised only after the last events
        self._is_complete = False  # whether the source has ended without a failure

    @property
    def notices(self) -> list[Notice]:
        notices = self._source.notices + self._earlier_notices + (self._stream.notices if self._stream else [])
        return sorted(notices, key=lambda notice: notice.start)

    def events(self) -> Generator[Event, None, None]:
        """Yields the source's events. An error is raised only after the events of the audio before it."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._close_transcript)
            if self._outlets.audio_file:
                stack.callback(self._outlets.audio_file.close)
            stack.callback(self._source.close)
            with self._deferring(AudioError):
                for block in self._source.blocks():
                    if self._stream and self._last_block and not block.continues(self._last_block):
                        stream, self._stream = self._stream, None  # a stream has one format and one clock
                        events = stream.finish()
                        self._earlier_notices += stream.notices
                        yield from self._save_events(events, stream)
                    yield from self._feed(block)
                    if self._failures:
                        break
            if self._stream:
                last_events = self._save_events(self._stream.finish(), self._stream)
                self._is_complete = not self._failures
                if self._is_complete and not self._has_words:
                    self._source.notices.append(no_speech(0.0, self._seconds))
                yield from last_events
            if self._failures:
                raise self._failures[0]

    def _feed(self, block: Block) -> list[Event]:
        self._last_block = block
        if self._outlets.on_audio:
            self._outlets.on_audio(block.samples, block.rate)
        if self._stream:
            self._save_audio(block)
            return self._save_events(self._stream.feed(block.samples), self._stream)
        # The first block is saved only once it is accepted, so that asking for a missing channel overwrites no file.
        stream = self._open_stream(block, self._seconds + block.gap)
        events = stream.feed(block.samples)
        self._stream = stream
        self._save_audio(block)
        return self._save_events(events, stream)

    def _save_audio(self, block: Block) -> None:
        self._seconds += block.gap + block.seconds
        if self._outlets.audio_file:
            with self._deferring(OutputError):
                self._outlets.audio_file.add(block)

    def _save_events(self, events: list[Event], stream: Stream) -> list[Event]:
        self._has_words |= any(event.final for event in events)
        if self._outlets.transcript_file:
            with self._deferring(OutputError):
                finals = [event for event in events if event.final]
                self._outlets.transcript_file.add(finals, self._seconds, stream.language)
        return events

    def _close_transcript(self) -> None:
        if self._outlets.transcript_file:
            self._outlets.transcript_file.close(self.notices, self._is_complete)

    @contextlib.contextmanager
    def _deferring(self, kind: type[WavoError]) -> Iterator[None]:  # keeps an error of this kind for later
        try:
            yield
        except kind as error:
            self._failures.append(error)
