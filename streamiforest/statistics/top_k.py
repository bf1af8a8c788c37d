"""A bounded heap that keeps the highest-priority items of a stream."""

import heapq
import math
from collections.abc import Iterator


class BoundedTopK[Item]:
    """Keeps the `capacity` items of highest priority. Of equal priorities, the earliest stays.

    Items are never compared with each other. An insertion costs O(log `capacity`).
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._heap: list[tuple[float, int, Item]] = []
        self._insertion_count = 0

    @property
    def admission_priority(self) -> float:
        """The priority that a new item must exceed to be kept; -inf until the heap is full."""
        return self._heap[0][0] if 0 < self.capacity == len(self._heap) else -math.inf

    def add_item(self, priority: float, item: Item) -> Item | None:
        """Insert `item`. Return the evicted item, which may be `item`, or None if there is none."""
        self._insertion_count += 1
        entry = (priority, -self._insertion_count, item)
        if len(self._heap) < self.capacity:
            heapq.heappush(self._heap, entry)
            return None
        return heapq.heappushpop(self._heap, entry)[2]

    def reduce_capacity(self) -> Item:
        """Evict and return the lowest item, and lower `capacity` to the number that remain."""
        item = heapq.heappop(self._heap)[2]
        self.capacity = len(self._heap)
        return item

    def get_sorted_items(self) -> list[Item]:
        """Return the items, highest priority first."""
        return [item for _, _, item in sorted(self._heap, reverse=True)]

    def __iter__(self) -> Iterator[Item]:
        return (item for _, _, item in self._heap)

    def __len__(self) -> int:
        return len(self._heap)
