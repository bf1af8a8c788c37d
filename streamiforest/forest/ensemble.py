"""The forest over rows of numbers. It owns the arrays, and the kernels do the computation."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.recfunctions import repack_fields

from streamiforest.array_types import FloatArray, IntArray, RecordArray
from streamiforest.compiler.closures import create_closure, get_call_types
from streamiforest.compiler.decorators import bind_signature
from streamiforest.errors import SettingsError
from streamiforest.forest import (
    attribution,
    feature_partition,
    scoring,
    update_schedule,
    value_masking,
)
from streamiforest.forest.dtypes import (
    COLUMN_DTYPE,
    LEARNED_STATUS_FIELDS,
    MAX_SORT_KEY,
    MODEL_COUNT,
    SLOT_DTYPE,
    STATUS_DTYPE,
    FittingBuffers,
    ScratchBuffers,
    allocate_records,
    create_fitting_buffers,
    create_scratch_buffers,
    create_tree_arrays,
)
from streamiforest.forest.isolation_trees import build_tree
from streamiforest.forest.parameters import ForestParameters
from streamiforest.forest.sliding_window import TIME_COLUMN
from streamiforest.forest.state import MAX_COLUMN_WEIGHT, EnsembleState, check_range, check_records
from streamiforest.forest.subspace_fitting import fit_subspace_model
from streamiforest.serialization.array_codec import restore_array
from streamiforest.serialization.container import check_invariant

DEFAULT_CAPACITY = 8192
_MEDIAN_SAMPLE_SIZE = 256
_NO_TIME_STEPS = np.zeros(0)
_INDEX_CALL_TYPES = get_call_types(0)
_SCORER_CALL_TYPES = get_call_types(np.zeros((1, 1)), 0, 0, np.zeros(1))

type RowScorer = Callable[[FloatArray, int, int, FloatArray], float]
type ScratchCache = WeakValueDictionary[tuple[int, ...], _Buffers]
"""Temporary arrays by their sizes, for as long as some ensemble uses them."""


@dataclass
class _Buffers:
    scoring: ScratchBuffers
    fitting: FittingBuffers


class _Fitters(NamedTuple):
    """The arguments of `update_schedule.replace_due_estimators`."""

    build_tree: Callable[[int], None]
    fit_subspace_model: Callable[[int], None]
    regroup_features: Callable[[int], int]


class Ensemble:
    """Isolation trees and subspace models over a sliding window of rows.

    It has no lock, and does not check the types and shapes of arrays. `rows` must be C-contiguous
    float64 of shape (row_count, column_count), with NaN for a missing value.

    Parameters
    ----------
    parameters : ForestParameters
    is_timed : bool
        Measure the window in time. Methods then need `time_steps`, of shape (row_count,): the
        time before each row, in windows.
    capacity : int
        The most rows to retain, at 8 bytes for each column. A longer window is kept as a uniform
        sample. It is raised to four times `parameters.sample_size` if it is lower.

    Attributes
    ----------
    score_rows : callable
        `score_rows(rows, start, stop, raw_scores)` writes `raw_scores[start:stop]`: finite, higher
        for more anomalous rows, and 0 until `is_ready`. It returns the last row's normalized
        score, and does not change the model. It is an attribute because a method is slower.
    """

    score_rows: RowScorer
    _buffers: _Buffers
    _fitters: _Fitters | None
    _attribute_row: Callable[[FloatArray, FloatArray], None] | None

    def __init__(
        self, parameters: ForestParameters, is_timed: bool = False, capacity: int = DEFAULT_CAPACITY
    ) -> None:
        self.parameters = parameters
        self.is_timed = is_timed
        self.column_count = 0
        capacity = max(capacity, 4 * parameters.sample_size)
        status = self._status = allocate_records(STATUS_DTYPE, 1)
        for name in ("sample_size", "depth", "grace_period"):
            status[name] = getattr(parameters, name)
        status["tree_count"], status["window_length"] = parameters.n_trees, parameters.window_size
        status["is_enhanced"], status["is_timed"] = parameters.scoring == "enhanced", is_timed
        status["capacity"] = capacity if is_timed else min(capacity, parameters.window_size)
        seed = parameters.seed
        status["random_state"] = secrets.randbits(64) if seed is None else seed
        status["stride"] = status["group_size"] = 1
        status["typical_distance"] = status["typical_mahalanobis"] = 1
        status["typical_violation"] = status["violation_weight"] = 1
        # The window may have spare columns. Memory pages that are never written cost nothing.
        self._window = np.zeros((status["capacity"][0], 1))
        self._columns = allocate_records(COLUMN_DTYPE, 0)
        self._slots = allocate_records(SLOT_DTYPE, 0)
        self._trees = create_tree_arrays(parameters.n_trees << parameters.depth)
        self._scratch_cache: ScratchCache = WeakValueDictionary()
        self._bind_arrays()

    @property
    def learned_count(self) -> int:
        """The number of rows learned."""
        return int(self._status["learned_count"][0])

    @property
    def is_ready(self) -> bool:
        """Whether the grace period is over."""
        return self.learned_count >= self.parameters.grace_period

    @property
    def nbytes(self) -> int:
        """The size of the model's arrays, without scratch buffers."""
        arrays = self._status, self._window, self._columns, self._slots, *self._trees
        return sum(array.nbytes for array in arrays)

    def add_columns(self, count: int) -> None:
        """Append `count` columns. They are missing in the rows already learned."""
        old_count, new_count = self.column_count, self.column_count + count
        row_indices = self._list_row_indices()
        if new_count >= self._window.shape[1]:
            window = np.zeros((len(self._window), max(new_count, old_count + old_count // 4) + 1))
            window[row_indices, :old_count] = self._window[row_indices, :old_count]
            window[row_indices, TIME_COLUMN] = self._window[row_indices, TIME_COLUMN]
            self._window = window
        self._window[row_indices, old_count:new_count] = np.nan
        new_columns = np.zeros(count, COLUMN_DTYPE)
        new_columns["configured_weight"] = new_columns["learned_weight"] = 1
        self._columns, self.column_count = np.append(self._columns, new_columns), new_count
        self._status["features_per_tree"] = self.parameters.count_features_per_tree(new_count)
        self._assign_slots()

    def reset_column(self, column_index: int) -> None:
        """Remove all that was learned about a column, so that another feature can use it."""
        self._window[self._list_row_indices(), column_index] = np.nan
        feature_partition.clear_column_slots(self._status, self._slots, column_index)
        column = self._columns[column_index]
        column["learned_weight"], column["last_range"] = 1, 0
        value_masking.clear_modes(self._columns, int(column["mode_bits"]))
        self._update_mask_flags()
        # Its nodes now send every row the way that they sent a missing value.
        thresholds, key_indices, _ = self._trees
        thresholds[key_indices == 2 * column_index] = MAX_SORT_KEY
        thresholds[key_indices == 2 * column_index + 1] = 0

    def accept_missing_values(self, column_index: int) -> None:
        """Score a missing value of a column as unknown, until each subspace model is refitted."""
        self._slots["missing_surprisal"][self._slots["column_index"] == column_index] = 0

    def set_weights(self, weights: FloatArray) -> None:
        """Set each column's weight in new trees and models. The default is 1, and 0 ignores it."""
        is_valid = (weights >= 0) & (weights <= MAX_COLUMN_WEIGHT)
        if not is_valid.all():
            raise SettingsError(
                f"`weights` has {weights[~is_valid][0]}; expected 0 to {MAX_COLUMN_WEIGHT:,.0f}"
            )
        self._columns["configured_weight"] = weights

    def set_directions(self, directions: FloatArray) -> None:
        """Set each column's anomalous side: 1 for high values, -1 for low values, 0 for both.

        A value on the other side of the median is learned as it is, and scored as if it were
        unknown.
        """
        self._columns["direction"] = np.sign(directions)
        self._update_mask_flags()

    def set_violation_scoring(self, is_enabled: bool) -> None:
        """Enable or disable the violation term, which is noisy on heavy-tailed derived columns."""
        self._status["violation_weight"] = is_enabled

    def share_scratch_buffers(self, scratch_cache: ScratchCache) -> None:
        """Share buffers with the ensembles of the same cache, which must not run concurrently."""
        self._scratch_cache = scratch_cache
        self._bind_arrays()

    def create_thread_scorer(self) -> RowScorer:
        """Return a `score_rows` that has its own buffers, releases the GIL and returns None.

        It is valid until columns are added.
        """
        scorer = self._create_scorer(create_scratch_buffers(self.column_count, len(self._slots)))
        return create_closure(scoring.score_rows_without_gil, (scorer,), _SCORER_CALL_TYPES)

    def get_learning_arrays(self) -> tuple[RecordArray, FloatArray]:
        """Return the status and the window, for a kernel that calls `update_schedule` itself.

        They are valid until columns are added.
        """
        return self._status, self._window

    def find_next_update_index(
        self, start: int, stop: int, time_steps: FloatArray | None = None
    ) -> int:
        """Return how far rows can be scored and then learned as a block, with the loop's result."""
        time_steps = time_steps if self.is_timed else _NO_TIME_STEPS
        index: int = _bind_kernels().find_next_update_index(self._status, start, stop, time_steps)
        return index

    def learn_rows(
        self, rows: FloatArray, start: int, stop: int, time_steps: FloatArray | None = None
    ) -> None:
        """Learn `rows[start:stop]`."""
        time_steps = time_steps if self.is_timed else _NO_TIME_STEPS
        while start < stop:
            start, is_update_due = _bind_kernels().insert_rows_until_update(
                self._status, self._window, rows, start, stop, time_steps
            )
            if is_update_due:
                self.replace_due_estimators()

    def replace_due_estimators(self) -> None:
        """Replace the trees and subspace models that the inserted rows have made due."""
        if update_schedule.replace_due_estimators(self._status, *self._get_fitters()):
            self._update_recurring_modes()

    def create_attributor(self) -> Callable[[FloatArray, FloatArray], None]:
        """Return a closure of `attribution.attribute_row`. It is valid until columns are added."""
        model, scratch = (self._status, self._columns, self._slots), self._buffers.scoring
        buffers = scratch.measurements, scratch.positions, scratch.coordinates, scratch.masked_rows
        return create_closure(attribution.attribute_row, (*model, *buffers), attribution.CALL_TYPES)

    def compute_attribution(self, row: FloatArray) -> FloatArray:
        """Return each column's non-negative contribution to the raw score of `row`."""
        attributions = np.zeros(self.column_count)
        self._attribute_row = self._attribute_row or self.create_attributor()
        self._attribute_row(row[None], attributions)
        return attributions

    def compute_column_medians(self) -> FloatArray:
        """Return each column's median in a sample of the window, or NaN if it has no value."""
        sample = self._window[self._list_row_indices(_MEDIAN_SAMPLE_SIZE), : self.column_count]
        medians = _compute_upper_medians(sample)
        is_sparse = np.isnan(medians) & (self._columns["configured_weight"] > 0)
        if is_sparse.any():
            sample = self._window[np.ix_(self._list_row_indices(), np.flatnonzero(is_sparse))]
            medians[is_sparse] = _compute_upper_medians(sample)
        return medians

    def sample_recent_rows(self, window_share: float, max_count: int) -> FloatArray:
        """Return up to `max_count` evenly spaced rows from the newest `window_share` of rows."""
        indices = self._list_row_indices()
        indices = indices[-max(1, int(len(indices) * window_share)) :]
        indices = indices[np.linspace(0, len(indices) - 1, min(max_count, len(indices)), dtype=int)]
        return np.ascontiguousarray(self._window[indices, : self.column_count])

    def find_empty_columns(self) -> list[int]:
        """Return the indices of the columns that have no value in the window."""
        is_missing = np.isnan(self._window[:, : self.column_count])[self._list_row_indices()]
        return [int(index) for index in np.flatnonzero(is_missing.all(axis=0))]

    def export_state(self) -> EnsembleState:
        """Return a copy of the model as plain values and arrays."""
        row_indices = self._list_row_indices()
        return EnsembleState(
            parameters=self.parameters,
            is_timed=self.is_timed,
            capacity=len(self._window),
            status=repack_fields(self._status[LEARNED_STATUS_FIELDS]),
            window_rows=self._window[row_indices, : self.column_count],
            window_times=self._window[row_indices, TIME_COLUMN],
            columns=self._columns.copy(),
            slots=self._slots.copy(),
            **{name: array.copy() for name, array in self._trees._asdict().items()},
        )

    @classmethod
    def from_state(cls, state: EnsembleState) -> Ensemble:
        """Continue from the result of `export_state`. Invalid state raises SnapshotError."""
        check_range("capacity", np.array([state.capacity]), 1, DEFAULT_CAPACITY * 32)
        # Each column is in some slot, which bounds the allocation by the size of the snapshot.
        check_range(
            "column count", np.array([state.columns.size]), 0, state.slots.size * MODEL_COUNT
        )
        ensemble = cls(state.parameters, state.is_timed, state.capacity)
        ensemble.add_columns(state.columns.size)
        status, slots = ensemble._status, ensemble._slots
        initial_indices = slots["column_index"].copy()
        restore_array("forest status", status[LEARNED_STATUS_FIELDS], state.status)
        restore_array("forest columns", ensemble._columns, state.columns)
        restore_array("forest slots", slots, state.slots)
        for name, array in ensemble._trees._asdict().items():
            restore_array(f"forest {name}", array, getattr(state, name))
        check_records(status, ensemble._columns, slots, ensemble._trees)
        check_invariant(
            feature_partition.is_valid_partition(status, initial_indices, slots["column_index"]),
            f"forest slots.column_index is not a partition of {ensemble.column_count} columns",
        )
        row_indices = ensemble._list_row_indices()
        rows = np.empty((len(row_indices), ensemble.column_count + 1))
        restore_array("forest window_rows", rows[:, :TIME_COLUMN], state.window_rows)
        restore_array("forest window_times", rows[:, TIME_COLUMN], state.window_times)
        check_range("window", rows)
        ensemble._window[row_indices] = rows
        ensemble._update_mask_flags()
        return ensemble

    def __reduce__(self) -> tuple[Callable[[EnsembleState], Ensemble], tuple[EnsembleState]]:
        return Ensemble.from_state, (self.export_state(),)

    def _assign_slots(self) -> None:
        """Give new columns their slots. If the group size changes, fit every model again."""
        group_size = feature_partition.compute_group_size(self.column_count)
        partition = feature_partition.partition_features(self.column_count)
        is_repartitioned = group_size != self._status["group_size"][0]
        slots = allocate_records(SLOT_DTYPE, max(map(len, partition)))
        if not is_repartitioned:
            slots[: len(self._slots)] = self._slots
        for model_index, indices in enumerate(partition):
            kept_count = 0 if is_repartitioned else self._status["slot_counts"][0, model_index]
            slots["column_index"][kept_count : len(indices), model_index] = indices[kept_count:]
        self._status["group_size"] = group_size
        self._status["slot_counts"] = [len(indices) for indices in partition]
        self._slots = slots
        self._bind_arrays()
        if is_repartitioned and self.learned_count:
            for model_index in range(MODEL_COUNT):
                self._get_fitters().fit_subspace_model(model_index)

    def _update_recurring_modes(self) -> None:
        def compute_raw_scores(rows: FloatArray) -> FloatArray:
            raw_scores = np.empty(len(rows))
            self.score_rows(rows, 0, len(rows), raw_scores)
            return raw_scores

        if self.parameters.scoring == "enhanced" and self.column_count:
            window, row_indices = self._window[:, : self.column_count], self._list_row_indices()
            with np.errstate(all="ignore"):
                value_masking.update_recurring_modes(
                    self._columns, window, row_indices, compute_raw_scores
                )
            self._update_mask_flags()

    def _update_mask_flags(self) -> None:
        self._status["has_directions"] = self._columns["direction"].any()
        self._status["has_modes"] = self._columns["mode_bits"].any()

    def _bind_arrays(self) -> None:
        parameters = self.parameters
        size = self.column_count, len(self._slots), parameters.sample_size, parameters.depth
        self._buffers = self._scratch_cache[size] = self._scratch_cache.get(size) or _Buffers(
            create_scratch_buffers(*size[:2]), create_fitting_buffers(*size)
        )
        self.score_rows = self._create_scorer(self._buffers.scoring)
        self._attribute_row = self._fitters = None

    def _get_fitters(self) -> _Fitters:
        if self._fitters is None:
            arrays, buffers = (self._status, self._window, self._columns), self._buffers.fitting
            self._fitters = _Fitters(
                create_closure(build_tree, (*arrays, self._trees, buffers), _INDEX_CALL_TYPES),
                create_closure(
                    fit_subspace_model, (*arrays, self._slots, buffers), _INDEX_CALL_TYPES
                ),
                partial(feature_partition.regroup_correlated_features, *arrays, self._slots),
            )
        return self._fitters

    def _create_scorer(self, scratch: ScratchBuffers) -> RowScorer:
        model = self._status, self._columns, self._slots, self._trees
        return create_closure(scoring.score_rows, (*model, *scratch), _SCORER_CALL_TYPES)

    def _list_row_indices(self, max_count: int = 2**62) -> IntArray:
        """Return the ring buffer indices of up to `max_count` evenly spaced rows, oldest first."""
        start, row_count = (
            int(self._status["oldest_row_index"][0]),
            int(self._status["row_count"][0]),
        )
        step = (row_count - 1) // max_count + 1 or 1
        indices = np.arange(start, start + row_count, step)
        indices[indices >= len(self._window)] -= len(self._window)
        return indices


@cache
def _bind_kernels() -> SimpleNamespace:
    """Return the kernels that run for every event, bound to their argument types."""
    status, matrix, vector = allocate_records(STATUS_DTYPE, 1), np.zeros((1, 1)), np.zeros(1)
    example_arguments: dict[Any, tuple[Any, ...]] = {
        update_schedule.insert_rows_until_update: (status, matrix, matrix, 0, 0, vector),
        update_schedule.find_next_update_index: (status, 0, 0, vector),
    }
    kernels = {
        kernel.__name__: bind_signature(kernel, *arguments)
        for kernel, arguments in example_arguments.items()
    }
    return SimpleNamespace(kernels)


def _compute_upper_medians(rows: FloatArray) -> FloatArray:
    """Return each column's upper median, which is a value that occurred, ignoring NaN."""
    if not len(rows):
        return np.full(rows.shape[1], np.nan)
    present_counts = (~np.isnan(rows)).sum(axis=0)
    medians: FloatArray = np.sort(rows, axis=0)[present_counts // 2, np.arange(rows.shape[1])]
    return medians
