"""Whisper: two convolutions on a 30-second log-mel spectrogram, then an encoder-decoder with learned positions."""

import math
from collections.abc import Sequence

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.formats.language import is_code
from wavo.formats.model_file import ModelFile
from wavo.graph.backend import Backend
from wavo.graph.ops import Activation, DynamicRange, Linear, Tensor, record
from wavo.graph.rows import Rows, Table, strided
from wavo.graph.weights import Floats
from wavo.languages import language_code
from wavo.models import mel
from wavo.models.loaders import SpeechLoader
from wavo.models.speech import LanguageDetector, Prepared, SpeechModel, levelled
from wavo.nn.decoder import Decoder
from wavo.nn.encoder import Encoder
from wavo.nn.layers import sequence, with_positions
from wavo.nn.sampler import Edges, LogitBias

_TAPS = 3  # the kernel size of both convolutions
_STRIDE = 2  # of the second convolution
_FRONT_END: dict[str, str | int] = {
    "type": "mel",
    "sample_rate": SAMPLE_RATE,
    "n_fft": mel.WINDOW,
    "hop_length": mel.HOP,
    "normalize": "whisper_logmel",
}
_RANGE = 8.0  # powers of ten that are kept below a chunk's greatest power
_SCALE, _SHIFT = 0.25, 1.0  # Whisper then takes each logarithm x to (x + 4) / 4
_SUPPRESSION = 100.0  # taken off a logit: more than any gap, but finite, so language tokens keep their order
_MIN_RMS = 0.003  # quieter audio is amplified, since little of Whisper's training audio was so quiet
_PADDING = int(0.3 * SAMPLE_RATE)  # samples of leading silence that each retry adds
_TOKENS_PER_SECOND = 32  # the most to expect: some scripts take three tokens for each letter


def load(file: ModelFile) -> SpeechModel:
    loader = SpeechLoader(file, "decoder", has_biases=True)
    file.require("stt.whisper.decoder.activation", "gelu")
    file.require("stt.whisper.decoder.scale_embedding", False)
    embedding, output = loader.embedding_and_output()
    positions = file.matrix("dec.pos_emb.weight", loader.integer("max_target_positions"), loader.width)
    decoder = Decoder(
        embedding,
        [loader.decoder_layer(block, loader.mlp(block), rope=None) for block in loader.blocks],
        sequence(loader.norm("dec.final_norm"), Linear((output,), _output_bias(file))),
        positions.rows,
        positions=positions,
        alignment_heads=_alignment_heads(loader),
    )
    return WhisperModel(file, WhisperEncoder(file), decoder)


class WhisperEncoder:
    frame_samples = _STRIDE * mel.HOP
    frame_cost = 1
    is_incremental = False

    def __init__(self, file: ModelFile) -> None:
        loader = SpeechLoader(file, "encoder", has_biases=True)
        width = loader.width
        bands = loader.integer("num_mel_bins")
        file.require("stt.whisper.decoder.d_model", width)
        file.require("stt.whisper.encoder.activation", "gelu")
        for key, value in _FRONT_END.items():
            file.require(f"stt.frontend.{key}", value)
        if bands % 4:  # kernels read four values at a time
            file.refuse(f"it has {bands} mel bands; only multiples of 4 are supported")
        window = file.floats("frontend.window", mel.WINDOW)
        self.mel = mel.LogMel(np.diag(window), file.floats("frontend.mel_filterbank", bands, mel.WINDOW // 2 + 1))
        conv0 = loader.conv("enc.conv.0", width, bands, _TAPS, Activation("gelu"))
        conv1 = loader.conv("enc.conv.1", width, width, _TAPS, Activation("gelu"))
        self.convs = [conv0, conv1]
        self.positions = file.matrix("enc.pos_emb.weight", loader.integer("max_source_positions"), width)
        self.max_samples = self.positions.rows * self.frame_samples
        self.layers = [loader.encoder_layer(block, loader.heads(), rope=None) for block in loader.blocks]
        self.final_norm = loader.norm("enc.final_norm")

    def frames(self, samples: int) -> int:
        return -(-samples // self.frame_samples)

    def record(self, backend: Backend, incremental: bool) -> "EncoderTape":
        return EncoderTape(self, backend)


class EncoderTape:
    def __init__(self, encoder: WhisperEncoder, backend: Backend) -> None:
        self._backend = backend
        self._encoder = encoder
        self._mel = mel.LogMelTape(encoder.mel)
        self._conv_rows = [Rows(dense=True) for _ in encoder.convs]
        self._cache = encoder.layers[0].self_attention.heads.new_cache()  # one KV cache for all layers

        log_mel = self._mel.output
        x = features = record(
            DynamicRange(log_mel.like(log_mel.width), log_mel, self._mel.chunks, _RANGE, _SCALE, _SHIFT)
        )
        for conv, rows in zip(encoder.convs, self._conv_rows, strict=True):
            x = conv(x, rows, x.tape)
        x = stem = with_positions(x, encoder.positions)
        self.splits = [stem]  # the tensors at which the tape may be split into shorter runs
        for layer in encoder.layers:
            x = layer(x, self._cache)
            self.splits.append(x)
        self.output = encoder.final_norm(x)
        self.stages = {"mel": features, "stem": stem, "encoder": self.output}  # for comparison with others

    def feed(
        self, chunks: Sequence[Floats], unchanged: int = 0, first_slot: int = 0
    ) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        # `unchanged` and `first_slot` matter only to an incremental encoder.
        frames = [self._encoder.frames(len(chunk)) for chunk in chunks]
        mel_frames = [_STRIDE * count for count in frames]
        whole_frames = (np.pad(chunk, (0, -len(chunk) % self._encoder.frame_samples)) for chunk in chunks)
        tables, inputs = self._mel.feed([np.pad(chunk, mel.WINDOW // 2, "reflect") for chunk in whole_frames])
        self._backend.reserve(self._cache, sum(frames))
        tables[self._conv_rows[0]] = strided(mel_frames, mel_frames, stride=1, padding=_TAPS // 2)
        tables[self._conv_rows[1]] = strided(frames, mel_frames, _STRIDE, padding=_TAPS // 2)
        return tables, inputs


def _output_bias(file: ModelFile) -> Floats:
    """Returns a bias against non-speech tokens, as in "[Music]", and the special and timestamp tokens after EOS."""
    bias = np.zeros(len(file.texts("tokenizer.ggml.tokens")), np.float32)
    bias[_tokens(file, "suppress_tokens")] = -_SUPPRESSION
    bias[_token(file, "tokenizer.ggml.eos") + 1 :] = -_SUPPRESSION
    return bias


class WhisperModel:
    """Whisper as a `SpeechModel`: its prompt, its language tokens and its limits."""

    can_search = True
    shortest_chunk = SAMPLE_RATE // 10  # samples
    longest_pause = 6.0  # seconds of pause that end a chunk; long, since every chunk costs a full window to encode
    margin = 1.0  # seconds of quiet to keep before and after speech
    retries = 3  # how many times to decode a failed chunk again
    frame_lead = 0.0  # seconds to add to the times that cross-attention gives to words

    def __init__(self, file: ModelFile, encoder: Encoder, decoder: Decoder) -> None:
        self.encoder = encoder
        self.decoder = decoder
        self.window = encoder.max_samples  # Whisper was trained on full windows, and loops or stops early on less
        self.longest_chunk = encoder.max_samples / SAMPLE_RATE  # seconds
        self.max_prompt_tokens = decoder.max_positions // 2 - 1  # with <|startofprev|>, half of the positions
        if self.longest_chunk < 2 or decoder.max_positions < 32:  # round bounds, far below Whisper's 30 s and 448
            file.refuse("it has too few positions to transcribe")
        self.end_tokens: tuple[int, ...] = (_token(file, "tokenizer.ggml.eos"),)
        # A single pass (the bare model, as OpenAI runs it) bans some tokens from coming first. Edges map
        # (state, token) to (bias, next state). It starts in state 1, and any token leads to state 0, which has no bias.
        not_first = {(1, token): (-math.inf, 0) for token in _tokens(file, "begin_suppress_tokens")}
        self.single_pass_bias: LogitBias | None = LogitBias(Edges.of(not_first), start=1)
        self._start = _token(file, "stt.whisper.decoder_start")
        self._previous_text = _token(file, "stt.whisper.prev_sot")  # <|startofprev|>
        self._no_timestamps = _token(file, "stt.whisper.no_timestamps")

        is_multilingual = file.flag("stt.capability.lang_detect", False)
        self._language_tokens = _language_tokens(file) if is_multilingual else {}
        self._tasks = [_token(file, f"stt.whisper.{task}") for task in ("transcribe", "translate") if is_multilingual]
        self.languages = tuple(self._language_tokens) or ("en",)
        # Language tokens are suppressed in the output layer. For detection, this bias lifts them above all others:
        # one `_SUPPRESSION` undoes that, and the other two are a generous margin.
        boost = LogitBias(Edges.of({(0, token): (3 * _SUPPRESSION, 0) for token in self._language_tokens.values()}))
        detector = LanguageDetector((self._start,), self._language_tokens, boost)
        self.detector = detector if len(self.languages) > 1 else None
        # Low confidence hints at another language only in an English model; a multilingual one is often unsure anyway.
        self.is_unsure_of_other_languages = not is_multilingual
        # Turbo was not trained to translate, and answers in the spoken language.
        self.can_translate = is_multilingual and "turbo" not in file.text("stt.variant", "")

    def prompt(self, language: str, translates: bool, prompt_tokens: Sequence[int]) -> tuple[int, ...]:
        before = (self._previous_text, *prompt_tokens) if prompt_tokens else ()
        task = (self._language_tokens[language], self._tasks[translates]) if self._tasks else ()
        return *before, self._start, *task, self._no_timestamps

    def prepare(self, samples: Floats, retry: int, is_live: bool, is_cut: bool) -> Prepared:
        """Amplifies faint audio. Each retry adds leading silence, since the same samples would only fail again."""
        samples = samples[: self.encoder.max_samples]
        lead_in = min(retry * _PADDING, self.encoder.max_samples - len(samples))
        if samples.std() < _MIN_RMS:
            samples = levelled(samples)
        return Prepared(np.pad(samples, (lead_in, 0)), lead_in)

    def token_budget(self, samples: int) -> int:
        return int(_TOKENS_PER_SECOND * samples / SAMPLE_RATE) + 16  # 16 to spare, for very short chunks

    def single_pass_budget(self, samples: int) -> int:
        return self.decoder.max_positions


def _language_tokens(file: ModelFile) -> dict[str, int]:
    """Returns the token of each language that the file states. A fine-tune may state fewer than it has tokens for."""
    first = _token(file, "stt.whisper.decoder_start") + 1  # the language tokens lie between these two
    stop = _token(file, "stt.whisper.translate")
    spellings = file.texts("tokenizer.ggml.tokens")
    tokens = {language_code(spellings[token].strip("<|>")): token for token in range(first, stop)}
    stated = set(map(language_code, file.texts("general.languages", []))) or tokens.keys()
    tokens = {code: token for code, token in tokens.items() if code in stated and is_code(code)}
    if not tokens:
        file.refuse("it has no token for any of its languages")
    return tokens


def _token(file: ModelFile, name: str) -> int:
    return file.integer(f"{name}_token_id", low=0, high=len(file.texts("tokenizer.ggml.tokens")) - 1)


def _tokens(file: ModelFile, name: str) -> list[int]:
    size = len(file.texts("tokenizer.ggml.tokens"))
    return [token for token in file.integers(f"stt.whisper.{name}", []) if 0 <= token < size]


# OpenAI's alignment heads, each as LAYER.HEAD. The published GGUF files lack them; files that wavo converts have them.
_PUBLISHED_HEADS = {
    "tiny": "2.2 3.0 3.2 3.3 3.4 3.5",
    "tiny.en": "1.0 2.0 2.5 3.0 3.1 3.2 3.3 3.4",
    "base": "3.1 4.2 4.3 4.7 5.1 5.2 5.4 5.6",
    "base.en": "3.3 4.7 5.1 5.5 5.7",
    "small": "5.3 5.9 8.0 8.4 8.7 8.8 9.0 9.7 9.9 10.5",
    "small.en": "6.6 7.0 7.3 7.8 8.2 8.5 8.7 9.0 9.4 9.8 9.10 10.0 10.1 10.2 10.3 10.6 10.11 11.2 11.4",
    "medium": "13.15 15.4 15.15 16.1 20.0 23.4",
    "medium.en": "11.4 14.1 14.12 14.14 15.4 16.0 16.4 16.9 17.12 17.14 18.7 18.10 18.15 20.0 20.3 20.9 20.14 21.12",
    "large-v3": "7.0 10.17 12.18 13.12 16.1 17.14 19.11 21.4 24.1 25.6",
    "large-v3-turbo": "2.4 2.11 3.3 3.6 3.11 3.14",
}


def _alignment_heads(decoder: SpeechLoader) -> list[tuple[int, int]]:
    """Returns the (layer, head) pairs whose cross-attention follows the speech, and so gives word times.

    An empty list means all heads. It is returned if they are unknown, or do not fit, as in a distilled model.
    """
    file = decoder.file
    layers = len(decoder.blocks)
    heads = decoder.heads().count
    published = _PUBLISHED_HEADS.get(file.text("stt.variant", "").removeprefix("whisper-"), "")
    numbers = file.integers("stt.whisper.alignment_heads", list(map(int, published.replace(".", " ").split())))
    pairs = sorted(set(zip(numbers[::2], numbers[1::2], strict=False)))
    return pairs if all(0 <= layer < layers and 0 <= head < heads for layer, head in pairs) else []
