"""Turns blocks of any rate and channels into mono at 16 kHz."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from wavo.audio.samples import NO_SAMPLES, SAMPLE_RATE, Block
from wavo.errors import AudioError
from wavo.graph.weights import Floats

_SURROUND_GAIN = 0.01  # for every loudspeaker but the centre, which carries the dialogue
_SURROUND_GAIN_IF_FAINT = 0.3  # the same, while the centre is faint
_FAINT_RATIO = 10 ** (-15 / 10)  # 15 dB below the loudest channel: no film puts dialogue so far under its music
_CENTRE_DECAY = 10 ** (-2 / 10)  # the centre's peak power falls only 2 dB a second, so a pause does not make it faint


def _is_surround(layout: tuple[str, ...]) -> bool:
    """Whether the channels are a film's. Three or four with no subwoofer are more often separate microphones."""
    return "FC" in layout and ("LFE" in layout or len(layout) > 4)  # FC is the front centre, and LFE the subwoofer


class Mono16k:
    """Mixes and resamples a stream of blocks."""

    def __init__(self, name: str, channel: int | None) -> None:
        self._name = name
        self._channel = channel  # the one to take, counted from 1, or None to mix them all
        self._rate = SAMPLE_RATE
        self._resampler: Any = None
        self._covariance = np.zeros((1, 1))  # between channels; a block's share of it halves with each second
        self._signs = np.ones(1, np.float32)  # -1 for each channel that is inverted, and otherwise 1
        self._centre_power = 0.0  # the recent peak of the centre channel's power

    def push(self, block: Block) -> Floats:
        rest = NO_SAMPLES
        if block.rate != self._rate:
            import soxr

            rest = self.flush()
            self._rate = block.rate
            self._resampler = soxr.ResampleStream(block.rate, SAMPLE_RATE, 1) if block.rate != SAMPLE_RATE else None
        mono = np.ascontiguousarray(self._mix(block))
        resampled: Floats = self._resampler.resample_chunk(mono) if self._resampler else mono
        return np.concatenate([rest, resampled]) if len(rest) else resampled

    def flush(self) -> Floats:
        resampler = self._resampler
        self._resampler = None
        return resampler.resample_chunk(NO_SAMPLES, last=True) if resampler else NO_SAMPLES

    def _mix_surround(self, block: Block) -> Floats:
        centre = block.samples[:, block.layout.index("FC")]
        around: Floats = np.einsum("ij->i", block.samples) - centre  # the sum of the other channels
        self._centre_power = max(float(centre.var()), self._centre_power * _CENTRE_DECAY**block.seconds)
        is_faint = self._centre_power < _FAINT_RATIO * block.samples.var(axis=0).max()
        return centre + around * (_SURROUND_GAIN_IF_FAINT if is_faint else _SURROUND_GAIN)

    def _mix(self, block: Block) -> Floats:
        """Returns the chosen channel, or else the mean. Channels in antiphase to the loudest are inverted first."""
        samples = block.samples
        channels = samples.shape[1]
        if self._channel and self._channel > channels:
            raise AudioError(f"{self._name}: channel {self._channel} was asked for, but it has only {channels}")
        if self._channel or channels == 1 or not len(samples):
            return samples[:, (self._channel or 1) - 1]
        if _is_surround(block.layout):
            return self._mix_surround(block)
        if len(self._signs) != channels:
            self._covariance = np.zeros((channels, channels))
            self._signs = np.ones(channels, np.float32)
        probe = samples[:: max(1, block.rate // 4000)].T.astype(np.float64, order="C")  # thinned to about 4 kHz
        probe -= probe.mean(axis=1, keepdims=True)
        self._covariance = self._covariance * 0.5 ** (len(samples) / block.rate) + np.einsum("ik,jk->ij", probe, probe)
        power = np.diag(self._covariance)
        loudest = power.argmax()
        opposed = self._covariance[loudest] < -0.5 * np.sqrt(power * power[loudest])  # a correlation below -0.5
        if opposed.any():  # the loudest channel keeps the sign that it had, so that the mix does not flip
            self._signs = np.where(opposed, -1, 1).astype(np.float32) * self._signs[loudest]
        else:
            self._signs = np.ones(channels, np.float32)
        mixed: Floats = samples[:, 0]
        for channel in range(1, channels):  # a matrix product would wake BLAS's threads, which then spin
            combine = np.add if self._signs[channel] == self._signs[0] else np.subtract
            mixed = combine(mixed, samples[:, channel])
        mixed *= self._signs[0] / channels
        return mixed


class Mixed(NamedTuple):
    gap: int  # the length of the gap before this audio, in samples
    mixes: list[Floats]  # the mono mix, or one array for each channel


def mixed(blocks: Iterable[Block], name: str, channel: int | None, split_channels: bool) -> Iterator[Mixed]:
    mixers: list[Mono16k] = []
    for block in blocks:
        channels = range(1, block.samples.shape[1] + 1) if split_channels else [channel]
        if block.gap or len(channels) != len(mixers):
            yield Mixed(0, [mixer.flush() for mixer in mixers])
            mixers = [Mono16k(name, number) for number in channels]
        yield Mixed(round(block.gap * SAMPLE_RATE), [mixer.push(block) for mixer in mixers])
    yield Mixed(0, [mixer.flush() for mixer in mixers])
