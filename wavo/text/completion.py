"""One generation as it grows: its text, its tokens, its speed and why it ended."""

import weakref
from dataclasses import dataclass
from typing import Literal, Self

from wavo.engine.request import Request, RequestState, Wakeups
from wavo.engine.scheduler import Scheduler
from wavo.graph.search import END_TOKEN
from wavo.text.detokenizer import Detokenizer

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A rate is None until there has been such work. The prompt's last token is read by the first step."""

    prompt_tokens: int
    cached_tokens: int  # those of the prompt that an earlier call had read
    generated_tokens: int  # without the end token
    prompt_tokens_per_second: float | None  # of those that were not cached already
    generated_tokens_per_second: float | None


class Completion:
    """An iterator of text, made by `LanguageModel.complete`. Work begins when the first is asked for."""

    def __init__(self, scheduler: Scheduler, request: Request, detokenizer: Detokenizer) -> None:
        self.text = ""  # all that has been given out
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None  # until it has ended by itself
        self._scheduler, self._request, self._detokenizer = scheduler, request, detokenizer
        self._state: RequestState | None = None
        self._is_closed = False

    @property
    def reasoning(self) -> str:
        """What a model that keeps it apart, as gpt-oss does, has thought so far on the way to its answer."""
        return self._detokenizer.reasoning

    @property
    def stats(self) -> Stats:
        state = self._state or RequestState(self._request, Wakeups())
        return Stats(
            prompt_tokens=len(self._request.prompt),
            cached_tokens=state.reused,
            generated_tokens=len(self.tokens),
            prompt_tokens_per_second=_rate(state.prefilled, state.prefill_seconds),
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
        """That of one more token, if there is one."""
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
        self._scheduler.mark_read(state, len(self.tokens))
        self._scheduler.wait(state.wakeups)
        return ""

    def _end(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self.close()


def _rate(tokens: int, seconds: float) -> float | None:
    return tokens / seconds if tokens and seconds else None
