"""Restates the reasons for an interval event in terms of the raw events that it counts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from streamiforest.settings import Settings
from streamiforest.transforms.interval_fields import FieldState
from streamiforest.transforms.interval_statistics import (
    ACTIVITY_FIELD,
    MISSING_VALUE,
    SCORED_PREFIX,
    invert_count_transform,
)
from streamiforest.verdict import Reason

_MIN_DEVIATION = 1.5


def rewrite_reasons(
    reasons: Sequence[Reason],
    event: Mapping[str, Any],
    by_fields: Sequence[str],
    fields: Mapping[str, FieldState],
) -> tuple[Reason, ...]:
    """Return `reasons` with the measured fields of `event` in place of the scored ones."""
    key_text = ", ".join(f"{name} {_format_name(event.get(name))}" for name in by_fields)
    source_text = f" from {key_text}" if key_text else ""
    if not event["count"] and reasons:
        # Nothing but the count was measured, so it takes the share of every other statistic.
        typical = next((r.typical for r in reasons if r.field == SCORED_PREFIX + "count"), None)
        return (_explain_count(event, typical, sum(r.share for r in reasons), source_text),)
    kept_reasons = [reason for reason in reasons if not _is_sampling_noise(reason)] or reasons[:1]
    return tuple(_rewrite_reason(reason, event, source_text, fields) for reason in kept_reasons)


def is_interval_detector(settings: Settings) -> bool:
    """Return whether `settings` are an aggregator's `detector_settings`."""
    return ACTIVITY_FIELD in settings.roles


def rewrite_roles(settings: Settings, roles: dict[str, str]) -> dict[str, str]:
    """Return a detector's roles; for interval events, by the names that their reasons have."""
    if not is_interval_detector(settings):
        return roles
    return {
        _get_measured_name(name) if name.startswith(SCORED_PREFIX) else name: role
        for name, role in roles.items()
        if role != "ignored" and name != ACTIVITY_FIELD
    }


def _get_measured_name(scored_name: str) -> str:
    name = scored_name.removeprefix(SCORED_PREFIX)
    return f"{name.removesuffix('.shift')}.shifted_share" if name.endswith(".shift") else name


def _is_sampling_noise(reason: Reason) -> bool:
    """Whether a statistic whose unit is about one standard deviation is within the usual range."""
    if reason.typical is None or not isinstance(reason.value, float):
        return False
    if reason.field == SCORED_PREFIX + "count":
        return bool(abs(reason.value - reason.typical) < _MIN_DEVIATION)
    if reason.field.endswith(".shift"):
        return bool(reason.value - reason.typical < _MIN_DEVIATION)
    return reason.field.endswith(".new_template") and reason.value != 1


def _rewrite_reason(
    reason: Reason, event: Mapping[str, Any], source_text: str, fields: Mapping[str, FieldState]
) -> Reason:
    if not reason.field.startswith(SCORED_PREFIX):
        return reason
    name = _get_measured_name(reason.field)
    if name == "count":
        return _explain_count(event, reason.typical, reason.share, source_text)
    path, _, statistic = reason.field.removeprefix(SCORED_PREFIX).rpartition(".")
    value, expected = event.get(name), reason.typical
    events_text = _format_event_count(event.get(f"{path}.count", event["count"]))
    format_expected: Callable[[float], str] = _format_number
    match statistic:
        case "new_template":
            expected = None
            text = f"{path} is of a new kind: {value!r}" if value else f"no {path} is of a new kind"
        case _ if value is None:
            expected, text = None, f"{path} is missing from {_format_event_count(event['count'])}"
        case "shift":
            expected, format_expected = event[f"{path}.expected_share"], _format_share
            category = event[f"{path}.shifted_value"]
            verb = (
                "is missing from" if category == MISSING_VALUE else f"{_format_name(category)} is"
            )
            text = f"{path} {verb} {_format_share(value)} of {events_text}"
        case "top_share":
            format_expected = _format_share
            top_name = _format_name(event[f"{path}.top_value"])
            text = (
                f"the most frequent {path}, {top_name}, is {_format_share(value)} of {events_text}"
            )
        case "distinct":
            expected = expected and round(min(expected, 1) * event[f"{path}.count"])
            text = f"{path} has {value:,} distinct value{'s' * (value != 1)} in {events_text}"
        case "increase":
            text = f"{path} rose by {_format_number(value)}"
        case _:
            if expected is not None and path in fields and (log_scale := fields[path].log_scale):
                expected = log_scale * math.sinh(min(max(expected, 0.0), 700.0))
            label = "mean" if statistic == "mean" else "95th percentile of"
            text = f"{label} {path} is {_format_number(value)} over {events_text}"
    if expected is not None:
        text += f"; expected {format_expected(expected)}"
    return Reason(name, value, expected, reason.share, text)


def _explain_count(
    event: Mapping[str, Any], typical: float | None, share: float, source_text: str
) -> Reason:
    count = event["count"]
    text = _format_event_count(count) + source_text
    expected = event["recent_mean_count"] if typical is None else invert_count_transform(typical)
    expected_text = f"about {float(f'{expected:.2g}'):,.0f}" if expected >= 1 else "under 1"
    return Reason("count", count, expected, share, f"{text}; expected {expected_text}")


def _format_event_count(count: int) -> str:
    return "1 event" if count == 1 else f"{count:,} events" if count else "no events"


def _format_name(value: object) -> str:
    if value is None:
        return MISSING_VALUE
    return str(value) if str(value).isdigit() else repr(value)


def _format_share(share: float) -> str:
    percent = 100 * min(max(share, 0.0), 1.0)
    if 0 < percent < 0.01:
        return "under 0.01%"
    if 99 < percent < 100:
        return f"{percent:.4g}%"
    return f"{percent:.1g}%" if percent < 1 else f"{percent:.0f}%"


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e15 else f"{number:.4g}"
