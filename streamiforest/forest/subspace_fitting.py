"""Fitting one subspace model to a sample of the window. `subspace_scoring` describes the model.

In these kernels `slots` is cut to the model's own slots, and only lane `model_index` is written.
The sample has `row_count` <= MODEL_SAMPLE_SIZE rows. `samples` holds its record of
SLOT_SAMPLE_DTYPE for each slot, and `workspace` is a record of WORKSPACE_DTYPE.
"""

import math

import numpy as np

from streamiforest.array_types import FloatArray, IntArray, Record, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.compiler.simd import (
    LANE_COUNT,
    Vector,
    add_product,
    broadcast_scalar,
    load_vector,
    select_maximum,
    select_minimum,
    store_vector,
    sum_lanes,
)
from streamiforest.forest import score_weights
from streamiforest.forest.column_statistics import (
    compute_moments,
    compute_sparsity_discount,
    fit_column_scale,
    sample_column,
    sort_subsample,
)
from streamiforest.forest.dtypes import (
    BLOCK_SIZE,
    LANDMARK_COUNT,
    MODEL_SAMPLE_SIZE,
    FittingBuffers,
    Float32Array,
)
from streamiforest.forest.sliding_window import draw_uniform
from streamiforest.forest.value_masking import sample_training_rows

# A column has its full weight from this many values in the sample.
_FULL_WEIGHT_VALUE_COUNT = 32
# Bounds 1 - leverage, by which an in-sample residual is smaller than a leave-one-out residual.
_MIN_SHRINKAGE = 0.02
_SAMPLE_VECTOR_COUNT = MODEL_SAMPLE_SIZE // LANE_COUNT
_RESIDUAL_VECTOR_COUNT = (MODEL_SAMPLE_SIZE + BLOCK_SIZE) // LANE_COUNT


@compile_without_refcounts
def fit_subspace_model(
    status_array: RecordArray,
    window: FloatArray,
    columns: RecordArray,
    slots: RecordArray,
    buffers: FittingBuffers,
    model_index: int,
) -> None:
    """Replace model `model_index` with one fitted to a new sample of `window`."""
    status, samples, workspace = status_array[0], buffers.samples, buffers.workspace[0]
    window, row_indices = sample_training_rows(status, columns, window, MODEL_SAMPLE_SIZE, buffers)
    slots, row_count = slots[: status["slot_counts"][model_index]], len(row_indices)
    _standardize_sample(
        status, columns, slots, samples, model_index, window, row_indices, workspace
    )
    _compute_weights(status, columns, slots, samples, model_index, row_count)
    _apply_weights(status, columns, slots, samples, model_index)
    _fit_whitening(slots, samples, model_index, row_count)
    _fit_typical_residuals(status, slots, samples, model_index, row_count, workspace)
    _select_landmarks(status, slots, samples, model_index, row_count, workspace)


@compile_without_refcounts
def _standardize_sample(
    status: Record,
    columns: RecordArray,
    slots: RecordArray,
    samples: RecordArray,
    model_index: int,
    window: FloatArray,
    row_indices: IntArray,
    workspace: Record,
) -> None:
    """Fit each column's scale to the rows of `window` at `row_indices`, and fill `samples`."""
    row_count, is_robust = len(row_indices), model_index // status["group_size"] % 2 == 1
    values = workspace["values"][:row_count]
    for j in range(len(slots)):
        slot, sample, present_count = slots[j], samples[j], 0
        _clear_sample(sample)
        column_index = slot["column_index"][model_index]
        column = columns[column_index]
        if column["configured_weight"] > 0:
            present_count = sample_column(
                status, window, row_indices, column_index, workspace["values"]
            )
        if not present_count:
            slot["missing_surprisal"][model_index] = 0
            continue
        positions = sample["positions"][:row_count]
        fit_column_scale(
            column, slot, model_index, is_robust, values, workspace["sorted_values"], positions
        )
        missing_rate = (row_count - present_count + 0.25) / row_count
        surprisal = math.log2(score_weights.COMMON_MISSING_RATE / missing_rate)
        slot["missing_surprisal"][model_index] = max(0.0, surprisal)
        mean, sample["variance"], stationarity = compute_moments(positions)
        slot["mean"][model_index] = mean
        for i in range(row_count):
            sample["residuals"][i] = positions[i] - mean
        # A drifting column is often out of range in normal rows, so its weight is lower.
        coverage = min(1.0, present_count / min(row_count, _FULL_WEIGHT_VALUE_COUNT))
        sample["discount"] = compute_sparsity_discount(positions)
        sample["weight"] = stationarity * coverage


@compile_without_refcounts
def _clear_sample(sample: Record) -> None:
    for i in range(_SAMPLE_VECTOR_COUNT):
        store_vector(sample["positions"], broadcast_scalar(0.0), i)
    for i in range(_RESIDUAL_VECTOR_COUNT):
        store_vector(sample["residuals"], broadcast_scalar(0.0), i)
    sample["weight"] = sample["variance"] = sample["discount"] = 0
    sample["correlation_sum"] = sample["dense_correlation"] = 0


@compile_without_refcounts
def _compute_dot_product(left: Record, right: Record) -> float:
    """Return the dot product of the residuals of two slots."""
    products = broadcast_scalar(0.0)
    for i in range(_RESIDUAL_VECTOR_COUNT):
        factor = load_vector(left["residuals"], i)
        products = add_product(products, factor, load_vector(right["residuals"], i))
    return sum_lanes(products)


@compile_without_refcounts
def _compute_weights(
    status: Record,
    columns: RecordArray,
    slots: RecordArray,
    samples: RecordArray,
    model_index: int,
    row_count: int,
) -> None:
    """Raise the weights of correlated columns, so that noise does not dilute them, and normalize.

    A weight is multiplied by sqrt(1 + the sum of squared correlations within the block), and by
    the square root of the configured weight. A sparse column's discount applies only as far as it
    is independent of the dense columns.
    """
    for j in range(len(slots)):
        for earlier in range(j - j % BLOCK_SIZE, j):
            sample, other = samples[j], samples[earlier]
            variance_product = sample["variance"] * other["variance"]
            if variance_product:
                covariance = _compute_dot_product(sample, other) / row_count
                # Independent columns have an expected squared correlation of 1 / row_count.
                excess = covariance * covariance / variance_product - 1 / row_count
                _add_correlation(sample, other, excess)
                _add_correlation(other, sample, excess)
    learned_sum, varying_count, configured_sum, used_count = 0.0, 0, 0.0, 0
    for j in range(len(slots)):
        sample = samples[j]
        if sample["variance"]:
            excess = max(sample["dense_correlation"] - score_weights.SPARSE_CORRELATION_START, 0.0)
            dependence = min(excess / score_weights.SPARSE_CORRELATION_LENGTH, 1.0)
            sample["discount"] += (1 - sample["discount"]) * dependence
            correlation_sum = score_weights.CORRELATION_GAIN * max(sample["correlation_sum"], 0.0)
            sample["weight"] *= sample["discount"] * math.sqrt(1 + correlation_sum)
            learned_sum += sample["weight"]
            varying_count += 1
        if sample["weight"]:
            configured_sum += columns[slots[j]["column_index"][model_index]]["configured_weight"]
            used_count += 1
    for j in range(len(slots)):
        sample, column = samples[j], columns[slots[j]["column_index"][model_index]]
        if sample["variance"]:
            sample["weight"] *= varying_count / learned_sum
        column["learned_weight"] = 1
        if sample["weight"]:
            # One split on a flag isolates its minority, so trees apply the discount a second time.
            column["learned_weight"] = sample["weight"] * sample["discount"]
            sample["weight"] *= math.sqrt(column["configured_weight"] / configured_sum * used_count)
    group_column_count = max(varying_count * status["group_size"], 1)
    status["tail_gain"][model_index] = group_column_count**score_weights.TAIL_GAIN_EXPONENT


@compile_without_refcounts
def _add_correlation(sample: Record, other: Record, squared_correlation: float) -> None:
    sample["correlation_sum"] += squared_correlation
    dense_correlation = squared_correlation * (other["discount"] == 1)
    sample["dense_correlation"] = max(sample["dense_correlation"], dense_correlation)


@compile_without_refcounts
def _apply_weights(
    status: Record, columns: RecordArray, slots: RecordArray, samples: RecordArray, model_index: int
) -> None:
    """Multiply the sample, and each slot field that is in units of position, by the weights."""
    weight_sum = 1e-300
    for j in range(len(slots)):
        weight_sum += samples[j]["weight"]
    for j in range(len(slots)):
        slot, sample, weight = slots[j], samples[j], samples[j]["weight"]
        slot["weight_share"][model_index] = weight / weight_sum
        slot["scale"][model_index] *= weight
        slot["change_offset"][model_index] *= weight
        slot["mean"][model_index] *= weight
        slot["lower_quantile"][model_index] *= weight
        slot["upper_quantile"][model_index] *= weight
        slot["tail_slope"][model_index] /= max(weight, 1e-6) if weight else np.inf
        low_weight = min(columns[slot["column_index"][model_index]]["configured_weight"], 1.0)
        slot["missing_surprisal"][model_index] *= low_weight * status["group_size"]
        # Whitening cancels a column's weight, so a low weight is applied again.
        sample["whitening_weight"] = low_weight * sample["discount"]
        for i in range(_SAMPLE_VECTOR_COUNT):
            store_vector(sample["positions"], load_vector(sample["positions"], i) * weight, i)
            store_vector(sample["residuals"], load_vector(sample["residuals"], i) * weight, i)


@compile_without_refcounts
def _fit_whitening(
    slots: RecordArray, samples: RecordArray, model_index: int, row_count: int
) -> None:
    """Compute each block's inverse Cholesky factor.

    Modified Gram-Schmidt on the residuals, in place, is stable in float32. The ridge is a scaled
    identity matrix beside the sample, and the same row operations turn it into the factor.
    """
    ridge = score_weights.RIDGE_VARIANCE
    for j in range(len(slots)):
        variance = _compute_dot_product(samples[j], samples[j]) / row_count
        slots[j]["inverse_variance"][model_index] = 1 / (variance + ridge)
        samples[j]["residuals"][MODEL_SAMPLE_SIZE + j % BLOCK_SIZE] = math.sqrt(ridge * row_count)
    for j in range(len(slots)):
        sample, direction = samples[j], samples[j]["residuals"]
        squared_norm = sample["squared_norm"] = _compute_dot_product(sample, sample)
        for later in range(j + 1, min(j - j % BLOCK_SIZE + BLOCK_SIZE, len(slots))):
            factor = -_compute_dot_product(samples[later], sample) / squared_norm
            target = samples[later]["residuals"]
            for i in range(_RESIDUAL_VECTOR_COUNT):
                updated = add_product(load_vector(target, i), load_vector(direction, i), factor)
                store_vector(target, updated, i)
        gain = math.sqrt(sample["whitening_weight"] / (squared_norm * ridge))
        for i in range(j % BLOCK_SIZE + 1):
            slots[j]["whitening"][i, model_index] = direction[MODEL_SAMPLE_SIZE + i] * gain


@compile_without_refcounts
def _fit_typical_residuals(
    status: Record,
    slots: RecordArray,
    samples: RecordArray,
    model_index: int,
    row_count: int,
    workspace: Record,
) -> None:
    """Estimate the typical Mahalanobis distance and violation from the whitened residuals.

    The estimates are leave-one-out, so that they are comparable with the values of new rows.
    """
    zero, one = broadcast_scalar(0.0), broadcast_scalar(1.0)
    for i in range(_SAMPLE_VECTOR_COUNT):
        distance = max_violation = leverage_sum = zero
        for j in range(len(slots)):
            slot, sample = slots[j], samples[j]
            residual = load_vector(sample["residuals"], i)
            leverage = residual * residual * (1 / sample["squared_norm"])
            centered = load_vector(sample["positions"], i) - slot["mean"][model_index]
            marginal_square = centered * centered * slot["inverse_variance"][model_index]
            shrinkage = select_maximum(one - leverage_sum, _MIN_SHRINKAGE)
            divisor = shrinkage * shrinkage * (marginal_square + score_weights.VIOLATION_OFFSET)
            violation = leverage * (row_count * sample["whitening_weight"]) / divisor
            max_violation = select_maximum(violation, max_violation)
            leverage_sum = leverage_sum + leverage
            if j + 1 == len(slots) or (j + 1) % BLOCK_SIZE == 0:
                shrinkage = select_maximum(one - leverage_sum - 1 / row_count, _MIN_SHRINKAGE)
                distance, leverage_sum = distance + leverage_sum * row_count / shrinkage, zero
        store_vector(workspace["distances"], distance, i)
        store_vector(workspace["violations"], max_violation, i)
    typical = _estimate_quantile(workspace["distances"], row_count, 0.8, workspace)
    status["typical_mahalanobis"][model_index] = typical + 0.1
    typical = _estimate_quantile(workspace["violations"], row_count, 1.0, workspace)
    status["typical_violation"][model_index] = max(typical, score_weights.MIN_TYPICAL_VIOLATION)


@compile_without_refcounts
def _estimate_quantile(values: Float32Array, count: int, share: float, workspace: Record) -> float:
    """Return quantile `share` of a subsample of `values[:count]`."""
    for i in range(count):
        workspace["values"][i] = values[i]
    count = sort_subsample(workspace["values"][:count], workspace["sorted_values"])
    quantile: float = workspace["sorted_values"][min(int(count * share), count - 1)]
    return quantile


@compile_without_refcounts
def _select_landmarks(
    status: Record,
    slots: RecordArray,
    samples: RecordArray,
    model_index: int,
    row_count: int,
    workspace: Record,
) -> None:
    """Draw landmarks from the even rows, stratified by time. Odd rows give the typical distance.

    All distances are squared.
    """
    for landmark in range(LANDMARK_COUNT):
        row_index = 2 * int((landmark + draw_uniform(status)) * (row_count // 2) / LANDMARK_COUNT)
        workspace["landmark_rows"][landmark] = row_index
        for j in range(len(slots)):
            position = samples[j]["landmarks"][landmark] = samples[j]["positions"][row_index]
            bfloat16 = (np.float32(position).view(np.uint32) + 0x8000) >> 16
            slots[j]["landmarks"][landmark // 2, model_index, landmark % 2] = bfloat16
    _measure_landmark_distances(samples[: len(slots)], workspace)
    mean_distance = 0.0
    for i in range(1, row_count, 2):
        mean_distance += math.sqrt(workspace["distances"][i]) / (row_count // 2)
    status["typical_distance"][model_index] = mean_distance * mean_distance + 1e-4
    penalty = score_weights.CLUSTER_DISTANCE_PENALTY**2 * status["typical_distance"][model_index]

    norms = workspace["distances"]
    for i in range(_SAMPLE_VECTOR_COUNT):
        squares = broadcast_scalar(0.0)
        for j in range(len(slots)):
            squares = _add_square(squares, load_vector(samples[j]["positions"], i))
        store_vector(norms, squares, i)
    median_norm = _estimate_quantile(norms, row_count, 0.5, workspace)
    for landmark in range(LANDMARK_COUNT):
        status["landmark_penalties"][landmark, model_index] = penalty * _is_in_minority_cluster(
            workspace["landmark_distances"][landmark][:row_count],
            norms[workspace["landmark_rows"][landmark]],
            median_norm,
        )


@compile_without_refcounts
def _measure_landmark_distances(samples: RecordArray, workspace: Record) -> None:
    """Fill `landmark_distances`, and set `distances` to each row's minimum of them."""
    distances = workspace["landmark_distances"]
    for i in range(_SAMPLE_VECTOR_COUNT):
        nearest = broadcast_scalar(1e30)
        for landmark in range(0, LANDMARK_COUNT, 2):
            even = odd = broadcast_scalar(0.0)
            for j in range(len(samples)):
                position = load_vector(samples[j]["positions"], i)
                even = _add_square(even, position - samples[j]["landmarks"][landmark])
                odd = _add_square(odd, position - samples[j]["landmarks"][landmark + 1])
            store_vector(distances, even, landmark * _SAMPLE_VECTOR_COUNT + i)
            store_vector(distances, odd, (landmark + 1) * _SAMPLE_VECTOR_COUNT + i)
            nearest = select_minimum(select_minimum(even, odd), nearest)
        store_vector(workspace["distances"], nearest, i)


@compile_without_refcounts
def _add_square(total: Vector, value: Vector) -> Vector:
    return add_product(total, value, value)


@compile_without_refcounts
def _is_in_minority_cluster(distances: Float32Array, norm: float, median_norm: float) -> bool:
    """Test whether a landmark is in a dense, separate minority that is interleaved with the rest.

    The members of such a cluster would mask each other. A cluster that arrives in runs is a regime
    of the stream, and is learned as normal.

    Parameters
    ----------
    distances : float32 array of shape (row_count,)
        Squared distances from the landmark to the rows of the sample, in time order.
    norm, median_norm : float
        Squared distances from the sample's center: the landmark's, and the median of all rows.
    """
    if not norm > score_weights.MIN_CLUSTER_OFFSET**2 * median_norm:
        return False
    max_radius = score_weights.MAX_CLUSTER_RADIUS**2 * median_norm
    radius = np.float32(min(score_weights.CLUSTER_RADIUS_SHARE**2 * norm, max_radius))
    outer_radius = np.float32(score_weights.CLUSTER_MARGIN_SHARE**2 * norm)
    member_count = outer_count = consecutive_count = 0
    for i in range(len(distances)):
        member_count += distances[i] <= radius
        outer_count += distances[i] < outer_radius
    for i in range(1, len(distances)):
        consecutive_count += (distances[i] <= radius) & (distances[i - 1] <= radius)
    max_member_count = score_weights.MAX_CLUSTER_SHARE * len(distances)
    return (
        outer_count - member_count <= score_weights.MAX_MARGIN_DENSITY * (member_count - 1)
        and score_weights.MIN_CLUSTER_SIZE <= member_count < max_member_count
        and consecutive_count < score_weights.MAX_CONSECUTIVE_SHARE * member_count
    )
