"""Reads one field of a batch outside the detector."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamiforest.errors import EventError
from streamiforest.events.column_batch import ColumnBatch
from streamiforest.events.field_paths import get_field_value
from streamiforest.events.time_columns import parse_time_column
from streamiforest.events.timestamps import TimestampParser
from streamiforest.sources import Event


def list_field_values(events: Sequence[Event], field: str) -> list[Any]:
    """Return each event's value of a dotted `field`, or None where it has none."""
    if isinstance(events, ColumnBatch) and field in events.names:
        return events.get_values(field)
    return [event[field] if field in event else get_field_value(event, field) for event in events]


def parse_time_values(parser: TimestampParser, values: list[Any]) -> list[float | None]:
    """Apply `parse_time_value` to each of `values`, all at once where their format allows."""
    parsed = parse_time_column(values) if values and parser.time_format is None else None
    if parsed is not None and not np.isnan(parsed[0]).any():
        return list(parsed[0].tolist())
    return [parse_time_value(parser, value) for value in values]


def parse_time_value(parser: TimestampParser, value: Any) -> float | None:
    """Return `value` in epoch seconds, or None if it is missing or invalid."""
    try:
        return parser.parse_seconds(value)
    except EventError:
        return None
