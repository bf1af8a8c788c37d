"""Kills the service at random moments under concurrent clients, and checks that nothing is lost.

python -m benchmarks.service_kills [--kills 100] [--clients 8]

Each event has a unique id, and the service checkpoints every 0.3 s. At the end, every acknowledged
verdict must equal that of one `Detector` on the events in the order accepted, which the service
wrote to its log, and every acknowledged alert and label must be stored exactly once.
"""

import argparse
import contextlib
import itertools
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import msgspec

from benchmarks.service_load import create_client, start_service
from streamiforest import Detector
from streamiforest.service.event_log import EventLog, EventsRecord, LabelsRecord
from streamiforest.service.request_decoding import decode_request

SETTINGS = {"entities": ["card"], "event_id": "id"}
# Frequent checkpoints make kills hit them. Hard links keep the log segments that they delete.
LAUNCHER = """
import sys
from streamiforest.cli import main
from streamiforest.service import event_log, maintenance
maintenance.CHECKPOINT_INTERVAL_SECONDS, maintenance._SYNC_INTERVAL_SECONDS = 0, 0.3
delete_old_segments = event_log.EventLog.delete_old_segments
def archive_segments(log):
    for path in log._list_segments():
        if not (link := path.parent.parent / "archive" / path.name).exists():
            link.hardlink_to(path)
    delete_old_segments(log)
event_log.EventLog.delete_old_segments = archive_segments
sys.exit(main())
"""


class KillCheckResult(NamedTuple):
    acknowledged_count: int
    retried_count: int
    alert_count: int
    label_count: int


class Client:
    """Sends batches, repeats an unacknowledged one after the restart, and labels some alerts."""

    def __init__(self, number):
        self.verdicts, self.labels, self.retried_count = {}, {}, 0
        self._random = random.Random(number)
        self._event_ids = (f"{number}-{index}" for index in itertools.count())
        self._unacknowledged = []

    def send_batch(self, http_client):
        generator = self._random
        self.retried_count += len(self._unacknowledged)
        self._unacknowledged = events = self._unacknowledged or [
            {
                "id": event_id,
                "card": generator.randrange(50),
                "amount": generator.lognormvariate(3, 1),
            }
            for event_id in itertools.islice(self._event_ids, generator.choice((1, 1, 5, 30)))
        ]
        verdicts = http_client.post("/v1/events", json=events).raise_for_status().json()
        self._unacknowledged = []
        self.verdicts |= {event["id"]: v for event, v in zip(events, verdicts, strict=True)}
        for event, verdict in zip(events, verdicts, strict=True):
            if verdict["is_anomaly"]:
                label = {"event_id": event["id"], "is_anomaly": event["amount"] > 20}
                http_client.post("/v1/labels", json=label).raise_for_status()
                self.labels[event["id"]] = label["is_anomaly"]

    def send_until_disconnected(self, url):
        with create_client(url) as http_client, contextlib.suppress(httpx.TransportError):
            while True:
                self.send_batch(http_client)


def replay_archive(directory):
    """Return one detector's verdict for each logged event, by id."""
    detector, verdicts = Detector(**SETTINGS), {}
    with contextlib.closing(EventLog(directory, 0)) as event_log:
        for _, record in event_log.replay_records():
            if isinstance(record, LabelsRecord):
                for label in record.labels:
                    detector.learn_label(label.event_id, label.is_anomaly)
            elif isinstance(record, EventsRecord):
                events = [event for body in record.bodies for event in decode_request(body).items]
                for event in events:
                    if event["id"] not in verdicts:
                        verdicts[event["id"]] = detector.process_one(event)
    return msgspec.json.decode(msgspec.json.encode(verdicts))


def run_kill_check(directory, kill_count, client_count):
    (directory / "archive").mkdir()
    command = [sys.executable, "-c", LAUNCHER, "serve", "--port", "0", "--entity", "card"]
    command += ["--event-id", "id", "--state-directory", str(directory / "state")]
    clients, generator = [Client(number) for number in range(client_count)], random.Random(0)
    for _ in range(kill_count):
        with ThreadPoolExecutor(client_count) as executor, start_service(command) as (_, url):
            futures = [executor.submit(client.send_until_disconnected, url) for client in clients]
            time.sleep(generator.uniform(0.05, 1.0))
        for future in futures:
            future.result()

    alerts, parameters = [], {"limit": 1000}
    with start_service(command) as (process, url), create_client(url) as http_client:
        for client in clients:
            client.send_batch(http_client)
        event_count = http_client.get("/v1/status").json()["event_count"]
        while parameters.get("before", 0) is not None:
            page = http_client.get("/v1/alerts", params=parameters).json()
            alerts += page["alerts"]
            parameters["before"] = page["next_before"]
        process.terminate()
        assert process.wait() == 0

    verdicts = {key: value for client in clients for key, value in client.verdicts.items()}
    labels = {key: value for client in clients for key, value in client.labels.items()}
    assert event_count == len(verdicts), f"{event_count} learned, {len(verdicts)} acknowledged"
    assert verdicts == replay_archive(directory / "archive"), "verdicts differ from one detector's"
    flagged_ids = [key for key, verdict in verdicts.items() if verdict["is_anomaly"]]
    assert sorted(alert["event_id"] for alert in alerts) == sorted(flagged_ids)
    assert labels.items() <= {alert["event_id"]: alert["label"] for alert in alerts}.items()
    retried_count = sum(client.retried_count for client in clients)
    return KillCheckResult(len(verdicts), retried_count, len(alerts), len(labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--clients", type=int, default=8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        result = run_kill_check(Path(directory), args.kills, args.clients)
    print(
        f"{args.kills} kills, {args.clients} clients: {result.acknowledged_count:,} events "
        f"acknowledged ({result.retried_count:,} retried), {result.alert_count:,} alerts and "
        f"{result.label_count:,} labels; none lost, repeated or different"
    )


if __name__ == "__main__":
    main()
