"""Divides a chunk into utterances, and groups those into stretches of one language by the odds of each."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wavo.languages import UNDETERMINED, LanguageChoice
from wavo.speech.chunking.chunk import Chunk, stretches, vad_frames

_LEAST_PAUSE = vad_frames(0.2)  # VAD frames of a pause that parts two utterances
_LEAST_SPEECH = vad_frames(1.0)  # VAD frames of speech in an utterance; less says little about its language
_MOST_SPEECH = vad_frames(5.0)  # an utterance with more is cut even where it has no pause

# A language's score for an utterance is its log-probability, times the seconds of speech.
_LEAST_PROBABILITY = 0.003  # the floor, so that no single utterance rules a language out
_SWITCH_COST = 5.0  # a doubtful word or two cannot pay it, and a sentence easily does
# The cost of beginning in another language than the expected one. Also that of a switch where the overlap begins: that
# only has the chunk do without its overlap, which is better than reading it in the wrong language.
_FIRST_COST = 1.5
# An utterance beside a switch is placed by its pauses if it is shorter than this, and no language is as probable.
_FEW_WORDS_SECONDS, _SURE_PROBABILITY = 3.0, 0.8
_PAUSE_DISCOUNT = 1.0  # off the cost of a switch at a pause of a second or more, where people mostly switch


class Utterance(NamedTuple):
    """VAD frames [first, stop) of a chunk. A chunk's utterances meet in the middle of its pauses."""

    first: int
    stop: int
    speech: Chunk  # without the quiet at its ends
    pause: int  # VAD frames between its speech and the last one's


class Stretch(NamedTuple):
    """VAD frames [first, stop) of a chunk, all in one language."""

    first: int
    stop: int
    language: str

    def of(self, chunk: Chunk) -> Chunk:
        return chunk.part(self.first, self.stop if self.stop < len(chunk.voice) else None)  # the last has the overlap


def utterances_of(chunk: Chunk) -> list[Utterance]:
    """The chunk's utterances. Its overlap, which the next chunk begins with, is kept apart."""
    count = len(chunk.voice)
    is_speech = chunk.is_speech
    edges = sorted({0, count - chunk.overlap, count})
    cuts = [cut for first, stop in itertools.pairwise(edges) for cut in _cuts(chunk, is_speech, first, stop)]
    utterances: list[Utterance] = []
    spoken_until = 0
    for first, stop in itertools.pairwise(sorted(edges + cuts)):
        spoken = (first + np.flatnonzero(is_speech[first:stop])).tolist() or [first, stop]
        # The speech keeps a margin at each end, as long as the shortest pause.
        speech = chunk.part(max(spoken[0] - _LEAST_PAUSE, first), min(spoken[-1] + _LEAST_PAUSE, stop))
        pause = spoken[0] - spoken_until if utterances else 2 * spoken[0]  # a chunk begins in the middle of a pause
        utterances.append(Utterance(first, stop, replace(speech, overlap=0), pause))
        spoken_until = spoken[-1] + 1
    return utterances


def _cuts(chunk: Chunk, is_speech: np.typing.NDArray[np.bool_], first: int, stop: int) -> list[int]:
    """Cuts [first, stop) at its longest pause that leaves enough speech on both sides, and then cuts each side."""
    spoken = (first + np.flatnonzero(is_speech[first:stop])).tolist()
    if len(spoken) <= 2 * _LEAST_SPEECH:
        return []
    earliest, latest = spoken[_LEAST_SPEECH - 1], spoken[-_LEAST_SPEECH]
    start, end = max(stretches(~is_speech[earliest:latest]), key=lambda pause: pause[1] - pause[0], default=(0, 0))
    if end - start >= _LEAST_PAUSE:
        cut = earliest + (start + end) // 2
    elif len(spoken) > _MOST_SPEECH:
        cut = chunk.quietest(earliest, latest)
    else:
        return []
    return [*_cuts(chunk, is_speech, first, cut), cut, *_cuts(chunk, is_speech, cut, stop)]


def likeliest(odds: Mapping[str, float], choice: LanguageChoice) -> str | None:
    return max(filter(choice.allows, odds), key=odds.__getitem__, default=None)


def stretches_of(
    chunk: Chunk,
    utterances: Sequence[Utterance],
    odds: Sequence[Mapping[str, float]],
    choice: LanguageChoice,
    before: str,
    is_first: bool,
) -> list[Stretch]:
    """The best division into languages, by the Viterbi algorithm.

    `before` is the language of the speech before the chunk. If the chunk `is_first`, that is only the expected one.
    A stretch that lies wholly in the overlap is left to the next chunk.
    """
    own_stop = len(chunk.voice) - chunk.overlap
    languages = dict.fromkeys(filter(None, [before, *(likeliest(each, choice) for each in odds)]))
    if len(languages) > 1:  # an undetermined `before` stays a choice only if no utterance suggests a language
        languages.pop(UNDETERMINED, None)
    paths: dict[str, tuple[float, list[str]]] = {before: (0.0, [])}  # by its last language: the best score, and path
    for utterance, own_odds in zip(utterances, odds, strict=True):
        is_cheap = (is_first and not utterance.first) or utterance.first == own_stop
        pause = min(utterance.pause / vad_frames(1.0), 1.0)
        cost = _FIRST_COST if is_cheap else _SWITCH_COST - _PAUSE_DISCOUNT * pause
        best_score, best_path = max(paths.values())
        switched = best_score - cost, best_path
        arrivals = {language: max(paths.get(language, switched), switched) for language in languages}
        paths = {
            language: (score + _score(utterance, own_odds, language, choice), [*path, language])
            for language, (score, path) in arrivals.items()
        }
    _, path = max(paths.values())
    path = _snapped_to_pauses(path, utterances, odds, before=None if is_first else before)
    found = joined([Stretch(each.first, each.stop, language) for each, language in zip(utterances, path, strict=True)])
    return [stretch for stretch in found if stretch.first < own_stop]


def _snapped_to_pauses(
    path: Sequence[str], utterances: Sequence[Utterance], odds: Sequence[Mapping[str, float]], before: str | None
) -> list[str]:
    """Moves a switch past an utterance of unsure language, if the pause on its other side is clearly longer.

    A few words that end a foreign sentence often sound English, but people seldom switch in the middle of a sentence.
    """
    snapped = list(path)
    for index, (utterance, following) in enumerate(itertools.pairwise(utterances)):
        left = snapped[index - 1] if index else before
        right = snapped[index + 1]
        is_beside_switch = left not in (None, UNDETERMINED, right) and snapped[index] in (left, right)
        is_short = utterance.speech.speech_seconds < _FEW_WORDS_SECONDS
        is_unsure = is_short and max(odds[index].values(), default=0.0) < _SURE_PROBABILITY
        if left and is_beside_switch and is_unsure and abs(following.pause - utterance.pause) >= _LEAST_PAUSE:
            snapped[index] = left if following.pause > utterance.pause else right
    return snapped


def joined(parts: Sequence[Stretch]) -> list[Stretch]:
    """Joins neighbours that are in one language."""
    runs = [list(run) for _, run in itertools.groupby(parts, key=lambda part: part.language)]
    return [run[0]._replace(stop=run[-1].stop) for run in runs]


def share_of(language: str, odds: Mapping[str, float], choice: LanguageChoice) -> float:
    """The language's probability among those that are allowed. Where none is likely, each has an even chance."""
    allowed = sum(probability for other, probability in odds.items() if choice.allows(other))
    return odds.get(language, 0.0) / allowed if allowed > _LEAST_PROBABILITY else 0.5


def _score(utterance: Utterance, odds: Mapping[str, float], language: str, choice: LanguageChoice) -> float:
    return utterance.speech.speech_seconds * math.log(max(share_of(language, odds, choice), _LEAST_PROBABILITY))
