"""What the text families share: reading llama.cpp's keys and tensor names."""

from __future__ import annotations

from dataclasses import dataclass

from wavo.files.model_file import MAX_LAYERS, ModelFile
from wavo.graph.ops import MAX_POSITIONS, UNLIMITED, Function, Heads, Linear, Norm, Rotary
from wavo.graph.weights import Weight
from wavo.models.attention import MAX_HEAD_SIZE, projections, supported
from wavo.nn.layers import Module, rotary, sequence


@dataclass(frozen=True)
class TextFile:
    file: ModelFile
    has_layer_norms: bool = False  # or else RMSNorms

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
        """How far back a sliding-window layer sees."""
        window = self.file.integer(self.key("attention.sliding_window"), 0, low=0)
        return window - 1 if window else UNLIMITED

    def heads(self) -> Heads:
        count = self.file.integer(self.key("attention.head_count"))
        kv_count = self.file.integer(self.key("attention.head_count_kv"), count)
        size = self.file.integer(self.key("attention.key_length"), self.width // count, high=MAX_HEAD_SIZE)
        self.file.require(self.key("attention.value_length"), size)
        return supported(self.file, Heads(count, kv_count, size, size**-0.5, ahead=0))

    def rotary(self) -> Rotary:
        file, size = self.file, self.heads().size
        turned = file.integer(self.key("rope.dimension_count"), size, high=size)
        base = file.number(self.key("rope.freq_base"), 10000.0)
        scaling = file.text(self.key("rope.scaling.type"), "linear")
        if scaling not in ("none", "linear") or turned % 2 or base < 1:
            file.refuse(f"rotary scaling {scaling!r:.40} over {turned} dimensions with base {base:g} is not supported")
        frequencies = rotary(size, turned, base).frequencies
        if scaling == "linear":
            old_factor = file.number(self.key("rope.scale_linear"), 1.0)
            frequencies /= file.number(self.key("rope.scaling.factor"), old_factor) or 1.0
        if "rope_freqs.weight" in file.tensors:
            factors = file.floats("rope_freqs.weight", turned // 2)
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
        """With its bias."""
        return Linear((self.file.matrix(f"{name}.weight", rows, width),), self.file.floats(f"{name}.bias", rows))

    def projections(self, block: str) -> tuple[Weight, ...]:
        names = [f"{block}.attn_{part}" for part in ("q", "k", "v", "output")]
        return projections(self.file, names, self.heads(), self.width)

    def mlp(self, block: str, gate: Function) -> Module:
        hidden, width = self.file.integer(self.key("feed_forward_length")), self.width
        up_and_gate = tuple(self.file.matrix(f"{block}.ffn_{name}.weight", hidden, width) for name in ("up", "gate"))
        down = self.file.matrix(f"{block}.ffn_down.weight", width, hidden)
        return sequence(self.norm(f"{block}.ffn_norm"), Linear(up_and_gate, gate=gate), Linear((down,)))

    def embedding_and_head(self) -> tuple[Weight, Module]:
        size = len(self.file.texts("tokenizer.ggml.tokens"))
        embedding = output = self.file.matrix("token_embd.weight", size, self.width)
        if "output.weight" in self.file.tensors:
            output = self.file.matrix("output.weight", size, self.width)
        return embedding, sequence(self.norm("output_norm"), Linear((output,)))

    def refuse_extras(self, *block_tensors: str) -> None:
        """Experts, biases and the like change the result, so a file that has them must not run without."""
        self.file.require(self.key("expert_count"), 0)
        self.file.require(self.key("rope.scaling.attn_factor"), 1)
        usual = "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_up ffn_gate ffn_down".split()  # noqa: SIM905
        known = {f"{block}.{name}.weight" for block in self.blocks for name in (*usual, *block_tensors)}
        known |= {f"{name}.weight" for name in ("token_embd", "output", "output_norm", "rope_freqs")}
        if extras := sorted(self.file.tensors.keys() - known):
            self.file.refuse(f"tensor {extras[0]:.80} is not part of a supported {self.file.architecture} model")
