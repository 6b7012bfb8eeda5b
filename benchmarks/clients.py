"""Clients that load a server. They share its cores, so they prepare all that they send."""

import asyncio
import base64
import json
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import soxr
import websockets

from benchmarks.manifests import Clip
from benchmarks.server import RunningServer

_RATE, _MESSAGE_SECONDS, _GAP_SECONDS = 24000, 0.04, 1.0


class Answer(NamedTuple):
    status: int
    seconds: float
    body: bytes


def form(audio: bytes, **fields: str) -> bytes:
    part = '--wavo\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    texts = "".join(f"{part.format(name, '')}{value}\r\n" for name, value in fields.items())
    return (texts + part.format("file", '; filename="audio"')).encode() + audio + b"\r\n--wavo--\r\n"


async def upload(server: RunningServer, body: bytes) -> Answer:
    began = time.perf_counter()
    reader, writer = await asyncio.open_connection(server.host, server.port)
    try:
        headers = f"Host: localhost\r\nContent-Type: multipart/form-data; boundary=wavo\r\nContent-Length: {len(body)}"
        writer.write(f"POST /v1/audio/transcriptions HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
        head = await reader.readuntil(b"\r\n\r\n")
        _, has_length, rest = head.partition(b"content-length: ")
        text = await (reader.readexactly(int(rest.split()[0])) if has_length else reader.readuntil(b"\r\n0\r\n\r\n"))
        return Answer(int(head.split()[1]), time.perf_counter() - began, text)
    finally:
        writer.transport.abort()


class Talk:
    """Clips with word times, end to end with pauses between, as Realtime messages."""

    def __init__(self, clips: Sequence[Clip], seconds: float) -> None:
        parts, self.word_ends = list[np.ndarray](), list[float]()
        for clip in clips:
            if (start := sum(map(len, parts)) / 16000) < seconds:
                self.word_ends += [start + end for _, _, end in clip.words]
                parts.append(np.pad(clip.samples(), (0, round(_GAP_SECONDS * 16000))))
        self.text = " ".join(clip.text for clip in clips[: len(parts)])
        pcm = (soxr.resample(np.concatenate(parts), 16000, _RATE).clip(-1, 1) * 32767).astype("<i2")
        size = round(_MESSAGE_SECONDS * _RATE)
        blocks = (base64.b64encode(pcm[first : first + size]).decode() for first in range(0, len(pcm), size))
        self.messages = [json.dumps({"type": "input_audio_buffer.append", "audio": block}) for block in blocks]


class Heard(NamedTuple):
    delays: list[float]  # from the end of each turn's last word to its transcript
    text: str
    lag: float  # of the server behind the speaker, at the end


async def speak(server: RunningServer, talk: Talk, delay: float) -> Heard:
    """At a microphone's pace, with the server's default turn detection."""

    async def send() -> None:
        for number, message in enumerate(talk.messages, 1):
            await asyncio.sleep(began + number * _MESSAGE_SECONDS - time.perf_counter())
            await socket.send(message)
        await socket.send('{"type": "input_audio_buffer.clear"}')

    await asyncio.sleep(delay)
    address = f"ws://{server.host}:{server.port}/v1/realtime"
    async with websockets.connect(address, ping_interval=None, open_timeout=60) as socket, asyncio.TaskGroup() as tasks:
        began, delays, texts, turn_end = time.perf_counter(), [], [], 0.0
        tasks.create_task(send())
        while (event := json.loads(await socket.recv()))["type"] != "input_audio_buffer.cleared":
            if event["type"].endswith("speech_stopped"):
                turn_end = event["audio_end_ms"] / 1000
            elif event["type"].endswith("completed") and event["transcript"]:
                delays.append(time.perf_counter() - began - max(end for end in talk.word_ends if end <= turn_end))
                texts.append(event["transcript"])
        return Heard(delays, " ".join(texts), time.perf_counter() - began - len(talk.messages) * _MESSAGE_SECONDS)
