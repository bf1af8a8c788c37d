import datetime as dt

import numpy as np
import pyarrow as pa
import pytest

from streamiforest.events.column_batch import convert_to_list
from streamiforest.events.time_columns import parse_time_column
from streamiforest.events.timestamps import TimestampParser

# They lie on both sides of a change to daylight saving time.
TEXTS = ["2024-03-10T01:59:59.123456", "2024-03-10 08:00:00", "2024-07-01T12:00"]
DATETIMES = np.array(TEXTS, "datetime64[ns]")


def add_zone(*zones):
    return [text + zones[index % len(zones)] for index, text in enumerate(TEXTS)]


@pytest.mark.parametrize(
    "column",
    [
        *(TEXTS, add_zone("Z"), add_zone("+05:30", "-03:00"), [1_700_000_000, 1.7e9 + 0.5]),
        *(pa.array([*add_zone(zone), None]) for zone in ("", "Z", "-03:30", "+0800")),
        pa.array(add_zone("+01:00", "+02:00")),
        pa.array([1_700_000_000_123_456_789, None]),
        DATETIMES,
        pa.array(DATETIMES).cast(pa.timestamp("ns", "America/New_York")),
        pa.array([1_700_000_000, None], pa.timestamp("s", "+09:00")),
        [dt.datetime(2024, 1, 1, tzinfo=dt.UTC)],
    ],
)
def test_column_equals_parsing_each_value(column):
    expected = [
        TimestampParser().parse_timestamp(v) or (np.nan, 0) for v in convert_to_list(column)
    ]
    np.testing.assert_array_equal(np.transpose(parse_time_column(column)), expected)


@pytest.mark.parametrize("create_column", [list, pa.array])
@pytest.mark.parametrize(
    "values",
    [
        [20240131],
        ["20240131"],
        [1.7e9, 1.7e12],
        add_zone("", "Z"),
        [*TEXTS, "soon"],
        ["01/02/2024"],
    ],
)
def test_values_that_need_the_parser_are_declined(create_column, values):
    assert parse_time_column(create_column(values)) is None
