"""Migration of a detector's state from format 1."""

from typing import Any

import numpy as np

from streamiforest.serialization.migrations.encoder_v1 import migrate_encoder_state
from streamiforest.serialization.migrations.entities_v1 import migrate_entity_state
from streamiforest.serialization.migrations.layout_v1 import (
    LayoutV1,
    build_records,
    convert_to_records,
    split_last_axis,
    unpack_arrays,
)
from streamiforest.serialization.migrations.model_v1 import (
    migrate_model_state,
    migrate_series_state,
)


def migrate_detector_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the body of a `Detector` snapshot."""
    settings = state["settings"]
    layout = LayoutV1(settings, state["intake"]["schema"]["fields"])
    incidents = _migrate_incidents(state)
    return {
        # False was the default, so it becomes the present default.
        "settings": settings | {"series": settings["series"] or None},
        "encoder": migrate_encoder_state(state["intake"], settings),
        "features": _migrate_features(state, layout),
        "shared_model": migrate_model_state(state["model"]),
        "keyed_models": _migrate_keyed_models(state["keys"], layout),
        "alerts": {"incidents": incidents},
    }


def _migrate_features(detector_state: dict[str, Any], layout: LayoutV1) -> dict[str, Any]:
    state, settings = detector_state["context"], detector_state["settings"]
    clock, counters, *entity_arrays = unpack_arrays(state["arrays"])
    groups, *entity_tables = unpack_arrays([table["rows"] for table in state["tables"]])
    history_start = 2 + sum(key[0] == "group_counter" for key in layout.numbers)
    clock_fields = (
        "current_time",
        "elapsed_seconds",
        "jump_count",
        "jump_cooldown_count",
        "time_count",
    )
    entity_states = map(
        migrate_entity_state, entity_tables, entity_arrays[::2], entity_arrays[1::2], strict=True
    )
    return {
        "field_values": {
            "clock": build_records(
                (1,),
                recent_times=clock[None, :5],
                **split_last_axis(clock[None, 5:], *clock_fields),
            ),
            "counters": convert_to_records(counters, "last_value", recent_increments=3),
            "groups": {
                "keys": groups[:, 0],
                "arrays": {
                    "event_counts": groups[:, 1:2],
                    "counter_values": groups[:, 2:history_start],
                },
            },
        },
        "entities": dict(zip(settings["entities"], entity_states, strict=True)),
        "time_series": migrate_series_state(
            groups[:, 0], groups[:, history_start:], len(layout.numbers), detector_state
        ),
    }


def _migrate_keyed_models(state: dict[str, Any], layout: LayoutV1) -> dict[str, Any]:
    is_category = np.array([key[0] == "category" for key in layout.keys])

    def migrate_rows(data: bytes) -> bytes:
        rows = np.frombuffer(data).reshape(-1, len(layout.keys))
        return np.where(is_category, np.abs(rows), rows).tobytes()  # new values were negated

    return {
        "models": [
            {"key": key, "last_event_count": count, "model": migrate_model_state(model)}
            for key, count, model in state["models"]
        ],
        "buffers": [
            {"key": key, "first_event_count": count, "rows": migrate_rows(rows)}
            for key, count, rows in state["waiting"]
        ],
        "buffer_columns": layout.keys,
    }


def _migrate_incidents(state: dict[str, Any]) -> dict[str, Any]:
    """Keep the numbering, and reopen each group's latest incident if it could still continue."""
    settings, event_count = state["settings"], state["intake"]["n_events"]
    group_event_counts = {0.0: float(event_count)}
    if settings["by"] is not None or settings["entities"]:
        (table,) = unpack_arrays([state["context"]["tables"][settings["by"] is None]["rows"]])
        group_event_counts = dict(table[:, :2].tolist())
    open_incidents = []
    for group_hash, number, peak, seen_count, time, fields in state["incidents"]["latest"]:
        quiet_count = group_event_counts.get(group_hash, np.inf) - seen_count
        if 0 <= quiet_count < 30:
            time = time if state["intake"]["has_times"] else None
            open_incidents.append(
                {"number": number, "group_hash": group_hash, "key": {}, "alert_count": 1}
                | {"last_index": event_count}
                | {"start_time": time, "last_time": time, "quiet_count": int(quiet_count)}
                | {"fields": fields, "covered_fields": fields}
                | {"peak_severity": peak, "paged_severity": peak}
            )
    return {"incident_count": state["incidents"]["n_opened"], "open_incidents": open_incidents}
