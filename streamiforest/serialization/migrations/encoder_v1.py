"""Migration of the event encoder's state from format 1."""

from typing import Any

_FIELD_KEYS = {
    "role": "role",
    "per_owner": "is_group_counter",
    "unit": "log_unit",
    "proposal": "proposed_role",
    "rises": "rise_count",
    "falls": "fall_count",
    "own_rises": "group_rise_count",
    "own_falls": "group_fall_count",
    "could_be_total": "is_nondecreasing_integer",
    "is_unreadable": "has_no_numbers",
    "reviews": "review_count",
    "last_seen": "last_seen_at",
    "values": "review_sample",
}
# A single value could have set format 1's date order, so a few contrary values overturn it.
_DATE_ORDER_VOTES = {"day-first": 4, "month-first": -4}


def migrate_encoder_state(state: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Convert the `intake` section of a detector snapshot."""
    schema, followed, event_count = state["schema"], state["schema"]["followed"], state["n_events"]
    fields = {path: _migrate_field(field, event_count) for path, field in schema["fields"].items()}
    candidates = {
        path: _migrate_field(field, event_count) | {"value_count": len(field["values"])}
        for path, field in schema["candidates"].items()
    }
    widths = [sum(value is not None for value in values.values()) for values, _ in state["held"]]
    return {
        "event_count": event_count,
        "schema": {
            "fields": fields,
            "candidates": candidates,
            "reserved_fields": schema["named"],
            "category_labels": schema["texts"],
            "group_counters": {
                "remaining_event_count": followed["budget"],
                "sample_count": followed["n_noted"],
                "groups": {
                    group_hash: {"last_seen_at": group[0], "last_numbers": group[1]}
                    for group_hash, group in followed["owners"].items()
                },
            },
            "sampled_widths": widths or [len(fields)],
            "median_width": len(fields),
        },
        "time": {
            # The choice between epoch and compact numbers is dropped: each value now shows it.
            "parser": {"day_first_votes": _DATE_ORDER_VOTES.get(state["learned_time_format"], 0)},
            "has_times": state["has_times"],
            "inferred_field": state["found_time"],
        },
        "warmup_events": [
            {"values": values, "timestamp": (seconds, 0.0)} for values, seconds in state["held"]
        ],
        "scopes_entities_by_key": not event_count or bool(state["held"]),
        "keeps_connect_schema": "schema.type" in fields or "schema.type" in candidates,
    }


def _migrate_field(field: dict[str, Any], event_count: int) -> dict[str, Any]:
    migrated = {new_key: field[old_key] for old_key, new_key in _FIELD_KEYS.items()}
    has_values = bool(field["role"] or field["values"])
    return migrated | {
        "first_seen_at": int(has_values),
        "proposed_at": event_count,
        "has_varied": field["role"] is not None,
    }
