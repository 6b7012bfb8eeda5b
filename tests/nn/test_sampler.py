"""Choosing tokens on each back end, against plain formulas in float64."""

import numpy as np
import pytest

from wavo import UsageError
from wavo.backends.cpu import open_cpu
from wavo.backends.reference import ReferenceBackend
from wavo.graph import ops
from wavo.graph.rows import Rows, table
from wavo.graph.weights import Weight
from wavo.nn.decoder import Decoder, DecoderState
from wavo.nn.sampler import GREEDY, Edges, LogitBias, Sampler, SamplingParams

TOKENS = 300
# A model whose next logits depend on the last token alone.
BIGRAMS = 2 * np.random.default_rng(0).standard_normal((TOKENS, TOKENS), np.float32)
SAMPLED = [
    SamplingParams(1.0, seed=1),
    SamplingParams(0.7, top_k=12, seed=2),
    SamplingParams(1.3, top_p=0.9, seed=3),
    SamplingParams(2.0, top_k=50, top_p=0.6, seed=4),
    SamplingParams(1.0, top_k=10**30, seed=2**70),
]


@pytest.fixture(params=["native", "webgpu", "reference"])
def backend(request):
    if request.param == "webgpu":
        return request.getfixturevalue("gpu")
    return open_cpu() if request.param == "native" else ReferenceBackend()


def model(backend, bigrams=BIGRAMS, end_tokens=()):
    return DecoderState(Decoder(Weight.from_floats(bigrams), [], lambda x: x, 1000), backend, end_tokens)


def picker_of(backend, logits):
    """Every row has these logits, for one step."""
    out = ops.Tensor(Rows(), len(logits))
    return Sampler(backend, ops.record(ops.Embed(out, Weight.from_floats(np.array([logits])))))


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64))


def kept(scores, sampling):
    """The tokens that may be drawn, in the order in which a draw walks them, and their probabilities."""
    tokens = sorted(range(len(scores)), key=lambda token: -scores[token])[: sampling.top_k or None]
    chances = np.exp(log_softmax(scores[tokens].astype(np.float64) / sampling.temperature))
    if sampling.top_p < 1:
        order = np.flatnonzero(np.cumsum(chances) - chances < sampling.top_p - 1e-12)
    else:
        order = np.argsort(tokens)
    return np.array(tokens)[order], chances[order] / chances[order].sum()


def continuation(token, sampling, count, bias_after=lambda history: 0):
    tokens, logprobs = [], []
    for uniform in np.random.default_rng(sampling.seed).random(count):
        logits = BIGRAMS[token]
        scores = logits + bias_after(tokens)
        if sampling.temperature:
            order, chances = kept(scores, sampling)
            token = order[np.count_nonzero(np.cumsum(chances) <= uniform)]
        else:
            token = scores.argmax()
        tokens.append(int(token))
        logprobs.append(log_softmax(logits)[token])
    return tokens, logprobs


def generate(state, first_tokens, samplings, runs):
    histories, logprobs = [[] for _ in samplings], []
    for steps in runs:
        last = [[first, *history][-1] for first, history in zip(first_tokens, histories, strict=True)]
        tokens, run_logprobs = state.sample(table(len(last), token=last), samplings, histories, steps).result()
        histories = [history + more for history, more in zip(histories, tokens.tolist(), strict=True)]
        logprobs.append(run_logprobs)
    return histories, np.hstack(logprobs)


@pytest.mark.parametrize("runs", [[16, 4], [1, 2, 7, 10]])
def test_mixed_rows_follow_their_own_choices_however_the_steps_are_cut(backend, runs):
    samplings = [GREEDY, *SAMPLED, GREEDY]
    tokens, logprobs = generate(model(backend), range(len(samplings)), samplings, runs)
    expected = [continuation(row, sampling, 20) for row, sampling in enumerate(samplings)]
    assert tokens == [row_tokens for row_tokens, _ in expected]
    np.testing.assert_allclose(logprobs, [row_logprobs for _, row_logprobs in expected], atol=2e-5)


def test_settings_that_leave_one_token_are_greedy(backend):
    samplings = [
        SamplingParams(2, top_k=1),
        SamplingParams(1e-30),
        SamplingParams(1e-300, top_k=9, top_p=0.5),
        SamplingParams(2, top_p=1e-300),
        GREEDY,
    ]
    tokens, _ = generate(model(backend), [5] * len(samplings), samplings, [8])
    assert tokens == [continuation(5, GREEDY, 8)[0]] * len(samplings)


def test_rows_without_a_seed_differ(backend):
    first, second = generate(model(backend), [0, 0], [SamplingParams(2.0)] * 2, [16])[0]
    assert first != second


@pytest.mark.slow
@pytest.mark.parametrize("settings", [(1.0, 0, 1.0), (0.6, 7, 1.0), (1.5, 0, 0.7), (2.0, 12, 0.8)], ids=str)
def test_the_distribution(backend, settings):
    logits = np.random.default_rng(1).standard_normal(20, np.float32) / 2
    samplings = [SamplingParams(*settings, seed) for seed in range(120)]
    tokens, _ = generate(model(backend, np.tile(logits, (20, 1))), [0] * len(samplings), samplings, [16])
    order, chances = kept(logits, samplings[0])
    counts, expected = np.bincount(np.ravel(tokens), minlength=20)[order], np.size(tokens) * chances
    freedom = len(order) - 1
    assert counts.sum() == np.size(tokens)
    assert (np.square(counts - expected) / expected).sum() < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    ("top_k", "top_p", "expected"), [(3, 1.0, {1, 2, 4}), (0, 0.5, {1, 2}), (3, 0.6, {1, 2}), (7, 1.0, {1, 2, 4, 7})]
)
def test_equal_tokens_rank_by_id(backend, top_k, top_p, expected):
    picker = picker_of(backend, [-999, 3, 3, -999, 3, -999, -999, 3])
    samplings = [SamplingParams(1.0, top_k, top_p, seed) for seed in range(40)]
    assert set(picker.sample(table(40), samplings, [[]] * 40, 1).result()[0].ravel()) == expected


@pytest.mark.slow
def test_a_large_vocabulary(backend):
    logits = 3 * np.random.default_rng(2).standard_normal(262_144, np.float32)
    tokens, _ = picker_of(backend, logits).sample(table(len(SAMPLED)), SAMPLED, [[]] * len(SAMPLED), 1).result()
    for (token,), sampling in zip(tokens, SAMPLED, strict=True):
        order, chances = kept(logits, sampling)
        (place,), uniform = np.flatnonzero(order == token), np.random.default_rng(sampling.seed).random()
        assert chances[:place].sum() - 5e-6 < uniform < chances[: place + 1].sum() + 5e-6


@pytest.mark.parametrize(
    "sampling", [GREEDY, SAMPLED[3], SamplingParams(1.0, seed=5, bias=LogitBias(Edges.of({(0, 9): (0, 0)})))]
)
@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_leaves_the_others_alone(backend, sampling, fault):
    bigrams = BIGRAMS.copy()
    bigrams[7, 100] = fault
    tokens, _ = generate(model(backend, bigrams), [3, 7, 4], [sampling] * 3, [4])
    assert tokens[1][0] == ops.NOT_FINITE
    assert [tokens[0], tokens[2]] == [continuation(first, sampling, 4)[0] for first in (3, 4)]


def test_the_native_back_end_stops_at_a_drawn_end_token():
    expected, _ = continuation(0, SAMPLED[0], 3)
    assert generate(model(open_cpu(), end_tokens=(expected[-1],)), [0], SAMPLED[:1], [16])[0] == [expected]


def random_bias(seed, start):
    """A bias with states 0 to 5, of which the last has no edges; and what it adds after a history."""
    random = np.random.default_rng(seed)
    biases, next_states = 3 * random.standard_normal((6, TOKENS), np.float32), random.integers(0, 6, (6, TOKENS))
    biases[random.random(biases.shape) < 0.1] = -np.inf
    is_listed = random.random(biases.shape) < np.array([[0.9], [0.5], [0.5], [0.1], [0.01], [0]])
    edges = {
        (state, token): (biases[state, token], next_states[state, token]) for state, token in np.argwhere(is_listed)
    }
    biases, next_states = (
        np.where(is_listed, each, np.where(is_listed[0], each[0], 0)) for each in (biases, next_states)
    )

    def bias_after(history):
        state = start
        for token in history:
            state = next_states[state, token]
        return biases[state]

    return LogitBias(Edges.of(edges), start), bias_after


@pytest.mark.parametrize("temperature", [0, 1])
def test_each_row_follows_its_own_bias(backend, temperature):
    first, second, none = random_bias(1, start=0), random_bias(2, start=2), (None, lambda history: 0)
    rows = [first, none, second, first]
    samplings = [SamplingParams(temperature, top_k=20, seed=row, bias=bias) for row, (bias, _) in enumerate(rows)]
    tokens, logprobs = generate(model(backend), range(len(rows)), samplings, [9, 1, 6])
    for row, (_, bias_after) in enumerate(rows):
        expected_tokens, expected_logprobs = continuation(row, samplings[row], 16, bias_after)
        assert tokens[row] == expected_tokens
        np.testing.assert_allclose(logprobs[row], expected_logprobs, atol=2e-5)


def test_a_new_bias_compiles_nothing(backend, monkeypatch):
    state = model(backend)
    generate(state, [0], [SamplingParams(bias=LogitBias(Edges.of({})))], [1])
    monkeypatch.setattr(backend, "compile", lambda *given: pytest.fail("a bias is data"))
    phrase = LogitBias(
        Edges.of({(place, place * 7 % TOKENS): (50, place + 1) for place in range(1, 30_000)}), start=29_990
    )
    assert generate(state, [0], [SamplingParams(bias=phrase)], [4, 6])[0] == [
        [at * 7 % TOKENS for at in range(29_990, 30_000)]
    ]


@pytest.mark.parametrize("edges", [{(0, -1): (1, 0)}, {(-1, 0): (1, 0)}, {(0, 1): (np.nan, 0)}, {(1, TOKENS): (1, 0)}])
def test_a_bias_that_does_not_fit_is_refused(edges):
    with pytest.raises(UsageError, match="a bias"):
        generate(model(ReferenceBackend()), [0], [SamplingParams(bias=LogitBias(Edges.of(edges)))], [1])


@pytest.mark.parametrize("is_biased", [False, True])
def test_candidates(backend, is_biased):
    bias, bias_after = random_bias(3, start=1) if is_biased else (None, lambda history: 0)
    lasts, samplings = [4, 31, 6], [SamplingParams(bias=bias), SamplingParams(1.0, bias=bias), GREEDY]
    tokens, logprobs = model(backend).candidates(table(3, token=lasts), samplings).result()
    for row, last in enumerate(lasts):
        expected = np.argsort(-(BIGRAMS[last] + (bias_after([]) if samplings[row].bias else 0)))[:16]
        assert tokens[row].tolist() == expected.tolist()
        np.testing.assert_allclose(logprobs[row], log_softmax(BIGRAMS[last])[expected], atol=2e-5)
