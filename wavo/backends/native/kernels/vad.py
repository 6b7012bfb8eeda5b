"""The kernels that only the voice activity detector (VAD) uses: levelling, a spectrum and an LSTM."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.functions import exp, log, lstm_cell, mean_and_variance
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.kernels.parts.tiles import lines_to_rows, rows_to_lines
from wavo.backends.native.language.arrays import Bytes, Floats, Words
from wavo.backends.native.language.control import Kernel, Task, call, loop, repeat_while, strips
from wavo.backends.native.language.values import Value, Variable, maximum, minimum, multiply_add, select, sqrt, zeros
from wavo.backends.native.language.writer import target
from wavo.backends.native.targets import Target


@dataclass(frozen=True)
class Level(Kernel):
    context: int  # samples before a frame that its window includes; as many are mirrored after it
    hop: int  # samples in a frame
    lopsided: float  # the gain of negative samples, at most 1; the distortion restores a telephone's lost fundamental
    release: float  # how far the logarithm of the recent peak RMS, kept in `peak`, falls in each frame
    least: float  # the floor of that peak
    target: float  # the RMS that the peak is brought to

    def write(self, task: Task, count: Value, source: Floats, peak: Floats, out: Floats) -> None:
        """Brings each VAD frame, with its context, to an even level. One task does all the frames, in order."""
        length = self.context + self.hop
        for row in loop(0, count):
            samples = source + row * self.hop
            window = out + row * (length + self.context)
            mean, _ = mean_and_variance(samples, length, centred=True)
            for at, lanes in strips(length):
                centred = samples.vector(at, lanes) - mean
                window[at] = maximum(centred, centred * self.lopsided)
            mean, variance = mean_and_variance(window, length, centred=True)
            log_rms = 0.5 * log(maximum(variance, self.least**2))
            peak[0] = log_peak = maximum(log_rms, peak[0] - self.release)
            gain = self.target / exp(log_peak)
            for at, lanes in strips(length):
                window[at] = (window.vector(at, lanes) - mean) * gain
            for at in loop(0, self.context):  # reflection padding
                window[length + at] = window[length - 2 - at]


@dataclass(frozen=True)
class Spectrum(Kernel):
    """FFT magnitudes, a frame to a lane. A task has `Target.panel` frames, as two real frames share one complex FFT."""

    size: int  # samples in a frame: a power of two
    hop: int  # samples in one unit of the table's `source`, which says where a frame begins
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
        """Transforms one task's frames. `order` is the bit reversal, and `roots` has the complex roots of unity."""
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
            # A real frame's transform is conjugate-symmetric, which separates the two frames that share an FFT.
            mirror = (self.size - frequency) % self.size
            real, imaginary = _complex(points, frequency)
            mirror_real, mirror_imaginary = _complex(points, mirror)
            points[frequency * panel] = _modulus(real + mirror_real, imaginary - mirror_imaginary) * 0.5
            points[frequency * panel + lanes] = _modulus(imaginary + mirror_imaginary, real - mirror_real) * 0.5
        for at in loop((self.size // 2 + 1) * panel, self.width * panel, lanes):  # pads past the last frequency
            points[at] = zeros()
        lines_to_rows(points, frames, self.width, out + first * self.width, self.width)

    def _transform(self, points: Floats, roots: Floats) -> None:
        """Runs the Cooley-Tukey FFT in place, on points in bit-reversed order."""
        span = Variable(1)  # the length of the transforms that are joined in pairs
        with repeat_while(lambda: span < self.size):
            for place in loop(0, span):
                root = roots + place * self.size // span  # root number place × size / (2 × span), of two floats
                cosine, sine = root[0], root[1]
                for low in loop(place, self.size, 2 * span):
                    real, imaginary = _complex(points, low)
                    high_real, high_imaginary = _complex(points, low + span)
                    rotated_real = multiply_add(high_real, cosine, -high_imaginary * sine)
                    rotated_imaginary = multiply_add(high_real, sine, high_imaginary * cosine)
                    _set_complex(points, low, real + rotated_real, imaginary + rotated_imaginary)
                    _set_complex(points, low + span, real - rotated_real, imaginary - rotated_imaginary)
            span.set(2 * span)


def _complex(points: Floats, index: Value) -> tuple[Value, Value]:  # a point is two vectors: real, then imaginary
    return points.vector(index * target().panel), points.vector(index * target().panel + target().lanes)


def _set_complex(points: Floats, index: Value, real: Value, imaginary: Value) -> None:
    points[index * target().panel] = real
    points[index * target().panel + target().lanes] = imaginary


def _modulus(real: Value, imaginary: Value) -> Value:
    return sqrt(multiply_add(real, real, imaginary * imaginary))


@dataclass(frozen=True)
class Lstm(Kernel):
    size: int  # of the hidden state: a whole number of panels

    def scratch_bytes(self, target: Target) -> int:
        return 4 * 4 * self.size  # four gates, in floats

    def write(
        self, task: Task, count: Value, source: Floats, initial: Floats, product: Value, panels: Bytes, out: Floats
    ) -> None:  # `product` is the address of the `Product` routine, which multiplies rows by one of the `panels`
        """Runs an LSTM step for each row. One task does all the rows, in order."""
        size = self.size
        panel = target().panel
        recurrent = task.scratch.view(Floats)  # the recurrent weight × hidden; `source` has the input's share
        for row in loop(0, count):
            state = out + row * (2 * size)  # [hidden | cell]
            before = Floats(select(row > 0, (state + -2 * size).pointer, initial.pointer))
            for step in loop(0, 4 * size, panel):  # multiplies 1 row, the hidden state in `before`, by each panel
                # Alternate rows go through the panels backwards, since those read last are still in the L1 cache.
                column = select((row % 2).equals(0), step, 4 * size - panel - step)
                row_bytes = 2 * size  # of the weight, which is F16
                call(product, panels + column * row_bytes, before, 1, recurrent + column)
            for at in loop(0, size, target().lanes):
                places = [gate * size + at for gate in range(4)]
                gates = [source.vector(row * (4 * size) + place) + recurrent.vector(place) for place in places]
                state[at], state[size + at] = lstm_cell(gates, before.vector(size + at))
