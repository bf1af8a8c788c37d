"""New fields get a column only if it is worth its cost."""

import random

import pytest

from streamiforest import Detector


@pytest.mark.parametrize(
    ("wide_indices", "width"),
    [
        ((10, 11), 9999),
        ((10, 99), 9999),
        ((98, 99), 1000),
        (range(200, 240), 1000),
        (range(50, 2500, 100), 2000),
    ],
)
@pytest.mark.slow
def test_a_few_wide_events_get_no_columns(wide_indices, width):
    rng = random.Random(0)
    events = [{"x": rng.gauss()} for _ in range(2600)]
    for index in wide_indices:
        events[index] |= {f"f{number}": index for number in range(width)}
    detector = Detector(n_trees=10)
    detector.process_many(events)
    assert detector.field_roles == {"x": "number"}


def test_stream_that_becomes_wide_gets_all_its_columns():
    rng = random.Random(0)
    detector = Detector(n_trees=10, window=300)
    detector.process_many({"x": rng.gauss()} for _ in range(600))
    detector.process_many({f"f{number}": rng.gauss() for number in range(300)} for _ in range(200))
    assert len(detector.field_roles) == 301


@pytest.mark.slow
@pytest.mark.parametrize("key_lifetime", [3, 50, 400, 1500])
def test_rolling_map_keys_get_a_bounded_number_of_columns(key_lifetime):
    rng = random.Random(0)
    detector, field_counts = Detector(n_trees=10), []
    for start in range(0, 20_000, 1000):
        detector.process_many(
            {
                "x": rng.gauss(),
                "m": {f"u{5 * index // key_lifetime + offset}": rng.gauss() for offset in range(5)},
            }
            | ({"late": rng.gauss()} if index > 10_000 else {})
            for index in range(start, start + 1000)
        )
        field_counts.append(len(detector.field_roles))
    assert max(field_counts[5:]) <= 10
    assert detector.field_roles["late"] == "number"


def test_rare_field_is_admitted_and_kept():
    rng = random.Random(0)
    detector = Detector(n_trees=10)
    for repeat in range(4):
        detector.process_many(
            {"x": rng.gauss()} | ({"rare": rng.gauss(20)} if index % 500 == 7 else {})
            for index in range(10_000)
        )
        assert detector.field_roles["rare"] == "number", repeat
