"""Brings windows of samples to an even level, one after another, as a single task."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.functions import exp, log
from wavo.backends.native.kernels.parts.statistics import mean_and_variance
from wavo.backends.native.language import Floats, Kernel, Task, Value, loop, maximum, strips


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
            samples, window = source + row * self.hop, out + row * (heard + self.context)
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
