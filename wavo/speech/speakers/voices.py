"""Collects a recording's voices: an embedding of each short window of its speech."""

import collections
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.backends import Device
from wavo.engine.loaded_model import LoadedModel, scheduler_of
from wavo.engine.request import Request, RequestState, Wakeups
from wavo.engine.runners.forward import ForwardRunner
from wavo.formats.model_file import ModelFile
from wavo.graph.weights import Floats
from wavo.models.campplus import CamPlusPlus
from wavo.models.silero import VAD_FRAME
from wavo.speech.chunking.chunk import Chunk, stretches, vad_frames
from wavo.speech.chunking.vad import POSSIBLE, PROBABLE, voice_in

_FRAME = CamPlusPlus.hop  # samples; the lengths below are in these frames of 10 ms
_WINDOW = math.ceil(CamPlusPlus.window_samples / _FRAME)
_LONGEST_STEP = 75  # from one window to the next
_LEAD = 5  # by which speech begins before the VAD notices
_SHORTEST = 20
_BRIDGED = vad_frames(0.3)  # VAD frames; a shorter pause divides no stretch of speech
_LEAST_PROBABLE = 2  # VAD frames of probable speech in a stretch


class SpeakerModel(LoadedModel):
    def __init__(self, file: ModelFile, device: Device, threads: int | None) -> None:
        super().__init__(file, functools.partial(ForwardRunner, CamPlusPlus(file)), device, threads)


class Windows(NamedTuple):
    """Windows of speech, in order of time. Each array has a row for each."""

    embeddings: Floats  # of unit length
    spans: Floats  # its start and end, in seconds of the recording
    seconds: Floats  # its share of the speech, which overlapping windows divide among them


class Voices:
    """Submits the windows of each chunk of one recording, and keeps their embeddings, which are far smaller."""

    def __init__(self, model: SpeakerModel, wakeups: Wakeups) -> None:
        self._scheduler = scheduler_of(model)
        self._wakeups = wakeups
        self._pending = collections.deque[RequestState]()
        self._embeddings: list[Floats] = []
        self._places: list[tuple[float, float, float]] = []  # each window's start, end and share of the speech

    def add(self, chunk: Chunk) -> None:
        ranges = []
        for speech in _speech_in(chunk):
            windows = _windows_over(speech)
            ranges += windows
            for window in windows:
                start, end = (chunk.start + frame * _FRAME / SAMPLE_RATE for frame in (window.start, window.stop))
                self._places.append((start, end, len(speech) * _FRAME / SAMPLE_RATE / len(windows)))
        if ranges:
            backlog = sum(state.request.size for state in self._pending)
            request = Request(audio=chunk.samples, output="embeddings", frame_ranges=ranges, backlog=backlog)
            self._pending.append(self._scheduler.submit(request, self._wakeups))

    def pending_seconds(self) -> float:
        """Takes in what is done, and returns how much audio is not."""
        self._scheduler.require_open()
        self._scheduler.issue_warnings()
        while self._pending and self._pending[0].is_done:
            state = self._pending.popleft()
            if not state.decoded:
                assert state.error
                raise state.error
            self._embeddings.append(state.decoded.embeddings)
        return sum(state.request.size for state in self._pending) / SAMPLE_RATE

    def windows(self) -> Windows:
        """All that were added, once none is pending."""
        embeddings = np.concatenate(self._embeddings) if self._embeddings else np.zeros((0, 1), np.float32)
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        places = np.array(self._places, np.float32).reshape(-1, 3)
        return Windows(embeddings, places[:, :2], places[:, 2])

    def cancel(self) -> None:
        for state in self._pending:
            self._scheduler.cancel(state)


def _speech_in(chunk: Chunk) -> Iterator[range]:
    """Yields the frames of each stretch of speech, but for the overlap, which the next chunk has."""
    voice = chunk.voice if chunk.voice.any() else voice_in(chunk.samples)  # the caller may have turned the VAD off
    voice = voice[: len(voice) - chunk.overlap]
    joined: list[tuple[int, int]] = []
    for start, stop in stretches(voice > POSSIBLE):
        if (voice[start:stop] > PROBABLE).sum() >= _LEAST_PROBABLE:
            if joined and start - joined[-1][1] < _BRIDGED:
                start, _ = joined.pop()
            joined.append((start, stop))
    for start, stop in joined:
        frames = range(max(start * VAD_FRAME // _FRAME - _LEAD, 0), min(stop * VAD_FRAME, len(chunk.samples)) // _FRAME)
        if len(frames) >= _SHORTEST:
            yield frames


def _windows_over(speech: range) -> list[range]:
    """Evenly spaced windows that cover the speech; or, if it is shorter than one, the speech itself."""
    spare = max(len(speech) - _WINDOW, 0)
    firsts = np.linspace(0, spare, math.ceil(spare / _LONGEST_STEP) + 1).round().astype(int).tolist()
    return [speech[first : first + _WINDOW] for first in firsts]
