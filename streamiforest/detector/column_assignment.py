"""Assigns features to a forest's columns."""

from collections.abc import Mapping

import numpy as np

from streamiforest.forest import Ensemble
from streamiforest.schema.feature_layout import FeatureKey


def assign_columns(
    forest: Ensemble, column_keys: list[FeatureKey | None], weights: Mapping[FeatureKey, float]
) -> None:
    """Give each feature in `weights` a forest column, and free the other columns.

    `column_keys` has each column's feature, or None if it is free, and is updated in place.
    A feature keeps its column, and so its history, for as long as it has a weight.
    """
    for column, key in enumerate(column_keys):
        if key is not None and key not in weights:
            forest.reset_column(column)
            column_keys[column] = None
    assigned_keys = set(column_keys)
    new_keys = [key for key in weights if key not in assigned_keys]
    free_columns = [column for column, key in enumerate(column_keys) if key is None]
    for column, key in zip(free_columns, new_keys, strict=False):
        column_keys[column] = key
    if appended_keys := new_keys[len(free_columns) :]:
        forest.add_columns(len(appended_keys))
        column_keys += appended_keys
    if column_keys:
        forest.set_weights(np.array([weights[key] if key else 0.0 for key in column_keys]))
