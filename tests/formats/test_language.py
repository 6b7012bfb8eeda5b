"""Which language a checkpoint is taken to be in."""

import json
import shutil
from dataclasses import replace

import pytest
from conftest import SAMPLE, VOICE_ASSETS

import wavo
from wavo.formats.convert import read_source
from wavo.formats.convert.writer import write_gguf
from wavo.formats.gguf import read_gguf
from wavo.hub.resolve import locate, open_model

pytest_plugins = ["small_checkpoints", "stand_in_hub"]


def languages(model):
    return " ".join(model.texts("general.languages", []))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((f"moonshine-ai/moonshine-streaming-small-{code}", code) for code in ("ja", "de", "es")),
        ("moonshine-streaming-tiny-tl", "tl"),
        ("onnx-community/moonshine-tiny-ko-ONNX", "ko"),
        ("someone/Moonshine_Base_zh-CN", "zh"),
        ("someone/moonshine-tuned-fr", "fr"),
        ("models/tiny-streaming-en", "en"),
        ("UsefulSensors/moonshine-base", "en"),
        ("moonshine-ai/moonshine-streaming-medium", "en"),
        ("onnx-community/moonshine-tiny-ONNX", "en"),
        ("someone/moonshine-tiny", ""),
        ("someone/moonshine-tiny-ft", ""),
        ("someone/moonshine-tiny-medical", ""),
        ("moonshine-tiny-de/checkpoint-500", ""),
        ("try-it", ""),
    ],
)
def test_by_its_name(speech_checkpoint, name, expected):
    assert languages(read_source(speech_checkpoint, name)) == expected


@pytest.mark.parametrize(
    ("name", "config", "card", "expected"),
    [
        ("tuned", None, "language: ja", "ja"),
        ("tuned", None, "language:\n- zh-Hans\n- multilingual", "zh"),
        ("tuned", None, "language: [jpn]", "ja"),
        ("tuned", None, "language: no", "no"),
        ("tuned", "de", "language: en", "de"),
        ("moonshine-tiny", None, "language: fr", "fr"),
        ("moonshine-tiny-ml", None, "language: en", "en"),
        ("moonshine-tiny-es", None, "language: [en, es]", "es"),
        ("tuned", None, "language: [en, es]", ""),
        ("moonshine-tiny-es", 7, "license: mit", "es"),
        ("moonshine-tiny-es", None, "language: [unclosed", "es"),
        ("moonshine-tiny-es", None, "a sentence", "es"),
    ],
)
def test_by_what_it_states(speech_checkpoint, tmp_path, name, config, card, expected):
    folder = shutil.copytree(speech_checkpoint, tmp_path / name)
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"language": config})
    )
    (folder / "README.md").write_text(f"---\n{card}\n---\n# A model\n\nlanguage: ko\n")
    assert languages(read_source(folder, ".")) == expected
    assert languages(read_source(folder, ".", "uk")) == "uk"


def test_a_card_on_the_hub_is_read_if_it_is_served(hub, speech_checkpoint):
    files = {path.name: path.read_bytes() for path in speech_checkpoint.iterdir()}
    for repository in ("a/tuned", "a/tiny-de"):
        hub.publish_files(repository, files | {"README.md": b"---\nlanguage: ja\n---\n"})
    hub.refused = ("/a/tiny-de/resolve/main/README.md",)
    assert [languages(open_model(path)) for path in hub.locate("a/tuned", "a/tiny-de")] == ["ja", "de"]


def test_where_nothing_says_it_is_undetermined_until_the_user_does(speech_checkpoint):
    for given, expected in ((None, "und"), ("en", "en"), ("ZH", "zh")):
        with wavo.load(speech_checkpoint, "cpu", language=given) as model:
            assert model.language == expected
    with pytest.raises(wavo.UsageError, match=r"language must be a code .*, not 5"):
        wavo.load(speech_checkpoint, "cpu", language=5)


def as_the_release_kept_it(path):
    file = read_gguf(path)
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith("wavo.")}
    write_gguf(replace(file, metadata=metadata | {"general.languages": ["en"]}), path, "q8_0")


@pytest.mark.parametrize(("name", "expected"), [("moonshine-streaming-small-ja", "ja"), ("tuned", "en")])
def test_a_conversion_that_the_release_kept_is_corrected_where_it_can_be(speech_checkpoint, tmp_path, name, expected):
    folder = shutil.copytree(speech_checkpoint, tmp_path / name)
    as_the_release_kept_it(path := locate(folder))
    before = {name: tensor.data.tobytes() for name, tensor in read_gguf(path).tensors.items()}
    with wavo.load(folder, "cpu") as model:
        assert model.language == expected
    migrated, written = read_gguf(path), path.stat()
    assert languages(migrated) == expected
    assert {name: tensor.data.tobytes() for name, tensor in migrated.tensors.items()} == before
    assert languages(open_model(folder)) == expected and path.stat().st_ino == written.st_ino  # only once


def test_so_is_one_of_a_repository_whose_download_is_gone(speech_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("WAVO_CACHE", str(tmp_path))
    path = tmp_path / "models" / "someone--moonshine-streaming-small-de-default.gguf"
    write_gguf(read_source(speech_checkpoint, ""), path, "q8_0")
    as_the_release_kept_it(path)
    assert languages(open_model("someone/moonshine-streaming-small-de")) == "de"


def test_a_japanese_checkpoints_text_is_joined_without_spaces(tmp_path):
    folder = shutil.copytree(VOICE_ASSETS / "tiny-en", tmp_path / "moonshine-streaming-small-ja")
    with wavo.load(folder, "cpu") as model:
        result = model.transcribe(SAMPLE)
    assert result.language == "ja" and len(result.segments) > 1
    assert result.text == "".join(segment.text for segment in result.segments)
