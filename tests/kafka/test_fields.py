"""Settings that name fields: validation, partitioning keys and event time, on the fake cluster."""

import json
import random
from collections import defaultdict

import pytest

from scripts.broker import find_free_port
from streamiforest import SettingsError
from streamiforest.kafka import KafkaError
from tests.kafka.cluster import create_detector, generate_payments, run_in_thread, wait_until
from tests.kafka.worker_processes import fetch_metrics

START_TIME = 1_706_700_000

pytestmark = pytest.mark.filterwarnings("ignore::streamiforest.errors.FieldWarning")


def create_card_detector():
    return create_detector(entities=["card"])


def generate_timed_payments(count):
    return [event | {"ts": START_TIME + n} for n, event in enumerate(generate_payments(count))]


@pytest.mark.parametrize("interval", [None, "10s"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": "ts", "entities": ["crad"]}, "'crad'.*did you mean 'card'"),
        ({"time": "ts", "by": ["card", "contry"]}, "'contry'"),
        ({"time": "ts", "entities": ["geo"]}, "'geo' is an object.*'geo.country'"),
        ({"time": "tss"}, "'tss'.*did you mean 'ts'"),
        ({"time": "geo"}, "'geo' is an object"),
        ({"time": "card"}, "card: cannot read"),
    ],
)
def test_wrong_field_stops_the_worker_before_any_output(fake, settings, message, interval):
    fake.send_events(generate_timed_payments(300))
    with pytest.raises(SettingsError, match=message):
        fake.run_until_caught_up(create_detector(**settings), interval=interval)
    assert fake.read_topic(fake.scored) == fake.read_topic(fake.dead_letter) == []
    assert fake.commits == {}


def test_wrong_field_is_reported_for_a_topic_with_few_records(fake):
    fake.send_events(generate_payments(20))
    with pytest.raises(SettingsError, match="'crad'"):
        fake.run_until_caught_up(create_detector(entities=["crad"]))


def test_field_that_only_recent_events_have_is_accepted(fake):
    events = generate_payments(600)
    fake.send_events([{"amount": event["amount"]} for event in events[:400]] + events[400:])
    fake.run_until_caught_up(create_card_detector())
    fake.assert_matches_reference_run(factory=create_card_detector)


def test_one_odd_first_time_does_not_fix_the_time_format(fake):
    first, *others = generate_timed_payments(600)
    fake.send_events([first | {"ts": 20240131}, *others])
    worker = fake.run_until_caught_up(create_detector(time="ts"))
    assert worker.totals["events"] >= 599


def test_json_in_a_connect_payload_string_is_scored(fake):
    events = generate_payments(400)
    events[-1]["amount"] = 1e9
    fake.send_events({"schema": {"type": "string"}, "payload": json.dumps(e)} for e in events)
    fake.run_until_caught_up()
    reasons = json.loads(fake.read_topic(fake.scored)[-1].get_header("reasons"))
    assert reasons[0]["field"] == "payload.amount"


def test_topic_without_a_varying_scored_field_stops_the_worker(fake):
    rng = random.Random(0)
    fake.send_events({"op": "c", "blob": rng.randbytes(30).hex()} for _ in range(600))
    with pytest.raises(SettingsError, match="blob"):
        fake.run_until_caught_up()


@pytest.mark.slow
def test_role_change_is_logged_and_counted(fake, caplog):
    events, port = generate_payments(4200), find_free_port()
    for index, event in enumerate(events):
        event["delay"] = event["geo"]["country"] if index >= 500 else event["amount"] / 2
    fake.send_events(events)
    worker = fake.create_worker(metrics_port=port)
    with run_in_thread(worker):
        wait_until(lambda: worker.totals["events"] == len(events), "every event")
        assert fetch_metrics(port)["role_changes_total"] == 1
    assert "role changed for 'delay' from number to category" in caplog.text


@pytest.mark.parametrize(
    ("settings", "options"),
    [({"window": "10m"}, {}), ({"entities": ["card"]}, {"record_time": True})],
)
def test_record_timestamps_are_event_time(fake, settings, options):
    events = generate_payments(600)
    timestamps = [START_TIME * 1000 + n * n for n in range(len(events))]
    for part in (slice(400), slice(400, None)):
        fake.send_record(b"unreadable")
        for event, timestamp in zip(events[part], timestamps[part], strict=True):
            fake.send_record(event, timestamp=timestamp)
        fake.run_until_caught_up(create_detector(**settings), **options)
    verdicts = create_detector(**settings).process_many(events, [t / 1000 for t in timestamps])
    assert fake.read_scores() == [verdict.score for verdict in verdicts]


@pytest.mark.parametrize(
    "settings", [{"entities": ["card"]}, {"by": ["card", "items"], "entities": ["geo.country"]}]
)
def test_keyed_topic_resumes_with_its_context(fake, settings, caplog):
    fake.add_partitions(fake.input, 3)
    for seed in range(2):
        fake.send_events(generate_payments(400, seed), key_field="card")
        fake.run_until_caught_up(create_detector(**settings))
    fake.assert_matches_reference_run(factory=lambda: create_detector(**settings))
    assert "not keyed" not in caplog.text


@pytest.mark.parametrize("settings", [{"entities": ["card"]}, {"by": ["geo.country", "items"]}])
def test_unkeyed_topic_is_refused_before_anything_is_scored(fake, settings):
    fake.add_partitions(fake.input, 3)
    fake.send_events(generate_payments(600))
    with pytest.raises(KafkaError, match=r"not keyed by '(card|geo.country' and 'items)'.*`rekey`"):
        fake.run_until_caught_up(create_detector(**settings))
    assert fake.read_topic(fake.scored) == []


def test_unkeyed_topic_that_was_empty_at_start_up_is_refused(fake):
    fake.add_partitions(fake.input, 3)
    with pytest.raises(KafkaError, match="not keyed by 'card'"):  # noqa: PT012, SIM117
        with run_in_thread(fake.create_worker(create_card_detector())) as future:
            wait_until(lambda: fake.poll_counts, "the first poll")
            fake.send_events(generate_payments(600))
            wait_until(future.done, "the worker to stop")


def test_unkeyed_topic_can_be_allowed(fake, caplog):
    fake.add_partitions(fake.input, 3)
    fake.send_events(generate_payments(600))
    fake.run_until_caught_up(create_card_detector(), allow_unkeyed=True)
    assert "is not keyed by 'card'" in caplog.text
    fake.assert_matches_reference_run(factory=create_card_detector)


@pytest.mark.parametrize(
    ("settings", "key_fields", "partition_count"),
    [
        ({"entities": ["card"]}, ["card"], 3),
        ({"by": ["card", "items"]}, ["card", "items"], 3),
        ({"entities": ["card", "items"]}, ["card"], 1),
    ],
)
def test_rekey_puts_each_key_in_one_partition(fake, settings, key_fields, partition_count, caplog):
    fake.add_partitions(fake.input, 3)
    for seed in range(2):
        fake.send_events([*generate_payments(300, seed), b"unreadable"])
        fake.run_until_caught_up(create_detector(**settings), rekey=True)
    by_partition, partitions_by_key = defaultdict(list), defaultdict(set)
    for record in fake.read_topic(f"{fake.group}.{fake.input}.rekeyed"):
        by_partition[record.partition].append(record)
        partitions_by_key[*map(json.loads(record.value).get, key_fields)].add(record.partition)
    assert len(by_partition) == partition_count
    assert {len(partitions) for partitions in partitions_by_key.values()} == {1}
    expected = {}
    for records in by_partition.values():
        verdicts = create_detector(**settings).process_many([json.loads(r.value) for r in records])
        expected |= {
            r.get_header("source"): v.score for r, v in zip(records, verdicts, strict=True)
        }
    outputs, dead_letters = fake.read_topic(fake.scored), fake.read_topic(fake.dead_letter)
    assert {r.get_header("source"): float(r.get_header("score")) for r in outputs} == expected
    assert sorted((r.get_header("source"), r.value) for r in outputs + dead_letters) == sorted(
        (record.source_position, record.value) for record in fake.read_topic(fake.input)
    )
    assert "not keyed" not in caplog.text
