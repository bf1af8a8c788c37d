"""The outputs and dead letters for each kind of record, on the fake cluster."""

import json
import random
import time

import msgspec
import pytest

from streamiforest.kafka import KafkaError
from tests.kafka.cluster import create_detector, generate_payments, list_source_offsets


def generate_payments_with_incident():
    events = generate_payments(900)
    events[700:700] = [{**events[0], "amount": 1e9}] * 20
    return events


def test_each_output_gets_its_records_with_the_verdict(fake):
    events = generate_payments_with_incident()
    verdicts = create_detector().process_many(events)
    fake.send_events(events, key_field="card")
    worker = fake.run_until_caught_up(anomalies="anomalies", normal="normal", incidents="pages")
    fake.assert_matches_reference_run()
    alerts = [index for index, verdict in enumerate(verdicts) if verdict.is_anomaly]
    pages = [index for index, verdict in enumerate(verdicts) if verdict.severity > 0]
    assert 0 < len(pages) < len(alerts)
    assert list_source_offsets(fake.read_topic("pages")) == pages
    normal, anomalies = fake.read_topic("normal"), fake.read_topic("anomalies")
    assert list_source_offsets(normal) == sorted(set(range(len(events))) - set(alerts))
    assert [normal[index].get_header("warming_up") for index in (0, -1)] == ["true", None]
    assert list_source_offsets(anomalies) == alerts
    for index, record in zip(alerts, anomalies, strict=True):
        assert record.get_header("reasons") == msgspec.json.encode(verdicts[index].reasons).decode()
        assert int(record.get_header("incident")) == verdicts[index].incident
        assert float(record.get_header("severity")) == verdicts[index].severity
    assert worker.totals == {"events": len(events), "alerts": len(alerts), "dead letters": 0}


def test_several_inputs_feed_an_output_with_fewer_partitions(fake):
    fake.add_partitions(fake.input, 3)
    fake.create_topic("other", 2)
    fake.create_topic(fake.scored, 2)
    fake.send_events(generate_payments(450))
    fake.send_events(generate_payments(300, seed=1), "other")
    fake.run_until_caught_up(input=[fake.input, "other"])
    fake.assert_matches_reference_run(inputs=fake.read_topic(fake.input) + fake.read_topic("other"))


def test_envelope_holds_the_verdict_and_the_event(fake):
    events = generate_payments(300)
    fake.send_events([*events, None])
    fake.run_until_caught_up(envelope=True)
    *records, tombstone = fake.read_topic(fake.scored)
    expected = json.loads(msgspec.json.encode(create_detector().process_many(events)))
    assert [json.loads(record.value) for record in records] == [
        verdict | {"event": event} for verdict, event in zip(expected, events, strict=True)
    ]
    assert tombstone.value is None


def test_event_that_cannot_be_encoded_in_an_envelope_is_a_dead_letter(fake):
    cycle = {}
    cycle["next"] = cycle
    events = {b"plain": {"n": 1}, b"cycle": {"n": 2, "extra": cycle}}
    fake.send_events(events)
    fake.run_until_caught_up(create_detector(ignore=["extra"]), envelope=True, decoder=events.get)
    assert list_source_offsets(fake.read_topic(fake.scored)) == [0]
    assert "cannot be written as JSON" in fake.read_topic(fake.dead_letter)[0].get_header("error")


def test_chained_worker_replaces_the_upstream_headers(fake):
    stale = {"is_anomaly": b"true", "severity": b"9", "incident_key": b"k", "source": b"up:0:7"}
    headers = [("trace", b"1"), *((f"streamiforest.{name}", text) for name, text in stale.items())]
    for value in ({"n": 1}, None, b"{broken"):
        fake.send_record(value, b"key", headers)
    fake.run_until_caught_up()
    outputs = fake.read_topic(fake.scored) + fake.read_topic(fake.dead_letter)
    assert list_source_offsets(outputs) == [0, 1, 2]
    assert [record.get_header("is_anomaly") for record in outputs] == ["false", None, None]
    for record in outputs:
        assert record.headers[0] == ("trace", b"1")
        assert len(dict(record.headers)) == len(record.headers)
        assert record.get_header("severity") is record.get_header("incident_key") is None


def test_incident_key_is_unique_across_partitions_and_cold_starts(fake):
    fake.add_partitions(fake.input, 2)
    for event in generate_payments_with_incident():
        fake.send_events([event, event])
    fake.run_until_caught_up(anomalies="first")
    fake.reset_offset(0)
    fake.run_until_caught_up(anomalies="second")
    keys_by_incident = {}
    for record in fake.read_topic("first") + fake.read_topic("second"):
        incident = (record.topic, record.partition, record.get_header("incident"))
        keys_by_incident.setdefault(incident, set()).add(record.get_header("incident_key"))
    assert {("first", 0, "1"), ("first", 1, "1"), ("second", 0, "1")} <= keys_by_incident.keys()
    assert {len(keys) for keys in keys_by_incident.values()} == {1}
    assert len(set.union(*keys_by_incident.values())) == len(keys_by_incident)


@pytest.mark.parametrize(
    ("input_ms", "expected_ms"), [(-1, -1), (3_600_000, 604_800_000), (10**10, 10**10)]
)
def test_created_topics_retain_as_long_as_the_input_or_a_week(fake, input_ms, expected_ms):
    fake.configs[fake.input]["retention.ms"] = str(input_ms)
    fake.run_until_caught_up()
    for topic in (fake.scored, fake.dead_letter):
        assert fake.configs[topic]["retention.ms"] == str(expected_ms)


@pytest.mark.parametrize("policy", ["delete", "compact,delete", "delete, compact"])
def test_state_topic_that_retention_would_empty_is_refused(fake, policy):
    fake.create_topic(fake.state, 1, {"cleanup.policy": policy})
    with pytest.raises(KafkaError, match=r"needs cleanup\.policy=compact"):
        fake.run_until_caught_up()


def test_unreadable_records_are_dead_letters_and_affect_no_other(fake, exactly_once):
    nested = b'{"a":' * 100_000 + b"1" + b"}" * 100_000
    invalid = [b"", b"{broken", b"[1, 2]", b"null", b"\xff\xfe\xfd", nested, b"\0\0\0\0\1abc"]
    valid = generate_payments(300)
    fake.send_events([*valid[:150], *invalid, *valid[150:]])
    fake.run_until_caught_up(exactly_once=exactly_once)
    inputs, dead_letters = fake.read_topic(fake.input), fake.read_topic(fake.dead_letter)
    assert [record.value for record in dead_letters] == invalid
    assert list_source_offsets(dead_letters) == list(range(150, 157))
    assert all(record.get_header("error") for record in dead_letters)
    assert "`schema_registry`" in dead_letters[-1].get_header("error")
    assert int(dead_letters[0].get_header("timestamp")) == inputs[150].timestamp
    fake.assert_matches_reference_run(inputs=inputs[:150] + inputs[157:])


def test_nesting_limit_holds_among_valid_records(fake):
    fake.send_events([{"n": 1}, b'{"a":' * 200 + b"1" + b"}" * 200, {"n": 2}])
    fake.run_until_caught_up()
    (dead_letter,) = fake.read_topic(fake.dead_letter)
    assert "nested deeper than the limit" in dead_letter.get_header("error")


def test_oversized_record_is_dead_lettered_in_parts(fake):
    for topic in (fake.scored, fake.dead_letter):
        fake.create_topic(topic, 1, {"max.message.bytes": "10000"})
    fake.send_events([{"n": 1}, {"note": random.Random(0).randbytes(13_000).hex()}, {"n": 2}])
    fake.run_until_caught_up()
    assert list_source_offsets(fake.read_topic(fake.scored)) == [0, 2]
    parts = fake.read_topic(fake.dead_letter)
    assert [part.get_header("part") for part in parts] == ["1/3", "2/3", "3/3"]
    assert list_source_offsets(parts) == [1, 1, 1]
    assert "too large" in parts[0].get_header("error")
    joined = msgspec.msgpack.decode(b"".join(part.value for part in parts))
    assert joined == {"key": None, "value": fake.read_topic(fake.input)[1].value, "headers": []}


def test_records_that_an_output_would_reject_are_dead_letters(fake):
    fake.create_topic(fake.scored, 1, {"cleanup.policy": "compact"})
    fake.send_record({"n": 0}, b"key")
    fake.send_record({"n": 1}, None)
    fake.send_record({"n": 2}, b"key", timestamp=int(time.time() + 86_400) * 1000)
    fake.run_until_caught_up()
    assert list_source_offsets(fake.read_topic(fake.scored)) == [0]
    keyless, future = fake.read_topic(fake.dead_letter)
    assert "no key" in keyless.get_header("error")
    assert "timestamp" in future.get_header("error")


def test_unexpected_rejections_are_isolated(fake, exactly_once):
    fake.create_topic(fake.scored)
    fake.on_write = lambda _: fake.configs[fake.scored].update({"max.message.bytes": "5000"})
    fake.send_events({"n": n, "note": "x" * 9000 * (n in (3, 17))} for n in range(20))
    fake.run_until_caught_up(exactly_once=exactly_once)
    delivered = list_source_offsets(fake.read_distinct_outputs(exactly_once).values())
    assert delivered == [n for n in range(20) if n not in (3, 17)]
    assert list_source_offsets(fake.read_topic(fake.dead_letter)) == [3, 17]


@pytest.mark.parametrize("outage_type", [ConnectionError, TimeoutError])
def test_custom_decoder_is_retried_only_for_an_outage(fake, outage_type):
    outages = [outage_type("the schema service is down")]

    def decode_number(value):
        if value == b"7" and outages:
            raise outages.pop()
        return {"n": int(value)}

    fake.send_events([b"5", b"six", b"7"])
    fake.run_until_caught_up(decoder=decode_number)
    assert [record.value for record in fake.read_topic(fake.scored)] == [b"5", b"7"]
    (dead_letter,) = fake.read_topic(fake.dead_letter)
    assert "ValueError: invalid literal" in dead_letter.get_header("error")


def test_max_poll_records_limits_every_poll(fake):
    fake.send_events(generate_payments(300))
    fake.run_until_caught_up(properties={"max.poll.records": 40})
    assert max(fake.poll_counts) == 40
    fake.assert_matches_reference_run()
