"""The mapping from feature names to the columns of an ensemble."""

import re
from collections.abc import Hashable
from typing import Any

import msgspec

from streamiforest.errors import EventError, SnapshotError
from streamiforest.forest.ensemble import Ensemble
from streamiforest.serialization.container import check_invariant

MAX_FEATURE_COUNT = 10_000

# After the first event, a feature gets a column only at this many occurrences, and empty columns
# are reused. So keys that never recur take bounded time and memory.
_MIN_OCCURRENCE_COUNT = 8
_RECLAIM_INTERVAL_EVENTS = 1024


class ColumnAllocatorState(msgspec.Struct):
    """The attributes of `ColumnAllocator`. Mappings are pairs, since a name may be a tuple."""

    column_indices: list[tuple[Any, int]]
    occurrence_counts: list[tuple[Any, int]]
    last_reclaim_count: int


class ColumnAllocator:
    """Assigns columns to features, independently of the order of an event's keys."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.column_indices: dict[Hashable, int] = {}
        """Each feature's column, in order of first occurrence."""
        self._ensemble = ensemble
        self._occurrence_counts: dict[Hashable, int] = {}
        self._free_indices: list[int] = []
        self._last_reclaim_count = 0

    def count_unknown_features(self, names: list[Hashable]) -> list[Hashable]:
        """Count one occurrence of features with no column. Return those that now qualify."""
        if not self._ensemble.column_count:
            return names
        counts = self._occurrence_counts
        if len(counts) > 2 * MAX_FEATURE_COUNT:
            counts.clear()
        for name in names:
            counts[name] = counts.get(name, 0) + 1
        return [name for name in names if counts[name] >= _MIN_OCCURRENCE_COUNT]

    def allocate_columns(self, names: list[Hashable]) -> None:
        """Assign a column to each of `names`, up to MAX_FEATURE_COUNT in all."""
        if len(names) > len(self._free_indices):
            self._reclaim_empty_columns()
        available_count = MAX_FEATURE_COUNT - len(self.column_indices)
        sorted_names = sorted(names, key=_compute_natural_sort_key)[:available_count]
        if (added_count := len(sorted_names) - len(self._free_indices)) > 0:
            column_count = self._ensemble.column_count
            self._free_indices += range(column_count, column_count + added_count)
            self._ensemble.add_columns(added_count)
        assigned = dict(zip(sorted_names, self._free_indices, strict=False))
        del self._free_indices[: len(assigned)]
        for name in names:
            if name in assigned:
                self.column_indices[name] = assigned[name]
            self._occurrence_counts.pop(name, None)

    def infer_array_features(self, column_count: int) -> list[Hashable]:
        """Return the feature names for an array with `column_count` unnamed columns."""
        if all(type(name) is int and 0 <= name < column_count for name in self.column_indices):
            return list(range(column_count))
        if column_count != len(self.column_indices):
            raise EventError(
                f"`X` has {column_count} columns, but the forest has learned "
                f"{len(self.column_indices)} features; pass a data frame to match them by name"
            )
        is_numbered = set(self.column_indices) == set(range(column_count))
        return list(range(column_count) if is_numbered else self.column_indices)

    def export_state(self) -> ColumnAllocatorState:
        """Return a copy of the mappings."""
        return ColumnAllocatorState(
            list(self.column_indices.items()),
            list(self._occurrence_counts.items()),
            self._last_reclaim_count,
        )

    def restore_state(self, state: ColumnAllocatorState) -> None:
        """Continue from the result of `export_state`. Invalid state raises SnapshotError."""
        self.column_indices = {_restore_name(name): index for name, index in state.column_indices}
        self._occurrence_counts = {_restore_name(name): n for name, n in state.occurrence_counts}
        column_count, name_count = self._ensemble.column_count, len(self.column_indices)
        self._free_indices = sorted(set(range(column_count)) - set(self.column_indices.values()))
        self._last_reclaim_count = state.last_reclaim_count
        check_invariant(
            name_count + len(self._free_indices) == column_count
            and name_count <= MAX_FEATURE_COUNT,
            f"column_indices does not map {name_count} names to distinct columns of {column_count}",
        )

    def check_serializable(self) -> None:
        """Raise SnapshotError for a name that a snapshot would not restore unchanged."""
        for name in (*self.column_indices, *self._occurrence_counts):
            if not _is_serializable(name):
                raise SnapshotError(
                    f"cannot save the feature name {name!r}; expected a string, number or tuple"
                )

    def _reclaim_empty_columns(self) -> None:
        if self._ensemble.learned_count - self._last_reclaim_count < _RECLAIM_INTERVAL_EVENTS:
            return
        self._last_reclaim_count = self._ensemble.learned_count
        reclaimed = set(self._ensemble.find_empty_columns()) - set(self._free_indices)
        for index in reclaimed:
            self._ensemble.reset_column(index)
        self.column_indices = {
            name: index for name, index in self.column_indices.items() if index not in reclaimed
        }
        self._free_indices = sorted(reclaimed.union(self._free_indices))


def check_feature_count(count: int) -> None:
    """Raise EventError for an event or table with too many features."""
    if count > MAX_FEATURE_COUNT:
        raise EventError(f"{count:,} features exceed the limit of {MAX_FEATURE_COUNT:,}")


def _compute_natural_sort_key(name: Hashable) -> tuple[list[str], str]:
    """Sort x2 before x10, so that numbered features match the order of an array's columns."""
    parts = re.split(r"(\d+)", str(name))
    parts[1::2] = [digits.zfill(24) for digits in parts[1::2]]
    return parts, repr(name)


def _is_serializable(name: object) -> bool:
    if isinstance(name, tuple):
        return all(map(_is_serializable, name))
    if type(name) is int:
        return -(2**63) <= name < 2**64
    return name is None or type(name) in (str, bytes, float, bool)


def _restore_name(name: Any) -> Hashable:
    """MessagePack decodes tuples as lists."""
    if isinstance(name, list):
        return tuple(map(_restore_name, name))
    check_invariant(isinstance(name, Hashable), f"the feature name {name!r} is not hashable")
    return name  # type: ignore[no-any-return]
