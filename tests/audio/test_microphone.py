"""A microphone on a real PulseAudio server. PortAudio reads its settings once, so each test has its own process."""

import json

import numpy as np
import pytest
import soundfile
import soxr
from conftest import python

PRELUDE = """if True:
    import json, subprocess, sys, time, warnings
    import numpy as np
    from wavo.audio.microphone import Microphone
    warnings.simplefilter("always")
    warned = []
    warnings.showwarning = lambda message, *details: warned.append(str(message))
"""


@pytest.mark.slow
def test_a_backlog_is_reported_and_kept_whole(room, speech, tmp_path):
    script = """
    with Microphone("pulse") as microphone:
        subprocess.run(["paplay", "-d", "room", sys.argv[1]], check=True)
        microphone.stop()
        (block,) = microphone.blocks()
    np.save(sys.argv[2], block.samples)
    print(json.dumps([block.rate, warned]))
    """
    rate, warned = json.loads(python(PRELUDE + script, room.file, tmp_path / "heard.npy", env=room.env))
    heard = soxr.resample(np.load(tmp_path / "heard.npy")[:, 0], rate, 16000)
    seconds = len(heard) / 16000
    assert seconds > len(speech) / 16000 + 1
    (warning,) = warned
    assert warning.startswith("transcription is ") and float(warning.split()[2]) == pytest.approx(seconds, abs=0.51)

    # One lost callback would put all that follows out of step with what was played.
    size = len(heard) + len(speech)
    matches = np.fft.irfft(np.fft.rfft(heard, size) * np.fft.rfft(speech, size).conj(), size)
    aligned = heard[matches.argmax() :][: len(speech)]
    for played, recorded in zip(np.array_split(speech, 4), np.array_split(aligned, 4), strict=True):
        assert np.corrcoef(played, recorded)[0, 1] > 0.8


def test_silence_is_reported_once_and_closing_ends_the_blocks(room):
    script = """
    microphone, seconds = Microphone("pulse"), 0
    for block in microphone.blocks():
        seconds += len(block.samples) / block.rate
        if seconds > 4:
            microphone.close()
    print(json.dumps([microphone.name, warned]))
    """
    name, (warning,) = json.loads(python(PRELUDE + script, env=room.env))
    assert name == "pulse" and "only digital silence" in warning


@pytest.mark.parametrize("sounding", [[0, 2], [2]])
def test_an_interface_gives_its_later_channels_only_if_the_first_two_are_silent(room, tmp_path, sounding):
    noise = np.zeros((48000 * 20, 4))
    noise[:, sounding] = np.random.default_rng(0).normal(0, 0.1, (len(noise), len(sounding)))
    soundfile.write(tmp_path / "noise.wav", noise, 48000)
    script = """
    options = ["--channel-map=front-left,front-right,aux0,aux1", "--latency-msec=50"]
    player, widths = subprocess.Popen(["paplay", "-d", "desk", *options, sys.argv[1]]), set()
    while b"RUNNING" not in subprocess.check_output(["pactl", "list", "short", "sinks"]):
        time.sleep(0.05)
    with Microphone("interface") as microphone:
        for block in microphone.blocks():
            widths.add(block.samples.shape[1])
            if block.samples.any():
                break
    player.kill()
    print(json.dumps([list(widths), warned]))
    """
    (width,), warned = json.loads(python(PRELUDE + script, tmp_path / "noise.wav", env=room.env))
    if 0 in sounding:
        assert (width, warned) == (2, [])
    else:
        assert width > 2 and len(warned) == 1 and "channels 1 and 2 are silent" in warned[0]


def test_a_slow_microphone_has_time_to_start(room):
    script = """
    subprocess.run(["pactl", "suspend-sink", "room", "1"], check=True)
    with Microphone("pulse") as microphone:
        began = time.monotonic()
        subprocess.Popen("sleep 4.5; pactl suspend-sink room 0", shell=True)
        next(microphone.blocks())
    print(time.monotonic() - began)
    """
    assert float(python(PRELUDE + script, env=room.env)) > 4
