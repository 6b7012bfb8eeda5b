"""Runs a tape's stages as dispatches, in submissions short enough for any driver."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from wavo.backends.webgpu.device import Buffer, Commands, Device, Dispatch, Handle, Submission
from wavo.backends.webgpu.kernels.launch import Launch, Resource, Stage
from wavo.backends.webgpu.memory import Buffers
from wavo.graph import ops
from wavo.graph.backend import Interrupt, Pending, Program
from wavo.graph.plan import BufferPlan
from wavo.graph.rows import ROW, Rows, Table, most_keys
from wavo.graph.weights import Floats

_MAX_GROUPS = 65535  # workgroups in one dimension of a dispatch
_PLANS_KEPT = 64  # when a program has more plans than this, it forgets them all
_HEADER_BYTES = 8  # a row table's buffer begins with two integers: the [first, stop) rows to compute


class Shared(Protocol):  # the parts of a back end that its programs use
    device: Device
    interrupt: Interrupt
    timings: dict[str, float] | None


@dataclass
class _Part:
    """Dispatches that go in one submission."""

    dispatches: list[Dispatch] = field(default_factory=list)
    work: float = 0.0  # estimated operations
    window: tuple[Rows, int, int] | None = None  # (rows, first, stop), if its one dispatch covers only those rows
    label: str = ""  # its name in a profile


class _Shape(NamedTuple):
    """All that a run's commands depend on. Its sizes are rounded up, so that few shapes serve all runs."""

    counts: tuple[tuple[Rows, int], ...]  # the number of rows in each set
    keys: tuple[tuple[tuple[Rows, bool], int], ...]  # the most keys that a row sees, by (rows, is cross-attention)
    steps: int


class _Plan(NamedTuple):
    submissions: list[tuple[_Part, Commands]]
    result_bytes: list[int]  # the bytes read back for each output, with the spare rows that rounding adds


def rounded_rows(count: int) -> int:
    """Rounds a count up to a power of two; or, above 64, by at most a quarter."""
    if count <= 64:
        return count and 1 << (count - 1).bit_length()
    unit = 1 << ((count - 1).bit_length() - 3)  # a quarter of the greatest power of two below the count
    return -(-count // unit) * unit


class StagedProgram(Program):
    def __init__(
        self, backend: Shared, buffers: Buffers, stages: Sequence[Stage], outputs: Sequence[ops.Tensor]
    ) -> None:
        self.stages = stages
        self._backend = backend
        self._device = backend.device
        self._buffers = buffers
        self._outputs = outputs
        launches = [launch for stage in stages for launch in stage.launches(0)]  # alternatives have the same buffers
        carried = [stage.ops[-1].out for stage in stages if stage.is_first_step_only]  # passed on to the next step
        self._buffer_plan = BufferPlan([launch.use for launch in launches], [*outputs, *carried])
        self._attends = {(launch.rows, launch.heads.cross) for launch in launches if launch.heads}
        self._samples = any("ADVANCED" in launch.constants for launch in launches)  # whether it samples tokens
        self._rows = {launch.rows for launch in launches}  # the sets of rows whose tables the kernels read
        self._tables: dict[Rows, Buffer] = {}
        self._bound: dict[Launch, tuple[int, list[Buffer], Handle]] = {}  # (device's generation, buffers, binding)
        self._plans: dict[_Shape, _Plan] = {}
        self._planned_for: object = None  # the conditions under which `_plans` were made; see `_plan_for`
        for launch in launches:  # upload weights now, so that a model too large for the device fails as it loads
            if shard := launch.buffers.get("weights"):
                self._buffer(shard)

    def submit(
        self, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats] = {}, steps: int = 1
    ) -> Pending[list[Floats]]:
        device = self._device
        counts = {rows: len(table) for rows, table in tables.items()}
        self._make_room(counts)
        keys = tuple(((rows, cross), most_keys(tables[rows], cross)) for rows, cross in self._attends)
        plan = self._plan_for(_Shape(tuple((rows, rounded_rows(count)) for rows, count in counts.items()), keys, steps))
        for rows, buffer in self._tables.items():
            header = np.array([0, counts[rows]], np.int32)
            device.write(buffer, np.concatenate([header, np.ascontiguousarray(tables[rows]).view(np.int32)]))
        for tensor, values in inputs.items():
            device.write(self._buffer(tensor), values)
        for part, commands in plan.submissions:
            last = self._submit(part, commands, counts)
        assert last  # even when profiling, the last part is submitted: see `_submissions`
        if self._samples:  # a decoder's next run is nearly always the same commands on a new table
            device.record_ahead(plan.submissions[0][1])

        def results() -> list[Floats]:
            data = device.results_of(last)
            offsets = itertools.accumulate(plan.result_bytes, initial=0)
            return [
                np.frombuffer(data, np.float32, counts[out.rows] * out.width, offset).reshape(-1, out.width)
                for out, offset in zip(self._outputs, offsets, strict=False)
            ]

        return Pending(results)

    def _make_room(self, counts: Mapping[Rows, int]) -> None:
        """Grows the arena and the tables."""
        # The sampling shader tests no bound, so it also writes the spare rows that rounding adds to a decoder step.
        held = {rows: count if rows.dense else rounded_rows(count) for rows, count in counts.items()}
        self._buffers.reserve_arena(self._buffer_plan.sizes(held))
        for rows in self._rows:
            size = _HEADER_BYTES + max(held[rows], 1) * ROW.itemsize
            self._tables[rows] = self._buffers.grown(self._tables.get(rows), size)

    def _submit(self, part: _Part, commands: Commands, counts: Mapping[Rows, int]) -> Submission | None:
        """Submits one part. When profiling, it times the part instead and returns None."""
        device = self._device
        timings = self._backend.timings
        self._backend.interrupt.check()
        submitted = None
        if part.window:  # narrow the table's header to these rows, and restore it afterwards
            rows, first, stop = part.window
            device.write(self._tables[rows], np.array([first, min(stop, counts[rows])], np.uint32))
        if timings is not None and part.dispatches:
            timings[part.label] = timings.get(part.label, 0) + device.time(commands)
        else:
            submitted = device.submit(commands)
        if part.window:
            device.write(self._tables[rows], np.array([0, counts[rows]], np.uint32))
        return submitted

    def _plan_for(self, shape: _Shape) -> _Plan:
        device = self._device
        is_profiled = self._backend.timings is not None
        conditions = device.generation, device.pace.work_limit, is_profiled
        if self._planned_for != conditions or len(self._plans) > _PLANS_KEPT:
            self._plans = {}
            self._planned_for = conditions
        if shape not in self._plans:
            self._plans[shape] = self._new_plan(shape, is_profiled)
        return self._plans[shape]

    def _new_plan(self, shape: _Shape, is_profiled: bool) -> _Plan:
        """Compiles and binds what the shape needs, and makes its commands. The last submission returns the outputs."""
        parts = self._submissions(shape, is_profiled)
        counts = dict(shape.counts)
        results = []
        for out in self._outputs:
            buffer = self._buffer(out)  # with dense rows, it may be too small for the rounded count
            results.append((buffer, min(4 * counts[out.rows] * out.width, buffer.size)))
        submissions = []
        for part in parts:
            commands = self._device.commands(part.dispatches, part.work, results if part is parts[-1] else ())
            submissions.append((part, commands))
        return _Plan(submissions, [size for _, size in results])

    def _submissions(self, shape: _Shape, is_profiled: bool) -> list[_Part]:
        """Binds every stage, and packs the dispatches of all the steps into submissions within the work limit."""
        counts, keys = dict(shape.counts), dict(shape.keys)
        first_step: list[_Part] = []
        later_step: list[_Part] = []
        for stage in self.stages:
            for alternatives in stage.dispatches:
                count = counts[alternatives[0].rows]
                eligible = [launch for launch in alternatives if count >= launch.from_rows]
                for launch in eligible:  # all of them, so that a shorter input never has to wait for a compiler
                    self._bind(launch)
                parts = self._parts(stage, eligible[-1], count, keys)
                first_step += parts
                if not stage.is_first_step_only:
                    later_step += parts
        last = _Part()
        submissions = [last]
        for part in first_step + later_step * (shape.steps - 1):
            is_alone = is_profiled or part.window or last.window  # a window applies to a whole submission
            if last.dispatches and (is_alone or last.work + part.work > self._device.pace.work_limit):
                last = _Part()
                submissions.append(last)
            last.dispatches += part.dispatches
            last.work += part.work
            last.window = part.window
            last.label = part.label
        return [*submissions, _Part()] if is_profiled else submissions  # a timed submission returns no results

    def _parts(self, stage: Stage, launch: Launch, count: int, keys: Mapping[tuple[Rows, bool], int]) -> list[_Part]:
        """Returns a launch as one part; or as several, if its rows are too many for a submission or for the grid."""
        _, _, bound = self._bound[launch]
        work = launch.work
        if heads := launch.heads:
            # A workgroup reads the keys of all its rows' windows, each of which begins one key after the last.
            visible = min(keys[launch.rows, heads.cross], heads.behind + heads.ahead + launch.group_rows)
            work += launch.key_work * visible
        affordable_groups = int(self._device.pace.work_limit / max(work * launch.group_rows, 1))
        most_rows = launch.group_rows * min(max(affordable_groups, 1), _MAX_GROUPS)
        # Sampling may share a stage with the product that makes its logits, but is listed apart in a profile.
        label = "sample" if launch.kernel == "sample" else stage.label
        parts = []
        for first in range(0, count, most_rows):
            stop = min(first + most_rows, count)
            dispatch = (bound, launch.groups, -(-(stop - first) // launch.group_rows))
            window = (launch.rows, first, stop) if count > most_rows else None
            parts.append(_Part([dispatch], work * (stop - first), window, label))
        return parts

    def _bind(self, launch: Launch) -> None:
        """Compiles the launch's pipeline and binds it to its current buffers, unless that is done already."""
        generation, bound_buffers, bound = self._bound.get(launch, (None, None, None))
        if generation == self._device.generation:
            return
        self._backend.interrupt.check()  # a driver may take seconds to compile all of a tape's pipelines
        table = self._tables[launch.rows]
        names = [name for name, _ in launch.built.bindings]
        buffers = [table if name == "table" else self._buffer(launch.buffers[name]) for name in names]
        if bound is None or buffers != bound_buffers:
            bound = self._device.bind(self._device.pipeline(launch.built), buffers)
        self._bound[launch] = self._device.generation, buffers, bound

    def _buffer(self, resource: Resource | None) -> Buffer:
        assert resource is not None
        if isinstance(resource, ops.Tensor):
            return self._buffers.arena[self._buffer_plan.places[resource]]
        return self._buffers.caches[resource] if isinstance(resource, ops.Cache) else self._buffers.constant(resource)
