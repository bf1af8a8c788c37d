"""Construction and traversal of isolation trees.

All trees are complete and have the same depth, so traversal has no branch on the data.

References
----------
Liu, Ting and Zhou, "Isolation Forest", ICDM 2008.
"""

import math

import numpy as np

from streamiforest.array_types import FloatArray, IntArray, Record, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.compiler.simd import shift_in_bit
from streamiforest.forest.dtypes import (
    MAX_SORT_KEY,
    PATH_LENGTH_UNIT,
    SPARSITY_UNIT,
    FittingBuffers,
    SortKeys,
    TreeArrays,
)
from streamiforest.forest.score_weights import MIN_SPLIT_SHARE
from streamiforest.forest.sliding_window import draw_uniform
from streamiforest.forest.value_masking import sample_training_rows

type NodeIndices = tuple[np.uint64, ...]
"""Unsigned, which avoids Numba's check for negative indices."""

# Bounds the expected number of attempts in rejection sampling of a column.
_MIN_ACCEPTANCE_PROBABILITY = 0.01
_SIGN_BIT = -(2**63)


@compile_without_refcounts
def encode_sort_key(value: float) -> np.uint64:
    """Return an integer with the same order as `value`. Integers compare faster than floats."""
    bits = np.float64(value + 0.0).view(np.int64)
    return np.int64(bits ^ ((bits >> 63) | _SIGN_BIT)).view(np.uint64)


@compile_without_refcounts
def traverse_trees(
    status: Record,
    trees: TreeArrays,
    rows: FloatArray,
    measurements: RecordArray,
    sort_keys: SortKeys,
) -> None:
    """Set `leaf_sum` in `measurements` to the sum of the leaf values that each row reaches.

    Parameters
    ----------
    rows : array of shape (row_count, column_count)
        At most TILE_SIZE rows. NaN means missing.
    measurements, sort_keys
        See `ScratchBuffers`.
    """
    for row_index in range(len(rows)):
        measurements[row_index]["leaf_sum"], keys = 0, sort_keys[row_index]
        # A missing value has a key below all values at the even index, and above at the odd one.
        for column_index in range(rows.shape[1]):
            value = rows[row_index, column_index]
            is_missing, key = math.isnan(value), encode_sort_key(value)
            keys[2 * column_index] = np.uint64(1) if is_missing else key
            keys[2 * column_index + 1] = MAX_SORT_KEY if is_missing else key
    # Ten trees descend together, so that their loads overlap and their indices fit in registers.
    tree_count, first_leaf = status["tree_count"], np.uint64(len(trees.leaf_values))
    remainder_start = 2 * tree_count - tree_count % 10
    for root in range(tree_count, remainder_start, 10):
        for row_index in range(len(rows)):
            keys, leaf_sum = sort_keys[np.uint64(row_index)], 0
            left, right = _list_five_nodes(root), _list_five_nodes(root + 5)
            for _ in range(status["depth"]):
                left, right = (
                    _descend_five_trees(trees, keys, left),
                    _descend_five_trees(trees, keys, right),
                )
            for leaf in left + right:
                leaf_sum += trees.leaf_values[leaf - first_leaf]
            measurements[np.uint64(row_index)]["leaf_sum"] += leaf_sum
    for root in range(remainder_start, 2 * tree_count):
        for row_index in range(len(rows)):
            node = np.uint64(root)
            for _ in range(status["depth"]):
                node = _descend_node(trees, sort_keys[row_index], node)
            measurements[row_index]["leaf_sum"] += trees.leaf_values[node - first_leaf]


@compile_without_refcounts
def _list_five_nodes(k: int) -> NodeIndices:
    return np.uint64(k), np.uint64(k + 1), np.uint64(k + 2), np.uint64(k + 3), np.uint64(k + 4)


@compile_without_refcounts
def _descend_five_trees(trees: TreeArrays, keys: SortKeys, nodes: NodeIndices) -> NodeIndices:
    return (
        _descend_node(trees, keys, nodes[0]),
        _descend_node(trees, keys, nodes[1]),
        _descend_node(trees, keys, nodes[2]),
        _descend_node(trees, keys, nodes[3]),
        _descend_node(trees, keys, nodes[4]),
    )


@compile_without_refcounts
def _descend_node(trees: TreeArrays, keys: SortKeys, node: np.uint64) -> np.uint64:
    """Return the child of `node` that a row with these sort `keys` goes to."""
    return shift_in_bit(node, keys[trees.key_indices[node]] > trees.thresholds[node])


@compile_without_refcounts
def build_tree(
    status_array: RecordArray,
    window: FloatArray,
    columns: RecordArray,
    trees: TreeArrays,
    buffers: FittingBuffers,
    tree_index: int,
) -> None:
    """Replace tree `tree_index` in `trees` with one built on a new sample of `window`.

    For the classic score, a leaf holds its path length divided by c(sample size). For the enhanced
    score it holds its sparsity: log(volume / row count), minus the sample's mean of that.
    """
    status, nodes = status_array[0], buffers.nodes
    window, sample = sample_training_rows(status, columns, window, status["sample_size"], buffers)
    candidates = buffers.candidates[
        : _select_candidate_columns(status, columns, buffers.candidates)
    ]
    leaf_count, level_width = 1 << status["depth"], 1
    _set_node(nodes[1], 0, len(sample), 0.0, 1.0)
    for k in range(1, leaf_count):
        level_width = k if k == 2 * level_width else level_width
        index = (status["tree_count"] + tree_index - 1) * level_width + k
        start, stop, volume = nodes[k]["start"], nodes[k]["stop"], nodes[k]["volume"]
        left_count, share, trees.thresholds[index], trees.key_indices[index] = _split_node(
            status, window, sample[start:stop], buffers.split_values, candidates
        )
        middle = start + left_count
        count = nodes[k]["split_count"] + (middle < stop)
        _set_node(nodes[2 * k], start, middle, count, volume * max(share, MIN_SPLIT_SHARE))
        _set_node(nodes[2 * k + 1], middle, stop, count, volume * max(1 - share, MIN_SPLIT_SHARE))

    mean_sparsity = 0.0
    for k in range(leaf_count):
        leaf = nodes[leaf_count + k]
        row_count = leaf["stop"] - leaf["start"]
        if status["is_enhanced"]:
            leaf["leaf_value"] = math.log(leaf["volume"] / max(row_count, 1))
            mean_sparsity += leaf["leaf_value"] * row_count / len(sample)
        else:
            leaf["leaf_value"] = leaf["split_count"] + _compute_average_path_length(row_count)
    unit = SPARSITY_UNIT
    if not status["is_enhanced"]:
        unit = PATH_LENGTH_UNIT * max(_compute_average_path_length(len(sample)), 1.0)
    for k in range(leaf_count):
        value = nodes[leaf_count + k]["leaf_value"] - mean_sparsity
        trees.leaf_values[tree_index * leaf_count + k] = math.floor(value / unit + 0.5)


@compile_without_refcounts
def _set_node(node: Record, start: int, stop: int, split_count: float, volume: float) -> None:
    node["start"], node["stop"] = start, stop
    node["split_count"], node["volume"] = split_count, volume


@compile_without_refcounts
def _select_candidate_columns(status: Record, columns: RecordArray, candidates: RecordArray) -> int:
    """Write the columns that a tree may split to `candidates`, and count them."""
    count = 0
    for column_index in range(len(columns)):
        candidates[count]["column_index"] = column_index
        count += columns[column_index]["configured_weight"] > 0
    while count > status["features_per_tree"]:
        removed = candidates[int(draw_uniform(status) * count)]
        count -= 1
        removed["column_index"] = candidates[count]["column_index"]
    max_weight = _MIN_ACCEPTANCE_PROBABILITY
    for i in range(count):
        column = columns[candidates[i]["column_index"]]
        learned_weight = column["learned_weight"] if status["is_enhanced"] else 1.0
        candidates[i]["probability"] = column["configured_weight"] * learned_weight
        max_weight = max(max_weight, candidates[i]["probability"])
    for i in range(count):
        probability = candidates[i]["probability"] / max_weight
        candidates[i]["probability"] = max(probability, _MIN_ACCEPTANCE_PROBABILITY)
    return count


@compile_without_refcounts
def _split_node(
    status: Record,
    window: FloatArray,
    sample: IntArray,
    values: FloatArray,
    candidates: RecordArray,
) -> tuple[int, float, np.uint64, int]:
    """Choose a random split for a node, and partition `sample` in place.

    A node whose rows are all equal sends every row left. `values` is a scratch buffer.

    Returns
    -------
    left_count : int
        The rows of `sample` that go left.
    left_share : float
        The share of the column's range that lies left of the threshold.
    threshold, key_index : int
        See `TreeArrays`.
    """
    untried_count = len(candidates) if len(sample) > 1 else 0
    while untried_count:
        choice = candidates[int(draw_uniform(status) * untried_count)]
        if draw_uniform(status) > choice["probability"]:
            continue
        column_index = choice["column_index"]
        minimum, maximum = np.inf, -np.inf
        for i in range(len(sample)):
            value = values[i] = window[np.uint64(sample[i]), np.uint64(column_index)]
            minimum = value if value < minimum else minimum
            maximum = value if value > maximum else maximum
        if minimum < maximum:
            left_share = draw_uniform(status)
            threshold = minimum + left_share * (maximum - minimum)
            threshold = threshold if threshold < maximum else minimum
            left_count, value = 0, threshold
            for i in range(len(sample)):
                # A missing value follows the previous row, so the sides get them in proportion.
                value = value if math.isnan(values[i]) else values[i]
                sample[i], sample[np.uint64(left_count)] = sample[np.uint64(left_count)], sample[i]
                left_count += value <= threshold
            missing_goes_right = draw_uniform(status) * len(sample) >= left_count
            key_index = 2 * column_index + missing_goes_right
            return left_count, left_share, encode_sort_key(threshold), key_index
        untried_count -= 1
        last = candidates[untried_count]
        choice["column_index"], last["column_index"] = last["column_index"], column_index
        choice["probability"], last["probability"] = last["probability"], choice["probability"]
    return len(sample), 1.0, MAX_SORT_KEY, 0


@compile_without_refcounts
def _compute_average_path_length(row_count: int) -> float:
    """Return c(n) = 2 H(n - 1) - 2 (n - 1) / n, the mean depth in a random tree of n rows."""
    path_length = 0.0
    for i in range(2, row_count + 1):
        path_length += 2 / i
    return path_length
