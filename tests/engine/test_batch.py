"""Requests that share a batch get what they would get alone. The batches here are stepped by hand."""

import numpy as np
import pytest
import random_models
from runners import admit, hearing, speech_runner, step, tokens_of

from wavo.backends.cpu import open_cpu
from wavo.engine.request import Request
from wavo.engine.runners import run_to_end
from wavo.engine.runners.autoregressive import AutoregressiveRunner, Network
from wavo.formats.gguf import read_gguf
from wavo.models import load_text_model
from wavo.nn.sampler import Edges, LogitBias, SamplingParams

ALIGNED = {"output": "tokens and frames"}


class Owner:
    pass


def assert_alike(first, second):
    for field in ("tokens", "start_frames", "end_frames"):
        assert getattr(first, field).tolist() == getattr(second, field).tolist() != []
    np.testing.assert_allclose(first.logprobs, second.logprobs, atol=1e-3)


@pytest.mark.slow
def test_a_batch_equals_its_chunks_alone(tiny_path, backend, reading):
    runner = speech_runner(tiny_path, backend)
    clips = [reading[start * 16000 : stop * 16000] for start, stop in ((0, 2), (4, 8), (9, 10))]
    requests = [hearing(clip, beams=beams, **ALIGNED) for clip, beams in zip(clips, (4, 0, 3), strict=True)]
    together = run_to_end(runner, requests)
    assert sum(map(len, tokens_of(together))) > 15
    for request, batched in zip(requests, together, strict=True):
        assert_alike(*run_to_end(runner, [request]), batched)


@pytest.mark.slow
def test_a_searchs_frames_are_those_of_its_own_tokens_read_in_order(tiny_path, backend, reading):
    """Its queries lie in several beams' slots. As a prompt that is spoken, the same tokens leave them in a row."""
    runner, clip = speech_runner(tiny_path, backend), reading[64000:112000]
    (searched,) = run_to_end(runner, [hearing(clip, beams=4, **ALIGNED)])
    tokens = searched.tokens.tolist()
    request = Request(prompt=[1, *tokens[:-3]], spoken_prompt=len(tokens) - 3, audio=clip, max_tokens=9, **ALIGNED)
    (prompted,) = run_to_end(runner, [request])
    assert len(tokens) > 8 and (np.diff(searched.start_frames) >= 0).all()
    assert_alike(
        searched._replace(**{name: values[-3:] for name, values in list(searched._asdict().items())[:4]}), prompted
    )


@pytest.mark.slow
def test_a_draft_changes_no_token(tiny_path, backend, speech):
    runner, clip = speech_runner(tiny_path, backend), speech[:26000]
    (plain,) = run_to_end(runner, [hearing(clip, 20, **ALIGNED)])
    right = plain.tokens.tolist()
    drafts = (right, right[:2], (), [*right[:2], 500, *right[3:]], [*right, 2, 600], [700] * 60)
    for decoded in run_to_end(runner, [hearing(clip, 20, draft=draft, **ALIGNED) for draft in drafts]):
        assert_alike(decoded, plain)
    state = admit(runner, hearing(clip, 20, draft=right, is_live=True))
    for _ in range(1 if backend.name == "cpu" else 2):  # a GPU's run is collected in the next step
        step(runner, is_live_turn=True)
    assert state.is_done


def test_a_bias_is_its_own_requests(tiny_path, speech):
    runner, clip = speech_runner(tiny_path, open_cpu()), speech[:56000]
    (plain,) = tokens_of(run_to_end(runner, [hearing(clip)]))
    forbidding = SamplingParams(bias=LogitBias(Edges.of({(0, plain[2]): (-np.inf, 0)})))
    biased, neighbour = tokens_of(run_to_end(runner, [hearing(clip, sampling=forbidding), hearing(clip)]))
    assert neighbour == plain and biased[:2] == plain[:2] and plain[2] not in biased


def test_an_encoder_run_is_submitted_before_the_last_search_is_waited_for(tiny_path, gpu, speech, monkeypatch):
    runner, events, device = speech_runner(tiny_path, gpu), [], gpu.device
    submit, results_of = device.submit, device.results_of
    first = admit(runner, hearing(speech[:16000], beams=4))
    while not runner._submitted:
        step(runner)
    monkeypatch.setattr(device, "submit", lambda commands: events.append("submit") or submit(commands))
    monkeypatch.setattr(device, "results_of", lambda submission: events.append("wait") or results_of(submission))
    second = admit(runner, hearing(speech[:16000], beams=4, backlog=1))
    step(runner)
    assert events[0] == events[-1] == "submit" and events.count("wait") == 1 and first.steps and not second.steps


def test_a_request_that_is_dropped_while_its_run_is_on_the_device_spoils_no_other(tiny_path, gpu, speech):
    runner, owner = speech_runner(tiny_path, gpu), Owner()
    requests = [hearing(speech[:16000], 9, owner=owner), hearing(speech[60000:76000], 9, owner=owner)]
    expected, dropped = tokens_of(run_to_end(runner, requests[1:])), admit(runner, requests[0])
    neighbour = admit(runner, hearing(speech[:16000], 9))
    while not runner._submitted:
        step(runner)
    runner.drop(dropped)
    heir = admit(runner, requests[1])
    while runner.running:
        step(runner)
    assert tokens_of([heir.decoded]) == expected and neighbour.is_done and not dropped.is_done


def test_a_request_cancelled_in_the_encoder_spoils_no_other(tiny_path, speech):
    runner, clips = (
        speech_runner(tiny_path, open_cpu(), [Owner()]),
        [speech[:56000], speech[60000:], speech[60000:110000]],
    )
    expected = [run_to_end(speech_runner(tiny_path, open_cpu()), [hearing(clip)])[0].tokens.tolist() for clip in clips]
    cancelled, neighbour = admit(runner, hearing(clips[0])), admit(runner, hearing(clips[1]))
    step(runner, is_live_turn=False)
    assert 0 < cancelled.encoded_share < 1
    runner.drop(cancelled)
    heir = admit(runner, hearing(clips[2], is_live=True, most_unread=1))  # takes its slots, and waits after a token
    step(runner, is_live_turn=True)
    while not neighbour.is_done:
        step(runner, is_live_turn=False)
    while not heir.is_done:
        heir.tokens_read = len(heir.tokens)
        step(runner, is_live_turn=False)
    assert [neighbour.tokens, heir.tokens] == expected[1:] and not cancelled.is_done


@pytest.mark.slow
def test_streams_of_a_streaming_model_each_build_on_their_own_past(tmp_path, backend, speech):
    path = random_models.convert(random_models.save(random_models.streaming("tiny", 3, 1024), tmp_path), "q8_0")
    runner, clips = (
        speech_runner(path, backend, [Owner()]),
        [speech[4000:9001], speech[20000:36000], speech[40000:40400]],
    )
    whole = run_to_end(runner, [hearing(clip, 6, **ALIGNED) for clip in clips])
    owners = [Owner() for _ in clips]
    starts = run_to_end(
        runner,
        [
            hearing(clip[: len(clip) // 2], 6, is_live=True, owner=owner, growing_to=60)
            for clip, owner in zip(clips, owners, strict=True)
        ],
    )
    for clip, owner, start, expected in zip(clips, owners, starts, whole, strict=True):
        request = hearing(clip, 6, draft=start.tokens.tolist(), is_live=True, owner=owner, growing_to=60, **ALIGNED)
        (grown,) = run_to_end(runner, [request])
        assert grown.tokens.tolist() == expected.tokens.tolist() != []
        np.testing.assert_allclose(grown.logprobs, expected.logprobs, atol=1e-3)
        assert (grown.start_frames == expected.start_frames).all()


@pytest.mark.parametrize("context", [600, 100])
def test_sequences_grow_move_and_shift_beside_each_other(tmp_path, context):
    oracle = random_models.llama(max_position_embeddings=600)
    decoder = load_text_model(read_gguf(random_models.convert(random_models.save(oracle, tmp_path), "f32")))
    runner = AutoregressiveRunner(Network(decoder, end_tokens=()), open_cpu())
    requests = [
        Request(
            prompt=[1, *range(100, 100 + length)],
            max_tokens=count,
            context=context,
            sampling=SamplingParams(1.0, seed=count),
        )
        for length, count in ((90, 400), (3, 700), (20, 30), (50, 290))
    ]
    together = run_to_end(runner, requests)
    for request, decoded in zip(requests, together, strict=True):
        assert len(decoded.tokens) == request.max_tokens
        assert run_to_end(runner, [request])[0].tokens.tolist() == decoded.tokens.tolist()
