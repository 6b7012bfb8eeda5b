"""Each parser that we wrote, with small valid inputs to mutate. A target returns or raises a WavoError."""

import functools
import io
import json
import struct
import tempfile
import warnings
from pathlib import Path

import numpy as np
import snapshots
from onnx_exports import EXPORT_CONFIG, PIECES, TOKENIZER_JSON, protobuf, small_graphs
from transcripts import said, transcript_of

from benchmarks import random_gpt_oss
from wavo import OUTPUT_FORMATS, LanguageModel, ModelError, format_transcript, read_transcript, write_transcript
from wavo.archive.backlog import with_size_and_date
from wavo.archive.listing import read_list
from wavo.archive.outputs import Outputs
from wavo.archive.report import Report
from wavo.archive.skipping import with_done_marked
from wavo.archive.tasks import Task
from wavo.audio import wav
from wavo.audio.wav import Pipe
from wavo.formats import llama2c
from wavo.formats.convert import MOONSHINE_TYPES, moonshine_onnx, moonshine_voice, read_source, whisper
from wavo.formats.convert.checkpoint import parse_json, parse_safetensors, read_config, read_tokens
from wavo.formats.convert.moonshine import with_tokens
from wavo.formats.convert.onnx import parse_onnx
from wavo.formats.convert.ort import parse_ort
from wavo.formats.convert.writer import write_gguf
from wavo.formats.gguf import parse_gguf
from wavo.formats.language import labelled
from wavo.formats.model_file import ModelFile, StoredTensor
from wavo.formats.snapshot import parse_snapshot
from wavo.languages import LanguageChoice
from wavo.models import SPEECH, load_text_model
from wavo.saving import Style
from wavo.speech.loading import transcriber_of
from wavo.tokens.tokenizer import Tokenizer

NOISE = np.random.default_rng(0).normal(0, 0.1, 2000).astype(np.float32)
LLAMA_CONFIG = {"model_type": "llama", "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
LLAMA_CONFIG |= {"num_attention_heads": 1, "vocab_size": 8, "max_position_embeddings": 9, "eos_token_id": [2]}
BETWEEN_GRAPHS = b"<decoder>"
BETWEEN_FILES = b"<file>"
SNAPSHOT = snapshots.small()


def transcript_file(data):
    """Whatever is read must also be written."""
    with warnings.catch_warnings(action="ignore"):
        transcript = read_transcript(io.BytesIO(data))
    for name in (*OUTPUT_FORMATS, "md"):
        write_transcript(transcript, io.BytesIO(), name)


def gguf_file(data):
    """Whatever loads must also run."""
    file = parse_gguf(data, "fuzz")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if file.architecture in SPEECH:
            transcriber_of(file, LanguageChoice(), None, "cpu", None).transcribe(
                NOISE, single_pass=True, word_timestamps=True
            )
        else:
            LanguageModel(file, "cpu", None).generate("a a<s>é", 2)


def ort_file(data):
    graph = parse_ort(data, "fuzz")
    moonshine_voice.as_checkpoint(graph, graph, "fuzz")


def onnx_files(data):
    encoder, _, decoder = data.partition(BETWEEN_GRAPHS)
    config = ModelFile("fuzz", EXPORT_CONFIG, {})
    moonshine_onnx.as_checkpoint(config, parse_onnx(encoder, "fuzz"), parse_onnx(decoder, "fuzz"))


def llama_folder(data):
    config, _, tokenizer = data.partition(b"\n")
    with tempfile.TemporaryDirectory() as name:
        for file, content in (
            ("config.json", config),
            ("tokenizer.json", tokenizer),
            ("model.safetensors", SAFETENSORS),
        ):
            Path(name, file).write_bytes(content)
        read_source(Path(name), "fuzz")


def snapshot_files(data):
    config, *others = data.split(BETWEEN_FILES)
    files = dict(zip(list(SNAPSHOT)[1:], others, strict=False))

    def beside(name):
        if not files.get(name):
            raise ModelError(f"{name}: no such file")
        return files[name]

    file = parse_snapshot(config, "fuzz", beside)
    load_text_model(file), Tokenizer(file).encode("a a"), [tensor.floats() for tensor in file.tensors.values()]
    return file


def _gpt_oss_seed():
    shape = random_gpt_oss.Shape(1, 32, 32, experts=4, heads=1, kv_heads=1, head_size=32, window=2, vocabulary=265)
    with tempfile.TemporaryDirectory() as name:
        return random_gpt_oss.write(Path(name, "a.gguf"), shape).read_bytes()


def wav_file(data):
    pipe = Pipe(io.BytesIO(data))
    pcm = wav.read_header(pipe, "fuzz")
    return pcm and list(wav.Samples(pipe, pcm, eager=False).items())


def _ones(shapes):
    return {name: StoredTensor.from_floats(np.full(shape, 0.5, np.float32)) for name, shape in shapes.items()}


def _as_gguf(model):
    with tempfile.TemporaryDirectory() as name:
        write_gguf(model, Path(name, "a.gguf"), "f16")
        return Path(name, "a.gguf").read_bytes()


def _text_seed(architecture, tokenizer):
    norms = ["attn_norm", "ffn_norm", *(["post_attention_norm", "post_ffw_norm"] * (architecture == "gemma2"))]
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_gate", "ffn_down"]
    shapes = {f"blk.0.{name}.weight": (4,) if name in norms else (4, 4) for name in norms + matrices}
    keys = {
        "embedding_length": 4,
        "feed_forward_length": 4,
        "block_count": 1,
        "context_length": 64,
        "rope.freq_base": 1e4,
    }
    keys |= {"attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-5, "attention.sliding_window": 2}
    words = {
        "model": tokenizer,
        "pre": "smollm",
        "tokens": PIECES,
        "merges": ["▁ a"],
        "bos_token_id": 1,
        "unknown_token_id": 0,
    }
    words |= {"token_type": np.array([2, 3, 3, 6, 1, 1, 1, 4]), "scores": -np.arange(8.0)}
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()} | {"general.architecture": architecture}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    return _as_gguf(ModelFile("", metadata, _ones(shapes | {"token_embd.weight": (8, 4), "output_norm.weight": (4,)})))


def _speech_seed(architecture):
    side = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 4, "intermediate_size": 4}
    config = {
        prefix + key: value for prefix in ("", "encoder_", "decoder_", "encoder_config.") for key, value in side.items()
    }
    config |= {"model_type": architecture, "max_position_embeddings": 8, "partial_rotary_factor": 0.5}
    config |= {"tie_word_embeddings": True, "encoder_config.sliding_windows": [[2, 2]]}
    attention = [
        f"{block}.{part}.weight"
        for block in ("enc.blocks.0.attn", "dec.blocks.0.self_attn", "dec.blocks.0.cross_attn")
        for part in ("q", "k", "v", "out")
    ]
    shapes = dict.fromkeys(
        [*attention, "enc.blocks.0.ffn.fc1.weight", "enc.blocks.0.ffn.fc2.weight", "dec.blocks.0.ffn.fc2.weight"],
        (4, 4),
    )
    norms = ["enc.blocks.0.norm_attn", "enc.blocks.0.norm_ffn", "enc.final_norm", "dec.final_norm"]
    norms += [f"dec.blocks.0.norm_{name}" for name in ("self", "cross", "ffn")]
    shapes |= {f"{name}.weight": (4,) for name in norms}
    shapes |= {
        f"{name}.bias": (4,) for name in ("enc.blocks.0.ffn.fc1", "enc.blocks.0.ffn.fc2", "dec.blocks.0.ffn.fc2")
    }
    shapes |= {
        "dec.blocks.0.ffn.fc1.weight": (8, 4),
        "dec.blocks.0.ffn.fc1.bias": (8,),
        "dec.token_embd.weight": (8, 4),
    }
    if architecture == "moonshine":
        stem = {"0.weight": (4, 1, 127), "1.weight": (8, 4, 7), "1.bias": (8,), "2.weight": (4, 8, 3), "2.bias": (4,)}
        shapes |= {
            f"enc.conv.{name}": shape for name, shape in (stem | {"norm.weight": (4,), "norm.bias": (4,)}).items()
        }
    else:
        stem = {
            "comp.log_k": (1,),
            "linear.weight": (4, 80),
            "conv1.weight": (8, 4, 5),
            "conv1.bias": (8,),
            "conv2.weight": (4, 8, 5),
            "conv2.bias": (4,),
        }
        shapes |= {f"enc.embedder.{name}": shape for name, shape in stem.items()} | {"adapter.pos_emb.weight": (8, 4)}
    model = with_tokens(ModelFile("", config, _ones(shapes)), read_tokens(TOKENIZER_JSON, "", 8))
    return _as_gguf(labelled(model, "en"))


def whisper_folder(data, tensors=()):
    names = "config.json", "generation_config.json", "vocab.json", "added_tokens.json", "merges.txt"
    with tempfile.TemporaryDirectory() as name:
        for filename, content in zip(names, data.split(b"\n", len(names) - 1), strict=False):
            Path(name, filename).write_bytes(content)
        config = read_config(Path(name), "fuzz")
        return whisper.convert(ModelFile("fuzz", config.metadata, dict(tensors)), Path(name))


@functools.cache
def _parakeet_folder():
    """With the folder's owner, which keeps it."""
    import random_models  # transformers is slow to import

    owner = tempfile.TemporaryDirectory()
    model = random_models.parakeet(hidden_size=8, intermediate_size=8, num_hidden_layers=1, subsampling_conv_channels=4)
    return random_models.save(model, Path(owner.name)), owner


def parakeet_config(data):
    folder, _ = _parakeet_folder()
    original = (folder / "config.json").read_bytes()
    try:
        (folder / "config.json").write_bytes(data)
        return read_source(folder, "fuzz")
    finally:
        (folder / "config.json").write_bytes(original)


def archive_files(data):
    """The same bytes as a list of recordings, a report and an output's record."""
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        folder = Path(name)
        (folder / ".wavo").mkdir()
        for each in ("a.wav", "a.txt", "report.jsonl", ".wavo/a.txt.origin", "list"):
            (folder / each).write_bytes(data)
        outputs = Outputs(folder=folder, style=Style(), settings={})
        report = Report(outputs)
        tasks = list(with_done_marked([Task(f"{name}/a.wav", "a", ("txt",))], outputs, report, lambda edited: None))
        report.settle(tasks)
        list(map(with_size_and_date, read_list(f"{name}/list", ("txt",))))


def _archive_seeds():
    line = {"source": "a.wav", "name": "a", "bytes": 1, "modified": 1.5, "outputs": ["a.txt"], "duration": 1}
    yield json.dumps(line | {"notices": [], "error": None}).encode() + b"\n"
    yield json.dumps({"event": "written", "checksum": "0", "recording": "0", "stamp": "1", "settings": {}}).encode()
    yield '1. "a.wav",\n2. file:///a%20b.wav\n# a note\n- ~/café\\a.wav\n'.encode("utf-16")


def _whisper_files():
    config = {f"{side}coder_{size}": 1 for side in ("en", "de") for size in ("layers", "attention_heads")}
    config |= dict.fromkeys(("d_model", "num_mel_bins", "encoder_ffn_dim", "decoder_ffn_dim"), 4)
    config |= {"vocab_size": 11, "max_source_positions": 100, "max_target_positions": 32}
    settings = {"suppress_tokens": [1], "begin_suppress_tokens": [3], "alignment_heads": [[0, 0]]}
    marks = "endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "notimestamps"
    added = {f"<|{mark}|>": token for token, mark in enumerate(marks, 3)}
    return "\n".join([*map(json.dumps, (config, settings, {"a": 0, "Ġ": 1, "Ġa": 2}, added)), "Ġ a"]).encode()


def _whisper_seed():
    attentions = "enc.blocks.0.attn", "dec.blocks.0.self_attn", "dec.blocks.0.cross_attn"
    linears = [f"{name}.{part}" for name in attentions for part in ("q", "k", "v", "out")]
    linears += [f"{side}.blocks.0.fc{index}" for side in ("enc", "dec") for index in (1, 2)]
    norms = ["enc.blocks.0.norm_attn", "enc.blocks.0.norm_ffn", "enc.final_norm", "dec.final_norm"]
    norms += [f"dec.blocks.0.norm_{name}" for name in ("self", "cross", "ffn")]
    weights = dict.fromkeys(linears, (4, 4)) | dict.fromkeys(norms, (4,)) | {f"enc.conv.{n}": (4, 4, 3) for n in (0, 1)}
    biases = {f"{name}.bias": (4,) for name in weights}
    weights |= {"enc.pos_emb": (100, 4), "dec.pos_emb": (32, 4), "dec.token_embd": (11, 4)}
    tensors = _ones({f"{name}.weight": shape for name, shape in weights.items()} | biases)
    return _as_gguf(whisper_folder(_whisper_files(), tensors))


def _ort_seed():
    """A flatbuffer: dicts are tables, lists are vectors of offsets, and (count, bytes) pairs plain vectors."""
    data = bytearray(b"\0\0\0\0ORTM")

    def point(at, value):
        fields = max(value) + 1 if isinstance(value, dict) else 0
        if fields:
            data.extend(
                struct.pack(
                    f"<{fields + 2}H",
                    4 + 2 * fields,
                    0,
                    *((4 + 4 * index) * (index in value) for index in range(fields)),
                )
            )
        start = len(data)
        struct.pack_into("<I", data, at, start - at)
        if isinstance(value, str | tuple):
            count, content = (len(value), value.encode()) if isinstance(value, str) else value
            data.extend(struct.pack("<I", count) + content)
            return
        data.extend(struct.pack("<I", 4 + 2 * fields if fields else len(value)) + bytes(4 * (fields or len(value))))
        for index, item in value.items() if fields else enumerate(value):
            struct.pack_into("<i", data, start + 4 + 4 * index, item) if isinstance(item, int) else point(
                start + 4 + 4 * index, item
            )

    def tensor(name, values):
        return {
            0: name,
            2: (values.ndim, struct.pack(f"<{values.ndim}q", *values.shape)),
            3: 1 + (values.itemsize == 1),
            4: (values.nbytes, values.tobytes()),
        }

    stem = "model.decoder.embed_tokens.weight_merged_0_"
    parts = {
        "quantized": np.ones((1, 288), np.uint8),
        "zero_point": np.ones((), np.uint8),
        "scale": np.ones((), np.float32),
    }
    tensors = [
        *(tensor(stem + name, values) for name, values in parts.items()),
        tensor("onnx::Mul_1", np.ones((2, 1), np.float32)),
    ]
    branch = {2: [{0: "/layers.0/mlp/fc2/MatMul_quant", 8: ["x", stem + "quantized"]}]}
    point(0, {1: {7: {0: tensors, 2: [{0: "If", 10: [{7: branch}]}]}}})
    return bytes(data)


def _llama2c_seeds():
    fields, vectors, matrices = (4, 4, 1, 1, 1, 2, 2), 3 * 4, 8 + 7 * 16
    yield struct.pack("<7i", *fields) + bytes(4 * (vectors + matrices + 8))
    for version, size in ((1, 4 * matrices), (2, 2 * matrices)):
        yield (b"24ka" + struct.pack("<8iBi", version, *fields, 1, 4)).ljust(256 + 4 * vectors + size, b"\0")


_HEADER = json.dumps(
    {
        "__metadata__": {},
        "model.layers.0.self_attn.q_proj.weight": {"dtype": "BF16", "shape": [4, 4], "data_offsets": [0, 32]},
    }
)
SAFETENSORS = struct.pack("<Q", len(_HEADER)) + _HEADER.encode() + bytes(32)
_WAV = (
    b"RIFF\0\0\0\0WAVEfmt "
    + struct.pack("<IHHIIHH", 16, 1, 2, 8000, 32000, 4, 16)
    + b"LIST\1\0\0\0a\0data\x08\0\0\0"
    + bytes(80)
)

_TALK = transcript_of(said("Good <b>morning</b>, all.", 1, "1"), said("שלום & hi.", 2, "Ada"), said("Yes.", 9, "1"))

# Name: the target, and a function that makes its seeds.
TARGETS = {
    "gguf": (
        gguf_file,
        lambda: [
            _text_seed("llama", "llama"),
            _text_seed("gemma2", "gpt2"),
            *map(_speech_seed, MOONSHINE_TYPES),
            _whisper_seed(),
            _as_gguf(snapshot_files(BETWEEN_FILES.join(SNAPSHOT.values()))),
            _gpt_oss_seed(),
        ],
    ),
    "llama2c": (lambda data: llama2c.parse_weights(data, "fuzz"), lambda: list(_llama2c_seeds())),
    "llama2c-tokenizer": (
        lambda data: llama2c.parse_tokenizer(data, "fuzz", 260),
        lambda: [bytes(4) + (struct.pack("<fI", 0, 1) + b"a") * 260],
    ),
    "ort": (ort_file, lambda: [_ort_seed()]),
    "onnx": (onnx_files, lambda: [BETWEEN_GRAPHS.join(protobuf({7: graph}) for graph in small_graphs())]),
    "moonshine-tokenizer": (
        lambda data: moonshine_voice.parse_tokenizer(data, "fuzz"),
        lambda: [b"\1a" * 260 + b"\2aa\x81\1" + b"b" * 129],
    ),
    "tokenizer-json": (
        lambda data: read_tokens(parse_json(data, "fuzz"), "fuzz", 8),
        lambda: [json.dumps(TOKENIZER_JSON).encode()],
    ),
    "safetensors": (
        lambda data: [tensor.floats() for tensor in parse_safetensors(data, "fuzz").values()],
        lambda: [SAFETENSORS],
    ),
    "llama-folder": (llama_folder, lambda: [f"{json.dumps(LLAMA_CONFIG)}\n{json.dumps(TOKENIZER_JSON)}".encode()]),
    "whisper-folder": (whisper_folder, lambda: [_whisper_files()]),
    "snapshot": (snapshot_files, lambda: [BETWEEN_FILES.join(SNAPSHOT.values())]),
    "transcript": (transcript_file, lambda: [format_transcript(_TALK, it).encode() for it in ("json", "srt", "vtt")]),
    "parakeet-config": (parakeet_config, lambda: [(_parakeet_folder()[0] / "config.json").read_bytes()]),
    "parakeet-gguf": (gguf_file, lambda: [_as_gguf(read_source(_parakeet_folder()[0], "fuzz"))]),
    "archive": (archive_files, lambda: list(_archive_seeds())),
    "wav": (wav_file, lambda: [_WAV]),
}
