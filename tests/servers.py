"""Real servers on loopback, and the clients that talk to them."""

import asyncio
import base64
import contextlib
import os
import time

import httpx2
import numpy as np
import openai
import soxr
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient

from benchmarks.server import running_server

COMPLETED = "conversation.item.input_audio_transcription.completed"
DELTA = "conversation.item.input_audio_transcription.delta"


@contextlib.contextmanager
def serving(*arguments, env=()):
    with running_server("--wyoming-port", 0, *arguments, env=os.environ | dict(env)) as server:
        yield server
        assert "Traceback" not in server.log and "never retrieved" not in server.log, server.log


def sdk(server, key="unused", **options):
    """It checks each answer against the SDK's own types."""
    options = {"max_retries": 0, "_strict_response_validation": True} | options
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, **options)


def post(server, audio, headers=None, **fields):
    url = f"{server.url}/v1/audio/transcriptions"
    return httpx2.post(url, data=fields, files={"file": ("a.wav", audio)}, headers=headers, timeout=200)


def eventually(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def until_idle(server):
    """No request is left, and no thread of the server's is still at work on one."""
    eventually(lambda: server.metric("wavo_requests_in_progress") == 0)

    def is_resting():
        before = server.metric("process_cpu_seconds_total")
        time.sleep(0.5)
        return server.metric("process_cpu_seconds_total") - before < 0.1

    eventually(is_resting, seconds=20)


def pcm16(samples, rate=16000):
    return (np.clip(soxr.resample(samples, 16000, rate), -1, 1) * 32767).astype("<i2").tobytes()


@contextlib.contextmanager
def connect(server, key="unused", **audio_input):
    with sdk(server, key).realtime.connect(extra_query={"intent": "transcription"}) as connection:
        events_until(connection, "session.created")
        connection.session.update(session={"type": "transcription", "audio": {"input": audio_input}})
        assert len(events_until(connection, "session.updated")) == 1
        yield connection


def append(connection, data, size=4800):
    for first in range(0, len(data), size):
        connection.input_audio_buffer.append(audio=base64.b64encode(data[first : first + size]).decode())


def events_until(connection, kind):
    events = []
    while not events or events[-1].type != kind:
        events.append(event := connection.recv())
        type(event).model_validate(event.to_dict(warnings=False))  # the SDK itself lets a wrong shape pass
    return events


def events_so_far(connection):
    """The server answers in order, so all that the audio caused comes before the answer to this."""
    connection.session.update(session={"type": "transcription"})
    return events_until(connection, "session.updated")[:-1]


def utterance(data, rate=16000, width=2, channels=1):
    chunks = [AudioChunk(rate, width, channels, data[at : at + 1025]) for at in range(0, len(data), 1025)]
    return [AudioStart(rate, width, channels), *chunks, AudioStop()]


def exchange(server, *rounds):
    """On one connection. Each round is what to send, and the type of the event that ends the answer."""

    async def talk():
        async with AsyncTcpClient("127.0.0.1", server.wyoming_port) as client:
            for messages, last in rounds:
                for message in messages:
                    await client.write_event(message.event())
                answers.append([await client.read_event()])
                while answers[-1][-1].type != last:
                    answers[-1].append(await client.read_event())

    answers = []
    asyncio.run(talk())
    return answers
