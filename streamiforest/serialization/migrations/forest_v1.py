"""Migration of a forest's state from format 1, which stored each record as raw bytes."""

from typing import Any

import numpy as np
from numpy.lib.recfunctions import require_fields

from streamiforest.serialization.array_codec import unpack_array

# The memory layouts of format 1, under the field names of format 2.
_PER_MODEL = (16,)
_STATUS_LAYOUT = [
    ("typical_distance", "<f4", _PER_MODEL),
    ("typical_mahalanobis", "<f4", _PER_MODEL),
    ("tail_gain", "<f4", _PER_MODEL),
    ("landmark_penalties", "<f4", (32, 16)),
    ("derived", "u1", (16 * 4 + 9 * 8,)),  # recomputed from the parameters
    ("capacity", "<i8"),
    ("random_state", "<u8"),
    ("learned_count", "<i8"),
    ("clock", "<f8"),
    ("pending_time", "<f8"),
    ("pending_tree_count", "<f8"),
    ("next_tree_index", "<i8"),
    ("oldest_row_index", "<i8"),
    ("row_count", "<i8"),
    ("stride", "<i8"),
    ("stride_event_count", "<i8"),
]
_COLUMN_LAYOUT = [("configured_weight", "<f8"), ("learned_weight", "<f8"), ("last_range", "<f8")]
_SLOT_LAYOUT = [
    ("column_index", "<u4", _PER_MODEL),
    ("center", "<f8", _PER_MODEL),
    ("scale", "<f8", _PER_MODEL),
    ("change_offset", "<f8", _PER_MODEL),
    ("mean", "<f4", _PER_MODEL),
    ("lower_quantile", "<f4", _PER_MODEL),
    ("upper_quantile", "<f4", _PER_MODEL),
    ("tail_slope", "<f4", _PER_MODEL),
    ("weight_share", "<f4", _PER_MODEL),
    ("missing_surprisal", "<f4", _PER_MODEL),
    ("landmarks", "<u2", (16, 16, 2)),
    ("whitening", "<f4", (32, 16)),
]
_NODE_LAYOUT = [("threshold", "<i8"), ("key_index", "<u4"), ("leaf_values", "<i2", (2,))]

# Fields that format 2 adds. They have no effect until learning fills them in.
_ADDED_STATUS_FIELDS = [("typical_violation", "<f4", _PER_MODEL), ("violation_weight", "<f8")]
_ADDED_COLUMN_FIELDS = [
    ("median", "<f8"),
    ("direction", "<f8"),
    ("mode_bits", "<i8"),
    ("mode_centers", "<f8", (4,)),
    ("mode_radii", "<f8", (4,)),
]
_ADDED_SLOT_FIELDS = [("inverse_variance", "<f4", _PER_MODEL)]


def migrate_estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the body of a `StreamingIsolationForest` snapshot."""
    names = state["names"]
    return {
        "ensemble": migrate_ensemble_state(state["forest"]),
        "column_allocator": {
            "column_indices": names["columns"],
            "occurrence_counts": names["waiting"],
            "last_reclaim_count": names["swept_at"],
        },
        "n_jobs": state["n_jobs"],
    }


def migrate_ensemble_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the state of one ensemble. Its arrays are returned unpacked."""
    status = _decode_records(state["status"], _STATUS_LAYOUT, _ADDED_STATUS_FIELDS)
    status["typical_violation"] = np.finfo(np.float32).max
    status["violation_weight"] = 1
    learned_fields = [name for name in status.dtype.names if name not in ("derived", "capacity")]
    nodes = _decode_records(state["nodes"], _NODE_LAYOUT, [])
    window = unpack_array(state["window"])
    return {
        "parameters": state["parameters"],
        "is_timed": state["timed"],
        "capacity": int(status["capacity"][0]),
        "status": status[learned_fields],
        "window_rows": window[:, :-1],
        "window_times": window[:, -1],
        "columns": _decode_records(state["columns"], _COLUMN_LAYOUT, _ADDED_COLUMN_FIELDS),
        "slots": _decode_records(state["seats"], _SLOT_LAYOUT, _ADDED_SLOT_FIELDS),
        "thresholds": nodes["threshold"].astype(np.uint64) ^ np.uint64(2**63),  # now unsigned
        "key_indices": nodes["key_index"],
        "leaf_values": nodes["leaf_values"][len(nodes) // 2 :].ravel(),  # held by the last level
    }


def _decode_records(packed: Any, layout: list[Any], added_fields: list[Any]) -> Any:
    records = np.frombuffer(unpack_array(packed).tobytes(), layout)
    return require_fields(records, np.dtype(layout + added_fields))
