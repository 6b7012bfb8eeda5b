"""Whisper's front end: the logarithm of a mel spectrogram."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wavo.graph.weights import Floats

WINDOW, HOP = 400, 160  # samples
_LEAST_POWER = 1e-10
_RANGE = 8.0  # powers of ten, below the loudest


def log_mel(samples: Floats, frames: int, taper: Floats, filters: Floats) -> Floats:
    """[frames, bands], of the samples followed by silence. `filters` is [bands, frequencies]."""
    sounding = min((len(samples) + WINDOW // 2) // HOP + 1, frames)
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), WINDOW // 2, "reflect")
    spectrum = np.fft.rfft(sliding_window_view(padded, WINDOW)[: sounding * HOP : HOP] * taper)
    power = np.ascontiguousarray((np.square(spectrum.real) + np.square(spectrum.imag)).T)
    bands = np.zeros((len(filters), frames), np.float32)
    for band, weights in zip(bands, filters, strict=True):  # a matrix product would wake BLAS's threads, which spin
        used = np.flatnonzero(weights)
        band[:sounding] = np.einsum("i,ij->j", weights[used], power[used])
    logarithms = np.log10(np.maximum(bands.T, _LEAST_POWER))
    features: Floats = (np.maximum(logarithms, logarithms.max() - _RANGE) + 4) / 4
    return features
