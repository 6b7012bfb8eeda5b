"""The beam search on each device, against plain ones that compute every sequence afresh."""

import numpy as np
import pytest
from runners import admit, hearing, speech_runner, step, tokens_of

from wavo.backends.cpu import open_cpu
from wavo.backends.reference import ReferenceBackend
from wavo.engine.request import Bonus, Request
from wavo.engine.runners import run_to_end
from wavo.engine.runners.autoregressive import AutoregressiveRunner, Network
from wavo.graph import ops, search
from wavo.graph.backend import RunInterrupted
from wavo.graph.search import LoopRule, StopRules
from wavo.graph.weights import Weight
from wavo.nn.decoder import Decoder, DecoderState
from wavo.nn.layers import Layer, SelfAttention
from wavo.nn.sampler import Edges, LogitBias, SamplingParams

END = 2


def next_logprobs(runner, audio, sequences):
    requests = [Request(prompt=[1, *tokens], audio=audio, output="logits") for tokens in sequences]
    logits = np.array([decoded.logits for decoded in run_to_end(runner, requests)], np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def plain_search(scores_after, width, max_tokens, verdict=lambda tokens: None):
    """Over the whole vocabulary, with nothing cached. The best mean wins, and ends it once no growing one is better."""
    growing, finished = [(0.0, [])], []
    for length in range(1, max_tokens + 1):
        scores = scores_after([tokens for _, tokens in growing]) + [[score] for score, _ in growing]
        parents, growing = growing, []
        for flat in np.argsort(-scores, axis=None):
            parent, token = divmod(int(flat), scores.shape[1])
            score, tokens = scores[parent, token], [*parents[parent][1], token]
            if token == END:
                finished.append((score / length, tokens[:-1], search.END_TOKEN))
            elif kept := verdict(tokens):
                finished.append((score / length, kept, search.LOOP))
            elif length == max_tokens:
                finished.append((score / length, tokens, search.MAX_TOKENS))
            else:
                growing.append((score, tokens))
            if len(growing) == width:
                break
        if not growing or (finished and max(finished)[0] >= growing[0][0] / length):
            return max(finished)[1:]
    raise AssertionError("it never ended")


@pytest.fixture(scope="module")
def noisy(reading):
    """Clips on which the model hesitates."""
    noise = np.random.default_rng(0).normal(0, reading.std() / 2, len(reading)).astype(np.float32)
    return [(reading + noise)[start * 16000 : (start + 2) * 16000] for start in range(1, 40, 4)]


@pytest.mark.slow
def test_a_beam_of_one_is_greedy(tiny_path, backend, noisy):
    runner = speech_runner(tiny_path, backend)
    greedy, single = (run_to_end(runner, [hearing(clip, 16, beams=beams) for clip in noisy[:3]]) for beams in (0, 1))
    assert tokens_of(single) == tokens_of(greedy) and all(tokens_of(greedy))
    for expected, found in zip(greedy, single, strict=True):
        assert found.ending == expected.ending
        np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=2e-3)


@pytest.fixture(scope="module")
def plainly_searched(tiny_path, noisy):
    """Three clips on which a search beats greedy, with its tokens."""
    runner, differing = speech_runner(tiny_path, open_cpu()), []
    for clip, greedy in zip(noisy, tokens_of(run_to_end(runner, map(hearing, noisy))), strict=True):
        tokens, _ = plain_search(lambda sequences: next_logprobs(runner, clip, sequences), 4, 40)  # noqa: B023
        differing += [(clip, tokens)] * (tokens != greedy)
        if len(differing) == 3:
            return differing
    raise AssertionError("the clips are too easy")


def test_a_beam_of_four_equals_a_plain_search(tiny_path, backend, plainly_searched):
    runner, cases = speech_runner(tiny_path, backend), plainly_searched
    neighbours = [hearing(cases[0][0], 6), hearing(cases[0][0], 6, beams=7)]
    answers = run_to_end(runner, [*(hearing(clip, beams=4) for clip, _ in cases), *neighbours])
    assert tokens_of(answers[:-2]) == [tokens for _, tokens in cases]


def test_a_search_takes_many_steps_in_a_run(tiny_path, backend, first_sentence, monkeypatch):
    runs, submit = [], DecoderState.search
    monkeypatch.setattr(DecoderState, "search", lambda *given: runs.append(None) or submit(*given))
    (tokens,) = tokens_of(run_to_end(speech_runner(tiny_path, backend), [hearing(first_sentence, beams=4)]))
    assert 12 < len(tokens) < 16 and len(runs) == 1


def test_a_search_that_is_interrupted_begins_again(tiny_path, speech, monkeypatch):
    runner, submit = speech_runner(tiny_path, open_cpu()), DecoderState.search
    expected = tokens_of(run_to_end(runner, [hearing(speech, beams=4)]))

    def cut_short(*given):
        submit(*given)  # so that the lineage has moved on
        raise RunInterrupted

    state = admit(runner, hearing(speech, beams=4))
    while not state.steps:
        step(runner)
    with monkeypatch.context() as patch, pytest.raises(RunInterrupted):
        patch.setattr(DecoderState, "search", cut_short)
        step(runner)
    while not state.is_done:
        step(runner)
    assert tokens_of([state.decoded]) == expected


def test_a_beams_logprobs_are_the_models_own_whatever_the_bias(tiny_path, noisy):
    runner, clip = speech_runner(tiny_path, open_cpu()), noisy[0]
    first = int(run_to_end(runner, [hearing(clip)])[0].tokens[0])
    (decoded,) = run_to_end(
        runner, [hearing(clip, beams=4, sampling=SamplingParams(bias=LogitBias(Edges.of({(0, first): (3.0, 0)}))))]
    )
    rows = next_logprobs(runner, clip, [decoded.tokens[:length] for length in range(len(decoded.tokens))])
    assert first in decoded.tokens
    np.testing.assert_allclose(decoded.logprobs, rows[range(len(rows)), decoded.tokens], atol=5e-3)


@pytest.mark.slow
def test_a_beam_that_leaves_a_term_unfinished_gains_nothing(tiny_path, backend, speech):
    runner, clip = speech_runner(tiny_path, backend), speech[:30000]
    (plain,) = tokens_of(run_to_end(runner, [hearing(clip, beams=4)]))
    (row,) = next_logprobs(speech_runner(tiny_path, open_cpu()), clip, [plain[:2]])
    second, best = np.argsort(row)[-2:].tolist()
    bonus = float(row[best] - row[second]) + 8
    biases = [
        LogitBias(Edges.of({(0, second): (bonus, 1), (1, 31000): (0.0, 0)}, refunds=refunds))
        for refunds in ({}, {1: bonus})
    ]
    kept, refunded = tokens_of(
        run_to_end(runner, [hearing(clip, 12, beams=4, sampling=SamplingParams(bias=b)) for b in biases])
    )
    assert second in kept and refunded == plain


TOKENS = 5  # as many as a beam weighs, so that the plain search sees no more
RULES = StopRules(LoopRule(3, 3, 0, 6, 6), LoopRule(4, 2, 0, 4, 4))


def toy_runner(backend, bigrams):
    """A model whose next logits depend on the last token alone: its one layer adds nothing."""
    zeros = lambda rows, width: ops.Linear((Weight.from_floats(np.zeros((rows, width))),))  # noqa: E731
    attention = SelfAttention(zeros(12, 8), zeros(8, 4), ops.Heads(1, 1, 4, 1.0), None)
    head = ops.Linear((Weight.from_floats(np.pad(bigrams.T, ((0, 0), (0, 8 - TOKENS)))),))
    decoder = Decoder(Weight.from_floats(np.eye(TOKENS, 8)), [Layer(lambda x: x, attention, zeros(8, 8))], head, 99)
    return AutoregressiveRunner(Network(decoder, (END,)), backend)


def without_loop(tokens, max_tokens):
    """RULES, spelt out: three copies and six tokens; or at the last token, two copies and four."""
    rules = [(3, 3, 6), *[(4, 2, 4)] * (len(tokens) == max_tokens)]
    for longest, least_copies, least_tokens in rules:
        for size in range(1, longest + 1):
            copies = max(
                count
                for count in range(len(tokens) + 1)
                if (tokens[-size:] * count)[::-1] == tokens[::-1][: size * count]
            )
            if copies >= least_copies and copies * size >= least_tokens:
                return tokens[: len(tokens) - (copies - 1) * size]
    return None


@pytest.mark.parametrize("device", ["native", "webgpu", "reference"])
def test_stop_rules_the_bonus_and_the_least_length_equal_a_plain_search(request, device):
    backend = (
        request.getfixturevalue("gpu")
        if device == "webgpu"
        else open_cpu()
        if device == "native"
        else ReferenceBackend()
    )
    random, endings = np.random.default_rng(1), []
    for _ in range(6):
        bigrams = random.normal(0, 1.5, (TOKENS, TOKENS))
        logprobs = bigrams - np.logaddexp.reduce(bigrams, axis=1, keepdims=True)
        requests = [
            Request(
                prompt=[3, int(random.integers(TOKENS))],
                beams=int(random.integers(1, 5)),
                bonus=Bonus((0, 4), float(random.choice([0, 3]))),
                min_tokens=int(random.choice([0, 1, 40])),
                max_tokens=int(random.integers(1, 30 if number % 2 else 7)),
                stop_rules=RULES if number % 3 else StopRules(),
            )
            for number in range(12)
        ]
        for each, decoded in zip(requests, run_to_end(toy_runner(backend, bigrams), requests), strict=True):

            def scores_after(sequences, each=each, logprobs=logprobs):
                scores = logprobs[[[*each.prompt, *tokens][-1] for tokens in sequences]]
                scores[:, [0, 4]] += [[each.bonus.score * {0, 4}.isdisjoint(tokens)] for tokens in sequences]
                scores[:, END] -= 1e9 * (len(sequences[0]) < each.min_tokens)
                return scores

            def verdict(tokens, each=each):
                return each.stop_rules == RULES and without_loop(tokens, each.max_tokens)

            tokens, ending = plain_search(scores_after, each.beams, each.max_tokens, verdict)
            # The same pairs of tokens in another order have the same score.
            pairs = [
                sorted(zip([each.prompt[-1], *one], one, strict=False)) for one in (decoded.tokens.tolist(), tokens)
            ]
            assert (pairs[0], decoded.ending) == (pairs[1], ending)
            endings.append(ending)
    assert min(map(endings.count, (search.END_TOKEN, search.LOOP, search.MAX_TOKENS))) >= 5
