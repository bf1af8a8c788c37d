"""Converts a model's raw scores to p-values that hold through bursts and after lasting shifts."""

import math
import struct

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray, Record, RecordArray
from streamiforest.calibration.rate_control import (
    RATE_CONTROL_FIELDS,
    correct_log_p_value,
    invert_correction,
    update_rate_control,
)
from streamiforest.calibration.survival_function import (
    MAX_POINT_COUNT,
    SURVIVAL_FIELDS,
    compute_log_p_value,
    compute_raw_score,
    find_floor_index,
    fit_survival_function,
)
from streamiforest.compiler.binding import BoundKernel
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.block_history import BLOCK_COUNT, push_newest
from streamiforest.features.normal_rates import compute_rates
from streamiforest.forest import normalize_score
from streamiforest.serialization.array_codec import restore_array
from streamiforest.serialization.container import check_invariant
from streamiforest.statistics.robust_estimators import GOLDEN_RATIO_CONJUGATE

SCORE_RESULT_DTYPE = np.dtype(
    [("score", "f8"), ("p_value", "f8"), ("is_anomaly", "?"), ("warming_up", "?")], align=True
)
"""The leading fields of `Verdict`. The calibrator leaves `is_anomaly` False."""

SCORE_RESULT_STRUCT = struct.Struct("dd??6x")
"""The same layout. It converts a record to Python values several times as fast as NumPy does."""

NOVELTY_LOG_PENALTY = math.log(3)
"""A missing field or new value ranks with numbers whose p-value is three times its rate."""

MIN_NOVELTY_SURPRISAL = NOVELTY_LOG_PENALTY + 1
"""Only above this does a novelty affect a score, and does `compute_row_score` apply to its row."""

_SAMPLE_SIZE = 1024
_TYPICAL_P_VALUE_RANGES = (0.5, 0.4, 0.6), (0.9, 0.055, 0.16)  # quantile, and its p-value's bounds
_REGIME_P_VALUE, _REGIME_EVENT_COUNT = 0.01, 640
_CALIBRATION_DTYPE = np.dtype(
    [
        *SURVIVAL_FIELDS,
        *RATE_CONTROL_FIELDS,
        ("median_score", "f8"),
        ("e_folding_scale", "f8"),  # the raw score increase that divides a p-value by e
        ("block_event_count", "i8"),
        ("block_scores", "f8", (_SAMPLE_SIZE,)),  # a uniform sample of the current block
        ("block_fingerprints", "f8", (_SAMPLE_SIZE,)),
        ("recurring_count", "i8"),
        ("recurring_fingerprints", "f8", (_SAMPLE_SIZE,)),  # ascending
        ("recurring_rates", "f8", (_SAMPLE_SIZE,)),
    ]
)


class CalibratorState(msgspec.Struct):
    calibration: np.ndarray
    score_history: np.ndarray
    fingerprint_history: np.ndarray


class Calibrator:
    """One model's recent raw scores, and the survival function fitted to the normal ones."""

    def __init__(self) -> None:
        self.records = np.zeros(1, _CALIBRATION_DTYPE)
        self._state = self.records[0]
        self.has_series = False
        self._state["dispersions"] = 1
        # One row for each block, newest first: sorted, and padded with NaN.
        self._score_history = np.full((BLOCK_COUNT, _SAMPLE_SIZE), np.nan)
        self._fingerprint_history = np.full((BLOCK_COUNT, _SAMPLE_SIZE), np.nan)
        self._block_sizes = [0] * BLOCK_COUNT

    @property
    def is_fitted(self) -> bool:
        """Whether there is a survival function."""
        return bool(self._state["point_count"])

    @property
    def e_folding_scale(self) -> float:
        """The raw score increase that divides a p-value by e, between the median and the tail."""
        return float(self._state["e_folding_scale"])

    def compute_raw_score(self, p_value: float) -> float:
        """Return the raw score that has `p_value`."""
        return _compute_raw_score.call(self.records, math.log(p_value))

    def compute_row_score(
        self, novelty_results: RecordArray, row_index: int, log_p_value: float
    ) -> float:
        """Return the raw score that had `log_p_value` when a row with a novelty was scored."""
        return _compute_row_score.call(self.records, novelty_results, row_index, log_p_value)

    def get_score_samples(self) -> tuple[FloatArray, list[FloatArray]]:
        """Return writable views of the current block's raw scores, and of each earlier block's."""
        count = min(self._state["block_event_count"], _SAMPLE_SIZE)
        return self._state["block_scores"][:count], self._list_blocks(self._score_history)

    def discard_block(self) -> None:
        """Forget the current block's raw scores."""
        self._state["block_event_count"] = 0

    def replace_history(self, raw_scores: FloatArray) -> None:
        """Start again from one block of at most 1,024 `raw_scores`, none of which recurs."""
        self._score_history[:] = self._fingerprint_history[:] = np.nan
        self._score_history[0, : len(raw_scores)] = np.sort(raw_scores)
        self._fingerprint_history[0, : len(raw_scores)] = np.arange(len(raw_scores))
        self._update_block_sizes()
        self.discard_block()
        self.refit_survival_function()

    def close_block(self) -> None:
        """Move the current block into the history."""
        if count := min(self._state["block_event_count"], _SAMPLE_SIZE):
            self.discard_block()
            for history, sample in (
                (self._score_history, self._state["block_scores"]),
                (self._fingerprint_history, self._state["block_fingerprints"]),
            ):
                push_newest(history, np.nan)
                history[0, :count] = np.sort(sample[:count])
            # A series changes regime often, so it is accepted after one block and not four.
            if self.has_series and self.is_fitted:
                threshold = self.compute_raw_score(_REGIME_P_VALUE)
                if (self._score_history[0] > threshold).sum() > _REGIME_EVENT_COUNT:
                    self._score_history[1:] = self._fingerprint_history[1:] = np.nan
            self._update_block_sizes()
            if blocks := self._list_blocks(self._fingerprint_history):
                self._find_recurring_rows(blocks)

    def is_last_block_typical(self) -> bool:
        """Return whether the newest block's median and top decile fit the survival function."""
        scores, count = self._score_history[0], self._block_sizes[0]
        return count > 0 and all(
            self.compute_raw_score(max_p_value)
            <= scores[int(quantile * count)]
            <= self.compute_raw_score(min_p_value)
            for quantile, min_p_value, max_p_value in _TYPICAL_P_VALUE_RANGES
        )

    def refit_survival_function(self) -> None:
        """Fit the survival function to the history."""
        if any(self._block_sizes):
            sizes = np.array(self._block_sizes, np.float64)
            _refit_function.call(self.records, self._score_history, sizes, sizes.copy())

    def export_state(self) -> CalibratorState:
        """Return the state. It shares arrays with this calibrator."""
        return CalibratorState(self.records, self._score_history, self._fingerprint_history)

    def restore_state(self, state: CalibratorState) -> None:
        """Continue from `export_state`."""
        restore_array("calibration", self.records, state.calibration)
        restore_array("score_history", self._score_history, state.score_history)
        restore_array("fingerprint_history", self._fingerprint_history, state.fingerprint_history)
        self._update_block_sizes()
        for name, maximum in (
            ("block_event_count", 2**62),
            ("point_count", MAX_POINT_COUNT),
            ("recurring_count", _SAMPLE_SIZE),
        ):
            count = self._state[name]
            check_invariant(0 <= count <= maximum, f"{name} is {count}; expected 0 to {maximum}")
        dispersions = self._state["dispersions"]
        check_invariant((abs(dispersions - 2) <= 1.5).all(), f"dispersions are {dispersions}")
        for name in ("tail_scale", "median_score", "e_folding_scale"):
            check_invariant(math.isfinite(self._state[name]), f"{name} is {self._state[name]}")

    def _update_block_sizes(self) -> None:
        self._block_sizes = [int(block.searchsorted(math.nan)) for block in self._score_history]

    def _list_blocks(self, history: FloatArray) -> list[FloatArray]:
        sizes = self._block_sizes
        return [block[:size] for block, size in zip(history, sizes, strict=True) if size]

    def _find_recurring_rows(self, blocks: list[FloatArray]) -> None:
        """List the rows that normally recur exactly, since their rate bounds their p-value."""
        repeated = [block[1:][block[1:] == block[:-1]] for block in blocks[:3]]
        self._state["recurring_count"] = 0
        if any(map(len, repeated)):
            fingerprints = np.unique(np.concatenate(repeated))
            counts = [
                block.searchsorted(fingerprints, "right") - block.searchsorted(fingerprints)
                for block in blocks
            ]
            rates, _ = compute_rates(np.array(counts).T, np.array([*map(len, blocks)], float))
            recurring = np.flatnonzero(rates > 0)[:_SAMPLE_SIZE]
            self._state["recurring_count"] = count = len(recurring)
            self._state["recurring_fingerprints"][:count] = fingerprints[recurring]
            self._state["recurring_rates"][:count] = rates[recurring]


@BoundKernel
@compile_without_refcounts
def _refit_function(
    records: RecordArray, score_history: FloatArray, sizes: FloatArray, counts: FloatArray
) -> None:
    state = records[0]
    fit_survival_function(state, score_history, sizes, counts)
    median = state["median_score"] = compute_raw_score(state, math.log(0.5))
    scale = (compute_raw_score(state, math.log(0.01)) - median) / math.log(50)
    state["e_folding_scale"] = max(scale, 1e-3)


@BoundKernel
@compile_without_refcounts
def _compute_raw_score(records: RecordArray, log_p_value: float) -> float:
    return compute_raw_score(records[0], invert_correction(records[0], log_p_value))


@BoundKernel
@compile_without_refcounts
def _compute_row_score(
    records: RecordArray, novelty_results: RecordArray, row_index: int, log_p_value: float
) -> float:
    return compute_raw_score(records[0], invert_correction(novelty_results[row_index], log_p_value))


@compile_without_refcounts
def compute_p_values(
    records: RecordArray,
    has_series: bool,
    raw_scores: FloatArray,
    novelty_results: RecordArray,
    score_results: RecordArray,
    start: int,
    stop: int,
    learn: bool,
) -> float:
    """Combine each raw score with its row's novelty, and write `score_results[start:stop]`.

    `records` is `Calibrator.records`. A raw score of 0 means an unfitted forest. If `learn`, the
    raw scores are added to the block. Returns the least p-value.
    """
    state, min_p_value = records[0], 1.0
    for index in range(start, stop):
        raw_score, novelty, result = raw_scores[index], novelty_results[index], score_results[index]
        raw_score += novelty["score_offset"]
        score, p_value = 0.0, 1.0
        if state["point_count"]:
            if novelty["surprisal"] > MIN_NOVELTY_SURPRISAL:
                for level in range(len(state["dispersions"])):
                    novelty["dispersions"][level] = state["dispersions"][level]
                log_p_value = invert_correction(state, NOVELTY_LOG_PENALTY - novelty["surprisal"])
                novelty_score = compute_raw_score(state, log_p_value)
                tie_break = max(0.0, raw_score - state["median_score"]) / 4
                raw_score = max(raw_score, novelty_score + tie_break)
            score = normalize_score(raw_score)
            log_p_value = compute_log_p_value(state, raw_score)
            p_value = math.exp(max(correct_log_p_value(state, log_p_value), -700.0))
            if state["recurring_count"]:
                fingerprints = state["recurring_fingerprints"]
                match = find_floor_index(
                    fingerprints, state["recurring_count"], novelty["fingerprint"]
                )
                if fingerprints[match] == novelty["fingerprint"]:
                    p_value = max(p_value, state["recurring_rates"][match])
            if learn:
                update_rate_control(state, p_value, has_series)
        result["score"], result["p_value"] = score, p_value
        result["is_anomaly"], result["warming_up"] = False, score == 0
        if learn and raw_scores[index] > 0:
            _add_to_block_sample(state, raw_score, novelty["fingerprint"])
        min_p_value = min(min_p_value, p_value)
    return min_p_value


@compile_without_refcounts
def _add_to_block_sample(state: Record, raw_score: float, fingerprint: float) -> None:
    """Reservoir sampling, with a low-discrepancy sequence in place of random numbers."""
    count = index = state["block_event_count"]
    state["block_event_count"] += 1
    if count >= _SAMPLE_SIZE:
        index = int(count * GOLDEN_RATIO_CONJUGATE % 1 * (count + 1))
    if index < _SAMPLE_SIZE:
        state["block_scores"][index], state["block_fingerprints"][index] = raw_score, fingerprint
