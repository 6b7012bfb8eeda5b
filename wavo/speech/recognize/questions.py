"""What can be asked about a chunk: its words, or its language.

What to ask, and what to ask next, is a *plan*: a generator that yields a round of questions and is sent their answers.
So a plan reads as plain code, and yet many run at once on one thread.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from wavo.audio.samples import NO_SAMPLES
from wavo.engine.request import Bonus
from wavo.graph.weights import Floats
from wavo.languages import UNDETERMINED
from wavo.models.speech import Prepared
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.recognize.hypothesis import Hypothesis


class Context(NamedTuple):
    """Speech that came before a chunk, and its tokens, which go into the prompt."""

    samples: Floats = NO_SAMPLES
    tokens: Sequence[int] = ()


@dataclass(eq=False)
class EncoderCache:
    """While it lives, the scheduler keeps the encoded audio, so that attempts which share it need one encoder run."""

    prepared: Prepared | None = None  # the very samples that were encoded


class Attempt(NamedTuple):
    """Asks for a chunk's words."""

    chunk: Chunk
    language: str = UNDETERMINED  # the spoken one
    retry: int = 0  # how many attempts have failed before this one
    is_prompted: bool = True  # by the caller's prompt, which may be what misled an earlier attempt
    is_single_pass: bool = False  # the bare model, on the samples as they are
    is_aligned: bool = True  # whether to find word times; without them, decoding is greedy too, for speed
    context: Context = Context()
    draft: Sequence[int] = ()  # a guess at the tokens, which only speeds decoding up
    bonus: Bonus = Bonus()  # a score for the first use of certain tokens, such as punctuation
    seeks_terms: bool = False  # without beam search, only such an attempt favours the key terms
    min_tokens: int = 0  # before the model may end
    encoder_cache: EncoderCache | None = None


class LanguageQuery(NamedTuple):
    """Asks which language a chunk is in, and which each of some parts of it is in, going by their frames alone."""

    chunk: Chunk
    parts: Sequence[Chunk] = ()
    is_brief: bool = False  # it is not padded to the model's window, which is far cheaper and a little less sure
    context: Context = Context()
    encoder_cache: EncoderCache | None = None


Odds = dict[str, float]  # the probabilities of the likeliest few languages; empty for silence
T = TypeVar("T")
Question = Attempt | LanguageQuery
Steps = Generator[Sequence[Question], list[Any], T]  # a part of a plan, which returns a T
Plan = Steps[list[Hypothesis]]  # returns the chunk's hypothesis, or those of its parts


def decode(attempts: Sequence[Attempt]) -> Steps[list[Hypothesis]]:
    """In a plan, returns each attempt's hypothesis."""
    return (yield attempts)


def detect_language(queries: Sequence[LanguageQuery]) -> Steps[list[list[Odds]]]:
    """In a plan, returns for each query the odds of its chunk, and then those of its parts."""
    return (yield queries)


def pause() -> Steps[None]:
    """In a plan, asks nothing, and lets other plans go on first."""
    yield []


def together(plans: Sequence[Steps[T]]) -> Steps[list[T]]:
    """In a plan, runs several plans side by side, so that their questions share batches. Returns their results."""
    results: dict[int, T] = {}
    # What to send to each plan that is still running. At first that is None, which starts a generator.
    answers: dict[int, Any] = dict.fromkeys(range(len(plans)))
    while True:
        rounds = {}
        for index, own in answers.items():
            try:
                rounds[index] = plans[index].send(own)
            except StopIteration as finished:
                results[index] = finished.value
        if not rounds:
            return [results[index] for index in range(len(plans))]
        mixed = iter((yield [question for questions in rounds.values() for question in questions]))
        answers = {index: [next(mixed) for _ in questions] for index, questions in rounds.items()}
