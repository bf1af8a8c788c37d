"""A table gives the verdicts and the state that a loop over its rows gives."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from streamiforest import Detector, EventError
from streamiforest.encoding import event_encoder
from streamiforest.events.column_batch import ColumnBatch
from tests.detector.streams import START_TIME

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::streamiforest.FieldWarning")]

# The events up to 512 are sampled for role inference, and the later ones are not.
ROW_COUNT = 800
INDICES = np.arange(ROW_COUNT)
SECONDS = START_TIME + 60 * INDICES
DATETIMES = (SECONDS * 10**9 + 123_456_789).astype("datetime64[ns]")


def generate_values(*choices):
    return [
        choices[index] for index in np.random.default_rng(0).integers(len(choices), size=ROW_COUNT)
    ]


def replace_values(values, **replacements):
    values = list(values)
    for name, value in replacements.items():
        values[int(name.removeprefix("row_"))] = value
    return values


def assert_columns_match_loop(columns, times=None, **settings):
    """Returns how many rows were encoded as records, and the results."""
    columns = {"noise": np.random.default_rng(1).normal(size=ROW_COUNT), **columns}
    batch = ColumnBatch(list(columns), list(columns.values()))
    expected, actual = Detector(n_trees=5, **settings), Detector(n_trees=5, **settings)
    expected_results = [
        expected.try_many([record], times and [times[index]])[0]
        for index, record in enumerate(batch)
    ]
    record_count = 0
    encode_record = event_encoder.EventEncoder._encode_records

    def count_record(*arguments):
        nonlocal record_count
        record_count += len(arguments[1])
        return encode_record(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(event_encoder.EventEncoder, "_encode_records", count_record)
        results = [
            result
            for part in (slice(700), slice(700, None))
            for result in actual.try_many(batch[part], times and times[part])
        ]
    assert list(map(repr, results)) == list(map(repr, expected_results))
    assert actual.to_bytes() == expected.to_bytes()
    from_records = Detector(n_trees=5, **settings)
    from_records.try_batch(batch.to_records(), times)
    assert from_records.to_bytes() == expected.to_bytes()
    return record_count, results


IDS = [f"id-{index}" for index in INDICES]
SUPPORTED_COLUMNS = {
    "float32": (INDICES % 7 / 3).astype(np.float32),
    "uint64": np.array(generate_values(1, 2**63 + 1), np.uint64),
    "bool": INDICES % 3 == 0,
    "status": np.array(generate_values(200, 404, 200)),
    "timedelta": (INDICES % 9).astype("timedelta64[ms]"),
    "datetime64": replace_values(DATETIMES, row_600=np.datetime64("NaT", "ns")),
    "datetime64_array": DATETIMES,
    "unicode": np.array(generate_values("a", "B", " ")),
    "mixed_numbers": generate_values(1, 2.5, None, True, float("nan"), 10**400),
    "quantities": generate_values("1.5s", "40 ms", "7ms", None, "N/A"),
    "decimals": generate_values(Decimal("1.5"), Decimal(2), None),
    "mixed_category": generate_values("a", "b", "c", "A ", "[x", "", 1, True, None),
    "category": generate_values("a", "B", "é", None),
    "ids": replace_values(IDS, row_600=None),
    "blank_ids": replace_values(IDS, row_600="\x1f", row_601=""),
    "messages": [f"user u{index} {['logged in', 'was denied'][index % 2]}" for index in INDICES],
    "dicts": generate_values({"a": 1.5, "b": "x"}, {"a": 2}, {"a": 3, "b": "y"}),
    "nulls": [None] * ROW_COUNT,
}
ARROW_COLUMNS = {
    name: pa.array(SUPPORTED_COLUMNS[name])
    for name in SUPPORTED_COLUMNS.keys() - {"mixed_numbers", "mixed_category", "datetime64"}
} | {
    "code": pa.array(generate_values(2**60, 2**60 + 1, None)),
    "nullable_bool": pa.array(generate_values(True, False, None)),
    "dictionary": pa.array(generate_values("a", "b", None)).dictionary_encode(),
    "string_view": pa.array(IDS, pa.string_view()),
    "struct": pa.array(generate_values({"a": 1.5, "b": {"c": "x"}}, {"a": 2, "b": None}, None)),
}


@pytest.mark.parametrize("columns", [SUPPORTED_COLUMNS, ARROW_COLUMNS], ids=["numpy", "arrow"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"by": ["status", "category"], "entities": "unicode", "event_id": "ids", "ignore": "bool"},
    ],
)
def test_scalar_columns_are_encoded_without_records(columns, settings):
    record_count, _ = assert_columns_match_loop(dict(sorted(columns.items())), **settings)
    assert record_count == 0


ISO_TEXTS = np.datetime_as_string(DATETIMES, "ms").tolist()
TIME_COLUMNS = {
    "seconds": SECONDS,
    "nanoseconds": SECONDS * 10**9 + 7,
    "mixed_units": replace_values(SECONDS.tolist(), row_600=START_TIME * 1000, row_601=20240131),
    "nullable": pa.array(replace_values(SECONDS.tolist(), row_600=None)),
    "datetime64": DATETIMES,
    "zoned": pa.array(DATETIMES).cast(pa.timestamp("ns", "Asia/Kolkata")),
    "dates": pa.array([dt.date(2020, 1, 1) + dt.timedelta(int(day)) for day in INDICES]),
    "iso_list": ISO_TEXTS,
    "mixed_zones": replace_values(ISO_TEXTS, row_600=ISO_TEXTS[600] + "+01:00"),
    "iso": pa.array(replace_values(ISO_TEXTS, row_600=None)),
    "iso_utc": pa.array([text + "Z" for text in ISO_TEXTS]),
    "iso_offset": pa.array([text + "-03:00" for text in ISO_TEXTS]),
}


@pytest.mark.parametrize("name", TIME_COLUMNS)
def test_time_columns_match_the_loop(name):
    record_count, results = assert_columns_match_loop({"ts": TIME_COLUMNS[name]}, time="ts")
    assert record_count == 0
    assert not any(isinstance(result, EventError) for result in results)


def test_invalid_time_costs_only_its_row():
    column = pa.array(replace_values(ISO_TEXTS, row_600="soon", row_601="never"))
    _, results = assert_columns_match_loop({"ts": column}, time="ts")
    assert [i for i, result in enumerate(results) if isinstance(result, EventError)] == [600, 601]


def test_times_argument_replaces_the_time_column():
    times = replace_values((SECONDS * 2).tolist(), row_600=None)
    assert_columns_match_loop({"ts": SECONDS}, times, time="ts", window="2h")


@pytest.mark.parametrize(
    "column",
    [
        generate_values([1, 2], [3]),
        pa.array(generate_values([1, 2], [3])),
        replace_values(IDS, row_600='{"a": 1}'),
        pa.array(replace_values(IDS, row_600="[1]")),
        [None] * 600 + list(range(ROW_COUNT - 600)),
    ],
    ids=["lists", "arrow_lists", "json", "arrow_json", "late"],
)
def test_containers_and_new_fields_fall_back_to_records(column):
    record_count, _ = assert_columns_match_loop({"value": column})
    assert record_count > 0


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_match_the_loop(create_frame):
    names = ("float32", "bool", "status", "category", "ids", "messages", "datetime64_array")
    columns = {name: SUPPORTED_COLUMNS[name] for name in names}
    records = ColumnBatch(names, list(columns.values())).to_records()
    settings = {"time": "datetime64_array", "n_trees": 5}
    expected = Detector(**settings).process_many(records)
    assert Detector(**settings).process_many(create_frame(columns)) == expected


def test_matrix_matches_the_loop():
    matrix = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
    records = [{"x0": x0, "x1": x1, "x2": x2} for x0, x1, x2 in matrix.tolist()]
    assert Detector().process_many(matrix) == Detector().process_many(records)
