"""Corrects the score history for changes in the forest itself.

After a lasting shift the forest takes two windows to converge. Meanwhile the raw scores of the same
events fall, overshoot and rise again. So a reference sample of recent rows is rescored, and the
history is mapped as their scores have moved. An attack changes the events, not the scores of the
reference rows, and so is not corrected for.
"""

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray
from streamiforest.calibration.calibrator import Calibrator
from streamiforest.features.block_history import BLOCK_COUNT, BlockHistory
from streamiforest.forest import Ensemble
from streamiforest.serialization.container import check_invariant

_QUANTILE_BANDS = np.array([0.0, 0.25, 0.6, 0.88])
_MAX_ROW_COUNT = 192
_MIN_ROW_COUNT = 64
# In a small window, learning a row lowers its own score enough to look like drift.
_MIN_EVENTS_FOR_DECREASE = 2048
# Shifts in one block, in units of the calibrator's e-folding scale.
_SIGNIFICANT_SHIFT = 0.1
_FAST_SHIFT = 0.4
_FLOOR_MARGIN = 0.3
# Two windows after the last atypical block the forest has converged, and rescoring pauses.
_CONVERGED_BLOCK_COUNT = 2 * BLOCK_COUNT
_RESCORES_PER_BLOCK = 8
_MIN_RESCORE_INTERVAL = 64


class QuantileMapping:
    """A monotonic map from the earlier raw scores of some rows to their current ones."""

    def __init__(self, before: FloatArray, after: FloatArray, allow_decrease: bool) -> None:
        starts = (_QUANTILE_BANDS * len(before)).astype(int)
        scores = np.sort([before, after])
        old, new = np.add.reduceat(scores, starts, axis=1) / np.diff(starts, append=len(before))
        if not allow_decrease:
            new = np.maximum(new, old)
        self.max_shift = float(np.abs(new - old).max())
        self.central_shift = float((new - old)[1:-1].mean())  # far less noisy than the top band
        self._domain = scores[0, 0] - self.max_shift, scores[0, -1] + self.max_shift
        self._band_means, self._shifts = old, new - old
        # Beyond the top band, the spread is assumed to change as that of the upper bands does.
        upper_range = old[-1] - old[1]
        slope = (new[-1] - new[1]) / upper_range - 1 if upper_range > 1e-6 else 0.0
        self._tail_slope = min(max(float(slope), -0.5), 1.0)
        self._tail_length = 3 * float(upper_range)

    def is_in_domain(self, raw_score: float) -> bool:
        """Return whether the mapping applies to a score; it may be from another regime."""
        return bool(self._domain[0] <= raw_score <= self._domain[1])

    def remap_scores(self, raw_scores: FloatArray) -> None:
        """Apply the mapping in place."""
        excess = np.clip(raw_scores - self._band_means[-1], 0, self._tail_length)
        raw_scores += (
            np.interp(raw_scores, self._band_means, self._shifts) + self._tail_slope * excess
        )


class ReferenceSample(msgspec.Struct):
    """Rows from the last block, with their raw scores at its end and when last rescored."""

    rows: np.ndarray
    initial_scores: np.ndarray
    latest_scores: np.ndarray
    rescore_interval: int | None = None
    """While scores drift fast, the number of events between rescorings."""
    stable_block_count: int = 0
    """Consecutive blocks whose scores were typical."""

    @classmethod
    def create_empty(cls, column_count: int) -> ReferenceSample:
        """Return a sample with no rows."""
        return cls(np.zeros((0, column_count)), np.zeros(0), np.zeros(0))

    def check_shapes(self, column_count: int) -> None:
        """Raise SnapshotError unless a loaded sample suits a forest of `column_count` columns."""
        count = self.initial_scores.size
        arrays = self.rows, self.initial_scores, self.latest_scores
        shapes = [array.shape for array in arrays if array.dtype == np.float64]
        is_valid = shapes == [(count, column_count), (count,), (count,)]
        is_valid &= not count or _MIN_ROW_COUNT <= count <= _MAX_ROW_COUNT
        check_invariant(is_valid, f"the reference sample has float64 arrays of shapes {shapes}")
        interval = self.rescore_interval
        check_invariant(interval is None or interval > 0, f"rescore_interval is {interval}")

    def remap_score_history(
        self, forest: Ensemble, calibrator: Calibrator, blocks: BlockHistory
    ) -> None:
        """Rescore the rows, and map the calibrator's history as their scores have moved."""
        if not len(self.rows):
            return
        before, self.latest_scores = self.latest_scores, self._score_rows(forest)
        allow_decrease = blocks.closed_event_count > _MIN_EVENTS_FOR_DECREASE
        mapping = QuantileMapping(before, self.latest_scores, allow_decrease)
        scale = calibrator.e_folding_scale
        # Correcting for sampling noise would add that noise to the threshold.
        is_significant = abs(mapping.central_shift) > _SIGNIFICANT_SHIFT * scale
        if self.rescore_interval or is_significant or mapping.max_shift > _FAST_SHIFT * scale:
            current_block, closed_blocks = calibrator.get_score_samples()
            # Under steady drift, rows grow more normal with age while new rows score as before.
            # So a block is not lowered once it lies below the latest scores.
            is_lowered = mapping.central_shift < 0 and len(current_block)
            floor = np.median(current_block) - _FLOOR_MARGIN * scale if is_lowered else -np.inf
            for block in closed_blocks:
                if (median := block[len(block) // 2]) > floor and mapping.is_in_domain(median):
                    mapping.remap_scores(block)
            mapping.remap_scores(current_block)

    def resample_rows(self, forest: Ensemble, calibrator: Calibrator, blocks: BlockHistory) -> None:
        """At the end of a block, draw new rows and choose `rescore_interval`."""
        self.rescore_interval = None
        if len(self.rows):
            allow_decrease = blocks.closed_event_count > _MIN_EVENTS_FOR_DECREASE
            mapping = QuantileMapping(self.initial_scores, self.latest_scores, allow_decrease)
            if mapping.max_shift > _FAST_SHIFT * calibrator.e_folding_scale:
                interval = blocks.event_counts[0] // _RESCORES_PER_BLOCK
                self.rescore_interval = int(max(interval, _MIN_RESCORE_INTERVAL))
        if self.stable_block_count >= _CONVERGED_BLOCK_COUNT:
            self.rows, self.rescore_interval = self.rows[:0], None
            self.initial_scores = self.latest_scores = np.zeros(0)
            return
        rows = forest.sample_recent_rows(1 / BLOCK_COUNT, _MAX_ROW_COUNT)
        self.rows = rows if len(rows) >= _MIN_ROW_COUNT else rows[:0]
        self.initial_scores = self.latest_scores = self._score_rows(forest)

    def _score_rows(self, forest: Ensemble) -> FloatArray:
        raw_scores = np.zeros(len(self.rows))
        forest.score_rows(self.rows, 0, len(raw_scores), raw_scores)
        return raw_scores
