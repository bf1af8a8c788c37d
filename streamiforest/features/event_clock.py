"""Monotonic event time: a running median of five times, so that no single event can move it."""

import math

import numpy as np

from streamiforest.array_types import Record
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.statistics.robust_estimators import compute_median_of_three

_MEDIAN_LENGTH = 5
JUMP_CONFIRMATION_COUNT = 64
_JUMP_COOLDOWN_COUNT = 1024

CLOCK_DTYPE = np.dtype(
    [
        ("recent_times", "f8", (_MEDIAN_LENGTH,)),  # epoch seconds, oldest first
        ("current_time", "f8"),  # NaN until an event has a time
        ("elapsed_seconds", "f8"),
        ("jump_count", "f8"),  # consecutive events more than `max_step_seconds` away
        ("jump_cooldown_count", "f8"),  # events for which forward jumps add no elapsed time
        ("time_count", "f8"),  # times seen after the first
    ]
)


@compile_without_refcounts
def advance_event_clock(
    clock: Record, time: float, max_step_seconds: float, max_lag_seconds: float
) -> None:
    """Update a CLOCK_DTYPE record with one event's time, in epoch seconds.

    A step longer than `max_step_seconds`, either way, is accepted only after
    JUMP_CONFIRMATION_COUNT consecutive events. A forward jump then adds `max_step_seconds` of
    elapsed time, so that an outage cannot empty a window. A backward step is a jump already past
    `max_lag_seconds`, and during its cooldown so is a forward one.
    """
    recent = clock["recent_times"]
    if math.isnan(clock["current_time"]):
        for index in range(_MEDIAN_LENGTH):
            recent[index] = time
        clock["current_time"] = time
        clock["elapsed_seconds"] = clock["time_count"] = 0.0
        clock["jump_count"] = clock["jump_cooldown_count"] = 0.0
        return
    for index in range(_MEDIAN_LENGTH - 1):
        recent[index] = recent[index + 1]
    recent[_MEDIAN_LENGTH - 1] = time
    lower = max(min(recent[0], recent[1]), min(recent[2], recent[3]))
    upper = min(max(recent[0], recent[1]), max(recent[2], recent[3]))
    step = compute_median_of_three(lower, upper, time) - clock["current_time"]
    if step < 0 or clock["jump_cooldown_count"]:
        max_step_seconds = min(max_step_seconds, max_lag_seconds)
    clock["jump_count"] = clock["jump_count"] + 1 if abs(step) > max_step_seconds else 0.0
    clock["jump_cooldown_count"] = max(0.0, clock["jump_cooldown_count"] - 1)
    clock["time_count"] += 1
    if clock["time_count"] < _MEDIAN_LENGTH:  # the median still depends on the first time
        clock["current_time"] += step
    elif 0 < step <= max_step_seconds:
        clock["current_time"] += step
        clock["elapsed_seconds"] += step
    elif clock["jump_count"] >= JUMP_CONFIRMATION_COUNT:
        clock["current_time"] += step
        clock["jump_count"] = 0.0
        # A backward jump means that sources with different clocks alternate.
        if step < 0:
            clock["jump_cooldown_count"] = _JUMP_COOLDOWN_COUNT
        elif not clock["jump_cooldown_count"]:
            clock["elapsed_seconds"] += max_step_seconds
