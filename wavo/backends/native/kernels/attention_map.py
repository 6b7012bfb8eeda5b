"""The cross-attention weights of many rows, summed over some heads."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.caches import keys_and_values
from wavo.backends.native.kernels.parts.functions import UNSEEN
from wavo.backends.native.kernels.parts.queries import CHUNK, Lines, Queries, exponentiate, filled_line, sequences
from wavo.backends.native.kernels.parts.rows import Table
from wavo.backends.native.kernels.parts.transpose import lines_to_rows
from wavo.backends.native.language import Bytes, Floats, Kernel, Task, Value, loop, minimum, multiply_add, target
from wavo.backends.native.targets import Target
from wavo.graph.ops import Heads


@dataclass(frozen=True)
class AttentionMap(Kernel):
    heads: Heads
    is_compact: bool
    width: int

    def scratch_bytes(self, target: Target) -> int:
        return 4 * target.panel * (2 * self.width + CHUNK + Queries.scratch_lines(self.heads, target))

    def write(
        self,
        task: Task,
        count: Value,
        table: Table,
        source: Floats,
        cache: Bytes,
        slots: Value,
        first_head: Value,
        stop_head: Value,
        out: Floats,
    ) -> None:
        heads, top, sums = self.heads, task.number * target().panel, task.scratch.view(Lines)
        scores = sums.after(self.width)
        queries = Queries(heads, scores.after(self.width + CHUNK))
        for first, rows in sequences(table, heads, top, minimum(top + target().panel, count)):
            for key in loop(0, self.width):
                sums.set_line(key, filled_line(0))
            for head in loop(first_head, stop_head):
                keys, _ = keys_and_values(cache, slots, heads, self.is_compact, head)
                low, high = queries.load(table, first, rows, source + (first * heads.count + head) * heads.size)
                highest, total = filled_line(UNSEEN), filled_line(0)
                for key in loop(low, high, CHUNK):
                    queries.score(keys, key, minimum(high - key, CHUNK), scores.after(key - low), highest)
                exponentiate(scores, high - low, highest, total)
                share = 1 / total
                for key in loop(0, high - low):
                    sums.set_line(key, multiply_add(scores.line(key), share, sums.line(key)))
            lines_to_rows(sums, rows, self.width, out + first * self.width, self.width)
