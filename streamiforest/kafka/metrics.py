"""The metrics that a Kafka worker adds to those of every runner."""

import logging
import math
import time
from collections.abc import Iterable

from streamiforest.kafka.clients.protocols import Partition
from streamiforest.runtime.metrics import Metrics
from streamiforest.runtime.processor import StreamCounts

logger = logging.getLogger("streamiforest.kafka")

COLD_START_CAUSES = ("no_snapshot", "settings", "damaged", "retention", "compaction")

_WARNING_INTERVAL_SECONDS = 10


class WorkerMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__(("topic", "partition"))
        self.dead_letters = self.add_counter(
            "dead_letters", "Records sent to the dead-letter topic"
        )
        self.replayed = self.add_counter("replayed", "Records read again to rebuild a detector")
        self.cold_starts = self.add_counter("cold_starts", "Inexact recoveries", ["cause"])
        self.reconnects = self.add_counter("reconnects", "Times the worker had to reconnect", [])
        self.labels = self.add_counter(
            "labels", "Labels read, by result", ["topic", "partition", "result"]
        )
        self.lag = self.add_gauge("lag", "Offsets not yet read")
        self.budget_share = self.add_gauge("budget_share", "Share of a rate per unit of time")
        self.snapshot_bytes = self.add_gauge("snapshot_bytes", "Size of the last snapshot written")
        self.split_entities = self.add_gauge(
            "split_entities", "Share of values that are in several partitions", ["topic", "field"]
        )
        for cause in COLD_START_CAUSES:
            self.cold_starts.labels(cause)
        self.dead_letter_count = 0
        self._warning_times: dict[str, float] = {}

    def record_batch(self, partition: Partition, counts: StreamCounts) -> None:
        """Count a committed batch, and log the events that its intervals dropped."""
        self.record_counts(counts, partition)
        if counts.late_count or counts.future_count:
            message_format = (
                "%s: dropped events whose interval had closed (%d so far), "
                "or whose time was far ahead (%d so far)"
            )
            totals = (self.totals.late_count, self.totals.future_count)
            self.log_throttled(message_format, partition, *totals)

    def record_dead_letters(self, dead_letters: Iterable[tuple[Partition, int, str]]) -> None:
        for partition, offset, cause in dead_letters:
            self.dead_letter_count += 1
            self.dead_letters.labels(*partition).inc()
            arguments = (partition, offset, cause, self.dead_letter_count)
            self.log_throttled("dead letter %s:%d: %a (%d so far)", *arguments)

    def log_throttled(self, message_format: str, *arguments: object) -> None:
        """Log a warning, unless one with the same format was logged recently."""
        now = time.monotonic()
        if now > self._warning_times.get(message_format, -math.inf) + _WARNING_INTERVAL_SECONDS:
            self._warning_times[message_format] = now
            logger.warning(message_format, *arguments)

    def clear_gauges(self) -> None:
        super().clear_gauges()
        for gauge in (self.lag, self.budget_share, self.snapshot_bytes):
            gauge.clear()
