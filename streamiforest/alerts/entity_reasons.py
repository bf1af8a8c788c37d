"""The wording of reasons that compare an event with its entity's history."""

from streamiforest.alerts.formatting import (
    format_count,
    format_duration,
    format_estimate,
    format_rate,
    format_value,
)
from streamiforest.array_types import Record
from streamiforest.events.scalars import JsonScalar


def describe_activity(result: Record, entity: str, has_times: bool) -> str:
    """Describe an entity's event rate, from its ENTITY_RESULT_DTYPE record.

    `entity` names it, as in "card 'A-17'". Without times, durations count the stream's events.
    """

    def format_span(span: float) -> str:
        return (
            format_duration(span) if has_times else f"{format_count(span, 'event')} of the stream"
        )

    if result["event_count"] <= 1:
        return f"{entity} has not been seen before"
    if result["burst_count"] > 1:
        span = format_span(result["burst_duration"])
        text = f"{result['burst_count']:.0f} events in {span} for {entity}"
    elif result["gap"] >= 0:
        text = f"the first event in {format_span(result['gap'])} for {entity}"
    else:
        return f"{entity} has had {format_count(result['event_count'], 'event')}"
    earlier_count = result["event_count"] - result["burst_count"]
    if earlier_count < 1:
        return f"{text}, its first"
    if not result["history_duration"] > 0:
        return text
    rate = earlier_count / result["history_duration"]
    usual = format_rate(rate) if has_times else f"one in {1 / rate:.0f}"
    return f"{text}; usually {usual}, from {format_count(earlier_count, 'event')}"


def describe_baseline(entity_field: str, value: float, baseline: float, value_count: float) -> str:
    """Return the clause that follows "amount is 240", for a baseline of `value_count` values."""
    usual, basis = format_estimate(baseline), format_count(value_count, "earlier event")
    if baseline > 0 and value != 1 and 2 <= (ratio := value / baseline) < 1e6:  # 1 may be a flag
        return f", {ratio:.{int(ratio <= 10)}f}x this {entity_field}'s usual {usual} ({basis})"
    return f"; this {entity_field}'s usual is {usual} ({basis})"


def describe_ratio(
    partner_field: str, partner_value: JsonScalar, ratio: float, usual_ratio: float
) -> str:
    """Return the clause that compares the ratio of two correlated numbers with the entity's."""
    return (
        f", with {partner_field} at {format_value(partner_value)}: "
        f"a ratio of {format_estimate(ratio)}, usually {format_estimate(usual_ratio)}"
    )


def describe_labels(anomaly_count: int, label_count: int, age_seconds: float) -> str:
    """Return the clause that follows "terminal 17". `age_seconds` is the last anomaly's age."""
    anomalies = "1 anomaly" if anomaly_count == 1 else f"{anomaly_count} anomalies"
    text = f" has {anomalies} among {format_count(label_count, 'labelled event')}"
    if not age_seconds >= 0:  # There are no times, or this event is the earlier one.
        return text
    return f"{text}, the latest {format_duration(age_seconds)} ago"
