"""Puts questions to the engine: a `Recognizer` makes each request and answer, and a `Recognition` runs a plan."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.engine.request import Decoded, Request, RequestState, Wakeups
from wavo.engine.scheduler import Scheduler
from wavo.errors import ModelError
from wavo.graph.search import END_TOKEN, LoopRule, StopRules
from wavo.languages import ENGLISH, UNDETERMINED, marks_words
from wavo.models.speech import Prepared, SpeechModel
from wavo.nn.sampler import SamplingParams
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.options import Decoding
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.keyterms import KeyTerms
from wavo.speech.recognize.questions import Attempt, EncoderCache, LanguageQuery, Odds, Plan, Question
from wavo.speech.words import style
from wavo.speech.words.timed import Span, timed_words
from wavo.tokens.tokenizer import Tokenizer

_OVERRUN_SECONDS = 2.0  # by which a phrase, with its padding, may pass the longest chunk before it is cut
_BRIEF_PADDING = SAMPLE_RATE // 2  # zeros after a brief query's audio; with none, Whisper mistakes twice as many
# Whisper names these rare languages for all sorts of accented or unclear speech. Unless they are asked for,
# their log-probabilities are discounted; real speech in them has odds to spare.
_CATCH_ALLS = {"br", "cy", "haw", "jv", "la", "mi", "nn", "sa", "yi"}
_CATCH_ALL_DISCOUNT = 2.5
_ENCODER_SHARE = 0.6  # of the time that a chunk takes; for reporting progress
# When repeated tokens count as a loop: after each token, and at the token limit. People say "no, no, no", but seldom
# for 24 tokens. When they do, the chunk is split and retried, and the repeats survive in its parts.
STOP_RULES = StopRules(
    each_token=LoopRule(longest_block=64, least_copies=3, least_tokens=24, most_tokens=24),
    last_token=LoopRule(longest_block=96, least_copies=2, least_tokens=6, most_tokens=6),
)
# A single pass, which runs the bare model, has the same rules as transcribe.cpp.
SINGLE_PASS_STOP_RULES = StopRules(
    each_token=LoopRule(longest_block=128, least_copies=4, usual_copies=8, least_tokens=64, most_tokens=192),
    last_token=LoopRule(longest_block=256, least_copies=3, usual_copies=3, least_tokens=32, most_tokens=768),
)


class Asked(NamedTuple):
    """A question, and the request that was submitted for it."""

    recognizer: Recognizer
    question: Question
    state: RequestState | None  # None if the chunk is too short or silent
    lead_in: int = 0  # samples of padding and context before the chunk, in the encoder's input


@dataclass(eq=False, kw_only=True)
class Recognizer:
    """Turns one job's or one stream's questions into requests to the scheduler, and their results into answers."""

    model: SpeechModel
    weights_key: str  # a hash of the model's weights
    scheduler: Scheduler
    tokenizer: Tokenizer
    decoding: Decoding
    prompt_tokens: Sequence[int]  # the tokens of the caller's prompt
    key_terms: Callable[[bool], KeyTerms | None]  # given whether the language has spaces between words
    # If set, this one reads only English. It gives the recognizer for all else, or None if that cannot be loaded.
    multilingual: Callable[[], Recognizer | None] | None
    is_live: bool
    wakeups: Wakeups
    _encoder_caches: weakref.WeakSet[EncoderCache] = field(default_factory=weakref.WeakSet)

    @property
    def growing_to(self) -> int:
        """The frames that a stream's phrase may reach, if the model has an incremental encoder; else 0."""
        encoder = self.model.encoder
        longest = self.model.longest_chunk + _OVERRUN_SECONDS
        return encoder.frames(int(longest * SAMPLE_RATE)) if self.is_live and encoder.is_incremental else 0

    @property
    def run_frames(self) -> int:
        """The frames in one run of the encoder."""
        return self.scheduler.budget.encoder_frames // self.model.encoder.frame_cost

    def terms(self, spoken: str) -> KeyTerms | None:  # the key terms, as spelt in the text of this spoken language
        return self.key_terms(marks_words(self.decoding.written(spoken)))

    def for_language(self, spoken: str) -> Recognizer:
        """The recognizer that reads this language. With UNDETERMINED, the one that detects languages."""
        other = self.multilingual and spoken != ENGLISH and self.multilingual()
        return other or self

    def new_encoder_cache(self) -> EncoderCache | None:
        """Returns None if a batch's worth of full windows is kept already, since the scheduler sets them no limit."""
        if len(self._encoder_caches) * self.frames(self.model.window) > self.scheduler.budget.batch_frames:
            return None
        self._encoder_caches.add(encoder_cache := EncoderCache())
        return encoder_cache

    def frames(self, samples: int) -> int:
        """The encoder frames that it takes to decode so many samples."""
        return self.model.encoder.frames(max(samples, self.model.window)) if samples else 0

    def ask(self, question: Question, backlog: int) -> Asked:
        """Submits the question's request, unless its chunk is too short or silent. A `backlog` delays its turn."""
        model = self.model
        chunk = question.chunk
        is_brief = isinstance(question, LanguageQuery) and question.is_brief
        attempt = question if isinstance(question, Attempt) else _attempt_like(question)
        is_empty = not attempt.is_single_pass and (len(chunk.samples) < model.shortest_chunk or chunk.is_silent)
        if is_empty or not self.frames(len(chunk.samples)):
            return Asked(self, question, state=None)
        prepared = Prepared(chunk.samples, 0) if attempt.is_single_pass else self._prepared(attempt)
        lead_in = prepared.lead_in + len(attempt.context.samples)
        padding = max(model.window - len(prepared.samples), 0)
        padding = min(padding, _BRIEF_PADDING) if is_brief else padding
        if isinstance(question, LanguageQuery):
            request = self._language_request(question, lead_in, len(prepared.samples) + padding)
        else:
            request = self._words_request(question)
        request = replace(
            request,
            audio=prepared.samples,
            padding=padding,
            is_live=self.is_live,
            backlog=backlog,
            owner=self if self.growing_to else attempt.encoder_cache,  # whose encoded audio it may reuse
            growing_to=self.growing_to,
        )
        return Asked(self, question, self.scheduler.submit(request, self.wakeups), lead_in)

    def answer(self, asked: Asked) -> Hypothesis | list[Odds]:
        """The answer to a question whose request is done."""
        self.scheduler.issue_warnings()
        question = asked.question
        decoded = asked.state.decoded if asked.state else None
        if isinstance(question, LanguageQuery):
            return self._odds(decoded) if decoded else [{} for _ in range(1 + len(question.parts))]
        return self._hypothesis(question, decoded, asked.lead_in) if decoded else Hypothesis(question.chunk)

    def wait(self) -> bool:
        """Sleeps for a moment, and returns whether any request has news."""
        return self.scheduler.wait(self.wakeups)

    def _language_request(self, query: LanguageQuery, lead_in: int, length: int) -> Request:
        """The encoder's input has `length` samples, and the query's chunk begins `lead_in` samples into it."""
        detector = self.model.detector
        assert detector
        encoder = self.model.encoder
        everything = range(encoder.frames(length))
        ranges = [everything]
        for part in query.parts:
            first = min((lead_in + part.offset - query.chunk.offset) // encoder.frame_samples, everything[-1])
            ranges.append(everything[first : first + encoder.frames(len(part.samples))])
        sampling = SamplingParams(bias=detector.bias)
        return Request(prompt=detector.prompt, sampling=sampling, output="candidates", frame_ranges=ranges)

    def _words_request(self, attempt: Attempt) -> Request:
        model = self.model
        length = len(attempt.chunk.samples)
        context_tokens = attempt.context.tokens
        prompt_tokens = self.prompt_tokens if attempt.is_prompted else ()
        prompt = *model.prompt(attempt.language, self.decoding.translates, prompt_tokens), *context_tokens
        if attempt.is_single_pass:
            budget = model.single_pass_budget(length)
            bias = model.single_pass_bias
        else:
            budget = min(model.token_budget(length), model.decoder.max_positions - len(context_tokens))
            terms = self.terms(attempt.language)
            bias = terms.bias if terms and (model.can_search or attempt.seeks_terms) else None
        # `max_positions` is the longest transcript in training, so only the context's words count against it above.
        # `decoder.context` is the hard limit on all tokens, the whole prompt included; only learned positions set one.
        budget = min(budget, model.decoder.context - len(prompt))
        beams = self.decoding.beam_size if attempt.is_aligned else 1  # without word times it is greedy, for speed
        return Request(
            prompt=prompt,
            spoken_prompt=len(context_tokens),
            prompt_samples=len(attempt.context.samples),
            output="tokens and frames" if attempt.is_aligned else "tokens",
            sampling=SamplingParams(bias=bias),
            draft=attempt.draft[:budget],
            beams=beams if beams > 1 or attempt.bonus.score or attempt.min_tokens else 0,  # 0: no search
            bonus=attempt.bonus,
            min_tokens=attempt.min_tokens,
            max_tokens=budget,
            stop_rules=SINGLE_PASS_STOP_RULES if attempt.is_single_pass else STOP_RULES,
            context=model.decoder.context,
        )

    def _prepared(self, attempt: Attempt) -> Prepared:
        is_cut = attempt.chunk.overlap > 0  # the speech goes on in the next chunk
        encoder_cache = attempt.encoder_cache or EncoderCache()
        if not encoder_cache.prepared:
            before = attempt.context.samples
            samples = np.concatenate([before, attempt.chunk.samples]) if len(before) else attempt.chunk.samples
            encoder_cache.prepared = self.model.prepare(samples, attempt.retry, self.is_live, is_cut)
        return encoder_cache.prepared

    def _odds(self, candidates: Decoded) -> list[Odds]:
        assert self.model.detector
        languages = {token: language for language, token in self.model.detector.tokens.items()}
        tokens = candidates.tokens[:, : len(languages)].tolist()  # the detector's bias ranks language tokens first
        if not all(languages.keys() >= set(row) for row in tokens):
            raise ModelError("the model's weights are damaged: its scores for languages are absurd")
        catch_alls = _CATCH_ALLS.difference(self.decoding.languages.codes)
        discounted = [token for token, code in languages.items() if code in catch_alls]
        scores = candidates.logprobs[:, : len(languages)] - _CATCH_ALL_DISCOUNT * np.isin(tokens, discounted)
        probabilities = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)).tolist()
        rows = zip(tokens, probabilities, strict=True)
        return [{languages[token]: share for token, share in zip(*row, strict=True)} for row in rows]

    def _hypothesis(self, attempt: Attempt, decoded: Decoded, lead_in: int) -> Hypothesis:
        chunk = attempt.chunk
        tokens, logprobs = decoded.tokens.tolist(), decoded.logprobs.tolist()
        language = self.decoding.written(attempt.language)
        words = timed_words(self.tokenizer, language, chunk, tokens, logprobs, self._spans(decoded, lead_in))
        if attempt.context.tokens and words and not words[0].letters:
            del words[0]  # punctuation that closes the context, whose text has already been emitted
        words = style.in_script(words, self.decoding.languages.chinese_script)
        words = words if attempt.is_single_pass else style.evened(words)
        if terms := self.terms(attempt.language):
            words = terms.respeller.spelt_as_typed(words)
        truncated = decoded.ending != END_TOKEN
        if truncated and words:
            words[-1] = replace(words[-1], precedes_loss=True)
        return Hypothesis(chunk, tokens, logprobs, words, truncated)

    def _spans(self, decoded: Decoded, lead_in: int) -> list[Span]:
        """Each token's start and end, in seconds of the chunk. Its frames are `frame_lead` before its sound."""
        frames = np.stack([decoded.start_frames, decoded.end_frames], axis=1)
        seconds = (frames * self.model.encoder.frame_samples - lead_in) / SAMPLE_RATE + self.model.frame_lead
        spans: list[Span] = seconds.tolist()
        return spans


def _attempt_like(query: LanguageQuery) -> Attempt:  # one whose audio is prepared as the query's is
    return Attempt(query.chunk, context=query.context, encoder_cache=query.encoder_cache)


class Recognition:
    """Runs a chunk's plan, a round of questions at a time, without waiting for any."""

    def __init__(self, recognizer: Recognizer, chunk: Chunk, plan: Plan, backlog: int = 0) -> None:
        self.chunk = chunk
        self._recognizer = recognizer
        self._plan = plan
        self._asked: list[Asked] = []
        self._states: list[RequestState] = []  # of the questions that have a request
        self._is_first_round = True
        self._result: list[Hypothesis] | None = None
        self._ask(next(plan), backlog)

    @property
    def is_waiting(self) -> bool:
        """Whether the encoder has yet to begin on the chunk."""
        if not (self._is_first_round and self._states):
            return False
        return not (self._states[-1].encoded_share or self._states[-1].is_done)

    @property
    def share_done(self) -> float:
        running = [state for state in self._states if self._is_first_round and not state.is_done]
        if not running:
            return 1.0
        return _ENCODER_SHARE * running[0].encoded_share + (1 - _ENCODER_SHARE) * running[0].decoded_share

    def advance(self) -> None:
        """Sends the plan any complete round of answers. An error is left for `poll` to raise, in the chunk's turn."""
        if self._states and not self._states[-1].is_done:  # a quick exit for most chunks of a batch
            return
        while self._result is None and all(state.decoded for state in self._states):
            answers = [asked.recognizer.answer(asked) for asked in self._asked]
            self._asked = []
            self._states = []
            self._is_first_round = False
            try:
                self._ask(self._plan.send(answers), backlog=0)
            except StopIteration as finished:
                self._result = finished.value
            if not self._asked:  # the plan has ended, or has asked nothing so that other plans go first
                return

    def poll(self) -> list[Hypothesis] | None:
        """Returns the hypotheses, or None until the plan has ended."""
        self.advance()
        for state in self._states:
            if state.error:
                raise state.error
        return self._result

    def wait(self) -> list[Hypothesis]:
        try:
            while (hypotheses := self.poll()) is None:
                self._recognizer.wait()
            return hypotheses
        finally:
            self.cancel()

    def cancel(self) -> None:
        for asked in self._asked:
            if asked.state:
                asked.recognizer.scheduler.cancel(asked.state)

    def _ask(self, questions: Sequence[Question], backlog: int) -> None:
        for question in questions:
            language = question.language if isinstance(question, Attempt) else UNDETERMINED
            asked = self._recognizer.for_language(language).ask(question, backlog)
            self._asked.append(asked)
            if asked.state:
                self._states.append(asked.state)
