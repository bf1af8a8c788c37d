import logging
import re

import pytest
from apprise.plugins import pagerduty
from prometheus_client import CollectorRegistry

from streamiforest.errors import SettingsError
from streamiforest.notifications import NotificationDispatcher, read_notification_urls
from streamiforest.notifications.channels import AppriseChannel
from streamiforest.notifications.delivery_queue import DeliveryPolicy
from streamiforest.notifications.notification import neutralize_text
from tests.notifications.receivers import TIMEOUT_SECONDS, WebhookReceiver, wait_until

REASONS = ["amount is 9000; usually 23"]


def create_dispatcher(*urls, **limits):
    policy = DeliveryPolicy(initial_backoff_seconds=0.01, max_backoff_seconds=0.05, **limits)
    return NotificationDispatcher(urls, policy)


def list_deliveries(receiver):
    return [
        (re.search(r"incident (.*)\)", payload["title"])[1], payload["type"])
        for payload in receiver.payloads
    ]


def test_page_and_end_have_the_same_title(receiver):
    dispatcher = create_dispatcher(f"json://{receiver.address}")
    dispatcher.submit_page("k1", 2.5, REASONS, {"card_id": 17})
    dispatcher.submit_end("k1", "recovered")
    dispatcher.close(TIMEOUT_SECONDS)
    page, end = receiver.payloads
    assert page["title"] == end["title"] == "Anomaly in card_id=17 (incident k1)"
    assert (page["type"], page["message"]) == ("failure", f"Severity 2.5\n{REASONS[0]}")
    assert end["type"] == "success"
    assert end["message"].startswith("Ended: recovered")


def test_duplicates_are_dropped_and_escalations_are_sent(receiver):
    dispatcher = create_dispatcher(f"json://{receiver.address}")
    dispatcher.submit_page("k1", 1.0, REASONS)
    wait_until(lambda: receiver.payloads)
    for severity in (1.0, 0.5, 3.0, 3.0):
        dispatcher.submit_page("k1", severity, REASONS)
    dispatcher.submit_page("unpaged", 0.0, REASONS)
    for key in ("k1", "k1", "unpaged"):
        dispatcher.submit_end(key, "accepted")
    dispatcher.submit_page("k1", 9.0, REASONS)
    dispatcher.close(TIMEOUT_SECONDS)
    assert list_deliveries(receiver) == [("k1", "failure"), ("k1", "failure"), ("k1", "success")]


def test_replay_sends_only_ends_that_are_new(receiver):
    dispatcher = create_dispatcher(f"json://{receiver.address}")
    for key in ("ended", "open"):
        dispatcher.submit_page(key, 1.0, REASONS, is_replay=True)
    dispatcher.submit_end("ended", "recovered", is_replay=True)
    dispatcher.submit_page("open", 1.0, REASONS)
    dispatcher.submit_end("open", "recovered")
    dispatcher.close(TIMEOUT_SECONDS)
    assert list_deliveries(receiver) == [("open", "success")]


def test_failed_requests_are_retried_until_the_receiver_recovers(receiver):
    receiver.status = 503
    dispatcher = create_dispatcher(f"json://{receiver.address}", burst_size=1)
    registry = CollectorRegistry()
    registry.register(dispatcher)
    dispatcher.submit_page("k1", 1.0, REASONS)
    dispatcher.submit_end("k1", "recovered")
    wait_until(lambda: len(receiver.request_headers) > 3)
    assert registry.get_sample_value("streamiforest_notifications_pending", {"channel": "json-1"})
    receiver.status = 200
    dispatcher.close(TIMEOUT_SECONDS)
    assert list_deliveries(receiver) == [("k1", "failure"), ("k1", "success")]
    labels = {"channel": "json-1", "result": "sent"}
    assert registry.get_sample_value("streamiforest_notifications_total", labels) == 2


def test_backoff_outlasts_a_short_close_timeout(receiver, caplog):
    receiver.status = 500
    policy = DeliveryPolicy(initial_backoff_seconds=1e4, max_backoff_seconds=1e4)
    dispatcher = NotificationDispatcher([f"json://{receiver.address}"], policy)
    dispatcher.submit_page("k1", 1.0, REASONS)
    dispatcher.close(TIMEOUT_SECONDS)
    assert len(receiver.request_headers) == 1
    assert "1 notifications to json-1 were not delivered" in caplog.text


def test_rejected_page_does_not_block_others(receiver):
    receiver.rejected_text = "rejected"
    dispatcher = create_dispatcher(f"json://{receiver.address}")
    dispatcher.submit_page("rejected", 9.0, REASONS)
    dispatcher.submit_page("k2", 1.0, REASONS)
    wait_until(lambda: receiver.payloads)
    dispatcher.close(0)
    assert list_deliveries(receiver) == [("k2", "failure")]


def test_hung_receiver_blocks_neither_the_caller_nor_other_channels(receiver):
    with WebhookReceiver() as hung_receiver:
        hung_receiver.is_responsive.clear()
        urls = (f"json://{hung_receiver.address}", f"json://{receiver.address}")
        dispatcher = create_dispatcher(*urls)
        for number in range(5):
            dispatcher.submit_page(f"k{number}", 1.0, REASONS)
        wait_until(lambda: len(receiver.payloads) == 5)
        assert not hung_receiver.payloads
        dispatcher.close(0)


def test_full_queue_keeps_the_most_severe_pages(receiver):
    receiver.is_responsive.clear()
    dispatcher = create_dispatcher(f"json://{receiver.address}?rto=60", max_pending_pages=3)
    dispatcher.submit_page("first", 99.0, REASONS)
    wait_until(lambda: receiver.request_headers)
    for severity in (3, 8, 1, 9, 2):
        dispatcher.submit_page(f"k{severity}", severity, REASONS)
    dispatcher.submit_end("k3", "recovered")
    receiver.is_responsive.set()
    dispatcher.close(TIMEOUT_SECONDS)
    assert [key for key, _ in list_deliveries(receiver)] == ["first", "k9", "k8"]
    assert dispatcher.queues[0].counts["dropped"] == 3


def test_rate_limit_delays_pages_but_not_ends(receiver, monkeypatch):
    monkeypatch.setattr(AppriseChannel, "requests_per_second", 1e-6)
    dispatcher = create_dispatcher(f"json://{receiver.address}", burst_size=2)
    for number in range(5):
        dispatcher.submit_page(f"k{number}", 1.0, REASONS)
        dispatcher.submit_end(f"k{number}", "recovered")
    wait_until(lambda: len(receiver.payloads) == 4)
    assert sorted(key for key, _ in list_deliveries(receiver)) == ["k0", "k0", "k1", "k1"]
    dispatcher.close(TIMEOUT_SECONDS)


@pytest.mark.slow
def test_pagerduty_end_resolves_the_page(receiver, monkeypatch):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", f"http://{receiver.address}")
    dispatcher = create_dispatcher("pagerduty://routingkey@apikey?region=us")
    dispatcher.submit_page("k1", 2.0, REASONS)
    dispatcher.submit_page("k2", 1.0, REASONS)
    wait_until(lambda: len(receiver.payloads) == 2)
    dispatcher.submit_end("k1", "recovered")
    dispatcher.close(TIMEOUT_SECONDS)
    first, second, end = receiver.payloads
    assert (first["event_action"], end["event_action"]) == ("trigger", "resolve")
    assert first["dedup_key"] == end["dedup_key"] != second["dedup_key"]


@pytest.mark.parametrize("scheme", ["json", "alertmanager"])
def test_logs_contain_no_secret(receiver, caplog, scheme):
    caplog.set_level(logging.DEBUG)
    receiver.status = 500
    dispatcher = create_dispatcher(f"{scheme}://user:s3cret@{receiver.address}/s3cret?a=s3cret")
    dispatcher.submit_page("k1", 1.0, REASONS)
    wait_until(lambda: len(receiver.request_headers) > 1)
    receiver.status = 200
    dispatcher.close(TIMEOUT_SECONDS)
    assert receiver.request_headers[0]["Authorization"] == "Basic dXNlcjpzM2NyZXQ="
    assert f"cannot notify {scheme}-1" in caplog.text
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    "url", ["s3cret", "unknown://s3cret", "slack://s3cret", "alertmanager://127.0.0.1:s3cret"]
)
def test_invalid_url_is_reported_without_its_text(url, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(SettingsError, match="URL 1 of `notify`") as error:
        NotificationDispatcher([url])
    assert "s3cret" not in str(error.value) + caplog.text


def test_urls_are_read_from_the_environment(monkeypatch):
    monkeypatch.setenv("STREAMIFOREST_NOTIFY", " a://1\nb://2 ")
    assert read_notification_urls(["b://2", "c://3"]) == ["b://2", "c://3", "a://1"]


def test_event_text_contains_no_markup_or_mention(receiver):
    text = "<!channel> @everyone [a](http://127.0.0.1) *b* _c_ `d` &#64;\n# e\u202e\ud800"
    dispatcher = create_dispatcher(f"json://{receiver.address}")
    dispatcher.submit_page("k1", 1.0, [text], {text: text})
    dispatcher.close(TIMEOUT_SECONDS)
    (page,) = receiver.payloads
    _, reason = page["message"].split("\n")
    for received_text in (page["title"], reason):
        assert "everyone" in received_text
        assert not re.search(r"[<>@\[\]*_`&#\n\u202e]|://", received_text)


def test_plain_text_is_unchanged_and_bounded():
    text = "cpu.user_time is 9,000 (12.5%) at 10:20; usually 'Zürich'"
    assert neutralize_text(text) == text
    assert len(neutralize_text("x" * 10**6)) == 200


def test_rate_limited_pages_are_sent_later(receiver, monkeypatch):
    monkeypatch.setattr(AppriseChannel, "requests_per_second", 20)
    dispatcher = create_dispatcher(f"json://{receiver.address}", burst_size=1)
    for number in range(4):
        dispatcher.submit_page(f"k{number}", 1.0, REASONS)
    dispatcher.close(TIMEOUT_SECONDS)
    assert len(receiver.payloads) == 4


@pytest.mark.parametrize("separator", [" ", ",", ", ", "\n"])
def test_urls_in_one_string_are_separate_channels(receiver, separator):
    with WebhookReceiver() as other:
        urls = separator.join(f"json://{server.address}/secret" for server in (receiver, other))
        with create_dispatcher(urls) as dispatcher:
            dispatcher.submit_page("k1", 1.0, REASONS)
        assert list_deliveries(receiver) == list_deliveries(other) == [("k1", "failure")]


def test_journal_continues_each_channel_where_it_stopped(receiver, tmp_path):
    def open_dispatcher(*servers):
        dispatcher = create_dispatcher(*(f"json://{server.address}/secret" for server in servers))
        dispatcher.open_journal(tmp_path / "journal")
        return dispatcher

    def submit_all(dispatcher):
        for key in ("ended", "open"):
            dispatcher.submit_page(key, 1.0, REASONS)
        dispatcher.submit_end("ended", "recovered")

    with WebhookReceiver() as failing, WebhookReceiver() as corrected, WebhookReceiver() as added:
        failing.status = 503
        dispatcher = open_dispatcher(receiver, failing)
        submit_all(dispatcher)
        wait_until(lambda: not dispatcher.queues[0].pending_count)
        dispatcher.close(0.1)
        with open_dispatcher(receiver, corrected, added) as dispatcher:
            submit_all(dispatcher)
            dispatcher.submit_end("open", "recovered")
        with open_dispatcher(receiver, corrected, added) as dispatcher:
            submit_all(dispatcher)
            assert dispatcher.list_open_keys() == []
    expected = [(key, kind) for key in ("ended", "open") for kind in ("failure", "success")]
    for server in (receiver, corrected):
        assert sorted(list_deliveries(server), key=lambda delivery: delivery[0]) == expected
    assert list_deliveries(added) == [("open", "success")]
    assert b"secret" not in (tmp_path / "journal").read_bytes()
