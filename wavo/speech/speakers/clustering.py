"""Finds the speakers among a recording's windows, by average linkage and then a few rounds of k-means."""

from typing import NamedTuple

import numpy as np

from wavo.graph.weights import Floats
from wavo.speech.speakers.voices import Windows

_LONG_SECONDS = 1.0  # a shorter window says too little of its voice to found a group
_MOST_LINKED = 6000  # windows, since linkage is quadratic; of more, evenly spread ones are taken
_LEAST_SHARE = 0.003  # of the speech, in a group that counts as a speaker
_MINOR_SHARE, _MINOR_DISCOUNT = 0.25, 0.1  # a group this much smaller than another joins it at a cosine so much lower
_NOISE_SECONDS = 1.2  # an embedding of so much speech is half voice and half noise, which lowers all its cosines
_REFINEMENTS = 3


class _Rules(NamedTuple):
    link: float  # the mean cosine of their windows, at which two groups are joined
    merge: float  # the cosine of their true centres, at which two groups are one speaker
    least_seconds: float  # of speech, in a group that counts as a speaker


# The first finds an unknown number of speakers. The others are tried in turn while it finds fewer than were stated.
_RULES = _Rules(0.4, 0.6, 2.5), _Rules(0.4, 0.6, 0.75), _Rules(0.5, 0.7, 0.75)


class _Group(NamedTuple):
    total: Floats  # the sum of its windows' embeddings
    seconds: float

    def joined(self, other: "_Group") -> "_Group":
        return _Group(self.total + other.total, self.seconds + other.seconds)


def speakers_in(windows: Windows, count: int | None) -> Floats:
    """Returns each speaker's embedding, of unit length. With a `count` there are so many, unless too few differ."""
    groups = _groups_in(windows, _RULES[0])
    if count and len(groups) < count:
        groups = _groups_in(windows, _RULES[1])
    if count and len(groups) < count and len(finer := _groups_in(windows, _RULES[2])) >= count:
        groups = finer
    while count and len(groups) > count:
        seconds = np.array([group.seconds for group in groups])
        costs = (1 - _cosines(groups)) * np.outer(seconds, seconds) / np.add.outer(seconds, seconds)  # Ward's
        groups = _with_best_pair_joined(groups, -costs)
    return _refined(windows, _unit(np.array([group.total for group in groups])))


def _groups_in(windows: Windows, rules: _Rules) -> list[_Group]:
    lengths = windows.spans[:, 1] - windows.spans[:, 0]
    chosen = np.flatnonzero(lengths >= min(_LONG_SECONDS, lengths.max()))
    step = -(-len(chosen) // _MOST_LINKED)
    groups = _linked(windows.embeddings[chosen[::step]], step * windows.seconds[chosen[::step]], rules.link)
    least = max(rules.least_seconds, _LEAST_SHARE * float(windows.seconds.sum()))
    least = min(least, max(group.seconds for group in groups))  # the largest always counts
    groups = [group for group in groups if group.seconds >= least]
    while len(groups) > 1:
        seconds = np.array([group.seconds for group in groups])
        is_minor = np.minimum.outer(seconds, seconds) < _MINOR_SHARE * np.maximum.outer(seconds, seconds)
        sureness = np.sqrt(seconds / (seconds + _NOISE_SECONDS))  # a centre's expected cosine to its true voice
        least_cosines = np.minimum(rules.merge * np.outer(sureness, sureness), rules.merge - _MINOR_DISCOUNT * is_minor)
        cosines = _cosines(groups)
        may_merge = (cosines >= least_cosines) & ~np.eye(len(groups), dtype=bool)
        if not may_merge.any():
            break
        groups = _with_best_pair_joined(groups, np.where(may_merge, cosines, -np.inf))
    return groups


def _linked(embeddings: Floats, seconds: Floats, least_cosine: float) -> list[_Group]:
    """Average linkage, by the nearest-neighbour chain: follow nearest neighbours until two are each other's nearest.

    Two groups' mean cosine is the product of their means, so no matrix of all pairs is kept.
    """
    groups = [_Group(embedding, float(length)) for embedding, length in zip(embeddings, seconds, strict=True)]
    means = embeddings.copy()
    sizes = np.ones(len(groups), np.float32)
    is_open = np.ones(len(groups), bool)
    finished = []
    chain: list[int] = []
    while is_open.any():
        chain = chain or [int(is_open.argmax())]
        last = chain[-1]
        is_open[last] = False  # so that it is not its own neighbour
        cosines = np.where(is_open, np.vecdot(means, means[last]), -np.inf)  # `@` would wake threads for so little
        nearest = int(cosines.argmax())
        if cosines[nearest] < least_cosine:  # joining others can bring none of them nearer
            finished.append(groups[chain.pop()])
        elif nearest in chain:  # the one before, unless equal windows have made a ring
            del chain[chain.index(nearest) :]
            groups[nearest] = groups[nearest].joined(groups[last])
            sizes[nearest] += sizes[last]
            means[nearest] = groups[nearest].total / sizes[nearest]
        else:
            is_open[last] = True
            chain.append(nearest)
    return finished


def _with_best_pair_joined(groups: list[_Group], merits: Floats) -> list[_Group]:
    others = np.where(np.eye(len(groups), dtype=bool), -np.inf, merits)
    first, second = divmod(int(others.argmax()), len(groups))
    rest = [group for index, group in enumerate(groups) if index not in (first, second)]
    return [*rest, groups[first].joined(groups[second])]


def _refined(windows: Windows, centres: Floats) -> Floats:
    for _ in range(_REFINEMENTS):
        nearest = (windows.embeddings @ centres.T).argmax(axis=1)
        for speaker in np.unique(nearest):
            centres[speaker] = windows.seconds[nearest == speaker] @ windows.embeddings[nearest == speaker]
        centres = _unit(centres)
    return centres


def _cosines(groups: list[_Group]) -> Floats:
    centres = _unit(np.array([group.total for group in groups]))
    return centres @ centres.T


def _unit(vectors: Floats) -> Floats:
    scaled: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return scaled
