"""Shortens a tape: drops what no output needs, and joins chains that follow one another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from wavo.graph.ops import Cache, Chain, Op, Tensor, caches

STAGES = ("taps", "norm", "linear", "activation", "residual", "store")  # a chain's fields, in the order applied


def fuse(tape: Sequence[Op], outputs: Sequence[Tensor]) -> list[Op]:
    ops = _needed(tape, outputs)
    uses = count_uses(ops, outputs)
    fused: list[Op] = []
    for op in ops:
        last = fused[-1] if fused else None
        if isinstance(last, Chain) and isinstance(op, Chain) and uses[last.out] == 1 and _can_join(last, op):
            fused[-1] = replace(last, out=op.out, **{name: getattr(op, name) for name in _stages(op)})
        else:
            fused.append(op)
    return fused


def count_uses(ops: Sequence[Op], outputs: Sequence[Tensor]) -> Counter[Tensor | Cache]:
    return Counter([*outputs, *(operand for op in ops for operand in op.reads)])


def _needed(tape: Sequence[Op], outputs: Sequence[Tensor]) -> list[Op]:
    """Returns the ops that the outputs depend on. A cache outlives the run, so an op that writes one is kept too."""
    wanted: set[Tensor | Cache] = set(outputs)
    kept = []
    for op in reversed(tape):
        if caches(op.writes) or wanted.intersection(op.writes):
            wanted.update(op.reads)
            kept.append(op)
    return kept[::-1]


def _stages(chain: Chain) -> list[str]:
    return [name for name in STAGES if getattr(chain, name) is not None]


def _can_join(first: Chain, second: Chain) -> bool:
    in_order = STAGES.index(_stages(first)[-1]) < STAGES.index(_stages(second)[0])
    # Rows run in any order, so a chain must not store into a cache that it also reads.
    in_place = any(operand in first.reads for operand in second.writes)
    # A kernel's thread has one pair of columns: a value and its gate, or two that RoPE rotates. It cannot do both.
    gated_store = second.store is not None and first.linear is not None and first.linear.gate is not None
    return second.source is first.out and in_order and not in_place and not gated_store
