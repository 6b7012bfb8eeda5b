"""GPT-2: learned positions, LayerNorm, and a bias on everything."""

from wavo.formats.model_file import ModelFile
from wavo.graph.ops import Activation
from wavo.models.loaders import TextLoader
from wavo.nn.decoder import Decoder
from wavo.nn.layers import Layer, SelfAttention, sequence


def load(file: ModelFile) -> Decoder:
    loader = TextLoader(file, has_layer_norms=True)
    width = loader.width
    hidden = file.integer("gpt2.feed_forward_length")
    heads = loader.heads()
    if heads.count * heads.size != width or heads.kv_count != heads.count:
        file.refuse(f"its width, {width}, does not divide into {heads.count} heads")

    def layer(block: str) -> Layer:
        qkv = loader.linear(f"{block}.attn_qkv", 3 * width, width)
        out = loader.linear(f"{block}.attn_output", width, width)
        mlp = sequence(
            loader.norm(f"{block}.ffn_norm"),
            loader.linear(f"{block}.ffn_up", hidden, width),
            Activation("gelu_tanh"),
            loader.linear(f"{block}.ffn_down", width, hidden),
        )
        return Layer(loader.norm(f"{block}.attn_norm"), SelfAttention(qkv, out, heads, rotary=None), mlp)

    embedding, head = loader.embedding_and_head()
    positions = file.matrix("position_embd.weight", loader.max_positions, width)
    return Decoder(embedding, [layer(block) for block in loader.blocks], head, positions.rows, positions=positions)
