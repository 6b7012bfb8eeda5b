"""How a recording or a stream is to be transcribed. `Transcriber` describes each option."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from wavo.arguments import real_number, seconds
from wavo.audio.samples import SAMPLE_RATE, checked_channel, checked_rate
from wavo.audio.tracks import checked_track
from wavo.errors import UsageError
from wavo.speech.decoding import Decoding, DecodingKeywords, checked_decoding

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0


class Keywords(DecodingKeywords, total=False):
    """As a caller gives them."""

    sample_rate: int
    channel: int | None
    split_channels: bool
    track: int | None
    start: float | str | None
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
    track: int | None
    start: float
    end: float
    vad: bool
    single_pass: bool
    word_timestamps: bool
    checkpoints: Path | None
    decoding: Decoding


@dataclass(frozen=True, kw_only=True)
class LiveOptions:
    channel: int | None
    partials: bool
    pause: float | None
    decoding: Decoding


def checked_options(given: Keywords) -> Options:
    _refuse_unknown(given.keys() - Keywords.__optional_keys__)
    start, end, checkpoints = given.get("start"), given.get("end"), given.get("checkpoints")
    if not isinstance(checkpoints, str | os.PathLike | None):
        raise UsageError(f"checkpoints must be the path of a folder, not {checkpoints!r:.40}")
    options = Options(
        sample_rate=checked_rate(given.get("sample_rate", SAMPLE_RATE)),
        channel=checked_channel(given.get("channel")),
        split_channels=given.get("split_channels", False),
        track=checked_track(given.get("track")),
        start=0.0 if start is None else seconds("start", start),
        end=math.inf if end is None else seconds("end", end),
        vad=given.get("vad", True),
        single_pass=given.get("single_pass", False),
        word_timestamps=given.get("word_timestamps", False),
        checkpoints=None if checkpoints is None else Path(checkpoints),
        decoding=checked_decoding(given, prefers_greedy=given.get("single_pass", False)),
    )
    if options.end <= options.start:
        raise UsageError(f"end must come after start, but they are {options.end:g} s and {options.start:g} s")
    if options.channel and options.split_channels:
        raise UsageError("channel picks one channel and split_channels reads them all; give only one of the two")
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
        decoding=checked_decoding(given, prefers_greedy=True),
    )


def _refuse_unknown(names: set[str]) -> None:
    if names:
        raise TypeError(f"unexpected keyword argument {min(names)!r}")
