"""An exponentially weighted estimate of a stream's events per second."""

import math

import msgspec


class EventRate(msgspec.Struct):
    """Decayed sums of event counts and of the event time that they took."""

    event_sum: float = 0.0
    second_sum: float = 0.0
    last_event_count: int | None = None
    last_elapsed_seconds: float = 0.0

    @property
    def events_per_second(self) -> float | None:
        """The estimate, or None until event time has passed."""
        return self.event_sum / self.second_sum if self.event_sum > 0 < self.second_sum else None

    def update_estimate(
        self, event_count: int, elapsed_seconds: float, memory_seconds: float
    ) -> None:
        """Note that the stream had `event_count` events at `elapsed_seconds` on the event clock."""
        if not math.isfinite(elapsed_seconds):
            return
        if self.last_event_count is not None:
            seconds = max(0.0, elapsed_seconds - self.last_elapsed_seconds)
            decay = math.exp(-seconds / memory_seconds)
            self.event_sum = self.event_sum * decay + event_count - self.last_event_count
            self.second_sum = self.second_sum * decay + seconds
        self.last_event_count, self.last_elapsed_seconds = event_count, elapsed_seconds
