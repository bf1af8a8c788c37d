"""Keys, times and envelopes, from the event to its raw values and verdict."""

import base64
import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest

from streamiforest import Detector, Settings
from streamiforest.encoding.event_encoder import EventEncoder
from streamiforest.schema.feature_layout import (
    FIRST_ENTITY_COLUMN,
    KEY_COLUMN,
    TIME_COLUMN,
    UTC_OFFSET_COLUMN,
)
from tests.detector.streams import START_TIME, compute_alert_rate, generate_gaussian_events


def encode_events(events, **settings):
    encoder = EventEncoder(Settings.read({"grace_period": len(events), **settings}))
    warmup_rows = [encoder.buffer_warmup_event(event, None) for event in events][-1]
    rows = np.zeros_like(warmup_rows)
    assert encoder.encode_events(events, None, 0, rows) == (len(events), None)
    np.testing.assert_array_equal(rows, warmup_rows)
    return encoder, rows


def test_key_hash_depends_on_every_by_field_and_their_order():
    pairs = [("a", "b"), ("b", "a"), ("a", "a"), ("b", "b"), ("a", None), (None, "a")]
    events = [{"x": x, "y": y} for x, y in [*pairs, ("a", "b"), (None, None)]]
    *hashes, repeated_hash, missing_hash = encode_events(events, by=["x", "y"])[1][:, KEY_COLUMN]
    assert len(set(hashes)) == len(pairs)
    assert repeated_hash == hashes[0]
    assert np.isnan(missing_hash)


def test_entity_hash_includes_the_key():
    events = [{"key": key, "host": "h1"} for key in ("cpu", "disk", "cpu")]
    rows = encode_events(events, by="key", entities="host")[1]
    cpu_hash, disk_hash, repeated_hash = rows[:, FIRST_ENTITY_COLUMN]
    assert cpu_hash == repeated_hash != disk_hash


def test_entity_baseline_is_per_key():
    rng = random.Random(0)
    levels = {("cpu", "a"): 10, ("cpu", "b"): 30, ("disk", "a"): 900, ("disk", "b"): 700}
    detector = Detector(by="metric", entities="host")
    detector.process_many(
        {"metric": metric, "host": host, "value": rng.gauss(level, 0.5)}
        for (metric, host), level in rng.choices(list(levels.items()), k=3000)
    )
    verdict = detector.process_one({"metric": "cpu", "host": "a", "value": 30})
    assert verdict.reasons[0].typical == pytest.approx(10, abs=1)


def test_utc_offset_has_its_own_column():
    events = [{"ts": text} for text in ("1970-01-01T08:00:01+08:00", 2, None)]
    rows = encode_events(events, time="ts")[1][:, [TIME_COLUMN, UTC_OFFSET_COLUMN]]
    np.testing.assert_array_equal(rows, [[1, 8 * 3600], [2, 0], [np.nan, 0]])


def test_event_id_is_never_scored():
    events = generate_gaussian_events(700)
    with_ids = [event | {"n": index % 50} for index, event in enumerate(events)]
    del with_ids[600]["n"]
    with_ids[650]["n"] = 10**9
    assert Detector(event_id="n").process_many(with_ids) == Detector().process_many(events)


def test_compact_first_time_does_not_reject_epoch_times():
    events = [{"ts": START_TIME + index, "x": index % 7} for index in range(400)]
    detector = Detector(time="ts")
    detector.process_many([{"ts": 20240131, "x": 1}, *events])
    assert detector.n_events == 401


@pytest.mark.parametrize(
    ("time_format", "expected_seconds"), [(None, START_TIME), ("ms", START_TIME / 1000)]
)
def test_format_1_guess_does_not_outlive_the_migration(time_format, expected_seconds):
    # Commit a17eb4a wrote it after one event with the time 20240101.
    snapshot = gzip.decompress((Path(__file__).parent / "compact_guess_v1.state.gz").read_bytes())
    detector = Detector.from_bytes(snapshot)
    detector.update_settings(time_format=time_format)
    detector.process_many({"ts": START_TIME + index, "x": index % 7} for index in range(50))
    resumed = Detector.from_bytes(detector.to_bytes())
    assert resumed.n_events == 51
    assert resumed.time_reader.parse_seconds(START_TIME) == expected_seconds


@pytest.mark.parametrize("absent_share", [1, 0.5, 0.05])
@pytest.mark.parametrize("name", ["id", "created"])
@pytest.mark.slow
def test_unscored_field_that_disappears_raises_few_alerts(name, absent_share):
    rng = random.Random(0)
    events = [
        event | {"id": f"e{index}", "created": START_TIME + index}
        for index, event in enumerate(generate_gaussian_events(6000))
    ]
    for event in events[4000:]:
        if rng.random() < absent_share:
            del event[name]
    verdicts = Detector(n_trees=10).process_many(events)[4000:]
    assert 1 <= sum(v.is_anomaly and v.reasons[0].field == name for v in verdicts) <= 12
    assert compute_alert_rate(verdicts) < 0.03


def encode_decimal(amount):
    cents = round(amount * 100)
    return base64.b64encode(cents.to_bytes(cents.bit_length() // 8 + 1, signed=True)).decode()


DECIMAL_SCHEMA = {
    "type": "bytes",
    "name": "org.apache.kafka.connect.data.Decimal",
    "parameters": {"scale": "2"},
    "field": "amount",
}
ROW_SCHEMA = {"type": "struct", "fields": [DECIMAL_SCHEMA], "field": "after"}
ENVELOPES = {
    "json_string": (lambda x: {"payload": json.dumps({"amount": x})}, "payload.amount", 1),
    "json_with_nan": (lambda x: {"a": json.dumps({"b": x, "c": float("nan")})}, "a.b", 1),
    "json_array_string": (lambda x: {"body": json.dumps([{"amount": x}])}, "body.0.amount", 1),
    "nested_json_strings": (lambda x: {"a": json.dumps({"b": json.dumps({"c": x})})}, "a.b.c", 1),
    "connect_string": (
        lambda x: {
            "schema": {"type": "string", "optional": False},
            "payload": json.dumps({"amount": x}),
        },
        "payload.amount",
        1,
    ),
    "debezium": (
        lambda x: {
            "schema": {"type": "struct", "fields": [ROW_SCHEMA]},
            "payload": {"before": None, "after": {"amount": encode_decimal(x)}},
        },
        "payload.after.amount",
        1,
    ),
    "debezium_without_schema": (lambda x: {"after": {"v": encode_decimal(x)}}, "after.v", 100),
    "variable_scale": (lambda x: {"v": {"scale": 2, "value": encode_decimal(x)}}, "v", 1),
}


@pytest.mark.parametrize("name", ENVELOPES)
@pytest.mark.parametrize("usual_amount", [40, 4000])
def test_wrapped_amount_is_scored(name, usual_amount):
    wrap_amount, path, factor = ENVELOPES[name]
    rng = random.Random(0)
    detector = Detector(n_trees=10)
    detector.process_many(
        wrap_amount(round(rng.gauss(1, 0.1) * usual_amount, 2)) for _ in range(400)
    )
    assert detector.field_roles[path] == "number"
    assert not any(path.startswith("schema.") for path in detector.field_roles)
    reason = detector.process_one(wrap_amount(98_765.43)).reasons[0]
    assert (reason.field, reason.value) == (path, pytest.approx(98_765.43 * factor))


def test_settings_can_name_fields_inside_a_json_string():
    events = [
        {"payload": json.dumps({"ts": 5 + i, "card": "c"}), "key": '{"id":1}'} for i in (0, 1)
    ]
    _, rows = encode_events(events, time="payload.ts", entities=["payload.card", "key"])
    assert rows[:, TIME_COLUMN].tolist() == [5, 6]
    assert not np.isnan(rows[:, FIRST_ENTITY_COLUMN : FIRST_ENTITY_COLUMN + 2]).any()
