"""Saves the hypotheses of a long recording's chunks, so that work which is killed need not be done again.

A later run cuts the recording as before, and takes each chunk's hypotheses from here. So its transcript is the same as
that of an unbroken run.
"""

import contextlib
import hashlib
import json
import os
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from wavo.errors import reason, warn
from wavo.models.silero import VAD_FRAME
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.words.timed import TimedWord

_SAVE_SECONDS = 60  # of audio between two writes; a shorter recording never gets a file


class Checkpoint:
    """A file with a line of JSON for each chunk. A line that is torn, or for other audio or settings, never matches."""

    def __init__(self, folder: Path, source: str, settings: int) -> None:
        self._path = folder / hashlib.sha256(os.fsencode(Path(source).absolute())).hexdigest()[:32]
        self._settings = settings  # a checksum of the model and the options
        self._saved: dict[str, str] = {}  # the JSON that an earlier run left for each chunk, by the chunk's key
        self._unsaved = ""
        self._unsaved_seconds = 0.0
        self._can_save = True
        with contextlib.suppress(OSError):
            # The file is ASCII, but Latin-1 decodes any byte, so damage spoils only its own line.
            entries = (line.partition(" ") for line in self._path.read_text("latin-1").split("\n"))
            self._saved = {key: value for key, _, value in entries}

    def recall(self, chunk: Chunk) -> list[Hypothesis] | None:
        if self._saved:  # with nothing saved, skip the key's checksum of the samples
            with contextlib.suppress(KeyError, TypeError, ValueError):
                return [_from_json(chunk, **fields) for fields in json.loads(self._saved[self._key(chunk)])]
        return None

    def add(self, chunk: Chunk, hypotheses: list[Hypothesis]) -> None:
        line = json.dumps([_to_json(chunk, hypothesis) for hypothesis in hypotheses])
        if self._can_save and self._saved.get(key := self._key(chunk)) != line:
            self._unsaved += f"\n{key} {line}"  # the line break comes first, to end any line that a kill has torn
            self._unsaved_seconds += chunk.seconds
            if self._unsaved_seconds > _SAVE_SECONDS:
                self._save()

    def remove(self) -> None:
        """Deletes the file, and its folder if that is then empty."""
        with contextlib.suppress(OSError):
            self._path.unlink()
            self._path.parent.rmdir()

    def _key(self, chunk: Chunk) -> str:
        return f"{self._settings}:{chunk.speaker}:{chunk.offset}:{chunk.overlap}:{zlib.crc32(chunk.samples.data)}"

    def _save(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="ascii") as file:
                file.write(self._unsaved)
                file.flush()
                os.fsync(file.fileno())
        except FileNotFoundError:  # another job has just removed the folder; the next chunk tries again
            return
        except OSError as error:
            warn(f"{self._path.parent}: cannot keep a checkpoint, so a kill would lose this work: {reason(error)}")
            self._can_save = False
        self._unsaved = ""
        self._unsaved_seconds = 0.0


def _to_json(whole: Chunk, hypothesis: Hypothesis) -> dict[str, Any]:
    part = hypothesis.chunk
    place = (part.offset - whole.offset) // VAD_FRAME, len(part.voice), part.overlap  # in VAD frames
    return vars(hypothesis) | {"chunk": place, "words": list(map(vars, hypothesis.words))}


def _from_json(whole: Chunk, chunk: list[int], words: list[dict[str, Any]], **rest: Any) -> Hypothesis:
    first, count, overlap = chunk
    part = replace(whole.part(first, first + count), overlap=overlap)
    return Hypothesis(part, words=[TimedWord(**word) for word in words], **rest)
