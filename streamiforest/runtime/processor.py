"""The stages that every runner shares, from a batch of records to a batch of verdicts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import numpy as np

from streamiforest.detector import Detector
from streamiforest.detector.verdict_batch import VerdictBatch
from streamiforest.errors import EventError, ReadOnlySettingError, SettingsError, SnapshotError
from streamiforest.events.timestamps import TimestampParser
from streamiforest.feedback.labels import Label
from streamiforest.schema.validation import FieldError
from streamiforest.serialization.array_codec import pack_array, unpack_array
from streamiforest.settings import DECISION_SETTINGS, Settings
from streamiforest.sinks.json_lines import encode_event_safely
from streamiforest.sinks.protocol import ScoredBatch, select_verdicts
from streamiforest.sources import Event, RecordBatch, RejectedRecord
from streamiforest.transforms.intervals import IntervalAggregator, IntervalAggregatorState
from streamiforest.verdict import Incident, Verdict


class StreamCounts(msgspec.Struct):
    """What one call, or a whole run, has processed. `+=` adds field by field."""

    event_count: int = 0
    """Verdicts given, in warm-up too. With an interval, these are interval events."""
    warmup_count: int = 0
    alert_count: int = 0
    page_count: int = 0
    """Alerts with `severity` > 0."""
    incident_count: int = 0
    rejected_count: int = 0
    aggregated_count: int = 0
    """Raw events that the interval stage accepted, late and future ones included."""
    late_count: int = 0
    """Events that were dropped because their interval had closed."""
    future_count: int = 0
    """Events that were dropped because their time was far ahead of the stream's."""
    suppressed_count: int = 0
    role_change_count: int = 0

    def __iadd__(self, other: StreamCounts) -> Self:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        return self


@dataclass(frozen=True)
class ProcessedBatch(ScoredBatch):
    """The result of one call to a `StreamProcessor`.

    Attributes
    ----------
    input_indices : sequence of int
        For each verdict, the index of its event in the input batch. With an interval, it is the
        index of the event that closed the interval. It is empty after `close_intervals`.
    counts : StreamCounts
        Counts for this call alone, so that a runner can publish them after its commit.
    """

    input_indices: Sequence[int]
    counts: StreamCounts


class _StreamState(msgspec.Struct):
    """What a checkpoint holds besides the detector."""

    aggregator: IntervalAggregatorState | None = None
    runner_state: dict[str, Any] = {}
    label_field: str | None = None


class StreamProcessor:
    """Runs one ordered stream through an optional interval stage and a detector.

    It does no I/O and reads no clock. Its results depend only on the order of the calls that
    change it, and not on batch boundaries, so a runner recovers by restoring a checkpoint and
    repeating the calls that followed. It is not thread-safe.

    Parameters
    ----------
    detector : Detector
        Used in place, not copied.
    aggregator : IntervalAggregator, optional
        `detector` must then have its `detector_settings`.

    Attributes
    ----------
    runner_state : dict
        Plain values that are saved with the checkpoint, under a key for each runner.
    label_field : str or None
        The label of the latest backtest. `ignore` may name it though no event has had it.
    """

    def __init__(self, detector: Detector, aggregator: IntervalAggregator | None = None) -> None:
        self.detector = detector
        detector.stream_state = b""  # `export_state` supplies this processor's own.
        self.aggregator = aggregator
        self.runner_state: dict[str, Any] = {}
        self.label_field: str | None = None
        self._deferred_counts = StreamCounts()
        self._reported_totals = self._read_stage_totals()

    @classmethod
    def from_settings(cls, settings: Settings, interval: str | None = None) -> Self:
        """Create a processor that has learned nothing. `settings` name the raw events' fields."""
        if interval is None:
            return cls(Detector.from_settings(settings))
        aggregator = IntervalAggregator.from_settings(settings, interval)
        return cls(Detector.from_settings(aggregator.detector_settings), aggregator)

    @classmethod
    def from_detector(cls, template: Detector, interval: str | None = None) -> Self:
        """Create a processor with a copy of `template`, or with `interval` only its settings."""
        if interval is None:
            return cls(Detector.from_bytes(template.to_bytes()))
        if template.n_events:
            raise SettingsError(
                f"`interval` {interval!r} needs a detector that has learned no raw events; "
                f"this one has learned {template.n_events:,}"
            )
        return cls.from_settings(template.settings, interval)

    @classmethod
    def restore_state(cls, data: bytes) -> Self:
        """Create a processor from `export_state`, or from `Detector.to_bytes` of any release."""
        detector = Detector.from_bytes(data)
        state = _decode_stream_state(detector.stream_state)
        aggregator = None
        if state.aggregator:  # `Detector.load`, a change and `save` update only the detector's.
            aggregator = _create_aggregator(state.aggregator, detector)
        processor = cls(detector, aggregator)
        processor.runner_state, processor.label_field = state.runner_state, state.label_field
        return processor

    def export_state(self) -> bytes:
        """Return the state of all stages, as a snapshot that `Detector.from_bytes` opens too."""
        if not (self.aggregator or self.runner_state or self.label_field):
            return self.detector.to_bytes()
        state = _StreamState(
            self.aggregator.export_state() if self.aggregator else None,
            self.runner_state,
            self.label_field,
        )
        self.detector.stream_state = msgspec.msgpack.encode(state, enc_hook=pack_array)
        try:
            return self.detector.to_bytes()
        finally:
            self.detector.stream_state = b""

    @property
    def settings(self) -> Settings:
        """The settings, in terms of the raw events' fields."""
        return (self.aggregator or self.detector).settings

    @property
    def interval(self) -> str | None:
        """The length of an interval as it was given, such as "10s"."""
        return self.aggregator.interval if self.aggregator else None

    @property
    def time_reader(self) -> TimestampParser:
        """The parser of the raw events' time field."""
        return (self.aggregator or self.detector).time_reader

    def describe_state(self) -> dict[str, Any]:
        """Return `Detector.describe`, with the interval, in terms of the raw events' fields."""
        description = self.detector.describe()
        description["interval"] = self.interval
        description["open_incident_count"] = len(self.detector.open_incidents)
        if self.aggregator:
            description["settings"] = msgspec.to_builtins(self.settings)
            description["field_roles"] = self.aggregator.field_aggregations
        return description

    def check_fields(self, end_of_input: bool = False) -> None:
        """Raise FieldError if the settings do not fit the raw events so far."""
        try:
            if self.aggregator:
                self.aggregator.check_fields()
            else:
                self.detector.check_fields(end_of_input)
        except FieldError as error:
            exempt = ("ignore", self.label_field)
            if problems := [p for p in error.problems if (p.parameter, p.field) != exempt]:
                raise FieldError(problems) from None

    def update_settings(self, **changes: Any) -> None:
        """Change decision settings or `time_format`, or raise SettingsError and change nothing."""
        if not self.aggregator:
            return self.detector.update_settings(**changes)
        settings = Settings.read(msgspec.structs.asdict(self.settings) | changes)
        for name in changes.keys() - {*DECISION_SETTINGS, "time_format"}:
            if getattr(settings, name) != getattr(self.settings, name):
                raise ReadOnlySettingError(name)
        TimestampParser(settings.time_format)  # It validates the format.
        self.detector.update_settings(
            **{k: v for k, v in changes.items() if k in DECISION_SETTINGS}
        )
        state = self.aggregator.export_state()
        state.settings = msgspec.structs.asdict(settings)
        self.aggregator = _create_aggregator(state, self.detector)

    def learn_label(self, event_id: Any, is_anomaly: bool | None) -> bool:
        """Call `Detector.learn_label`. Interval events have no ids, and so take no labels."""
        if self.aggregator:
            raise SettingsError(f"labels cannot be learned with `interval` {self.interval!r}")
        return self.detector.learn_label(event_id, is_anomaly)

    def process_batch(
        self,
        records: RecordBatch,
        times: Sequence[float] | None = None,
        labels: Iterable[tuple[int, Iterable[Label]]] = (),
    ) -> ProcessedBatch:
        """Score and learn `records`. An invalid event is rejected, and affects no other.

        Parameters
        ----------
        records : RecordBatch
            Not modified. Its `rejections` are carried over to the result. With an interval, its
            events are referenced until their interval closes, and must not be modified.
        times : sequence of float, optional
            Each event's time in epoch seconds, in place of the `time` field. NaN means unknown.
        labels : iterable of (int, iterable of Label)
            Ascending event indices, each with the labels to learn before that event is scored.
            Not for use with an interval.
        """
        if self.aggregator:
            result = self.aggregator.add_events(records.events, times)
            positions = [records.positions[index] for index in result.closing_indices]
            rejections = _merge_rejections(records, result.errors)
            return self._score_intervals(
                result.events, positions, result.closing_indices, rejections
            )
        segments, start = [], 0
        for stop, due_labels in (*labels, (len(records.events), ())):
            segment_times = None if times is None else times[start:stop]
            segments.append(self.detector.try_batch(records.events[start:stop], segment_times))
            start = stop
            for event_id, is_anomaly in due_labels:
                self.detector.learn_label(event_id, is_anomaly)
        verdicts = VerdictBatch.concatenate_batches(segments)
        records = replace(records, rejections=_merge_rejections(records, verdicts.errors))
        indices: Sequence[int] = range(len(verdicts))
        if verdicts.errors:
            indices = [index for index in indices if index not in verdicts.errors]
            records, verdicts = records.select_rows(indices), select_verdicts(verdicts, indices)
        return self._create_result(records, verdicts, indices)

    def process_event(self, event: Event) -> tuple[Verdict, list[Incident]]:
        """Score and learn one event, faster than a batch of one. Not for use with an interval.

        Returns its verdict and the incidents that ended, or raises EventError. It is counted in
        `pop_deferred_counts`, or else in the next batch.
        """
        verdict = self.detector.process_one(event)
        counts = self._deferred_counts
        counts.event_count += 1
        counts.warmup_count += verdict.warming_up
        counts.alert_count += verdict.is_anomaly
        counts.page_count += verdict.severity > 0
        return verdict, self.detector.pop_ended_incidents()

    def pop_deferred_counts(self) -> StreamCounts:
        """Return the counts that no earlier result has included."""
        counts, self._deferred_counts = self._deferred_counts, StreamCounts()
        totals = self._read_stage_totals()
        for name, total in totals.items():
            setattr(counts, name, total - self._reported_totals[name])
        self._reported_totals = totals
        return counts

    def get_idle_watermark(self, idle_seconds: float) -> float | None:
        """Return the `until` for `close_intervals` after `idle_seconds` without input, or None.

        It changes nothing, so a runner can log the value before it applies it.
        """
        return self.aggregator.get_idle_watermark(idle_seconds) if self.aggregator else None

    def close_intervals(self, until: float | None = None) -> ProcessedBatch:
        """Score the intervals that close at event time `until`; with None, all that are open."""
        events = self.aggregator.close_intervals(until) if self.aggregator else []
        return self._score_intervals(events, [0] * len(events), [], [])

    def _score_intervals(
        self,
        events: list[Event],
        positions: Sequence[int],
        input_indices: Sequence[int],
        rejections: list[RejectedRecord],
    ) -> ProcessedBatch:
        verdicts = self.detector.try_batch(events)
        for error in verdicts.errors.values():
            raise error  # The aggregator emits only valid events.
        if self.aggregator:
            for index, alert in verdicts.alerts.items():
                verdicts.alerts[index] = self.aggregator.explain_verdict(events[index], alert)
            events = list(map(self.aggregator.remove_scored_fields, events))
        records = RecordBatch(events, positions, rejections=rejections)
        return self._create_result(records, verdicts, input_indices)

    def _create_result(
        self, records: RecordBatch, verdicts: VerdictBatch, input_indices: Sequence[int]
    ) -> ProcessedBatch:
        counts = self.pop_deferred_counts()
        counts.event_count += len(verdicts)
        counts.rejected_count += len(records.rejections)
        counts.warmup_count += int(np.count_nonzero(verdicts.results["warming_up"]))
        counts.alert_count += len(verdicts.alerts)
        counts.page_count += sum([alert.severity > 0 for alert in verdicts.alerts.values()])
        ended_incidents = self.detector.pop_ended_incidents()
        return ProcessedBatch(
            records, verdicts, input_indices, counts, ended_incidents=ended_incidents
        )

    def _read_stage_totals(self) -> dict[str, int]:
        """Return the stages' own counters, by their names in `StreamCounts`."""
        totals = {
            "incident_count": self.detector.incident_count,
            "suppressed_count": self.detector.suppressed_count,
            "role_change_count": self.detector.role_change_count,
        }
        if self.aggregator:
            totals["aggregated_count"] = self.aggregator.event_count
            totals["late_count"] = self.aggregator.late_event_count
            totals["future_count"] = self.aggregator.future_event_count
        return totals


def _decode_stream_state(data: bytes) -> _StreamState:
    if not data:
        return _StreamState()
    try:
        return msgspec.msgpack.decode(
            data, type=_StreamState, dec_hook=lambda _, packed: unpack_array(packed)
        )
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise SnapshotError(f"the snapshot is malformed: {error}") from None


def _create_aggregator(state: IntervalAggregatorState, detector: Detector) -> IntervalAggregator:
    """Restore an aggregator, with the decision settings of `detector`."""
    state.settings |= {name: getattr(detector.settings, name) for name in DECISION_SETTINGS}
    return IntervalAggregator.from_state(state)


def _merge_rejections(
    records: RecordBatch, errors: Mapping[int, EventError]
) -> list[RejectedRecord]:
    """Return the reader's rejections and those for `errors`, in input order."""
    rejections = list(records.rejections)
    for index, error in errors.items():
        text = (
            records.texts[index]
            if records.texts
            else encode_event_safely(records.events[index]).decode()
        )
        rejections.append(RejectedRecord(records.positions[index], str(error), text))
    return sorted(rejections)
