import socket

import httpx
import pytest

from streamiforest import SettingsError
from streamiforest.runtime.metrics import Metrics
from streamiforest.runtime.processor import StreamCounts


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def fetch_url(url):
    return httpx.get(url, trust_env=False, timeout=60)


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_counts_and_health_are_served(host, monkeypatch):
    if host == "[::1]" and not has_ipv6_loopback():
        pytest.skip("needs an IPv6 loopback address")
    metrics = Metrics(["partition"])
    for _ in range(2):
        metrics.record_counts(StreamCounts(event_count=5, role_change_count=1), [3])
    with metrics.serve_http(host, 0) as port:
        url = f"http://{host}:{port}"
        text = fetch_url(f"{url}/metrics").text
        assert 'streamiforest_events_total{partition="3"} 10.0' in text
        assert 'streamiforest_role_changes_total{partition="3"} 2.0' in text
        response = fetch_url(f"{url}/health")
        assert (response.status_code, response.text) == (503, "starting\n")
        metrics.record_heartbeat()
        assert fetch_url(f"{url}/health").status_code == 200
        monkeypatch.setattr("streamiforest.runtime.metrics.STALL_TIMEOUT_SECONDS", -1)
        assert fetch_url(f"{url}/health").text == "stalled\n"


def test_port_in_use_is_a_settings_error():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with (
            pytest.raises(SettingsError, match=f":{port}"),
            Metrics().serve_http("127.0.0.1", port),
        ):
            pass
