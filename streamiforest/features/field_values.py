"""The first stage: event time, and each field's value as it is scored."""

import math

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray, IntArray, Record, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.event_clock import CLOCK_DTYPE, advance_event_clock
from streamiforest.features.matrix_layout import (
    ELAPSED_COLUMN,
    EVENT_OFFSET_COLUMN,
    EVENT_TIME_COLUMN,
    GROUP_COUNT_COLUMN,
    STREAM_ELAPSED_COLUMN,
    MatrixLayout,
)
from streamiforest.features.stage_kernel import StageKernel
from streamiforest.schema.feature_layout import TIME_COLUMN, UTC_OFFSET_COLUMN, FeatureKey
from streamiforest.serialization.array_codec import restore_array
from streamiforest.settings import Settings
from streamiforest.statistics.lru_table import (
    ColumnGroup,
    LruHashTable,
    LruHashTableState,
    copy_slot,
    find_slot,
)
from streamiforest.statistics.record_arrays import create_records, remap_state
from streamiforest.statistics.robust_estimators import MAX_MAGNITUDE, compute_median_of_three

COUNTER_DTYPE = np.dtype([("last_value", "f8"), ("recent_increments", "f8", (3,))])
_PARAMETERS_DTYPE = np.dtype(
    [
        ("max_step_seconds", "f8"),
        ("raw_first_field_column", "i8"),
        ("raw_group_column", "i8"),
        ("first_field_column", "i8"),
        ("first_linear_column", "i8"),
        ("first_counter_index", "i8"),  # among the numbers
        ("first_group_counter_index", "i8"),
        ("is_grouped", "?"),
    ],
    align=True,
)
_DEFAULT_MAX_STEP_SECONDS = 32 * 86_400.0
# Else a few times in the future would stop the stream's clock, and a budget, until that date.
_MAX_LAG_SECONDS = 86_400.0


class FieldValueState(msgspec.Struct):
    clock: np.ndarray
    counters: np.ndarray
    groups: LruHashTableState
    stream_clock: np.ndarray | None = None
    """None in format 1, which had one clock."""


class FieldValueStage:
    """Writes the fixed columns and the fields: counter increments, and log-scaled numbers."""

    def __init__(self, settings: Settings) -> None:
        self._clocks = create_records(2, CLOCK_DTYPE)  # the window's, and the stream's
        self._groups = LruHashTable(settings.max_entities)
        self._counters = create_records(0, COUNTER_DTYPE)
        self._numbers: list[FeatureKey] = []

    def apply_layout(self, layout: MatrixLayout) -> None:
        """Remap the state after a schema change."""
        raw, window_seconds = layout.raw, layout.raw.settings.window_seconds
        counters = create_records(len(raw.numbers), COUNTER_DTYPE, recent_increments=0)
        self._counters = remap_state(self._counters, self._numbers, counters, raw.numbers)
        self._numbers = raw.numbers
        self._log_scales = np.array([key.log_scale for key in raw.numbers], np.float64)
        group_counters = [key for key in raw.numbers if key.kind == "group_counter"]
        self._groups.apply_columns(
            event_counts=ColumnGroup(["event_count"], np.array(0.0)),
            counter_values=ColumnGroup(group_counters, np.array(np.nan)),
        )
        self._parameters = create_records(
            1,
            _PARAMETERS_DTYPE,
            max_step_seconds=window_seconds / 4 if window_seconds else _DEFAULT_MAX_STEP_SECONDS,
            raw_first_field_column=raw.first_field_column,
            raw_group_column=raw.group_column,
            first_field_column=layout.first_field_column,
            first_linear_column=layout.first_linear_column,
            first_counter_index=sum(key.kind == "number" for key in raw.numbers),
            first_group_counter_index=len(raw.numbers) - len(group_counters),
            is_grouped=bool(group_counters or raw.settings.by_fields),
        )

    def prepare_rows(self, row_count: int) -> StageKernel:
        """Reserve capacity for the next `row_count` rows."""
        groups = self._groups
        groups.reserve_slots(row_count)
        arguments = (
            self._parameters,
            self._log_scales,
            self._clocks,
            self._counters,
            groups.slots,
            groups.key_count,
            groups.arrays["event_counts"],
            groups.arrays["counter_values"],
        )
        return StageKernel(_compute_field_values, arguments, (self._clocks, self._counters))

    def export_state(self) -> FieldValueState:
        """Return the state. It shares arrays with this stage."""
        return FieldValueState(
            self._clocks[:1], self._counters, self._groups.export_state(), self._clocks[1:]
        )

    def restore_state(self, state: FieldValueState) -> None:
        """Continue from `export_state`, under the same layout."""
        restore_array("clock", self._clocks[:1], state.clock)
        stream_clock = state.clock if state.stream_clock is None else state.stream_clock
        restore_array("stream_clock", self._clocks[1:], stream_clock)
        restore_array("counters", self._counters, state.counters)
        self._groups.restore_state(state.groups)


@compile_without_refcounts
def _compute_field_values(
    parameter_records: RecordArray,
    log_scales: FloatArray,
    clocks: RecordArray,
    counters: RecordArray,
    group_slots: RecordArray,
    group_count: IntArray,
    group_event_counts: FloatArray,
    group_counter_values: FloatArray,
    raw_values: FloatArray,
    feature_matrix: FloatArray,
    start: int,
    stop: int,
    learn: bool,
) -> None:
    """Convert rows of `raw_values` to the leading columns of `feature_matrix`.

    Parameters
    ----------
    parameter_records : ndarray of shape (1,)
    clocks : ndarray of CLOCK_DTYPE, shape (2,)
        For ELAPSED_COLUMN and STREAM_ELAPSED_COLUMN.
    log_scales, counters : ndarray of shape (number_count,)
        Each number's `FeatureKey.log_scale` and COUNTER_DTYPE record.
    group_slots, group_count, group_event_counts, group_counter_values : ndarray
        An `LruHashTable` with each group's event count, and the last value of its own counters.
    """
    parameters, clock, stream_clock = parameter_records[0], clocks[0], clocks[1]
    raw_first, first = parameters["raw_first_field_column"], parameters["first_field_column"]
    for row_index in range(start, stop):
        raw, features = raw_values[row_index], feature_matrix[row_index]
        time = raw[TIME_COLUMN]
        if not math.isnan(time):
            advance_event_clock(clock, time, parameters["max_step_seconds"], math.inf)
            advance_event_clock(stream_clock, time, _DEFAULT_MAX_STEP_SECONDS, _MAX_LAG_SECONDS)
        features[EVENT_TIME_COLUMN] = clock["current_time"] if math.isnan(time) else time
        features[EVENT_OFFSET_COLUMN] = raw[UTC_OFFSET_COLUMN]
        features[ELAPSED_COLUMN] = clock["elapsed_seconds"]
        features[STREAM_ELAPSED_COLUMN] = stream_clock["elapsed_seconds"]
        slot = 0
        if parameters["is_grouped"]:
            key = raw[parameters["raw_group_column"]]
            slot, source = find_slot(
                group_slots, group_count, 0.0 if math.isnan(key) else key, learn
            )
            copy_slot(group_event_counts, slot, source)
            copy_slot(group_counter_values, slot, source)
            group_event_counts[slot, 0] += 1
            features[GROUP_COUNT_COLUMN] = group_event_counts[slot, 0]
        for index in range(len(raw) - raw_first):
            features[first + index] = raw[raw_first + index]
        for index in range(parameters["first_counter_index"], len(counters)):
            value = raw[raw_first + index]
            if not math.isnan(value):
                value = min(max(value, -MAX_MAGNITUDE), MAX_MAGNITUDE)
                last_value = counters[index]["last_value"]
                group_index = index - parameters["first_group_counter_index"]
                if group_index >= 0:
                    last_value = group_counter_values[slot, group_index]
                    group_counter_values[slot, group_index] = value
                features[first + index] = _compute_increment(counters[index], last_value, value)
        if parameters["first_linear_column"] != first:
            for index in range(len(log_scales)):
                value = features[parameters["first_linear_column"] + index] = features[
                    first + index
                ]
                if log_scales[index] > 0 and not math.isnan(value):
                    magnitude = min(abs(value), MAX_MAGNITUDE) / log_scales[index]
                    features[first + index] = math.copysign(math.log(1 + magnitude), value)


@compile_without_refcounts
def _compute_increment(counter: Record, last_value: float, value: float) -> float:
    """Return a counter's increment. A first value or a reset gets the recent median increment."""
    counter["last_value"] = value
    recent = counter["recent_increments"]
    if math.isnan(last_value) or (last_value > 0 and value < last_value / 2):
        return compute_median_of_three(recent[0], recent[1], recent[2])
    recent[0], recent[1], recent[2] = value - last_value, recent[0], recent[1]
    return value - last_value
