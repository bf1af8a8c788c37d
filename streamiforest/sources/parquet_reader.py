"""Reads Parquet, one slice of a row group at a time."""

from collections.abc import Iterator
from typing import IO, Any

from streamiforest.errors import MissingExtraError
from streamiforest.events.column_batch import ColumnBatch
from streamiforest.events.limits import MAX_FIELDS
from streamiforest.sources.source import Event, InputError, RecordBatch, RejectedRecord, Source

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
except ImportError:
    raise MissingExtraError("Reading Parquet", "parquet") from None

_MAX_BATCH_ROWS = 8192
_MAX_BATCH_CELLS = 400_000
# Appending by slice needs no Arrow scalar, whose construction imports pandas.
_END_OF_TEXT = 1000
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_READ_ERRORS = (pa.ArrowException, OSError, ValueError, ArithmeticError, KeyError)


def open_parquet(file: IO[bytes]) -> Source:
    """Open a Parquet file, which must be seekable."""
    reader = _ParquetReader(file)
    return Source(reader.read_batches(), "row", reader.names, get_progress=reader.get_progress)


class _ParquetReader:
    def __init__(self, file: IO[bytes]) -> None:
        try:
            self._file = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
            names = self._file.schema_arrow.names
        except _READ_ERRORS as error:
            raise InputError(f"not a readable Parquet file: {error}") from None
        # An index that pandas stored without a name is not part of the data.
        self.names = [name for name in names if not name.startswith("__index_level_")]
        if (column_count := len(self.names)) > MAX_FIELDS:
            raise InputError(f"{column_count:,} columns are more than the limit of {MAX_FIELDS:,}")
        self._batch_size = min(_MAX_BATCH_ROWS, _MAX_BATCH_CELLS // max(1, column_count))
        self._row_count = 0

    def get_progress(self) -> float:
        total_row_count: int = self._file.metadata.num_rows
        return self._row_count / total_row_count if total_row_count else 1.0

    def read_batches(self) -> Iterator[RecordBatch]:
        """Yield each row as an event or a rejection. A corrupt row group does not end the file."""
        for group_index in range(self._file.num_row_groups):
            group_end = self._row_count + self._file.metadata.row_group(group_index).num_rows
            try:
                for rows in self._file.iter_batches(
                    self._batch_size, [group_index], self.names, use_threads=False
                ):
                    yield _convert_batch(rows, self._advance_positions(len(rows)))
                cause = f"row group {group_index} has fewer rows than it declares"
            except _READ_ERRORS as error:
                cause = f"row group {group_index} is corrupt: {str(error).strip()}"
            while (lost_count := min(group_end - self._row_count, _MAX_BATCH_ROWS)) > 0:
                positions = self._advance_positions(lost_count)
                yield RecordBatch(rejections=[RejectedRecord(p, cause, "") for p in positions])

    def _advance_positions(self, row_count: int) -> range:
        self._row_count += row_count
        return range(self._row_count - row_count + 1, self._row_count + 1)


def _convert_batch(rows: pa.RecordBatch, positions: range) -> RecordBatch:
    """Convert `rows` to events, and reject each row with a value that cannot be converted."""
    try:
        return RecordBatch(_convert_rows(rows), positions)
    except _READ_ERRORS:
        pass
    events: list[Event] = []
    kept_positions, rejections = [], []
    for index, position in enumerate(positions):
        try:
            events += _convert_rows(pa.concat_batches([rows.slice(index, 1)]))
            kept_positions.append(position)
        except _READ_ERRORS as error:
            rejections.append(RejectedRecord(position, f"a value cannot be read: {error}", ""))
    return RecordBatch(events, kept_positions, rejections=rejections)


def _convert_rows(rows: pa.RecordBatch) -> ColumnBatch:
    """Return columns whose every value has a Python form, or raise one of `_READ_ERRORS`."""
    columns = list(map(_convert_temporal_values, rows.columns))
    for column in columns:
        column.validate(full=True)  # Parquet does not check that text is UTF-8.
    return ColumnBatch(rows.schema.names, columns, len(rows))


def _convert_temporal_values(array: Any) -> Any:
    """Convert times to text and durations to seconds, as JSON holds them, at every depth."""
    data_type = array.type
    if pa.types.is_dictionary(data_type):
        return _convert_temporal_values(array.dictionary_decode())
    if pa.types.is_duration(data_type):
        ticks = array.cast(pa.int64()).to_numpy(zero_copy_only=False)
        return pa.array(ticks / _TICKS_PER_SECOND[data_type.unit], from_pandas=True)
    if pa.types.is_timestamp(data_type) and data_type.tz == "UTC":  # Avoids a slow zone lookup.
        text = array.cast(pa.timestamp(data_type.unit)).cast(pa.string())
        return pc.binary_replace_slice(text, _END_OF_TEXT, _END_OF_TEXT, "Z")
    if pa.types.is_temporal(data_type):
        return array.cast(pa.string())
    if not pa.types.is_nested(data_type):
        return array
    mask = array.is_null()
    if pa.types.is_struct(data_type):
        members = list(map(_convert_temporal_values, array.flatten()))
        return pa.StructArray.from_arrays(members, data_type.names, mask=mask)
    if pa.types.is_map(data_type) and not pa.types.is_nested(data_type.key_type):
        keys, items = map(_convert_temporal_values, (array.keys, array.items))
        return pa.MapArray.from_arrays(array.offsets, keys, items, mask=mask)
    array = array.cast(pa.large_list(data_type.value_field))
    values = _convert_temporal_values(array.values)
    return pa.LargeListArray.from_arrays(array.offsets, values, mask=mask)
