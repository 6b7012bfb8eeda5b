"""`wavo rm` on models outside the catalog, and on what is not wavo's to remove."""

import os
import shutil
from pathlib import Path

from gguf_copies import rewrite

pytest_plugins = ["small_checkpoints", "stand_in_hub"]


def publish_checkpoint(hub, repository, folder):
    hub.publish_files(repository, {path.name: path.read_bytes() for path in folder.iterdir()})


def bytes_in(*folders):
    files = (path for folder in folders for path in Path(folder).rglob("*"))
    return sum(path.stat().st_size for path in files if path.is_file() and not path.is_symlink())


def test_every_name_that_models_shows_can_be_loaded_and_removed(hub, text_checkpoint, text_gguf, tmp_path):
    publish_checkpoint(hub, "a/b", text_checkpoint)
    files = {part.name: part.read_bytes() for part in rewrite(text_gguf, tmp_path / "m-Q8_0.gguf", tensors_each=5)}
    hub.publish_files("a/gguf", files | {"x-F32.gguf": text_gguf.read_bytes(), "y-F32.gguf": b"damaged"})
    folder = shutil.copytree(text_checkpoint, tmp_path / "my model")
    paths = hub.locate("a/b", "a/b:q8_0", folder, "a/gguf:q8_0", "a/gguf:x-F32.gguf", "a/gguf:y-F32.gguf")

    rows = [line.split() for line in hub.wavo("models").stdout.splitlines() if "yes (" in line]
    names = [row[0] for row in rows]
    assert [(row[1], row[-1]) for row in rows] == [
        *(("text", f"({name})") for name in ("f16", "q8_0", "f16", "q8_0", "f32")),
        ("-", "(unreadable)"),
    ]
    assert names[2].startswith("my--model-") and hub.locate(*names) == paths
    hub.remove(*reversed(names))
    assert hub.present() == [] and not list(tmp_path.rglob("snapshots/**/*.gguf"))
    assert bytes_in(hub.env["HF_HOME"], hub.env["WAVO_CACHE"]) < 1000 and bytes_in(folder) == bytes_in(text_checkpoint)


def test_a_type_or_a_path_takes_that_model_alone(hub, text_checkpoint, text_gguf, tmp_path):
    for repository in ("a/b", "a/b-f16"):
        publish_checkpoint(hub, repository, text_checkpoint)
    parts = rewrite(text_gguf, tmp_path / "m-Q8_0.gguf", tensors_each=5)
    files = {f"sub/{part.name}": part.read_bytes() for part in parts}
    hub.publish_files("a/gguf", files | {"x-F32.gguf": b"x", "y-F32.gguf": b"y"})
    folder = shutil.copytree(text_checkpoint, tmp_path / "folder")
    staying = hub.locate("a/b:f32", "a/b-f16", "a/gguf:x-F32.gguf", "a/gguf:y-F32.gguf")
    going = [Path(path) for path in hub.locate("a/b", "a/b:q8_0", folder, "a/gguf:q8_0")]
    sizes = [*(path.stat().st_size for path in going[:3]), sum(map(len, files.values()))]
    shutil.rmtree(folder)

    *freed, ambiguous = hub.remove("a/b:F16", going[1], folder, going[3].with_name(parts[1].name), "a/gguf:f32")
    assert freed == sizes and ambiguous.endswith("x-F32.gguf, y-F32.gguf")
    assert all(map(os.path.exists, staying)) and not any(map(os.path.lexists, going))
    expected = Path(staying[0]).stat().st_size + bytes_in(Path(hub.env["HF_HUB_CACHE"], "models--a--b"))
    assert hub.remove("a/b", "a/b") == [expected, "a/b: it is not on this machine"] and Path(staying[1]).exists()


def test_nothing_of_the_users_is_removed(hub, text_checkpoint, text_gguf, tmp_path):
    hub.publish_files("a/b", {"m-Q8_0.gguf": b"weights", "m-F16.gguf": b"other weights", "m-F32.gguf": b"more"})
    download, moved, linked, converted = map(Path, hub.locate("a/b:q8_0", "a/b:f16", "a/b:f32", text_checkpoint))
    own, among_ours = (Path(shutil.copy(text_gguf, each / "mine-f16.gguf")) for each in (tmp_path, converted.parent))
    (link := tmp_path / "link.gguf").symlink_to(download)
    os.link(linked.resolve(), tmp_path / "hard link")
    moved.unlink()
    moved.symlink_to(own)

    *refusals, for_moved, for_linked = hub.remove(own, among_ours, link, tmp_path, "a/b:f16", "a/b:f32")
    assert all("removes no other file" in text for text in refusals[:3]) and "folder of yours" in refusals[3]
    assert (for_moved, for_linked) == (0, 0) and link.read_bytes() == b"weights"
    (notes := download.with_name("notes.txt")).write_text("mine")
    assert hub.wavo("rm", notes, check=False).returncode == 1 and notes.exists()
    assert hub.wavo("rm", "", cwd=text_checkpoint, check=False).returncode == 2 and converted.exists()
    moved.symlink_to(own)
    hub.remove("a/b", text_checkpoint)
    assert not download.exists() and not converted.exists() and (text_checkpoint / "model.safetensors").exists()
    assert own.read_bytes() == among_ours.read_bytes() == text_gguf.read_bytes()
