"""The model that OWNER/NAME or OWNER/NAME:CHOICE means: one of its GGUF files, or the conversion of its checkpoint."""

from pathlib import Path

from wavo.errors import ModelError
from wavo.files import gguf_choice, hub, hub_cache, kept
from wavo.files.catalog import CATALOG, TYPES
from wavo.files.gguf_parts import part_names


def fetch(repository: str, choice: str | None) -> Path:
    """What is on the machine comes first, and costs no request. Of what is on the hub, a checkpoint comes first."""
    exports = {entry.export: entry.types[0] for entry in CATALOG.values()}  # they share the copies of their names
    tensor_type = choice.lower() if choice else exports.get(repository)
    may_convert = tensor_type in (None, *TYPES)
    if may_convert and (repository in exports or _has_checkpoint_here(repository, tensor_type)):
        return kept.from_repository(repository, tensor_type)
    here = cached_models(repository)
    if len(found := gguf_choice.candidates(here, choice)) == 1:
        return here[found[0]]

    try:
        filenames = hub.list_files(repository)
    except ModelError as unlisted:
        if here:
            raise ModelError(f"{unlisted}; name one that is here: {gguf_choice.listed(here, here)}") from unlisted
        if not (may_convert and isinstance(unlisted, hub.NotServedError)):
            raise
        try:
            hub.download(repository, "config.json")  # a mirror may serve files, and yet list none
        except ModelError as error:
            raise ModelError(f"{unlisted}; {error}") from error
        return kept.from_repository(repository, tensor_type)
    models = gguf_choice.models_among(filenames)
    if models and not (may_convert and _lists_checkpoint(filenames)):
        return _download(repository, gguf_choice.choose(repository, models, choice), filenames)
    if "config.json" not in filenames:
        raise ModelError(f"{repository}: it has no GGUF model, and no checkpoint (no config.json)")
    if not may_convert:
        raise ModelError(f"{repository}: it has no GGUF model, so the type after the colon must be {', '.join(TYPES)}")
    return kept.from_repository(repository, tensor_type)


def cached_models(repository: str) -> dict[str, Path]:
    """The GGUF models of which one revision has every part, by their names in the repository."""
    found: dict[str, Path] = {}
    for snapshot in reversed(hub_cache.snapshots(repository)):
        filenames = set(hub_cache.filenames(snapshot))
        whole = [name for name in gguf_choice.models_among(filenames) if filenames.issuperset(part_names(name))]
        found |= {name: snapshot / name for name in whole}
    return {name: found[name] for name in gguf_choice.models_among(found)}


def _has_checkpoint_here(repository: str, tensor_type: str | None) -> bool:
    if kept.path_for(repository, tensor_type).exists():
        return True
    if not hub_cache.find(repository, "config.json"):  # saves importing the converters
        return False
    from wavo.files.convert.download import cached_source

    return bool(cached_source(repository))


def _lists_checkpoint(filenames: list[str]) -> bool:
    """Repositories of GGUF files often have a config too, but no other weights."""
    from wavo.files.convert.download import WEIGHTS

    has_tokenizer = "tokenizer.json" in filenames or "vocab.json" in filenames
    return "config.json" in filenames and has_tokenizer and any(name in filenames for name in WEIGHTS)


def _download(repository: str, model: str, filenames: list[str]) -> Path:
    parts = part_names(model)
    if missing := [name for name in parts if name not in filenames]:
        raise ModelError(f"{repository}: its model is split into {len(parts)} parts, but it has no {missing[0]}")

    def download_parts() -> Path:
        paths = [hub.download(repository, name) for name in parts]
        return paths[0]

    return hub.in_one_revision(repository, download_parts)
