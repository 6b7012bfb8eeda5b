"""Seeded random models made in transformers, which is then the oracle for their outputs."""

import json
import math

import torch
import transformers
from conftest import VOICE_ASSETS
from tokenizers import Tokenizer, decoders, models, normalizers

from wavo.formats.convert import read_source
from wavo.formats.convert.moonshine_voice import parse_tokenizer
from wavo.formats.convert.writer import write_gguf

transformers.logging.disable_progress_bar()

# Encoder width, decoder width, layers, heads and head size, as published.
STREAMING = {"tiny": (320, 320, 6, 8, 40), "small": (620, 512, 10, 8, 64), "medium": (768, 640, 14, 10, 64)}
FIRST_FAMILY = {"tiny": (288, 6, 0.9), "base": (416, 8, 0.62)}


def seeded(model):
    """At 1/√inputs, logits are far enough apart to compare tokens."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() > 1:
                parameter.copy_(noise / math.sqrt(parameter[0].numel()))
            else:
                is_scale = (
                    ("norm" in name or "ln_" in name)
                    and name.endswith("weight")
                    and "Gemma" not in type(model).__name__
                )
                parameter.copy_(0.1 * noise + float(is_scale))
    return model.eval()


def rope(**settings):
    return {"rope_type": "default", "rope_theta": 10000.0, **settings}


def moonshine(size, layers=None, vocabulary=32768):
    width, published_layers, factor = FIRST_FAMILY[size]
    config = transformers.MoonshineConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        encoder_num_hidden_layers=layers or published_layers,
        decoder_num_hidden_layers=layers or published_layers,
        pad_head_dim_to_multiple_of=8,
        max_position_embeddings=194,
        rope_parameters=rope(partial_rotary_factor=factor),
    )
    model = seeded(transformers.MoonshineForConditionalGeneration(config))
    # Left alone it would say one token for ever. Let each token sway the next, and not vote for itself.
    model.model.decoder.embed_tokens.weight.data *= width**0.5
    model.model.decoder.norm.weight.data *= (-1) ** torch.arange(width) / width**0.5
    for layer in model.model.decoder.layers:  # sharp attention lets the position sway it too
        layer.self_attn.q_proj.weight.data *= 3
        layer.encoder_attn.q_proj.weight.data *= 3
    return model


def streaming(size, layers=None, vocabulary=32768):
    encoder_width, width, published_layers, heads, head_size = STREAMING[size]
    layers = layers or published_layers
    edge = min(2, (layers - 1) // 2) or 1
    common = {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": head_size,
    }
    windows = [[16, 0 if edge <= index < layers - edge else 4] for index in range(layers)]
    config = transformers.MoonshineStreamingConfig(
        encoder_config={
            "hidden_size": encoder_width,
            "intermediate_size": 4 * encoder_width,
            "sliding_windows": windows,
            **common,
        },
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        rope_parameters=rope(partial_rotary_factor=0.8 if size == "tiny" else 0.5),
        **common,
    )
    return seeded(transformers.MoonshineStreamingForConditionalGeneration(config))


def whisper_v3():
    """With large-v3's 128 bands and its hundredth language, but narrow and shallow."""
    shape = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in shape.items()}
    tokens = {"decoder_start_token_id": 50258, "eos_token_id": 50257, "bos_token_id": 50257, "pad_token_id": 50257}
    config = transformers.WhisperConfig(vocab_size=51866, num_mel_bins=128, d_model=64, **sides, **tokens)
    return seeded(transformers.WhisperForConditionalGeneration(config))


def parakeet(**other_sizes):
    """With the published head size, and the vocabulary of `small_sentencepiece` before the blank."""
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2, "subsampling_conv_channels": 12}
    design = {"attention_bias": False, "convolution_bias": False, "scale_input": False, "num_mel_bins": 128}
    encoder = {**sizes, **design, "num_attention_heads": 2, "num_key_value_heads": 2, **other_sizes}
    config = transformers.ParakeetTDTConfig(
        encoder_config=encoder, vocab_size=321, blank_token_id=320, decoder_hidden_size=32, durations=[0, 1, 2, 3, 4]
    )
    model = seeded(transformers.ParakeetForTDT(config))
    generator = torch.Generator().manual_seed(1)
    for layer in model.encoder.layers:
        layer.conv.norm.running_mean.normal_(0, 0.3, generator=generator)
        layer.conv.norm.running_var.uniform_(0.5, 2, generator=generator)
    # Left alone, every step would choose alike. Let the frame and the last tokens sway it, and some steps be blanks.
    model.decoder.embedding.weight.data *= 20
    model.decoder.decoder_projector.weight.data *= 6
    with torch.no_grad():
        features = torch.randn(1, 100, 1, generator=generator).repeat_interleave(8, 1).expand(-1, -1, 128)
        frames = model.encoder_projector(model.encoder(features).last_hidden_state[0])
        model.encoder_projector.bias -= frames.mean(0)
        for parameter in model.encoder_projector.parameters():
            parameter /= frames.std(0).mean()
        model.joint.head.weight -= model.joint.head.weight.mean(dim=1, keepdim=True)
        model.joint.head.weight[321:] *= 0.5
        model.joint.head.bias[320:] += torch.tensor([4.0, 0.8, 0.7, 0.0, 0.3, -0.5])  # the blank, and each duration
    model.generation_config.decoder_start_token_id = 320
    model.generation_config.suppress_tokens = list(range(321, 326))  # the durations
    return model


def sentencepiece(size):
    """The first tokens of Moonshine's real vocabulary, which is Llama 2's."""
    tokens = parse_tokenizer((VOICE_ASSETS / "tiny-en" / "tokenizer.bin").read_bytes(), "tokenizer.bin")
    vocabulary = {piece: index for index, piece in enumerate(tokens.pieces[: min(size, 32000)])}
    merges = [(left, right) for left, right in tokens.merges if {left, right, left + right} <= vocabulary.keys()]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *tokens.pieces[32000:size]])
    return tokenizer


def small_sentencepiece():
    """Letters come late in the real vocabulary, so a small one needs its own."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("o", "n"), ("▁", "a"), ("i", "n"), ("▁", "on")]
    pieces += [*map("".join, merges), "▁", *"abcdefghijklmnopqrstuvwxyz"]
    pieces += [f"▁w{index}" for index in range(320 - len(pieces))]
    tokenizer = sentencepiece(3)
    tokenizer.model = models.BPE(
        {piece: index for index, piece in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True
    )
    return tokenizer


TEXT_SHAPE = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "attn_implementation": "eager",
}


def llama(**changes):
    return seeded(transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT_SHAPE | changes)))


def gemma2():
    # Caps this low bite on small random scores and logits.
    changes = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    return seeded(transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**TEXT_SHAPE | changes | caps)))


def save(model, folder, **tokenizer_settings):
    model.save_pretrained(folder)
    is_speech = "moonshine" in model.config.model_type
    (sentencepiece(model.config.vocab_size) if is_speech else small_sentencepiece()).save(
        str(folder / "tokenizer.json")
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True, **tokenizer_settings}))
    return folder


def convert(folder, type_name):
    path = folder / f"{type_name}.gguf"
    write_gguf(read_source(folder, str(folder)), path, type_name)
    return path
