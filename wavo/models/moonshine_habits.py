"""How both Moonshine families like their audio, and how many tokens they need for it."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.files.model_file import ModelFile
from wavo.graph.weights import Floats
from wavo.models.moonshine_layers import END_TOKEN, START_TOKEN
from wavo.models.speech import Detector, Prepared, levelled
from wavo.nn.choice import Bias
from wavo.nn.decoder import Decoder
from wavo.nn.encoder import Encoder

_LONGEST_PIECE = 20.0  # seconds; more context gains nothing, and attention is quadratic
_PADDING = int(0.3 * SAMPLE_RATE)


class MoonshineModel:
    detector: Detector | None = None
    doubts_other_languages = True
    can_translate = False
    most_earlier_tokens = 0
    single_pass_bias: Bias | None = None
    end_tokens: tuple[int, ...] = (END_TOKEN,)
    shortest_piece = 895  # a frame of tiny's and base's
    longest_pause = 2.0
    margin = 0.5
    retries = 3
    attention_lead = 0.05

    def __init__(self, file: ModelFile, encoder: Encoder, decoder: Decoder, pass_budget: Callable[[int], int]) -> None:
        self.encoder, self.decoder, self._pass_budget = encoder, decoder, pass_budget
        self.languages = tuple(re.split("[-_]", tag)[0].lower() for tag in file.texts("general.languages", [])[:1])
        # The vocabulary is English: other languages take many short or single-byte tokens.
        self._tokens_per_second = 6.5 if self.languages == ("en",) else 13.0

        decoder_seconds = max(decoder.max_positions // self._tokens_per_second, 2.0)
        most_padding = 2 * _PADDING * (self.retries + 1)
        encoder_seconds = max((encoder.max_samples - most_padding) / SAMPLE_RATE, 0.2)
        self.longest_piece = min(_LONGEST_PIECE, decoder_seconds, encoder_seconds)

    def prompt(self, language: str, translates: bool, earlier: Sequence[int]) -> tuple[int, ...]:
        return (START_TOKEN,)

    def prepare(self, samples: Floats, retry: int, is_live: bool, is_cut: bool) -> Prepared:
        padding = self._padding(retry, is_cut)
        # An incremental encoder levels each frame itself, and a new gain would unsettle them all.
        padded = np.pad(samples, padding) if is_live and self.encoder.is_incremental else levelled(samples, padding)
        return Prepared(padded[: self.encoder.max_samples], padding)

    def token_budget(self, samples: int) -> int:
        """Fast talkers and spelt-out numbers pass the usual rate, so there is room above it."""
        return min(int(1.3 * self._tokens_per_second * samples / SAMPLE_RATE) + 6, self.decoder.max_positions)

    def single_pass_budget(self, samples: int) -> int:
        return min(self._pass_budget(samples), self.decoder.max_positions)

    def _padding(self, retry: int, is_cut: bool) -> int:
        """Silence around speech keeps the model from looping, and from dropping its last words. A cut is no ending.

        It can also make base say nothing at all, so the last try has none.
        """
        if retry == self.retries:
            return 0
        return _PADDING * (retry if is_cut else retry + 1)
