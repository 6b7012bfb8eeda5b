"""Recordings are decoded and cut away from the caller's thread, and several at once."""

import threading

import numpy as np
import pytest
from conftest import SAMPLE, WORDS, words_of

from wavo import Moonshine
from wavo.engine.loaded_model import scheduler_of
from wavo.speech.chunking.reader import ChunkReader


@pytest.fixture
def reading_three(tiny_path):
    with Moonshine.load(tiny_path, "cpu", threads=3) as model:
        backend = scheduler_of(model).placement.backend
        backend.budget = backend.budget._replace(readers=3)
        yield model


def test_several_are_read_at_once_and_none_by_the_caller(reading_three, first_sentence, monkeypatch):
    all_begun, cuts, threads = threading.Barrier(3, timeout=60), ChunkReader.cuts, set()

    def in_company(chunk_reader):
        threads.add(threading.current_thread())
        all_begun.wait()
        yield from cuts(chunk_reader)

    monkeypatch.setattr(ChunkReader, "cuts", in_company)
    results = reading_three.transcribe_many([SAMPLE, first_sentence, SAMPLE])
    assert [words_of(result.text) for result in results] == [WORDS, WORDS[:12], WORDS]
    assert len(threads) == 3 and threading.current_thread() not in threads


def test_a_generator_may_refill_its_array_and_close_its_file(reading_three, speech):
    def audios():
        room = np.zeros(len(speech), np.float32)
        for part in (slice(59200), slice(59200, None)):
            room[:] = 0
            room[part] = speech[part]
            yield room
        with SAMPLE.open("rb") as file:
            yield file
        yield SAMPLE

    texts = [words_of(result.text) for _, result in reading_three.iter_transcripts(audios())]
    assert texts == [WORDS[:12], WORDS[12:], WORDS, WORDS]
