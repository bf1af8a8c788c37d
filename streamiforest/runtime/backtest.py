"""Replays labelled history through a processor, and measures the verdicts against the labels."""

import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np

from streamiforest.errors import SettingsError, StreamiforestError
from streamiforest.evaluation import ALERT_RATES, Evaluation
from streamiforest.events.column_batch import ColumnBatch
from streamiforest.events.field_paths import get_field_value
from streamiforest.runtime.field_values import (
    list_field_values,
    parse_time_value,
    parse_time_values,
)
from streamiforest.runtime.label_delay import LabelSchedule
from streamiforest.runtime.labels import (
    EVENT_NUMBER_FIELD,
    IntervalLabels,
    remove_label_from_settings,
    split_labels,
)
from streamiforest.runtime.processor import ProcessedBatch, StreamProcessor
from streamiforest.runtime.run_config import FileRunConfig, RunStatistics
from streamiforest.settings import parse_duration
from streamiforest.sources import Event, RecordBatch

_ENDPOINT_SAMPLE_SIZE = 5


def adapt_backtest_settings(config: FileRunConfig, label: str) -> dict[str, Any]:
    """Return the given settings without the label, and with an `event_id` if labels need one."""
    settings = remove_label_from_settings(config.given_settings, label)
    if config.label_delay is not None:
        parse_duration(config.label_delay, "label_delay")
        if config.state is None:  # A saved model must use ids that live labels can refer to.
            settings.setdefault("event_id", EVENT_NUMBER_FIELD)
    return settings


class Backtest:
    """Hides the field `label` from `processor`, and evaluates its verdicts.

    With `label_delay`, `processor` learns each label that long after its event, and a copy that
    learns no labels is evaluated too.

    Attributes
    ----------
    last_labels : list
        The label of each verdict of the latest batch.
    """

    def __init__(
        self, processor: StreamProcessor, label: str, label_delay: str | None, position_unit: str
    ) -> None:
        self.last_labels: list[bool | None] = []
        self._processor = processor
        self._label = label
        self._position_unit = position_unit
        self._evaluation = _create_evaluation(processor)
        self._duration = _DurationEstimator(processor)
        self._interval_labels = processor.aggregator and IntervalLabels(processor.aggregator)
        self._feedback = None if label_delay is None else _DelayedFeedback(processor, label_delay)

    def process_batch(self, records: RecordBatch) -> ProcessedBatch:
        """Remove the labels from `records`, and score them."""
        records, labels = split_labels(records, self._label, self._position_unit)
        if self._interval_labels:
            self._interval_labels.add_events(records.events, labels)
        if self._feedback:
            batch = self._feedback.process_batch(records, labels)
        else:
            batch = self._processor.process_batch(records)
        return self._evaluate_batch(batch, [labels[index] for index in batch.input_indices])

    def close_intervals(self, until: float | None = None) -> ProcessedBatch:
        """Score the intervals that are still open."""
        return self._evaluate_batch(self._processor.close_intervals(until), [])

    def _evaluate_batch(self, batch: ProcessedBatch, labels: list[bool | None]) -> ProcessedBatch:
        self.last_labels = (
            self._interval_labels.pop_labels(batch) if self._interval_labels else labels
        )
        self._evaluation.add_results(batch.verdict_batch.results, self.last_labels)
        self._duration.add_batch(batch)
        return batch

    def finish_evaluation(self, run_statistics: RunStatistics) -> Evaluation | None:
        """Store the summary, or why there is none, in `run_statistics`."""
        duration_seconds = self._duration.estimate_seconds()
        try:
            run_statistics.evaluation = self._evaluation.summary(duration_seconds)
            if feedback := self._feedback:
                run_statistics.evaluation_without_labels = feedback.baseline_evaluation.summary(
                    duration_seconds
                )
                run_statistics.label_counts = feedback.count_labels()
        except StreamiforestError as error:
            run_statistics.evaluation_error = error
            return None
        return self._evaluation


class _DelayedFeedback:
    """Feeds labels to `processor` as they would have arrived, beside a baseline without them."""

    def __init__(self, processor: StreamProcessor, label_delay: str) -> None:
        settings = processor.settings
        if processor.interval:
            raise SettingsError("`label_delay` cannot be combined with `interval`")
        if settings.time is None:
            raise SettingsError(f"`label_delay` {label_delay} needs event times: give `time` too")
        if settings.event_id is None:
            raise SettingsError("`label_delay` with `state` needs `event_id`, for later labels")
        self.baseline_evaluation = _create_evaluation(processor)
        self._processor = processor
        self._baseline = StreamProcessor.restore_state(processor.export_state())
        self._schedule = LabelSchedule(parse_duration(label_delay, "label_delay"))
        self._time_parser = copy(processor.time_reader)
        self._time_field, self._id_field = settings.time, settings.event_id
        self._event_numbers = count()

    def process_batch(self, records: RecordBatch, labels: list[bool | None]) -> ProcessedBatch:
        events = records.events
        if self._id_field == EVENT_NUMBER_FIELD:
            event_ids = list(islice(self._event_numbers, len(events)))
            records = replace(records, events=_add_field(events, EVENT_NUMBER_FIELD, event_ids))
        else:
            event_ids = list_field_values(events, self._id_field)
        baseline = self._baseline.process_batch(records)
        baseline_labels = [labels[index] for index in baseline.input_indices]
        self.baseline_evaluation.add_results(baseline.verdict_batch.results, baseline_labels)
        times: list[float | None] = [None] * len(events)  # A rejected event keeps None.
        time_values = list_field_values(events, self._time_field)
        indices = baseline.input_indices
        parsed_times = parse_time_values(self._time_parser, [time_values[i] for i in indices])
        for index, seconds in zip(indices, parsed_times, strict=True):
            times[index] = seconds
        due_labels = self._schedule.schedule_batch(times, event_ids, labels)
        return self._processor.process_batch(records, labels=due_labels)

    def count_labels(self) -> dict[str, int]:
        return self._processor.detector.label_counts | {"pending": self._schedule.pending_count}


def _add_field(events: Sequence[Event], name: str, values: list[Any]) -> Sequence[Event]:
    if isinstance(events, ColumnBatch):
        return ColumnBatch([*events.names, name], [*events.columns, values])
    return [event | {name: value} for event, value in zip(events, values, strict=True)]


def _create_evaluation(processor: StreamProcessor) -> Evaluation:
    alert_rate = processor.settings.alert_rate
    return Evaluation(ALERT_RATES if isinstance(alert_rate, str) else (*ALERT_RATES, alert_rate))


class _DurationEstimator:
    """Estimates the event time that scored events span, from the median time at each end.

    One wrong timestamp then has no effect, and only a few of each batch are parsed.
    """

    def __init__(self, processor: StreamProcessor) -> None:
        self._detector = processor.detector
        self._first_times: list[float] = []
        self._last_times: deque[float] = deque(maxlen=_ENDPOINT_SAMPLE_SIZE)
        self._event_count = 0

    def add_batch(self, batch: ProcessedBatch) -> None:
        if self._detector.settings.time is None:
            return
        indices = np.flatnonzero(~batch.verdict_batch.results["warming_up"])
        missing_count = _ENDPOINT_SAMPLE_SIZE - len(self._first_times)
        self._first_times += islice(self._parse_times(batch, indices), missing_count)
        last_times = list(islice(self._parse_times(batch, indices[::-1]), _ENDPOINT_SAMPLE_SIZE))
        self._last_times.extend(reversed(last_times))
        self._event_count += batch.counts.event_count - batch.counts.warmup_count

    def estimate_seconds(self) -> float | None:
        if (
            len(self._first_times) < _ENDPOINT_SAMPLE_SIZE
            or self._event_count <= _ENDPOINT_SAMPLE_SIZE
        ):
            return None
        span = statistics.median(self._last_times) - statistics.median(self._first_times)
        # The medians are `_ENDPOINT_SAMPLE_SIZE` fewer gaps apart than there are events.
        return abs(span) * self._event_count / (self._event_count - _ENDPOINT_SAMPLE_SIZE)

    def _parse_times(self, batch: ProcessedBatch, indices: Iterable[int]) -> Iterator[float]:
        parser, field = copy(self._detector.time_reader), self._detector.settings.time
        for index in indices:
            seconds = parse_time_value(
                parser, get_field_value(batch.records.events[index], field or "")
            )
            if seconds is not None:
                yield seconds
