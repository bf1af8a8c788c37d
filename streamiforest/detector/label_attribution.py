"""Attributes an alert to features, once labels have adjusted its score."""

import math

import numpy as np

from streamiforest.alerts.attributor import Attribution
from streamiforest.alerts.entity_reasons import describe_labels
from streamiforest.array_types import FloatArray
from streamiforest.features.matrix_layout import EVENT_TIME_COLUMN, MatrixLayout
from streamiforest.feedback.anomaly_clusters import SURPRISAL_COLUMN
from streamiforest.feedback.boosted_trees import add_contributions
from streamiforest.feedback.entity_labels import LABEL_FEATURE_KINDS
from streamiforest.feedback.label_kernels import FIRST_MATRIX_FEATURE
from streamiforest.feedback.label_stage import LabelStage
from streamiforest.feedback.rank_mapping import PRIOR_LOG_ODDS
from streamiforest.schema.feature_layout import FIRST_ENTITY_COLUMN, FeatureKey

SIMILARITY_CLAUSE = "; similar events were labelled as anomalies"

_MAX_ATTRIBUTED_FEATURES = 8


def attribute_labelled_row(
    stage: LabelStage,
    layout: MatrixLayout,
    raw_values: FloatArray,
    feature_matrix: FloatArray,
    row_index: int,
    forest_attribution: Attribution | None,
) -> Attribution:
    """Return the attribution of a row of the latest `stage.process_rows`.

    `forest_attribution` is None unless the row was a candidate before labels. It is
    updated in place.
    """
    features = stage.features[row_index]
    prior_log_odds = PRIOR_LOG_ODDS + features.item(SURPRISAL_COLUMN)
    is_raised_by_trees = stage.model_log_odds.item(row_index) > prior_log_odds
    if forest_attribution is not None and not is_raised_by_trees:
        return forest_attribution
    contributions = np.zeros(len(features))
    if is_raised_by_trees:
        add_contributions(stage.trees, features, contributions)
    attribution = forest_attribution or _attribute_by_distance(stage, layout, features)
    # The forest's features divide the contribution of its surprisal among themselves.
    forest_weight = max(contributions.item(SURPRISAL_COLUMN), 1e-6)
    weights = attribution.scale_shares(forest_weight)
    clauses: dict[FeatureKey, str] = {}
    for rank, column in enumerate(_list_largest(contributions)):
        key = stage.keys[column]
        described_key = _get_described_key(key, features.item(column), layout)
        if key.kind in LABEL_FEATURE_KINDS:
            entity_index = layout.raw.settings.entities.index(key.field)
            entity_hash = raw_values.item(row_index, FIRST_ENTITY_COLUMN + entity_index)
            if math.isnan(entity_hash):
                continue
            labels = stage.get_entity_labels(entity_hash, entity_index)
            if labels["anomaly_count"]:
                time = feature_matrix.item(row_index, EVENT_TIME_COLUMN)
                age = time - labels["last_anomaly_event_time"]
                described_key = FeatureKey("labels", key.field)
                clauses[described_key] = describe_labels(
                    labels["anomaly_count"], labels["label_count"], age
                )
        # Labels can overrule `directions`, but only as the leading cause of an alert.
        if described_key and not (
            rank and _is_on_excluded_side(stage, layout, features, described_key)
        ):
            weights[described_key] = weights.get(described_key, 0.0) + contributions.item(column)
    total = sum(weights.values())
    attribution.set_shares({key: weight / total for key, weight in weights.items()})
    if is_raised_by_trees and weights:
        clauses.setdefault(attribution.keys[0], SIMILARITY_CLAUSE)
    attribution.label_clauses = clauses
    return attribution


def _attribute_by_distance(
    stage: LabelStage, layout: MatrixLayout, features: np.ndarray
) -> Attribution:
    """Attribute by each feature's distance from its median: the forest has since moved on."""
    distances = np.abs(stage.clusters.compute_point(features)) + 1e-9
    distances[:FIRST_MATRIX_FEATURE] = 0
    weights: dict[FeatureKey, float] = {}
    for column in _list_largest(distances):
        key = _get_described_key(stage.keys[column], features.item(column), layout)
        if key is None or _is_on_excluded_side(stage, layout, features, key):
            continue
        if key.kind != "presence" or math.isnan(features.item(column)):
            weights.setdefault(key, distances.item(column))
    total = sum(weights.values())
    medians = zip(stage.keys, stage.clusters.scales["center"].tolist(), strict=True)
    typical_values = {key: median for key, median in medians if key.kind != "category"}
    return Attribution([*weights], [weight / total for weight in weights.values()], typical_values)


def _is_on_excluded_side(
    stage: LabelStage, layout: MatrixLayout, features: np.ndarray, key: FeatureKey
) -> bool:
    """Return whether `directions` calls the row's value of `key` normal."""
    if not (direction := layout.get_direction(key)) or key not in stage.keys:
        return False
    column = stage.keys.index(key)
    center = 0.0 if key.kind == "deviation" else stage.clusters.scales["center"].item(column)
    return bool(direction * (features.item(column) - center) < 0)


def _get_described_key(key: FeatureKey, value: float, layout: MatrixLayout) -> FeatureKey | None:
    """Return the feature whose reason describes `key`, if there is one."""
    if key.kind in ("baseline", "baseline_ratio", "deviation"):
        return FeatureKey("deviation", key.field, key.entity_field)
    if key.kind in ("activity", "entity_event_count"):
        return FeatureKey("activity", key.field)
    if key.kind == "ratio_deviation":
        return key if value > 0 else None
    return layout.raw.features_by_field.get(key.field)


def _list_largest(values: FloatArray) -> list[int]:
    columns = (-values).argsort(kind="stable")[:_MAX_ATTRIBUTED_FEATURES].tolist()
    return [column for column in columns if values.item(column) > 0]
