"""Wyoming, through the client that Home Assistant uses."""

import json
import socket
import sys

import numpy as np
import pytest
import soxr
from conftest import WORDS, words_of
from networks import machine, wire
from servers import exchange, pcm16, until_idle, utterance
from wyoming.asr import Transcribe
from wyoming.audio import AudioChunk, AudioStart
from wyoming.info import Describe, Info
from wyoming.ping import Ping


def test_it_describes_itself(server):
    (described,), (pong,) = exchange(server, ([Describe()], "info"), ([Ping("hello")], "pong"))
    (program,) = Info.from_event(described).asr
    assert program.installed and program.supports_transcript_streaming and pong.data["text"] == "hello"
    assert [(model.name, model.installed, model.languages) for model in program.models] == [("tiny", True, ["en"])]


def test_a_transcript_streams_before_the_audio_ends(server, speech, first_sentence):
    start, *chunks, stop = utterance(pcm16(np.insert(speech, len(first_sentence), np.zeros(24000))))
    request = Transcribe(language="en-US", context={"id": 7})
    early, late = exchange(server, ([request, start, *chunks], "transcript-chunk"), ([stop], "transcript-stop"))
    assert [event.type for event in early] == ["transcript-start", "transcript-chunk"]
    assert [event.type for event in late] == ["transcript-chunk", "transcript", "transcript-stop"]
    assert late[1].data == {
        "text": late[0].data["text"],  # each chunk is the transcript so far
        "context": {"id": 7},
        "language": "en",
    }
    assert words_of(late[1].data["text"]) == WORDS


def test_several_utterances_in_other_formats(server, speech, first_sentence):
    stereo = (np.repeat(soxr.resample(first_sentence, 16000, 44100), 2) * 2**30).astype("<i4").tobytes()
    rounds = [
        [Transcribe(name="tiny", transcript_names=["WarmCoat", "x" * 101]), *utterance(pcm16(speech))],
        utterance(stereo, 44100, 4, 2),
        utterance(pcm16(speech))[1:],
        utterance(b""),
    ]
    answers = exchange(server, *((messages, "transcript-stop") for messages in rounds))
    expected = [[*WORDS[:15], "warmcoat", *WORDS[17:]], WORDS[:12], WORDS, []]
    assert [words_of(events[-2].data["text"]) for events in answers] == expected


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([Transcribe(language="de"), *utterance(bytes(64000))], "only the language 'en'"),
        ([Transcribe(name="/etc/passwd"), *utterance(bytes(64000))], "there is no model"),
        (utterance(bytes(100), width=5), "width: Expected `int` <= 4"),
        (utterance(bytes(100), rate="fast"), "rate: Expected `int"),
        ([AudioStart(16000, 2, 1), AudioChunk(8000, 2, 1, bytes(100))], "changed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_an_error_event(server, messages, cause):
    (events,) = exchange(server, (messages, "error"))
    assert cause in events[-1].data["text"]


@pytest.mark.parametrize(
    "data",
    [
        b"POST / HTTP/1.1\r\n",
        b"[]\n",
        b"{}\n",
        b'{"type": "transcribe", "data": 5}\n',
        b'{"type": "audio-chunk", "payload_length": "x"}\n',
        b'{"type": "audio-chunk", "payload_length": 1.5}\nab',
        b'{"type": "audio-chunk", "payload_length": 99999999999}\n',
        b'{"type": "ping", "data": {"text": "\\ud800"}}\n',
        b"x" * (2 << 20),
    ],
    ids=range(9),
)
def test_what_is_no_event(server, data):
    with socket.create_connection(("127.0.0.1", server.wyoming_port), timeout=60) as connection:
        connection.sendall(data)
        assert json.loads(connection.makefile("rb").readline())["type"] == "error"


def test_a_client_that_leaves_frees_its_place(server, first_sentence):
    exchange(server, (utterance(pcm16(first_sentence))[:-1], "transcript-start"))
    until_idle(server)


@pytest.mark.slow
def test_it_is_announced_only_off_loopback(tiny_path):
    script = """if True:
        import sys, time, zeroconf
        from benchmarks.server import running_server
        with zeroconf.Zeroconf() as network, running_server("--wyoming-port", 0, "-m", *sys.argv[1:]) as server:
            names = []
            zeroconf.ServiceBrowser(network, "_wyoming._tcp.local.", [lambda name, **more: names.append(name)])
            time.sleep(2)
            for name in set(names):
                found = network.get_service_info("_wyoming._tcp.local.", name)
                print(*found.parsed_addresses(), found.port == server.wyoming_port)
    """
    with machine() as home, machine(beside=home) as other:
        wire(home, other, ("10.0.0.1", "10.0.0.2"))
        command = sys.executable, "-c", script, tiny_path
        assert home.run(*command, "--wyoming-host", "0.0.0.0").stdout == "10.0.0.1 True\n"
        assert home.run(*command).stdout == ""
