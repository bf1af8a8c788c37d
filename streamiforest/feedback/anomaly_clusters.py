"""Clusters of labelled anomalies, which tell a known kind of anomaly from a never-seen one.

A supervised model extrapolates: if every alert so far was marked normal, it dismisses the next
one, whatever it holds. So labels lower an anomaly's score only if they are about similar events.
The method is leader clustering (Hartigan, 1975) on robust z-scores.
"""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray, RecordArray
from streamiforest.compiler.binding import BoundKernel
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.entity_stage import HISTORY_KINDS
from streamiforest.feedback.entity_labels import LABEL_FEATURE_KINDS
from streamiforest.schema.feature_layout import FeatureKey
from streamiforest.serialization.array_codec import restore_array
from streamiforest.serialization.container import check_invariant
from streamiforest.statistics.record_arrays import remap_state

MAX_CLUSTER_COUNT = 1024
MIN_SURPRISAL = -math.log(0.05)
"""An event with a lower surprisal, which is -ln(p_value), is not anomalous and has no cluster."""
SURPRISAL_COLUMN, KEY_FEATURE_COLUMN = 0, 1

COMMON_VALUE_COUNT = 256
CLUSTER_DTYPE = np.dtype(
    [
        ("normal_count", "f8"),
        ("anomaly_count", "f8"),
        ("last_event_index", "i8"),
        ("fingerprint", "f8"),  # of the key and the rare categories, which must match exactly
    ]
)
SCALE_DTYPE = np.dtype(
    [
        ("center", "f8"),  # the median; for a category, the mode
        ("spread", "f8"),
        ("is_usually_present", "?"),
        ("is_category", "?"),
        ("common_values", "f4", (COMMON_VALUE_COUNT,)),  # of a category; NaN after the last
    ],
    align=True,
)

# An entity's history does not make an anomaly a different kind.
_UNCLUSTERED_KINDS = {*HISTORY_KINDS, *LABEL_FEATURE_KINDS}
_RARE_CATEGORY_MASS = 0.02
_MISSING_COORDINATE = 30.0
_MAX_MAGNITUDE = 3.0
_NORMAL_COORDINATE = math.asinh(1.25)
# Two coordinates match within an absolute tolerance, plus a share of their size.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 0.6, 0.2
_MAGNITUDE_TOLERANCE = 0.35
_MEMBER_TOLERANCE_FACTOR = 0.4  # tighter for joining a cluster than for consulting one


class AnomalyClustersState(msgspec.Struct):
    scales: np.ndarray
    clusters: np.ndarray
    leaders: np.ndarray


class AnomalyClusters:
    """Label counts by cluster.

    Attributes
    ----------
    scales : ndarray of SCALE_DTYPE, shape (column_count,)
    clusters : ndarray of CLUSTER_DTYPE, shape (cluster_count,)
    coordinates : ndarray of shape (cluster_count, column_count)
        Each cluster's first event, under the current `scales`.
    point : ndarray of shape (column_count,)
        Scratch space for one event's coordinates.
    """

    def __init__(self) -> None:
        self._keys: Sequence[FeatureKey] = []
        self.clusters = np.zeros(0, CLUSTER_DTYPE)
        self._leaders = np.zeros((0, 0), np.float32)
        self.coordinates: FloatArray = np.zeros((0, 0))

    def apply_keys(self, keys: Sequence[FeatureKey]) -> None:
        """Define the columns. `fit_scales` must follow before any label."""
        leaders = np.full((len(self.clusters), len(keys)), np.nan, np.float32)
        self._leaders = remap_state(self._leaders, self._keys, leaders, keys, axis=1)
        self._keys = keys
        self.scales = np.zeros(len(keys), SCALE_DTYPE)
        self.scales["is_category"] = [key.kind in ("category", "key") for key in keys]
        self.point = np.zeros(len(keys))
        self._locate_leaders()

    def fit_scales(self, features: np.ndarray) -> None:
        """Estimate each column's normal range from recent rows."""
        for column, (key, scale) in enumerate(zip(self._keys, self.scales, strict=True)):
            is_used = ~np.isnan(features[:, column]) & (key.kind not in _UNCLUSTERED_KINDS)
            values = np.sort(features[is_used, column]).astype(np.float64)
            scale["is_usually_present"] = len(values) > 0.95 * len(features)
            scale["center"] = scale["common_values"] = np.nan
            if len(values) and key.kind == "category":
                distinct, counts = np.unique(values, return_counts=True)
                order = np.argsort(counts, kind="stable")
                is_common = np.cumsum(counts[order]) > _RARE_CATEGORY_MASS * len(values)
                common = distinct[order[is_common]][::-1][:COMMON_VALUE_COUNT]
                scale["center"], scale["common_values"][: len(common)] = common[0], common
                if len(common) == COMMON_VALUE_COUNT:  # too many values for any to be rare
                    scale["center"] = np.nan
            elif len(values):
                low, center, high = values[np.array([1, 10, 19]) * len(values) // 20]
                spread = (high - low) / 3.3 or np.abs(values - center).mean()
                scale["center"], scale["spread"] = center, spread or 1e-3 * max(abs(center), 1)
            if key.kind == "key":  # with no common values, every key is part of the fingerprint
                scale["center"] = 0.0
        self._locate_leaders()

    def add_label(
        self, features: np.ndarray, event_index: int, normal_change: int, anomaly_change: int
    ) -> float:
        """Count a label on an anomalous event, and return its cluster's count of normal labels.

        A change of -1 retracts an earlier label.
        """
        fingerprint = _compute_point.call(self.scales, features, self.point)
        index = _find_nearest_cluster.call(self.clusters, self.coordinates, self.point, fingerprint)
        if index < 0:
            if max(normal_change, anomaly_change) <= 0:
                return 0.0
            if len(self.clusters) < MAX_CLUSTER_COUNT:
                index = len(self.clusters)
                self._resize_arrays(index + 1)
            else:
                index = self._find_weakest_cluster(event_index)
            self.clusters[index] = 0, 0, event_index, fingerprint
            self._leaders[index], self.coordinates[index] = features, self.point
        normal_count, anomaly_count, _, fingerprint = self.clusters.item(index)
        counts = max(normal_count + normal_change, 0), max(anomaly_count + anomaly_change, 0)
        self.clusters[index] = *counts, event_index, fingerprint
        return float(counts[0])

    def compute_point(self, features: np.ndarray) -> FloatArray:
        """Return one event's coordinates: 0 for a normal value, and about ln |z| far out."""
        _compute_point.call(self.scales, features, self.point)
        return self.point

    def export_state(self) -> AnomalyClustersState:
        """Return the state. It shares arrays with these clusters."""
        return AnomalyClustersState(self.scales, self.clusters, self._leaders)

    def restore_state(self, state: AnomalyClustersState) -> None:
        """Continue from `export_state`, with the same keys."""
        count = state.clusters.size
        check_invariant(count <= MAX_CLUSTER_COUNT, f"there are {count} anomaly clusters")
        self._resize_arrays(count)
        restore_array("cluster scales", self.scales, state.scales)
        restore_array("clusters", self.clusters, state.clusters)
        restore_array("cluster leaders", self._leaders, state.leaders)
        self._locate_leaders()

    def _find_weakest_cluster(self, event_index: int) -> int:
        """Return the cluster with the fewest labels for the time since its last one."""
        clusters = self.clusters
        ages = 1 + np.abs(event_index - clusters["last_event_index"])
        return int(
            np.argmax(ages / (1 + clusters["normal_count"] + clusters["anomaly_count"]) ** 2)
        )

    def _resize_arrays(self, count: int) -> None:
        self.clusters = np.resize(self.clusters, count)
        self._leaders = np.resize(self._leaders, (count, len(self._keys)))
        self.coordinates = np.resize(self.coordinates, (count, len(self._keys)))

    def _locate_leaders(self) -> None:
        self.coordinates = np.zeros(self._leaders.shape)
        for index, leader in enumerate(self._leaders):
            fingerprint = _compute_point.call(self.scales, leader, self.coordinates[index])
            self.clusters["fingerprint"][index] = fingerprint


@compile_without_refcounts
def compute_point(scales: RecordArray, features: np.ndarray, point: FloatArray) -> float:
    """Write one event's coordinates into `point`, and return its fingerprint."""
    fingerprint = 0.0
    for column in range(len(scales)):
        scale, value, coordinate = scales[column], features[column], 0.0
        if column == SURPRISAL_COLUMN:
            coordinate = math.log(max(value / MIN_SURPRISAL, 1.0))
        elif math.isnan(value):
            coordinate = _MISSING_COORDINATE * scale["is_usually_present"]
        elif scale["is_category"]:
            is_rare = not math.isnan(scale["center"])
            for common_value in scale["common_values"]:
                if not is_rare or math.isnan(common_value):
                    break
                is_rare = common_value != value
            fingerprint += (column + 0.5) * value * is_rare
            coordinate = _MAX_MAGNITUDE * (is_rare and column != KEY_FEATURE_COLUMN)
        elif not math.isnan(scale["center"]):
            distance = math.asinh((value - scale["center"]) / scale["spread"])
            coordinate = math.copysign(max(abs(distance) - _NORMAL_COORDINATE, 0.0), distance)
        point[column] = coordinate
    return fingerprint


_compute_point = BoundKernel(compute_point)


@compile_without_refcounts
def count_similar_labels(
    clusters: RecordArray, coordinates: FloatArray, point: FloatArray, fingerprint: float
) -> tuple[float, float]:
    """Return the normal and anomaly label counts of the clusters that `point` matches."""
    normal_count = anomaly_count = 0.0
    magnitude = compute_magnitude(point)
    min_magnitude = magnitude - _MAGNITUDE_TOLERANCE
    for index in range(len(clusters)):
        cluster = clusters[index]
        is_comparable = cluster["fingerprint"] == fingerprint
        if is_comparable and _compute_distance(coordinates, index, point, magnitude, 1.0) <= 1:
            # Milder anomalies are far more numerous, and their being normal says little.
            if compute_magnitude(coordinates[index]) >= min_magnitude:
                normal_count += cluster["normal_count"]
            anomaly_count += cluster["anomaly_count"]
    return normal_count, anomaly_count


@BoundKernel
@compile_without_refcounts
def _find_nearest_cluster(
    clusters: RecordArray, coordinates: FloatArray, point: FloatArray, fingerprint: float
) -> int:
    nearest_index, nearest_distance = -1, _MEMBER_TOLERANCE_FACTOR
    magnitude = compute_magnitude(point)
    for index in range(len(clusters)):
        if clusters[index]["fingerprint"] == fingerprint:
            distance = _compute_distance(coordinates, index, point, magnitude, nearest_distance)
            if distance < nearest_distance:
                nearest_index, nearest_distance = index, distance
    return nearest_index


@compile_without_refcounts
def _compute_distance(
    coordinates: FloatArray, index: int, point: FloatArray, magnitude: float, max_distance: float
) -> float:
    """Return the largest difference of a coordinate, in tolerances. Stop past `max_distance`."""
    # Beside a large deviation, small ones are noise.
    base_tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * magnitude
    # A kind stays the same as the forest gets used to it, so only a higher surprisal counts.
    excess = point[SURPRISAL_COLUMN] - coordinates[index, SURPRISAL_COLUMN]
    distance = max(excess, 0.0) / (base_tolerance + magnitude)
    for column in range(SURPRISAL_COLUMN + 1, len(point)):
        if distance > max_distance:
            break
        first, second = coordinates[index, column], point[column]
        tolerance = base_tolerance + _RELATIVE_TOLERANCE * min(abs(first), abs(second))
        distance = max(distance, abs(first - second) / tolerance)
    return distance


@compile_without_refcounts
def compute_magnitude(point: FloatArray) -> float:
    """Return how far the most deviant feature is from normal. A missing value counts as far."""
    magnitude = 0.0
    for column in range(SURPRISAL_COLUMN + 1, len(point)):
        magnitude = max(magnitude, abs(point[column]))
    return min(magnitude, _MAX_MAGNITUDE)
