"""Rates per event over the last blocks, with bursts discounted."""

import math

import numpy as np

from streamiforest.array_types import FloatArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.block_history import MIN_BLOCK_LENGTH


def compute_rates(counts: FloatArray, event_counts: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return `estimate_rates` of each row of `counts`: the median rates, and the normal ones."""
    rates = np.empty((2, len(counts)))
    _estimate_all_rates(np.ascontiguousarray(counts, np.float64), event_counts, rates)
    return rates[0], rates[1]


@compile_without_refcounts
def estimate_rates(
    counts: FloatArray, event_counts: FloatArray, tolerance: float
) -> tuple[float, float]:
    """Estimate the rate of one outcome.

    Parameters
    ----------
    counts, event_counts : ndarray of shape (block_count,)
        The outcome's occurrences in each block, and the block's events. Empty blocks are skipped.
    tolerance : float
        The share of a block by which a count may further exceed the median without being a burst.

    Returns
    -------
    median_rate : float
        Blocks have equal weights, so that a flood of events does not decide it. The exception is
        the short blocks of the warm-up, whose weights are in proportion to their lengths.
    normal_rate : float
        The mean, with each burst replaced by the median rate.
    """
    median_rate = math.inf
    for block in range(len(counts)):
        balance = 0.0  # the weight of the blocks with at most this rate, less that of the others
        for other in range(len(counts)):
            weight = min(event_counts[other], float(MIN_BLOCK_LENGTH))
            is_above = counts[other] * event_counts[block] > counts[block] * event_counts[other]
            balance += -weight if is_above else weight
        if event_counts[block] and balance >= 0:
            median_rate = min(median_rate, counts[block] / event_counts[block])
    normal_count = event_count = 0.0
    for block in range(len(counts)):
        expected = median_rate * event_counts[block]
        limit = 1.5 * expected + 4 * math.sqrt(expected + 1) + tolerance * event_counts[block]
        normal_count += expected if counts[block] > limit else counts[block]
        event_count += event_counts[block]
    return median_rate, normal_count / event_count


@compile_without_refcounts
def _estimate_all_rates(counts: FloatArray, event_counts: FloatArray, rates: FloatArray) -> None:
    for index in range(len(counts)):
        rates[0, index], rates[1, index] = estimate_rates(counts[index], event_counts, 0.0)
