"""Tumbling-window aggregation of raw events into one event for each interval and key."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Self

import msgspec
from xxhash import xxh3_64_intdigest

from streamiforest.alerts.derived_events import DerivedEvent
from streamiforest.alerts.field_levels import UNADAPTED_PREFIX
from streamiforest.errors import EventError, SettingsError
from streamiforest.events.field_paths import get_field_value, validate_event_type
from streamiforest.events.scalars import normalize_scalar
from streamiforest.events.timestamps import TimestampParser
from streamiforest.schema.validation import FieldError, FieldProblem
from streamiforest.serialization.container import decode_snapshot, encode_snapshot
from streamiforest.settings import Direction, Settings, format_name_suggestion, parse_duration
from streamiforest.transforms.interval_fields import FieldSelector, FieldState, copy_record
from streamiforest.transforms.interval_input import InputBatch, copy_event, read_batch
from streamiforest.transforms.interval_reasons import rewrite_reasons
from streamiforest.transforms.interval_statistics import (
    ACTIVITY_FIELD,
    SCORED_PREFIX,
    IntervalEventBuilder,
    KeyBaseline,
)
from streamiforest.transforms.interval_summaries import IntervalSummary
from streamiforest.transforms.interval_watermark import (
    HORIZON_INTERVALS,
    LATENESS_BLOCK_SIZE,
    MAX_LATENESS_SECONDS,
    TimedEvent,
    Watermark,
    WatermarkState,
)
from streamiforest.verdict import Verdict

type IntervalEvent = dict[str, Any]

MAX_BUFFERED_EVENTS = 8192
RESET_LATE_RUN_LENGTH = 256
MIN_RESET_DELAY_SECONDS = 3600.0
MAX_FALSE_JUMP_EVENTS = 2048
OVERFLOW_KEY = "(other)"

_NUMBER_STATISTICS = ("mean", "p95", "increase")


class AggregationResult(msgspec.Struct):
    """What a batch of raw events gave."""

    events: list[IntervalEvent] = []
    """The interval events that were closed, oldest first."""
    closing_indices: list[int] = []
    """For each of `events`, the index of the raw event that closed it."""
    errors: dict[int, EventError] = {}
    """The rejected raw events by index. They changed nothing."""


class IntervalAggregatorState(msgspec.Struct):
    interval: str
    lateness: str | None
    settings: dict[str, Any]
    time_parser: TimestampParser = msgspec.field(default_factory=TimestampParser)
    watermark: WatermarkState = msgspec.field(default_factory=WatermarkState)
    first_open_index: int | None = None
    """Intervals are numbered from 1970; those before this one are closed."""
    open_intervals: dict[int, dict[str, IntervalSummary]] = {}
    baselines: dict[str, KeyBaseline] = {}
    fields: dict[str, FieldState] = {}
    seen_key_fields: list[str] = []
    event_count: int = 0
    late_event_count: int = 0
    late_run_length: int = 0
    future_event_count: int = 0
    time_before_jump: float = math.inf
    """The clock before its latest jump beyond any lateness."""
    jump_event_count: int = 0
    """`event_count` at that jump."""


class IntervalAggregator:
    """Turns raw events into one event for each interval and key, for a detector to score.

    An interval event holds the interval's start in epoch seconds under the `time` field's name,
    the `by` fields, `count`, and statistics of the other fields. Intervals with no events are
    emitted too, until a key has been silent for 360 of them. Results depend only on the order of
    the calls, never on batch boundaries or the wall clock. An aggregator has no lock.

    Parameters
    ----------
    interval
        The length of an interval, such as "10s" or "5m".
    lateness
        How long after its end, in event time, an interval still accepts events. The default
        follows the stream's disorder, from half an interval (at most 30 s) up to 5 minutes.
    **settings
        Any setting of `Detector`. `time`, `time_format`, `by`, `entities`, `fields`, `ignore`,
        `roles` and `directions` name fields of the raw events. `detector_settings` has the rest.

    Examples
    --------
    >>> aggregator = IntervalAggregator("10s", time="ts", by="service")
    >>> _ = aggregator.add_events([{"ts": t, "service": "api"} for t in (1, 2, 25)])
    >>> [(event["ts"], event["count"]) for event in aggregator.close_intervals()]
    [(0, 2), (10, 0), (20, 1)]
    """

    def __init__(self, interval: str, *, lateness: str | None = None, **settings: Any) -> None:
        normalized = msgspec.structs.asdict(Settings.read(settings))
        self._restore_state(IntervalAggregatorState(interval, lateness, normalized))

    @classmethod
    def from_settings(cls, settings: Settings, interval: str) -> Self:
        """Create an aggregator for raw events that `settings` describes."""
        return cls(interval, **msgspec.structs.asdict(settings))

    @property
    def detector_settings(self) -> Settings:
        """The settings for a detector of this aggregator's interval events."""
        settings, scored_root = self.settings, SCORED_PREFIX.rstrip(".")
        directions: dict[str, Direction] = {}
        for name, direction in settings.directions.items():
            is_statistic = name == "count" or name.rpartition(".")[2] in _NUMBER_STATISTICS
            names = [name] if is_statistic else [f"{name}.{s}" for s in _NUMBER_STATISTICS[:2]]
            directions |= {SCORED_PREFIX + statistic: direction for statistic in names}
        return msgspec.structs.replace(
            settings,
            time=self._time_name,
            time_format="s",
            entities=(),
            event_id=None,
            fields=(scored_root,),
            ignore=(),
            roles={scored_root: "number", ACTIVITY_FIELD: "category"},
            directions=directions,
        )

    @property
    def event_count(self) -> int:
        """The number of raw events that were not rejected, dropped ones included."""
        return self._state.event_count

    @property
    def late_event_count(self) -> int:
        """The number of events that were dropped because their interval was already closed."""
        return self._state.late_event_count

    @property
    def future_event_count(self) -> int:
        """The number of events that were dropped for being over 360 intervals ahead."""
        return self._state.future_event_count

    @property
    def lateness_seconds(self) -> float:
        """How long after its end an interval now stays open, in event time."""
        return self._watermark.state.lateness_seconds

    @property
    def field_aggregations(self) -> dict[str, str]:
        """How each raw field is aggregated, by its dotted name."""
        fields = sorted(self._state.fields.items())
        return {path: field.aggregation for path, field in fields if field.aggregation}

    def add_event(self, event: Mapping[Any, Any], time: Any = None) -> list[IntervalEvent]:
        """Add a copy of one event, and return the interval events that it closes.

        `time` stands in for the time field. Raises EventError if there is no readable time.
        """
        result = self.add_events([copy_event(validate_event_type(event))], [time])
        if result.errors:
            raise result.errors[0]
        return result.events

    def add_events(
        self, events: Iterable[Any], times: Iterable[Any] | None = None
    ) -> AggregationResult:
        """Add events in order. `times`, where not None or NaN, stand in for the time field.

        Events in a list are kept by reference until their interval closes: do not modify them.
        """
        batch = read_batch(events, times, self.settings, self.time_reader)
        result, index = AggregationResult(errors=batch.errors), 0
        while (index := self._add_run(batch, index)) < len(batch.events):
            if index not in batch.errors:
                event, seconds, key = batch.events[index], batch.times[index], batch.keys[index]
                self._add_timed_event(event, seconds, key, result.events)
                new_count = len(result.events) - len(result.closing_indices)
                result.closing_indices += [index] * new_count
            index += 1
        return result

    def get_idle_watermark(self, idle_seconds: float) -> float | None:
        """Return the `until` for `close_intervals`, `idle_seconds` after the last event arrived.

        Returns None if that would close nothing. Nothing changes, so the caller can log the
        value before it applies it, and a replay of the log gives the same intervals.
        """
        state, pending = self._state, self._watermark.state.pending_events
        until = self._watermark.find_latest_time(is_input_ended=False) + idle_seconds
        if state.baselines and state.first_open_index is not None:
            first_index = state.first_open_index
        elif pending:
            first_index = math.floor(pending[0][0] / self.interval_seconds)
        else:
            return None
        due_time = (first_index + 1) * self.interval_seconds + self.lateness_seconds
        return until if until >= due_time else None

    def close_intervals(self, until: float | None = None) -> list[IntervalEvent]:
        """Advance event time to `until`, in epoch seconds, and return the intervals that close.

        None means the end of the input, and closes every interval.
        """
        closed_events: list[IntervalEvent] = []
        watermark = self._watermark
        release_time = watermark.find_latest_time(is_input_ended=True) if until is None else until
        self._accept_events(watermark.release_events(release_time), closed_events)
        if until is None:
            self._place_unconfirmed_events()
            self._close_all_intervals(closed_events)
        elif self._state.first_open_index is not None:
            watermark.state.clock = max(watermark.state.clock, until)
            self._close_due_intervals(closed_events)
        return closed_events

    def explain_verdict(self, interval_event: Mapping[str, Any], verdict: Verdict) -> Verdict:
        """Return the detector's `verdict` with its reasons in terms of the raw events."""
        if not verdict.reasons:
            return verdict
        reasons = self._rewrite_reasons(verdict.reasons, interval_event)
        return msgspec.structs.replace(verdict, reasons=reasons)

    @staticmethod
    def remove_scored_fields(interval_event: Mapping[str, Any]) -> IntervalEvent:
        """Return an interval event without the fields that only the detector needs."""
        return {name: interval_event[name] for name in _list_shown_names(tuple(interval_event))}

    def check_fields(self) -> None:
        """Raise FieldError if `by` or `entities` names a field that no closed interval had."""
        state = self._state
        seen_names = [*state.fields, *state.seen_key_fields]
        problems = [
            FieldProblem(
                setting,
                name,
                f"`{setting}` names the field {name!r}, which no event has had"
                f"{format_name_suggestion(name, seen_names)}",
                is_fatal=True,
            )
            for setting, names in (("by", self._by_fields), ("entities", self.settings.entities))
            for name in names
            if name not in seen_names
        ]
        if problems and any(baseline.interval_count for baseline in state.baselines.values()):
            raise FieldError(problems)

    def export_state(self) -> IntervalAggregatorState:
        """Return what `from_state` needs, open intervals included. It is not a copy."""
        state = self._state
        state.time_parser = self.time_reader
        pending = state.watermark.pending_events
        pending[:] = [(seconds, key, copy_record(event)) for seconds, key, event in pending]
        for summaries in state.open_intervals.values():
            for summary in summaries.values():
                summary.buffered_events = list(map(copy_record, summary.buffered_events))
        return state

    @classmethod
    def from_state(cls, state: IntervalAggregatorState) -> Self:
        """Create an aggregator that continues from `export_state`, and owns `state`."""
        aggregator = cls.__new__(cls)
        aggregator._restore_state(state)
        return aggregator

    def to_bytes(self) -> bytes:
        """Return the whole state as a snapshot."""
        return encode_snapshot("intervals", self.export_state())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Create an aggregator that continues exactly from `to_bytes`."""
        return cls.from_state(decode_snapshot(data, "intervals", IntervalAggregatorState))

    def _restore_state(self, state: IntervalAggregatorState) -> None:
        self._state = state
        self.settings = settings = Settings.read(state.settings)
        self.interval = state.interval
        self.interval_seconds = parse_duration(str(state.interval), "interval")
        lateness = state.lateness
        lateness_seconds = None if lateness is None else parse_duration(str(lateness), "lateness")
        self._time_name, self._by_fields = settings.time or "time", settings.by_fields
        for name in (self._time_name, *self._by_fields):
            if name == "count" or f"{name}.".startswith(SCORED_PREFIX):
                raise SettingsError(
                    f"with `interval`, `time` and `by` cannot be {name!r}: "
                    "interval events have a field of that name"
                )
        self.time_reader = replace(state.time_parser, time_format=settings.time_format)
        self._watermark = Watermark(self.interval_seconds, lateness_seconds, state.watermark)
        self._selector = FieldSelector(settings, state.fields)
        self._rewrite_reasons = partial(
            rewrite_reasons, by_fields=self._by_fields, fields=state.fields
        )

    def _add_run(self, batch: InputBatch, start: int) -> int:
        """Buffer events from `start` on, while `_add_timed_event` would do nothing else with them.

        Returns the index of the first event that needs more.
        """
        state, watermark = self._state, self._watermark
        clock_state = watermark.state
        clock, max_step_seconds = clock_state.clock, watermark.max_step_seconds
        if state.first_open_index is None or clock_state.pending_events or state.late_run_length:
            return start
        index = math.floor(clock / self.interval_seconds)
        summaries = state.open_intervals.get(index)
        if summaries is None or clock != clock_state.latest_event_time:
            return start
        due_time = (state.first_open_index + 1) * self.interval_seconds + self.lateness_seconds
        # The margin leaves every case that rounding could decide to the general path.
        margin = 1e-14 * (abs(clock) + self.interval_seconds + self.lateness_seconds)
        min_time = index * self.interval_seconds + margin
        max_time = min((index + 1) * self.interval_seconds, due_time) - margin
        max_count = min(
            LATENESS_BLOCK_SIZE - 1 - clock_state.block_event_count,
            MAX_BUFFERED_EVENTS - 1 - state.event_count % MAX_BUFFERED_EVENTS,
        )
        events, times, keys, _ = batch
        stop = min(start + max_count, len(events)) if clock < max_time else start
        for position in range(start, stop):
            seconds, summary = times[position], summaries.get(keys[position])
            if summary is None or not min_time <= seconds < max_time:
                stop = position
                break
            if clock <= seconds <= clock + max_step_seconds:
                clock = seconds
            elif 0 < clock - seconds <= MAX_LATENESS_SECONDS:
                clock_state.block_delays.append(clock - seconds)
            else:
                stop = position
                break
            summary.buffered_events.append(events[position])
        clock_state.clock = clock_state.latest_event_time = clock
        clock_state.block_event_count += stop - start
        state.event_count += stop - start
        return stop

    def _add_timed_event(
        self, event: Any, seconds: float, key: str, closed_events: list[IntervalEvent]
    ) -> None:
        state, watermark = self._state, self._watermark
        state.event_count += 1
        if seconds > watermark.state.clock + watermark.max_step_seconds:
            self._accept_events(watermark.hold_event((seconds, key, event)), closed_events)
        else:
            if watermark.state.pending_events:
                self._place_unconfirmed_events()
            self._accept_event(seconds, key, event, closed_events)
        if not state.event_count % MAX_BUFFERED_EVENTS:
            for summaries in state.open_intervals.values():
                for summary in summaries.values():
                    self._summarize_buffer(summary)

    def _accept_events(self, events: list[TimedEvent], closed_events: list[IntervalEvent]) -> None:
        state, watermark = self._state, self._watermark
        times = [seconds for seconds, *_ in (*events, *watermark.state.pending_events)]
        is_first = state.first_open_index is None and len(events) == 1 and len(times) > 2
        if is_first and watermark.is_isolated(times[1] - times[0], times[-1] - times[1]):
            state.late_event_count += 1  # A zero timestamp must not start the stream in 1970.
            return
        for seconds, key, event in events:
            self._accept_event(seconds, key, event, closed_events)

    def _accept_event(
        self, seconds: float, key: str, event: Any, closed_events: list[IntervalEvent]
    ) -> None:
        state, clock_state = self._state, self._watermark.state
        index = math.floor(seconds / self.interval_seconds)
        if state.first_open_index is None:
            state.first_open_index = self._get_watermark_index(seconds)
        if seconds - clock_state.clock > self.lateness_seconds + 2 * self.interval_seconds:
            state.time_before_jump, state.jump_event_count = clock_state.clock, state.event_count
        self._watermark.observe_time(seconds)
        if index < state.first_open_index:
            state.late_event_count += 1
            state.late_run_length += 1
            reset_delay = max(MIN_RESET_DELAY_SECONDS, 2 * self.interval_seconds)
            is_clock_wrong = clock_state.clock - seconds > reset_delay
            # The stream continues from before a jump that only a burst of events confirmed.
            is_jump_recent = state.event_count - state.jump_event_count < MAX_FALSE_JUMP_EVENTS
            is_clock_wrong |= is_jump_recent and -math.inf < state.time_before_jump <= seconds
            if is_clock_wrong and state.late_run_length >= RESET_LATE_RUN_LENGTH:
                self._reset_clock(closed_events)
            return
        state.late_run_length = 0
        self._place_event(index, key, event)
        watermark_time = clock_state.clock - clock_state.lateness_seconds
        if watermark_time / self.interval_seconds >= state.first_open_index + 1:
            self._close_due_intervals(closed_events)

    def _place_unconfirmed_events(self) -> None:
        """Count pending events in their own intervals, without moving the clock."""
        state, watermark = self._state, self._watermark
        for seconds, key, event in watermark.release_events(math.inf):
            index = math.floor(seconds / self.interval_seconds)
            if seconds - watermark.state.clock > watermark.horizon_seconds:
                state.future_event_count += 1
            elif state.first_open_index is not None and index < state.first_open_index:
                state.late_event_count += 1
            else:
                self._place_event(index, key, event)

    def _place_event(self, index: int, key: str, event: Mapping[Any, Any]) -> None:
        try:
            summary = self._state.open_intervals[index][key]
        except KeyError:
            summary = self._open_summary(index, key, event)
        summary.buffered_events.append(event)

    def _open_summary(self, index: int, key: str, event: Mapping[Any, Any]) -> IntervalSummary:
        state = self._state
        if key not in state.baselines and len(state.baselines) >= self.settings.max_keys:
            key = OVERFLOW_KEY
            state.baselines.setdefault(key, KeyBaseline([key] * len(self._by_fields)))
        elif key not in state.baselines:
            values = [normalize_scalar(get_field_value(event, name)) for name in self._by_fields]
            state.baselines[key] = KeyBaseline(values)
            for name, value in zip(self._by_fields, values, strict=True):
                if value is not None and name not in state.seen_key_fields:
                    state.seen_key_fields.append(name)
        summaries = state.open_intervals.setdefault(index, {})
        return summaries.setdefault(key, IntervalSummary(state.baselines[key].key_values))

    def _summarize_buffer(self, summary: IntervalSummary) -> None:
        events, summary.buffered_events = summary.buffered_events, []
        summary.event_count += len(events)
        for column in self._selector.select_columns(events, self._state.event_count):
            summary.add_column(*column)

    def _get_watermark_index(self, clock: float) -> int:
        return math.floor((clock - self.lateness_seconds) / self.interval_seconds)

    def _close_due_intervals(self, closed_events: list[IntervalEvent]) -> None:
        self._close_before(self._get_watermark_index(self._watermark.state.clock), closed_events)

    def _close_before(self, stop_index: int, closed_events: list[IntervalEvent]) -> None:
        state = self._state
        while (index := state.first_open_index) is not None and index < stop_index:
            if not any(baseline.interval_count for baseline in state.baselines.values()):
                index = min(state.open_intervals, default=stop_index)
            if index < stop_index:
                self._close_interval(index, 1.0, closed_events)
            state.first_open_index = min(index + 1, stop_index)

    def _close_all_intervals(self, closed_events: list[IntervalEvent]) -> None:
        state, clock = self._state, self._watermark.state.clock
        if state.first_open_index is None:
            return
        last_index, remainder = divmod(clock / self.interval_seconds, 1)
        self._close_before(int(last_index), closed_events)
        for index in sorted(state.open_intervals):
            self._close_interval(index, remainder if index == last_index else 0.0, closed_events)
            state.first_open_index = index + 1

    def _reset_clock(self, closed_events: list[IntervalEvent]) -> None:
        """Start event time again: the stream has gone back for good, so the clock was wrong."""
        self._close_all_intervals(closed_events)
        clock_state = self._watermark.state
        clock_state.clock = clock_state.latest_event_time = -math.inf
        self._state.first_open_index, self._state.late_run_length = None, 0
        self._state.baselines.clear()

    def _close_interval(
        self, index: int, coverage: float, closed_events: list[IntervalEvent]
    ) -> None:
        state = self._state
        summaries = state.open_intervals.pop(index, {})
        for key, summary in summaries.items():
            self._summarize_buffer(summary)
            if key not in state.baselines:  # It expired while this interval was open.
                state.baselines[key] = KeyBaseline(summary.key_values)
        start_time = round(index * self.interval_seconds, 6)
        start_time = int(start_time) if start_time.is_integer() else start_time
        for key, baseline in list(state.baselines.items()):
            if key not in summaries and not (baseline.interval_count and coverage):
                continue
            baseline.empty_run_length = 0 if key in summaries else baseline.empty_run_length + 1
            if baseline.empty_run_length > HORIZON_INTERVALS:
                del state.baselines[key]
                continue
            event: IntervalEvent = {self._time_name: start_time}
            event.update(zip(self._by_fields, baseline.key_values, strict=True))
            builder = IntervalEventBuilder(
                event, baseline, xxh3_64_intdigest(f"{index}{key}".encode())
            )
            builder.add_statistics(
                summaries.get(key) or IntervalSummary([]), state.fields, coverage
            )
            closed_events.append(derived_event := DerivedEvent(event))
            derived_event.rewrite_reasons = self._rewrite_reasons


@lru_cache(maxsize=64)
def _list_shown_names(names: tuple[str, ...]) -> list[str]:
    prefixes = SCORED_PREFIX, UNADAPTED_PREFIX + SCORED_PREFIX
    return [name for name in names if not name.startswith(prefixes)]
