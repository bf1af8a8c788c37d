"""Tests against a real Alertmanager on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
from datetime import datetime

import httpx
import pytest

from streamiforest.notifications import NotificationDispatcher
from streamiforest.notifications.channels import AlertmanagerChannel
from streamiforest.notifications.delivery_queue import DeliveryPolicy
from tests.notifications.receivers import wait_until

EXECUTABLE = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")
REASONS = ["cpu is 99; usually 20"]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(EXECUTABLE is None, reason="Alertmanager is not installed"),
]


class Alertmanager:
    """A process that forwards each alert to `receiver`."""

    def __init__(self, directory, receiver):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        route = {"group_by": ["incident_key"], "group_wait": "1s", "group_interval": "1s"}
        webhook = {"url": f"http://{receiver.address}"}
        configuration = {
            "route": route | {"receiver": "test"},
            "receivers": [{"name": "test", "webhook_configs": [webhook]}],
        }
        (directory / "alertmanager.yml").write_text(json.dumps(configuration))
        self._arguments = [
            EXECUTABLE,
            f"--config.file={directory / 'alertmanager.yml'}",
            f"--storage.path={directory}",
            f"--web.listen-address={self.address}",
            "--cluster.listen-address=",
        ]
        self.process = None

    def start_process(self):
        self.process = subprocess.Popen(self._arguments)

    def list_alerts(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{self.address}/api/v2/alerts", trust_env=False).json()


@pytest.fixture
def alertmanager(tmp_path, receiver):
    server = Alertmanager(tmp_path, receiver)
    yield server
    server.process.kill()
    server.process.wait()


def create_dispatcher(alertmanager, query=""):
    policy = DeliveryPolicy(max_backoff_seconds=0.2)
    return NotificationDispatcher([f"alertmanager://{alertmanager.address}?{query}"], policy)


def test_incident_fires_after_an_outage_and_resolves(alertmanager, receiver):
    with create_dispatcher(alertmanager, "team=payments&min_duration=0") as dispatcher:
        dispatcher.submit_page("k1", 1.0, REASONS, {"host.name": "web-1", "2fa": "<!here>"})
        wait_until(lambda: dispatcher.queues[0].counts["failed"])
        alertmanager.start_process()
        (alert,) = wait_until(lambda: receiver.payloads)[0]["alerts"]
        assert alert["status"] == "firing"
        assert alert["labels"] == {
            "alertname": "StreamiforestAnomaly",
            "incident_key": "k1",
            "team": "payments",
            "host_name": "web-1",
            "_2fa": "\uff1c!here\uff1e",
        }
        assert REASONS[0] in alert["annotations"]["description"]

        dispatcher.submit_page("k1", 4.0, REASONS)
        wait_until(lambda: alertmanager.list_alerts()[0]["annotations"]["severity"] == "4")
        assert len(alertmanager.list_alerts()) == 1

        dispatcher.submit_end("k1", "recovered")
        wait_until(lambda: receiver.payloads[-1]["status"] == "resolved")
        assert receiver.payloads[-1]["commonAnnotations"]["outcome"] == "recovered"
        assert alertmanager.list_alerts() == []


def test_incident_shorter_than_group_wait_still_fires(alertmanager, receiver):
    alertmanager.start_process()
    with create_dispatcher(alertmanager) as dispatcher:
        dispatcher.submit_page("k1", 1.0, REASONS)
        dispatcher.submit_end("k1", "recovered")
        assert wait_until(lambda: receiver.payloads)[0]["status"] == "firing"


def test_open_incident_is_refreshed_also_after_a_restart(alertmanager, monkeypatch):
    def get_end_time():
        (alert,) = wait_until(alertmanager.list_alerts)
        return datetime.fromisoformat(alert["endsAt"]).timestamp()

    monkeypatch.setattr(AlertmanagerChannel, "refresh_seconds", 0.1)
    alertmanager.start_process()
    for is_replay in (False, True):
        with create_dispatcher(alertmanager, "min_duration=0") as dispatcher:
            dispatcher.submit_page("k1", 1.0, REASONS, {"host": "a"}, is_replay=is_replay)
            get_end_time()
            expiry_time = time.time() + AlertmanagerChannel.expiry_seconds
            wait_until(lambda limit=expiry_time + 0.3: get_end_time() > limit)
            if is_replay:
                dispatcher.submit_end("k1", "accepted")
    wait_until(lambda: alertmanager.list_alerts() == [])
