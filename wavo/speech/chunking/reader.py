"""Reads one recording, a little at a time, into chunks, and notices when its channels hold different voices."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wavo.audio.mixing import Mixed, Mono16k, mixed
from wavo.audio.recording import Audio, Recording
from wavo.audio.samples import NO_SAMPLES, SAMPLE_RATE, Block, room_for
from wavo.errors import AudioError
from wavo.graph.weights import Floats
from wavo.models.silero import VAD_FRAME
from wavo.models.speech import SpeechModel
from wavo.notices import Notice, NoticeKind, no_speech
from wavo.speech.chunking.chunk import Chunk, vad_frames
from wavo.speech.chunking.chunker import Chunker, recording_rules
from wavo.speech.chunking.vad import VoiceDetector
from wavo.speech.options import Options

NOT_YET: Any = object()  # yielded in place of an item that is not ready

_LEAD = 10 ** (9 / 10)  # a channel "leads" while 9 dB above all others; one voice seldom makes two lead in turn
_FAINTEST_POWER = 1e-7  # a mean square; anything fainter counts as silence
_SPEECH_PROBABILITY = 0.9  # above this, a VAD frame counts as speech
_LEAST_LEAD = vad_frames(0.1)  # VAD frames of a block in which a channel must lead, to be worth running the VAD on
_LEAST_SPEECH = vad_frames(0.25)  # VAD frames in which a channel must lead with speech, to have a voice of its own
_SHARED = 0.9  # two channels share a sound above this correlation, where identical channels have 1
_SILENCE_BLOCK = 30 * SAMPLE_RATE  # samples; a gap may be hours long
_PROBES = 64  # samples of a VAD frame that its power is taken from


class Cut(NamedTuple):
    """The next chunk, and how far cutting has come. If only silence was passed, there is no chunk."""

    chunk: Chunk | None
    seconds: float  # all before this time has now been given as chunks, or dropped


def samples_of(audio: Audio, options: Options) -> Iterator[Floats]:
    """Yields the mix that would be cut into chunks, with its gaps filled."""
    recording = _recording_of(audio, options)
    for gap, mixes in mixed(recording.blocks(), recording.name, options.channel, split_channels=False):
        for first in range(0, gap, _SILENCE_BLOCK):
            yield np.zeros(min(gap - first, _SILENCE_BLOCK), np.float32)
        yield from (samples for samples in mixes if len(samples))


def _recording_of(audio: Audio, options: Options) -> Recording:
    languages = options.decoding.languages.codes
    return Recording(
        audio, options.sample_rate, track=options.track, languages=languages, start=options.start, end=options.end
    )


class ChunkReader:
    """Decodes, mixes and cuts a recording. An error only ends it early, so that what came before is transcribed."""

    def __init__(self, audio: Audio, model: SpeechModel, options: Options) -> None:
        self.recording = _recording_of(audio, options)
        self.error: AudioError | None = None
        self._model = model
        self._options = options
        self._voice_check = _VoiceCheck() if options.vad and not options.single_pass and not options.channel else None
        # Two translations of an overlap have no word in common at which to be joined.
        self._rules = recording_rules(model, overlaps=not options.decoding.translates)
        self._position = 0  # how far it has been read, in samples
        self._seconds_cut = 0.0

    def cuts(self) -> Iterator[Cut]:
        """Yields the cuts, and NOT_YET several times a second, so that silence or a slow pipe holds up no caller."""
        yield from self._whole() if self._options.single_pass else self._at_pauses()
        yield Cut(None, self._position / SAMPLE_RATE)

    def notices(self, speakers: set[str | None]) -> list[Notice]:
        """The notices about a recording that has been read to its end. `speakers` are those who have segments."""
        notices = self.recording.notices
        voices = self._voice_check.voices if self._voice_check else []
        if len(voices) > 1 and not self._options.split_channels:
            message = f"channels {voices[0]} and {voices[1]} hold different voices"
            notices.add(NoticeKind.CHANNELS, message, remedy={"split_channels": True})
        if len(speakers) > 1 and self._voice_check and self._voice_check.is_alike:
            message = "the channels hold the same sound, so every speaker may have the same words"
            notices.add(NoticeKind.CHANNELS, message)
        seconds = self._position / SAMPLE_RATE
        span = min(self._options.start, seconds), seconds
        return notices.take(*span) + ([] if speakers or self.error else [no_speech(*span)])

    def _at_pauses(self) -> Iterator[Cut]:
        chunkers: list[Chunker] = []
        for gap, mixes in self._mixes():
            is_long_gap = gap > self._rules.gap * VAD_FRAME  # it would end a chunk anyway, so it need not be filled
            if mixes and (len(mixes) != len(chunkers) or is_long_gap):
                yield from self._ended(chunkers)
                offset = self._position - len(mixes[0])
                gap = 0
                chunkers = [Chunker(self._rules, self._model.longest_chunk, self._options.vad, offset) for _ in mixes]
            for chunker, samples in zip(chunkers, mixes, strict=False):
                chunker.add(np.pad(samples, (gap, 0)) if gap else samples)
            yield from self._settled(chunkers)
            yield NOT_YET
        yield from self._ended(chunkers)

    def _ended(self, chunkers: list[Chunker]) -> Iterator[Cut]:
        for chunker in chunkers:
            chunker.end()
        return self._settled(chunkers)

    def _settled(self, chunkers: list[Chunker]) -> Iterator[Cut]:
        for index, chunker in enumerate(chunkers):
            while chunk := chunker.next_chunk():
                chunker.release(chunk)
                self._seconds_cut = min(other.settled_seconds for other in chunkers)
                samples = room_for(len(chunk.samples))  # a view would keep alive all that it was cut from
                samples[:] = chunk.samples
                yield Cut(replace(chunk, samples=samples, speaker=self._speaker(index)), self._seconds_cut)
        seconds = min((chunker.settled_seconds for chunker in chunkers), default=0.0)
        if seconds > self._seconds_cut:
            self._seconds_cut = seconds
            yield Cut(None, seconds)

    def _whole(self) -> Iterator[Cut]:
        limit = self._model.encoder.max_samples
        offset = 0
        wholes: list[Floats] = []  # the samples of each speaker
        for gap, mixes in self._mixes():
            offset = offset if wholes else gap  # a gap before the first audio is skipped
            stop = self._position - offset
            if stop > limit:
                problem = f"a single pass takes at most {limit / SAMPLE_RATE:g} s; without one, any length works"
                self.error = AudioError(f"{self.recording.name}: {problem}")
                break
            wholes += [np.zeros(limit, np.float32) for _ in mixes[len(wholes) :]]  # untouched pages cost nothing
            for whole, samples in zip(wholes, mixes, strict=False):
                whole[stop - len(samples) : stop] = samples
            yield NOT_YET
        for index, whole in enumerate([] if self.error else wholes):
            samples = whole[: self._position - offset].copy()
            chunk = Chunk(offset, samples, voice=NO_SAMPLES, decibels=NO_SAMPLES, speaker=self._speaker(index))
            yield Cut(chunk, seconds=0.0)  # another speaker's chunk may follow; `cuts` reports the end

    def _speaker(self, index: int) -> str | None:
        return str(index + 1) if self._options.split_channels else None

    def _mixes(self) -> Iterator[Mixed]:  # each has the samples missing before it (its gap), and one array per speaker
        mixes = mixed(self._blocks(), self.recording.name, self._options.channel, self._options.split_channels)
        try:
            for item in mixes:
                self._position += item.gap + (len(item.mixes[0]) if item.mixes else 0)
                yield item
        except AudioError as error:
            self.error = error

    def _blocks(self) -> Iterator[Block]:
        for block in self.recording.blocks():
            if self._voice_check:
                self._voice_check.add(block)
            yield block


class _VoiceCheck:
    """Finds channels that hold different people, whom a mix would garble.

    A channel has a voice of its own if it holds speech while it is far louder than every other.
    """

    def __init__(self) -> None:
        self._detectors: dict[int, VoiceDetector] = {}
        self._own_speech: dict[int, int] = {}  # VAD frames, by channel
        self.is_alike = True  # whether no channel has ever led

    @property
    def voices(self) -> list[int]:
        """The channels with a voice of their own, counted from 1. The search stops once two are found."""
        return sorted(channel + 1 for channel, count in self._own_speech.items() if count >= _LEAST_SPEECH)

    def add(self, block: Block) -> None:
        count = int(block.seconds * SAMPLE_RATE / VAD_FRAME)
        channels = block.samples.shape[1]
        if channels < 2 or not count or len(self.voices) > 1:
            return
        picks = np.arange(count * _PROBES) * (block.rate * VAD_FRAME) // (SAMPLE_RATE * _PROBES)
        probes = np.stack([channel[picks] for channel in block.samples.T]).reshape(channels, count, _PROBES)
        probes -= probes.mean(axis=2, keepdims=True)
        power = np.vecdot(probes, probes) / _PROBES
        leads = power > np.maximum(_LEAD * np.sort(power, axis=0)[-2], _FAINTEST_POWER)  # [channels, VAD frames]
        self.is_alike &= not leads.any()
        if not leads.any() or _has_centred_sound(probes, power):
            return
        for channel in map(int, np.flatnonzero(leads.sum(axis=1) >= _LEAST_LEAD)):
            if channel + 1 not in self.voices:
                is_speech = self._speech(block, channel)[:count] > _SPEECH_PROBABILITY
                self._own_speech[channel] = self._own_speech.get(channel, 0) + int((is_speech & leads[channel]).sum())

    def _speech(self, block: Block, channel: int) -> Floats:
        mono = Mono16k(name="", channel=channel + 1)
        if channel not in self._detectors:
            self._detectors[channel] = VoiceDetector()
        return self._detectors[channel].probabilities(np.concatenate([mono.push(block), mono.flush()]))


def _has_centred_sound(probes: Floats, power: Floats) -> bool:
    """Whether the two loudest channels share a sound, as in a stereo mix where an instrument makes one side louder."""
    second, first = np.argsort(power.sum(axis=1))[-2:]
    shared = np.abs(np.vecdot(probes[first], probes[second])) / _PROBES
    # The correlation is over the mean of the two powers, so it nears 1 only if the sound is as loud on both sides.
    is_centred = 2 * shared > _SHARED * (power[first] + power[second]) + _FAINTEST_POWER  # for each VAD frame
    return bool(is_centred.sum() >= _LEAST_LEAD)  # for as long as a lead must last
