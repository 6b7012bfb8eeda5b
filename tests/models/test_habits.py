"""How Moonshine likes its audio."""

import numpy as np
import pytest

from wavo.formats.gguf import read_gguf
from wavo.formats.model_file import ModelFile
from wavo.models import load_speech_model


def model_for(path, language):
    file = read_gguf(path)
    return load_speech_model(ModelFile("", {**file.metadata, "general.languages": [language]}, file.tensors))


def test_a_language_sets_the_budget_and_the_longest_chunk(tiny_path):
    english, japanese = model_for(tiny_path, "en"), model_for(tiny_path, "ja-JP")
    assert english.longest_chunk == 20 and 13 * japanese.longest_chunk <= 194 and japanese.languages == ("ja",)
    assert english.token_budget(160_000) < 130 < japanese.token_budget(160_000)


@pytest.mark.parametrize(
    ("seconds", "retry", "is_cut", "silence"),
    [(8.5, 0, True, 0), (8.5, 1, True, 0.3), (8.5, 0, False, 0.3), (2, 1, False, 0.6), (2, 3, False, 0)],
)
def test_a_chunk_is_levelled_and_padded(tiny_path, speech, seconds, retry, is_cut, silence):
    chunk, padding = speech[: int(seconds * 16000)] / 50 + 0.1, round(silence * 16000)
    samples, lead_in = model_for(tiny_path, "en").prepare(chunk, retry, is_live=False, is_cut=is_cut)
    assert (lead_in, len(samples)) == (padding, len(chunk) + 2 * padding)
    heard = samples[padding : padding + len(chunk)]
    assert (heard.mean(), heard.std()) == pytest.approx((0, 0.06), abs=1e-4) and np.corrcoef(heard, chunk)[0, 1] > 0.999
