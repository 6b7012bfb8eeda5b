"""Llama and its kin (SmolLM2, TinyLlama, Mistral): RMSNorm, grouped-query attention and SwiGLU."""

from dataclasses import replace

from wavo.formats.model_file import ModelFile
from wavo.graph.ops import Linear
from wavo.models.loaders import TextFile
from wavo.nn.decoder import Decoder
from wavo.nn.layers import Layer, SelfAttention


def load(file: ModelFile) -> Decoder:
    model = TextFile(file)
    model.refuse_extras()
    heads, rotary = replace(model.heads(), behind=model.behind), model.rotary()

    def layer(block: str) -> Layer:
        query, key, value, out = model.projections(block)
        attention = SelfAttention(Linear((query, key, value)), Linear((out,)), heads, rotary)
        return Layer(model.norm(f"{block}.attn_norm"), attention, model.mlp(block, gate="silu"))

    embedding, head = model.embedding_and_head()
    return Decoder(embedding, [layer(block) for block in model.blocks], head, model.max_positions)
