"""The raw score from the trees and the subspace models, and its normalization to [0, 1]."""

import math
from collections.abc import Callable

from streamiforest.array_types import FloatArray, Record, RecordArray
from streamiforest.compiler.closures import call_closure
from streamiforest.compiler.decorators import compile_for_threads, compile_without_refcounts
from streamiforest.compiler.simd import (
    load_vector,
    select_maximum,
    store_vector,
    sum_lanes,
)
from streamiforest.forest import score_weights
from streamiforest.forest.dtypes import (
    MODEL_COUNT,
    PATH_LENGTH_UNIT,
    SPARSITY_UNIT,
    TILE_SIZE,
    Float32Array,
    SortKeys,
    TreeArrays,
)
from streamiforest.forest.isolation_trees import traverse_trees
from streamiforest.forest.subspace_scoring import (
    compute_distance_bits,
    compute_mahalanobis_bits,
    compute_violation_level,
    find_nearest_distance,
    measure_rows,
)
from streamiforest.forest.value_masking import mask_row


@compile_without_refcounts
def normalize_score(raw_score: float) -> float:
    """Map a raw score to (0, 1]. A raw score of 0, which is given during warm-up, maps to 0."""
    if raw_score > 1e-100:
        return 1 / (1 + score_weights.SQUARED_MIDPOINT / (raw_score * raw_score))
    return 0.0


@compile_without_refcounts
def normalize_scores(raw_scores: FloatArray, scores: FloatArray) -> None:
    """Write `normalize_score` of each raw score to `scores`, which may be the same array."""
    for index in range(len(raw_scores)):
        scores[index] = normalize_score(raw_scores[index])


@compile_without_refcounts
def score_rows(
    status_array: RecordArray,
    columns: RecordArray,
    slots: RecordArray,
    trees: TreeArrays,
    measurements: RecordArray,
    positions: Float32Array,
    coordinates: RecordArray,
    sort_keys: SortKeys,
    masked_rows: FloatArray,
    rows: FloatArray,
    start: int,
    stop: int,
    raw_scores: FloatArray,
) -> float:
    """Write the raw scores of `rows[start:stop]` to `raw_scores[start:stop]`.

    Parameters
    ----------
    status_array : STATUS_DTYPE array of shape (1,)
    columns : COLUMN_DTYPE array of shape (column_count,)
    slots : SLOT_DTYPE array of shape (slot_count,)
    measurements, positions, coordinates, sort_keys, masked_rows
        See `ScratchBuffers`.
    rows : array of shape (row_count, column_count)
        NaN means missing.
    raw_scores : array of shape (row_count,)
        Finite and positive, or 0 during the grace period.

    Returns
    -------
    float
        The normalized score of the last row, which saves a call when there is only one.
    """
    status, raw_score = status_array[0], 0.0
    if status["learned_count"] < status["grace_period"]:
        for index in range(start, stop):
            raw_scores[index] = 0.0
        return 0.0
    for tile_start in range(start, stop, TILE_SIZE):
        tile = unmasked_tile = rows[tile_start : min(tile_start + TILE_SIZE, stop)]
        if status["has_modes"] or status["has_directions"]:
            for i in range(len(tile)):
                mask_row(columns, tile[i], masked_rows[i], True)
            tile = masked_rows[: len(tile)]
        if status["is_enhanced"]:
            measure_rows(status, slots, tile, unmasked_tile, measurements, positions, coordinates)
            for i in range(len(tile)):
                nearest = find_nearest_distance(status, slots, measurements[i], positions[i])
                store_vector(measurements[i]["nearest"], nearest)
        traverse_trees(status, trees, tile, measurements, sort_keys)
        for i in range(len(tile)):
            mean_leaf = measurements[i]["leaf_sum"] / status["tree_count"]
            if status["is_enhanced"]:
                raw_score = _combine_terms(status, measurements[i], mean_leaf * SPARSITY_UNIT)
            else:  # the raw score that is normalized to 2 ** -(relative path length)
                odds_against = 2.0 ** min(mean_leaf * PATH_LENGTH_UNIT, 100.0) - 1
                raw_score = math.sqrt(score_weights.SQUARED_MIDPOINT / max(odds_against, 1e-12))
            raw_scores[tile_start + i] = raw_score
    return normalize_score(raw_score)


@compile_for_threads
def score_rows_without_gil(
    scorer: Callable[..., float], rows: FloatArray, start: int, stop: int, raw_scores: FloatArray
) -> None:
    """Call a closure of `score_rows`. For one row, releasing the GIL would cost too much."""
    call_closure(scorer, rows, start, stop, raw_scores)


@compile_without_refcounts
def _combine_terms(status: Record, measurement: Record, sparsity: float) -> float:
    """Return the enhanced raw score of one measured row. `sparsity` is the trees' mean."""
    missing_share, group_size = load_vector(measurement["missing_share"]), status["group_size"]
    distance = compute_distance_bits(status, load_vector(measurement["nearest"]), missing_share)
    # A distant row has a large Mahalanobis distance too, so only the excess counts.
    mahalanobis = compute_mahalanobis_bits(status, measurement, group_size)
    mahalanobis = select_maximum(mahalanobis - select_maximum(distance, 0.0) * 2.0, 0.0)
    model_bits = (
        distance
        + load_vector(measurement["tail"])
        + mahalanobis * score_weights.MAHALANOBIS_WEIGHT
        + load_vector(measurement["missing_surprisal"]) * score_weights.MISSING_WEIGHT
    )
    scale = score_weights.COMPRESSION_SCALE
    bits = sum_lanes(model_bits) * (1 / MODEL_COUNT / scale)
    subspace_term = scale * math.log(bits + math.sqrt(bits * bits + 1))  # asinh, but faster
    extreme_tail = sum_lanes(load_vector(measurement["extreme_tail"])) / MODEL_COUNT
    high_sparsity = max(sparsity - score_weights.HIGH_SPARSITY_START, 0.0)
    tree_term = (
        score_weights.SPARSITY_WEIGHT * sparsity
        + score_weights.HIGH_SPARSITY_WEIGHT * high_sparsity
    )
    raw_score = score_weights.BASE_SCORE + tree_term + subspace_term
    raw_score += score_weights.EXTREME_TAIL_WEIGHT * extreme_tail
    # A violation lifts a row towards a fixed score, so it never outranks a distant row. The
    # square suppresses a level that only a few models report.
    violation = sum_lanes(compute_violation_level(status, measurement, group_size)) / MODEL_COUNT
    headroom = max(score_weights.VIOLATION_SCORE - raw_score, 0.0)
    raw_score += score_weights.VIOLATION_WEIGHT * violation * violation * headroom
    if raw_score > score_weights.MIN_RAW_SCORE:  # false for NaN
        return min(raw_score, score_weights.MAX_RAW_SCORE)
    return score_weights.MIN_RAW_SCORE
