"""Notices speech that a model has probably misread for lack of its language, where no other can check it."""

from collections.abc import Sequence

from wavo.languages import AUTO
from wavo.notices import Notice, NoticeKind
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.words.segments import sentences
from wavo.speech.words.timed import TimedWord

# Speech is suspect if its negative log-likelihood (NLL, in nats) exceeds a drift for each token, plus a threshold.
_LEAST_TOKENS = 12  # needed to judge a whole recording
_WHOLE_DRIFT = 1 / 3  # for a whole recording; hard speech in the right language stays under it
_WHOLE_THRESHOLD = 3.0  # allows for a name or two
_PART_DRIFT = 0.45  # for a part of one; it is higher, since any long recording has hard stretches
_PART_THRESHOLD = 12.0
_CONFIDENT_NLL = 0.2  # a chunk with less than this for each token is confident
_CONFIDENT_SHARE = 0.25  # with this share of tokens in confident chunks, not all speech is in another language


class LanguageMismatch:
    """Finds speech in a language that the model lacks, by its tokens' negative log-likelihood.

    The model then writes fluent text that nobody said, and only its low confidence shows it. The whole recording is
    judged by its mean, and its parts by a CUSUM: a running sum of the NLL above the drift, from 0 to the threshold.
    """

    def __init__(self, language: str | None) -> None:  # the model's only one, or None if it has many
        self._lacking = (
            f"another language than the model's ({language})" if language else "a language that the model lacks"
        )
        self._goes_by_sentence = not language  # such a model is sure enough of its own languages for one to stand out
        self._tokens = 0
        self._confident_tokens = 0
        self._nll = 0.0
        self._start = self._end = 0.0
        self._cusum = 0.0
        self._cusum_start = 0.0  # when it last left zero
        self._parts: dict[float, float] = {}  # the end of each part that reached the threshold, by its start

    def add(self, hypothesis: Hypothesis) -> None:
        chunk = hypothesis.chunk
        count, nll = _tokens_and_nll(hypothesis.words)
        if not count:
            return
        if not self._tokens:
            self._start = chunk.start
        self._end = max(self._end, chunk.end)
        self._tokens += count
        self._nll += nll
        if nll < _CONFIDENT_NLL * count:
            self._confident_tokens += count
        if not self._cusum:
            self._cusum_start = chunk.start
        self._cusum = min(max(self._cusum + nll - _PART_DRIFT * count, 0.0), _PART_THRESHOLD)
        if self._cusum == _PART_THRESHOLD:
            self._parts[self._cusum_start] = chunk.end
        elif self._goes_by_sentence:
            self._parts |= {words[0].start: words[-1].end for words in sentences(hypothesis.words) if is_garbled(words)}

    def notices(self) -> list[Notice]:
        is_unlikely = self._tokens >= _LEAST_TOKENS and self._nll > _WHOLE_DRIFT * self._tokens + _WHOLE_THRESHOLD
        is_only_in_parts = self._parts and self._confident_tokens > _CONFIDENT_SHARE * self._tokens
        if is_unlikely and not is_only_in_parts:
            return [self._notice("the speech", self._start, self._end)]
        parts = self._parts.items()
        return [self._notice(f"the speech from {start:.0f} to {end:.0f} s", start, end) for start, end in parts]

    def _notice(self, subject: str, start: float, end: float) -> Notice:
        message = f"{subject} is probably in {self._lacking}, or too unclear, so its text may be invented"
        return language_notice(message, start, end, remedy=AUTO)


def is_garbled(sentence: Sequence[TimedWord]) -> bool:
    """Whether a sentence may only spell out the sounds of another language."""
    count, nll = _tokens_and_nll(sentence)
    return count >= _LEAST_TOKENS and nll > _PART_DRIFT * count + _WHOLE_THRESHOLD


def _tokens_and_nll(words: Sequence[TimedWord]) -> tuple[int, float]:
    logprobs = [logprob for word in words if not word.is_sought for logprob in word.logprobs]
    return len(logprobs), -sum(logprobs)


def language_notice(message: str, start: float, end: float, remedy: str | None) -> Notice:
    """`remedy` is the `language` that would help."""
    options = {"language": remedy} if remedy else {}
    return Notice(kind=NoticeKind.LANGUAGE, message=message, start=round(start, 3), end=round(end, 3), remedy=options)
