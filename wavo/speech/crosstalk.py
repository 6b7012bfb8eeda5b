"""Notices when channels hold different people, whom a mix would garble."""

import numpy as np

from wavo.audio.mixing import Mono16k
from wavo.audio.samples import SAMPLE_RATE, Block
from wavo.graph.weights import Floats
from wavo.speech.pieces import chunks
from wavo.speech.silero import CHUNK
from wavo.speech.voice import VoiceDetector

_LEAD = 10 ** (9 / 10)  # in power: one voice at two microphones differs by less, or always in the same way
_FAINTEST_POWER = 1e-7
_CERTAIN = 0.9  # a probability of speech
_LEAST_LEAD = chunks(0.1)  # in one block, to be worth the detector's time
_LEAST_SPEECH = chunks(0.25)
_SHARED = 0.9  # of the correlation that two equal channels have
_PROBES = 64  # samples of a chunk that its power is taken from


class Crosstalk:
    """A channel has a voice of its own if it holds speech while it is far louder than every other."""

    def __init__(self) -> None:
        self._detectors: dict[int, VoiceDetector] = {}
        self._own_speech: dict[int, int] = {}  # chunks, by channel
        self.is_alike = True  # no channel has ever stood out

    @property
    def voices(self) -> list[int]:
        """The channels, counted from 1. It stops looking at two."""
        return sorted(channel + 1 for channel, count in self._own_speech.items() if count >= _LEAST_SPEECH)

    def add(self, block: Block) -> None:
        count, channels = int(block.seconds * SAMPLE_RATE / CHUNK), block.samples.shape[1]
        if channels < 2 or not count or len(self.voices) > 1:
            return
        frames = np.arange(count * _PROBES) * (block.rate * CHUNK) // (SAMPLE_RATE * _PROBES)
        probes = np.stack([channel[frames] for channel in block.samples.T]).reshape(channels, count, _PROBES)
        probes -= probes.mean(axis=2, keepdims=True)
        power = np.vecdot(probes, probes) / _PROBES
        leads = power > np.maximum(_LEAD * np.sort(power, axis=0)[-2], _FAINTEST_POWER)
        self.is_alike &= not leads.any()
        if not leads.any() or _has_centred_sound(probes, power):
            return
        for channel in map(int, np.flatnonzero(leads.sum(axis=1) >= _LEAST_LEAD)):
            if channel + 1 not in self.voices:
                is_speech = self._speech(block, channel)[:count] > _CERTAIN
                self._own_speech[channel] = self._own_speech.get(channel, 0) + int((is_speech & leads[channel]).sum())

    def _speech(self, block: Block, channel: int) -> Floats:
        mono = Mono16k("", channel + 1)
        if channel not in self._detectors:
            self._detectors[channel] = VoiceDetector()
        return self._detectors[channel].probabilities(np.concatenate([mono.push(block), mono.flush()]))


def _has_centred_sound(probes: Floats, power: Floats) -> bool:
    """As a voice has in a stereo mix, where an instrument may still make either side the louder."""
    second, first = np.argsort(power.sum(axis=1))[-2:]
    shared = np.abs(np.vecdot(probes[first], probes[second])) / _PROBES
    return bool((2 * shared > _SHARED * (power[first] + power[second]) + _FAINTEST_POWER).sum() >= _LEAST_LEAD)
