"""Dynamic time warping of one sequence's attention map."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.language.arrays import Floats
from wavo.backends.native.language.control import Kernel, Task, loop, when
from wavo.backends.native.language.values import Value, Variable, maximum, minimum, select


@dataclass(frozen=True)
class Warp(Kernel):
    width: int  # of the map: the most frames that a sequence may have
    smoothing: int  # frames on each side that are added up to find a token's peak
    before_peak: int  # the most frames that a token keeps before its peak
    after_peak: int  # and from its peak on
    sink: int  # opening frames that the first token attends to whatever they hold, so they count half

    def write(self, task: Task, table: Table, source: Floats, paths: Floats, out: Floats) -> None:
        """Finds the monotonic path with the most attention, then traces it back to give each token its frames."""
        start, end, frames = (table.get(task.number, column) for column in ("start", "end", "audio_end"))
        for row in loop(start, end):
            weights = source + row * self.width
            # A row of `paths` has the best path's total up to each frame, then the frames where those entered the row.
            totals = paths + row * (2 * self.width)
            above = paths + maximum(row - 1, start) * (2 * self.width)  # the totals of the token before
            total, entry = Variable(0.0), Variable(0)
            for frame in loop(0, frames):
                enters = (row > start) & (above[frame] > total)  # whether it is best for this token to begin here
                entry.set(select(enters, frame, entry))
                total.set(select(enters, above[frame], total) + weights[frame])
                totals[frame] = total
                # The integer's bits are stored unconverted among the floats, and `bits_as` reads them back below.
                totals[self.width + frame] = entry.to("i32")

        stop = Variable(frames)  # each token ends where the next begins
        for back in loop(0, end - start):  # the path leaves a row at frame `stop`, or else at the last frame
            row = end - 1 - back
            first = paths[(2 * row + 1) * self.width + minimum(stop, frames - 1)].bits_as("i32").to("i64")
            self._write_span(source + row * self.width, first, stop, row.equals(start), out + 2 * row)
            stop.set(first)

    def _write_span(self, weights: Floats, first: Value, stop: Value, is_first: Value, out: Floats) -> None:
        """Writes a token's frames [first, stop), trimmed to those around the peak of its smoothed attention."""
        out[0] = first.to("float")
        out[1] = stop.to("float")
        with when(stop - first > self.before_peak):  # else nothing would be trimmed, as `after_peak` is larger
            peak, highest = Variable(first), Variable(-1.0)
            for frame in loop(first, stop):
                total = Variable(0.0)
                for near in loop(maximum(frame - self.smoothing, first), minimum(frame + self.smoothing + 1, stop)):
                    total += weights[near]
                smooth = total * select(is_first & (frame < self.sink), 0.5, 1.0)
                peak.set(select(smooth > highest, frame, peak))
                highest.set(maximum(highest, smooth))
            out[0] = maximum(first, peak - self.before_peak).to("float")
            out[1] = minimum(stop, peak + self.after_peak).to("float")
