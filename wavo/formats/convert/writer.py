"""Writes a model as GGUF, one tensor at a time."""

import math
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from wavo.formats.convert.checkpoint import encodable
from wavo.formats.model_file import ModelFile
from wavo.fs import replacing
from wavo.graph.weights import F16, F32, Q8_0, TensorType

_TYPES = {"f32": F32, "f16": F16, "q8_0": Q8_0}
_FILE_TYPES = {F32: 0, F16: 1, Q8_0: 7}  # llama.cpp's values of general.file_type
_KEPT_EXACT = re.compile(r"^(enc\.(pre_encode\.)?conv|(enc|dec)\.pos_emb|frontend|position_embd)\.|depthwise|pos_bias")


def write_gguf(model: ModelFile, path: Path, type_name: str | None, overwrite: bool = True) -> None:
    """Writes a model to `path`. By default speech models are Q8_0, as published, and text models F16."""
    wanted = _TYPES[type_name or ("q8_0" if "stt.variant" in model.metadata else "f16")]  # a key of speech models
    types = {name: _stored_type(model, name, wanted) for name in model.tensors}
    with replacing(path, overwrite=overwrite) as scratch:
        writer = gguf.GGUFWriter(scratch, model.architecture)
        for key, value in {**model.metadata, "general.file_type": _FILE_TYPES[wanted]}.items():
            if key != "general.architecture":  # the writer has added that one itself
                _add(writer, key, value)
        for name, tensor in model.tensors.items():
            size = math.prod(tensor.shape) // types[name].block_values * types[name].block_bytes
            kind = gguf.GGMLQuantizationType(types[name].ggml_id)
            # `raw_dtype` is the type that is stored. float32 only tells gguf that the shape counts values, not bytes.
            writer.add_tensor_info(encodable(name), tensor.shape, np.dtype(np.float32), size, raw_dtype=kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in model.tensors.items():
                values = tensor.floats()
                tensor.weight().release_pages()  # or the whole checkpoint would come to lie in memory
                # NaN fails this test too. Q8_0 is held to float16's range as well, since its scales are float16.
                if not np.abs(values).max() < (np.inf if types[name] == F32 else np.finfo(np.float16).max):
                    model.refuse(f"tensor {name:.80} holds values that are not finite in {types[name].name}")
                writer.write_tensor_data(gguf.quants.quantize(values, gguf.GGMLQuantizationType(types[name].ggml_id)))
        finally:
            writer.close()


def _stored_type(model: ModelFile, name: str, wanted: TensorType) -> TensorType:
    """Returns `wanted`, but F32 for vectors and `_KEPT_EXACT`, and F16 if a row is not a whole number of blocks."""
    tensor = model.tensors[name]
    if len(tensor.shape) == 1 or _KEPT_EXACT.search(name):
        return F32
    return F16 if tensor.shape[-1] % wanted.block_values else wanted


def _add(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, list | np.ndarray):
        if len(value):
            writer.add_array(key, value if isinstance(value, list) else value.tolist())
    elif isinstance(value, str):
        writer.add_string(key, encodable(value))
    else:
        {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}[type(value)](key, value)
