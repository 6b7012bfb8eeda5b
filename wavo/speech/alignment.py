"""Word times: the spans that the model attended to, trimmed to where there is sound."""

import bisect
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wavo.audio.samples import SAMPLE_RATE
from wavo.speech.pieces import Piece, stretches, with_edges
from wavo.speech.silero import CHUNK
from wavo.speech.voice import POSSIBLE, SURE

_TICK = 0.01
_PAUSE_TICKS = 15  # longer than the closure of a stop consonant
_LEAST_TICKS = 2
_TICKS_AT_ONCE = 400  # so few stay in the processor's cache
_DETECTOR_DELAY_TICKS = 25  # at its worst


def trim_to_sound(spans: Sequence[tuple[float, float]], piece: Piece) -> list[tuple[float, float]]:
    """Warping hands every pause to some word. Each keeps only its longest stretch between pauses."""
    pauses = _pauses(piece)
    sounds, trimmed, earliest, length = stretches(~pauses), [], 0, len(pauses)
    sound_starts, sound_ends = [low for low, _ in sounds], [high for _, high in sounds]
    for index, (start, end) in enumerate(spans):
        latest = max(length - (len(spans) - index) * _LEAST_TICKS, 0)
        first = min(max(round(start / _TICK), earliest), latest)
        stop = min(max(round(end / _TICK), first + _LEAST_TICKS), latest + _LEAST_TICKS)
        if heard := sounds[bisect.bisect_right(sound_ends, first) : bisect.bisect_left(sound_starts, stop)]:
            first, stop = max(((max(first, low), min(stop, high)) for low, high in heard), key=_length)
        earliest = min(stop, length)
        trimmed.append((first * _TICK, earliest * _TICK))
    return trimmed


def _length(stretch: tuple[int, int]) -> int:
    return stretch[1] - stretch[0]


def _pauses(piece: Piece) -> NDArray[np.bool_]:
    """For each tick, whether it lies in a long stretch of quiet, or of breath."""
    samples, size = piece.samples, round(_TICK * SAMPLE_RATE)
    ticks = samples[: len(samples) // size * size].reshape(-1, size)
    power = np.empty(len(ticks), np.float32)
    for first in range(0, len(ticks), _TICKS_AT_ONCE):
        # Differences lift the weak, high consonants.
        part = ticks[first : first + _TICKS_AT_ONCE].reshape(-1)
        steps = np.empty_like(part)
        np.subtract(part[1:], part[:-1], out=steps[1:])
        by_tick = steps.reshape(-1, size)[:, 1:]
        power[first : first + _TICKS_AT_ONCE] = np.vecdot(by_tick, by_tick)
    decibels = 10 * np.log10(power + 1e-20)
    pauses = np.zeros(len(ticks), bool)
    if len(ticks):
        floor, loud = np.sort(decibels)[[len(ticks) // 20, len(ticks) * 9 // 10]]
        floor = max(floor, loud - 45)
        is_quiet = np.convolve(with_edges(decibels, 1), np.ones(3) / 3, "valid") < floor + 0.4 * (loud - floor)
        if piece.voice.any():  # the detector knows a loud breath from a word, a chunk or so late
            voice = np.interp(np.arange(len(ticks)) * size / CHUNK + 1, np.arange(len(piece.voice)), piece.voice)
            is_quiet |= (voice < SURE) & (decibels < loud - 10)
            is_quiet[: max(int((voice > POSSIBLE).argmax()) - _DETECTOR_DELAY_TICKS, 0)] = True
        for first, stop in stretches(is_quiet):
            pauses[first:stop] = stop - first >= _PAUSE_TICKS or first == 0 or stop == len(ticks)
    return pauses
