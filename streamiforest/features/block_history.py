"""Divides a model's events into blocks, about eight to a window.

Normal rates are estimated again at the end of each block, from the last eight. A burst fills a
minority of the blocks and is discounted; a lasting change fills the majority and is accepted.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray, IntArray, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.matrix_layout import ELAPSED_COLUMN
from streamiforest.forest import MAX_WINDOW_STEP
from streamiforest.serialization.array_codec import restore_array
from streamiforest.serialization.container import check_invariant
from streamiforest.settings import Settings

BLOCK_COUNT = 8

_MIN_WARMUP_BLOCK_LENGTH = 32
MIN_BLOCK_LENGTH = 128
_PROGRESS_DTYPE = np.dtype(
    [
        ("block_length", "f8"),  # events in the current block when it is full
        ("block_start_elapsed", "f8"),  # on the event clock
        ("window_share", "f8"),  # of a window in time, covered by the current block
        ("last_elapsed", "f8"),
        ("closed_block_count", "f8"),
        ("closed_event_count", "f8"),
        ("closed_seconds", "f8"),
    ]
)


class BlockHistoryState(msgspec.Struct):
    remaining_event_count: int
    progress: np.ndarray
    event_counts: np.ndarray
    duration_seconds: np.ndarray


class BlockArrays(NamedTuple):
    """The current block of a `BlockHistory`, for `add_rows`."""

    progress: RecordArray
    remaining_count: IntArray  # shape (1,): the events until the block is full
    window_seconds: float  # 0 unless the window is in time


class BlockHistory:
    """The current block, and the sizes and durations of the last BLOCK_COUNT, newest first."""

    def __init__(self, settings: Settings) -> None:
        self._window_seconds = settings.window_seconds
        self._window_events = settings.window if isinstance(settings.window, int) else math.inf
        self.event_counts = np.zeros(BLOCK_COUNT)
        self._duration_seconds = np.full(BLOCK_COUNT, np.nan)
        self._remaining_count = np.array([_MIN_WARMUP_BLOCK_LENGTH], np.int64)
        self._progress_records = np.zeros(1, _PROGRESS_DTYPE)
        self._progress = self._progress_records[0]
        self._progress["block_length"] = _MIN_WARMUP_BLOCK_LENGTH
        self._progress["block_start_elapsed"] = self._progress["last_elapsed"] = np.nan
        self.arrays = BlockArrays(
            self._progress_records, self._remaining_count, float(self._window_seconds or 0)
        )

    @property
    def remaining_event_count(self) -> int:
        """The number of events until the current block is full."""
        return int(self._remaining_count.item())

    @property
    def covered_seconds(self) -> float | None:
        """The event time that the window covers now. None without times."""
        seconds = self.full_window_seconds
        return (
            None if math.isnan(seconds) else min(float(self._progress["closed_seconds"]), seconds)
        )

    @property
    def full_window_seconds(self) -> float:
        """The event time that a full window covers at the current rate. NaN without times."""
        has_duration = self._duration_seconds >= 0
        if not has_duration.any():
            return math.nan
        event_count = max(1.0, self.event_counts[has_duration].sum())
        seconds_per_event = float(self._duration_seconds[has_duration].sum() / event_count)
        if self._window_seconds is None:
            return seconds_per_event * self._window_events
        return max(self._window_seconds, seconds_per_event / MAX_WINDOW_STEP)

    @property
    def closed_block_count(self) -> float:
        """The number of blocks that have ended."""
        return float(self._progress["closed_block_count"])

    @property
    def closed_event_count(self) -> float:
        """The number of events in those blocks."""
        return float(self._progress["closed_event_count"])

    def truncate_block(self) -> bool:
        """Mark the current block as full, unless it is empty. Returns whether it is now full."""
        if self._progress["block_length"] > self.remaining_event_count:
            self._progress["block_length"] -= self.remaining_event_count
            self._remaining_count[0] = 0
        return not self.remaining_event_count

    def close_block(self, elapsed_seconds: float) -> None:
        """End the full block at that time on the event clock, and start the next."""
        progress = self._progress
        duration = elapsed_seconds - progress["block_start_elapsed"]
        push_newest(self.event_counts, progress["block_length"])
        push_newest(self._duration_seconds, duration)
        progress["closed_seconds"] += duration if duration >= 0 else 0.0
        progress["closed_block_count"] += 1
        progress["closed_event_count"] += progress["block_length"]
        # Early blocks are short, so that the history keeps up with a growing forest.
        length = max(progress["closed_event_count"] / 4, _MIN_WARMUP_BLOCK_LENGTH)
        max_length = max(self._window_events / BLOCK_COUNT, MIN_BLOCK_LENGTH)
        progress["block_length"] = self._remaining_count[0] = int(min(length, max_length, 2.0**52))
        progress["window_share"], progress["block_start_elapsed"] = 0.0, elapsed_seconds

    def set_start_time(self, elapsed_seconds: float) -> None:
        """Record the first event's time on the event clock."""
        self._progress["block_start_elapsed"] = elapsed_seconds

    def export_state(self) -> BlockHistoryState:
        """Return the state. It shares arrays with this history."""
        arrays = self._progress_records, self.event_counts, self._duration_seconds
        return BlockHistoryState(self.remaining_event_count, *arrays)

    def restore_state(self, state: BlockHistoryState) -> None:
        """Continue from `export_state`."""
        restore_array("progress", self._progress_records, state.progress)
        restore_array("event_counts", self.event_counts, state.event_counts)
        restore_array("duration_seconds", self._duration_seconds, state.duration_seconds)
        count, length = state.remaining_event_count, self._progress["block_length"]
        message = f"remaining_event_count is {count} and block_length is {length}"
        check_invariant(1 <= count <= length <= 2**52, message)
        closed_count = self._progress["closed_event_count"]
        check_invariant(0 <= closed_count < math.inf, f"closed_event_count is {closed_count}")
        self._remaining_count[0] = count


@compile_without_refcounts
def add_rows(
    block: BlockArrays,
    feature_matrix: FloatArray,
    start: int,
    stop: int,
    window_steps: FloatArray,
    learn: bool,
) -> int:
    """Add rows to the current block until it is full. Returns the index after the last added.

    For a window in time, `window_steps` receives the share of a window before each row.
    """
    progress, remaining_count = block.progress[0], block.remaining_count[0]
    stop, is_expired = min(stop, start + remaining_count), False
    last_elapsed, window_share = progress["last_elapsed"], progress["window_share"]
    for index in range(start, stop if block.window_seconds else start):
        step = (feature_matrix[index, ELAPSED_COLUMN] - last_elapsed) / block.window_seconds
        last_elapsed = feature_matrix[index, ELAPSED_COLUMN]
        window_steps[index] = step if step > 0 else 0.0
        window_share += window_steps[index]
        event_count = progress["block_length"] - remaining_count + index + 1 - start
        if window_share >= 1 / BLOCK_COUNT and event_count >= MIN_BLOCK_LENGTH:
            stop, is_expired = index + 1, True
            break
    if learn:
        progress["last_elapsed"], progress["window_share"] = last_elapsed, window_share
        block.remaining_count[0] -= stop - start
        if is_expired:
            progress["block_length"] -= block.remaining_count[0]
            block.remaining_count[0] = 0
    return stop


def push_newest(history: FloatArray, newest: FloatArray | float) -> None:
    """Insert `newest` at the start of the first axis, and drop the oldest block."""
    history[1:] = history[:-1]
    history[0] = newest
