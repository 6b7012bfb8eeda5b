"""Streaming Moonshine: a causal frontend and windowed attention, so that old frames never change."""

import functools
from collections.abc import Sequence

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.formats.model_file import ModelFile
from wavo.graph.backend import Backend
from wavo.graph.ops import Activation, Cache, Linear, Norm, Store, Tensor, gather
from wavo.graph.rows import Rows, Table, packed, strided
from wavo.graph.weights import Floats
from wavo.models.loaders import SpeechLoader
from wavo.models.moonshine import MoonshineModel, load_decoder
from wavo.models.speech import SpeechModel
from wavo.nn.layers import sequence, with_positions

PREFIX = "stt.moonshine_streaming"
WINDOW = 80  # samples that the frontend takes at a time
TAPS, STRIDE = 5, 2  # of both convolutions
FRAME = WINDOW * STRIDE * STRIDE


def load(file: ModelFile) -> SpeechModel:
    decoder = load_decoder(file)
    encoder = Encoder(file, decoder.embedding.width, decoder.max_positions)
    return MoonshineModel(file, encoder, decoder, pass_budget=lambda samples: int(6.5 * samples / SAMPLE_RATE) + 24)


class Encoder:
    frame_samples = FRAME
    is_incremental = True

    def __init__(self, file: ModelFile, decoder_width: int, positions: int) -> None:
        loader = SpeechLoader(file, "encoder")
        width = loader.width
        file.require(f"{PREFIX}.encoder.frame_len", WINDOW)
        file.require(f"{PREFIX}.encoder_layernorm_unit_offset", True)

        gain = np.exp(np.minimum(file.floats("enc.embedder.comp.log_k", 1), 80)).repeat(WINDOW)
        self.frontend = sequence(
            Norm(gain, file.number(f"{PREFIX}.cmvn_eps", 1e-6), centred=True),
            Activation("asinh"),
            Linear((file.matrix("enc.embedder.linear.weight", width, WINDOW),)),
            Activation("silu"),
        )
        self.convs = (
            loader.conv("enc.embedder.conv1", 2 * width, width, TAPS, Activation("silu")),
            loader.conv("enc.embedder.conv2", width, 2 * width, TAPS),
        )
        windows = file.integers(f"{PREFIX}.encoder.sliding_windows")
        if (
            len(windows) != 2 * len(loader.blocks)
            or min(windows[::2]) < 1
            or not 0 <= min(windows) <= max(windows) < 1e6
        ):
            file.refuse("its sliding windows do not fit its encoder layers")
        self.layers = [
            loader.encoder_layer(block, loader.heads(behind=left - 1, ahead=max(right - 1, 0)), None)
            for block, left, right in zip(loader.blocks, windows[::2], windows[1::2], strict=True)
        ]
        self.final_norm = loader.norm("enc.final_norm")
        self.positions = file.matrix("adapter.pos_emb.weight", positions, width)
        self.max_samples = positions * FRAME
        self.project = sequence()
        if width != decoder_width:
            self.project = Linear((file.matrix("adapter.proj.weight", decoder_width, width),))

    def frames(self, samples: int) -> int:
        return -(-samples // FRAME)

    def record(self, incremental: bool) -> "EncoderTape":
        return EncoderTape(self, incremental)


class EncoderTape:
    """Every stage leaves its rows in a cache, and the next gathers from it the rows that it still owes.

    A run therefore computes only frames that are new or were waiting for later ones. Without
    `incremental`, nothing need outlast a layer, and all layers share their caches.
    """

    def __init__(self, encoder: Encoder, incremental: bool) -> None:
        self._incremental = incremental
        self._windows = Tensor(Rows(dense=not incremental), WINDOW)
        self._conv_rows = [Rows(dense=not incremental) for _ in encoder.convs]
        self._conv_caches: list[Cache] = []
        self._layer_rows: list[tuple[Rows, int]] = []  # each with how far it looks ahead
        self._layer_caches: set[Cache] = set()

        x = encoder.frontend(self._windows)
        tape = self._windows.tape
        for conv, rows in zip(encoder.convs, self._conv_rows, strict=True):
            self._conv_caches.append(Cache(x.width))
            Store(self._conv_caches[-1])(x)
            x = conv(self._conv_caches[-1], rows, tape)
        stem = x

        def new_cache(role: str, width: int, head_size: int | None = None) -> Cache:
            return Cache(width, head_size)

        cache_for = new_cache if incremental else functools.cache(new_cache)
        self.pauses: list[Tensor] = []
        for layer in encoder.layers:
            if not incremental:  # such a run is short anyway
                self.pauses.append(x)
            attention = layer.self_attention
            keys = cache_for("keys", attention.heads.cache_width, attention.heads.size)
            queries = attention.store(layer.self_norm(x), keys)
            self._layer_caches.add(keys)
            if attention.heads.ahead:
                rows = Rows(dense=not incremental)
                self._layer_rows.append((rows, attention.heads.ahead))
                x = self._delay(x, cache_for("residual", x.width), rows)
                queries = self._delay(queries, cache_for("queries", queries.width), rows)
            x = x + attention.attend(queries, keys)
            x = x + layer.mlp(x)
        encoded = encoder.final_norm(x)
        self.output = encoder.project(with_positions(encoded, encoder.positions))
        self.stages = {"stem": stem, "encoder": encoded}

    def _delay(self, x: Tensor, cache: Cache, rows: Rows) -> Tensor:
        self._layer_caches.add(cache)
        Store(cache)(x)
        return gather(cache, 1, rows, x.tape)

    def feed(
        self, backend: Backend, chunks: Sequence[Floats], unchanged: int = 0, first_slot: int = 0
    ) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        # These three count rows of the current stage.
        lengths = [-(-len(chunk) // WINDOW) for chunk in chunks]
        settled = unchanged // WINDOW if self._incremental else 0
        first = first_slot * FRAME // WINDOW

        fresh = [np.pad(chunk[settled * WINDOW :], (0, -len(chunk) % WINDOW)) for chunk in chunks]
        tables = {self._windows.rows: _moved(packed(lengths)[settled:], first, first)}
        for rows, cache in zip(self._conv_rows, self._conv_caches, strict=True):
            backend.reserve(cache, first + sum(lengths))
            source_lengths = lengths
            lengths = [-(-length // STRIDE) for length in lengths]
            settled = -(-settled // STRIDE)
            outputs = strided(lengths, source_lengths, STRIDE, padding=TAPS - 1)[settled:]
            tables[rows] = _moved(outputs, first // STRIDE, first)
            first //= STRIDE
        for cache in self._layer_caches:
            backend.reserve(cache, first + sum(lengths))
        frames = _moved(packed(lengths), first, first)
        for rows, ahead in self._layer_rows:
            settled = max(settled - ahead, 0)
            tables[rows] = frames[settled:]
        return tables, {self._windows: np.concatenate(fresh).reshape(-1, WINDOW)}


def _moved(rows: Table, slots: int, source_slots: int) -> Table:
    """The same rows, further on in the cache that they fill and in the one that they gather from."""
    for column in ("slot", "start", "end"):
        rows[column] += slots
    for column in ("source", "source_start", "source_end"):
        rows[column] += source_slots
    return rows
