import socket
import subprocess
import sys

import pytest

from streamiforest.cli import main
from tests.notifications.receivers import wait_until
from tests.service.harness import run_process

pytestmark = pytest.mark.slow

KERNEL_CHECK = """
import gc
from numba.core.dispatcher import Dispatcher
from streamiforest import Detector
from streamiforest.service.demo import DEMO_SETTINGS, PaymentSimulator
from streamiforest.service.kernel_warmup import compile_kernels

def list_overloads():
    dispatchers = (item for item in gc.get_objects() if issubclass(type(item), Dispatcher))
    return {(d.__name__, str(signature)) for d in dispatchers for signature in d.signatures}

for settings in DEMO_SETTINGS, {"by": "country", "time": "time", "series": True}:
    detector, simulator = Detector(**settings), PaymentSimulator()
    compile_kernels(detector.settings)
    compiled = list_overloads()
    events = [simulator.generate_payment(1.7e9 + 60 * index) for index in range(20_000)]
    detector.process_many(events[:10_000])
    for event in events[:10_000] if detector.event_id else ():
        detector.learn_label(event[detector.event_id], event["amount"] > 150)
    assert not detector.event_id or detector.describe()["labels"]["tree_count"]
    detector.process_many(events[10_000:])
    detector.evaluate_one(events[-1])
    assert compiled and list_overloads() == compiled, list_overloads() - compiled
"""


def test_demo_raises_alerts_by_itself():
    with run_process("--demo") as client:
        alerts = wait_until(lambda: client.get_json("/v1/alerts")["alerts"])
        assert any(alert["reasons"][0]["field"] == "amount" for alert in alerts)
        event_count = client.get_json("/v1/status")["event_count"]
        wait_until(lambda: client.get_json("/v1/status")["event_count"] > event_count)
        client.process.terminate()
        assert client.process.wait() == 0


def test_no_kernel_is_compiled_after_startup():
    result = subprocess.run([sys.executable, "-c", KERNEL_CHECK], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_port_in_use_is_reported(capsys, monkeypatch):
    monkeypatch.setattr("streamiforest.cli.commands.serve.configure_logging", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert main(["serve", "--port", str(port)]) == 2
    assert f"cannot listen on --host 127.0.0.1, --port {port}" in capsys.readouterr().err
