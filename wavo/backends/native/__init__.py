"""The native back end: every op as machine code, generated for this processor and these shapes."""

from collections.abc import Collection, Sequence

from wavo.backends.native.memory import Buffers
from wavo.backends.native.pool import Pool
from wavo.backends.native.program import NativeProgram
from wavo.backends.native.stages import split_compact_stores
from wavo.backends.native.targets import Target
from wavo.graph import ops
from wavo.graph.backend import Budget, Interrupt, Memory
from wavo.graph.fusion import fuse
from wavo.graph.weights import Bytes, Weight

_RUN_BYTES = 600 << 20  # weight bytes that a run reads after its first step, so a large model streams token by token


class NativeBackend:
    name = "cpu"
    is_fallback = False  # only the NumPy back end, which runs when no kernels can, is a fallback
    budget = Budget(  # how much work the scheduler gives this back end at once
        cache_bytes=384 << 20,  # for the audio keys and values of all running requests
        batch_frames=12_500,  # audio frames in progress, when callers have more waiting
        encoder_frames=850,  # in one run, as are the next three
        encoder_layers=1,
        prefill_rows=256,
        step_rows=256,  # rows times steps of the decoder
        readers=2,  # recordings whose audio is decoded at once
    )
    largest_buffer = 1 << 40  # bytes; in effect, no limit

    def __init__(self, target: Target, threads: int) -> None:
        self.target = target
        self.steps_per_run = ops.MAX_STEPS  # of the decoder; `compile` lowers it for a large model
        self.timings: dict[str, float] | None = None  # if set to a dict, it collects the seconds of each kind of op
        self.buffers = Buffers(target)
        self.interrupt = Interrupt()
        self.pool = Pool(target, threads, self.interrupt)

    def compile(self, tape: Sequence[ops.Op], outputs: Sequence[ops.Tensor]) -> NativeProgram:
        fused = list(split_compact_stores(fuse(tape, outputs)))
        if any(isinstance(op, ops.Sample | ops.BeamStep) for op in fused):
            step_bytes = sum(map(_bytes_read, fused))
            self.steps_per_run = min(1 + _RUN_BYTES // (step_bytes + 1), ops.MAX_STEPS)  # `step_bytes` may be 0
        return NativeProgram(self, fused, outputs)

    def reserve(self, cache: ops.Cache, slots: int, most: int = 0) -> None:
        self.buffers.reserve_cache(cache, slots, most)  # `most` is how many slots the cache may grow to, if known

    def unload(self, weights: Collection[Weight]) -> None:
        self.buffers.unload(weights)

    def tune_if_due(self) -> None:
        pass  # only a GPU has kernels to tune

    def memory(self) -> Memory:
        return self.buffers.memory()

    def copied_weights(self) -> list[Bytes]:
        return list(self.buffers.packed_weights.values())

    def close(self) -> None:
        self.pool.close()
        self.buffers.clear()


def _bytes_read(op: ops.Op) -> int:
    """The bytes of weights that the op reads for one row. Of a layer's experts, only the chosen ones count."""
    if not (isinstance(op, ops.Chain | ops.Experts) and op.linear):
        return 0
    size = sum(weight.blocks.nbytes for weight in op.linear.weights)
    return size * op.chosen // op.scores.width if isinstance(op, ops.Experts) else size
