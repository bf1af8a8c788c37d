import signal

import pytest


@pytest.fixture(scope="session", autouse=True)
def default_signal_handlers():
    """Undo `nohup` and `&`, whose ignored signals the tested processes would inherit."""
    for number, handler in (
        (signal.SIGHUP, signal.SIG_DFL),
        (signal.SIGINT, signal.default_int_handler),
    ):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, handler)
