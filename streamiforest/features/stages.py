"""The feature stages that all of a detector's models share, in their order."""

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray
from streamiforest.compiler.closures import (
    UNBOUND,
    Closure,
    call_closure,
    create_closure,
    get_call_types,
)
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.entity_stage import EntityStage, EntityState
from streamiforest.features.field_values import FieldValueStage, FieldValueState
from streamiforest.features.hourly_activity import HOUR_RARITY
from streamiforest.features.matrix_layout import ELAPSED_COLUMN, MatrixLayout
from streamiforest.features.time_series import TimeSeriesStage, TimeSeriesState
from streamiforest.schema.feature_layout import RawLayout
from streamiforest.serialization.container import check_invariant

type _Stage = FieldValueStage | EntityStage | TimeSeriesStage

_CALL_TYPES = get_call_types(np.zeros((1, 1)), np.zeros((1, 1)), 0, 0, True)
_MIN_PREPARED_COUNT = 2048


class FeatureStagesState(msgspec.Struct):
    field_values: FieldValueState
    entities: dict[str, EntityState]
    time_series: TimeSeriesState


class FeatureStages:
    """Computes `feature_matrix` from `raw_values`, which it only reads.

    Attributes
    ----------
    run_stages : Closure
        `run_stages(raw_values, feature_matrix, start, stop, learn)`; see `prepare_rows`.
    """

    def __init__(self, raw_layout: RawLayout) -> None:
        settings = raw_layout.settings
        self._field_values = FieldValueStage(settings)
        self._time_series = TimeSeriesStage(settings)
        self.entities = [EntityStage(settings, index) for index in range(len(settings.entities))]
        self._enabled_stages: list[_Stage] = [self._field_values, *self.entities]
        if self._time_series.is_enabled:
            self._enabled_stages.append(self._time_series)
        self._closures = dict.fromkeys(self._enabled_stages, UNBOUND)
        self.run_stages = UNBOUND
        self.apply_layout(raw_layout)

    def apply_layout(self, raw_layout: RawLayout) -> None:
        """Replace `layout` after a schema change, and remap each stage's state."""
        self.layout = MatrixLayout(raw_layout)
        stages: list[_Stage] = [self._field_values, *self.entities, self._time_series]
        for stage in stages:
            stage.apply_layout(self.layout)
        self.layout.add_features([HOUR_RARITY])  # each model writes it
        self._stop_count = self._max_row_count = 0

    def compute_features(
        self, raw_values: FloatArray, feature_matrix: FloatArray, row_count: int, event_count: int
    ) -> None:
        """Fill and learn the first `row_count` rows, which follow `event_count` events."""
        start = 0
        while start < row_count:
            stop = min(row_count, self.prepare_rows(event_count + start, row_count) - event_count)
            self.run_stages(raw_values, feature_matrix, start, stop, True)
            self.finish_rows(feature_matrix, stop - 1)
            start = stop

    def prepare_rows(self, event_count: int, row_count: int) -> int:
        """Make `run_stages` current after `event_count` events, for matrices of `row_count` rows.

        Returns the event count up to which it can run. Then `finish_rows` is due.
        """
        if event_count >= self._stop_count or row_count > self._max_row_count:
            count = self._max_row_count = max(row_count, _MIN_PREPARED_COUNT)
            self._bind_stages(count)
            if self._time_series.is_enabled:
                count = min(count, self._time_series.events_until_maintenance)
            self._stop_count = event_count + count
        return self._stop_count

    def finish_rows(self, feature_matrix: FloatArray, last_index: int) -> None:
        """Do any periodic work that the latest learned row, at `last_index`, has made due."""
        if not self._time_series.events_until_maintenance:
            self._time_series.run_maintenance(feature_matrix.item(last_index, ELAPSED_COLUMN))

    def export_state(self) -> FeatureStagesState:
        """Return the state. It shares arrays with the stages."""
        return FeatureStagesState(
            self._field_values.export_state(),
            {stage.field: stage.export_state() for stage in self.entities},
            self._time_series.export_state(),
        )

    def restore_state(self, state: FeatureStagesState) -> None:
        """Continue from `export_state`, under the same layout."""
        self._field_values.restore_state(state.field_values)
        self._time_series.restore_state(state.time_series)
        for stage in self.entities:
            check_invariant(stage.field in state.entities, f"no state for entity {stage.field!r}")
            stage.restore_state(state.entities[stage.field])
        self._stop_count = 0

    def _bind_stages(self, row_count: int) -> None:
        backups: list[tuple[np.ndarray, np.ndarray]] = []
        is_changed = False
        for stage, previous in self._closures.items():
            kernel, arguments, always_written = stage.prepare_rows(row_count)
            self._closures[stage] = create_closure(kernel, arguments, _CALL_TYPES, previous)
            is_changed |= self._closures[stage] is not previous
            states = (np.frombuffer(array, np.uint8) for array in always_written)
            backups += ((state, state.copy()) for state in states)
        if is_changed:
            arguments = tuple(self._closures.values()), tuple(backups)
            self.run_stages = create_closure(_run_stages, arguments, _CALL_TYPES)


@compile_without_refcounts
def _run_stages(
    stages: tuple[Closure, ...],
    backups: tuple[tuple[np.ndarray, np.ndarray], ...],
    raw_values: FloatArray,
    feature_matrix: FloatArray,
    start: int,
    stop: int,
    learn: bool,
) -> None:
    """Run each stage. `backups` pairs the bytes of each `always_written` array with a buffer."""
    if not learn:
        for state, backup in backups:
            _copy_bytes(state, backup)
    for stage in stages:
        call_closure(stage, raw_values, feature_matrix, start, stop, learn)
    if not learn:
        for state, backup in backups:
            _copy_bytes(backup, state)


@compile_without_refcounts
def _copy_bytes(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]
