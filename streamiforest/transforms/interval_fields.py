"""Splits a group of events into columns, and decides how each column is aggregated."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, Literal

import msgspec

from streamiforest.events.envelopes import JSON_OPENERS
from streamiforest.events.field_paths import decode_members, is_subpath
from streamiforest.events.limits import MAX_DEPTH
from streamiforest.events.scalars import JsonScalar, normalize_scalar, truncate_text
from streamiforest.schema.field_statistics import FieldStatistics
from streamiforest.schema.number_formats import NumberFormat
from streamiforest.schema.role_inference import infer_role
from streamiforest.settings import Settings

type Aggregation = Literal["number", "integer", "counter", "category", "text", "entity", "none"]

MAX_FIELD_COUNT = 512
MIN_SAMPLE_SIZE = 32
MAX_SAMPLE_SIZE = 512
REVIEW_INTERVAL_VALUES = 65_536
STALE_FIELD_EVENTS = 1_000_000
LOG_SCALE_SHARE = 0.1

_LEAF_TYPES = frozenset({float, int, str, bool, type(None)})


class FieldState(msgspec.Struct):
    """The aggregation of one field, and the sample that it is inferred from."""

    aggregation: Aggregation | None = None
    proposed_aggregation: Aggregation | None = None
    number_format: NumberFormat = msgspec.field(default_factory=NumberFormat)
    log_scale: float | None = None
    """Statistics are scored as asinh(x / log_scale), or as they are if it is 0. It is set once."""
    is_settled: bool = False
    sample: list[JsonScalar] = []
    next_review_size: int = MIN_SAMPLE_SIZE
    values_to_skip: int = 0
    last_seen_event_count: int = 0


class FieldSelector:
    """Applies `fields`, `ignore`, `roles` and `entities` to the columns of raw events."""

    def __init__(self, settings: Settings, fields: dict[str, FieldState]) -> None:
        self.fields = fields
        self._settings = settings
        self._is_excluded = lru_cache(4 * MAX_FIELD_COUNT)(self._check_excluded)

    def select_columns(
        self, events: Sequence[Mapping[Any, Any]], event_count: int
    ) -> Iterator[tuple[str, FieldState, list[Any]]]:
        """Yield the path, state and non-null values of each aggregated field.

        `event_count` is the length of the stream so far, by which unused fields expire.
        """
        for path, values in generate_columns(events, self._is_excluded):
            field = self.fields.get(path) or self._register_field(path, event_count)
            if field is None:
                continue
            field.last_seen_event_count = event_count
            if field.values_to_skip > 0:
                field.values_to_skip -= len(values)
            elif field.aggregation != "entity":
                self._sample_values(path, field, values)
            if field.aggregation is not None and field.aggregation != "none":
                yield path, field, values

    def _register_field(self, path: str, event_count: int) -> FieldState | None:
        if path in self._settings.entities:
            return self.fields.setdefault(path, FieldState("entity"))
        if len(self.fields) >= MAX_FIELD_COUNT:
            for name, field in list(self.fields.items()):
                is_stale = event_count - field.last_seen_event_count > STALE_FIELD_EVENTS
                if is_stale or (field.aggregation is None and len(field.sample) == 1):
                    del self.fields[name]
        if len(self.fields) >= MAX_FIELD_COUNT:
            return None
        return self.fields.setdefault(path, FieldState())

    def _sample_values(self, path: str, field: FieldState, values: list[Any]) -> None:
        new_values = map(normalize_scalar, values[: MAX_SAMPLE_SIZE - len(field.sample)])
        field.sample += [value for value in new_values if value is not None]
        if len(field.sample) < field.next_review_size:
            return
        aggregation = self._infer_aggregation(path, field)
        # One sample may fall inside an incident, so a settled field changes only if two agree.
        if not field.is_settled or aggregation == field.proposed_aggregation:
            field.aggregation = aggregation
        field.proposed_aggregation = aggregation
        field.next_review_size = min(2 * len(field.sample), MAX_SAMPLE_SIZE)
        if len(field.sample) == MAX_SAMPLE_SIZE:
            field.sample, field.is_settled = [], True
            field.values_to_skip = REVIEW_INTERVAL_VALUES

    def _infer_aggregation(self, path: str, field: FieldState) -> Aggregation:
        """Infer the aggregation from the sample, and update the field's number format."""
        sample = field.sample
        statistics = FieldStatistics(review_sample=sample, number_format=field.number_format)
        role, field.number_format, _ = infer_role(path, statistics, self.fields)
        if stated_paths := [name for name in self._settings.roles if is_subpath(path, name)]:
            role = self._settings.roles[max(stated_paths, key=len)]
        elif all(str(value).lower() in ("true", "false") for value in sample):
            role = "category"
        match role:
            case "number":
                numbers = sorted(
                    filter(math.isfinite, map(field.number_format.parse_value, sample))
                )
                is_integer = all(number.is_integer() for number in numbers)
                if field.log_scale is None and numbers:
                    # Latencies and sizes are skewed, and so are their means and quantiles.
                    median = numbers[len(numbers) // 2]
                    is_skewable = numbers[0] >= 0 and median >= (10 if is_integer else 1e-100)
                    field.log_scale = LOG_SCALE_SHARE * median * is_skewable
                return "integer" if is_integer else "number"
            case "counter" | "category" | "text":
                return role
        return "none"

    def _check_excluded(self, path: str) -> bool:
        settings = self._settings
        if any(is_subpath(entity, path) for entity in settings.entities):
            return False
        if path in (settings.time, settings.event_id, *settings.by_fields):
            return True
        if any(is_subpath(path, name) for name in settings.ignore):
            return True
        is_selected = any(is_subpath(path, n) or is_subpath(n, path) for n in settings.fields)
        return bool(settings.fields) and not is_selected


def generate_columns(
    records: Sequence[Mapping[Any, Any]],
    is_excluded: Callable[[str], bool],
    prefix: str = "",
    depth: int = 1,
) -> Iterator[tuple[str, list[Any]]]:
    """Yield each leaf's dotted path with its non-null values. Columns are not aligned."""
    keys = dict.fromkeys(chain.from_iterable(records))
    if len(keys) > MAX_FIELD_COUNT:
        key_counts = Counter(chain.from_iterable(records)).most_common(MAX_FIELD_COUNT)
        keys = dict.fromkeys(key for key, count in key_counts if count > 1)
    for key in keys:
        path = truncate_text(f"{prefix}{key}")
        if is_excluded(path):
            continue
        values = [value for record in records if (value := record.get(key)) is not None]
        value_types = set(map(type, values))
        nested_records: list[Mapping[Any, Any]] = []
        if value_types == {dict} and "scale" not in values[0]:  # Debezium's decimals are scalars
            nested_records, values = values, []
        elif not value_types <= _LEAF_TYPES or (str in value_types and _has_json_text(values)):
            pairs = [(value, decode_members(value)) for value in values]
            nested_records = [members for _, members in pairs if members is not None]
            leaves = (normalize_scalar(value) for value, members in pairs if members is None)
            values = [leaf for leaf in leaves if leaf is not None]
        if values:
            yield path, values
        if nested_records and depth < MAX_DEPTH:
            yield from generate_columns(nested_records, is_excluded, f"{path}.", depth + 1)


def _has_json_text(values: list[Any]) -> bool:
    try:
        text = "\0" + "\0".join(values)
    except TypeError:
        return True
    return any(f"\0{opener}" in text for opener in JSON_OPENERS)


def copy_record(record: Mapping[Any, Any], depth: int = 1) -> dict[str, Any]:
    """Copy an event into types that a snapshot holds, and that give the same columns."""
    copied: dict[str, Any] = {}
    for key, value in record.items():
        if (members := decode_members(value)) is None:
            copied[truncate_text(str(key))] = normalize_scalar(value)
        elif depth < MAX_DEPTH:
            copied[truncate_text(str(key))] = copy_record(members, depth + 1)
    return copied
