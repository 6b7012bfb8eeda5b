"""wavo and its peers behind one interface, and timing them in turns."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import soundfile

from wavo import load
from wavo.backends.cpu import thread_count
from wavo.graph.weights import Floats
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.chunking.chunker import RECORDING, Chunker

T = TypeVar("T")
Table = dict[str, dict[str, float]]  # figures by name, for each row
_SETTLE_SECONDS = 0.25  # every engine's threads spin for a while after its turn, and would slow the next


class Engine(Protocol):
    name: str

    def one_pass(self, samples: Floats) -> str: ...

    def files(self, paths: Sequence[Path]) -> Callable[[], list[str]]:
        """The work to time for long recordings."""


def read(path: Path) -> Floats:
    samples: Floats = soundfile.read(path, dtype="float32")[0]
    return samples


def chunks_of(samples: Floats, overlapping: bool = False) -> Iterator[Chunk]:
    chunker = Chunker(RECORDING if overlapping else replace(RECORDING, overlap=0), longest_seconds=20.0)
    chunker.add(samples)
    chunker.end()
    while chunk := chunker.next_chunk():
        chunker.release(chunk)
        yield chunk


class Wavo:
    def __init__(self, model: Path, device: str) -> None:
        self.model = load(model, device)
        self.name = f"wavo, {self.model.device}"

    def one_pass(self, samples: Floats) -> str:
        return self.model.transcribe(samples, single_pass=True).text

    def files(self, paths: Sequence[Path], **keywords: Any) -> Callable[[], list[str]]:
        return lambda: [result.text for result in self.model.transcribe_many(paths, **keywords)]


class TranscribeCpp:
    def __init__(self, model: Path, backend: str) -> None:
        import transcribe_cpp

        transcribe_cpp.set_log_callback(lambda level, message: None)
        self._library: Any = transcribe_cpp
        self._model = self._library.Model(str(model), backend=backend)
        self._session = self._model.session(n_threads=thread_count())
        self.name = f"transcribe.cpp, {backend}"

    def one_pass(self, samples: Floats) -> str:
        try:
            return str(self._session.run(samples).text)
        except self._library.TranscribeError as error:  # a loop, or the end of its positions
            return str(error.partial_result.text)

    def files(self, paths: Sequence[Path]) -> Callable[[], list[str]]:
        """It has no splitter, so it is handed wavo's chunks, with no overlap; reading and detection cost it nothing."""
        recordings = [[chunk.samples for chunk in chunks_of(read(path))] for path in paths]
        return lambda: [" ".join(map(self.one_pass, chunks)) for chunks in recordings]


class MoonshineVoice:
    name = "Moonshine Voice"

    def __init__(self) -> None:
        self._bare = self.open({"vad_threshold": "0", "vad_max_segment_duration": "1000"})
        self._detecting = self.open({})

    @staticmethod
    def is_installed() -> bool:
        return importlib.util.find_spec("moonshine_voice") is not None

    @staticmethod
    def open(options: dict[str, str]) -> Any:
        import moonshine_voice

        folder = Path(moonshine_voice.__file__).parent / "assets" / "tiny-en"
        return moonshine_voice.Transcriber(folder, moonshine_voice.ModelArch.TINY, options=options)

    def one_pass(self, samples: Floats) -> str:
        return _text(self._bare, samples)

    def files(self, paths: Sequence[Path]) -> Callable[[], list[str]]:
        return lambda: [_text(self._detecting, read(path)) for path in paths]


def _text(transcriber: Any, samples: Floats) -> str:
    return " ".join(line.text for line in transcriber.transcribe_without_streaming(samples.tolist(), 16000).lines)


def in_turns(
    works: Mapping[str, Callable[[], T]], rounds: int, calls: int = 1, seconds: float = 30.0
) -> dict[str, tuple[dict[str, float], T]]:
    """Each work's median, least and greatest milliseconds, and its result. Turns share out the machine's drift.

    A slow machine gets fewer rounds: none but the first begins that would end after `seconds`.
    """
    times: dict[str, list[float]] = {name: [] for name in works}
    results, start = {}, time.perf_counter()
    for done in range(rounds):
        if done and (time.perf_counter() - start) / done * (done + 1) > seconds:
            break
        for name, work in works.items():
            time.sleep(_SETTLE_SECONDS)
            for _ in range(calls):
                began = time.perf_counter()
                results[name] = work()
                times[name].append(1000 * (time.perf_counter() - began))
    return {name: (_spread(times[name]), results[name]) for name in works}


def _spread(times: list[float]) -> dict[str, float]:
    figures = {"ms": statistics.median(times), "least_ms": min(times), "most_ms": max(times), "calls": len(times)}
    return {name: round(value, 2) for name, value in figures.items()}
