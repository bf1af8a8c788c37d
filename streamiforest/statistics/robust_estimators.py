"""Estimators of location that a single outlier cannot dominate."""

import math

from streamiforest.array_types import FloatArray
from streamiforest.compiler.decorators import compile_without_refcounts

MAX_MAGNITUDE = 1e150
"""Values are clipped to this before any arithmetic, so that squares and sums stay finite."""

GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2
"""Multiples of this, modulo 1, are a low-discrepancy sequence: dither that needs no state."""


@compile_without_refcounts
def compute_median_of_three(first: float, second: float, third: float) -> float:
    """Return the median of three values."""
    return max(min(first, second), min(max(first, second), third))


@compile_without_refcounts
def insert_initial_sample(sample: FloatArray, value: float) -> bool:
    """Insert `value` into a sorted, NaN-padded `sample`. Returns False if it is already full."""
    if not math.isnan(sample[len(sample) - 1]):
        return False
    for index in range(len(sample)):
        if not sample[index] <= value:
            sample[index], value = value, sample[index]
    return True


@compile_without_refcounts
def clip_magnitude(value: float, limit: float) -> float:
    """Return `value` clipped to [-limit, limit]."""
    return min(max(value, -limit), limit)


@compile_without_refcounts
def compute_small_median(values: FloatArray, center: float) -> float:
    """Return the median of a few `values`, or of their distances from `center` if it is not NaN."""
    median = math.inf
    for value in values:
        candidate = value if math.isnan(center) else abs(value - center)
        rank = 0
        for other in values:
            rank += (other if math.isnan(center) else abs(other - center)) <= candidate
        if rank > len(values) // 2:
            median = min(median, candidate)
    return median
