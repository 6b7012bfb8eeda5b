"""Loads `wavo serve` from the same cores: with uploads, with live streams, with far too much, and for a long time."""

import argparse
import asyncio
import collections
import io
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import soundfile
import websockets

import wavo
from benchmarks.clients import Answer, Heard, Talk, form, speak, upload
from benchmarks.engines import in_turns
from benchmarks.manifests import error_rate, read_manifest
from benchmarks.server import RunningServer, running_server

_CLIENTS, _STREAMS, _OVERLOAD = 16, 12, 10
_SHORT_SECONDS, _TALK_SECONDS, _OVERLOAD_SECONDS = 8, 50, 15
_PROMPT_SECONDS = 1.5
_APART_SECONDS = 1.1  # the clips are all about 13 s long, so speakers who began together would also end together
_REQUESTS, _READINGS = 2000, 8

Figures = dict[str, object]


def _short_clips() -> list[bytes]:
    paths = [clip.path for clip in read_manifest("utterances")]
    return [path.read_bytes() for path in paths if soundfile.info(path).duration < _SHORT_SECONDS]


def _flac(samples: np.ndarray) -> bytes:
    soundfile.write(file := io.BytesIO(), samples, 16000, format="FLAC")
    return file.getvalue()


def _talks(count: int, seconds: float) -> list[Talk]:
    clips = read_manifest("timed")
    return [Talk((2 * clips)[5 * number // 3 % len(clips) :], seconds) for number in range(count)]


async def _shared_out(server: RunningServer, bodies: Iterator[bytes]) -> list[Answer]:
    async def client() -> list[Answer]:
        return [await upload(server, body) for body in bodies]

    return list(itertools.chain(*await asyncio.gather(*(client() for _ in range(_CLIENTS)))))


def throughput(server: RunningServer, model_name: str) -> Figures:
    clips = 3 * _short_clips()
    with wavo.load(model_name) as model:
        works = {
            "library": lambda: sorted(each.text for each in model.transcribe_many(clips)),
            "server": lambda: sorted(
                json.loads(answer.body)["text"] for answer in asyncio.run(_shared_out(server, map(form, clips)))
            ),
        }
        model.transcribe(clips[0])
        timed = in_turns(works, rounds=5, seconds=120)
    (ours, texts), (theirs, expected) = timed["server"], timed["library"]
    return {
        "clips": len(clips),
        "server": ours,
        "transcribe_many": theirs,
        "share": round(theirs["ms"] / ours["ms"], 2),
        "same_texts": (collections.Counter(texts) & collections.Counter(expected)).total(),
    }


async def live(server: RunningServer, is_beside_an_upload: bool) -> Figures:
    talks = _talks(_STREAMS, _TALK_SECONDS)
    long_upload = form(_flac(np.concatenate([clip.samples() for clip in read_manifest("chapters")])))
    uploads: list[Answer] = []

    async def keep_uploading() -> None:
        while is_beside_an_upload:
            uploads.append(await upload(server, long_upload))

    uploading, began = asyncio.create_task(keep_uploading()), time.perf_counter()
    before = server.metric("process_cpu_seconds_total")
    heard = await asyncio.gather(
        *(speak(server, talk, delay=number * _APART_SECONDS) for number, talk in enumerate(talks))
    )
    cores = (server.metric("process_cpu_seconds_total") - before) / (time.perf_counter() - began)
    uploading.cancel()
    return _promptness(heard) | {
        "wer": round(error_rate([talk.text for talk in talks], [each.text for each in heard]), 1),
        "cores_busy": round(cores, 2),
        "seconds_for_each_10_minute_upload": [round(answer.seconds) for answer in uploads],
    }


def _promptness(heard: Sequence[Heard]) -> Figures:
    delays = np.concatenate([each.delays for each in heard])
    return {
        "finals": len(delays),
        f"percent_within_{_PROMPT_SECONDS}_s": round(100 * float(np.mean(delays <= _PROMPT_SECONDS)), 1),
        "median_95th_and_longest_s": np.percentile(delays, [50, 95, 100]).round(2).tolist(),
        "longest_lag_at_the_end_s": round(max(each.lag for each in heard), 2),
    }


async def overload(server: RunningServer) -> Figures:
    """Those who are refused wait as long as they are told to, as the SDKs do."""
    bodies, talks = itertools.cycle(map(form, _short_clips())), _talks(_STREAMS, _OVERLOAD_SECONDS)
    answers, streams = list[Answer](), collections.Counter[int]()
    end = time.perf_counter() + _OVERLOAD_SECONDS

    async def uploader() -> None:
        while time.perf_counter() < end:
            answers.append(answer := await upload(server, next(bodies)))
            await asyncio.sleep(2 * (answer.status == 429))

    async def speaker(number: int) -> Heard | None:
        try:
            heard = await speak(server, talks[number % _STREAMS], delay=number / 70)
        except websockets.InvalidStatus as refusal:
            streams[refusal.response.status_code] += 1
            return None
        streams[101] += 1
        return heard

    uploaders = asyncio.gather(*(uploader() for _ in range(_OVERLOAD * _CLIENTS)))
    heard = await asyncio.gather(*map(speaker, range(_OVERLOAD * _STREAMS)))
    await uploaders
    refusals = [1000 * answer.seconds for answer in answers if answer.status == 429]
    return {
        "uploads_by_status": collections.Counter(answer.status for answer in answers),
        "median_and_longest_refusal_ms": np.percentile(refusals, [50, 100]).round().tolist(),
        "streams_by_status": streams,
        "admitted_streams": _promptness([each for each in heard if each]),
        "afterwards": collections.Counter(
            answer.status for answer in await _shared_out(server, map(form, _short_clips()))
        ),
        "still_in_progress": server.metric("wavo_requests_in_progress"),
    }


async def memory(server: RunningServer) -> Figures:
    """Half of the requests are bad; and besides, clients leave in the middle of uploads and of streams."""
    clips = [_flac(clip.samples()[: 2 * 16000]) for clip in read_manifest("utterances")]
    talk = _talks(1, 1)[0]

    def bodies() -> Iterator[bytes]:
        for number, clip in enumerate(itertools.cycle(clips)):
            yield from (form(clip), form(clip, stream="true"), form(clip[:-5000], response_format="srt"))
            yield form(clip, keywords=f"Term{number}")
            yield from (form(bytes(2 << 20)), form(clip, model=f"m{number}"), form(clip, language="de"), clip)

    statuses, megabytes, remaining = collections.Counter[int](), [], bodies()
    for _ in range(_READINGS):
        answers = await _shared_out(server, itertools.islice(remaining, _REQUESTS // _READINGS))
        statuses.update(answer.status for answer in answers)
        uploads = [asyncio.wait_for(upload(server, form(clip)), 0.1) for clip in clips[:8]]
        streams = [asyncio.wait_for(speak(server, talk, delay=0), 2) for _ in range(8)]
        await asyncio.gather(*uploads, *streams, return_exceptions=True)
        megabytes.append(round(server.metric("process_resident_memory_bytes") / 1e6))
    return {"by_status": statuses, "resident_mb": megabytes, "open_files": server.metric("process_open_fds")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="moonshine-base")
    parser.add_argument("--only", default="", help="run only the parts with this in their names")
    arguments = parser.parse_args()
    with running_server("-m", arguments.model) as server:
        parts: dict[str, Callable[[], Figures]] = {
            "throughput": lambda: throughput(server, arguments.model),
            "live": lambda: asyncio.run(live(server, is_beside_an_upload=False)),
            "live, beside a long upload": lambda: asyncio.run(live(server, is_beside_an_upload=True)),
            "overload": lambda: asyncio.run(overload(server)),
            "memory": lambda: asyncio.run(memory(server)),
        }
        for name, measure in parts.items():
            if arguments.only in name:
                print(f"{name}: {json.dumps(measure())}", flush=True)
        print(f"the server's log:\n{server.log}", end="")


if __name__ == "__main__":
    main()
