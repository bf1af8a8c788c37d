"""How quiet the stream normally is in each hour of the day. Used where the window spans days."""

import math

import numpy as np

from streamiforest.array_types import FloatArray, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.matrix_layout import EVENT_TIME_COLUMN
from streamiforest.schema.feature_layout import FeatureKey

HOUR_RARITY = FeatureKey("hour_rarity")

_HOUR_DTYPE = np.dtype([("event_count", "f8"), ("rarity", "f8")])
_MIN_SECONDS = 3 * 86_400.0
_WEIGHT = 0.25


class HourlyActivity:
    """One model's event counts for each hour of the UTC day."""

    def __init__(self) -> None:
        self.hours = np.zeros(24, _HOUR_DTYPE)
        self.is_enabled = False

    def close_block(self, full_window_seconds: float, covered_seconds: float) -> None:
        """Compute the rarities for the next block."""
        self.is_enabled |= full_window_seconds >= _MIN_SECONDS
        if self.is_enabled:
            counts = self.hours["event_count"]
            rarity = np.log(np.maximum(counts.mean() / (4 * (counts + 1)), 1))
            # A job that reports at a few fixed hours has no meaningful quiet hours.
            is_dispersed = (counts > 0).sum() >= 6
            self.hours["rarity"] = rarity * (is_dispersed and covered_seconds >= _MIN_SECONDS)
            counts *= 0.92

    def get_weights(self) -> dict[FeatureKey, float]:
        """Return the feature's weight, if the forest should score it now."""
        return {HOUR_RARITY: _WEIGHT} if self.hours["rarity"].any() else {}


@compile_without_refcounts
def write_hour_rarity(
    hours: RecordArray, feature_matrix: FloatArray, column: int, start: int, stop: int, learn: bool
) -> None:
    """Write the rarity of each row's hour to `column`. `hours` is `HourlyActivity.hours`."""
    for index in range(start, stop):
        time = feature_matrix[index, EVENT_TIME_COLUMN]
        feature_matrix[index, column] = np.nan
        if abs(time) < 1e15:
            hour = hours[math.floor(time / 3600) % 24]
            feature_matrix[index, column] = hour["rarity"]
            hour["event_count"] += learn
