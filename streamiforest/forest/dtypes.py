"""The record dtypes of an ensemble's arrays, and of its scratch buffers.

An ensemble has isolation trees and `MODEL_COUNT` subspace models. Each subspace model is one SIMD
lane, so a field of shape (MODEL_COUNT,) holds one value for each model. Records are grouped in few
arrays because each array argument adds to the cost of a kernel call.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamiforest.array_types import FloatArray, IntArray, RecordArray
from streamiforest.compiler.simd import LANE_COUNT

type Float32Array = NDArray[np.float32]
type SortKeys = NDArray[np.uint64]
"""See `isolation_trees.encode_sort_key`."""

# Input values are clipped to this magnitude, so that no difference of two overflows.
MAX_MAGNITUDE = 1e307

MODEL_COUNT = LANE_COUNT
LANDMARK_COUNT = 32
MODEL_SAMPLE_SIZE = 256
# Quantiles are estimated from a subsample of this size.
QUANTILE_SAMPLE_SIZE = 64
# Covariance is block-diagonal, with this many slots in a block, so that cost is linear in columns.
BLOCK_SIZE = 32
MODE_COUNT = 4  # see `value_masking`

_FLOAT32_PER_MODEL = "f4", (MODEL_COUNT,)

# The status fields that change after construction. Only these are saved.
_LEARNED_STATUS = [
    # What normal rows measure in each model: the squared distance to the nearest landmark, and
    # the squared Mahalanobis distance.
    ("typical_distance", *_FLOAT32_PER_MODEL),
    ("typical_mahalanobis", *_FLOAT32_PER_MODEL),
    ("typical_violation", *_FLOAT32_PER_MODEL),  # the largest in a subsample
    ("tail_gain", *_FLOAT32_PER_MODEL),  # multiplies the tail terms; grows with the column count
    ("landmark_penalties", "f4", (LANDMARK_COUNT, MODEL_COUNT)),  # added to squared distances
    ("random_state", "u8"),
    ("learned_count", "i8"),  # rows learned in all
    ("clock", "f8"),  # one window is `window_length` units
    ("pending_time", "f8"),  # elapsed but not yet on the clock, in windows
    ("pending_tree_count", "f8"),  # trees that are due for replacement
    ("next_tree_index", "i8"),
    ("oldest_row_index", "i8"),  # in the window's ring buffer
    ("row_count", "i8"),  # rows in the window
    ("stride", "i8"),  # the events that each row of the window represents
    ("stride_event_count", "i8"),  # the events that the newest row represents so far
    ("violation_weight", "f8"),  # 1 or 0; see `Ensemble.set_violation_scoring`
]
LEARNED_STATUS_FIELDS = [str(field[0]) for field in _LEARNED_STATUS]

STATUS_DTYPE = np.dtype(
    [
        *_LEARNED_STATUS,
        # Derived from the parameters and the column count.
        ("slot_counts", "u4", (MODEL_COUNT,)),  # the columns of each model
        ("group_size", "i8"),  # the models that partition the columns among them
        ("tree_count", "i8"),
        ("sample_size", "i8"),
        ("depth", "i8"),
        ("features_per_tree", "i8"),
        ("grace_period", "i8"),
        ("window_length", "f8"),
        ("capacity", "i8"),  # rows in the ring buffer
        ("is_enhanced", "?"),
        ("is_timed", "?"),
        ("has_directions", "?"),  # in any column
        ("has_modes", "?"),
    ],
    align=True,
)

COLUMN_DTYPE = np.dtype(
    [
        ("configured_weight", "f8"),  # from `Ensemble.set_weights`
        ("learned_weight", "f8"),  # for trees: from correlation, stationarity and sparsity
        ("last_range", "f8"),  # of the last sample in which the column varied, or 0
        ("median", "f8"),  # of the last sample
        ("direction", "f8"),  # 1 if only high values are anomalous, -1 if only low ones, else 0
        ("mode_bits", "i8"),  # bit m is set if recurring mode m includes this column
        ("mode_centers", "f8", (MODE_COUNT,)),
        ("mode_radii", "f8", (MODE_COUNT,)),
    ],
    align=True,
)

# Slot j holds the j-th column of each model. A value's *position* is (value - center) * scale.
# Where a model has no j-th column, its lane is all zeros and adds nothing to any term.
SLOT_DTYPE = np.dtype(
    [
        ("column_index", "u4", (MODEL_COUNT,)),
        ("center", "f8", (MODEL_COUNT,)),  # the median
        ("scale", "f8", (MODEL_COUNT,)),  # includes the weight; 0 if the column is not used
        ("change_offset", "f8", (MODEL_COUNT,)),  # added to the position if a constant changes
        ("mean", *_FLOAT32_PER_MODEL),  # of positions
        ("inverse_variance", *_FLOAT32_PER_MODEL),
        ("lower_quantile", *_FLOAT32_PER_MODEL),  # the positions at which the tails begin
        ("upper_quantile", *_FLOAT32_PER_MODEL),
        ("tail_slope", *_FLOAT32_PER_MODEL),  # per unit of position
        ("weight_share", *_FLOAT32_PER_MODEL),  # sums to 1 over the model's slots
        ("missing_surprisal", *_FLOAT32_PER_MODEL),  # in bits
        ("landmarks", "u2", (LANDMARK_COUNT // 2, MODEL_COUNT, 2)),  # positions, as bfloat16 pairs
        ("whitening", "f4", (BLOCK_SIZE, MODEL_COUNT)),  # a row of the inverse Cholesky factor
    ],
    align=True,
)


class TreeArrays(NamedTuple):
    """All trees as one implicit heap. Each array has shape (tree_count * 2**depth,).

    Tree t has its root at tree_count + t, and node k has the children 2k and 2k + 1. A row goes
    right if its sort key at `key_indices[k]` exceeds `thresholds[k]`. Separate arrays, unlike
    records, need no index arithmetic in traversal.
    """

    thresholds: SortKeys
    key_indices: NDArray[np.uint32]
    """2 * column, plus 1 if missing values go right."""
    leaf_values: NDArray[np.int16]
    """Leaf k is at k - len(leaf_values). Values are fixed point, so that their sums are exact."""


def create_tree_arrays(node_count: int) -> TreeArrays:
    """Allocate zeroed trees."""
    return TreeArrays(
        np.zeros(node_count, np.uint64),
        np.zeros(node_count, np.uint32),
        np.zeros(node_count, np.int16),
    )


# The fixed-point units of leaf values, for the classic and the enhanced score.
PATH_LENGTH_UNIT = 2.0**-12
SPARSITY_UNIT = 2.0**-8
MAX_SORT_KEY = np.uint64(2**64 - 1)

# Rows are scored in tiles, so that each part of the model is read into the cache once a tile.
TILE_SIZE = 16

# What the trees and the models measure for one row.
MEASUREMENT_DTYPE = np.dtype(
    [
        ("tail", *_FLOAT32_PER_MODEL),  # in bits, summed over slots
        ("extreme_tail", *_FLOAT32_PER_MODEL),
        ("missing_surprisal", *_FLOAT32_PER_MODEL),
        ("missing_share", *_FLOAT32_PER_MODEL),  # the weight share of the missing columns
        ("mahalanobis", *_FLOAT32_PER_MODEL),  # squared
        ("violation", *_FLOAT32_PER_MODEL),  # the largest of any slot
        ("nearest", *_FLOAT32_PER_MODEL),  # the squared distance to a landmark, with its penalty
        ("distances", "f4", (LANDMARK_COUNT, MODEL_COUNT)),  # only for attribution
        ("leaf_sum", "i8"),
        ("has_missing", "?"),
        ("padding", "u1", (119,)),  # to an odd number of cache lines, so that rows use all sets
    ],
    align=True,
)

# One row's value in one slot.
COORDINATE_DTYPE = np.dtype(
    [
        ("centered", *_FLOAT32_PER_MODEL),  # position - mean, imputed if missing
        ("uncertainty", *_FLOAT32_PER_MODEL),  # a bound on the imputation's standard error
        ("whitened", *_FLOAT32_PER_MODEL),
    ],
    align=True,
)

# One slot of the model that is being fitted. Its sample is in time order, and padded with zeros.
SLOT_SAMPLE_DTYPE = np.dtype(
    [
        ("positions", "f4", (MODEL_SAMPLE_SIZE,)),
        # Positions minus their mean. Whitening uses the last BLOCK_SIZE entries.
        ("residuals", "f4", (MODEL_SAMPLE_SIZE + BLOCK_SIZE,)),
        ("landmarks", "f4", (LANDMARK_COUNT,)),  # positions, not yet rounded
        ("weight", "f8"),  # 0 if the column is not used
        ("variance", "f8"),  # 0 if it is constant
        ("discount", "f8"),  # the factor in the weight of a sparse column, or 1 for a dense one
        ("correlation_sum", "f8"),  # of squared correlations within the block
        ("dense_correlation", "f8"),  # the largest of those with a dense column
        ("whitening_weight", "f8"),
        ("squared_norm", "f8"),  # of the residuals, after whitening
        ("padding", "f8"),  # to a multiple of the cache line
    ],
    align=True,
)

# The other buffers for fitting a model.
WORKSPACE_DTYPE = np.dtype(
    [
        ("landmark_distances", "f4", (LANDMARK_COUNT, MODEL_SAMPLE_SIZE)),  # squared, to each row
        ("distances", "f4", (MODEL_SAMPLE_SIZE,)),  # squared
        ("violations", "f4", (MODEL_SAMPLE_SIZE,)),
        ("sorted_values", "f8", (2 * QUANTILE_SAMPLE_SIZE,)),
        ("values", "f8", (2 * MODEL_SAMPLE_SIZE + 1,)),
        ("landmark_rows", "i8", (LANDMARK_COUNT,)),
    ],
    align=True,
)

# A node of the tree that is being built. The root has index 1.
NODE_DTYPE = np.dtype(
    [
        ("start", "i8"),  # the range of its rows in the sample
        ("stop", "i8"),
        ("split_count", "f8"),  # the real splits above it
        ("volume", "f8"),  # its share of space
        ("leaf_value", "f8"),
    ]
)

# A column that the tree may split, and its probability of acceptance in rejection sampling.
CANDIDATE_DTYPE = np.dtype([("column_index", "i8"), ("probability", "f8")])

_CACHE_LINE_BYTES = 64


class ScratchBuffers(NamedTuple):
    """Temporary arrays for scoring one tile on one thread."""

    measurements: RecordArray
    """MEASUREMENT_DTYPE, shape (TILE_SIZE,)."""
    positions: Float32Array
    """Shape (TILE_SIZE, slot_count, MODEL_COUNT). NaN if missing."""
    coordinates: RecordArray
    """COORDINATE_DTYPE, shape (TILE_SIZE, slot_count)."""
    sort_keys: SortKeys
    """Shape (TILE_SIZE, 2 * column_count + 1). Unsplit nodes read key 0 even with no columns."""
    masked_rows: FloatArray
    """Shape (TILE_SIZE, column_count)."""


def create_scratch_buffers(column_count: int, slot_count: int) -> ScratchBuffers:
    """Allocate the buffers for an ensemble of this size."""
    return ScratchBuffers(
        allocate_records(MEASUREMENT_DTYPE, TILE_SIZE),
        allocate_records(np.dtype(np.float32), TILE_SIZE, slot_count, MODEL_COUNT),
        allocate_records(COORDINATE_DTYPE, TILE_SIZE, slot_count),
        np.zeros((TILE_SIZE, 2 * column_count + 1), np.uint64),
        np.zeros((TILE_SIZE, column_count)),
    )


class FittingBuffers(NamedTuple):
    """Temporary arrays for building one tree or fitting one subspace model."""

    row_indices: IntArray
    """Shape (max(sample_size, MODEL_SAMPLE_SIZE),)."""
    masked_rows: FloatArray
    """Shape (len(row_indices), column_count)."""
    split_values: FloatArray
    """Shape (sample_size,)."""
    nodes: RecordArray
    """NODE_DTYPE, shape (2 * 2**depth,)."""
    candidates: RecordArray
    """CANDIDATE_DTYPE, shape (column_count,)."""
    samples: RecordArray
    """SLOT_SAMPLE_DTYPE, shape (slot_count,)."""
    workspace: RecordArray
    """WORKSPACE_DTYPE, shape (1,)."""


def create_fitting_buffers(
    column_count: int, slot_count: int, sample_size: int, depth: int
) -> FittingBuffers:
    """Allocate the buffers for an ensemble of this size."""
    row_count = max(sample_size, MODEL_SAMPLE_SIZE)
    return FittingBuffers(
        np.empty(row_count, np.int64),
        np.empty((row_count, column_count)),
        np.empty(sample_size),
        np.empty(2 << depth, NODE_DTYPE),
        np.empty(column_count, CANDIDATE_DTYPE),
        allocate_records(SLOT_SAMPLE_DTYPE, slot_count),
        allocate_records(WORKSPACE_DTYPE, 1),
    )


def allocate_records(dtype: np.dtype[Any], *shape: int) -> RecordArray:
    """Allocate zeroed records at a cache line boundary, since unaligned vector loads are slow."""
    byte_count = math.prod(shape) * dtype.itemsize
    memory = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE_BYTES)
