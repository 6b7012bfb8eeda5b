"""Gives each word the speaker whose voice is heard in it."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wavo.graph.weights import Floats
from wavo.output.breaks import ends_sentence, mark_strength
from wavo.speech.speakers.clustering import speakers_in
from wavo.speech.speakers.voices import Windows
from wavo.speech.words.timed import TimedWord

# What a change of speaker must gain, in cosine × seconds. Turns mostly change between sentences, and a window that
# holds two voices leaves it open which of them has the word or two between.
_CHANGE_COSTS = {"sentence": 0.0, "pause or mark": 0.02, "elsewhere": 0.06}
_PAUSE_SECONDS = 0.3
_LEAST_WORD_SECONDS = 0.1


def with_speakers(words: Sequence[TimedWord], windows: Windows, count: int | None) -> list[TimedWord]:
    """The words, with speakers "1", "2" and so on by their first word."""
    if not (words and len(windows.seconds)):
        return [replace(word, speaker="1") for word in words]
    cosines = windows.embeddings @ speakers_in(windows, count).T
    scores = np.array([_scores_of(word, windows, cosines) for word in words])
    path = _best_path(scores, list(itertools.starmap(_change_cost, itertools.pairwise(words))))
    numbers = {speaker: str(number) for number, speaker in enumerate(dict.fromkeys(path), 1)}
    return [replace(word, speaker=numbers[speaker]) for word, speaker in zip(words, path, strict=True)]


def _scores_of(word: TimedWord, windows: Windows, cosines: Floats) -> Floats:
    """The word's length, times each speaker's cosine to the windows over it. Those centred on it count most."""
    starts, ends = windows.spans.T
    after = int(np.searchsorted(starts, np.float32(word.middle)))
    near = slice(max(after - 4, 0), after + 1)  # at most four windows overlap
    depths = np.minimum(word.middle - starts[near], ends[near] - word.middle)
    weights = depths.clip(min=0) if depths.max() > 0 else depths == depths.max()  # outside all, the nearest counts
    scores: Floats = max(word.end - word.start, _LEAST_WORD_SECONDS) * np.average(
        cosines[near], axis=0, weights=weights
    )
    return scores


def _change_cost(word: TimedWord, following: TimedWord) -> float:
    pause = following.start - word.end
    if ends_sentence(word.text, word.language, following.text) or pause > 2 * _PAUSE_SECONDS:
        return _CHANGE_COSTS["sentence"]
    return _CHANGE_COSTS["pause or mark" if pause > _PAUSE_SECONDS or mark_strength(word.text) else "elsewhere"]


def _best_path(scores: Floats, costs: Sequence[float]) -> list[int]:
    """The speaker of each word for which the scores, less the cost of each change, sum highest: Viterbi's algorithm."""
    speakers = np.arange(scores.shape[1])
    totals = scores[0].astype(np.float64)
    origins = np.empty((len(costs), len(speakers)), np.int32)
    for origin, own, cost in zip(origins, scores[1:], costs, strict=True):
        changed = totals.max() - cost
        origin[:] = np.where(totals >= changed, speakers, totals.argmax())
        totals = np.maximum(totals, changed) + own
    path = [int(totals.argmax())]
    for origin in origins[::-1]:
        path.append(int(origin[path[-1]]))
    return path[::-1]
