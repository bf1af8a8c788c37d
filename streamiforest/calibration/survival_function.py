"""The probability that a normal event has at least a given raw score.

The function is piecewise log-linear over the observed scores. Beyond the highest, a generalized
Pareto tail gives p-values smaller than the history can resolve.
"""

import math

from streamiforest.array_types import FloatArray, Record
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.normal_rates import estimate_rates

MAX_POINT_COUNT = 256
SURVIVAL_FIELDS = [
    ("point_count", "i8"),  # 0 until the first fit
    ("tail_scale", "f8"),
    ("point_scores", "f8", (MAX_POINT_COUNT,)),  # ascending
    ("point_log_p_values", "f8", (MAX_POINT_COUNT,)),
]
"""The fields of a record that holds a survival function."""

# Heavier than exponential, since raw scores grow without bound away from the data.
_TAIL_SHAPE = 0.1
# A small cluster moves in and out of the top scores as trees change. That is not a burst.
_BURST_TOLERANCE = 0.02
# Each block gives the function a point at these ranks from its top, and at its lowest score.
_RANKS = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64, 90, 128, 181, 256, 362, 512, 724, 2**62)


@compile_without_refcounts
def fit_survival_function(
    function: Record, blocks: FloatArray, sizes: FloatArray, counts: FloatArray
) -> None:
    """Set the SURVIVAL_FIELDS of `function` from blocks of raw scores.

    Parameters
    ----------
    blocks : ndarray of shape (block_count, max_size)
        The first `sizes[i]` scores of row i are used, and are ascending.
    sizes : ndarray of shape (block_count,)
    counts : ndarray of shape (block_count,)
        A copy of `sizes`, which is overwritten.
    """
    scores, log_p_values = function["point_scores"], function["point_log_p_values"]
    score_count, event_count = 0, 0.0
    for block in range(len(blocks)):
        size = int(sizes[block])
        event_count += size
        for rank in _RANKS:
            if size:
                score_count = _insert_unique(
                    scores, score_count, blocks[block, max(size - rank, 0)]
                )
    count, rate = 0, 1.0
    while count < score_count:
        for block in range(len(blocks)):  # count its scores that reach this point
            while (
                counts[block] and blocks[block, int(sizes[block] - counts[block])] < scores[count]
            ):
                counts[block] -= 1
        rate = min(rate, estimate_rates(counts, sizes, _BURST_TOLERANCE)[1])
        if not rate:
            break
        # As in a conformal p-value, the scored event counts as one more.
        log_p_values[count] = math.log((rate * event_count + 1) / (event_count + 1))
        count += 1
    # Even if many events tie at the highest score, anything above it has the least p-value.
    scores[count] = math.nextafter(scores[count - 1], math.inf)
    log_p_values[count] = min_log_p = -math.log(event_count + 1)
    function["point_count"] = count + 1
    lower = compute_raw_score(function, min_log_p + 3.8)
    upper = compute_raw_score(function, min_log_p + 1.0)
    function["tail_scale"] = max(max((upper - lower) / 2.8, 1e-3 * abs(upper)), 1e-9)


@compile_without_refcounts
def _insert_unique(ascending: FloatArray, count: int, value: float) -> int:
    """Insert `value` among the first `count` items, unless it is one. Returns the new count."""
    index = count
    while index and ascending[index - 1] > value:
        index -= 1
    if index and ascending[index - 1] == value:
        return count
    for target in range(count, index, -1):
        ascending[target] = ascending[target - 1]
    ascending[index] = value
    return count + 1


@compile_without_refcounts
def find_floor_index(ascending: FloatArray, count: int, value: float) -> int:
    """Return the last index below `count` whose item is at most `value`, or 0 if there is none."""
    index = 0
    while count > 1:
        half = count >> 1
        index += half * (ascending[index + half] <= value)
        count -= half
    return index


@compile_without_refcounts
def compute_log_p_value(function: Record, raw_score: float) -> float:
    """Evaluate the logarithm of the survival function."""
    scores, log_p_values = function["point_scores"], function["point_log_p_values"]
    last = function["point_count"] - 1
    if raw_score <= scores[0]:
        return 0.0
    if raw_score >= scores[last]:
        excess = (raw_score - scores[last]) / function["tail_scale"]
        return float(log_p_values[last] - math.log1p(_TAIL_SHAPE * excess) / _TAIL_SHAPE)
    index = find_floor_index(scores, last, raw_score)
    fraction = (raw_score - scores[index]) / (scores[index + 1] - scores[index])
    return float(log_p_values[index] + fraction * (log_p_values[index + 1] - log_p_values[index]))


@compile_without_refcounts
def compute_raw_score(function: Record, log_p_value: float) -> float:
    """Invert `compute_log_p_value`."""
    scores, log_p_values = function["point_scores"], function["point_log_p_values"]
    last = function["point_count"] - 1
    if log_p_value >= log_p_values[0]:
        return float(scores[0])
    for index in range(1, last + 1):
        if log_p_values[index] <= log_p_value:
            fraction = log_p_value - log_p_values[index - 1]
            fraction /= log_p_values[index] - log_p_values[index - 1]
            interpolated = scores[index - 1] + fraction * (scores[index] - scores[index - 1])
            return float(scores[index] if index == last else interpolated)
    excess = math.expm1(_TAIL_SHAPE * (log_p_values[last] - log_p_value)) / _TAIL_SHAPE
    return float(scores[last] + function["tail_scale"] * excess)
