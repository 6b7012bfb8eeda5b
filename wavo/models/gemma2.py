"""Gemma 2: a norm before and after each sublayer, soft-capped logits, and a sliding window on every other layer."""

from dataclasses import replace

from wavo.formats.model_file import ModelFile
from wavo.graph.ops import Activation, Linear
from wavo.models.loaders import TextLoader, halves_paired
from wavo.nn.decoder import Decoder
from wavo.nn.layers import Layer, SelfAttention, sequence

_LAYERS_OF_27B = 46  # only the 27B model scales attention scores differently, and no key in its file says so


def load(file: ModelFile) -> Decoder:
    loader = TextLoader(file)
    loader.refuse_extras("post_attention_norm", "post_ffw_norm")  # allows these, besides the usual tensors
    heads = replace(loader.heads(), soft_cap=file.number("gemma2.attn_logit_softcapping", 50.0))
    if len(loader.blocks) == _LAYERS_OF_27B:
        heads = replace(heads, scale=(loader.width / heads.count) ** -0.5)
    file.require("gemma2.rope.dimension_count", heads.size)
    rotary = loader.rotary()

    def layer(index: int, block: str) -> Layer:
        query, key, value, out = loader.projections(block)
        attention = SelfAttention(
            Linear((halves_paired(query, heads.size), halves_paired(key, heads.size), value)),
            sequence(Linear((out,)), loader.norm(f"{block}.post_attention_norm")),
            heads if index % 2 else replace(heads, behind=loader.behind),  # even layers have the sliding window
            rotary,
        )
        mlp = sequence(loader.mlp(block, gate="gelu_tanh"), loader.norm(f"{block}.post_ffw_norm"))
        return Layer(loader.norm(f"{block}.attn_norm"), attention, mlp)

    embedding, head = loader.embedding_and_head()
    if cap := file.number("gemma2.final_logit_softcapping", 30.0):
        head = sequence(head, Activation("tanh", cap))
    layers = [layer(index, block) for index, block in enumerate(loader.blocks)]
    return Decoder(embedding, layers, head, loader.max_positions, embedding_scale=loader.width**0.5)
