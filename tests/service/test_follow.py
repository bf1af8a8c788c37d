"""Following Kafka workers, on the in-memory cluster. tests/kafka runs `AlertFeed` on a broker."""

import json

import pytest

from streamiforest import Detector
from streamiforest.errors import SettingsError
from streamiforest.kafka import AlertFeed, KafkaError, alert_feed, worker
from tests.kafka.fake_cluster import FakeCluster
from tests.notifications.receivers import wait_until
from tests.service.harness import (
    SETTINGS,
    compute_expected_verdicts,
    generate_payments,
    run_in_thread,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(monkeypatch):
    fake_cluster = FakeCluster()
    for topic in (fake_cluster.input, fake_cluster.labels):
        fake_cluster.create_topic(topic)
    for module in (worker, alert_feed):
        monkeypatch.setattr(module, "load_client", lambda *_: fake_cluster)
    return fake_cluster


def run_follower(cluster, **options):
    feed = AlertFeed(cluster.scored, cluster.labels, bootstrap_servers="127.0.0.1:1")
    topics = {"followed_topic": cluster.scored, "labels_topic": cluster.labels}
    return run_in_thread(feed=feed, **topics, **options)


def score_events(cluster, events):
    cluster.send_events(events)
    cluster.run_until_caught_up(Detector(**SETTINGS), allow_unkeyed=True)


def test_each_alert_is_stored_once_across_a_restart(cluster, tmp_path):
    events = generate_payments(800)
    verdicts = compute_expected_verdicts(events)
    for start_index, stop_index in (0, 400), (400, 800):
        score_events(cluster, events[start_index:stop_index])
        with run_follower(cluster, state_directory=tmp_path) as client:
            path = f"/v1/alerts?search=pay-{stop_index - 1}"
            wait_until(lambda path=path: client.get(path).json()["alerts"])
            alerts = client.get_json("/v1/alerts")["alerts"][::-1]
    expected = [(e, v) for e, v in zip(events, verdicts, strict=True) if v["is_anomaly"]]
    assert [(a["event"], a["reasons"]) for a in alerts] == [(e, v["reasons"]) for e, v in expected]
    with pytest.raises(SettingsError, match="`follow`"), run_in_thread(state_directory=tmp_path):
        pass


def test_backlog_is_stored_but_is_not_live_activity(cluster, monkeypatch):
    poll_alerts = AlertFeed.poll_alerts

    def poll_old_alerts(*arguments):
        alerts, offsets = poll_alerts(*arguments)
        return [alert._replace(timestamp=1.7e9) for alert in alerts], offsets

    monkeypatch.setattr(AlertFeed, "poll_alerts", poll_old_alerts)
    score_events(cluster, generate_payments(300))
    with run_follower(cluster) as client:
        wait_until(lambda: client.get_json("/v1/alerts")["alerts"])
        assert not any(
            bucket["alert_count"] for bucket in client.get_json("/v1/activity")["buckets"]
        )


def test_marks_go_to_the_labels_topic_or_fail(cluster, monkeypatch):
    def raise_outage(*_):
        raise KafkaError("the broker is unreachable")

    score_events(cluster, generate_payments(300))
    with run_follower(cluster) as client:
        alert = wait_until(lambda: client.get_json("/v1/alerts")["alerts"])[0]
        client.post("/v1/labels", json={"alert_id": alert["id"], "is_anomaly": True})
        (record,) = cluster.read_topic(cluster.labels)
        assert json.loads(record.value) == {"event_id": "pay-299", "is_anomaly": True}
        assert client.post("/v1/events", json={}).status_code == 409
        assert client.patch("/v1/settings", json={"alert_rate": 0.1}).status_code == 409

        with monkeypatch.context() as patch:
            patch.setattr(AlertFeed, "send_labels", raise_outage)
            patch.setattr(AlertFeed, "poll_alerts", raise_outage)
            response = client.post(
                "/v1/labels", json={"alert_id": alert["id"], "is_anomaly": False}
            )
            assert response.status_code == 503
            assert client.get_json(f"/v1/alerts/{alert['id']}")["label"] is True
            assert "unreachable" in wait_until(lambda: client.get_json("/v1/status")["problems"])[0]
        wait_until(lambda: not client.get_json("/v1/status")["problems"])
