"""The served models: choosing one for a request, warming it up, and recovering it when its GPU has failed."""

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
_WHISPER_AFFIXES = re.compile(r"^(faster-|ggml-)?(whisper-)?|(-ct2|-int8|-mlx|\.bin)$")
_FAMILIES: dict[type, str] = {wavo.Moonshine: "moonshine", wavo.Whisper: "whisper"}
_UNSPECIFIED = ("auto", "und")  # what a client may send in place of a language; "und" is ISO 639 for undetermined
_RELOAD_PAUSE_SECONDS = 5
_LONGEST_WAIT_SECONDS = 30  # for a model that is recovering
_WARM_UP_CHUNKS = 48  # enough for a GPU to use its kernels for large batches

_log = logging.getLogger("wavo")


class Served:
    """One served model, which is reloaded if its device fails."""

    def __init__(self, load: Callable[[], wavo.Transcriber]) -> None:
        self._load = load
        self._model = self._load_and_warm_up()
        self.id = self._model.name
        self.language = self._model.language
        self.languages = self._model.languages  # the English name of each, by its code
        self.tasks = self._model.tasks
        self.family = _FAMILIES.get(type(self._model), "parakeet")
        self.hands_over = self.family == "moonshine" and "translate" in self.tasks  # to whisper-base
        self._recovery: asyncio.Task[None] | None = None  # set from a failure of the device until the model works again

    @property
    def is_ready(self) -> bool:
        return not self._recovery

    def supports_any(self, languages: Sequence[str]) -> bool:
        """Whether the model knows any of these languages. A model that states no language accepts them all."""
        return not self.languages or _is_unspecified(languages) or bool(self._known(languages))

    def fitness(self, languages: Sequence[str], task: str) -> tuple[bool, ...]:
        """A sort key: whether it has the task, knows any of the languages, and knows all ("auto" needs several)."""
        codes = _codes(languages) or {"auto"}  # as at OpenAI, no language means that it is to be detected
        knows_all = all(len(self.languages) > 1 if code in _UNSPECIFIED else code in self.languages for code in codes)
        return task in self.tasks, self.supports_any(languages), knows_all

    def keywords(
        self, keyterms: Sequence[str], languages: Sequence[str] = (), prompt: str = "", task: str = "transcribe"
    ) -> dict[str, Any]:
        """The keyword arguments for `transcribe` or `stream`. A prompt is only a hint, so only Whisper gets it."""
        if task not in self.tasks:
            raise RefusalError(400, f"{self.id} cannot translate; serve whisper-base", code="unsupported_parameter")
        if not self.supports_any(languages):
            message = f"{self.id} transcribes only the language {self.language!r}, not {quoted(languages[0])}"
            if len(self.languages) > 1:
                is_code = re.fullmatch("[a-z]{2,3}", wavo.language_code(languages[0])) and "," not in languages[0]
                advice = f"it has {len(self.languages)}" if is_code else 'give one code to a field, such as "de"'
                message = f"{self.id} knows no language {quoted(languages[0])}; {advice}"
            raise RefusalError(400, message, param="language", code="unsupported_language")
        language = None if _is_unspecified(languages) else ",".join(self._known(languages)) or None
        prompt = prompt if self.family == "whisper" else ""
        return {"keyterms": keyterms, "language": language, "prompt": prompt, "task": task}

    def first_language(self, languages: Sequence[str]) -> str:
        """The code to tell a client before any speech has been read."""
        return next(map(wavo.language_code, self._known(languages)), self.language)

    async def model(self) -> wavo.Transcriber:
        if self._recovery:
            await asyncio.wait([self._recovery], timeout=_LONGEST_WAIT_SECONDS)
        if self._recovery:
            raise self._unavailable()
        return self._model

    @contextlib.contextmanager
    def using(self, model: wavo.Transcriber) -> Iterator[None]:
        """Turns the model's errors into refusals, and starts a recovery if its device has failed."""
        try:
            yield
        except wavo.AudioError as error:  # its message begins with the file's name, which is left out
            raise RefusalError(400, str(error).partition(": ")[2], param="file", code="invalid_audio") from None
        except wavo.WavoError as error:
            if self._recovery or model is not self._model:  # another request has already met this failure
                raise self._unavailable() from None
            if isinstance(error, wavo.UsageError):
                raise RefusalError(400, str(error)) from None
            _log.error("%s: %s", self.id, error)
            if not isinstance(error, wavo.DeviceError):
                raise RefusalError(500, str(error)) from None
            self._recovery = asyncio.create_task(self._recover())
            raise self._unavailable() from None

    def close(self) -> None:
        self._model.close()

    def _known(self, languages: Sequence[str]) -> list[str]:
        """Those that the model knows, as they were given: a region such as Taiwan's may choose a script."""
        # A tag such as "de-CH,xx" has a known code, but `transcribe` would split it at the comma into two languages.
        return [tag for tag in dict.fromkeys(languages) if "," not in tag and wavo.language_code(tag) in self.languages]

    def _unavailable(self) -> RefusalError:
        return RefusalError(503, f"the device of {self.id} has failed; try again shortly", code="device_failed")

    async def _recover(self) -> None:
        """Reloads the model, unless it still runs: a device that was only short of memory may be serving others."""
        try:
            await asyncio.to_thread(_warm_up, self._model)
        except wavo.WavoError:
            await asyncio.to_thread(self._model.close)
            while not await self._try_reload():
                await asyncio.sleep(_RELOAD_PAUSE_SECONDS)
        _log.warning("%s is ready again", self.id)
        self._recovery = None

    async def _try_reload(self) -> bool:
        try:
            self._model = await asyncio.to_thread(self._load_and_warm_up)
        except wavo.WavoError as error:
            _log.error("%s; trying again", error)
            return False
        return True

    def _load_and_warm_up(self) -> wavo.Transcriber:
        with contextlib.ExitStack() as on_failure:
            model = on_failure.enter_context(self._load())
            _warm_up(model)
            on_failure.pop_all()
        return model


def _codes(languages: Sequence[str]) -> set[str]:
    return set(map(wavo.language_code, languages)) - {""}


def _is_unspecified(languages: Sequence[str]) -> bool:
    codes = _codes(languages)
    return not codes or not codes.isdisjoint(_UNSPECIFIED)


def find(models: Sequence[Served], name: object, languages: Sequence[str] = (), task: str = "transcribe") -> Served:
    """The served model whose id is `name`. For no name, or an OpenAI model's, it is the first that suits best."""
    if found := next((served for served in models if served.id == name), None):
        return found
    if found := next((served for served in models if served.id.partition("-")[0] == name), None):  # as in "parakeet"
        return found
    whispers = {_whisper_size("whisper-base"): served for served in models if served.hands_over}
    whispers |= {_whisper_size(served.id): served for served in models if served.family == "whisper"}
    if found := whispers.get(_whisper_size(str(name))):
        return found
    if is_generic(name):
        return max(models, key=lambda served: served.fitness(languages, task))
    message = f"there is no model {quoted(name)} here; there is {', '.join(served.id for served in models)}"
    raise RefusalError(404, message, param="model", code="model_not_found")


def is_generic(name: object) -> bool:
    """Whether a client's name for a model leaves the choice to the server."""
    return not name or bool(_OPENAI_NAMES.fullmatch(str(name)))


def _whisper_size(name: str) -> str:
    """What is common to one Whisper's names, such as "base" and "Systran/faster-whisper-base"."""
    size = _WHISPER_AFFIXES.sub("", name.lower().rpartition("/")[2])
    return {"turbo": "large-v3-turbo", "large": "large-v3"}.get(size, size)


def _warm_up(model: wavo.Transcriber) -> None:
    """Runs a model in each way that a client can, so that no client has to wait for kernels to compile."""
    sample = resources.files("wavo.assets") / "sample.wav"
    with sample.open("rb") as file:
        speech, rate = soundfile.read(file, dtype="float32", frames=16000)  # one second
    if isinstance(model, wavo.Moonshine) and len(model.languages) > 1:
        with contextlib.suppress(wavo.ModelError):  # it has been logged, and the load is never tried again
            model.transcribe(speech, sample_rate=rate, language="auto")  # loads the Whisper for other languages
    for keyterms in ([], ["wavo"]):
        model.transcribe(speech, sample_rate=rate, keyterms=keyterms)
        stream = model.stream(sample_rate=24000, keyterms=keyterms)  # the Realtime API's rate, so it is resampled
        stream.feed(speech)
        model.transcribe(speech, sample_rate=rate, keyterms=keyterms)  # with a stream open, this is encoded in parts
        stream.feed(np.pad(speech, (2 * rate, 0)))  # after 2 s of silence, a second phrase, prompted by the first
        stream.finish()
    if model.device != "cpu":
        for beam_size in (1, None):  # greedy, and the default
            clips = [speech[-rate // 10 :]] * _WARM_UP_CHUNKS  # a tenth of a second each
            model.transcribe_many(clips, sample_rate=rate, vad=False, beam_size=beam_size)
