"""Given another language, the model writes fluent text that nobody said. Only its own doubt gives that away."""

from wavo.notices import Notice
from wavo.speech.hypothesis import Hypothesis

_LEAST_TOKENS = 12
_USUAL_SURPRISE = 1 / 3  # of a token, in nats: hard speech in the right language stays under it
_ALLOWANCE = 3.0  # for a name or two
# Any long recording has hard stretches, so more is asked of a part.
_USUAL_SURPRISE_IN_PART, _ALLOWANCE_IN_PART = 0.45, 12.0
_CALM_SURPRISE, _CALM_SHARE = 0.2, 0.25  # with so many tokens in pieces that calm, not all of the speech is in doubt


class Doubt:
    def __init__(self, language: str) -> None:
        self._language = language
        self._tokens, self._calm_tokens, self._surprise = 0, 0, 0.0
        self._start = self._end = 0.0
        self._excess, self._excess_since = 0.0, 0.0  # of the latest stretch that was more surprising than usual
        self._parts: dict[float, float] = {}  # the end of each doubtful part, by its start

    def add(self, hypothesis: Hypothesis) -> None:
        piece, count, surprise = hypothesis.piece, len(hypothesis.logprobs), -sum(hypothesis.logprobs)
        if not count:
            return
        self._start, self._end = self._start if self._tokens else piece.start, max(self._end, piece.end)
        self._tokens, self._surprise = self._tokens + count, self._surprise + surprise
        self._calm_tokens += count if surprise < _CALM_SURPRISE * count else 0
        self._excess_since = self._excess_since if self._excess else piece.start
        self._excess = min(max(self._excess + surprise - _USUAL_SURPRISE_IN_PART * count, 0.0), _ALLOWANCE_IN_PART)
        if self._excess == _ALLOWANCE_IN_PART:
            self._parts[self._excess_since] = piece.end

    def notices(self) -> list[Notice]:
        is_doubtful = self._tokens >= _LEAST_TOKENS and self._surprise > _USUAL_SURPRISE * self._tokens + _ALLOWANCE
        if is_doubtful and not (self._parts and self._calm_tokens > _CALM_SHARE * self._tokens):
            return [self._notice("the speech", self._start, self._end)]
        return [
            self._notice(f"the speech from {start:.0f} to {end:.0f} s", start, end)
            for start, end in self._parts.items()
        ]

    def _notice(self, subject: str, start: float, end: float) -> Notice:
        message = (
            f"{subject} is probably in another language than the model's ({self._language}), or too unclear, so its "
            "text may be invented; with no -m, --language auto detects the language and reads it with Whisper"
        )
        return Notice(kind="language", message=message, start=round(start, 3), end=round(end, 3))
