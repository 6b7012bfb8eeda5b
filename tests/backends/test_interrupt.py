"""A run can be stopped from another thread, and the back end then works as before."""

import contextlib
import signal
import threading
import time

import pytest
from conftest import open_gpu

from wavo.backends import known_answers as known
from wavo.backends.cpu import native_targets
from wavo.backends.native import NativeBackend
from wavo.backends.reference import ReferenceBackend
from wavo.graph import ops
from wavo.graph.backend import RunInterrupted
from wavo.graph.rows import packed
from wavo.graph.weights import Q8_0

BACKENDS = {
    "one thread": lambda: NativeBackend(native_targets()[0], threads=1),
    "three threads": lambda: NativeBackend(native_targets()[0], threads=3),
    "webgpu": open_gpu,
    "reference": ReferenceBackend,
}


def layers(backend, count, rows):
    """Returns what runs them."""
    case = known.Case()
    x, layer = case.input(case.rows(packed([rows]), dense=True), 1024), ops.Linear((case.weight(Q8_0, 1024, 1024),))
    for _ in range(count):
        x = ops.Activation("tanh")(layer(x))
    program = backend.compile(case.tape, [x])
    return lambda: program.run(case.tables, case.inputs)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKENDS)
def test_an_interrupt_ends_a_run_of_minutes(name):
    with contextlib.closing(BACKENDS[name]()) as backend:
        short, long = layers(backend, 2, rows=70), layers(backend, 5000, rows=2048)
        expected, began = short(), time.monotonic()
        threading.Timer(1, backend.interrupt.set).start()
        for run in (long, short):
            with pytest.raises(RunInterrupted):
                run()
        assert time.monotonic() - began < 20
        backend.interrupt.clear()
        assert (short() == expected).all()


def test_an_interrupt_that_is_cleared_at_once_never_spoils_a_result():
    with contextlib.closing(BACKENDS["three threads"]()) as backend:
        run, stopped = layers(backend, 8, rows=64), 0
        expected = run()

        def pulse():
            backend.interrupt.set()
            time.sleep(1e-4)
            backend.interrupt.clear()

        for _ in range(50):
            (timer := threading.Timer(1e-3, pulse)).start()
            try:
                assert (run() == expected).all()
            except RunInterrupted:
                stopped += 1
            timer.join()
        assert stopped


def test_ctrl_c_on_the_main_thread_leaves_the_native_threads_usable():
    with contextlib.closing(BACKENDS["three threads"]()) as backend:
        run = layers(backend, 8, rows=64)
        expected = run()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.raise_signal, (signal.SIGINT,)).start()
            while True:
                run()
        assert (run() == expected).all()
