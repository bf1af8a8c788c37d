"""Decides which control entries a partition gets, and at which offsets."""

import time
from collections.abc import Sequence
from operator import attrgetter

from streamiforest.kafka.clients.protocols import Record
from streamiforest.kafka.config import WorkerConfig
from streamiforest.kafka.control_log import (
    UPDATABLE_SETTINGS,
    CloseIntervals,
    ControlEntry,
    SetBudgetShare,
    SetRecordTime,
    UpdateSettings,
)
from streamiforest.kafka.labels import LabelCursor, LabelReader
from streamiforest.kafka.partition_state import PartitionState
from streamiforest.runtime.processor import StreamProcessor

_BUDGET_SHARE_TOLERANCE = 0.1


class ControlScheduler:
    """Creates the new control entries of one partition, after those that are already logged."""

    def __init__(
        self, config: WorkerConfig, state: PartitionState, label_reader: LabelReader | None
    ) -> None:
        self._config = config
        self._state = state
        self._label_reader = label_reader
        self._label_cursor: LabelCursor | None = None
        # A predecessor may have sent a poll's results without a commit. Its share is kept for
        # that many records, so that their repeats have the same verdicts.
        self._share_delay_count = config.max_poll_records if state.is_restored else 0

    @property
    def has_label_backlog(self) -> bool:
        cursor = self._label_cursor
        return self._label_reader is not None and (cursor is None or cursor.has_backlog)

    def schedule_entries(
        self, records: Sequence[Record], budget_share: float, is_caught_up: bool
    ) -> list[ControlEntry]:
        """Return the entries to apply along with `records`, in order.

        `is_caught_up` means that the broker has just confirmed that no records are left.
        """
        state, processor = self._state, self._state.processor
        if processor is None or state.pending_entries:
            return []
        entries = self._schedule_settings(processor, records)
        share_change = abs(budget_share / processor.detector.budget_share - 1)
        if share_change > _BUDGET_SHARE_TOLERANCE and (
            is_caught_up or self._share_delay_count <= 0
        ):
            entries.append(SetBudgetShare(state.position, budget_share))
        self._share_delay_count -= len(records)
        if self._label_reader:
            offsets = state.progress.label_offsets
            self._label_cursor = self._label_cursor or LabelCursor(self._label_reader, offsets)
            if is_caught_up:
                entries.append(self._label_cursor.schedule_labels(state.position))
            else:
                entries += self._label_cursor.schedule_before_records(records)
        if is_caught_up and self._config.interval:
            idle_seconds = time.monotonic() - state.idle_start_time
            if (watermark := processor.get_idle_watermark(idle_seconds)) is not None:
                entries.append(CloseIntervals(state.position, watermark, idle_seconds))
        return sorted(entries, key=attrgetter("offset"))

    def _schedule_settings(
        self, processor: StreamProcessor, records: Sequence[Record]
    ) -> list[ControlEntry]:
        state, config = self._state, self._config
        entries: list[ControlEntry] = []
        offset = state.position
        if state.record_time != config.record_time:
            if not records:
                return []
            entries.append(SetRecordTime(offset, config.record_time))
            if config.record_time:  # A rate per unit of time needs an earlier event with a time.
                offset = records[0].offset + 1
        settings = {name: getattr(config.template.settings, name) for name in UPDATABLE_SETTINGS}
        if any(value != getattr(processor.settings, name) for name, value in settings.items()):
            entries.append(UpdateSettings(offset, settings))
        return entries
