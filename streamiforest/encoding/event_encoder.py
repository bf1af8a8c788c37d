"""The path from events to rows of raw values, which also keeps the schema up to date."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray
from streamiforest.encoding.column_encoder import ColumnEncoder
from streamiforest.encoding.event_time import NO_TIMESTAMP, EventTimeExtractor, EventTimeState
from streamiforest.encoding.record_encoder import RecordEncoder
from streamiforest.encoding.row_tracker import RowTracker, combine_key_hashes
from streamiforest.encoding.value_encoders import build_field_encoders
from streamiforest.errors import EventError
from streamiforest.events.column_batch import ColumnBatch, view_events
from streamiforest.events.envelopes import unwrap_connect_envelope
from streamiforest.events.field_paths import (
    flatten_into,
    get_field_value,
    get_members,
    is_subpath,
    validate_event_type,
)
from streamiforest.events.scalars import JsonScalar, hash_value, normalize_scalar
from streamiforest.events.time_columns import TimeColumns
from streamiforest.events.time_text import Timestamp
from streamiforest.schema.feature_layout import (
    TIME_COLUMN,
    UTC_OFFSET_COLUMN,
    RawLayout,
    build_field_features,
)
from streamiforest.schema.tracker import SCHEMA_UPDATE_INTERVAL, SchemaState, SchemaTracker
from streamiforest.schema.validation import FieldProblem, list_named_fields
from streamiforest.serialization.container import check_invariant
from streamiforest.settings import Settings

# A prime, so that the sample does not follow a period in the stream.
_SPOT_SAMPLE_STRIDE = 61
_MIN_VECTORIZED_RECORDS = 24


class WarmupEvent(msgspec.Struct):
    values: dict[str, JsonScalar]
    timestamp: Timestamp


class EventEncoderState(msgspec.Struct):
    event_count: int = 0
    schema: SchemaState = msgspec.field(default_factory=SchemaState)
    time: EventTimeState | None = None
    warmup_events: list[WarmupEvent] = []
    scopes_entities_by_key: bool = True
    """False in state from format 1, whose entity baselines are shared by all `by` keys."""
    keeps_connect_schema: bool = False
    """True in state from format 1 that scores the `schema` of Kafka Connect envelopes."""


class EventEncoder:
    """Validates events and encodes them into rows of `raw_values`.

    The caller must call `update_schema` whenever `event_count` reaches a multiple of
    `SCHEMA_UPDATE_INTERVAL` after warm-up. It may replace `layout`. An invalid event raises or
    returns EventError, and changes nothing.

    Attributes
    ----------
    complete_rows : Closure
        That of the layout's `RowTracker`.
    next_sample_count : int
        Below this `event_count`, `sample_rows` has nothing to do.
    """

    def __init__(self, settings: Settings, state: EventEncoderState | None = None) -> None:
        self._settings = settings
        self._state = state = state or EventEncoderState()
        self.event_count = state.event_count
        self.is_warming_up = self.event_count < settings.grace_period
        expected_count = self.event_count * self.is_warming_up
        check_invariant(
            len(state.warmup_events) == expected_count and 0 <= self.event_count < 2**62,
            f"event_count is {self.event_count}, with {len(state.warmup_events)} warm-up events",
        )
        self.schema = SchemaTracker(settings, state.schema)
        self._time = EventTimeExtractor(settings, state.time)
        self.time_parser = self._time.parser
        self._unwraps_envelopes = not state.keeps_connect_schema and not any(
            is_subpath(name, "schema") and parameter != "ignore"
            for name, parameter in list_named_fields(settings).items()
        )
        self._group_sampler = state.schema.group_counters if settings.group_fields else None
        self._is_sampling = self.schema.is_sampling(self.event_count)
        self.next_sample_count = 0
        self._apply_layout(RawLayout(settings, state.schema.fields))

    @property
    def events_until_schema_update(self) -> int:
        """How many events can be encoded before `update_schema` is due."""
        return SCHEMA_UPDATE_INTERVAL - self.event_count % SCHEMA_UPDATE_INTERVAL

    @property
    def has_times(self) -> bool:
        """Whether any event has had a time."""
        return self._time.state.has_times

    def set_time_format(self, time_format: str | None) -> None:
        """Parse later times with `time_format`, or raise SettingsError."""
        self._time.set_time_format(time_format)

    def encode_record(self, event: Any, time: Any, raw_values: FloatArray, row_index: int) -> None:
        """Encode the event that follows `event_count + row_index` others into that row.

        `time`, unless None, replaces its time field. The caller must then run `complete_rows`, add
        to `event_count`, and call `sample_rows` if that has reached `next_sample_count`.
        """
        if type(event) is not dict or "payload" in event:
            event = self._unwrap_event(event)
        leaves = self._record_encoder.encode_known_fields(event, raw_values, row_index)
        unknown_values = leaves and self._record_encoder.write_leaves(leaves, raw_values, row_index)
        if time is not None or self._time.is_enabled:
            raw_values[row_index, TIME_COLUMN], raw_values[row_index, UTC_OFFSET_COLUMN] = (
                self._time.extract_timestamp(event, time)
            )
        if self._is_sampling:
            self.schema.sample_event(self._flatten_event(event), self.event_count + row_index + 1)
        elif unknown_values:
            self.schema.observe_values(unknown_values, self.event_count + row_index + 1)

    def encode_events(
        self, events: Sequence[Any], times: Sequence[Any] | None, start: int, raw_values: FloatArray
    ) -> tuple[int, EventError | None]:
        """Encode `events` from index `start`, up to the next schema update or invalid event.

        Parameters
        ----------
        events : list or ColumnBatch
        times : sequence, optional
            For each of `events`, a time that replaces its time field, or None.
        raw_values : ndarray of shape (at least the number of rows encoded, layout.width)

        Returns
        -------
        row_count : int
            The number of leading rows that were written.
        error : EventError or None
            The error of the event at index `start + row_count`, if it is invalid.
        """
        stop = min(start + self.events_until_schema_update, len(events))
        if type(events) is ColumnBatch and (
            result := self._column_encoder.encode_rows(
                events, times, range(start, stop), raw_values, self.event_count
            )
        ):
            spot_paths = self._column_encoder.select_spot_paths(self._spot_paths)
            self._commit_rows(view_events(events, start, stop), raw_values, result[0], spot_paths)
            return result
        records = list(events[start:stop])
        row_count, error = self._encode_records(records, times and times[start:stop], raw_values)
        self._commit_rows(records, raw_values, row_count, self._spot_paths)
        return row_count, error

    def sample_rows(
        self,
        events: Sequence[Any],
        raw_values: FloatArray,
        row_count: int,
        spot_paths: Sequence[str] | None = None,
    ) -> None:
        """Give the schema its samples from the latest `row_count` events, which are complete."""
        previous_count, sampler = self.event_count - row_count, self._group_sampler
        self.next_sample_count = self.event_count + 1
        if sampler is not None and sampler.remaining_event_count > 0:
            group_hashes = raw_values[:row_count, self.layout.group_column].tolist()
            for row_index in sampler.select_events(group_hashes):
                values = self._flatten_event(self._unwrap_event(events[row_index]))
                event_count = previous_count + row_index + 1
                self.schema.sample_group_event(group_hashes[row_index], values, event_count)
        else:
            self.next_sample_count += -self.next_sample_count % _SPOT_SAMPLE_STRIDE
        row_index = -(previous_count + 1) % _SPOT_SAMPLE_STRIDE
        while row_index < row_count:
            paths = self._spot_paths if spot_paths is None else spot_paths
            self._take_spot_sample(events[row_index], raw_values[row_index], paths)
            row_index += _SPOT_SAMPLE_STRIDE

    def preview_event(self, event: Any, time: Any, raw_values: FloatArray) -> None:
        """Encode one event into the first row, for `complete_rows`, and learn nothing from it."""
        if type(event) is not dict or "payload" in event:
            event = self._unwrap_event(event)
        self._record_encoder.encode_record(event, raw_values, 0)
        if time is not None or self._time.is_enabled:
            _write_timestamp(self._time.preview_timestamp(event, time), raw_values, 0)

    def buffer_warmup_event(self, event: Any, time: Any) -> FloatArray | None:
        """Keep a warm-up event. With the last of them, infer the roles and return all rows."""
        event = self._unwrap_event(event)
        values, timestamp = self._flatten_event(event), self._time.extract_timestamp(event, time)
        warmup_events = self._state.warmup_events
        warmup_events.append(WarmupEvent(values, timestamp))
        self.event_count += 1
        self.schema.sample_event(values, self.event_count)
        self._time.sample_time(timestamp[0])
        if self._group_sampler is not None:
            hashes = [hash_value(values.get(path)) for path in self._settings.group_fields]
            group_hash = combine_key_hashes(hashes)
            for _ in self._group_sampler.select_events([group_hash]):
                self.schema.sample_group_event(group_hash, values, self.event_count)
        if self.event_count < self._settings.grace_period:
            return None
        self.update_schema()
        if self._settings.series and not self._time.is_enabled and not self.has_times:
            time_paths = [path for path, role in self.schema.roles.items() if role == "time"]
            self._time.infer_field(time_paths, [buffered.values for buffered in warmup_events])
            for buffered in warmup_events:
                buffered.timestamp = self._time.extract_timestamp(buffered.values, None)
        raw_values = np.full((len(warmup_events), self.layout.width), np.nan)
        for row_index, buffered in enumerate(warmup_events):
            self._record_encoder.write_leaves(buffered.values, raw_values, row_index)
            _write_timestamp(buffered.timestamp, raw_values, row_index)
        self.complete_rows(raw_values, len(raw_values), 0, True)
        self._state.warmup_events, self.is_warming_up = [], False
        return raw_values

    def update_schema(self) -> None:
        """Bring the roles up to date. `layout` is replaced if the columns change."""
        schema = self.schema
        self._is_sampling = schema.is_sampling(self.event_count)
        self.next_sample_count = 0  # a review can restart the group sampler
        if not schema.has_pending_work(self.event_count):
            return
        self._row_tracker.store_activity()
        schema.update_roles(self.event_count)
        if self._build_signature() != self._signature:
            is_changed = build_field_features(schema.state.fields) != self.layout.features_by_field
            fields = schema.state.fields
            self._apply_layout(RawLayout(self._settings, fields) if is_changed else self.layout)

    def find_field_problems(self, end_of_input: bool = False) -> list[FieldProblem]:
        """Return the conflicts between the settings and the events so far."""
        problems = self.schema.find_name_problems() + self._time.find_order_problems()
        if not self.is_warming_up:
            self._row_tracker.store_activity()
            problems += self.schema.find_role_problems(self.event_count, end_of_input)
        return problems

    def export_state(self) -> EventEncoderState:
        """Return the state. It shares objects with this encoder."""
        self._row_tracker.store_activity()
        return msgspec.structs.replace(
            self._state, event_count=self.event_count, time=self._time.state
        )

    def get_category_value(self, field: str, value_hash: float) -> JsonScalar:
        """Return the value of a category that has `value_hash`, or None if it is not known."""
        labels = self.schema.state.category_labels.get(field, {})
        return labels.get(int(value_hash)) if math.isfinite(value_hash) else None

    def parse_field_number(self, event: Any, field: str) -> float:
        """Return an event's value of a numeric field, decoded and in the field's unit."""
        event = self._unwrap_event(event)
        value = normalize_scalar(get_field_value(event, field))
        if value is None:  # A key that is not text, or is too long, has another path.
            value = self._flatten_event(event).get(field)
        return self.schema.state.fields[field].number_format.parse_value(value)

    def _build_signature(self) -> object:
        """Return a value that changes whenever the field encoders must be rebuilt."""
        state = self.schema.state
        return len(state.reserved_fields), [
            (path, field.role, field.feature_kind, field.log_unit, field.number_format)
            for path, field in state.fields.items()
        ]

    def _apply_layout(self, layout: RawLayout) -> None:
        schema, fields = self.schema, self.schema.state.fields
        self.layout, self._signature = layout, self._build_signature()
        field_encoders = build_field_encoders(layout, schema)
        self._record_encoder = RecordEncoder(field_encoders, layout.width, schema.path_filter)
        self._row_tracker = RowTracker(layout, fields, self._state.scopes_entities_by_key)
        self.complete_rows = self._row_tracker.complete_rows
        self._column_encoder = ColumnEncoder(field_encoders, layout.width, schema, self._time)
        self._spot_paths = [
            *(key.field for key in layout.numbers),
            *(path for path, field in fields.items() if field.role == "id"),
        ]

    def _unwrap_event(self, event: Any) -> Mapping[Any, Any]:
        event = validate_event_type(event)
        return unwrap_connect_envelope(event) if self._unwraps_envelopes else event

    def _flatten_event(self, event: Mapping[Any, Any]) -> dict[str, JsonScalar]:
        leaves: dict[str, Any] = {}
        flatten_into(leaves, event, self.schema.path_filter)
        return {path: normalize_scalar(value) for path, value in leaves.items()}

    def _encode_records(
        self, records: list[Any], times: Sequence[Any] | None, raw_values: FloatArray
    ) -> tuple[int, EventError | None]:
        """Call `encode_record` up to the first invalid record, or a faster equivalent."""
        timestamps = None if self._is_sampling else self._parse_record_times(records, times)
        record_encoder, row_index, error = self._record_encoder, 0, None
        try:
            if timestamps is None:
                for row_index, event in enumerate(records):
                    self.encode_record(event, times and times[row_index], raw_values, row_index)
            else:
                for row_index, event in enumerate(records):
                    if "payload" in event:
                        event = self._unwrap_event(event)
                    if leaves := record_encoder.encode_known_fields(event, raw_values, row_index):
                        unknown_values = record_encoder.write_leaves(leaves, raw_values, row_index)
                        event_count = self.event_count + row_index + 1
                        self.schema.observe_values(unknown_values, event_count)
        except EventError as event_error:
            error = event_error.with_traceback(None)
        if timestamps is not None:
            rows = raw_values[: len(records)]
            rows[:, TIME_COLUMN], rows[:, UTC_OFFSET_COLUMN] = timestamps
        return (len(records), None) if error is None else (row_index, error)

    def _parse_record_times(
        self, records: list[Any], times: Sequence[Any] | None
    ) -> TimeColumns | Timestamp | None:
        """Parse the times of plain dicts at once, or return None if that is slower or wrong."""
        if len(records) < _MIN_VECTORIZED_RECORDS or set(map(type, records)) != {dict}:
            return None
        if times is not None and any(time is not None for time in times):
            return self._time.parse_column(times)
        if (field := self._time.field) is not None:
            return self._time.parse_column([event.get(field) for event in records])
        return None if self._time.is_enabled else NO_TIMESTAMP

    def _commit_rows(
        self,
        events: Sequence[Any],
        raw_values: FloatArray,
        row_count: int,
        spot_paths: Sequence[str],
    ) -> None:
        """Complete and count the rows that were encoded from `events`."""
        self.complete_rows(raw_values, row_count, self.event_count, True)
        self.event_count += row_count
        if self.event_count >= self.next_sample_count:
            self.sample_rows(events, raw_values, row_count, spot_paths)

    def _take_spot_sample(self, event: Any, row: FloatArray, spot_paths: Sequence[str]) -> None:
        schema, columns = self.schema, self.layout.columns
        self._time.sample_time(row.item(TIME_COLUMN))
        unlabelled_paths = [
            key.field
            for key in self.layout.categories
            if not math.isnan(value_hash := row.item(columns[key]))
            and value_hash not in schema.state.category_labels.get(key.field, ())
        ]
        for path in (*spot_paths, *unlabelled_paths):
            if (value := event.get(path)) is None:
                value = get_field_value(event, path)
            is_plain_number = type(value) is float and schema.state.fields[path].role == "number"
            if not is_plain_number and get_members(value) is None:
                schema.add_spot_value(path, normalize_scalar(value))


def _write_timestamp(timestamp: Timestamp, raw_values: FloatArray, row_index: int) -> None:
    raw_values[row_index, TIME_COLUMN], raw_values[row_index, UTC_OFFSET_COLUMN] = timestamp
