"""What Moonshine is given: how long a chunk may be, and how it is levelled and padded."""

import itertools

import numpy as np
import pytest
from conftest import WORDS, words_of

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


@pytest.mark.parametrize(("gain", "offset"), [(1 / 300, 0), (1 / 50, 0.1)])
def test_the_level_and_the_offset_of_a_recording_make_no_difference(tiny_path, tiny, speech, gain, offset):
    model, changed = model_for(tiny_path, "en"), gain * speech + offset
    usual, heard = (model.prepare(chunk, 0, is_live=False, is_cut=False).samples for chunk in (speech, changed))
    np.testing.assert_allclose(heard, usual, atol=1e-3)
    assert np.abs(heard).max() < 1 and words_of(tiny.transcribe(changed, vad=False).text) == WORDS


@pytest.mark.parametrize("is_cut", [False, True])
def test_each_retry_hears_the_whole_chunk_in_another_padding(tiny_path, speech, is_cut):
    """The same input would fail in the same way, and word times are counted from the lead-in."""
    model, chunk = model_for(tiny_path, "en"), speech[8000:40000]
    tries = [model.prepare(chunk, retry, is_live=False, is_cut=is_cut) for retry in range(model.retries + 1)]
    for samples, lead_in in tries:
        before, heard, after = np.split(samples, [lead_in, lead_in + len(chunk)])
        assert np.corrcoef(heard, chunk)[0, 1] > 0.999 and not before.any() and not after.any()
    silences = [len(samples) - lead_in - len(chunk) for samples, lead_in in tries]
    assert all(earlier != later for earlier, later in itertools.pairwise(silences))
    # Silence tells the model that the speech has ended, which at a cut it has not.
    assert (silences[0] == 0) == is_cut
