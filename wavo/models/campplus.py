"""CAM++, which makes a voice's embedding: a residual network on a filter bank, a densely connected TDNN, and pooling.

Every batch norm that follows a convolution is folded into it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.formats.model_file import ModelFile
from wavo.graph.ops import (
    LEAST_POWER,
    Activation,
    Append,
    Filters,
    Function,
    InstanceNorm,
    Linear,
    Pool,
    Tensor,
    record,
)
from wavo.graph.rows import Rows, Table, spans, strided
from wavo.graph.weights import F16, CoarselyRoundable, Floats
from wavo.models import mel
from wavo.models.loaders import batch_norm
from wavo.nn.layers import Conv, Module, sequence

WINDOW_FRAMES = 150  # in each input; the gates' pooling is as simple as here only up to 200
_BANDS, _FFT_SIZE, _LOWEST_HERTZ = 80, 512, 20
_PRE_EMPHASIS, _TAPER_POWER, _POWER_FLOOR = 0.97, 0.85, 2.0**-23
_CHANNELS = 32  # of the residual network, and of what each dense layer appends
_TDNN_TAPS, _TDNN_STRIDE = 5, 2
_BOTTLENECK, _GATE_WIDTH, _EMBEDDING = 128, 64, 192
_DENSE_BLOCKS = (12, 1), (24, 2), (16, 2)  # layers, and their dilation
_WIDTH_STEP = 128  # the growing rows are padded with zeros to multiples of this, so that few kernels serve all layers
_RELU = Activation("relu")


@dataclass(frozen=True)
class ResidualBlock:
    conv1: Filters
    conv2: Filters
    shortcut: Filters | None

    def __call__(self, x: Tensor) -> Tensor:
        return _RELU((self.shortcut(x) if self.shortcut else x) + self.conv2(self.conv1(x)))


@dataclass(frozen=True, kw_only=True)
class DenseLayer:
    """Appends to each row a convolution of it, masked by gates that see the whole window: context-aware masking."""

    width: int  # of its input, without the padding
    bottleneck: Module
    local: Filters
    gates: Module

    def __call__(self, x: Tensor, windows: Rows) -> Tensor:
        hidden = self.bottleneck(x)
        gates = self.gates(record(Pool(Tensor(windows, hidden.width, x.tape), hidden)))
        return record(Append(x.like(_padded(self.width + _CHANNELS)), x, self.width, self.local(hidden), gates))


class CamPlusPlus:
    hop = mel.HOP
    window_samples = WINDOW_FRAMES * mel.HOP + mel.WINDOW

    def __init__(self, file: ModelFile) -> None:
        self.mel = _filter_bank()
        self.head = _load_head(file)
        self.tdnn = _load_tdnn(file)
        self.blocks: list[tuple[list[DenseLayer], Module]] = []  # each with the transit that halves its width
        width = _BOTTLENECK
        for number, (count, dilation) in enumerate(_DENSE_BLOCKS, 1):
            names = [f"xvector.block{number}.tdnnd{index + 1}" for index in range(count)]
            layers = [_load_layer(file, name, width + index * _CHANNELS, dilation) for index, name in enumerate(names)]
            width += count * _CHANNELS
            halving = _linear(file.floats(f"xvector.transit{number}.linear.weight", width // 2, width, 1)[..., 0])
            self.blocks.append(
                (layers, sequence(_norm_relu(file, f"xvector.transit{number}.nonlinear", width), halving))
            )
            width //= 2
        self.final_norm = _norm_relu(file, "xvector.out_nonlinear", width)
        scale, shift = batch_norm(file, "xvector.dense.nonlinear.batchnorm", _EMBEDDING, is_affine=False)
        dense = file.floats("xvector.dense.linear.weight", _EMBEDDING, 2 * width, 1)[..., 0]
        self.dense = _linear(dense * scale[:, None], shift)

    def record(self) -> "EmbedderTape":
        return EmbedderTape(self)


class EmbedderTape:
    def __init__(self, network: CamPlusPlus) -> None:
        self._mel = mel.LogMelTape(network.mel)
        self._windows = Rows()
        self._dense_rows = Rows(dense=True)
        log_mel = self._mel.output
        x = network.head(record(InstanceNorm(log_mel.like(_BANDS), log_mel, self._mel.chunks, epsilon=None)))
        x = network.tdnn(x, self._dense_rows, x.tape)
        for layers, transit in network.blocks:
            for layer in layers:
                x = layer(x, self._windows)
            x = transit(x)
        x = network.final_norm(x)
        self.output = network.dense(record(Pool(Tensor(self._windows, 2 * x.width, x.tape), x)))

    def feed(self, windows: Sequence[Floats]) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        tables, inputs = self._mel.feed(windows)
        lengths = [WINDOW_FRAMES // _TDNN_STRIDE] * len(windows)
        tables[self._dense_rows] = strided(lengths, [WINDOW_FRAMES] * len(windows), _TDNN_STRIDE, _TDNN_TAPS // 2)
        tables[self._windows] = spans(lengths)
        return tables, inputs


def _filter_bank() -> mel.LogMel:
    """Kaldi's. Each frame loses its mean, is pre-emphasised within itself, and is tapered."""
    identity = np.eye(mel.WINDOW)
    preceding = np.eye(mel.WINDOW, k=-1)
    preceding[0, 0] = 1  # the first sample precedes itself
    emphasised = (identity - _PRE_EMPHASIS * preceding) @ (identity - 1 / mel.WINDOW)
    shaping = np.hanning(mel.WINDOW)[:, None] ** _TAPER_POWER * emphasised

    edges = np.linspace(math.log1p(_LOWEST_HERTZ / 700), math.log1p(SAMPLE_RATE / 2 / 700), _BANDS + 2)  # mels / 1127
    mels = np.log1p(np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE) / 700)
    filters = np.array([np.interp(mels, edges[band : band + 3], (0, 1, 0)) for band in range(_BANDS)])
    # The factor moves the model's floor to that of the logarithm. It goes again with each band's mean.
    return mel.LogMel(shaping, filters * LEAST_POWER / _POWER_FLOOR)


def _load_head(file: ModelFile) -> Module:
    """The residual network. Its output has an eighth of the bands."""

    def conv(name: str, norm: str, activation: Function | None, band_stride: int = 1, taps: int = 3) -> Filters:
        inputs = 1 if name == "conv1" else _CHANNELS
        scale, shift = batch_norm(file, f"head.{norm}", _CHANNELS)
        by_channel = file.floats(f"head.{name}.weight", _CHANNELS, inputs, taps, taps)  # the last is time
        kernel = by_channel.transpose(3, 2, 1, 0) * scale
        if inputs == 1:
            kernel *= math.log(10)  # the features' logarithm is decimal, where the model's is natural
        return Filters(np.ascontiguousarray(kernel), shift, activation, band_stride)

    def block(name: str, stride: int) -> ResidualBlock:
        shortcut = conv(f"{name}.shortcut.0", f"{name}.shortcut.1", None, stride, taps=1) if stride > 1 else None
        conv1 = conv(f"{name}.conv1", f"{name}.bn1", "relu", stride)
        return ResidualBlock(conv1, conv(f"{name}.conv2", f"{name}.bn2", None), shortcut)

    blocks = [block(f"layer{layer}.{index}", stride) for layer in (1, 2) for index, stride in enumerate((2, 1))]
    return sequence(conv("conv1", "bn1", "relu"), *blocks, conv("conv2", "bn2", "relu", band_stride=2))


def _load_tdnn(file: ModelFile) -> Conv:
    bands = _BANDS // 8
    scale, shift = batch_norm(file, "xvector.tdnn.nonlinear.batchnorm", _BOTTLENECK)
    kernel = file.floats("xvector.tdnn.linear.weight", _BOTTLENECK, _CHANNELS * bands, _TDNN_TAPS)
    by_tap = kernel.reshape(_BOTTLENECK, _CHANNELS, bands, _TDNN_TAPS).transpose(0, 3, 2, 1).reshape(_BOTTLENECK, -1)
    return Conv(_TDNN_TAPS, sequence(_linear(by_tap * scale[:, None], shift), _RELU))


def _load_layer(file: ModelFile, name: str, width: int, dilation: int) -> DenseLayer:
    def gate(part: str, rows: int, inputs: int, factor: float = 1.0) -> Linear:
        weight = file.floats(f"{name}.cam_layer.{part}.weight", rows, inputs, 1)[..., 0]
        return _linear(factor * weight, file.floats(f"{name}.cam_layer.{part}.bias", rows))

    scale, shift = batch_norm(file, f"{name}.nonlinear2.batchnorm", _BOTTLENECK)
    weight = file.floats(f"{name}.linear1.weight", _BOTTLENECK, width, 1)[..., 0] * scale[:, None]
    narrowing = _linear(np.pad(weight, ((0, 0), (0, _padded(width) - width))), shift)
    local = file.floats(f"{name}.cam_layer.linear_local.weight", _CHANNELS, _BOTTLENECK, 3).T[:, None].copy()
    # The gates see the sum of the window's mean and the mean of its 100-row segment, and a window has only one.
    squeeze, excite = gate("linear1", _GATE_WIDTH, _BOTTLENECK, factor=2), gate("linear2", _CHANNELS, _GATE_WIDTH)
    return DenseLayer(
        width=width,
        bottleneck=sequence(_norm_relu(file, f"{name}.nonlinear1", width), narrowing, _RELU),
        local=Filters(local, np.zeros(_CHANNELS, np.float32), dilation=dilation),
        gates=sequence(squeeze, _RELU, excite, Activation("sigmoid")),
    )


def _norm_relu(file: ModelFile, name: str, width: int) -> Filters:
    """A batch norm and a ReLU, as a depthwise convolution of one tap."""
    scale, shift = (np.pad(each, (0, _padded(width) - width)) for each in batch_norm(file, f"{name}.batchnorm", width))
    return Filters(scale[None, None, None], shift, "relu", is_depthwise=True)


def _linear(weight: Floats, bias: Floats | None = None) -> Linear:
    return Linear((CoarselyRoundable(F16, np.ascontiguousarray(weight, np.float16).view(np.uint8)),), bias)


def _padded(width: int) -> int:
    return -(-width // _WIDTH_STEP) * _WIDTH_STEP
