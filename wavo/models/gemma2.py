"""Gemma 2: a norm on both sides of each branch, soft caps, and a sliding window on every other layer."""

from dataclasses import replace

from wavo.formats.model_file import ModelFile
from wavo.graph.ops import Activation, Linear
from wavo.models.loaders import TextFile, halves_paired
from wavo.nn.decoder import Decoder
from wavo.nn.layers import Layer, SelfAttention, sequence

_LAYERS_OF_27B = 46  # the one size whose scores are scaled by width / heads; the file does not say so


def load(file: ModelFile) -> Decoder:
    model = TextFile(file)
    model.refuse_extras("post_attention_norm", "post_ffw_norm")
    heads = replace(model.heads(), soft_cap=file.number("gemma2.attn_logit_softcapping", 50.0))
    if len(model.blocks) == _LAYERS_OF_27B:
        heads = replace(heads, scale=(model.width / heads.count) ** -0.5)
    file.require("gemma2.rope.dimension_count", heads.size)
    rotary = model.rotary()

    def layer(index: int, block: str) -> Layer:
        query, key, value, out = model.projections(block)
        attention = SelfAttention(
            Linear((halves_paired(query, heads.size), halves_paired(key, heads.size), value)),
            sequence(Linear((out,)), model.norm(f"{block}.post_attention_norm")),
            heads if index % 2 else replace(heads, behind=model.behind),
            rotary,
        )
        mlp = sequence(model.mlp(block, gate="gelu_tanh"), model.norm(f"{block}.post_ffw_norm"))
        return Layer(model.norm(f"{block}.attn_norm"), attention, mlp)

    embedding, head = model.embedding_and_head()
    if cap := file.number("gemma2.final_logit_softcapping", 30.0):
        head = sequence(head, Activation("tanh", cap))
    layers = [layer(index, block) for index, block in enumerate(model.blocks)]
    return Decoder(embedding, layers, head, model.max_positions, embedding_scale=model.width**0.5)
