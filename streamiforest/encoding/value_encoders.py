"""The conversion of each field's values to the floats in its raw column."""

from collections.abc import Callable
from typing import NamedTuple

from streamiforest.events.envelopes import JSON_OPENERS
from streamiforest.events.limits import TEXT_LENGTH
from streamiforest.events.scalars import (
    JsonScalar,
    encode_presence,
    hash_category,
    hash_value,
    normalize_scalar,
)
from streamiforest.schema.feature_layout import FeatureKey, RawLayout
from streamiforest.schema.role_inference import extract_value_template
from streamiforest.schema.tracker import SchemaTracker

type Converter = Callable[[JsonScalar], float]

_MAX_INTEGER = 2**63
_MAX_CACHED_HASHES = 32_768


class HashCache(dict[str | int | None, float]):
    """Memoizes a hash of strings and integers, which need not be normalized.

    A lookup gives 0 for a string that may hold JSON: the caller must check whether it does.
    """

    def __init__(self, compute_hash: Converter, capacity: int = _MAX_CACHED_HASHES) -> None:
        self.compute_hash, self._capacity = compute_hash, capacity

    def __missing__(self, value: str | int | None) -> float:
        if type(value) is str and value.startswith(JSON_OPENERS):
            return 0.0
        value_hash = self.compute_hash(normalize_scalar(value))
        if not self._capacity:
            return value_hash
        if len(self) >= self._capacity:
            self.clear()
        if len(value) <= TEXT_LENGTH if isinstance(value, str) else abs(value or 0) < _MAX_INTEGER:
            self[value] = value_hash
        return value_hash


class FieldEncoder(NamedTuple):
    """How one field is encoded."""

    column: int | None
    """Its index in `raw_values`, or None if the field is known but has no column."""
    convert: Converter = encode_presence
    """Converts a normalized value."""
    hashes: HashCache | None = None
    """Set if the column holds hashes."""

    @property
    def is_numeric(self) -> bool:
        """Whether an int, float or bool is written as it is."""
        return self.hashes is None and self.convert is not encode_presence


def hash_template(value: JsonScalar) -> float:
    """Hash the template of a normalized text value."""
    return hash_category(extract_value_template(value))


# The hashes are pure functions, so all detectors share the caches.
_KEY_HASHES = HashCache(hash_value)
_EVENT_ID_HASHES = HashCache(hash_value, capacity=0)  # an id does not recur
_CATEGORY_HASHES = HashCache(hash_category)
_TEMPLATE_HASHES = HashCache(hash_template, capacity=4096)


def build_field_encoders(layout: RawLayout, schema: SchemaTracker) -> dict[str, FieldEncoder]:
    """Return the encoder of every known field, by path.

    A `by` or entity field writes its hash to its presence column; `RowTracker` combines those.
    """
    settings, fields = layout.settings, schema.state.fields
    encoders = dict.fromkeys(schema.state.reserved_fields, FieldEncoder(None))
    for path, key in layout.features_by_field.items():
        column = layout.columns[key]
        if key.kind == "category":
            hashes = _TEMPLATE_HASHES if fields[path].is_templated else _CATEGORY_HASHES
            encoders[path] = FieldEncoder(column, hashes.compute_hash, hashes)
        elif key.kind == "presence":
            encoders[path] = FieldEncoder(column)
        else:
            encoders[path] = FieldEncoder(column, fields[path].number_format.parse_value)
    for path in (*settings.entities, *settings.by_fields):
        column = layout.columns[FeatureKey("presence", path)]
        encoders[path] = FieldEncoder(column, hash_value, _KEY_HASHES)
    if settings.event_id is not None:
        encoders[settings.event_id] = FieldEncoder(
            layout.event_id_column, hash_value, _EVENT_ID_HASHES
        )
    return encoders
