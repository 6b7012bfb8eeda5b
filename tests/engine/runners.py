"""Runners that the tests step by hand, with no scheduler."""

from wavo.engine.request import Request, RequestState, Wakeups
from wavo.engine.runners.autoregressive import AutoregressiveRunner, Network
from wavo.formats.gguf import read_gguf
from wavo.models import load_speech_model


def speech_runner(path, backend, streams=()):
    model = load_speech_model(read_gguf(path))
    return AutoregressiveRunner(Network(model.decoder, model.end_tokens, model.encoder), backend, streams)


def hearing(audio, max_tokens=40, **options):
    return Request(prompt=[1], audio=audio, max_tokens=max_tokens, **options)


def admit(runner, request):
    runner.admit(state := RequestState(request, Wakeups()))
    return state


def step(runner, is_live_turn=False):
    for state, decoded in runner.step(is_live_turn):
        state.finish(decoded)


def tokens_of(answers):
    return [decoded.tokens.tolist() for decoded in answers]
