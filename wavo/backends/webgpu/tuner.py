"""Tunes the kernels' sizes on a model's own tapes. A candidate is kept if it is clearly faster, and is correct."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from wavo.backends.webgpu.backend import WebGpuBackend, WebGpuProgram
from wavo.backends.webgpu.kernels.launch import Stage
from wavo.backends.webgpu.kernels.tuning import CLIP_FRAMES, SIZES, Size, Tile, Tuning
from wavo.backends.webgpu.rehearsal import Rehearsal
from wavo.graph import ops

_LEAST_DENSE_ROWS, _LEAST_STEP_ROWS = 64, 4  # the fewest rows to time at: in an encoder, and in a decoder step
_WARM_SECONDS = 0.1  # for the GPU's clocks to rise
_SAMPLE_SECONDS = 0.01  # the least length of one timing; a shorter tape is repeated
_ROUNDS = 5  # timings of each candidate, of which the median counts
_LEAST_GAIN = 1.05  # the speed-up that a candidate needs to replace the current value

Check = Callable[[Sequence[Stage], int], bool]  # whether stages compute correctly with up to this many rows


class Finding(NamedTuple):
    name: str  # the size that was timed: a field of `Tuning`
    times: dict[Tile | int, float]  # each candidate's time for the whole tape, as a fraction of the starting value's
    wrong: list[Tile | int]  # candidates that were faster, but failed their check
    tuning: Tuning  # the tuning with this choice and all earlier ones


def tune(backend: WebGpuBackend, tuning: Tuning, check: Check) -> Iterator[Finding]:
    """Yields a finding for each size that the tapes compiled so far depend on, starting from `tuning`."""
    for name, size in SIZES.items():
        program = max(backend.programs, key=lambda each: _work(_timed_stages(backend, each, tuning, size)))
        values = dict.fromkeys([getattr(tuning, name), *size.candidates])  # the current value comes first
        tunings = {value: tuning.with_size(name, value) for value in values}
        tapes = {value: _timed_stages(backend, program, each, size) for value, each in tunings.items()}
        counts = _affordable_counts(backend, tapes[getattr(tuning, name)], size)
        if len({_shaders(stages, counts) for stages in tapes.values()}) == 1:  # the size changes no shader
            continue
        ratios = [_time_in_turns(backend, list(tapes.values()), count) for count in counts]
        times = dict(zip(values, map(statistics.geometric_mean, zip(*ratios, strict=True)), strict=True))
        wrong = []
        faster = [value for value in values if times[value] * _LEAST_GAIN < 1]
        for value in sorted(faster, key=times.__getitem__):
            if check(tapes[value], max(counts)):
                tuning = tunings[value]
                break
            wrong.append(value)
        yield Finding(name, times, wrong, tuning)


def _timed_stages(backend: WebGpuBackend, program: WebGpuProgram, tuning: Tuning, size: Size) -> list[Stage]:
    """Returns the stages to time: every layer, so that weights come from memory as in a real run."""
    stages = backend.stages(program.fused, program.outputs, tuning)
    sized = [stage for stage in stages if stage.rows.dense == size.is_for_dense_rows]
    # Ops that choose tokens are left out, since after an end token the kernels would skip a row.
    return [stage for stage in sized if not any(isinstance(op, ops.TokenOp) for op in stage.ops)]


def _work(stages: Sequence[Stage]) -> float:
    """Returns the stages' estimated operations for one row that attends to a typical clip."""
    launches = [launch for stage in stages for launch in stage.launches(_LEAST_STEP_ROWS)]
    return sum(launch.work + launch.key_work * CLIP_FRAMES for launch in launches)


def _shaders(stages: Sequence[Stage], counts: Iterable[int]) -> frozenset[tuple[int, str]]:
    return frozenset((count, each.built.name) for count in counts for stage in stages for each in stage.launches(count))


def _affordable_counts(backend: WebGpuBackend, stages: Sequence[Stage], size: Size) -> set[int]:
    """Returns the row counts to time at: smaller on a slow GPU, so that it too is done in seconds."""
    least = _LEAST_DENSE_ROWS if size.is_for_dense_rows else _LEAST_STEP_ROWS
    most = max(int(backend.device.pace.work_limit / max(_work(stages), 1)), least)
    return {min(count, most) for count in size.row_counts}


def _time_in_turns(backend: WebGpuBackend, tapes: Sequence[Sequence[Stage]], count: int) -> list[float]:
    """Times the tapes in turns, and returns each one's median as a fraction of the first's."""
    rehearsal = Rehearsal(backend, tapes[0], count, CLIP_FRAMES)

    def seconds(run: Callable[..., object], steps: int) -> float:
        began = time.perf_counter()
        run(steps=steps)
        return time.perf_counter() - began

    runs = [functools.partial(rehearsal.program(stages).run, rehearsal.tables) for stages in tapes]
    for run in runs:
        seconds(run, 1)  # compiles it
    warm_up = [seconds(runs[0], 1)]
    while sum(warm_up) < _WARM_SECONDS:
        warm_up.append(seconds(runs[0], 1))
    steps = 1 + int(_SAMPLE_SECONDS / min(warm_up))
    rounds = [[seconds(run, steps) for run in runs] for _ in range(_ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return [median / medians[0] for median in medians]
