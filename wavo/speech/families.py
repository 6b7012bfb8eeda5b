"""The public class of each family of speech models, and the function that picks among them."""

import os
from typing import ClassVar, Self

from wavo.backends import Device
from wavo.engine.loaded_model import checked_threads
from wavo.files.catalog import Kind
from wavo.files.model_file import ModelFile
from wavo.files.speech_choice import open_speech_model
from wavo.languages import checked_language
from wavo.speech.transcriber import Transcriber


class _Family(Transcriber):
    _kind: ClassVar[Kind]

    @classmethod
    def load(
        cls,
        path_or_name: str | os.PathLike[str] | None = None,
        device: Device = "auto",
        *,
        language: str | None = None,
        threads: int | None = None,
    ) -> Self:
        """As `wavo.load`, for this family."""
        threads, language = checked_threads(threads), checked_language(language)
        return cls(open_speech_model(path_or_name, language, cls._kind), device, language, threads)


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
    language: str | None = None,
    threads: int | None = None,
) -> Transcriber:
    """Loads a speech model: a GGUF file, a name, or a checkpoint folder. With none: the default for `language`.

    `threads` is for the CPU; by default it is what the process may use.
    """
    threads, language = checked_threads(threads), checked_language(language)
    return transcriber_of(open_speech_model(model, language), language, device, threads)


def transcriber_of(file: ModelFile, language: str | None, device: Device, threads: int | None) -> Transcriber:
    """For a file that is open already, perhaps on another machine."""
    return (Whisper if file.architecture == "whisper" else Moonshine)(file, device, language, threads)
