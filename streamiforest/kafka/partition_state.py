"""One partition's processor, and its position in the input and in the control log."""

import bisect
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from streamiforest.array_types import RecordArray
from streamiforest.calibration.calibrator import SCORE_RESULT_DTYPE
from streamiforest.errors import EventError, SettingsError
from streamiforest.events.field_paths import get_field_value
from streamiforest.kafka.clients.protocols import NO_TIMESTAMP, Commit, Partition, Record
from streamiforest.kafka.config import WorkerConfig
from streamiforest.kafka.control_log import (
    CloseIntervals,
    CommitMetadata,
    ControlEntry,
    LearnLabels,
    Progress,
    SetBudgetShare,
    SetRecordTime,
    UpdateSettings,
)
from streamiforest.notifications.notification import IncidentUpdate
from streamiforest.runtime.paging import list_incident_updates
from streamiforest.runtime.processor import ProcessedBatch, StreamCounts, StreamProcessor
from streamiforest.sinks.json_lines import encode_value
from streamiforest.sources import RecordBatch
from streamiforest.verdict import Verdict

logger = logging.getLogger("streamiforest.kafka")

SOURCE_HEADER = "streamiforest.source"

# Decoded events are scored and freed while they are still in the CPU cache.
_CHUNK_RECORDS = 1024

type RecordResult = Verdict | EventError | None
"""None for a record that is forwarded without a score, such as a tombstone."""


@dataclass(frozen=True)
class ResultBatch:
    """Records of one partition, with their results by column.

    Attributes
    ----------
    records : sequence of Record
        Input records, or records that hold interval events.
    events : sequence of dict, or None
        Kept only for envelopes and repartitioning.
    scores : ndarray of SCORE_RESULT_DTYPE, shape (len(records),)
    exceptions : dict
        By index, the result of each record that is not a normal event.
    key_prefix : str
        The incident key without the incident's number.
    has_source : bool
        Whether this group made the records, so that their `streamiforest.*` headers are valid.
    counts : StreamCounts
        Published after the commit.
    """

    partition: Partition
    records: Sequence[Record]
    events: Sequence[Any] | None
    scores: RecordArray
    exceptions: dict[int, RecordResult]
    key_prefix: str = ""
    has_source: bool = False
    counts: StreamCounts = field(default_factory=StreamCounts)

    def get_result(self, index: int) -> RecordResult:
        if index in self.exceptions:
            return self.exceptions[index]
        return Verdict(*self.scores.item(index))

    def select_range(self, start: int, stop: int) -> ResultBatch:
        return replace(
            self,
            records=self.records[start:stop],
            events=self.events and self.events[start:stop],
            scores=self.scores[start:stop],
            exceptions={i - start: r for i, r in self.exceptions.items() if start <= i < stop},
        )


class PartitionState:
    """Applies records and control entries to a partition's processor, in log order.

    Attributes
    ----------
    processor : StreamProcessor or None
        None for an input that is only repartitioned.
    position : int
        The first offset that has not been consumed.
    committed_offset : int
        Records before it have been delivered, so they are replayed and not sent.
    metadata : CommitMetadata or None
        The metadata of the group's commit. None, during recovery, if it is of another epoch.
    is_restored : bool
        Whether the processor is from a snapshot, and not a new copy of the template.
    replay_entries, pending_entries : deque
        Logged entries whose results have been delivered, and those whose results have not.
    unlogged_entries : list
        Entries that have been applied, and must be logged before any result is sent.
    incident_updates : list of IncidentUpdate
        Pages and ends, which go to the notifier after the commit.
    label_counts : Counter
        Labels by result, which go to the metrics after the commit.
    """

    def __init__(
        self,
        config: WorkerConfig,
        partition: Partition,
        processor: StreamProcessor | None,
        progress: Progress,
        offsets: range,
    ) -> None:
        self.partition = partition
        self.processor = processor
        self.progress = progress
        self.position, self.committed_offset = offsets.start, offsets.stop
        self.metadata: CommitMetadata | None = None
        self.is_recovering = processor is not None
        self.is_restored = False
        self.record_time = config.record_time
        self.replay_entries: deque[ControlEntry] = deque()
        self.pending_entries: deque[ControlEntry] = deque()
        self.unlogged_entries: list[ControlEntry] = []
        self.incident_updates: list[IncidentUpdate] = []
        self.label_counts = Counter[str]()
        self.idle_start_time = time.monotonic()
        self._config = config
        self._is_rekeyed = partition.topic in config.topics.rekeyed.values()

    @property
    def sealed_offset(self) -> int:
        """The first offset at which a new entry may be logged."""
        return self.metadata.sealed_offset if self.metadata else 0

    def create_incident_key(self, incident_number: int | str) -> str:
        """Return a key that is unique across groups and cold starts, and stable in a replay."""
        return f"{self.partition}:{self.progress.epoch}:{incident_number}"

    def get_commit(self) -> Commit:
        """Return the group's commit, as of `committed_offset` and `metadata`."""
        text = msgspec.json.encode(self.metadata).decode() if self.processor else ""
        return Commit(self.committed_offset, text)

    def mark_delivered(self) -> None:
        """Move the commit past everything that has been consumed."""
        self.committed_offset = self.position
        self.update_metadata(
            record_count=self.progress.record_count, entry_count=self.progress.entry_count
        )

    def update_metadata(self, **changes: object) -> None:
        if self.metadata:
            self.metadata = msgspec.structs.replace(self.metadata, **changes)

    def replay_records(self, records: Sequence[Record]) -> Sequence[Record]:
        """Learn the records that were delivered before, and return the others."""
        replay_count = _count_records_before(records, self.committed_offset)
        self._consume_input(records[:replay_count], self.replay_entries, is_logged=True)
        return records[replay_count:]

    def finish_replay(self) -> None:
        """Move to the commit, which offsets without a record can precede."""
        self.position = self.committed_offset
        self._consume_input((), self.replay_entries, is_logged=True)

    def repeat_records(
        self, records: Sequence[Record]
    ) -> tuple[list[ResultBatch], Sequence[Record]]:
        """Process the records whose entries a predecessor has logged, and return the others."""
        count = _count_records_before(records, self.sealed_offset)
        batches = self._consume_input(records[:count], self.pending_entries, is_logged=True)
        while count < len(records) and self.pending_entries:  # Compaction removed their records.
            batches += self._apply_entry(self.pending_entries.popleft(), is_logged=True)
        return batches, records[count:]

    def process_records(
        self, records: Sequence[Record], new_entries: Iterable[ControlEntry]
    ) -> list[ResultBatch]:
        """Consume `records`, and apply each of `new_entries` at its offset."""
        return self._consume_input(records, deque(new_entries), is_logged=False)

    def _consume_input(
        self, records: Sequence[Record], entries: deque[ControlEntry], is_logged: bool
    ) -> list[ResultBatch]:
        batches: list[ResultBatch] = []
        start = 0
        while True:
            next_offset = records[start].offset if start < len(records) else self.position
            while entries and entries[0].offset <= next_offset:
                batches += self._apply_entry(entries.popleft(), is_logged)
            if start == len(records):
                return batches
            stop = _count_records_before(records, entries[0].offset) if entries else len(records)
            chunk = records[start : min(stop, start + _CHUNK_RECORDS)]
            batches += self._score_records(chunk)
            self.position = chunk[-1].offset + 1
            self.progress.record_count += len(chunk)
            start += len(chunk)

    def _apply_entry(self, entry: ControlEntry, is_logged: bool) -> list[ResultBatch]:
        assert self.processor
        batches = []
        match entry:
            case LearnLabels():
                self.progress.label_offsets |= entry.label_offsets
                if not is_logged:  # Most labels are for the events of other partitions.
                    has_event = self.processor.detector.has_event
                    known = [label for label in entry.labels if has_event(label.event_id)]
                    self.label_counts.update(
                        applied=len(known), unknown=len(entry.labels) - len(known)
                    )
                    entry.labels = known
                if not entry.labels:
                    return []
                for label in entry.labels:
                    self.processor.learn_label(label.event_id, label.is_anomaly)
            case UpdateSettings():
                if not self._update_settings(self.processor, entry, is_logged):
                    return []
            case SetRecordTime():
                self.record_time = entry.record_time
            case SetBudgetShare():
                self.processor.detector.budget_share = entry.budget_share
            case CloseIntervals():
                self.progress.idle_seconds = entry.idle_seconds
                processed = self.processor.close_intervals(entry.watermark)
                self._collect_pages(processed)
                batches.append(self._create_interval_batch(processed))
        self.progress.entry_count += 1
        if not is_logged:
            self.unlogged_entries.append(entry)
        return batches

    def _update_settings(
        self, processor: StreamProcessor, entry: UpdateSettings, is_logged: bool
    ) -> bool:
        """Return False if the entry must be scheduled again, after an event with a record time."""
        changes = {n: v for n, v in entry.settings.items() if v != getattr(processor.settings, n)}
        try:
            processor.update_settings(**entry.settings)
        except SettingsError:
            if is_logged or not self.record_time:
                raise
            return False
        if not is_logged:
            described = ", ".join(f"`{name}` is {value!r}" for name, value in changes.items())
            logger.info("%s: from offset %d, %s", self.partition, entry.offset, described)
        return True

    def _score_records(self, records: Sequence[Record]) -> list[ResultBatch]:
        events, failures = self._config.decoder.decode_records(records)
        if self.processor is None:
            results = [failures.get(index) for index in range(len(records))]
            return [self._create_unscored_batch(records, events, results)]
        processed = score_events(self.processor, records, events, failures, self.record_time)
        failures |= {index: EventError(cause) for index, cause, _ in processed.records.rejections}
        if len(failures) < len(records):
            self.idle_start_time, self.progress.idle_seconds = time.monotonic(), 0.0
        self._collect_pages(processed)
        if self._config.interval:
            errors = {index: error for index, error in sorted(failures.items()) if error}
            rejected = [records[index] for index in errors]
            rejected_batch = self._create_unscored_batch(rejected, None, errors.values())
            return [self._create_interval_batch(processed), rejected_batch]
        scores, positions = processed.verdict_batch.results, processed.records.positions
        if failures:
            scores = np.zeros(len(records), SCORE_RESULT_DTYPE)
            scores[list(positions)] = processed.verdict_batch.results
        alerts = {positions[row]: alert for row, alert in processed.verdict_batch.alerts.items()}
        batch = ResultBatch(
            self.partition,
            records,
            events if self._config.envelope else None,
            scores,
            {**alerts, **failures},
            self.create_incident_key(""),
            self._is_rekeyed,
            processed.counts,
        )
        return [batch]

    def _create_unscored_batch(
        self, records: Sequence[Record], events: list[Any] | None, results: Iterable[RecordResult]
    ) -> ResultBatch:
        scores, exceptions = np.zeros(len(records), SCORE_RESULT_DTYPE), dict(enumerate(results))
        return ResultBatch(
            self.partition, records, events, scores, exceptions, "", self._is_rekeyed
        )

    def _create_interval_batch(self, processed: ProcessedBatch) -> ResultBatch:
        """Make a record of each interval event, keyed by its `by` values."""
        assert self.processor
        settings, events, records = self.processor.settings, processed.records.events, []
        for event in events:
            values = [get_field_value(event, name) for name in settings.by_fields]
            key = b",".join(v.encode() if isinstance(v, str) else encode_value(v) for v in values)
            start_time = encode_value(get_field_value(event, settings.time or "time"))
            source = b":".join((str(self.partition).encode(), start_time, encode_value(values)))
            headers = [(SOURCE_HEADER, source)]
            records.append(
                Record(self.position, NO_TIMESTAMP, key, encode_value(event), [*headers])
            )
        scores, alerts = processed.verdict_batch.results, processed.verdict_batch.alerts
        key_prefix = self.create_incident_key("")
        return ResultBatch(
            self.partition, records, events, scores, {**alerts}, key_prefix, True, processed.counts
        )

    def _collect_pages(self, processed: ProcessedBatch) -> None:
        assert self.processor
        create_key = self.create_incident_key
        self.incident_updates += list_incident_updates(self.processor, processed, create_key)


def score_events(
    processor: StreamProcessor,
    records: Sequence[Record],
    events: list[Any],
    failures: dict[int, EventError | None],
    record_time: bool,
) -> ProcessedBatch:
    """Process the output of `decode_records`. Positions in the result are indices of `records`."""
    indices: Sequence[int] = range(len(records))
    if failures:
        indices = [index for index in indices if index not in failures]
        records, events = [records[i] for i in indices], [events[i] for i in indices]
    times = None
    if record_time:
        times = [r.timestamp / 1000 if r.timestamp >= 0 else math.nan for r in records]
    return processor.process_batch(RecordBatch(events, indices), times)


def _count_records_before(records: Sequence[Record], offset: int) -> int:
    return bisect.bisect_left(records, offset, key=attrgetter("offset"))
