"""The host's part of beam search: the rows of a run, and at the end, tracing the best hypothesis back.

The search itself runs on the device, many steps to a run; `graph/search.py` has its records and its slots.
"""

import numpy as np
from numpy.typing import NDArray

from wavo.engine.request import Decoded, Request, RequestState
from wavo.engine.runners.autoregressive.runs import Batch
from wavo.engine.runners.autoregressive.slots import Sequence
from wavo.engine.runners.overlapped import Run
from wavo.graph import search
from wavo.graph.rows import joined, table
from wavo.nn.decoder import DecoderState
from wavo.nn.sampler import NO_BIAS

_LEAST_CANDIDATES = 5  # for each beam, so that a token which would earn a bonus may be among them


def submit(decoder: DecoderState, batch: Batch, steps: int) -> Run:
    """Submits a run of beam search. Each beam is a row, and the rows of one search share its audio."""
    beams = [state.request.beams for state in batch]
    firsts = np.cumsum(beams) - beams  # each search's first row
    places = [(each.slots.start, each.audio_slots.start, each.frames) for each in batch.values()]
    start, audio_start, frames = np.repeat(places, beams, axis=0).T
    # The prompt's last token is not among the shared: each beam takes it as the input of its first step.
    lengths = [(len(state.request.prompt) - 1, state.steps, state.request.max_tokens) for state in batch]
    shared, step, max_tokens = np.repeat(lengths, beams, axis=0).T  # a search's beams share the prompt's slots
    beam = np.arange(sum(beams)) - np.repeat(firsts, beams)
    latest = joined([_latest(state.request, sequence) for state, sequence in batch.items()])
    rows = table(
        len(beam),
        token=latest["token"],
        state=latest["state"],
        position=shared + step,
        slot=start + shared + beam * max_tokens + step,
        start=start,
        fork=start + shared,  # the first slot that the beams do not share
        end=start + shared + step + 1,
        audio_start=audio_start,
        audio_end=audio_start + frames,
    )
    searches = np.zeros(len(rows), search.SEARCH)  # each search's settings, in its first row
    searches[firsts] = [_search_record(state.request, decoder.decoder.vocabulary_size) for state in batch]
    samplings = [state.request.sampling for state in batch for _ in range(state.request.beams)]

    def accept(records: NDArray[np.void]) -> list[RequestState]:
        failed = []
        for (state, sequence), first in zip(batch.items(), firsts.tolist(), strict=True):
            statuses = records["status"][first].tolist()
            done = statuses.count(search.GROWING) + (search.OVER in statuses)  # the steps that ran
            sequence.beam_steps.append(records[first : first + state.request.beams, :done])
            state.steps += done
            if search.FAULTY in statuses:
                failed.append(state)
            elif search.OVER in statuses:
                _trace_back(state.request, sequence)
        return failed

    return decoder.search(rows, searches, samplings, steps).then(accept)


def _latest(request: Request, sequence: Sequence) -> NDArray[np.void]:
    """Each beam's last token, and the state of its logit bias."""
    if sequence.beam_steps:
        return sequence.beam_steps[-1][:, -1]
    beams = np.zeros(request.beams, search.BEAM)
    beams["token"] = request.prompt[-1]
    beams["state"] = (request.sampling.bias or NO_BIAS).place_after(())
    return beams


def _search_record(request: Request, vocabulary_size: int) -> tuple[object, ...]:  # the fields of a SEARCH
    # One more than the beams, so that enough go on even if one of the candidates is an end token.
    candidates = min(max(request.beams + 1, _LEAST_CANDIDATES), vocabulary_size)
    padding = [-1] * (search.MAX_BONUS_TOKENS - len(request.bonus.tokens))  # -1 matches no token
    bonus = request.bonus.score, (*request.bonus.tokens, *padding)
    loop_rules = zip(*request.stop_rules, strict=True)  # for each field of `LoopRule`, its value in each rule
    return request.beams, candidates, request.min_tokens, request.max_tokens, *bonus, *loop_rules


def _trace_back(request: Request, sequence: Sequence) -> None:
    """Sets the answer by following parents back from the best finished hypothesis, which is the last one reported."""
    records = joined(sequence.beam_steps, axis=1)
    last = int(records["ending"][0].nonzero()[0][-1])  # the last step in which a better hypothesis finished
    final = records[0, last]
    parents = records["parent"].tolist()
    beams = [int(final["final_parent"])]
    for step in reversed(range(last)):
        beams.append(parents[beams[-1]][step])
    path = np.array(beams[::-1])  # the hypothesis's beam in each step
    steps = np.arange(last + 1)
    chosen = records[path[1:], steps[:-1]]
    tokens = np.append(chosen["token"], final["final_token"])[: final["kept"]]
    logprobs = np.append(chosen["logprob"], final["final_logprob"])[: final["kept"]]
    sequence.decoded = Decoded(tokens, logprobs, ending=int(final["ending"]))
    fork = sequence.slots.start + len(request.prompt) - 1  # the first slot that the beams do not share
    sequence.step_slots = (fork + path * request.max_tokens + steps).tolist()
