"""Ctrl-C, SIGTERM and SIGHUP as a request to stop in order."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def cancel_on_signals(
    cancel: threading.Event, may_wait: Callable[[int, int], bool] | None = None
) -> Iterator[None]:
    """The first signal sets `cancel`, and a later Ctrl-C or SIGTERM raises KeyboardInterrupt.

    `may_wait` replaces that rule. Given the signal and the count of earlier ones, it says whether to wait.
    """
    count = 0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal count
        if number == signal.SIGHUP and count:  # a closing terminal and its shell each send one
            return
        earlier, count = count, count + 1
        if not earlier:  # a handler can interrupt itself, and would then wait for its own lock
            cancel.set()
        if not (may_wait(number, earlier) if may_wait else not earlier):
            raise KeyboardInterrupt

    wanted = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it must stay ignored
        wanted.append(signal.SIGHUP)
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in wanted if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
