"""Room for audio that waits for the model, cut from slabs so large that the system gives them huge pages.

Minutes of it wait at once. In pages of 4 KB, the faults would take longer than the copying.
"""

import threading

import numpy as np

from wavo.audio.samples import NO_SAMPLES
from wavo.graph.weights import Floats

_SLAB_SAMPLES = 4 << 20
_LEAST_SAMPLES = 200_000  # a short piece is not worth keeping a slab alive for

_lock = threading.Lock()
_rest = NO_SAMPLES


def room_for(count: int) -> Floats:
    """Zeros. A slab is freed once all that was cut from it has gone."""
    global _rest
    if not _LEAST_SAMPLES <= count <= _SLAB_SAMPLES // 4:
        return np.zeros(count, np.float32)
    with _lock:
        if count > len(_rest):
            _rest = np.zeros(_SLAB_SAMPLES, np.float32)
        room, _rest = _rest[:count], _rest[count:]
    return room
