"""The ops that choose tokens. `edges` is a logit bias; `graph/ops.py` and `graph/search.py` explain the records."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wavo.graph import ops, search
from wavo.graph.rows import Table, advance
from wavo.graph.search import BEAM, CANDIDATE, DEAD, NODE, SEARCH, LoopRule, StopRules
from wavo.graph.weights import Floats

Records = NDArray[np.void]


def sample(table: Table, logits: Floats, edges: Floats | None, draws: Floats | None, out: Floats) -> None:
    for index, (row, row_logits) in enumerate(zip(table, logits, strict=True)):
        scores = _biased(row_logits, row, edges)
        is_finite = np.isfinite(row_logits).all()
        token = int(scores.argmax())
        if draws is not None and is_finite:
            draw = draws[index].view(ops.DRAW)[0]
            if draw["temperature"] > 0:
                token = _drawn(scores, draw, row["step"])
        pairs = out[index].reshape(-1, 2)  # (token, log-probability) for each step
        pairs[row["step"]] = (token if is_finite else ops.NOT_FINITE), _log_softmax(row_logits)[token]
        row["token"] = token  # `row` is a view, so the table's next step starts from this
        _, row["state"] = _follow(row, edges, token)
    advance(table, 1)


def candidates(op: ops.Candidates, table: Table, logits: Floats, edges: Floats | None) -> Floats:
    out = np.zeros((len(table), op.count), CANDIDATE)
    for row, row_logits, best in zip(table, logits, out, strict=True):
        tokens = _ranked(_biased(row_logits, row, edges))[: op.count]
        best["token"] = tokens if np.isfinite(row_logits).all() else ops.NOT_FINITE
        best["logprob"] = _log_softmax(row_logits)[tokens]
    return out.view(np.float32)


def transduce(
    op: ops.Transduce, table: Table, logits: Floats, durations: Floats, edges: Floats | None, out: Floats
) -> None:
    for row, row_logits, row_durations, emissions in zip(table, logits, durations, out.view(ops.EMISSION), strict=True):
        step = row["step"]
        row["step"] += 1
        if row["source"] >= row["source_end"]:
            emissions[step] = ops.NOT_SAMPLED
            continue
        scores = _biased(row_logits, row, edges)
        token = int(row_logits.argmax())
        if token != op.blank or scores[op.blank] < row_logits[op.blank]:
            token = int(scores[: op.blank].argmax())
            row["token"] = token
            _, row["state"] = _follow(row, edges, token)
            row["position"] += 1
            row["slot"] ^= 1
        must_move = token == op.blank or row["symbols"] + 1 >= op.max_symbols
        duration = max(int(row_durations.argmax()), int(must_move))
        row["source"] += duration
        row["symbols"] = 0 if duration else row["symbols"] + 1
        is_finite = np.isfinite(row_logits).all()
        emissions[step] = (token if is_finite else ops.NOT_FINITE), _log_softmax(row_logits)[token], duration


def _follow(row: np.void, edges: Floats | None, token: int) -> tuple[float, int]:
    """Returns what the token adds to a beam's score, and the next state of the logit bias."""
    if edges is None:
        return 0.0, row["fallback_state"]
    for state, refund in ((row["state"], 0.0), (row["fallback_state"], _refund_of(edges, row["state"]))):
        leaving = _edges_from(edges, state)
        for edge in leaving[leaving["token"] == token]:  # there is at most one
            return edge["bias"] - refund, edge["next_state"]
    return -refund, row["fallback_state"]  # with no edge in either state, the beam only gives back its bias


def _refund_of(edges: Floats | None, state: int) -> float:  # the bias earned so far in an unfinished phrase
    return 0.0 if edges is None else float(edges.reshape(-1).view(ops.EDGE)[state]["refund"])


def _edges_from(edges: Floats, state: int) -> NDArray[np.void]:
    listed = edges.reshape(-1).view(ops.EDGE)
    return listed[state : listed[state]["stop"]]


def _biased(logits: Floats, row: np.void, edges: Floats | None) -> Floats:
    scores = logits.copy()
    if edges is not None:
        for state in (row["fallback_state"], row["state"]):  # the state's own edges override the fallback's
            leaving = _edges_from(edges, state)
            scores[leaving["token"]] = logits[leaving["token"]] + leaving["bias"]
    return scores


def _log_softmax(logits: Floats) -> Floats:
    below_best = logits - logits.max()
    logprobs: Floats = below_best - np.log(np.exp(below_best).sum())
    return logprobs


def _ranked(scores: Floats) -> NDArray[np.intp]:
    return np.argsort(-scores, kind="stable")


def _drawn(scores: Floats, draw: np.void, step: int) -> int:
    weights = np.exp((scores.astype(np.float64) - scores.max()) / draw["temperature"])
    kept = _ranked(scores)[: int(draw["top_k"]) or None]
    if draw["top_p"] < 1:
        kept = kept[: _first_past(weights[kept], draw["top_p"]) + 1]
    else:
        kept.sort()  # without top_p, tokens are drawn in the order of their ids
    return int(kept[_first_past(weights[kept], draw["uniforms"][step])])


def _first_past(weights: NDArray[np.float64], fraction: float) -> int:
    running = np.cumsum(weights)
    return int(np.searchsorted(running, fraction * running[-1], side="right"))  # the first index to pass it


class _Extension(NamedTuple):
    """A beam with one of its candidates."""

    score: float
    parent: int  # the beam's index in its search
    token: int
    logprob: float
    state: int  # the logit bias's state after the token
    bonus: float  # what the beam can still earn by taking one of its search's `bonus_tokens`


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
        beams = slice(first, first + settings["beams"])
        rows = table[beams]
        if settings["beams"] and rows["token"][0] >= 0:  # the first row of a search that has not ended
            slots = rows["fork"][0] + np.arange(settings["beams"] * settings["max_tokens"]).reshape(len(rows), -1)
            nodes = lineage.view(NODE)[slots, 0]
            results = out.view(BEAM)[beams, rows["step"][0]]
            _step(op, settings, rows, candidates.view(CANDIDATE)[beams], edges, nodes, results)
            lineage.view(NODE)[slots, 0] = nodes
        else:  # a search that has ended, or a later row of any search, for which `rows` is empty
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
    """Takes one step of one search. `nodes` is the search's lineage, as [beams, steps]."""
    step = int(rows["end"][0] - 1 - rows["fork"][0])  # the number of tokens chosen so far
    if (candidates["token"][:, 0] == ops.NOT_FINITE).any():
        return _end(rows, results, search.FAULTY)
    by_field = [settings[field].tolist() for field in LoopRule._fields]  # each field has a value for each rule
    rules = StopRules(*map(LoopRule._make, zip(*by_field, strict=True)))
    best_mean = nodes["best_mean"][0, step - 1] if step else DEAD  # the score per token of the best finished hypothesis
    growing: list[_Extension] = []
    for each in _interleaved(list(_extensions(op, settings, rows, candidates, edges, nodes[:, :step])), edges):
        ending = search.END_TOKEN
        kept = step  # how many tokens the hypothesis keeps, if it ends here
        if each.token not in op.end_tokens:
            tokens = [*nodes["token"][each.parent, :step].tolist(), each.token]
            ending, kept = rules.ending(tokens, settings["max_tokens"])
        if not ending:
            growing.append(each)
        elif each.score / (step + 1) > best_mean:
            best_mean = each.score / (step + 1)
            final = results[["ending", "final_parent", "final_token", "final_logprob", "kept"]]  # a view of them
            final[0] = ending, each.parent, each.token, each.logprob, kept
        if len(growing) == len(rows):
            break
    if not growing or best_mean >= growing[0].score / (step + 1):
        return _end(rows, results, search.OVER)

    growing += [growing[0]._replace(score=DEAD)] * (len(rows) - len(growing))  # spare rows get dead beams
    past = nodes[["slot", "token"]][:, :step]
    past[:] = past[[each.parent for each in growing]]  # each beam takes over its parent's history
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
        offered = candidates[parent, : settings["candidates"]].tolist() if score > DEAD else []
        for token, logprob in offered:
            gain, state = _follow(rows[parent], edges, token)
            earned = bonus if token in settings["bonus_tokens"] else 0.0
            penalty = search.FORBIDDEN if token in op.end_tokens and step < settings["min_tokens"] else 0.0
            yield _Extension(score + logprob + gain + earned + penalty, parent, token, logprob, state, bonus - earned)


def _interleaved(extensions: list[_Extension], edges: Floats | None) -> list[_Extension]:
    """Ranks alternately by score and by score less any refund, so that half-begun phrases cannot crowd out the rest."""
    by_score = sorted(extensions, key=lambda each: -each.score)
    after_refunds = sorted(extensions, key=lambda each: _refund_of(edges, each.state) - each.score)
    return list(dict.fromkeys(itertools.chain.from_iterable(zip(by_score, after_refunds, strict=True))))


def _end(rows: Table, results: Records, status: int) -> None:
    results["status"] = status
    rows["token"] = ops.NOT_SAMPLED
    rows["step"] += 1
