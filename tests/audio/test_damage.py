"""In every common format: a file's text is complete, or a notice says that it is not."""

import functools
import io
import random

import av
import pytest
import soundfile
from conftest import SAMPLE, WORDS, words_of
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import FORMATS

from wavo import AudioError
from wavo.audio.recording import Recording

pytestmark = [pytest.mark.filterwarnings("ignore::wavo.WavoWarning"), pytest.mark.parametrize("name", FORMATS)]

# Any bytes are valid samples in the first. The second state no length, so they may end after any packet.
UNCHECKED = ("wav", "24-bit wav", "adpcm wav", "w64", "aiff", "au", "caf")
OPEN_ENDED = ("piped flac", "bare vbr mp3", "adts", "ac3", "fragmented mp4", "vorbis", "opus", "browser webm", "ts")
HARMS = {
    "zeroed": lambda data, start, stop: data[:start] + bytes(stop - start) + data[stop:],
    "scrambled": lambda data, start, stop: data[:start] + random.Random(start).randbytes(stop - start) + data[stop:],
    "removed": lambda data, start, stop: data[:start] + data[stop:],
    "cut": lambda data, start, stop: data[:start],
    "cut and joined": lambda data, start, stop: data[:start] + data,
}


@functools.cache
def intact(name):
    return FORMATS[name](soundfile.read(SAMPLE, dtype="float32")[0])


@functools.cache
def packet_starts(name):
    with av.open(io.BytesIO(intact(name))) as container:
        return [packet.pos for packet in container.demux() if packet.pos is not None]


def is_between_packets(name, position, slack):
    if name == "ts":
        return position % 188 == 0
    return any(0 <= start - position <= slack for start in packet_starts(name))


def is_inside_a_packet(name, start, stop):
    return not any(start <= position < stop for position in packet_starts(name))


def is_still_valid(name, harm, start, stop):
    if harm in ("zeroed", "scrambled"):
        return name in UNCHECKED or (name == "alac" and is_inside_a_packet(name, start, stop))  # it has no checksum
    if name not in OPEN_ENDED:
        return False
    if harm == "removed" and stop < len(intact(name)):  # the packet at the splice may end just where a later begins
        following = next((position for position in packet_starts(name) if position >= start), start)
        return is_between_packets(name, following + stop - start, slack=0)
    return is_between_packets(name, start, slack=3)  # a packet's header may lie just before it


def is_reported(data):
    """Without the model, which nearly every example then does not need."""
    recording = Recording(data, 16000)
    try:
        list(recording.blocks())
    except AudioError:
        return True
    return any(notice.is_warning for notice in recording.notices.take())


@pytest.mark.slow
def test_an_intact_file_gets_no_notice_and_nor_do_two_joined(base, name):
    for copies in (1, 2):
        result = base.transcribe(intact(name) * copies)
        assert (words_of(result.text), result.notices) == (WORDS * copies, [])


@pytest.mark.slow
@settings(max_examples=30)
@given(harm=st.sampled_from(list(HARMS)), thousandths=st.integers(30, 990), percent=st.sampled_from([2, 10, 30]))
def test_a_harmed_file_is_complete_or_gets_a_notice(tiny, name, harm, thousandths, percent):
    data = intact(name)
    start = len(data) * thousandths // 1000
    stop = min(start + len(data) * percent // 100, len(data))
    harmed = HARMS[harm](data, start, stop)
    if is_still_valid(name, harm, start, stop) or is_reported(harmed):
        return
    result = tiny.transcribe(harmed)
    heard = words_of(result.text)
    if harm == "cut and joined":
        assert heard[-len(WORDS) :] == WORDS and result.duration > 8.6 * (0.85 + thousandths / 1000)
    else:
        assert heard == WORDS
