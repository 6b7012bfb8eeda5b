"""Cases and checks that the tests of the kernels share."""

import numpy as np
import pytest

from wavo.backends import known_answers as known
from wavo.backends.webgpu.device import Device
from wavo.backends.webgpu.kernels import stages_of
from wavo.backends.webgpu.kernels.chains import Chains
from wavo.backends.webgpu.kernels.tuning import SIZES, Tuning
from wavo.backends.webgpu.weights import Shards, Vectors
from wavo.graph import ops
from wavo.graph.rows import packed, table
from wavo.graph.weights import F16
from wavo.nn.layers import rotary

TOLERANCE = 5e-5
HEADS = {
    "tiny": ops.Heads(8, 8, 36, 1 / 6),
    "base, cross": ops.Heads(8, 8, 52, 52**-0.5, cross=True),
    "windowed": ops.Heads(2, 2, 40, 40**-0.5, behind=15, ahead=3),
    "grouped, causal": ops.Heads(9, 3, 64, 1 / 8, ahead=0),
    "gemma": ops.Heads(2, 1, 256, 1 / 16, behind=7, ahead=0, soft_cap=2.0),
}
TUNINGS = [Tuning(**{name: value}) for name, size in SIZES.items() for value in size.candidates]


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """A kernel that skips an output, or reads what nothing wrote, then gives NaN."""
    create = Device.buffer

    def poisoned(device, size):
        buffer = create(device, size)
        device.write(buffer, np.full(buffer.size, 255, np.uint8))  # NaN in 16 bits and in 32
        return buffer

    monkeypatch.setattr(Device, "buffer", poisoned)


def check(backend, build, *arguments):
    backend.buffers.arena.clear()
    build(case := known.Case(), *arguments)
    difference = known.difference(backend, case)
    assert difference < TOLERANCE, difference


def stages(fused, outputs=(), tuning=Tuning()):  # noqa: B008
    return stages_of(fused, outputs, Chains(tuning, Shards(1 << 27), Vectors()))


def by_name(value):
    return getattr(value, "name", None)


def query_and_attention(case, kind, heads, count):
    audio, cache = case.rows(packed([150]), dense=True), case.cache(heads.cache_width, 150, heads.size)
    ops.Store(cache)(case.input(audio, cache.width))
    rows = case.rows(table(count, audio_start=np.arange(count) * 7, audio_end=150), dense=False)
    x = ops.Norm(case.floats(96), 1e-5, centred=True)(case.input(rows, 96))
    queries = ops.Linear((case.weight(kind, heads.count * heads.size, 96),), case.floats(heads.count * heads.size))(x)
    case.outputs.append(ops.record(ops.Attend(queries.like(queries.width), queries, cache, heads)))


def looping(case, kind, count, tokens, end_tokens=(), is_sampled=False):
    """A decoder with no layers, for five steps."""
    case.steps, rows = 5, case.rows(table(count, token=np.arange(count), step=ops.MAX_STEPS - 5), dense=False)
    x = ops.record(ops.Embed(ops.Tensor(rows, 64, case.tape), case.weight(kind, tokens, 64), 1.5))
    logits = ops.Linear((case.weight(kind, tokens, 64),))(ops.Norm(case.floats(64), 1e-5, centred=False)(x))
    draws = np.array([(1, 9, 1, case.random.random(ops.MAX_STEPS)) for _ in range(count)], ops.DRAW)
    draws = case.records(rows, draws) if is_sampled else None
    case.outputs.append(ops.record(ops.Sample(logits.like(2 * ops.MAX_STEPS), logits, end_tokens, None, draws)))


def every_stage(case, gate, dense):
    slots = case.random.permutation(6)
    rows = case.rows(table(6, slot=slots, source=slots, source_end=6, position=slots * 209_715 - 1), dense)
    cache, weights = case.cache(2 * 12, 6), tuple(case.weight(F16, 36, 64) for _ in range(2 if gate else 1))
    x = ops.Norm(case.floats(64), 1e-5, centred=True)(ops.gather(case.input(rows, 32), 2, rows, case.tape))
    x = ops.Activation("gelu")(ops.Linear(weights, case.floats(36 * len(weights)), gate)(x))
    queries = ops.Store(cache, rotary(12, 6, 1e4))(case.input(rows, 36) + x)
    case.outputs += [queries, ops.gather(cache, 1, rows, case.tape)]


def other_candidates(*names):
    changes = [{name: value} for name in names for value in SIZES[name].candidates if value != getattr(Tuning(), name)]
    return pytest.mark.parametrize("change", changes, ids=lambda change: " ".join(map(str, *change.items())))
