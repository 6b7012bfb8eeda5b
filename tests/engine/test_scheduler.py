"""Many callers of one model: the same results, live work first, nobody starved, and nothing left running."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from wavo import LanguageModel, Moonshine
from wavo.engine.loaded_model import scheduler_of
from wavo.engine.request import Request, Wakeups
from wavo.engine.runners.encoding import Encoding
from wavo.nn.decoder import DecoderState


@pytest.fixture
def rows_of_steps(monkeypatch):
    seen, sample, search = [], DecoderState.sample, DecoderState.search
    monkeypatch.setattr(DecoderState, "search", lambda *given: seen.append(len(given[1])) or search(*given))
    monkeypatch.setattr(DecoderState, "sample", lambda *given: seen.append(len(given[1])) or sample(*given))
    return seen


def submit(model, audio, **options):
    return scheduler_of(model).submit(Request(prompt=[1], audio=audio, max_tokens=150, **options), Wakeups())


def wait(model, state):
    while not state.is_done:
        scheduler_of(model).wait(state.wakeups)
    return state


@pytest.mark.slow
def test_fifty_callers_get_the_tokens_that_they_get_alone(model, reading, rows_of_steps):
    count, seconds = (50, 4) if model.device == "cpu" else (6, 1)

    def call(index):
        clip = reading[index * 12000 :][: seconds * 16000 + index * 100]
        if index % 5:
            return [segment.tokens for segment in model.transcribe(clip).segments]
        stream = model.stream()
        return [event.tokens for event in stream.feed(clip) + stream.finish() if event.final]

    with ThreadPoolExecutor(count) as pool:
        together = list(pool.map(call, range(count)))
    assert max(rows_of_steps) >= 3 and sum(map(bool, together)) > 0.8 * count
    assert together == list(map(call, range(count)))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_completions_share_steps_and_keep_their_own_draws(llama, device, rows_of_steps):
    with LanguageModel.load(llama, device) as model:

        def call(index):
            return model.generate("the ant " * (1 + index), 40, temperature=index % 3 / 2, top_k=index % 4, seed=index)

        with ThreadPoolExecutor(20) as pool:
            together = list(pool.map(call, range(20)))
        assert max(rows_of_steps) >= 3 and together == list(map(call, range(20)))


def test_live_work_and_a_newcomer_go_before_a_backlog(tiny, reading):
    backlog = [submit(tiny, reading[: 19 * 16000], backlog=index * 19 * 16000) for index in range(40)]
    wait(tiny, backlog[0])
    for options, most_overtaking in (({"is_live": True}, 2), ({}, 4)):
        encoded = sum(state.encoded_share for state in backlog)
        assert wait(tiny, submit(tiny, reading[:32000], **options)).tokens
        assert sum(state.encoded_share for state in backlog) - encoded <= most_overtaking
    assert not backlog[-1].encoded_share
    for state in backlog:
        scheduler_of(tiny).cancel(state)


@pytest.mark.slow
def test_a_short_clip_overtakes_many_long_files(tiny, reading, speech):
    seconds, is_over = [0.0] * 6, threading.Event()

    def transcribe_until_over(index):
        def progress(done, total):
            seconds[index] = done
            if is_over.is_set():
                raise InterruptedError

        with pytest.raises(InterruptedError):
            tiny.transcribe(np.tile(reading, 30), progress=progress)

    with ThreadPoolExecutor(6) as pool:
        jobs = pool.map(transcribe_until_over, range(6))
        while min(seconds) < 40:
            time.sleep(0.01)
        before = sum(seconds)
        text = tiny.transcribe(speech[:32000]).text
        others_got = sum(seconds) - before
        is_over.set()
        list(jobs)
    assert text.startswith("The morning") and others_got < 150


@pytest.mark.slow
def test_a_long_files_segments_keep_up_with_its_progress(tiny, reading):
    done, end, lags = [0.0], 0.0, []
    for segment in tiny.iter_segments(np.tile(reading, 20), progress=lambda seconds, total: done.append(seconds)):
        lags.append(done[-1] - end)
        end = segment.end
    assert max(lags) < 400


@pytest.mark.slow
def test_a_phrase_that_is_being_decoded_waits_for_no_newcomer(tiny, reading, monkeypatch):
    run_part, phrases, done_before_each = Encoding.run_part, [], []

    def slowly(*arguments):
        done_before_each.append(sum(phrase.is_done for phrase in phrases))
        time.sleep(3)
        run_part(*arguments)

    monkeypatch.setattr(Encoding, "run_part", slowly)
    phrases += [submit(tiny, reading[: 19 * 16000], is_live=True) for _ in range(2)]
    assert all(len(wait(tiny, phrase).tokens) > 40 for phrase in phrases)
    assert done_before_each == [0, 1]


def test_endless_live_work_does_not_starve_a_file(tiny, speech, reading):
    file, live = submit(tiny, reading[: 19 * 16000]), [submit(tiny, speech[:16000], is_live=True) for _ in range(50)]
    for _ in range(5000):
        if file.is_done:
            break
        wait(tiny, live.pop(0))
        live.append(submit(tiny, speech[:16000], is_live=True))
    assert len(file.tokens) > 40 and file.is_done


@pytest.mark.slow
def test_a_job_that_is_dropped_takes_its_requests_with_it(tiny, reading, speech, rows_of_steps):
    segments = tiny.iter_segments(np.tile(reading, 20))
    while next(segments).end < 25:
        pass
    del segments
    tiny.transcribe(speech[:16000])
    rows_of_steps.clear()
    tiny.transcribe(speech, beam_size=1)
    assert set(rows_of_steps) == {1}


def test_a_completion_waits_for_its_reader_and_ends_with_it(llama, rows_of_steps):
    with LanguageModel.load(llama, "cpu") as model:
        unread = model.complete("the ant")
        next(unread)
        model.generate("a hill", 200)
        rows_of_steps.clear()
        model.generate("a hill", 50)
        assert set(rows_of_steps) == {1}
        assert len([next(unread) for _ in range(200)]) <= len(unread.tokens)
        unread.close()
        assert list(unread) == [] and unread.finish_reason is None


@pytest.mark.slow
@pytest.mark.parametrize("beam_size", [1, 4])
def test_one_call_after_another_takes_no_more_memory(tiny_path, first_sentence, beam_size):
    with Moonshine.load(tiny_path, "cpu") as model:
        sizes = []
        for _ in range(30):
            model.transcribe(first_sentence, beam_size=beam_size)
            sizes.append(scheduler_of(model).placement.backend.memory())
    assert sizes[-1] == sizes[4]


def test_a_model_that_is_dropped_ends_its_threads(tiny_path, speech):
    before = set(threading.enumerate())
    Moonshine.load(tiny_path, "cpu").transcribe(speech)
    for _ in range(1000):
        gc.collect()
        if not set(threading.enumerate()) - before:
            return
        time.sleep(0.01)
    pytest.fail(f"{set(threading.enumerate()) - before} are left")
