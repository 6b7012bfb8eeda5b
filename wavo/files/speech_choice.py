"""Which speech model is meant: the one that was named, or else the default for a language."""

import importlib.util
import logging
import os
from dataclasses import replace
from pathlib import Path

from wavo.errors import ModelError, UsageError, warn
from wavo.files import catalog, gguf
from wavo.files.catalog import Kind
from wavo.files.language import KEY, is_code, labelled
from wavo.files.model_file import ModelFile
from wavo.files.resolve import Source, catalog_entry, locate, read_located
from wavo.languages import AUTO

_log = logging.getLogger("wavo.choice")


def open_speech_model(source: Source | None, language: str | None, kind: Kind | None = None) -> ModelFile:
    """With a `kind`, a model of another family is refused."""
    if source is None and (kind == "whisper" or language not in (None, "en")):
        file = _opened(_default_for(language, kind), language, kind)
        _log.info("using %s", file.short_name)
        return file
    if source is None:
        source = os.environ.get("WAVO_MODEL") or None
    if source is None:
        path, name = _default_speech_model()
        return replace(gguf.read_gguf(path), short_name=name)
    return _opened(source, language, kind)


def _opened(source: Source, language: str | None, kind: Kind | None) -> ModelFile:
    if entry := catalog_entry(source):
        if not entry.is_speech:
            raise ModelError(f"{source}: a text model cannot transcribe")
        _require_kind(str(source), entry.kind, kind)
        if language not in (None, *entry.languages) and not (language == AUTO and len(entry.languages) > 1):
            raise catalog.language_refusal(str(source), entry.languages, str(language))
    file = replace(read_located(locate(source), os.fspath(source)), short_name=_short_name(os.fspath(source)))
    _require_kind(file.name, file.architecture.partition("_")[0], kind)
    return labelled(file, language) if is_code(language) and not file.texts(KEY, []) else file


def _require_kind(name: str, found: str, wanted: Kind | None) -> None:
    if wanted and found != wanted and found in ("moonshine", "whisper"):
        raise ModelError(f"{name}: it is a {found.title()} model; use {found.title()}.load, or wavo.load for either")


def _default_for(language: str | None, kind: Kind | None) -> str:
    preferred = os.environ.get("WAVO_MODEL")
    if kind != "moonshine" and preferred and _is_multilingual(preferred):
        return preferred
    if kind != "whisper" and (entry := catalog.best_moonshine(str(language))):
        return entry.name
    if kind == "moonshine":
        raise UsageError(f"there is no model for language {language!r:.40} among Moonshine's; wavo.load picks Whisper")
    return catalog.DEFAULT_WHISPER


def _is_multilingual(source: str) -> bool:
    entry = catalog_entry(source)
    return len(entry.languages if entry else _opened(source, None, None).texts(KEY, [])) > 1


def _short_name(source: str) -> str:
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return path.resolve().name if path.is_dir() else path.stem
    name = source.partition(":")[0]
    return name.lower() if name.lower() in catalog.CATALOG else name.rpartition("/")[2]


def _default_speech_model() -> tuple[Path, str]:
    """And its name in the catalog."""
    from wavo.files import installed, kept

    entries = [catalog.CATALOG[name] for name in catalog.DEFAULT_SPEECH]
    for entry in entries:
        if path := installed.find(entry, None):
            return path, entry.name
    try:
        return installed.pull(entries[0], None), entries[0].name
    except ModelError as error:
        package = importlib.util.find_spec("moonshine_voice")
        folder = Path(package.origin).parent / "assets" / "tiny-en" if package and package.origin else None
        if not folder or not folder.is_dir():
            ways = "pass a GGUF file with -m, set HF_ENDPOINT to a mirror, or `pip install moonshine-voice==0.1.0`"
            raise ModelError(f"{error}; {ways} (wavo's `offline` extra), which ships the tiny model") from error
        warn(f"{error}; using the tiny model from the moonshine-voice package")
        return kept.from_folder(folder), entries[1].name
