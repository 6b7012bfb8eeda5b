"""One step of each beam search."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wavo.backends.reference.pick import follow, refund_of
from wavo.graph import ops, search
from wavo.graph.rows import Table, advance
from wavo.graph.search import BEAM, CANDIDATE, DEAD, NODE, SEARCH, LoopRule, StopRules
from wavo.graph.weights import Floats

Records = NDArray[np.void]


class _Extension(NamedTuple):
    """A beam with one of its candidates."""

    score: float
    parent: int
    token: int
    logprob: float
    state: int
    bonus: float


def beam_step(
    op: ops.BeamStep,
    table: Table,
    candidates: Floats,
    searches: Floats,
    edges: Floats | None,
    lineage: Floats,
    out: Floats,
) -> None:
    for first, (settings,) in enumerate(searches.view(SEARCH)):
        own = slice(first, first + settings["beams"])
        rows = table[own]
        if settings["beams"] and rows["token"][0] >= 0:
            slots = rows["fork"][0] + np.arange(settings["beams"] * settings["max_tokens"]).reshape(len(rows), -1)
            nodes = lineage.view(NODE)[slots, 0]
            results = out.view(BEAM)[own, rows["step"][0]]
            _step(op, settings, rows, candidates.view(CANDIDATE)[own], edges, nodes, results)
            lineage.view(NODE)[slots, 0] = nodes
        else:
            rows["step"] += 1


def _step(
    op: ops.BeamStep,
    settings: np.void,
    rows: Table,
    candidates: Records,
    edges: Floats | None,
    nodes: Records,
    results: Records,
) -> None:
    """`nodes` is the search's lineage, as [beams, steps]."""
    step = int(rows["end"][0] - 1 - rows["fork"][0])
    if (candidates["token"][:, 0] == ops.NOT_FINITE).any():
        return _end(rows, results, search.FAULTY)
    rules = StopRules(*map(LoopRule._make, zip(*(settings[field].tolist() for field in LoopRule._fields), strict=True)))
    best_mean = nodes["best_mean"][0, step - 1] if step else DEAD
    growing: list[_Extension] = []
    for each in _in_turns(list(_extensions(op, settings, rows, candidates, edges, nodes[:, :step])), edges):
        ending, kept = search.END_TOKEN, step
        if each.token not in op.end_tokens:
            tokens = [*nodes["token"][each.parent, :step].tolist(), each.token]
            ending, kept = rules.ending(tokens, settings["max_tokens"])
        if not ending:
            growing.append(each)
        elif each.score / (step + 1) > best_mean:
            best_mean = each.score / (step + 1)
            final = results[["ending", "final_parent", "final_token", "final_logprob", "kept"]]
            final[0] = ending, each.parent, each.token, each.logprob, kept
        if len(growing) == len(rows):
            break
    if not growing or best_mean >= growing[0].score / (step + 1):
        return _end(rows, results, search.OVER)

    growing += [growing[0]._replace(score=DEAD)] * (len(rows) - len(growing))
    past = nodes[["slot", "token"]][:, :step]
    past[:] = past[[each.parent for each in growing]]
    nodes[:, step] = [(rows["slot"][each.parent], each.token, each.score, each.bonus, best_mean) for each in growing]
    results[["status", "parent", "token", "logprob", "state"]] = [
        (search.GROWING, each.parent, each.token, each.logprob, each.state) for each in growing
    ]
    rows["token"] = results["token"]
    rows["state"] = results["state"]
    return advance(rows, 1)


def _extensions(
    op: ops.BeamStep, settings: np.void, rows: Table, candidates: Records, edges: Floats | None, past: Records
) -> Iterator[_Extension]:
    step = past.shape[1]
    starts = past[["score", "bonus"]][:, -1].tolist() if step else [(0.0, settings["bonus"])]
    for parent, (score, bonus) in enumerate(starts):
        for token, logprob in candidates[parent, : settings["candidates"]].tolist() if score > DEAD else ():
            gain, state = follow(rows[parent], edges, token)
            earned = bonus if token in settings["bonus_tokens"] else 0.0
            penalty = search.FORBIDDEN if token in op.end_tokens and step < settings["min_tokens"] else 0.0
            yield _Extension(score + logprob + gain + earned + penalty, parent, token, logprob, state, bonus - earned)


def _in_turns(extensions: list[_Extension], edges: Floats | None) -> list[_Extension]:
    by_score = sorted(extensions, key=lambda each: -each.score)
    after_refunds = sorted(extensions, key=lambda each: refund_of(edges, each.state) - each.score)
    return list(dict.fromkeys(itertools.chain.from_iterable(zip(by_score, after_refunds, strict=True))))


def _end(rows: Table, results: Records, status: int) -> None:
    results["status"] = status
    rows["token"] = ops.NOT_PICKED
    rows["step"] += 1
