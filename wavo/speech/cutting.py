"""Reads one recording, a little at a time, into pieces."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wavo.audio.mixing import Mixed, mixed
from wavo.audio.prefetch import NOT_YET
from wavo.audio.recording import Audio, Recording
from wavo.audio.samples import NO_SAMPLES, SAMPLE_RATE, Block
from wavo.audio.slabs import room_for
from wavo.errors import AudioError
from wavo.graph.weights import Floats
from wavo.models.speech import SpeechModel
from wavo.notices import Notice, no_speech
from wavo.speech.crosstalk import Crosstalk
from wavo.speech.options import Options
from wavo.speech.pieces import Piece
from wavo.speech.segmenter import Segmenter, recording_rules
from wavo.speech.silero import CHUNK


class Cut(NamedTuple):
    piece: Piece | None
    seconds: float  # all before this time has now been given as pieces, or dropped


class Cutter:
    """A fault in the recording only ends it, so that what came before is transcribed."""

    def __init__(self, audio: Audio, model: SpeechModel, options: Options) -> None:
        self.recording = Recording(
            audio,
            options.sample_rate,
            track=options.track,
            language=options.decoding.language,
            start=options.start,
            end=options.end,
        )
        self.error: AudioError | None = None
        self._model, self._options = model, options
        self._crosstalk = Crosstalk() if options.vad and not options.single_pass and not options.channel else None
        # Two translations of an overlap have no word in common at which to be joined.
        self._rules = recording_rules(model, overlaps=not options.decoding.translates)
        self._position = 0  # how far it has been read, in samples
        self._seconds_cut = 0.0

    def cuts(self) -> Iterator[Cut]:
        """Gives NOT_YET several times a second, so that its caller is never held up by silence or a slow pipe."""
        yield from self._whole() if self._options.single_pass else self._at_pauses()
        yield Cut(None, self._position / SAMPLE_RATE)

    def notices(self, speakers: set[str | None]) -> list[Notice]:
        """Once it is done, given who was heard in it."""
        notices, voices = self.recording.notices, self._crosstalk.voices if self._crosstalk else []
        if len(voices) > 1 and not self._options.split_channels:
            remedy = "--split-channels reads each by itself"
            notices.add("channels", f"channels {voices[0]} and {voices[1]} hold different voices; {remedy}")
        if len(speakers) > 1 and self._crosstalk and self._crosstalk.is_alike:
            notices.add("channels", "the channels hold the same sound, so every speaker may have the same words")
        seconds = self._position / SAMPLE_RATE
        span = min(self._options.start, seconds), seconds
        return notices.take(*span) + ([] if speakers or self.error else [no_speech(*span)])

    def _at_pauses(self) -> Iterator[Cut]:
        segmenters: list[Segmenter] = []
        for gap, mixes in self._mixes():
            if mixes and (
                len(mixes) != len(segmenters) or gap > self._rules.gap * CHUNK
            ):  # it would end a piece anyway
                yield from self._ended(segmenters)
                offset, gap = self._position - len(mixes[0]), 0
                segmenters = [
                    Segmenter(self._rules, self._model.longest_piece, self._options.vad, offset) for _ in mixes
                ]
            for segmenter, samples in zip(segmenters, mixes, strict=False):
                segmenter.add(np.pad(samples, (gap, 0)) if gap else samples)
            yield from self._settled(segmenters)
            yield NOT_YET
        yield from self._ended(segmenters)

    def _ended(self, segmenters: list[Segmenter]) -> Iterator[Cut]:
        for segmenter in segmenters:
            segmenter.end()
        return self._settled(segmenters)

    def _settled(self, segmenters: list[Segmenter]) -> Iterator[Cut]:
        for index, segmenter in enumerate(segmenters):
            while piece := segmenter.next_piece():
                segmenter.release(piece)
                self._seconds_cut = min(other.settled_seconds for other in segmenters)
                samples = room_for(len(piece.samples))  # a view would keep alive all that it was cut from
                samples[:] = piece.samples
                yield Cut(replace(piece, samples=samples, speaker=self._speaker(index)), self._seconds_cut)
        if (seconds := min((each.settled_seconds for each in segmenters), default=0.0)) > self._seconds_cut:
            self._seconds_cut = seconds
            yield Cut(None, seconds)

    def _whole(self) -> Iterator[Cut]:
        limit, offset = self._model.encoder.max_samples, 0
        wholes: list[Floats] = []
        for gap, mixes in self._mixes():
            offset = offset if wholes else gap
            stop = self._position - offset
            if stop > limit:
                problem = f"a single pass takes at most {limit / SAMPLE_RATE:g} s; without one, any length works"
                self.error = AudioError(f"{self.recording.name}: {problem}")
                break
            wholes += [np.zeros(limit, np.float32) for _ in mixes[len(wholes) :]]  # untouched pages cost nothing
            for whole, samples in zip(wholes, mixes, strict=False):
                whole[stop - len(samples) : stop] = samples
            yield NOT_YET
        for index, whole in enumerate([] if self.error else wholes):
            samples = whole[: self._position - offset].copy()
            yield Cut(Piece(offset, samples, NO_SAMPLES, NO_SAMPLES, self._speaker(index)), 0.0)

    def _speaker(self, index: int) -> str | None:
        return str(index + 1) if self._options.split_channels else None

    def _mixes(self) -> Iterator[Mixed]:
        mixes = mixed(self._blocks(), self.recording.name, self._options.channel, self._options.split_channels)
        try:
            for item in mixes:
                self._position += item.gap + (len(item.mixes[0]) if item.mixes else 0)
                yield item
        except AudioError as error:
            self.error = error

    def _blocks(self) -> Iterator[Block]:
        for block in self.recording.blocks():
            if self._crosstalk:
                self._crosstalk.add(block)
            yield block
