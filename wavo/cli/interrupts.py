"""Makes Ctrl-C and SIGTERM a KeyboardInterrupt, even where a library or Python would turn it into something else."""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def caught() -> Iterator[None]:
    """Installs the signal handlers. They outlive the block, since a signal may come while Python shuts down."""
    was_signalled = threading.Event()
    previous_hook = sys.unraisablehook

    def on_signal(number: int, frame: object) -> None:
        was_signalled.set()
        raise KeyboardInterrupt

    def on_unraisable(failure: "sys.UnraisableHookArgs") -> None:
        """Sends the signal again a moment later if it landed in a finalizer or a C callback, which cannot raise."""
        if isinstance(failure.exc_value, KeyboardInterrupt):
            again = threading.Timer(0.01, _thread.interrupt_main, [signal.SIGTERM])  # SIGINT may be ignored
            again.daemon = True
            again.start()
        else:
            previous_hook(failure)

    sys.unraisablehook = on_unraisable
    signal.signal(signal.SIGTERM, on_signal)  # so that SIGTERM too leaves nothing half written
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # a script's background job ignores SIGINT
        signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    except Exception as error:
        if was_signalled.is_set():  # a native extension may report the interrupt as an ImportError
            raise KeyboardInterrupt from error
        raise
