"""A slow and direct computation of one row's score from an ensemble's exported state."""

import math
import struct

import numpy as np

from streamiforest.forest import feature_partition, score_weights
from streamiforest.forest.dtypes import BLOCK_SIZE, MAX_SORT_KEY, MODEL_COUNT


def compute_average_path_length(n):
    return 2 * sum(1 / i for i in range(1, n)) - 2 * (n - 1) / n if n > 1 else 0.0


def decode_threshold(key):
    if key == MAX_SORT_KEY:
        return math.inf
    return struct.unpack("d", struct.pack("Q", key - 2**63 if key >= 2**63 else 2**64 - 1 - key))[0]


def traverse_tree(state, tree_index, row):
    """Return the leaf that `row` reaches, the real splits on its path, and the leaf's value."""
    node_index, split_count = state.parameters.n_trees + tree_index, 0
    for _ in range(state.parameters.depth):
        column_index, missing_goes_right = divmod(int(state.key_indices[node_index]), 2)
        value, threshold = row[column_index], decode_threshold(int(state.thresholds[node_index]))
        goes_right = int(missing_goes_right if math.isnan(value) else value > threshold)
        node_index, split_count = 2 * node_index + goes_right, split_count + (threshold < math.inf)
    return node_index, split_count, int(state.leaf_values[node_index - len(state.leaf_values)])


def approximate_log2(value):
    """Interpolate linearly between powers of two."""
    fraction, exponent = math.frexp(value)
    return exponent - 2 + 2 * fraction


def decode_landmarks(slots, model_index):
    bfloat16 = slots["landmarks"][:, :, model_index].reshape(len(slots), -1)
    return (bfloat16.astype(np.uint32) << 16).view(np.float32).T.astype(float)


def build_whitening_matrix(slots, model_index):
    matrix = np.zeros((len(slots), len(slots)))
    for j, slot in enumerate(slots):
        matrix[j, j - j % BLOCK_SIZE : j + 1] = slot["whitening"][: j % BLOCK_SIZE + 1, model_index]
    return matrix


def measure_model(state, model_index, row):
    """Return two distance ratios, missing share, column bits, extreme tail and violation."""
    status = state.status[0]
    slots = state.slots[: len(feature_partition.partition_features(len(row))[model_index])]
    lane = {
        name: slots[name][:, model_index] for name in slots.dtype.names if slots[name].ndim == 2
    }
    differences = row[lane["column_index"]] - lane["center"]
    is_missing = np.isnan(differences)
    positions = differences * lane["scale"] + np.sign(differences) * lane["change_offset"]

    distances = np.nansum((decode_landmarks(slots, model_index) - positions) ** 2, axis=1)
    distance = (distances + status["landmark_penalties"][:, model_index]).min()

    matrix, centered = build_whitening_matrix(slots, model_index), positions - lane["mean"]
    uncertainties = np.zeros(len(slots))
    for j in np.flatnonzero(is_missing):
        centered[j] = -(matrix[j, :j] @ centered[:j]) / max(matrix[j, j], 1e-6)
        uncertainties[j] = (1 + abs(matrix[j]) @ uncertainties) / max(matrix[j, j], 1e-6)
    squares = np.where(is_missing, 0, matrix @ centered / (1 + abs(matrix) @ uncertainties)) ** 2
    mahalanobis = squares.sum()
    violation = (squares / (centered**2 * lane["inverse_variance"] + 8)).max()
    violation_bits = approximate_log2(max(violation / status["typical_violation"][model_index], 1))

    bits, extreme_tail = 0.6 * lane["missing_surprisal"][is_missing].sum(), 0.0
    for j in np.flatnonzero(~is_missing):
        below = lane["lower_quantile"][j] - positions[j]
        excess = max(below, positions[j] - lane["upper_quantile"][j], 0)
        tail = approximate_log2(1 + excess * lane["tail_slope"][j])
        weight = lane["weight_share"][j] * status["tail_gain"][model_index]
        bits += weight * (0.25 * tail + 1.3 * np.clip(tail - 0.4, 0, 0.8))
        extreme_tail += weight * np.clip(tail - 1.2, 0, 1.5)
    return (
        distance / status["typical_distance"][model_index],
        mahalanobis / status["typical_mahalanobis"][model_index],
        lane["weight_share"][is_missing].sum(),
        bits,
        extreme_tail,
        max(violation_bits - 0.5, 0),
    )


def compute_model_terms(state, row):
    """Yield each model's bits, extreme tail and violation level."""
    group_size = feature_partition.compute_group_size(len(row))
    measured = np.array([measure_model(state, index, row) for index in range(MODEL_COUNT)])
    for index, (distance, _, missing_share, bits, extreme_tail, _) in enumerate(measured):
        group = measured[index - index % group_size :][:group_size]
        distance_bits = approximate_log2(distance + missing_share + 0.5) / 2
        if group_size == 1:
            mahalanobis_bits = approximate_log2(max(group[0, 1], 1))
        else:
            mahalanobis_bits = approximate_log2(max((group[:, 1] ** 2).mean(), 1)) / 2
        excess_bits = max(mahalanobis_bits - 2 * max(distance_bits, 0), 0)
        yield distance_bits + 0.45 * excess_bits + bits, extreme_tail, min(group[:, 5].sum(), 1)


def compute_score(state, row):
    leaf_values = [traverse_tree(state, index, row)[2] for index in range(state.parameters.n_trees)]
    if state.parameters.scoring == "classic":
        return 2 ** -(np.mean(leaf_values) / 4096)
    sparsity = np.mean(leaf_values) / 256
    bits, extreme_tail, violation = np.mean(list(compute_model_terms(state, row)), axis=0)
    tree_term = 0.08 * sparsity + 0.38 * max(sparsity - 1, 0)
    raw_score = 1.5 + tree_term + 1.75 * math.asinh(bits / 1.75) + 1.25 * extreme_tail
    raw_score += 0.9 * violation**2 * max(4.5 - raw_score, 0)
    return raw_score**2 / (raw_score**2 + score_weights.SQUARED_MIDPOINT)
