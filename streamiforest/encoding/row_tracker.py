"""The pass over encoded rows that combines key hashes and tracks each field's activity."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from streamiforest.array_types import FloatArray, IntArray, RecordArray
from streamiforest.compiler.closures import create_closure, get_call_types
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.schema.feature_layout import (
    FIRST_ENTITY_COLUMN,
    KEY_COLUMN,
    FeatureKey,
    RawLayout,
)
from streamiforest.schema.field_statistics import FieldStatistics

_ACTIVITY_DTYPE = np.dtype(
    [
        ("last_seen_at", "i8"),
        ("first_value", "f8"),
        ("recent_absence_count", "f8"),
        ("has_varied", "?"),
    ],
    align=True,
)
_PARAMETERS_DTYPE = np.dtype(
    [
        ("first_field_column", "i8"),
        ("first_unscored_index", "i8"),
        ("by_field_count", "i8"),
        ("scopes_entities_by_key", "?"),
    ],
    align=True,
)
# One absent id marks a malformed event. Many mark a changed producer, and say nothing of the data.
_MAX_RECENT_ABSENCES = 8.0
_ABSENCE_DECAY = 1 - 1 / 1024
_CALL_TYPES = get_call_types(np.zeros((1, 1)), 0, 0, True)


class RowTracker:
    """Completes rows under one layout, and records what they show in `fields`.

    Parameters
    ----------
    layout : RawLayout
    fields : mapping of str to FieldStatistics
        The state is loaded from it, and written back by `store_activity`.
    scopes_entities_by_key : bool
        Whether an entity's hash includes the `by` key.

    Attributes
    ----------
    complete_rows : callable
        `complete_rows(raw_values, row_count, event_count, learn)`; see `_complete_rows`.
    """

    def __init__(
        self, layout: RawLayout, fields: Mapping[str, FieldStatistics], scopes_entities_by_key: bool
    ) -> None:
        settings = layout.settings
        self._fields = [fields[key.field] for key in layout.fields[: len(fields)]]
        self._activity = np.array(
            [
                (
                    field.last_seen_at,
                    field.first_value,
                    field.recent_absence_count,
                    field.has_varied,
                )
                for field in self._fields
            ],
            _ACTIVITY_DTYPE,
        )
        hash_columns = np.array(
            [
                layout.columns[FeatureKey("presence", path)]
                for path in (*settings.by_fields, *settings.entities)
            ],
            np.int64,
        )
        scored_count = len(layout.numbers) + len(layout.categories)
        parameters = np.array(
            [
                (
                    layout.first_field_column,
                    scored_count,
                    len(settings.by_fields),
                    scopes_entities_by_key,
                )
            ],
            _PARAMETERS_DTYPE,
        )
        arguments = parameters, hash_columns, self._activity
        self.complete_rows = create_closure(_complete_rows, arguments, _CALL_TYPES)

    def store_activity(self) -> None:
        """Write the tracked state to the fields' statistics."""
        for field, activity in zip(self._fields, self._activity.tolist(), strict=True):
            last_seen_at, field.first_value, field.recent_absence_count, field.has_varied = activity
            field.last_seen_at = max(field.last_seen_at, last_seen_at)


def combine_key_hashes(value_hashes: Sequence[float]) -> float:
    """Return the hash of the key whose `by` fields have `value_hashes`."""
    key_hash = value_hashes[0] if value_hashes else math.nan
    for value_hash in value_hashes[1:]:
        key_hash = combine_hashes(key_hash, value_hash)
    return key_hash


@compile_without_refcounts
def combine_hashes(first: float, second: float) -> float:
    """Hash an ordered pair of hashes to an integer from 1 to 2**52. NaN only if both are NaN."""
    if math.isnan(first) and math.isnan(second):
        return np.nan
    # A polynomial hash modulo 2**52, in 26-bit halves so that no product overflows.
    first_bits = 0 if math.isnan(first) else int(first)
    second_bits = 0 if math.isnan(second) else int(second)
    low, high = first_bits & 0x3FFFFFF, first_bits >> 26
    product = low * 0x9E3779B1 + ((high * 0x9E3779B1 & 0x3FFFFFF) << 26)
    return ((product + second_bits) & 0xFFFFFFFFFFFFF) + 1.0


@compile_without_refcounts
def _complete_rows(
    parameter_records: RecordArray,
    hash_columns: IntArray,
    activity: RecordArray,
    raw_values: FloatArray,
    row_count: int,
    event_count: int,
    learn: bool,
) -> None:
    """Write the key and entity columns, mask habitual absences, and update `activity`.

    Parameters
    ----------
    parameter_records : ndarray of shape (1,)
    hash_columns : ndarray of shape (by_field_count + entity_count,)
        The columns that hold the hash of each `by` field, and then of each entity field.
    activity : ndarray of shape (field_count,)
        One _ACTIVITY_DTYPE record for each column from `first_field_column`.
    raw_values : ndarray of shape (at least row_count, width)
    event_count : int
        The number of events before the first row.
    """
    parameters = parameter_records[0]
    first_column, by_field_count = parameters["first_field_column"], parameters["by_field_count"]
    for row_index in range(row_count):
        row = raw_values[row_index]
        key_hash = row[hash_columns[0]] if by_field_count else np.nan
        for index in range(1, by_field_count):
            key_hash = combine_hashes(key_hash, row[hash_columns[index]])
        row[KEY_COLUMN] = key_hash
        is_scoped = parameters["scopes_entities_by_key"] and not math.isnan(key_hash)
        for index in range(by_field_count, len(hash_columns)):
            entity_hash = row[hash_columns[index]]
            if is_scoped and not math.isnan(entity_hash):
                entity_hash = combine_hashes(key_hash, entity_hash)
            row[FIRST_ENTITY_COLUMN + index - by_field_count] = entity_hash
        for index in range(len(activity)):
            field, value = activity[index], row[first_column + index]
            is_absent = math.isnan(value)
            if learn and not is_absent:
                field["last_seen_at"] = event_count + row_index + 1
                if not field["has_varied"]:
                    if math.isnan(field["first_value"]):
                        field["first_value"] = value
                    field["has_varied"] = value != field["first_value"]
            if index >= parameters["first_unscored_index"]:
                absence_count = field["recent_absence_count"] * _ABSENCE_DECAY + is_absent
                if learn:  # flushed to zero, since subnormal numbers are slow
                    field["recent_absence_count"] = absence_count if absence_count > 1e-6 else 0.0
                if absence_count > _MAX_RECENT_ABSENCES:
                    row[first_column + index] = 1.0
