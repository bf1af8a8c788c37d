"""Roles follow changes in the stream, and no field stops being scored unnoticed."""

import base64
import json
import logging
import random

import pyarrow as pa
import pytest

from streamiforest import Detector
from streamiforest.events.column_batch import ColumnBatch
from tests.detector.streams import compute_alert_rate


def generate_events(event_count, generate_value, seed=0):
    rng = random.Random(seed)
    return [{"value": generate_value(rng), "noise": rng.gauss()} for _ in range(event_count)]


def generate_page(rng):
    return f"/page/{rng.randrange(8)}"


def generate_unique_path(rng):
    return f"/{rng.getrandbits(60):x}"


@pytest.mark.parametrize(
    ("format_value", "outlier", "expected_number"),
    [
        ("{:.1f}ms".format, "31.5s", 31_500),
        ("{:.1f} ms".format, "1m30s", 90_000),
        ("${:.2f}".format, "$1,339.60", 1339.6),
        ("{:.0f} MB".format, "2 GB", 2000),
        ("kr {:.2f}".format, "kr 9000", 9000),
        ("00:00:{:05.2f}".format, "1 days 00:01:30", 86_490),
        (lambda x: f"{x:.2f} €".replace(".", ","), "1.234 €", 1234),
        (lambda x: f"{x:.1f}ms" if x < 42 else f"{x / 1000:.4f}s", "4000 ms", 4000),
    ],
)
def test_quantity_is_a_number_in_the_fields_unit(format_value, outlier, expected_number):
    detector = Detector(n_trees=10)
    detector.process_many(generate_events(600, lambda rng: format_value(rng.gauss(40, 3))))
    reason = detector.process_one({"value": outlier, "noise": 0}).reasons[0]
    assert (reason.field, reason.value) == ("value", expected_number)
    assert reason.typical == pytest.approx(40, abs=1)


def test_number_that_gains_a_unit_stays_scored():
    detector = Detector(n_trees=10)
    detector.process_many(generate_events(5000, lambda rng: round(rng.gauss(40, 3), 1)))
    later_events = generate_events(800, lambda rng: f"{rng.gauss(40, 3):.1f} ms", seed=1)
    assert compute_alert_rate(detector.process_many(later_events)) < 0.03
    for outlier in ("4000 ms", "4 s"):
        assert detector.process_one({"value": outlier, "noise": 0}).reasons[0].value == 4000
    assert detector.role_change_count == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("events_before", "scan_length"), [(0, 600), (300, 5000), (10_000, 30_000), (17_000, 70_000)]
)
def test_category_is_scored_after_a_scan(events_before, scan_length):
    detector = Detector(n_trees=10)
    detector.process_many(generate_events(events_before, generate_page))
    detector.process_many(generate_events(scan_length, generate_unique_path, seed=1))
    detector.process_many(generate_events(12_000, generate_page, seed=2))
    assert detector.field_roles["value"] == "category"
    assert detector.process_one({"value": "/admin", "noise": 0}).reasons[0].value == "/admin"


def test_flood_of_one_id_does_not_make_it_a_category():
    detector = Detector(n_trees=10)
    detector.process_many(generate_events(14_000, generate_unique_path))
    detector.process_many(generate_events(6000, lambda rng: "/same"))
    assert (detector.field_roles["value"], detector.role_change_count) == ("id", 0)


def test_role_change_is_logged_counted_and_saved(caplog):
    detector = Detector(n_trees=10)
    detector.process_many(generate_events(600, lambda rng: rng.gauss()))
    with caplog.at_level(logging.WARNING, "streamiforest"):
        detector.process_many(generate_events(3600, generate_page))
    assert caplog.messages == [
        "event 1024: field 'value' is a number, so values such as '/page/5' are scored as missing",
        "event 4096: role changed for 'value' from number to category",
    ]
    assert Detector.from_bytes(detector.to_bytes()).role_change_count == 1


MESSAGE_FORMATS = [
    "Received block blk_{} of size {} from /10.0.0.{}",
    "GET /items/{} served in {}ms by worker-{}",
    "Session {} closed for user u{} after {} requests",
]


def generate_message(rng):
    return rng.choice(MESSAGE_FORMATS).format(*(rng.randrange(250) for _ in range(3)))


def test_free_text_is_scored_by_its_template():
    detector = Detector(n_trees=10)
    verdicts = detector.process_many(generate_events(3000, generate_message))
    assert detector.field_roles["value"] == "text"
    assert compute_alert_rate(verdicts) < 0.02
    detector = Detector.from_bytes(detector.to_bytes())
    known_kind = MESSAGE_FORMATS[0].format(10**12, 0, 255)
    assert not detector.process_one({"value": known_kind, "noise": 0}).is_anomaly
    reason = detector.process_one({"value": "Disk sda1 failed: code 5", "noise": 0}).reasons[0]
    assert (reason.field, reason.value) == ("value", "Disk sda1 failed: code 5")
    assert "<*>" in reason.typical


def test_prose_with_no_repeated_template_is_not_scored():
    words = "the quick brown fox jumps over a lazy dog and runs far away".split()  # noqa: SIM905
    events = generate_events(700, lambda rng: " ".join(rng.choices(words, k=8)))
    expected = Detector(roles={"value": "id"}).process_many(events)
    assert Detector().process_many(events) == expected


def encode_decimal(number):
    unscaled = round(number * 100)
    return base64.b64encode(unscaled.to_bytes(unscaled.bit_length() // 8 + 1)).decode()


@pytest.mark.parametrize(
    ("format_before", "format_after", "expected_number"),
    [
        (float, "{:.1f}rpm".format, 4000),
        (float, "{:,.0f} requests".format, 4000),
        (float, encode_decimal, 400_000),
        ("{:.1f} ms".format, "{:.1f} ticks".format, 4000),
        (lambda _: "N/A", float, 4000),
        (lambda _: "-", "{:.1f} ms".format, 4000),
    ],
)
def test_numbers_in_a_new_format_are_soon_scored(format_before, format_after, expected_number):
    detector = Detector(n_trees=10)
    detector.process_many(generate_events(4200, lambda rng: format_before(rng.gauss(40, 3))))
    detector.process_many(generate_events(800, lambda rng: format_after(rng.gauss(40, 3)), seed=1))
    reason = detector.process_one({"value": format_after(4000), "noise": 0}).reasons[0]
    assert (reason.field, reason.value) == ("value", expected_number)


def test_occasional_other_dimension_does_not_replace_the_unit():
    detector = Detector(n_trees=10)
    detector.process_many(
        generate_events(
            4000, lambda r: f"{r.gauss(40, 3):.1f} {'kg' if r.random() < 0.1 else 'ms'}"
        )
    )
    assert detector.process_one({"value": "4 s", "noise": 0}).reasons[0].value == 4000


def test_repeated_word_after_numbers_is_a_unit_in_singular_too():
    detector = Detector(n_trees=10)
    detector.process_many(generate_events(600, lambda rng: f"{rng.randint(80, 120)} requests"))
    assert detector.process_one({"value": "1 request", "noise": 0}).reasons[0].value == 1


def test_number_that_turns_to_text_is_reported_once(caplog):
    detector = Detector(n_trees=10)
    detector.process_many(generate_events(4200, lambda rng: rng.gauss(40, 3)))
    detector.process_many(generate_events(1500, lambda _: "slow"))
    [message] = caplog.messages
    assert message.endswith("'value' is a number, so values such as 'slow' are scored as missing")


def test_short_free_text_keeps_its_role():
    words = [first + second for first in "abcdefgh" for second in "ijklmnop"]
    detector = Detector(n_trees=10)
    detector.process_many(generate_events(100, lambda rng: " ".join(rng.sample(words, 3))))
    detector.process_many(
        generate_events(4200, lambda rng: " ".join(rng.sample(words, rng.choice([2, 3, 3]))))
    )
    assert (detector.field_roles["value"], detector.role_change_count) == ("text", 0)


@pytest.mark.parametrize("is_columnar", [False, True])
@pytest.mark.parametrize(
    "wrap_json", [str.encode, json.dumps, lambda text: base64.b64encode(text.encode()).decode()]
)
def test_json_is_read_from_bytes_a_quoted_string_or_base64(wrap_json, is_columnar):
    rng = random.Random(0)
    amounts = [rng.gauss(50, 3) for _ in range(600)] + [9000]
    events = [{"data": wrap_json(json.dumps({"amount": amount}))} for amount in amounts]
    if is_columnar:
        events = ColumnBatch(["data"], [pa.array([event["data"] for event in events])])
    reason = Detector(n_trees=10).process_many(events)[-1].reasons[0]
    assert (reason.field, reason.value) == ("data.amount", 9000)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_time_of_day_is_not_a_duration(is_ordered):
    seconds = range(300) if is_ordered else random.Random(0).sample(range(86_400), 300)
    detector = Detector(n_trees=10)
    detector.process_many(
        {"value": f"{s // 3600:02}:{s // 60 % 60:02}:{s % 60:02}", "noise": s % 7} for s in seconds
    )
    assert detector.field_roles["value"] == "time"
