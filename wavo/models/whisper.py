"""Whisper: two convolutions on a mel spectrogram of 30 seconds, then full attention with learned positions."""

from collections.abc import Sequence

from wavo.audio.samples import SAMPLE_RATE
from wavo.files.model_file import ModelFile
from wavo.graph.backend import Backend
from wavo.graph.ops import Activation, Linear, Tensor
from wavo.graph.rows import Rows, Table, strided
from wavo.graph.weights import Floats
from wavo.models import mel
from wavo.models.speech import SpeechModel
from wavo.models.speech_layers import Side
from wavo.models.whisper_habits import WhisperModel, output_bias
from wavo.models.whisper_heads import alignment_heads
from wavo.nn.decoder import Decoder
from wavo.nn.layers import sequence, with_positions

TAPS, STRIDE = 3, 2  # of both convolutions; of the second
_FRONT_END: dict[str, str | int] = {
    "type": "mel",
    "sample_rate": SAMPLE_RATE,
    "n_fft": mel.WINDOW,
    "hop_length": mel.HOP,
    "normalize": "whisper_logmel",
}


def load(file: ModelFile) -> SpeechModel:
    side = Side(file, "decoder", has_biases=True)
    file.require("stt.whisper.decoder.activation", "gelu")
    file.require("stt.whisper.decoder.scale_embedding", False)
    embedding, output = side.embedding_and_output()
    positions = file.matrix("dec.pos_emb.weight", side.integer("max_target_positions"), side.width)
    decoder = Decoder(
        embedding,
        [side.decoder_layer(block, side.mlp(block), None) for block in side.blocks],
        sequence(side.norm("dec.final_norm"), Linear((output,), output_bias(file))),
        positions.rows,
        positions=positions,
        alignment_heads=alignment_heads(side),
    )
    return WhisperModel(file, Encoder(file), decoder)


class Encoder:
    frame_samples = STRIDE * mel.HOP
    is_incremental = False

    def __init__(self, file: ModelFile) -> None:
        side = Side(file, "encoder", has_biases=True)
        width, bands = side.width, side.integer("num_mel_bins")
        file.require("stt.whisper.decoder.d_model", width)
        file.require("stt.whisper.encoder.activation", "gelu")
        for key, value in _FRONT_END.items():
            file.require(f"stt.frontend.{key}", value)
        if bands % 4:
            file.refuse(f"it has {bands} mel bands; only multiples of 4 are supported")
        window = file.floats("frontend.window", mel.WINDOW)
        self.mel = mel.LogMel(window, file.floats("frontend.mel_filterbank", bands, mel.WINDOW // 2 + 1))
        self.convs = [
            side.conv(f"enc.conv.{index}", width, inputs, TAPS, Activation("gelu"))
            for index, inputs in enumerate((bands, width))
        ]
        self.positions = file.matrix("enc.pos_emb.weight", side.integer("max_source_positions"), width)
        self.max_samples = self.positions.rows * self.frame_samples
        self.layers = [side.encoder_layer(block, side.heads(), None) for block in side.blocks]
        self.final_norm = side.norm("enc.final_norm")

    def frames(self, samples: int) -> int:
        """It was trained on whole windows, and loops or stops short on less."""
        return self.positions.rows if samples else 0

    def record(self, incremental: bool) -> "EncoderTape":
        return EncoderTape(self)


class EncoderTape:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._mel = mel.LogMelTape(encoder.mel)
        self._conv_rows = [Rows(dense=True) for _ in encoder.convs]
        self._cache = encoder.layers[0].self_attention.heads.new_cache()  # each layer in turn uses it

        x = self._mel.output
        for conv, rows in zip(encoder.convs, self._conv_rows, strict=True):
            x = conv(x, rows, x.tape)
        x = stem = with_positions(x, encoder.positions)
        self.pauses = [stem]
        for layer in encoder.layers:
            x = layer(x, self._cache)
            self.pauses.append(x)
        self.output = encoder.final_norm(x)
        self.stages = {"mel": self._mel.output, "stem": stem, "encoder": self.output}

    def feed(
        self, backend: Backend, pieces: Sequence[Floats], unchanged: int = 0, first_slot: int = 0
    ) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        encoder = self._encoder
        frames, hops = ([stride * encoder.positions.rows] * len(pieces) for stride in (1, STRIDE))
        tables, inputs = self._mel.feed(pieces, hops[0])
        backend.reserve(self._cache, sum(frames))
        tables[self._conv_rows[0]] = strided(hops, hops, 1, padding=TAPS // 2)
        tables[self._conv_rows[1]] = strided(frames, hops, STRIDE, padding=TAPS // 2)
        return tables, inputs
