"""The write-ahead log of every input of a partition's detector other than its records.

A partition is recovered by restoring a snapshot and replaying records. Labels, settings changes
and idle timeouts are not in the input topic, so each is logged as an entry at an input offset, and
is replayed at the same offset.

Entries are stored in the state topic in segments, each of which names its predecessor. The group's
commit metadata names the last segment. The broker rejects commits from an expelled worker, so a
segment that such a worker writes is never part of the log.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from streamiforest.feedback.labels import Label
from streamiforest.settings import DECISION_SETTINGS

UPDATABLE_SETTINGS = (*DECISION_SETTINGS, "time_format")


class _Entry(msgspec.Struct, tag=True):
    offset: int
    """The entry is applied after all records before this offset, and before all others."""


class LearnLabels(_Entry):
    labels: list[Label]
    label_offsets: dict[str, int]
    """The next offset to read in each partition of the labels topic."""


class UpdateSettings(_Entry):
    settings: dict[str, Any]


class SetRecordTime(_Entry):
    record_time: bool


class SetBudgetShare(_Entry):
    budget_share: float


class CloseIntervals(_Entry):
    watermark: float
    """Event time in epoch seconds."""
    idle_seconds: float


type ControlEntry = LearnLabels | UpdateSettings | SetRecordTime | SetBudgetShare | CloseIntervals


class Segment(msgspec.Struct):
    previous_id: str | None
    first_index: int
    """The number of entries logged before this segment."""
    entries: list[ControlEntry]


class Progress(msgspec.Struct, omit_defaults=True):
    """What a partition's processor has consumed. It is saved with each snapshot."""

    epoch: str
    """Random, and replaced whenever recovery is not exact."""
    record_count: int = 0
    entry_count: int = 0
    label_offsets: dict[str, int] = {}
    idle_seconds: float = 0.0
    """The idle time at the last `CloseIntervals`, if no event has followed it."""
    is_from_format_1: bool = False
    unsent_severities: dict[int, float] = {}
    """By incident number, the pages that a backtest or a warm-up raised, and no one was sent."""


class CommitMetadata(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the group's commit covers. Kafka stores it with the offset, as JSON."""

    epoch: str
    record_count: int
    """Records delivered in this epoch. A replay that counts fewer has lost some."""
    entry_count: int = 0
    """Entries whose results have been delivered."""
    logged_count: int = 0
    segment_id: str | None = None
    sealed_offset: int = 0
    """No entry may be added before this offset: results up to it may already have been sent."""


def parse_commit_metadata(text: str) -> CommitMetadata | None:
    """Return None for a commit by another program, such as an offset reset."""
    try:
        return msgspec.json.decode(text, type=CommitMetadata)
    except msgspec.DecodeError:
        return None


def collect_entries(
    segments: Mapping[str, bytes], metadata: CommitMetadata, first_index: int
) -> list[ControlEntry] | None:
    """Return the logged entries from `first_index` on, or None if a segment is missing."""
    chain: list[list[ControlEntry]] = []
    segment_id, stop_index = metadata.segment_id, metadata.logged_count
    while stop_index > first_index:
        try:
            segment = msgspec.msgpack.decode(segments.get(segment_id or "", b""), type=Segment)
        except msgspec.DecodeError:
            return None
        chain.append(segment.entries[max(first_index - segment.first_index, 0) :])
        segment_id, stop_index = segment.previous_id, segment.first_index
    return [entry for entries in reversed(chain) for entry in entries]
