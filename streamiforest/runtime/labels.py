"""Removes the label from events before scoring, so that the detector cannot see it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from streamiforest.errors import EventError, SettingsError
from streamiforest.evaluation import read_label
from streamiforest.events.column_batch import ColumnBatch
from streamiforest.events.field_paths import list_path_splits
from streamiforest.runtime.field_values import list_field_values, parse_time_values
from streamiforest.runtime.processor import ProcessedBatch
from streamiforest.settings import Settings
from streamiforest.sinks.json_lines import encode_event_safely
from streamiforest.sources import Event, InputError, RecordBatch
from streamiforest.transforms.interval_input import read_keys
from streamiforest.transforms.intervals import IntervalAggregator

EVENT_NUMBER_FIELD = "_event_number"
"""The `event_id` that a backtest with delayed labels adds, if the settings name none."""


def remove_label_from_settings(given_settings: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Drop `label` from `ignore` and `roles`, so that they agree with any saved state."""
    settings = Settings.read(given_settings)
    used_fields = (*settings.by_fields, *settings.entities, *settings.fields, *settings.directions)
    if label in (settings.time, settings.event_id, *used_fields):
        raise SettingsError(f"{label!r} is the label, so the detector cannot use it as well")
    remaining = {
        "ignore": [name for name in settings.ignore if name != label],
        "roles": {name: role for name, role in settings.roles.items() if name != label},
    }
    return {
        name: remaining.get(name, value)
        for name, value in given_settings.items()
        if remaining.get(name, True)
    }


def split_labels(
    records: RecordBatch, label: str, position_unit: str
) -> tuple[RecordBatch, list[bool | None]]:
    """Return copies of the events without the field `label`, and its parsed values."""
    events = records.events
    is_nested = "." in label
    if isinstance(events, ColumnBatch) and label in events.names and not is_nested:
        values, events = events.get_values(label), events.drop_column(label)
    else:
        events = list(map(dict.copy, events))
        if is_nested:
            values = [_pop_nested_field(event, label) for event in events]
        else:
            values = [event.pop(label, None) for event in events]
    texts = list(map(str, values))
    labels = {}
    for text in dict.fromkeys(texts):
        try:
            labels[text] = read_label(text)
        except EventError as error:
            position = records.positions[texts.index(text)]
            raise InputError(f"{position_unit} {position}: {error}") from None
    source_texts = records.texts or _EncodedTexts(records.events)
    unlabelled = RecordBatch(events, records.positions, source_texts, None, records.rejections)
    return unlabelled, list(map(labels.__getitem__, texts))


class IntervalLabels:
    """Labels an interval as anomalous if any of its events is, else as normal if any event is."""

    def __init__(self, aggregator: IntervalAggregator) -> None:
        self._settings = aggregator.settings
        self._interval_seconds = aggregator.interval_seconds
        self._time_parser = copy(aggregator.time_reader)
        self._batch_start = self._event_count = 0
        # By interval and key, the number in the stream of the first event with each label.
        self._first_numbers: dict[int, dict[str, dict[bool, int]]] = defaultdict(
            lambda: defaultdict(dict)
        )

    def add_events(self, events: Sequence[Event], labels: Sequence[bool | None]) -> None:
        """Record the labels of a batch of raw events."""
        self._batch_start = self._event_count
        self._event_count += len(events)
        time_values = list_field_values(events, self._settings.time or "")
        times = parse_time_values(self._time_parser, time_values)
        rows = zip(times, read_keys(events, self._settings.by_fields), labels, strict=True)
        for number, (seconds, key, label) in enumerate(rows, self._batch_start):
            if seconds is not None and label is not None:
                index = math.floor(seconds / self._interval_seconds)
                self._first_numbers[index][key].setdefault(label, number)

    def pop_labels(self, batch: ProcessedBatch) -> list[bool | None]:
        """Return the label of each interval event of `batch`, ignoring events that came late."""
        labels = []
        keys = read_keys(batch.records.events, self._settings.by_fields)
        for row, event in enumerate(batch.records.events):
            index = round(event[self._settings.time or ""] / self._interval_seconds)
            first_numbers = self._first_numbers.get(index, {}).pop(keys[row], {})
            if not self._first_numbers.get(index, True):
                del self._first_numbers[index]
            closing_number = (
                self._batch_start + batch.input_indices[row] if batch.input_indices else math.inf
            )
            on_time = [label for label, number in first_numbers.items() if number <= closing_number]
            labels.append(max(on_time, default=None))
        return labels


class _EncodedTexts(Sequence[str]):
    """Events as JSON, encoded on access, so that a rejected record keeps its label."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events

    def __len__(self) -> int:
        return len(self._events)

    def __getitem__(self, index: Any) -> Any:
        return encode_event_safely(self._events[index]).decode()


def _pop_nested_field(event: Event, path: str) -> Any:
    """Remove a dotted path, whose dots may be nesting or part of a key. Parents are copied."""
    value = event.pop(path, None)
    for head, rest in list_path_splits(path):
        if isinstance(parent := event.get(head), dict):
            event[head] = parent.copy()
            nested_value = _pop_nested_field(event[head], rest)
            value = nested_value if value is None else value
    return value
