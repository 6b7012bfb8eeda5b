"""Finds and fetches the catalog's models: those downloaded as they are, and those converted once and kept."""

from pathlib import Path

from wavo.errors import ModelError, warn
from wavo.files import hub, hub_cache, kept
from wavo.files.catalog import Entry


def find(entry: Entry, tensor_type: str | None) -> Path | None:
    """Without a type, whichever is here. Never touches the network."""
    source = entry.checkpoint or entry.export
    for each in [tensor_type] if tensor_type else entry.types:
        if entry.is_speech and (published := hub_cache.find(entry.repository, entry.filename(each))):
            return published
        if source and (converted := kept.path_for(source, each)).exists():
            return converted
    return None


def pull(entry: Entry, tensor_type: str | None) -> Path:
    tensor_type = tensor_type or entry.types[0]
    if path := find(entry, tensor_type):
        return path
    if entry.checkpoint:
        return kept.from_repository(entry.checkpoint, tensor_type)
    is_first = not find(entry, None)
    try:
        if _has_cached_export(entry):  # then a hub that cannot be reached is not worth waiting for
            hub.probe(entry.repository, entry.filename(tensor_type))
        path = hub.download(entry.repository, entry.filename(tensor_type))
    except ModelError as error:
        return _from_export_instead(entry, tensor_type, error)
    if is_first and entry.kind == "moonshine" and entry.languages != ("en",):
        warn(f"{entry.name} is under Moonshine AI's Community License, which is non-commercial")
    return path


def _has_cached_export(entry: Entry) -> bool:
    from wavo.files.convert.download import cached_source

    return bool(entry.export and cached_source(entry.export))


def _from_export_instead(entry: Entry, tensor_type: str, failure: ModelError) -> Path:
    # The export is three times the size, so it is no answer to a bad connection, unless it is here already.
    is_here = _has_cached_export(entry)
    if not entry.export or not (is_here or isinstance(failure, hub.NotServedError)):
        raise failure
    try:
        if not is_here:
            hub.download(entry.export, "config.json")  # promise nothing until the hub is seen to serve it
        warn(f"{failure}; converting the same model from {entry.export} instead, once")
        return kept.from_repository(entry.export, tensor_type)
    except ModelError as error:
        raise ModelError(f"{failure}; {error}") from error
