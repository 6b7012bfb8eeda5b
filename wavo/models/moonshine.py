"""Moonshine: a convolutional stem on raw samples, then an encoder and a decoder with RoPE."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.formats.model_file import ModelFile
from wavo.graph.backend import Backend
from wavo.graph.ops import MAX_POSITIONS, Activation, GroupNorm, Linear, Rotary, Tensor, record
from wavo.graph.rows import Rows, Table, plain, spans, strided
from wavo.graph.weights import Floats, Weight
from wavo.languages import language_code
from wavo.models.loaders import SpeechLoader
from wavo.models.speech import LanguageDetector, Prepared, SpeechModel, levelled
from wavo.nn.decoder import Decoder
from wavo.nn.encoder import Encoder
from wavo.nn.layers import Conv, Module, rotary, sequence
from wavo.nn.sampler import LogitBias

_KERNELS, _STRIDES = (127, 7, 3), (64, 3, 2)  # of the stem's three convolutions
_START_TOKEN, _END_TOKEN = 1, 2
_MAX_SECONDS = 300  # so that Moonshine base's widest activation fits the 128 MiB that WebGPU guarantees
_LONGEST_CHUNK = 20.0  # seconds; more context gains nothing, and attention is quadratic
_PADDING = int(0.3 * SAMPLE_RATE)  # samples of silence at each end of a chunk; retries add multiples of it


def load(file: ModelFile) -> SpeechModel:
    decoder = load_decoder(file)
    return MoonshineModel(file, MoonshineEncoder(file), decoder, pass_budget=lambda samples: decoder.max_positions)


class MoonshineEncoder:
    frame_samples = math.prod(_STRIDES)
    frame_cost = 1
    max_samples = _MAX_SECONDS * SAMPLE_RATE
    is_incremental = False

    def __init__(self, file: ModelFile) -> None:
        loader = SpeechLoader(file, "encoder")
        width = loader.width
        file.require("stt.moonshine.decoder.d_model", width)
        file.require("stt.moonshine.conv_stem.groupnorm_num_groups", 1)
        file.require("stt.moonshine.conv_stem.channels", [width, 2 * width, width])
        file.require("stt.moonshine.conv_stem.kernel_sizes", list(_KERNELS))
        file.require("stt.moonshine.conv_stem.strides", list(_STRIDES))

        def conv(index: int, channels: int, inputs: int) -> Conv:
            return loader.conv(f"enc.conv.{index}", channels, inputs, _KERNELS[index], Activation("gelu"))

        # The samples lie in rows of one stride (64). Padded from 127 taps to 128, the first kernel spans two rows.
        kernel = np.pad(file.floats("enc.conv.0.weight", width, 1, _KERNELS[0])[:, 0], ((0, 0), (0, 1)))
        first = Conv(taps=2, linear=sequence(Linear((Weight.from_floats(kernel),)), Activation("tanh")))
        self.convs = first, conv(1, 2 * width, width), conv(2, width, 2 * width)
        self.norm_weight = file.floats("enc.conv.norm.weight", width)
        self.norm_bias = file.floats("enc.conv.norm.bias", width)
        self.norm_epsilon = file.number("stt.moonshine.conv_stem.groupnorm_eps", 1e-5)
        rope = _load_rope(loader)
        self.layers = [loader.encoder_layer(block, loader.heads(), rope) for block in loader.blocks]
        self.final_norm = loader.norm("enc.final_norm")

    def frames(self, samples: int) -> int:
        return _stem_lengths(samples)[-1]

    def record(self, backend: Backend, incremental: bool) -> "EncoderTape":
        return EncoderTape(self, backend)


class EncoderTape:
    """The encoder's ops. GroupNorm and attention both span the whole chunk, so nothing carries over between runs."""

    def __init__(self, encoder: MoonshineEncoder, backend: Backend) -> None:
        self._backend = backend
        self._samples = Tensor(Rows(dense=True), _STRIDES[0])
        self._chunks = Rows()
        self._conv_rows = [Rows(dense=True) for _ in encoder.convs]
        self._cache = encoder.layers[0].self_attention.heads.new_cache()  # one KV cache for all layers

        tape = self._samples.tape
        x = encoder.convs[0](self._samples, self._conv_rows[0], tape)
        norm = GroupNorm(x.like(x.width), x, self._chunks, encoder.norm_weight, encoder.norm_bias, encoder.norm_epsilon)
        normed = record(norm)
        x = encoder.convs[1](normed, self._conv_rows[1], tape)
        x = stem = encoder.convs[2](x, self._conv_rows[2], tape)
        self.splits = [stem]  # the tensors at which the tape may be split into shorter runs
        for layer in encoder.layers:
            x = layer(x, self._cache)
            self.splits.append(x)
        self.output = encoder.final_norm(x)
        self.stages = {"group_norm": normed, "stem": stem, "encoder": self.output}  # for comparison with others

    def feed(
        self, chunks: Sequence[Floats], unchanged: int = 0, first_slot: int = 0
    ) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        first, second, third = zip(*(_stem_lengths(len(chunk)) for chunk in chunks), strict=True)  # output lengths
        sample_rows = [length + 1 for length in first]  # the first kernel spans two rows
        samples = np.empty((sum(sample_rows), _STRIDES[0]), np.float32)
        for chunk, rows in zip(chunks, np.split(samples, np.cumsum(sample_rows)[:-1]), strict=True):
            rows[-1] = 0  # the chunk may not fill its last row
            rows.reshape(-1)[: len(chunk)] = chunk[: rows.size]
        self._backend.reserve(self._cache, sum(third))
        tables = {
            self._samples.rows: plain(sum(sample_rows)),
            self._chunks: spans(first),
            self._conv_rows[0]: strided(first, sample_rows, stride=1),  # one row, which is 64 samples
            self._conv_rows[1]: strided(second, first, _STRIDES[1]),
            self._conv_rows[2]: strided(third, second, _STRIDES[2]),
        }
        return tables, {self._samples: samples}


def _stem_lengths(samples: int) -> list[int]:
    """Returns the output length of each of the stem's convolutions."""
    lengths = [samples]
    for kernel, stride in zip(_KERNELS, _STRIDES, strict=True):
        lengths.append(max(0, (lengths[-1] - kernel) // stride + 1))
    return lengths[1:]


def _load_rope(loader: SpeechLoader) -> Rotary:
    file = loader.file
    prefix = f"stt.{file.architecture}"
    size = loader.heads().size
    factor = file.number(f"{prefix}.partial_rotary_factor")
    base = file.number(f"{prefix}.rope_theta")
    rotated = int(size * factor + 1e-3) & ~1  # rounded down to even; 1e-3 allows for the factor being a float32
    if not 2 <= rotated <= size or base < 1:
        file.refuse(f"a rotary factor of {factor:g} with base {base:g} is not supported")
    return rotary(size, rotated, base)


def load_decoder(file: ModelFile) -> Decoder:  # streaming Moonshine has the same decoder
    _refuse_other_designs(file)
    loader = SpeechLoader(file, "decoder")
    embedding, output = loader.embedding_and_output()
    if embedding.rows <= _END_TOKEN:
        file.refuse("its vocabulary has no end token")
    rope = _load_rope(loader)
    layers = [loader.decoder_layer(block, _swiglu_mlp(loader, block), rope) for block in loader.blocks]
    positions = loader.integer("max_position_embeddings", high=MAX_POSITIONS)
    return Decoder(embedding, layers, sequence(loader.norm("dec.final_norm"), Linear((output,))), positions)


def _swiglu_mlp(loader: SpeechLoader, block: str) -> Module:
    hidden = loader.integer("ffn_dim")
    both = loader.linear(f"{block}.ffn.fc1", 2 * hidden, loader.width)
    gated = Linear((both.weights[0][:hidden], both.weights[0][hidden:]), both.bias, gate="silu")
    return sequence(loader.norm(f"{block}.norm_ffn"), gated, loader.linear(f"{block}.ffn.fc2", loader.width, hidden))


def _refuse_other_designs(file: ModelFile) -> None:
    prefix = f"stt.{file.architecture}"
    file.require("stt.frontend.type", "raw")
    file.require("stt.frontend.sample_rate", SAMPLE_RATE)
    file.require(f"{prefix}.encoder.activation", "gelu")
    file.require(f"{prefix}.decoder.activation", "silu")
    file.require(f"{prefix}.attention_bias", False)
    file.require(f"{prefix}.decoder_start_token_id", _START_TOKEN)
    file.require(f"{prefix}.bos_token_id", _START_TOKEN)
    file.require(f"{prefix}.eos_token_id", _END_TOKEN)


class MoonshineModel:
    """Either Moonshine family as a `SpeechModel`: how its audio is padded, and how many tokens it may generate."""

    detector: LanguageDetector | None = None
    is_unsure_of_other_languages = True  # so low confidence is a sign that another language is spoken
    can_search = True
    can_translate = False
    max_prompt_tokens = 0  # it takes no earlier text
    single_pass_bias: LogitBias | None = None
    end_tokens: tuple[int, ...] = (_END_TOKEN,)
    shortest_chunk = 895  # the samples that give one encoder frame in tiny and base
    window = 0  # it takes audio of any length
    longest_pause = 2.0  # seconds of pause that end a chunk
    margin = 0.5  # seconds of quiet to keep before and after speech
    retries = 3  # how many times to decode a failed chunk again
    frame_lead = 0.05  # seconds by which a token's cross-attention comes before its sound

    def __init__(self, file: ModelFile, encoder: Encoder, decoder: Decoder, pass_budget: Callable[[int], int]) -> None:
        self.encoder = encoder
        self.decoder = decoder
        self._pass_budget = pass_budget  # given a number of samples, the token limit of the bare model's single pass
        self.languages = tuple(map(language_code, file.texts("general.languages", [])[:1]))
        # The vocabulary is English: other languages take many short or single-byte tokens.
        self._tokens_per_second = 6.5 if self.languages == ("en",) else 13.0

        # The floors of 2.0 and 0.2 s are round numbers that keep chunks above zero for a file with very few positions.
        decoder_seconds = max(decoder.max_positions // self._tokens_per_second, 2.0)  # of speech whose tokens fit
        max_padding = 2 * _PADDING * (self.retries + 1)  # for both ends; a bound, a little over what `_padding` gives
        encoder_seconds = max((encoder.max_samples - max_padding) / SAMPLE_RATE, 0.2)  # that fit when padded
        self.longest_chunk = min(_LONGEST_CHUNK, decoder_seconds, encoder_seconds)

    def prompt(self, language: str, translates: bool, prompt_tokens: Sequence[int]) -> tuple[int, ...]:
        return (_START_TOKEN,)

    def prepare(self, samples: Floats, retry: int, is_live: bool, is_cut: bool) -> Prepared:
        padding = self._padding(retry, is_cut)
        # An incremental encoder normalises each frame itself, and a new gain would invalidate its cached frames.
        padded = np.pad(samples, padding) if is_live and self.encoder.is_incremental else levelled(samples, padding)
        return Prepared(padded[: self.encoder.max_samples], padding)

    def token_budget(self, samples: int) -> int:
        """Returns the usual number of tokens, plus 30% and 6 more for fast talkers and spelt-out numbers."""
        return min(int(1.3 * self._tokens_per_second * samples / SAMPLE_RATE) + 6, self.decoder.max_positions)

    def single_pass_budget(self, samples: int) -> int:
        return min(self._pass_budget(samples), self.decoder.max_positions)

    def _padding(self, retry: int, is_cut: bool) -> int:
        """Returns the samples of silence to add at each end, which keep the model from looping or dropping last words.

        A chunk that is cut in mid-speech gets less. The last retry gets none: silence can make base output nothing.
        """
        if retry == self.retries:
            return 0
        return _PADDING * (retry if is_cut else retry + 1)
