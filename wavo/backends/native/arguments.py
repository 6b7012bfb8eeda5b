"""The records from which a program's kernels read their arguments. A run rewrites only what has changed."""

import collections
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from wavo.backends.native.stages.stage import Slots, Split, Stage
from wavo.graph import ops
from wavo.graph.rows import Rows

Located = ops.Tensor | ops.Cache | Slots | Rows  # their words change when a buffer moves; rows stand for their table
_Cut = tuple[Rows, Callable[[int], Split]]


class Arguments:
    def __init__(self, stages: Sequence[Stage]) -> None:
        words: list[int] = []
        starts = []
        self._located = collections.defaultdict[Located, list[int]](list)  # the places of each
        self._counted = collections.defaultdict[tuple[_Cut, str], list[int]](list)
        self._cuts = [(stage.rows, stage.split) for stage in stages]
        for stage, cut in zip(stages, self._cuts, strict=True):
            starts.append(len(words))
            given = {"table": stage.rows, **stage.arguments}
            for name in stage.kernel.arguments():
                argument, word = given.get(name), 0
                if name not in given:
                    self._counted[cut, name].append(len(words))
                elif isinstance(argument, Located):
                    self._located[argument].append(len(words))
                elif argument is not None:
                    word = argument if isinstance(argument, int) else argument.ctypes.data
                words.append(word)
        self._words = np.array(words, np.int64)
        self.records: NDArray[np.int64] = self._words.ctypes.data + 8 * np.array(starts, np.int64)  # their addresses

    def locate(self, word_of: Callable[[Located], int]) -> None:
        for argument, places in self._located.items():
            self._words[places] = word_of(argument)

    def count(self, counts: Mapping[Rows, int]) -> list[int]:
        """Writes what depends on the numbers of rows, and returns each stage's number of tasks."""
        splits = {(rows, split): split(counts[rows]) if counts[rows] else Split(0) for rows, split in set(self._cuts)}
        for (cut, name), places in self._counted.items():
            self._words[places] = counts[cut[0]] if name == "count" else splits[cut].arguments.get(name, 0)
        return [splits[cut].tasks for cut in self._cuts]
