"""Chooses tokens, one row at a time."""

import numpy as np
from numpy.typing import NDArray

from wavo.graph import ops
from wavo.graph.rows import Table, advance
from wavo.graph.search import CANDIDATE
from wavo.graph.weights import Floats


def pick(table: Table, logits: Floats, edges: Floats | None, draws: Floats | None, out: Floats) -> None:
    for index, (row, own) in enumerate(zip(table, logits, strict=True)):
        scores = _biased(own, row, edges)
        is_finite = np.isfinite(own).all()
        token = int(scores.argmax())
        if draws is not None and is_finite and (draw := draws[index].view(ops.DRAW)[0])["temperature"] > 0:
            token = _drawn(scores, draw, row["step"])
        out[index].reshape(-1, 2)[row["step"]] = token if is_finite else ops.NOT_FINITE, _log_softmax(own)[token]
        row["token"] = token
        _, row["state"] = follow(row, edges, token)
    advance(table, 1)


def candidates(op: ops.Candidates, table: Table, logits: Floats, edges: Floats | None) -> Floats:
    out = np.zeros((len(table), op.count), CANDIDATE)
    for row, own, best in zip(table, logits, out, strict=True):
        tokens = _ranked(_biased(own, row, edges))[: op.count]
        best["token"] = tokens if np.isfinite(own).all() else ops.NOT_FINITE
        best["logprob"] = _log_softmax(own)[tokens]
    return out.view(np.float32)


def follow(row: np.void, edges: Floats | None, token: int) -> tuple[float, int]:
    """What a beam gains by the token, and the next state of its bias."""
    if edges is None:
        return 0.0, row["fallback_state"]
    for state, refund in ((row["state"], 0.0), (row["fallback_state"], refund_of(edges, row["state"]))):
        leaving = _leaving(edges, state)
        for edge in leaving[leaving["token"] == token]:
            return edge["bias"] - refund, edge["next_state"]
    return -refund, row["fallback_state"]


def refund_of(edges: Floats | None, state: int) -> float:
    return 0.0 if edges is None else float(edges.reshape(-1).view(ops.EDGE)[state]["refund"])


def _leaving(edges: Floats, state: int) -> NDArray[np.void]:
    listed = edges.reshape(-1).view(ops.EDGE)
    return listed[state : listed[state]["stop"]]


def _biased(logits: Floats, row: np.void, edges: Floats | None) -> Floats:
    scores = logits.copy()
    if edges is not None:
        for state in (row["fallback_state"], row["state"]):
            leaving = _leaving(edges, state)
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
        kept.sort()
    return int(kept[_first_past(weights[kept], draw["uniforms"][step])])


def _first_past(weights: NDArray[np.float64], part: float) -> int:
    running = np.cumsum(weights)
    return int(np.searchsorted(running, part * running[-1], side="right"))
