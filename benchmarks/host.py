"""The host's share of the WebGPU back end, which any adapter can measure, a software one too."""

import contextlib
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path
from unittest.mock import patch

from benchmarks.engines import Table
from wavo.backends import list_adapters
from wavo.backends.webgpu.backend import WebGpuBackend
from wavo.backends.webgpu.device import Pace
from wavo.engine.runners.autoregressive.slots import Sequence, token_rows
from wavo.formats.gguf import read_gguf
from wavo.models import load_speech_model
from wavo.nn.decoder import Decoder, DecoderState
from wavo.nn.sampler import GREEDY

_FIRST_RESULT = """import time
began = time.perf_counter()
import numpy as np
from wavo.backends import open_gpu
from wavo.graph import ops, rows
x = ops.Tensor(rows.Rows(), 4)
program = open_gpu("gpu").compile(x.tape, [ops.Activation("tanh")(x)])
program.run({x.rows: rows.table(1)}, {x: np.ones((1, 4), np.float32)})
print(time.perf_counter() - began)"""


def measure(path: Path) -> Table:
    return {
        "host time for a decoder step": step_time(path),
        "import to first GPU result": first_result(),
    }


def step_time(path: Path) -> dict[str, float]:
    """Processor time of the calling thread and of the GPU's process, whose polling of a slow adapter is left out."""
    figures = {}
    with contextlib.closing(WebGpuBackend(list_adapters()[0])) as backend:
        device = backend.device
        decoder = load_speech_model(read_gguf(path)).decoder
        assert isinstance(decoder, Decoder)
        state, steps = DecoderState(decoder, backend), backend.steps_per_run

        def drivers_seconds() -> float:
            return float(device.process.ask("processor_time")[0])

        def run() -> None:
            picks = state.sample(rows, [GREEDY] * len(rows), [()] * len(rows), steps)
            device.process.flush()
            time.sleep(pause)
            picks.result()

        device.pace = Pace(1e11)  # as a hardware GPU's soon is
        with patch.object(Pace, "observe", lambda *timed: None):
            for count in (1, 8):
                state.reserve(count * steps, 8)
                sequences = [Sequence(range(index * steps, (index + 1) * steps), frames=8) for index in range(count)]
                rows, pause, times = token_rows([(sequence, 0, [1]) for sequence in sequences]), 0.0, []
                run()
                pause = 1.2 * timeit.timeit(run, number=1)
                for _ in range(15):
                    before = drivers_seconds()
                    own = timeit.timeit(run, timer=time.thread_time, number=1)
                    times.append((own + drivers_seconds() - before) / steps)
                figures[f"ms_with_{count}_rows"] = round(1000 * statistics.median(times), 3)
    return figures


def first_result() -> dict[str, float]:
    def median(setting: str) -> float:
        script = f"import os; os.environ['WAVO_STOCK_WGPU'] = '{setting}'\n{_FIRST_RESULT}"
        return round(
            1000 * statistics.median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))
        )

    return {"ms": median(""), "ms_with_stock_wgpu": median("1")}
