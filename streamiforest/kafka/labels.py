"""Reads a labels topic, and merges it into each input partition by record timestamp."""

import functools
import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from streamiforest.errors import EventError
from streamiforest.events.scalars import normalize_scalar
from streamiforest.feedback.labels import Label, parse_label
from streamiforest.kafka.clients.protocols import Partition, PartitionReader, Record
from streamiforest.kafka.control_log import LearnLabels
from streamiforest.kafka.decoding import RecordDecoder
from streamiforest.kafka.metrics import WorkerMetrics
from streamiforest.kafka.topics import Topic

_OFFSETS_PER_READ = 5000
_MAX_LABELS_PER_ENTRY = 50_000


class _LabelRecord(NamedTuple):
    timestamp: float
    partition: str
    next_offset: int
    label: Label | None
    """None for a record that only advances the offset."""


class LabelReader:
    """Reads and parses the labels topic once for all of a worker's partitions."""

    def __init__(
        self, topic: Topic, reader: PartitionReader, decoder: RecordDecoder, metrics: WorkerMetrics
    ) -> None:
        self.topic = topic
        self._reader = reader
        self._decoder = decoder
        self._metrics = metrics
        self._retained: dict[Partition, range] = {}
        self._read_cached = functools.lru_cache(4 * topic.partition_count)(self._read_range)

    def refresh_offsets(self) -> None:
        """Make the labels that have been committed until now available to `read_labels`."""
        self._retained = self._reader.get_offset_ranges(self.topic.partitions)

    def read_labels(self, next_offsets: dict[str, int]) -> list[_LabelRecord]:
        """Return the next labels of each partition, in timestamp order across partitions."""
        sequences = []
        for partition, retained in self._retained.items():
            start = next_offsets.get(str(partition), 0)
            if not retained.start <= start <= retained.stop:  # Expired, or a recreated topic.
                start = retained.start
            if offsets := range(start, retained.stop)[:_OFFSETS_PER_READ]:
                sequences.append(self._read_cached(partition, offsets))
        return list(heapq.merge(*sequences, key=attrgetter("timestamp")))

    def _read_range(self, partition: Partition, offsets: range) -> list[_LabelRecord]:
        records = list(self._reader.read_records(partition, offsets))
        values, failures = self._decoder.decode_records(records)
        labels = []
        for index, (record, value) in enumerate(zip(records, values, strict=True)):
            error = failures.get(index)
            try:
                if index not in failures:
                    event_id, is_anomaly = parse_label(value)
                    # The normalized id has the same hash, and MessagePack can always encode it.
                    label = Label(normalize_scalar(event_id), is_anomaly)  # type: ignore[arg-type]
                    position = (str(partition), record.offset + 1)
                    labels.append(_LabelRecord(record.timestamp, *position, label))
            except EventError as invalid:
                error = invalid
            if error:
                self._metrics.labels.labels(*partition, "invalid").inc()
                arguments = (partition, record.offset, str(error))
                self._metrics.log_throttled("skipped the label at %s:%d: %a", *arguments)
        return [*labels, _LabelRecord(-math.inf, str(partition), offsets.stop, None)]


class LabelCursor:
    """One input partition's position in the labels topic.

    A label is due before the first record with a later timestamp, or once the input partition has
    no records left. So a backlog of labels neither overtakes its events, nor is used too early.
    """

    def __init__(self, reader: LabelReader, next_offsets: dict[str, int]) -> None:
        self._reader = reader
        self._next_offsets = dict(next_offsets)
        self._buffer: deque[_LabelRecord] = deque()

    @property
    def has_backlog(self) -> bool:
        return self._peek_timestamp() < math.inf

    def schedule_before_records(self, records: Sequence[Record]) -> Iterator[LearnLabels]:
        """Yield entries for the labels that are due before each of `records`."""
        next_timestamp = self._peek_timestamp()
        for record in records if next_timestamp < math.inf else ():
            if record.timestamp > next_timestamp:
                yield self.schedule_labels(record.offset, record.timestamp)
                if (next_timestamp := self._peek_timestamp()) < record.timestamp:
                    return  # The entry is full. The rest wait, so that the poll interval is kept.

    def schedule_labels(self, offset: int, before_timestamp: float = math.inf) -> LearnLabels:
        """Return an entry at `offset` for the available labels before a timestamp."""
        labels: list[Label] = []
        while self._peek_timestamp() < before_timestamp and len(labels) < _MAX_LABELS_PER_ENTRY:
            record = self._buffer.popleft()
            self._next_offsets[record.partition] = record.next_offset
            if record.label:
                labels.append(record.label)
        return LearnLabels(offset, labels, dict(self._next_offsets))

    def _peek_timestamp(self) -> float:
        if not self._buffer:
            self._buffer.extend(self._reader.read_labels(self._next_offsets))
        return self._buffer[0].timestamp if self._buffer else math.inf
