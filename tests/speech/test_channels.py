"""Surround sound, and people who each have a channel."""

import numpy as np
import pytest
from conftest import WORDS, wavo, words_of
from recordings import encoded, written

pytestmark = pytest.mark.filterwarnings("error::wavo.WavoWarning")


@pytest.fixture(scope="module")
def two_at_once(speech, reading):
    return np.stack([speech, reading[: len(speech)] * speech.std() / reading.std()], axis=1)


def kinds(result):
    return [notice.kind for notice in result.notices]


@pytest.mark.parametrize(("container", "codec"), [("matroska", "ac3"), ("wav", "pcm_s16le"), ("flac", "flac")])
def test_dialogue_comes_first_in_surround_sound(tiny, two_at_once, container, codec):
    dialogue, crowd = two_at_once.T
    channels = np.stack([crowd, crowd, dialogue, 0 * crowd, crowd, crowd], axis=1) / 2
    assert not has_the_dialogue(tiny.transcribe(channels).text)  # an array has no layout
    data = encoded(container, codec, channels, layout="5.1(side)", bit_rate=384000)
    assert has_the_dialogue(tiny.transcribe(data).text)
    assert has_the_dialogue(" ".join(event.text for event in tiny.listen(audio=data, partials=False)))


def has_the_dialogue(text):
    """In the pause between its sentences, the crowd is a quiet voice like any other."""
    words = words_of(text)
    return words[:12] + words[-13:] == WORDS and len(words) < len(WORDS) + 4


@pytest.mark.parametrize("hiss", [0, 0.1])
def test_speech_that_is_not_in_the_centre_is_still_heard(base, reading, hiss):
    speech = reading[: int(2.9 * 16000)]
    channels = np.zeros((len(speech), 6))
    channels[:, :2] = speech[:, None]
    channels[:, 2] = np.random.default_rng(0).normal(0, hiss * speech.std(), len(speech))
    result = base.transcribe(encoded("flac", "flac", channels, layout="5.1(side)"))
    assert words_of(result.text) == words_of("It was the best of times")
    assert not result.notices


def test_two_voices_at_once_get_a_notice(tiny, two_at_once):
    result = tiny.transcribe(written(two_at_once, "FLAC", rate=48000))
    assert "split_channels" in next(notice.remedy for notice in result.notices if notice.kind == "channels")
    assert {segment.speaker for segment in result.segments} == {None}
    assert kinds(tiny.transcribe(two_at_once, channel=1)) == []


@pytest.mark.parametrize("single_pass", [False, True])
def test_split_channels_are_read_as_each_is_alone(tiny, two_at_once, single_pass):
    result = tiny.transcribe(two_at_once, split_channels=True, single_pass=single_pass)
    for channel in (1, 2):
        alone = tiny.transcribe(two_at_once[:, channel - 1], single_pass=single_pass).segments
        own = [segment for segment in result.segments if segment.speaker == str(channel)]
        assert [(segment.text, segment.start) for segment in own] == [
            (segment.text, segment.start) for segment in alone
        ]
    assert result.notices == []


def test_a_long_dialogue_comes_in_order_of_time(tiny, first_sentence, reading):
    channels = np.stack([np.zeros_like(reading), reading], axis=1)
    for second in (1, 12, 23, 34):
        channels[16000 * second :][: len(first_sentence), 0] = first_sentence
    segments = list(tiny.iter_segments(channels, split_channels=True))
    starts = [segment.start for segment in segments]
    assert starts == sorted(starts) and "".join(segment.speaker for segment in segments).count("21") >= 3
    assert words_of(" ".join(segment.text for segment in segments if segment.speaker == "1")) == WORDS[:12] * 4


def test_splitting_equal_channels_says_so(tiny, first_sentence):
    assert kinds(tiny.transcribe(np.stack([first_sentence] * 2), split_channels=True)) == ["channels"]
    assert [segment.speaker for segment in tiny.transcribe(first_sentence, split_channels=True).segments] == ["1"]


def test_the_command_line_writes_a_dialogue(tiny_path, two_at_once):
    done = wavo("transcribe", "-", "-m", tiny_path, "--split-channels", input=written(two_at_once, "WAV"))
    lines = [line.split(": ", 1) for line in done.stdout.splitlines()]
    assert words_of(" ".join(text for speaker, text in lines if speaker == "Speaker 1")) == WORDS
    assert "best of times" in " ".join(text for speaker, text in lines if speaker == "Speaker 2")
