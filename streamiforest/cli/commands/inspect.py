"""Show what a saved state holds: settings, field roles, threshold and baselines."""

import argparse
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from streamiforest.errors import SettingsError
from streamiforest.settings import Settings
from streamiforest.sinks.text import escape_control_characters, format_count
lazy from streamiforest.report.text import format_duration
lazy from streamiforest.runtime.checkpoint import load_processor
lazy from streamiforest.runtime.processor import StreamProcessor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("state", metavar="STATE", help="a file from --state or Detector.save")
    parser.add_argument(
        "--entity",
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="show this entity's baselines; repeat it to give the --by fields too",
    )
    parser.add_argument("--json", action="store_true", help="print the description as JSON")


def run_command(args: argparse.Namespace) -> int:
    processor = load_processor(args.state)
    description = processor.describe_state()
    if args.entity:
        description["entities"] = _describe_entities(processor, args.entity)
    if args.json:
        print(msgspec.json.encode(description).decode(), flush=True)
    else:
        print(*map(escape_control_characters, _format_lines(description)), sep="\n", flush=True)
    return 0


def _describe_entities(processor: StreamProcessor, assignments: list[str]) -> Any:
    settings, values = processor.detector.settings, dict[str, Any]()
    for assignment in assignments:
        field, separator, value = assignment.partition("=")
        if not separator:
            raise SettingsError(f"--entity {assignment!r} is not FIELD=VALUE, such as card=c-17")
        if values.setdefault(field, value) != value:
            raise SettingsError(f"--entity gives {field!r} both {values[field]!r} and {value!r}")
    if not settings.entities:
        raise SettingsError("--entity: this state has no entity baselines")
    if missing_fields := [field for field in settings.by_fields if field not in values]:
        raise SettingsError(
            f"baselines are kept for each key; add --entity {missing_fields[0]}=VALUE"
        )
    return processor.detector.describe(values).get("entities", {})


def _format_lines(description: Mapping[str, Any]) -> Iterator[str]:
    settings, threshold = description["settings"], description["alert_threshold"]
    window, window_seconds = settings["window"], description["window_seconds"]
    window_text = window if isinstance(window, str) else format_count(window, "event")
    if window_seconds is not None:
        window_text += f", now spanning {format_duration(window_seconds)}"
    rows = {
        "Events learned": f"{description['event_count']:,}",
        "Interval": description["interval"],
        "Window": window_text,
        "Alert rate": settings["threshold"] is None and settings["alert_rate"],
        "Threshold": "none yet: in warm-up" if threshold is None else f"score {threshold:.4f}",
        "Keys": description["key_count"],
        "Incidents": "{incident_count:,}, {open_incident_count:,} open".format_map(description),
        "Suppressed": description["suppressed_count"],
    }
    if labels := description.get("labels"):
        counts = [f"{count:,} {name}" for name, count in labels["label_counts"].items() if count]
        rows["Labels"] = ", ".join(counts) or "none yet"
        rows["Label store"] = format_count(labels["stored_event_count"], "event")
    yield from (f"{title:<16}{value}" for title, value in rows.items() if value)
    defaults = msgspec.to_builtins(Settings())
    changed_settings = {
        name: msgspec.json.encode(value).decode()
        for name, value in settings.items()
        if value != defaults[name]
    }
    yield from _format_section("Settings that differ from the defaults", changed_settings)
    yield from _format_section("Fields", description["field_roles"])
    for field, entity in description.get("entities", {}).items():
        title = f"Baselines of {field} {entity['value']!r}"
        baselines = {name: f"{value:.6g}" for name, value in entity["baselines"].items()}
        count = format_count(entity["event_count"], "event")
        yield from _format_section(
            f"{title}, from {count}", baselines if entity["event_count"] else {}
        )


def _format_section(title: str, values: Mapping[str, str]) -> Iterator[str]:
    yield ""
    yield title if values else f"{title}: none"
    width = min(40, max(map(len, values), default=0))
    yield from (f"  {name:<{width}}  {value}" for name, value in values.items())
