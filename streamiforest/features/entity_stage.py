"""Features that compare an event with the history of its own card, user or host."""

import math

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray, IntArray, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.entity_activity import (
    ACTIVITY_DTYPE,
    POPULATION_ACTIVITY_DTYPE,
    is_placeholder_time,
    update_activity,
)
from streamiforest.features.entity_baselines import (
    BASELINE_DTYPE,
    POPULATION_DTYPE,
    standardize_and_update_baseline,
)
from streamiforest.features.entity_ratios import (
    CORRELATION_DTYPE,
    find_largest_ratio_deviation,
    update_correlations,
)
from streamiforest.features.matrix_layout import MatrixLayout
from streamiforest.features.stage_kernel import StageKernel
from streamiforest.schema.feature_layout import FIRST_ENTITY_COLUMN, TIME_COLUMN, FeatureKey
from streamiforest.serialization.array_codec import restore_array
from streamiforest.serialization.container import check_invariant
from streamiforest.settings import Settings
from streamiforest.statistics.lru_table import (
    ColumnGroup,
    LruHashTable,
    LruHashTableState,
    copy_slot,
    find_slot,
)
from streamiforest.statistics.record_arrays import create_records, remap_state
from streamiforest.statistics.robust_estimators import GOLDEN_RATIO_CONJUGATE, MAX_MAGNITUDE

# What reasons need to know of one row. Times are in seconds, or else in events.
ENTITY_RESULT_DTYPE = np.dtype(
    [
        ("event_count", "f8"),  # this event included
        ("gap", "f8"),  # since the entity's previous event; NaN if unknown
        ("burst_count", "f8"),  # events in the current run of shorter than usual gaps
        ("burst_duration", "f8"),
        ("history_duration", "f8"),  # from the entity's first event to the start of the burst
        ("outlier_index", "i8"),  # of the most deviant ratio: the number further from its baseline
        ("partner_index", "i8"),  # the other of the two
        ("usual_ratio", "f8"),  # of the outlier to its partner
    ]
)
HISTORY_KINDS = ("baseline", "baseline_ratio", "entity_event_count")
"""Columns for the label model only: the entity's center of a number, the number over that center
(their difference on a log scale), and the entity's event count."""
# Column indices: `entity_hash` in raw_values, and the rest in the feature matrix, where `value` is
# the input. Those of a number's feature give the first number's column.
_COLUMNS_DTYPE = np.dtype(
    [
        *((name, "i8") for name in ("entity_hash", "value", "activity", "ratio_term", "deviation")),
        *((name, "i8") for name in HISTORY_KINDS),
    ]
)
# Baselines turn logarithmic at a this much smaller magnitude, so that they compare ratios.
_BASELINE_SCALE_DIVISOR = 64.0
# With any count of numbers, this holds as many entities as a format 1 snapshot can.
_BYTES_PER_ENTITY = 576
_ACTIVITY_WEIGHT = 1.25
_DEVIATION_WEIGHT = 1.25
# A broken ratio outranks the size of either number. No forest column can: its terms level off.
# So it adds to the raw score, by this much for each mean deviation past the normal range.
_RATIO_WEIGHT = 4.0
_NORMAL_RATIO_DEVIATION, _MAX_RATIO_DEVIATION = 4.0, 30.0


class EntityState(msgspec.Struct):
    entities: LruHashTableState
    population_activity: np.ndarray
    populations: np.ndarray
    correlations: np.ndarray
    ratio_populations: np.ndarray


class EntityStage:
    """Writes the activity, deviation and ratio features of one entity field.

    Attributes
    ----------
    results : ndarray of ENTITY_RESULT_DTYPE
        One record for each row of the latest call.
    """

    def __init__(self, settings: Settings, entity_index: int) -> None:
        self.field = settings.entities[entity_index]
        self._hash_column = FIRST_ENTITY_COLUMN + entity_index
        self._entities = LruHashTable(settings.max_entities, _BYTES_PER_ENTITY)
        self._population_activity = create_records(1, POPULATION_ACTIVITY_DTYPE, event_count=0)
        self._populations = create_records(0, POPULATION_DTYPE)
        self._correlations = np.zeros(0, CORRELATION_DTYPE)
        self._ratio_populations = create_records(0, POPULATION_DTYPE)
        self._numbers: list[FeatureKey] = []

    def apply_layout(self, layout: MatrixLayout) -> None:
        """Add this stage's columns to `layout`, and remap the state."""
        numbers = layout.raw.numbers
        all_numbers = frozenset(numbers)
        self._entities.apply_columns(
            activity=ColumnGroup(["activity"], create_records((), ACTIVITY_DTYPE, event_count=0)),
            baselines=ColumnGroup(numbers, create_records((), BASELINE_DTYPE)),
            value_counts=ColumnGroup(numbers, np.array(0, np.uint32)),
            # Keyed by all the numbers, since any change among them restarts the pairing.
            ratios=ColumnGroup(
                [(key, all_numbers) for key in numbers[1:]],
                create_records((), BASELINE_DTYPE),
            ),
        )
        if numbers != self._numbers:
            populations = create_records(len(numbers), POPULATION_DTYPE)
            self._populations = remap_state(self._populations, self._numbers, populations, numbers)
            self._correlations = np.zeros(len(numbers), CORRELATION_DTYPE)
            self._ratio_populations = create_records(len(numbers[1:]), POPULATION_DTYPE)
            self._numbers = numbers
        self._log_scales = np.array([key.log_scale for key in numbers], np.float64)
        self._pooled_deviations = np.zeros(len(numbers))
        self._directions = np.array([*map(layout.get_direction, numbers)], np.float64)
        self._columns = create_records(
            1,
            _COLUMNS_DTYPE,
            entity_hash=self._hash_column,
            value=layout.first_linear_column,
            activity=layout.add_features([FeatureKey("activity", self.field)], _ACTIVITY_WEIGHT),
            ratio_term=layout.add_score_term(FeatureKey("ratio_deviation", self.field)),
            deviation=layout.add_number_features("deviation", _DEVIATION_WEIGHT, self.field),
            baseline=layout.add_number_features("baseline", 0.0, self.field),
            baseline_ratio=layout.add_number_features("baseline_ratio", 0.0, self.field),
            entity_event_count=layout.add_features([FeatureKey("entity_event_count", self.field)]),
        )
        self._allocate_results(1)

    def prepare_rows(self, row_count: int) -> StageKernel:
        """Reserve capacity for the next `row_count` rows, and for as many `results`."""
        entities = self._entities
        entities.reserve_slots(row_count)
        if row_count > len(self.results):
            self._allocate_results(row_count)
        populations = self._population_activity, self._populations, self._ratio_populations
        arguments = (
            self._columns,
            self._log_scales,
            self._directions,
            entities.slots,
            entities.key_count,
            entities.arrays["activity"],
            entities.arrays["baselines"],
            entities.arrays["value_counts"],
            entities.arrays["ratios"],
            *populations,
            self._correlations,
            self._pooled_deviations,
            self.results,
            self._baseline_centers,
            self._baseline_counts,
        )
        return StageKernel(_compute_entity_features, arguments, populations)

    def get_baseline(self, row_index: int, number: FeatureKey) -> float:
        """Return the entity's center of `number` before a row of the latest call; NaN if none."""
        center = self._baseline_centers.item(row_index, self._numbers.index(number))
        return _invert_baseline_scaling(number, center)

    def get_baseline_count(self, row_index: int, number: FeatureKey) -> float:
        """Return how many of the entity's values the result of `get_baseline` has seen."""
        return float(self._baseline_counts[row_index, self._numbers.index(number)])

    def export_state(self) -> EntityState:
        """Return the state. It shares arrays with this stage."""
        return EntityState(
            self._entities.export_state(),
            self._population_activity,
            self._populations,
            self._correlations,
            self._ratio_populations,
        )

    def restore_state(self, state: EntityState) -> None:
        """Continue from `export_state`, under the same layout."""
        self._entities.restore_state(state.entities)
        restore_array("population_activity", self._population_activity, state.population_activity)
        restore_array("populations", self._populations, state.populations)
        restore_array("correlations", self._correlations, state.correlations)
        restore_array("ratio_populations", self._ratio_populations, state.ratio_populations)
        partners = self._correlations["partner_index"][1:]
        is_valid = (partners >= 0) & (partners <= np.arange(len(partners)))
        check_invariant(is_valid.all(), f"partner_index is {partners}; expected earlier numbers")

    def _allocate_results(self, row_count: int) -> None:
        self.results = np.zeros(row_count, ENTITY_RESULT_DTYPE)
        self._baseline_centers = np.zeros((row_count, len(self._numbers)))
        self._baseline_counts = np.zeros_like(self._baseline_centers)


def _invert_baseline_scaling(number: FeatureKey, center: float) -> float:
    return number.invert_scaling(center) / _BASELINE_SCALE_DIVISOR if number.log_scale else center


@compile_without_refcounts
def _compute_log_change(baseline_ratio: float, log_scale: float) -> float:
    """Return the absolute logarithm of a number over its baseline, from its "baseline_ratio"."""
    if log_scale > 0:
        return abs(baseline_ratio)
    return abs(math.log(baseline_ratio)) if baseline_ratio > 0 else math.inf


@compile_without_refcounts
def _compute_entity_features(
    column_records: RecordArray,
    log_scales: FloatArray,
    directions: FloatArray,
    entity_slots: RecordArray,
    entity_count: IntArray,
    activities: RecordArray,
    baselines: RecordArray,
    value_counts: np.ndarray,
    ratio_baselines: RecordArray,
    population_activities: RecordArray,
    populations: RecordArray,
    ratio_populations: RecordArray,
    correlations: RecordArray,
    pooled_deviations: FloatArray,
    results: RecordArray,
    baseline_centers: FloatArray,
    baseline_counts: FloatArray,
    raw_values: FloatArray,
    feature_matrix: FloatArray,
    start: int,
    stop: int,
    learn: bool,
) -> None:
    """Compute the features of each row, and then update its entity.

    Parameters
    ----------
    column_records : ndarray of _COLUMNS_DTYPE, shape (1,)
    log_scales, directions : ndarray of shape (number_count,)
        Each number's `FeatureKey.log_scale`, and its anomalous side: 1, -1, or 0 for both.
    entity_slots, entity_count : ndarray
        The index of an `LruHashTable`. The next four arrays have one row for each of its slots.
    activities : ndarray of ACTIVITY_DTYPE, shape (slot_count, 1)
    baselines, value_counts : ndarray of shape (slot_count, number_count)
        The entity's BASELINE_DTYPE record of each number, and how many values it has seen.
    ratio_baselines : ndarray of BASELINE_DTYPE, shape (slot_count, number_count - 1)
        The same for the log ratio of each number, from the second on, to its partner.
    population_activities, populations, ratio_populations : ndarray
        The counterparts of `activities`, `baselines` and `ratio_baselines` over all entities.
    correlations : ndarray of CORRELATION_DTYPE, shape (number_count,)
        It gives each number's partner: the earlier number with which it is most correlated.
    pooled_deviations : ndarray of shape (number_count,)
        Scratch space: each number's distance from its baseline, over the spread of all entities.
    results : ndarray of ENTITY_RESULT_DTYPE, shape (row_count,)
    baseline_centers, baseline_counts : ndarray of shape (row_count, number_count)
        Outputs for reasons: each baseline's center and value count before the row.
    """
    columns, population_activity = column_records[0], population_activities[0]
    for row_index in range(start, stop):
        features, result = feature_matrix[row_index], results[row_index]
        key, time = (
            raw_values[row_index, columns["entity_hash"]],
            raw_values[row_index, TIME_COLUMN],
        )
        if is_placeholder_time(population_activity, time):
            time = np.nan
        # An event without the entity is scored as a new entity's, and is not stored.
        has_key = not math.isnan(key)
        slot, source_slot = find_slot(
            entity_slots, entity_count, key if has_key else 0.0, learn and has_key
        )
        copy_slot(activities, slot, source_slot)
        copy_slot(baselines, slot, source_slot)
        copy_slot(value_counts, slot, source_slot)
        copy_slot(ratio_baselines, slot, source_slot)
        activity = activities[slot, 0]
        previous_time = activity["last_time"]
        decayed_count = update_activity(activity, population_activity, time)
        result["event_count"] = features[columns["entity_event_count"]] = activity["event_count"]
        result["gap"] = abs(activity["last_time"] - previous_time)
        result["burst_count"] = activity["burst_count"]
        stream_has_times = not math.isnan(population_activity["initial_times"][0])
        if stream_has_times and math.isnan(time):
            result["gap"], result["burst_count"] = np.nan, 0
        result["burst_duration"] = abs(activity["last_time"] - activity["burst_start_time"])
        result["history_duration"] = activity["burst_start_time"] - activity["first_time"]
        for index in range(len(populations)):
            value = features[columns["value"] + index]
            if abs(value) > MAX_MAGNITUDE:
                value = math.copysign(MAX_MAGNITUDE, value)
            if log_scales[index] > 0:
                magnitude = _BASELINE_SCALE_DIVISOR * (abs(value) / log_scales[index])
                value = math.copysign(math.log(1 + magnitude), value)
            baseline = baselines[slot, index]
            center = baseline_centers[row_index, index] = baseline["center"]
            features[columns["baseline"] + index] = center
            baseline_ratio = value - center if log_scales[index] > 0 else value / center
            features[columns["baseline_ratio"] + index] = baseline_ratio
            features[columns["deviation"] + index], pooled_deviations[index] = (
                standardize_and_update_baseline(baseline, populations[index], value)
            )
            baseline_counts[row_index, index] = value_counts[slot, index]
            # A baseline starts again from one value when most recent ones contradict it.
            is_restarted = baseline["support_count"] == 1 and baseline["center"] == value != center
            value_counts[slot, index] *= not is_restarted
            value_counts[slot, index] += not math.isnan(value)
        event_count = population_activity["event_count"]
        # The forest is scale-invariant, so any fluctuation of a nearly constant column would be
        # an outlier. Uniform dither sets the scale of what is negligible.
        dither = event_count * GOLDEN_RATIO_CONJUGATE % 1 / 2
        features[columns["activity"]] = math.log(decayed_count) + dither
        features[columns["ratio_term"]] = 0.0
        if len(correlations) < 2:
            continue
        deviation, outlier, usual_ratio = find_largest_ratio_deviation(
            correlations, ratio_baselines[slot], ratio_populations, features[columns["value"] :]
        )
        partner = correlations[outlier]["partner_index"]
        # The number that changed by the larger factor broke the ratio.
        factors = features[columns["baseline_ratio"] :]
        outlier_change = _compute_log_change(factors[outlier], log_scales[outlier])
        if _compute_log_change(factors[partner], log_scales[partner]) > outlier_change:
            outlier, partner, usual_ratio = partner, outlier, 1 / usual_ratio
        result["outlier_index"], result["partner_index"] = outlier, partner
        result["usual_ratio"] = usual_ratio
        is_excluded_side = directions[outlier] * pooled_deviations[outlier] < 0
        if deviation > _NORMAL_RATIO_DEVIATION and not is_excluded_side:
            excess = min(deviation, _MAX_RATIO_DEVIATION) - _NORMAL_RATIO_DEVIATION
            features[columns["ratio_term"]] = _RATIO_WEIGHT * excess
        if learn:
            used_ratios = ratio_baselines[: entity_count[0] + 2]  # The table reserves two slots.
            update_correlations(
                correlations, pooled_deviations, event_count, used_ratios, ratio_populations
            )
