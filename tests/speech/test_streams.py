"""Streams, and `wavo listen` on pipes, files, a terminal and a real (PulseAudio) microphone."""

import contextlib
import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import threading
import time
import traceback
import tracemalloc

import numpy as np
import pyte
import pytest
import soundfile
import soxr
import srt
from conftest import SAMPLE, WORDS, shared, wavo, words_of
from test_accuracy import DICKENS

from benchmarks.manifests import error_rate, read_manifest
from benchmarks.wer import live
from wavo import AudioError, ModelError, UsageError
from wavo.backends.native.program import NativeProgram
from wavo.engine.loaded_model import scheduler_of
from wavo.engine.scheduler import Scheduler


def run(stream, audio, size):
    blocks = (audio[start : start + size] for start in range(0, len(audio), size))
    return [event for block in blocks for event in stream.feed(block)] + stream.finish()


def finals(events):
    return [
        (event.text, event.start, event.end, [(word.word, word.start) for word in event.words])
        for event in events
        if event.final
    ]


def heard(events):
    return words_of(" ".join(event.text for event in events if event.final))


@pytest.fixture(scope="module")
def stereo(speech):
    return np.repeat(soxr.resample(speech, 16000, 48000)[:, None], 2, axis=1)


def test_phrase_start_is_set_only_while_someone_speaks(tiny, first_sentence):
    stream, quiet = tiny.stream(partials=False), np.zeros(3 * 16000, np.float32)
    assert stream.feed(quiet) == [] and stream.phrase_start is None
    assert stream.feed(first_sentence[:24000]) == [] and 2.3 < stream.phrase_start < 3.3
    assert finals(stream.feed(first_sentence[24000:]) + stream.feed(quiet)) and stream.phrase_start is None


@pytest.mark.slow
def test_finals_do_not_depend_on_the_blocks(tiny, stereo):
    events = run(tiny.stream(sample_rate=48000), stereo, 960)
    assert heard(events) == WORDS and len(finals(events)) == 2
    assert all("".join(word.word for word in event.words).strip() == event.text for event in events if event.final)
    for size in (1, 4801, len(stereo)):
        assert finals(run(tiny.stream(sample_rate=48000), stereo, size)) == finals(events)


def test_partials_come_twice_a_second_and_finals_soon_after_the_phrase(tiny, speech):
    stream, arrivals = tiny.stream(), []
    for stop in range(160, len(speech), 160):
        arrivals += [(stop / 16000, event) for event in stream.feed(speech[stop - 160 : stop])]
    first_final = next(index for index, (_, event) in enumerate(arrivals) if event.final)
    assert first_final >= 6 and np.diff([clock for clock, _ in arrivals[: first_final + 1]]).max() <= 0.5
    clock, final = arrivals[first_final]
    assert final.start == pytest.approx(0.27, abs=0.1) and 0.2 < clock - final.end < 0.6


@pytest.fixture
def requests(monkeypatch):
    """All that are submitted to a scheduler."""
    seen, submit = [], Scheduler.submit
    monkeypatch.setattr(Scheduler, "submit", lambda *given: seen.append(given[1]) or submit(*given))
    return seen


def test_the_final_is_computed_before_the_pause_is_confirmed(tiny, speech, requests):
    stream = tiny.stream()
    for start in range(0, len(speech), 160):
        before = len(requests)
        if finals(stream.feed(speech[start : start + 160])):
            break
    assert start < 4 * 16000 and len(requests) == before and len(requests[-1].draft) > 8


def test_without_partials_only_the_phrases_are_read(tiny, speech, requests):
    events = run(tiny.stream(partials=False), speech, 1600)
    assert len(requests) <= 4 and all(event.final for event in events)
    assert finals(events) == finals(run(tiny.stream(), speech, 1600))


def test_a_new_stream_compiles_nothing_and_leaves_nothing(tiny, speech, monkeypatch):
    run(tiny.stream(), speech, 16000)
    backend = scheduler_of(tiny).placement.backend
    monkeypatch.setattr(backend, "compile", lambda *tape: pytest.fail("it compiled"))
    memory, threads = backend.memory(), threading.active_count()
    assert all(tiny.stream().feed(speech[:16000]) for _ in range(50))
    assert heard(run(tiny.stream(), speech, 16000)) == WORDS
    assert backend.memory() == memory and threading.active_count() <= threads + 2


@pytest.mark.slow
@pytest.mark.parametrize("size", [1600, 48000])
def test_ctrl_c_in_feed_loses_no_audio_and_keeps_the_clock(tiny, stereo, size):
    audio, random = np.tile(stereo, (3, 1)), np.random.default_rng(0)
    expected = finals(run(tiny.stream(sample_rate=48000), audio, size))
    stream, events, interruptions = tiny.stream(sample_rate=48000), [], 0

    def interrupt_inside_wavo(number, frame):
        frames = [frame, *(caller for caller, _ in traceback.walk_stack(frame))]
        is_before_its_first_line = frame.f_code is type(stream).feed.__code__ and frame.f_lasti < 4
        if any(caller.f_code is type(stream).feed.__code__ for caller in frames) and not is_before_its_first_line:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, interrupt_inside_wavo)
    try:
        for start in range(0, len(audio), size):
            block = audio[start : start + size].copy()
            signal.setitimer(signal.ITIMER_VIRTUAL, random.uniform(1e-5, 0.02))
            try:
                events += stream.feed(block)
            except KeyboardInterrupt:
                interruptions += 1
            block[:] = np.nan  # the caller may use its buffer again
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert interruptions > 5 and finals(events + stream.finish()) == expected


def test_a_fault_of_the_model_in_feed_loses_nothing(tiny, speech, monkeypatch):
    expected, stream, events = finals(run(tiny.stream(), speech, 16000)), tiny.stream(), []
    events += stream.feed(speech[:48000])
    run_program = NativeProgram.submit

    def spoiling_the_encoder(program, tables, inputs={}, steps=1):  # noqa: B006
        is_encoder = len(inputs) == 1 and next(iter(inputs)).width == 64
        spoilt = {tensor: values * np.nan if is_encoder else values for tensor, values in inputs.items()}
        return run_program(program, tables, spoilt, steps)

    with monkeypatch.context() as patch:
        patch.setattr(NativeProgram, "submit", spoiling_the_encoder)
        for call in (lambda: stream.feed(speech[48000:96000]), lambda: stream.feed(speech[96000:]), stream.finish):
            with pytest.raises(ModelError, match="not finite"):
                call()
    assert finals(events + stream.finish()) == expected


def test_listen_reads_audio_keeps_files_and_stops(tiny, speech, tmp_path):
    blocks = []
    files = {"save": tmp_path / "a.wav", "output": tmp_path / "a.txt"}
    listener = tiny.listen(audio=SAMPLE, partials=False, on_audio=lambda samples, rate: blocks.append(samples), **files)
    assert listener.name is None and heard(listener) == WORDS and listener.name == str(SAMPLE)
    assert np.array_equal(np.concatenate(blocks)[:, 0], speech) and soundfile.info(files["save"]).frames == len(speech)
    assert words_of(files["output"].read_text()) == WORDS
    listener = tiny.listen(audio=np.tile(speech, 100))
    next(listener)
    listener.stop()
    assert len(WORDS) / 2 < len(heard(listener)) < 2 * len(WORDS)
    listener = tiny.listen(audio=np.tile(speech, 100), on_audio=lambda samples, rate: listener.close())
    assert list(listener) == []
    with pytest.raises(UsageError, match="different files"):
        tiny.listen(audio=files["save"], save=files["save"])


def test_on_webgpu(tiny_gpu, tiny, speech):
    clip = speech[:28000]
    assert finals(run(tiny_gpu.stream(), clip, 16000)) == finals(run(tiny.stream(), clip, 16000)) != []


def test_streams_share_a_model(tiny, speech, reading):
    audios = speech, reading[: len(speech)]
    streams, events = (tiny.stream(), tiny.stream()), ([], [])
    for start in range(0, len(speech), 8000):
        for stream, audio, collected in zip(streams, audios, events, strict=True):
            collected += stream.feed(audio[start : start + 8000])
    for stream, audio, collected in zip(streams, audios, events, strict=True):
        assert finals(collected + stream.finish()) == finals(run(tiny.stream(), audio, len(audio)))


def test_unbroken_speech_is_cut_without_losing_or_doubling_a_word(tiny, speech):
    events = run(tiny.stream(), np.tile(np.r_[speech[3500:53500], speech[64000:134000]], 4), 16000)
    assert heard(events) == WORDS * 4
    assert 10 < max(end - start for _, start, end, _ in finals(events)) <= 20


def test_a_reading(tiny, reading):
    assert error_rate([DICKENS], [" ".join(heard(run(tiny.stream(), reading, 32000)))]) < 10


def test_what_is_not_speech_gives_no_final(tiny):
    assert sum(bool(live(tiny, clip).segments) for clip in read_manifest(str(shared("speech/nonspeech.jsonl")))) <= 1


def test_a_stream_holds_nothing_of_its_past(tiny, speech):
    stream, turn, sizes = tiny.stream(), np.r_[speech, np.zeros(5 * 16000 + 512 - len(speech) % 512, np.float32)], []
    tracemalloc.start()
    try:
        for _ in range(8):
            assert heard(stream.feed(turn)) == WORDS
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[2] < 100_000


def test_misuse_of_a_stream(tiny):
    stream = tiny.stream()
    assert stream.feed([]) == stream.feed([0.0]) == []
    with pytest.raises(AudioError, match="NaN"):
        stream.feed([np.nan])
    with pytest.raises(AudioError, match="frombuffer"):
        stream.feed(bytes(64))
    with pytest.raises(UsageError, match="2 channels"):
        stream.feed(np.zeros((9, 2)))
    assert stream.finish() == []
    with pytest.raises(UsageError, match="finished"):
        stream.feed([0.0])


def test_raw_pcm_on_stdin_gives_plain_lines(tiny_path, speech):
    raw = (soxr.resample(speech, 16000, 22050) * 32767).astype("<i2").tobytes()
    lines = wavo("listen", "-m", tiny_path, "--input", "-", "--rate", 22050, input=raw).stdout.splitlines()
    assert len(lines) == 2 and words_of(" ".join(lines)) == WORDS and all(line.isprintable() for line in lines)


def test_a_file_as_json_lines(tiny_path, tmp_path):
    lines = wavo(
        "listen", "-m", tiny_path, "--input", SAMPLE, "--json", "--output", tmp_path / "a.srt"
    ).stdout.splitlines()
    events = [json.loads(line) for line in lines]
    assert all(event.keys() >= {"final", "text", "start", "end"} for event in events) and not events[0]["final"]
    assert words_of(" ".join(event["text"] for event in events if event["final"])) == WORDS
    assert words_of(" ".join(cue.content for cue in srt.parse((tmp_path / "a.srt").read_text()))) == WORDS


@contextlib.contextmanager
def listening(*arguments, **options):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen(
        [sys.executable, "-m", "wavo", "listen", "--device", "cpu", *map(str, arguments)], **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def endless_wav(seconds):
    data = SAMPLE.read_bytes()
    return data[:40] + bytes(4) + data[44 : 44 + 2 * int(16000 * seconds)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_finishes_the_phrase_and_a_crash_loses_only_that(tiny_path, speech, tmp_path, number):
    saved, transcript = tmp_path / "a.wav", tmp_path / "a.json"
    with listening("-m", tiny_path, "--input", "-", "--save", saved, "--output", transcript) as process:
        process.stdin.write(endless_wav(5.7))
        process.stdin.flush()
        assert words_of(process.stdout.readline().decode()) == WORDS[:12]
        while soundfile.info(saved).frames < 5.7 * 16000:
            time.sleep(0.05)
        process.send_signal(number)
        rest, status = words_of(process.stdout.read().decode()), process.wait()
    assert (rest, status) == (([], -9) if number == signal.SIGKILL else (WORDS[12:17], 0))
    assert words_of(json.loads(transcript.read_text())["text"]) == WORDS[:12] + rest
    assert np.array_equal(soundfile.read(saved, dtype="float32")[0], speech[: int(5.7 * 16000)])


@pytest.mark.parametrize("columns", [100, 24])
def test_the_terminal_display(tiny_path, columns):
    screen, (ours, theirs) = pyte.Screen(columns, 20), pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 20, columns, 0, 0))
    terminal, output = pyte.ByteStream(screen), b""
    environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
    with listening("-m", tiny_path, "--input", "-", stdout=theirs, env=environment) as process:
        os.close(theirs)
        process.stdin.write(endless_wav(7.3))
        process.stdin.flush()
        while words_of(" ".join(screen.display))[:18] != WORDS[:18] or "▯" not in "".join(screen.display):
            terminal.feed(data := os.read(ours, 4096))
            output += data
        assert b"\x1b[2mPlease" in output and "▮".encode() in output
        process.communicate(SAMPLE.read_bytes()[len(endless_wav(7.3)) :])
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                terminal.feed(data)
    os.close(ours)
    assert words_of(" ".join(screen.display)) == WORDS and "▯" not in "".join(screen.display)


def test_without_portaudio_files_work_and_the_microphone_explains(tiny_path, tmp_path):
    (tmp_path / "sounddevice.py").write_text("raise OSError('PortAudio library not found')")
    environment = {"PYTHONPATH": str(tmp_path)}
    assert words_of(wavo("transcribe", SAMPLE, "-m", tiny_path, env=environment).stdout) == WORDS
    done = wavo("listen", "-m", tiny_path, env=environment, check=False)
    assert done.returncode == 1 and "apt install libportaudio2" in done.stderr


@pytest.mark.slow
def test_a_real_microphone(tiny_path, room):
    assert "pulse" in wavo("devices", env=room.env).stdout
    assert "no microphone 'nope'" in wavo("listen", "-m", tiny_path, "--mic", "nope", env=room.env, check=False).stderr
    with listening("-m", tiny_path, "--mic", "pulse", env=room.env) as process:
        assert b"listening to pulse" in process.stderr.readline()
        assert b"only digital silence" in process.stderr.readline()
        room.play().wait()
        process.send_signal(signal.SIGINT)
        assert words_of(process.stdout.read().decode()) == WORDS and process.wait() == 0


@pytest.mark.slow
def test_a_microphone_that_disappears(tiny_path, room):
    with listening("-m", tiny_path, "--json", env=room.env) as process:
        assert b"listening" in process.stderr.readline()
        player = room.play()
        while "coat" not in json.loads(process.stdout.readline())["text"]:
            pass
        room.server.kill()
        last = json.loads(process.stdout.read().splitlines()[-1])
        assert last["final"] and "warm coat" in last["text"] and process.wait() == 1
        assert b"no audio is arriving; reconnect" in process.stderr.read()
        player.wait()


@pytest.mark.slow
def test_no_sample_is_lost_while_decoding_stalls(tiny_path, room):
    script = """if True:
        import subprocess, sys, time
        from wavo import Moonshine, Stream
        feed, blocks = Stream.feed, []

        def stalling(stream, block):
            blocks.append(block)
            if len(blocks) == 1:
                subprocess.Popen(["paplay", "-d", "room", sys.argv[2]])
            return feed(stream, block)

        Stream.feed, words, stalled = stalling, [], False
        for event in Moonshine.load(sys.argv[1], "cpu").listen():
            if not stalled:
                stalled, until = True, time.monotonic() + 2
                while time.monotonic() < until:  # busy, as a slow decoder would be
                    pass
            words += event.words
            if words and "water" in words[-1].word:
                break
        print(words[-1].start - words[1].start, max(map(len, blocks)), *(word.word for word in words))
    """
    done = subprocess.run(
        [sys.executable, "-c", script, tiny_path, room.file], env=room.env, capture_output=True, text=True, timeout=120
    )
    span, longest_block, *words = done.stdout.split()
    assert words_of(" ".join(words)) == WORDS and "dropped" not in done.stderr
    assert int(longest_block) > 1.9 * 44100 and float(span) == pytest.approx(7.61, abs=0.06)
