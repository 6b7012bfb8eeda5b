"""Turns attempts at a chunk into requests and their answers into hypotheses, and runs a plan of such attempts."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from wavo.audio.samples import NO_SAMPLES, SAMPLE_RATE
from wavo.engine.request import Bonus, Decoded, Request, RequestState, Wakeups
from wavo.engine.scheduler import Scheduler
from wavo.graph.search import END_TOKEN, LoopRule, StopRules
from wavo.graph.weights import Floats
from wavo.languages import AUTO, UNDETERMINED, marks_words
from wavo.models.speech import Detector, Prepared, SpeechModel
from wavo.nn.sampler import SamplingParams
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.options import Decoding
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.keyterms import KeyTerms
from wavo.speech.words.timed import Span, Speller
from wavo.tokens.tokenizer import Tokenizer

# Turns an attempt at a chunk into a request to the scheduler, and its answer into a hypothesis.

_OVERRUN_SECONDS = 2.0  # by which a phrase, with its padding, may pass the longest chunk before it is cut
# People say "no, no, no" and "0 0 0 0", but seldom 24 tokens of it. When they do, the chunk is split and read again,
# and the repeats survive in its parts.
STOP_RULES = StopRules(
    each_token=LoopRule(longest_block=64, least_copies=3, least_tokens=24, most_tokens=24),
    last_token=LoopRule(longest_block=96, least_copies=2, least_tokens=6, most_tokens=6),
)
# As transcribe.cpp has them.
SINGLE_PASS_STOP_RULES = StopRules(
    each_token=LoopRule(longest_block=128, least_copies=4, usual_copies=8, least_tokens=64, most_tokens=192),
    last_token=LoopRule(longest_block=256, least_copies=3, usual_copies=3, least_tokens=32, most_tokens=768),
)


class Context(NamedTuple):
    """Speech that came before a chunk, and the tokens that it was read as."""

    samples: Floats = NO_SAMPLES
    tokens: Sequence[int] = ()


@dataclass(eq=False)
class EncoderCache:
    """While it lives, the scheduler keeps the encoded audio, so that attempts which share it need one encoder run."""

    prepared: Prepared | None = None


class Attempt(NamedTuple):
    chunk: Chunk
    language: str = UNDETERMINED  # that is spoken; with AUTO, it asks only which that is
    retry: int = 0  # how many have failed before it
    is_single_pass: bool = False  # the bare model, on the samples as they are
    is_aligned: bool = True  # one that is not is also greedy: it is wanted at once
    context: Context = Context()
    draft: Sequence[int] = ()
    bonus: Bonus = Bonus()
    min_tokens: int = 0
    encoder_cache: EncoderCache | None = None


class Asked(NamedTuple):
    attempt: Attempt
    state: RequestState | None  # none if there is nothing to hear
    lead_in: int = 0  # samples that the encoder hears before the chunk


@dataclass(eq=False)
class Recognizer:
    """One job's or one stream's line to the scheduler."""

    model: SpeechModel
    scheduler: Scheduler
    tokenizer: Tokenizer
    decoding: Decoding
    prompt_tokens: Sequence[int]  # the tokens of the caller's prompt
    key_terms: Callable[[bool], KeyTerms | None]  # for a language whose spaces mark its words, or for another
    is_live: bool = False
    wakeups: Wakeups = field(default_factory=Wakeups)

    @property
    def growing_to(self) -> int:
        """The frames that a stream's phrase may reach, if the model can encode it bit by bit; else 0."""
        encoder, longest = self.model.encoder, self.model.longest_chunk + _OVERRUN_SECONDS
        return encoder.frames(int(longest * SAMPLE_RATE)) if self.is_live and encoder.is_incremental else 0

    def speller(self, spoken: str) -> Speller:
        return Speller(self.tokenizer, self.decoding.written(spoken))

    def terms(self, spoken: str) -> KeyTerms | None:
        return self.key_terms(marks_words(self.speller(spoken).language))

    def ask(self, attempt: Attempt, backlog: int) -> Asked:
        model, chunk, length = self.model, attempt.chunk, len(attempt.chunk.samples)
        is_nothing = not attempt.is_single_pass and (length < model.shortest_chunk or chunk.is_silent)
        if is_nothing or not model.encoder.frames(length):
            return Asked(attempt, None)
        prepared = Prepared(chunk.samples, 0) if attempt.is_single_pass else self._prepared(attempt)
        if model.detector and attempt.language == AUTO:
            question = Request(
                prompt=model.detector.prompt, sampling=SamplingParams(bias=model.detector.bias), output="candidates"
            )
        else:
            question = self._for_words(attempt)
        request = replace(
            question,
            audio=prepared.samples,
            is_live=self.is_live,
            backlog=backlog,
            owner=self if self.growing_to else attempt.encoder_cache,
            growing_to=self.growing_to,
        )
        state = self.scheduler.submit(request, self.wakeups)
        return Asked(attempt, state, prepared.lead_in + len(attempt.context.samples))

    def _for_words(self, attempt: Attempt) -> Request:
        model, length, known = self.model, len(attempt.chunk.samples), attempt.context.tokens
        prompt_tokens = () if attempt.retry else self.prompt_tokens  # it may be what led the model astray
        prompt = *model.prompt(attempt.language, self.decoding.translates, prompt_tokens), *known
        if attempt.is_single_pass:
            budget, bias = model.single_pass_budget(length), model.single_pass_bias
        else:
            budget = min(model.token_budget(length), model.decoder.max_positions - len(known))
            bias = terms.bias if (terms := self.terms(attempt.language)) else None
        budget = min(budget, model.decoder.context - len(prompt))
        beams = self.decoding.beam_size if attempt.is_aligned else 1
        return Request(
            prompt=prompt,
            spoken_prompt=len(known),
            output="tokens and frames" if attempt.is_aligned else "tokens",
            sampling=SamplingParams(bias=bias),
            draft=attempt.draft[:budget],
            beams=beams if beams > 1 or attempt.bonus.score or attempt.min_tokens else 0,
            bonus=attempt.bonus,
            min_tokens=attempt.min_tokens,
            max_tokens=budget,
            stop_rules=SINGLE_PASS_STOP_RULES if attempt.is_single_pass else STOP_RULES,
            context=model.decoder.context,
        )

    def _prepared(self, attempt: Attempt) -> Prepared:
        chunk, encoder_cache = attempt.chunk, attempt.encoder_cache or EncoderCache()
        if not encoder_cache.prepared:
            before = attempt.context.samples
            samples = np.concatenate([before, chunk.samples]) if len(before) else chunk.samples
            encoder_cache.prepared = self.model.prepare(samples, attempt.retry, self.is_live, chunk.overlap > 0)
        return encoder_cache.prepared

    def wait(self) -> bool:
        return self.scheduler.wait(self.wakeups)

    def answer(self, asked: Asked) -> Hypothesis:
        """Once its request is done."""
        attempt, chunk = asked.attempt, asked.attempt.chunk
        if not (asked.state and (decoded := asked.state.decoded)):
            return Hypothesis(chunk)
        self.scheduler.issue_warnings()
        if self.model.detector and attempt.language == AUTO:
            return _detected(chunk, self.model.detector, decoded)
        tokens, logprobs = decoded.tokens.tolist(), decoded.logprobs.tolist()
        words = self.speller(attempt.language).words(chunk, tokens, logprobs, self._spans(decoded, asked.lead_in))
        if attempt.context.tokens and words and not words[0].letters:
            del words[0]  # a mark that closes the context, which has been given out without it
        if terms := self.terms(attempt.language):
            words = terms.respeller.respelt(words)
        truncated = decoded.ending != END_TOKEN
        if truncated and words:
            words[-1] = replace(words[-1], precedes_loss=True)
        return Hypothesis(chunk, tokens, logprobs, words, truncated)

    def _spans(self, decoded: Decoded, lead_in: int) -> list[Span]:
        """Each token's, in seconds of the chunk."""
        frames = np.stack([decoded.start_frames, decoded.end_frames], axis=1)
        seconds = (frames * self.model.encoder.frame_samples - lead_in) / SAMPLE_RATE + self.model.attention_lead
        spans: list[Span] = seconds.tolist()
        return spans


def _detected(chunk: Chunk, detector: Detector, candidates: Decoded) -> Hypothesis:
    """With the likeliest language, and its log-probability among the likeliest few."""
    languages = {token: language for language, token in detector.tokens.items()}
    scores = candidates.logprobs[: len(languages)]
    logprob = float(scores[0] - np.logaddexp.reduce(scores))
    return Hypothesis(chunk, logprobs=[logprob], language=languages[int(candidates.tokens[0])])


# Carries out a plan for a chunk, a round of attempts at a time, without waiting for any.

# It yields attempts, and is sent what came of each. It returns the chunk's hypothesis, or those of its parts.
Plan = Generator[Sequence[Attempt], list[Hypothesis], list[Hypothesis]]

_ENCODERS_SHARE = 0.6  # of the time that a chunk takes


class Recognition:
    def __init__(self, recognizer: Recognizer, chunk: Chunk, plan: Plan, backlog: int = 0) -> None:
        self.chunk = chunk
        self._recognizer, self._plan = recognizer, plan
        self._asked: list[Asked] = []
        self._states: list[RequestState] = []  # of those that have a request
        self._is_first_round = True
        self._result: list[Hypothesis] | None = None
        self._ask(next(plan), backlog)

    @property
    def is_waiting(self) -> bool:
        """Whether the encoder has yet to begin on it."""
        if not (self._is_first_round and self._states):
            return False
        return not (self._states[-1].encoded_share or self._states[-1].is_done)

    @property
    def share_done(self) -> float:
        running = [state for state in self._states if self._is_first_round and not state.is_done]
        if not running:
            return 1.0
        return _ENCODERS_SHARE * running[0].encoded_share + (1 - _ENCODERS_SHARE) * running[0].decoded_share

    def advance(self) -> None:
        """Looks at what has come back. A fault is left for `poll` to raise, when the chunk's turn comes."""
        if self._states and not self._states[-1].is_done:  # as for most of a batch, and quick to see
            return
        while self._result is None and all(state.decoded for state in self._states):
            hypotheses = [self._recognizer.answer(asked) for asked in self._asked]
            self._asked, self._states, self._is_first_round = [], [], False
            try:
                self._ask(self._plan.send(hypotheses), backlog=0)
            except StopIteration as finished:
                self._result = finished.value

    def poll(self) -> list[Hypothesis] | None:
        """None until the plan has ended."""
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
        for state in self._states:
            self._recognizer.scheduler.cancel(state)

    def _ask(self, attempts: Sequence[Attempt], backlog: int) -> None:
        for attempt in attempts:
            self._asked.append(asked := self._recognizer.ask(attempt, backlog))
            self._states += [asked.state] if asked.state else []
