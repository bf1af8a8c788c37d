"""Converts a processor's pages and incidents to updates for a notification dispatcher."""

from collections.abc import Callable, Mapping
from typing import Any

from streamiforest.events.field_paths import get_field_value
from streamiforest.notifications.notification import IncidentUpdate
from streamiforest.runtime.processor import ProcessedBatch, StreamProcessor
from streamiforest.verdict import Incident

type KeyFactory = Callable[[int], str]
"""Maps an incident's number to a key that is unique across processes and stable in a replay."""


def list_incident_updates(
    processor: StreamProcessor, batch: ProcessedBatch, create_key: KeyFactory
) -> list[IncidentUpdate]:
    """Return a batch's pages, and then the ends of its paged incidents."""
    group_fields, updates = processor.detector.settings.group_fields, []
    for index in batch.find_page_indices():
        verdict, event = batch.verdict_batch.alerts[index], batch.records.events[index]
        labels = _format_labels({field: get_field_value(event, field) for field in group_fields})
        reasons = tuple(reason.text for reason in verdict.reasons)
        key = create_key(verdict.incident or 0)
        updates.append(IncidentUpdate(key, verdict.severity, reasons, labels))
    return updates + [describe_incident(each, create_key) for each in batch.list_paged_ends()]


def describe_incident(incident: Incident, create_key: KeyFactory) -> IncidentUpdate:
    """Return the end of an ended incident, or the most severe page of an open one."""
    return IncidentUpdate(
        create_key(incident.number),
        incident.peak_severity,
        incident.reasons,
        _format_labels(incident.key),
        incident.outcome,
    )


def _format_labels(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value is not None}
