"""Names the language of words from their text, for a model that reads many languages but cannot say which it hears."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from wavo.languages import UNDETERMINED, odds_of_text
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.mismatch import is_garbled
from wavo.speech.recognize.questions import Odds
from wavo.speech.words.segments import sentences
from wavo.speech.words.timed import TimedWord, text_of

# A text of n words names its language if that is `_ONE_WORD_RATIO` / n² times as likely as any other, and at least
# `_LEAST_RATIO` times. A sentence is then named wrongly less than once in a hundred.
_ONE_WORD_RATIO, _LEAST_RATIO = 150.0, 3.0
_LEAST_WORDS = 4  # for a sentence to differ from those around it; "No, no." belongs to many languages
_PLAUSIBLE = 0.01  # the probability with which a sentence may take the language of those around it
_LACKING_RATIO = 4.0  # by which a language that the model lacks is discounted; Bosnian is always near Croatian
_HESITATIONS = {"um", "uh", "er", "eh", "ah", "hm", "hmm", "mm", "mmhmm"}  # they would pass for Portuguese or German


def labelled_by_text(hypothesis: Hypothesis, languages: Collection[str], expected: str) -> Hypothesis:
    """Gives each sentence its language among `languages`, or UNDETERMINED. `expected` is a guess, to settle a doubt."""
    groups = list(sentences(hypothesis.words))
    telling = list(map(_telling_words, groups))
    odds = [_odds(words, languages) for words in telling]
    own = [
        _surely(each, len(words)) if sum(len(word.letters) > 1 for word in words) >= _LEAST_WORDS else None
        for words, each in zip(telling, odds, strict=True)
    ]
    everything = [word for words in telling for word in words]
    overall = _surely(_odds(everything, languages), len(everything))
    labelled = []
    for index, words in enumerate(groups):
        before = next(filter(None, reversed(own[:index])), None)
        after = next(filter(None, own[index:]), None)
        candidates = [] if is_garbled(words) else [before, after, overall, expected]
        language = own[index] or _likeliest_of(candidates, odds[index])
        labelled += [replace(word, language=language if language in languages else UNDETERMINED) for word in words]
    named = [word.language for word in labelled if word.language != UNDETERMINED]
    language = max(named, key=named.count, default=UNDETERMINED)
    lacking = next((each for each in own if each and each not in languages), None)
    return replace(hypothesis, words=labelled, language=language, spoken=language, sounds_like=lacking)


def _telling_words(sentence: Sequence[TimedWord]) -> list[TimedWord]:
    return [] if is_garbled(sentence) else [word for word in sentence if word.letters not in _HESITATIONS]


def _odds(words: Sequence[TimedWord], languages: Collection[str]) -> Odds:
    """The classifier's probabilities, with those of languages that the model lacks discounted."""
    if not words:
        return {}
    found = odds_of_text(text_of(words))
    known = {language: score for language, score in found.items() if language in languages}
    best = max(found, key=found.__getitem__)
    return known if best in known else {best: found[best] / _LACKING_RATIO, **known}


def _surely(odds: Odds, word_count: int) -> str | None:
    first, second, *_ = *sorted(odds.values(), reverse=True), 0.0, 0.0
    is_sure = first and first >= max(_ONE_WORD_RATIO / word_count**2, _LEAST_RATIO) * second
    return max(odds, key=odds.__getitem__) if is_sure else None


def _likeliest_of(candidates: Sequence[str | None], odds: Odds) -> str:
    plausible = [each for each in candidates if each and (not odds or odds.get(each, 0.0) >= _PLAUSIBLE)]
    return max(plausible, key=lambda language: odds.get(language, 0.0), default=UNDETERMINED)
