"""The voice detector's own kernels: levelling, a spectrum and an LSTM."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.functions import exp, log, mean_and_variance, sigmoid, tanh
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.kernels.parts.tiles import lines_to_rows, rows_to_lines
from wavo.backends.native.language.arrays import Bytes, Floats, Words
from wavo.backends.native.language.control import Kernel, Task, call, loop, repeat_while, strips
from wavo.backends.native.language.values import Value, Variable, maximum, minimum, multiply_add, select, sqrt, zeros
from wavo.backends.native.language.writer import target
from wavo.backends.native.targets import Target

# Brings windows of samples to an even level, one after another, as a single task.


@dataclass(frozen=True)
class Level(Kernel):
    context: int
    hop: int
    lopsided: float
    release: float
    least: float
    target: float

    def write(self, task: Task, count: Value, source: Floats, peak: Floats, out: Floats) -> None:
        heard = self.context + self.hop
        for row in loop(0, count):
            samples = source + row * self.hop
            window = out + row * (heard + self.context)
            mean, _ = mean_and_variance(samples, heard, centred=True)
            for at, lanes in strips(heard):
                centred = samples.vector(at, lanes) - mean
                window[at] = maximum(centred, centred * self.lopsided)
            mean, variance = mean_and_variance(window, heard, centred=True)
            log_rms = 0.5 * log(maximum(variance, self.least**2))
            peak[0] = log_peak = maximum(log_rms, peak[0] - self.release)
            gain = self.target / exp(log_peak)
            for at, lanes in strips(heard):
                window[at] = (window.vector(at, lanes) - mean) * gain
            for at in loop(0, self.context):
                window[heard + at] = window[heard - 2 - at]


# The magnitudes of some frames' Fourier transforms.
# Each lane is a frame. Two real frames make one complex transform, so a task has a frame for each column of a tile.


@dataclass(frozen=True)
class Spectrum(Kernel):
    size: int  # a power of two
    hop: int
    width: int  # of an output row

    def scratch_bytes(self, target: Target) -> int:
        return 4 * target.panel * max(self.size, self.width)

    def write(
        self,
        task: Task,
        count: Value,
        table: Table,
        source: Floats,
        window: Floats,
        order: Words,
        roots: Floats,
        out: Floats,
    ) -> None:
        """`order` reverses the bits of an index, and `roots` has the real and imaginary parts of those of unity."""
        panel = target().panel
        lanes = target().lanes
        points = task.scratch.view(Floats)
        first = task.number * panel
        frames = minimum(count - first, panel)
        rows_to_lines(
            lambda frame: source + table.get(first + frame, "source") * self.hop,
            frames,
            self.size,
            lambda sample: points + order[sample] * panel,
        )
        for sample in loop(0, self.size):
            points[order[sample] * panel] = points.vector(order[sample] * panel, panel) * window[sample]

        self._transform(points, roots)
        for frequency in loop(0, self.size // 2 + 1):
            # A real frame's transform is symmetric, which tells the two apart.
            (real, imaginary), (mirror_real, mirror_imaginary) = (
                _complex(points, index) for index in (frequency, (self.size - frequency) % self.size)
            )
            points[frequency * panel] = _size(real + mirror_real, imaginary - mirror_imaginary) * 0.5
            points[frequency * panel + lanes] = _size(imaginary + mirror_imaginary, real - mirror_real) * 0.5
        for at in loop((self.size // 2 + 1) * panel, self.width * panel, lanes):
            points[at] = zeros()
        lines_to_rows(points, frames, self.width, out + first * self.width, self.width)

    def _transform(self, points: Floats, roots: Floats) -> None:
        """Cooley and Tukey's, in place, from points in bit-reversed order."""
        span = Variable(1)
        with repeat_while(lambda: span < self.size):
            for place in loop(0, span):
                root = roots + place * self.size // span
                cosine, sine = root[0], root[1]
                for low in loop(place, self.size, 2 * span):
                    (real, imaginary) = _complex(points, low)
                    (high_real, high_imaginary) = _complex(points, low + span)
                    turned_real = multiply_add(high_real, cosine, -high_imaginary * sine)
                    turned_imaginary = multiply_add(high_real, sine, high_imaginary * cosine)
                    _set_complex(points, low, real + turned_real, imaginary + turned_imaginary)
                    _set_complex(points, low + span, real - turned_real, imaginary - turned_imaginary)
            span.set(2 * span)


def _complex(points: Floats, index: Value) -> tuple[Value, Value]:
    return points.vector(index * target().panel), points.vector(index * target().panel + target().lanes)


def _set_complex(points: Floats, index: Value, real: Value, imaginary: Value) -> None:
    points[index * target().panel] = real
    points[index * target().panel + target().lanes] = imaginary


def _size(real: Value, imaginary: Value) -> Value:
    return sqrt(multiply_add(real, real, imaginary * imaginary))


# An LSTM's steps, one row after another, as a single task.


@dataclass(frozen=True)
class Lstm(Kernel):
    size: int  # a whole number of panels

    def scratch_bytes(self, target: Target) -> int:
        return 4 * 4 * self.size

    def write(
        self, task: Task, count: Value, source: Floats, initial: Floats, product: Value, panels: Bytes, out: Floats
    ) -> None:
        size = self.size
        panel = target().panel
        recurrent = task.scratch.view(Floats)
        for row in loop(0, count):
            state = out + row * (2 * size)
            before = Floats(select(row > 0, (state + -2 * size).pointer, initial.pointer))
            for step in loop(0, 4 * size, panel):
                # Back and forth, since the panels that were read last are still in the nearest cache.
                column = select((row % 2).equals(0), step, 4 * size - panel - step)
                call(product, panels + column * (2 * size), before, 1, recurrent + column)
            for at in loop(0, size, target().lanes):
                remember, forget, candidate, show = (
                    source.vector(row * (4 * size) + gate * size + at) + recurrent.vector(gate * size + at)
                    for gate in range(4)
                )
                state[size + at] = cell = sigmoid(forget) * before.vector(size + at) + sigmoid(remember) * tanh(
                    candidate
                )
                state[at] = sigmoid(show) * tanh(cell)
