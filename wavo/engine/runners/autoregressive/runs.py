"""The decoder's runs, except beam search. Each is submitted for some requests, and updates them when collected."""

import time
from dataclasses import replace

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.engine.request import Decoded, RequestState
from wavo.engine.runners.autoregressive.slots import Sequence, last_rows, token_rows
from wavo.engine.runners.overlapped import Run
from wavo.graph.backend import Pending
from wavo.graph.ops import NOT_FINITE
from wavo.graph.rows import spans, table
from wavo.graph.search import END_TOKEN
from wavo.graph.weights import Floats, Ints
from wavo.nn.decoder import DecoderState
from wavo.nn.sampler import Sampled

Batch = dict[RequestState, Sequence]


def prefill(decoder: DecoderState, batch: Batch) -> Run:
    """Prefills prompts, shortest first, as far as one run's budget goes."""
    room = decoder.backend.budget.prefill_rows
    parts = {}
    for state, sequence in sorted(batch.items(), key=lambda item: len(item[1].uncached)):
        if room:
            parts[state] = sequence.uncached[:room]
            room -= len(parts[state])
    began = time.perf_counter()
    pending = decoder.prefill(token_rows((batch[state], batch[state].cached, part) for state, part in parts.items()))
    if any(state.request.is_streamed for state in parts):
        pending.result()  # waits, so that a streamed completion reports this time as prefill, not as decoding
    for state, part in parts.items():
        batch[state].cached += len(part)
        state.prefilled += len(part)
        state.prefill_seconds += time.perf_counter() - began
    return Pending(list, is_ready=True)  # an empty list: no request has failed


def sample(decoder: DecoderState, batch: Batch, most_steps: int) -> Run:
    """Samples tokens. Each sequence has a row for its last token, and in its first run one for each draft token."""
    began = time.perf_counter()
    rows, samplings, histories, drafts = [], [], [], []
    for state, sequence in batch.items():
        draft = [] if state.tokens else list(state.request.draft[: len(sequence.slots) - len(sequence.tokens)])
        rows.append((sequence, len(sequence.tokens) - 1, [sequence.tokens[-1], *draft]))
        samplings += [state.request.sampling] * (1 + len(draft))
        histories += [state.tokens, *(draft[: length + 1] for length in range(len(draft)))]
        drafts.append(draft)
    steps = 1 if any(drafts) else min(most_steps, _useful_steps(batch))
    keeps_queries = any(state.request.output == "tokens and frames" for state in batch)

    def accept(sampled: Sampled) -> list[RequestState]:
        tokens, logprobs = sampled
        row = 0
        failed = []
        for (state, sequence), draft in zip(batch.items(), drafts, strict=True):
            own = slice(row, row + 1 + _confirmed(draft, tokens[row:, 0]))  # up to the first wrong guess
            if not _accept(state, sequence, tokens[own].ravel(), logprobs[own].ravel(), decoder.end_tokens):
                failed.append(state)
            state.decode_seconds += time.perf_counter() - began
            row += 1 + len(draft)
        return failed

    return decoder.sample(token_rows(rows), samplings, histories, steps, keeps_queries).then(accept)


def _useful_steps(batch: Batch) -> int:
    """The steps worth running: as many as every sequence has slots for, up to the most that any wants for now."""
    room, wanted = [], []
    for state, sequence in batch.items():
        request = state.request
        # A step fills the slot of the token that it reads, so the last token sampled needs none: hence the + 1.
        room.append(min(len(sequence.slots), request.context) - len(sequence.tokens) + 1)
        wanted.append(min(request.max_tokens, state.tokens_read + request.most_unread) - len(state.tokens))
    return min(*room, max(wanted))


def _confirmed(draft: list[int], chosen: Ints) -> int:
    """The number of a draft's first tokens that the model would have chosen itself."""
    return next((index for index, token in enumerate(draft) if token != chosen[index]), len(draft))


def _accept(
    state: RequestState, sequence: Sequence, tokens: Ints, logprobs: Floats, end_tokens: tuple[int, ...]
) -> bool:
    """Takes tokens until the request ends, and returns whether their logits were finite.

    The stop rules are applied here, after the run, since without beams later tokens cannot change earlier ones.
    """
    request = state.request
    for token, logprob in zip(tokens.tolist(), logprobs.tolist(), strict=True):
        if token == NOT_FINITE:
            return False
        state.steps = len(state.tokens) + 1  # this step counts even if it gave an end token, which is not kept
        ending = END_TOKEN
        kept = len(state.tokens)
        if token not in end_tokens:
            sequence.cached = len(sequence.tokens)
            sequence.tokens.append(token)
            state.tokens.append(token)
            state.logprobs.append(logprob)
            ending, kept = request.stop_rules.ending(state.tokens, request.max_tokens)
        if ending:
            sequence.end_with(state, ending, kept)
            break
    if request.is_streamed:
        state.wakeups.put(None)
    return True


def candidates(decoder: DecoderState, batch: Batch) -> Run:
    """Finds the likeliest next tokens for each range of frames. Each range is a sequence of one slot, for this run."""
    views, samplings = [], []
    for state, sequence in batch.items():
        for index, frames in enumerate(state.request.frame_ranges):
            slots = sequence.slots[index : index + 1]
            views.append(
                replace(sequence, slots=slots, audio_slots=sequence.audio_slots[frames.start :], frames=len(frames))
            )
            samplings.append(state.request.sampling)

    def accept(sampled: Sampled) -> list[RequestState]:
        tokens, logprobs = sampled
        first = 0
        failed = []
        for state, sequence in batch.items():
            own = slice(first, first + len(state.request.frame_ranges))
            sequence.decoded = Decoded(tokens[own], logprobs[own])
            if NOT_FINITE in tokens[own]:
                failed.append(state)
            first = own.stop
        return failed

    return decoder.candidates(last_rows(views), samplings).then(accept)


def logits(decoder: DecoderState, batch: Batch) -> Run:
    def accept(rows: Floats) -> list[RequestState]:
        for sequence, row in zip(batch.values(), rows, strict=True):
            sequence.decoded = Decoded(logits=row.copy())
        return [state for state, row in zip(batch, rows, strict=True) if not np.isfinite(row).all()]

    return decoder.logits(last_rows(batch.values())).then(accept)


def fitting_one_run(decoder: DecoderState, batch: Batch) -> list[RequestState]:
    """The first requests of the batch, as many as one alignment run has room for."""
    room = decoder.backend.budget.prefill_rows
    fitting = []
    for state, sequence in batch.items():
        if room > 0:
            fitting.append(state)
            room -= len(sequence.step_slots)
    return fitting


def align(decoder: DecoderState, batch: Batch, frame_samples: int) -> Run:
    """Finds each token's audio frames, from the cross-attention queries that its step left in the cache."""
    slots, lengths, frames = [], [], []
    for state, sequence in batch.items():
        assert sequence.decoded
        request = state.request
        fork = sequence.slots.start + len(request.prompt) - 1  # the slot of the prompt's last token
        # One more step absorbs the audio after the last token. At `max_tokens` there is none, so the last is repeated.
        steps = [*sequence.step_slots, sequence.step_slots[-1]][: len(sequence.decoded.tokens) + 1]
        slots += [*range(fork - request.spoken_prompt, fork), *steps]
        lengths.append(request.spoken_prompt + len(steps))
        frames.append(min(-(-request.size // frame_samples), sequence.frames))  # not the encoder's own padding
    audio = np.repeat([(each.audio_slots.start, each.frames) for each in batch.values()], lengths, axis=0)
    rows = table(len(slots), source=slots, audio_start=audio[:, 0], audio_end=audio.sum(axis=1))
    sequences = spans(lengths, audio_end=frames)

    def accept(token_frames: Ints) -> list[RequestState]:
        for sequence, end in zip(batch.values(), sequences["end"].tolist(), strict=True):
            assert sequence.decoded
            starts, ends = token_frames[end - 1 - len(sequence.decoded.tokens) : end - 1].T  # not the extra step
            sequence.decoded = sequence.decoded._replace(start_frames=starts, end_frames=ends)
        return []

    return decoder.align(rows, sequences, SAMPLE_RATE / frame_samples).then(accept)
