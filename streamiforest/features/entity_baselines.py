"""Robust location and scale of one number, for an entity and for the entity population."""

import math

import numpy as np

from streamiforest.array_types import Record
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.statistics.robust_estimators import insert_initial_sample

ENTITY_MEMORY = 64
POPULATION_MEMORY = 8192
PRIOR_EVENT_COUNT = 3
"""The population's statistics count as this many events of a new entity's own."""
INITIAL_SAMPLE_SIZE = 9
"""Population statistics start from the quartiles of this many values; any may be an outlier."""

# Spreads are mean absolute deviations. The dtype is unaligned, since there are millions.
# `support_count` is the baseline's weight: one more for each value near it, up to ENTITY_MEMORY,
# and one less for each outlier.
BASELINE_DTYPE = np.dtype([("center", "f8"), ("spread", "f8"), ("support_count", "u1")])
POPULATION_DTYPE = np.dtype(
    [
        ("center", "f8"),
        ("spread", "f8"),
        ("value_count", "f8"),
        ("within_spread", "f8"),  # of values about their own entity's center
        ("within_count", "f8"),
        ("last_value", "f8"),
        ("minimum_step", "f8"),  # the least nonzero change between consecutive values
        ("initial_sample", "f8", (INITIAL_SAMPLE_SIZE,)),
    ]
)

_CLIPPING_SPREADS = 3.0
# A value this many spreads from a baseline is not a sample of the same distribution.
_OUTLIER_SPREADS = 6.0


@compile_without_refcounts
def standardize_and_update_baseline(
    baseline: Record, population: Record, value: float
) -> tuple[float, float]:
    """Compute robust z-scores of `value`, and then learn it with clipped (Huber) updates.

    Parameters
    ----------
    baseline : record of BASELINE_DTYPE
        The entity's statistics. `center` is NaN for a new entity.
    population : record of POPULATION_DTYPE
    value : float
        NaN means missing; both results are then NaN.

    Returns
    -------
    deviation : float
        Distance from the entity's center, over the geometric mean of the entity's spread and the
        population's within-entity spread. A new entity is compared with the population.
    pooled_deviation : float
        The same distance over the within-entity spread alone. NaN where that is undefined.
    """
    if math.isnan(value):
        return np.nan, np.nan
    sample = population["initial_sample"]
    if insert_initial_sample(sample, value):
        population["center"], population["spread"] = sample[4], 0.6 * (sample[6] - sample[2])
        population["value_count"], population["within_count"] = INITIAL_SAMPLE_SIZE, 0.0
        return 0.0, np.nan
    population_distance, overall_spread = value - population["center"], population["spread"]
    minimum_step = _update_minimum_step(population, value)
    population["value_count"] = min(population["value_count"] + 1, POPULATION_MEMORY)
    max_step = _compute_max_step(population["center"], overall_spread, minimum_step)
    _update_center_and_spread(population, population["value_count"], value, max_step)
    if math.isnan(baseline["center"]):
        _reset_baseline(baseline, value)
        return (population_distance / overall_spread if overall_spread > 0 else 0.0), np.nan

    count = max(float(baseline["support_count"]), 1.0)
    within = population["within_spread"] if population["within_count"] > 0 else overall_spread
    spread = baseline["spread"] * (count - 1) + within * PRIOR_EVENT_COUNT
    spread /= count - 1 + PRIOR_EVENT_COUNT
    # The center's own standard error widens the predictive distribution.
    distance = (value - baseline["center"]) / math.sqrt(1 + 1 / count)
    # An entity that is far from the population may also scatter that widely.
    separation = min(abs(population_distance), abs(baseline["center"] - population["center"]))
    outlier_scale = max(spread, overall_spread, minimum_step, separation)
    if abs(value - baseline["center"]) > _OUTLIER_SPREADS * outlier_scale > 0:
        # Boyer-Moore majority vote: either the value or the baseline is the outlier.
        if baseline["support_count"] > 0:
            baseline["support_count"] -= 1
        else:
            _reset_baseline(baseline, value)
    else:
        clipping_scale = spread if within > 0 else 0.0
        max_step = _compute_max_step(baseline["center"], clipping_scale, minimum_step)
        count = min(count + 1, ENTITY_MEMORY)
        baseline["support_count"] = count
        _update_center_and_spread(baseline, count, value, max_step)
    population["within_count"] = min(max(population["within_count"], 1.0) + 1, POPULATION_MEMORY)
    clipped = min(abs(distance), _compute_max_step(population["center"], 4 * within, minimum_step))
    population["within_spread"] = within + (clipped - within) / population["within_count"]
    if not within > 0:
        return 0.0, np.nan
    return distance / within / math.sqrt(spread / within), distance / within


@compile_without_refcounts
def _reset_baseline(baseline: Record, value: float) -> None:
    baseline["center"], baseline["spread"], baseline["support_count"] = value, 0.0, 1


@compile_without_refcounts
def _update_minimum_step(population: Record, value: float) -> float:
    """Return the minimum step before `value`, or 0 if no value has changed yet.

    Updates are never clipped below it, or the spread of a seldom-set flag would decay to zero.
    It is capped, since the only change so far may have been an outlier.
    """
    step, change = population["minimum_step"], abs(value - population["last_value"])
    population["last_value"] = value
    if change > 0 and not change >= step:
        population["minimum_step"] = change
    return min(float(step), _compute_max_step(population["center"], 0.0, 0.0)) if step > 0 else 0.0


@compile_without_refcounts
def _compute_max_step(center: float, clipping_scale: float, minimum_step: float) -> float:
    """Return the clipping bound of an update. Without a scale, the center's magnitude gives one."""
    if clipping_scale > 0:
        return max(_CLIPPING_SPREADS * clipping_scale, minimum_step)
    return 1 + 1e3 * abs(center)


@compile_without_refcounts
def _update_center_and_spread(state: Record, count: float, value: float, max_step: float) -> None:
    step = min(max(value - state["center"], -max_step), max_step)
    state["center"] += step / count
    state["spread"] += (abs(step) - state["spread"]) / max(count - 1, 1.0)
