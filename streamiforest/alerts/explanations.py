"""Converts an alert's attribution to reasons, in the user's own field names and units."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from streamiforest.alerts.attributor import Attribution
from streamiforest.alerts.entity_reasons import describe_activity, describe_baseline, describe_ratio
from streamiforest.alerts.formatting import format_estimate, format_expected, format_value
from streamiforest.alerts.series_reasons import ForecastColumns, describe_forecast
from streamiforest.array_types import FloatArray
from streamiforest.encoding.event_encoder import EventEncoder
from streamiforest.events.field_paths import flatten_event, get_field_value, get_members
from streamiforest.events.scalars import JsonScalar, normalize_scalar
from streamiforest.features.matrix_layout import EVENT_TIME_COLUMN
from streamiforest.features.stages import FeatureStages
from streamiforest.schema.feature_layout import FeatureKey
from streamiforest.verdict import Reason

MAX_REASONS = 5
_MIN_SHARE = 0.1

type Description = tuple[JsonScalar, JsonScalar, str]
"""A reason's `value`, `typical` and `text`."""


class _Row(msgspec.Struct, gc=False):
    event: Mapping[Any, Any]
    feature_matrix: FloatArray
    index: int
    attribution: Attribution
    scope: str
    """Says whose the window's typical values are, if the stream has several baselines."""


class _Feature(msgspec.Struct, gc=False):
    """What the reasons of one feature have in common, under one layout."""

    key: FeatureKey
    kind: str
    field: str
    """The field that its reason reports."""
    describe: Callable[[ExplanationBuilder, _Row, _Feature, JsonScalar], Description]
    # The rest is set only for the features of a number.
    number: FeatureKey = FeatureKey("")
    """The field's own feature."""
    number_column: int = 0
    is_counter: bool = False
    forecast_columns: ForecastColumns | None = None
    typical_values: dict[FeatureKey, float] | None = None
    """Those that the next two fields are from. A model replaces them once in a block."""
    typical: JsonScalar = None
    typical_text: str = ""

    def set_typical_value(self, typical_values: dict[FeatureKey, float]) -> None:
        """Convert the number's median to the field's own unit, and format it."""
        median, self.typical_values = typical_values[self.number], typical_values
        self.typical = self.number.invert_scaling(median) if math.isfinite(median) else None
        self.typical_text = format_estimate(self.typical)


class ExplanationBuilder:
    """Builds reasons for rows of the latest call to `stages.compute_features`."""

    def __init__(self, encoder: EventEncoder, stages: FeatureStages) -> None:
        self._encoder, self._stages, self._layout = encoder, stages, stages.layout
        self._entity_stages = {stage.field: stage for stage in stages.entities}
        self._features: dict[FeatureKey, _Feature] = {}
        settings = stages.layout.raw.settings
        self._time_field = settings.time or "time"
        self._key_scope = f" for this {' and '.join(settings.by_fields)}"
        self._stream_scope = " across all events" if settings.group_fields else ""

    def build_reasons(
        self,
        event: Mapping[Any, Any],
        feature_matrix: FloatArray,
        row_index: int,
        attribution: Attribution,
    ) -> tuple[Reason, ...]:
        """Return the fields with the largest shares, each described by its leading feature."""
        if self._layout is not self._stages.layout:
            self._layout, self._features = self._stages.layout, {}
        scope = self._key_scope if attribution.is_keyed else self._stream_scope
        row = _Row(event, feature_matrix, row_index, attribution, scope)
        keys, shares = attribution.keys, attribution.shares
        if not attribution.has_distinct_fields:
            keys, shares = self._sum_by_field(zip(keys, shares, strict=True), row_index)
        reasons: list[Reason] = []
        for rank, key in enumerate(keys):
            share = shares[rank]
            if rank == MAX_REASONS or (rank and share < _MIN_SHARE):
                break
            feature = self._features.get(key) or self._add_feature(key, row_index)
            field = feature.field
            value, typical, text = feature.describe(self, row, feature, _read_value(event, field))
            if attribution.label_clauses:
                text += attribution.label_clauses.get(key, "")
            reasons.append(Reason(field, value, typical, share, text))
        return tuple(reasons)

    def _sum_by_field(
        self, feature_shares: Iterable[tuple[FeatureKey, float]], row_index: int
    ) -> tuple[list[FeatureKey], list[float]]:
        """Return each field's leading feature and total share, in descending order of share."""
        leading_keys: dict[str, FeatureKey] = {}
        totals: dict[str, float] = {}
        for key, share in feature_shares:
            field = (self._features.get(key) or self._add_feature(key, row_index)).field
            if field in totals:
                totals[field] += share
            else:
                leading_keys[field], totals[field] = key, share
        fields = sorted(totals, key=totals.__getitem__, reverse=True)[:MAX_REASONS]
        return [leading_keys[field] for field in fields], [totals[field] for field in fields]

    def _add_feature(self, key: FeatureKey, row_index: int) -> _Feature:
        builder, layout = ExplanationBuilder, self._layout
        if key.kind == "ratio_deviation":  # not cached, since its field depends on the row
            field = self._get_pair(key.field, row_index)[0].field
            return _Feature(key, key.kind, field, builder._describe_pair)
        describe = {
            "hour_rarity": builder._describe_hour,
            "activity": builder._describe_activity,
            "labels": builder._describe_labels,
            "category": builder._describe_category,
            "presence": builder._describe_category,
        }.get(key.kind, builder._describe_number)
        field = self._time_field if key.kind == "hour_rarity" else key.field
        feature = _Feature(key, key.kind, field, describe)
        if describe is builder._describe_number:
            number = feature.number = layout.raw.features_by_field[key.field]
            feature.number_column = layout.columns[number]
            feature.is_counter = number.kind != "number"
            feature.forecast_columns = ForecastColumns.find_columns(layout, key, number)
        self._features[key] = feature
        return feature

    def _describe_hour(self, row: _Row, feature: _Feature, value: JsonScalar) -> Description:
        hour = math.floor(row.feature_matrix.item(row.index, EVENT_TIME_COLUMN) / 3600) % 24
        return value, None, f"events are rare around {hour:02}:00 UTC"

    def _describe_activity(self, row: _Row, feature: _Feature, value: JsonScalar) -> Description:
        if value is None:
            return None, None, f"{feature.field} is missing"
        result = self._entity_stages[feature.field].results[row.index]
        entity = f"{feature.field} {format_value(value)}"
        has_times = not math.isnan(row.feature_matrix.item(row.index, EVENT_TIME_COLUMN))
        return value, None, describe_activity(result, entity, has_times)

    def _describe_labels(self, row: _Row, feature: _Feature, value: JsonScalar) -> Description:
        return value, None, f"{feature.field} {format_value(value)}"

    def _describe_category(self, row: _Row, feature: _Feature, value: JsonScalar) -> Description:
        field, attribution = feature.field, row.attribution
        mode_hash = attribution.typical_values.get(feature.key, math.nan)
        typical = self._encoder.get_category_value(field, mode_hash)
        novelty, typical_text = attribution.novelties.get(feature.key), format_value(typical)
        clause = "" if typical is None else f"; usually {typical_text}{row.scope}"
        if value is None or novelty == "missing":
            return None, typical, f"{field} is missing{clause}"
        value_text = format_value(value)
        if novelty is not None:
            clause = f", a new value{clause}"
        elif value_text == typical_text:
            clause = ", which is unusual with these other values"
        return value, typical, f"{field} is {value_text}{clause}"

    def _describe_pair(self, row: _Row, feature: _Feature, value: JsonScalar) -> Description:
        entity_field = feature.key.field
        outlier, partner = self._get_pair(entity_field, row.index)
        key = FeatureKey("deviation", outlier.field, entity_field)
        deviation = self._features.get(key) or self._add_feature(key, row.index)
        value, typical, text = self._describe_number(row, deviation, value)
        ratio = self._get_number(row, outlier) / self._get_number(row, partner)
        partner_value = _read_value(row.event, partner.field)
        usual_ratio = self._entity_stages[entity_field].results["usual_ratio"].item(row.index)
        clause = describe_ratio(partner.field, partner_value, ratio, usual_ratio)
        return value, typical, text + clause

    def _describe_number(self, row: _Row, feature: _Feature, value: JsonScalar) -> Description:
        field, matrix = feature.field, row.feature_matrix
        number = matrix.item(row.index, feature.number_column)
        if feature.typical_values is not row.attribution.typical_values:
            feature.set_typical_value(row.attribution.typical_values)
        typical, estimate = feature.typical, feature.typical_text
        if math.isnan(number):
            found = "missing" if value is None else f"{format_value(value)}, not a number"
            usual = "" if typical is None else f"; usually {estimate}{row.scope}"
            return value, typical, f"{field} is {found}{usual}"
        if type(value) is str:
            value = self._encoder.parse_field_number(row.event, field)
        elif type(value) is bool and typical in (0.0, 1.0):
            typical = bool(typical)
            estimate = format_value(typical)
        shown: JsonScalar
        if feature.is_counter:
            shown, fact = number, f"{field} rose by {format_value(number)}"
        else:
            shown, fact = value, f"{field} is {format_value(value)}"

        if feature.kind == "deviation":
            baseline, clause = self._describe_baseline(row, feature)
            if clause:
                return value, baseline, fact + clause
        elif feature.kind == "lag":
            key = feature.key
            earlier = format_value(matrix.item(row.index, self._layout.columns[key]))
            return value, typical, f"{fact}, and was {earlier} at {key.lag} back in the series"
        elif (columns := feature.forecast_columns) is not None and not math.isnan(
            matrix.item(row.index, columns.expected)
        ):
            key = feature.number
            return value, *describe_forecast(matrix, row.index, columns, feature.kind, key, fact)

        if shown == typical:
            return value, typical, f"{fact}, which is unusual with these other values"
        if typical is None:
            return value, typical, fact
        usual = f"; usually {format_expected(typical, shown, estimate)}{row.scope}"
        if not self._entity_stages:
            return value, typical, fact + usual
        _, clause = self._describe_baseline(row, feature)
        if not clause:
            usual += f", and this {self._get_entity_field(feature)} has no baseline yet"
        return value, typical, fact + clause + usual

    def _describe_baseline(self, row: _Row, feature: _Feature) -> tuple[float, str]:
        """Return the entity's baseline and its clause, which is empty if there is no baseline."""
        stage, number = self._entity_stages[self._get_entity_field(feature)], feature.number
        baseline = stage.get_baseline(row.index, number)
        if not math.isfinite(baseline):
            return baseline, ""
        value_count = stage.get_baseline_count(row.index, number)
        value = self._get_number(row, number)
        return baseline, describe_baseline(stage.field, value, baseline, value_count)

    def _get_entity_field(self, feature: _Feature) -> str:
        return feature.key.entity_field or self._stages.entities[0].field

    def _get_number(self, row: _Row, key: FeatureKey) -> float:
        number = row.feature_matrix.item(row.index, self._layout.columns[key])
        return number if math.isnan(number) else key.invert_scaling(number)

    def _get_pair(self, entity_field: str, row_index: int) -> tuple[FeatureKey, FeatureKey]:
        result = self._entity_stages[entity_field].results[row_index]
        numbers = self._layout.raw.numbers
        return numbers[result["outlier_index"]], numbers[result["partner_index"]]


def _read_value(event: Mapping[Any, Any], field: str) -> JsonScalar:
    value = event.get(field)
    if value is None:
        value = get_field_value(event, field)
    if type(value) is float and not math.isnan(value):
        return value
    if value is None:  # a key that is not text, or is too long, has another path
        value = flatten_event(event, lambda path: not field.startswith(path)).get(field)
    return normalize_scalar(value) if get_members(value) is None else f"a {type(value).__name__}"
