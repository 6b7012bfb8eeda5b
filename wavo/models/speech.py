"""What a speech model is. Nothing outside this folder knows more of a family than this."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from wavo.audio.samples import room_for
from wavo.graph.weights import Floats
from wavo.nn.decoder import Decoder
from wavo.nn.encoder import Encoder
from wavo.nn.sampler import LogitBias

_RMS = 0.06


class Prepared(NamedTuple):
    """A chunk of audio as the encoder should hear it."""

    samples: Floats
    lead_in: int  # samples that were put before the chunk


class Detector(NamedTuple):
    """After this prompt, the logits of these tokens tell which language is spoken."""

    prompt: tuple[int, ...]
    tokens: Mapping[str, int]
    bias: LogitBias  # that puts them before all others


class SpeechModel(Protocol):
    encoder: Encoder
    decoder: Decoder
    languages: tuple[str, ...]  # by their codes; none if its file states none
    detector: Detector | None  # if it has several
    is_unsure_of_other_languages: bool  # whether its own surprise shows that another is spoken
    can_translate: bool  # into English
    max_prompt_tokens: int  # of text that it can be told came before; 0 if it takes none
    end_tokens: tuple[int, ...]
    single_pass_bias: LogitBias | None  # that of the family's reference implementation
    shortest_chunk: int  # samples; in fewer it would only invent a word
    longest_chunk: float  # seconds that it reads well at once
    longest_pause: float  # seconds that are better kept inside a chunk than ended at
    margin: float  # seconds of quiet that it likes before and after speech
    retries: int  # how often a chunk that fails is worth trying again
    attention_lead: float  # seconds by which a token looks at the audio before its sound begins

    def prompt(self, language: str, translates: bool, prompt_tokens: Sequence[int]) -> tuple[int, ...]: ...

    def prepare(self, samples: Floats, retry: int, is_live: bool, is_cut: bool) -> Prepared:
        """`retry` is 0 for a chunk's first try. The speech in one that is cut goes on after it."""

    def token_budget(self, samples: int) -> int:
        """More tokens than this, for a chunk of so many samples, mean that the model has run on."""

    def single_pass_budget(self, samples: int) -> int:
        """The limit of the family's reference implementation."""


def levelled(samples: Floats, padding: int = 0) -> Floats:
    """Without an offset, and as loud as most recorded speech; with so much silence at each end."""
    padded = room_for(len(samples) + 2 * padding)
    centred = np.subtract(
        samples, np.einsum("i->", samples) / len(samples), out=padded[padding : padding + len(samples)]
    )
    centred *= _RMS / max(math.sqrt(np.einsum("i,i", centred, centred) / len(samples)), 1e-6)
    return padded
