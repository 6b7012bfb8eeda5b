"""Converts GPT-2 checkpoints to llama.cpp's layout."""

from pathlib import Path

from wavo.formats.convert.checkpoint import renamed
from wavo.formats.convert.text_tokenizer import tokenizer_keys
from wavo.formats.model_file import ModelFile, StoredTensor

_NAMES = {  # patterns and replacements, applied in order to transformers' tensor names; an emptied name is dropped
    r"^transformer\.": "",
    r".*\.attn\.(masked_)?bias$": "",  # attention masks, despite their names
    r"^wte": "token_embd",
    r"^wpe": "position_embd",
    r"^ln_f": "output_norm",
    r"^lm_head": "output",
    r"^h\.": "blk.",
    r"ln_1": "attn_norm",
    r"ln_2": "ffn_norm",
    r"attn\.c_attn": "attn_qkv",
    r"attn\.c_proj": "attn_output",
    r"mlp\.c_fc": "ffn_up",
    r"mlp\.c_proj": "ffn_down",
}


def convert(checkpoint: ModelFile, folder: Path) -> ModelFile:
    checkpoint.require("activation_function", "gelu_new")
    checkpoint.require("scale_attn_weights", True)
    checkpoint.require("scale_attn_by_inverse_layer_idx", False)
    checkpoint.require("add_cross_attention", False)
    width = checkpoint.integer("n_embd")
    is_tied = checkpoint.flag("tie_word_embeddings", True)
    keys = {
        "block_count": checkpoint.integer("n_layer"),
        "context_length": checkpoint.integer("n_positions"),
        "embedding_length": width,
        "feed_forward_length": checkpoint.integer("n_inner", 4 * width),
        "attention.head_count": checkpoint.integer("n_head"),
        "attention.layer_norm_epsilon": checkpoint.number("layer_norm_epsilon", 1e-5),
    }
    tensors = renamed(checkpoint, _NAMES | ({r"^output\.weight": ""} if is_tied else {}))
    for name, tensor in tensors.items():
        if name.startswith("blk") and len(tensor.shape) == 2:  # transformers stores these as [inputs, outputs]
            # Integers as wide as a value let any float type be transposed, even bfloat16, which NumPy lacks.
            values = tensor.data.view(f"u{tensor.type.block_bytes}").reshape(tensor.shape)
            tensors[name] = StoredTensor(tensor.type, tensor.shape[::-1], values.T.flatten().view(tensor.data.dtype))
    general = {"general.architecture": "gpt2", "general.name": Path(checkpoint.name).absolute().name}
    metadata = general | {f"gpt2.{key}": value for key, value in keys.items()}
    return ModelFile(checkpoint.name, metadata | tokenizer_keys(checkpoint, folder), tensors)
