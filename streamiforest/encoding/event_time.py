"""Extraction of each event's time, from the time field or from the caller's argument."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import msgspec

from streamiforest.errors import EventError, SettingsError
from streamiforest.events.column_batch import Column
from streamiforest.events.field_paths import get_field_value, get_members
from streamiforest.events.scalars import JsonScalar
from streamiforest.events.time_columns import TimeColumns, parse_time_column
from streamiforest.events.time_text import Timestamp
from streamiforest.events.timestamps import TimestampParser, is_newest_first
from streamiforest.schema.validation import FieldProblem
from streamiforest.settings import Settings

NO_TIMESTAMP = (math.nan, 0.0)
_MAX_SAMPLED_TIMES = 128


class EventTimeState(msgspec.Struct):
    parser: TimestampParser
    has_times: bool = False
    inferred_field: str | None = None
    """The time field, if it was found and not named in the settings."""
    sampled_seconds: list[float] = []
    """Recent times, for detecting input that is sorted newest first."""


class EventTimeExtractor:
    """Finds and parses event times.

    Attributes
    ----------
    field : str or None
        The time field, configured or inferred.
    is_enabled : bool
        False if an event has no time unless the caller passes one.
    """

    def __init__(self, settings: Settings, state: EventTimeState | None = None) -> None:
        self._settings = settings
        self.state = state or EventTimeState(TimestampParser())
        self.parser = self.state.parser
        self.set_time_format(settings.time_format)
        self.field = settings.time or self.state.inferred_field
        self.is_enabled = self.field is not None or settings.window_seconds is not None

    def set_time_format(self, time_format: str | None) -> None:
        """Replace the parser's `time_format`, or raise SettingsError."""
        self.parser.time_format = TimestampParser(time_format).time_format

    def extract_timestamp(self, event: Mapping[Any, Any], time: Any) -> Timestamp:
        """Parse `time`, or else the event's time field. Raises EventError and changes nothing."""
        if time is None:
            if (field := self.field) is not None:
                if (time := event.get(field)) is None:
                    time = get_field_value(event, field)
            elif self.is_enabled and not self.state.has_times:
                raise SettingsError(
                    f"`window` {self._settings.window!r} is in event time: "
                    "name the time field with `time`, or pass each event's time"
                )
        try:
            timestamp = self.parser.parse_timestamp(time)
        except EventError as error:
            # The user did not ask for an inferred field, so it must not cost an event. And if
            # `time` names an object, warm-up must end for that to be reported.
            is_misnamed = not self.state.has_times and get_members(time) is not None
            if self.state.inferred_field or (is_misnamed and self.field):
                return NO_TIMESTAMP
            raise type(error)(f"{self.field or 'time'}: {error}") from None
        if timestamp is None:
            return NO_TIMESTAMP
        self.state.has_times = True
        return timestamp

    def parse_column(self, column: Column) -> TimeColumns | None:
        """Parse many times at once, or return None if they need `extract_timestamp`.

        It changes no state, so it leaves the first time of a stream to `extract_timestamp`.
        """
        is_stateless = self.state.has_times and self.parser.time_format is None
        return parse_time_column(column) if is_stateless else None

    def preview_timestamp(self, event: Mapping[Any, Any], time: Any) -> Timestamp:
        """Like `extract_timestamp`, but no state changes."""
        has_times, self.parser = self.state.has_times, copy(self.parser)
        try:
            return self.extract_timestamp(event, time)
        finally:
            self.state.has_times, self.parser = has_times, self.state.parser

    def infer_field(self, paths: Sequence[str], events: Sequence[Mapping[str, JsonScalar]]) -> None:
        """Adopt the one of `paths` with the most distinct values in the flattened `events`."""
        if paths:
            # Among equals, `ts` is chosen before `started_at`.
            self.field = self.state.inferred_field = max(
                sorted(paths, key=len), key=lambda path: len({event.get(path) for event in events})
            )
            self.is_enabled = True

    def sample_time(self, seconds: float) -> None:
        """Record an event's time for `find_order_problems`."""
        if not math.isnan(seconds):
            self.state.sampled_seconds.append(seconds)
            del self.state.sampled_seconds[:-_MAX_SAMPLED_TIMES]

    def find_order_problems(self) -> list[FieldProblem]:
        """Report input that is sorted newest first. It is fatal if the window is in event time."""
        if self.state.inferred_field or not is_newest_first(self.state.sampled_seconds):
            return []
        message = (
            f"the times{f' in {self.field!r}' if self.field else ''} run backward: the input is "
            "sorted newest first. Sort it oldest first, for example with tac"
        )
        return [
            FieldProblem("time", self.field, message, self._settings.window_seconds is not None)
        ]
