"""The public class of each family of speech models, and the function that picks among them."""

import os
from typing import Self

from wavo.files.model_file import ModelFile
from wavo.files.resolve import open_speech_model
from wavo.runtime.loaded_model import checked_threads
from wavo.speech.transcriber import Transcriber


class Moonshine(Transcriber):
    """Moonshine tiny or base, or a streaming Moonshine."""

    @classmethod
    def load(
        cls,
        path_or_name: str | os.PathLike[str] | None = None,
        device: str | int = "auto",
        *,
        language: str | None = None,
        threads: int | None = None,
    ) -> Self:
        """As `wavo.load`, for this family."""
        threads = checked_threads(threads)
        language = language.lower() if isinstance(language, str) else language
        return cls(open_speech_model(path_or_name, language), device, language, threads)


def load(
    model: str | os.PathLike[str] | None = None,
    device: str | int = "auto",
    *,
    language: str | None = None,
    threads: int | None = None,
) -> Transcriber:
    """Loads a speech model: a GGUF file, a name, or a checkpoint folder. With none: the default for `language`.

    `threads` is for the CPU; by default it is what the process may use.
    """
    return Moonshine.load(model, device, language=language, threads=threads)


def transcriber_of(file: ModelFile, language: str | None, device: str | int, threads: int | None) -> Transcriber:
    """For a file that is open already, perhaps on another machine."""
    return Moonshine(file, device, language, threads)
