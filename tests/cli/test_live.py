"""`--notify` and `--metrics-port`, against servers on the loopback address."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from streamiforest import Detector
from tests.cli.conftest import (
    SPIKE_INDEX,
    encode_json_lines,
    generate_payments,
    read_output_line,
    wait_until,
    write_events,
)
from tests.notifications.receivers import WebhookReceiver

pytestmark = pytest.mark.slow

EVENTS = generate_payments()


@pytest.fixture
def webhook():
    """A receiver of Apprise's JSON notifications, with its `url` and the `bodies` received."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.url = [], f"json://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_page_follows_its_checkpoint_and_the_end_follows_a_restart(start_cli, run_cli, webhook):
    flags = ("--state=s", "--resume", "--checkpoint-interval=1h", "--notify", webhook.url)
    process = start_cli("score", *flags, "--incidents")
    process.stdin.write(encode_json_lines(EVENTS[: SPIKE_INDEX + 1]))
    process.stdin.flush()
    [page] = wait_until(lambda: [body for body in webhook.bodies if "90" in body["message"][:60]])
    wait_until(lambda: not Path(".s.outbox").exists())  # The delivery has been recorded.
    process.kill()
    process.wait()
    assert Detector.load("s").n_events == SPIKE_INDEX + 1
    assert run_cli("score", write_events("in.jsonl", EVENTS), *flags).status == 0
    types = [body["type"] for body in webhook.bodies if body["title"] == page["title"]]
    assert types == ["failure", "success"]


def test_page_that_was_queued_at_a_crash_is_sent_once(start_cli, run_cli, webhook):
    with WebhookReceiver() as failing, WebhookReceiver() as working:
        failing.status = 500
        flags = ("--state=s", "--resume", "--incidents", "--notify", f"json://{working.address}")
        process = start_cli("score", *flags, "--notify", f"json://{failing.address}")
        process.stdin.write(encode_json_lines(EVENTS[: SPIKE_INDEX + 1]))
        process.stdin.flush()
        [page] = wait_until(lambda: [p for p in working.payloads if "90" in p["message"][:60]])
        wait_until(lambda: "json-1" not in Path(".s.outbox").read_text())
        process.kill()
        process.wait()
        path = write_events("in.jsonl", EVENTS)
        for _ in range(2):
            assert run_cli("score", path, *flags, "--notify", webhook.url).status == 0
    for bodies in (working.payloads, webhook.bodies):
        assert [b["type"] for b in bodies if b["title"] == page["title"]] == ["failure", "success"]
    assert not Path(".s.outbox").exists()


def test_metrics_are_served_while_a_pipe_is_open(start_cli):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    process = start_cli("score", "--incidents", "--metrics-port", str(port), bufsize=0)
    process.stdin.write(b"{bad\n" + encode_json_lines(EVENTS))
    read_output_line(process)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
        wait_until(lambda: "streamiforest_events_total 600.0" in client.get("/metrics").text)
        assert "streamiforest_rejected_total 1.0" in client.get("/metrics").text
        assert client.get("/health").status_code == 200
