"""What the cores can do at best, and each native kernel's share of that."""

import collections
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.engines import Table
from wavo.backends.native import NativeBackend, memory
from wavo.backends.native.compiler import address_of
from wavo.backends.native.kernels.parts.caches import slot_bytes
from wavo.backends.native.kernels.parts.tiles import multiply_add_pairs, new_tile
from wavo.backends.native.language.arrays import Floats
from wavo.backends.native.language.control import Kernel, Task, loop
from wavo.backends.native.language.values import Value, Variable, multiply_add, zeros
from wavo.backends.native.language.writer import target
from wavo.backends.native.memory import weights_of
from wavo.backends.native.program import NativeProgram
from wavo.graph import ops
from wavo.graph.ops import describe
from wavo.graph.rows import Rows
from wavo.graph.rows import Table as RowTable

_TASKS = 32
_REPEATS = 40_000
_STREAMED_BYTES = 64 << 20  # about what a decoder step reads


@dataclass(frozen=True)
class Arithmetic(Kernel):
    """A register tile's multiply-adds, with nothing to load."""

    in_pairs: bool

    def write(self, task: Task, data: Floats, length: Value) -> None:
        element, product = ("i32", multiply_add_pairs) if self.in_pairs else ("float", multiply_add)
        sums, x = [total for row in new_tile(target().tile_rows, element) for total in row], data.vector(0)
        for at, total in enumerate(sums):
            total.set(data.vector(at).bits_as(element))
        for _ in loop(0, _REPEATS):
            for total in sums:  # with an operand that changes, or LLVM would multiply only once
                total.set(product(x.bits_as(element), total, total))
        task.scratch[0] = sum(sums[1:], sums[0])


@dataclass(frozen=True)
class Stream(Kernel):
    """Reads memory as several streams at once, which is how a core reads fastest."""

    streams: int

    def write(self, task: Task, data: Floats, length: Value) -> None:
        parts = [
            data + (task.number * self.streams + stream) * (length // self.streams) for stream in range(self.streams)
        ]
        total = Variable(zeros("i32"))
        for at in loop(0, length // self.streams, 16):
            for part in parts:
                part.prefetch(at + 512)
                total += part.vector(at).bits_as("i32")
        task.scratch[0] = total


class Peaks:
    """Each measure is one short try, to be taken in turns with the work, since the machine's speed drifts."""

    def __init__(self, backend: NativeBackend) -> None:
        self._backend, self._data = backend, memory.allocate(_STREAMED_BYTES)
        backend.pool.reserve_scratch(64)
        self._data[:] = 0  # untouched pages would all be the same one

    def measure(self) -> dict[str, float]:
        """Multiply-adds a second, and bytes a second."""
        target = self._backend.target
        products = _TASKS * _REPEATS * target.tile_rows * target.panel
        peaks = {"float": products / self._seconds(Arithmetic(False))}
        if target.has_integer_products:
            peaks["int16"] = 2 * products / self._seconds(Arithmetic(True))
        return peaks | {"memory": _STREAMED_BYTES / min(self._seconds(Stream(streams)) for streams in (1, 2, 4))}

    def _seconds(self, kernel: Kernel) -> float:
        record = np.array([self._data.ctypes.data, _STREAMED_BYTES // 4 // _TASKS])
        stages = np.array([[address_of(kernel, self._backend.target), record.ctypes.data, _TASKS]])
        began = time.perf_counter()
        self._backend.pool.run(stages, steps=1)
        return time.perf_counter() - began


def shares(backend: NativeBackend, work: Callable[[], object], rounds: int = 9) -> Table:
    """Each kernel's milliseconds, and the least that its multiply-adds or its bytes could take as a share of those."""
    needs, peaks, tries, profiles = _needs(backend, work), Peaks(backend), [], []
    for _ in range(rounds):
        tries.append(peaks.measure())
        backend.timings = {}
        work()
        profiles.append(backend.timings)
    backend.timings = None
    peak = {name: statistics.median(each[name] for each in tries) for name in tries[0]}
    table = {"peak, billions a second": {name: round(value / 1e9, 1) for name, value in peak.items()}}
    seconds = {label: statistics.median(profile[label] for profile in profiles) for label in profiles[0]}
    for label, spent in sorted(seconds.items(), key=lambda item: -item[1]):
        table[label] = {"ms": round(1000 * spent, 2)}
        if needs[label]:
            limit = max(needs[label], key=lambda name: needs[label][name] / peak[name])
            table[label][f"percent_of_{limit}_peak"] = round(100 * needs[label][limit] / peak[limit] / spent)
    return table


def _needs(backend: NativeBackend, work: Callable[[], object]) -> dict[str, collections.Counter[str]]:
    """For each kernel, the multiply-adds that the model asks of it, and the bytes of weights, keys and values."""
    needs, run = collections.defaultdict[str, collections.Counter[str]](collections.Counter), NativeProgram.submit

    def counting(program: NativeProgram, tables: Mapping[Rows, RowTable], *inputs: Any, **options: Any) -> Any:
        outputs = run(program, tables, *inputs, **options)
        steps = _steps_taken(outputs.result()[0]) if program._blanks else 1
        for op in program._ops:
            needs[describe(op)].update(
                {name: steps * amount for name, amount in _need(op, tables[op.out.rows], backend).items()}
            )
        return outputs

    with patch.object(NativeProgram, "submit", counting):
        work()
    return needs


def _steps_taken(sampled: np.typing.NDArray[np.float32]) -> int:
    return int((sampled[0].reshape(ops.MAX_STEPS, -1)[:, 0] != ops.NOT_SAMPLED).sum())


def _need(op: ops.Op, rows: RowTable, backend: NativeBackend) -> dict[str, int]:
    if isinstance(op, ops.Chain) and op.linear:
        weights = weights_of(op, backend.target)
        products = len(rows) * op.in_width * op.linear.columns
        return {
            "int16" if weights[0][1].in_pairs else "float": products,
            "memory": sum(weight.blocks.nbytes for weight, _ in weights),
        }
    if isinstance(op, ops.Convolve):
        return {"float": len(rows) * op.bands * op.filters.kernel.size}
    if isinstance(op, ops.Lstm):
        return {"float": len(rows) * op.weight.rows * op.weight.width}
    if isinstance(op, ops.Attend):
        low, high = op.heads.visible(rows)
        key_bytes = 2 * op.heads.kv_count * slot_bytes(op.heads.size, op.cache.is_compact)
        products = (3 if op.relative else 2) * int((high - low).sum()) * op.heads.count * op.heads.size
        return {"float": products} if op.out.rows.dense else {"memory": int((high - low).sum()) * key_bytes}
    return {}
