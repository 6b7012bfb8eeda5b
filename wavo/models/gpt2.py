"""GPT-2: learned positions, LayerNorm, and a bias on everything."""

from wavo.formats.model_file import ModelFile
from wavo.graph.ops import Activation
from wavo.models.loaders import TextFile
from wavo.nn.decoder import Decoder
from wavo.nn.layers import Layer, SelfAttention, sequence


def load(file: ModelFile) -> Decoder:
    model = TextFile(file, has_layer_norms=True)
    width, hidden, heads = model.width, file.integer("gpt2.feed_forward_length"), model.heads()
    if heads.count * heads.size != width or heads.kv_count != heads.count:
        file.refuse(f"its width, {width}, does not divide into {heads.count} heads")

    def layer(block: str) -> Layer:
        qkv, out = (
            model.linear(f"{block}.attn_qkv", 3 * width, width),
            model.linear(f"{block}.attn_output", width, width),
        )
        mlp = sequence(
            model.norm(f"{block}.ffn_norm"),
            model.linear(f"{block}.ffn_up", hidden, width),
            Activation("gelu_tanh"),
            model.linear(f"{block}.ffn_down", width, hidden),
        )
        return Layer(model.norm(f"{block}.attn_norm"), SelfAttention(qkv, out, heads, rotary=None), mlp)

    embedding, head = model.embedding_and_head()
    positions = file.matrix("position_embd.weight", model.max_positions, width)
    return Decoder(embedding, [layer(block) for block in model.blocks], head, positions.rows, positions=positions)
