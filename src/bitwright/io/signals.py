"""Take a request to stop as Ctrl-C, and put it off where work must not be cut in two."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_STOPS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows lacks the last


@contextmanager
def stops_as_ctrl_c() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, unless the program handles or ignores them, as under nohup."""
    with _handled_by(signal.default_int_handler, lambda handler: handler is signal.SIG_DFL):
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
def _handled_by(handler: Callable[[int, Any], Any], replaces: Callable[[Any], bool]) -> Iterator[None]:
    with ExitStack() as undo:
        for number in _STOPS if threading.current_thread() is threading.main_thread() else ():
            if replaces(before := signal.getsignal(number)):
                undo.callback(signal.signal, number, before)
                signal.signal(number, handler)
        yield
