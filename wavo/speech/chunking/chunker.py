"""Cuts audio, as it comes, into chunks that the model decodes well, and drops what is surely not speech."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from wavo.audio.samples import NO_SAMPLES
from wavo.graph.weights import Floats
from wavo.models.silero import VAD_FRAME
from wavo.models.speech import SpeechModel
from wavo.speech.chunking.chunk import Chunk, stretches, vad_frames
from wavo.speech.chunking.vad import POSSIBLE, PROBABLE, VoiceDetector, decibels_of

_SHORT_PHRASE = vad_frames(1.0)  # VAD frames; less speech than this is taken for a word or two
_SPARE = 3  # a new buffer is this many times as long as its samples, so that they are seldom moved


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Where to cut. Lengths are in VAD frames."""

    block: int  # how many the VAD scores at once; it is fixed, so that the way audio arrives cannot change a result
    least_speech: int  # how many must be PROBABLE speech; fewer are a click or a cough
    gap: int  # a pause that ends a chunk
    gap_after_short: int  # the pause that ends a chunk of only a word or two, which decode badly alone
    lead: int  # kept before speech, since the VAD is late
    tail: int  # kept after speech, since the VAD misses soft endings
    rest: int  # a cut in unbroken speech leaves at least this much after it
    earliest_cut: float  # the best cut is looked for from this share of the longest allowed chunk onwards
    overlap: int  # the next chunk begins at the best pause between `overlap` and `overlap / 2` before a cut


# Context helps the model, so a recording keeps short pauses inside its chunks. Live, each phrase is wanted soon.
RECORDING = Rules(
    block=256,
    least_speech=2,
    gap=vad_frames(2.0),
    gap_after_short=vad_frames(2.0),
    lead=vad_frames(0.5),
    tail=vad_frames(0.5),
    rest=vad_frames(3.0),
    earliest_cut=0.7,
    overlap=vad_frames(3.0),
)
LIVE = Rules(
    block=1,
    least_speech=3,
    gap=vad_frames(0.32),
    gap_after_short=vad_frames(0.6),
    lead=vad_frames(0.55),
    tail=vad_frames(0.16),
    rest=vad_frames(1.25),
    earliest_cut=0.5,
    overlap=0,
)


def recording_rules(model: SpeechModel, overlaps: bool) -> Rules:
    pause, margin = vad_frames(model.longest_pause), vad_frames(model.margin)
    overlap = RECORDING.overlap if overlaps else 0
    return replace(RECORDING, gap=pause, gap_after_short=pause, lead=margin, tail=margin, overlap=overlap)


def live_rules(pause: float | None) -> Rules:
    if pause is None:
        return LIVE
    gap = vad_frames(pause)
    return replace(LIVE, gap=gap, gap_after_short=gap, tail=min(LIVE.tail, gap))


class _Speech(NamedTuple):
    """VAD frames [first, stop) of the held audio, with their margins."""

    first: int
    stop: int
    is_pausing: bool  # the pause after it is as long as `Rules.tail`, so it will change only if the speech goes on
    has_ended: bool  # the pause after it is long enough to end a chunk


class Chunker:
    """Cuts one channel: `add` audio, then take each `next_chunk`. A chunk is offered again until it is released.

    So an exception cannot lose a chunk. `offset` is the number of the recording's samples before the first one added.
    """

    def __init__(self, rules: Rules, longest_seconds: float, vad: bool = True, offset: int = 0) -> None:
        self._rules = rules
        self._longest = vad_frames(longest_seconds)
        self._detector = VoiceDetector() if vad else None
        self._buffer = NO_SAMPLES  # the held samples, then those that the VAD has yet to score, then room for more
        self._scored = self._filled = 0  # where the first two parts of the buffer end
        self._held = Chunk(offset, NO_SAMPLES, NO_SAMPLES, NO_SAMPLES)  # scored, but not yet released or dropped
        self._speech_cache: tuple[Floats, _Speech | None] = NO_SAMPLES, None  # VAD scores, and their first speech
        self._is_ended = False  # whether all the audio has been added

    @property
    def settled_seconds(self) -> float:
        """The time before which all audio has been released or dropped."""
        return self._held.start

    @property
    def scored_seconds(self) -> float:
        return self._held.end

    @property
    def phrase(self) -> Chunk | None:
        """The speech in progress, as far as it has come."""
        speech = self._first_speech()
        return speech and self._held.part(speech.first, speech.stop)

    @property
    def is_pausing(self) -> bool:
        """Whether `phrase` will be the next chunk unless the speaker goes on."""
        speech = self._first_speech()
        return bool(speech and speech.is_pausing)

    def add(self, samples: Floats) -> None:
        """Appends samples. Nothing in the buffer is ever overwritten, since chunks are views of it."""
        if self._filled + len(samples) > len(self._buffer):
            kept = self._buffer[self._scored - len(self._held.samples) : self._filled]
            self._buffer = np.empty(_SPARE * (len(kept) + len(samples)), np.float32)
            self._buffer[: len(kept)] = kept
            self._scored = len(self._held.samples)
            self._filled = len(kept)
        self._buffer[self._filled : self._filled + len(samples)] = samples
        self._filled += len(samples)

    def end(self) -> None:
        self._is_ended = True

    def next_chunk(self) -> Chunk | None:
        """The first chunk that no later audio could change, if there is one yet."""
        while not (chunk := self._settled_chunk()):
            if not self._score_block():
                return None
        return chunk

    def release(self, chunk: Chunk) -> None:  # drops the held audio up to the chunk's end, but for its overlap
        first = (chunk.offset - self._held.offset) // VAD_FRAME
        self._held = self._held.part(first + len(chunk.voice) - chunk.overlap)

    def _score_block(self) -> bool:
        size = self._rules.block * VAD_FRAME
        samples = self._buffer[self._scored : self._filled][:size]
        held = self._held
        if len(samples) < (1 if self._is_ended else size):
            return False
        without_vad = np.zeros(-(-len(samples) // VAD_FRAME), np.float32)
        voice = self._detector.probabilities(samples) if self._detector else without_vad
        self._held = Chunk(
            held.offset,
            self._buffer[self._scored - len(held.samples) : self._scored + len(samples)],
            np.concatenate([held.voice, voice]),
            np.concatenate([held.decibels, decibels_of(samples)]),
        )
        self._scored += len(samples)
        return True

    def _settled_chunk(self) -> Chunk | None:
        rules = self._rules
        speech = self._first_speech()
        if not speech:
            # Keeps what may yet begin a chunk: a sound that later speech could join, or the lead and the first VAD
            # frames of speech that is still too short to count.
            lookback = max(rules.gap_after_short, rules.lead + rules.least_speech - 1)
            if len(self._held.voice) > lookback:
                self._held = self._held.part(len(self._held.voice) - lookback)
            return None
        length = speech.stop - speech.first
        is_all_scored = self._is_ended and self._scored == self._filled
        if not (speech.has_ended or is_all_scored or length >= self._longest + rules.rest):
            return None
        audio = self._held.part(speech.first)
        return audio.part(0, length) if length <= self._longest else self._cut(audio, length)

    def _cut(self, audio: Chunk, length: int) -> Chunk:
        """The first chunk of speech that is too long for one."""
        rules = self._rules
        # The latest allowed cut. It comes earlier to leave `rest` after it, but stays past half of the longest chunk.
        latest = max(min(self._longest, length - rules.rest), self._longest // 2 + 1)
        cut = audio.quietest(int(latest * rules.earliest_cut), latest)
        most = min(rules.overlap, cut // 4)  # the longest overlap; most of a short chunk is still decoded only once
        overlap = cut - audio.quietest(cut - most, cut - most // 2) if most else 0
        return replace(audio.part(0, cut), overlap=overlap)

    def _first_speech(self) -> _Speech | None:
        """The first speech in the held audio. It is cached, since a stream asks several times for each VAD frame."""
        if self._speech_cache[0] is not self._held.voice:
            self._speech_cache = self._held.voice, self._find_speech()
        return self._speech_cache[1]

    def _find_speech(self) -> _Speech | None:
        rules = self._rules
        voice = self._held.voice
        if not self._detector:
            return _Speech(0, len(voice), is_pausing=False, has_ended=False) if len(voice) else None
        sounds = stretches(voice > POSSIBLE)  # each (start, stop)
        first, voiced = None, 0
        for index, (start, stop) in enumerate(sounds):
            first = start if first is None else first
            voiced += stop - start
            is_latest = index == len(sounds) - 1
            pause = (len(voice) if is_latest else sounds[index + 1][0]) - stop
            has_ended = pause >= (rules.gap_after_short if voiced < _SHORT_PHRASE else rules.gap)
            if not (has_ended or is_latest):
                continue
            if (voice[first:stop] > PROBABLE).sum() >= rules.least_speech:
                is_pausing = pause >= rules.tail
                return _Speech(max(first - rules.lead, 0), stop + min(rules.tail, pause), is_pausing, has_ended)
            first, voiced = None, 0
        return None
