"""Small checkpoints with seeded random weights, made without wavo or PyTorch."""

import json
import struct

import numpy as np

MERGES = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("o", "n"), ("▁", "a")]
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["▁", *"abcdefghijklmnopqrstuvwxyz", *map("".join, MERGES)]
PIECES += [f"▁w{index}" for index in range(320 - len(PIECES))]
CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}assistant"
WIDTH, HIDDEN, HEADS, POSITIONS = 64, 96, 4, 128
SHAPE = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "vocab_size": len(PIECES),
    "max_position_embeddings": POSITIONS,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def random_tensors(shapes):
    """RandomState, because NumPy promises never to change its stream."""
    random = np.random.RandomState(0)
    tensors = {}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape)
        is_scale = "norm" in name and name.endswith("weight")
        tensors[name] = noise / np.sqrt(noise[0].size) if len(shape) > 1 else 0.1 * noise + is_scale
    return tensors


def favouring_words(head):
    """Only the `▁w` tokens get a logit, and a large one: the text is readable, and near-ties are rare."""
    return 4 * head * np.array([piece.startswith("▁w") for piece in PIECES])[:, None]


def attention(prefix):
    return {f"{prefix}.{name}_proj.weight": (WIDTH, WIDTH) for name in "qkvo"}


def write_llama(folder):
    layer = "model.layers.0"
    tensors = random_tensors(
        {
            "model.embed_tokens.weight": (len(PIECES), WIDTH),
            **attention(f"{layer}.self_attn"),
            **{f"{layer}.mlp.{name}_proj.weight": (HIDDEN, WIDTH) for name in ("gate", "up")},
            f"{layer}.mlp.down_proj.weight": (WIDTH, HIDDEN),
            **{f"{layer}.{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")},
            "model.norm.weight": (WIDTH,),
            "lm_head.weight": (len(PIECES), WIDTH),
        }
    )
    tensors["lm_head.weight"] = favouring_words(tensors["lm_head.weight"])
    write_checkpoint(folder, {"model_type": "llama", **SHAPE}, tensors)


def write_streaming_moonshine(folder):
    front, encoder, decoder = "model.encoder.embedder", "model.encoder.layers.0", "model.decoder.layers.0"
    shapes = {
        f"{front}.comp.log_k": (),
        f"{front}.linear.weight": (WIDTH, 80),
        **attention(f"{encoder}.self_attn"),
        **{f"{encoder}.{name}_layernorm.gamma": (WIDTH,) for name in ("input", "post_attention")},
        "model.encoder.final_norm.gamma": (WIDTH,),
        "model.decoder.embed_tokens.weight": (len(PIECES), WIDTH),
        "model.decoder.pos_emb.weight": (4096, WIDTH),
        **attention(f"{decoder}.self_attn"),
        **attention(f"{decoder}.encoder_attn"),
        **{f"{decoder}.{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention", "final")},
        "model.decoder.norm.weight": (WIDTH,),
        "proj_out.weight": (len(PIECES), WIDTH),
    }
    with_bias = {
        f"{front}.conv1": (2 * WIDTH, WIDTH, 5),
        f"{front}.conv2": (WIDTH, 2 * WIDTH, 5),
        f"{encoder}.mlp.fc1": (HIDDEN, WIDTH),
        f"{encoder}.mlp.fc2": (WIDTH, HIDDEN),
        f"{decoder}.mlp.fc1": (2 * HIDDEN, WIDTH),
        f"{decoder}.mlp.fc2": (WIDTH, HIDDEN),
    }
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = random_tensors(shapes)
    tensors["proj_out.weight"] = favouring_words(tensors["proj_out.weight"])
    config = {
        "model_type": "moonshine_streaming",
        **SHAPE,
        "max_position_embeddings": 4096,
        "encoder_config": SHAPE | {"sliding_windows": [[16, 4]]},
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5},
    }
    write_checkpoint(folder, config, tensors)


def write_checkpoint(folder, config, tensors):
    """A Hugging Face folder."""
    header, data = {}, b""
    for name, values in tensors.items():
        stored = np.asarray(values, "<f4")
        header[name] = {"dtype": "F32", "shape": stored.shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    listing = json.dumps(header).encode()
    listing += b" " * (-len(listing) % 8)
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGES, "byte_fallback": True, "unk_token": "<unk>"},
        "normalizer": {"type": "Prepend", "prepend": "▁"},
        "added_tokens": [{"id": index, "content": PIECES[index], "special": True} for index in range(3)],
    }
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(listing)) + listing + data)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True, "chat_template": CHAT_TEMPLATE}))


def write_llama2c(path, tokenizer_path):
    """Version 1, with a classifier of its own."""
    tensors = random_tensors(
        {
            **{f"{name}_norm.weight": (WIDTH,) for name in ("attention", "mlp", "final")},
            "embedding": (len(PIECES), WIDTH),
            **attention("attention"),
            "gate": (HIDDEN, WIDTH),
            "down": (WIDTH, HIDDEN),
            "up": (HIDDEN, WIDTH),
            "classifier": (len(PIECES), WIDTH),
        }
    )
    tensors["classifier"] = favouring_words(tensors["classifier"])
    header = struct.pack("<4s8iB", b"24ka", 1, WIDTH, HIDDEN, 1, HEADS, HEADS, len(PIECES), POSITIONS, False)
    path.write_bytes(header.ljust(256, b"\0") + b"".join(values.astype("<f4").tobytes() for values in tensors.values()))
    texts = [piece.replace("▁", " ").encode() for piece in PIECES]
    entries = (struct.pack("<fI", -index, len(text)) + text for index, text in enumerate(texts))
    tokenizer_path.write_bytes(struct.pack("<I", max(map(len, texts))) + b"".join(entries))
