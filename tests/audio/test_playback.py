"""Files and pipes as live sources."""

import os
import threading
import time

import numpy as np
import pytest
from conftest import SAMPLE, WORDS, words_of
from recordings import FORMATS, piped, written

from wavo import AudioError, OutputError
from wavo.audio.live import Playback
from wavo.audio.recording import Recording
from wavo.audio.samples import Block
from wavo.notices import Notices


class Endless:
    """A recording of tenths of a second, which tells when its reader has asked for more than a minute."""

    name, notices = "endless", Notices()

    def __init__(self):
        self.is_a_minute_ahead = threading.Event()

    def blocks(self):
        self.reader, tenths = threading.current_thread(), 0
        while True:
            tenths += 1
            if tenths > 600:
                self.is_a_minute_ahead.set()
            yield Block(np.zeros((1600, 1), np.float32), 16000)


def test_a_file_comes_whole_and_at_most_a_second_at_a_time(speech):
    with Playback(Recording(SAMPLE, 16000)) as playback:
        blocks = list(playback.blocks())
    assert playback.name == str(SAMPLE) and max(len(block.samples) for block in blocks) <= 16000
    assert np.array_equal(np.concatenate([block.samples[:, 0] for block in blocks]), speech)


def test_the_audio_before_a_failure_comes_first():
    def failing():
        yield np.ones(1 << 16, np.float32)
        yield np.ones(800, np.float32)
        yield "not samples"

    blocks, frames = Playback(Recording(failing(), 16000)).blocks(), 0
    with pytest.raises(AudioError, match="an array of samples"):
        for block in blocks:
            frames += len(block.samples)
    assert frames == (1 << 16) + 800


def said(listener):
    return words_of(" ".join(event.text for event in listener if event.final))


def test_listening_follows_a_change_of_rate(tiny, speech, tmp_path):
    data = written(speech, "WAV") + written(speech, "WAV", rate=44100)
    events = list(tiny.listen(audio=data, partials=False))
    assert said(events) == WORDS * 2 and events[-1].end == pytest.approx(
        events[len(events) // 2 - 1].end + 8.64, abs=0.2
    )
    with pytest.raises(OutputError, match="changes its rate"):
        list(tiny.listen(audio=data, partials=False, save=tmp_path / "a.wav"))


@pytest.mark.parametrize("name", ["flac", "mp3", "bare vbr mp3", "adts", "opus", "ts"])
def test_encoded_audio_is_never_taken_for_raw_pcm(tiny, speech, name):
    data = FORMATS[name](speech)
    assert said(tiny.listen(audio=data, raw=True, partials=False)) == WORDS
    with piped(data[:20000]) as pipe, pytest.raises(AudioError, match="must be WAV or raw PCM"):
        list(tiny.listen(audio=pipe, raw=True))


@pytest.mark.parametrize("name", ["mp3", "adts", "ts"])
def test_nor_is_a_stream_that_begins_inside_a_frame(tiny, speech, name):
    with piped(FORMATS[name](speech)[5001:25000]) as pipe, pytest.raises(AudioError, match="must be WAV or raw PCM"):
        list(tiny.listen(audio=pipe, raw=True))


@pytest.mark.parametrize("start", [b"\xff\x7f\0\x80" * 40, b"\xff\xfb\x90\0", b"\xff\xf1\x50\x80", b"G\0"])
def test_raw_pcm_may_begin_as_a_frame_does(tiny, speech, start):
    with piped(start + (speech * 32767).astype("<i2").tobytes()) as pipe:
        assert said(tiny.listen(audio=pipe, raw=True, partials=False)) == WORDS


def test_listening_to_no_speech_says_so(tiny):
    listener = tiny.listen(audio=np.zeros(16000))
    assert list(listener) == [] and [notice.kind for notice in listener.notices] == ["no_speech"]


def test_a_stop_gives_five_more_seconds_at_most():
    recording = Endless()
    with Playback(recording) as playback:
        assert recording.is_a_minute_ahead.wait(10)
        playback.stop()
        assert sum(len(block.samples) for block in playback.blocks()) == 5 * 16000


def test_a_stop_ends_the_wait_on_a_silent_pipe():
    output, pipe_input = os.pipe()
    with os.fdopen(output, "rb", buffering=0) as pipe, Playback(Recording(pipe, 16000, raw=True)) as playback:
        threading.Timer(0.2, playback.stop).start()
        assert list(playback.blocks()) == []
        os.close(pipe_input)


def test_closing_releases_a_reader_that_waits_for_room():
    recording = Endless()
    with Playback(recording):
        assert recording.is_a_minute_ahead.wait(10)
        time.sleep(0.1)
        assert recording.reader.is_alive()
    recording.reader.join(10)
    assert not recording.reader.is_alive()
