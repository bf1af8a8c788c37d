"""The state that the schema keeps for each field."""

import math
from typing import Annotated

import msgspec

from streamiforest.events.scalars import JsonScalar
from streamiforest.schema.number_formats import NumberFormat

NUMERIC_ROLES = ("number", "counter")


class FieldStatistics(msgspec.Struct, omit_defaults=True):
    """One field's role, and the evidence for it. Times are event counts, which start at 1."""

    role: str | None = None
    """None while the field is a candidate."""
    is_group_counter: bool = False
    """A counter that each `by` key or entity increments separately."""
    is_templated: bool = False
    """Text with few enough templates to be scored as a category."""
    log_unit: float = 0.0
    """With entities, the magnitude from which a long-tailed number is on a log scale; else 0."""
    number_format: NumberFormat = NumberFormat()

    role_assigned_at: int = 0
    previous_role: str | None = None
    proposed_role: str | None = None
    """The different role that every review since `proposed_at` has inferred."""
    proposed_at: int = 0
    review_count: int = 0

    rise_count: int = 0
    """Sampled steps up from the stream's previous value."""
    fall_count: int = 0
    group_rise_count: int = 0
    """Sampled steps up from the previous value of the same key or entity."""
    group_fall_count: int = 0
    is_nondecreasing_integer: bool = False
    has_no_numbers: bool = False
    """`roles` calls it a number, and no sampled value is one."""
    has_only_missing_tokens: bool = False
    """Its role is provisional, since every sampled value was a token such as "N/A"."""
    has_unreadable_values: bool = False
    """A warning has been logged that some values of this numeric field are not numbers."""
    has_varied: bool = False
    """Its raw column has held a value other than `first_value`."""
    first_value: float = math.nan
    recent_absence_count: float = 0.0
    """For an unscored field, an exponentially decaying count of the events without it."""

    first_seen_at: int = 0
    last_seen_at: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0
    value_count: int = 0
    """Values observed while the field was a candidate."""
    review_sample: list[JsonScalar] = []
    """Consecutive values, cleared by each review."""
    spot_sample: list[JsonScalar] = []
    """Values sampled at a fixed stride between reviews."""

    @property
    def feature_kind(self) -> str:
        """The kind of raw column that holds the field. Of "presence", only absence is scored."""
        if self.role == "counter" and self.is_group_counter:
            return "group_counter"
        if self.role == "text" and self.is_templated:
            return "category"
        return self.role if self.role in ("number", "counter", "category") else "presence"
