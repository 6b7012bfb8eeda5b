"""Raw audio, in messages that may end in the middle of a sample."""

import io
from dataclasses import dataclass

import numpy as np
import soundfile
from numpy.typing import NDArray

Samples = NDArray[np.float32]  # [frames, channels]

WIDTHS = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "ULAW": 1, "ALAW": 1}  # by libsndfile's names


@dataclass(frozen=True)
class Encoding:
    subtype: str
    rate: int
    channels: int = 1


class Decoder:
    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self._rest = b""

    def decode(self, data: bytes) -> Samples:
        data, encoding = self._rest + data, self.encoding
        whole = len(data) - len(data) % (WIDTHS[encoding.subtype] * encoding.channels)
        self._rest = data[whole:]
        layout = {"samplerate": encoding.rate, "channels": encoding.channels, "subtype": encoding.subtype}
        samples: Samples = soundfile.read(
            io.BytesIO(data[:whole]), dtype="float32", always_2d=True, format="RAW", endian="LITTLE", **layout
        )[0]
        return samples
