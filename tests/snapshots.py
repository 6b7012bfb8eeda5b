"""GPT-2 snapshots, written as their format's own converter writes them."""

import struct

import numpy as np


def pair(items, alignment=1):
    """A meta file and its data."""
    padded = [item + bytes(-len(item) % alignment) for item in items]
    offsets = np.cumsum([0, *map(len, padded)])
    return b"".join(struct.pack("<QQ", at, len(item)) for at, item in zip(offsets, items, strict=False)), b"".join(
        padded
    )


def files(parameters, pieces, layers, heads, *, has_masks=True, transposed=False):
    """By their names. `parameters` are in transformers' order and shapes."""
    (context, width), items = parameters[1].shape, []
    for index, values in enumerate(parameters):
        is_in_layer = 2 <= index < len(parameters) - 2
        items.append((values.T if transposed and is_in_layer else values).astype("<f4").tobytes())
        if has_masks and is_in_layer and index % 12 == 3:
            items += [np.tri(context, dtype="<f4").tobytes(), struct.pack("<f", -1e4)]
    half_restored = {0x100 + byte: byte for byte in range(33)}
    tokens = [piece.translate(half_restored).encode() + b"\0" for piece in pieces]
    paths = [f"{name}_{part}" for name in ("param", "vocab") for part in ("meta", "data")]
    config = {"version": 1} | {key: f"/elsewhere/models/gpt2_{key.replace('_', '.')}" for key in paths}
    config |= {"transposed": int(transposed), "context": f"{context} # tokens", "head_len": width // heads}
    config |= {"heads": heads, "layers": layers, "embeddings": width, "vocab_len": len(pieces)}
    contents = zip(paths, (*pair(items, 64), *pair(tokens)), strict=True)
    text = "".join(f"{key} {value}\n" for key, value in config.items())
    return {"gpt2.llmc": text.encode()} | {f"gpt2_{key.replace('_', '.')}": content for key, content in contents}


def small(**options):
    shapes = [
        (4, 4),
        (8, 4),
        (4,),
        (4,),
        (4, 12),
        (12,),
        (4, 4),
        (4,),
        (4,),
        (4,),
        (4, 16),
        (16,),
        (16, 4),
        *[(4,)] * 3,
    ]
    random = np.random.default_rng(0)
    return files([random.normal(size=shape) for shape in shapes], ["a", "Ġ", "Ġa", "<|endoftext|>"], 1, 1, **options)


def write(contents, folder):
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return folder / "gpt2.llmc"
