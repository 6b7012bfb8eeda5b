"""Runs a model in each way that a client can, so that none has to wait for a compiler."""

from importlib import resources

import numpy as np
import soundfile

import wavo

_PIECES_AT_ONCE = 48  # a GPU has other kernels for so many beams


def warm_up(model: wavo.Transcriber) -> None:
    sample = resources.files("wavo.assets") / "sample.wav"
    with sample.open("rb") as file:
        speech, rate = soundfile.read(file, dtype="float32", frames=16000)
    for keyterms in ([], ["wavo"]):
        model.transcribe(speech, sample_rate=rate, keyterms=keyterms)
        stream = model.stream(sample_rate=24000, keyterms=keyterms)
        stream.feed(speech)
        model.transcribe(speech, sample_rate=rate, keyterms=keyterms)  # beside a stream, it is encoded in parts
        stream.feed(np.pad(speech, (2 * rate, 0)))  # a second phrase has the first as its prompt
        stream.finish()
    if model.device != "cpu":
        for beam_size in (1, None):
            scraps = [speech[-rate // 10 :]] * _PIECES_AT_ONCE
            model.transcribe_many(scraps, sample_rate=rate, vad=False, beam_size=beam_size)
