"""Turns an attempt at a piece into a request to the scheduler, and its answer into a hypothesis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from wavo.audio.samples import NO_SAMPLES, SAMPLE_RATE
from wavo.graph.weights import Floats
from wavo.languages import AUTO, UNDETERMINED, marks_words
from wavo.models.speech import Detector, Prepared, SpeechModel
from wavo.nn.choice import Choice
from wavo.runtime.request import Nudge, Request, Ticket, Wakeups
from wavo.runtime.scheduler import Scheduler
from wavo.speech import loops
from wavo.speech.alignment import token_spans
from wavo.speech.decoding import Decoding
from wavo.speech.hypothesis import Hypothesis
from wavo.speech.keyterms import KeyTerms
from wavo.speech.pieces import Piece
from wavo.speech.words import Span, Speller
from wavo.tokens.tokenizer import Tokenizer

_OVERRUN_SECONDS = 2.0  # by which a phrase, with its padding, may pass the longest piece before it is cut


class Context(NamedTuple):
    """Speech that came before a piece, and the tokens that it was read as."""

    samples: Floats = NO_SAMPLES
    tokens: Sequence[int] = ()


@dataclass(eq=False)
class Hearing:
    """While it lives, the scheduler keeps the encoded audio, so that attempts which share it need one encoder run."""

    prepared: Prepared | None = None


class Attempt(NamedTuple):
    piece: Piece
    language: str = UNDETERMINED  # that is spoken; with AUTO, it asks only which that is
    retry: int = 0  # how many have failed before it
    is_single_pass: bool = False  # the bare model, on the samples as they are
    is_aligned: bool = True  # one that is not is also greedy: it is wanted at once
    context: Context = Context()
    draft: Sequence[int] = ()
    nudge: Nudge | None = None
    hearing: Hearing | None = None


class Asked(NamedTuple):
    attempt: Attempt
    ticket: Ticket | None  # none if there is nothing to hear
    lead_in: int = 0  # samples that the encoder hears before the piece


@dataclass(eq=False)
class Recognizer:
    """One job's or one stream's line to the scheduler."""

    model: SpeechModel
    scheduler: Scheduler
    tokenizer: Tokenizer
    decoding: Decoding
    earlier: Sequence[int]  # the tokens of the caller's prompt
    key_terms: Callable[[bool], KeyTerms | None]  # for a language whose spaces mark its words, or for another
    is_live: bool = False
    wakeups: Wakeups = field(default_factory=Wakeups)

    @property
    def growing_to(self) -> int:
        """The frames that a stream's phrase may reach, if the model can encode it bit by bit; else 0."""
        encoder, longest = self.model.encoder, self.model.longest_piece + _OVERRUN_SECONDS
        return encoder.frames(int(longest * SAMPLE_RATE)) if self.is_live and encoder.is_incremental else 0

    def speller(self, spoken: str) -> Speller:
        return Speller(self.tokenizer, self.decoding.written(spoken))

    def terms(self, spoken: str) -> KeyTerms | None:
        return self.key_terms(marks_words(self.speller(spoken).language))

    def ask(self, attempt: Attempt, backlog: int) -> Asked:
        model, piece, length = self.model, attempt.piece, len(attempt.piece.samples)
        is_nothing = not attempt.is_single_pass and (length < model.shortest_piece or piece.is_silent)
        if is_nothing or not model.encoder.frames(length):
            return Asked(attempt, None)
        prepared = Prepared(piece.samples, 0) if attempt.is_single_pass else self._prepared(attempt)
        if model.detector and attempt.language == AUTO:
            question = Request(prompt=model.detector.prompt, max_tokens=0, report="logits")
        else:
            question = self._for_words(attempt)
        request = replace(
            question,
            audio=prepared.samples,
            is_live=self.is_live,
            backlog=backlog,
            owner=self if self.growing_to else attempt.hearing,
            growing_to=self.growing_to,
        )
        ticket = self.scheduler.submit(request, self.wakeups)
        return Asked(attempt, ticket, prepared.lead_in + len(attempt.context.samples))

    def _for_words(self, attempt: Attempt) -> Request:
        model, length, known = self.model, len(attempt.piece.samples), attempt.context.tokens
        earlier = () if attempt.retry else self.earlier  # it may be what led the model astray
        prompt = *model.prompt(attempt.language, self.decoding.translates, earlier), *known
        if attempt.is_single_pass:
            budget, guards, bias = model.single_pass_budget(length), loops.REFERENCE, model.single_pass_bias
        else:
            budget, guards = min(model.token_budget(length), model.decoder.max_positions - len(known)), loops.TIGHT
            bias = terms.bias if (terms := self.terms(attempt.language)) else None
        budget = min(budget, model.decoder.context - len(prompt))
        beams = self.decoding.beam_size if attempt.is_aligned else 1
        return Request(
            prompt=prompt,
            draft=attempt.draft[:budget],
            choice=Choice(bias=bias),
            beams=beams if beams > 1 or attempt.nudge else 0,
            nudge=attempt.nudge,
            max_tokens=budget,
            stop_rule=functools.partial(guards.kept, budget),
            context=model.decoder.context,
            report="attention" if attempt.is_aligned else None,
        )

    def _prepared(self, attempt: Attempt) -> Prepared:
        piece, hearing = attempt.piece, attempt.hearing or Hearing()
        if not hearing.prepared:
            before = attempt.context.samples
            samples = np.concatenate([before, piece.samples]) if len(before) else piece.samples
            hearing.prepared = self.model.prepare(samples, attempt.retry, self.is_live, piece.overlap > 0)
        return hearing.prepared

    def wait(self) -> None:
        self.scheduler.wait(self.wakeups)

    def answer(self, asked: Asked) -> Hypothesis:
        """Once its ticket is done."""
        attempt, ticket, piece = asked.attempt, asked.ticket, asked.attempt.piece
        if not ticket:
            return Hypothesis(piece)
        self.scheduler.issue_warnings()
        if self.model.detector and attempt.language == AUTO and ticket.report is not None:
            return _detected(piece, self.model.detector, ticket.report)
        words = self.speller(attempt.language).words(piece, ticket.tokens, ticket.logprobs, self._spans(asked, ticket))
        if attempt.context.tokens and words and not words[0].letters:
            del words[0]  # a mark that closes the context, which has been given out without it
        if terms := self.terms(attempt.language):
            words = terms.respeller.respelt(words)
        truncated = ticket.ending != "end token"
        if truncated and words:
            words[-1] = replace(words[-1], precedes_loss=True)
        return Hypothesis(piece, ticket.tokens, ticket.logprobs, words, truncated)

    def _spans(self, asked: Asked, ticket: Ticket) -> list[Span] | None:
        """Each token's, in seconds of the piece."""
        request, known, frame = ticket.request, len(asked.attempt.context.tokens), self.model.encoder.frame_samples
        if not ticket.tokens or ticket.report is None:
            return None
        attention = ticket.report[len(request.prompt) - known - 1 :, : -(-request.size // frame)]  # not the padding
        shift = self.model.attention_lead - asked.lead_in / SAMPLE_RATE
        return [(start + shift, end + shift) for start, end in token_spans(attention, frame / SAMPLE_RATE)[known:]]


def _detected(piece: Piece, detector: Detector, logits: Floats) -> Hypothesis:
    """With the likeliest language, and its log-probability."""
    scores = logits[list(detector.tokens.values())]
    logprob = float(scores.max() - np.logaddexp.reduce(scores))
    return Hypothesis(piece, logprobs=[logprob], language=list(detector.tokens)[scores.argmax()])
