"""The rotary and the decoder that both Moonshine families share."""

from wavo.audio.samples import SAMPLE_RATE
from wavo.files.model_file import ModelFile
from wavo.graph.ops import MAX_POSITIONS, Linear, Rotary
from wavo.models.speech_layers import Side
from wavo.nn.decoder import Decoder
from wavo.nn.layers import Module, rotary, sequence

START_TOKEN, END_TOKEN = 1, 2


def load_rotary(side: Side) -> Rotary:
    file, prefix, size = side.file, f"stt.{side.file.architecture}", side.heads().size
    factor, base = file.number(f"{prefix}.partial_rotary_factor"), file.number(f"{prefix}.rope_theta")
    turned = int(size * factor + 1e-3) & ~1  # the factor was rounded to float32, perhaps downwards
    if not 2 <= turned <= size or base < 1:
        file.refuse(f"a rotary factor of {factor:g} with base {base:g} is not supported")
    return rotary(size, turned, base)


def load_decoder(file: ModelFile) -> Decoder:
    _refuse_other_designs(file)
    side = Side(file, "decoder")
    embedding, output = side.embedding_and_output()
    if embedding.rows <= END_TOKEN:
        file.refuse("its vocabulary has no end token")
    turn = load_rotary(side)
    layers = [side.decoder_layer(block, _gated_mlp(side, block), turn) for block in side.blocks]
    positions = side.integer("max_position_embeddings", high=MAX_POSITIONS)
    return Decoder(embedding, layers, sequence(side.norm("dec.final_norm"), Linear((output,))), positions)


def _gated_mlp(side: Side, block: str) -> Module:
    hidden = side.integer("ffn_dim")
    both = side.linear(f"{block}.ffn.fc1", 2 * hidden, side.width)
    gated = Linear((both.weights[0][:hidden], both.weights[0][hidden:]), both.bias, gate="silu")
    return sequence(side.norm(f"{block}.norm_ffn"), gated, side.linear(f"{block}.ffn.fc2", side.width, hidden))


def _refuse_other_designs(file: ModelFile) -> None:
    prefix = f"stt.{file.architecture}"
    file.require("stt.frontend.type", "raw")
    file.require("stt.frontend.sample_rate", SAMPLE_RATE)
    file.require(f"{prefix}.encoder.activation", "gelu")
    file.require(f"{prefix}.decoder.activation", "silu")
    file.require(f"{prefix}.attention_bias", False)
    file.require(f"{prefix}.decoder_start_token_id", START_TOKEN)
    file.require(f"{prefix}.bos_token_id", START_TOKEN)
    file.require(f"{prefix}.eos_token_id", END_TOKEN)
