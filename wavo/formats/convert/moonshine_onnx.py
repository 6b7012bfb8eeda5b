"""Finds Moonshine's weights in its exported graphs, and reads a float32 ONNX export as a checkpoint."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from wavo.errors import ModelError
from wavo.formats.convert.onnx import Graph, parse_onnx
from wavo.formats.model_file import MAX_LAYERS, ModelFile, StoredTensor, map_file
from wavo.graph.weights import Floats

ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
SUBFOLDERS = ("onnx/", "")  # where the hub's exports keep the graphs, and where the exporter leaves them
EMBEDDING = "model.decoder.embed_tokens.weight"
_HEAD = "proj_out.weight"
# These override an export's config, to match the published GGUF files. Some exports claim 512 positions, not 194.
PUBLISHED_CONFIG = {"max_position_embeddings": 194, "pad_head_dim_to_multiple_of": 8}
_OLDER_NAMES = {"dense": "o_proj", "up_proj": "fc1", "down_proj": "fc2"}  # to the names that transformers uses now
_MAX_VALUES = 1 << 27  # in all the matrices of an encoder or a decoder; a generous round bound
_MAX_BYTES = 1 << 28  # of all that either graph stores, as float32 or quantised; another generous round bound
_Shapes = dict[str, tuple[int, ...]]


def side_weights(
    graph: Graph, side: str, name: str, matmul_name: str, read_matrix: Callable[[Graph, str, str], Floats]
) -> dict[str, Floats]:
    """Returns the weights of `side`, "encoder" or "decoder", under transformers' names, without the embedding."""
    if sum(values.nbytes for values in graph.initializers.values()) > _MAX_BYTES:
        raise ModelError(f"{name}: its {side} is far larger than any Moonshine's")
    weights = {}
    for key, values in graph.initializers.items():
        if values.dtype != np.float32 or not values.size:
            continue
        # Exporters add suffixes: one to a merged decoder's tensors, and one to Moonshine Voice's convolution weights.
        key = re.sub(r"^model\.decoder\.|_merged_0$|_add_tensor$", "", key)
        role = re.fullmatch(r"onnx::(Mul|Add)_\d+", key)  # GroupNorm's weight and bias are named only by their ops
        if re.fullmatch(r"(layers\.\d+\.[\w.]+|conv\d|(layer_)?norm)\.(weight|bias)", key):
            weights[key] = values
        elif side == "encoder" and role and values.shape[1:] == (1,):
            weights["groupnorm." + {"Mul": "weight", "Add": "bias"}[role[1]]] = values[:, 0]
    # Matrices have anonymous names. Each is the second input of a node whose name ends with `matmul_name`.
    layer_part = r"\w+_attn/(?:[qkvo]_proj|dense)|mlp/(?:fc[12]|up_proj|down_proj)"
    total = 0
    for node, inputs in graph.node_inputs.items():
        found = re.fullmatch(rf"(?:/model/decoder)?/(layers\.\d\d?/(?:{layer_part}))/{matmul_name}", node)
        if found and len(inputs) > 1:
            values = read_matrix(graph, inputs[1], name).T
            weights[found[1].replace("/", ".") + ".weight"] = values
            total += values.size
            if total > _MAX_VALUES:  # many nodes may name one matrix
                raise ModelError(f"{name}: its {side} is far larger than any Moonshine's")
    return {
        ".".join(["model", side, *(_OLDER_NAMES.get(part, part) for part in key.split("."))]): values
        for key, values in weights.items()
    }


def graphs_in(folder: Path) -> Path | None:
    """Returns the folder that has .onnx files of any name, so that an unusable export gets a precise error."""
    return next((folder / inner for inner in SUBFOLDERS if any((folder / inner).glob("*.onnx"))), None)


def read_export(config: ModelFile, folder: Path) -> ModelFile:
    """Reads an export of tiny or base as a checkpoint: two graphs, which lie beside a config and a tokenizer."""
    if config.text("model_type") != "moonshine":
        config.refuse("of ONNX exports, only those of Moonshine tiny and base can be converted")
    for file in (ENCODER, DECODER):
        if not (folder / file).exists():
            config.refuse(f"it has no {file}; quantised, float16 and unmerged exports cannot be converted")
    encoder, decoder = (parse_onnx(map_file(folder / file), str(folder / file)) for file in (ENCODER, DECODER))
    return as_checkpoint(config, encoder, decoder)


def as_checkpoint(config: ModelFile, encoder: Graph, decoder: Graph) -> ModelFile:
    """Returns the graphs' weights as a checkpoint, and refuses any but exactly those that the config describes."""
    weights = side_weights(encoder, "encoder", config.name, "MatMul", _matrix)
    weights |= side_weights(decoder, "decoder", config.name, "MatMul", _matrix)
    weights[EMBEDDING] = _matrix(decoder, f"{EMBEDDING}_merged_0", config.name)
    shapes = _shapes(config)
    # The output matrix is this node's second input. It is stored as an initializer only if not tied to the embedding.
    for key in decoder.node_inputs.get("/proj_out/MatMul", [])[1:2]:
        if key in decoder.initializers:
            weights[_HEAD] = _matrix(decoder, key, config.name).T
            shapes[_HEAD] = shapes[EMBEDDING]

    for key, shape in shapes.items():
        if key not in weights:
            config.refuse(f"its graphs have no {key}")
        if weights[key].shape != shape:
            config.refuse(f"tensor {key} has shape {list(weights[key].shape)}, not {list(shape)}")
    # Any initializer of at least `width` values is a weight, not a constant, and ignoring one would change the result.
    width = config.integer("hidden_size")
    stored = sum(values.size >= width for graph in (encoder, decoder) for values in graph.initializers.values())
    if stored != len(shapes):
        config.refuse(f"its graphs hold {stored} weights, where its config describes {len(shapes)}")
    metadata = {**config.metadata, **PUBLISHED_CONFIG, "tie_word_embeddings": _HEAD not in shapes}
    return ModelFile(config.name, metadata, {key: StoredTensor.from_floats(weights[key]) for key in shapes})


def _matrix(graph: Graph, key: str, name: str) -> Floats:
    if key not in graph.initializers:
        raise ModelError(f"{name}: matrix {key:.80} is missing, or is not stored as plain float32")
    return graph.initializers[key]


def _shapes(config: ModelFile) -> _Shapes:
    width, hidden = config.integer("hidden_size"), config.integer("intermediate_size")
    shapes: _Shapes = {
        "model.encoder.conv1.weight": (width, 1, 127),
        "model.encoder.groupnorm.weight": (width,),
        "model.encoder.groupnorm.bias": (width,),
        "model.encoder.conv2.weight": (2 * width, width, 7),
        "model.encoder.conv2.bias": (2 * width,),
        "model.encoder.conv3.weight": (width, 2 * width, 3),
        "model.encoder.conv3.bias": (width,),
        "model.encoder.layer_norm.weight": (width,),
        "model.decoder.norm.weight": (width,),
        EMBEDDING: (config.integer("vocab_size"), width),
    }
    for side in ("encoder", "decoder"):
        layer = _layer_shapes(width, hidden, is_decoder=side == "decoder")
        for index in range(config.integer(f"{side}_num_hidden_layers", high=MAX_LAYERS)):
            shapes |= {f"model.{side}.layers.{index}.{key}": shape for key, shape in layer.items()}
    return shapes


def _layer_shapes(width: int, hidden: int, is_decoder: bool) -> _Shapes:
    attentions = ("self_attn", "encoder_attn") if is_decoder else ("self_attn",)
    norms = ("input", "post_attention", "final") if is_decoder else ("input", "post_attention")
    widened = 2 * hidden if is_decoder else hidden  # the decoder's fc1 computes a gate as well
    return {
        **{f"{attention}.{part}_proj.weight": (width, width) for attention in attentions for part in "qkvo"},
        **{f"{norm}_layernorm.weight": (width,) for norm in norms},
        "mlp.fc1.weight": (widened, width),
        "mlp.fc1.bias": (widened,),
        "mlp.fc2.weight": (width, hidden),
        "mlp.fc2.bias": (width,),
    }
