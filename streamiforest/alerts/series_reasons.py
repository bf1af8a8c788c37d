"""The wording of reasons that compare a series with its forecast."""

import msgspec

from streamiforest.alerts.formatting import format_estimate, format_expected, format_value
from streamiforest.array_types import FloatArray
from streamiforest.features.forecasting import ForecastBasis
from streamiforest.features.matrix_layout import MatrixLayout
from streamiforest.features.time_series import SERIES_KINDS
from streamiforest.schema.feature_layout import FeatureKey

_BASIS_CLAUSES: dict[float, str] = {
    ForecastBasis.LEVEL: "from its recent level",
    ForecastBasis.TREND: "from its recent trend",
    ForecastBasis.DAILY: "at this time of day",
    ForecastBasis.WEEKLY: "at this time of day and week",
    ForecastBasis.PERIOD: "at this point of its cycle",
}
_MIN_REPEAT_COUNT = 4
_MIN_HISTORY_SHARE = 0.7


class ForecastColumns(msgspec.Struct, gc=False):
    """The columns of the feature matrix that describe one number's forecast."""

    value: int
    expected: int
    basis: int
    repeat_count: int
    series_feature: int | None
    """That of the reason's leading feature, if it is one of SERIES_KINDS."""

    @classmethod
    def find_columns(
        cls, layout: MatrixLayout, key: FeatureKey, number: FeatureKey
    ) -> ForecastColumns | None:
        """Return those for the reasons that `key` leads, or None if `number` is not forecast."""
        columns = layout.columns
        if FeatureKey("expected", number.field) not in columns:
            return None
        expected, basis, repeat_count = (
            columns[FeatureKey(kind, number.field)]
            for kind in ("expected", "basis", "repeat_count")
        )
        series_feature = columns[key] if key.kind in SERIES_KINDS else None
        return cls(columns[number], expected, basis, repeat_count, series_feature)


def describe_forecast(
    feature_matrix: FloatArray,
    row_index: int,
    columns: ForecastColumns,
    kind: str,
    number: FeatureKey,
    fact: str,
) -> tuple[float, str]:
    """Return the expected value and the reason's text, for a row that has a forecast.

    `kind` is that of the feature with the largest share, and `fact` states the value.
    """
    scaled_expected = feature_matrix.item(row_index, columns.expected)
    scaled_value = feature_matrix.item(row_index, columns.value)
    value, expected = number.invert_scaling(scaled_value), number.invert_scaling(scaled_expected)
    repeat_count = feature_matrix.item(row_index, columns.repeat_count)
    if repeat_count >= _MIN_REPEAT_COUNT:
        subject = number.field if number.kind == "number" else f"the rise in {number.field}"
        fact = f"{subject} has stayed at {format_value(value)} for {repeat_count + 1:.0f} events"
    elif columns.series_feature is not None:
        change = feature_matrix.item(row_index, columns.series_feature)
        if abs(change) < _MIN_HISTORY_SHARE * abs(scaled_value - scaled_expected):
            pass  # this value alone explains the feature
        elif kind == "volatility":
            fact += f", and has lately varied {'more' if change > 0 else 'less'} than usual"
        elif kind == "shift":
            fact += f", and has lately {'risen' if change > 0 else 'fallen'}"
    basis = _BASIS_CLAUSES[feature_matrix.item(row_index, columns.basis)]
    shown = format_expected(expected, value, format_estimate(expected))
    return expected, f"{fact}; expected {shown} {basis}"
