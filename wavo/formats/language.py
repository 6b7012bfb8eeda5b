"""Finds a speech checkpoint's language. Most configs do not state it, and English is not a safe guess."""

import re
from dataclasses import replace
from pathlib import Path

from wavo.formats.model_file import ModelFile
from wavo.languages import is_language, language_code

CARD = "README.md"
KEY = "general.languages"
_IS_STATED = "wavo.language_is_stated"  # a key that marks the language as known, and not merely assumed
_MAX_CARD_BYTES = 1 << 20

_LONG_CODES = ("eng", "jpn", "zho", "chi", "cmn")  # that count in a name; others may be words, such as "fin" or "run"
_MAKERS = ("usefulsensors", "moonshine-ai", "onnx-community")  # the hub's owners of the official Moonshine models
_ENGLISH_NAME = re.compile("moonshine-(tiny|base|streaming-(tiny|small|medium))(-onnx)?")
_FAMILY_WORD = "(?:moonshine|streaming|tiny|base|small|medium)"


def language_of(name: str, folder: Path | None, config: ModelFile | None = None) -> str | None:
    """Returns the language stated by the config, or else the model card, or else the name as the user gave it."""
    names = [name, _full_name(folder)] if folder else [name]
    named = next(filter(None, map(_in_name, names)), None)
    stated = _codes(config.metadata.get("language")) if config else []
    if not stated and folder:
        stated = _codes(_in_card(folder / CARD))
    if len(stated) == 1:
        return stated[0]
    return named if not stated or named in stated else None  # among several stated languages, the name decides


def labelled(model: ModelFile, language: str | None) -> ModelFile:
    if not language:
        return model
    variant = model.text("stt.variant", "") + ("" if language == "en" else f"-{language}")  # as in moonshine-base-ja
    return replace(model, metadata={**model.metadata, KEY: [language], _IS_STATED: True, "stt.variant": variant})


def is_code(language: object) -> bool:
    return isinstance(language, str) and bool(re.fullmatch("[a-z]{2,3}", language))


def is_unmigrated(conversion: ModelFile) -> bool:
    """Whether this is an old Moonshine conversion (format version 1), whose "en" may mean an unknown language."""
    is_english = conversion.texts(KEY, []) == ["en"]
    return is_english and _IS_STATED not in conversion.metadata and conversion.architecture.startswith("moonshine")


def _full_name(folder: Path) -> str:
    """Returns OWNER/NAME for a revision in the hub's cache, and otherwise the folder's name."""
    revision = re.search(r"/models--([^/]+)/snapshots/[^/]+$", folder.resolve().as_posix())
    return revision[1].replace("--", "/") if revision else folder.resolve().name


def _in_name(name: str) -> str | None:
    """Returns the language in a name such as moonshine-streaming-small-ja, base-es-ONNX or moonshine-tuned-de."""
    owner, _, base = name.lower().replace("\\", "/").rpartition("/")
    for pattern in (rf"{_FAMILY_WORD}[-_.]([a-z]+)(?![a-z0-9])", rf"{_FAMILY_WORD}.*[-_.]([a-z]+)$"):
        for word in re.findall(f"(?={pattern})", base):  # a lookahead lets the matches overlap
            if (len(word) == 2 or word in _LONG_CODES) and is_language(language_code(word)):
                return language_code(word)
    # The makers' English models have no language in their names.
    return "en" if _ENGLISH_NAME.fullmatch(base) and owner in ("", *_MAKERS) else None


def _in_card(path: Path) -> object:
    if not path.is_file() or path.stat().st_size > _MAX_CARD_BYTES:
        return None
    from huggingface_hub import metadata_load

    try:
        return (metadata_load(path) or {}).get("language")
    except Exception:  # whatever its YAML library raises: a card that cannot be read states nothing
        return None


def _codes(stated: object) -> list[str]:
    """Returns the stated language codes, without regions or scripts, and without such entries as `multilingual`."""
    entries = stated if isinstance(stated, list) else [stated]
    tags = ["no" if entry is False else entry for entry in entries]  # YAML reads Norwegian's code as false
    codes = [language_code(tag) for tag in tags if isinstance(tag, str)]
    return list(dict.fromkeys(filter(is_code, codes)))
