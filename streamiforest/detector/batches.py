"""Splitting of an iterable, a data frame or a matrix of events into batches of bounded size."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np

from streamiforest.errors import EventError
from streamiforest.events.column_batch import ColumnBatch

_RECORDS_PER_BATCH = 4096
# Each column has a fixed cost per batch, so batches of columns are longer.
_MAX_ROWS_PER_COLUMN_BATCH = 32_768
_MAX_CELLS_PER_COLUMN_BATCH = 1_000_000


def generate_batches(
    events: Any, times: Iterable[Any] | None
) -> Iterator[tuple[Sequence[Any], list[Any] | None]]:
    """Yield lists of events or `ColumnBatch`es, each with its part of `times`, or None."""
    if isinstance(events, np.ndarray) and (events.ndim > 1 or events.dtype != object):
        events = ColumnBatch.from_matrix(events)
    elif hasattr(events, "columns") and not isinstance(events, ColumnBatch):
        events = ColumnBatch.from_frame(events)
    if isinstance(events, Mapping | str | bytes) or not isinstance(events, Iterable):
        raise EventError(f"expected many events or a data frame, not {type(events).__name__}")
    if isinstance(events, Iterator):  # it may yield the same dict repeatedly
        events = (event.copy() if type(event) is dict else event for event in events)
    time_list = None if times is None else list(times)
    if time_list is not None:
        if isinstance(events, Sized):
            _check_lengths(len(events), len(time_list))
        else:
            events = _generate_counted_events(iter(events), len(time_list))
    start = 0
    for batch in (_split_columns if isinstance(events, ColumnBatch) else _split_records)(events):
        yield batch, None if time_list is None else time_list[start : start + len(batch)]
        start += len(batch)


def _split_columns(events: Any) -> Iterator[Sequence[Any]]:
    row_limit = max(1, _MAX_CELLS_PER_COLUMN_BATCH // max(1, len(events.names)))
    batch_size = min(row_limit, _MAX_ROWS_PER_COLUMN_BATCH)
    for start in range(0, len(events), batch_size):
        yield events[start : start + batch_size]


def _split_records(events: Any) -> Iterator[Sequence[Any]]:
    iterator = iter(events)
    while True:
        batch: list[Any] = []
        try:
            batch.extend(islice(iterator, _RECORDS_PER_BATCH))
        finally:  # If the source fails, its earlier events are still learned, as in a loop.
            if batch:
                yield batch
        if not batch:
            return


def _generate_counted_events(events: Iterator[Any], time_count: int) -> Iterator[Any]:
    """Yield no event until their number is known to equal `time_count`."""
    buffered_events: list[Any] = []
    try:
        buffered_events.extend(events)
    except Exception:
        yield from buffered_events[:time_count]
        raise
    _check_lengths(len(buffered_events), time_count)
    yield from buffered_events


def _check_lengths(event_count: int, time_count: int) -> None:
    if event_count != time_count:
        raise EventError(f"there are {event_count} events but {time_count} times")
