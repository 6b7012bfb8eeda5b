"""Reading, converting, naming and fetching models. The hub is a stand-in on loopback, behind the real client."""

import concurrent.futures
import json
import resource
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import random_models
from conftest import SAMPLE, VOICE_ASSETS, WORDS, python, shared, wavo, words_of
from onnx_exports import export_files, small_graphs

from wavo import ModelError, Moonshine, UsageError
from wavo.formats.convert.writer import write_gguf
from wavo.formats.gguf import read_gguf
from wavo.formats.model_file import ModelFile, StoredTensor
from wavo.graph.weights import F16
from wavo.hub import catalog
from wavo.languages import LanguageChoice

pytest_plugins = ["stand_in_hub"]


@pytest.mark.slow
def test_the_reader_equals_gguf_reader(tiny_path):
    ours, oracle = read_gguf(tiny_path), gguf.GGUFReader(tiny_path)
    expected = {key: field.contents() for key, field in oracle.fields.items() if not key.startswith("GGUF.")}
    assert {
        key: getattr(value, "tolist", lambda value=value: value)() for key, value in ours.metadata.items()
    } == expected
    assert list(ours.tensors) == [tensor.name for tensor in oracle.tensors] and len(ours.tensors) == 160
    for tensor in oracle.tensors:
        assert np.array_equal(ours.tensors[tensor.name].floats(), gguf.dequantize(tensor.data, tensor.tensor_type))


def test_a_moonshine_voice_folder_becomes_the_published_layout(tiny_path):
    ours, published = read_gguf(tiny_path), read_gguf(shared("models/moonshine-tiny-Q8_0.gguf"))
    assert ours.tensors.keys() == published.tensors.keys()
    for name, tensor in published.tensors.items():
        assert (ours.tensors[name].type, ours.tensors[name].shape) == (tensor.type, tensor.shape), name
        assert np.array_equal(ours.tensors[name].data, tensor.data), name
    for key, value in published.metadata.items():
        if not key.startswith("general.") and not key.endswith((".tokens", ".merges")):
            assert np.array_equal(ours.metadata[key], value), key
    # tokenizer.bin has no order for its merges, which wavo does not read, and leaves U+2028 empty.
    assert sorted(ours.texts("tokenizer.ggml.merges")) == sorted(published.texts("tokenizer.ggml.merges"))
    assert ours.texts("tokenizer.ggml.tokens") == [
        token.replace("\u2028", "") for token in published.texts("tokenizer.ggml.tokens")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["f16", "f32"])
def test_other_types_give_the_same_words(tmp_path, type_name):
    wavo("convert", VOICE_ASSETS / "tiny-en", "-o", tmp_path / "a.gguf", "--type", type_name)
    assert read_gguf(tmp_path / "a.gguf").tensors["dec.token_embd.weight"].type.name == type_name.upper()
    assert words_of(Moonshine.load(tmp_path / "a.gguf", "cpu").transcribe(SAMPLE).text) == WORDS


def altered(tiny_path, metadata=(), tensors=()):
    file = read_gguf(tiny_path)
    kept = {name: tensor for name, tensor in {**file.tensors, **dict(tensors)}.items() if tensor is not None}
    return ModelFile("altered.gguf", {**file.metadata, **dict(metadata)}, kept)


def test_vectors_and_kernels_may_have_any_type(tiny_path):
    halved = {}
    for name, tensor in read_gguf(tiny_path).tensors.items():
        if tensor.type.name == "F32":
            data = tensor.floats().astype(np.float16).view(np.uint8).ravel()
            halved[name] = StoredTensor(F16, tensor.shape, data)
    assert (
        words_of(Moonshine(altered(tiny_path, tensors=halved), "cpu", LanguageChoice()).transcribe(SAMPLE).text)
        == WORDS
    )


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "canary"}, "architecture 'canary' is not supported"),
        ({"stt.frontend.type": "mel"}, "frontend.type is 'mel'"),
        ({"stt.frontend.sample_rate": 8000}, "sample_rate is 8000"),
        ({"stt.moonshine.encoder.activation": "relu"}, "activation is 'relu'"),
        ({"stt.moonshine.attention_bias": True}, "attention_bias is True"),
        ({"stt.moonshine.conv_stem.groupnorm_num_groups": 2}, "num_groups is 2"),
        ({"stt.moonshine.conv_stem.strides": np.array([64, 2, 2])}, r"strides is \[64, 2, 2\]"),
        ({"stt.moonshine.decoder.vocab_size": 32000}, "vocabulary size, 32000"),
        ({"stt.moonshine.eos_token_id": 99999}, "eos_token_id is 99999"),
        ({"stt.moonshine.encoder.n_layers": 7}, "tensor enc.blocks.6.* is missing"),
        ({"stt.moonshine.encoder.n_heads": "eight"}, "must be an integer"),
        ({"stt.moonshine.decoder.ffn_dim": 1024}, r"fc1.weight has shape \[2304, 288\], not \[2048, 288\]"),
    ],
)
def test_models_of_another_design_are_refused(tiny_path, metadata, cause):
    with pytest.raises(ModelError, match=f"altered.gguf: .*{cause}"):
        Moonshine(altered(tiny_path, metadata), "cpu", LanguageChoice())


def test_damaged_files(tiny_path, tmp_path):
    data = tiny_path.read_bytes()
    entry = b"enc.final_norm.weight" + struct.pack("<IQ", 1, 288)
    cases = {
        "No such file": None,
        "the file is empty": b"",
        "not a GGUF file": SAMPLE.read_bytes(),
        "truncated: it ends inside its header": data[:100_000],
        "truncated: it ends before tensor": data[:-1000],
        "version 9": data[:4] + b"\x09" + data[5:],
        "enc.final_norm.weight has unsupported type Q2_K": data.replace(entry + b"\0", entry + b"\x0a"),
        "enc.final_norm.weight is missing": data.replace(b"enc.final_norm", b"enc.final_name"),
    }
    for index, (cause, content) in enumerate(cases.items()):
        path = tmp_path / f"{index}.gguf"
        if content is not None:
            path.write_bytes(content)
        with pytest.raises(ModelError, match=f"{index}.gguf: .*{cause}"):
            Moonshine.load(path, "cpu")
    done = wavo("transcribe", SAMPLE, "-m", tmp_path / "4.gguf", check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["dec.final_norm.weight", "enc.conv.norm.bias"])
def test_logits_that_are_not_finite_never_become_text(tiny_path, speech, device, name):
    values = np.r_[np.nan, np.ones(287)].astype(np.float32)
    model = Moonshine(altered(tiny_path, tensors={name: StoredTensor.from_floats(values)}), device, LanguageChoice())
    with model, pytest.raises(ModelError, match=r"altered\.gguf: .*not finite"):
        model.transcribe(speech[:9000], single_pass=True)


def test_names_and_languages(tiny_path):
    assert sum(entry.is_speech for entry in catalog.CATALOG.values()) == 28
    best = {language: catalog.best_moonshine(language).name for language in ("ar", "ja", "ko", "uk", "vi", "zh")}
    assert best == {language: f"moonshine-base-{language}" for language in best} | {"zh": "moonshine-tiny-zh"}
    with pytest.raises(ModelError, match=r"did you mean moonshine-streaming-small\?"):
        Moonshine.load("moonshine-streeming-smal")
    with pytest.raises(ModelError, match=r"did you mean moonshine-base or whisper-base\?"):
        Moonshine.load("base")
    with pytest.raises(ModelError, match="type after the colon"):
        Moonshine.load("moonshine-tiny:q3")
    with pytest.raises(UsageError, match="no model for language 'fr'"):
        Moonshine.load(language="fr")
    for source in (tiny_path, "moonshine-base"):
        with pytest.raises(UsageError, match="its language is 'en', not 'ja'"):
            Moonshine.load(source, language="ja")


def test_info_keeps_control_characters_from_the_terminal(tiny_path, tmp_path):
    write_gguf(altered(tiny_path, {"general.name": "Tiny\x1b[2J\x9b\r"}), tmp_path / "a.gguf", "q8_0")
    shown = wavo("info", tmp_path / "a.gguf", "--tensors").stdout
    assert all(part in shown for part in ("moonshine", "Tiny\\x1b[2J", "97 Q8_0", "27,092,736", "[32768, 288]", "MB"))
    assert shown.replace("\n", "").isprintable()


def test_conversions_that_fail_leave_nothing(tmp_path):
    folder, out = random_models.save(random_models.llama(), tmp_path / "in"), tmp_path / "out"

    def refusal(**options):
        done = wavo("convert", folder, "-o", out / "a.gguf", check=False, **options)
        assert done.returncode == 1 and not list(out.glob("*"))
        return done.stderr

    assert "a.gguf: cannot write" in refusal(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    assert "has shape" in refusal()
    (folder / "config.json").write_text(json.dumps(config | {"rope_parameters": {"rope_type": "yarn"}}))
    assert "rotary scaling 'yarn'" in refusal()
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    assert "truncated" in refusal()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "does not read pickled weights" in refusal()


@pytest.mark.slow
def test_the_default_is_fetched_once_then_used_with_no_request(hub, tiny_path):
    hub.publish("moonshine-base", tiny_path)
    assert hub.present() == [] and len(hub.wavo("models").stdout.splitlines()) == 31
    assert words_of(hub.wavo("transcribe", SAMPLE).stdout) == WORDS
    hub.requests.clear()
    assert words_of(hub.wavo("transcribe", SAMPLE).stdout) == WORDS
    assert hub.present() == ["moonshine-base"] and hub.requests == []


def test_a_model_from_an_older_revision_is_still_on_the_machine(hub, tiny_path):
    hub.publish("moonshine-tiny", tiny_path)
    path = Path(hub.wavo("pull", "moonshine-tiny").stdout.strip())
    (path.parents[2] / "refs" / "main").write_text("b" * 40)
    assert hub.present() == ["moonshine-tiny"]


@pytest.mark.slow
def test_the_order_of_defaults(hub, tiny_path):
    hub.publish("moonshine-tiny", tiny_path, "F16")
    hub.publish("moonshine-base", tiny_path)
    script = """if True:
        import wavo
        from wavo.engine.loaded_model import scheduler_of
        print(scheduler_of(wavo.Moonshine.load(device="cpu")).name)
    """
    hub.wavo("pull", "moonshine-tiny:f16")
    assert python(script, env=hub.env).strip().endswith("moonshine-tiny-F16.gguf")
    hub.wavo("pull", "moonshine-base")
    assert python(script, env=hub.env).strip().endswith("moonshine-base-Q8_0.gguf")
    assert python(script, env=hub.env | {"WAVO_MODEL": str(tiny_path)}).strip() == str(tiny_path)

    assert "not on this machine" in hub.wavo("rm", "moonshine-tiny:q8_0", check=False).stderr
    hub.wavo("rm", "moonshine-tiny:f16")
    assert hub.present() == ["moonshine-base"]
    hub.wavo("rm", "moonshine-base")
    assert sum(path.stat().st_size for path in Path(hub.env["HF_HOME"]).rglob("*") if path.is_file()) < 10_000


@pytest.mark.slow
def test_a_refusal_is_a_refusal_and_only_the_default_is_swapped(hub, tmp_path):
    hub.status = 403
    done = hub.wavo("transcribe", SAMPLE, "--device", "cpu")
    assert words_of(done.stdout) == WORDS and done.stderr.count("\n") == 1
    assert "refused the request (HTTP 403); using the tiny model from the moonshine-voice package" in done.stderr
    done = hub.wavo("transcribe", SAMPLE, "-m", "moonshine-tiny", check=False)
    assert (done.returncode, done.stdout) == (1, "") and "refused the request (HTTP 403)" in done.stderr
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['moonshine_voice'] = None")
    done = hub.wavo("transcribe", SAMPLE, env={"PYTHONPATH": str(tmp_path)}, check=False)
    assert done.returncode == 1 and all(way in done.stderr for way in ("with -m", "HF_ENDPOINT", "`offline` extra"))


BASE_EXPORT = "onnx-community/moonshine-base-ONNX"


@pytest.mark.slow
def test_a_refused_default_is_converted_from_its_export_once(hub):
    hub.refused = ("/handy-computer/",)
    hub.publish_export(BASE_EXPORT)
    done = hub.wavo("transcribe", SAMPLE, "--device", "cpu", "--language", "en")  # its random weights doubt all speech
    (line,) = [line for line in done.stderr.splitlines() if "HTTP 403" in line]
    assert f"converting the same model from {BASE_EXPORT}" in line and "moonshine-voice" not in done.stderr
    assert hub.asked_for(BASE_EXPORT) == export_files(*small_graphs()).keys()

    hub.requests.clear()
    (kept,) = Path(hub.env["WAVO_CACHE"], "models").iterdir()
    script = """if True:
        import sys
        from wavo.hub import resolve
        print(resolve.open_speech_model(None, resolve.LanguageChoice()).name, resolve.locate(sys.argv[1]), sep="\\n")
        print({"gguf", "huggingface_hub.file_download", "wavo.formats.convert"} & sys.modules.keys())
    """
    assert python(script, BASE_EXPORT, env=hub.env).splitlines() == [str(kept), str(kept), "set()"]
    done = hub.wavo("pull", "moonshine-base")
    assert (done.stdout, done.stderr) == (f"{kept}\n", "")
    assert hub.present() == ["moonshine-base"] and hub.requests == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moonshine-base", "moonshine-tiny"])
def test_a_cached_export_converts_offline_until_it_is_removed(hub, tmp_path, name):
    export, offline = f"onnx-community/{name}-ONNX", {"HF_HUB_OFFLINE": "1"}
    hub.publish_export(export)
    hub.wavo("convert", export, "-o", tmp_path / "a.gguf")
    hub.requests.clear()
    for type_name in ("f16", "f32"):
        path = Path(hub.wavo("pull", f"{name}:{type_name}", env=offline).stdout.strip())
        assert read_gguf(path).tensors["dec.token_embd.weight"].type.name == type_name.upper()
    hub.wavo("rm", f"{name}:f16")
    assert "yes (f32)" in hub.wavo("models").stdout and list(tmp_path.rglob("*.onnx"))
    hub.wavo("rm", name)
    assert not path.exists() and not list(tmp_path.rglob("*.onnx")) and hub.requests == []


def test_the_export_is_fetched_only_after_a_refusal(hub, tiny_path):
    hub.publish_export(BASE_EXPORT)
    hub.publish("moonshine-base", tiny_path)
    done = hub.pull_onto_a_full_disk("moonshine-base")
    assert done.returncode == 1 and "File too large" in done.stderr
    assert hub.wavo("pull", "moonshine-base").stdout.endswith("moonshine-base-Q8_0.gguf\n")
    assert hub.asked_for(BASE_EXPORT) == set()


@pytest.mark.slow
def test_when_the_export_fails_too_both_causes_are_named(hub):
    hub.refused = ("/handy-computer/",)
    hub.publish_export(BASE_EXPORT)
    hub.files[f"/{BASE_EXPORT}/resolve/main/onnx/encoder_model.onnx"] = b"<html>Blocked</html>"
    done = hub.wavo("pull", "moonshine-base", check=False)
    error = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and "HTTP 403" in error and "encoder_model.onnx: the file is truncated" in error
    done = hub.wavo("transcribe", SAMPLE, "--device", "cpu")
    assert words_of(done.stdout) == WORDS and "using the tiny model" in done.stderr
    assert [name.rpartition("-")[0] for name in hub.present()] == ["tiny-en"]
    hub.wavo("rm", "moonshine-base")
    assert not list(Path(hub.env["HF_HOME"]).rglob("*.onnx"))


def test_any_repository_may_hold_an_export(hub):
    hub.publish_export("someone/tuned")
    assert "moonshine" in hub.wavo("info", "someone/tuned").stdout
    assert "F32" in hub.wavo("info", "someone/tuned:f32", env={"HF_HUB_OFFLINE": "1"}).stdout
    hub.publish_export("someone/halved")
    del hub.files["/someone/halved/resolve/main/onnx/encoder_model.onnx"]
    assert "no float32 ONNX export" in hub.wavo("info", "someone/halved", check=False).stderr


def test_a_file_that_an_older_revision_lacked_is_not_called_absent(hub, tiny_path):
    hub.publish("moonshine-tiny", tiny_path)
    folder = Path(hub.wavo("pull", "moonshine-tiny").stdout.strip()).parents[2]
    hub.status = 403
    for revision, cause in (("b" * 40, "refused the request"), ("a" * 40, "no moonshine-tiny-F16.gguf")):
        (folder / ".no_exist" / revision).mkdir(parents=True)
        (folder / ".no_exist" / revision / "moonshine-tiny-F16.gguf").touch()
        assert cause in hub.wavo("pull", "moonshine-tiny:f16", check=False).stderr


def test_offline_mode_makes_no_request(hub):
    done = hub.wavo("pull", "moonshine-tiny", env={"HF_HUB_OFFLINE": "1"}, check=False)
    assert "HF_HUB_OFFLINE is set" in done.stderr and hub.requests == []


def test_a_dropped_connection_resumes(hub, tiny_path):
    hub.publish("moonshine-tiny", tiny_path)
    hub.cuts = [25 << 20]
    path = hub.wavo("pull", "moonshine-tiny").stdout.strip()
    assert [first > 0 for method, name, first in hub.requests if method == "GET" and "gguf" in name] == [False, True]
    assert Path(path).read_bytes() == tiny_path.read_bytes()


@pytest.mark.slow
def test_a_download_that_fails_leaves_nothing_that_looks_complete(hub, tiny_path):
    hub.publish("moonshine-tiny", tiny_path)
    done = hub.pull_onto_a_full_disk("moonshine-tiny")
    assert done.returncode == 1 and "File too large" in done.stderr and hub.present() == []
    hub.cuts = [0] * 20
    done = hub.wavo("pull", "moonshine-tiny", check=False)
    assert done.returncode == 1 and "connection" in done.stderr and hub.present() == []


@pytest.mark.slow
def test_two_processes_pull_and_convert_at_once(hub, tiny_path, tmp_path):
    hub.publish("moonshine-tiny", tiny_path)
    for file in random_models.save(random_models.llama(), tmp_path / "llama").iterdir():
        hub.files[f"/someone/llama/resolve/main/{file.name}"] = file.read_bytes()
    shutil.copytree(VOICE_ASSETS / "tiny-en", tmp_path / "voice")
    hub.delay = 0.2  # lets the pulls overlap
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for source in ("moonshine-tiny", "someone/llama", tmp_path / "voice"):
            first, second = pool.map(lambda _, source=source: hub.wavo("info", source).stdout, range(2))
            assert first == second and "architecture" in first
    assert sum(method == "GET" and "gguf" in name for method, name, _ in hub.requests) == 1
    assert len(list((tmp_path / "wavo" / "models").iterdir())) == 2


@pytest.mark.slow
def test_the_first_download_of_another_language_names_its_licence(hub, tmp_path):
    wavo("convert", VOICE_ASSETS / "tiny-en", "-o", tmp_path / "ja.gguf", "--language", "ja")
    hub.publish("moonshine-base-ja", tmp_path / "ja.gguf")
    first, second = (hub.wavo("transcribe", SAMPLE, "--language", "ja", "-f", "json") for _ in range(2))
    assert "non-commercial" in first.stderr and "non-commercial" not in second.stderr
    assert json.loads(first.stdout)["language"] == "ja"


def test_an_unwritable_cache_is_named_before_anything_is_fetched(hub, tmp_path):
    (tmp_path / "file").touch()
    hub.publish_export("someone/llama")
    done = hub.wavo("info", "someone/llama", env={"WAVO_CACHE": str(tmp_path / "file")}, check=False)
    assert done.returncode == 1 and "set WAVO_CACHE" in done.stderr and hub.asked_for("someone/llama") == set()
