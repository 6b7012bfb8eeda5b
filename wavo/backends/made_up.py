"""Random but valid inputs for the ops that sample or search, and measures of the error in an op's output."""

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from wavo.graph import ops
from wavo.graph.rows import Table, table
from wavo.graph.search import BEAM, CANDIDATE, NODE, SEARCH, LoopRule
from wavo.graph.weights import Floats

Random = np.random.Generator
BEAMS = 4  # in each made-up search
_PROMPT, _STEP, _MAX_TOKENS = 3, 5, 7  # in tokens: the prompt, what a search under way has chosen, and its limit
_TOKENS = 3  # distinct tokens in a made-up lineage: so few that many hypotheses end in loops
_LOOP_RULE = LoopRule(longest_block=2, least_copies=2, usual_copies=3, least_tokens=2, most_tokens=4)


def as_floats(records: NDArray[np.void], rows: int) -> Floats:
    return records.view(np.float32).reshape(rows, -1)


def edges(random: Random, states: int, each: int, tokens: int) -> NDArray[np.void]:
    """Returns a random logit bias over a vocabulary of `tokens`: `each` EDGEs for every state, as [states, each]."""
    records = np.empty((states, each), ops.EDGE)
    records["token"] = [np.sort(random.permutation(tokens)[:each]) for _ in records]
    records["bias"] = 3 * random.standard_normal(records.shape)
    records["next_state"] = each * random.integers(0, states, records.shape)  # a state is its first edge's index
    records["stop"] = each * np.arange(1, states + 1)[:, None]
    records["refund"] = 3 * random.random((states, 1))
    return records


def beam_rows(count: int, is_under_way: bool) -> Table:
    """Returns the row table of `count` beams: at their first step or, if under way, at one of their last two."""
    search, beam = np.divmod(np.arange(count), BEAMS)
    start = search * (_PROMPT + BEAMS * _MAX_TOKENS)
    position = _PROMPT + (_STEP + search % 2) * is_under_way
    slot = start + position + beam * _MAX_TOKENS
    return table(count, position=position, slot=slot, start=start, fork=start + _PROMPT, end=start + position + 1)


def beam_slots(count: int) -> int:
    return -(-count // BEAMS) * (_PROMPT + BEAMS * _MAX_TOKENS)


def transducer_rows(count: int) -> Table:
    """Returns the rows of `count` sequences: some at their start, some near their end or their limit of symbols."""
    row = np.arange(count)
    slot = 2 * row + row % 2  # each sequence has two
    return table(count, position=(row + 1) % 3, slot=slot, source_end=1 + 4 * (row % 4), symbols=9 * (row % 2))


def searches(count: int, candidates: int) -> NDArray[np.void]:
    records = np.zeros(count, SEARCH)
    firsts = records[::BEAMS]  # a search's settings lie in the row of its first beam
    firsts["beams"] = np.minimum(count - np.arange(0, count, BEAMS), BEAMS)
    firsts["candidates"] = candidates
    firsts["max_tokens"] = _MAX_TOKENS
    firsts["min_tokens"][2::3] = _MAX_TOKENS  # every third search may not take an end token
    firsts["bonus_tokens"] = 1  # a row of tokens whose first use earns a beam `bonus`; here each is token 1
    for field, value in _LOOP_RULE._asdict().items():
        firsts[field] = value
    return records


def lineage(random: Random, slots: int) -> NDArray[np.void]:
    records = np.zeros(slots, NODE)
    records["slot"] = random.integers(0, slots, slots)
    records["token"] = random.integers(0, _TOKENS, slots)
    records["score"] = -4 * random.random(slots)
    records["bonus"] = random.random(slots)
    records["best_mean"] = -3  # low enough that a hypothesis that ends can beat it
    return records


def candidates(random: Random, count: int, each: int, end_tokens: tuple[int, ...]) -> NDArray[np.void]:
    records = np.zeros((count, each), CANDIDATE)
    tokens = list(dict.fromkeys([*end_tokens[:1], *range(each + 1)]))  # an end token, and the lowest ids
    records["token"] = [random.permutation(tokens)[:each] for _ in records]
    records["logprob"] = -6 * random.random(records.shape)
    return records


def error_of(op: ops.Op, rows: Table, steps: int, actual: Floats, right: Floats) -> float:
    """Returns the largest error, as a fraction of the largest right value; for tokens and frames, as it is."""
    written = slice(rows["step"][0], rows["step"][0] + steps) if len(rows) else slice(0)  # the steps that the run wrote
    match op:
        case ops.Sample():  # each step has a pair: (token, log-probability)
            return float(np.abs(actual - right).reshape(len(rows), -1, 2)[:, written].max())
        case ops.Transduce():
            return records_error(actual.view(ops.EMISSION)[:, written], right.view(ops.EMISSION)[:, written])
        case ops.Candidates():
            return records_error(actual.view(CANDIDATE), right.view(CANDIDATE))
        case ops.BeamStep():
            return records_error(actual.view(BEAM)[:, written], right.view(BEAM)[:, written])
        case ops.Warp():
            return float(np.abs(actual - right).max())
    return scaled_error(actual, right)


def scaled_error(actual: Floats, right: Floats) -> float:
    return float(np.abs(actual - right).max() / max(np.abs(right).max(), 1e-30))


def records_error(actual: NDArray[np.void], right: NDArray[np.void]) -> float:
    actual_numbers, right_numbers = (structured_to_unstructured(each, np.dtype(np.float64)) for each in (actual, right))
    return float(np.abs(actual_numbers - right_numbers).max())
