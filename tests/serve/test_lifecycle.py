"""Starting, stopping, and coming back."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
import websockets
from conftest import SAMPLE, WORDS, words_of
from recordings import written
from servers import COMPLETED, append, connect, events_so_far, events_until, eventually, pcm16, post, sdk, serving


def use_in_every_way(server, speech):
    for keywords in ([], ["WarmCoat"]):
        with connect(server, turn_detection=None, transcription={"keywords": keywords}) as connection:
            append(connection, pcm16(speech, 24000))
            fields = {"response_format": "srt", "keywords[]": keywords}
            assert "morning" in post(server, written(speech, "WAV", rate=44100), **fields).text
            connection.input_audio_buffer.commit()
            events_until(connection, COMPLETED)
    assert "morning" in post(server, written(speech, "WAV")).text


@pytest.mark.slow
def test_nothing_is_left_to_compile_when_it_is_ready(tiny_path, speech, tmp_path):
    with serving("-m", tiny_path, env={"WAVO_CACHE": str(tmp_path)}) as server:
        compiled = set(tmp_path.glob("kernels/*/*"))
        use_in_every_way(server, np.tile(speech, 4))
        assert set(tmp_path.glob("kernels/*/*")) == compiled != set()


@pytest.mark.slow
def test_sigterm_finishes_what_is_running(tiny_path, reading, first_sentence):
    with serving("-m", tiny_path) as server, ThreadPoolExecutor() as pool, connect(server) as connection:
        append(connection, pcm16(first_sentence[:-3000], 24000))
        assert len(events_so_far(connection)) == 1
        upload = pool.submit(post, server, written(np.tile(reading, 8), "FLAC"))
        eventually(lambda: server.metric("wavo_requests_in_progress", protocol="rest"))
        server.process.terminate()
        eventually(lambda: httpx2.get(f"{server.url}/health").status_code == 503)
        assert post(server, SAMPLE.read_bytes()).json()["error"]["code"] == "server_stopping"

        *_, completed, error = events_until(connection, "error")
        assert (words_of(completed.transcript), error.error.code) == (WORDS[:12], "server_stopping")
        with pytest.raises(websockets.ConnectionClosedError, match="1012"):
            connection.recv()
        assert words_of(upload.result().json()["text"]).count("comparison") == 8
        assert server.process.wait(60) == 0
        assert "morning" not in server.log and "comparison" not in server.log


def test_a_second_signal_stops_it_at_once(tiny_path, reading):
    with serving("-m", tiny_path) as server, ThreadPoolExecutor() as pool, connect(server):
        upload = pool.submit(post, server, written(np.tile(reading, 50), "WAV"))
        eventually(lambda: server.metric("wavo_requests_in_progress", protocol="rest"))
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: httpx2.get(f"{server.url}/health").status_code == 503)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130
        assert isinstance(upload.exception(), httpx2.TransportError)


@pytest.mark.slow
def test_it_comes_back_when_its_gpu_is_lost(fault, tiny_path, speech, tmp_path):
    clip = written(speech[:24000], "WAV")
    with serving("-m", tiny_path, "--device", "gpu", env={"WAVO_DUMP_SHADERS": str(tmp_path / "shaders")}) as server:
        compiled = set(tmp_path.glob("shaders/*"))
        use_in_every_way(server, speech[:24000])
        assert set(tmp_path.glob("shaders/*")) == compiled != set()
        expected = post(server, clip).json()["text"]

        with connect(server, turn_detection=None) as connection:
            append(connection, pcm16(speech[:8000], 24000))
            events_so_far(connection)
            fault("lose")
            response = post(server, clip)
            assert (response.status_code, response.headers["Retry-After"]) == (503, "2")
            assert httpx2.get(f"{server.url}/health").status_code == 503
            connection.input_audio_buffer.commit()
            assert events_until(connection, "error")[-1].error.code == "device_failed"
        eventually(lambda: "trying again" in server.log)
        fault("")
        with sdk(server, max_retries=8) as client:
            assert client.audio.transcriptions.create(model="tiny", file=clip).text == expected
        assert httpx2.get(f"{server.url}/health").status_code == 200
