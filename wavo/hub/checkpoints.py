"""Fetches from a repository the files that its conversion reads, and no others."""

from pathlib import Path

from wavo.errors import ModelError, warn
from wavo.formats.convert import MOONSHINE_TYPES
from wavo.formats.convert.checkpoint import INDEX, OLD_TOKENIZER, SINGLE, TOKENIZER, read_config, shards
from wavo.formats.convert.moonshine_onnx import DECODER, ENCODER, SUBFOLDERS
from wavo.formats.language import CARD
from wavo.hub import client, hf_cache
from wavo.hub.catalog import CATALOG

WEIGHTS = (SINGLE, INDEX, *(inner + ENCODER for inner in SUBFOLDERS))  # a convertible repository has one of these
_TOKENIZER_SETTINGS = "tokenizer_config.json"


def download_source(repository: str) -> Path:
    """Returns the folder of a repository's checkpoint. If it is cached, the hub is asked only for optional files."""
    if folder := cached_source(repository):
        lacking = [name for name in _optional_files(repository, folder) if not (folder / name).exists()]
        unknown = [name for name in lacking if not client.is_known_absent(repository, name)]  # the hub may have these
        if not unknown:
            return folder
        try:
            # Tests that the hub can be reached, which a download would take half a minute to give up on.
            client.probe(repository, "config.json")
        except ModelError as error:
            if _TOKENIZER_SETTINGS in unknown:
                warn(f"{error}; converting it with no {_TOKENIZER_SETTINGS}, which may hold its chat template")
            return folder
    return client.in_one_revision(repository, lambda: _download_files(repository))


def cached_source(repository: str) -> Path | None:
    """Returns a cached revision that has the config, the tokenizer and all the weights, whoever fetched them."""
    return next(filter(_is_complete, hf_cache.snapshots(repository)), None)


def _is_complete(folder: Path) -> bool:
    # The weights are one safetensors file, the shards that an index lists, or two ONNX graphs.
    layouts = [[SINGLE], *([inner + ENCODER, inner + DECODER] for inner in SUBFOLDERS)]
    if (folder / INDEX).exists() and not (folder / SINGLE).exists():
        layouts = [shards(folder)]

    def has(names: list[str]) -> bool:
        return all((folder / name).exists() for name in names)

    return has(["config.json"]) and (has([TOKENIZER]) or has(OLD_TOKENIZER)) and any(map(has, layouts))


def _optional_files(repository: str, folder: Path) -> tuple[str, ...]:
    if _is_known_onnx(repository):
        return ()
    if (kind := read_config(folder, repository).text("model_type")) in MOONSHINE_TYPES:
        return (CARD,)
    if kind == "parakeet_tdt":
        return ("processor_config.json",)
    if kind == "whisper":
        return ("generation_config.json",)
    return _TOKENIZER_SETTINGS, "generation_config.json", "chat_template.jinja"


def _is_known_onnx(repository: str) -> bool:
    """Whether this is a Moonshine ONNX export in the catalog, whose language is known and which has no safetensors."""
    return any(repository == entry.export and entry.kind == "moonshine" for entry in CATALOG.values())


def _download_files(repository: str) -> Path:
    folder = client.download(repository, "config.json").parent
    if not client.download_if_present(repository, TOKENIZER):
        is_whisper = read_config(folder, repository).text("model_type") == "whisper"
        for filename in OLD_TOKENIZER if is_whisper else [TOKENIZER]:
            client.download(repository, filename)  # for TOKENIZER, this raises the usual error
    for filename in _optional_files(repository, folder):
        try:
            client.download_if_present(repository, filename)
        except client.NotServedError:
            if filename != CARD:  # a mirror may refuse the model card, since no model needs it to run
                raise
    has_safetensors = not _is_known_onnx(repository) and _download_safetensors(repository)
    # Not all MOONSHINE_TYPES: the ONNX export of a streaming model cannot be converted.
    if not has_safetensors and read_config(folder, repository).text("model_type") == "moonshine":
        _download_graphs(repository)
    return folder


def _download_safetensors(repository: str) -> bool:
    """Downloads the repository's safetensors, and returns whether it has any."""
    if client.download_if_present(repository, SINGLE):
        return True
    index = client.download_if_present(repository, INDEX)
    for filename in shards(index.parent) if index else []:
        client.download(repository, filename)
    return bool(index)


def _download_graphs(repository: str) -> None:
    for inner in SUBFOLDERS:
        if client.download_if_present(repository, inner + ENCODER):
            client.download(repository, inner + DECODER)
            return
    raise ModelError(f"{repository}: it has no {SINGLE}, and no float32 ONNX export ({ENCODER})")
