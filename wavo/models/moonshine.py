"""Moonshine tiny and base: a convolutional stem on raw samples, then full attention with rotary positions."""

import math
from collections.abc import Sequence

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.files.model_file import ModelFile
from wavo.graph.backend import Backend
from wavo.graph.ops import Activation, GroupNorm, Linear, Tensor, record
from wavo.graph.rows import Rows, Table, plain, spans, strided
from wavo.graph.weights import Floats, Weight
from wavo.models.moonshine_habits import MoonshineModel
from wavo.models.moonshine_layers import load_decoder, load_rotary
from wavo.models.speech import SpeechModel
from wavo.models.speech_layers import Side
from wavo.nn.layers import Conv, sequence

KERNELS, STRIDES = (127, 7, 3), (64, 3, 2)
MAX_SECONDS = 300  # base's widest activation then still fits WebGPU's guaranteed 128 MiB


def load(file: ModelFile) -> SpeechModel:
    decoder = load_decoder(file)
    return MoonshineModel(file, Encoder(file), decoder, pass_budget=lambda samples: decoder.max_positions)


class Encoder:
    frame_samples = math.prod(STRIDES)
    max_samples = MAX_SECONDS * SAMPLE_RATE
    is_incremental = False

    def __init__(self, file: ModelFile) -> None:
        side = Side(file, "encoder")
        width = side.width
        file.require("stt.moonshine.decoder.d_model", width)
        file.require("stt.moonshine.conv_stem.groupnorm_num_groups", 1)
        file.require("stt.moonshine.conv_stem.channels", [width, 2 * width, width])
        file.require("stt.moonshine.conv_stem.kernel_sizes", list(KERNELS))
        file.require("stt.moonshine.conv_stem.strides", list(STRIDES))

        def conv(index: int, channels: int, inputs: int) -> Conv:
            return side.conv(f"enc.conv.{index}", channels, inputs, KERNELS[index], Activation("gelu"))

        # With samples in rows of one stride, and a zero added to the kernel, the first layer spans two rows.
        kernel = np.pad(file.floats("enc.conv.0.weight", width, 1, KERNELS[0])[:, 0], ((0, 0), (0, 1)))
        first = Conv(2, sequence(Linear((Weight.from_floats(kernel),)), Activation("tanh")))
        self.convs = first, conv(1, 2 * width, width), conv(2, width, 2 * width)
        self.norm_weight = file.floats("enc.conv.norm.weight", width)
        self.norm_bias = file.floats("enc.conv.norm.bias", width)
        self.norm_epsilon = file.number("stt.moonshine.conv_stem.groupnorm_eps", 1e-5)
        turn = load_rotary(side)
        self.layers = [side.encoder_layer(block, side.heads(), turn) for block in side.blocks]
        self.final_norm = side.norm("enc.final_norm")

    def frames(self, samples: int) -> int:
        return _stem_lengths(samples)[-1]

    def record(self, incremental: bool) -> "EncoderTape":
        return EncoderTape(self)


class EncoderTape:
    """GroupNorm and attention both span the whole piece, so nothing carries over between runs."""

    def __init__(self, encoder: Encoder) -> None:
        self._samples = Tensor(Rows(dense=True), STRIDES[0])
        self._pieces = Rows()
        self._conv_rows = [Rows(dense=True) for _ in encoder.convs]
        self._cache = encoder.layers[0].self_attention.heads.new_cache()  # each layer in turn uses it

        tape = self._samples.tape
        x = encoder.convs[0](self._samples, self._conv_rows[0], tape)
        normed = record(
            GroupNorm(x.like(x.width), x, self._pieces, encoder.norm_weight, encoder.norm_bias, encoder.norm_epsilon)
        )
        x = encoder.convs[1](normed, self._conv_rows[1], tape)
        x = stem = encoder.convs[2](x, self._conv_rows[2], tape)
        self.pauses = [stem]
        for layer in encoder.layers:
            x = layer(x, self._cache)
            self.pauses.append(x)
        self.output = encoder.final_norm(x)
        self.stages = {"group_norm": normed, "stem": stem, "encoder": self.output}

    def feed(
        self, backend: Backend, pieces: Sequence[Floats], unchanged: int = 0, first_slot: int = 0
    ) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        first, second, third = zip(*(_stem_lengths(len(piece)) for piece in pieces), strict=True)
        blocks = [length + 1 for length in first]
        samples = np.empty((sum(blocks), STRIDES[0]), np.float32)
        for piece, rows in zip(pieces, np.split(samples, np.cumsum(blocks)[:-1]), strict=True):
            rows[-1] = 0  # the piece may end in it
            rows.reshape(-1)[: len(piece)] = piece[: rows.size]
        backend.reserve(self._cache, sum(third))
        tables = {
            self._samples.rows: plain(sum(blocks)),
            self._pieces: spans(first),
            self._conv_rows[0]: strided(first, blocks, 1),
            self._conv_rows[1]: strided(second, first, STRIDES[1]),
            self._conv_rows[2]: strided(third, second, STRIDES[2]),
        }
        return tables, {self._samples: samples}


def _stem_lengths(samples: int) -> list[int]:
    lengths = [samples]
    for kernel, stride in zip(KERNELS, STRIDES, strict=True):
        lengths.append(max(0, (lengths[-1] - kernel) // stride + 1))
    return lengths[1:]
