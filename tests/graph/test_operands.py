"""Ops declare their operands, and fusion and the buffer plan go by that."""

import dataclasses
import typing

import pytest

from wavo.graph import ops
from wavo.graph.fusion import fuse
from wavo.graph.plan import BufferPlan, Use
from wavo.graph.rows import Rows

ROWS = Rows()


def tensor():
    return ops.Tensor(ROWS, 4)


def filled(annotation, operands):
    """A value with a new operand wherever its type allows one, at any depth. Those are added to `operands`."""
    for kind in (annotation, *typing.get_args(annotation)):
        if kind in (ops.Tensor, ops.Cache):
            operands.append(tensor() if kind is ops.Tensor else ops.Cache(4))
            return [operands[-1]] if typing.get_origin(annotation) in (tuple, list) else operands[-1]
        if dataclasses.is_dataclass(kind):
            hints = typing.get_type_hints(kind)
            return kind(*(filled(hints[field.name], operands) for field in dataclasses.fields(kind)))
    return None


@pytest.mark.parametrize("kind", typing.get_args(ops.Op), ids=lambda kind: kind.__name__)
def test_an_op_declares_every_tensor_and_cache_among_its_fields(kind):
    op = filled(kind, operands := [])
    assert set(op.reads + op.writes) == set(operands)
    assert op.out in op.writes and not set(op.reads) & set(op.writes)


def test_fusion_keeps_what_an_output_or_a_cache_needs_and_no_more():
    x = tensor()
    logits, draws, _unused, stored = (ops.Activation("tanh")(x) for _ in range(4))
    picks = ops.record(ops.Sample(x.like(32), logits, draws=draws))
    rest = ops.Store(ops.Cache(4))(stored)
    assert [op.out for op in fuse(x.tape, [picks])] == [logits, draws, stored, picks, rest]


def test_a_gather_is_not_joined_to_a_store_in_the_same_cache():
    source = ops.Cache(4)
    for target, chains in ((source, 2), (ops.Cache(4), 1)):
        rest = ops.Store(target)(ops.gather(source, 1, ROWS, []))
        assert len(fuse(rest.tape, [])) == chains


def test_a_buffer_is_used_again_only_after_its_last_reader():
    x = tensor()
    first = ops.Activation("tanh")(x)
    second = ops.Activation("tanh")(first)
    third = first + second
    fourth = ops.Activation("tanh")(third)
    plan = BufferPlan(list(map(Use.of, x.tape)), [])
    assert plan.inputs == [x] and len({plan.places[each] for each in (x, first, second, third)}) == 4
    assert plan.places[fourth] in (plan.places[first], plan.places[second])
