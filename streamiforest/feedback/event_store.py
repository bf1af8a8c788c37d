"""A bounded map from event id to the event's features as they were when it was scored."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from streamiforest.array_types import IntArray, RecordArray
from streamiforest.compiler.binding import BoundKernel
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.schema.feature_layout import FeatureKey
from streamiforest.serialization.array_codec import restore_array
from streamiforest.serialization.container import check_invariant
from streamiforest.statistics.record_arrays import remap_state

MAX_EVENT_COUNT = 1_000_000
MAX_BYTES = 256_000_000
MIN_EVENT_COUNT = 4096
NO_LABEL = -1
NO_SLOT = -1

EVENT_DTYPE = np.dtype(
    [
        ("id_hash", "f8"),  # NaN if the event has no id
        ("event_index", "i8"),  # position in the stream
        ("time", "f8"),  # seconds on the label clock
        ("event_time", "f8"),  # its own, in epoch seconds, for reasons; NaN without times
        ("label_delay", "f4"),  # events between this one and its label
        ("score", "f4"),  # before labels
        ("model_log_odds", "f4"),  # from the current trees, for recent events
        ("label", "i1"),  # 1, 0 or NO_LABEL
        ("is_retained", "?"),  # evicted last: it was anomalous, or was labelled so
    ]
)
# The chains of a hash table whose buckets are numbered like the slots.
LINK_DTYPE = np.dtype([("bucket_head", "i4"), ("next_in_bucket", "i4")])
COUNTERS_DTYPE = np.dtype([("used_count", "i8"), ("cursor", "i8"), ("retained_count", "i8")])


class EventStoreState(msgspec.Struct):
    cursor: int
    events: np.ndarray
    entity_hashes: np.ndarray
    features: np.ndarray


class EventStore:
    """A ring of recent events with second-chance eviction.

    The cursor skips retained events while they fill under a quarter of the ring, so alerts can be
    labelled long after other events have expired.

    Attributes
    ----------
    events : ndarray of EVENT_DTYPE, shape (slot_count,)
    entity_hashes : ndarray of float64, shape (slot_count, entity_field_count)
    features : ndarray of float32, shape (slot_count, feature_count)
    links, counters : ndarray
        The id index and the ring's position, for `allocate_slot`.
    """

    def __init__(self, entity_field_count: int) -> None:
        self.events = np.zeros(0, EVENT_DTYPE)
        self.entity_hashes = np.zeros((0, entity_field_count))
        self.features = np.zeros((0, 0), np.float32)
        self.counters = np.zeros(1, COUNTERS_DTYPE)
        self._keys: Sequence[FeatureKey] = []

    @property
    def used_count(self) -> int:
        """The number of stored events. They occupy the first slots."""
        return int(self.counters["used_count"][0])

    @property
    def bytes_per_event(self) -> int:
        """The memory that one stored event takes."""
        fixed_bytes = EVENT_DTYPE.itemsize + LINK_DTYPE.itemsize
        return fixed_bytes + 8 * self.entity_hashes.shape[1] + 4 * len(self._keys)

    def apply_keys(self, keys: Sequence[FeatureKey]) -> None:
        """Define the feature columns. Stored events have NaN in the new ones."""
        previous_keys, self._keys = self._keys, keys
        self._limit = min(MAX_EVENT_COUNT, max(MAX_BYTES // self.bytes_per_event, MIN_EVENT_COUNT))
        order = np.argsort(self.events["event_index"][: self.used_count])[-self._limit :]
        features = np.full((len(order), len(keys)), np.nan, np.float32)
        remap_state(self.features[order], previous_keys, features, keys, axis=1)
        state = EventStoreState(len(order), self.events[order], self.entity_hashes[order], features)
        self._load_events(state, len(order))

    def reserve_slots(self, row_count: int) -> None:
        """Make room for `row_count` more events, so that none is evicted below the limit."""
        self._free_count -= row_count
        if self._free_count < 0:
            self._load_events(self.export_state(), 4 * (self.used_count + row_count))
            self._free_count -= row_count

    def find_slot(self, id_hash: float) -> int:
        """Return the slot of the latest event with `id_hash`, or NO_SLOT."""
        return _find_slot.call(self.events, self.links, id_hash)

    def list_recent_slots(self, event_count: int, max_count: int) -> IntArray:
        """Return the slots of up to `max_count` of the last of `event_count` events."""
        count = min(max_count, self.used_count)
        cursor = self.counters["cursor"][0]
        slots: IntArray = np.arange(cursor - count, cursor) % max(self.used_count, 1)
        return slots[self.events["event_index"][slots] >= event_count - count]

    def retain_event(self, slot: int) -> None:
        """Evict the event in `slot` later than others."""
        self.counters["retained_count"] += not self.events["is_retained"][slot]
        self.events["is_retained"][slot] = True

    def export_state(self) -> EventStoreState:
        """Return the state. It shares arrays with this store."""
        used, cursor = slice(self.used_count), int(self.counters["cursor"][0])
        return EventStoreState(
            cursor, self.events[used], self.entity_hashes[used], self.features[used]
        )

    def restore_state(self, state: EventStoreState) -> None:
        """Continue from `export_state`, with the same keys."""
        count = state.events.size
        check_invariant(count <= self._limit, f"the label store has {count} events, past its limit")
        check_invariant(
            state.cursor == count or (0 <= state.cursor < count == self._limit),
            f"the label store's cursor is {state.cursor}, with {count} events",
        )
        self._load_events(state, count)

    def _load_events(self, state: EventStoreState, capacity: int) -> None:
        count = state.events.size
        # The last step is the largest, so that the old and new arrays never hold twice the limit.
        capacity = max(capacity, 1) if 2 * capacity < self._limit else self._limit
        self.events = np.zeros(capacity, EVENT_DTYPE)
        self.entity_hashes = np.zeros((capacity, self.entity_hashes.shape[1]))
        self.features = np.zeros((capacity, len(self._keys)), np.float32)
        self.links = np.full(capacity, NO_SLOT, LINK_DTYPE)
        restore_array("stored events", self.events[:count], state.events)
        restore_array("stored entity_hashes", self.entity_hashes[:count], state.entity_hashes)
        restore_array("stored features", self.features[:count], state.features)
        for hashes in (self.events["id_hash"][:count], self.entity_hashes[:count]):
            is_invalid = (hashes < 0) | (hashes > 2**53)
            check_invariant(not is_invalid.any(), "a stored id or entity is not a 53-bit hash")
        self.counters[0] = count, state.cursor, self.events["is_retained"][:count].sum()
        self._free_count = 2**62 if capacity == self._limit else capacity - count
        if count:
            _link_slots(self.events, self.links, count)


@compile_without_refcounts
def allocate_slot(
    events: RecordArray,
    links: RecordArray,
    counter_records: RecordArray,
    id_hash: float,
    is_retained: bool,
) -> int:
    """Return the slot for a new, unlabelled event. If the ring is full, one event is evicted."""
    counters = counter_records[0]
    slot = int(counters["cursor"])
    if counters["used_count"] < len(events):
        counters["used_count"] += 1
    else:
        slot %= len(events)
        while events[slot]["is_retained"] and 4 * counters["retained_count"] < len(events):
            slot = (slot + 1) % len(events)
        counters["retained_count"] -= events[slot]["is_retained"]
        _unlink_slot(events, links, slot)
    counters["cursor"] = slot + 1
    counters["retained_count"] += is_retained
    event = events[slot]
    event["id_hash"], event["label"], event["is_retained"] = id_hash, NO_LABEL, is_retained
    event["label_delay"] = 0
    _link_slot(events, links, slot)
    return slot


@BoundKernel
@compile_without_refcounts
def _find_slot(events: RecordArray, links: RecordArray, id_hash: float) -> int:
    if math.isnan(id_hash):
        return NO_SLOT
    slot = int(links[int(id_hash) % len(links)]["bucket_head"])
    while slot != NO_SLOT and events[slot]["id_hash"] != id_hash:
        slot = int(links[slot]["next_in_bucket"])
    return slot


@compile_without_refcounts
def _link_slots(events: RecordArray, links: RecordArray, count: int) -> None:
    for slot in range(count):
        _link_slot(events, links, slot)


@compile_without_refcounts
def _link_slot(events: RecordArray, links: RecordArray, slot: int) -> None:
    """Index `slot` by its id. An earlier event with the same id loses it."""
    event = events[slot]
    if math.isnan(event["id_hash"]):
        return
    bucket = links[int(event["id_hash"]) % len(links)]
    other = int(bucket["bucket_head"])
    while other != NO_SLOT and events[other]["id_hash"] != event["id_hash"]:
        other = int(links[other]["next_in_bucket"])
    if other != NO_SLOT:
        _unlink_slot(events, links, other)
        events[other]["id_hash"] = np.nan
    links[slot]["next_in_bucket"] = bucket["bucket_head"]
    bucket["bucket_head"] = slot


@compile_without_refcounts
def _unlink_slot(events: RecordArray, links: RecordArray, slot: int) -> None:
    if math.isnan(events[slot]["id_hash"]):
        return
    bucket = links[int(events[slot]["id_hash"]) % len(links)]
    previous = int(bucket["bucket_head"])
    if previous == slot:
        bucket["bucket_head"] = links[slot]["next_in_bucket"]
        return
    while links[previous]["next_in_bucket"] != slot:
        previous = int(links[previous]["next_in_bucket"])
    links[previous]["next_in_bucket"] = links[slot]["next_in_bucket"]
