"""`wavo models`, `pull`, `rm` and `info`: listing, downloading, removing and describing models."""

import argparse
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from wavo import models
from wavo.cli.terminal import console
from wavo.errors import ModelError
from wavo.hub import catalog, conversions, gguf_choice, hf_cache, installed
from wavo.hub.catalog import CATALOG, Entry
from wavo.hub.removal import remove
from wavo.hub.resolve import is_repository, locate, open_model, read_located


def add_models_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Error rates are as published: LibriSpeech test-clean if it knows English, else FLEURS; CER is by character. "
        "Parakeet's name may be shortened to parakeet."
    )


def run_models(arguments: argparse.Namespace) -> None:
    rows = [_catalog_row(entry) for entry in CATALOG.values()]
    rows += [_other_row(name, path) for name, path in _other_models()]
    console.table([("NAME", "KIND", "LANGUAGE", "SIZE", "ERRORS", "ON THIS MACHINE"), *rows])


def _catalog_row(entry: Entry) -> tuple[str, ...]:
    measure = "CER" if entry.languages in (("ja",), ("ko",), ("zh",)) else "WER"
    errors = "-" if entry.error_rate is None else f"{entry.error_rate:5.2f}% {measure}"
    present = ", ".join(name for name in entry.types if installed.find(entry, name))
    kind = "speech" if entry.is_speech else "text"
    size = f"{entry.megabytes:4} MB"
    here = f"yes ({present})" if present else "no"
    return entry.name, kind, _languages_in_brief(entry.languages), size, errors, here


def _languages_in_brief(languages: Sequence[str]) -> str:
    return f"{len(languages)} languages" if len(languages) > 3 else ", ".join(languages)[:16] or "-"


def _other_models() -> Iterator[tuple[str, Path]]:
    """Yields the local models that are not in the catalog, each with a name that `-m` and `rm` take."""
    known = {name for entry in CATALOG.values() for name in (entry.repository, entry.export)}  # the catalog's sources
    for path, source, tensor_type in conversions.conversions():
        if source not in known:
            yield (source if tensor_type == conversions.DEFAULT_TYPE else f"{source}:{tensor_type}"), path
    for repository in sorted(set(hf_cache.repositories()) - known):
        files = installed.cached_models(repository)  # paths, by file name; `choice_for` shortens a name, as to Q4_0
        yield from ((f"{repository}:{gguf_choice.choice_for(name, files)}", path) for name, path in files.items())


def _other_row(name: str, path: Path) -> tuple[str, ...]:
    try:
        file = read_located(path, name)
        kinds = dict.fromkeys(models.TEXT, "text") | dict.fromkeys(models.SPEECH, "speech")
        kind = kinds.get(file.architecture, "-")
        language = _languages_in_brief(file.texts("general.languages", []))
    except ModelError:
        return name, "-", "-", "-", "-", "yes (unreadable)"
    tensor_type = gguf_choice.quantisation_of(name.partition(":")[2]) or file.main_type
    return name, kind, language, f"{file.tensor_bytes / 1e6:4.0f} MB", "-", f"yes ({tensor_type})"


def add_pull_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="from `wavo models`, or OWNER/REPOSITORY; NAME:TYPE picks a type")


def run_pull(arguments: argparse.Namespace) -> None:
    name = arguments.name
    path = locate(name) if is_repository(name) else installed.pull(*catalog.look_up(name))
    console.output(f"{path}\n")


def add_rm_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        metavar="NAME",
        help="from `wavo models`, or a path from `wavo pull`; NAME:TYPE removes that type alone, "
        "and a checkpoint folder only its conversion",
    )


def run_rm(arguments: argparse.Namespace) -> None:
    freed = remove(arguments.name)
    console.say_progress(f"wavo: removed {arguments.name}, which freed {console.megabytes(freed)}")


def add_info_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name, a repository, a GGUF file, a checkpoint folder or a llama2.c checkpoint"
    )
    parser.add_argument("--tensors", action="store_true", help="list every tensor too")
    parser.add_argument("--tokenizer", metavar="FILE", help="a llama2.c checkpoint's tokenizer.bin")


def run_info(arguments: argparse.Namespace) -> None:
    file = open_model(arguments.model, arguments.tokenizer)
    tensors = file.tensors.values()
    types = Counter(tensor.type.name for tensor in tensors)
    rows = [
        ("name", file.text("general.name", file.name)),
        ("architecture", file.architecture),
        ("languages", ", ".join(file.texts("general.languages", [])) or "not stated"),
        ("parameters", f"{sum(math.prod(tensor.shape) for tensor in tensors):,}"),
        ("size", console.megabytes(file.tensor_bytes) + " of tensors"),
        ("tensors", f"{len(tensors)}: " + ", ".join(f"{count} {name}" for name, count in types.most_common())),
        ("vocabulary", f"{len(file.texts('tokenizer.ggml.tokens', []))} tokens"),
    ]
    if (parts := file.integer("split.count", 1, low=0)) > 1:  # a file that was merged from parts states 0
        rows.append(("parts", f"{parts} files"))
    for key, value in file.metadata.items():
        prefix, found, name = key.partition(f"{file.architecture}.")
        if found and prefix in ("", "stt."):  # the keys are ARCHITECTURE.NAME, or stt.ARCHITECTURE.NAME for speech
            rows.append((name, f"{value:.7g}" if isinstance(value, float) else " ".join(str(value).split())))
    console.table((name[:60], value[:200]) for name, value in rows)
    if arguments.tensors:
        console.output("\n")
        console.table((name[:100], tensor.type.name, list(tensor.shape)) for name, tensor in file.tensors.items())
