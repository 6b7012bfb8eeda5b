"""OWNER/NAME as a model: repositories of GGUF files, and checkpoints with and without the hub."""

import json
from pathlib import Path

import pytest
from gguf_copies import rewrite

from wavo import ModelError
from wavo.formats.gguf import read_gguf
from wavo.hub.gguf_choice import choose, models_among

pytest_plugins = ["small_checkpoints", "stand_in_hub"]

MANY = ["L-IQ4_XS.gguf", "L-Q2_K.gguf", "L-Q4_0.gguf", "L-Q4_0_4_4.gguf", "L-Q4_K_L.gguf", "L-Q4_K_M.gguf"]
MANY += ["L-UD-Q8_K_XL.gguf", "L-Q8_0.gguf", "L-bf16.gguf", "L-fp16.gguf", "mmproj-L-f32.gguf", "README.md"]
TWO_SIZES = ["1b/m-1b-Q8_0.gguf", "3b/m-3b-Q8_0.gguf", "3b/m-3b-Q4_K_M.gguf"]


@pytest.mark.parametrize(
    ("filenames", "choice", "expected"),
    [
        (MANY, None, "L-Q4_K_M.gguf"),
        (MANY, "q4_0", "L-Q4_0.gguf"),
        (MANY, "Q4_K_L", "L-Q4_K_L.gguf"),
        (MANY, "F16", "L-fp16.gguf"),
        (MANY, "fp16", "L-fp16.gguf"),
        (MANY, "l-bf16.gguf", "L-bf16.gguf"),
        (["m.Q3_K_M.gguf", "m.F32.gguf", "m.Q8_0.gguf", "m.F16.gguf"], None, "m.Q8_0.gguf"),
        (["model.gguf", "mmproj-Q8_0.gguf", "m-projector-f16.gguf", "m.imatrix.gguf"], None, "model.gguf"),
        (["m-imatrix-Q4_0.gguf", "imatrix.gguf"], None, "m-imatrix-Q4_0.gguf"),
        (["Q8_0/model.gguf", "Q6_K/model.gguf"], None, "Q6_K/model.gguf"),
        (["m-q8_0-00002-of-00002.gguf", "m-q8_0-00001-of-00002.gguf"], None, "m-q8_0-00001-of-00002.gguf"),
        (["m-q8_0-00002-of-00002.gguf", "m-q8_0-00001-of-00002.gguf", "m-q8_0.gguf"], "q8_0", "m-q8_0.gguf"),
        (TWO_SIZES, "q4_k_m", "3b/m-3b-Q4_K_M.gguf"),
        (TWO_SIZES, "m-1b-Q8_0.gguf", "1b/m-1b-Q8_0.gguf"),
        (TWO_SIZES, "3b/m-3b-Q8_0.gguf", "3b/m-3b-Q8_0.gguf"),
    ],
)
def test_which_file_is_meant(filenames, choice, expected):
    assert choose("a/b", models_among(filenames), choice) == expected


@pytest.mark.parametrize(
    ("filenames", "choice", "message"),
    [
        (TWO_SIZES, None, "several .*: 1b/m-1b-Q8_0.gguf, q4_k_m, 3b/m-3b-Q8_0.gguf$"),
        (TWO_SIZES, "q8_0", "several .*: 1b/m-1b-Q8_0.gguf, 3b/m-3b-Q8_0.gguf$"),
        (MANY, "f32", "it has no f32; .*: q4_0, q4_k_l, q4_k_m, q8_0, bf16, f16$"),
        (MANY, "IQ4_XS", "wavo cannot run IQ4_XS; .*q4_k_m"),
        (MANY[:2], None, "wavo runs none of its quantisations: iq4_xs, q2_k$"),
        ([f"{number}.gguf" for number in range(50)], None, "and 10 more$"),
    ],
)
def test_a_choice_that_settles_nothing_gets_a_list(filenames, choice, message):
    with pytest.raises(ModelError, match=f"^a/b: .*{message}"):
        choose("a/b", models_among(filenames), choice)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def quantisations(hub, text_gguf, text_checkpoint, tmp_path):
    """Publishes a/b, with a config but no other weights, as many such repositories have."""
    files = {f"m-{name}.gguf": text_gguf.read_bytes() for name in ("Q2_K", "Q4_0", "F16")}
    files |= {
        f"Q8_0/{part.name}": part.read_bytes() for part in rewrite(text_gguf, tmp_path / "m.gguf", tensors_each=5)
    }
    files |= {name: (text_checkpoint / name).read_bytes() for name in ("config.json", "tokenizer.json")}
    hub.publish_files("a/b", files | {"mmproj-Q4_K_M.gguf": b"a projector"})


@pytest.mark.slow
def test_only_the_chosen_file_is_fetched_and_only_once(hub, quantisations):
    arguments = ("generate", "-m", "a/b", "-p", "the", "-n", 3, "--device", "cpu")
    assert hub.wavo(*arguments).stdout.strip() and hub.asked_for("a/b") == {"m-Q4_0.gguf"}
    assert hub.wavo("pull", "a/b:F16").stdout.endswith("m-F16.gguf\n")
    hub.requests.clear()
    assert [Path(path).name for path in hub.locate("a/b", "a/b:f16")] == ["m-Q4_0.gguf", "m-F16.gguf"]
    assert hub.requests == []


def test_what_was_fetched_is_used_without_the_hub(hub, quantisations, no_hub):
    (path,) = hub.locate("a/b:q8_0")
    by_default, by_choice, absent = hub.locate("a/b", "a/b:q8_0", "a/b:q4_0", env=no_hub)
    assert by_default == by_choice == path and absent.endswith("name one that is here: q8_0")


def test_parts_end_up_together_when_the_branch_moves_or_one_is_lost(hub, quantisations):
    hub.revisions = ["a", "a", "b"]
    (path,) = map(Path, hub.locate("a/b:Q8_0/m-00002-of-00003.gguf"))
    assert "b" * 40 in path.parts and len(read_gguf(path).tensors) == 12
    path.with_name("m-00003-of-00003.gguf").unlink()
    assert len(read_gguf(Path(*hub.locate("a/b:q8_0"))).tensors) == 12


def test_repositories_that_cannot_be_used_cost_no_download(hub, quantisations, text_checkpoint):
    del hub.files["/a/b/resolve/main/Q8_0/m-00003-of-00003.gguf"]
    hub.publish_files("a/checkpoint", files_in(text_checkpoint))
    hub.publish_files("a/empty", {"README.md": b"Soon"})
    causes = {
        "a/b:q8_0": "it has no Q8_0/m-00003-of-00003.gguf",
        "a/b:q2_k": "wavo cannot run q2_k",
        "a/checkpoint:q4_0": "must be q8_0, f16, f32",
        "a/empty": "no GGUF model, and no checkpoint",
        "a/typo": "no such repository",
    }
    for message, cause in zip(hub.locate(*causes), causes.values(), strict=True):
        assert cause in message
    assert all(path.startswith("/api/") for method, path, _ in hub.requests if method == "GET")


def test_a_checkpoint_is_still_converted_beside_gguf_files_or_with_no_listing(hub, text_checkpoint, text_gguf):
    for repository in ("a/both", "a/mirrored"):
        hub.publish_files(repository, files_in(text_checkpoint) | {"m-Q4_0.gguf": text_gguf.read_bytes()})
    hub.refused = ("/api/models/a/mirrored",)
    names = [Path(path).name for path in hub.locate("a/both", "a/both:q4_0", "a/both:q8_0", "a/mirrored")]
    assert names == ["a--both-default.gguf", "m-Q4_0.gguf", "a--both-q8_0.gguf", "a--mirrored-default.gguf"]


@pytest.mark.slow
def test_a_checkpoint_that_another_program_fetched_converts_without_the_hub(
    hub, no_hub, text_checkpoint, speech_checkpoint, tmp_path
):
    sharded = files_in(text_checkpoint)
    sharded["part.safetensors"] = sharded.pop("model.safetensors")
    sharded["model.safetensors.index.json"] = json.dumps({"weight_map": {"all": "part.safetensors"}}).encode()
    repositories = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": files_in(text_checkpoint),
        "a/sharded": sharded,
        "a/speech": files_in(speech_checkpoint),
        "a/half": {name: data for name, data in sharded.items() if name != "part.safetensors"},
        "a/bare": {name: data for name, data in sharded.items() if name != "tokenizer_config.json"},
    }
    for repository, files in repositories.items():
        hub.publish_files(repository, files)
    hub.publish_export("onnx-community/moonshine-base-ONNX")
    hub.download(*repositories, "onnx-community/moonshine-base-ONNX")
    # A request for an absent file has since moved one branch on.
    Path(hub.env["HF_HUB_CACHE"], "models--a--speech", "refs", "main").write_text("b" * 40)

    *paths, half = hub.locate("smollm2-135m", "a/sharded:f32", "a/speech", "moonshine-base", "a/half", env=no_hub)
    models = [read_gguf(Path(path)) for path in paths]
    assert [model.architecture for model in models] == ["llama", "llama", "moonshine_streaming", "moonshine"]
    assert "tokenizer.chat_template" in models[1].metadata and half.startswith("a/half: cannot list its files")
    done = hub.wavo("convert", "a/bare", "-o", tmp_path / "a.gguf", env=no_hub)
    assert "converting it with no tokenizer_config.json" in done.stderr and "Retry" not in done.stderr


def test_with_the_hub_a_cached_checkpoint_gets_the_files_that_it_lacks(hub, text_checkpoint):
    hub.publish_files("a/b", files_in(text_checkpoint))
    hub.download("a/b")
    hub.publish_files("a/b", {"chat_template.jinja": b"Newer"})
    hub.revisions = ["b"]
    assert read_gguf(Path(*hub.locate("a/b"))).text("tokenizer.chat_template") == "Newer"
