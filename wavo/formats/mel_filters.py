"""The mel filters that Whisper's files store, and that Parakeet's leave to the reader."""

import numpy as np

from wavo.graph.weights import Floats

_RATE = 16000  # Hz


def slaney_filters(bands: int, size: int) -> Floats:
    """Returns triangular filters of equal area, as [bands, frequencies], for a Fourier transform of `size` points.

    Slaney's scale has 15 mels up to 1 kHz, and then 27 for each factor of 6.4.
    """
    mels = np.linspace(0, 15 + 27 * np.log(_RATE / 2 / 1000) / np.log(6.4), bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    frequencies = np.fft.rfftfreq(size, 1 / _RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)  # each triangle's start, peak and end, in Hz
    return np.array([np.interp(frequencies, at, (0, 2 / (at[2] - at[0]), 0)) for at in corners], np.float32)
