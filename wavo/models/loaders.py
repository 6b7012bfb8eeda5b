"""Weight loaders: they build layers from a model file's keys and tensors, by GGUF's usual names."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wavo.formats.model_file import MAX_LAYERS, ModelFile
from wavo.graph.ops import MAX_POSITIONS, UNLIMITED, Activation, Function, Heads, Linear, Norm, Rotary
from wavo.graph.weights import Floats, Roundable, Weight
from wavo.nn.layers import Conv, CrossAttention, Layer, Module, SelfAttention, rotary, sequence

_MAX_HEAD_SIZE = 256  # the largest that the kernels take
_PARTS = "q", "k", "v", "out"


def _checked_heads(file: ModelFile, heads: Heads) -> Heads:
    if heads.size % 4 or heads.count % heads.kv_count:  # kernels read four values at a time
        file.refuse(f"{heads.count} heads of size {heads.size} on {heads.kv_count} key heads are not supported")
    return heads


def _attention_matrices(file: ModelFile, names: Sequence[str], heads: Heads, width: int) -> tuple[Weight, ...]:
    """Returns the query, key, value and output matrices, in that order."""
    inner = heads.count * heads.size
    kv_inner = heads.kv_count * heads.size
    shapes = (inner, width), (kv_inner, width), (kv_inner, width), (width, inner)
    return tuple(file.matrix(f"{name}.weight", *shape) for name, shape in zip(names, shapes, strict=True))


def batch_norm(file: ModelFile, name: str, channels: int, is_affine: bool = True) -> tuple[Floats, Floats]:
    """Returns the scale and the shift that a batch norm comes to, with its running statistics."""
    mean, variance = (file.floats(f"{name}.running_{part}", channels) for part in ("mean", "var"))
    weight, bias = (file.floats(f"{name}.{part}", channels) for part in ("weight", "bias")) if is_affine else (1, 0)
    with np.errstate(all="ignore"):  # a damaged file gives NaN, which a request then reports
        scale = weight / np.sqrt(variance + np.float32(1e-5))
        return scale, bias - mean * scale


def halves_paired(weight: Weight, head_size: int) -> Weight:
    """Reorders each head's rows so that dimensions i and i + size / 2, which some models rotate together, are adjacent.

    wavo's RoPE rotates adjacent pairs. Queries and keys that are reordered alike give the same scores.
    """
    paired = weight[np.arange(weight.rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).reshape(-1)]
    weight.release_pages()
    return paired


@dataclass(frozen=True)
class SpeechLoader:
    """Builds the layers of a speech model's encoder or decoder, from transcribe.cpp's keys and tensor names."""

    file: ModelFile
    name: str  # "encoder" or "decoder", as in keys; tensor names have "enc" or "dec"
    has_biases: bool = False  # whether norms and attention have biases; MLPs and convolutions always do

    def integer(self, key: str, default: int | None = None, high: int = 1 << 24) -> int:
        return self.file.integer(f"stt.{self.file.architecture}.{self.name}.{key}", default, high=high)

    @property
    def width(self) -> int:
        return self.integer("d_model")

    @property
    def blocks(self) -> list[str]:
        return [f"{self.name[:3]}.blocks.{index}" for index in range(self.integer("n_layers", high=MAX_LAYERS))]

    def heads(self, *, cross: bool = False, behind: int = UNLIMITED, ahead: int = UNLIMITED) -> Heads:
        """`behind` and `ahead` are how many keys a row sees before and after its own."""
        count = self.integer("n_heads")
        kv_count = self.integer("n_kv_heads", count)
        size = self.integer("head_dim", self.width // count, high=_MAX_HEAD_SIZE)
        return _checked_heads(self.file, Heads(count, kv_count, size, size**-0.5, cross, behind, ahead))

    def embedding_and_output(self) -> tuple[Weight, Weight]:
        file = self.file
        size = self.integer("vocab_size")
        if size != len(file.texts("tokenizer.ggml.tokens")):
            file.refuse(f"its vocabulary size, {size}, does not fit its tokens")
        embedding = file.matrix("dec.token_embd.weight", size, self.width)
        is_tied = file.flag(f"stt.{file.architecture}.decoder.tie_word_embeddings", True)
        return embedding, embedding if is_tied else file.matrix("dec.lm_head.weight", size, self.width)

    def norm(self, name: str) -> Norm:
        bias = self.file.floats(f"{name}.bias", self.width) if self.has_biases else None
        return Norm(self.file.floats(f"{name}.weight", self.width), epsilon=1e-5, centred=True, bias=bias)

    def linear(self, name: str, rows: int, width: int) -> Linear:
        return Linear((self.file.matrix(f"{name}.weight", rows, width),), self.file.floats(f"{name}.bias", rows))

    def roundable(self, floats: Weight, kind: type[Roundable]) -> Weight:
        """Lets a back end round the weight, if the model's other weights are rounded."""
        return kind(floats.type, floats.blocks) if self.file.is_quantised else floats

    def conv(self, name: str, channels: int, inputs: int, taps: int, *after: Module) -> Conv:
        kernel = self.roundable(self.file.kernel(f"{name}.weight", channels, inputs, taps), Roundable)
        return Conv(taps, sequence(Linear((kernel,), self.file.floats(f"{name}.bias", channels)), *after))

    def mlp(self, block: str) -> Module:
        hidden = self.integer("ffn_dim")
        return sequence(
            self.norm(f"{block}.norm_ffn"),
            self.linear(f"{block}.ffn.fc1", hidden, self.width),
            Activation("gelu"),
            self.linear(f"{block}.ffn.fc2", self.width, hidden),
        )

    def encoder_layer(self, block: str, heads: Heads, rope: Rotary | None) -> Layer:
        attention = self._self_attention(f"{block}.attn", heads, rope)
        return Layer(self.norm(f"{block}.norm_attn"), attention, self.mlp(block))

    def decoder_layer(self, block: str, mlp: Module, rope: Rotary | None) -> Layer:
        cross = f"{block}.cross_attn"
        q_proj = self._projection(cross, "q")
        kv_proj = self._projection(cross, "k", "v")
        out_proj = self._projection(cross, "out")
        self_norm = self.norm(f"{block}.norm_self")
        self_attention = self._self_attention(f"{block}.self_attn", self.heads(ahead=0), rope)
        query = sequence(self.norm(f"{block}.norm_cross"), q_proj)
        cross_attention = CrossAttention(query, kv_proj, out_proj, self.heads(cross=True))
        return Layer(self_norm, self_attention, mlp, cross_attention)

    def _self_attention(self, name: str, heads: Heads, rope: Rotary | None) -> SelfAttention:
        return SelfAttention(self._projection(name, "q", "k", "v"), self._projection(name, "out"), heads, rope)

    def _projection(self, name: str, *parts: str) -> Linear:
        """Returns the named projections of an attention block as one linear layer, with their outputs side by side."""
        matrices = _attention_matrices(self.file, [f"{name}.{part}" for part in _PARTS], self.heads(), self.width)
        weights = tuple(matrices[_PARTS.index(part)] for part in parts)
        if not self.has_biases:
            return Linear(weights)
        biases = [
            # A bias on the keys would change no softmax, so they have none.
            np.zeros(weight.rows, np.float32) if part == "k" else self.file.floats(f"{name}.{part}.bias", weight.rows)
            for part, weight in zip(parts, weights, strict=True)
        ]
        return Linear(weights, np.hstack(biases))


@dataclass(frozen=True)
class TextLoader:
    """Builds the layers of a text model, from llama.cpp's keys and tensor names."""

    file: ModelFile
    has_layer_norms: bool = False  # if False, its norms are RMSNorms

    def key(self, name: str) -> str:
        return f"{self.file.architecture}.{name}"

    @property
    def width(self) -> int:
        return self.file.integer(self.key("embedding_length"))

    @property
    def blocks(self) -> list[str]:
        return [f"blk.{index}" for index in range(self.file.integer(self.key("block_count"), high=MAX_LAYERS))]

    @property
    def max_positions(self) -> int:
        return min(self.file.integer(self.key("context_length")), MAX_POSITIONS)

    @property
    def behind(self) -> int:
        """The number of earlier tokens that a sliding-window layer attends to."""
        window = self.file.integer(self.key("attention.sliding_window"), 0, low=0)
        return window - 1 if window else UNLIMITED

    def heads(self) -> Heads:
        count = self.file.integer(self.key("attention.head_count"))
        kv_count = self.file.integer(self.key("attention.head_count_kv"), count)
        size = self.file.integer(self.key("attention.key_length"), self.width // count, high=_MAX_HEAD_SIZE)
        self.file.require(self.key("attention.value_length"), size)
        return _checked_heads(self.file, Heads(count, kv_count, size, size**-0.5, ahead=0))

    def rotary(self) -> Rotary:
        file = self.file
        size = self.heads().size
        rotated = file.integer(self.key("rope.dimension_count"), size, high=size)
        base = file.number(self.key("rope.freq_base"), 10000.0)
        scaling = file.text(self.key("rope.scaling.type"), "linear")
        if scaling not in ("none", "linear") or rotated % 2 or base < 1:
            file.refuse(f"rotary scaling {scaling!r:.40} over {rotated} dimensions with base {base:g} is not supported")
        frequencies = rotary(size, rotated, base).frequencies
        if scaling == "linear":
            old_factor = file.number(self.key("rope.scale_linear"), 1.0)
            frequencies /= file.number(self.key("rope.scaling.factor"), old_factor) or 1.0  # 0 means unscaled
        if "rope_freqs.weight" in file.tensors:  # Llama 3's scaling: a divisor for each frequency
            factors = file.floats("rope_freqs.weight", rotated // 2)
            if not (factors > 0).all():
                file.refuse("tensor rope_freqs.weight must be positive")
            frequencies /= factors
        return Rotary(size, frequencies)

    def norm(self, name: str) -> Norm:
        weight = self.file.floats(f"{name}.weight", self.width)
        if self.has_layer_norms:
            epsilon = self.file.number(self.key("attention.layer_norm_epsilon"))
            return Norm(weight, epsilon, centred=True, bias=self.file.floats(f"{name}.bias", self.width))
        return Norm(weight, self.file.number(self.key("attention.layer_norm_rms_epsilon")), centred=False)

    def linear(self, name: str, rows: int, width: int) -> Linear:
        return Linear((self.file.matrix(f"{name}.weight", rows, width),), self.file.floats(f"{name}.bias", rows))

    def projections(self, block: str) -> tuple[Weight, ...]:
        names = [f"{block}.attn_{part}" for part in ("q", "k", "v", "output")]
        return _attention_matrices(self.file, names, self.heads(), self.width)

    def mlp(self, block: str, gate: Function) -> Module:
        hidden = self.file.integer(self.key("feed_forward_length"))
        width = self.width
        up_and_gate = tuple(self.file.matrix(f"{block}.ffn_{name}.weight", hidden, width) for name in ("up", "gate"))
        down = self.file.matrix(f"{block}.ffn_down.weight", width, hidden)
        return sequence(self.norm(f"{block}.ffn_norm"), Linear(up_and_gate, gate=gate), Linear((down,)))

    def embedding_and_head(self) -> tuple[Weight, Module]:
        size = len(self.file.texts("tokenizer.ggml.tokens"))
        embedding = output = self.file.matrix("token_embd.weight", size, self.width)  # tied by default
        if "output.weight" in self.file.tensors:
            output = self.file.matrix("output.weight", size, self.width)
        return embedding, sequence(self.norm("output_norm"), Linear((output,)))

    def refuse_extras(self, *block_tensors: str) -> None:
        """Refuses unknown tensors, since ignoring them would change the result. `block_tensors` are known extras."""
        self.file.require(self.key("expert_count"), 0)
        self.file.require(self.key("rope.scaling.attn_factor"), 1)
        usual = "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_up ffn_gate ffn_down".split()  # noqa: SIM905
        known = {f"{block}.{name}.weight" for block in self.blocks for name in (*usual, *block_tensors)}
        known |= {f"{name}.weight" for name in ("token_embd", "output", "output_norm", "rope_freqs")}
        if extras := sorted(self.file.tensors.keys() - known):
            self.file.refuse(f"tensor {extras[0]:.80} is not part of a supported {self.file.architecture} model")
