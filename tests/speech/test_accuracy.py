"""Word error rates on people's speech. The first test needs only the hub and the moonshine-voice package."""

import functools
import re

import numpy as np
import pytest
import soundfile
import soxr
from conftest import VOICE_ASSETS, shared

from benchmarks import hard_cases, subtitles
from benchmarks.manifests import error_rate, read_manifest
from benchmarks.wer import live

DICKENS = """It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of
foolishness, it was the epoch of belief, it was the epoch of incredulity, it was the season of Light, it was the
season of Darkness, it was the spring of hope, it was the winter of despair, we had everything before us, we had
nothing before us, we were all going direct to Heaven, we were all going direct the other way. In short, the period
was so far like the present period, that some of its noisiest authorities insisted on its being received, for good or
for evil, in the superlative degree of comparison only."""
BECKETT = "Ever tried. Ever failed. No matter. Try again. Fail again. Fail better."


def as_recorded(samples):
    return samples, 16000


def down_a_telephone(samples):
    return soxr.resample(samples, 16000, 8000), 8000


def in_noise(samples):
    """At 15 dB below the speech."""
    return samples + np.random.default_rng(0).normal(0, samples.std() / 10**0.75, len(samples)), 16000


@pytest.mark.slow
@pytest.mark.parametrize("condition", [as_recorded, down_a_telephone, in_noise])
@pytest.mark.parametrize("is_live", [False, True], ids=["file", "live"])
def test_the_default_model_gets_two_readers_right(base, reading, condition, is_live):
    """The references are the books' words."""
    beckett, rate = soundfile.read(VOICE_ASSETS / "beckett.wav", dtype="float32")
    texts = []
    for samples, sample_rate in map(condition, [reading, soxr.resample(beckett, rate, 16000)]):
        if is_live:
            stream = base.stream(sample_rate=sample_rate, partials=False)
            texts.append(" ".join(event.text for event in stream.feed(samples) + stream.finish()))
        else:
            texts.append(base.transcribe(samples, sample_rate=sample_rate).text)
    assert error_rate([DICKENS, BECKETT], texts) <= (8 if is_live else 4)


def clips_of(name):
    return read_manifest(str(shared(f"speech/{name}.jsonl")))


@functools.cache
def results_of(model, name):
    return model.transcribe_many((clip.path for clip in clips_of(name)), word_timestamps=True)


def error_rate_of_files(model, name):
    return error_rate([clip.text for clip in clips_of(name)], [result.text for result in results_of(model, name)])


GOALS = {
    "tiny": {"utterances": 14.6, "spontaneous": 25.3, "chapters": 11.3},
    "base": {"utterances": 10.4, "spontaneous": 15.8, "chapters": 6.9},
}
NEAR_TIES = 0.4  # another processor's rounding moves a set by some tenths


@pytest.mark.slow
@pytest.mark.parametrize("size", GOALS)
@pytest.mark.parametrize("name", ["utterances", "spontaneous", "chapters"])
def test_error_rates(request, size, name):
    assert error_rate_of_files(request.getfixturevalue(size), name) <= GOALS[size][name] + NEAR_TIES


@pytest.mark.slow
def test_english_reads_well_and_is_not_doubted(base):
    results = [result for name in GOALS["base"] for result in results_of(base, name)]
    for (failed, count), most in ((hard_cases.unpunctuated(results), 0.01), (hard_cases.doubted(results), 0.03)):
        assert failed <= most * count
    assert not [result.text for result in results if re.search(r"(^|[a-z]{3}[.?!] )[a-z]", result.text)]
    assert subtitles.report(results).endswith(" 0 with time to spare")


@pytest.mark.slow
def test_live_error_rate_is_near_that_of_files(base):
    clips = clips_of("chapters")
    rate = error_rate([clip.text for clip in clips], [live(base, clip, partials=False).text for clip in clips])
    assert rate <= error_rate_of_files(base, "chapters") + 2
