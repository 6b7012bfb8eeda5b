"""What Whisper is told before it writes, what it may not write, and how it likes its audio."""

import math
from collections.abc import Sequence

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.files.language import is_code
from wavo.files.model_file import ModelFile
from wavo.graph.weights import Floats
from wavo.languages import code_of
from wavo.models.speech import Detector, Prepared, levelled
from wavo.nn.choice import Bias
from wavo.nn.decoder import Decoder
from wavo.nn.encoder import Encoder

_SUPPRESSION = 100.0  # no logit is so far above the next; being finite, it leaves the languages' tokens in their order
_FAINT = 0.003  # it was trained on audio as it came, but little of that was quieter than this
_PADDING = int(0.3 * SAMPLE_RATE)
_TOKENS_PER_SECOND = 32  # some scripts take three for each letter


def output_bias(file: ModelFile) -> Floats:
    """Rules out what is not speech, such as "[Music]", and all the marks and times that follow the end token."""
    bias = np.zeros(len(file.texts("tokenizer.ggml.tokens")), np.float32)
    bias[_tokens(file, "suppress_tokens")] = bias[_token(file, "tokenizer.ggml.eos") + 1 :] = -_SUPPRESSION
    return bias


class WhisperModel:
    shortest_piece = SAMPLE_RATE // 10
    longest_pause = 6.0  # a short piece takes as long to encode as a full one
    margin = 1.0
    retries = 3
    attention_lead = 0.0

    def __init__(self, file: ModelFile, encoder: Encoder, decoder: Decoder) -> None:
        self.encoder, self.decoder = encoder, decoder
        self.longest_piece = encoder.max_samples / SAMPLE_RATE
        self.most_earlier_tokens = decoder.max_positions // 2 - 1
        if self.longest_piece < 2 or decoder.max_positions < 32:
            file.refuse("it has too few positions to transcribe")
        self.end_tokens: tuple[int, ...] = (_token(file, "tokenizer.ggml.eos"),)
        not_first = {(1, token): (-math.inf, 0) for token in _tokens(file, "begin_suppress_tokens")}
        self.single_pass_bias: Bias | None = Bias(not_first, start=1)
        self._start, self._earlier, self._no_times = (
            _token(file, f"stt.whisper.{name}") for name in ("decoder_start", "prev_sot", "no_timestamps")
        )

        is_multilingual = file.flag("stt.capability.lang_detect", False)
        self._language_tokens = _language_tokens(file) if is_multilingual else {}
        self._tasks = [_token(file, f"stt.whisper.{task}") for task in ("transcribe", "translate") if is_multilingual]
        self.languages = tuple(self._language_tokens) or ("en",)
        first = Bias({(0, token): (3 * _SUPPRESSION, 0) for token in self._language_tokens.values()})
        self.detector = Detector((self._start,), self._language_tokens, first) if len(self.languages) > 1 else None
        self.doubts_other_languages = not is_multilingual  # in most of its own, it is as unsure as that
        # Turbo was not trained to, and answers in the language that it hears.
        self.can_translate = is_multilingual and "turbo" not in file.text("stt.variant", "")

    def prompt(self, language: str, translates: bool, earlier: Sequence[int]) -> tuple[int, ...]:
        before = (self._earlier, *earlier) if earlier else ()
        task = (self._language_tokens[language], self._tasks[translates]) if self._tasks else ()
        return *before, self._start, *task, self._no_times

    def prepare(self, samples: Floats, retry: int, is_live: bool, is_cut: bool) -> Prepared:
        """A piece that is too short to be halved would otherwise fail in the same way again."""
        samples = samples[: self.encoder.max_samples]
        lead_in = min(retry * _PADDING, self.encoder.max_samples - len(samples))
        return Prepared(np.pad(levelled(samples) if samples.std() < _FAINT else samples, (lead_in, 0)), lead_in)

    def token_budget(self, samples: int) -> int:
        return int(_TOKENS_PER_SECOND * samples / SAMPLE_RATE) + 16

    def single_pass_budget(self, samples: int) -> int:
        return self.decoder.max_positions


def _language_tokens(file: ModelFile) -> dict[str, int]:
    """A fine-tune may state fewer languages than it has tokens for."""
    first, stop = _token(file, "stt.whisper.decoder_start") + 1, _token(file, "stt.whisper.translate")
    pieces = file.texts("tokenizer.ggml.tokens")
    tokens = {code_of(pieces[token].strip("<|>")): token for token in range(first, stop)}
    stated = set(map(code_of, file.texts("general.languages", []))) or tokens.keys()
    if not (tokens := {code: token for code, token in tokens.items() if code in stated and is_code(code)}):
        file.refuse("it has no token for any of its languages")
    return tokens


def _token(file: ModelFile, name: str) -> int:
    return file.integer(f"{name}_token_id", low=0, high=len(file.texts("tokenizer.ggml.tokens")) - 1)


def _tokens(file: ModelFile, name: str) -> list[int]:
    size = len(file.texts("tokenizer.ggml.tokens"))
    return [token for token in file.integers(f"stt.whisper.{name}", []) if 0 <= token < size]
