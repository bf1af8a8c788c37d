"""Starts servers and generates HTTP load, for the service benchmarks. It needs Linux."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import httptools
import httpx
import uvloop

SERVE_COMMAND = [sys.executable, "-m", "streamiforest", "serve", "--port", "0"]
SERVER_CORE, CLIENT_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


@contextlib.contextmanager
def start_service(command, core=None):
    """Yield (process, URL) once the server logs its URL. Then send SIGKILL."""
    environment = {n: v for n, v in os.environ.items() if not n.startswith("STREAMIFOREST_")}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            if core is not None:
                os.sched_setaffinity(process.pid, {core})
            log = ""
            while not (match := re.search(r"(?:are at|running on) (http\S+)", log)):
                if not (line := process.stderr.readline()):
                    raise RuntimeError(f"the server exited:\n{log}")
                log += line
            yield process, match[1]
        finally:
            process.kill()


def create_client(url):
    return httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False)


def get_cpu_seconds(process):
    user_ticks, system_ticks = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def get_resident_megabytes(process):
    return (
        int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1e3
    )


class _Connection(asyncio.Protocol):
    """A keep-alive connection with one request in flight. It costs far less than either server."""

    def __init__(self, on_response):
        self.parser = httptools.HttpResponseParser(self)
        self.data_received = self.parser.feed_data
        self.start_time = 0.0
        self._on_response = on_response

    def connection_made(self, transport):
        self.transport = transport

    def on_message_complete(self):
        self._on_response(self)


def post_bodies(url, bodies, connection_count, requests_per_second=None):
    """Post each body to /v1/events. Return the elapsed seconds, and each request's latency.

    With `requests_per_second` the load is open-loop: latency counts from a request's scheduled
    time, so that a pause of the server counts for every request that it delays.
    """
    header = b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    requests = deque(b"%bContent-Length: %d\r\n\r\n%b" % (header, len(b), b) for b in bodies)
    request_count, latencies, statuses = len(requests), [], set()

    async def generate_load():
        loop, is_finished, idle_connections = asyncio.get_running_loop(), asyncio.Event(), deque()

        def send_request(connection, start_time):
            connection.start_time = start_time
            connection.transport.write(requests.popleft())

        def record_response(connection):
            latencies.append(time.perf_counter() - connection.start_time)
            statuses.add(connection.parser.get_status_code())
            if len(latencies) == request_count:
                is_finished.set()
            elif requests and not requests_per_second:
                send_request(connection, time.perf_counter())
            else:
                idle_connections.append(connection)

        port = int(url.rpartition(":")[2])
        connections = [
            (await loop.create_connection(lambda: _Connection(record_response), "127.0.0.1", port))[
                1
            ]
            for _ in range(min(connection_count, request_count))
        ]
        start_time = time.perf_counter()
        if requests_per_second:
            idle_connections.extend(connections)
            for index in range(request_count):
                due_time = start_time + index / requests_per_second
                # The loop's timers have a resolution of 1 ms, so this polls on the client's core.
                while time.perf_counter() < due_time or not idle_connections:
                    await asyncio.sleep(0)
                send_request(idle_connections.pop(), due_time)
        else:
            for connection in connections:
                send_request(connection, time.perf_counter())
        await asyncio.wait_for(is_finished.wait(), 600)
        elapsed_seconds = time.perf_counter() - start_time
        for connection in connections:
            connection.transport.close()
        return elapsed_seconds

    elapsed_seconds = uvloop.run(generate_load())
    assert statuses == {200}, f"HTTP statuses {statuses}"
    return elapsed_seconds, latencies
