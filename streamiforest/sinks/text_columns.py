"""Joins columns of encoded values into lines, without a Python object for each row."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
lazy import pyarrow as pa

from streamiforest.array_types import IntArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.events.column_batch import Column, ColumnBatch

_NEWLINE = np.uint8(ord("\n"))


class TextColumn(NamedTuple):
    """The text of row `i` is `data[starts[i] : stops[i]]`."""

    data: bytes
    starts: IntArray
    stops: IntArray

    @classmethod
    def from_lines(cls, data: bytes) -> Self:
        """Make a row of each line of `data`, without the newline that must end it."""
        (stops,) = (_view_bytes(data) == _NEWLINE).nonzero()
        starts = np.zeros(len(stops), np.int64)
        starts[1:] = stops[:-1] + 1
        return cls(data, starts, stops)

    @classmethod
    def from_texts(cls, texts: Sequence[bytes]) -> Self:
        """Make a row of each of `texts`."""
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        stops = lengths.cumsum()
        return cls(b"".join(texts), stops - lengths, stops)

    def select_rows(self, indices: IntArray) -> TextColumn:
        return TextColumn(self.data, self.starts[indices], self.stops[indices])


type LinePart = bytes | TextColumn
"""Bytes are repeated in every row."""


def join_columns(parts: Sequence[LinePart], row_count: int) -> memoryview:
    """Return the text of each of `parts` for the first row, then for the second, and so on."""
    columns: list[tuple[bytes, TextColumn]] = []
    prefix = b""
    for part in (*parts, TextColumn(b"", *np.zeros((2, row_count), np.int64))):
        if isinstance(part, bytes):
            prefix += part
        else:
            columns.append((prefix, part))
            prefix = b""
    lengths = np.full(row_count, sum(len(prefix) for prefix, _ in columns), np.int64)
    for _, column in columns:
        lengths += column.stops
        lengths -= column.starts
    output, output_offsets = np.empty(lengths.sum(), np.uint8), lengths.cumsum() - lengths
    for prefix, (data, starts, stops) in columns:
        _write_column(_view_bytes(prefix), _view_bytes(data), starts, stops, output, output_offsets)
    return output.data


def split_struct_column(column: Column) -> ColumnBatch | None:
    """Return the fields of an Arrow struct column without nulls, or None for any other column."""
    names = getattr(getattr(column, "type", None), "names", None)
    return ColumnBatch(names, column.flatten()) if names and not column.null_count else None


def read_string_column(column: Column) -> TextColumn | None:
    """Return the text of an Arrow string column without nulls, or None for any other column."""
    if not hasattr(column, "type") or not pa.types.is_string(column.type) or column.null_count:
        return None
    _, offsets, characters = column.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset).astype(np.int64)
    data = bytes(memoryview(characters)[bounds[0] : bounds[-1]])
    bounds -= bounds[0]
    return TextColumn(data, bounds[:-1], bounds[1:])


def _view_bytes(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)


@compile_without_refcounts
def _write_column(
    prefix: np.ndarray,
    data: np.ndarray,
    starts: IntArray,
    stops: IntArray,
    output: np.ndarray,
    output_offsets: IntArray,
) -> None:
    """Write `prefix` and each row's text to `output` at the row's offset, and advance that."""
    for row in range(len(output_offsets)):
        text, target = data[starts[row] : stops[row]], output[output_offsets[row] :]
        for index in range(len(prefix)):
            target[index] = prefix[index]
        target = target[len(prefix) :]
        for index in range(len(text)):
            target[index] = text[index]
        output_offsets[row] += len(prefix) + len(text)
