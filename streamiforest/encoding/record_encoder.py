"""Encoding of one dict into a row of raw values. It learns nothing."""

import math
from collections.abc import Mapping
from typing import Any

from streamiforest.array_types import FloatArray
from streamiforest.encoding.generated_encoder import EncodeFunction, generate_encode_function
from streamiforest.encoding.value_encoders import FieldEncoder
from streamiforest.events.field_paths import PathFilter, flatten_into
from streamiforest.events.scalars import JsonScalar, normalize_scalar
from streamiforest.schema.feature_layout import UTC_OFFSET_COLUMN

# Generating the function costs about as much as flattening this many events.
_MIN_EVENTS_BEFORE_GENERATION = 100

type UnknownValues = list[tuple[str, JsonScalar]]


class RecordEncoder:
    """Writes the field columns of rows, under one set of field encoders.

    `encode_known_fields(event, raw_values, row_index)` fills a row, with NaN where the event has
    no value, and returns the leaves that it did not write, for `write_leaves`. It raises
    EventError for an event that exceeds the limits. At first it flattens the event; once the
    layout has lasted, a generated function replaces it.
    """

    def __init__(
        self, field_encoders: dict[str, FieldEncoder], row_width: int, path_filter: PathFilter
    ) -> None:
        self.field_encoders = field_encoders
        self._row_width, self._path_filter = row_width, path_filter
        self._event_count = 0
        self.encode_known_fields: EncodeFunction = self._flatten_and_clear_row

    def encode_record(
        self, event: Mapping[Any, Any], raw_values: FloatArray, row_index: int
    ) -> UnknownValues:
        """Fill a row, and return the normalized values of the fields that are not known."""
        leaves = self.encode_known_fields(event, raw_values, row_index)
        return self.write_leaves(leaves, raw_values, row_index) if leaves else []

    def write_leaves(
        self, leaves: Mapping[str, Any], raw_values: FloatArray, row_index: int
    ) -> UnknownValues:
        """Write the known ones of a flattened event's `leaves`, and return the others."""
        unknown_values = []
        for path, value in leaves.items():
            encoder = self.field_encoders.get(path)
            if encoder is None:
                unknown_values.append((path, normalize_scalar(value)))
            elif encoder.column is not None:
                raw_values[row_index, encoder.column] = encoder.convert(normalize_scalar(value))
        return unknown_values

    def _flatten_and_clear_row(
        self, event: Mapping[Any, Any], raw_values: FloatArray, row_index: int
    ) -> dict[str, Any]:
        leaves: dict[str, Any] = {}
        flatten_into(leaves, event, self._path_filter)
        raw_values[row_index], raw_values[row_index, UTC_OFFSET_COLUMN] = math.nan, 0.0
        self._event_count += 1
        if self._event_count == _MIN_EVENTS_BEFORE_GENERATION:
            is_flat = any("." in str(key) for key in event)
            self.encode_known_fields = generate_encode_function(
                self.field_encoders, self._row_width, self._path_filter, is_flat
            )
        return leaves
