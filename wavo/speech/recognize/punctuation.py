"""Parts of plans that get punctuation out of a model which has left it out of English.

Moonshine base writes one clip in 15 with no marks, and in lively talk may stop writing them. Other languages have other
marks, and are left as they are.
"""

import difflib
import itertools
from dataclasses import replace

from wavo.engine.request import Bonus
from wavo.languages import ENGLISH
from wavo.output.breaks import mark_strength
from wavo.speech.chunking.chunk import vad_frames
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.questions import Attempt, Steps, decode
from wavo.speech.recognize.recognizer import Recognizer
from wavo.speech.words.timed import TimedWord

_LEAST_WORDS = 8  # text with fewer words may well need no punctuation
_MARKS = ",.?"
_MARK_BONUSES = 2.0, 4.0  # added to a beam's log-probability for its first mark; tried in turn
_LEAST_KEPT = 0.9  # the share of the words that a new decoding must keep, since an early full stop may end it
_LONGEST_RUN = 30  # words with no mark between them; few written sentences have more
_MARGIN = vad_frames(0.1)  # VAD frames on each side of a run that is read again


def with_any_mark(recognizer: Recognizer, attempt: Attempt, hypothesis: Hypothesis) -> Steps[Hypothesis]:
    """Decodes text that has no punctuation again, with a bonus for a first mark. The model then writes the rest."""
    may_retry = recognizer.model.can_search and recognizer.decoding.written(attempt.language) == ENGLISH
    if not may_retry or hypothesis.truncated or len(hypothesis.words) < _LEAST_WORDS or _has_mark(hypothesis):
        return hypothesis
    for score in _MARK_BONUSES:
        (again,) = yield from decode([attempt._replace(bonus=_bonus(recognizer, score))])
        if _has_mark(again) and not again.truncated and len(again.words) >= _LEAST_KEPT * len(hypothesis.words):
            return again  # it needs no `checked_against_vad`, as the same speech was accepted in `hypothesis`
    return hypothesis


def with_runs_broken(recognizer: Recognizer, spoken: str, hypothesis: Hypothesis) -> Steps[Hypothesis]:
    """Reads each long run of words with no mark again by itself. Only its punctuation and capitals are taken over."""
    # Unlike `with_any_mark`, this skips translations. A run is cut out by word times, and theirs are only rough.
    if spoken != ENGLISH or hypothesis.truncated:
        return hypothesis
    chunk = hypothesis.chunk
    words = list(hypothesis.words)
    ends = [index for index, word in enumerate(words[:-1], 1) if mark_strength(word.text)]
    for first, stop in itertools.pairwise([0, *ends, len(words)]):
        if stop - first > _LONGEST_RUN:
            start, end = (vad_frames(time - chunk.start) for time in (words[first].start, words[stop - 1].end))
            attempt = Attempt(chunk.part(max(start - _MARGIN, 0), end + _MARGIN), spoken, is_prompted=False)
            # Both bonuses go in one round, since each round may hold the chunk back for a whole batch.
            attempts = [attempt._replace(bonus=_bonus(recognizer, score)) for score in _MARK_BONUSES]
            for again in (yield from decode(attempts)):
                words[first:stop] = _styled_as(words[first:stop], again.words)
                if any(mark_strength(word.text) for word in words[first : stop - 1]):
                    break
    return replace(hypothesis, words=words)


def _styled_as(words: list[TimedWord], others: list[TimedWord]) -> list[TimedWord]:
    """The words, each written as its like among the others. Those at the ends stay: the others were cut there."""
    letters = [word.letters for word in words], [word.letters for word in others]
    styled = list(words)
    for first, other, count in difflib.SequenceMatcher(None, *letters, autojunk=False).get_matching_blocks():
        for index, like in enumerate(others[other : other + count], first):
            # The last of the others is never copied, wherever it matches: its mark may be due only to the cut.
            if 0 < index < len(words) - 1 and like is not others[-1]:
                styled[index] = replace(words[index], text=like.text)
    return styled


def _bonus(recognizer: Recognizer, score: float) -> Bonus:
    return Bonus(recognizer.tokenizer.tokens_of(_MARKS), score)


def _has_mark(hypothesis: Hypothesis) -> bool:
    return any(mark_strength(word.text) for word in hypothesis.words)
