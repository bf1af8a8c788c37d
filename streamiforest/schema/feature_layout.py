"""Feature keys, and the columns of `raw_values`: the row that the encoder writes for an event."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from streamiforest.schema.field_statistics import FieldStatistics
from streamiforest.settings import Settings

TIME_COLUMN = 0  # epoch seconds
UTC_OFFSET_COLUMN = 1  # seconds east of UTC
KEY_COLUMN = 2  # hash of the `by` fields
FIRST_ENTITY_COLUMN = 3  # for each entity field, the hash of its value and the key

NUMERIC_KINDS = ("number", "counter", "group_counter")


class FeatureKey(NamedTuple):
    """The name of one column. State follows it when a schema change moves the column."""

    kind: str
    field: str = ""
    entity_field: str = ""
    """The entity field whose baseline the feature is relative to."""
    lag: int = 0
    """How many events earlier the value was."""
    log_scale: float = 0.0
    """If positive, a value x is scored as sign(x) * log(1 + |x| / log_scale)."""

    def invert_scaling(self, scaled_value: float) -> float:
        """Convert a value as it is scored back to the field's own unit."""
        if not self.log_scale:
            return scaled_value
        magnitude = self.log_scale * math.expm1(min(abs(scaled_value), 700))
        return math.copysign(float(f"{magnitude:.12g}"), scaled_value)  # drops rounding error


class RawLayout:
    """The columns of `raw_values`, given the settings and the fields' roles.

    The fixed columns, the entity hashes and the event id come first, and then one column for each
    of `fields`. NaN means missing.

    Attributes
    ----------
    numbers : list of FeatureKey
        Numeric fields, in the order of `NUMERIC_KINDS`.
    categories : list of FeatureKey
        Categorical fields. Their columns hold hashes.
    fields : list of FeatureKey
        `numbers`, `categories`, and then the fields of which only the presence is scored.
    event_id_column : int or None
        The hash of the `event_id` field, if there is one.
    group_column : int
        The hash that counters and incidents are grouped by: the key, else the first entity.
    """

    def __init__(self, settings: Settings, statistics: Mapping[str, FieldStatistics]) -> None:
        self.settings = settings
        self.features_by_field = build_field_features(statistics)
        # Sorted by name, so that neither the order of keys nor their letter case changes a score.
        names = sorted(statistics, key=lambda name: (name.casefold(), name))
        features = [self.features_by_field[name] for name in names]
        self.numbers = [key for kind in NUMERIC_KINDS for key in features if key.kind == kind]
        self.categories = [key for key in features if key.kind == "category"]
        key_fields = dict.fromkeys((*settings.entities, *settings.by_fields))
        self.fields = [
            *self.numbers,
            *self.categories,
            *(key for key in features if key.kind == "presence"),
            *(FeatureKey("presence", name) for name in key_fields),
        ]
        self.first_field_column = FIRST_ENTITY_COLUMN + len(settings.entities)
        self.event_id_column = None if settings.event_id is None else self.first_field_column
        self.first_field_column += settings.event_id is not None
        self.columns = {key: i for i, key in enumerate(self.fields, self.first_field_column)}
        self.width = self.first_field_column + len(self.fields)
        is_grouped_by_entity = settings.entities and not settings.by_fields
        self.group_column = FIRST_ENTITY_COLUMN if is_grouped_by_entity else KEY_COLUMN


def build_field_features(statistics: Mapping[str, FieldStatistics]) -> dict[str, FeatureKey]:
    """Return each field's own feature. The layout changes only when these do."""
    return {
        name: FeatureKey(field.feature_kind, name, log_scale=field.log_unit)
        for name, field in statistics.items()
    }
