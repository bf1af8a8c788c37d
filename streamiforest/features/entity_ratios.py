"""Ratios of numbers that rise and fall together within an entity, such as price and quantity.

Each entity has its own ratio, so the forest cannot learn it from the raw numbers. The correlation
of the deviations from the entities' baselines shows which pairs have one. The log ratio of such a
pair then gets a baseline for each entity, like any other number.
"""

import math

import numpy as np

from streamiforest.array_types import FloatArray, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.entity_baselines import standardize_and_update_baseline

# The covariance matrix is banded, so that the cost is linear in the count of numbers.
_BANDWIDTH = 16
CORRELATION_DTYPE = np.dtype(
    [
        ("covariances", "f8", (_BANDWIDTH,)),  # with itself and the preceding numbers
        ("partner_index", "i8"),  # the preceding number with the strongest correlation
        ("correlation", "f8"),  # with that partner
    ]
)
_MEMORY = 8192
_MIN_CORRELATION = 0.5
_MIN_LOG_RATIO_SPREAD = 0.005  # An exact ratio still varies by the rounding of its numbers.
_PARTNER_UPDATE_INTERVAL = 64
# A new partner restarts the ratio's baselines, so it must be clearly better.
_PARTNER_CHANGE_MARGIN = 0.1


@compile_without_refcounts
def find_largest_ratio_deviation(
    correlations: RecordArray, baselines: RecordArray, populations: RecordArray, values: FloatArray
) -> tuple[float, int, float]:
    """Compare each correlated pair's ratio with the entity's baseline, and then learn it.

    Parameters
    ----------
    correlations : ndarray of CORRELATION_DTYPE, shape (number_count,)
    baselines, populations : ndarray of shape (number_count - 1,)
        The entity's and the population's statistics of log(number / partner), from number 1 on.
    values : ndarray of shape (number_count,)
        A pair is scored only if both of its values are positive.

    Returns
    -------
    deviation : float
        The largest absolute deviation, in mean absolute deviations; 0 if no pair is scored.
    index : int
        That pair's numerator.
    usual_ratio : float
        The entity's usual ratio of that pair.
    """
    max_deviation, max_index, usual_ratio = 0.0, 0, np.nan
    for index in range(1, len(correlations)):
        numerator, denominator = values[index], values[correlations[index]["partner_index"]]
        is_paired = correlations[index]["correlation"] > _MIN_CORRELATION
        if is_paired and 0 < numerator < math.inf and 0 < denominator < math.inf:
            center = baselines[index - 1]["center"]
            log_ratio = math.log(numerator) - math.log(denominator)
            own_deviation, pooled_deviation = standardize_and_update_baseline(
                baselines[index - 1],
                populations[index - 1],
                log_ratio,
            )
            # A ratio is nearly constant in some entities, so its own spread counts for less.
            deviation = math.sqrt(own_deviation * pooled_deviation)
            deviation = min(deviation, abs(log_ratio - center) / _MIN_LOG_RATIO_SPREAD)
            if deviation > max_deviation:
                max_deviation, max_index, usual_ratio = deviation, index, math.exp(center)
    return max_deviation, max_index, usual_ratio


@compile_without_refcounts
def update_correlations(
    correlations: RecordArray,
    deviations: FloatArray,
    event_count: float,
    baselines: RecordArray,
    populations: RecordArray,
) -> None:
    """Learn the pooled `deviations` of the stream's `event_count`-th event.

    A change of partner resets that ratio in `populations`, and in every row of `baselines`.
    """
    # Wide rows are subsampled, so that their cost per event stays low.
    interval = len(correlations) // 4 + 1
    if int(event_count) % interval == 0:
        rate = min(interval / min(event_count + 64, _MEMORY + interval), 1 / 64)
        for index in range(len(correlations)):
            covariances = correlations[index]["covariances"]
            for offset in range(min(_BANDWIDTH, index + 1)):
                product = deviations[index] * deviations[index - offset]
                if not math.isnan(product):
                    clipped_product = min(max(product, -16.0), 16.0)
                    covariances[offset] += (clipped_product - covariances[offset]) * rate
    if int(event_count) % _PARTNER_UPDATE_INTERVAL:
        return
    for index in range(1, len(correlations)):
        state = correlations[index]
        partner_index = max(state["partner_index"], index - _BANDWIDTH + 1)
        correlation = _compute_correlation(correlations, index, partner_index)
        for other_index in range(max(index - _BANDWIDTH + 1, 0), index):
            other = _compute_correlation(correlations, index, other_index)
            if other > max(correlation + _PARTNER_CHANGE_MARGIN, _MIN_CORRELATION):
                correlation, partner_index = other, other_index
        if partner_index != state["partner_index"]:
            sample = populations[index - 1]["initial_sample"]
            for position in range(len(sample)):
                sample[position] = np.nan
            for slot in range(len(baselines)):
                baselines[slot, index - 1]["center"] = np.nan
        state["partner_index"], state["correlation"] = partner_index, correlation


@compile_without_refcounts
def _compute_correlation(correlations: RecordArray, index: int, other_index: int) -> float:
    covariances = correlations[index]["covariances"]
    # The ridge term keeps a correlation low until both numbers have varied.
    variances = (covariances[0] + 0.05) * (correlations[other_index]["covariances"][0] + 0.05)
    return float(covariances[index - other_index] / math.sqrt(variances))
