"""A field's level in a row, which tells whether an incident has recovered or been accepted."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from streamiforest.array_types import FloatArray
from streamiforest.events.field_paths import get_field_value
from streamiforest.events.scalars import JsonScalar, normalize_scalar
from streamiforest.features.matrix_layout import MatrixLayout
from streamiforest.schema.feature_layout import NUMERIC_KINDS, FeatureKey

UNADAPTED_PREFIX = "unadapted."
"""A transform that accepts a change itself gives, under this prefix, the value without that."""

_build_key = lru_cache(1024)(FeatureKey)  # a lookup is much faster than the constructor


class LevelReader(msgspec.Struct, gc=False):
    """Reads levels from one batch. A number's level is its value or increment, less its season."""

    events: Sequence[Mapping[Any, Any]]
    feature_matrix: FloatArray
    layout: MatrixLayout

    def read_level(self, row_index: int, field: str) -> JsonScalar:
        """Return the level of `field`, or None if it is missing."""
        event, key = self.events[row_index], self.layout.raw.features_by_field.get(field)
        if key is None or key.kind not in NUMERIC_KINDS:
            return normalize_scalar(get_field_value(event, field))
        value = event.get(UNADAPTED_PREFIX + field)
        if type(value) is not float:
            value = key.invert_scaling(
                self.feature_matrix.item(row_index, self.layout.columns[key])
            )
        return None if math.isnan(value) else self.remove_season(row_index, field, value)

    def read_discord(self, row_index: int, field: str) -> float:
        """Return the discord of `field`, or NaN if it is not a series."""
        column = self.layout.columns.get(_build_key("discord", field))
        return math.nan if column is None else self.feature_matrix.item(row_index, column)

    def remove_season(self, row_index: int, field: str, value: JsonScalar) -> JsonScalar:
        """Convert a value of `field`, in its own unit, to a level."""
        column = self.layout.columns.get(_build_key("seasonal_offset", field))
        if column is None or not isinstance(value, float):
            return value
        offset = self.feature_matrix.item(row_index, column)
        key = self.layout.raw.features_by_field[field]
        if not abs(offset) > 0:
            return value
        if key.log_scale:
            value = math.copysign(math.log1p(abs(value) / key.log_scale), value)
        return key.invert_scaling(value - offset)
