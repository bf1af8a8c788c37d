"""Graceful shutdown on SIGINT, SIGTERM and SIGHUP, with a forced exit if it stalls."""

import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

DEFAULT_TIMEOUT_SECONDS = 9.0  # `docker stop` sends SIGKILL after 10 s.

_POLL_SECONDS = 0.1
_ABORT_CALLBACK_SECONDS = 1.0
# Marks a signal number that the Python-level handler sent, and not the wakeup descriptor.
_HANDLER_FLAG = 0x80


class ShutdownHandler:
    """A context manager that turns the first stop signal into a request to stop.

    A runner polls `signal_number`, iterates with `iterate_until_stopped`, or passes `on_stop`. The
    process is ended with `os._exit` if the block is still running `timeout_seconds` after the
    signal, or on a second SIGINT. A repeated SIGTERM does not force the exit, since supervisors
    such as `timeout` send two at once. An ignored SIGHUP, as under nohup, stays ignored. Outside
    the main thread no handler is installed.

    Parameters
    ----------
    on_stop : callable, optional
        Called once, from a watcher thread, even while the main thread is blocked in C code.
    timeout_seconds : float
        Time allowed for a graceful stop.
    on_abort : callable, optional
        Called before a forced exit, to log it. It gets one second, as stderr may be stalled too.
    abort_status : int, optional
        Exit status of a forced exit. The default is 128 plus the signal's number.
    ignore_after_exit : bool
        Ignore the signals after the block, so that a late one cannot alter the exit status. By
        default the previous handlers are restored.
    """

    def __init__(
        self,
        on_stop: Callable[[], object] = lambda: None,
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
        on_abort: Callable[[], object] = lambda: None,
        abort_status: int | None = None,
        ignore_after_exit: bool = False,
    ) -> None:
        self.signal_number: int | None = None
        self._on_stop = on_stop
        self._timeout_seconds = timeout_seconds
        self._on_abort = on_abort
        self._abort_status = abort_status
        self._ignore_after_exit = ignore_after_exit
        self._is_timeout_suspended = False
        self._timeout_start = 0.0
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        numbers = {signal.SIGINT, signal.SIGTERM}
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.add(signal.SIGHUP)
        # Python runs handlers between bytecodes, so a call that blocks in C would delay them. The
        # wakeup descriptor is written at once. The handler writes too, because an event loop may
        # replace the wakeup descriptor.
        receiver, self._sender = socket.socketpair()
        self._sender.setblocking(False)
        self._cleanup.enter_context(self._sender)
        descriptor = signal.set_wakeup_fd(self._sender.fileno(), warn_on_full_buffer=False)
        self._cleanup.callback(signal.set_wakeup_fd, descriptor)
        for number in numbers:
            previous = signal.signal(number, self._handle_signal)
            restored = signal.SIG_IGN if self._ignore_after_exit else previous
            self._cleanup.callback(signal.signal, number, restored)
        threading.Thread(target=self._watch_signals, args=(receiver, numbers), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextmanager
    def suspend_timeout(self) -> Iterator[None]:
        """Exempt work that cannot stall, such as scoring. The timeout restarts after the block."""
        self._is_timeout_suspended = True
        try:
            yield
        finally:
            self._timeout_start = time.monotonic()
            self._is_timeout_suspended = False

    def iterate_until_stopped[Item](
        self, items: Iterator[Item], can_block: bool
    ) -> Iterator[Item | None]:
        """Yield `items` until a signal arrives.

        If `can_block`, they are read in a thread, and None is yielded after each 0.1 s of waiting.
        """
        remaining = _poll_in_thread(items) if can_block else items
        with suppress(StopIteration):
            while self.signal_number is None:
                yield next(remaining)

    def _handle_signal(self, number: int, _: object) -> None:
        self.signal_number = self.signal_number or number
        with suppress(OSError):
            self._sender.send(bytes([number | _HANDLER_FLAG]))

    def _watch_signals(self, receiver: socket.socket, numbers: set[int]) -> None:
        signalled_channels: set[int] = set()
        with receiver:
            while True:
                try:
                    if not (data := receiver.recv(1)):
                        return
                except TimeoutError:
                    is_overdue = time.monotonic() > self._timeout_start + self._timeout_seconds
                    if is_overdue and not self._is_timeout_suspended:
                        self._abort_process()
                    continue
                channel, number = divmod(data[0], _HANDLER_FLAG)
                if number not in numbers:
                    continue
                if number == signal.SIGINT and channel in signalled_channels:
                    self._abort_process()
                if not signalled_channels:
                    self.signal_number = self.signal_number or number
                    self._timeout_start = time.monotonic()
                    receiver.settimeout(_POLL_SECONDS)
                    self._on_stop()
                signalled_channels.add(channel)

    def _abort_process(self) -> None:
        callback = threading.Thread(target=self._on_abort, daemon=True)
        callback.start()
        callback.join(_ABORT_CALLBACK_SECONDS)
        status = self._abort_status
        os._exit(128 + (self.signal_number or 0) if status is None else status)


def _poll_in_thread[Item](items: Iterator[Item]) -> Iterator[Item | None]:
    """Advance `items` in a daemon thread, but only on request: no read-ahead, no GIL contention."""
    requests = queue.SimpleQueue[bool]()
    replies = queue.SimpleQueue[Item | BaseException]()

    def read_items() -> None:
        try:
            while requests.get():
                replies.put(next(items))
        except BaseException as error:
            replies.put(error)

    threading.Thread(target=read_items, daemon=True).start()
    try:
        requests.put(True)
        while True:
            try:
                reply = replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                yield None
                continue
            if isinstance(reply, StopIteration):
                return
            if isinstance(reply, BaseException):
                raise reply
            yield reply
            requests.put(True)
    finally:
        requests.put(False)
