"""A stand-in for the sounddevice package: a silent default microphone, and one that plays stereo.wav."""

import threading
from types import SimpleNamespace

import numpy as np
import soundfile

default = SimpleNamespace(device=(0, 0))


class PortAudioError(Exception):
    pass


def query_devices():
    return [
        {"index": index, "name": name, "max_input_channels": 2, "default_samplerate": 16000.0}
        for index, name in enumerate(["Built-in", "USB headset"])
    ]


class InputStream:
    """Gives the whole recording at once, and then silence until it is closed."""

    def __init__(self, samplerate, blocksize, device, channels, dtype, *, callback, **options):
        recording = np.pad(soundfile.read("stereo.wav", dtype=dtype)[0], ((0, samplerate), (0, 0)))
        self._samples = recording[:, :channels] * (device == 1)
        self._callback = callback
        self._closed = threading.Event()

    def start(self):
        self._give(self._samples)
        threading.Thread(target=self._give_silence, daemon=True).start()

    def close(self):
        self._closed.set()

    def _give(self, samples):
        self._callback(samples, len(samples), None, SimpleNamespace(input_overflow=False))

    def _give_silence(self):
        while not self._closed.wait(0.1):
            self._give(0 * self._samples[:1600])
