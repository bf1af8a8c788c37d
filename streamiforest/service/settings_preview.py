"""Estimates how many recent alerts would remain under other decision settings."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from streamiforest.alerts.rules import SuppressionRules
from streamiforest.errors import EventError
from streamiforest.events.field_paths import get_field_value
from streamiforest.events.timestamps import TimestampParser
from streamiforest.settings import Settings, parse_time_rate

PREVIEW_ALERT_COUNT = 1000


def preview_settings(
    settings: Settings, alerts: Sequence[dict[str, Any]], time_parser: TimestampParser
) -> dict[str, Any]:
    """Apply `settings` to stored `alerts`, newest first, by their scores and p-values.

    Events that were not flagged are not stored, so the alerts that a higher rate or a removed rule
    would add are not counted.
    """
    rules = SuppressionRules(settings.suppress)
    events = [msgspec.json.decode(alert["event"]) for alert in alerts]
    max_p_value = _convert_alert_rate(settings, alerts, events, time_parser)
    remaining_labels, suppressed_count = [], 0
    for alert, event in zip(alerts, events, strict=True):
        if settings.threshold is not None:
            is_flagged = alert["score"] >= settings.threshold
        else:
            is_flagged = alert["p_value"] <= max_p_value
        if is_flagged and rules.is_suppressed(event):
            suppressed_count += 1
        elif is_flagged:
            remaining_labels.append(alert["label"])
    labels = [alert["label"] for alert in alerts]
    return {
        "alert_count": len(alerts),
        "remaining_count": len(remaining_labels),
        "suppressed_count": suppressed_count,
        "true_count": labels.count(True),
        "remaining_true_count": remaining_labels.count(True),
        "false_count": labels.count(False),
        "remaining_false_count": remaining_labels.count(False),
    }


def _convert_alert_rate(
    settings: Settings,
    alerts: Sequence[dict[str, Any]],
    events: Sequence[dict[str, Any]],
    time_parser: TimestampParser,
) -> float:
    """Return `alert_rate` as a share of events, at the event rate between the alerts."""
    if not isinstance(settings.alert_rate, str):
        return settings.alert_rate
    if len(alerts) < 2 or settings.time is None:
        return math.inf
    try:
        last_time, first_time = (
            time_parser.parse_seconds(get_field_value(events[index], settings.time))
            for index in (0, -1)
        )
    except EventError:
        return math.inf
    if last_time is None or first_time is None or last_time <= first_time:
        return math.inf
    rate = parse_time_rate(settings.alert_rate, "alert_rate")
    event_count: int = alerts[0]["event_number"] - alerts[-1]["event_number"]
    return rate.event_count * (last_time - first_time) / rate.period_seconds / event_count
