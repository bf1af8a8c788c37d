"""Records and offsets as a real broker and each real client handle them."""

import json
import random
import time

import kafka
import pytest
from confluent_kafka.admin import NewPartitions

from streamiforest import Detector
from streamiforest.kafka import AlertFeed
from streamiforest.kafka.checkpoint_manager import CheckpointManager
from tests.kafka.cluster import (
    TIMEOUT_SECONDS,
    create_detector,
    generate_payments,
    list_source_offsets,
    run_in_thread,
    wait_until,
)
from tests.kafka.streams import generate_labelled_payments


def test_every_compression_codec_with_polls_that_split_batches(cluster, client):
    cluster.create_topic(cluster.input)
    for seed, codec in enumerate(("none", "gzip", "snappy", "lz4", "zstd")):
        cluster.send_events(generate_payments(100, seed), config={"compression.type": codec})
    properties = {"compression.type": "zstd", "max.poll.records": 37}
    cluster.run_until_caught_up(client=client, properties=properties)
    cluster.assert_matches_reference_run()


def test_replay_starts_inside_a_batch_with_the_brokers_timestamps(cluster, client):
    cluster.create_topic(cluster.input, 1, {"message.timestamp.type": "LogAppendTime"})
    cluster.send_events(generate_payments(300), config={"linger.ms": 1000})
    cluster.delete_records_before(123)
    cluster.run_until_caught_up(client=client)
    assert list_source_offsets(cluster.read_topic(cluster.scored)) == list(range(123, 300))
    cluster.assert_matches_reference_run()


def test_tombstones_and_null_headers_pass_unchanged(cluster, client, exactly_once):
    cluster.create_topic(cluster.input)
    producer = cluster.create_producer()
    headers = [("trace", None), ("twice", b"1"), ("twice", b""), ("ünï", b"\xff")]
    producer.produce(cluster.input, b'{"x": NaN, "y": Infinity}', b"", headers=headers)
    producer.produce(cluster.input, None, b"deleted", timestamp=int(time.time() * 1000) - 5000)
    producer.produce(cluster.input, None, None, headers=headers)
    producer.flush()
    with run_in_thread(worker := cluster.create_worker(client=client, exactly_once=exactly_once)):
        wait_until(lambda: cluster.get_committed_offsets() == {0: 3}, "the commit")
    outputs = cluster.read_topic(cluster.scored)
    for sent, output in zip(cluster.read_topic(cluster.input), outputs, strict=True):
        assert (output.key, output.value, output.timestamp) == (
            sent.key,
            sent.value,
            sent.timestamp,
        )
        assert output.headers[: len(sent.headers)] == sent.headers
    assert [record.get_header("score") for record in outputs] == ["0.0", None, None]
    assert worker.totals["events"] == 1


def test_timestamp_zero_and_a_header_name_that_is_not_utf8(cluster, client):
    class Latin1Text(str):
        def encode(self, *_):
            return super().encode("latin-1")

    cluster.create_topic(cluster.input, 1, {"retention.ms": "-1"})
    with kafka.KafkaProducer(bootstrap_servers=cluster.address) as producer:
        for _ in range(100):  # Specialized bytecode treats confluent's pending error differently.
            producer.send(cluster.input, b'{"n": 0}', headers=[(Latin1Text("é"), b"1")])
        producer.send(cluster.input, b'{"n": 1}', headers=[("é", b"2")], timestamp_ms=0)
    cluster.run_until_caught_up(client=client)
    *_, invalid, valid = cluster.read_topic(cluster.scored)
    assert invalid.value == b'{"n": 0}'
    assert invalid.headers[0][0] == ("streamiforest.error" if client == "confluent" else "\ufffd")
    assert valid.headers[0] == ("é", b"2")
    assert valid.timestamp == (1 if client == "confluent" else 0)


def test_largest_records_that_the_input_accepts_are_forwarded(cluster, client, exactly_once):
    cluster.create_topic(cluster.input)
    cluster.send_events([{"n": 0, "note": "x" * 1_048_400}, b"?" * 1_048_450])
    options = {"client": client, "exactly_once": exactly_once}
    cluster.run_until_caught_up(**options)
    compressible = [{"n": 1, "note": "y" * 3_000_000}, b"!" * 3_000_000, {"n": 2}]
    cluster.send_events(compressible, config={"compression.type": "gzip"})
    cluster.run_until_caught_up(**options)
    values = [record.value for record in cluster.read_topic(cluster.input)]
    assert [r.value for r in cluster.read_topic(cluster.scored)] == [values[i] for i in (0, 2, 4)]
    assert [r.value for r in cluster.read_topic(cluster.dead_letter)] == [values[1], values[3]]


def test_record_that_the_broker_rejects_is_isolated(cluster, client, exactly_once):
    cluster.create_topic(cluster.input)
    cluster.send_events([{"n": 0}])
    worker = cluster.create_worker(client=client, exactly_once=exactly_once)
    with run_in_thread(worker):
        wait_until(lambda: worker.totals["events"], "the first record")
        cluster.set_topic_setting(cluster.scored, "max.message.bytes", "5000")
        cluster.send_events([{"n": 1}, {"n": 2}, {"note": "x" * 9000}, {"n": 4}])
        wait_until(lambda: cluster.get_committed_offsets() == {0: 5}, "the last commit")
    assert list_source_offsets(cluster.read_distinct_outputs(exactly_once).values()) == [0, 1, 2, 4]
    assert list_source_offsets(cluster.read_topic(cluster.dead_letter)) == [3]


def test_snapshot_over_10_mb_under_default_limits(cluster, client, caplog):
    rng, detector = random.Random(0), Detector(series=False)
    detector.process_many([{f"f{i}": rng.random() for i in range(200)} for _ in range(8200)])
    assert len(detector.to_bytes()) > 10 * 2**20
    cluster.create_topic(cluster.input)
    for _ in range(2):
        cluster.send_events({f"f{i}": rng.random() for i in range(200)} for _ in range(20))
        with caplog.at_level("INFO", "streamiforest"):
            cluster.run_until_caught_up(detector, client=client)
    assert "restored at offset 20, 0 to replay" in caplog.text
    cluster.assert_matches_reference_run(factory=lambda: detector)


def test_input_in_committed_and_aborted_transactions(cluster, client, exactly_once, caplog):
    cluster.create_topic(cluster.input, 2)
    producer = cluster.create_producer({"transactional.id": cluster.name})
    producer.init_transactions()
    for outcomes in ((True, False, True, False), (False, True, True)):
        for is_committed in outcomes:
            producer.begin_transaction()
            seed = sum(cluster.get_end_offsets(cluster.input).values())
            for event in generate_payments(200, seed):
                producer.produce(cluster.input, json.dumps(event), event["card"])
            producer.flush()
            producer.commit_transaction() if is_committed else producer.abort_transaction()
        cluster.run_until_caught_up(client=client, exactly_once=exactly_once)
    assert len(cluster.read_topic(cluster.input)) == 800
    cluster.assert_matches_reference_run()
    assert "cold start" not in caplog.text


def test_retention_that_overtakes_a_running_worker_is_reported(cluster, client, caplog):
    events = generate_payments(600)
    cluster.create_topic(cluster.input)
    cluster.send_events(events[:200], config={"batch.num.messages": 10})
    remaining = [events[200:]]

    def delete_and_decode(value):
        if remaining:
            cluster.send_events(remaining.pop(), config={"batch.num.messages": 10})
            cluster.delete_records_before(500)
        return json.loads(value)

    # Small fetches and a small queue keep the client from reading ahead.
    properties = {"max.partition.fetch.bytes": 1000}
    properties |= {"queued.min.messages": 1} if client == "confluent" else {}
    cluster.run_until_caught_up(client=client, decoder=delete_and_decode, properties=properties)
    assert "retention removed offsets" in caplog.text
    assert list_source_offsets(cluster.read_topic(cluster.scored))[-100:] == list(range(500, 600))


def test_replay_of_a_compacted_input_reports_the_records_lost(cluster, client, caplog, monkeypatch):
    config = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    cluster.create_topic(cluster.input, 1, config | {"min.compaction.lag.ms": "3600000"})
    events = generate_payments(610)
    cluster.send_events(events[:300], key_field="card")
    cluster.run_until_caught_up(client=client)
    cluster.send_events(events[300:600], key_field="card", config={"batch.num.messages": 20})
    with monkeypatch.context() as patch:  # As if it were killed before its next snapshot.
        patch.setattr(CheckpointManager, "list_unsaved", lambda *_: [])
        cluster.run_until_caught_up(client=client)
    cluster.send_events(events[600:], key_field="card")
    cluster.set_topic_setting(cluster.input, "min.compaction.lag.ms", "0")
    wait_until(lambda: len(cluster.read_topic(cluster.input)) < 100, "compaction")
    remaining_count = sum(300 <= r.offset < 600 for r in cluster.read_topic(cluster.input))
    cluster.run_until_caught_up(client=client)
    outputs = cluster.read_topic(cluster.scored)
    assert list_source_offsets(outputs) == list(range(610))
    assert outputs[-1].get_header("warming_up") is None
    assert f"compaction has removed {300 - remaining_count} of the 300 records" in caplog.text


def test_partition_added_under_a_group_that_started_at_the_end(cluster, client, exactly_once):
    options = {"client": client, "exactly_once": exactly_once}
    options["properties"] = {"auto.offset.reset": "latest"}
    cluster.create_topic(cluster.input)
    cluster.send_events(generate_payments(50))
    cluster.run_until_caught_up(**options)
    cluster.admin.create_partitions([NewPartitions(cluster.input, 2)])[cluster.input].result()
    wait_until(lambda: len(cluster.list_topics()[cluster.input].partitions) == 2, "the partition")
    cluster.send_events(generate_payments(30, seed=1), partition=1)
    cluster.run_until_caught_up(**options)
    added = [record for record in cluster.read_topic(cluster.input) if record.partition == 1]
    cluster.assert_matches_reference_run(inputs=added)


def test_rekey_through_a_real_topic(cluster, client):
    cluster.create_topic(cluster.input, 3)
    worker = cluster.create_worker(create_detector(entities=["card"]), rekey=True, client=client)
    cluster.send_events(generate_payments(300))
    with run_in_thread(worker) as future:
        wait_until(lambda: worker.totals["events"] == 300 or future.done(), "every event")
    outputs = cluster.read_topic(cluster.scored)
    assert len({(json.loads(r.value)["card"], r.partition) for r in outputs}) == 50
    assert sorted(record.get_header("source") for record in outputs) == sorted(
        record.source_position for record in cluster.read_topic(cluster.input)
    )


@pytest.mark.parametrize(("client", "exactly_once"), [("kafka-python", True), ("confluent", False)])
def test_feed_reads_alerts_and_its_labels_are_replayed_after_a_kill(
    cluster, workers, client, exactly_once
):
    events, labels = generate_labelled_payments(2400)
    settings = {"time": "ts", "event_id": "id", "entities": ["terminal"]}
    reference = create_detector(**settings)
    flags = ("--time=ts", "--event-id=id", "--entity=terminal", "--labels", cluster.labels)
    cluster.create_topic(cluster.input)
    cluster.send_events(events[:1200])
    expected = reference.process_many(events[:1200])
    victim = workers.start_worker(*flags, client=client, exactly_once=exactly_once)
    workers.wait_for_final_commit()
    connection = {"bootstrap_servers": cluster.address, "client": client, "group": cluster.group}
    with AlertFeed(cluster.scored, cluster.labels, **connection) as feed:
        alerts, _ = feed.poll_alerts({})
        assert [alert.verdict for alert in alerts] == [v for v in expected if v.is_anomaly] != []
        pairs = [(event["id"], label) for event, label in zip(events[:1200], labels, strict=False)]
        feed.send_labels(pairs)
    for pair in pairs:
        reference.learn_label(*pair)
    workers.wait_until(
        lambda: any(b"is_segment" in record.key for record in cluster.read_topic(cluster.state)),
        "the labels to be logged",
    )
    cluster.send_events(events[1200:1800])
    workers.wait_for_final_commit()
    victim.kill()
    cluster.send_events(events[1800:])
    options = {"client": client, "exactly_once": exactly_once}
    successor = workers.start_worker(*flags, "--until-caught-up", **options)
    assert successor.wait(TIMEOUT_SECONDS) == 0
    assert "restored at offset 0, 1800 to replay" in workers.read_log(successor)
    expected += reference.process_many(events[1200:])
    outputs = cluster.read_distinct_outputs(exactly_once).values()
    assert [float(r.get_header("score")) for r in outputs] == [v.score for v in expected]
    assert expected != create_detector(**settings).process_many(events)


def test_bare_incidents_flag_and_initial_state(cluster, workers, tmp_path):
    detector, path = create_detector(), tmp_path / "backtest.state"
    detector.process_many(generate_payments(500))
    detector.save(path)
    events = generate_payments(50, seed=1) + [{"amount": 1e12}] * 20
    cluster.create_topic(cluster.input)
    cluster.send_events(events)
    flags = ("--anomalies", f"{cluster.name}.alerts", "--incidents", "--until-caught-up")
    worker = workers.start_worker(*flags, "--initial-state", path, "--alert-rate=5%", settings={})
    assert worker.wait(TIMEOUT_SECONDS) == 0
    detector.alert_rate = 0.05
    pages = [n for n, verdict in enumerate(detector.process_many(events)) if verdict.severity]
    assert list_source_offsets(cluster.read_topic(flags[1])) == pages != []


@pytest.mark.parametrize("flag", ["--entity=crad", "--time=geo"])
def test_command_stops_on_a_wrong_field(cluster, workers, flag):
    cluster.create_topic(cluster.input)
    cluster.send_events(generate_payments(300))
    worker = workers.start_worker(flag)
    assert worker.wait(TIMEOUT_SECONDS) == 2
    assert f"{flag.partition('=')[0]}: " in workers.read_log(worker)
    assert cluster.get_committed_offsets() == {}
