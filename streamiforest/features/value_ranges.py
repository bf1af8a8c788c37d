"""Each forest column's range over the last few windows, and how far a value exceeds it."""

import math
from collections.abc import Sequence

import numpy as np

from streamiforest.array_types import Record, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.schema.feature_layout import NUMERIC_KINDS, FeatureKey
from streamiforest.statistics.record_arrays import create_records
from streamiforest.statistics.robust_estimators import MAX_MAGNITUDE

BLOCKS_PER_EPOCH = 32

VALUE_RANGE_DTYPE = np.dtype(
    [
        ("value_count", "f8"),
        ("minimum", "f8"),  # over this epoch and the previous one
        ("maximum", "f8"),
        ("epoch_minimum", "f8"),
        ("epoch_maximum", "f8"),
        ("warmup_blocks_remaining", "f8"),  # until the forest has learned a late or sparse column
        ("is_tracked", "?"),
    ],
    align=True,
)
_MIN_VALUE_COUNT = 60
_MIN_WARMUP_VALUE_COUNT = 4
_MAX_MAGNITUDE_RATIO = 1e4
# The forest's samples hold too few values of a column that is in a smaller share of events.
_MIN_DENSITY = 1 / 16
# These set new records too easily for a record to mean anything.
_UNTRACKED_KINDS = ("shift", "volatility", "hour_rarity")


def create_value_ranges(keys: Sequence[FeatureKey | None], warmup_block_count: int) -> RecordArray:
    """Create empty ranges. Numbers warm up for `warmup_block_count` blocks; None is unused."""
    return create_records(
        len(keys),
        VALUE_RANGE_DTYPE,
        value_count=0,
        minimum=np.inf,
        maximum=-np.inf,
        epoch_minimum=np.inf,
        epoch_maximum=-np.inf,
        warmup_blocks_remaining=[
            warmup_block_count * bool(key and key.kind in NUMERIC_KINDS) for key in keys
        ],
        is_tracked=[bool(key and key.kind not in _UNTRACKED_KINDS) for key in keys],
    )


def compute_mean_value_count(ranges: RecordArray) -> float:
    """Return the mean number of values that a tracked column has had."""
    counts = ranges["value_count"][ranges["is_tracked"]]
    return float(counts.mean()) if len(counts) else math.inf


def advance_value_ranges(
    ranges: RecordArray, closed_block_count: float, event_count: float
) -> None:
    """Count one block. At the end of an epoch, forget the epoch before it."""
    is_sparse = ranges["value_count"] < _MIN_DENSITY * event_count
    ranges["warmup_blocks_remaining"] = np.maximum(ranges["warmup_blocks_remaining"] - 1, is_sparse)
    if not closed_block_count % BLOCKS_PER_EPOCH:
        ranges["minimum"], ranges["maximum"] = ranges["epoch_minimum"], ranges["epoch_maximum"]
        ranges["epoch_minimum"], ranges["epoch_maximum"] = np.inf, -np.inf


@compile_without_refcounts
def compute_range_exceedance(value_range: Record, value: float) -> tuple[float, float]:
    """Compute the distance of `value` from a VALUE_RANGE_DTYPE record's range.

    Returns
    -------
    exceedance : float
        In range widths, at most 1e6. 0 if `value` is NaN or in range, or values are too few.
    surprisal : float
        In nats. Nonzero only in warm-up, when the forest cannot yet score the column.
    """
    low, high, count = value_range["minimum"], value_range["maximum"], value_range["value_count"]
    if not (value < low or value > high) or not (value_range["is_tracked"] and low <= high):
        return 0.0, 0.0
    is_warming_up = value_range["warmup_blocks_remaining"] > 0
    exceedance = min(max(low - value, value - high) / (high - low or abs(high) or 1.0), 1e6)
    if not count >= (_MIN_WARMUP_VALUE_COUNT if is_warming_up else _MIN_VALUE_COUNT):
        # A few values give no width, but they do give a magnitude.
        magnitude = max(abs(low), abs(high))
        if not (is_warming_up and 0 < _MAX_MAGNITUDE_RATIO * magnitude < abs(value)):
            return 0.0, 0.0
    if is_warming_up and exceedance > 2:
        return exceedance, math.log(count) + 2 * math.log(1 + exceedance)
    return exceedance, 0.0


@compile_without_refcounts
def update_value_range(value_range: Record, value: float) -> None:
    """Extend the range. NaN is skipped, as is a value that no later one could exceed."""
    if abs(value) < MAX_MAGNITUDE:
        value_range["value_count"] += 1
        value_range["minimum"] = min(value_range["minimum"], value)
        value_range["maximum"] = max(value_range["maximum"], value)
        value_range["epoch_minimum"] = min(value_range["epoch_minimum"], value)
        value_range["epoch_maximum"] = max(value_range["epoch_maximum"], value)
