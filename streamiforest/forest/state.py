"""An ensemble's saved state, and the checks that it passes before a kernel reads it."""

from typing import Any

import msgspec
import numpy as np

from streamiforest.array_types import RecordArray
from streamiforest.forest.dtypes import MAX_MAGNITUDE, MODE_COUNT, TreeArrays
from streamiforest.forest.parameters import ForestParameters
from streamiforest.forest.sliding_window import MAX_STRIDE
from streamiforest.serialization.container import check_invariant

MAX_COLUMN_WEIGHT = 1e6


class EnsembleState(msgspec.Struct):
    """All that an ensemble needs to continue bit for bit. `dtypes` describes the records."""

    parameters: ForestParameters
    is_timed: bool
    capacity: int
    """The most rows that the window retains."""
    status: np.ndarray
    """The LEARNED_STATUS_FIELDS of STATUS_DTYPE, shape (1,)."""
    window_rows: np.ndarray
    """Shape (row_count, column_count), oldest first."""
    window_times: np.ndarray
    """The clock time of each row, shape (row_count,)."""
    columns: np.ndarray
    slots: np.ndarray
    thresholds: np.ndarray
    key_indices: np.ndarray
    leaf_values: np.ndarray


def check_records(
    status_array: RecordArray, columns: RecordArray, slots: RecordArray, trees: TreeArrays
) -> None:
    """Raise SnapshotError for any value with which a kernel could go out of bounds or not end."""
    for array_name, records in (("status", status_array), ("columns", columns), ("slots", slots)):
        for name in records.dtype.names or ():
            check_invariant(
                np.isfinite(records[name]).all(), f"forest {array_name}.{name} has NaN or infinity"
            )
    status = status_array[0]
    limits = {
        "learned_count": (0, 2**62),
        "clock": (0, np.nextafter(2 * status["window_length"], 0)),
        "pending_time": (0, 1),
        "pending_tree_count": (0, 2 * status["tree_count"]),
        "next_tree_index": (0, status["tree_count"] - 1),
        "oldest_row_index": (0, status["capacity"] - 1),
        "row_count": (min(status["learned_count"], 1), status["capacity"]),
        "violation_weight": (0, 1),
        "stride": (1, MAX_STRIDE),
        "stride_event_count": (0, MAX_STRIDE),
    }
    for name, (minimum, maximum) in limits.items():
        check_range(f"status.{name}", status_array[name], minimum, maximum)
    for name in ("configured_weight", "learned_weight"):
        check_range(f"columns.{name}", columns[name], 0, MAX_COLUMN_WEIGHT)
    check_range("columns.mode_bits", columns["mode_bits"], 0, 2**MODE_COUNT - 1)
    check_range("key_indices", trees.key_indices, 0, max(2 * len(columns) - 1, 0))


def check_range(
    name: str, values: Any, minimum: float = -MAX_MAGNITUDE, maximum: float = MAX_MAGNITUDE
) -> None:
    """Raise SnapshotError if any of `values` is outside [minimum, maximum]. NaN is accepted."""
    invalid = values[(values < minimum) | (values > maximum)].tolist()
    check_invariant(
        not invalid, f"forest {name} has {invalid[:3]}; expected {minimum} to {maximum}"
    )
