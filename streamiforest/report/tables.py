"""Builds the rows of the report's tables."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from msgspec.structs import replace

from streamiforest.report import text
from streamiforest.report.sampled_events import MAX_TEXT_LENGTH, SampledEvent
from streamiforest.report.stream_axis import StreamAxis
from streamiforest.settings import Settings
from streamiforest.transforms.interval_reasons import is_interval_detector
from streamiforest.transforms.interval_statistics import SCORED_PREFIX

TOP_ROW_COUNT = 50
MAX_FIELD_ROWS = 500
_MAX_EVENT_HTML_BYTES = 28_000

ROLE_DESCRIPTIONS = {
    "number": "Scored by its value",
    "category": "Scored by the recent frequency of its value",
    "counter": "Scored by its increments",
    "id": "Not scored: nearly every value is new",
    "text": "Not scored: free text",
    "time": "A date or time, never scored as a number",
    "entity": "Events are compared with this entity's own history",
    "key": "Each value has a model of its own",
    "ignored": "Not scored: excluded by the settings",
}


def build_event_row(
    event: SampledEvent, stream_axis: StreamAxis, settings: Settings
) -> dict[str, Any]:
    """Build an event's row. A large event keeps its attributed fields, and others that fit."""
    fields = event.decode_fields()
    attributed_fields = [reason.field for reason in event.reasons if reason.field in fields]
    group_fields = [name for name in (*settings.by_fields, *settings.entities) if name in fields]
    cells, remaining_bytes = {}, _MAX_EVENT_HTML_BYTES
    for name in dict.fromkeys((*attributed_fields, *fields)):
        cell = (
            text.truncate_name(name, 60),
            text.format_value(fields[name], MAX_TEXT_LENGTH),
            name in attributed_fields,
        )
        remaining_bytes -= text.count_html_bytes(cell[0] + cell[1]) + len(
            "<div><dt></dt><dd></dd></div>"
        )
        if remaining_bytes < 0:
            break
        cells[name] = cell
    return {
        "event": event,
        "time": stream_axis.format_event_time(event.time),
        "group_values": [
            (text.truncate_name(name, 30), text.format_value(fields[name], 40))
            for name in group_fields[:3]
        ],
        "reasons": [
            (reason.share, text.truncate_text(reason.text, MAX_TEXT_LENGTH))
            for reason in event.reasons
        ],
        "cells": [cells[name] for name in fields if name in cells],
        "is_truncated": len(cells) < len(fields),
    }


def build_field_rows(
    roles: Mapping[str, str], attribution: Mapping[str, float], points: list[SampledEvent]
) -> list[dict[str, Any]]:
    """Build a row for each field, with its role and examples, largest attribution first."""
    names = sorted(roles, key=lambda name: -attribution.get(name, 0))[:MAX_FIELD_ROWS]
    examples: dict[str, dict[str, None]] = {name: {} for name in names}
    for point in islice(points, 200):
        for name, value in point.decode_fields().items():
            if name in examples and roles[name] != "ignored" and len(examples[name]) < 3:
                examples[name][text.format_value(value, 24)] = None
    return [
        {
            "name": text.truncate_name(name, 60),
            "role": roles[name],
            "description": ROLE_DESCRIPTIONS.get(roles[name], ""),
            "examples": list(examples[name]),
            "share": attribution.get(name, 0),
        }
        for name in names
    ]


def list_changed_settings(settings: Settings) -> list[tuple[str, str]]:
    """List the settings that differ from their defaults."""
    defaults = Settings()
    if is_interval_detector(settings):  # The aggregator, not the user, has set these.
        directions = {n.removeprefix(SCORED_PREFIX): d for n, d in settings.directions.items()}
        settings = replace(settings, fields=(), roles={}, time_format=None, directions=directions)
    return [
        (
            name,
            text.truncate_text(
                repr(list(value) if isinstance(value, tuple) else value), MAX_TEXT_LENGTH
            ),
        )
        for name in settings.__struct_fields__
        if (value := getattr(settings, name)) != getattr(defaults, name)
    ]
