"""The token, the guards against other sites, and the limits on requests."""

import socket

import pytest

from streamiforest.errors import SettingsError
from streamiforest.service import gateway
from streamiforest.service.access_control import is_loopback_host, read_token
from tests.notifications.receivers import TIMEOUT_SECONDS
from tests.service.harness import generate_payments, run_in_thread

TOKEN = "test-token-1234"
EVENT = generate_payments(1)[0]


def send_raw_request(client, headers, body=b""):
    """Send an incomplete POST, and return the reply's status."""
    with socket.create_connection(("127.0.0.1", client.base_url.port), TIMEOUT_SECONDS) as stream:
        stream.sendall(
            b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\n%b\r\n\r\n%b" % (headers, body)
        )
        return int(stream.recv(100).split()[1])


@pytest.mark.slow
def test_client_that_closes_its_side_after_the_request_gets_the_response(client):
    for _ in range(10):
        address = "127.0.0.1", client.base_url.port
        with socket.create_connection(address, TIMEOUT_SECONDS) as stream:
            stream.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            stream.shutdown(socket.SHUT_WR)
            assert stream.recv(100).startswith(b"HTTP/1.1 200")


def test_only_loopback_hosts_are_recognized():
    assert all(map(is_loopback_host, ["127.0.0.1", "127.0.0.2", "::1", "[::1]", "LocalHost"]))
    assert not any(map(is_loopback_host, ["", "0.0.0.0", "::", "127.0.0.1.example", "example"]))


def test_other_address_needs_a_token(monkeypatch):
    monkeypatch.setattr("streamiforest.service.application._bind_socket", pytest.fail)
    with pytest.raises(SettingsError, match="STREAMIFOREST_TOKEN"), run_in_thread(host="0.0.0.0"):
        pass


def test_token_is_read_from_a_file_or_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMIFOREST_TOKEN", "from-environment")
    path = tmp_path / "token"
    path.write_text(f"{TOKEN}\r\n", "utf-8-sig")
    assert (read_token(path), read_token(None)) == (TOKEN, "from-environment")
    path.write_text("\n")
    with pytest.raises(SettingsError, match="at least 8"):
        read_token(path)


@pytest.mark.slow
def test_token_protects_the_api_and_the_page():
    with run_in_thread(token=TOKEN) as client:
        for path in (
            "/",
            "/assets/main.js",
            "/v1/status",
            "/v1/alerts",
            "/metrics",
            "/openapi.json",
        ):
            for header in ("", "Bearer incorrect", "Basic !", TOKEN):
                assert client.get(path, headers={"Authorization": header}).status_code == 401
            assert client.get(path, headers={"Authorization": f"Bearer {TOKEN}"}).is_success
            assert client.get(path, auth=("", TOKEN), headers={"Host": "example.test"}).is_success
        assert client.post("/v1/events", json=EVENT).status_code == 401
        assert client.get_json("/health") == {"status": "ready"}
        cross_site = {"Origin": "http://example.test"}
        assert client.post("/v1/events", auth=("", TOKEN), headers=cross_site).status_code == 403


@pytest.mark.slow
def test_other_sites_can_neither_read_nor_change(client):
    for headers in [
        {"Host": "example.test"},
        {"Host": "localhost.example.test", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "http://example.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
        {"Sec-Fetch-Site": "same-site"},
    ]:
        assert client.post("/v1/events", json=EVENT, headers=headers).status_code == 403
        assert client.get("/v1/alerts", headers=headers).status_code == 403
    assert client.get_json("/v1/status")["event_count"] == 0
    assert client.post("/v1/events", json=EVENT, headers={"Origin": client.service.url}).is_success
    page = client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]


@pytest.mark.slow
def test_oversized_requests_get_413_before_they_end(client, monkeypatch):
    assert send_raw_request(client, b"Content-Length: 9999999999") == 413
    assert client.post("/v1/events", json=[{}] * 20_001).status_code == 413
    monkeypatch.setattr(gateway, "MAX_BODY_BYTES", 100)
    assert send_raw_request(client, b"Transfer-Encoding: chunked", b"ff\r\n" + b" " * 200) == 413
    assert client.get_json("/v1/status")["event_count"] == 0


@pytest.mark.slow
def test_stalled_body_gets_408(client, monkeypatch):
    monkeypatch.setattr(gateway, "BODY_TIMEOUT_SECONDS", 0.05)
    assert send_raw_request(client, b"Content-Length: 100", b"[") == 408


@pytest.mark.slow
@pytest.mark.parametrize(
    "limit", ["MAX_ACTIVE_REQUESTS", "MAX_ACTIVE_BODY_BYTES", "MAX_PENDING_EVENTS"]
)
def test_overload_gets_503_and_is_not_learned(client, monkeypatch, limit):
    with monkeypatch.context() as patch:
        patch.setattr(gateway, limit, -1)
        response = client.post("/v1/events", json=EVENT)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert client.get_json("/v1/status")["event_count"] == 0
    assert client.post_events(EVENT)["warming_up"]
