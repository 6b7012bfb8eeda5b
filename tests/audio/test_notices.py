"""Files that look wrong and are whole, files that look whole and are not, and what is said of each."""

import io
import json
import random
import struct
import wave

import av
import numpy as np
import pytest
import soundfile
from conftest import SAMPLE, WORDS, wavo, words_of
from recordings import FORMATS, VBR, encoded, written

from wavo import AudioError, UsageError, WavoWarning
from wavo.audio.recording import Recording

pytestmark = pytest.mark.filterwarnings("error::wavo.WavoWarning")

SECONDS = 8.6
FIRST, SECOND = WORDS[:12], WORDS[12:]
PAUSE = 3.7  # between the sentences


def heard(model, audio, words=WORDS, kinds=(), **options):
    result = model.transcribe(audio, **options)
    assert (words_of(result.text), [notice.kind for notice in result.notices]) == (words, list(kinds))
    return result


def id3(size):
    """With a picture, whose bytes often look like the start of a frame."""
    return b"ID3\x03\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + b"\xff\xfb\x90\0" * (size // 4)


def without_last_page_mark(ogg):
    def crc(page):
        value = 0
        for byte in page:
            value ^= byte << 24
            for _ in range(8):
                value = (value << 1 ^ (0x04C11DB7 if value >> 31 else 0)) & 0xFFFFFFFF
        return value

    start = ogg.rindex(b"OggS")
    page = bytearray(ogg[start:])
    page[5], page[22:26] = page[5] & ~4, bytes(4)
    page[22:26] = struct.pack("<I", crc(page))
    return ogg[:start] + page


def chunk(name, data):
    return name + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)


def two_data_chunks(speech):
    wav = written(speech, "WAV")
    return chunk(
        b"RIFF", wav[8:36] + chunk(b"data", wav[44:90044]) + chunk(b"note", b"odd") + chunk(b"data", wav[90044:])
    )


def after_silence(speech):
    return np.pad(speech, (16000, 0))


def with_riff_block(speech):
    flac, block = written(speech, "FLAC"), b"riff" + written(speech, "WAV")[:44]
    return flac[:42] + b"\x02" + len(block).to_bytes(3, "big") + block + flac[42:]


def without_first_frames(speech):
    flac = written(after_silence(speech), "FLAC")
    starts = [packet.pos for packet in av.open(io.BytesIO(flac)).demux()]
    return flac[: starts[0]] + flac[starts[3] :]


ID3V1 = b"TAG" + b"A title".ljust(125, b"\0")
APE = b"APETAGEX" + struct.pack("<IIII8x", 2000, 4032, 1, 0xA0000000) + b"\xff\xfb\x90\0" * 1000
APE += b"APETAGEX" + struct.pack("<IIII8x", 2000, 4032, 1, 0x80000000)
NO_XING = {"muxer": {"write_xing": "0"}}
WHOLE = {
    "adts that starts with silence": lambda x: encoded("adts", "aac", after_silence(x)),
    "vbr mp3 that starts with silence": lambda x: encoded("mp3", "libmp3lame", after_silence(x), **NO_XING, **VBR),
    "ogg that starts late": lambda x: encoded("ogg", "libopus", x, delay=lambda seconds: 90),
    "webm that starts late": lambda x: encoded("webm", "libopus", x, delay=lambda seconds: 4),
    "ogg from a phone": lambda x: without_last_page_mark(FORMATS["opus"](x)),
    "mp3 with pictures and tags": lambda x: id3(40000) + bytes(600) + FORMATS["untagged mp3"](x) + APE + ID3V1,
    "flac between tags": lambda x: id3(4000) + written(x, "FLAC") + ID3V1,
    "aiff with a tag": lambda x: written(x, "AIFF") + b"ID3 " + struct.pack(">I", 8010) + id3(8000),
    "wav with tags": lambda x: written(x, "WAV") + chunk(b"id3 ", id3(8000)) + id3(8000) + ID3V1,
    "wav with room to spare": lambda x: written(x, "WAV") + bytes(300_000),
    "wav with two data chunks": two_data_chunks,
    "wav of 64-bit integers": lambda x: encoded("wav", "pcm_s64le", x),
    "matroska of 64-bit floats": lambda x: encoded("matroska", "pcm_f64le", x),
    "wav of floats scaled like integers": lambda x: written(x * 32768, "WAV", "FLOAT"),
    "wav in a codec that FFmpeg lacks": lambda x: written(x, "WAV", "NMS_ADPCM_32"),
    "video longer than its sound": lambda x: encoded("mp4", "aac", x, video=12),
    "avi from a pipe": lambda x: encoded("avi", "libmp3lame", x, video=8, live=True),
    "avi": lambda x: encoded("avi", "libmp3lame", x, video=8),
    "caf from a pipe": lambda x: encoded("caf", "pcm_s16be", x, live=True),
    "mp4 of joined clips": lambda x: encoded("mp4", "aac", x, video=9, delay=lambda at: 0.3 * (at > PAUSE)),
    "matroska of joined clips": lambda x: encoded("matroska", "aac", x, video=9, delay=lambda at: 0.3 * (at > PAUSE)),
    "flac that keeps the header of its wav": with_riff_block,
    "flac copied from the end of another": without_first_frames,
    "wide stereo": lambda x: np.stack([x, 0.4 * np.roll(x, 40) + 0.2 * np.roll(x, 700)], axis=1),
    "noise on one channel": lambda x: np.stack([x, np.random.default_rng(0).normal(0, 0.003, len(x))], axis=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_file_gets_no_notice(tiny, speech, name):
    heard(tiny, WHOLE[name](speech))


JOINED = {
    "wav at two rates": lambda x: written(x, "WAV") + written(x, "WAV", "PCM_24", 44100),
    "wav from a pipe": lambda x: encoded("wav", "pcm_s24le", x, live=True) * 2,
    "wav, then flac": lambda x: written(x, "WAV") + written(x, "FLAC"),
    "flac, then wav": lambda x: written(x, "FLAC") + written(x, "WAV"),
    "flac, then mp3": lambda x: written(x, "FLAC") + FORMATS["mp3"](x),
    "mp3, then ogg": lambda x: FORMATS["mp3"](x) + written(x, "OGG"),
    "flv": lambda x: encoded("flv", "aac", x) * 2,
    "m4a, then wav": lambda x: FORMATS["m4a"](x) + written(x, "WAV"),
    "adts at two rates": lambda x: encoded("adts", "aac", x, rate=16000) + encoded("adts", "aac", x, rate=44100),
    "ogg at two rates": lambda x: written(x, "OGG") + written(x, "OGG", rate=44100),
    "ogg in two codecs": lambda x: written(x, "OGG") + FORMATS["opus"](x),
    "mp3 with tags between": lambda x: (id3(20000) + FORMATS["mp3"](x) + ID3V1) * 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOINED)
def test_joined_files_are_read_whole(tiny, speech, name):
    assert heard(tiny, JOINED[name](speech), WORDS * 2).duration == pytest.approx(2 * SECONDS, abs=0.3)


def test_what_follows_and_cannot_be_read_gets_a_notice(tiny, speech):
    aiff = written(speech, "AIFF")
    for rest in (FORMATS["m4a"](speech)[:3000], aiff[60000:].lstrip(b"\0")):
        with pytest.warns(WavoWarning, match="more .*follows"):
            (notice,) = heard(tiny, aiff + rest, kinds=["unread"]).notices
        assert notice.start == pytest.approx(SECONDS, abs=0.1)


def test_a_transport_stream_whose_sound_moves_to_another_track_gets_a_notice(tiny, speech):
    with pytest.warns(WavoWarning, match="another recording follows"):
        heard(tiny, encoded("mpegts", "aac", speech, video=8) + encoded("mpegts", "aac", speech), kinds=["unread"])


@pytest.mark.parametrize("share", [0.3, 0.5, 0.8])
def test_a_video_that_is_cut_short(tiny, speech, share):
    avi, mp4 = encoded("avi", "libmp3lame", speech, video=8), encoded("mp4", "aac", speech, video=8)
    with pytest.warns(WavoWarning, match="cut short"):
        assert tiny.transcribe(avi[: int(share * len(avi))]).notices[-1].end == pytest.approx(SECONDS, abs=1)
    with pytest.raises(AudioError, match="its index is missing"):
        tiny.transcribe(mp4[: int(share * len(mp4))])


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "ULAW"])
def test_a_header_that_ends_in_digital_silence(tiny, speech, subtype):
    at = int(PAUSE * 16000)
    data = bytearray(written(np.insert(speech, at, np.zeros(16000)), "WAV", subtype))
    size_at, sample_bytes = data.index(b"data") + 4, {"PCM_16": 2, "PCM_24": 3, "ULAW": 1}[subtype]
    data[size_at : size_at + 4] = struct.pack("<I", (at + 100) * sample_bytes)
    with pytest.warns(WavoWarning, match="more audio than its header says"):
        assert heard(tiny, data, kinds=["repaired"]).duration == pytest.approx(len(speech) / 16000 + 1, abs=1e-4)


@pytest.mark.parametrize("name", ["vorbis", "opus", "flac", "mka", "webm", "ts", "wma", "m4a", "mp3", "adts"])
def test_a_hole_gets_a_notice_with_its_span_and_moves_no_later_word(tiny, speech, name):
    data = bytearray(FORMATS[name](np.tile(speech, 3)))
    data[len(data) * 4 // 10 : len(data) * 5 // 10] = bytes(len(data) * 5 // 10 - len(data) * 4 // 10)
    with pytest.warns(WavoWarning, match=r"\(from \d+\.\d to \d+\.\d s\)"):
        result = tiny.transcribe(data)
    (notice,) = [notice for notice in result.notices if notice.kind == "damaged"]
    assert 8 < notice.start < 11.2 and 12 < notice.end < 18
    assert words_of(result.text)[-len(SECOND) :] == SECOND and result.duration == pytest.approx(3 * SECONDS, abs=0.6)


def test_a_jump_of_the_clock_costs_no_silence(tiny, speech):
    year = 365 * 86400  # as silence it would never end
    data = encoded("matroska", "pcm_s16le", speech, delay=lambda seconds: year * (seconds > PAUSE))
    with pytest.warns(WavoWarning, match="clock jumps"):
        result = heard(tiny, data, kinds=["damaged"])
    with pytest.warns(WavoWarning, match="clock jumps"):
        live = list(tiny.listen(audio=data, partials=False))
    expected = tiny.transcribe(speech).segments[1].start + year
    assert [result.segments[-1].start, live[1].start] == pytest.approx([expected] * 2, abs=0.2)


def test_a_file_full_of_holes_gives_all_its_notices_and_few_warnings(tiny):
    data = encoded("matroska", "pcm_s16le", np.zeros(16000 * 46), rate=8000, delay=lambda seconds: seconds // 3)
    with pytest.warns(WavoWarning) as caught:
        notices = tiny.transcribe(data).notices
    assert [notice.kind for notice in notices] == ["damaged"] * 15 + ["no_speech"]
    assert len(caught) == 11 and "5 more places" in str(caught[-1].message)


@pytest.mark.parametrize("wild", [np.nan, -np.inf, 1e9, 20.0, "garbage"])
def test_wild_samples_are_silenced(tiny, speech, wild):
    samples = speech.copy()
    values = np.frombuffer(np.random.default_rng(0).bytes(2000), np.float32) if wild == "garbage" else [wild]
    samples[60000 : 60000 + len(values)] = values
    for audio in (samples, written(samples, "WAV", "FLOAT")):
        with pytest.warns(WavoWarning, match="were silenced"):
            (notice,) = heard(tiny, audio, kinds=["repaired"]).notices
        assert notice.start == pytest.approx(3.75, abs=0.01)


@pytest.mark.parametrize(
    ("name", "container", "codec", "rate"),
    [("a.g722", "g722", "g722", 16000), ("a.ul", "mulaw", "pcm_mulaw", 8000), ("A.AL", "alaw", "pcm_alaw", 8000)],
)
def test_a_headerless_file_is_known_by_its_extension(base, speech, tmp_path, name, container, codec, rate):
    for data in (encoded(container, codec, speech, rate=rate), written(speech, "FLAC")):
        (tmp_path / name).write_bytes(data)
        assert heard(base, tmp_path / name).duration == pytest.approx(SECONDS, abs=0.1)


def test_headerless_gsm(tiny, speech, tmp_path):
    (tmp_path / "a.gsm").write_bytes(written(speech, "RAW", "GSM610", 8000))
    heard(tiny, tmp_path / "a.gsm")


@pytest.mark.parametrize("audio", [np.zeros(32000), np.zeros(0), np.random.default_rng(0).normal(0, 0.1, 32000)])
def test_a_recording_with_no_speech_says_so(tiny, audio):
    (notice,) = heard(tiny, audio, [], ["no_speech"]).notices
    assert (notice.start, notice.end) == (0, len(audio) / 16000)


def test_tracks(tiny, speech, first_sentence):
    second_sentence = speech[len(first_sentence) :]
    untagged = encoded("matroska", "flac", 0 * speech, speech)
    assert "track 1 was read, and not 2" in heard(tiny, untagged, [], ["track", "no_speech"]).notices[0].message
    heard(tiny, untagged, track=2)

    for container, codec in (("matroska", "flac"), ("mp4", "aac")):
        tagged = encoded(container, codec, first_sentence, second_sentence, languages=["ger", "eng"])
        assert "track 2 (eng) was read" in heard(tiny, tagged, SECOND, ["track"]).notices[0].message
        heard(tiny, tagged, FIRST, ["language"], track=1)
    assert words_of(" ".join(event.text for event in tiny.listen(audio=untagged, track=2, partials=False))) == WORDS

    for audio, count in ((untagged, 2), (SAMPLE, 1), (written(speech, "AIFF"), 1), (speech, 1)):
        with pytest.raises(AudioError, match=f"track 3 was asked for, but it has only {count}"):
            tiny.transcribe(audio, track=3)


def test_a_part_keeps_the_times_of_the_whole(tiny, speech):
    expected, calls = tiny.transcribe(speech).segments[1].start + SECONDS, []
    twice = np.tile(speech, 3)
    for audio in (twice, written(twice, "FLAC", rate=44100)):
        options = {"start": SECONDS + PAUSE, "end": "0:17.3", "progress": lambda *call: calls.append(call)}
        result = heard(tiny, audio, SECOND, **options)
        assert result.segments[0].start == pytest.approx(expected, abs=0.15)
        assert result.duration == pytest.approx(17.3) and calls[-1] == pytest.approx((5, 5))
    assert heard(tiny, speech, SECOND, start=PAUSE, single_pass=True).segments[0].start == pytest.approx(PAUSE)
    heard(tiny, written(speech, "WAV")[:200_000], FIRST, end=PAUSE)  # the cut is outside the part
    with pytest.raises(AudioError, match=r"it ends at 8\.6 s, before the start"):
        tiny.transcribe(speech, start="1:00:00")


@pytest.mark.parametrize(
    "options",
    [
        {"start": -1},
        {"start": "1:75"},
        {"end": "soon"},
        {"end": np.nan},
        {"end": 2, "start": "0:02"},
        {"track": 0},
        {"channel": 1, "split_channels": True},
    ],
)
def test_bad_options(tiny, speech, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        tiny.transcribe(speech, **options)


def test_the_command_line_says_each_notice_once_and_keeps_them_in_the_json(tiny_path, speech, tmp_path):
    data = encoded("matroska", "flac", 0 * speech, speech)
    (tmp_path / "a.mkv").write_bytes(data[: len(data) * 9 // 10])
    command = "transcribe", "a.mkv", "-m", tiny_path, "--device", "cpu", "-f", "json"
    done = wavo(*command, cwd=tmp_path)
    notices = {notice["kind"]: notice["message"] for notice in json.loads(done.stdout)["notices"]}
    assert done.stderr.splitlines() == [
        f"wavo: warning: a.mkv: {notices['damaged']}",
        f"wavo: note: a.mkv: {notices['track']}; --track N picks another",
        f"wavo: note: a.mkv: {notices['no_speech']}",
    ]
    done = wavo(*command, "--track", 2, "--start", "0:00.1", "--end", PAUSE, cwd=tmp_path)
    assert words_of(json.loads(done.stdout)["text"]) == FIRST and not done.stderr


def test_a_wav_that_is_joined_to_one_with_no_padding_is_read():
    data = b""
    for count in (8001, 16000):  # Python's `wave` writes no byte to make the first length even
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 1, 16000, 0, "NONE", ""))
            writer.writeframes(bytes([100, 150]) * (count // 2) + bytes([128]) * (count % 2))
        data += file.getvalue()
    assert sum(len(block.samples) for block in Recording(data, 16000).blocks()) == 24001


def test_noise_over_the_opening_of_a_flac_is_reported_whole(speech):
    soundfile.write(file := io.BytesIO(), speech, 16000, format="FLAC")
    data = file.getvalue()
    with av.open(io.BytesIO(data)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    first, stop = starts[0], starts[8]  # frames of 4,096 samples: 2.05 s
    recording = Recording(data[:first] + random.Random(0).randbytes(stop - first) + data[stop:], 16000)
    list(recording.blocks())
    assert max(notice.end for notice in recording.notices.take() if notice.kind == "damaged") > 1.7
