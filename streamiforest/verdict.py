"""What a detector reports: verdicts on events, their reasons, and incidents."""

from typing import Any, Literal

import msgspec


class Reason(msgspec.Struct, frozen=True, gc=False):
    """One field's contribution to an alert."""

    field: str
    """The field's name in the event; nested names are dotted."""
    value: Any
    """The event's value: a number, text, a boolean, or None if the field is missing."""
    typical: Any
    """The value that was expected."""
    share: float
    """This field's share of the attribution, from 0 to 1."""
    text: str
    """The same as a sentence."""


class Verdict(msgspec.Struct, frozen=True, gc=False):
    """The decision on one event."""

    score: float
    """From 0 to 1; higher is more anomalous. It is 0.0 in warm-up."""
    p_value: float
    """The share of recent normal events that scored at least as high."""
    is_anomaly: bool
    warming_up: bool
    reasons: tuple[Reason, ...] = ()
    """Why the event was flagged, largest share first. Empty unless `is_anomaly`."""
    incident: int | None = None
    """Alerts that belong together share this number. None unless `is_anomaly`."""
    severity: float = 0.0
    """Above 0 only if the event pages: its incident has enough evidence, or has escalated."""


class Incident(msgspec.Struct, frozen=True, gc=False):
    """Alerts that belong together."""

    number: int
    """As in `Verdict.incident`."""
    key: dict[str, Any]
    """The values of the `by` fields, or else of the first entity field. Empty without either."""
    fields: tuple[str, ...]
    """The fields in its alerts' reasons, most recent first."""
    start_time: float | None
    """The time of the first alert, in epoch seconds. None without times."""
    last_time: float | None
    alert_count: int
    peak_severity: float
    """The highest severity of its pages; 0.0 if it has not paged."""
    reasons: tuple[str, ...]
    """The reason texts of its most severe alert."""
    outcome: Literal["recovered", "accepted"] | None = None
    """None while it is open. "accepted" means that the change lasted, and now counts as normal."""
