"""Moonshine's ONNX exports: the real ones against ONNX Runtime, and small ones that are unusual or wrong.

On WebGPU the clips are short, as a software adapter is slow, unless WAVO_FULL_SIZE=1.
"""

import json

import numpy as np
import onnxruntime
import pytest
import soundfile
import transcribe_cpp
from conftest import IS_FULL_SIZE, SAMPLE, WORDS, once, shared, wavo, words_of
from onnx_exports import EXPORT_CONFIG, export_files, onnx_tensor, protobuf, small_graphs, varint
from stages import ROUNDED_TOLERANCE, keep_audio_in_floats, stages_and_logits

from wavo import ModelError, Moonshine
from wavo.formats.convert import read_source
from wavo.formats.convert.onnx import MAX_READS, parse_onnx
from wavo.formats.gguf import read_gguf
from wavo.hub import client
from wavo.hub.resolve import locate

ENCODER, DECODER = "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"
# A software adapter compiles for a minute for each size, and tiny's shapes run on it in test_reference.py.
SIZES_AND_DEVICES = [("base", "cpu"), ("base", "gpu"), ("tiny", "cpu")]


class Oracle:
    """ONNX Runtime on the original files."""

    def __init__(self, repository):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        # Protocol buffers merge when they are joined, so this adds two inner values to the graph's outputs.
        more_outputs = protobuf({7: {12: [{1: "/groupnorm/Add_output_0"}, {1: "/Transpose_output_0"}]}})
        self.encoder = onnxruntime.InferenceSession(
            client.download(repository, ENCODER).read_bytes() + more_outputs, options
        )
        self.decoder = onnxruntime.InferenceSession(client.download(repository, DECODER), options)

    def stages(self, clip):
        output, group_norm, stem = self.encoder.run(None, {"input_values": clip[None]})
        return {"group_norm": group_norm[0].T, "stem": stem[0], "encoder": output[0]}

    def greedy_logits(self, encoded):
        """A row for each step, up to the one that picks the end token."""
        caches = [each.name for each in self.decoder.get_inputs() if each.name.startswith("past_key_values")]
        outputs = ["logits", *(name.replace("past_key_values", "present") for name in caches)]
        feed = dict.fromkeys(caches, np.zeros((1, 8, 0, encoded.shape[1] // 8), np.float32))
        feed["encoder_hidden_states"] = encoded[None]
        rows, token = [], 1
        while token != 2:
            feed |= {"input_ids": np.array([[token]]), "use_cache_branch": np.array([bool(rows)])}
            logits, *present = self.decoder.run(outputs, feed)
            # Only the first step computes the keys and values of the audio.
            feed |= {
                name: values for name, values in zip(caches, present, strict=True) if not rows or "decoder" in name
            }
            rows.append(logits[0, -1])
            token = rows[-1].argmax()
            assert len(rows) < 194
        return np.array(rows)


@pytest.fixture(scope="module")
def export(request):
    """The oracle, and our F32 conversion."""
    repository = f"onnx-community/moonshine-{request.param}-ONNX"
    path = once(f"{request.param}-f32.gguf", lambda path: wavo("convert", repository, "-o", path, "--type", "f32"))
    return Oracle(repository), path


@pytest.mark.slow
@pytest.mark.parametrize(("export", "backend"), SIZES_AND_DEVICES, indirect=True)
def test_stages_and_logits(export, backend, speech, monkeypatch):
    oracle, path = export
    clip = speech if IS_FULL_SIZE else speech[:26000]
    expected = oracle.stages(clip)
    expected["logits"] = oracle.greedy_logits(expected["encoder"])[:4]
    tokens = [1, *expected["logits"][:3].argmax(axis=1)]
    if backend.name != "cpu":
        rounded = stages_and_logits(path, backend, clip, tokens)["logits"]
        np.testing.assert_allclose(rounded, expected["logits"], rtol=0, atol=ROUNDED_TOLERANCE)
        keep_audio_in_floats(monkeypatch)
    for name, values in stages_and_logits(path, backend, clip, tokens).items():
        print(f"{name}: off by {np.abs(values - expected[name]).max():.1e} of {np.abs(expected[name]).max():.1f}")
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=1e-3, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(("export", "device"), SIZES_AND_DEVICES, indirect=["export"])
def test_greedy_tokens(export, device, speech, reading):
    oracle, path = export
    clips = [speech, reading[: 10 * 16000], reading[20 * 16000 : 32 * 16000]]
    with Moonshine.load(path, device) as model:
        for clip in clips if device == "cpu" or IS_FULL_SIZE else [reading[: 3 * 16000]]:
            logits = oracle.greedy_logits(oracle.stages(clip)["encoder"])
            (segment,) = model.transcribe(clip, single_pass=True).segments
            assert len(logits) > 5
            for token, row in zip([*segment.tokens, 2], logits, strict=False):
                if token != row.argmax():  # after a near-tie the two read on from different tokens
                    assert row.max() - row[token] < 0.05
                    break


def test_base_in_its_default_type_reads_the_sample(base_path):
    file = read_gguf(base_path)
    assert (len(file.tensors), file.tensors["dec.token_embd.weight"].type.name) == (210, "Q8_0")
    assert file.integer("stt.moonshine.decoder.max_position_embeddings") == 194
    assert words_of(wavo("transcribe", SAMPLE, "-m", base_path, "--device", "cpu").stdout) == WORDS


def test_transcribe_cpp_reads_base(base_path, speech):
    transcribe_cpp.set_log_callback(lambda level, message: None)
    with transcribe_cpp.Model(str(base_path), backend="cpu") as peer, peer.session(n_threads=1) as session:
        assert words_of(session.run(speech.copy()).text) == WORDS


def saved(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def weights_of(folder):
    return {name: tensor.floats().tolist() for name, tensor in read_source(folder, "export").tensors.items()}


def test_other_layouts_and_encodings_give_the_same_weights(tmp_path):
    usual = weights_of(saved(tmp_path / "usual", export_files(*small_graphs())))
    encoder, decoder = small_graphs()
    for tensor in encoder[5]:
        tensor[1], tensor[4] = b"".join(map(varint, tensor[1])), tensor.pop(9)  # packed dimensions, and a float list
    for node in encoder[1]:
        node[3] = node[3].replace("dense", "o_proj")
    flat = {name.removeprefix("onnx/"): data for name, data in export_files(encoder, decoder).items()}
    assert weights_of(saved(tmp_path / "flat", flat)) == usual


def test_a_head_of_its_own_is_kept(tmp_path):
    encoder, decoder = small_graphs()
    head = onnx_tensor("onnx::MatMul_99", 4, 8)
    decoder[1].append({1: ["x", head[8]], 3: "/proj_out/MatMul"})
    decoder[5].append(head)
    file = read_source(saved(tmp_path, export_files(encoder, decoder)), "export")
    assert file.metadata["stt.moonshine.decoder.tie_word_embeddings"] is False
    assert file.tensors["dec.lm_head.weight"].floats().T.tobytes() == head[9]


def test_a_folder_is_converted_again_when_a_graph_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVO_CACHE", str(tmp_path / "cache"))
    encoder, decoder = small_graphs()
    folder = saved(tmp_path / "export", export_files(encoder, decoder))
    assert read_gguf(locate(folder)).tensors["enc.blocks.0.attn.q.weight"].floats().any()
    encoder[5][0] |= {9: bytes(64), 12: "a note, so that the size changes however coarse the clock is"}
    (folder / ENCODER).write_bytes(export_files(encoder, decoder)[ENCODER])
    assert not read_gguf(locate(folder)).tensors["enc.blocks.0.attn.q.weight"].floats().any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda graph: graph[5][0].update({2: 10, 9: bytes(32)}), "MatMul_0 is float16"),
        (lambda graph: graph[5][0].update({2: 3, 9: bytes(16)}), "MatMul_0 is quantised"),
        (lambda graph: graph[5][0].update({2: 6}), "MatMul_0 is missing, or is not stored as plain float32"),
        (lambda graph: graph[5][0].update({9: [], 13: {1: "location", 2: "a.data"}, 14: 1}), "external data"),
        (lambda graph: graph[5][0].update({9: bytes(60)}), "does not fit its bytes"),
        (lambda graph: graph[5][0].update({1: [2, 8]}), r"q_proj.weight has shape \[8, 2\], not \[4, 4\]"),
        (lambda graph: graph[5].append(graph[5][0]), "two tensors are named"),
        (lambda graph: graph[1].pop(), "no model.encoder.layers.0.mlp.fc2.weight"),
        (lambda graph: graph[5].append(onnx_tensor("layers.0.input_layernorm.bias", 4)), "hold 36 weights"),
        (lambda graph: graph[5].append(onnx_tensor("onnx::MatMul_99", 4, 2)), "hold 36 weights"),
    ],
)
def test_graphs_that_would_be_misread_are_refused(tmp_path, change, cause):
    encoder, decoder = small_graphs()
    change(encoder)
    with pytest.raises(ModelError, match=cause):
        read_source(saved(tmp_path, export_files(encoder, decoder)), "export")


def test_folders_of_the_wrong_kind_get_one_line(tmp_path):
    files = export_files(*small_graphs())
    cases = {
        "no encoder_model.onnx; quantised": {name.replace(".onnx", "_q4.onnx"): data for name, data in files.items()},
        "only those of Moonshine": files
        | {"config.json": json.dumps(EXPORT_CONFIG | {"model_type": "llama"}).encode()},
        "decoder_model_merged.onnx: the file is truncated": files | {DECODER: files[DECODER][:-1]},
        "is not ONNX": files | {ENCODER: b"version https://git-lfs.github.com/spec/v1\n"},
    }
    for index, (cause, content) in enumerate(cases.items()):
        done = wavo("convert", saved(tmp_path / str(index), content), "-o", tmp_path / "a.gguf", check=False)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1) and cause in done.stderr
    assert not (tmp_path / "a.gguf").exists()


def test_a_graph_cut_anywhere_is_refused():
    data = export_files(*small_graphs())[DECODER]
    for length in range(len(data)):
        with pytest.raises(ModelError, match="truncated"):
            parse_onnx(data[:length], "cut")


def test_the_reader_is_bounded():
    graph = {}
    for _ in range(6):
        graph = {1: {5: {6: graph}}}
    with pytest.raises(ModelError, match="nest too deeply"):
        parse_onnx(protobuf({7: graph}), "deep")
    with pytest.raises(ModelError, match="far more fields"):
        parse_onnx(protobuf({1: 8}) * MAX_READS, "long")


def test_base_does_not_lose_a_short_live_phrase(base_path):
    """With silence on both sides, it says nothing for "ask not"."""
    samples, _ = soundfile.read(shared("speech/jfk.wav"), dtype="float32")
    with Moonshine.load(base_path, "cpu") as model:
        stream = model.stream()
        finals = [event.text for event in stream.feed(samples) + stream.finish() if event.final]
    assert words_of(" ".join(finals))[:8] == words_of("And so my fellow Americans, ask not what")
