import os
import signal
import subprocess
import sys
import threading

import pytest

from streamiforest.runtime.shutdown import ShutdownHandler

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

TIMEOUT_SECONDS = 60
STALLED_PROGRAM = """
import signal, sys, time
from streamiforest.runtime.shutdown import ShutdownHandler
signal.signal(signal.SIGHUP, signal.SIG_IGN)
with ShutdownHandler(lambda: print("stopping", flush=True), timeout_seconds=float(sys.argv[1])):
    print("ready", flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_calls_on_stop_and_the_previous_handler_is_restored(name):
    number, stopped = signal.Signals[name], threading.Event()
    original = signal.signal(number, signal.default_int_handler)
    try:
        with ShutdownHandler(stopped.set, timeout_seconds=600) as shutdown:
            signal.raise_signal(number)
            assert stopped.wait(TIMEOUT_SECONDS)
        assert shutdown.signal_number == number
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, original)


def test_blocked_iterator_yields_none_until_a_signal():
    release = threading.Event()

    def generate_items():
        yield "first"
        release.wait(TIMEOUT_SECONDS)

    items = []
    with ShutdownHandler(timeout_seconds=600) as shutdown:
        for item in shutdown.iterate_until_stopped(generate_items(), can_block=True):
            items.append(item)
            if items[-2:] == ["first", None]:
                signal.raise_signal(signal.SIGTERM)
    release.set()
    assert items[-2:] == ["first", None]


def test_error_in_the_reading_thread_is_raised_in_the_caller():
    with pytest.raises(ValueError, match="invalid literal"):
        list(ShutdownHandler().iterate_until_stopped(map(int, "1x"), can_block=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("timeout_seconds", "names"), [(0.2, ["SIGTERM"]), (600, ["SIGTERM", "SIGINT"])]
)
def test_timeout_or_second_interrupt_forces_the_exit(timeout_seconds, names):
    command = [sys.executable, "-c", STALLED_PROGRAM, str(timeout_seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal.SIGHUP)  # It was ignored at start, as under nohup.
            process.send_signal(signal.Signals[names[0]])
            assert process.stdout.readline() == "stopping\n"
            for name in names[1:]:
                process.send_signal(signal.Signals[name])
            assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
        finally:
            process.kill()
