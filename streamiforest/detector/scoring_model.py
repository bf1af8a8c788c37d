"""One forest with its own novelty statistics and calibration. `by` has one per key."""

from weakref import WeakValueDictionary

import msgspec
import numpy as np

from streamiforest.alerts.attributor import Attribution, Attributor
from streamiforest.alerts.decision_policy import DecisionPolicy
from streamiforest.array_types import FloatArray, RecordArray
from streamiforest.calibration.calibrator import (
    SCORE_RESULT_DTYPE,
    Calibrator,
    CalibratorState,
)
from streamiforest.calibration.drift_correction import ReferenceSample
from streamiforest.compiler.closures import UNBOUND, Closure, create_closure
from streamiforest.detector.column_assignment import assign_columns
from streamiforest.detector.model_kernel import (
    ABSENCE_CHECK_INTERVAL,
    CALL_TYPES,
    NO_COLUMN,
    ModelArrays,
    process_run,
)
from streamiforest.features.block_history import BLOCK_COUNT, BlockHistory, BlockHistoryState
from streamiforest.features.hourly_activity import HOUR_RARITY, HourlyActivity
from streamiforest.features.matrix_layout import ELAPSED_COLUMN, MatrixLayout
from streamiforest.features.novelty import (
    NEW_VALUE_BLOCK_COUNT,
    NoveltyStage,
    NoveltyState,
)
from streamiforest.features.time_series import SERIES_KINDS
from streamiforest.features.value_ranges import compute_mean_value_count
from streamiforest.forest import Ensemble, EnsembleState, ForestParameters, ScratchCache
from streamiforest.schema.feature_layout import FeatureKey
from streamiforest.serialization.array_codec import restore_array
from streamiforest.serialization.container import check_invariant
from streamiforest.settings import Settings

# Warm-up on sparse events lasts until columns have this many values, or for this many events.
_MIN_VALUES_PER_COLUMN = 10
_MAX_WARMUP_EVENTS = 2048
_SERIES_RETENTION_BLOCKS = 2
# Among more numbers than this, the shifts dilute the other features more than they add.
_MAX_SHIFT_NUMBER_COUNT = 7
_KEYED_WINDOW_CAPACITY = 1024
_RECALIBRATION_ROW_COUNT = 1024


class ScoringModelState(msgspec.Struct):
    forest: EnsembleState
    column_keys: list[FeatureKey | None]
    column_medians: np.ndarray
    blocks: BlockHistoryState
    novelty: NoveltyState
    hours: np.ndarray
    has_hours: bool
    series_blocks_remaining: dict[str, int]
    calibrator: CalibratorState
    reference_sample: ReferenceSample


def build_forest_parameters(settings: Settings) -> ForestParameters:
    """Return the forest's parameters. Its grace period is shorter, so calibration has history."""
    return ForestParameters(
        n_trees=settings.n_trees,
        sample_size=settings.sample_size,
        window_size=settings.window if isinstance(settings.window, int) else 8192,
        max_depth=settings.max_depth,
        max_features=settings.max_features,
        grace_period=max(2, settings.grace_period // 3),
        scoring=settings.scoring,
        seed=settings.seed,
    )


class ScoringModel:
    """Scores and learns rows of a feature matrix. It writes only the matrix's HOUR_RARITY."""

    def __init__(self, layout: MatrixLayout, shared_model: ScoringModel | None = None) -> None:
        """A key's model is given the `shared_model`, and keeps a smaller sample of its window."""
        settings = layout.raw.settings
        parameters, is_timed = build_forest_parameters(settings), bool(settings.window_seconds)
        self.forest = (
            Ensemble(parameters, is_timed, _KEYED_WINDOW_CAPACITY)
            if shared_model
            else Ensemble(parameters, is_timed)
        )
        self._scratch_cache: ScratchCache = (
            shared_model._scratch_cache if shared_model else WeakValueDictionary()
        )
        self.forest.share_scratch_buffers(self._scratch_cache)
        self.blocks = BlockHistory(settings)
        self.calibrator = Calibrator()
        self.is_ready = False
        self._is_keyed = shared_model is not None
        self._novelty = NoveltyStage()
        self._activity = HourlyActivity()
        # For each field whose series features are scored, the blocks until they are dropped.
        self._series_blocks_remaining: dict[str, int] = {}
        self._column_keys: list[FeatureKey | None] = []
        self._process_run = UNBOUND
        self._bound_row_count = 0
        self._reference_sample = ReferenceSample.create_empty(0)
        self.apply_layout(layout)

    def apply_layout(self, layout: MatrixLayout) -> None:
        """Remap the state after a schema change."""
        self._layout = layout
        self._hour_column = layout.columns[HOUR_RARITY]
        self._assign_columns()
        self._forget_replaced_fields()

    def fit_warmup_rows(self, feature_matrix: FloatArray) -> None:
        """Learn the rows that were buffered during warm-up. None of their values counts as new."""
        row_count = len(feature_matrix)
        self.blocks.set_start_time(feature_matrix.item(0, ELAPSED_COLUMN))
        self._update_series_fields(feature_matrix[-1], BLOCK_COUNT)
        self._assign_columns()
        results = np.zeros(row_count, SCORE_RESULT_DTYPE)
        self.process_rows(feature_matrix, results, row_count, None, new_block_count=0)
        if not self.is_ready and self.blocks.truncate_block():
            self._close_block(feature_matrix[-1])
        self._update_series_fields(feature_matrix[-1], _SERIES_RETENTION_BLOCKS)
        self._allocate_buffers(1)

    def process_rows(
        self,
        feature_matrix: FloatArray,
        score_results: RecordArray,
        row_count: int,
        policy: DecisionPolicy | None,
        new_block_count: int = NEW_VALUE_BLOCK_COUNT,
    ) -> dict[int, Attribution]:
        """Score and then learn each of the first `row_count` rows.

        Returns the attribution of each row that `policy` selects as a candidate, by row index.
        """
        attributions: dict[int, Attribution] = {}
        start = 0
        while start < row_count:
            if row_count > self._bound_row_count:
                self.bind_kernel(row_count)
            stop, min_p_value, is_update_due, is_check_due = self._process_run(
                feature_matrix, score_results, start, row_count, new_block_count, True
            )
            if policy is not None and min_p_value <= policy.p_value_bound:
                self.attribute_rows(
                    feature_matrix, score_results, start, stop, policy, attributions
                )
            if is_update_due or is_check_due:
                self.finish_run(feature_matrix, stop - 1, is_update_due, is_check_due)
            start = stop
        return attributions

    def bind_kernel(self, row_count: int) -> Closure:
        """Return `process_run` for up to `row_count` rows. It holds until a check is due."""
        if row_count > self._bound_row_count:
            if row_count > len(self._raw_scores):
                self._allocate_buffers(max(row_count, 2 * len(self._raw_scores)))
            arguments = (self._collect_arrays(),)
            self._process_run = create_closure(
                process_run, arguments, CALL_TYPES, self._process_run
            )
            self._bound_row_count = len(self._raw_scores)
        return self._process_run

    def attribute_rows(
        self,
        feature_matrix: FloatArray,
        score_results: RecordArray,
        start: int,
        stop: int,
        policy: DecisionPolicy,
        attributions: dict[int, Attribution],
    ) -> None:
        """Add the attributions of a run's candidates. It must precede `finish_run`."""
        self._attributor.attribute_rows(
            feature_matrix, self._raw_scores, score_results, start, stop, policy, attributions
        )

    def finish_run(
        self, feature_matrix: FloatArray, last_index: int, is_update_due: bool, is_check_due: bool
    ) -> None:
        """Do the periodic work that `process_run` has reported as due."""
        if is_update_due:
            self.forest.replace_due_estimators()
        if is_check_due:
            self._run_checks(feature_matrix[last_index])

    def preview_row(self, feature_matrix: FloatArray, score_results: RecordArray) -> None:
        """Score the first row without learning."""
        self.bind_kernel(1)(feature_matrix, score_results, 0, 1, NEW_VALUE_BLOCK_COUNT, False)

    def export_state(self) -> ScoringModelState:
        """Return the state. It shares arrays with this model."""
        return ScoringModelState(
            self.forest.export_state(),
            self._column_keys,
            self._column_medians,
            self.blocks.export_state(),
            self._novelty.export_state(),
            self._activity.hours,
            self._activity.is_enabled,
            self._series_blocks_remaining,
            self.calibrator.export_state(),
            self._reference_sample,
        )

    def restore_state(self, state: ScoringModelState) -> None:
        """Continue from `export_state`, under the same layout."""
        forest, keys = Ensemble.from_state(state.forest), state.column_keys
        check_invariant(
            (forest.parameters, forest.is_timed) == (self.forest.parameters, self.forest.is_timed),
            f"the forest has {forest.parameters}, which does not match the settings",
        )
        check_invariant(
            len(keys) == forest.column_count and self._layout.weights.keys() <= set(keys),
            f"column_keys do not match the fields and the forest's {forest.column_count} columns",
        )
        forest.share_scratch_buffers(self._scratch_cache)
        self.forest, self._column_keys = forest, keys
        self.blocks.restore_state(state.blocks)
        self.calibrator.restore_state(state.calibrator)
        restore_array("hours", self._activity.hours, state.hours)
        self._activity.is_enabled = state.has_hours
        self._series_blocks_remaining = state.series_blocks_remaining
        self._bind_columns()
        self._novelty.restore_state(state.novelty)
        restore_array("column_medians", self._column_medians, state.column_medians)
        self._set_typical_values(self._column_medians)
        state.reference_sample.check_shapes(forest.column_count)
        self._reference_sample = state.reference_sample
        if self._has_stale_columns():  # format 1 had other series features
            self._assign_columns()
            self._recalibrate_on_window()

    def _recalibrate_on_window(self) -> None:
        rows = self.forest.sample_recent_rows(1.0, _RECALIBRATION_ROW_COUNT)
        if self.is_ready and len(rows):
            raw_scores = np.zeros(len(rows))
            self.forest.score_rows(rows, 0, len(rows), raw_scores)
            self.calibrator.replace_history(raw_scores)

    def _run_checks(self, last_row: FloatArray) -> None:
        """Do the periodic work that is due at this point of the block."""
        remaining_count = self.blocks.remaining_event_count
        interval = self._reference_sample.rescore_interval
        if not remaining_count % ABSENCE_CHECK_INTERVAL:
            self._accept_absent_fields()
        if not remaining_count:
            self._close_block(last_row)
        elif interval and not remaining_count % interval:
            self._reference_sample.remap_score_history(self.forest, self.calibrator, self.blocks)
            self.calibrator.refit_survival_function()

    def _close_block(self, last_row: FloatArray) -> None:
        blocks, calibrator = self.blocks, self.calibrator
        blocks.close_block(last_row.item(ELAPSED_COLUMN))
        self._forget_replaced_fields()
        self._novelty.close_block(blocks)
        self._reference_sample.remap_score_history(self.forest, calibrator, blocks)
        if not self.is_ready and self._is_last_block_too_sparse():
            calibrator.discard_block()
        calibrator.close_block()
        sample, is_typical = (
            self._reference_sample,
            self.is_ready and calibrator.is_last_block_typical(),
        )
        sample.stable_block_count = sample.stable_block_count + 1 if is_typical else 0
        calibrator.refit_survival_function()
        self.is_ready = calibrator.is_fitted and self._has_columns
        if (covered_seconds := blocks.covered_seconds) is not None:
            self._activity.close_block(blocks.full_window_seconds, covered_seconds)
        # The shared model sees many keys, of which only some may be series.
        has_many_keys = self._layout.raw.settings.by_fields and not self._is_keyed
        block_count = BLOCK_COUNT if has_many_keys else _SERIES_RETENTION_BLOCKS
        self._update_series_fields(last_row, block_count)
        if self._has_stale_columns():
            self._assign_columns()
        # Only at fixed event counts, or reasons would depend on batch boundaries.
        self._set_typical_values(self.forest.compute_column_medians())
        if self.is_ready:
            self._reference_sample.resample_rows(self.forest, calibrator, blocks)
        self._bound_row_count = 0

    def _accept_absent_fields(self) -> None:
        """Leave a run of events without a field to the novelty stage, which limits its alerts."""
        if fields := self._novelty.list_absent_fields():
            for column, key in enumerate(self._column_keys):
                if key and key.field in fields:
                    self.forest.accept_missing_values(column)

    def _forget_replaced_fields(self) -> None:
        if fields := self._novelty.retire_replaced_fields():
            for column, key in enumerate(self._column_keys):
                if key and key.field in fields:
                    self.forest.reset_column(column)

    def _is_last_block_too_sparse(self) -> bool:
        """Whether the block began before most columns had values, while raw scores still rose."""
        event_count = self.blocks.closed_event_count
        density = compute_mean_value_count(self._novelty.value_ranges) / event_count
        initial_value_count = density * (event_count - self.blocks.event_counts.item(0))
        is_sparse = density < 0.25 and initial_value_count < _MIN_VALUES_PER_COLUMN
        return is_sparse and event_count < _MAX_WARMUP_EVENTS

    def _update_series_fields(self, row: FloatArray, block_count: int) -> None:
        """Score the series features of the fields that are series in `row`, for `block_count`."""
        remaining = self._series_blocks_remaining.items()
        self._series_blocks_remaining = {name: count - 1 for name, count in remaining if count > 1}
        numbers, columns = self._layout.raw.numbers, self._layout.columns
        if first_column := numbers and columns.get(FeatureKey("basis", numbers[0].field)):
            for index in np.flatnonzero(row[first_column : first_column + len(numbers)] > 0):
                self._series_blocks_remaining[numbers[index].field] = block_count

    def _get_weights(self) -> dict[FeatureKey, float]:
        is_wide = len(self._layout.raw.numbers) > _MAX_SHIFT_NUMBER_COUNT
        kinds = ("volatility",) if is_wide else SERIES_KINDS
        fields = sorted(self._series_blocks_remaining)
        keys = (FeatureKey(kind, field) for field in fields for kind in kinds)
        series_weights = {key: 1.0 for key in keys if key in self._layout.columns}
        return self._layout.weights | series_weights | self._activity.get_weights()

    def _has_series_columns(self) -> bool:
        return any(key and key.kind in SERIES_KINDS for key in self._column_keys)

    def _has_stale_columns(self) -> bool:
        return self._get_weights().keys() != set(self._column_keys) - {None}

    def _assign_columns(self) -> None:
        weights, sample = self._get_weights(), self._reference_sample
        dropped = [i for i, key in enumerate(self._column_keys) if key and key not in weights]
        if dropped and self.is_ready and not len(sample.rows):  # rescoring had paused
            sample.stable_block_count = 0
            sample.resample_rows(self.forest, self.calibrator, self.blocks)
        assign_columns(self.forest, self._column_keys, weights)
        self.forest.set_directions(np.array([*map(self._layout.get_direction, self._column_keys)]))
        if dropped and len(sample.rows):  # raw scores change at once
            self.forest.set_violation_scoring(not self._has_series_columns())
            sample.rows[:, dropped] = np.nan
            padding = (0, 0), (0, self.forest.column_count - sample.rows.shape[1])
            sample.rows = np.pad(sample.rows, padding, constant_values=np.nan)
            sample.remap_score_history(self.forest, self.calibrator, self.blocks)
            self.calibrator.refit_survival_function()
        self._bind_columns()

    def _bind_columns(self) -> None:
        self._novelty.apply_layout(self._layout, self._column_keys, is_late=self.is_ready)
        self._has_columns = any(self._column_keys)
        self.calibrator.has_series = self._has_series_columns()
        self.forest.set_violation_scoring(not self.calibrator.has_series)
        self.is_ready = self.calibrator.is_fitted and self._has_columns
        self._attributor = Attributor(
            self.forest,
            self._novelty,
            self.calibrator,
            self._layout,
            self._column_keys,
            self._is_keyed,
        )
        self._set_typical_values(self.forest.compute_column_medians())
        self._reference_sample = ReferenceSample.create_empty(self.forest.column_count)
        self._allocate_buffers(1)

    def _set_typical_values(self, column_medians: FloatArray) -> None:
        self._column_medians = column_medians
        self._attributor.set_typical_values(column_medians)

    def _allocate_buffers(self, row_count: int) -> None:
        self._novelty.allocate_buffers(row_count)
        self._raw_scores, self._window_steps = np.zeros(row_count), np.zeros(row_count)
        self._bound_row_count = 0

    def _collect_arrays(self) -> ModelArrays:
        """Whatever replaces one of these must set `_bound_row_count` to 0."""
        return ModelArrays(
            self.forest.score_rows,
            *self.forest.get_learning_arrays(),
            self.blocks.arrays,
            self._novelty.get_arrays(),
            self.calibrator.records,
            self._activity.hours,
            self._raw_scores,
            self._window_steps,
            self._hour_column if self._activity.is_enabled else NO_COLUMN,
            self._reference_sample.rescore_interval or ABSENCE_CHECK_INTERVAL,
            int(self._has_columns),
            int(self.calibrator.has_series),
        )
