"""Parakeet TDT: a FastConformer encoder on a log-mel spectrogram, and a token-and-duration transducer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.formats.mel_filters import slaney_filters
from wavo.formats.model_file import MAX_LAYERS, ModelFile
from wavo.graph.backend import Backend
from wavo.graph.ops import (
    Activation,
    Attend,
    Cache,
    Filters,
    Function,
    Heads,
    InstanceNorm,
    Linear,
    Norm,
    RelativePositions,
    Store,
    Tensor,
    record,
)
from wavo.graph.rows import Rows, Table, packed, plain, strided, table
from wavo.graph.weights import F16, F32, CoarselyRoundable, Floats, Weight
from wavo.languages import language_code
from wavo.models import mel
from wavo.models.loaders import SpeechLoader, batch_norm
from wavo.models.speech import LanguageDetector, Prepared, SpeechModel
from wavo.nn.encoder import Encoder
from wavo.nn.layers import Module, sequence
from wavo.nn.sampler import LogitBias
from wavo.nn.transducer import LstmLayer, Transducer

_FFT_SIZE = 512
_PRE_EMPHASIS = 0.97
_POWER_OFFSET = 2**-24  # added before the logarithm
_EPSILON = 1e-5  # of every norm
_HALVINGS = 3  # of time and frequency, by the subsampling
_MAX_FRAMES = 450  # in a chunk: 36 s. Each block keeps an embedding of every distance within it
_STRIPS_IN_RUN = 24  # a strip of subsampling has this many times fewer frames than an encoder run, as each takes 260 kB
_SHORT_CHUNK, _PADDING = SAMPLE_RATE, SAMPLE_RATE // 10  # samples; a shorter chunk gets this much noise at each end
_NOISE = 0.03  # of the chunk's own level: 30 dB down
_DESIGN: dict[str, str | int] = {  # the keys that describe it, with the only values that are implemented
    "frontend.type": "mel",
    "frontend.sample_rate": SAMPLE_RATE,
    "frontend.n_fft": _FFT_SIZE,
    "frontend.win_length": mel.WINDOW,
    "frontend.hop_length": mel.HOP,
    "frontend.window": "hann",
    "frontend.normalize": "per_feature",
    "parakeet.head_kind": "tdt",
    "parakeet.joint.activation": "relu",
    "parakeet.encoder.subsampling_factor": 2**_HALVINGS,
    "parakeet.encoder.use_bias": False,
    "parakeet.encoder.xscaling": False,
    "parakeet.encoder.att_context_left": -1,
    "parakeet.encoder.att_context_right": -1,
    "parakeet.encoder.conv_norm_type": "batch_norm",
}


def load(file: ModelFile) -> SpeechModel:
    for key, value in _DESIGN.items():
        file.require(f"stt.{key}", value)
    loader = SpeechLoader(file, "encoder", has_biases=True)
    return ParakeetModel(file, FastConformer(loader), _load_transducer(loader))


@dataclass(frozen=True, kw_only=True)
class RelativeAttention:
    """Attention whose score is ((q + u)·k + (q + v)·p) / √size, where p embeds the distance from key to query."""

    qkv_proj: Linear  # its bias adds u to the queries
    position_proj: Linear  # makes p of a distance's sinusoids
    position_bias: Floats  # v - u
    out_proj: Linear
    heads: Heads

    def positions(self, sinusoids: Tensor) -> RelativePositions:
        """Records the embedding of every distance, which no audio changes."""
        embeddings = Cache(self.position_proj.width, self.heads.size, is_compact=True)
        Store(embeddings)(self.position_proj(sinusoids))
        return RelativePositions(embeddings, _MAX_FRAMES - 1, self.position_bias)

    def __call__(self, x: Tensor, cache: Cache, positions: RelativePositions) -> Tensor:
        queries = Store(cache)(self.qkv_proj(x))
        return self.out_proj(record(Attend(x.like(x.width), queries, cache, self.heads, relative=positions)))


@dataclass(frozen=True, kw_only=True)
class ConformerBlock:
    ff1: Module  # each module but attention includes its norm
    attention_norm: Norm
    attention: RelativeAttention
    convolution: Module
    ff2: Module
    out_norm: Norm

    def __call__(self, x: Tensor, cache: Cache, positions: RelativePositions) -> Tensor:
        half = Activation("half")
        x = x + half(self.ff1(x))
        x = x + self.attention(self.attention_norm(x), cache, positions)
        x = x + self.convolution(x)
        x = x + half(self.ff2(x))
        return self.out_norm(x)


class FastConformer:
    frame_samples = 2**_HALVINGS * mel.HOP
    frame_cost = 2  # a frame is much longer and wider than those of other models
    max_samples = _MAX_FRAMES * frame_samples
    is_incremental = False

    def __init__(self, loader: SpeechLoader) -> None:
        file = loader.file
        bands = file.integer("stt.frontend.num_mels", high=512)
        channels = loader.integer("subsampling_channels", high=4096)
        if bands % 2**_HALVINGS or channels % 4:
            file.refuse(f"{bands} mel bands and {channels} channels are not supported")
        self.width = loader.width
        self.mel = mel.LogMel(np.diag(np.hanning(mel.WINDOW)), slaney_filters(bands, _FFT_SIZE), _POWER_OFFSET)

        def conv(index: int, depth: int, taps: int, activation: Function | None) -> Filters:
            name = f"enc.pre_encode.conv.{index}"
            kernel = file.floats(f"{name}.weight", channels, depth, taps, taps).transpose(2, 3, 1, 0).copy()
            bias = file.floats(f"{name}.bias", channels)
            return Filters(kernel, bias, activation, band_stride=2 if taps > 1 else 1, is_depthwise=not activation)

        # Each halving is a strided convolution: the first of the one channel, the others depthwise and then pointwise.
        self.halvings = [[conv(0, 1, 3, "relu")]]
        self.halvings += [[conv(index, 1, 3, None), conv(index + 1, channels, 1, "relu")] for index in (2, 5)]
        self.projection = _load_projection(loader, channels, bands // 2**_HALVINGS)
        self.blocks = [_load_block(loader, block) for block in loader.blocks]

    def frames(self, samples: int) -> int:
        mel_frames = samples // mel.HOP
        return -(-mel_frames // 2**_HALVINGS) if mel_frames > 1 else 0  # one alone cannot be normalised

    def record(self, backend: Backend, incremental: bool) -> "EncoderTape":
        return EncoderTape(self, backend)


class EncoderTape:
    """The blocks' ops. Their input is made by two programs of its own: the features, and their subsampling."""

    def __init__(self, encoder: FastConformer, backend: Backend) -> None:
        self._backend = backend
        self.features = Features(encoder.mel, backend)
        self._subsampling = Subsampling(encoder, backend)
        self._cache = encoder.blocks[0].attention.heads.new_cache()  # one KV cache for all blocks
        x = self._stem = Tensor(Rows(dense=True), encoder.width)
        self.splits = []  # the tensors at which the tape may be split into shorter runs
        for block, positions in zip(encoder.blocks, _embed_distances(encoder, backend), strict=True):
            x = block(x, self._cache, positions)
            self.splits.append(x)
        self.output = x
        self.stages = {"encoder": x}  # for comparison with other implementations

    def feed(
        self, chunks: Sequence[Floats], unchanged: int = 0, first_slot: int = 0
    ) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        mel_frames = [len(chunk) // mel.HOP for chunk in chunks]
        frames = [-(-count // 2**_HALVINGS) for count in mel_frames]
        self._backend.reserve(self._cache, sum(frames))
        stem = self._subsampling(self.features(chunks), mel_frames)
        return {self._stem.rows: packed(frames)}, {self._stem: stem}


class Features:
    """The log-mel spectrogram of pre-emphasised audio, with each band normalised over its chunk."""

    def __init__(self, log_mel: mel.LogMel, backend: Backend) -> None:
        self._mel = mel.LogMelTape(log_mel)
        x = self._mel.output
        epsilon = _EPSILON / math.log(10)  # the logarithm here is decimal, where the model's is natural
        normed = record(InstanceNorm(x.like(x.width), x, self._mel.chunks, epsilon))
        self._program = backend.compile(normed.tape, [normed])

    def __call__(self, chunks: Sequence[Floats]) -> Floats:
        padded = [np.zeros(len(chunk) // mel.HOP * mel.HOP + mel.WINDOW, np.float32) for chunk in chunks]
        for chunk, room in zip(chunks, padded, strict=True):
            emphasised = room[mel.WINDOW // 2 :][: len(chunk)]
            emphasised[1:] = -_PRE_EMPHASIS * chunk[:-1]
            emphasised += chunk
        (features,) = self._program.run(*self._mel.feed(padded))
        return features


class Subsampling:
    """Makes a frame of every eight of the features. It goes in strips, since the first convolution's output is huge."""

    def __init__(self, encoder: FastConformer, backend: Backend) -> None:
        self._backend = backend
        x = self._features = Tensor(Rows(dense=True), encoder.mel.bands.width)
        self._halved_rows = [Rows(dense=True) for _ in encoder.halvings]
        for (halve, *pointwise), rows in zip(encoder.halvings, self._halved_rows, strict=True):
            x = sequence(*pointwise)(halve(x, rows))
        x = encoder.projection(x)
        self._program = backend.compile(x.tape, [x])

    def __call__(self, features: Floats, lengths: Sequence[int]) -> Floats:
        levels = list(_halved_tables(lengths))
        size = max(self._backend.budget.encoder_frames // _STRIPS_IN_RUN, 1)
        runs = []
        for first in range(0, len(levels[-1]), size):
            tables = {}
            needed = slice(first, first + size)  # of the level's rows
            for rows, level in zip(reversed(self._halved_rows), reversed(levels), strict=True):
                tables[rows], needed = _strip(level[needed])
            tables[self._features.rows] = plain(len(features[needed]))
            runs.append(self._program.submit(tables, {self._features: features[needed]}))
        return np.concatenate([run.result()[0] for run in runs])


def _halved_tables(lengths: Sequence[int]) -> Iterator[Table]:
    """Yields the rows of each halving, for sequences of these lengths."""
    for _ in range(_HALVINGS):
        halved = [-(-length // 2) for length in lengths]
        yield strided(halved, lengths, stride=2)
        lengths = halved


def _strip(rows: Table) -> tuple[Table, slice]:
    """Returns some rows of a halving, renumbered to stand alone, and the source rows that their three taps read."""
    first = max(rows["source"][0] - 1, rows["source_start"][0])
    stop = min(rows["source"][-1] + 2, rows["source_end"][-1])
    sources = {column: rows[column].clip(first, stop) - first for column in ("source", "source_start", "source_end")}
    return table(len(rows), slot=np.arange(len(rows)), end=len(rows), **sources), slice(first, stop)


def _embed_distances(encoder: FastConformer, backend: Backend) -> list[RelativePositions]:
    """Fills each block's table of distances on the back end."""
    distances = np.arange(_MAX_FRAMES - 1, -_MAX_FRAMES, -1)  # the query's position less the key's
    angles = np.outer(distances, 10_000 ** (-np.arange(0, encoder.width, 2) / encoder.width))
    values = np.stack([np.sin(angles), np.cos(angles)], axis=2, dtype=np.float32).reshape(len(distances), -1)
    sinusoids = Tensor(Rows(dense=True), encoder.width)
    positions = [block.attention.positions(sinusoids) for block in encoder.blocks]
    for each in positions:
        backend.reserve(each.embeddings, each.slots)
    backend.compile(sinusoids.tape, outputs=[]).run({sinusoids.rows: packed([len(distances)])}, {sinusoids: values})
    backend.unload([weight for block in encoder.blocks for weight in block.attention.position_proj.weights])
    return positions


def _load_projection(loader: SpeechLoader, channels: int, bands: int) -> Linear:
    """The file has its inputs by channel, and the convolutions give them by band."""
    file = loader.file
    by_channel = file.floats("enc.pre_encode.out.weight", loader.width, channels * bands)
    kind = F16 if file.is_quantised else F32
    by_band = by_channel.reshape(-1, channels, bands).swapaxes(1, 2).astype(f"f{kind.block_bytes}", order="C")
    weight = loader.roundable(Weight(kind, by_band.reshape(loader.width, -1).view(np.uint8)), CoarselyRoundable)
    return Linear((weight,), file.floats("enc.pre_encode.out.bias", loader.width))


def _load_block(loader: SpeechLoader, block: str) -> ConformerBlock:
    file = loader.file
    width = loader.width

    def matrix(name: str, rows: int = width, inputs: int = width) -> Weight:
        return file.matrix(f"{block}.{name}.weight", rows, inputs)

    def feed_forward(name: str) -> Module:
        hidden = loader.integer("d_ff")
        up = Linear((matrix(f"{name}.linear1", hidden, width),))
        down = Linear((matrix(f"{name}.linear2", width, hidden),))
        return sequence(loader.norm(f"{block}.norm_{name}"), up, Activation("silu"), down)

    heads = loader.heads()
    u, v = (file.floats(f"{block}.attn.pos_bias_{name}", heads.count, width // heads.count).ravel() for name in "uv")
    attention = RelativeAttention(
        qkv_proj=Linear(tuple(matrix(f"attn.linear_{name}") for name in "qkv"), np.pad(u, (0, 2 * width))),
        position_proj=Linear((matrix("attn.linear_pos"),)),
        position_bias=v - u,
        out_proj=Linear((matrix("attn.linear_out"),)),
        heads=heads,
    )
    return ConformerBlock(
        ff1=feed_forward("ff1"),
        attention_norm=loader.norm(f"{block}.norm_attn"),
        attention=attention,
        convolution=sequence(loader.norm(f"{block}.norm_conv"), _load_convolution(loader, f"{block}.conv")),
        ff2=feed_forward("ff2"),
        out_norm=loader.norm(f"{block}.norm_out"),
    )


def _load_convolution(loader: SpeechLoader, name: str) -> Module:
    file = loader.file
    width = loader.width
    taps = loader.integer("conv_kernel", high=255)
    for side in ("left", "right"):
        file.require(f"stt.parakeet.encoder.conv_context_{side}", taps // 2)
    if taps % 2 == 0:
        file.refuse(f"a convolution of {taps} taps has no middle, and is not supported")

    def pointwise(index: int, channels: int) -> Weight:
        return loader.roundable(file.kernel(f"{name}.pointwise{index}.weight", channels, width, 1), CoarselyRoundable)

    expand = pointwise(1, 2 * width)
    glu = Linear((expand[:width], expand[width:]), gate="sigmoid")
    scale, shift = batch_norm(file, f"{name}.bn", width)
    kernel = file.floats(f"{name}.depthwise.weight", width, 1, taps).T[:, None] * scale
    depthwise = Filters(np.ascontiguousarray(kernel), shift, "silu", is_depthwise=True)
    return sequence(glu, depthwise, Linear((pointwise(2, width),)))


def _load_transducer(loader: SpeechLoader) -> Transducer:
    file = loader.file
    tokens = file.integer("stt.parakeet.predictor.vocab", low=2)  # with the blank, which is last
    if tokens != len(file.texts("tokenizer.ggml.tokens")):
        file.refuse(f"its vocabulary size, {tokens}, does not fit its tokens")
    file.require("tokenizer.ggml.blank_token_id", tokens - 1)
    durations = file.integer("stt.parakeet.joint.num_extra_outputs", high=64)
    file.require("stt.parakeet.tdt.durations", list(range(durations)))
    size = file.integer("stt.parakeet.predictor.hidden")
    joint = file.integer("stt.parakeet.joint.hidden")

    def lstm(name: str) -> LstmLayer:
        input_weight, recurrent_weight = (file.matrix(f"{name}.{part}", 4 * size, size) for part in ("Wx", "Wh"))
        return LstmLayer(Linear((input_weight,), file.floats(f"{name}.bias", 4 * size)), Linear((recurrent_weight,)))

    layers = file.integer("stt.parakeet.predictor.n_layers", high=MAX_LAYERS)
    out = file.matrix("joint.out.weight", tokens + durations, joint)
    out_bias = file.floats("joint.out.bias", tokens + durations)
    return Transducer(
        embedding=file.matrix("pred.embed.weight", tokens, size),
        layers=[lstm(f"pred.lstm.{index}") for index in range(layers)],
        frame_proj=loader.linear("joint.enc", joint, loader.width),
        prediction_proj=loader.linear("joint.pred", joint, size),
        token_head=Linear((out[:tokens],), out_bias[:tokens]),
        duration_head=Linear((out[tokens:],), out_bias[tokens:]),
        max_symbols=file.integer("stt.parakeet.tdt.max_symbols", 10, high=100),
    )


class ParakeetModel:
    """Parakeet as a `SpeechModel`. It takes no prompt of any kind, and it cannot fail to stop."""

    detector: LanguageDetector | None = None
    is_unsure_of_other_languages = True
    can_search = False
    can_translate = False
    max_prompt_tokens = 0
    single_pass_bias: LogitBias | None = None
    end_tokens: tuple[int, ...] = ()
    shortest_chunk = FastConformer.frame_samples
    window = 0  # it takes audio of any length
    longest_chunk = 30.0
    longest_pause = 2.0
    margin = 0.5
    retries = 2
    frame_lead = -0.03

    def __init__(self, file: ModelFile, encoder: Encoder, decoder: Transducer) -> None:
        self.encoder = encoder
        self.decoder = decoder
        self.languages = tuple(map(language_code, file.texts("general.languages", [])))

    def prompt(self, language: str, translates: bool, prompt_tokens: Sequence[int]) -> tuple[int, ...]:
        return ()

    def prepare(self, samples: Floats, retry: int, is_live: bool, is_cut: bool) -> Prepared:
        """Surrounds a word or two with faint noise. Cut tightly it often gives nothing, and so it does amid zeros."""
        if len(samples) >= _SHORT_CHUNK:
            return Prepared(samples[: self.encoder.max_samples], lead_in=0)
        padded = np.pad(samples, _PADDING)
        noise = np.random.default_rng(0).standard_normal(len(padded), np.float32)
        return Prepared(padded + _NOISE * samples.std() * noise, _PADDING)

    def token_budget(self, samples: int) -> int:
        return self.encoder.frames(samples) // 2  # the usual number, which only measures progress

    def single_pass_budget(self, samples: int) -> int:
        return self.token_budget(samples)
