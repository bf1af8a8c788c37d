"""Restoring a partition from its snapshot, and cold starts, on the fake cluster."""

import base64
import gzip
import itertools
import json
from pathlib import Path

import pytest

from scripts.broker import find_free_port
from streamiforest import Detector
from streamiforest.kafka import checkpoint_manager
from streamiforest.kafka.clients.protocols import Commit, Partition
from tests.kafka.cluster import (
    compute_scores,
    create_detector,
    generate_payments,
    list_source_offsets,
    run_in_thread,
    wait_until,
)
from tests.kafka.worker_processes import fetch_metrics, fetch_page

START_AT_LATEST = {"auto.offset.reset": "latest"}


@pytest.fixture
def history(fake):
    """600 payments that have been scored and saved, and 300 more in the input."""
    events = generate_payments(900)
    fake.send_events(events[:600])
    fake.run_until_caught_up()
    fake.send_events(events[600:])
    return events


def test_worker_resumes_from_a_format_1_state_topic(fake, caplog):
    path = Path(__file__).parent / "fixtures" / "state_v1.json.gz"
    fixture = json.loads(gzip.decompress(path.read_bytes()))
    events, offset = fixture["events"], fixture["offset"]
    fake.input, fake.group, fake.state = "payments", "fraud", "fraud.streamiforest-state"
    fake.create_topic(fake.input)
    fake.create_topic(fake.state, 1, {"cleanup.policy": "compact"})
    for key, value in fixture["state"]:
        fake.send_record(value and base64.b64decode(value), key.encode(), topic=fake.state)
    fake.compact_topic(fake.state)
    saved = Detector.from_bytes(b"".join(record.value for record in fake.read_topic(fake.state)))
    assert saved.n_events == offset
    # Only the snapshot knows the earlier events, and the commit is 20 records past it.
    fake.send_events(events[:550])
    fake.delete_records_before(offset)
    fake.reset_offset(offset + 20)
    fake.run_until_caught_up(Detector(**fixture["settings"]))
    fake.send_events(events[550:])
    fake.run_until_caught_up(Detector(**fixture["settings"]))
    assert fake.read_scores() == compute_scores(events[offset:], saved)[20:]
    assert min(fake.read_scores()) > 0
    assert "cold start" not in caplog.text


@pytest.mark.slow
def test_crash_at_every_write_loses_nothing(fake, exactly_once, caplog):
    """Each run gets one write further than the last, so snapshots are also torn at every chunk."""
    fake.create_topic(fake.state, 1, {"cleanup.policy": "compact", "max.message.bytes": "100000"})
    options = {"exactly_once": exactly_once, "properties": {"max.poll.records": 100}}
    for write_limit in itertools.count():
        fake.send_events(generate_payments(60, seed=write_limit))
        writes = itertools.count()
        has_crashed = fake.run_until_crash(lambda _: next(writes) == write_limit, **options)  # noqa: B023
        if not has_crashed:
            break
    assert write_limit > 6
    fake.assert_matches_reference_run(exactly_once)
    assert "cold start" not in caplog.text


def test_only_the_last_snapshot_is_kept(fake, history):
    fake.run_until_caught_up()
    fake.compact_topic(fake.state)
    keys = [json.loads(record.key) for record in fake.read_topic(fake.state)]
    assert {key["offset"] for key in keys} == {900}
    assert len(keys) == keys[0]["chunks"]


def test_retention_of_records_in_the_snapshot_has_no_effect(fake, history, caplog):
    fake.delete_records_before(600)
    fake.run_until_caught_up()
    assert fake.read_scores() == compute_scores(history)
    assert "cold start" not in caplog.text


def test_retention_of_unread_records_is_reported(fake, history, caplog):
    fake.delete_records_before(700)
    fake.run_until_caught_up()
    assert fake.read_scores() == compute_scores(history[:600] + history[700:])
    assert "retention removed offsets 600 to 699 before they were read" in caplog.text
    assert "cold start" in caplog.text


def test_compacted_input_keeps_its_model_and_reports_the_records_lost(fake, caplog):
    fake.configs[fake.input]["cleanup.policy"] = "compact"
    events = generate_payments(1600)
    fake.send_events(events[:1500], key_field="card")
    fake.run_without_final_snapshot()
    fake.compact_topic(fake.input)
    fake.send_events(events[1500:], key_field="card")
    fake.run_until_caught_up()
    outputs = fake.read_topic(fake.scored)
    assert list_source_offsets(outputs) == list(range(1600))
    assert not any(record.get_header("warming_up") for record in outputs[1500:])
    assert "cold start at offset 1500, as compaction has removed" in caplog.text


def test_changed_model_setting_warms_up_on_earlier_records(fake, history, caplog, monkeypatch):
    monkeypatch.setattr(checkpoint_manager, "WARMUP_RECORDS", 400)
    fake.run_until_caught_up(create_detector(window=150))
    expected = compute_scores(history[200:], create_detector(window=150))
    assert fake.read_scores()[600:] == expected[400:]
    assert "cold start at offset 600, as these changed: `window`" in caplog.text


def test_rewound_group_gives_the_same_scores_again(fake, history, caplog):
    fake.reset_offset(400)
    fake.run_until_caught_up()
    assert fake.read_scores()[600:] == compute_scores(history)[400:]
    assert "cold start at offset 400" in caplog.text


def test_damaged_snapshot_is_a_cold_start(fake, history, caplog):
    fake.compact_topic(fake.state)
    chunk = fake.read_topic(fake.state)[-1]
    fake.send_record(chunk.value[::-1], chunk.key, topic=fake.state)
    fake.send_record(b"another program's", b"\xff key", topic=fake.state)
    fake.run_until_caught_up()
    assert fake.read_scores() == compute_scores(history)
    assert "cold start at offset 600" in caplog.text


def test_commit_past_the_end_reads_from_the_start(fake):
    fake.send_events(generate_payments(200))
    fake.reset_offset(5000)
    fake.run_until_caught_up()
    fake.assert_matches_reference_run()


def test_new_group_starts_at_the_end_and_an_added_partition_at_its_start(fake, exactly_once):
    events, options = generate_payments(600), {"exactly_once": exactly_once}
    fake.send_events(events[:400])
    fake.run_until_caught_up(properties=START_AT_LATEST, **options)
    fake.send_events(events[400:])
    fake.add_partitions(fake.input, 2)
    for event in events[:150]:
        fake.send_record(event, partition=1)
    fake.run_until_caught_up(properties=START_AT_LATEST, **options)
    scores = {r.get_header("source"): r.get_header("score") for r in fake.read_topic(fake.scored)}
    expected = dict(enumerate(map(str, compute_scores(events))))
    assert scores == {f"{fake.input}:0:{n}": expected[n] for n in range(400, 600)} | {
        f"{fake.input}:1:{n}": expected[n] for n in range(150)
    }


def test_members_of_a_new_group_wait_for_the_owner_of_the_first_partition(fake):
    fake.add_partitions(fake.input, 2)
    fake.send_events(generate_payments(100))
    fake.select_assignment = lambda partitions: partitions[1:]
    worker = fake.create_worker(properties=START_AT_LATEST)
    with run_in_thread(worker):
        wait_until(lambda: len(fake.poll_counts) > 3, "several polls")
        assert fake.commits == {}
        fake.commits |= {Partition(fake.input, number): Commit(40) for number in range(2)}
        wait_until(lambda: worker.totals["events"], "the records after the commit")
    assert list_source_offsets(fake.read_topic(fake.scored)) == list(range(40, 50))


def test_every_partition_starts_from_the_initial_state(fake, tmp_path):
    detector, path = create_detector(), tmp_path / "backtest.state"
    detector.process_many(generate_payments(300, seed=9))
    detector.save(path)
    fake.add_partitions(fake.input, 2)
    for seed, options in enumerate(({"initial_state": path}, {"detector": detector})):
        fake.send_events(generate_payments(100, seed), key_field="card")
        fake.run_until_caught_up(**options)
    fake.assert_matches_reference_run(factory=lambda: Detector.load(path))


def test_trained_template_does_not_learn_the_topics_history_again(fake, caplog):
    events, detector = generate_payments(400), create_detector()
    detector.process_many(events[:300])
    for part in (events[:300], events[300:]):
        fake.send_events(part)
        fake.run_until_caught_up(detector, properties=START_AT_LATEST)
    assert fake.read_scores() == compute_scores(events)[300:]
    assert "cold start" not in caplog.text


@pytest.mark.slow
def test_metrics_and_health(fake):
    events, port = generate_payments(500), find_free_port()
    fake.send_events([*events, b"unreadable"])
    fake.reset_offset(100)
    reference = create_detector()
    alert_count = sum(verdict.is_anomaly for verdict in reference.process_many(events))
    expected = {"events_total": 400, "alerts_total": alert_count, "dead_letters_total": 1}
    expected |= {"replayed_total": 100, "cold_starts_total:no_snapshot": 1, "budget_share": 1}
    expected |= {"threshold": reference.alert_threshold}
    with run_in_thread(fake.create_worker(metrics_port=port)):
        wait_until(lambda: fetch_metrics(port).get("lag") == 0, "no lag")
        wait_until(lambda: "threshold" in fetch_metrics(port), "the threshold")
        assert fetch_page(port, "/health") == (200, "ok\n")
        assert {name: fetch_metrics(port)[name] for name in expected} == expected
    assert fetch_page(port, "/health")[0] is None
