"""What a speech model computes on its way, to compare with other implementations."""

import numpy as np

from wavo.engine.runners.autoregressive.slots import Sequence, token_rows
from wavo.formats.gguf import read_gguf
from wavo.graph.ops import Cache, Heads
from wavo.models import load_speech_model
from wavo.nn.decoder import DecoderState

ROUNDED_TOLERANCE = 5e-3  # for kernels that round to 16 bits: a tenth of the margin that makes a near-tie


def keep_audio_in_floats(monkeypatch):
    """A GPU then rounds nothing."""
    monkeypatch.setattr(Heads, "new_cache", lambda heads: Cache(heads.cache_width, heads.size))


def stages_and_logits(path, backend, clip, tokens):
    """The encoder's named stages, and the logits after each of the tokens."""
    model = load_speech_model(read_gguf(path))
    clip = np.pad(clip, (0, max(model.window - len(clip), 0)))
    encoder, state = model.encoder.record(backend, incremental=False), DecoderState(model.decoder, backend)
    sequence = Sequence(range(len(tokens)), frames=model.encoder.frames(len(clip)))
    state.store_audio(encoder.output)
    state.reserve(len(tokens), sequence.frames)
    program = backend.compile(encoder.output.tape, list(encoder.stages.values()))
    stages = dict(zip(encoder.stages, program.run(*encoder.feed([clip])), strict=True))
    return stages | {"logits": state.logits(token_rows([(sequence, 0, tokens)])).result()}
