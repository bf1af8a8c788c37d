"""Each entity's event rate, relative to its own mean interarrival time.

Times are in seconds. In a stream without times, they are event counts.
"""

import math

import numpy as np

from streamiforest.array_types import Record
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.entity_baselines import (
    ENTITY_MEMORY,
    INITIAL_SAMPLE_SIZE,
    POPULATION_MEMORY,
    PRIOR_EVENT_COUNT,
)
from streamiforest.statistics.robust_estimators import insert_initial_sample

ACTIVITY_DTYPE = np.dtype(
    [
        ("event_count", "f8"),
        ("last_time", "f8"),  # NaN for a new entity
        ("mean_gap", "f8"),
        ("decayed_count", "f8"),  # decays over `mean_gap`, so any steady rate gives about 2
        # The rest is for reasons. A burst is a run of events less than `mean_gap` apart.
        ("first_time", "f8"),
        ("burst_start_time", "f8"),
        ("burst_count", "u4"),
    ]
)
POPULATION_ACTIVITY_DTYPE = np.dtype(
    [
        ("event_count", "f8"),
        ("last_time", "f8"),
        ("mean_log_gap", "f8"),
        ("initial_times", "f8", (INITIAL_SAMPLE_SIZE,)),
    ]
)
_STEADY_DECAYED_COUNT = 2.0
_MIN_GAP = 1e-3
# Epoch seconds of 1973 and 2192. Placeholders such as 0, year 1 and year 9999 lie outside.
_MIN_PLAUSIBLE_TIME, _MAX_PLAUSIBLE_TIME = 1e8, 7e9
_PLACEHOLDER_JUMP_SECONDS = 3e8


@compile_without_refcounts
def is_placeholder_time(population: Record, time: float) -> bool:
    """Return whether `time` is an implausible date, about ten years or more from the last one."""
    is_plausible = _MIN_PLAUSIBLE_TIME < time < _MAX_PLAUSIBLE_TIME
    return bool(
        not is_plausible and abs(time - population["last_time"]) > _PLACEHOLDER_JUMP_SECONDS
    )


@compile_without_refcounts
def update_activity(activity: Record, population: Record, time: float) -> float:
    """Count one event at `time`, and return the entity's decayed event count.

    `activity` and `population` are records of ACTIVITY_DTYPE and POPULATION_ACTIVITY_DTYPE.
    `time` is NaN if the event has none.
    """
    event_count = population["event_count"] = population["event_count"] % 2**40 + 1
    activity["event_count"] += 1
    initial_times, has_time = population["initial_times"], not math.isnan(time)
    if not has_time and not math.isnan(initial_times[0]):
        # The stream has times and this event does not, so its gap is unknown.
        decayed_count = activity["decayed_count"]
        return min(decayed_count, _STEADY_DECAYED_COUNT) if decayed_count > 0 else 1.0
    start_time = initial_times[INITIAL_SAMPLE_SIZE // 2] if has_time else 0.0
    time = time if has_time else event_count
    previous_time, population["last_time"] = population["last_time"], time
    if not activity["first_time"] <= time:
        activity["first_time"] = time
    if (has_time and insert_initial_sample(initial_times, time)) or math.isnan(previous_time):
        return 1.0
    # No gap exceeds the stream's age, which one outlying time cannot change.
    stream_age = min(abs(time - start_time), abs(previous_time - start_time)) + _MIN_GAP
    is_new = math.isnan(activity["last_time"])
    gap = stream_age if is_new else abs(time - activity["last_time"]) + _MIN_GAP
    if gap < activity["mean_gap"]:
        activity["burst_count"] += 1
    else:
        activity["burst_start_time"], activity["burst_count"] = time, 1
    activity["last_time"], clipped_gap = time, min(gap, stream_age)
    if math.isnan(population["mean_log_gap"]):
        population["mean_log_gap"] = math.log(clipped_gap)
    log_error = math.log(clipped_gap) - population["mean_log_gap"]
    population["mean_log_gap"] += log_error / min(event_count, POPULATION_MEMORY)
    if is_new:
        activity["decayed_count"], activity["mean_gap"] = 1.0, math.exp(population["mean_log_gap"])
    else:
        mean_gap = activity["mean_gap"]
        activity["decayed_count"] = activity["decayed_count"] * math.exp(-gap / mean_gap) + 1
        memory = min(activity["event_count"] + PRIOR_EVENT_COUNT, ENTITY_MEMORY)
        activity["mean_gap"] += (min(clipped_gap, 64 * mean_gap) - mean_gap) / memory
    return float(activity["decayed_count"])
