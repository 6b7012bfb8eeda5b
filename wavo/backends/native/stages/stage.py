"""An op as the threads see it: a kernel, its arguments, and how its work is cut into tasks."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from wavo.backends.native.kernels.parts.blocks import Layout
from wavo.backends.native.language import Kernel
from wavo.backends.native.targets import Target
from wavo.graph import ops
from wavo.graph.rows import Rows
from wavo.graph.weights import Bytes, Weight


class Slots(NamedTuple):
    """Stands for the number of slots that lie between a cache's heads."""

    cache: ops.Cache


Argument = int | NDArray[Any] | ops.Tensor | ops.Cache | Slots | None


class Split(NamedTuple):
    tasks: int
    arguments: Mapping[str, int] = {}


@dataclass(frozen=True)
class Stage:
    kernel: Kernel
    rows: Rows  # the kernel gets their `table` and `count`
    arguments: Mapping[str, Argument]
    split: Callable[[int], Split]  # given the count; stages that share one have it called once


@dataclass(frozen=True)
class Machine:
    """What stages are made for."""

    target: Target
    threads: int
    panels: Mapping[tuple[Weight, Layout], Bytes]


@functools.cache
def by_rows(task_rows: int, tasks_each: int = 1) -> Callable[[int], Split]:
    return lambda count: Split(-(-count // task_rows) * tasks_each)
