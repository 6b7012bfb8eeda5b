"""A token-and-duration transducer (TDT): its weights, and its caches and programs on a back end.

A predictor, an LSTM, reads the tokens so far. A joint network combines its prediction with one encoded frame, and
gives the next token or a blank, and the number of frames to go on by.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wavo.graph.backend import Backend, Pending, Program
from wavo.graph.ops import (
    EMISSION,
    MAX_STEPS,
    UNLIMITED,
    Activation,
    Cache,
    Embed,
    Linear,
    LstmStep,
    Store,
    Tensor,
    Transduce,
    gather,
    record,
    width_of,
)
from wavo.graph.rows import Rows, Table
from wavo.graph.weights import Weight
from wavo.nn.sampler import BiasInput, Histories, SamplingParams, with_states


class LstmLayer(NamedTuple):
    input: Linear  # each gives its share of the gates i, f, g, o
    recurrent: Linear


@dataclass(frozen=True, kw_only=True)
class Transducer:
    embedding: Weight  # its last token is the blank, with which the predictor begins
    layers: Sequence[LstmLayer]
    frame_proj: Linear
    prediction_proj: Linear
    token_head: Linear
    duration_head: Linear
    max_symbols: int  # tokens at one frame

    max_positions = context = UNLIMITED  # as in a `Decoder`; an LSTM takes any number of tokens

    @property
    def blank(self) -> int:
        return self.embedding.rows - 1


class TransducerState:
    """A transducer's caches on a back end, and the programs that work on them.

    Every step runs the predictor on the last token, from the state before that token. A blank changes neither, so the
    next step predicts the same again. That wastes little, since most steps give a token, and all rows step alike.
    """

    def __init__(self, transducer: Transducer, backend: Backend) -> None:
        self.transducer = transducer
        self.backend = backend
        self._frames = Cache(transducer.frame_proj.width)
        self._lstm_caches: list[Cache] = []
        self._rows = Rows()
        self._biases = BiasInput(transducer.embedding.rows)
        self._logits, self._durations = self._record()
        self._plain = self._compile(edges=None)  # now, so that a model too large for the device fails as it loads

    def reserve(self, frames: int, lstm_slots: int) -> None:
        self.backend.reserve(self._frames, frames)
        for cache in self._lstm_caches:
            self.backend.reserve(cache, lstm_slots)

    def store_audio(self, audio: Tensor) -> None:
        """Records the projection of encoded frames into the cache from which steps read them."""
        Store(self._frames)(self.transducer.frame_proj(audio))

    def transduce(
        self, rows: Table, samplings: Sequence[SamplingParams], histories: Histories, steps: int
    ) -> Pending[NDArray[np.void]]:
        """Takes greedy steps, and gives their EMISSIONs as [rows, steps]. `ops.Transduce` describes the rows."""
        if any(sampling.bias for sampling in samplings):
            rows, edge_rows, values = self._biases.feed(with_states(rows, samplings, histories), samplings)
            edges = self._biases.edges
            run = self._biased.submit({self._rows: rows, edges.rows: edge_rows}, {edges: values}, steps)
        else:
            run = self._plain.submit({self._rows: rows}, {}, steps)
        return run.then(lambda outputs: outputs[0].view(EMISSION)[:, :steps])

    def _record(self) -> tuple[Tensor, Tensor]:
        """Records one step up to its logits, and returns those of the tokens and those of the durations."""
        transducer = self.transducer
        x = record(Embed(Tensor(self._rows, transducer.embedding.width), transducer.embedding))
        for layer in transducer.layers:
            recurrent, cells = Cache(4 * x.width), Cache(x.width)
            self._lstm_caches += [recurrent, cells]
            x = record(LstmStep(x.like(x.width), layer.input(x), recurrent, cells))
            Store(recurrent)(layer.recurrent(x))
        frame = gather(self._frames, taps=1, rows=self._rows, tape=x.tape)
        joint = Activation("relu")(frame + transducer.prediction_proj(x))
        return transducer.token_head(joint), transducer.duration_head(joint)

    @cached_property
    def _biased(self) -> Program:
        return self._compile(self._biases.edges)

    def _compile(self, edges: Tensor | None) -> Program:
        out = self._logits.like(width_of(EMISSION, MAX_STEPS))
        step = Transduce(out, self._logits, self._durations, self.transducer.max_symbols, edges)
        return self.backend.compile([*out.tape, step], [out])
