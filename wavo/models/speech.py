"""The interface of a speech model. Code outside this folder knows a model family only through it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from wavo.audio.samples import room_for
from wavo.graph.weights import Floats
from wavo.nn.decoder import Decoder
from wavo.nn.encoder import Encoder
from wavo.nn.sampler import LogitBias
from wavo.nn.transducer import Transducer

_TARGET_RMS = 0.06  # about as loud as most recorded speech


class Prepared(NamedTuple):
    """A chunk of audio, levelled and padded for the encoder."""

    samples: Floats
    lead_in: int  # samples of padding before the chunk


class LanguageDetector(NamedTuple):
    """Language identification: after `prompt`, the logits of `tokens` tell which language is spoken."""

    prompt: tuple[int, ...]
    tokens: Mapping[str, int]  # by language code
    bias: LogitBias  # ranks the language tokens above all others


class SpeechModel(Protocol):
    encoder: Encoder
    languages: tuple[str, ...]  # language codes; empty if the file states none
    detector: LanguageDetector | None  # None unless the model can tell which language is spoken
    is_unsure_of_other_languages: bool  # whether low log-probabilities are a sign that another language is spoken
    can_search: bool  # whether it has beam search, and so takes a bonus for certain tokens
    can_translate: bool  # into English
    max_prompt_tokens: int  # of earlier text to condition on; 0 if the model takes none
    end_tokens: tuple[int, ...]
    single_pass_bias: LogitBias | None  # for a single pass, which matches the family's reference implementation
    shortest_chunk: int  # samples; on fewer, the model would only invent a word
    window: int  # samples to which a chunk is zero-padded for decoding; 0 if the model takes any length
    longest_chunk: float  # seconds that the model transcribes well at once
    longest_pause: float  # seconds; a longer pause ends a chunk
    margin: float  # seconds of quiet to keep before and after speech
    retries: int  # how many times to decode a failed chunk again
    frame_lead: float  # seconds by which a token's frames come before its sound

    @property
    def decoder(self) -> Decoder | Transducer: ...

    def prompt(self, language: str, translates: bool, prompt_tokens: Sequence[int]) -> tuple[int, ...]: ...

    def prepare(self, samples: Floats, retry: int, is_live: bool, is_cut: bool) -> Prepared:
        """Levels and pads a chunk. `retry` is 0 at first; `is_live`: it is from a stream; `is_cut`: speech goes on."""

    def token_budget(self, samples: int) -> int:
        """Returns the most tokens to expect of a chunk of this length. More mean that the model has failed to stop."""

    def single_pass_budget(self, samples: int) -> int:
        """Returns the token limit for a single pass: that of the family's reference implementation."""


def levelled(samples: Floats, padding: int = 0) -> Floats:
    """Returns the samples with no DC offset, at the target RMS, and with `padding` zeros at each end."""
    padded = room_for(len(samples) + 2 * padding)  # zeros
    mean = np.einsum("i->", samples) / len(samples)  # einsum sums several times faster than `sum`
    centred = np.subtract(samples, mean, out=padded[padding : padding + len(samples)])
    rms = math.sqrt(np.einsum("i,i", centred, centred) / len(samples))
    centred *= _TARGET_RMS / max(rms, 1e-6)  # the floor keeps silence from dividing by zero
    return padded
