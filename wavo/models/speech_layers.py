"""What the speech families share: reading transcribe.cpp's keys and tensor names."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from wavo.files.model_file import MAX_LAYERS, ModelFile
from wavo.graph.ops import UNLIMITED, Activation, Heads, Linear, Norm, Rotary
from wavo.graph.weights import Floats, Roundable, Weight
from wavo.models.attention import MAX_HEAD_SIZE, projections, supported
from wavo.nn.layers import Conv, CrossAttention, Layer, Module, SelfAttention, sequence


@dataclass(frozen=True)
class Side:
    """Reads the encoder's or the decoder's half of a file."""

    file: ModelFile
    name: str
    has_biases: bool = False  # in norms and in attention too

    def integer(self, key: str, default: int | None = None, high: int = 1 << 24) -> int:
        return self.file.integer(f"stt.{self.file.architecture}.{self.name}.{key}", default, high=high)

    @property
    def width(self) -> int:
        return self.integer("d_model")

    @property
    def blocks(self) -> list[str]:
        return [f"{self.name[:3]}.blocks.{index}" for index in range(self.integer("n_layers", high=MAX_LAYERS))]

    def heads(self, *, cross: bool = False, behind: int = UNLIMITED, ahead: int = UNLIMITED) -> Heads:
        count = self.integer("n_heads")
        kv_count = self.integer("n_kv_heads", count)
        size = self.integer("head_dim", self.width // count, high=MAX_HEAD_SIZE)
        return supported(self.file, Heads(count, kv_count, size, size**-0.5, cross, behind, ahead))

    def embedding_and_output(self) -> tuple[Weight, Weight]:
        file, size = self.file, self.integer("vocab_size")
        if size != len(file.texts("tokenizer.ggml.tokens")):
            file.refuse(f"its vocabulary size, {size}, does not fit its tokens")
        embedding = file.matrix("dec.token_embd.weight", size, self.width)
        is_tied = file.flag(f"stt.{file.architecture}.decoder.tie_word_embeddings", True)
        return embedding, embedding if is_tied else file.matrix("dec.lm_head.weight", size, self.width)

    def norm(self, name: str) -> Norm:
        bias = self.file.floats(f"{name}.bias", self.width) if self.has_biases else None
        return Norm(self.file.floats(f"{name}.weight", self.width), 1e-5, centred=True, bias=bias)

    def linear(self, name: str, rows: int, width: int) -> Linear:
        return Linear((self.file.matrix(f"{name}.weight", rows, width),), self.file.floats(f"{name}.bias", rows))

    def conv(self, name: str, channels: int, inputs: int, taps: int, *after: Module) -> Conv:
        kernel = self.file.kernel(f"{name}.weight", channels, inputs, taps)
        if self.file.is_quantised:
            kernel = Roundable(kernel.type, kernel.blocks)
        return Conv(taps, sequence(Linear((kernel,), self.file.floats(f"{name}.bias", channels)), *after))

    def mlp(self, block: str) -> Module:
        hidden = self.integer("ffn_dim")
        return sequence(
            self.norm(f"{block}.norm_ffn"),
            self.linear(f"{block}.ffn.fc1", hidden, self.width),
            Activation("gelu"),
            self.linear(f"{block}.ffn.fc2", self.width, hidden),
        )

    def encoder_layer(self, block: str, heads: Heads, turn: Rotary | None) -> Layer:
        attention = self._self_attention(f"{block}.attn", heads, turn)
        return Layer(self.norm(f"{block}.norm_attn"), attention, self.mlp(block))

    def decoder_layer(self, block: str, mlp: Module, turn: Rotary | None) -> Layer:
        query, key_value, out = self._projections(f"{block}.cross_attn", "q", "k v", "out")
        return Layer(
            self.norm(f"{block}.norm_self"),
            self._self_attention(f"{block}.self_attn", self.heads(ahead=0), turn),
            mlp,
            CrossAttention(sequence(self.norm(f"{block}.norm_cross"), query), key_value, out, self.heads(cross=True)),
        )

    def _self_attention(self, name: str, heads: Heads, turn: Rotary | None) -> SelfAttention:
        qkv, out = self._projections(name, "q k v", "out")
        return SelfAttention(qkv, out, heads, turn)

    def _projections(self, name: str, *groups: str) -> list[Linear]:
        """A linear layer for each group of an attention's matrices."""
        parts = "q", "k", "v", "out"
        matrices = projections(self.file, [f"{name}.{part}" for part in parts], self.heads(), self.width)
        weights = dict(zip(parts, matrices, strict=True))

        def bias(part: str) -> Floats:
            rows = weights[part].rows  # one on the keys would change no softmax, so they have none
            return np.zeros(rows, np.float32) if part == "k" else self.file.floats(f"{name}.{part}.bias", rows)

        return [
            Linear(
                tuple(map(weights.__getitem__, group)), np.hstack(list(map(bias, group))) if self.has_biases else None
            )
            for group in map(str.split, groups)
        ]
