"""Feedback that keeps the share of small p-values at its nominal level.

The survival function discounts bursts and lags behind the forest, so alone it is biased on a stream
that habitually drifts. As in adaptive conformal inference (Gibbs and Candès, 2021), each p-value at
or below a control level makes later ones larger, and every other makes them slightly smaller. The
correction rescales log p piecewise linearly, so the order of p-values is kept.
"""

import math

from streamiforest.array_types import Record
from streamiforest.compiler.decorators import compile_without_refcounts

_LEVELS = (0.01, 0.001)
RATE_CONTROL_FIELDS = [
    ("dispersions", "f8", (len(_LEVELS),)),  # the factors by which log p is compressed; 1 at first
    ("spent_tokens", "f8", (len(_LEVELS),)),
    ("controlled_count", "f8"),
]
"""The fields of a record that holds the controller."""

_TAIL_START = 0.25  # larger p-values are left as they are
_LOG_TAIL_START, _LOG_FIRST_LEVEL = math.log(_TAIL_START), math.log(_LEVELS[0])
_LEVEL_SPACING = math.log(_LEVELS[0] / _LEVELS[1])
_MIN_DISPERSIONS, _MAX_DISPERSIONS = (1.0, 0.5), (3.0, 1.7)
# The scores of a series cluster by nature. Among independent events, a cluster is an anomaly.
_SERIES_GAINS, _INDEPENDENT_GAINS = (0.005, 0.005), (0.001, 0.04)
# In a young stream, one anomaly is a large share of the events and says little about the rest.
_FULL_GAIN_EVENT_COUNT = 2048
_SERIES_PRIOR = 0.1
# A token bucket limits what any one burst contributes. Within the tail it refills slowly for a
# series, and otherwise not at all.
_MAX_TOKENS, _TOKEN_RATES, _SERIES_TAIL_REFILL = (20.0, 4.0), (0.1, 0.01), 0.4


@compile_without_refcounts
def correct_log_p_value(state: Record, log_p_value: float) -> float:
    """Return the corrected logarithm of a p-value from the survival function."""
    first, second = state["dispersions"][0], state["dispersions"][1]
    log_p_value += max(_LOG_TAIL_START - log_p_value, 0.0) * (1 - 1 / first)
    depth = min(max(_LOG_FIRST_LEVEL - log_p_value, 0.0), _LEVEL_SPACING * second)
    return float(log_p_value + depth * (1 - 1 / second))


@compile_without_refcounts
def invert_correction(state: Record, log_p_value: float) -> float:
    """Invert `correct_log_p_value`."""
    first, second = state["dispersions"][0], state["dispersions"][1]
    log_p_value -= min(max(_LOG_FIRST_LEVEL - log_p_value, 0.0), _LEVEL_SPACING) * (second - 1)
    return float(log_p_value - max(_LOG_TAIL_START - log_p_value, 0.0) * (first - 1))


@compile_without_refcounts
def update_rate_control(state: Record, p_value: float, has_series: bool) -> None:
    """Learn one corrected p-value."""
    gains = _SERIES_GAINS if has_series else _INDEPENDENT_GAINS
    state["controlled_count"] = min(state["controlled_count"] + 1, _FULL_GAIN_EVENT_COUNT)
    maturity = state["controlled_count"] / _FULL_GAIN_EVENT_COUNT
    refill = 1.0 if p_value > _TAIL_START else _SERIES_TAIL_REFILL * has_series
    for index in range(len(_LEVELS)):
        spent = max(state["spent_tokens"][index] - _TOKEN_RATES[index] * refill, 0)
        exceedance = min(_MAX_TOKENS[index] - spent, 1.0) if p_value <= _LEVELS[index] else 0.0
        state["spent_tokens"][index] = spent + exceedance
        factor = 1 + maturity * gains[index] * (exceedance - _LEVELS[index])
        dispersion = max(state["dispersions"][index] * factor, _MIN_DISPERSIONS[index])
        state["dispersions"][index] = min(dispersion, _MAX_DISPERSIONS[index])
    # Dependent scores carry less information than their number suggests, most of all when few.
    prior = 1 + _SERIES_PRIOR * has_series * (1 - maturity)
    state["dispersions"][0] = max(state["dispersions"][0], prior)
