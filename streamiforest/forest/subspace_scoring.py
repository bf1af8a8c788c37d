"""Measuring rows in all subspace models at once, one model in each SIMD lane.

A tree tests few columns on each path, and cannot rank values outside its sample's range. A subspace
model summarizes another small sample. It covers every column, alone or with its group (see
`feature_partition`), at any distance. Its terms are in bits:

- distance: to the nearest landmark row, relative to the typical distance;
- tails: of single values beyond the central range of their columns;
- Mahalanobis distance: large where a row violates the correlations between columns;
- violation: the same for the single worst value, which the sum over many columns would dilute.

`measurement` is a record of MEASUREMENT_DTYPE. `positions` holds a vector for each slot, and
`coordinates` a record of COORDINATE_DTYPE. All describe one row. A *covariance block* is a run of
BLOCK_SIZE slots, within which correlations are modelled.
"""

import math

from streamiforest.array_types import FloatArray, Record, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.compiler.simd import (
    Vector,
    add_product,
    approximate_log2,
    broadcast_float64,
    broadcast_scalar,
    convert_to_float32,
    gather_elements,
    load_bfloat16_pair,
    load_vector,
    select_maximum,
    select_minimum,
    select_present,
    store_vector,
    sum_lane_groups,
    sum_lanes,
)
from streamiforest.forest import score_weights
from streamiforest.forest.dtypes import BLOCK_SIZE, LANDMARK_COUNT, MAX_MAGNITUDE, Float32Array

# Positions are clipped to this, so that sums of their squares fit in float32.
_MAX_POSITION = 1e14
MAX_SQUARED_DISTANCE = 1e37
_SIGN_MAGNIFICATION = 1e300


@compile_without_refcounts
def measure_rows(
    status: Record,
    slots: RecordArray,
    rows: FloatArray,
    unmasked_rows: FloatArray,
    measurements: RecordArray,
    positions: Float32Array,
    coordinates: RecordArray,
) -> None:
    """Fill the buffers (see `ScratchBuffers`) for up to TILE_SIZE rows, except for distances.

    `rows` has NaN for masked values too, and `unmasked_rows` only for missing ones.
    """
    for j in range(len(slots)):
        _standardize_slot(status, slots[j], j, rows, positions)
    for i in range(len(rows)):
        _sum_tail_terms(status, slots, measurements[i], positions[i])
        _sum_missing_terms(slots, unmasked_rows[i], measurements[i], positions[i])
    for j in range(len(slots)):
        for i in range(len(rows)):
            position = load_vector(positions[i], j)
            _whiten_coordinate(slots[j], j, position, measurements[i], coordinates[i])


@compile_without_refcounts
def find_nearest_distance(
    status: Record, slots: RecordArray, measurement: Record, positions: Float32Array
) -> Vector:
    """Return a measured row's squared distance to the nearest landmark, with its penalty."""
    nearest = broadcast_scalar(MAX_SQUARED_DISTANCE)
    for landmark in range(0, LANDMARK_COUNT, 4):
        a, b, c, d = measure_four_landmarks(status, slots, landmark, measurement, positions)
        nearest = select_minimum(select_minimum(a, b), nearest)
        nearest = select_minimum(select_minimum(c, d), nearest)
    return nearest


@compile_without_refcounts
def compute_distance_bits(
    status: Record, squared_distance: Vector, missing_share: Vector
) -> Vector:
    """Return log2(distance / typical distance). Missing columns count as typically distant."""
    ratio = squared_distance / load_vector(status["typical_distance"])
    ratio = select_minimum(ratio, MAX_SQUARED_DISTANCE)
    return approximate_log2(ratio + missing_share + score_weights.DISTANCE_FLOOR) * 0.5


@compile_without_refcounts
def compute_mahalanobis_bits(status: Record, measurement: Record, group_size: int) -> Vector:
    """Return log2(squared Mahalanobis distance / its typical value), or 0 if that is negative.

    A group takes the root mean square, so that one anomalous column is not diluted.
    """
    ratio = load_vector(measurement["mahalanobis"]) / load_vector(status["typical_mahalanobis"])
    if group_size == 1:
        return approximate_log2(select_maximum(select_minimum(ratio, MAX_SQUARED_DISTANCE), 1.0))
    squares = sum_lane_groups(select_minimum(ratio * ratio, MAX_SQUARED_DISTANCE), group_size)
    return approximate_log2(select_maximum(squares * (1 / group_size), 1.0)) * 0.5


@compile_without_refcounts
def compute_tail_bits(slot: Record, position: Vector) -> tuple[Vector, Vector]:
    """Return one slot's tail term and extreme tail term. Both are 0 where `position` is NaN.

    The tail term has a small slope from the edge of the central range, and a steeper *middle*
    section from about 3 to 7 standard deviations. The *extreme* term starts there, and is separate
    because the score does not compress it. The sections level off, so that several anomalous
    columns outrank one extreme column. The caller multiplies both by the slot's `weight_share` and
    the model's `tail_gain`.
    """
    below = load_vector(slot["lower_quantile"]) - position
    excess = select_maximum(below, position - load_vector(slot["upper_quantile"]))
    ratio = add_product(broadcast_scalar(1.0), excess, load_vector(slot["tail_slope"]))
    bits = approximate_log2(select_maximum(ratio, 1.0))
    middle = _clip_section(bits, score_weights.MIDDLE_TAIL_START, score_weights.MIDDLE_TAIL_LENGTH)
    extreme = _clip_section(
        bits, score_weights.EXTREME_TAIL_START, score_weights.EXTREME_TAIL_LENGTH
    )
    tail = add_product(bits * score_weights.TAIL_WEIGHT, middle, score_weights.MIDDLE_TAIL_WEIGHT)
    return tail, extreme


@compile_without_refcounts
def _clip_section(bits: Vector, start: float, length: float) -> Vector:
    return select_minimum(select_maximum(bits, start), start + length) - start


@compile_without_refcounts
def compute_violation_level(status: Record, measurement: Record, group_size: int) -> Vector:
    """Return from 0 to 1 how clearly some value violates its correlations, in any of a group."""
    ratio = load_vector(measurement["violation"]) / load_vector(status["typical_violation"])
    bits = approximate_log2(select_maximum(ratio, 1.0)) - score_weights.VIOLATION_START
    level = select_maximum(bits, 0.0) * (1 / score_weights.VIOLATION_LENGTH)
    return select_minimum(sum_lane_groups(level, group_size), 1.0) * status["violation_weight"]


@compile_without_refcounts
def _standardize_slot(
    status: Record, slot: Record, slot_index: int, rows: FloatArray, positions: Float32Array
) -> None:
    """Compute each row's position in one slot."""
    is_partitioned, offset = status["group_size"] > 1, load_vector(slot["change_offset"])
    has_offset = sum_lanes(convert_to_float32(offset)) > 0
    for i in range(len(rows)):
        if is_partitioned:
            values = gather_elements(rows[i], slot["column_index"])
            # With the values on the right, NaN passes through each minimum and maximum.
            values = select_minimum(broadcast_float64(MAX_MAGNITUDE), values)
            values = select_maximum(broadcast_float64(-MAX_MAGNITUDE), values)
        else:
            values = broadcast_float64(max(min(rows[i, slot_index], MAX_MAGNITUDE), -MAX_MAGNITUDE))
        difference = values - load_vector(slot["center"])
        scaled = difference * load_vector(slot["scale"])
        if has_offset:
            # sign(difference) * offset, since the product is either 0 or beyond the offset.
            signed_offset = select_minimum(difference * _SIGN_MAGNIFICATION, offset)
            scaled = scaled + select_maximum(signed_offset, offset * -1.0)
        position = select_minimum(broadcast_scalar(_MAX_POSITION), convert_to_float32(scaled))
        position = select_maximum(broadcast_scalar(-_MAX_POSITION), position)
        store_vector(positions[i], position, slot_index)


@compile_without_refcounts
def _sum_tail_terms(
    status: Record, slots: RecordArray, measurement: Record, positions: Float32Array
) -> None:
    """Compute the tail terms and `has_missing`, and reset the sums of `_whiten_coordinate`."""
    tail_sum = extreme_sum = position_sum = zero = broadcast_scalar(0.0)
    for j in range(len(slots)):
        slot, position = slots[j], load_vector(positions, j)
        tail, extreme = compute_tail_bits(slot, position)
        tail_sum = add_product(tail_sum, tail, load_vector(slot["weight_share"]))
        extreme_sum = add_product(extreme_sum, extreme, load_vector(slot["weight_share"]))
        position_sum = position_sum + position
    store_vector(measurement["tail"], tail_sum * load_vector(status["tail_gain"]))
    store_vector(measurement["extreme_tail"], extreme_sum * load_vector(status["tail_gain"]))
    store_vector(measurement["mahalanobis"], zero)
    store_vector(measurement["violation"], zero)
    measurement["has_missing"] = math.isnan(sum_lanes(position_sum))


@compile_without_refcounts
def _sum_missing_terms(
    slots: RecordArray, unmasked_row: FloatArray, measurement: Record, positions: Float32Array
) -> None:
    """Sum the weight shares of missing and masked values, and the surprisals of missing ones."""
    share = surprisal = broadcast_scalar(0.0)
    for j in range(len(slots) if measurement["has_missing"] else 0):
        slot, position = slots[j], load_vector(positions, j)
        share = select_present(position, share, share + load_vector(slot["weight_share"]))
        values = convert_to_float32(gather_elements(unmasked_row, slot["column_index"]))
        with_slot = surprisal + load_vector(slot["missing_surprisal"])
        surprisal = select_present(values, surprisal, with_slot)
    store_vector(measurement["missing_share"], share)
    store_vector(measurement["missing_surprisal"], surprisal)


@compile_without_refcounts
def measure_four_landmarks(
    status: Record,
    slots: RecordArray,
    first_landmark: int,
    measurement: Record,
    positions: Float32Array,
) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the squared distances to four landmarks from `first_landmark` on, plus penalties.

    Four independent sums are as many as fit in AVX2's registers.
    """
    penalties, pair_index = status["landmark_penalties"][first_landmark:], first_landmark // 2
    sum_0, sum_1 = load_vector(penalties, 0), load_vector(penalties, 1)
    sum_2, sum_3 = load_vector(penalties, 2), load_vector(penalties, 3)
    # LLVM does not move this test out of a shared loop, which is then twice as slow.
    if measurement["has_missing"]:
        for j in range(len(slots)):
            position = load_vector(positions, j)
            sum_0, sum_1 = _add_squares(sum_0, sum_1, position, slots[j], pair_index, True)
            sum_2, sum_3 = _add_squares(sum_2, sum_3, position, slots[j], pair_index + 1, True)
    else:
        for j in range(len(slots)):
            position = load_vector(positions, j)
            sum_0, sum_1 = _add_squares(sum_0, sum_1, position, slots[j], pair_index, False)
            sum_2, sum_3 = _add_squares(sum_2, sum_3, position, slots[j], pair_index + 1, False)
    return sum_0, sum_1, sum_2, sum_3


@compile_without_refcounts
def _add_squares(
    even_sum: Vector,
    odd_sum: Vector,
    position: Vector,
    slot: Record,
    pair_index: int,
    has_missing: bool,
) -> tuple[Vector, Vector]:
    """Add one slot's squared differences from the even and the odd landmark of a pair."""
    pair = load_bfloat16_pair(slot["landmarks"], pair_index)
    even, odd = position - pair[0], position - pair[1]
    if has_missing:
        even = select_present(position, even, broadcast_scalar(0.0))
        odd = select_present(position, odd, broadcast_scalar(0.0))
    return add_product(even_sum, even, even), add_product(odd_sum, odd, odd)


@compile_without_refcounts
def _whiten_coordinate(
    slot: Record, slot_index: int, position: Vector, measurement: Record, coordinates: RecordArray
) -> None:
    """Compute a value's standardized residual given the earlier slots of its covariance block.

    A missing value is imputed with its conditional mean. Later residuals are divided by a bound
    on their `standard_error`, which is 1 plus what the imputations add.
    """
    earlier_count, whitening = slot_index % BLOCK_SIZE, slot["whitening"]
    block, earlier_sum = coordinates[slot_index - earlier_count :], broadcast_scalar(0.0)
    for i in range(earlier_count):
        centered = load_vector(block[i]["centered"])
        earlier_sum = add_product(earlier_sum, load_vector(whitening, i), centered)
    coordinate, diagonal = block[earlier_count], load_vector(whitening, earlier_count)
    centered = position - load_vector(slot["mean"])
    whitened = add_product(earlier_sum, diagonal, centered)
    if measurement["has_missing"]:
        zero, standard_error = broadcast_scalar(0.0), broadcast_scalar(1.0)
        for i in range(earlier_count):
            factor = load_vector(whitening, i)
            factor = select_maximum(factor, zero - factor)
            standard_error = add_product(
                standard_error, factor, load_vector(block[i]["uncertainty"])
            )
        inverse_diagonal = broadcast_scalar(1.0) / select_maximum(diagonal, 1e-6)
        uncertainty = select_minimum(standard_error * inverse_diagonal, _MAX_POSITION)
        store_vector(coordinate["uncertainty"], select_present(position, zero, uncertainty))
        centered = select_present(position, centered, zero - earlier_sum * inverse_diagonal)
        whitened = select_present(position, whitened / standard_error, zero)
    store_vector(coordinate["centered"], centered)
    store_vector(coordinate["whitened"], whitened)
    square = whitened * whitened
    store_vector(measurement["mahalanobis"], load_vector(measurement["mahalanobis"]) + square)
    marginal_square = centered * centered * load_vector(slot["inverse_variance"])
    violation = square / (marginal_square + score_weights.VIOLATION_OFFSET)
    violation = select_maximum(violation, load_vector(measurement["violation"]))
    store_vector(measurement["violation"], violation)
