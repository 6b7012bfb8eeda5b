"""The settings of a Realtime session: reading a client's changes, and describing the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from wavo.serve import models
from wavo.serve.live import Encoding
from wavo.serve.models import Served

_FORMATS = {
    "audio/pcm": Encoding("PCM_16", 24000),
    "audio/pcmu": Encoding("ULAW", 8000),
    "audio/pcma": Encoding("ALAW", 8000),
}
_WITHOUT_DETECTION = "gpt-live-transcribe"  # at OpenAI, this model leaves the end of each turn to the client
_SILENCE_MS = 500  # by default, the silence that ends a turn of speech
_SHORTEST_SILENCE_MS = 100  # the shortest `pause` that a stream accepts


class _Format(Struct, forbid_unknown_fields=True):  # a field that was passed over could make noise of the audio
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] | None = None
    rate: Annotated[int, Meta(ge=8000, le=96000)] | None = None


_BETA_FORMATS = {"pcm16": _Format("audio/pcm"), "g711_ulaw": _Format("audio/pcmu"), "g711_alaw": _Format("audio/pcma")}


class _Transcription(Struct):
    model: str | UnsetType | None = UNSET
    language: str | UnsetType | None = UNSET
    languages: list[str] | UnsetType | None = UNSET
    keywords: list[str] | UnsetType | None = UNSET  # OpenAI's name for key terms
    prompt: str | UnsetType | None = UNSET


class _TurnDetection(Struct):
    type: Literal["server_vad", "semantic_vad"] | None = None
    silence_duration_ms: Annotated[int, Meta(ge=0, le=10_000)] | None = None


class _Input(Struct, forbid_unknown_fields=True):
    noise_reduction: Any = None  # wavo has none, and `session.updated` says so
    format: _Format | None = None
    transcription: _Transcription | None = None
    turn_detection: _TurnDetection | UnsetType | None = UNSET


class _Audio(Struct):
    input: _Input | None = None


class SessionChanges(Struct):
    """A client's `session.update`. A field that is left out keeps its value. Null clears only those with UNSET."""

    type: Literal["transcription"] | None = None
    audio: _Audio | None = None
    # The beta's flat names for the same. Where both are given, those under `audio` win.
    input_audio_format: Literal["pcm16", "g711_ulaw", "g711_alaw"] | None = None
    input_audio_transcription: _Transcription | None = None
    turn_detection: _TurnDetection | UnsetType | None = UNSET

    @property
    def input(self) -> _Input:
        nested = (self.audio and self.audio.input) or _Input()
        return _Input(
            format=nested.format or _BETA_FORMATS.get(self.input_audio_format or ""),
            transcription=nested.transcription or self.input_audio_transcription,
            turn_detection=self.turn_detection if nested.turn_detection is UNSET else nested.turn_detection,
        )


@dataclass(frozen=True)
class Session:
    served: Served
    encoding: Encoding = _FORMATS["audio/pcm"]
    keyterms: tuple[str, ...] = ()
    languages: tuple[str, ...] = ()
    prompt: str = ""
    silence_ms: int | None = _SILENCE_MS  # the silence that ends a turn; None if the client marks each end itself
    is_model_named: bool = False  # if not, each change of language may choose another

    @classmethod
    def opened(cls, model: str | None, loaded: Sequence[Served]) -> "Session":
        return cls(loaded[0]).updated(SessionChanges(input_audio_transcription=_Transcription(model=model)), loaded)

    @property
    def keywords(self) -> dict[str, Any]:  # the keyword arguments of `Transcriber.stream`
        return self.served.keywords(self.keyterms, self.languages, self.prompt)

    def updated(self, changes: SessionChanges, loaded: Sequence[Served]) -> "Session":
        audio = changes.input
        session = self._with_transcription(audio.transcription or _Transcription(), loaded)
        if audio.format:
            encoding = _FORMATS[audio.format.type or "audio/pcm"]
            session = replace(session, encoding=replace(encoding, rate=audio.format.rate or encoding.rate))
        if audio.turn_detection is not UNSET:
            session = replace(session, silence_ms=_silence_ms(audio.turn_detection) if audio.turn_detection else None)
        return session

    def described(self) -> dict[str, Any]:
        kind = next(name for name, each in _FORMATS.items() if each.subtype == self.encoding.subtype)
        # Fixed values: the VAD's threshold for speech, and the audio that a stream keeps before it.
        detection = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 550}
        is_detected = len(self.served.languages) > 1 and not self.keywords["language"]
        language = None if is_detected else self.served.first_language(self.languages)
        audio = {
            "format": {"type": kind} | ({"rate": self.encoding.rate} if kind == "audio/pcm" else {}),
            "transcription": {"model": self.served.id, "language": language, "keywords": self.keyterms},
            "turn_detection": detection | {"silence_duration_ms": self.silence_ms} if self.silence_ms else None,
            "noise_reduction": None,
        }
        return {"object": "realtime.transcription_session", "type": "transcription", "audio": {"input": audio}}

    def _with_transcription(self, wanted: _Transcription, loaded: Sequence[Served]) -> "Session":
        languages = self.languages
        if wanted.language is not UNSET or wanted.languages is not UNSET:
            named = [wanted.language or "", *(wanted.languages or ())]
            languages = tuple(filter(None, named))
        is_model_named = self.is_model_named if wanted.model is UNSET else not models.is_generic(wanted.model)
        keeps_model = wanted.model is UNSET and is_model_named and self.served.supports_any(languages)
        served = self.served if keeps_model else models.find(loaded, wanted.model or "", languages)
        keyterms = self.keyterms if wanted.keywords is UNSET else tuple(wanted.keywords or ())
        served.keywords(keyterms, languages)  # only to raise if the model lacks the language
        return replace(
            self,
            served=served,
            is_model_named=is_model_named,
            keyterms=keyterms,
            languages=languages,
            prompt=self.prompt if wanted.prompt is UNSET else wanted.prompt or "",
            silence_ms=None if (wanted.model or "").startswith(_WITHOUT_DETECTION) else self.silence_ms,
        )


def _silence_ms(wanted: _TurnDetection) -> int:
    return _SILENCE_MS if wanted.silence_duration_ms is None else max(wanted.silence_duration_ms, _SHORTEST_SILENCE_MS)
