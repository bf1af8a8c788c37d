"""Attribution of the subspace models' terms to the columns that cause them."""

import numpy as np

from streamiforest.array_types import FloatArray, RecordArray
from streamiforest.compiler.closures import get_call_types
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.compiler.simd import (
    add_product,
    broadcast_scalar,
    load_bfloat16_pair,
    load_vector,
    select_maximum,
    select_minimum,
    select_present,
    store_vector,
)
from streamiforest.forest import score_weights
from streamiforest.forest.dtypes import BLOCK_SIZE, LANDMARK_COUNT, MODEL_COUNT, Float32Array
from streamiforest.forest.subspace_scoring import (
    MAX_SQUARED_DISTANCE,
    compute_distance_bits,
    compute_mahalanobis_bits,
    compute_tail_bits,
    compute_violation_level,
    measure_four_landmarks,
    measure_rows,
)
from streamiforest.forest.value_masking import mask_row

CALL_TYPES = get_call_types(np.zeros((1, 1)), np.zeros(1))
"""Those of the last two parameters of `attribute_row`."""

_EPSILON = 1e-12
# Every row has at least this distance term, so that its columns can be ranked.
_MIN_DISTANCE_BITS = 0.05
# The bits that would raise a normal row's score about as much as a full violation does.
_VIOLATION_BITS = 3.0


@compile_without_refcounts
def attribute_row(
    status_array: RecordArray,
    columns: RecordArray,
    slots: RecordArray,
    measurements: RecordArray,
    positions: Float32Array,
    coordinates: RecordArray,
    masked_rows: FloatArray,
    rows: FloatArray,
    attributions: FloatArray,
) -> None:
    """Add each column's contribution to the score of one row to `attributions`.

    Tail and missing-value terms belong to one column. The distance term is divided by each
    column's share of the squared distance to the nearest landmarks. The Mahalanobis term is
    divided by the squared share of it that the best value for that column alone would remove.

    Parameters
    ----------
    measurements, positions, coordinates, masked_rows
        See `ScratchBuffers`.
    rows : array of shape (1, column_count)
    attributions : array of shape (column_count,)
        In bits, averaged over the models. Nothing negative is added.
    """
    status, measurement, row_coordinates = status_array[0], measurements[0], coordinates[0]
    mask_row(columns, rows[0], masked_rows[0], True)
    measure_rows(status, slots, masked_rows[:1], rows, measurements, positions, coordinates)

    # A row in a minority cluster is compared with normal landmarks, not with its own cluster.
    distances, nearest = measurement["distances"], broadcast_scalar(MAX_SQUARED_DISTANCE)
    for first_landmark in range(0, LANDMARK_COUNT, 4):
        four = measure_four_landmarks(status, slots, first_landmark, measurement, positions[0])
        for offset in range(4):
            landmark = first_landmark + offset
            penalty = load_vector(status["landmark_penalties"], landmark) * 1e6
            distance = four[offset] + penalty + _EPSILON
            store_vector(distances, distance, landmark)
            nearest = select_minimum(distance, nearest)
    # The nearest landmark has weight 1, and one at twice its squared distance has weight 0.
    landmark_weights, weight_sum = distances, broadcast_scalar(_EPSILON)
    for landmark in range(LANDMARK_COUNT):
        weight = select_maximum(nearest / load_vector(distances, landmark) * 2.0 - 1.0, 0.0)
        store_vector(landmark_weights, weight, landmark)
        weight_sum = weight_sum + weight
    # Each model attributes its own terms, unpooled, and they count for its whole group.
    unpooled = 1
    distance_bits = compute_distance_bits(status, nearest, broadcast_scalar(0.0))
    distance_bits = select_maximum(distance_bits, _MIN_DISTANCE_BITS) * status["group_size"]
    mahalanobis_bits = (
        compute_mahalanobis_bits(status, measurement, unpooled) * score_weights.MAHALANOBIS_WEIGHT
        + compute_violation_level(status, measurement, unpooled) * _VIOLATION_BITS
    ) * status["group_size"]
    mahalanobis = load_vector(measurement["mahalanobis"]) + _EPSILON

    for j in range(len(slots)):
        slot = slots[j]
        position, square_sum = load_vector(positions[0], j), broadcast_scalar(0.0)
        for pair_index in range(LANDMARK_COUNT // 2):
            pair = load_bfloat16_pair(slot["landmarks"], pair_index)
            for landmark, landmark_position in enumerate(pair, 2 * pair_index):
                difference = position - landmark_position
                weight = load_vector(landmark_weights, landmark)
                square_sum = add_product(square_sum, difference * difference, weight)
        distance_share = select_minimum(square_sum / weight_sum / nearest, 1.0)

        projection, squared_norm = broadcast_scalar(0.0), broadcast_scalar(_EPSILON)
        for later in range(j, min(j - j % BLOCK_SIZE + BLOCK_SIZE, len(slots))):
            factor = load_vector(slots[later]["whitening"], j % BLOCK_SIZE)
            whitened = load_vector(row_coordinates[later]["whitened"])
            projection = add_product(projection, factor, whitened)
            squared_norm = add_product(squared_norm, factor, factor)
        removable = select_minimum(projection / squared_norm * projection / mahalanobis, 1.0)

        bits = distance_bits * distance_share + mahalanobis_bits * removable * removable
        tail, extreme = compute_tail_bits(slot, position)
        tail_weight = load_vector(slot["weight_share"]) * load_vector(status["tail_gain"])
        bits = add_product(bits, tail + extreme, tail_weight)
        missing_bits = load_vector(slot["missing_surprisal"]) * score_weights.MISSING_WEIGHT
        model_bits = measurement["tail"]  # reused as a buffer, to read single lanes
        store_vector(model_bits, select_present(position, bits, missing_bits))
        for model_index in range(MODEL_COUNT):
            column_index = slot["column_index"][model_index]
            is_masked = np.isnan(masked_rows[0, column_index]) != np.isnan(rows[0, column_index])
            if 0 < model_bits[model_index] < 1e6 and not is_masked:
                attributions[column_index] += model_bits[model_index] / MODEL_COUNT
