"""The options of a transcription: as callers give them, checked, and fitted to the model. See `Transcriber`."""

import hashlib
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from wavo.arguments import real_number, seconds, whole_number
from wavo.audio.samples import SAMPLE_RATE, checked_channel, checked_rate
from wavo.audio.tracks import checked_track
from wavo.errors import UsageError, warn
from wavo.formats.language import is_code
from wavo.graph.search import MAX_BEAMS
from wavo.hub.catalog import CATALOG, DEFAULT_WHISPER
from wavo.languages import AUTO, ENGLISH, LanguageChoice, checked_languages, language_refusal
from wavo.models.speech import SpeechModel
from wavo.tokens.tokenizer import Tokenizer

_DEFAULT_BEAMS = 4
_DEFAULT_BOOST = 1.5  # added to the logit of a key term's first token; its later tokens get more
_MOST_BOOST = 10.0
_MOST_SPEAKERS = 100
_MOST_TERMS = 50_000
_LONGEST_TERM = 100  # characters
_MOST_TERM_BYTES = 1_000_000  # of all terms together, in UTF-8; their bias takes up to a hundred times as much
_LONGEST_TOKEN = 32  # characters, with rare exceptions; it bounds how much of a long prompt is worth tokenizing
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # seconds
_INVISIBLE = str.maketrans("", "", "\xad\u200b\u200e\u200f\u2060\ufeff")  # invisible characters in pasted text


class DecodingKeywords(TypedDict, total=False):
    beam_size: int | None
    keyterms: Iterable[str] | None
    keyterm_boost: float | None
    language: str | Sequence[str] | None
    task: Literal["transcribe", "translate"]
    prompt: str | None


@dataclass(frozen=True)
class Decoding:
    """What the model is asked for, and how its tokens are searched for, in a recording or a stream."""

    beam_size: int  # 1 is greedy
    keyterms: tuple[str, ...]
    keyterm_boost: float
    languages: LanguageChoice  # that may be spoken
    translates: bool
    prompt: str

    def written(self, spoken: str) -> str:
        """The language of the text."""
        return ENGLISH if self.translates else spoken


def _checked_decoding(given: DecodingKeywords, prefers_greedy: bool) -> Decoding:
    terms = _checked_terms(given.get("keyterms"))
    beam_size = given.get("beam_size")
    boost = given.get("keyterm_boost")
    # Key terms always want beam search, which can go back on a term that it began in error.
    default_beams = 1 if prefers_greedy and not terms else _DEFAULT_BEAMS
    task = given.get("task", "transcribe")
    prompt = given.get("prompt")
    if task not in ("transcribe", "translate"):
        raise UsageError(f'task must be "transcribe" or "translate", not {task!r:.40}')
    if not isinstance(prompt, str | None) or re.search("[\ud800-\udfff]", prompt or ""):  # lone surrogates
        raise UsageError(f"the prompt must be text, not {prompt!r:.40}")
    return Decoding(
        beam_size=default_beams if beam_size is None else whole_number("beam_size", beam_size, 1, MAX_BEAMS),
        keyterms=terms,
        keyterm_boost=_DEFAULT_BOOST if boost is None else real_number("keyterm_boost", boost, 0, _MOST_BOOST),
        languages=checked_languages(given.get("language")),
        translates=task == "translate",
        prompt=_plain(prompt or ""),
    )


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.translate(_INVISIBLE).split()))


def _checked_terms(terms: Iterable[str] | None) -> tuple[str, ...]:
    """Returns the terms without stray spaces or repeats, and without those that have no letter or digit."""
    if terms is None:
        return ()
    if isinstance(terms, str | bytes | Mapping) or not isinstance(terms, Iterable):
        raise UsageError(
            f'keyterms must be a list of words or phrases, such as ["APAC", "New York"], not {terms!r:.40}'
        )
    kept: dict[str, None] = {}  # an ordered set
    size = 0
    for count, term in enumerate(terms, 1):
        if count > _MOST_TERMS:
            raise UsageError(f"there can be at most {_MOST_TERMS:,} key terms")
        if not isinstance(term, str):
            raise UsageError(f"a key term must be text, not {term!r:.40}")
        term = _plain(term)
        if len(term) > _LONGEST_TERM:
            raise UsageError(f"a key term can have at most {_LONGEST_TERM} characters, unlike {term[:40] + '...'!r}")
        # `isprintable` is only a quick first test: it also fails for characters that are allowed, such as joiners.
        if not term.isprintable() and any(unicodedata.category(letter) in ("Cc", "Cs") for letter in term):
            raise UsageError(f"a key term is not plain text: {term!r:.40}")  # it has controls or lone surrogates
        size += 0 if term in kept else len(term.encode())
        if size > _MOST_TERM_BYTES:
            raise UsageError(f"the key terms can have at most {_MOST_TERM_BYTES:,} bytes in all")
        kept[term] = None
    return tuple(term for term in kept if any(map(str.isalnum, term)))


class Keywords(DecodingKeywords, total=False):
    sample_rate: int
    channel: int | None
    split_channels: bool
    speakers: bool | int | None
    track: int | None
    start: float | str | None  # seconds, or "MM:SS"
    end: float | str | None
    vad: bool
    single_pass: bool
    word_timestamps: bool
    checkpoints: str | os.PathLike[str] | None


class LiveKeywords(DecodingKeywords, total=False):
    channel: int | None
    partials: bool
    pause: float | None


@dataclass(frozen=True, kw_only=True)
class Options:
    sample_rate: int
    channel: int | None
    split_channels: bool
    finds_speakers: bool  # by their voices
    speaker_count: int | None  # if it is known
    track: int | None
    start: float
    end: float
    vad: bool
    single_pass: bool
    word_timestamps: bool
    checkpoints: Path | None  # a folder that keeps the work on a long file until it is done
    decoding: Decoding

    def described(self) -> dict[str, Any]:
        """Those that change the text, for a transcript to name. After the first three, only those that were given."""
        decoding = self.decoding
        languages = decoding.languages.codes
        given = {
            "chinese_script": decoding.languages.chinese_script,
            "keyterms": _fingerprint(sorted(decoding.keyterms)),
            "keyterm_boost": decoding.keyterm_boost if decoding.keyterms else None,
            "prompt": _fingerprint(decoding.prompt.split()),
            "speakers": self.speaker_count or self.finds_speakers or None,
            "channel": self.channel,
            "split_channels": bool(self.split_channels) or None,
            "track": self.track,
            "start": self.start or None,
            "end": self.end if self.end < math.inf else None,
            "vad": None if self.vad else False,
            "single_pass": bool(self.single_pass) or None,
        }
        return {
            "language": AUTO if AUTO in languages or not languages else ",".join(languages),
            "task": "translate" if decoding.translates else "transcribe",
            "beam_size": decoding.beam_size,
            **{name: value for name, value in given.items() if value is not None},
        }


def _fingerprint(texts: Sequence[str]) -> str | None:
    """Stands for key terms or a prompt, which may hold names that the readers of a transcript are not meant to see."""
    digest = hashlib.sha256("\n".join(texts).encode()).hexdigest()
    return f"sha256:{digest[:16]}" if texts else None


@dataclass(frozen=True, kw_only=True)
class LiveOptions:
    channel: int | None
    partials: bool
    pause: float | None
    decoding: Decoding


def checked_options(given: Keywords) -> Options:
    _refuse_unknown(given.keys() - Keywords.__optional_keys__)
    start, end = given.get("start"), given.get("end")
    checkpoints = given.get("checkpoints")
    if not isinstance(checkpoints, str | os.PathLike | None):
        raise UsageError(f"checkpoints must be the path of a folder, not {checkpoints!r:.40}")
    speakers = given.get("speakers")
    speaker_count = None if isinstance(speakers, bool | None) else whole_number("speakers", speakers, 1, _MOST_SPEAKERS)
    options = Options(
        sample_rate=checked_rate(given.get("sample_rate", SAMPLE_RATE)),
        channel=checked_channel(given.get("channel")),
        split_channels=given.get("split_channels", False),
        finds_speakers=bool(speakers),
        speaker_count=speaker_count,
        track=checked_track(given.get("track")),
        start=0.0 if start is None else seconds("start", start),
        end=math.inf if end is None else seconds("end", end),
        vad=given.get("vad", True),
        single_pass=given.get("single_pass", False),
        word_timestamps=given.get("word_timestamps", False),
        checkpoints=None if checkpoints is None else Path(checkpoints),
        decoding=_checked_decoding(given, prefers_greedy=given.get("single_pass", False)),
    )
    if options.end <= options.start:
        raise UsageError(f"end must come after start, but they are {options.end:g} s and {options.start:g} s")
    if options.channel and options.split_channels:
        raise UsageError("channel picks one channel and split_channels reads them all; give only one of the two")
    if options.finds_speakers and options.split_channels:
        raise UsageError("speakers tells people apart by voice and split_channels by channel; give only one of the two")
    if options.finds_speakers and options.single_pass:
        raise UsageError("single_pass is the bare model, which cannot tell speakers apart")
    if options.single_pass and (options.decoding.beam_size > 1 or options.decoding.keyterms):
        raise UsageError("single_pass is the bare, greedy model, which takes neither a beam_size nor keyterms")
    return options


def checked_live_options(given: LiveKeywords) -> LiveOptions:
    _refuse_unknown(given.keys() - LiveKeywords.__optional_keys__)
    pause = given.get("pause")
    return LiveOptions(
        channel=checked_channel(given.get("channel")),
        partials=given.get("partials", True),
        pause=None if pause is None else real_number("pause", pause, _SHORTEST_PAUSE, _LONGEST_PAUSE),
        decoding=_checked_decoding(given, prefers_greedy=True),
    )


def _refuse_unknown(names: set[str]) -> None:
    if names:
        raise TypeError(f"unexpected keyword argument {min(names)!r}")


def fitted_languages(name: str, model: SpeechModel, choice: LanguageChoice, hands_over: bool) -> LanguageChoice:
    """The choice, or else the model's default. Refuses a language that the model lacks.

    If it `hands_over` what is not English to the multilingual model, it has that model's languages too.
    """
    if not choice.codes:
        default = (ENGLISH, AUTO) if hands_over else (AUTO,) if len(model.languages) > 1 else model.languages
        return LanguageChoice(default)
    known = CATALOG[DEFAULT_WHISPER].languages if hands_over else model.languages
    for code in choice.codes:
        # A model whose file states no languages is taken to know any one that the caller names, but cannot choose.
        is_known = (code in known or (code == AUTO and len(known) > 1)) if known else is_code(choice.only)
        if not is_known:
            raise language_refusal(DEFAULT_WHISPER if hands_over else name, known, code)
    return choice


def require_abilities(name: str, model: SpeechModel, decoding: Decoding) -> None:
    if decoding.translates and not model.can_translate:
        raise UsageError(f"{name} cannot translate; {DEFAULT_WHISPER} can, and whisper-small does it better")
    if decoding.prompt and not model.max_prompt_tokens:
        raise UsageError(f"{name} takes no prompt; give it key terms, or use a Whisper model")


def prompt_tokens_of(model: SpeechModel, tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The last tokens of the prompt, as many as fit. A prompt stands for earlier speech, so its end counts most."""
    most = model.max_prompt_tokens
    tokens = tokenizer.encode_word(prompt[-most * _LONGEST_TOKEN :]) if prompt else []
    if len(tokens) > most:
        warn(f"the prompt is too long, and only its last {most} tokens are used")
    return tokens[-most:]
