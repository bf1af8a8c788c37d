"""The sliding window, random samples of it, and the random number generator.

`window` is a ring buffer of shape (capacity, at least column_count + 1). Its last column holds the
clock time of each row. When the window spans more events than `capacity`, each row is a reservoir
sample of size one from `stride` consecutive events, so the rows stay a uniform sample.
"""

import numpy as np

from streamiforest.array_types import FloatArray, IntArray, Record
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.forest.dtypes import MAX_MAGNITUDE

TIME_COLUMN = -1
MAX_STRIDE = 2**60
# This many rows stay whatever their age, unless the capacity is smaller.
MIN_ROW_COUNT = 256


@compile_without_refcounts
def draw_uniform(status: Record) -> float:
    """Return the next number in [0, 1), by SplitMix64. Its state is saved with the model."""
    status["random_state"] += np.uint64(0x9E3779B97F4A7C15)
    bits = status["random_state"]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53


@compile_without_refcounts
def get_row_index(status: Record, age_rank: int) -> int:
    """Return the ring buffer index of a row. `age_rank` is 0 for the oldest."""
    index: int = status["oldest_row_index"] + age_rank
    return index - status["capacity"] if index >= status["capacity"] else index


@compile_without_refcounts
def advance_clock(status: Record, window: FloatArray, clock_step: float) -> None:
    """Add `clock_step` to the clock, and evict the rows that are a whole window old."""
    status["clock"] += clock_step
    if status["clock"] >= 2 * status["window_length"]:  # rebased, so that it keeps its precision
        status["clock"] -= status["window_length"]
        for age_rank in range(status["row_count"]):
            window[get_row_index(status, age_rank), TIME_COLUMN] -= status["window_length"]
    expiry_time = status["clock"] - status["window_length"]
    min_row_count = min(MIN_ROW_COUNT, status["capacity"] - 1)
    while (
        status["row_count"] > min_row_count
        and window[status["oldest_row_index"], TIME_COLUMN] <= expiry_time
    ):
        status["oldest_row_index"] = get_row_index(status, 1)
        status["row_count"] -= 1
    if status["stride"] > 1 and status["row_count"] < status["capacity"] // 4:
        status["stride"] = max(1, status["stride"] // 2)


@compile_without_refcounts
def insert_row(status: Record, window: FloatArray, row: FloatArray) -> None:
    """Append `row`, or within a stride let it replace the newest row with probability 1 / n."""
    if status["row_count"] == 0 or status["stride_event_count"] >= status["stride"]:
        if status["row_count"] == status["capacity"]:
            _downsample_window(status, window)
        status["row_count"] += 1
        status["stride_event_count"] = 0
    status["stride_event_count"] += 1
    if status["stride_event_count"] == 1 or draw_uniform(status) * status["stride_event_count"] < 1:
        newest_row = window[get_row_index(status, status["row_count"] - 1)]
        for column_index in range(len(row)):
            value = row[column_index]  # NaN fails both comparisons, and stays NaN
            value = MAX_MAGNITUDE if value > MAX_MAGNITUDE else value
            newest_row[column_index] = -MAX_MAGNITUDE if value < -MAX_MAGNITUDE else value
        newest_row[TIME_COLUMN] = status["clock"]


@compile_without_refcounts
def sample_row_indices(status: Record, row_indices: IntArray) -> None:
    """Fill `row_indices` with distinct ring buffer indices, stratified by age, oldest first."""
    row_count = status["row_count"]
    stratum_start = 0
    for stratum in range(len(row_indices)):
        stratum_stop = int((stratum + 1) * row_count / len(row_indices))
        age_rank = stratum_start + int(draw_uniform(status) * (stratum_stop - stratum_start))
        row_indices[stratum] = get_row_index(status, age_rank)
        stratum_start = stratum_stop


@compile_without_refcounts
def _downsample_window(status: Record, window: FloatArray) -> None:
    """Keep a random row of each consecutive pair, and double the stride."""
    status["row_count"] //= 2
    status["stride"] = min(2 * status["stride"], MAX_STRIDE)
    for age_rank in range(status["row_count"]):
        source_index = get_row_index(status, 2 * age_rank + (draw_uniform(status) < 0.5))
        target_index = get_row_index(status, age_rank)
        for column_index in range(window.shape[1]):
            window[target_index, column_index] = window[source_index, column_index]
