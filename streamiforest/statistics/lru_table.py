"""An array-backed hash table with least-recently-used eviction, usable from kernels."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray, IntArray, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.serialization.array_codec import restore_array
from streamiforest.serialization.container import check_invariant
from streamiforest.statistics.record_arrays import remap_state

BYTES_PER_KEY = 272
"""The default budget. A table with more state per key holds fewer than `max_keys` keys."""

SLOT_DTYPE = np.dtype(
    [
        ("key", "f8"),  # a hash of at most 53 bits
        ("older", "i4"),  # neighbours in the circular recency list
        ("newer", "i4"),
        ("next_in_bucket", "i4"),  # 0 ends the chain
        ("bucket_head", "i4"),  # first slot of the bucket with this slot's index
    ]
)
_LIST_HEAD = _SCRATCH_SLOT = 0
_TEMPLATE_SLOT = 1  # holds the values that a new key starts with
_FIRST_KEY_SLOT = 2
_MIN_KEY_LIMIT = 1024


class ColumnGroup(NamedTuple):
    """The columns of one of a table's arrays."""

    keys: Sequence[Hashable]
    initial_value: np.ndarray
    """A 0-dimensional array that gives the dtype, and each column's value for a new key."""


class LruHashTableState(msgspec.Struct):
    """Least recently used key first. Links are rebuilt on load, so none can be invalid."""

    keys: np.ndarray
    arrays: dict[str, np.ndarray]


class LruHashTable:
    """Maps hashes to slots, with named arrays of per-key state.

    A kernel calls `find_slot`, and then `copy_slot` on each array.

    Attributes
    ----------
    slots : ndarray of SLOT_DTYPE, shape (slot_count,)
    key_count : ndarray of int64, shape (1,)
    arrays : dict of str to ndarray of shape (slot_count, column_count)
        `reserve_slots` and `apply_columns` replace these arrays and `slots`.
    """

    def __init__(self, max_keys: int, bytes_per_key: int = BYTES_PER_KEY) -> None:
        self._max_bytes = max_keys * bytes_per_key
        self.slots = np.zeros(_FIRST_KEY_SLOT + 1, SLOT_DTYPE)
        self.key_count = np.zeros(1, np.int64)
        self.arrays: dict[str, np.ndarray] = {}
        self._max_keys = self._key_limit = max_keys
        self._groups: Mapping[str, ColumnGroup] = {}

    def apply_columns(self, **groups: ColumnGroup) -> None:
        """Define the arrays. Columns whose keys remain keep their values."""
        slot_bytes = sum(len(keys) * value.itemsize for keys, value in groups.values())
        key_limit = self._max_bytes // (slot_bytes + SLOT_DTYPE.itemsize)
        self._key_limit = min(self._max_keys, max(key_limit, _MIN_KEY_LIMIT), 2**31 - 3)
        if len(self.slots) - _FIRST_KEY_SLOT > self._key_limit:
            state, retained = self.export_state(), slice(-self._key_limit, None)
            arrays = {name: array[retained] for name, array in state.arrays.items()}
            self.restore_state(LruHashTableState(state.keys[retained], arrays))
        used = slice(_FIRST_KEY_SLOT + self.key_count.item())
        for name, (keys, initial_value) in groups.items():
            old_group = self._groups.get(name)
            if old_group is None or old_group.keys != keys:
                array = np.zeros((len(self.slots), len(keys)), initial_value.dtype)
                array[used] = initial_value
                if old_group is not None:
                    remap_state(self.arrays[name][used], old_group.keys, array[used], keys, axis=1)
                self.arrays[name] = array
        self._groups = groups

    def reserve_slots(self, lookup_count: int) -> None:
        """Reserve capacity for `lookup_count` new keys, so that none is evicted below the limit."""
        required_count = self.key_count.item() + lookup_count
        capacity = len(self.slots) - _FIRST_KEY_SLOT
        if capacity < min(required_count, self._key_limit):
            # Untouched pages cost nothing, so large steps are cheap. The last step is the largest,
            # so that the old and new arrays fit the budget together.
            capacity = 4 * required_count
            capacity = capacity if 2 * capacity < self._key_limit else self._key_limit
            self._resize_arrays(capacity)
            _rebuild_buckets(self.slots, self.key_count.item())

    def get_used_slots(self) -> slice:
        """Return the slots that hold keys. Their order changes when the state is restored."""
        return slice(_FIRST_KEY_SLOT, _FIRST_KEY_SLOT + self.key_count.item())

    def export_state(self) -> LruHashTableState:
        """Return a copy of the keys and their values."""
        order = np.empty(self.key_count.item(), np.int64)
        if len(order):
            _list_slots_by_recency(self.slots, order)
        arrays = {name: array[order] for name, array in self.arrays.items()}
        return LruHashTableState(self.slots["key"][order], arrays)

    def restore_state(self, state: LruHashTableState) -> None:
        """Continue from `export_state`, with the same columns."""
        count = state.keys.size
        check_invariant(count <= self._key_limit, f"a table has {count} keys, past its limit")
        check_invariant(state.arrays.keys() == self.arrays.keys(), f"arrays {[*state.arrays]}")
        self.key_count[0] = 0
        self._resize_arrays(max(count, 1))
        used = slice(_FIRST_KEY_SLOT, _FIRST_KEY_SLOT + count)
        restore_array("table keys", self.slots["key"][used], state.keys)
        check_invariant((np.abs(state.keys) <= 2**53).all(), "a table key is not a 53-bit hash")
        for name, array in self.arrays.items():
            restore_array(name, array[used], state.arrays[name])
        order = np.r_[_LIST_HEAD, used]
        self.slots["older"][order], self.slots["newer"][order] = (
            np.roll(order, 1),
            np.roll(order, -1),
        )
        self.key_count[0] = count
        if count:
            _rebuild_buckets(self.slots, count)

    def _resize_arrays(self, capacity: int) -> None:
        used = slice(_FIRST_KEY_SLOT + self.key_count.item())

        def resize_array(array: np.ndarray) -> np.ndarray:
            resized = np.zeros((_FIRST_KEY_SLOT + capacity, *array.shape[1:]), array.dtype)
            resized[used] = array[used]
            return resized

        self.slots = resize_array(self.slots)
        self.slots["bucket_head"][used] = 0
        self.arrays = {name: resize_array(array) for name, array in self.arrays.items()}


@compile_without_refcounts
def find_slot(slots: RecordArray, key_count: IntArray, key: float, learn: bool) -> tuple[int, int]:
    """Look up `key`, inserting it if it is absent, and mark it as most recently used.

    If `learn` is False, the table is not changed, and the caller gets a scratch slot.

    Returns
    -------
    slot : int
        The slot that the caller may modify.
    source_slot : int
        Where that slot's current values are. Pass both to `copy_slot`.
    """
    bucket = slots[int(key) % len(slots)]
    slot = int(bucket["bucket_head"])
    while slot and slots[slot]["key"] != key:
        slot = int(slots[slot]["next_in_bucket"])
    is_new = slot == 0
    source_slot = _TEMPLATE_SLOT if is_new else slot
    if not learn:
        return _SCRATCH_SLOT, source_slot
    head = slots[_LIST_HEAD]
    if is_new and _FIRST_KEY_SLOT + key_count[0] < len(slots):
        slot = _FIRST_KEY_SLOT + key_count[0]
        key_count[0] += 1
    else:
        if is_new:
            slot = int(head["newer"])
            _remove_from_bucket(slots, slot)
        slots[slots[slot]["older"]]["newer"] = slots[slot]["newer"]
        slots[slots[slot]["newer"]]["older"] = slots[slot]["older"]
    entry = slots[slot]
    entry["older"], entry["newer"] = head["older"], _LIST_HEAD
    slots[head["older"]]["newer"] = slot
    head["older"] = slot
    if is_new:
        entry["key"], entry["next_in_bucket"] = key, bucket["bucket_head"]
        bucket["bucket_head"] = slot
    return slot, source_slot


@compile_without_refcounts
def copy_slot(array: FloatArray | RecordArray, slot: int, source_slot: int) -> None:
    """Fill `array[slot]` from the source slot that `find_slot` returned."""
    if slot != source_slot:
        for column in range(array.shape[1]):
            array[slot, column] = array[source_slot, column]


@compile_without_refcounts
def _remove_from_bucket(slots: RecordArray, slot: int) -> None:
    bucket = slots[int(slots[slot]["key"]) % len(slots)]
    previous = int(bucket["bucket_head"])
    if previous == slot:
        bucket["bucket_head"] = slots[slot]["next_in_bucket"]
        return
    while slots[previous]["next_in_bucket"] != slot:
        previous = int(slots[previous]["next_in_bucket"])
    slots[previous]["next_in_bucket"] = slots[slot]["next_in_bucket"]


@compile_without_refcounts
def _rebuild_buckets(slots: RecordArray, key_count: int) -> None:
    for slot in range(_FIRST_KEY_SLOT, _FIRST_KEY_SLOT + key_count):
        bucket = slots[int(slots[slot]["key"]) % len(slots)]
        slots[slot]["next_in_bucket"] = bucket["bucket_head"]
        bucket["bucket_head"] = slot


@compile_without_refcounts
def _list_slots_by_recency(slots: RecordArray, order: IntArray) -> None:
    slot = _LIST_HEAD
    for index in range(len(order)):
        slot = int(slots[slot]["newer"])
        order[index] = slot
