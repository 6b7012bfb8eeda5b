"""The models that wavo knows by name."""

import difflib
from dataclasses import dataclass
from typing import Literal

from wavo.errors import ModelError
from wavo.languages import NAMES, PARAKEET_LANGUAGES

Kind = Literal["moonshine", "whisper", "parakeet", "text"]

TYPES = ("q8_0", "f16", "f32")
DEFAULT_SPEECH = ("moonshine-base", "moonshine-tiny")  # the first is fetched if neither is on the machine
DEFAULT_WHISPER = "whisper-base"
DEFAULT_TEXT = "smollm2-135m"
_PARAKEET = "parakeet-tdt-0.6b-v3"
_SHORT_NAMES = {"parakeet": _PARAKEET}


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Kind
    languages: tuple[str, ...]
    megabytes: int  # of the download, in the default type
    error_rate: float | None  # per cent, as published: on LibriSpeech test-clean if it knows English, or else on FLEURS
    checkpoint: str | None = None  # a repository to convert; without one, the GGUF itself is published
    export: str | None = None  # a repository of the same weights, to convert where the hub refuses the GGUF

    @property
    def is_speech(self) -> bool:
        return self.kind != "text"

    @property
    def repository(self) -> str:
        return self.checkpoint or f"handy-computer/{self.name}-gguf"  # the publisher of the speech models' GGUFs

    @property
    def types(self) -> tuple[str, ...]:
        """The tensor types on offer, the default first."""
        return TYPES if self.is_speech else ("f16", "q8_0", "f32")

    def filename(self, tensor_type: str) -> str:
        return f"{self.name}-{tensor_type.upper()}.gguf"


_TINY_AND_BASE = {  # the error rates of Moonshine's two sizes, by language
    "ar": (26.79, 24.50),
    "ja": (13.36, 10.53),
    "ko": (8.98, 8.13),
    "uk": (18.89, 14.39),
    "vi": (13.16, 9.79),
    "zh": (13.78, 17.00),
}
_ENGLISH, _ALL, _ALL_BUT_CANTONESE = ("en",), tuple(NAMES), tuple(code for code in NAMES if code != "yue")
_WHISPERS = {  # languages, megabytes and error rate
    "tiny": (_ALL_BUT_CANTONESE, 46, 7.53),
    "tiny.en": (_ENGLISH, 46, 5.72),
    "base": (_ALL_BUT_CANTONESE, 85, 5.12),
    "base.en": (_ENGLISH, 85, 4.16),
    "small": (_ALL_BUT_CANTONESE, 270, 3.33),
    "small.en": (_ENGLISH, 270, 3.09),
    "medium": (_ALL_BUT_CANTONESE, 832, 2.64),
    "medium.en": (_ENGLISH, 832, None),
    "large-v3": (_ALL, 1669, 1.82),
    "large-v3-turbo": (_ALL, 886, 2.01),
}
_ENTRIES = [
    Entry("moonshine-tiny", "moonshine", _ENGLISH, 35, 4.60, export="onnx-community/moonshine-tiny-ONNX"),
    Entry("moonshine-base", "moonshine", _ENGLISH, 77, 3.26, export="onnx-community/moonshine-base-ONNX"),
    Entry("moonshine-streaming-tiny", "moonshine", _ENGLISH, 50, 4.52),
    Entry("moonshine-streaming-small", "moonshine", _ENGLISH, 199, 2.54),
    Entry("moonshine-streaming-medium", "moonshine", _ENGLISH, 296, 2.16),
    *(
        Entry(f"moonshine-{size}-{language}", "moonshine", (language,), megabytes, error_rate)
        for language, error_rates in _TINY_AND_BASE.items()
        for size, megabytes, error_rate in zip(("tiny", "base"), (35, 77), error_rates, strict=True)
    ),
    *(
        Entry(f"whisper-{size}", "whisper", *facts, export=f"openai/whisper-{size}")
        for size, facts in _WHISPERS.items()
    ),
    Entry(_PARAKEET, "parakeet", PARAKEET_LANGUAGES, 740, 1.93, export=f"nvidia/{_PARAKEET}"),
    Entry(DEFAULT_TEXT, "text", _ENGLISH, 271, error_rate=None, checkpoint="HuggingFaceTB/SmolLM2-135M-Instruct"),
    Entry("gpt2", "text", _ENGLISH, 548, error_rate=None, checkpoint="openai-community/gpt2"),
]
CATALOG = {entry.name: entry for entry in _ENTRIES}


def entry_named(name: str) -> Entry | None:
    """Returns the entry that has this name, or this short name, in any case."""
    return CATALOG.get(_SHORT_NAMES.get(name.lower(), name.lower()))


def look_up(name: str) -> tuple[Entry, str | None]:
    """Returns the entry that NAME or NAME:TYPE means, and the type if one is given."""
    base, tensor_type = split_type(name)
    if entry := entry_named(base):
        return entry, tensor_type
    sized = [key for key in CATALOG if key.partition("-")[2] == base.lower()]  # as in `--model small`
    similar = difflib.get_close_matches(base.lower(), [*CATALOG, *_SHORT_NAMES], 1)
    near = sized or similar or [key for key in CATALOG if base.lower() in key][:1]
    hint = f"did you mean {' or '.join(near)}?" if near else "`wavo models` lists the names"
    raise ModelError(f"{name}: no such file or model; {hint}")


def split_type(name: str) -> tuple[str, str | None]:
    base, colon, tensor_type = name.partition(":")
    if colon and tensor_type.lower() not in TYPES:
        raise ModelError(f"{name}: the type after the colon must be one of {', '.join(TYPES)}")
    return base, tensor_type.lower() or None


def best_moonshine(language: str) -> Entry | None:
    entries = [entry for entry in _ENTRIES if entry.kind == "moonshine" and language in entry.languages]
    return min(entries, key=lambda entry: entry.error_rate or 0, default=None)
