"""Local receivers of notifications."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TIMEOUT_SECONDS = 60


def wait_until(get_result, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `get_result` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := get_result()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)
    return result


class WebhookReceiver(ThreadingHTTPServer):
    """Records JSON requests on loopback. `status` is its reply; clear `is_responsive` to hang."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.status = 200
        self.rejected_text = None
        self.is_responsive = threading.Event()
        self.is_responsive.set()
        self.request_headers = []
        self.payloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.is_responsive.set()
        self.shutdown()
        self.server_close()


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        server.request_headers.append(self.headers)
        server.is_responsive.wait()
        status = 400 if server.rejected_text and server.rejected_text in body else server.status
        if status == 200:
            server.payloads.append(json.loads(body))
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
