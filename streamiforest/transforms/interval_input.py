"""Reads the time and the key of each raw event, a column at a time where the values allow."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple

from streamiforest.errors import EventError
from streamiforest.events.column_batch import ColumnBatch
from streamiforest.events.envelopes import unwrap_connect_envelope
from streamiforest.events.field_paths import get_field_value, validate_event_type
from streamiforest.events.scalars import normalize_scalar
from streamiforest.events.time_columns import parse_time_column
from streamiforest.events.timestamps import TimestampParser
from streamiforest.settings import Settings, format_name_suggestion
from streamiforest.transforms.interval_fields import copy_record
from streamiforest.transforms.interval_summaries import format_value

_MIN_COLUMN_LENGTH = 16


class InputBatch(NamedTuple):
    """Raw events with their times and keys. An event in `errors` has the time NaN."""

    events: list[Any]
    times: list[float]
    keys: list[str]
    errors: dict[int, EventError]


def read_batch(
    events: Iterable[Any], times: Iterable[Any] | None, settings: Settings, parser: TimestampParser
) -> InputBatch:
    """Read events in order. `times`, where not None or NaN, stand in for the time field."""
    if not isinstance(events, Sequence):  # An iterator may yield one dict again and again.
        events = (copy_event(event) if isinstance(event, Mapping) else event for event in events)
    records = list(events)
    given_times = None if times is None else list(islice(times, len(records)))
    if given_times is not None and len(given_times) != len(records):
        raise EventError(f"there are {len(records)} events but {len(given_times)} times")
    errors: dict[int, EventError] = {}
    if set(map(type, records)) != {dict}:
        for index, event in enumerate(records):
            try:
                validate_event_type(event)
            except EventError as error:
                records[index], errors[index] = {}, error.with_traceback(None)
    table = events if isinstance(events, ColumnBatch) and "schema" not in events.names else None
    if not table and any(["schema" in event for event in records]):  # noqa: C419  (a list is faster)
        records = list(map(unwrap_connect_envelope, records))
    seconds = None
    if parser.time_format is None and len(records) >= _MIN_COLUMN_LENGTH and not errors:
        column = table.columns_by_name.get(settings.time) if table else None
        if given_times or column is None:
            column = given_times or _read_column(records, settings.time or "")
        parsed = parse_time_column(column)
        if parsed is not None and not math.isnan(parsed[0].sum()):
            seconds = parsed[0].tolist()
    if seconds is None:
        seconds = [math.nan] * len(records)
        for index, time in zip(range(len(records)), given_times or repeat(None), strict=False):
            try:
                if index not in errors:
                    seconds[index] = _read_time(records[index], time, settings.time, parser)
            except EventError as error:
                errors[index] = error.with_traceback(None)
    keys = read_keys(records, settings.by_fields)
    return InputBatch(records, seconds, keys, dict(sorted(errors.items())))


def read_keys(events: Sequence[Mapping[Any, Any]], by_fields: Sequence[str]) -> list[str]:
    """Return each event's key: the same text wherever the values of `by_fields` are equal."""
    keys = [""] * len(events)
    for position, name in enumerate(by_fields):
        values = _read_column(events, name)
        if not set(map(type, values)) <= {str, int}:
            values = [format_value(normalize_scalar(value)) for value in values]
        parts = {value: repr(format_value(normalize_scalar(value))) for value in set(values)}
        column = map(parts.__getitem__, values)
        keys = list(map(str.__add__, keys, column, strict=True) if position else column)
    return keys


def copy_event(event: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a copy that the caller's later changes do not reach."""
    return copy_record(unwrap_connect_envelope(event))


def _read_column(events: Sequence[Mapping[Any, Any]], name: str) -> list[Any]:
    if isinstance(events, ColumnBatch) and name in events.names:
        return events.get_values(name)
    values = [event.get(name) for event in events]
    is_nested = "." in name and type(None) in map(type, values)
    return [get_field_value(event, name) for event in events] if is_nested else values


def _read_time(
    event: Mapping[Any, Any], time: Any, name: str | None, parser: TimestampParser
) -> float:
    try:
        seconds = None if time is None else parser.parse_seconds(time)
        if seconds is None and name is not None:
            value = event.get(name)
            seconds = parser.parse_seconds(get_field_value(event, name) if value is None else value)
    except EventError as error:
        raise type(error)(f"{name or 'time'}: {error}") from None
    if seconds is not None:
        return seconds
    if name is None:
        raise EventError("`interval` needs each event's time: name its field with `time`")
    suggestion = "" if name in event else format_name_suggestion(name, map(str, event))
    raise EventError(f"the time field {name!r} is missing, and `interval` needs it{suggestion}")
