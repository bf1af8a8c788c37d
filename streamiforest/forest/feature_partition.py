"""Assignment of columns to subspace models.

Up to BLOCK_SIZE columns, every model has them all. Beyond that the models form groups, and each
group partitions the columns among its models, so that a model stays small and a group still covers
every column. The initial partition is pseudo-random.

A correlation is modelled only within one block of one model, so correlated columns are then
swapped into the same block. Correlation here is the agreement in sign of two columns' differences
between successive sampled rows, a variant of Kendall's tau. It is insensitive to scale, outliers
and slow drift, and costs a few population counts for each pair.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamiforest.array_types import BoolArray, FloatArray, IntArray, Record, RecordArray
from streamiforest.compiler.decorators import compile_kernel, compile_without_refcounts
from streamiforest.forest.dtypes import BLOCK_SIZE, MODEL_COUNT, SLOT_DTYPE, Float32Array
from streamiforest.forest.sliding_window import get_row_index

type BitMatrix = NDArray[np.uint64]
"""Shape (_WORD_COUNT, column_count): for each column, one bit for each sampled row."""

_TARGET_SLOT_COUNT = 16
# There are at least two groups, so that no column depends on one sample.
_MAX_GROUP_SIZE = MODEL_COUNT // 2
# Adjacent columns are the most likely to be related, so they are assigned in runs of this length.
_RUN_LENGTH = 3

_WORD_COUNT = 4
# In standard deviations. Chance seldom reaches this, even among a million pairs.
_MIN_SIGNIFICANCE = 5.5
# A column changes its block only for this much more correlation, so that the partition converges.
_MIN_CORRELATION_GAIN = 0.2
# The columns that search for a partner in one call, so that cost is linear in the column count.
_MAX_SEARCH_COUNT = 1024
# Its multiples are evenly distributed modulo 1, so that every column is searched in time.
_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


def compute_group_size(column_count: int) -> int:
    """Return the number of models that partition the columns among them: a power of two."""
    group_size = 1
    if column_count > BLOCK_SIZE:
        while column_count > group_size * _TARGET_SLOT_COUNT and group_size < _MAX_GROUP_SIZE:
            group_size *= 2
    return group_size


def partition_features(column_count: int) -> list[IntArray]:
    """Return each model's initial columns. At one group size, more columns only extend them."""
    group_size, column_indices = compute_group_size(column_count), np.arange(column_count)
    group_count = MODEL_COUNT // group_size
    # Each round gives two runs to each model of a group. NumPy keeps RandomState's output fixed.
    round_count = (column_count // _RUN_LENGTH + 1) // (2 * group_size) + 1
    priorities = np.random.RandomState(0).random_sample((round_count, group_count, 2 * group_size))
    partition = []
    for group_index in range(group_count):
        # Groups offset their runs differently, so that any two adjacent columns share some model.
        run_indices = (column_indices + group_index % _RUN_LENGTH) // _RUN_LENGTH
        owners = (priorities[:, group_index].argsort() % group_size).ravel()[run_indices]
        partition += [column_indices[owners == member] for member in range(group_size)]
    return partition


def is_valid_partition(
    status_array: RecordArray, initial_indices: IntArray, column_indices: IntArray
) -> bool:
    """Test whether `column_indices` differs from `initial_indices` only by swaps within groups.

    Both have shape (slot_count, MODEL_COUNT).
    """
    group_size = status_array["group_size"][0]
    is_movable = _find_occupied_slots(status_array, len(column_indices)) & (group_size > 1)
    for group_index in range(MODEL_COUNT // group_size):
        mask = is_movable & (np.arange(MODEL_COUNT) // group_size == group_index)
        if not np.array_equal(np.sort(column_indices[mask]), np.sort(initial_indices[mask])):
            return False
    return np.array_equal(column_indices[~is_movable], initial_indices[~is_movable])


def clear_column_slots(status_array: RecordArray, slots: RecordArray, column_index: int) -> None:
    """Zero the statistics of a column in every model."""
    is_match = slots["column_index"] == column_index
    slot_indices, model_indices = np.nonzero(
        _find_occupied_slots(status_array, len(slots)) & is_match
    )
    for slot_index, model_index in zip(slot_indices, model_indices, strict=True):
        # The later slots of its block were whitened against it, and are disabled until the refit.
        if slots["weight_share"][slot_index, model_index] > 0:
            block_stop = slot_index - slot_index % BLOCK_SIZE + BLOCK_SIZE
            slots["whitening"][slot_index:block_stop, :, model_index] = 0
    for name in set(SLOT_DTYPE.names or ()) - {"column_index"}:
        model_axis = min(slots[name].ndim - 1, 2)
        np.moveaxis(slots[name], model_axis, 1)[slot_indices, model_indices] = 0


def _find_occupied_slots(status_array: RecordArray, slot_count: int) -> BoolArray:
    is_occupied: BoolArray = np.arange(slot_count)[:, None] < status_array["slot_counts"]
    return is_occupied


@compile_kernel
def regroup_correlated_features(
    status_array: RecordArray,
    window: FloatArray,
    columns: RecordArray,
    slots: RecordArray,
    first_model: int,
) -> int:
    """Move each column of one group into the block of its most correlated column.

    `first_model` is the group's first model. Returns a bit mask of the models whose columns
    changed, and which must be fitted again.
    """
    status, column_count = status_array[0], len(columns)
    changes = np.zeros((_WORD_COUNT, column_count), np.uint64)
    increases = np.zeros((_WORD_COUNT, column_count), np.uint64)
    _sketch_differences(status, window, np.full(column_count, np.nan), changes, increases)
    inverse_norms = np.zeros(column_count, np.float32)
    for j in range(column_count):
        change_count = _count_agreement(changes, increases, j, j)[1]
        if change_count and columns[j]["configured_weight"] > 0:
            inverse_norms[j] = 1 / np.sqrt(change_count)

    # For each column: slot_index * MODEL_COUNT + model_index, and its highest correlation there.
    locations = np.empty(column_count, np.int64)
    max_correlations = np.zeros(column_count, np.float32)
    for model_index in range(first_model, first_model + status["group_size"]):
        for j in range(status["slot_counts"][model_index]):
            column = int(np.int64(slots[j]["column_index"][model_index]))
            locations[column] = j * MODEL_COUNT + model_index
            for earlier in range(j - j % BLOCK_SIZE, j):
                other = int(np.int64(slots[earlier]["column_index"][model_index]))
                agreement = _count_agreement(changes, increases, column, other)[0]
                correlation = agreement * inverse_norms[column] * inverse_norms[other]
                max_correlations[column] = max(max_correlations[column], correlation)
                max_correlations[other] = max(max_correlations[other], correlation)

    changed_mask, correlations = 0, np.empty(column_count, np.float32)
    first_column = int(status["learned_count"] % 2**32 * _GOLDEN_RATIO_CONJUGATE % 1 * column_count)
    for step in range(min(column_count, _MAX_SEARCH_COUNT)):
        column = (first_column + step) % column_count
        if not inverse_norms[column] or max_correlations[column] > 1 - _MIN_CORRELATION_GAIN:
            continue
        for other in range(column_count):
            agreement = _count_agreement(changes, increases, column, other)[0]
            correlations[other] = agreement * inverse_norms[column] * inverse_norms[other]
        correlations[column], partner = 0, 0
        for other in range(column_count):
            if correlations[other] > correlations[partner]:
                partner = other
        agreement, change_count = _count_agreement(changes, increases, column, partner)
        if agreement * agreement > _MIN_SIGNIFICANCE**2 * change_count:
            for source, target in ((column, partner), (partner, column)):
                model_mask = _move_to_block(
                    status,
                    slots,
                    locations,
                    max_correlations,
                    source,
                    target,
                    correlations[partner],
                )
                changed_mask |= model_mask
                if model_mask:
                    break
    return changed_mask


@compile_without_refcounts
def _sketch_differences(
    status: Record,
    window: FloatArray,
    last_values: FloatArray,
    changes: BitMatrix,
    increases: BitMatrix,
) -> None:
    """For evenly spaced rows, set whether each value differs from, and exceeds, the previous one.

    `last_values` starts as NaN, and holds each column's last present value.
    """
    step_count = min(64 * _WORD_COUNT, status["row_count"])
    for step in range(step_count):
        row = window[get_row_index(status, step * status["row_count"] // step_count)]
        change_words, increase_words = changes[step // 64], increases[step // 64]
        bit_index = np.uint64(step % 64)
        for j in range(len(last_values)):
            is_higher, is_lower = row[j] > last_values[j], row[j] < last_values[j]
            change_words[j] |= np.uint64(is_higher | is_lower) << bit_index
            increase_words[j] |= np.uint64(is_higher) << bit_index
            last_values[j] = last_values[j] if math.isnan(row[j]) else row[j]


@compile_without_refcounts
def _count_agreement(
    changes: BitMatrix, increases: BitMatrix, column: int, other: int
) -> tuple[int, int]:
    """Return |concordant - discordant| steps of two columns, and the steps where both changed."""
    left, right = np.uint64(column), np.uint64(other)
    change_count = discordant_count = 0
    for word in range(_WORD_COUNT):
        both = changes[word, left] & changes[word, right]
        change_count += _count_bits(both)
        discordant_count += _count_bits(both & (increases[word, left] ^ increases[word, right]))
    return abs(change_count - 2 * discordant_count), change_count


@compile_without_refcounts
def _count_bits(word: np.uint64) -> int:
    """Return the population count. LLVM compiles this loop to one instruction."""
    count = 0
    while word:
        word &= word - np.uint64(1)
        count += 1
    return count


@compile_without_refcounts
def _move_to_block(
    status: Record,
    slots: RecordArray,
    locations: IntArray,
    max_correlations: Float32Array,
    source: int,
    target: int,
    correlation: float,
) -> int:
    """Swap column `source` with the least correlated column in the block of column `target`.

    Both swapped columns must now have a correlation clearly below `correlation`. Returns a bit
    mask of the two models, or 0 if nothing was swapped.
    """
    model_index, slot_index = locations[target] % MODEL_COUNT, locations[target] // MODEL_COUNT
    block_start, limit = slot_index - slot_index % BLOCK_SIZE, correlation - _MIN_CORRELATION_GAIN
    if not max_correlations[source] < limit:
        return 0
    evicted = target
    for j in range(block_start, min(block_start + BLOCK_SIZE, status["slot_counts"][model_index])):
        other = slots[j]["column_index"][model_index]
        if other != target and max_correlations[other] < limit:
            evicted, limit = other, max_correlations[other]
    if evicted == target:
        return 0
    locations[source], locations[evicted] = locations[evicted], locations[source]
    for column in (source, evicted):
        slot = slots[locations[column] // MODEL_COUNT]
        slot["column_index"][locations[column] % MODEL_COUNT] = column
    max_correlations[source], max_correlations[evicted] = correlation, 0
    max_correlations[target] = max(max_correlations[target], correlation)
    model_mask: int = 1 << model_index | 1 << locations[evicted] % MODEL_COUNT
    return model_mask
