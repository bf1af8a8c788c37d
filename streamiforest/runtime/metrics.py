"""Prometheus metrics and the health check, for every runner."""

import logging
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from socketserver import TCPServer, ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, make_wsgi_app

from streamiforest.detector import Detector
from streamiforest.errors import SettingsError
from streamiforest.runtime.processor import StreamCounts

logger = logging.getLogger("streamiforest")

STALL_TIMEOUT_SECONDS = 60.0

_NAMESPACE = "streamiforest"
_COUNTERS = {
    "event_count": ("events", "Events scored and committed"),
    "alert_count": ("alerts", "Events flagged as anomalies"),
    "page_count": ("pages", "Alerts with a severity above 0"),
    "rejected_count": ("rejected", "Records that could not be scored"),
    "late_count": ("late_events", "Events that arrived after their interval had closed"),
    "future_count": ("future_events", "Events dropped for a time far ahead of the stream"),
    "suppressed_count": ("suppressed", "Events that a suppression rule kept from alerting"),
    "role_change_count": ("role_changes", "Times that a field's inferred role changed"),
}


class Metrics:
    """A Prometheus registry with the metrics that all runners share, and a health status.

    Parameters
    ----------
    label_names : sequence of str
        The labels that identify one processor, such as ("topic", "partition").

    Attributes
    ----------
    registry : CollectorRegistry
    totals : StreamCounts
        The sum of all recorded counts, over all label values.
    health_problem : str or None
        Why the runner is not healthy. It is "starting" until `record_heartbeat` is called.
    """

    def __init__(self, label_names: Sequence[str] = ()) -> None:
        self.registry = CollectorRegistry()
        self.totals = StreamCounts()
        self.health_problem: str | None = "starting"
        self._label_names = label_names
        self._heartbeat_time = time.monotonic()
        ProcessCollector(registry=self.registry)
        self._exposition_app = make_wsgi_app(self.registry)
        self._counters = {field: self.add_counter(*metric) for field, metric in _COUNTERS.items()}
        self._threshold = self.add_gauge("threshold", "Score above which events are flagged")
        self._window_seconds = self.add_gauge("window_seconds", "Event time that the window spans")

    def add_counter(
        self, name: str, description: str, label_names: Sequence[str] | None = None
    ) -> Counter:
        """Register `streamiforest_NAME_total`, by default with the processor's labels."""
        labels = self._label_names if label_names is None else label_names
        return Counter(name, description, labels, _NAMESPACE, registry=self.registry)

    def add_gauge(
        self, name: str, description: str, label_names: Sequence[str] | None = None
    ) -> Gauge:
        """Register `streamiforest_NAME`, by default with the processor's labels."""
        labels = self._label_names if label_names is None else label_names
        return Gauge(name, description, labels, _NAMESPACE, registry=self.registry)

    def record_counts(self, counts: StreamCounts, label_values: Sequence[object] = ()) -> None:
        """Add the counts of a committed batch."""
        self.totals += counts
        for field, counter in self._counters.items():
            _select_series(counter, label_values).inc(getattr(counts, field))

    def update_gauges(self, detector: Detector, label_values: Sequence[object] = ()) -> None:
        """Publish the detector's alert threshold and window span, once they are known."""
        for gauge, value in (
            (self._threshold, detector.alert_threshold),
            (self._window_seconds, detector.window_span),
        ):
            if value is not None:
                _select_series(gauge, label_values).set(value)

    def clear_gauges(self) -> None:
        """Remove the labelled series of `update_gauges`, as when partitions are revoked."""
        self._threshold.clear()
        self._window_seconds.clear()

    def record_heartbeat(self) -> None:
        """Mark the runner as healthy. Call it in each iteration of its loop, idle ones too."""
        self.health_problem, self._heartbeat_time = None, time.monotonic()

    def get_health_problem(self) -> str | None:
        """Return `health_problem`, "stalled" if heartbeats have stopped, or None if healthy."""
        is_stalled = time.monotonic() > self._heartbeat_time + STALL_TIMEOUT_SECONDS
        return self.health_problem or ("stalled" if is_stalled else None)

    @contextmanager
    def serve_http(self, host: str, port: int) -> Iterator[int]:
        """Serve /metrics and /health on an IPv4 or IPv6 address, and yield the bound port."""
        host = host.removeprefix("[").removesuffix("]")
        url_host = f"[{host}]" if ":" in host else host
        try:
            server = _MetricsServer(host, port)
        except (OSError, OverflowError, UnicodeError) as error:
            raise SettingsError(f"cannot serve metrics on {url_host}:{port}: {error}") from None
        server.set_app(self._handle_request)
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        logger.info("metrics are at http://%s:%d/metrics", url_host, server.server_port)
        with server:
            try:
                yield server.server_port
            finally:
                server.shutdown()

    def _handle_request(
        self, request: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]:
        if request["PATH_INFO"] == "/metrics":
            return self._exposition_app(request, start_response)  # type: ignore[no-any-return]
        status, text = "404 Not Found", "try /metrics or /health"
        if request["PATH_INFO"] in ("/health", "/healthz"):
            problem = self.get_health_problem()
            status, text = ("503 Service Unavailable", problem) if problem else ("200 OK", "ok")
        start_response(status, [("Content-Type", "text/plain")])
        return [f"{text}\n".encode()]


def _select_series[Metric: (Counter, Gauge)](
    metric: Metric, label_values: Sequence[object]
) -> Metric:
    return metric.labels(*label_values) if label_values else metric


class _MetricsServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        # A name with addresses of both families, such as localhost, is bound on IPv4.
        addresses = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
        self.address_family = min(family for family, *_ in addresses)
        super().__init__((host, port), _SilentRequestHandler)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:  # "::" then accepts IPv4 too.
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        TCPServer.server_bind(self)  # HTTPServer's own would wait for a reverse DNS lookup.
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()


class _SilentRequestHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        pass
