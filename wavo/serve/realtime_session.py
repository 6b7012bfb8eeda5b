"""The settings of a Realtime session: reading a client's changes, and describing the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from wavo.serve import models
from wavo.serve.live import Encoding
from wavo.serve.models import Served
from wavo.serve.refusal import Fields

_FORMATS = {
    "audio/pcm": Encoding("PCM_16", 24000),
    "audio/pcmu": Encoding("ULAW", 8000),
    "audio/pcma": Encoding("ALAW", 8000),
}
_SILENCE_MS, _SHORTEST_SILENCE_MS, _LONGEST_SILENCE_MS = 500, 100, 10_000


@dataclass(frozen=True)
class Session:
    served: Served
    encoding: Encoding = _FORMATS["audio/pcm"]
    keyterms: tuple[str, ...] = ()
    languages: tuple[str, ...] = ()
    prompt: str = ""
    silence_ms: int | None = _SILENCE_MS  # that ends a turn; with none, the client commits

    @property
    def keywords(self) -> dict[str, Any]:
        return self.served.keywords(self.keyterms, self.languages, self.prompt)

    def updated(self, changes: Fields, loaded: Sequence[Served]) -> "Session":
        """What is not mentioned stays."""
        if changes.get("type", "transcription") != "transcription":
            raise changes.refusal("type", "must be 'transcription'")
        audio = changes.within("audio").within("input")
        session = self._with_transcription(audio.within("transcription"), loaded)
        if audio.values.get("format") is not None:
            session = replace(session, encoding=_encoding(audio.within("format")))
        if "turn_detection" in audio.values:
            is_off = audio.values["turn_detection"] is None
            session = replace(session, silence_ms=None if is_off else _silence_ms(audio.within("turn_detection")))
        return session

    def described(self) -> dict[str, Any]:
        kind = next(name for name, each in _FORMATS.items() if each.subtype == self.encoding.subtype)
        detection = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 550}
        language = self.keywords["language"] or self.served.language
        audio = {
            "format": {"type": kind} | ({"rate": self.encoding.rate} if kind == "audio/pcm" else {}),
            "transcription": {"model": self.served.id, "language": language, "keywords": self.keyterms},
            "turn_detection": detection | {"silence_duration_ms": self.silence_ms} if self.silence_ms else None,
            "noise_reduction": None,
        }
        return {"object": "realtime.transcription_session", "type": "transcription", "audio": {"input": audio}}

    def _with_transcription(self, wanted: Fields, loaded: Sequence[Served]) -> "Session":
        languages = self.languages
        if wanted.values.keys() & {"language", "languages"}:
            languages = tuple(filter(None, [wanted.get("language", ""), *wanted.texts("languages")]))
        served = models.find(
            loaded if "model" in wanted.values else [self.served, *loaded], wanted.get("model", ""), languages
        )
        keyterms = tuple(wanted.texts("keywords")) if "keywords" in wanted.values else self.keyterms
        served.keywords(keyterms, languages)  # refuses a language that it lacks
        return replace(
            self, served=served, keyterms=keyterms, languages=languages, prompt=wanted.get("prompt", self.prompt)
        )


def _encoding(wanted: Fields) -> Encoding:
    if not (encoding := _FORMATS.get(wanted.get("type", "audio/pcm"))):
        raise wanted.refusal("type", f"must be one of {', '.join(_FORMATS)}")
    return replace(encoding, rate=wanted.whole_number("rate", encoding.rate, 8000, 96000))


def _silence_ms(wanted: Fields) -> int:
    if wanted.get("type", "server_vad") not in ("server_vad", "semantic_vad"):
        raise wanted.refusal("type", "must be server_vad or semantic_vad")
    return max(wanted.whole_number("silence_duration_ms", _SILENCE_MS, 0, _LONGEST_SILENCE_MS), _SHORTEST_SILENCE_MS)
