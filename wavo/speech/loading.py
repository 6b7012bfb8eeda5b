"""Loads a speech model: `load`, and the public class of each family."""

import os
from collections.abc import Sequence
from typing import ClassVar, Self

from wavo.backends import Device
from wavo.engine.loaded_model import checked_threads
from wavo.formats.model_file import ModelFile
from wavo.hub.catalog import Kind
from wavo.hub.resolve import is_default, open_multilingual, open_speech_model
from wavo.hub.speaker_model import open_speaker_model
from wavo.languages import LanguageChoice, checked_languages
from wavo.speech.transcriber import OpenFile, Transcriber


class _Family(Transcriber):
    _kind: ClassVar[Kind]

    @classmethod
    def load(
        cls,
        path_or_name: str | os.PathLike[str] | None = None,
        device: Device = "auto",
        *,
        language: str | Sequence[str] | None = None,
        threads: int | None = None,
    ) -> Self:
        """As `wavo.load`, for this family."""
        threads = checked_threads(threads)
        languages = checked_languages(language)
        return cls(open_speech_model(path_or_name, languages, cls._kind), device, languages, threads)


class Moonshine(_Family):
    """Moonshine tiny or base, or a streaming Moonshine."""

    _kind = "moonshine"


class Whisper(_Family):
    """Whisper of any size, or a fine-tune of one."""

    _kind = "whisper"


def load(
    model: str | os.PathLike[str] | None = None,
    device: Device = "auto",
    *,
    language: str | Sequence[str] | None = None,
    threads: int | None = None,
) -> Transcriber:
    """Loads a speech model: a GGUF file, a name, or a checkpoint folder. With none: the default for `language`.

    With neither, Moonshine reads English, and a Whisper is loaded when other speech first comes.
    `threads` is for the CPU; by default it is what the process may use.
    """
    threads = checked_threads(threads)
    languages = checked_languages(language)
    multilingual = open_multilingual if is_default(model, languages) else None
    return transcriber_of(open_speech_model(model, languages), languages, multilingual, device, threads)


def transcriber_of(
    file: ModelFile,
    languages: LanguageChoice,
    multilingual: OpenFile | None,
    device: Device,
    threads: int | None,
    speakers: OpenFile = open_speaker_model,
) -> Transcriber:
    """Loads a model from a file that is open already, perhaps on another machine."""
    family = {"whisper": Whisper, "parakeet": Transcriber}.get(file.architecture, Moonshine)
    return family(file, device, languages, threads, multilingual, speakers)
