"""Too much, too slow, and gone."""

import contextlib
import json
import os
import socket
import time
from pathlib import Path

import httpx2
import numpy as np
import openai
import psutil
import pytest
import websockets
from conftest import SAMPLE, WORDS, words_of
from recordings import encoded, written
from servers import (
    COMPLETED,
    append,
    connect,
    events_until,
    eventually,
    exchange,
    pcm16,
    post,
    sdk,
    serving,
    until_idle,
    utterance,
)
from wyoming.info import Describe

AUDIO = SAMPLE.read_bytes()
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'


@pytest.fixture(scope="module")
def small(tiny_path):
    limits = "--max-upload-mb", 2, "--max-audio-minutes", 0.25, "--max-requests", 2, "--max-live", 2
    with serving("-m", tiny_path, *limits) as running:
        yield running


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("uploads")


@pytest.fixture(scope="module")
def impatient(tiny_path, temporary):
    with serving(
        "-m", tiny_path, "--timeout", 2, "--max-idle-minutes", 0.1, "--max-live", 2, env={"TMPDIR": str(temporary)}
    ) as running:
        yield running


def begin_upload(server, size, first_bytes=b"", path="/v1/audio/transcriptions"):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b"
    connection.sendall(f"{head}\r\nContent-Length: {size}\r\n\r\n".encode() + first_bytes)
    return connection


def open_in(server, folder):
    links = []
    for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(str(descriptor.readlink()))
    return [link for link in links if link.startswith(str(folder))]


def test_an_upload_that_is_too_large(small):
    with begin_upload(small, 3_000_000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"  # before any of it is sent
    with sdk(small) as client, pytest.raises(openai.APIStatusError, match="limit of 2 MB"):
        client.audio.transcriptions.create(model="tiny", file=bytes(30_000_000))
    of_unstated_size = iter([PART, *[bytes(100_000)] * 30])
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = httpx2.post(f"{small.url}/v1/audio/transcriptions", content=of_unstated_size, headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "upload_too_large")


@pytest.mark.parametrize("stream", ["false", "true"])
def test_audio_that_is_too_long(small, reading, stream):
    for audio in (written(reading, "FLAC"), written(np.zeros(3600 * 16000, np.float32), "FLAC")):
        response = post(small, audio, stream=stream)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "audio_too_long")
    assert post(small, written(reading[: 15 * 16000], "FLAC"), stream=stream).status_code == 200


def test_joined_mp3_files_are_not_taken_for_longer_than_they_are(small, first_sentence):
    assert post(small, encoded("mp3", "mp3", first_sentence, rate=16000) * 3).json()["text"].count("morning") == 3


def test_audio_that_does_not_say_that_it_is_too_long(small, reading):
    audio = bytearray(written(reading, "FLAC"))
    audio[22:26] = bytes(4)  # the count of samples, as an encoder on a pipe leaves it
    assert post(small, bytes(audio)).status_code == 413


def test_a_live_stream_that_is_too_long_gets_its_words_first(small, speech):
    with connect(small, turn_detection=None) as connection:
        append(connection, pcm16(np.tile(speech, 3), 24000))
        *_, completed, error = events_until(connection, "error")
        assert words_of(completed.transcript)[: len(WORDS)] == WORDS and error.error.code == "audio_too_long"
        with pytest.raises(websockets.ConnectionClosedError):
            connection.recv()


def test_too_many_uploads(small):
    until_idle(small)
    with begin_upload(small, 1000), begin_upload(small, 1000):
        eventually(lambda: small.metric("wavo_requests_in_progress") == 2)
        response = post(small, AUDIO)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "2")
        assert httpx2.get(f"{small.url}/health").status_code == 200
    until_idle(small)
    assert words_of(post(small, AUDIO).json()["text"]) == WORDS


def test_too_many_live_streams(small):
    until_idle(small)
    with connect(small), connect(small):
        with pytest.raises(websockets.InvalidStatus) as refusal, connect(small):
            pass
        assert (refusal.value.response.status_code, refusal.value.response.headers["Retry-After"]) == (429, "2")
        _, (error,) = exchange(small, ([Describe()], "info"), (utterance(bytes(3200)), "error"))
        assert error.data["code"] == "rate_limit_exceeded"
        assert post(small, AUDIO).status_code == 200
    until_idle(small)
    with connect(small), connect(small):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("data", [b"", b"GET / HT", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nG"])
def test_a_connection_without_a_request_is_dropped(impatient, data):
    with socket.create_connection(("127.0.0.1", impatient.port), timeout=60) as connection:
        connection.sendall(data)
        assert connection.makefile("rb").read().count(b"HTTP/1.1") == data.count(b"/health")


def test_a_client_that_reads_nothing_is_dropped(impatient):
    with socket.create_connection(("127.0.0.1", impatient.port), 60) as connection, pytest.raises(ConnectionError):
        while True:
            connection.sendall(b"GET /static/card.js HTTP/1.1\r\nHost: localhost\r\n\r\n" * 100)


@pytest.mark.slow
def test_a_trickle_is_a_408_but_a_slow_line_is_not(impatient, temporary):
    with begin_upload(impatient, 10**7, PART + bytes(2 << 20)) as connection:
        eventually(lambda: open_in(impatient, temporary))
        assert not os.listdir(temporary)  # noqa: PTH208
        eventually(lambda: connection.sendall(b"x") or not open_in(impatient, temporary))
        assert connection.recv(12) == b"HTTP/1.1 408"
    body = PART + AUDIO + b"\r\n--b--\r\n"
    with begin_upload(impatient, len(body)) as connection:
        for first in range(0, len(body), step := len(body) // 20):
            time.sleep(0.25)
            connection.sendall(body[first : first + step])
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_a_muted_caller_is_kept_gives_way_when_it_is_full_and_is_let_go_in_the_end(impatient, first_sentence):
    until_idle(impatient)
    with connect(impatient, turn_detection=None) as first, connect(impatient, turn_detection=None) as second:
        append(first, pcm16(first_sentence, 24000))
        time.sleep(3.5)
        append(second, pcm16(first_sentence, 24000))
        second.input_audio_buffer.commit()
        assert words_of(events_until(second, COMPLETED)[-1].transcript) == WORDS[:12]
        with connect(impatient):
            assert words_of(events_until(first, COMPLETED)[-1].transcript) == WORDS[:12]
        for connection in (first, second):
            with pytest.raises(websockets.ConnectionClosedOK, match="idle"):  # with no `error` before it
                connection.recv()


def test_a_client_that_answers_no_ping_is_let_go(impatient, first_sentence):
    with socket.create_connection(("127.0.0.1", impatient.port), timeout=60) as connection:
        upgrade = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: "
        connection.sendall(f"GET /v1/realtime HTTP/1.1\r\nHost: localhost\r\n{upgrade}{'A' * 22}==\r\n\r\n".encode())
        heard = bytearray()
        eventually(lambda: heard.extend(connection.recv(4096)) or b'"code": "timeout"' in heard)
    (events,) = exchange(impatient, (utterance(pcm16(first_sentence))[:-1], "error"))
    assert [event.type for event in events] == ["transcript-start", "transcript-chunk", "error"]
    until_idle(impatient)


@pytest.mark.parametrize("stream", [b"false", b"true"])
def test_the_work_of_a_client_that_has_left_is_cancelled(impatient, temporary, reading, stream):
    hours = encoded("mp3", "mp3", reading, rate=16000) * 200
    field = b'\r\n--b\r\nContent-Disposition: form-data; name="stream"\r\n\r\n%s\r\n--b--\r\n' % stream
    cancelled = impatient.metric("wavo_requests_total", outcome="cancelled")
    with begin_upload(impatient, len(body := PART + hours + field), body):
        began = impatient.metric("process_cpu_seconds_total")
        eventually(lambda: impatient.metric("process_cpu_seconds_total") > began + 2)
    until_idle(impatient)
    assert impatient.metric("wavo_requests_total", outcome="cancelled") == cancelled + 1
    assert not open_in(impatient, temporary) and len(impatient.log.splitlines()) == 2


def test_abandoned_renders_end_and_hold_up_nobody(impatient):
    segment = {"start": 0, "end": 10**6, "text": "a b " * 2_000_000}
    field = b'\r\n--b\r\nContent-Disposition: form-data; name="format"\r\n\r\nsrt\r\n--b--\r\n'
    body = PART + json.dumps({"segments": [segment]}).encode() + field
    children = psutil.Process(impatient.process.pid).children
    with contextlib.ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(begin_upload(impatient, len(body), body, "/page/render"))
        eventually(lambda: len(children()) == 2)
        assert words_of(post(impatient, AUDIO).json()["text"]) == WORDS
    eventually(lambda: not children(), 5)
    until_idle(impatient)
    refused = httpx2.post(f"{impatient.url}/page/render", data={"format": "txt"}, files={"file": bytes(33_000_000)})
    assert refused.status_code == 400 and "at most 32 MB" in refused.text
