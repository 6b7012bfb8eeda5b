"""Packs a chain's norm, bias and rotary table into one buffer, since a shader may bind only eight."""

from dataclasses import dataclass

import numpy as np

from wavo.backends.webgpu.shader import Constants
from wavo.graph import ops
from wavo.graph.weights import Floats

# Every layer has a copy of the rotary table, so it has short levels and more of them.
_TURN_LEVELS = 4
_TURN_STEPS = round(ops.MAX_POSITIONS ** (1 / _TURN_LEVELS))
_NONE = np.zeros(0, np.float32)


@dataclass(frozen=True, eq=False)
class Vector:
    """Floats that are uploaded once."""

    values: Floats


class Vectors:
    """Chains that have the same parts share one buffer."""

    def __init__(self) -> None:
        self._packed: dict[object, tuple[Vector, Constants]] = {}

    def pack(
        self, norm: ops.Norm | None, linear: ops.Linear | None, rotary: ops.Rotary | None
    ) -> tuple[Vector, Constants]:
        """The buffer, and the constants that tell `shaders/parts/vectors.wgsl` and its users what is in it."""
        if (owners := (norm, linear, rotary)) not in self._packed:
            weight, bias = norm.weight_and_bias if norm else _NONE, _bias(linear) if linear else _NONE
            values = np.concatenate([weight, bias, _turns(rotary) if rotary else _NONE])
            constants = {
                "VECTORS": values.size > 0,
                "BIAS": bias.size > 0,
                "FIRST_BIAS": weight.size // 4,
                "FIRST_TURN": (weight.size + bias.size) // 4,
                "ROTARY_QUADS": rotary.head_size // 4 if rotary else 0,
                "TURN_STEPS": _TURN_STEPS,
                "TURN_LEVELS": _TURN_LEVELS,
            }
            self._packed[owners] = Vector(values), constants
        return self._packed[owners]


def _bias(linear: ops.Linear) -> Floats:
    """In whole quads, and with a gate by pairs of columns, as threads hold them."""
    if linear.bias is None:
        return _NONE
    bias = linear.bias.reshape(2, -1).T.ravel() if linear.gate else linear.bias
    return np.pad(bias, (0, -bias.size % 4))


def _turns(rotary: ops.Rotary) -> Floats:
    """For all of a head's pairs, so that a kernel need not know which of them turn."""
    frequencies = np.pad(rotary.frequencies, (0, rotary.head_size // 2 - len(rotary.frequencies)))
    return ops.Rotary(rotary.head_size, frequencies).turns(_TURN_STEPS, _TURN_LEVELS).ravel()
