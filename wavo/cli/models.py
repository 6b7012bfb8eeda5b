"""wavo models"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from wavo import models
from wavo.cli import console
from wavo.errors import ModelError
from wavo.files import gguf_choice, hub_cache, installed, kept
from wavo.files.catalog import CATALOG, Entry
from wavo.files.repository import cached_models
from wavo.files.resolve import read_located


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Error rates are as published: LibriSpeech test-clean if it knows English, else FLEURS; CER is by character."
    )


def run(arguments: argparse.Namespace) -> None:
    rows = [*map(_row, CATALOG.values()), *(_other_row(name, path) for name, path in _others())]
    console.table([("NAME", "KIND", "LANGUAGE", "SIZE", "ERRORS", "ON THIS MACHINE"), *rows])


def _row(entry: Entry) -> tuple[str, ...]:
    measure = "CER" if entry.languages in (("ja",), ("ko",), ("zh",)) else "WER"
    errors = "-" if entry.error_rate is None else f"{entry.error_rate:5.2f}% {measure}"
    present = ", ".join(name for name in entry.types if installed.find(entry, name))
    kind = "speech" if entry.is_speech else "text"
    size, here = f"{entry.megabytes:4} MB", f"yes ({present})" if present else "no"
    return entry.name, kind, _in_brief(entry.languages), size, errors, here


def _in_brief(languages: Sequence[str]) -> str:
    return f"{len(languages)} languages" if len(languages) > 3 else ", ".join(languages)[:16] or "-"


def _others() -> Iterator[tuple[str, Path]]:
    """The models here that are not the catalog's, each by a name that `-m` and `rm` take."""
    known = {name for entry in CATALOG.values() for name in (entry.repository, entry.export)}
    for path, source, tensor_type in kept.conversions():
        if source not in known:
            yield (source if tensor_type == kept.DEFAULT_TYPE else f"{source}:{tensor_type}"), path
    for repository in sorted(set(hub_cache.repositories()) - known):
        here = cached_models(repository)
        yield from ((f"{repository}:{gguf_choice.choice_for(name, here)}", path) for name, path in here.items())


def _other_row(name: str, path: Path) -> tuple[str, ...]:
    try:
        file = read_located(path, name)
        kind = "speech" if file.architecture in models.SPEECH else "text" if file.architecture in models.TEXT else "-"
        language = _in_brief(file.texts("general.languages", []))
    except ModelError:
        return name, "-", "-", "-", "-", "yes (unreadable)"
    tensor_type = gguf_choice.quantisation_of(name.partition(":")[2]) or file.main_type
    return name, kind, language, f"{file.tensor_bytes / 1e6:4.0f} MB", "-", f"yes ({tensor_type})"
