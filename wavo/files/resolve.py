"""From what a user typed (a path, a name, a folder, a repository, or nothing) to an open model file."""

import os
import re
from pathlib import Path

from wavo.errors import ModelError, UsageError
from wavo.files import catalog, gguf
from wavo.files.language import labelled, language_of, may_be_a_guess
from wavo.files.model_file import ModelFile, map_file

Source = str | os.PathLike[str]


def open_model(source: Source, tokenizer: Source | None = None) -> ModelFile:
    """A GGUF file, a GPT-2 snapshot, or else a llama2.c checkpoint."""
    path = locate(source)
    data, name = map_file(path), os.fspath(source)
    is_snapshot = path.suffix.lower() == ".llmc"
    if data[:4] != gguf.MAGIC and not is_snapshot:
        from wavo.files.llama2c import parse_checkpoint

        return parse_checkpoint(data, name, Path(tokenizer) if tokenizer else path.with_name("tokenizer.bin"))
    if tokenizer:
        kind = "a snapshot" if is_snapshot else "a GGUF file"
        raise UsageError(f"{name}: {kind} has its own tokenizer; `tokenizer` is for llama2.c checkpoints")
    if is_snapshot:
        from wavo.files.snapshot import parse_snapshot

        return parse_snapshot(data, name, lambda filename: map_file(path.with_name(filename)))
    return read_located(path, name)


def open_text_model(source: Source | None, tokenizer: Source | None) -> ModelFile:
    source = catalog.DEFAULT_TEXT if source is None else source
    if (entry := catalog_entry(source)) and entry.is_speech:
        raise ModelError(f"{source}: a speech model cannot generate text")
    return open_model(source, tokenizer)


def locate(source: Source) -> Path:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise UsageError(f"a model is a path or a name, not {source!r:.60}")
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises for a name that is too long)
        return path
    from wavo.files import installed, kept, repository

    if os.path.isdir(path):  # noqa: PTH112
        return kept.from_folder(path)
    for entry in catalog.CATALOG.values():  # a known repository shares the copy that its name has
        if entry.checkpoint and text.partition(":")[0] == entry.checkpoint:
            text = text.replace(entry.checkpoint, entry.name)
    if isinstance(source, str) and is_repository(text):
        name, _, choice = text.partition(":")
        return repository.fetch(name, choice or None)
    if not isinstance(source, str) or looks_like_path(text):
        return path  # opening it says what is wrong
    if of_label := kept.paths_of(text):
        return of_label[0]
    entry, tensor_type = catalog.look_up(text)
    return installed.find(entry, tensor_type) or installed.pull(entry, tensor_type)


def is_repository(text: str) -> bool:
    """OWNER/NAME or OWNER/NAME:CHOICE, unless it looks more like a path that was mistyped."""
    found = re.fullmatch(r"(\w[\w.-]{0,95})/(\w[\w.-]{0,95})(:.+)?", text)
    return (
        found is not None and not found[2].lower().endswith((".gguf", ".bin", ".llmc")) and not Path(found[1]).exists()
    )


def looks_like_path(text: str) -> bool:
    return bool(re.search(r"[/\\]|\.(gguf|bin|llmc)$", text.lower()))


def read_located(path: Path, name: str) -> ModelFile:
    """The GGUF model that `name` led to. A conversion that an older release kept gets its source's language."""
    file, typed = gguf.read_gguf(path, name), Path(os.path.expanduser(name))  # noqa: PTH111
    if path == typed or not may_be_a_guess(file):
        return file
    from wavo.files import hub_cache, kept

    source = next((conversion.source for conversion in kept.conversions() if conversion.path == path), None)
    if source is None:
        return file
    folders = [typed] if os.path.isdir(typed) else hub_cache.snapshots(source)  # noqa: PTH112
    return labelled(file, language_of(source, next(iter(folders), None)))


def catalog_entry(source: Source) -> catalog.Entry | None:
    """What a name stands for, so that a model of the wrong kind is refused before it is fetched."""
    return catalog.CATALOG.get(source.partition(":")[0].lower()) if isinstance(source, str) else None
