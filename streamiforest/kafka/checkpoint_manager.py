"""Restores a partition's state when it is assigned, and saves it periodically."""

import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from streamiforest.errors import SnapshotError
from streamiforest.kafka.clients.protocols import Commit, Partition
from streamiforest.kafka.config import WorkerConfig
from streamiforest.kafka.control_log import (
    UPDATABLE_SETTINGS,
    CommitMetadata,
    Progress,
    Segment,
    collect_entries,
    parse_commit_metadata,
)
from streamiforest.kafka.metrics import WorkerMetrics
from streamiforest.kafka.partition_state import PartitionState
from streamiforest.kafka.state_store import Snapshot, StateStore
from streamiforest.kafka.topics import Topic
from streamiforest.runtime.processor import StreamProcessor
from streamiforest.settings import Settings, parse_duration

logger = logging.getLogger("streamiforest.kafka")

WARMUP_RECORDS = 100_000
MAX_WARMUP_RECORDS = 1_000_000
MAX_REPLAY_RECORDS = 250_000
# Compaction can remove the records that a replay needs, so those are kept few.
COMPACTED_SNAPSHOT_SECONDS = 5.0
COMPACTED_REPLAY_SHARE = 0.1
MAX_SAVE_TIME_SHARE = 0.1


@dataclass
class _SavedState:
    """The last snapshot of a partition."""

    record_count: int
    entry_count: int
    is_exact: bool = True
    """False once recovery has found input missing, until a snapshot of a new epoch is saved."""
    save_time: float = field(default_factory=time.monotonic)
    save_seconds: float = 0.0


class CheckpointManager:
    """Owns the snapshots and the control log of the assigned partitions."""

    def __init__(
        self,
        config: WorkerConfig,
        topics: Mapping[str, Topic],
        store: StateStore,
        metrics: WorkerMetrics,
    ) -> None:
        self._config = config
        self._topics = topics
        self._store = store
        self._metrics = metrics
        self._saved: dict[Partition, _SavedState] = {}

    def restore_partition(
        self, partition: Partition, commit: Commit, retained: range, budget_share: float
    ) -> PartitionState:
        """Return a state that must replay the input up to `commit`, and then `finish_recovery`.

        Parameters
        ----------
        retained : range
            The offsets that the partition still holds.
        budget_share : float
            The share for a new detector.
        """
        start = max(commit.offset, retained.start)
        metadata = parse_commit_metadata(commit.metadata)
        snapshots, segments = self._store.read_state(partition)
        snapshot = _select_snapshot(snapshots, start, metadata)
        processor, cause, detail = None, "no_snapshot", "no snapshot is that old"
        if snapshot:
            try:
                processor = StreamProcessor.restore_state(snapshot.data)
            except SnapshotError as error:
                cause, detail = "damaged", str(error)
        if snapshot and processor and (changes := self._find_model_changes(snapshot, processor)):
            processor, cause, detail = None, "settings", f"these changed: {', '.join(changes)}"
        if not (snapshot and processor):
            # A trained template has probably learned the topic's recent records already.
            is_warm = self._config.is_template_trained and (not snapshots or cause == "settings")
            delivered = range(start if is_warm else retained.start, start)
            state = self._create_state(partition, delivered, budget_share)
            if snapshot or (commit.offset != retained.start and not is_warm):
                warmup = f"warming up on the {start - state.position} offsets before it"
                self._report_cold_start(state, cause, f"{detail}; {warmup}")
            return state

        progress, position = snapshot.progress, max(snapshot.offset, retained.start)
        state = PartitionState(self._config, partition, processor, progress, range(position, start))
        state.is_restored, state.record_time = True, snapshot.record_time
        saved = self._saved[partition] = _SavedState(progress.record_count, progress.entry_count)
        logger.info(
            "%s: restored at offset %d, %d to replay", partition, position, start - position
        )
        if metadata and metadata.epoch == progress.epoch:
            state.metadata = metadata
            entries = collect_entries(segments, metadata, progress.entry_count)
            delivered_count = metadata.entry_count - progress.entry_count
            if entries is None:
                saved.is_exact = False
                self._report_cold_start(state, "damaged", "a part of the control log is missing")
            else:
                state.replay_entries = deque(entries[:delivered_count])
                state.pending_entries = deque(entries[delivered_count:])
        if snapshot.offset < retained.start:
            saved.is_exact = False
            offsets = f"offsets {snapshot.offset} to {retained.start - 1}"
            self._report_cold_start(state, "retention", f"retention has removed {offsets}")
        return state

    def finish_recovery(self, state: PartitionState) -> None:
        """Verify the replay. If input was missing, start a new epoch from the present state."""
        saved, progress = self._saved[state.partition], state.progress
        expected_count = state.metadata.record_count if state.metadata else progress.record_count
        if saved.is_exact and progress.record_count < expected_count:
            saved.is_exact = False
            counts = (expected_count - progress.record_count, expected_count - saved.record_count)
            detail = "compaction has removed {:,} of the {:,} records to replay".format(*counts)
            self._report_cold_start(state, "compaction", detail)
        # Another count means that the offset was moved by a tool that kept the metadata.
        if not saved.is_exact or progress.record_count != expected_count:
            progress.epoch, state.metadata, saved.is_exact = _create_epoch(), None, True
            state.pending_entries.clear()
            self.save_snapshot(state)
        if state.processor and not state.is_restored:
            severities = _get_paged_severities(state.processor)
            if severities != progress.unsent_severities:
                progress.unsent_severities = severities
                self.save_snapshot(state)
        if state.metadata is None:
            counts = (progress.record_count, progress.entry_count)
            state.metadata = CommitMetadata(progress.epoch, *counts, progress.entry_count)
        state.is_recovering = False
        state.idle_start_time = time.monotonic() - progress.idle_seconds

    def log_entries(self, state: PartitionState) -> None:
        """Log `unlogged_entries`, and seal the log at `position`. A commit makes both valid."""
        if state.metadata and (entries := state.unlogged_entries):
            first_index = state.metadata.logged_count
            segment = Segment(state.metadata.segment_id, first_index, entries)
            segment_id = self._store.write_segment(state.partition, segment)
            state.update_metadata(segment_id=segment_id, logged_count=first_index + len(entries))
            state.unlogged_entries = []
        state.update_metadata(sealed_offset=max(state.sealed_offset, state.position))

    def save_snapshot(
        self, state: PartitionState, should_cancel: Callable[[], bool] = lambda: False
    ) -> None:
        assert state.processor
        assert state.position <= state.committed_offset, "a snapshot must not pass the commit"
        start_time, progress = time.monotonic(), state.progress
        data = state.processor.export_state()
        snapshot = Snapshot(state.position, state.record_time, progress, data)
        if self._store.write_snapshot(state.partition, snapshot, should_cancel):
            saved = _SavedState(progress.record_count, progress.entry_count)
            saved.save_seconds = saved.save_time - start_time
            self._saved[state.partition] = saved
            self._metrics.snapshot_bytes.labels(*state.partition).set(len(data))

    def list_unsaved(self, states: Iterable[PartitionState]) -> list[PartitionState]:
        """Return the states that have changed and can be saved, the longest unsaved first."""
        unsaved = [
            state
            for state in states
            if (saved := self._saved.get(state.partition))
            and saved.is_exact
            # A snapshot deletes the control log, so all of it must have been applied.
            and not (state.replay_entries or state.pending_entries)
            and (state.progress.record_count, state.progress.entry_count)
            != (saved.record_count, saved.entry_count)
        ]
        return sorted(unsaved, key=lambda state: self._saved[state.partition].save_time)

    def find_due_state(self, states: Sequence[PartitionState]) -> PartitionState | None:
        """Return the state to save now, if any is due."""
        saved_states = [self._saved[state.partition] for state in states if state.processor]
        min_seconds = sum(saved.save_seconds for saved in saved_states) / MAX_SAVE_TIME_SHARE
        for state in self.list_unsaved(states):
            saved = self._saved[state.partition]
            max_seconds, max_count = self._config.snapshot_interval, float(MAX_REPLAY_RECORDS)
            if self._topics[state.partition.topic].is_compacted:
                max_seconds = min(max_seconds, COMPACTED_SNAPSHOT_SECONDS)
                max_count = min(max_count, COMPACTED_REPLAY_SHARE * saved.record_count)
            age_seconds = time.monotonic() - saved.save_time
            unsaved_count = state.progress.record_count - saved.record_count
            is_due = age_seconds >= max_seconds or unsaved_count > max_count
            if is_due and (age_seconds >= min_seconds or max_count == 0):
                return state
        return None

    def _create_state(
        self, partition: Partition, delivered: range, budget_share: float
    ) -> PartitionState:
        """Copy the template, to be warmed up on the last of the `delivered` offsets."""
        window = self._config.template.settings.window
        is_counted = isinstance(window, int) and not self._config.interval
        warmup_count = max(WARMUP_RECORDS, 2 * int(window)) if is_counted else math.inf
        position = max(delivered.start, delivered.stop - min(warmup_count, MAX_WARMUP_RECORDS))
        processor = self._config.create_processor()
        processor.detector.budget_share = budget_share
        offsets = range(int(position), delivered.stop)
        progress = Progress(_create_epoch(), unsent_severities=_get_paged_severities(processor))
        state = PartitionState(self._config, partition, processor, progress, offsets)
        # Saved before anything is sent, so that a successor starts from the same state.
        self.save_snapshot(state)
        return state

    def _find_model_changes(self, snapshot: Snapshot, processor: StreamProcessor) -> list[str]:
        """Return the backticked names of the model settings that differ from the snapshot's."""
        stored, current = processor.settings, self._config.template.settings
        names = [name for name in Settings.__struct_fields__ if name not in UPDATABLE_SETTINGS]
        pairs: dict[str, Any] = {
            name: (getattr(stored, name), getattr(current, name)) for name in names
        }
        for name in ("fields", "ignore"):  # Their order has no effect.
            pairs[name] = tuple(map(set, pairs[name]))
        label_fields = {processor.label_field, self._config.label_field}  # Added by a backtest.
        pairs["ignore"] = tuple(ignored - label_fields for ignored in pairs["ignore"])
        if snapshot.progress.is_from_format_1:  # Its default was False, where it now is None.
            pairs["series"] = bool(stored.series), bool(current.series)
        old, new = processor.interval, self._config.interval
        pairs["interval"] = old and parse_duration(old), new and parse_duration(new)
        return [f"`{name}`" for name, (before, after) in pairs.items() if before != after]

    def _report_cold_start(self, state: PartitionState, cause: str, detail: str) -> None:
        self._metrics.cold_starts.labels(cause).inc()
        offset = state.committed_offset
        logger.warning("%s: cold start at offset %d, as %s", state.partition, offset, detail)


def _select_snapshot(
    snapshots: list[Snapshot], max_offset: int, metadata: CommitMetadata | None
) -> Snapshot | None:
    """Select the most advanced snapshot of the commit's epoch, or else the last one written."""
    usable = [snapshot for snapshot in snapshots if snapshot.offset <= max_offset]
    current = [s for s in usable if metadata and s.progress.epoch == metadata.epoch]
    if current:
        return max(current, key=lambda snapshot: (snapshot.offset, snapshot.progress.entry_count))
    return usable[-1] if usable else None


def _get_paged_severities(processor: StreamProcessor) -> dict[int, float]:
    """Return the peak severity of each open incident that has paged, by number."""
    incidents = processor.detector.open_incidents
    return {each.number: each.peak_severity for each in incidents if each.peak_severity}


def _create_epoch() -> str:
    return uuid.uuid4().hex[-12:]
