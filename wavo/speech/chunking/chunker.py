"""Cuts audio, as it comes, into chunks that the model reads well, and drops what is surely not speech."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from wavo.audio.samples import NO_SAMPLES
from wavo.graph.weights import Floats
from wavo.models.silero import VAD_FRAME
from wavo.models.speech import SpeechModel
from wavo.speech.chunking.chunk import Chunk, decibels_of, stretches, vad_frames
from wavo.speech.chunking.vad import POSSIBLE, SURE, VoiceDetector

_SHORT_PHRASE = vad_frames(1.0)
_SPARE = 3  # the buffer is so many times as long as its samples, so that they are seldom moved


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Lengths are in the detector's VAD frames."""

    block: int  # judged at once: a fixed number, so that the way the audio arrives cannot change a result
    least_speech: int  # sure VAD frames; fewer are a click or a cough
    gap: int  # a pause that ends a chunk
    gap_after_short: int  # a word or two is read badly alone
    lead: int  # kept before speech, since the detector is late
    tail: int  # kept after speech, since the detector is deaf to soft endings
    rest: int  # a cut in unbroken speech leaves at least this much after it
    earliest_cut: float  # as a share of the latest
    overlap: int  # the next chunk begins again at the best pause between half of this and all of it before a cut


# Context helps the model, so a recording keeps short pauses inside its chunks. A listener wants each phrase soon.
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
    return replace(
        LIVE, gap=vad_frames(pause), gap_after_short=vad_frames(pause), tail=min(LIVE.tail, vad_frames(pause))
    )


class _Speech(NamedTuple):
    """VAD frames [first, stop) of the held audio, with their margins."""

    first: int
    stop: int
    is_pausing: bool  # its tail is whole, so it will change only if the speech goes on
    has_ended: bool


class Chunker:
    """`add` audio, and take each `next_chunk`. A chunk is offered again until it is released, so none can be lost."""

    def __init__(self, rules: Rules, longest_seconds: float, vad: bool = True, offset: int = 0) -> None:
        """`offset` is how many samples of the recording come before the first that it gets."""
        self._rules = rules
        self._longest = vad_frames(longest_seconds)
        self._detector = VoiceDetector() if vad else None
        self._buffer = NO_SAMPLES  # the samples that are held, then those not yet judged, then room for more
        self._judged = self._filled = 0  # places in it
        self._held = Chunk(offset, NO_SAMPLES, NO_SAMPLES, NO_SAMPLES)
        self._found: tuple[Floats, _Speech | None] = NO_SAMPLES, None  # the first speech in these verdicts
        self._is_ended = False

    @property
    def settled_seconds(self) -> float:
        """All before this time has been released or dropped."""
        return self._held.start

    @property
    def judged_seconds(self) -> float:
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
        """What is in the buffer is never overwritten, since chunks are views of it."""
        if self._filled + len(samples) > len(self._buffer):
            kept = self._buffer[self._judged - len(self._held.samples) : self._filled]
            self._buffer = np.empty(_SPARE * (len(kept) + len(samples)), np.float32)
            self._buffer[: len(kept)] = kept
            self._judged = len(self._held.samples)
            self._filled = len(kept)
        self._buffer[self._filled : self._filled + len(samples)] = samples
        self._filled += len(samples)

    def end(self) -> None:
        self._is_ended = True

    def next_chunk(self) -> Chunk | None:
        """The first chunk that no later audio could change, if there is one yet."""
        while not (chunk := self._settled_chunk()):
            if not self._judge_block():
                return None
        return chunk

    def release(self, chunk: Chunk) -> None:
        self._held = self._held.part((chunk.offset - self._held.offset) // VAD_FRAME + len(chunk.voice) - chunk.overlap)

    def _judge_block(self) -> bool:
        size = self._rules.block * VAD_FRAME
        samples = self._buffer[self._judged : self._filled][:size]
        held = self._held
        if len(samples) < (1 if self._is_ended else size):
            return False
        no_verdict = np.zeros(-(-len(samples) // VAD_FRAME), np.float32)
        voice = self._detector.probabilities(samples) if self._detector else no_verdict
        self._held = Chunk(
            held.offset,
            self._buffer[self._judged - len(held.samples) : self._judged + len(samples)],
            np.concatenate([held.voice, voice]),
            np.concatenate([held.decibels, decibels_of(samples)]),
        )
        self._judged += len(samples)
        return True

    def _settled_chunk(self) -> Chunk | None:
        rules = self._rules
        speech = self._first_speech()
        if not speech:
            lookback = max(rules.gap_after_short, rules.lead + rules.least_speech - 1)
            if len(self._held.voice) > lookback:
                self._held = self._held.part(len(self._held.voice) - lookback)
            return None
        length = speech.stop - speech.first
        is_all_judged = self._is_ended and self._judged == self._filled
        if not (speech.has_ended or is_all_judged or length >= self._longest + rules.rest):
            return None
        audio = self._held.part(speech.first)
        return audio.part(0, length) if length <= self._longest else self._cut(audio, length)

    def _cut(self, audio: Chunk, length: int) -> Chunk:
        """The first chunk of speech that is too long for one."""
        rules = self._rules
        latest = max(min(self._longest, length - rules.rest), self._longest // 2 + 1)
        cut = audio.quietest(int(latest * rules.earliest_cut), latest)
        most = min(rules.overlap, cut // 4)
        return replace(audio.part(0, cut), overlap=most and cut - audio.quietest(cut - most, cut - most // 2))

    def _first_speech(self) -> _Speech | None:
        """A stream asks several times for each VAD frame."""
        if self._found[0] is not self._held.voice:
            self._found = self._held.voice, self._find_speech()
        return self._found[1]

    def _find_speech(self) -> _Speech | None:
        rules = self._rules
        voice = self._held.voice
        if not self._detector:
            return _Speech(0, len(voice), is_pausing=False, has_ended=False) if len(voice) else None
        sounds = stretches(voice > POSSIBLE)
        first, voiced = None, 0
        for index, (start, stop) in enumerate(sounds):
            first = start if first is None else first
            voiced += stop - start
            is_latest = index == len(sounds) - 1
            pause = (len(voice) if is_latest else sounds[index + 1][0]) - stop
            has_ended = pause >= (rules.gap_after_short if voiced < _SHORT_PHRASE else rules.gap)
            if not (has_ended or is_latest):
                continue
            if (voice[first:stop] > SURE).sum() >= rules.least_speech:
                return _Speech(
                    max(first - rules.lead, 0), stop + min(rules.tail, pause), pause >= rules.tail, has_ended
                )
            first, voiced = None, 0
        return None
