"""Summaries of the events in one open interval, in bounded memory."""

import heapq
import math
from collections import Counter
from typing import Any

import msgspec
import numpy as np

from streamiforest.events.limits import TEXT_LENGTH
from streamiforest.events.scalars import JsonScalar, hash_text, normalize_scalar
from streamiforest.events.text_templates import extract_template
from streamiforest.schema.number_formats import NumberFormat
from streamiforest.transforms.interval_fields import FieldState

QUANTILE_POINT_COUNT = 512
MAX_VALUE_COUNT = 1024
MAX_MAGNITUDE = 1e150

_HASH_RANGE = 2.0**52


class NumberSummary(msgspec.Struct):
    """The sum of one number, and equally weighted points of its distribution."""

    value_count: int = 0
    total: float = 0.0
    sorted_points: list[float] = []

    def add_values(self, values: list[Any], number_format: NumberFormat) -> None:
        """Add raw values. Those that are not numbers are skipped; magnitudes are clipped."""
        if not set(map(type, values)) <= {float, int} or not _is_sum_bounded(values):
            numbers = map(number_format.parse_value, map(normalize_scalar, values))
            values = [
                min(max(number, -MAX_MAGNITUDE), MAX_MAGNITUDE)
                for number in numbers
                if not math.isnan(number)
            ]
        if not values:
            return
        if self.value_count:
            weight = self.value_count / len(self.sorted_points)
            weights = np.repeat([weight, 1.0], [len(self.sorted_points), len(values)])
            levels = (np.arange(QUANTILE_POINT_COUNT) + 0.5) / QUANTILE_POINT_COUNT
            points = np.array(self.sorted_points + values, np.float64)
            merged = np.quantile(points, levels, weights=weights, method="inverted_cdf")
            self.sorted_points = merged.tolist()
        else:
            self.sorted_points = sorted(map(float, values))
        self.value_count += len(values)
        self.total += math.fsum(values)

    def get_quantile(self, level: float) -> float:
        """Return the smallest value with at least `level` of the values at or below it."""
        return self.sorted_points[math.ceil(level * len(self.sorted_points)) - 1]


class ValueSummary(msgspec.Struct):
    """The counts of a field's most frequent values, and a sketch of its distinct count.

    The sketch keeps the k minimum hash values (Bar-Yossef et al., 2002). It is empty, and all
    counts are exact, until `MAX_VALUE_COUNT` is exceeded.
    """

    value_count: int = 0
    counts: dict[str, int] = {}
    minimum_hashes: list[float] = []

    def add_values(self, values: list[Any], is_text: bool) -> None:
        """Add raw values. With `is_text`, each counts as its template."""
        counts = self.counts
        if len(counts) > MAX_VALUE_COUNT:
            self.minimum_hashes = self._merge_hashes()
            counts = self.counts = dict(Counter(counts).most_common(MAX_VALUE_COUNT))
        raw_counts = Counter(values)
        if not (counts or is_text) and (texts := _format_plain_values(list(raw_counts))):
            self.counts = dict(zip(texts, raw_counts.values(), strict=True))
            self.value_count += len(values)
            return
        for raw_value, count in raw_counts.items():
            if text := format_value(normalize_scalar(raw_value)):
                text = extract_template(text) if is_text else text
                counts[text] = counts.get(text, 0) + count
                self.value_count += count

    def estimate_distinct_count(self) -> int:
        """Return the number of distinct values; within about 3% if it is estimated."""
        if not self.minimum_hashes:
            return len(self.counts)
        estimate = (MAX_VALUE_COUNT - 1) * _HASH_RANGE / self._merge_hashes()[-1]
        return min(round(estimate), self.value_count)

    def _merge_hashes(self) -> list[float]:
        hashes = {*self.minimum_hashes, *map(hash_text, self.counts)}
        return heapq.nsmallest(MAX_VALUE_COUNT, hashes)


class IntervalSummary(msgspec.Struct):
    """The events of one interval and key."""

    key_values: list[JsonScalar]
    buffered_events: list[Any] = []
    """Events that are not yet in the summaries, which are updated a column at a time."""
    event_count: int = 0
    numbers: dict[str, NumberSummary] = {}
    values: dict[str, ValueSummary] = {}

    def add_column(self, path: str, field: FieldState, values: list[Any]) -> None:
        """Add the non-null values of one field."""
        if field.aggregation in ("number", "integer", "counter"):
            self.numbers.setdefault(path, NumberSummary()).add_values(values, field.number_format)
        else:
            self.values.setdefault(path, ValueSummary()).add_values(
                values, field.aggregation == "text"
            )


def format_value(value: JsonScalar) -> str:
    """Return the same text for 7, 7.0 and "7", and "" for a missing value."""
    if type(value) is str:
        return value
    if type(value) is float and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).lower()


def _format_plain_values(values: list[Any]) -> list[str] | None:
    """Format distinct values without a loop, if they are integers or already normalized text."""
    value_types = set(map(type, values))
    if value_types == {int} and max(map(abs, values)) < 2**63:
        return list(map(str, values))
    is_short_text = value_types == {str} and all(values) and max(map(len, values)) <= TEXT_LENGTH
    if is_short_text and "".join(values).isascii() and list(map(str.strip, values)) == values:
        return values
    return None


def _is_sum_bounded(numbers: list[float]) -> bool:
    try:
        return sum(map(abs, numbers)) < MAX_MAGNITUDE
    except OverflowError:  # an integer beyond the range of a float
        return False
