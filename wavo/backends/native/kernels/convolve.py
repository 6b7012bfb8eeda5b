"""The kernel of `ops.Convolve`. A position is one band of one row, and a register tile is several positions' channels.

Nothing is copied: a tile first lists the address of each tap's input, which is that of zeros if it lies in the padding.
"""

import math
from dataclasses import dataclass

from wavo.backends.native.kernels.parts.functions import FUNCTIONS
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.language.arrays import Floats, Words
from wavo.backends.native.language.control import Kernel, Task, loop
from wavo.backends.native.language.values import Value, Variable, minimum, multiply_add, select
from wavo.backends.native.language.writer import target
from wavo.backends.native.targets import Target
from wavo.graph.ops import Function

TASK_POSITIONS = 48  # a multiple of every target's `tile_rows`


@dataclass(frozen=True)
class Convolve(Kernel):
    taps: int  # in time
    band_taps: int
    band_stride: int
    dilation: int
    in_bands: int
    bands: int
    in_channels: int
    channels: int
    is_depthwise: bool
    activation: Function | None
    window_columns: tuple[str, str, str]  # of the row table; see `ops.Convolve`

    def scratch_bytes(self, target: Target) -> int:
        return 8 * self.taps * self.band_taps * target.tile_rows

    def write(
        self,
        task: Task,
        count: Value,
        table: Table,
        source: Floats,
        zeros: Floats,  # one position's input channels
        kernel: Floats,
        bias: Floats,
        out: Floats,
    ) -> None:
        height = target().tile_rows
        lanes = math.gcd(target().panel, self.channels)
        addresses = task.scratch.view(Words)  # [taps, band taps, positions of the tile]
        first = task.number * TASK_POSITIONS
        stop = minimum(first + TASK_POSITIONS, count * self.bands)
        for top in loop(first, stop, height):
            for row in loop(0, height):  # a tile's spare rows repeat the last position
                self._list_inputs(table, minimum(top + row, stop - 1), source, zeros, addresses + row)
            for channel in loop(0, self.channels, lanes):
                sums = [Variable(bias.vector(channel, lanes)) for _ in range(height)]
                for tap in loop(0, self.taps * self.band_taps):
                    inputs = [Floats.from_word(addresses[tap * height + index]) for index in range(height)]
                    self._add_tap(sums, inputs, kernel, tap, channel)
                for index, total in enumerate(sums):
                    y = FUNCTIONS[self.activation](total) if self.activation else total
                    out[minimum(top + index, stop - 1) * self.channels + channel] = y

    def _list_inputs(self, table: Table, position: Value, source: Floats, zeros: Floats, addresses: Words) -> None:
        middle, start, end = (table.get(position // self.bands, column) for column in self.window_columns)
        middle_band = position % self.bands * self.band_stride
        for tap in range(self.taps):
            row = middle + (tap - self.taps // 2) * self.dilation
            for band_tap in range(self.band_taps):
                band = middle_band + (band_tap - self.band_taps // 2)
                is_inside = (start <= row) & (row < end) & (band >= 0) & (band < self.in_bands)
                own = source + (row * self.in_bands + band) * self.in_channels
                place = (tap * self.band_taps + band_tap) * target().tile_rows
                addresses[place] = select(is_inside, own.address, zeros.address)

    def _add_tap(self, sums: list[Variable], inputs: list[Floats], kernel: Floats, tap: Value, channel: Value) -> None:
        lanes = sums[0].type.lanes
        if self.is_depthwise:
            weights = kernel.vector(tap * self.channels + channel, lanes)
            for total, x in zip(sums, inputs, strict=True):
                total.set(multiply_add(x.vector(channel, lanes), weights, total))
            return
        for in_channel in loop(0, self.in_channels):
            weights = kernel.vector((tap * self.in_channels + in_channel) * self.channels + channel, lanes)
            for total, x in zip(sums, inputs, strict=True):
                total.set(multiply_add(x[in_channel], weights, total))
