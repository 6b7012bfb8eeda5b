"""The loaded models: which one a client means, and bringing one back when its GPU has failed."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

import numpy as np
import soundfile

import wavo
from wavo.serve.refusal import RefusalError, quoted

_OPENAI_NAMES = re.compile(
    r"whisper-1|gpt-realtime-whisper|gpt(-live|-4o|-4o-mini)?-transcribe(-diarize)?(-\d{4}-\d\d-\d\d)?"
)
_OPEN = ("auto", "und")  # in place of a language
_RELOAD_PAUSE_SECONDS = 5
_LONGEST_WAIT_SECONDS = 30  # for a model that is coming back

_log = logging.getLogger("wavo")


class Served:
    """One model, which is loaded anew if it must be."""

    def __init__(self, load: Callable[[], wavo.Transcriber]) -> None:
        self._load = load
        self._model = self._loaded()
        self.id = self._model.name
        self.language = self._model.language
        self.languages = self._model.languages
        self.tasks = self._model.tasks
        self.is_whisper = isinstance(self._model, wavo.Whisper)
        self._revival: asyncio.Task[None] | None = None

    @property
    def is_ready(self) -> bool:
        return not self._revival

    def speaks(self, languages: Sequence[str]) -> bool:
        """Any of those that may be spoken. A model that states no language is taken at the client's word."""
        named = {_primary(language) for language in languages} or {"auto"}
        return not self.languages or bool(named & {*_OPEN, ""} or self._codes(languages))

    def fitness(self, languages: Sequence[str], task: str) -> tuple[bool, ...]:
        """Of those that are able, one that knows all of the languages, or can detect one if asked to, is best."""
        named = set(map(_primary, languages)) - {""}
        knows_all = all(len(self.languages) > 1 if each in _OPEN else self._codes([each]) for each in named)
        return task in self.tasks, self.speaks(languages), knows_all

    def keywords(
        self, keyterms: Sequence[str], languages: Sequence[str] = (), prompt: str = "", task: str = "transcribe"
    ) -> dict[str, Any]:
        """For the model's methods. Among several languages it detects; a prompt is a hint, which it may do without."""
        if task not in self.tasks:
            raise RefusalError(400, f"{self.id} cannot translate; serve whisper-base", code="unsupported_parameter")
        if not self.speaks(languages):
            known = f"only the language {self.language!r}" if len(self.languages) == 1 else "many languages"
            message = f"{self.id} transcribes {known}, not {quoted(languages[0])}"
            raise RefusalError(400, message, param="language", code="unsupported_language")
        language = codes.pop() if len(codes := self._codes(languages)) == 1 else None
        return {"keyterms": keyterms, "language": language, "prompt": prompt if self.is_whisper else "", "task": task}

    async def model(self) -> wavo.Transcriber:
        if self._revival:
            await asyncio.wait([self._revival], timeout=_LONGEST_WAIT_SECONDS)
        if self._revival:
            raise self._unavailable()
        return self._model

    @contextlib.contextmanager
    def using(self, model: wavo.Transcriber) -> Iterator[None]:
        """Turns the model's errors into refusals."""
        try:
            yield
        except wavo.AudioError as error:
            raise RefusalError(400, str(error).partition(": ")[2], param="file", code="invalid_audio") from None
        except wavo.WavoError as error:
            if self._revival or model is not self._model:
                raise self._unavailable() from None
            if isinstance(error, wavo.UsageError):
                raise RefusalError(400, str(error)) from None
            _log.error("%s: %s", self.id, error)
            if not isinstance(error, wavo.DeviceError):
                raise RefusalError(500, str(error)) from None
            self._revival = asyncio.create_task(self._revive())
            raise self._unavailable() from None

    def close(self) -> None:
        self._model.close()

    def _codes(self, languages: Sequence[str]) -> set[str]:
        named = set(map(_primary, languages))
        return {code for code, name in self.languages.items() if named & {code, name}}

    def _unavailable(self) -> RefusalError:
        return RefusalError(503, f"the device of {self.id} has failed; try again shortly", code="device_failed")

    async def _revive(self) -> None:
        """A device that was only short of memory still works, and others' requests are running on it."""
        try:
            await asyncio.to_thread(warm_up, self._model)
        except wavo.WavoError:
            await asyncio.to_thread(self._model.close)
            while not await self._has_reloaded():
                await asyncio.sleep(_RELOAD_PAUSE_SECONDS)
        _log.warning("%s is ready again", self.id)
        self._revival = None

    async def _has_reloaded(self) -> bool:
        try:
            self._model = await asyncio.to_thread(self._loaded)
        except wavo.WavoError as error:
            _log.error("%s; trying again", error)
            return False
        return True

    def _loaded(self) -> wavo.Transcriber:
        with contextlib.ExitStack() as unless_it_works:
            model = unless_it_works.enter_context(self._load())
            warm_up(model)
            unless_it_works.pop_all()
        return model


def _primary(language: str) -> str:
    """Of such as "en", "en-GB" or "English"."""
    return re.split("[-_]", language.strip().lower())[0]


def find(models: Sequence[Served], name: object, languages: Sequence[str] = (), task: str = "transcribe") -> Served:
    """A client's word only ever chooses among these. If it names none of them, it gets the first of the fittest."""
    if found := next((served for served in models if served.id == name), None):
        return found
    if not name or _OPENAI_NAMES.fullmatch(str(name)):
        return max(models, key=lambda served: served.fitness(languages, task))
    message = f"there is no model {quoted(name)} here; there is {', '.join(served.id for served in models)}"
    raise RefusalError(404, message, param="model", code="model_not_found")


# Runs a model in each way that a client can, so that none has to wait for a compiler.

_CHUNKS_AT_ONCE = 48  # a GPU has other kernels for so many beams


def warm_up(model: wavo.Transcriber) -> None:
    sample = resources.files("wavo.assets") / "sample.wav"
    with sample.open("rb") as file:
        speech, rate = soundfile.read(file, dtype="float32", frames=16000)
    for keyterms in ([], ["wavo"]):
        model.transcribe(speech, sample_rate=rate, keyterms=keyterms)
        stream = model.stream(sample_rate=24000, keyterms=keyterms)
        stream.feed(speech)
        model.transcribe(speech, sample_rate=rate, keyterms=keyterms)  # beside a stream, it is encoded in parts
        stream.feed(np.pad(speech, (2 * rate, 0)))  # a second phrase has the first as its prompt
        stream.finish()
    if model.device != "cpu":
        for beam_size in (1, None):
            scraps = [speech[-rate // 10 :]] * _CHUNKS_AT_ONCE
            model.transcribe_many(scraps, sample_rate=rate, vad=False, beam_size=beam_size)
