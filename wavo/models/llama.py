"""Llama, and SmolLM2, TinyLlama and Mistral, which share its design: RMSNorm, grouped-query attention and SwiGLU."""

from dataclasses import replace

from wavo.formats.model_file import ModelFile
from wavo.graph.ops import Linear
from wavo.models.loaders import TextLoader
from wavo.nn.decoder import Decoder
from wavo.nn.layers import Layer, SelfAttention


def load(file: ModelFile) -> Decoder:
    loader = TextLoader(file)
    loader.refuse_extras()  # such as biases or experts, which the layers below would ignore
    heads = replace(loader.heads(), behind=loader.behind)  # limits attention to any sliding window
    rotary = loader.rotary()

    def layer(block: str) -> Layer:
        query, key, value, out = loader.projections(block)
        attention = SelfAttention(Linear((query, key, value)), Linear((out,)), heads, rotary)
        return Layer(loader.norm(f"{block}.attn_norm"), attention, loader.mlp(block, gate="silu"))

    embedding, head = loader.embedding_and_head()
    return Decoder(embedding, [layer(block) for block in loader.blocks], head, loader.max_positions)
