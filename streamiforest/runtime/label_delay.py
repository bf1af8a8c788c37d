"""Schedules the labels of a backtest, so that none is learned before it would have arrived."""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from streamiforest.feedback.labels import Label

# Labels are delivered in groups, so that the events between two groups are scored as one batch.
# An arrival time is rounded up to a multiple of the delay over this number.
_STEPS_PER_DELAY = 64
# The clock is the earliest of this many recent times, so a few wrong ones cannot advance it.
_CLOCK_WINDOW_SIZE = 8


class LabelSchedule:
    """Holds each label until the stream's time has passed its event's by `delay_seconds`."""

    def __init__(self, delay_seconds: float) -> None:
        self._delay_seconds = delay_seconds
        self._step_seconds = delay_seconds / _STEPS_PER_DELAY
        self._recent_times: deque[float] = deque(maxlen=_CLOCK_WINDOW_SIZE)
        self._labels_by_arrival: dict[float, list[Label]] = {}
        self._arrival_heap = [math.inf]

    @property
    def pending_count(self) -> int:
        """The number of labels that have not arrived."""
        return sum(map(len, self._labels_by_arrival.values()))

    def schedule_batch(
        self, times: Sequence[float | None], event_ids: Sequence[Any], labels: Sequence[bool | None]
    ) -> Iterator[tuple[int, list[Label]]]:
        """Queue a batch's labels. Yield an event's index with the labels that arrive before it.

        The label of an event without a time or an id never arrives.
        """
        recent_times, arrival_heap = self._recent_times, self._arrival_heap
        for index, (time, event_id, label) in enumerate(zip(times, event_ids, labels, strict=True)):
            if time is None:
                continue
            recent_times.append(time)
            while time >= arrival_heap[0] and min(recent_times) >= arrival_heap[0]:
                yield index, self._labels_by_arrival.pop(heapq.heappop(arrival_heap))
            if label is None or event_id is None:
                continue
            # An event that comes late, or with a time far in the past, is labelled no sooner.
            due_time = max(time, recent_times[0]) + self._delay_seconds
            arrival_time = math.ceil(due_time / self._step_seconds) * self._step_seconds
            if arrival_time not in self._labels_by_arrival:
                self._labels_by_arrival[arrival_time] = []
                heapq.heappush(arrival_heap, arrival_time)
            self._labels_by_arrival[arrival_time].append(Label(event_id, label))
