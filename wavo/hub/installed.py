"""Finds a model on this machine, or else fetches it: one of the catalog's, or a repository's."""

from pathlib import Path

from wavo.errors import ModelError, warn
from wavo.formats.gguf import part_names
from wavo.hub import client, conversions, gguf_choice, hf_cache
from wavo.hub.catalog import CATALOG, TYPES, Entry


def find(entry: Entry, tensor_type: str | None) -> Path | None:
    """Returns an entry's file if it is on this machine: of any type, if none is given. Never uses the network."""
    source = entry.checkpoint or entry.export  # the repository, if any, from which the model can be converted
    for each in [tensor_type] if tensor_type else entry.types:
        if entry.is_speech and (published := hf_cache.find(entry.repository, entry.filename(each))):
            return published
        if source and (converted := conversions.path_for(source, each)).exists():
            return converted
    return None


def pull(entry: Entry, tensor_type: str | None) -> Path:
    tensor_type = tensor_type or entry.types[0]
    if path := find(entry, tensor_type):
        return path
    if entry.checkpoint:
        return conversions.from_repository(entry.checkpoint, tensor_type)
    is_first = not find(entry, tensor_type=None)  # the model is not on this machine in any tensor type
    try:
        if _has_cached_export(entry):  # then a hub that cannot be reached is not worth waiting for
            client.probe(entry.repository, entry.filename(tensor_type))
        path = client.download(entry.repository, entry.filename(tensor_type))
    except ModelError as error:
        return _from_export_instead(entry, tensor_type, error)
    if is_first and entry.kind == "moonshine" and entry.languages != ("en",):
        warn(f"{entry.name} is under Moonshine AI's Community License, which is non-commercial")
    return path


def _has_cached_export(entry: Entry) -> bool:
    from wavo.hub.checkpoints import cached_source

    return bool(entry.export and cached_source(entry.export))


def _from_export_instead(entry: Entry, tensor_type: str, failure: ModelError) -> Path:
    # The export, a repository of the same weights, is three times the GGUF's size. So it is downloaded only if the
    # hub refused the GGUF, and not if the connection failed.
    is_here = _has_cached_export(entry)
    if not entry.export or not (is_here or isinstance(failure, client.NotServedError)):
        raise failure
    try:
        if not is_here:
            client.download(entry.export, "config.json")  # check that the hub serves it before announcing it
        warn(f"{failure}; converting the same model from {entry.export} instead, once")
        return conversions.from_repository(entry.export, tensor_type)
    except ModelError as error:
        raise ModelError(f"{failure}; {error}") from error


def fetch(repository: str, choice: str | None) -> Path:
    """Returns the model that OWNER/NAME[:CHOICE] means: one of its GGUF files, or the conversion of its checkpoint.

    A model on this machine is preferred, and costs no request. On the hub, a checkpoint is preferred to GGUF files.
    """
    # A repository that the catalog lists as an export defaults to its entry's type, so that both share one conversion.
    exports = {entry.export: entry.types[0] for entry in CATALOG.values()}
    tensor_type = choice.lower() if choice else exports.get(repository)
    may_convert = tensor_type in (None, *TYPES)
    if may_convert and (repository in exports or _has_checkpoint_here(repository, tensor_type)):
        return conversions.from_repository(repository, tensor_type)
    here = cached_models(repository)
    found = gguf_choice.candidates(here, choice)
    if len(found) == 1:
        return here[found[0]]

    try:
        filenames = client.list_files(repository)
    except ModelError as failure:
        if here:
            raise ModelError(f"{failure}; name one that is here: {gguf_choice.listed(here, here)}") from failure
        if not (may_convert and isinstance(failure, client.NotServedError)):
            raise
        try:
            client.download(repository, "config.json")  # a mirror may serve files, and yet list none
        except ModelError as error:
            raise ModelError(f"{failure}; {error}") from error
        return conversions.from_repository(repository, tensor_type)
    models = gguf_choice.models_among(filenames)
    if models and not (may_convert and _lists_checkpoint(filenames)):
        return _download(repository, gguf_choice.choose(repository, models, choice), filenames)
    if "config.json" not in filenames:
        raise ModelError(f"{repository}: it has no GGUF model, and no checkpoint (no config.json)")
    if not may_convert:
        raise ModelError(f"{repository}: it has no GGUF model, so the type after the colon must be {', '.join(TYPES)}")
    return conversions.from_repository(repository, tensor_type)


def cached_models(repository: str) -> dict[str, Path]:
    """Returns the cached GGUF models that have every part in one revision, by their names in the repository."""
    found: dict[str, Path] = {}
    for snapshot in reversed(hf_cache.snapshots(repository)):  # the current revision comes last, so its files win
        filenames = set(hf_cache.filenames(snapshot))
        whole = [name for name in gguf_choice.models_among(filenames) if filenames.issuperset(part_names(name))]
        found |= {name: snapshot / name for name in whole}
    return {name: found[name] for name in gguf_choice.models_among(found)}


def _has_checkpoint_here(repository: str, tensor_type: str | None) -> bool:
    if conversions.path_for(repository, tensor_type).exists():
        return True
    if not hf_cache.find(repository, "config.json"):  # saves importing the converters
        return False
    from wavo.hub.checkpoints import cached_source

    return bool(cached_source(repository))


def _lists_checkpoint(filenames: list[str]) -> bool:
    """Whether the files include a config, a tokenizer and weights. GGUF repositories often have the config alone."""
    from wavo.hub.checkpoints import WEIGHTS

    has_tokenizer = "tokenizer.json" in filenames or "vocab.json" in filenames
    return "config.json" in filenames and has_tokenizer and any(name in filenames for name in WEIGHTS)


def _download(repository: str, model: str, filenames: list[str]) -> Path:
    parts = part_names(model)
    if missing := [name for name in parts if name not in filenames]:
        raise ModelError(f"{repository}: its model is split into {len(parts)} parts, but it has no {missing[0]}")

    def download_parts() -> Path:
        paths = [client.download(repository, name) for name in parts]
        return paths[0]

    return client.in_one_revision(repository, download_parts)
