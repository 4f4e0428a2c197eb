"""Take a request to stop as Ctrl-C, and put it off where work must not be cut in two."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_STOPS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows lacks the last


@contextmanager
def stops_as_ctrl_c() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, unless the program handles or ignores them, as under nohup."""
    with _handled_by(signal.default_int_handler, lambda handler: handler is signal.SIG_DFL), _dropped_stops_resent():
        yield


@contextmanager
def stops_held() -> Iterator[None]:
    """Let the block finish, and then deliver the signals that came meanwhile."""
    arrived: dict[int, None] = {}
    try:
        # A signal mask would not do, since any of torch's threads can take the signal.
        with _handled_by(lambda number, _: arrived.setdefault(number), lambda handler: handler is not None):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


@contextmanager
def _dropped_stops_resent() -> Iterator[None]:
    """Python drops an exception in a finalizer or in a callback from C, as Numba's are. A scheduler asks only once."""
    report = sys.unraisablehook

    def resend(dropped: Any) -> None:
        numbers = [each for each in _STOPS if signal.getsignal(each) is signal.default_int_handler]
        if dropped.exc_type is KeyboardInterrupt and numbers:
            threading.Timer(0.2, signal.raise_signal, numbers[:1]).start()  # at once, it would be dropped again
        else:
            report(dropped)

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(setattr, sys, "unraisablehook", report)
            sys.unraisablehook = resend
        yield


@contextmanager
def _handled_by(handler: Callable[[int, Any], Any], replaces: Callable[[Any], bool]) -> Iterator[None]:
    with ExitStack() as undo:
        for number in _STOPS if threading.current_thread() is threading.main_thread() else ():
            if replaces(before := signal.getsignal(number)):
                undo.callback(signal.signal, number, before)
                signal.signal(number, handler)
        yield
