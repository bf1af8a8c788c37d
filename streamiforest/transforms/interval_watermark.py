"""Event time for intervals: which events are on time, and how far intervals may be closed."""

import bisect
import heapq
import math
from operator import itemgetter
from typing import Any

import msgspec

MAX_BASE_LATENESS_SECONDS = 30.0
MAX_LATENESS_SECONDS = 300.0
LATENESS_BLOCK_SIZE = 256
JUMP_CONFIRMATION_COUNT = 16
HORIZON_INTERVALS = 360

type TimedEvent = tuple[float, str, Any]
"""An event's time, its key and the event."""


class WatermarkState(msgspec.Struct):
    clock: float = -math.inf
    """The latest confirmed event time, or a later time that an idle timeout gave."""
    latest_event_time: float = -math.inf
    lateness_seconds: float = MAX_LATENESS_SECONDS
    block_event_count: int = 0
    block_delays: list[float] = []
    pending_events: list[TimedEvent] = []
    """Consecutive events far ahead of the clock, sorted by time, until the jump is confirmed."""


class Watermark:
    """A clock that no single time can move far, and a lateness tolerance that trails it.

    The tolerance follows the stream's disorder, as in K-slack (Mutschler and Philippsen, 2013):
    it covers 99% of recent delays, between a base value and `MAX_LATENESS_SECONDS`. A given
    `lateness_seconds` is fixed instead.
    """

    def __init__(
        self, interval_seconds: float, lateness_seconds: float | None, state: WatermarkState
    ) -> None:
        self.state = state
        self.horizon_seconds = HORIZON_INTERVALS * interval_seconds
        self._base_lateness = min(interval_seconds / 2, MAX_BASE_LATENESS_SECONDS)
        self._is_adaptive = lateness_seconds is None
        if lateness_seconds is not None:
            state.lateness_seconds = lateness_seconds
        self.max_step_seconds = 3 * self._base_lateness
        """An event further ahead of the clock than this is pending."""

    def observe_time(self, seconds: float) -> None:
        """Move the clock to a confirmed event time, or record the event's delay."""
        state = self.state
        if seconds >= state.clock:
            state.clock = state.latest_event_time = seconds
        else:
            state.latest_event_time = max(state.latest_event_time, seconds)
            if state.clock - seconds <= MAX_LATENESS_SECONDS:
                state.block_delays.append(state.clock - seconds)
        state.block_event_count += 1
        if state.block_event_count == LATENESS_BLOCK_SIZE:
            if self._is_adaptive:
                delay = heapq.nlargest(3, [0.0, 0.0, 0.0, *state.block_delays])[-1]
                required = max(self._base_lateness, 1.25 * delay)
                # The initial tolerance is the maximum, and says nothing about this stream.
                is_initial = state.lateness_seconds == MAX_LATENESS_SECONDS
                decayed = 0.0 if is_initial else 0.95 * state.lateness_seconds
                state.lateness_seconds = min(max(required, decayed), MAX_LATENESS_SECONDS)
            state.block_event_count, state.block_delays = 0, []

    def hold_event(self, timed_event: TimedEvent) -> list[TimedEvent]:
        """Hold an event that is far ahead of the clock. Return the events that it confirms."""
        pending = self.state.pending_events
        bisect.insort(pending, timed_event, key=itemgetter(0))
        if len(pending) < JUMP_CONFIRMATION_COUNT:
            return []
        return self.release_events(pending[0][0])

    def release_events(self, until: float) -> list[TimedEvent]:
        """Remove and return the pending events up to `until`, and those that closely follow."""
        pending = self.state.pending_events
        count = 0
        while count < len(pending) and pending[count][0] <= until + self.max_step_seconds:
            until = max(until, pending[count][0])
            count += 1
        released, pending[:count] = pending[:count], []
        return released

    def find_latest_time(self, is_input_ended: bool) -> float:
        """Return the latest event time that can be trusted when no more events will confirm it."""
        latest = self.state.latest_event_time
        times = [seconds for seconds, *_ in self.state.pending_events]
        if math.isfinite(latest):
            if len(times) == 1 and not is_input_ended:
                return latest
            times.insert(0, latest)
        if len(times) > 1 and self.is_isolated(times[-1] - times[-2], times[-2] - times[0]):
            return times[-2]
        return times[-1] if times else latest

    def is_isolated(self, gap_seconds: float, span_seconds: float) -> bool:
        """Return whether a time is an outlier, `gap_seconds` from times over `span_seconds`."""
        return gap_seconds > max(self.horizon_seconds, JUMP_CONFIRMATION_COUNT * span_seconds)
