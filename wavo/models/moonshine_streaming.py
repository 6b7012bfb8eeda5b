"""Streaming Moonshine: a causal front end and sliding-window attention, so that old frames never change."""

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

_PREFIX = "stt.moonshine_streaming"
_WINDOW = 80  # samples that the front end takes at a time
_TAPS, _STRIDE = 5, 2  # of both convolutions
_FRAME = _WINDOW * _STRIDE * _STRIDE  # samples for each encoder frame


def load(file: ModelFile) -> SpeechModel:
    decoder = load_decoder(file)
    encoder = Encoder(file, decoder.embedding.width, decoder.max_positions)
    # The token limit of a single pass is the reference implementation's: 6.5 for each second, and 24 more.
    return MoonshineModel(file, encoder, decoder, pass_budget=lambda samples: int(6.5 * samples / SAMPLE_RATE) + 24)


class Encoder:
    frame_samples = _FRAME
    frame_cost = 1
    is_incremental = True

    def __init__(self, file: ModelFile, decoder_width: int, positions: int) -> None:
        loader = SpeechLoader(file, "encoder")
        width = loader.width
        file.require(f"{_PREFIX}.encoder.frame_len", _WINDOW)
        # The encoder's norms scale by 1 + weight. Conversion adds that 1 to the weights, so none is added here.
        file.require(f"{_PREFIX}.encoder_layernorm_unit_offset", True)

        gain = np.exp(np.minimum(file.floats("enc.embedder.comp.log_k", 1), 80)).repeat(_WINDOW)  # e^80 fits float32
        self.frontend = sequence(
            Norm(gain, file.number(f"{_PREFIX}.cmvn_eps", 1e-6), centred=True),
            Activation("asinh"),
            Linear((file.matrix("enc.embedder.linear.weight", width, _WINDOW),)),
            Activation("silu"),
        )
        self.convs = (
            loader.conv("enc.embedder.conv1", 2 * width, width, _TAPS, Activation("silu")),
            loader.conv("enc.embedder.conv2", width, 2 * width, _TAPS),
        )
        windows = file.integers(f"{_PREFIX}.encoder.sliding_windows")
        lefts, rights = windows[::2], windows[1::2]  # the frames that each layer sees on each side, counting its own
        # On the right, 0 means the same as 1: no frame ahead. A million frames is just a generous round bound.
        if len(windows) != 2 * len(loader.blocks) or min(lefts) < 1 or min(rights) < 0 or max(windows) >= 1e6:
            file.refuse("its sliding windows do not fit its encoder layers")
        self.layers = [
            loader.encoder_layer(block, loader.heads(behind=left - 1, ahead=max(right - 1, 0)), rope=None)
            for block, left, right in zip(loader.blocks, lefts, rights, strict=True)
        ]
        self.final_norm = loader.norm("enc.final_norm")
        self.positions = file.matrix("adapter.pos_emb.weight", positions, width)
        self.max_samples = positions * _FRAME
        self.project = sequence()  # the identity
        if width != decoder_width:
            self.project = Linear((file.matrix("adapter.proj.weight", decoder_width, width),))

    def frames(self, samples: int) -> int:
        return -(-samples // _FRAME)

    def record(self, backend: Backend, incremental: bool) -> "EncoderTape":
        return EncoderTape(self, backend, incremental)


class EncoderTape:
    """The encoder's ops. Each stage stores its rows in a cache, from which the next gathers those that it needs.

    A run therefore computes only frames that are new or were waiting for their right context. Without
    `incremental`, nothing need outlast a layer, and all layers share their caches.
    """

    def __init__(self, encoder: Encoder, backend: Backend, incremental: bool) -> None:
        self._backend = backend
        self._incremental = incremental
        self._windows = Tensor(Rows(dense=not incremental), _WINDOW)
        self._conv_rows = [Rows(dense=not incremental) for _ in encoder.convs]
        self._conv_caches: list[Cache] = []
        self._layer_rows: list[tuple[Rows, int]] = []  # of each layer that looks ahead: its rows, and how many frames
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

        cache_for = new_cache if incremental else functools.cache(new_cache)  # memoised, so layers share by role
        self.splits: list[Tensor] = []  # the tensors at which the tape may be split into shorter runs
        for layer in encoder.layers:
            if not incremental:  # an incremental run is too short to need splitting
                self.splits.append(x)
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
        self.stages = {"stem": stem, "encoder": encoded}  # for comparison with other implementations

    def _delay(self, x: Tensor, cache: Cache, rows: Rows) -> Tensor:
        """Stores `x`, and gathers `rows`, which begin earlier: they include the frames that awaited right context."""
        self._layer_caches.add(cache)
        Store(cache)(x)
        return gather(cache, taps=1, rows=rows, tape=x.tape)

    def feed(
        self, chunks: Sequence[Floats], unchanged: int = 0, first_slot: int = 0
    ) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        # These count the current stage's rows. Only an incremental run, of one chunk, has `settled` ones in its cache.
        lengths = [-(-len(chunk) // _WINDOW) for chunk in chunks]
        settled = unchanged // _WINDOW if self._incremental else 0
        first = first_slot * _FRAME // _WINDOW  # the slot at which the chunks begin in the stage's cache

        fresh = [np.pad(chunk[settled * _WINDOW :], (0, -len(chunk) % _WINDOW)) for chunk in chunks]
        tables = {self._windows.rows: _shifted(packed(lengths)[settled:], first, first)}
        for rows, cache in zip(self._conv_rows, self._conv_caches, strict=True):
            self._backend.reserve(cache, first + sum(lengths))
            source_lengths = lengths
            lengths = [-(-length // _STRIDE) for length in lengths]
            settled = -(-settled // _STRIDE)
            outputs = strided(lengths, source_lengths, _STRIDE, padding=_TAPS - 1)[settled:]  # causal padding
            tables[rows] = _shifted(outputs, first // _STRIDE, first)
            first //= _STRIDE
        for cache in self._layer_caches:
            self._backend.reserve(cache, first + sum(lengths))
        frames = _shifted(packed(lengths), first, first)
        for rows, ahead in self._layer_rows:
            settled = max(settled - ahead, 0)  # the last `ahead` frames see keys that have changed
            tables[rows] = frames[settled:]
        return tables, {self._windows: np.concatenate(fresh).reshape(-1, _WINDOW)}


def _shifted(rows: Table, slots: int, source_slots: int) -> Table:
    """Shifts rows in place: by `slots` in the cache that they fill, by `source_slots` in the one that they read."""
    for column in ("slot", "start", "end"):
        rows[column] += slots
    for column in ("source", "source_start", "source_end"):
        rows[column] += source_slots
    return rows
