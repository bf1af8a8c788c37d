"""The x axis of the charts: event time where it is known, or else the event's number."""

from copy import copy
from typing import Any

import numpy as np

from streamiforest.errors import EventError
from streamiforest.events.timestamps import TimestampParser
from streamiforest.report import text
from streamiforest.report.sampled_events import SampledEvent
from streamiforest.report.scales import compute_axis_bounds
from streamiforest.report.summary import StreamSummary

_DATE_AXIS_RANGE = (-62_135_596_800, 253_402_300_799)  # Years 1 to 9999.


class StreamAxis:
    def __init__(
        self, summary: StreamSummary, points: list[SampledEvent], parser: TimestampParser
    ) -> None:
        self._parser = copy(parser)  # Parsing updates its inferred format.
        raw_times = {1: summary.first_time, summary.event_count: summary.last_time}
        raw_times |= {point.number: point.time for point in points}
        parsed_times = [
            (number, seconds)
            for number, value in sorted(raw_times.items())
            if (seconds := self._parse_time(value)) is not None
        ]
        self.has_times = bool(parsed_times)
        self._event_numbers, times = np.array(parsed_times).reshape(-1, 2).T
        # An outlier, such as 1970 or 2099, must not compress the rest of the axis.
        low, high = compute_axis_bounds(times) if parsed_times else _DATE_AXIS_RANGE
        low, high = max(low, _DATE_AXIS_RANGE[0]), min(high, _DATE_AXIS_RANGE[1])
        inliers = times[(times >= low) & (times <= high)]
        self.span = (
            (float(inliers.min()), float(inliers.max())) if len(inliers) else _DATE_AXIS_RANGE
        )
        self._times = times.clip(*self.span)

    def compute_position(self, number: int, time: Any = None) -> float:
        """Return epoch milliseconds or `number`. An event without a time gets its successor's."""
        if not self.has_times:
            return number
        seconds = self._parse_time(time)
        if seconds is None:
            seconds = self._times[
                min(self._event_numbers.searchsorted(number), len(self._times) - 1)
            ]
        return round(1000 * min(max(float(seconds), self.span[0]), self.span[1]), 3)

    def format_event_time(self, time: Any) -> str:
        """Format the event's time, or return an empty string if it has none."""
        seconds = self._parse_time(time)
        return "" if seconds is None else text.format_time(seconds)

    def _parse_time(self, value: Any) -> float | None:
        try:
            return self._parser.parse_seconds(value)
        except EventError:  # The detector received this event's time as a separate argument.
            return None
