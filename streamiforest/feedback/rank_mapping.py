"""Converts log odds back to a p-value and a score, by quantile mapping.

An event gets the p-value that the event of the same rank had before labels. So labels change which
events alert and not how many, at any `alert_rate` or `threshold`.
"""

import math

import numpy as np

from streamiforest.array_types import FloatArray
from streamiforest.compiler.decorators import compile_without_refcounts

KNOT_COUNT = 128
PRIOR_LOG_ODDS = math.log(5e-5)
"""Before labels, an event's log odds are this plus its surprisal, which is -ln(p_value)."""

# The rows of a mapping, each ascending. The first two give the new surprisal for log odds, and
# the last two give the score for a surprisal.
LOG_ODDS_ROW, MAPPED_SURPRISAL_ROW, SURPRISAL_ROW, SCORE_ROW = range(4)
ROW_COUNT = 4
_SCORE_TAIL_SLOPE = 0.05


def create_identity_mapping() -> FloatArray:
    """Return a mapping that changes no p-value."""
    return fit_rank_mapping(np.array([PRIOR_LOG_ODDS]), np.zeros(1), np.zeros(1))


def fit_rank_mapping(
    log_odds: FloatArray, surprisals: FloatArray, scores: FloatArray
) -> FloatArray:
    """Return a mapping of shape (ROW_COUNT, KNOT_COUNT), from the values of recent events."""
    log_odds, surprisals, scores = np.sort(log_odds), np.sort(surprisals), np.sort(scores)
    count = len(log_odds)
    indices = count - np.geomspace(count, 1, KNOT_COUNT).round().astype(np.int64)
    # Tied events share the lowest of their ranks, or a large tie would exceed the alert rate.
    tied_indices = log_odds.searchsorted(log_odds[indices])
    # A dismissed anomaly must not pass its extreme p-value on to a normal event.
    rank_surprisals = np.log(count / (count - tied_indices))
    max_surprisals = np.maximum(log_odds[indices] - PRIOR_LOG_ODDS, rank_surprisals)
    mapped_surprisals = np.minimum(surprisals[tied_indices], max_surprisals)
    return np.array([log_odds[indices], mapped_surprisals, surprisals[indices], scores[indices]])


@compile_without_refcounts
def convert_log_odds_to_surprisal(mapping: FloatArray, log_odds: float) -> float:
    """Return the surprisal for `log_odds`. Past the knots it changes as they do."""
    surprisal, excess = _interpolate_linearly(
        mapping[LOG_ODDS_ROW], mapping[MAPPED_SURPRISAL_ROW], log_odds
    )
    return max(surprisal + excess, 0.0)


@compile_without_refcounts
def convert_surprisal_to_score(mapping: FloatArray, surprisal: float) -> float:
    """Return the score for `surprisal`. Past the last knot it approaches 1."""
    score, excess = _interpolate_linearly(mapping[SURPRISAL_ROW], mapping[SCORE_ROW], surprisal)
    return 1 - (1 - score) / (1 + _SCORE_TAIL_SLOPE * max(excess, 0.0))


@compile_without_refcounts
def _interpolate_linearly(
    inputs: FloatArray, outputs: FloatArray, value: float
) -> tuple[float, float]:
    """Return the output at `value` clamped to the knots, and how far it lies outside them."""
    low, high = 0, len(inputs) - 1
    if not value > inputs[low]:
        return outputs[low], value - inputs[low]
    if not value < inputs[high]:
        return outputs[high], value - inputs[high]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if inputs[middle] <= value else (low, middle)
    fraction = (value - inputs[low]) / (inputs[high] - inputs[low])
    return outputs[low] + fraction * (outputs[high] - outputs[low]), 0.0
