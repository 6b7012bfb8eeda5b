"""What only a hardware GPU can answer: the tuning, and the speed of a folder, of an hour of speech and of text."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks.engines import Table, Wavo, in_turns
from wavo.backends.known_answers import Case
from wavo.backends.webgpu.adapters import Adapter
from wavo.backends.webgpu.backend import WebGpuBackend
from wavo.backends.webgpu.checked import CheckedGpu
from wavo.engine.loaded_model import scheduler_of
from wavo.engine.runners.autoregressive.slots import Sequence, token_rows
from wavo.formats.model_file import ModelFile, StoredTensor
from wavo.graph.weights import Q8_0, Floats
from wavo.models import load_text_model
from wavo.nn.decoder import DecoderState
from wavo.nn.sampler import GREEDY


def tuning(engine: Wavo, samples: Floats) -> Table:
    """Each candidate's time as a part of the default's. The engine then has the best."""
    gpu = scheduler_of(engine.model).placement.backend
    assert isinstance(gpu, CheckedGpu)
    engine.one_pass(samples)
    return {
        f"{finding.name}: {getattr(finding.tuning, finding.name)}": {
            str(value): round(ratio, 3) for value, ratio in finding.times.items()
        }
        for finding in gpu.tune()
    }


def folder(model: Path, recordings: list[Path]) -> Table:
    """The whole command, from files to text, with as many workers as it takes by default."""
    with tempfile.TemporaryDirectory() as top:
        (inputs := Path(top, "in")).mkdir()
        for number, path in enumerate(recordings):
            (inputs / f"{number}{path.suffix}").symlink_to(path.resolve())
        command = [sys.executable, "-m", "wavo", "transcribe", inputs, "-o", Path(top, "out"), "-m", model]
        began = time.perf_counter()
        subprocess.run([*map(str, command), "--device", "gpu", "-q"], check=True)
        seconds = time.perf_counter() - began
    audio_seconds = sum(soundfile.info(path).duration for path in recordings)
    return {"wavo": {"ms": round(1000 * seconds), "times_real_time": round(audio_seconds / seconds, 1)}}


def hour(engine: Wavo, recordings: list[Floats]) -> Table:
    works = {
        "in the model, greedy": lambda: engine.model.transcribe_many(recordings, vad=False, beam_size=1),
        "in the model": lambda: engine.model.transcribe_many(recordings, vad=False),
        "with voice detection": lambda: engine.model.transcribe_many(recordings),
    }
    seconds, timed = sum(map(len, recordings)) / 16000, in_turns(works, rounds=3).items()
    return {name: figures | {"times_real_time": round(1000 * seconds / figures["ms"])} for name, (figures, _) in timed}


def text(adapter: Adapter, count: int) -> Table:
    with contextlib.closing(WebGpuBackend(adapter)) as backend:
        state, sequence = DecoderState(load_text_model(_random_smollm2()), backend), Sequence(range(4 * count))
        state.reserve(len(sequence.slots))

        def generate() -> None:
            for position in range(count, 2 * count, backend.steps_per_run):
                state.sample(token_rows([(sequence, position, [5])]), [GREEDY], [()], backend.steps_per_run).result()

        works = {
            "prompt": lambda: state.prefill(token_rows([(sequence, 0, range(count))])).result(),
            "generation": generate,
        }
        in_turns(works, rounds=1)
        timed = in_turns(works, rounds=3).items()
    return {
        name: figures | {"tokens_per_second": round(1000 * count / figures["ms"], 1)} for name, (figures, _) in timed
    }


def _random_smollm2() -> ModelFile:
    width, hidden, keys, layers, tokens, case = 576, 1536, 192, 30, 49152, Case()
    shapes = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    matrices = {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in shapes.items()}
    tensors = {
        f"{name}.weight": StoredTensor(Q8_0, shape, case.weight(Q8_0, *shape).blocks.ravel())
        for name, shape in (matrices | {"token_embd": (tokens, width)}).items()
    }
    norms = ["output_norm", *(f"blk.{index}.{name}_norm" for index in range(layers) for name in ("attn", "ffn"))]
    tensors |= {f"{name}.weight": StoredTensor.from_floats(np.ones(width, np.float32)) for name in norms}
    sizes = {"embedding_length": width, "feed_forward_length": hidden, "block_count": layers, "context_length": 8192}
    attention = {"attention.head_count": 9, "attention.head_count_kv": 3, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata: dict[str, Any] = {f"llama.{key}": value for key, value in (sizes | attention).items()}
    return ModelFile(
        "random", metadata | {"general.architecture": "llama", "tokenizer.ggml.tokens": [""] * tokens}, tensors
    )
