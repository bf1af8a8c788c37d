"""The per-event work of the label stage: store the features, and combine the evidence.

Terms
-----
surprisal
    -ln(p_value), before labels unless stated.
odds
    Of being labelled an anomaly. The prior odds are exp(PRIOR_LOG_ODDS + surprisal); the model
    odds come from the boosted trees, and their logarithm is -inf while there are no trees.
label clock
    Seconds of event time since the stream began, or SECONDS_PER_EVENT for each event.
point
    An event's position among the clusters; see `AnomalyClusters`.
"""

import math
from typing import NamedTuple

import numpy as np

from streamiforest.array_types import FloatArray, IntArray, Record, RecordArray
from streamiforest.compiler.binding import BoundKernel
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.matrix_layout import EVENT_TIME_COLUMN, STREAM_ELAPSED_COLUMN
from streamiforest.feedback.anomaly_clusters import (
    KEY_FEATURE_COLUMN,
    MIN_SURPRISAL,
    SURPRISAL_COLUMN,
    compute_magnitude,
    compute_point,
    count_similar_labels,
)
from streamiforest.feedback.boosted_trees import compute_log_odds
from streamiforest.feedback.entity_labels import (
    LABEL_FEATURE_COUNT,
    compute_entity_key,
    write_label_features,
)
from streamiforest.feedback.event_store import allocate_slot
from streamiforest.feedback.rank_mapping import (
    PRIOR_LOG_ODDS,
    convert_log_odds_to_surprisal,
    convert_surprisal_to_score,
)
from streamiforest.schema.feature_layout import FIRST_ENTITY_COLUMN, KEY_COLUMN
from streamiforest.statistics.lru_table import find_slot

SECONDS_PER_EVENT = 10.0
"""The label clock's step in a stream without times."""
FIRST_MATRIX_FEATURE = 2  # after the surprisal and the `by` key

_MAX_FEATURE_MAGNITUDE = 1e30
_RETAINED_SURPRISAL = -math.log(0.01)  # Events this anomalous are evicted last.
# Anomaly labels up to this share of a cluster's normal labels, and this count, may be mistakes.
_WRONG_LABEL_SHARE, _MAX_WRONG_LABEL_COUNT = 0.05, 2.0
_DISTINCT_COORDINATE = 1.5  # a z-score of about 6
# The limit on the odds of a cluster's events, and its factor for each normal label.
_INITIAL_MAX_ODDS, _DISTINCT_ODDS_DECAY, _MIXED_ODDS_DECAY = 2.0, 0.2, 0.6
_MAX_MILD_SURPRISAL, _TIE_BREAK_SLOPE = -math.log(0.001), 0.05
# An anomaly unlike any labelled one has at most twice the p-value that it had before labels.
_NEVER_SEEN_PENALTY = math.log(2)


class LabelArrays(NamedTuple):
    """The state of a `LabelStage`, and its buffers for the rows being scored."""

    source_columns: IntArray
    """The columns of the feature matrix that become label features."""
    id_column: int
    # An `LruHashTable` of ENTITY_LABELS_DTYPE. It is only read.
    entity_slots: RecordArray
    stored_entity_count: IntArray
    entity_labels: RecordArray
    # Those of the `EventStore`.
    events: RecordArray
    links: RecordArray
    counters: RecordArray
    stored_entity_hashes: FloatArray
    stored_features: np.ndarray
    # Those of the `AnomalyClusters`. `point` is scratch space.
    scales: RecordArray
    clusters: RecordArray
    coordinates: FloatArray
    point: FloatArray
    trees: RecordArray
    """NODE_DTYPE, shape (tree_count, NODE_COUNT)."""
    rank_mapping: FloatArray
    """From `fit_rank_mapping`."""
    label_features: np.ndarray
    """Output: float32, shape (row_count, feature_count), with the columns of `LabelStage.keys`."""
    model_log_odds: FloatArray
    """Output: the log odds of `trees` for each row."""


@compile_without_refcounts
def process_rows(
    arrays: LabelArrays,
    raw_values: FloatArray,
    feature_matrix: FloatArray,
    score_results: RecordArray,
    row_count: int,
    first_event_index: int,
    is_active: bool,
    learn: bool,
) -> None:
    """Compute the rows' features. If `learn`, store them, and if `is_active`, adjust the scores."""
    for row_index in range(row_count):
        raw_row, matrix_row = raw_values[row_index], feature_matrix[row_index]
        row, result = arrays.label_features[row_index], score_results[row_index]
        event_index, event_time = first_event_index + row_index, matrix_row[EVENT_TIME_COLUMN]
        time = matrix_row[STREAM_ELAPSED_COLUMN]
        if math.isnan(event_time):
            time = event_index * SECONDS_PER_EVENT
        _build_features(arrays, raw_row, matrix_row, result["p_value"], time, row)
        log_odds = arrays.model_log_odds[row_index] = compute_log_odds(arrays.trees, row)
        if learn:
            event = _store_row(arrays, raw_row, row, log_odds)
            event["event_index"], event["score"] = event_index, result["score"]
            event["time"], event["event_time"] = time, event_time
        if is_active and not result["warming_up"]:
            _adjust_score(arrays, row, log_odds, result)


@compile_without_refcounts
def _build_features(
    arrays: LabelArrays,
    raw_row: FloatArray,
    matrix_row: FloatArray,
    p_value: float,
    time: float,
    row: np.ndarray,
) -> None:
    """Fill `row`: the surprisal, the key, the copied columns, and each entity's label features."""
    row[SURPRISAL_COLUMN] = -math.log(max(p_value, 1e-300))
    row[KEY_FEATURE_COLUMN] = raw_row[KEY_COLUMN]
    for index in range(len(arrays.source_columns)):
        value = matrix_row[arrays.source_columns[index]]
        if abs(value) > _MAX_FEATURE_MAGNITUDE:
            value = math.copysign(_MAX_FEATURE_MAGNITUDE, value)
        row[FIRST_MATRIX_FEATURE + index] = value
    first_label_feature = FIRST_MATRIX_FEATURE + len(arrays.source_columns)
    for index in range((len(row) - first_label_feature) // LABEL_FEATURE_COUNT):
        entity_hash = raw_row[FIRST_ENTITY_COLUMN + index]
        key = 0.0 if math.isnan(entity_hash) else compute_entity_key(entity_hash, index)
        slot = find_slot(arrays.entity_slots, arrays.stored_entity_count, key, False)[1]
        start = first_label_feature + index * LABEL_FEATURE_COUNT
        write_label_features(arrays.entity_labels[slot, 0], time, row, start)


@compile_without_refcounts
def _store_row(
    arrays: LabelArrays, raw_row: FloatArray, row: np.ndarray, model_log_odds: float
) -> Record:
    """Add the features in `row` to the event store. Returns the new EVENT_DTYPE record."""
    is_retained = (
        row[SURPRISAL_COLUMN] >= _RETAINED_SURPRISAL
        or model_log_odds >= PRIOR_LOG_ODDS + _RETAINED_SURPRISAL
    )
    id_hash = raw_row[arrays.id_column]
    slot = allocate_slot(arrays.events, arrays.links, arrays.counters, id_hash, is_retained)
    for index in range(arrays.stored_entity_hashes.shape[1]):
        arrays.stored_entity_hashes[slot, index] = raw_row[FIRST_ENTITY_COLUMN + index]
    for index in range(len(row)):
        arrays.stored_features[slot, index] = row[index]
    event = arrays.events[slot]
    event["model_log_odds"] = model_log_odds
    return event


@compile_without_refcounts
def _adjust_score(
    arrays: LabelArrays, row: np.ndarray, model_log_odds: float, result: Record
) -> None:
    """Replace the score and p-value in the SCORE_RESULT_DTYPE record `result`."""
    log_odds, is_never_seen = _combine_log_odds(arrays, row, model_log_odds)
    surprisal = convert_log_odds_to_surprisal(arrays.rank_mapping, log_odds)
    if is_never_seen:
        surprisal = max(surprisal, row[SURPRISAL_COLUMN] - _NEVER_SEEN_PENALTY)
    score = convert_surprisal_to_score(arrays.rank_mapping, surprisal)
    # The old score differs a little from the one that its p-value maps to. That residual is
    # kept in proportion to the prior's share of the odds.
    prior_share = 1 - math.exp(min(model_log_odds - log_odds, 0.0))
    score += prior_share * (
        result["score"] - convert_surprisal_to_score(arrays.rank_mapping, row[SURPRISAL_COLUMN])
    )
    result["score"] = min(max(score, 1e-9), 1.0)
    result["p_value"] = math.exp(-min(surprisal, 700.0))


@BoundKernel
@compile_without_refcounts
def rescore_events(
    arrays: LabelArrays, slots: IntArray, are_trees_new: bool, log_odds: FloatArray
) -> None:
    """Write the present log odds of the stored events in `slots` into `log_odds`."""
    for index in range(len(slots)):
        event, row = arrays.events[slots[index]], arrays.stored_features[slots[index]]
        if are_trees_new:
            event["model_log_odds"] = compute_log_odds(arrays.trees, row)
        log_odds[index] = _combine_log_odds(arrays, row, float(event["model_log_odds"]))[0]


@compile_without_refcounts
def _combine_log_odds(
    arrays: LabelArrays, row: np.ndarray, model_log_odds: float
) -> tuple[float, bool]:
    """Add the trees' odds to the prior odds, which the labels of similar anomalies limit.

    Also returns whether the row is an anomaly with no labelled one like it.
    """
    prior_odds = math.exp(PRIOR_LOG_ODDS + row[SURPRISAL_COLUMN])
    model_odds, is_never_seen = math.exp(min(model_log_odds, 100.0)), False
    if row[SURPRISAL_COLUMN] >= MIN_SURPRISAL:
        point = arrays.point
        fingerprint = compute_point(arrays.scales, row, point)
        normal_count, anomaly_count = count_similar_labels(
            arrays.clusters, arrays.coordinates, point, fingerprint
        )
        is_never_seen = normal_count + anomaly_count == 0
        if normal_count:
            # One normal label leaves an alert an alert. With no contrary label, about five end a
            # distinct kind. Near the origin a cluster mixes kinds, so it takes a dozen, and the
            # trees, which tell them apart, are not overruled.
            is_distinct = compute_magnitude(point) >= _DISTINCT_COORDINATE
            mislabelled_count = min(_WRONG_LABEL_SHARE * normal_count, _MAX_WRONG_LABEL_COUNT)
            credible_anomaly_count = max(anomaly_count - mislabelled_count, 0.0)
            decay = _DISTINCT_ODDS_DECAY if is_distinct else _MIXED_ODDS_DECAY
            max_odds = _INITIAL_MAX_ODDS * decay**normal_count
            min_odds = math.exp(PRIOR_LOG_ODDS + _compute_floor(row[SURPRISAL_COLUMN], is_distinct))
            max_odds = max(max_odds + credible_anomaly_count / normal_count, min_odds)
            prior_odds = min(prior_odds, max_odds)
            if is_distinct and not credible_anomaly_count:
                model_odds = min(model_odds, max_odds)
    return math.log(prior_odds + model_odds), is_never_seen


@compile_without_refcounts
def _compute_floor(surprisal: float, is_distinct: bool) -> float:
    """Return the least surprisal to which normal labels can lower an anomaly.

    Mild anomalies stay above normal events, and in their own order, so that they can still fill
    the alert rate when all of them have been labelled normal.
    """
    if is_distinct or surprisal > _MAX_MILD_SURPRISAL:
        return 0.0 if is_distinct else MIN_SURPRISAL
    return MIN_SURPRISAL + _TIE_BREAK_SLOPE * (surprisal - MIN_SURPRISAL)
