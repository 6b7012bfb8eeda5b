"""Transcribes audio as it arrives: partial phrases while someone speaks, a final one at each pause."""

import collections
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wavo.audio.mixing import Mono16k
from wavo.audio.samples import SAMPLE_RATE, Block
from wavo.graph.weights import Floats
from wavo.languages import UNDETERMINED
from wavo.models.speech import SpeechModel
from wavo.notices import Notices
from wavo.output.segment import Event
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.chunking.chunker import Chunker, live_rules
from wavo.speech.options import LiveOptions
from wavo.speech.recognize import plans
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.language import LanguageId
from wavo.speech.recognize.questions import Attempt, Context, EncoderCache
from wavo.speech.recognize.recognizer import Recognition, Recognizer
from wavo.speech.words import segments
from wavo.speech.words.segments import with_capitals

STREAM_NAME = "the stream"
_BLOCK_SECONDS = 0.016  # mixing and resampling go by fixed blocks, so the caller's block size cannot change a result
_PARTIAL_SECONDS = 0.38  # the least audio between two partials
_TELLING_SECONDS = 3.0  # of speech in a phrase, at which its language is identified for its partials
_CONTEXT_SECONDS, _LEAST_CONTEXT_SECONDS = 4.0, 1.5  # of earlier speech that is decoded with a phrase, as its context
_ENOUGH_SECONDS = 8.0  # of a phrase and its context together; more gains no words, and delays the final
_FORGOTTEN_AFTER = 2.0  # seconds of quiet, after which earlier speech is no context
_OTHER_VOICE_DECIBELS = 10  # if a phrase and its context differ by more, the model skips the quieter


class Captioner:
    """Turns a stream's audio into events.

    Audio is released only once its events are stored, so after an exception `catch_up` can simply be called again.
    """

    def __init__(self, recognizer: Recognizer, options: LiveOptions, like: Block, start: float) -> None:
        """Expects audio with the rate and the channels of `like`, whose clock begins at `start`."""
        self._recognizer = recognizer
        self._like = like
        self._gives_partials = options.partials
        self.block_size = round(like.rate * _BLOCK_SECONDS)
        self._mono = Mono16k(STREAM_NAME, options.channel)
        longest = recognizer.model.longest_chunk
        self._chunker = Chunker(live_rules(options.pause), longest, offset=round(start * SAMPLE_RATE))
        self._history = _History(recognizer.model, is_growing=bool(recognizer.growing_to))  # for an incremental encoder
        self._unmixed = np.zeros((0, 1), np.float32)  # audio that has been added, but not yet made mono at 16 kHz
        self._draft: Hypothesis | None = None  # the last guess at the phrase in progress
        self._is_identified = False  # whether that phrase's language has been identified, for its partials
        self._last_decoded: tuple[Chunk, list[Hypothesis]] | None = None  # a final that was decoded early, at a pause
        self._partial_at = start  # the stream's time at the last partial
        self._is_partial_shown = False
        self._events: list[Event] = []
        self._partial: list[Event] = []  # the newest partial, if any, until it is taken or outdated
        self.phrase_start: float | None = None
        self.notices = Notices()
        self.language_id = LanguageId(recognizer)

    def add(self, blocks: Sequence[Floats]) -> None:
        """Queues blocks of [frames, channels], at the stream's own rate."""
        if parts := [samples for samples in (self._unmixed, *blocks) if len(samples)]:
            self._unmixed = np.concatenate(parts)

    def catch_up(self, is_last: bool) -> None:  # makes the events of the queued audio; `is_last` ends the stream
        size = self.block_size
        while len(self._unmixed) >= (1 if is_last else size):
            self._chunker.add(self._mono.push(self._like._replace(samples=self._unmixed[:size])))
            self._unmixed = self._unmixed[size:]
            self._emit_finals()
        if is_last:
            self._chunker.add(self._mono.flush())
            self._chunker.end()
        self._emit_finals()
        phrase = self._chunker.phrase
        self.phrase_start = phrase.start if phrase else None
        if phrase:
            self._follow_phrase(phrase)

    def take_events(self) -> list[Event]:
        events = self._events + self._partial
        self._events = []
        self._partial = []
        return events

    def _emit_finals(self) -> None:
        while chunk := self._chunker.next_chunk():
            hypotheses = self._decode_final(chunk)
            self._events += self._finals(hypotheses)
            self._chunker.release(chunk)
            self._last_decoded = None
            self._draft = None
            self._is_identified = False
            self._is_partial_shown = False
            self._partial = []
            for hypothesis in hypotheses:
                self._history.add(hypothesis)
                self.language_id.add(hypothesis)
                hypothesis.note_losses(self.notices)

    def _follow_phrase(self, phrase: Chunk) -> None:
        """Makes a partial if one is due. At a pause, also decodes the final early, to be sent if the pause holds.

        Half of all pauses do not hold, so that is done only while no other stream has work.
        """
        may_decode_early = self._chunker.is_pausing and not self._recognizer.scheduler.has_live_work
        hypotheses = self._decode_final(phrase) if may_decode_early else []
        now = self._chunker.scored_seconds
        if not self._gives_partials or now - self._partial_at < _PARTIAL_SECONDS:
            return
        # A final that was decoded early serves as the partial too, unless it came in several parts.
        hypothesis = hypotheses[0] if len(hypotheses) == 1 else self._decode_partial(phrase)
        self._draft = hypothesis
        self._partial_at = now
        segment = replace(segments.whole(hypothesis), truncated=False, words=[])
        if segment.text or self._is_partial_shown:
            self._partial = [Event(**vars(segment), final=False)]
        self._is_partial_shown = bool(segment.text)

    def _decode_partial(self, phrase: Chunk) -> Hypothesis:
        """Decodes the phrase so far in the language of the last one, until it is long enough to tell its own."""
        if not self._is_identified and phrase.speech_seconds >= _TELLING_SECONDS and self.language_id.can_switch:
            self._is_identified = True
            self._decode_final(phrase)  # only for the `_draft` that it leaves, which has the language
        language = self._draft.spoken if self._draft and self._is_identified else self.language_id.language
        # An incremental encoder has encoded the context already. For any other, it is not worth the wait.
        has_context = bool(self._recognizer.for_language(language).growing_to)
        attempt = self._attempt(phrase, language, has_context)._replace(is_aligned=False)
        plan = self.language_id.plan_in_one_language(attempt, plans.decode_once)
        (hypothesis,) = Recognition(self._recognizer, phrase, plan).wait()
        return hypothesis

    def _decode_final(self, chunk: Chunk) -> list[Hypothesis]:
        known = self._last_decoded
        if not known or (known[0].start, known[0].end) != (chunk.start, chunk.end):
            # A translation's words do not match the audio at their times, so they cannot serve as context.
            attempt = self._attempt(chunk, self.language_id.language, not self._recognizer.decoding.translates)
            decode = functools.partial(plans.decode_with_fallback, self._recognizer)
            plan = self.language_id.plan(attempt._replace(encoder_cache=EncoderCache()), decode)
            hypotheses = Recognition(self._recognizer, chunk, plan).wait()
            known = self._last_decoded = chunk, hypotheses
            self._draft = hypotheses[-1]
        return known[1]

    def _attempt(self, chunk: Chunk, language: str, has_context: bool) -> Attempt:
        """Tokens of another language may be another model's, so they serve neither as a draft nor as context."""
        draft = self._draft.tokens if self._draft and self._draft.spoken == language else ()
        has_context = has_context and language == self.language_id.language
        return Attempt(
            chunk, language, context=self._history.context_for(chunk) if has_context else Context(), draft=draft
        )

    def _finals(self, hypotheses: Sequence[Hypothesis]) -> list[Event]:
        events = []
        last_word = self._history.last_word
        for hypothesis in hypotheses:
            segment = segments.whole(replace(hypothesis, words=with_capitals(hypothesis.words, last_word)))
            if segment.words:
                last_word = segment.words[-1].word
                segment = replace(segment, start=segment.words[0].start, end=segment.words[-1].end)
                events.append(Event(**vars(segment), final=True))
            elif self._is_partial_shown and not events:  # takes back a partial that came to nothing
                events.append(Event(**vars(segment), final=False))
        return events


class _History:
    """The audio and tokens of a stream's last final words, which are the context of the next phrase."""

    def __init__(self, model: SpeechModel, is_growing: bool) -> None:
        # An incremental encoder needs a context that stays the same as the phrase grows.
        self._least = _CONTEXT_SECONDS if is_growing else _LEAST_CONTEXT_SECONDS  # seconds of context to ask for
        self._longest = model.longest_chunk  # seconds of a phrase and its context together
        self._most_tokens = model.decoder.max_positions // 4  # the phrase needs the rest
        # One for each word. 32 is a generous round bound on the words in `_CONTEXT_SECONDS`.
        self._words: collections.deque[Context] = collections.deque(maxlen=32)
        self._end = self._level = 0.0  # of the last chunk with words: in seconds, and in decibels
        self._spoken = UNDETERMINED  # the language of the words
        self.last_word: str | None = None

    def add(self, hypothesis: Hypothesis) -> None:
        chunk = hypothesis.chunk
        words = hypothesis.words
        if not self._is_continued_by(chunk) or hypothesis.truncated or hypothesis.spoken != self._spoken:
            self._words.clear()
        self._spoken = hypothesis.spoken
        self.last_word = words[-1].text if words else self.last_word
        if hypothesis.truncated or not words:
            return
        joints = [(before.end + after.start) / 2 - chunk.start for before, after in itertools.pairwise(words)]
        # Without the copy, these views would keep alive all the audio that the chunk was cut from.
        sounds = np.split(chunk.samples.copy(), [round(joint * SAMPLE_RATE) for joint in joints])  # of each word
        self._words += [Context(samples, word.tokens) for samples, word in zip(sounds, words, strict=True)]
        self._end = chunk.end
        self._level = chunk.level()

    def context_for(self, chunk: Chunk) -> Context:
        wanted = max(_ENOUGH_SECONDS - chunk.seconds, self._least)
        samples_left = min(wanted, _CONTEXT_SECONDS, self._longest - chunk.seconds) * SAMPLE_RATE
        tokens_left = self._most_tokens
        kept = list[Context]()
        for word in reversed(self._words) if self._is_continued_by(chunk) else ():
            samples_left -= len(word.samples)
            tokens_left -= len(word.tokens)
            if samples_left < 0 or tokens_left < 0:
                break
            kept.insert(0, word)
        if not kept:
            return Context()
        tokens = [token for word in kept for token in word.tokens]
        return Context(np.concatenate([word.samples for word in kept]), tokens)

    def _is_continued_by(self, chunk: Chunk) -> bool:
        return chunk.start - self._end < _FORGOTTEN_AFTER and abs(chunk.level() - self._level) < _OTHER_VOICE_DECIBELS
