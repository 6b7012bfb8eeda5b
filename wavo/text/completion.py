"""One generation: its options, and its text, tokens and speed as it grows."""

import numbers
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from wavo.arguments import whole_number
from wavo.engine.request import Request, RequestState, Wakeups
from wavo.engine.scheduler import Scheduler
from wavo.errors import UsageError
from wavo.graph.search import END_TOKEN
from wavo.nn.sampler import SamplingParams
from wavo.text.detokenizer import Detokenizer

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class GenerationOptions:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0  # 0 for no limit; a caller's None is taken for 0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k", "seed"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), 0))
        if not (isinstance(self.temperature, numbers.Real) and 0 <= self.temperature <= 2):
            raise UsageError(f"temperature must be from 0 to 2, not {self.temperature!r}")
        if not (isinstance(self.top_p, numbers.Real) and 0 < self.top_p <= 1):
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise UsageError(f"stop must be a string or a list of strings, none empty, not {self.stop!r:.60}")
        object.__setattr__(self, "stop", tuple(stop))

    @property
    def sampling(self) -> SamplingParams:
        return SamplingParams(float(self.temperature), self.top_k or 0, float(self.top_p), self.seed)


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Token counts and rates. A rate is None until its work has begun. The last prompt token is timed as decoding."""

    prompt_tokens: int
    cached_tokens: int  # prompt tokens that an earlier call had prefilled
    generated_tokens: int  # without the end token
    prompt_tokens_per_second: float | None  # counts only the tokens that were not cached
    generated_tokens_per_second: float | None


class Completion:
    """An iterator of text, made by `LanguageModel.complete`. Work begins when the first text is asked for."""

    def __init__(self, scheduler: Scheduler, request: Request, detokenizer: Detokenizer) -> None:
        self.text = ""  # all that has been given out
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None  # None while it runs, and if it was closed early
        self._scheduler = scheduler
        self._request = request
        self._detokenizer = detokenizer
        self._state: RequestState | None = None  # None until the request is submitted
        self._is_closed = False

    @property
    def reasoning(self) -> str:
        """The reasoning so far, from a model that keeps it apart from its answer, as gpt-oss does."""
        return self._detokenizer.reasoning

    @property
    def stats(self) -> Stats:
        state = self._state or RequestState(self._request, Wakeups())  # an empty state, if work has not begun
        return Stats(
            prompt_tokens=len(self._request.prompt),
            cached_tokens=state.reused,
            generated_tokens=len(self.tokens),
            prompt_tokens_per_second=_rate(state.prefilled, state.prefill_seconds),
            # `steps` includes the end token, which takes as long as any. There is no rate until a token is given out.
            generated_tokens_per_second=_rate(state.steps if self.tokens else 0, state.decode_seconds),
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            while not self._is_closed:
                if text := self._next_text():
                    self.text += text
                    return text
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def close(self) -> None:
        """Stops the work. Dropping the completion does too."""
        self._is_closed = True
        if self._state:
            self._scheduler.cancel(self._state)

    def _next_text(self) -> str:
        """Returns the text of the next token. If none is ready, it waits for progress and returns ""."""
        if not self._state:
            self._state = self._scheduler.submit(self._request, Wakeups())
            weakref.finalize(self, self._scheduler.cancel, self._state)
        state = self._state
        is_done = state.is_done  # looked at first, since tokens may be added in the meantime
        if len(self.tokens) < len(state.tokens):
            self.tokens.append(state.tokens[len(self.tokens)])
            text = self._detokenizer.add(self.tokens[-1])
            if self._detokenizer.has_stopped:
                self._end("stop")
            return text
        if is_done:
            self._scheduler.issue_warnings()
            if state.error:
                raise state.error
            self._end("stop" if state.decoded and state.decoded.ending == END_TOKEN else "length")
            return self._detokenizer.flush()
        self._scheduler.mark_read(state, len(self.tokens))  # decoding waits if it gets too far ahead of this
        self._scheduler.wait(state.wakeups)
        return ""

    def _end(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self.close()


def _rate(tokens: int, seconds: float) -> float | None:
    return tokens / seconds if tokens and seconds else None
