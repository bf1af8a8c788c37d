"""How unprecedented a series' present state is.

The state is the value with three moving averages. Its discord (Keogh, Lin and Fu, 2005) is its
distance to the nearest earlier state. Earlier states are summarized by a few prototypes, chosen
online as in farthest-first traversal (Gonzalez, 1985), so time and memory are constant.
"""

import math

import numpy as np

from streamiforest.array_types import Record
from streamiforest.compiler.decorators import compile_without_refcounts

_PROTOTYPE_COUNT = 32
_DIMENSION_COUNT = 4  # the value, its fast and slow averages, and its mean absolute change

DISCORD_DTYPE = np.dtype(
    [
        ("value_count", "i8"),  # all zeros is the initial record
        ("current", "f8", (_DIMENSION_COUNT,)),
        ("prototypes", "f8", (_DIMENSION_COUNT, _PROTOTYPE_COUNT)),
        ("radii", "f8", (_PROTOTYPE_COUNT,)),  # distances at insertion; descending, 0 if unused
        ("median_radius", "f8"),
        ("candidate", "f8", (_DIMENSION_COUNT,)),  # the farthest state that awaits insertion
        ("candidate_radius", "f8"),
        ("candidate_age", "i8"),
    ]
)

_FAST_RATE = 1 / 4
_SLOW_RATE = 1 / 16
_SLOW_WEIGHT = 1.5  # slow averages vary less, and so count more
_MAX_STEP_RADII = 100.0  # bounds how long the averages retain an outlier
# Insertion is delayed, or each step of a gradual onset would have the last as a precedent.
_INSERTION_DELAY = 6
_MIN_VALUE_COUNT = 100
_DECAY_INTERVAL = 256
_RADIUS_DECAY = 0.99
_MAX_DISCORD = 1e3


@compile_without_refcounts
def update_discord(state: Record, value: float) -> float:
    """Return the discord of a finite `value`, and then learn it.

    Parameters
    ----------
    state : record of DISCORD_DTYPE

    Returns
    -------
    float
        The distance to the nearest prototype over the prototypes' median spacing. It is typically
        about 0.6, and above 1 for a state without precedent. NaN for the first values.
    """
    current, prototypes, radii = state["current"], state["prototypes"], state["radii"]
    if not state["value_count"]:
        current[0], current[1], current[2] = value, value, _SLOW_WEIGHT * value
        for dimension in range(_DIMENSION_COUNT):
            for index in range(_PROTOTYPE_COUNT):
                prototypes[dimension, index] = current[dimension]
    state["value_count"] += 1
    max_step = _MAX_STEP_RADII * radii[_PROTOTYPE_COUNT // 2] or np.inf
    targets = (
        value,
        value,
        _SLOW_WEIGHT * value,
        _SLOW_WEIGHT * abs(value - current[0]),
    )
    for dimension in range(1, _DIMENSION_COUNT):
        step = min(max(targets[dimension] - current[dimension], -max_step), max_step)
        current[dimension] += step * (_FAST_RATE if dimension == 1 else _SLOW_RATE)
    current[0] = value

    # Non-negative floats order as their bit patterns do, and an integer minimum is vectorized.
    min_bits = np.float64(np.inf).view(np.int64)
    first, second, third, fourth = current[0], current[1], current[2], current[3]
    for index in range(_PROTOTYPE_COUNT):
        squared_distance = (first - prototypes[0, index]) ** 2 + (
            second - prototypes[1, index]
        ) ** 2
        squared_distance += (third - prototypes[2, index]) ** 2 + (
            fourth - prototypes[3, index]
        ) ** 2
        min_bits = min(min_bits, np.float64(squared_distance).view(np.int64))
    distance = math.sqrt(np.int64(min_bits).view(np.float64))
    discord = min(distance / state["median_radius"], _MAX_DISCORD) if distance > 0 else 0.0

    min_radius = radii[_PROTOTYPE_COUNT - 1]
    if distance > max(min_radius, state["candidate_radius"]):
        state["candidate_radius"] = distance
        for dimension in range(_DIMENSION_COUNT):
            state["candidate"][dimension] = current[dimension]
    if state["candidate_radius"] > 0:
        state["candidate_age"] += 1
        if state["candidate_age"] >= _INSERTION_DELAY or not min_radius:
            _insert_candidate(state)
    if not state["value_count"] % _DECAY_INTERVAL:  # old prototypes become replaceable
        state["median_radius"] *= _RADIUS_DECAY
        for index in range(_PROTOTYPE_COUNT):
            radii[index] *= _RADIUS_DECAY
    return discord if state["value_count"] > _MIN_VALUE_COUNT else np.nan


@compile_without_refcounts
def _insert_candidate(state: Record) -> None:
    """Replace the prototype with the least radius, keeping the radii in order."""
    prototypes, radii, index = state["prototypes"], state["radii"], _PROTOTYPE_COUNT - 1
    while index and radii[index - 1] < state["candidate_radius"]:
        radii[index] = radii[index - 1]
        for dimension in range(_DIMENSION_COUNT):
            prototypes[dimension, index] = prototypes[dimension, index - 1]
        index -= 1
    radii[index] = state["candidate_radius"]
    for dimension in range(_DIMENSION_COUNT):
        prototypes[dimension, index] = state["candidate"][dimension]
    state["candidate_radius"], state["candidate_age"] = 0.0, 0
    used_count = 0
    for index in range(_PROTOTYPE_COUNT):
        used_count += radii[index] > 0
    state["median_radius"] = radii[used_count // 2]
