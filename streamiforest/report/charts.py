"""Builds the data of the charts, which `assets/report.js` draws."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from streamiforest.evaluation import Evaluation, Summary
from streamiforest.report import text
from streamiforest.report.sampled_events import SampledEvent
from streamiforest.report.scales import Scale, build_category_scale, build_number_scale
from streamiforest.report.stream_axis import StreamAxis
from streamiforest.report.summary import SCORE_BIN_COUNT, IncidentSummaries, StreamSummary

MAX_FIELD_CHARTS = 6
_MAX_CANDIDATE_FIELDS = 40
_MIN_ATTRIBUTED_SHARE = 0.2


def compute_field_attribution(alerts: Iterable[SampledEvent]) -> dict[str, float]:
    """Compute each field's share of the attribution of `alerts`, largest first."""
    totals: dict[str, float] = {}
    for alert in alerts:
        for reason in alert.reasons:
            totals[reason.field] = totals.get(reason.field, 0) + reason.share
    total_share = sum(totals.values()) or 1
    return {field: total / total_share for field, total in Counter(totals).most_common()}


def build_point_columns(points: list[SampledEvent], stream_axis: StreamAxis) -> dict[str, Any]:
    """Build the columns that all charts share."""
    return {
        "number": [point.number for point in points],
        "x": [stream_axis.compute_position(point.number, point.time) for point in points],
        "time": [stream_axis.format_event_time(point.time) for point in points],
        "score": [None if point.warming_up else round(point.score, 4) for point in points],
        "kind": [
            "alert"
            if point.is_anomaly
            else "missed"
            if point.label and not point.warming_up
            else ""
            for point in points
        ],
        "reason": [
            text.truncate_text(point.reasons[0].text, 70) if point.reasons else ""
            for point in points
        ],
    }


class FieldChart(msgspec.Struct):
    scale: Scale
    role: str
    share: float
    attributed_indices: list[int]
    """The points whose reasons name the field."""


def build_field_charts(
    points: list[SampledEvent], roles: Mapping[str, str], attribution: Mapping[str, float]
) -> list[FieldChart]:
    """Build charts of the scored fields: the most attributed first, then others that vary."""
    plottable_names = [
        name
        for name, role in roles.items()
        if role in ("number", "counter", "category") or (role == "entity" and name in attribution)
    ]
    names = sorted(plottable_names, key=lambda name: -attribution.get(name, 0))[
        :_MAX_CANDIDATE_FIELDS
    ]
    rows = [list(map(fields.get, names)) for fields in map(SampledEvent.decode_fields, points)]
    is_alert = [point.is_anomaly for point in points]
    charts: list[FieldChart] = []
    for name, values in zip(names, zip(*rows, strict=True), strict=False):
        if len(names) > MAX_FIELD_CHARTS and all(value == values[0] for value in values):
            continue
        role, title = roles[name], text.truncate_name(name, 48)
        attribution_flags = [_is_attributed(point, name) for point in points]
        scale = (
            build_category_scale(title, values, is_alert, attribution_flags)
            if role in ("category", "entity")
            else build_number_scale(title, values, is_alert)
        )
        if scale is not None:
            share = attribution.get(name, 0)
            charts.append(
                FieldChart(scale, role, share, np.flatnonzero(attribution_flags).tolist())
            )
        if len(charts) == MAX_FIELD_CHARTS:
            break
    return charts


def build_incident_spans(
    incidents: IncidentSummaries, stream_axis: StreamAxis
) -> list[tuple[float, float, str]]:
    """Build (start, end, label) for each of the largest incidents."""
    return [
        (
            stream_axis.compute_position(incident.first_event_number, incident.first_time),
            stream_axis.compute_position(incident.last_event_number, incident.last_time),
            f"incident {incident.number}{incident.group_key and f' of {incident.group_key}'}: "
            f"{incident.alert_count:,} alerts",
        )
        for incident in incidents.find_largest()
    ]


def build_histogram(stream_summary: StreamSummary) -> dict[str, Any] | None:
    """Merge the score histogram into about 60 bars. None if no event was scored."""
    occupied_bins = np.flatnonzero(stream_summary.histogram.any(axis=0))
    if not len(occupied_bins):
        return None
    width = int(occupied_bins[-1] - occupied_bins[0]) // 60 + 1
    starts = np.arange(occupied_bins[0], occupied_bins[-1] + 1, width)
    unflagged_counts, alert_counts = np.add.reduceat(
        stream_summary.histogram, starts, axis=1
    ).tolist()
    return {
        "centers": ((starts + width / 2) / SCORE_BIN_COUNT).tolist(),
        "width": width / SCORE_BIN_COUNT,
        "unflagged": unflagged_counts,
        "flagged": alert_counts,
    }


def build_precision_recall_curve(evaluation: Evaluation, summary: Summary) -> dict[str, Any]:
    precision, recall = evaluation.compute_precision_recall()
    indices = np.unique(np.linspace(0, len(recall) - 1, 1000).astype(int))
    return {
        "recall": [0, *recall[indices].round(4).tolist()],
        "precision": precision[[0, *indices]].round(4).tolist(),
        "base_rate": summary.anomalies / summary.events,
        "rates": [
            {
                "name": text.format_percent(row.alert_rate),
                "recall": row.recall,
                "precision": row.precision,
            }
            for row in summary.rates
            if row.alert_rate is not None and row.alerts
        ],
    }


def _is_attributed(point: SampledEvent, name: str) -> bool:
    return any(
        reason.field == name and (rank == 0 or reason.share >= _MIN_ATTRIBUTED_SHARE)
        for rank, reason in enumerate(point.reasons)
    )
