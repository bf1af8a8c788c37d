"""The types that every reader takes and returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamiforest.errors import StreamiforestError
lazy from streamiforest.events.column_batch import ColumnBatch

STANDARD_INPUT = "-"
INPUT_FORMATS = ("csv", "jsonl", "json", "parquet", "xlsx", "log", "influx", "prometheus", "otlp")

Event = dict[str, Any]


class InputError(StreamiforestError):
    """The input as a whole cannot be read, or its meaning is ambiguous."""


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input. A parameter that is None is inferred from the input's first bytes.

    Parameters
    ----------
    input_format : str, optional
        One of `INPUT_FORMATS`.
    encoding : str, optional
        Name of a Python text codec.
    delimiter : str, optional
        The character between the cells of a CSV row.
    decimal : {".", ","}, optional
        The decimal mark of a CSV table.
    header_line : int, optional
        Line number of a table's header, from 1. 0 means that there is no header.
    line_pattern : str, optional
        Regular expression whose named groups are the fields of a log line.
    text_columns : frozenset of str
        Columns to keep as text, even if their cells are numeric.
    known_fields : frozenset of str
        Field names from the settings and the saved state. A column whose name differs from one of
        them only in letter case is renamed to it.
    """

    input_format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    line_pattern: str | None = None
    text_columns: frozenset[str] = frozenset()
    known_fields: frozenset[str] = frozenset()


class RejectedRecord(NamedTuple):
    """A line, record or row that could not be scored."""

    position: int
    cause: str
    text: str


@dataclass
class RecordBatch:
    """Consecutive events, and the records that were rejected among them.

    Attributes
    ----------
    events : list of dict, or ColumnBatch
        A table's batch is stored by column, and builds a row's dict only on access.
    positions : sequence of int
        Each event's line, record or row number, from 1.
    texts : sequence of str, optional
        Each event's source text.
    encoded_events : sequence of bytes, optional
        Each event as one line of valid JSON, which a sink may write without encoding it again.
    rejections : list of RejectedRecord
    """

    events: Sequence[Event] = field(default_factory=list)
    positions: Sequence[int] = ()
    texts: Sequence[str] | None = None
    encoded_events: Sequence[bytes] | None = None
    rejections: list[RejectedRecord] = field(default_factory=list)

    def select_rows(self, indices: Sequence[int]) -> RecordBatch:
        """Return a batch of the events at `indices`, with the same `rejections` list."""
        events = self.events
        return RecordBatch(
            events.select_rows(indices)
            if isinstance(events, ColumnBatch)
            else [events[i] for i in indices],
            [self.positions[i] for i in indices],
            self.texts and [self.texts[i] for i in indices],
            self.encoded_events and [self.encoded_events[i] for i in indices],
            self.rejections,
        )


@dataclass
class Source:
    """An open input.

    Attributes
    ----------
    batches : iterator of RecordBatch
    position_unit : {"line", "record", "row"}
        What a batch's `positions` count.
    columns : sequence of str, optional
        The top-level field names, if the format declares them.
    notes : list of str
        What the reader assumed or skipped, for the user. It may grow during reading.
    time_field : str, optional
        The field that holds each event's time, if the format defines one.
    by_field : str, optional
        The field that names each event's series, if the format interleaves unlike series.
    get_progress : callable
        Returns the fraction of the input that has been read, or None if its length is unknown.
    """

    batches: Iterator[RecordBatch]
    position_unit: str = "line"
    columns: Sequence[str] | None = None
    notes: list[str] = field(default_factory=list)
    time_field: str | None = None
    by_field: str | None = None
    get_progress: Callable[[], float | None] = lambda: None
