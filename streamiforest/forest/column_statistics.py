"""The first step in fitting a subspace model: each column's location, scale, tails and drift."""

import math

import numpy as np

from streamiforest.array_types import FloatArray, IntArray, Record
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.forest import score_weights
from streamiforest.forest.dtypes import QUANTILE_SAMPLE_SIZE, Float32Array
from streamiforest.forest.sliding_window import draw_uniform

# A model ignores a column with fewer values than this, unless the whole sample is smaller.
_MIN_VALUE_COUNT = 8


@compile_without_refcounts
def sort_subsample(values: FloatArray, sorted_values: FloatArray) -> int:
    """Sort up to QUANTILE_SAMPLE_SIZE evenly spaced `values`, and return their number.

    `sorted_values` has length 2 * QUANTILE_SAMPLE_SIZE; its second half is a scratch buffer.
    A rank sort has no branch to mispredict, and at this size is faster than a comparison sort.
    """
    count = min(len(values), QUANTILE_SAMPLE_SIZE)
    subsample, spacing = sorted_values[QUANTILE_SAMPLE_SIZE:], len(values) / count
    for i in range(QUANTILE_SAMPLE_SIZE):
        subsample[i] = values[int(i * spacing)] if i < count else np.inf
        sorted_values[i] = -np.inf
    for i in range(count):
        rank, value = 0, subsample[i]
        for other in range(QUANTILE_SAMPLE_SIZE):  # a constant, so that the loop is unrolled
            rank += subsample[other] < value
        sorted_values[np.uint64(rank)] = value
    value = -np.inf
    for i in range(count):  # equal values share a rank, and leave gaps after it
        value = sorted_values[i] = max(value, sorted_values[i])
    return count


@compile_without_refcounts
def sample_column(
    status: Record, window: FloatArray, row_indices: IntArray, column_index: int, values: FloatArray
) -> int:
    """Copy one column of a sample to `values`, and impute missing values with random present ones.

    `values` has a length of at least 2 * len(row_indices) + 1; the rest is a scratch buffer.
    Returns the number of present values, or 0 if they are too few to use.
    """
    row_count, present_count = len(row_indices), 0
    for i in range(row_count):
        values[i] = window[np.uint64(row_indices[i]), np.uint64(column_index)]
        present_count += not math.isnan(values[i])
    if present_count < min(row_count, _MIN_VALUE_COUNT):
        return 0
    if present_count < row_count:
        present_values, count = values[row_count:], 0
        for i in range(row_count):
            present_values[count] = values[i]
            count += not math.isnan(values[i])
        for i in range(row_count):
            if math.isnan(values[i]):
                values[i] = present_values[int(draw_uniform(status) * present_count)]
    return present_count


@compile_without_refcounts
def fit_column_scale(
    column: Record,
    slot: Record,
    model_index: int,
    is_robust: bool,
    values: FloatArray,
    sorted_values: FloatArray,
    positions: Float32Array,
) -> None:
    """Fit the center, scale and tails of one column in one model, at weight 1.

    Parameters
    ----------
    column : record of COLUMN_DTYPE
    slot : record of SLOT_DTYPE
        Lane `model_index` is written.
    is_robust : bool
        Scale by the central range (quantiles 1/8 to 7/8). Otherwise scale by the whole range,
        which tolerates heavy tails.
    values : array of shape (row_count,)
        The sample, without NaN. Extreme outliers are replaced in place.
    sorted_values : array
        Scratch buffer for `sort_subsample`.
    positions : float32 array of shape (MODEL_SAMPLE_SIZE,)
        Receives the position of each value.
    """
    count = sort_subsample(values, sorted_values)
    center = column["median"] = sorted_values[count // 2]
    lower, upper = sorted_values[count // 8], sorted_values[count - 1 - count // 8]
    minimum, maximum = _find_extremes(values)
    if maximum > minimum:
        column["last_range"] = maximum - minimum
        minimum, maximum = _replace_outliers_with_median(values, center, minimum, maximum)
    if maximum > minimum:
        unit = maximum - minimum
        if is_robust and upper > lower:
            unit = max(upper - lower, unit / score_weights.MAX_RANGE_RATIO)
    elif column["last_range"] > 0:
        unit = column["last_range"]
    else:  # no scale is known, so the size of a change only breaks ties
        unit = min(1e3 * abs(center), 1e300) if center else 1e3
    scale = min(1 / unit, 1e290)
    for i in range(len(values)):
        positions[i] = (values[i] - center) * scale
    slot["center"][model_index], slot["scale"][model_index] = center, scale
    slot["change_offset"][model_index] = maximum == minimum
    slot["lower_quantile"][model_index] = (lower - center) * scale
    slot["upper_quantile"][model_index] = (upper - center) * scale
    central_range = (upper - lower) * scale + 0.005 if upper > lower else 1.0
    slot["tail_slope"][model_index] = 0.5 / central_range


@compile_without_refcounts
def compute_moments(positions: Float32Array) -> tuple[float, float, float]:
    """Return the mean, variance and stationarity of a sample that is in time order.

    Stationarity is the share of the variance that lies within the sample's four quarters.
    """
    count = len(positions)
    mean = mean_square = between_mean_square = 0.0
    for quarter_index in range(4):
        quarter = positions[quarter_index * count // 4 : (quarter_index + 1) * count // 4]
        quarter_sum = 0.0
        for i in range(len(quarter)):
            quarter_sum += quarter[i]
            mean_square += np.float64(quarter[i]) * quarter[i]
        mean += quarter_sum / count
        between_mean_square += quarter_sum * quarter_sum / max(len(quarter), 1) / count
    mean_square /= count
    variance = mean_square - mean * mean
    if not variance > 1e-12:
        return mean, 0.0, 1.0
    stationarity = (mean_square - between_mean_square) / variance
    return mean, variance, min(max(stationarity, score_weights.MIN_STATIONARITY), 1.0)


@compile_without_refcounts
def compute_sparsity_discount(positions: Float32Array) -> float:
    """Return a weight below 1 for a column that is mostly at its median, but often leaves it.

    Scaled by its range, a set flag would be as distant as an extreme value of another column.
    Departures are counted by their onsets, so that one burst does not lower the weight.
    """
    tie_count = onset_count = 0
    for i in range(1, len(positions)):
        tie_count += positions[i] == 0
        onset_count += (positions[i] != 0) & (positions[i - 1] == 0)
    if tie_count < score_weights.SPARSE_TIE_SHARE * len(positions) or onset_count <= 1:
        return 1.0
    max_position = 1.0  # it exceeds 1 only if the column is scaled by its central range
    for i in range(len(positions)):
        max_position = max(max_position, np.float64(abs(positions[i])))
    strength = min((onset_count - 1) / (score_weights.SPARSE_ONSET_RATE * len(positions)), 1.0)
    return 1 - strength * (1 - score_weights.SPARSE_WEIGHT / max_position)


@compile_without_refcounts
def _replace_outliers_with_median(
    values: FloatArray, median: float, minimum: float, maximum: float
) -> tuple[float, float]:
    """Replace a few extreme values, which would compress all others to one position.

    Returns the new minimum and maximum.
    """
    max_count = min(score_weights.MAX_OUTLIER_COUNT, len(values) // 32)
    for _ in range(score_weights.MAX_OUTLIER_COUNT):
        limit = max(maximum - median, median - minimum) / score_weights.OUTLIER_RATIO
        outlier_count = differing_count = 0
        for i in range(len(values)):
            outlier_count += abs(values[i] - median) > limit
            differing_count += values[i] != median
        # Several outliers in an otherwise constant column are its normal variation.
        if not 0 < outlier_count <= max_count or 1 < outlier_count == differing_count:
            break
        for i in range(len(values)):
            values[i] = median if abs(values[i] - median) > limit else values[i]
        minimum, maximum = _find_extremes(values)
    return minimum, maximum


@compile_without_refcounts
def _find_extremes(values: FloatArray) -> tuple[float, float]:
    """Return the minimum and maximum."""
    # Two halves at once, since a comparison must wait for the previous one.
    low = high = other_low = other_high = values[0]
    for i in range((len(values) + 1) // 2):
        value, other = values[i], values[np.uint64(len(values) // 2 + i)]
        low, other_low = min(low, value), min(other_low, other)
        high, other_high = max(high, value), max(other_high, other)
    return min(low, other_low), max(high, other_high)
