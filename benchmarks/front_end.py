"""All that comes before the model: reading, resampling, voice detection and cutting."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from benchmarks import peaks
from benchmarks.engines import Table, chunks_of, in_turns, read
from benchmarks.manifests import read_manifest
from wavo.audio.recording import Audio, Recording
from wavo.audio.samples import Block
from wavo.backends.native import NativeBackend
from wavo.backends.native.program import NativeProgram
from wavo.formats.gguf import read_gguf
from wavo.models import load_speech_model
from wavo.speech.chunking import vad
from wavo.speech.chunking.reader import NOT_YET, ChunkReader
from wavo.speech.options import checked_options


def speed(model_path: Path) -> Table:
    """With the libraries that do part of the work, each by itself on one core."""
    files = [clip.path for clip in read_manifest("chapters")]
    samples, wav = np.concatenate([read(file) for file in files]), io.BytesIO()
    upsampled = soxr.resample(samples, 16000, 48000)
    soundfile.write(wav, np.repeat(upsampled[:, None], 2, axis=1), 48000, format="WAV")
    data = wav.getvalue()
    model = load_speech_model(read_gguf(model_path))

    def cut(audio: Audio) -> int:
        return sum(
            1 for cut in ChunkReader(audio, model, checked_options({})).cuts() if cut is not NOT_YET and cut.chunk
        )

    def decoded(file: Path) -> Iterator[Block]:
        return Recording(file, 16000).blocks()

    works = {
        "16 kHz FLAC": lambda: sum(map(cut, files)),
        "48 kHz stereo WAV": lambda: cut(io.BytesIO(data)),
        "decoding FLAC alone": lambda: sum(len(block.samples) for file in files for block in decoded(file)),
        "soxr alone": lambda: len(soxr.resample(upsampled, 48000, 16000)),
    }
    timed = in_turns(works, rounds=9, seconds=25).items()
    return {
        name: figures | {"times_real_time": round(len(samples) / 16 / figures["ms"])} for name, (figures, _) in timed
    }


def detector_profile() -> Table:
    recordings = [read(clip.path) for clip in read_manifest("chapters")]
    vad.VoiceDetector().probabilities(recordings[0][:512])
    program = vad._idle_networks(os.getpid())[-1]._program  # the one that a single thread always gets
    assert isinstance(program, NativeProgram) and isinstance(program._backend, NativeBackend)
    return peaks.shares(program._backend, lambda: [list(chunks_of(recording)) for recording in recordings])
