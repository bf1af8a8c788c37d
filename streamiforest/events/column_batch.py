"""A table of events stored by column, with adapters from data frames, Arrow and NumPy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from importlib.util import find_spec
from typing import Any, Self, overload

import numpy as np
lazy import pyarrow as pa

from streamiforest.array_types import BoolArray
from streamiforest.errors import EventError
from streamiforest.events.field_paths import build_records_from_columns

type Column = Any
"""A one-dimensional NumPy array, a `pyarrow.Array` or a list."""
type Record = dict[Any, Any]

_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_ITERATION_CHUNK_SIZE = 1024


class ColumnBatch(Sequence[Record]):
    """Consecutive events stored by column. As a sequence, it builds each row's dict on demand.

    Parameters
    ----------
    names : sequence
        The field name of each column.
    columns : sequence of numpy.ndarray, pyarrow.Array or list
        One-dimensional columns of equal length. They are not copied.
    row_count : int, optional
        Needed only if there are no columns.
    """

    def __init__(self, names: Sequence[Any], columns: Sequence[Column], row_count: int = 0) -> None:
        self.names = list(names)
        self.columns = list(columns)
        lengths = {len(column) for column in self.columns} or {row_count}
        if len(lengths) > 1 or len(self.names) != len(self.columns):
            raise EventError(
                f"expected {len(self.names)} columns of equal length; "
                f"got {len(self.columns)} with lengths {sorted(lengths)}"
            )
        self._row_count = lengths.pop()

    @classmethod
    def from_arrow(cls, table: Any) -> Self:
        """Wrap a `pyarrow.RecordBatch` or `pyarrow.Table`."""
        return cls(table.schema.names, [_combine_chunks(c) for c in table.columns], len(table))

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Self:
        """Wrap a record array, or a matrix whose columns are then named x0, x1 and so on."""
        if matrix.dtype.names and matrix.ndim == 1:
            return cls(matrix.dtype.names, [matrix[name] for name in matrix.dtype.names])
        if matrix.ndim != 2:
            raise EventError(f"expected an array of shape (events, fields); got {matrix.shape}")
        columns = matrix.T.tolist() if np.ma.isMaskedArray(matrix) else list(np.asarray(matrix).T)
        return cls([f"x{index}" for index in range(matrix.shape[1])], columns, len(matrix))

    @classmethod
    def from_frame(cls, native_frame: Any) -> Self:
        """Wrap a pandas, Polars or Arrow table. A pandas index is not read."""
        if type(native_frame).__module__.startswith("pyarrow"):
            return cls.from_arrow(native_frame)
        import narwhals  # slow to import, and most callers have no frames

        frame = narwhals.from_native(native_frame, eager_only=True)
        columns = list(map(_convert_series, frame.iter_columns()))
        return cls(list(map(str, frame.columns)), columns, len(frame))

    def __len__(self) -> int:
        return self._row_count

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> ColumnBatch: ...
    def __getitem__(self, index: int | slice) -> Record | ColumnBatch:
        selected = range(self._row_count)[index]
        if isinstance(selected, int):
            return self[selected : selected + 1].to_records()[0]
        return ColumnBatch(self.names, [column[index] for column in self.columns], len(selected))

    def __iter__(self) -> Iterator[Record]:
        for start in range(0, self._row_count, _ITERATION_CHUNK_SIZE):
            yield from self[start : start + _ITERATION_CHUNK_SIZE].to_records()

    @cached_property
    def columns_by_name(self) -> dict[Any, Column]:
        """The columns by their names."""
        return dict(zip(self.names, self.columns, strict=True))

    @cached_property
    def value_readers(self) -> dict[Any, Callable[[int], Any]]:
        """For each name, a function from a row index to the value that the row's dict holds."""
        return {name: _create_value_reader(column) for name, column in self.columns_by_name.items()}

    def select_rows(self, indices: Sequence[int] | np.ndarray) -> ColumnBatch:
        """Return the rows at `indices`. Much faster than indexing them one at a time."""
        index_array = np.asarray(indices, np.int64)
        columns = [take_values(column, index_array) for column in self.columns]
        return ColumnBatch(self.names, columns, len(index_array))

    def drop_column(self, name: Any) -> ColumnBatch:
        """Return a batch without the column `name`."""
        kept = [index for index, other in enumerate(self.names) if other != name]
        names, columns = [self.names[i] for i in kept], [self.columns[i] for i in kept]
        return ColumnBatch(names, columns, self._row_count)

    def get_values(self, name: Any) -> list[Any]:
        """Return the column `name` as the Python values that the rows' dicts hold."""
        return convert_to_list(self.columns_by_name[name])

    def to_records(self) -> list[Record]:
        """Return every row as a dict."""
        if not self.columns:
            return [{} for _ in range(self._row_count)]
        return build_records_from_columns(self.names, map(convert_to_list, self.columns))


class RowView(Mapping[Any, Any]):
    """One row of a `ColumnBatch`, which converts only the values that are looked up."""

    __slots__ = ("_readers", "_row_index")

    def __init__(self, batch: ColumnBatch, row_index: int) -> None:
        self._readers, self._row_index = batch.value_readers, row_index

    def __getitem__(self, name: Any) -> Any:
        return self._readers[name](self._row_index)

    def get(self, name: Any, default: Any = None) -> Any:
        """Return the value in the column `name`, or `default` if there is no such column."""
        return self._readers[name](self._row_index) if name in self._readers else default

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[Any]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class RowViews(Sequence[RowView]):
    """A range of a `ColumnBatch`'s rows, for reading a few fields of a few rows."""

    def __init__(self, batch: ColumnBatch, row_indices: range) -> None:
        self._batch, self._row_indices = batch, row_indices

    def __getitem__(self, index: int) -> RowView:  # type: ignore[override]
        return RowView(self._batch, self._row_indices[index])

    def __len__(self) -> int:
        return len(self._row_indices)


def view_events(events: Sequence[Any], start: int, stop: int) -> Sequence[Any]:
    """Return `events[start:stop]`, at a cost that does not depend on the number of columns."""
    if type(events) is ColumnBatch:
        return RowViews(events, range(start, stop))
    return events[start:stop]


def is_arrow_string(column: Any) -> bool:
    """Whether an Arrow column holds strings, in a layout that compute functions accept."""
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_arrow_number(column: Any) -> bool:
    """Whether an Arrow column holds integers or floats."""
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def read_arrow_values(column: Any, dtype: type[np.generic], null_value: Any) -> np.ndarray:
    """Return an Arrow column of integers, floats or timestamps, whose storage type is `dtype`.

    It reads the buffers itself, because `to_numpy` imports pandas, which is slow.
    """
    values = np.frombuffer(column.buffers()[1], dtype, column.offset + len(column))[column.offset :]
    return (
        np.where(read_arrow_validity(column), values, null_value) if column.null_count else values
    )


def read_arrow_validity(column: Any) -> BoolArray:
    """Return whether each value of an Arrow column is not null."""
    if not column.null_count:
        return np.ones(len(column), bool)
    bits = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
    return bits[column.offset : column.offset + len(column)].view(bool)


def take_values(column: Column, indices: np.ndarray) -> Column:
    """Return the values of `column` at `indices`, as a column of the same type."""
    if isinstance(column, list | tuple):
        return [column[index] for index in indices.tolist()]
    if isinstance(column, np.ndarray):
        return column[indices]
    # Passing a NumPy array would import pandas.
    buffer = pa.py_buffer(np.ascontiguousarray(indices, np.int64))
    return column.take(pa.Array.from_buffers(pa.int64(), len(indices), [None, buffer]))


def convert_to_list(column: Column) -> list[Any]:
    """Convert a column to Python values: durations to seconds, timestamps to microseconds."""
    if isinstance(column, list | tuple):
        return list(column)
    if isinstance(column, np.ndarray):
        if column.dtype.kind == "m":
            column = column / np.timedelta64(1, "s")
        elif column.dtype.kind == "M":
            column = column.astype("datetime64[us]")
        return list(column.tolist())
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    data_type = column.type
    if pa.types.is_duration(data_type):
        ticks = _TICKS_PER_SECOND[data_type.unit]
        return [None if n is None else n / ticks for n in column.cast(pa.int64()).to_pylist()]
    if pa.types.is_timestamp(data_type) and data_type.unit == "ns":
        column = column.cast(pa.timestamp("us", data_type.tz), safe=False)
    if pa.types.is_struct(data_type) and data_type.num_fields:
        names = [field.name for field in data_type]
        records = build_records_from_columns(names, map(convert_to_list, column.flatten()))
        if not column.null_count:
            return records
        validity = column.is_valid().to_pylist()
        return [record if valid else None for record, valid in zip(records, validity, strict=True)]
    # The option disables pyarrow's fast path, so only columns that may hold maps get it.
    options = {"maps_as_pydicts": "lossy"} if pa.types.is_nested(data_type) else {}
    return list(column.to_pylist(**options))


def _create_value_reader(column: Column) -> Callable[[int], Any]:
    if isinstance(column, np.ndarray):
        if column.ndim == 1 and column.dtype.kind in "fiub":
            return column.item
    elif isinstance(column, list | tuple):
        return column.__getitem__
    elif _is_json_type(column.type):
        return lambda index: column[index].as_py()
    return lambda index: convert_to_list(column[index : index + 1])[0]


@lru_cache(maxsize=256)
def _is_json_type(data_type: Any) -> bool:
    """Whether Arrow's own conversion of this type gives the values of `convert_to_list`."""
    if pa.types.is_struct(data_type):
        return all(_is_json_type(field.type) for field in data_type)
    is_other_type = pa.types.is_nested(data_type) or pa.types.is_dictionary(data_type)
    return not is_other_type and not pa.types.is_temporal(data_type)


def _combine_chunks(column: Any) -> Any:
    if not hasattr(column, "chunks"):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _convert_series(series: Any) -> Column:
    """Convert a Narwhals series without creating Python objects, where its type allows."""
    native_dtype = series.to_native().dtype
    if isinstance(native_dtype, np.dtype):
        return series.to_list() if native_dtype.kind == "O" else series.to_native().to_numpy()
    if series.dtype.is_float():
        return series.to_numpy()
    # Arrow has no type for Python objects, 128-bit integers or sparse arrays.
    is_arrow_type = not any(name in repr(series.dtype) for name in ("Object", "Unknown", "Int128"))
    if is_arrow_type and find_spec("pyarrow"):
        array = _combine_chunks(series.to_arrow())
        # An extension type, such as the intervals of `pandas.cut`, would become its storage type.
        if not isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
            return array
    return series.to_list()
