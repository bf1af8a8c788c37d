import resource
import shutil
import signal

import pytest

from benchmarks.service_kills import run_kill_check
from streamiforest import Detector
from streamiforest.errors import SettingsError, SnapshotError
from streamiforest.service import alert_store, maintenance
from tests.notifications.receivers import TIMEOUT_SECONDS, WebhookReceiver, wait_until
from tests.service.harness import (
    FLAGS,
    SETTINGS,
    compute_expected_verdicts,
    convert_verdicts,
    generate_payments,
    run_in_thread,
    run_process,
)

pytestmark = pytest.mark.slow


def list_alert_ids(client):
    return [alert["event_id"] for alert in client.get_json("/v1/alerts", limit=1000)["alerts"]][
        ::-1
    ]


def create_crashed_directory(tmp_path, events):
    """Copy the directory of a running service, which has logged `events` in three records."""
    with run_in_thread(state_directory=tmp_path / "running") as client:
        for batch in events[:100], events[100:300], events[300:]:
            client.post_events(batch)
        client.get_json("/v1/alerts")
        return shutil.copytree(tmp_path / "running", tmp_path / "crashed")


def test_acknowledged_inputs_survive_sigkill(tmp_path):
    events, detector = generate_payments(900), Detector(**SETTINGS)
    arguments = (*FLAGS, "--alert-rate", "0.02", "--state-directory", tmp_path / "state")
    detector.alert_rate = 0.02
    expected = detector.process_many(events[:600])
    detector.alert_rate = 0.005
    detector.learn_label("pay-299", True)
    expected = convert_verdicts(expected + detector.process_many(events[600:]))
    with run_process(*arguments) as client:
        client.post_events(events[:600])
        client.patch("/v1/settings", json={"alert_rate": 0.005}).raise_for_status()
        client.post("/v1/labels", json={"event_id": "pay-299", "is_anomaly": True})
        client.post_events(events[600:700])
        paths = (tmp_path / "state", *(tmp_path / "state").iterdir())
        assert {path.stat().st_mode & 0o077 for path in paths} == {0}
    with run_process(*arguments) as client:
        assert client.get_json("/v1/status")["event_count"] == 700
        assert client.post_events(events) == expected
        flagged_ids = [e["id"] for e, v in zip(events, expected, strict=True) if v["is_anomaly"]]
        assert list_alert_ids(client) == flagged_ids
        assert client.get_json("/v1/alerts", label="true")["alerts"][0]["event_id"] == "pay-299"
        client.process.send_signal(signal.SIGTERM)
        assert client.process.wait(TIMEOUT_SECONDS) == 0
    assert Detector.load(tmp_path / "state" / "checkpoint.state").n_events == 900


def test_kills_under_concurrent_clients_lose_nothing(tmp_path):
    assert run_kill_check(tmp_path, kill_count=2, client_count=3).acknowledged_count > 0


def test_full_disk_gives_errors_and_loses_nothing(tmp_path):
    events = generate_payments(800)
    expected = compute_expected_verdicts(events)
    with run_process(*FLAGS, "--state-directory", tmp_path) as client:
        verdicts = client.post_events(events[:400])
        # The file size limit fails writes as a full disk does, here in the middle of a record.
        size_limit = next(tmp_path.glob("*.log")).stat().st_size + 1000
        resource.prlimit(
            client.process.pid, resource.RLIMIT_FSIZE, (size_limit, resource.RLIM_INFINITY)
        )
        response = client.post("/v1/events", json=events[400:])
        assert response.status_code == client.get("/health").status_code == 503
        assert "cannot write to the state directory" in response.json()["error"]
        assert client.get_json("/v1/status")["event_count"] == 400
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        wait_until(lambda: client.get("/health").is_success)
        verdicts += client.post_events(events[400:600])
    with run_in_thread(state_directory=tmp_path) as client:
        assert verdicts + client.post_events(events[600:]) == expected
        assert len(list_alert_ids(client)) == sum(verdict["is_anomaly"] for verdict in expected)


def test_checkpoints_replace_the_log_and_retention_bounds_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(maintenance, "CHECKPOINT_LOG_BYTES", 1000)
    events = generate_payments(1000)
    with run_in_thread(state_directory=tmp_path, max_alerts=3) as client:
        verdicts = client.post_events(events)
        wait_until(lambda: client.service.runner.checkpoint_sequence)
        assert Detector.load(tmp_path / "checkpoint.state").n_events == 1000
        assert [path.stat().st_size for path in tmp_path.glob("*.log")] == [0]
        flagged_ids = [e["id"] for e, v in zip(events, verdicts, strict=True) if v["is_anomaly"]]
        assert list_alert_ids(client) == flagged_ids[-3:]
        assert len(client.get_json("/v1/incidents")["incidents"]) <= 3
        monkeypatch.setattr(alert_store, "MAX_DATABASE_BYTES", 0)
        client.post("/v1/labels", json={"event_id": "pay-1", "is_anomaly": False})
        assert list_alert_ids(client) == flagged_ids[-2:]


def test_incomplete_last_record_is_discarded(tmp_path):
    events = generate_payments(500)
    directory = create_crashed_directory(tmp_path, events[:400])
    for path in directory.glob("alerts.*"):
        path.unlink()
    (path,) = directory.glob("*.log")
    path.write_bytes(path.read_bytes()[:-10])
    with run_in_thread(state_directory=directory) as client:
        assert client.get_json("/v1/status")["event_count"] == 300
        assert client.post_events(events) == compute_expected_verdicts(events)


def test_store_ahead_of_the_log_keeps_its_alerts(tmp_path):
    directory = create_crashed_directory(tmp_path, generate_payments(400))
    (path,) = directory.glob("*.log")
    path.write_bytes(path.read_bytes()[:-10])
    with run_in_thread(state_directory=directory) as client:
        client.post_events(generate_payments(100, 400))
        assert {"pay-299", "pay-399", "pay-499"} <= set(list_alert_ids(client))


@pytest.mark.parametrize("offset", [2, 500])
def test_damaged_log_is_refused_and_left_unchanged(tmp_path, offset):
    directory = create_crashed_directory(tmp_path, generate_payments(400))
    (path,) = directory.glob("*.log")
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)
    with pytest.raises(SnapshotError, match="damaged"), run_in_thread(state_directory=directory):
        pass
    assert path.read_bytes() == data


def test_state_directory_is_locked_and_keeps_its_model_settings(tmp_path):
    with (
        run_in_thread(state_directory=tmp_path),
        pytest.raises(SettingsError, match="in use"),
        run_in_thread(state_directory=tmp_path),
    ):
        pass
    with (
        pytest.raises(SettingsError, match="window"),
        run_in_thread({"window": 500}, state_directory=tmp_path),
    ):
        pass
    with run_in_thread({"alert_rate": 0.2}, state_directory=tmp_path) as client:
        settings = client.get_json("/v1/status")["settings"]
        assert (settings["alert_rate"], settings["entities"]) == (0.2, ["card"])


def test_initial_state_is_continued(tmp_path):
    events, detector = generate_payments(500), Detector(**SETTINGS)
    detector.process_many(events[:250])
    detector.save(tmp_path / "initial.state")
    with run_in_thread({}, initial_state=tmp_path / "initial.state") as client:
        assert client.post_events(events[250:]) == compute_expected_verdicts(events)[250:]


def generate_incident():
    """Return events that end with a page for card-1, and events that end its incident."""
    outlier = generate_payments(1, 298)[0] | {"card": "card-1", "amount": 1e6}
    quiet_events = [e | {"card": "card-1", "amount": 50} for e in generate_payments(80, 300)]
    return [*generate_payments(298), outlier], quiet_events


def list_notification_types(receiver):
    return [payload["type"] for payload in receiver.payloads if "card-1" in payload["title"]]


def test_queued_page_and_end_survive_sigkill(tmp_path):
    with WebhookReceiver() as receiver:
        arguments = (*FLAGS, "--state-directory", tmp_path, f"--notify=json://{receiver.address}")
        for events, kind in zip(generate_incident(), ("failure", "success"), strict=True):
            receiver.status = 503
            with run_process(*arguments) as client:
                client.post_events(events)
            receiver.status = 200
            options = {"notification_urls": [f"json://{receiver.address}"]}
            with run_in_thread(state_directory=tmp_path, **options):
                wait_until(lambda kind=kind: kind in list_notification_types(receiver))
        assert list_notification_types(receiver) == ["failure", "success"]


def test_incident_that_ends_without_notify_is_resolved_later(tmp_path):
    opening_events, quiet_events = generate_incident()
    with WebhookReceiver() as receiver:
        urls = [f"json://{receiver.address}"]
        for events, notification_urls in (opening_events, urls), (quiet_events, []), ([], urls):
            with run_in_thread(
                state_directory=tmp_path, notification_urls=notification_urls
            ) as client:
                client.post_events(events)
                wait_until(lambda: list_notification_types(receiver))
        wait_until(lambda: list_notification_types(receiver) == ["failure", "success"])
