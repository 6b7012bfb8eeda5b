"""Opens the model file that a user means by a path, a name, a folder or a repository, or else the default one."""

import importlib.util
import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from wavo.errors import ModelError, UsageError, warn
from wavo.formats import gguf
from wavo.formats.language import KEY, is_code, is_unmigrated, labelled
from wavo.formats.model_file import ModelFile, map_file
from wavo.hub import catalog
from wavo.hub.catalog import Kind
from wavo.languages import AUTO, ENGLISH, LanguageChoice, language_refusal

Source = str | os.PathLike[str]
_log = logging.getLogger("wavo.choice")  # a logger of its own, so that the command line can always show it


def open_model(source: Source, tokenizer: Source | None = None) -> ModelFile:
    """Opens a GGUF file, a GPT-2 snapshot, or else a llama2.c checkpoint."""
    path = locate(source)
    data = map_file(path)
    name = os.fspath(source)
    is_snapshot = path.suffix.lower() == ".llmc"
    if data[:4] != gguf.MAGIC and not is_snapshot:
        from wavo.formats.llama2c import parse_checkpoint

        return parse_checkpoint(data, name, Path(tokenizer) if tokenizer else path.with_name("tokenizer.bin"))
    if tokenizer:
        kind = "a snapshot" if is_snapshot else "a GGUF file"
        raise UsageError(f"{name}: {kind} has its own tokenizer; `tokenizer` is for llama2.c checkpoints")
    if is_snapshot:
        from wavo.formats.snapshot import parse_snapshot

        return parse_snapshot(data, name, lambda filename: map_file(path.with_name(filename)))
    return read_located(path, name)


def open_text_model(source: Source | None, tokenizer: Source | None) -> ModelFile:
    source = catalog.DEFAULT_TEXT if source is None else source
    if (entry := catalog_entry(source)) and entry.is_speech:
        raise ModelError(f"{source}: a speech model cannot generate text")
    return open_model(source, tokenizer)


def locate(source: Source) -> Path:
    """Returns the path of a model's file, which is first downloaded or converted if need be."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise UsageError(f"a model is a path or a name, not {source!r:.60}")
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises for a name that is too long)
        return path
    from wavo.hub import conversions, installed

    if os.path.isdir(path):  # noqa: PTH112
        return conversions.from_folder(path)
    for entry in catalog.CATALOG.values():  # a checkpoint that the catalog lists is treated as that entry's name
        if entry.checkpoint and text.partition(":")[0] == entry.checkpoint:
            text = text.replace(entry.checkpoint, entry.name)
    if isinstance(source, str) and is_repository(text):
        name, _, choice = text.partition(":")
        return installed.fetch(name, choice or None)
    if not isinstance(source, str) or looks_like_path(text):
        return path  # opening it says what is wrong
    if of_label := conversions.paths_of(text):  # a converted folder, as `wavo models` names it
        return of_label[0]
    entry, tensor_type = catalog.look_up(text)
    return installed.find(entry, tensor_type) or installed.pull(entry, tensor_type)


def is_repository(text: str) -> bool:
    """Whether the text is OWNER/NAME or OWNER/NAME:CHOICE, and does not look more like a mistyped path."""
    found = re.fullmatch(r"(\w[\w.-]{0,95})/(\w[\w.-]{0,95})(:.+)?", text)
    if found is None:
        return False
    return not found[2].lower().endswith((".gguf", ".bin", ".llmc")) and not Path(found[1]).exists()


def looks_like_path(text: str) -> bool:
    return bool(re.search(r"[/\\]|\.(gguf|bin|llmc)$", text.lower()))


def read_located(path: Path, name: str) -> ModelFile:
    """Reads the GGUF model that `name` led to. An old conversion in wavo's cache has its language corrected."""
    file = gguf.read_gguf(path, name)
    typed = Path(os.path.expanduser(name))  # noqa: PTH111
    if path == typed or not is_unmigrated(file):  # a file that the user named by its path is never rewritten
        return file
    from wavo.hub import conversions

    del file  # Windows cannot replace a file that is mapped
    return conversions.migrated(path, name, typed if os.path.isdir(typed) else None)  # noqa: PTH112


def catalog_entry(source: Source) -> catalog.Entry | None:
    """Returns the catalog's entry for a name, so that a model of the wrong kind can be refused before it is fetched."""
    return catalog.entry_named(source.partition(":")[0]) if isinstance(source, str) else None


def is_default(source: Source | None, languages: LanguageChoice) -> bool:
    """Whether the choice is left to wavo, which then reads English with Moonshine and all else with Whisper."""
    is_open = not languages.codes or (ENGLISH in languages.codes and not languages.only)
    return source is None and not os.environ.get("WAVO_MODEL") and is_open


def open_multilingual() -> ModelFile:
    """Opens the model that takes other languages over from the default one, and says so if it must be fetched."""
    from wavo.hub import installed

    entry = catalog.CATALOG[catalog.DEFAULT_WHISPER]
    if not installed.find(entry, tensor_type=None):
        _log.info("fetching %s (%d MB) once, for speech that may not be English", entry.name, entry.megabytes)
    return _open_named(entry.name, language=None, kind=None)


def open_speech_model(source: Source | None, languages: LanguageChoice, kind: Kind | None = None) -> ModelFile:
    """Opens the named speech model, or else the languages' default. With a `kind`, other families are refused."""
    needs_detection = bool(languages.codes) and not is_default(source, languages)
    language = languages.only or (AUTO if needs_detection else None)
    if source is None and (kind == "whisper" or language not in (None, ENGLISH)):
        file = _open_default_for(language, kind)
        _log.info("using %s", file.short_name)
        return file
    if source is None:
        source = os.environ.get("WAVO_MODEL") or None
    if source is None:
        path, name = _default_speech_model()
        return replace(gguf.read_gguf(path), short_name=name)
    return _open_named(source, language, kind)


def _open_named(source: Source, language: str | None, kind: Kind | None) -> ModelFile:
    if entry := catalog_entry(source):
        if not entry.is_speech:
            raise ModelError(f"{source}: a text model cannot transcribe")
        _require_kind(str(source), entry.kind, kind)
        if language not in (None, *entry.languages) and not (language == AUTO and len(entry.languages) > 1):
            raise language_refusal(str(source), entry.languages, str(language))
    file = replace(read_located(locate(source), os.fspath(source)), short_name=_short_name(os.fspath(source)))
    _require_kind(file.name, file.architecture.partition("_")[0], kind)  # moonshine_streaming is a Moonshine too
    # A file that lists no languages (under KEY) is taken to know the one that was asked for.
    return labelled(file, language) if is_code(language) and not file.texts(KEY, []) else file


def _require_kind(name: str, found: str, wanted: Kind | None) -> None:
    if wanted and found != wanted and found in ("moonshine", "whisper", "parakeet"):
        own = "" if found == "parakeet" else f"{found.title()}.load, or "  # Parakeet has no class of its own
        raise ModelError(f"{name}: it is a {found.title()} model; use {own}wavo.load for any")


def _open_default_for(language: str | None, kind: Kind | None) -> ModelFile:
    """Opens the language's default. If that is a Moonshine which cannot be had, a Whisper that is here will do."""
    from wavo.hub import installed

    name = _default_for(language, kind)
    try:
        return _open_named(name, language, kind)
    except ModelError as error:
        whisper = catalog.CATALOG[catalog.DEFAULT_WHISPER]
        is_moonshine = name in catalog.CATALOG and catalog.CATALOG[name].kind == "moonshine"
        if kind or not (is_moonshine and installed.find(whisper, tensor_type=None)):
            raise
        warn(str(error))
        return _open_named(whisper.name, language, kind)


def _default_for(language: str | None, kind: Kind | None) -> str:
    preferred = os.environ.get("WAVO_MODEL")
    if kind != "moonshine" and preferred and _may_stand_in(preferred, language, kind):
        return preferred
    if kind != "whisper" and (entry := catalog.best_moonshine(str(language))):
        return entry.name
    if kind == "moonshine":
        raise UsageError(f"there is no model for language {language!r:.40} among Moonshine's; wavo.load picks Whisper")
    return catalog.DEFAULT_WHISPER


def _may_stand_in(source: str, language: str | None, kind: Kind | None) -> bool:
    """Whether it is a multilingual model, of the kind that is wanted, and has the language."""
    if entry := catalog_entry(source):
        family, languages = str(entry.kind), list(entry.languages)
    else:
        file = _open_named(source, language=None, kind=None)
        family, languages = file.architecture, file.texts(KEY, [])
    has_language = family == "whisper" or language in (None, AUTO, *languages)  # a Whisper's refusal is as good as any
    return len(languages) > 1 and kind in (None, family) and has_language


def _short_name(source: str) -> str:
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return path.resolve().name if path.is_dir() else path.stem
    name = source.partition(":")[0]
    return entry.name if (entry := catalog.entry_named(name)) else name.rpartition("/")[2]


def _default_speech_model() -> tuple[Path, str]:
    """Returns the default speech model's path, and its name in the catalog."""
    from wavo.hub import conversions, installed

    entries = [catalog.CATALOG[name] for name in catalog.DEFAULT_SPEECH]  # Moonshine base, then tiny
    for entry in entries:
        if path := installed.find(entry, tensor_type=None):
            return path, entry.name
    try:
        return installed.pull(entries[0], tensor_type=None), entries[0].name
    except ModelError as error:
        package = importlib.util.find_spec("moonshine_voice")
        folder = Path(package.origin).parent / "assets" / "tiny-en" if package and package.origin else None
        if not folder or not folder.is_dir():
            ways = "pass a GGUF file with -m, set HF_ENDPOINT to a mirror, or `pip install moonshine-voice==0.1.0`"
            raise ModelError(f"{error}; {ways} (wavo's `offline` extra), which ships the tiny model") from error
        warn(f"{error}; using the tiny model from the moonshine-voice package")
        return conversions.from_folder(folder), entries[1].name
