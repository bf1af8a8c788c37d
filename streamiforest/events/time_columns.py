"""Vectorized parsing of a column of times, for the formats that need no inference."""

import re
from datetime import UTC, datetime, timedelta
from itertools import repeat
from operator import itemgetter, sub
from typing import Any

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from streamiforest.array_types import FloatArray
from streamiforest.events.column_batch import (
    Column,
    is_arrow_number,
    is_arrow_string,
    read_arrow_values,
)
from streamiforest.events.time_text import EPOCH
from streamiforest.events.timestamps import MAX_RECENT_SECONDS, MIN_RECENT_SECONDS

type TimeColumns = tuple[FloatArray, FloatArray]
"""Epoch seconds, with NaN for a missing time, and UTC offsets in seconds."""

# From 1685 to 2255, a count of microseconds is exact as a float.
_MAX_MICROSECONDS = 2**53
_ZONE_SUFFIX = re.compile(r"(?:Z|[+-]\d\d:?\d\d)$")


def parse_time_column(column: Column) -> TimeColumns | None:
    """Parse a non-empty column as a `TimestampParser` with no `time_format` would.

    Returns None unless all values are datetimes, ISO 8601 text, or recent epoch times in one unit.
    These are valid, and neither depend on the parser's state nor change it.
    """
    if isinstance(column, list | tuple):
        return _parse_list(column)
    if isinstance(column, np.ndarray):
        return _parse_array(column)
    return _parse_arrow_array(column)


def _parse_list(values: Any) -> TimeColumns | None:
    value_types = set(map(type, values))
    if value_types <= {int, float}:
        return _parse_array(np.array(values))
    if value_types == {str} and set(map(itemgetter(slice(4, 5)), values)) == {"-"}:
        try:
            values = list(map(datetime.fromisoformat, values))
        except ValueError:
            return None
    elif value_types != {datetime}:
        return None
    is_naive = values[0].tzinfo is None
    try:  # The subtraction fails for a mix of naive and aware times.
        seconds = _count_seconds(
            map(sub, values, repeat(EPOCH.replace(tzinfo=None if is_naive else UTC)))
        )
    except TypeError:
        return None
    if is_naive:
        return seconds, np.zeros(len(seconds))
    return seconds, _count_seconds(map(datetime.utcoffset, values))


def _parse_array(array: np.ndarray) -> TimeColumns | None:
    if array.dtype.kind == "M":
        microseconds = array.astype("datetime64[us]").view(np.int64).astype(np.float64)
        microseconds[np.isnat(array)] = np.nan
        if not (np.abs(microseconds) >= _MAX_MICROSECONDS).any():
            return microseconds / 1e6, np.zeros(len(array))
    elif array.dtype.kind in "fiu":
        numbers = array.astype(np.float64)
        low, high = np.fmin.reduce(numbers), np.fmax.reduce(numbers)
        for ticks in (1.0, 1e3, 1e6, 1e9):
            if low / ticks >= MIN_RECENT_SECONDS and high / ticks < MAX_RECENT_SECONDS:
                return numbers / ticks, np.zeros(len(array))
    return None


def _parse_arrow_array(array: Any) -> TimeColumns | None:
    if is_arrow_string(array):
        return _parse_arrow_strings(array) or _parse_list(array.to_pylist())
    if is_arrow_number(array):
        return _parse_array(
            read_arrow_values(array.cast(pa.float64(), safe=False), np.float64, np.nan)
        )
    if not pa.types.is_timestamp(array.type):
        return None
    if array.type.unit == "ns":
        array = array.cast(pa.timestamp("us", array.type.tz), safe=False)
    utc_times = _read_timestamps(array)
    times = _parse_array(utc_times)
    if times is None or array.type.tz is None:
        return times
    offsets = _read_timestamps(pc.local_timestamp(array)) - utc_times
    return times[0], np.nan_to_num(offsets / np.timedelta64(1, "s"))


def _read_timestamps(array: Any) -> np.ndarray:
    not_a_time = np.iinfo(np.int64).min
    return read_arrow_values(array, np.int64, not_a_time).view(f"datetime64[{array.type.unit}]")


def _parse_arrow_strings(array: Any) -> TimeColumns | None:
    """Parse ISO 8601 text that has no zone, or one zone throughout."""
    match = _ZONE_SUFFIX.search(array[0].as_py() or "")
    if match and not pc.all(pc.ends_with(array, match[0])).as_py():
        return None
    try:
        zone = datetime.fromisoformat(f"2000-01-01T00:00{match[0]}").tzinfo if match else None
        timestamps = array.cast(pa.timestamp("us", "UTC" if match else None))
    except ValueError:
        return None
    times = _parse_array(_read_timestamps(timestamps))
    if times is not None and zone is not None:
        times[1][~np.isnan(times[0])] = (zone.utcoffset(None) or timedelta()).total_seconds()
    return times


def _count_seconds(durations: Any) -> FloatArray:
    return np.fromiter(map(timedelta.total_seconds, durations), np.float64)
