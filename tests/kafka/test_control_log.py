"""Input other than records (settings, labels, timeouts) across crashes, on the fake cluster."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from scripts.broker import find_free_port
from streamiforest import SettingsError
from streamiforest.kafka import AlertFeed
from streamiforest.kafka.clients.protocols import Partition
from streamiforest.kafka.partitioning import TrafficEstimator
from streamiforest.runtime.processor import StreamProcessor
from streamiforest.sources import RecordBatch
from tests.kafka.cluster import (
    TIMEOUT_SECONDS,
    create_detector,
    generate_payments,
    run_in_thread,
    wait_until,
)
from tests.kafka.fake_cluster import SimulatedCrash
from tests.kafka.streams import START_TIME, generate_labelled_payments, generate_requests
from tests.kafka.worker_processes import fetch_metrics
from tests.notifications.receivers import WebhookReceiver

LABEL_SETTINGS = {"time": "ts", "event_id": "id", "entities": ["terminal"]}
INTERVAL_SETTINGS = {"time": "ts", "by": "service", "grace_period": 20}


def summarize_outputs(records):
    names = ("score", "p_value", "is_anomaly")
    return [tuple(json.loads(record.get_header(name)) for name in names) for record in records]


def summarize_verdicts(verdicts):
    return [(verdict.score, verdict.p_value, verdict.is_anomaly) for verdict in verdicts]


def run_with_crashes(fake, create_template, crash_points, **options):
    """Crash at each (kind of write, occurrence) in turn, and then run to the end."""
    for kind, occurrence in crash_points:
        writes = Counter()

        def should_crash(description, writes=writes, point=(kind, occurrence)):
            writes[description] += 1
            return (description, writes[description]) == point

        assert fake.run_until_crash(should_crash, create_template(), **options), (kind, occurrence)
    fake.run_until_caught_up(create_template(), **options)


@pytest.mark.parametrize(
    "changes", [{"alert_rate": 0.2}, {"threshold": 0.5}, {"suppress": ["amount > 100.0"]}]
)
def test_decision_setting_changes_at_the_commit_and_in_each_replay(fake, changes, caplog):
    events, reference = generate_payments(900), create_detector()
    expected = reference.process_many(events[:300])
    reference.update_settings(**changes)
    expected += reference.process_many(events[300:600])
    reference.update_settings(alert_rate=0.05, suppress=())
    expected += reference.process_many(events[600:])
    for index, settings in enumerate(({}, changes, {"alert_rate": 0.05})):
        fake.send_events(events[300 * index : 300 * (index + 1)])
        fake.run_without_final_snapshot(create_detector(**settings))
    outputs = fake.read_topic(fake.scored)
    assert summarize_outputs(outputs) == summarize_verdicts(expected)
    assert [r.get_header("incident") for r in outputs] == [
        verdict.incident and str(verdict.incident) for verdict in expected
    ]
    assert "cold start" not in caplog.text


def test_rate_per_day_turns_on_record_time_and_keeps_the_model(fake, caplog):
    events, reference = generate_payments(900), create_detector(entities=["card"])
    times, expected = [START_TIME + 600 * index for index in range(900)], []
    for start, alert_rate in ((0, 0.01), (300, "20/d"), (600, 0.01)):
        part = slice(start, start + 300)
        if start == 300:  # The new rate applies once an event has had a time.
            expected += reference.process_many(events[300:301], times[300:301])
            reference.alert_rate = alert_rate
            expected += reference.process_many(events[301:600], times[301:600])
        else:
            reference.alert_rate = alert_rate
            expected += reference.process_many(events[part])
        for event, seconds in zip(events[part], times[part], strict=True):
            fake.send_record(event, timestamp=seconds * 1000)
        fake.run_without_final_snapshot(create_detector(entities=["card"], alert_rate=alert_rate))
    assert summarize_outputs(fake.read_topic(fake.scored)) == summarize_verdicts(expected)
    assert "cold start" not in caplog.text


def test_decision_setting_of_intervals_is_logged_once(fake, caplog):
    events = generate_requests(120)
    for part, alert_rate in ((events[:400], 0.01), (events[400:], 0.1), ([], 0.1)):
        fake.send_events(part)
        template = create_detector(alert_rate=alert_rate, **INTERVAL_SETTINGS)
        with caplog.at_level("INFO", "streamiforest"):
            fake.run_until_caught_up(template, interval="10s")
    assert caplog.text.count("from offset 400, `alert_rate` is 0.1") == 1
    assert caplog.text.count("from offset") == 1
    assert "cold start" not in caplog.text


def test_assigning_a_decision_setting_reaches_a_running_worker(fake):
    events, template, reference = generate_payments(600), create_detector(), create_detector()
    worker = fake.create_worker(template)
    with run_in_thread(worker):
        fake.send_events(events[:300])
        wait_until(lambda: worker.totals["events"] == 300, "the first events")
        template.alert_rate = 0.3
        fake.send_events(events[300:])
        wait_until(lambda: worker.totals["events"] == 600, "the other events")
    expected = reference.process_many(events[:300])
    reference.alert_rate = 0.3
    expected += reference.process_many(events[300:])
    assert summarize_outputs(fake.read_topic(fake.scored)) == summarize_verdicts(expected)


def test_missing_control_log_is_reported(fake, caplog):
    for seed, alert_rate in enumerate((0.01, 0.2)):
        fake.send_events(generate_payments(200, seed))
        fake.run_without_final_snapshot(create_detector(alert_rate=alert_rate))
    log = fake.logs[Partition(fake.state, 0)]
    log.records = [record for record in log.records if b"is_segment" not in record.key]
    fake.run_until_caught_up(create_detector(alert_rate=0.2))
    assert "cold start at offset 400, as a part of the control log is missing" in caplog.text


@pytest.mark.slow
def test_alert_budget_is_shared_in_proportion_to_traffic(fake):
    fake.add_partitions(fake.input, 4)
    for index, event in enumerate(generate_payments(16_000)):  # Eight days; partition 3 is empty.
        partition = (0, 0, 0, 0, 0, 1, 1, 2)[index % 8]
        fake.send_record(event | {"ts": START_TIME + index * 43.2}, partition=partition)
    fake.run_until_caught_up(create_detector(time="ts", alert_rate="40/d"), anomalies="alerts")
    alerts = [r for r in fake.read_topic("alerts") if json.loads(r.value)["ts"] > START_TIME + 2e5]
    expected_count = 40 * (8 - 2e5 / 86_400)
    assert 0.7 * expected_count < len(alerts) < 1.3 * expected_count
    counts = Counter(record.partition for record in alerts)
    assert counts[0] > 1.5 * counts[1] > 1.5 * counts[2] > 0


def test_budget_shares_follow_a_shift_in_traffic():
    first, second, estimator = Partition("t", 0), Partition("t", 1), TrafficEstimator()
    shares = estimator.estimate_shares({first: range(10**6), second: range(0)})
    assert shares[first] > 0.99
    shares = estimator.estimate_shares({first: range(10**6 + 5000), second: range(15_000)})
    assert shares == pytest.approx({first: 0.25, second: 0.75}, abs=0.01)


def send_labelled_stream(fake, events, labels, delay):
    """Send each 50 labels `delay` events late, and return the verdicts of a direct run."""
    fake.create_topic(fake.labels, 2)
    reference, verdicts = create_detector(**LABEL_SETTINGS), []
    for start in range(0, len(events), 50):
        for index in range(max(start - delay - 50, 0), max(start - delay, 0)):
            label = {"event_id": events[index]["id"], "is_anomaly": labels[index]}
            timestamp = START_TIME * 1000 + start * 100 - 60 + index % 50
            fake.send_record(label, timestamp=timestamp, topic=fake.labels, partition=index % 2)
            reference.learn_label(**label)
        for index in range(start, start + 50):
            fake.send_record(events[index], timestamp=START_TIME * 1000 + index * 100)
        verdicts += reference.process_many(events[start : start + 50])
    return verdicts


@pytest.mark.slow
def test_labels_are_merged_by_timestamp_and_survive_crashes(fake, exactly_once, caplog):
    events, labels = generate_labelled_payments(1000)
    expected = send_labelled_stream(fake, events, labels, delay=100)
    unlabelled = create_detector(**LABEL_SETTINGS).process_many(events)
    assert summarize_verdicts(expected) != summarize_verdicts(unlabelled)
    options = {"labels": fake.labels, "exactly_once": exactly_once}
    options["properties"] = {"max.poll.records": 130}
    crash_points = [("segment", 2), ("commit", 1), ("output", 2), ("commit", 3), ("snapshot", 1)]
    run_with_crashes(fake, lambda: create_detector(**LABEL_SETTINGS), crash_points, **options)
    outputs = list(fake.read_distinct_outputs(exactly_once).values())
    assert summarize_outputs(outputs) == summarize_verdicts(expected)
    assert "cold start" not in caplog.text


@pytest.mark.slow
def test_label_that_arrives_after_a_crash_does_not_change_repeated_records(fake):
    events, labels = generate_labelled_payments(1000)
    fake.send_events(events[:600])
    fake.run_until_caught_up(create_detector(**LABEL_SETTINGS), labels=fake.labels)
    fake.send_events(events[600:800])

    def is_commit_after_sending(description):
        return description == "commit" and len(fake.read_topic(fake.scored)) == 800

    template = create_detector(**LABEL_SETTINGS)
    assert fake.run_until_crash(is_commit_after_sending, template, labels=fake.labels)
    reference = create_detector(**LABEL_SETTINGS)
    expected = reference.process_many(events[:800])
    for event, is_anomaly in zip(events[:600], labels, strict=False):
        label = {"event_id": event["id"], "is_anomaly": is_anomaly}
        fake.send_record(label, timestamp=1, topic=fake.labels)
        reference.learn_label(**label)
    fake.send_events(events[800:])
    fake.run_until_caught_up(template, labels=fake.labels)
    expected += reference.process_many(events[800:])
    assert expected != create_detector(**LABEL_SETTINGS).process_many(events)
    outputs = fake.read_distinct_outputs(exactly_once=False).values()
    assert summarize_outputs(outputs) == summarize_verdicts(expected)


@pytest.mark.slow
def test_labels_are_counted_and_bad_ones_are_skipped(fake, caplog):
    events, port = generate_labelled_payments(200)[0], find_free_port()
    fake.send_events(events)
    options = {"labels": fake.labels, "metrics_port": port}
    worker = fake.create_worker(create_detector(**LABEL_SETTINGS), **options)
    with run_in_thread(worker), AlertFeed("unused", fake.labels, bootstrap_servers="a:1") as feed:
        wait_until(lambda: worker.totals["events"] == 200, "the events")
        fake.send_events([b"{broken", {"event_id": "tx-1"}, None], fake.labels)
        feed.send_labels([("tx-150", True), ("tx-151", False), ("tx-150", None), ("none", True)])
        wait_until(lambda: fetch_metrics(port).get("labels_total:unknown"), "the labels")
        counts = [
            fetch_metrics(port)[f"labels_total:{n}"] for n in ("applied", "unknown", "invalid")
        ]
    assert counts == [3, 1, 2]
    assert f"skipped the label at {fake.labels}:0:0" in caplog.text


def test_labels_need_an_event_id(fake):
    with pytest.raises(SettingsError, match="`labels` needs `event_id`"):
        fake.create_worker(labels=fake.labels)


def create_interval_processor(interval):
    return StreamProcessor.from_detector(create_detector(**INTERVAL_SETTINGS), interval)


@pytest.mark.slow
def test_crashes_lose_no_interval(fake, exactly_once):
    events = generate_requests(400)
    fake.send_events([*events[:1000], b"unreadable", None, *events[1000:]])
    options = {"interval": "10s", "exactly_once": exactly_once}
    options["properties"] = {"max.poll.records": 200}
    crash_points = [("snapshot", 1), ("output", 4), ("commit", 3), ("output", 7), ("snapshot", 1)]
    run_with_crashes(fake, lambda: create_detector(**INTERVAL_SETTINGS), crash_points, **options)
    batch = RecordBatch(events, range(len(events)))
    expected = create_interval_processor("10s").process_batch(batch)
    outputs = list(fake.read_distinct_outputs(exactly_once).values())
    assert len(outputs) > 70
    assert [json.loads(record.value) for record in outputs] == expected.records.events
    assert summarize_outputs(outputs) == summarize_verdicts(expected.verdicts)
    assert {record.key for record in outputs} == {b"api", b"cart"}
    assert {record.value for record in fake.read_topic(fake.dead_letter)} == {b"unreadable"}


@pytest.mark.slow
@pytest.mark.parametrize("crash_point", ["output", "commit", "later"])
def test_intervals_closed_by_the_idle_timeout_are_replayed(fake, crash_point, exactly_once):
    """After the timeout, events arrive that belong to the intervals which it closed."""
    events = generate_requests(40, rate=40)
    early = [event for event in events if event["ts"] < START_TIME + 30.5]
    fake.send_events(early)
    options = {"interval": "1s", "exactly_once": exactly_once}
    fake.run_until_caught_up(create_detector(**INTERVAL_SETTINGS), **options)
    writes = []

    def crash_at_timeout(description):
        writes.append(description)
        has_sent = "segment" in writes and "output" in writes[writes.index("segment") :]
        is_due = {"output": has_sent and writes.count("output") == 2, "commit": has_sent}
        if (is_due.get(crash_point) and description == crash_point) or writes.count("segment") == 4:
            raise SimulatedCrash

    fake.on_write = crash_at_timeout
    with pytest.raises(SimulatedCrash):
        fake.create_worker(create_detector(**INTERVAL_SETTINGS), **options).run()
    fake.on_write = lambda _: None
    fake.send_events(events[len(early) :])
    fake.run_until_caught_up(create_detector(**INTERVAL_SETTINGS), **options)

    outputs = list(fake.read_distinct_outputs(exactly_once).values())
    output_events = [json.loads(record.value) for record in outputs]
    for idle_seconds in range(TIMEOUT_SECONDS):  # The watermark depends on the wall clock.
        processor, verdicts, interval_events = create_interval_processor("1s"), [], []
        for processed in (
            processor.process_batch(RecordBatch(early, range(len(early)))),
            processor.close_intervals(START_TIME + 30.5 + idle_seconds),
            processor.process_batch(RecordBatch(events[len(early) :], range(len(events)))),
        ):
            verdicts += processed.verdicts
            interval_events += processed.records.events
        # On a slow machine the last run can time out too, and close further intervals.
        if interval_events == output_events[: len(interval_events)]:
            break
    else:
        pytest.fail("no watermark gives the delivered intervals")
    assert summarize_outputs(outputs[: len(verdicts)]) == summarize_verdicts(verdicts)
    assert idle_seconds > 0 or crash_point != "later"


def test_intervals_use_record_timestamps_and_report_late_records(fake, caplog):
    for seconds in (*range(400), 0):
        fake.send_record({"size": seconds % 7}, timestamp=(START_TIME + seconds) * 1000)
    fake.run_until_caught_up(interval="1m")
    outputs = fake.read_topic(fake.scored)
    assert [json.loads(record.value)["count"] for record in outputs] == [60] * 6
    assert [record.get_header("source") for record in outputs] == [
        f"{fake.input}:0:{START_TIME + 60 * minute}:[]" for minute in range(6)
    ]
    assert "whose interval had closed (1 so far)" in caplog.text


def test_initial_state_with_intervals_keeps_its_detector(fake, tmp_path):
    processor, path = create_interval_processor("10s"), tmp_path / "backtest.state"
    history = generate_requests(300)
    processor.process_batch(RecordBatch(history, range(len(history))))
    path.write_bytes(processor.export_state())
    live = [e | {"ts": e["ts"] + 900} for e in generate_requests(100) if e["service"] == "api"]
    fake.send_events(live)
    fake.run_until_caught_up(initial_state=path)
    outputs = fake.read_topic(fake.scored)
    assert {record.key for record in outputs} == {b"api"}
    assert json.loads(outputs[0].value)["ts"] >= START_TIME + 900
    assert not any(record.get_header("warming_up") for record in outputs)


@pytest.fixture
def receiver():
    """A webhook on loopback, which keeps the bodies that it gets."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_page_is_sent_after_the_commit_and_not_again_in_a_replay(fake, receiver):
    events = [event for event in generate_payments(3000) if event["amount"] < 100]
    fake.send_events([*events[:500], events[0] | {"amount": 1e12}, *events[500:502]])
    options = {"notify": f"json://127.0.0.1:{receiver.server_port}/", "incidents": "pages"}
    options["properties"] = {"max.poll.records": 100}

    def is_commit_of_the_page(description):
        return description == "commit" and fake.read_topic("pages")

    assert fake.run_until_crash(is_commit_of_the_page, **options)
    assert receiver.bodies == []
    fake.run_without_final_snapshot(**options)
    (key,) = {record.get_header("incident_key") for record in fake.read_topic("pages")}
    (page,) = receiver.bodies
    assert key in page
    fake.run_until_caught_up(**options)
    assert receiver.bodies == [page]
    fake.send_events(events[502:])
    fake.run_until_caught_up(**options)
    _, end = [body for body in receiver.bodies if key in body]
    assert "recovered" in end.lower()


@pytest.mark.slow
@pytest.mark.parametrize("crash_point", ["after the commit", "at exit", "none"])
def test_undelivered_page_and_end_are_sent_by_a_successor(fake, monkeypatch, crash_point):
    monkeypatch.setattr("streamiforest.kafka.worker._FLUSH_SECONDS", 0)
    events = [event for event in generate_payments(3000) if event["amount"] < 100]
    fake.send_events([*events[:500], events[0] | {"amount": 1e12}, *events[500:]])

    def is_crash_point(description):
        if crash_point == "none" or not fake.get_committed_offsets():
            return False
        return description == ("snapshot" if crash_point == "at exit" else "outbox")

    with WebhookReceiver() as failing, WebhookReceiver() as receiver:
        failing.status = 500
        options = {"notify": f"json://{failing.address}/", "incidents": "pages"}
        assert fake.run_until_crash(is_crash_point, **options) == (crash_point != "none")
        monkeypatch.setattr("streamiforest.kafka.worker._FLUSH_SECONDS", TIMEOUT_SECONDS)
        for _ in range(2):  # The second successor has nothing to send.
            fake.run_until_caught_up(notify=f"json://{receiver.address}/", incidents="pages")
    (key,) = {record.get_header("incident_key") for record in fake.read_topic("pages")}
    assert [(p["type"], key in p["title"]) for p in receiver.payloads] == [
        ("failure", True),
        ("success", True),
    ]


@pytest.mark.parametrize("envelope", [False, True])
def test_alert_feed_returns_each_alert_once(fake, envelope):
    events = generate_payments(2500)
    fake.send_events([*events, None])
    fake.run_until_caught_up(envelope=envelope)
    with AlertFeed(fake.scored, bootstrap_servers="a:1") as feed:
        first, offsets = feed.poll_alerts({})
        second, offsets = feed.poll_alerts(offsets)
        assert feed.poll_alerts(offsets) == ([], {0: 2501})
    verdicts = create_detector().process_many(events)
    expected = [(n, events[n], v) for n, v in enumerate(verdicts) if v.is_anomaly]
    assert [(alert.offset, alert.event, alert.verdict) for alert in first + second] == expected
    assert first[0].incident_key == fake.read_topic(fake.scored)[first[0].offset].get_header(
        "incident_key"
    )


@pytest.mark.parametrize("is_backtest", [True, False], ids=["backtest", "warmup"])
def test_restart_notifies_no_one_of_an_incident_from_history(fake, receiver, is_backtest):
    events = generate_payments(500)
    history, template = [*events[:400], events[400] | {"amount": 1e9}], create_detector()
    assert create_detector().process_many(history)[-1].severity > 0
    if is_backtest:
        template.process_many(history)
    else:  # The changed seed causes a cold start.
        fake.send_events(history)
        fake.run_until_caught_up(create_detector(seed=99))
    for part in (events[401:403], events[403:]):
        fake.send_events(part)
        fake.run_until_caught_up(template, notify=f"json://127.0.0.1:{receiver.server_port}")
    assert receiver.bodies == []


@pytest.mark.filterwarnings("ignore::streamiforest.errors.FieldWarning")
def test_label_of_a_backtest_is_neither_missed_nor_a_changed_setting(fake, tmp_path, caplog):
    events, path = generate_payments(900), tmp_path / "backtest.state"
    processor = StreamProcessor(create_detector(ignore=["fraud"]))
    processor.label_field = "fraud"
    processor.detector.process_many(events[:300])
    path.write_bytes(processor.export_state())
    fake.send_events(events[300:600])
    fake.run_until_caught_up(initial_state=path)
    fake.send_events(events[600:])
    fake.run_until_caught_up(create_detector())
    expected = processor.detector.process_many(events[300:])
    assert summarize_outputs(fake.read_topic(fake.scored)) == summarize_verdicts(expected)
    assert "fraud" not in caplog.text
