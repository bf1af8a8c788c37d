"""Conversion of dicts, arrays and data frames to float64 rows. Errors name the feature."""

import math
import operator
import reprlib
import struct
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from streamiforest.array_types import FloatArray
from streamiforest.errors import EventError
from streamiforest.forest.column_allocator import check_feature_count

type Features = Mapping[Any, Any]
type RowWriter = Callable[[Features, int], list[Hashable] | None]


def convert_to_float(name: Hashable, value: Any) -> float:
    """Return the value of feature `name` as a float, with NaN for a missing one."""
    if value is None or type(value).__name__ == "NAType":  # pandas.NA
        return math.nan
    try:
        if not isinstance(value, str | bytes | np.datetime64 | np.timedelta64 | np.complexfloating):
            return float(struct.unpack("d", struct.pack("d", value))[0])
    except struct.error:
        if isinstance(value, int):
            return math.inf if value > 0 else -math.inf
    raise EventError(
        f"feature {name!r} is {reprlib.repr(value)}, not a number; "
        "use Detector for text, times and nested events"
    )


def create_row_writer(column_indices: Mapping[Hashable, int], rows: FloatArray) -> RowWriter:
    """Return a function `write_row(x, row_index)` that writes an event to `rows[row_index]`.

    That function returns the features, if any, that have a value but no column. It is a closure
    because it runs twice for each event, and attribute access is slower.
    """
    column_count = rows.shape[1]
    names: list[Hashable] = [object() for _ in range(column_count)]  # unique keys for free columns
    for name, column_index in column_indices.items():
        names[column_index] = name
    defaults: dict[Hashable, Any] = dict.fromkeys(names, math.nan)
    pack_into, buffer = struct.Struct(f"{column_count}d").pack_into, rows.data
    packers = [partial(pack_into, buffer, 8 * column_count * index) for index in range(len(rows))]
    get_values: Callable[[Features], Any] = (
        operator.itemgetter(*names) if column_count > 1 else lambda x: [x[name] for name in names]
    )

    cached_event: Features | None = None
    cached_index = 0

    def write_row(x: Features, row_index: int) -> list[Hashable] | None:
        nonlocal cached_event, cached_index
        if type(x) is dict and len(x) <= column_count:
            try:
                if row_index == cached_index and x == cached_event:  # learn_one after score_one
                    return None
                cached_event = None
                if len(x) == column_count:
                    packers[row_index](*get_values(x))
                elif unknown_names := _write_irregular_row(x, defaults, packers[row_index]):
                    return unknown_names
                cached_event, cached_index = x.copy(), row_index
                return None
            except KeyError, TypeError, ValueError, struct.error:
                pass
        cached_event = None
        return _write_irregular_row(x, defaults, packers[row_index])

    return write_row


def _write_irregular_row(
    x: Features, defaults: Features, pack_values: Callable[..., None]
) -> list[Hashable] | None:
    """Write an event that has missing features, unknown features or values of other types."""
    if not hasattr(x, "keys"):
        raise EventError(f"`x` must be a dict of numbers, not {type(x).__name__}")
    merged, column_count = {**defaults, **x}, len(defaults)
    values = [math.nan if value is None else value for value in merged.values()]
    if len(values) == column_count:
        try:
            pack_values(*values)
            return None
        except struct.error:
            pass
    check_feature_count(len(x))
    values = [
        value if type(value) is float else convert_to_float(name, value)
        for name, value in zip(merged, values, strict=True)
    ]
    pack_values(*values[:column_count])
    unknown_items = zip(list(merged)[column_count:], values[column_count:], strict=True)
    return [name for name, value in unknown_items if not math.isnan(value)]


def read_table(table: Any) -> tuple[list[Hashable] | None, Any]:
    """Return a frame's column names (None for an array), and its values as a 2-D numeric array."""
    if hasattr(table, "columns") and not isinstance(table, np.ndarray):
        return _read_frame(table)
    try:
        is_masked = hasattr(table, "mask")
        values = np.ma.filled(table.astype(float), np.nan) if is_masked else np.asarray(table)
    except ValueError as error:
        raise EventError(f"`X` is not a table of numbers: {error}") from None
    if values.shape == (0,):
        values = values.reshape(0, 0)
    if values.ndim != 2:
        raise EventError(f"`X` must be a 2-D array or a data frame; its shape is {values.shape}")
    check_feature_count(values.shape[1])
    if values.dtype.kind not in "biuf":
        cells = values if isinstance(table, np.ndarray) else np.array(table, object)
        values = np.array([_convert_column(*item) for item in enumerate(cells.T)]).T
    return None, values


def _read_frame(table: Any) -> tuple[list[Hashable], Any]:
    import narwhals.stable.v2 as nw  # slow to import, and only frames need it

    try:
        frame = nw.from_native(table, eager_only=True)
    except (TypeError, ValueError) as error:
        raise EventError(f"`X` cannot be read as a data frame: {error}") from None
    check_feature_count(len(frame.columns))
    values = np.empty((len(frame.columns), len(frame)))
    for column, series in zip(values, frame.iter_columns(), strict=True):
        cells = series.to_numpy()
        column[:] = cells if cells.dtype.kind in "biuf" else _convert_column(series.name, cells)
    return list(frame.columns), values.T


def _convert_column(name: Hashable, cells: Any) -> FloatArray:
    return np.array([convert_to_float(name, cell) for cell in cells], np.float64)
