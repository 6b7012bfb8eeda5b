"""A small Moonshine as an ONNX export, with its config and tokenizer, written field by field."""

import json

import numpy as np

PIECES = ["<unk>", "<s>", "</s>", "<0x41>", "▁", "a", "▁a", "Ġ"]
TOKENIZER_JSON = {
    "model": {"vocab": {piece: index for index, piece in enumerate(PIECES)}, "merges": ["▁ a"], "byte_fallback": True},
    "added_tokens": [{"id": 1, "content": "<s>", "special": True}],
}
EXPORT_CONFIG = {"model_type": "moonshine", "hidden_size": 4, "intermediate_size": 8, "vocab_size": 8}
EXPORT_CONFIG |= {"max_position_embeddings": 512, "partial_rotary_factor": 0.5}
EXPORT_CONFIG |= {
    f"{side}coder_num_{part}": 1 for side in ("en", "de") for part in ("hidden_layers", "attention_heads")
}


def varint(value):
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value // 128)


def protobuf(message):
    """Dicts are messages by field number, and lists are repeated fields."""
    data = b""
    for number, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                data += varint(8 * number) + varint(value)
            else:
                content = protobuf(value) if isinstance(value, dict) else value
                content = content.encode() if isinstance(content, str) else content
                data += varint(8 * number + 2) + varint(len(content)) + content
    return data


def onnx_tensor(name, *shape):
    """Its values are seeded by its name."""
    values = np.random.default_rng(list(name.encode())).normal(0, 0.5, shape).astype("<f4")
    return {1: list(shape), 2: 1, 8: name, 9: values.tobytes()}


def small_graphs():
    """The weights of a Moonshine of EXPORT_CONFIG, named and placed as in the real exports."""

    def matrices(prefix, attentions, mlp):
        parts = ("q_proj", "k_proj", "v_proj", "dense")
        shapes = {f"{attention}/{part}": (4, 4) for attention in attentions for part in parts} | mlp
        keys = {name: f"onnx::MatMul_{index}" for index, name in enumerate(shapes)}
        return {
            1: [{1: ["x", key], 3: f"{prefix}/layers.0/{name}/MatMul"} for name, key in keys.items()],
            5: [onnx_tensor(key, *shapes[name]) for name, key in keys.items()],
        }

    norms = ["layers.0.input_layernorm.weight", "layers.0.post_attention_layernorm.weight"]
    shapes = dict.fromkeys([*norms, "layer_norm.weight", "conv3.bias", "layers.0.mlp.fc2.bias"], (4,))
    shapes |= {"conv1.weight": (4, 1, 127), "conv2.weight": (8, 4, 7), "conv3.weight": (4, 8, 3), "conv2.bias": (8,)}
    shapes |= {"onnx::Mul_1": (4, 1), "onnx::Add_2": (4, 1), "layers.0.mlp.fc1.bias": (8,), "/Constant": ()}
    encoder = matrices("", ["self_attn"], {"mlp/fc1": (4, 8), "mlp/fc2": (8, 4)})
    encoder[5] += [onnx_tensor(name, *shape) for name, shape in shapes.items()]

    shapes = dict.fromkeys([*norms, "layers.0.final_layernorm.weight", "norm.weight"], (4,))
    shapes |= {"layers.0.mlp.up_proj.bias": (16,), "layers.0.mlp.down_proj.bias": (4,), "embed_tokens.weight": (8, 4)}
    branch = matrices(
        "/model/decoder", ["self_attn", "encoder_attn"], {"mlp/up_proj": (4, 16), "mlp/down_proj": (8, 4)}
    )
    named = [onnx_tensor(f"model.decoder.{name}_merged_0", *shape) for name, shape in shapes.items()]
    return encoder, {1: [{3: "If", 5: {6: branch}}], 5: [*named, {1: [1], 2: 7, 8: "axis", 9: bytes(8)}]}


def export_files(encoder, decoder):
    return {
        "config.json": json.dumps(EXPORT_CONFIG).encode(),
        "tokenizer.json": json.dumps(TOKENIZER_JSON).encode(),
        "onnx/encoder_model.onnx": protobuf({1: 8, 7: encoder}),
        "onnx/decoder_model_merged.onnx": protobuf({1: 8, 7: decoder}),
    }
