"""Values that are scored as unknown: the ignored side of a column, and recurring modes.

A *recurring mode* is a point-like cluster that holds a steady share of the whole window, such as
health checks among requests. It is far from the other rows, yet too frequent to be an anomaly, and
would take every alert. A row inside a mode is scored on its remaining columns.

The score marginalizes a masked value, as it does a missing one, but adds no surprisal for it.
Clipping the value instead would make a normal row violate its correlations.
"""

import math
from collections.abc import Callable

import numpy as np

from streamiforest.array_types import FloatArray, IntArray, Record, RecordArray
from streamiforest.compiler.binding import BoundKernel
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.forest import score_weights
from streamiforest.forest.dtypes import MODE_COUNT, FittingBuffers
from streamiforest.forest.sliding_window import sample_row_indices

_SEED_SAMPLE_SIZE = 384
_CANDIDATE_COUNT = 32
_MEMBER_SAMPLE_SIZE = 32
_MIN_MEMBER_COUNT = 8
# A mode must occur in each of this many equal periods of the window.
_PERIOD_COUNT = 4
# A mode includes each column in which this share of its members lie within the radius.
_MIN_TIGHT_SHARE = 0.8
# The mask is wider than the radius, so that it covers the mode's own tails.
_COVERED_RADII = 2.5


@compile_without_refcounts
def mask_row(
    columns: RecordArray, row: FloatArray, masked_row: FloatArray, is_scored: bool
) -> None:
    """Copy `row` to `masked_row`, with NaN in its modes and, if `is_scored`, on ignored sides."""
    excluded_bits = 0
    for j in range(len(columns)):
        column = columns[j]
        for mode in range(MODE_COUNT if column["mode_bits"] else 0):
            if not abs(row[j] - column["mode_centers"][mode]) <= column["mode_radii"][mode]:
                excluded_bits |= column["mode_bits"] & 1 << mode
    for j in range(len(columns)):
        is_ignored_side = columns[j]["direction"] * (row[j] - columns[j]["median"]) < 0
        is_in_mode = columns[j]["mode_bits"] & ~excluded_bits != 0
        masked_row[j] = math.nan if is_in_mode | (is_scored & is_ignored_side) else row[j]


@compile_without_refcounts
def sample_training_rows(
    status: Record,
    columns: RecordArray,
    window: FloatArray,
    sample_size: int,
    buffers: FittingBuffers,
) -> tuple[FloatArray, IntArray]:
    """Draw a sample in which recurring modes are masked, since they would distort the scales.

    Returns a matrix, and the indices of the sample's rows in it. Without modes it is `window`.
    """
    row_indices = buffers.row_indices[: min(sample_size, status["row_count"])]
    sample_row_indices(status, row_indices)
    if not status["has_modes"]:
        return window, row_indices
    for i in range(len(row_indices)):
        mask_row(columns, window[row_indices[i]], buffers.masked_rows[i], False)
        row_indices[i] = i
    return buffers.masked_rows, row_indices


def update_recurring_modes(
    columns: RecordArray,
    window: FloatArray,
    row_indices: IntArray,
    compute_raw_scores: Callable[[FloatArray], FloatArray],
) -> None:
    """Remove the modes that have become rare, and search for one new mode.

    Parameters
    ----------
    window : array of shape (capacity, column_count)
    row_indices : array of shape (row_count,)
        The rows of `window` that are in use, oldest first.
    """
    used_bits = int(np.bitwise_or.reduce(columns["mode_bits"]))
    free_modes = [
        mode
        for mode in range(MODE_COUNT)
        if not (used_bits >> mode & 1 and _retain_mode(columns, window, row_indices, mode))
    ]
    if not free_modes:
        return
    sample = window[row_indices[:: len(row_indices) // _SEED_SAMPLE_SIZE + 1]]
    for column_index, value, z_score in _find_seeds(columns, sample):
        median = columns["median"][column_index]
        distances = abs((window[:, column_index][row_indices] - value) / (value - median))
        member_ranks = _find_mode_members(distances)
        if not len(member_ranks):
            continue
        members = window[row_indices[member_ranks[:: len(member_ranks) // _MEMBER_SAMPLE_SIZE + 1]]]
        # Masking hides a value's correlations, and any value of a discrete column is a cluster.
        tie_share = np.mean(sample[:, column_index] == median)
        is_continuous = tie_share < score_weights.DISCRETE_TIE_SHARE
        is_far = is_continuous and z_score >= score_weights.FAR_MODE_OFFSET
        if is_far or np.median(compute_raw_scores(members)) >= score_weights.MIN_MODE_SCORE:
            centers = np.sort(members, axis=0)[len(members) // 2]
            radii = abs(centers - columns["median"]) * score_weights.MODE_RADIUS_SHARE
            is_tight = (abs(members - centers) < radii).mean(axis=0) >= _MIN_TIGHT_SHARE
            mode = free_modes[0]
            columns["mode_centers"][is_tight, mode] = centers[is_tight]
            columns["mode_radii"][is_tight, mode] = _COVERED_RADII * radii[is_tight]
            columns["mode_bits"][is_tight] |= 1 << mode
            return


def clear_modes(columns: RecordArray, mode_bits: int) -> None:
    """Remove each mode whose bit is set in `mode_bits`."""
    columns["mode_bits"] &= ~mode_bits
    columns["mode_radii"][:, mode_bits >> np.arange(MODE_COUNT) & 1 == 1] = 0


def _find_seeds(columns: RecordArray, sample: FloatArray) -> list[tuple[int, float, float]]:
    """Return the column, value and z-score of up to two isolated, recurring sample values."""
    deviations = np.subtract(sample.T, columns["median"][:, None], order="C")
    np.abs(deviations, out=deviations).partition(len(sample) // 2)
    scales = deviations[:, len(sample) // 2].copy()
    z_scores, indices = np.empty(len(sample)), np.empty(len(sample), np.int64)
    _find_extreme_values.call(columns, sample, scales, z_scores, indices)
    candidates = np.argsort(-z_scores, kind="stable")[:_CANDIDATE_COUNT]
    found = [
        (indices[row], sample[row, indices[row]], z_scores[row])
        for row in candidates[z_scores[candidates] >= score_weights.MIN_MODE_OFFSET].tolist()
        if _is_seed.call(columns, sample, row, indices)
    ]
    return found[:1] + found[1:][-1:]


@BoundKernel
@compile_without_refcounts
def _find_extreme_values(
    columns: RecordArray,
    sample: FloatArray,
    scales: FloatArray,
    z_scores: FloatArray,
    column_indices: IntArray,
) -> None:
    """Write each row's highest z-score, and the index of its column.

    `scales` are median absolute deviations. A column in which this is 0 is sparse, and is skipped.
    """
    for i in range(len(sample)):
        max_z_score, max_index = 0.0, 0
        for j in range(len(columns)):
            z_score = abs(sample[i, j] - columns[j]["median"]) / scales[j]
            if (scales[j] > 0) & (z_score > max_z_score):
                max_z_score, max_index = z_score, j
        z_scores[i], column_indices[i] = max_z_score, max_index


@BoundKernel
@compile_without_refcounts
def _is_seed(
    columns: RecordArray, sample: FloatArray, row_index: int, column_indices: IntArray
) -> bool:
    """Test whether a row's most extreme value recurs, is isolated, and is in no mode yet."""
    j = column_indices[row_index]
    column, value = columns[j], sample[row_index, j]
    for mode in range(MODE_COUNT):
        if abs(column["mode_centers"][mode] - value) < column["mode_radii"][mode]:
            return False
    member_count = outer_count = 0
    for i in range(len(sample)):
        distance = abs((sample[i, j] - value) / (value - column["median"]))
        member_count += distance <= score_weights.MODE_RADIUS_SHARE
        outer_count += distance <= score_weights.MODE_MARGIN_SHARE
    max_margin_count = 2 * score_weights.MAX_MODE_MARGIN_DENSITY * member_count
    return member_count > 1 and outer_count - member_count <= max_margin_count


def _retain_mode(
    columns: RecordArray, window: FloatArray, row_indices: IntArray, mode: int
) -> bool:
    """Return whether `mode` is still frequent and isolated. If not, clear it."""
    indices = np.flatnonzero(columns["mode_bits"] & 1 << mode)
    centers = columns["mode_centers"][indices, mode]
    offsets = abs(centers - columns["median"][indices])
    distances = (abs(window[:, indices][row_indices] - centers) / offsets).max(axis=1)
    member_count, margin_count = _count_members_and_margin(distances)
    if (
        score_weights.MIN_MODE_SHARE / 2 <= member_count / len(row_indices) < 0.5
        and margin_count <= score_weights.MAX_MODE_MARGIN_DENSITY * member_count
    ):
        return True
    clear_modes(columns, 1 << mode)
    return False


def _count_members_and_margin(distances: FloatArray) -> tuple[int, int]:
    """Count the distances within a mode's radius, and those in its margin."""
    member_count = int(np.count_nonzero(distances <= score_weights.MODE_RADIUS_SHARE))
    outer_count = int(np.count_nonzero(distances <= score_weights.MODE_MARGIN_SHARE))
    return member_count, outer_count - member_count


def _find_mode_members(distances: FloatArray) -> IntArray:
    """Return the indices of the rows next to a seed, or none unless they form a recurring mode.

    `distances` are in time order, as shares of the seed's offset from the median.
    """
    row_count, members = (
        len(distances),
        np.flatnonzero(distances <= score_weights.MODE_RADIUS_SHARE),
    )
    _, margin_count = _count_members_and_margin(distances)
    period_counts = np.bincount(members * _PERIOD_COUNT // row_count, minlength=_PERIOD_COUNT)
    is_mode = (
        max(_MIN_MEMBER_COUNT, score_weights.MIN_MODE_SHARE * row_count) <= len(members)
        and len(members) < row_count / 2
        and margin_count <= score_weights.MAX_MODE_MARGIN_DENSITY * len(members)
        # Bursts, even repeated ones, stay anomalous.
        and period_counts.min() >= period_counts.mean() / 3
        and (np.diff(members) == 1).mean() < score_weights.MAX_CONSECUTIVE_SHARE
    )
    return members if is_mode else members[:0]
