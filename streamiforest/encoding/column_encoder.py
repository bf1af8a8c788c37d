"""Encoding of a `ColumnBatch` into rows of raw values, with the results of `RecordEncoder`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from streamiforest.array_types import BoolArray, FloatArray
from streamiforest.encoding.event_time import NO_TIMESTAMP, EventTimeExtractor
from streamiforest.encoding.value_encoders import FieldEncoder
from streamiforest.errors import EventError
from streamiforest.events.column_batch import (
    Column,
    ColumnBatch,
    convert_to_list,
    is_arrow_number,
    is_arrow_string,
    read_arrow_validity,
    read_arrow_values,
)
from streamiforest.events.envelopes import JSON_OPENERS
from streamiforest.events.field_paths import PathFilter, decode_members
from streamiforest.events.limits import MAX_DEPTH, MAX_FIELDS
from streamiforest.events.scalars import JsonScalar, normalize_scalar, truncate_text
from streamiforest.events.time_columns import TimeColumns
from streamiforest.events.time_text import Timestamp
from streamiforest.schema.feature_layout import TIME_COLUMN, UTC_OFFSET_COLUMN
from streamiforest.schema.tracker import SchemaTracker

_PRESENCE_ENCODER = FieldEncoder(None)
_MAX_SPARSITY = 4


class UnsupportedColumnError(Exception):
    """A column holds containers, so the batch must be encoded one record at a time."""


class _EncodedBatch(NamedTuple):
    raw_columns: FloatArray
    """Shape (width, row_count). The key and entity columns are left to `RowTracker`."""
    has_unknown_fields: BoolArray
    """For each row, whether the schema must register a field of it."""
    leaf_columns: dict[str, Column]
    has_times: bool
    """Whether `raw_columns` has the times, which otherwise are parsed one by one."""


class ColumnEncoder:
    """Encodes a whole batch at once, and hands its rows out in chunks."""

    def __init__(
        self,
        field_encoders: Mapping[str, FieldEncoder],
        row_width: int,
        schema: SchemaTracker,
        time_extractor: EventTimeExtractor,
    ) -> None:
        self._field_encoders, self._row_width = field_encoders, row_width
        self._schema, self._time = schema, time_extractor
        self._batch: ColumnBatch | None = None
        self._encoded: _EncodedBatch | None = None
        self._numeric_paths: set[str] = set()

    def encode_rows(
        self,
        batch: ColumnBatch,
        times: Sequence[Any] | None,
        row_indices: range,
        raw_values: FloatArray,
        event_count: int,
    ) -> tuple[int, EventError | None] | None:
        """Write the rows `row_indices`, which follow `event_count` events, to `raw_values`.

        Returns the number of rows written and the error of the next one, if it is invalid.
        Returns None, and changes nothing, if the rows must be encoded as records.
        """
        start, stop = row_indices.start, row_indices.stop
        if not start or batch is not self._batch:
            try:
                self._batch, self._encoded = batch, self._encode_batch(batch)
            except UnsupportedColumnError:
                self._batch, self._encoded = batch, None
        encoded = self._encoded
        if stop == len(batch):
            self._batch = self._encoded = None
        if encoded is None or encoded.has_unknown_fields[start:stop].any():
            return None
        raw_values[: stop - start] = encoded.raw_columns[:, start:stop].T
        row_count, error = stop - start, None
        if times is not None or not encoded.has_times:
            time_column = encoded.leaf_columns.get(self._time.field or "")
            values = [None] * row_count
            if self._time.field and time_column is not None:
                values = convert_to_list(time_column[start:stop])
            for index, time in enumerate(times[start:stop] if times else ()):
                values[index] = values[index] if time is None else time
            row_count, error = self._encode_times(values, raw_values)
        if self._schema.is_sampling(event_count):
            samples = {
                path: _normalize_column(column[start : start + row_count])
                for path, column in encoded.leaf_columns.items()
                if path in self._schema.state.fields
            }
            self._schema.sample_columns(samples, row_count, event_count)
        return row_count, error

    def select_spot_paths(self, paths: Sequence[str]) -> list[str]:
        """Leave out the numeric fields whose columns in the latest batch cannot hold a unit."""
        return [path for path in paths if path not in self._numeric_paths]

    def _encode_batch(self, batch: ColumnBatch) -> _EncodedBatch:
        path_filter = self._schema.path_filter
        leaves = list(_flatten_columns(batch.names, batch.columns, path_filter, "", 1))
        has_duplicates = len({path for path, _ in leaves}) < len(leaves)
        # Objects count towards the limit too. This counts each once for every leaf in it.
        if has_duplicates or sum(path.count(".") + 1 for path, _ in leaves) > MAX_FIELDS:
            raise UnsupportedColumnError
        raw_columns = np.full((self._row_width, len(batch)), np.nan)
        has_unknown_fields = np.zeros(len(batch), bool)
        self._numeric_paths = set()
        for path, column in leaves:
            encoder = self._field_encoders.get(path)
            if encoder is None and (column is None or path in path_filter.opaque_paths):
                has_unknown_fields[:] = True  # A reserved or ignored field is registered if null.
            elif column is not None:
                values = _encode_column(column, encoder or _PRESENCE_ENCODER)
                if encoder is None:
                    has_unknown_fields |= ~np.isnan(values)
                elif encoder.column is not None:
                    raw_columns[encoder.column] = values
                    if encoder.is_numeric and _is_numeric_column(column):
                        self._numeric_paths.add(path)
        leaf_columns = {path: column for path, column in leaves if column is not None}
        times: TimeColumns | Timestamp | None = None if self._time.is_enabled else NO_TIMESTAMP
        if self._time.field and self._time.field in leaf_columns:
            times = self._time.parse_column(leaf_columns[self._time.field])
        if times is not None:
            raw_columns[TIME_COLUMN], raw_columns[UTC_OFFSET_COLUMN] = times
        return _EncodedBatch(raw_columns, has_unknown_fields, leaf_columns, times is not None)

    def _encode_times(
        self, values: list[Any], raw_values: FloatArray
    ) -> tuple[int, EventError | None]:
        """Parse `values` up to the first invalid one, into the leading rows."""
        timestamps, error = [], None
        try:
            for value in values:
                timestamps.append(self._time.extract_timestamp({}, value))
        except EventError as event_error:
            error = event_error.with_traceback(None)
        if timestamps:
            raw_values[: len(timestamps), [TIME_COLUMN, UTC_OFFSET_COLUMN]] = timestamps
        return len(timestamps), error


def _normalize_column(column: Column) -> list[JsonScalar]:
    is_float_array = isinstance(column, np.ndarray) and column.dtype.kind == "f"
    if is_float_array and column.itemsize <= 8 and not np.isnan(column).any():
        return convert_to_list(column)
    return list(map(normalize_scalar, convert_to_list(column)))


def _is_numeric_column(column: Column) -> bool:
    """Whether the column's type holds only numbers and booleans."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "fiub"
    return not isinstance(column, list | tuple) and (
        is_arrow_number(column) or pa.types.is_boolean(column.type)
    )


def _split_object_column(column: Column) -> tuple[list[Any], list[Column]] | None:
    """Return the keys and child columns of an Arrow struct or a list of dicts; else None."""
    if isinstance(column, np.ndarray):
        return None
    if not isinstance(column, list | tuple):
        is_struct = pa.types.is_struct(column.type)
        return ([field.name for field in column.type], column.flatten()) if is_struct else None
    if type(column[0]) is not dict or not {dict, NoneType}.issuperset(map(type, column)):
        return None
    objects = [value or {} for value in column]
    keys = list(dict.fromkeys(chain.from_iterable(objects)))
    # Sparse keys would make the child columns much larger than the dicts.
    if len(keys) * len(objects) > _MAX_SPARSITY * sum(map(len, objects)):
        raise UnsupportedColumnError
    return keys, [[members.get(key) for members in objects] for key in keys]


def _flatten_columns(
    names: Sequence[Any],
    columns: Sequence[Column],
    path_filter: PathFilter,
    prefix: str,
    depth: int,
) -> Iterator[tuple[str, Column | None]]:
    """Yield each leaf column with its dotted path. An ignored column is None."""
    is_envelope = "schema" in names and "payload" in names
    if depth > MAX_DEPTH or is_envelope or (depth > 1 and "scale" in names and "value" in names):
        raise UnsupportedColumnError
    for name, column in zip(names, columns, strict=True):
        path = truncate_text(f"{prefix}{name}")
        if path_filter.is_ignored and path_filter.is_ignored(path):
            yield path, None
        elif (children := _split_object_column(column)) is None:
            yield path, column
        elif path in path_filter.opaque_paths:
            raise UnsupportedColumnError
        else:
            yield from _flatten_columns(*children, path_filter, path + ".", depth + 1)


def _encode_column(column: Column, encoder: FieldEncoder) -> FloatArray:
    if isinstance(column, list | tuple):
        return _encode_values(column, encoder)
    if not isinstance(column, np.ndarray):
        return _encode_arrow_column(column, encoder)
    if column.ndim == 1 and column.dtype.kind == "M" and encoder.hashes is None:
        return np.where(np.isnat(column) | encoder.is_numeric, np.nan, 1.0)
    if column.ndim > 1 or column.dtype.kind not in "fiub":
        return _encode_values(convert_to_list(column), encoder)
    if encoder.is_numeric:
        return column
    if encoder.hashes is None:
        return np.where(np.isnan(column), np.nan, 1.0)
    distinct_values, indices = np.unique(column, return_inverse=True)
    return _encode_values(distinct_values.tolist(), encoder)[indices]


def _encode_arrow_column(column: Any, encoder: FieldEncoder) -> FloatArray:
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    is_string, is_numeric = is_arrow_string(column), _is_numeric_column(column)
    if is_numeric and encoder.hashes is None:
        numbers = read_arrow_values(column.cast(pa.float64(), safe=False), np.float64, np.nan)
        return _encode_column(numbers, encoder)
    is_presence = encoder.hashes is None and not encoder.is_numeric
    if is_presence and (pa.types.is_temporal(column.type) or (is_string and _are_words(column))):
        return np.where(read_arrow_validity(column), 1.0, np.nan)
    if is_string or pa.types.is_integer(column.type):
        column = column.dictionary_encode()
    if pa.types.is_dictionary(column.type) and len(column.dictionary) <= len(column):
        codes = _encode_values([*convert_to_list(column.dictionary), None], encoder)
        return codes[read_arrow_values(column.indices.cast(pa.int64()), np.int64, -1)]  # type: ignore[no-any-return]
    return _encode_values(convert_to_list(column), encoder)


def _encode_values(values: Sequence[Any], encoder: FieldEncoder) -> FloatArray:
    value_types = set(map(type, values)) - {NoneType}
    has_plain_types = value_types <= {str, int}
    if encoder.is_numeric and value_types <= {float, int, bool}:
        try:
            return np.array(values, np.float64)
        except OverflowError:
            pass
    elif encoder.hashes is not None and has_plain_types:
        hashes = np.fromiter(map(encoder.hashes.__getitem__, values), np.float64, len(values))
        if hashes.all():
            return hashes
    elif not encoder.is_numeric and value_types == {str}:
        texts = [value for value in values if value is not None]
        is_printable = min(texts) >= "!" and max(texts) < "{"
        if is_printable and not any(map(str.startswith, texts, repeat(JSON_OPENERS))):
            return np.array([math.nan if value is None else 1.0 for value in values])
    if any(decode_members(value) is not None for value in values):
        raise UnsupportedColumnError
    return np.array([*map(encoder.convert, map(normalize_scalar, values))], np.float64)


def _are_words(column: Any) -> bool:
    """Whether, by their first characters, no strings in an Arrow column are blank or JSON."""
    low, high = pc.min_max(column).as_py().values()
    if low is None or low < "!" or high >= "{":
        return False
    return not any(
        low[: len(opener)] <= opener <= high and pc.any(pc.starts_with(column, opener)).as_py()
        for opener in JSON_OPENERS
    )
