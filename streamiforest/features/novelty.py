"""Builds a model's forest inputs, and scores missing fields and new category values.

A category reaches the forest as a position that rises with its rarity. That is a weak signal among
many numbers, so a new value or a missing field also gets a surprisal: the negative log of the rate
at which it normally occurs in that field. So does a counter that has stopped rising, since a single
increment of 0 may be normal.
"""

import math
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from streamiforest.array_types import BoolArray, FloatArray, IntArray, Record, RecordArray
from streamiforest.compiler.binding import BoundKernel
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.block_history import BLOCK_COUNT, BlockHistory
from streamiforest.features.matrix_layout import MatrixLayout
from streamiforest.features.normal_rates import compute_rates
from streamiforest.features.value_ranges import (
    BLOCKS_PER_EPOCH,
    advance_value_ranges,
    compute_range_exceedance,
    create_value_ranges,
    update_value_range,
)
from streamiforest.schema.feature_layout import FeatureKey
from streamiforest.serialization.array_codec import restore_array
from streamiforest.statistics.record_arrays import create_records, remap_state
from streamiforest.statistics.robust_estimators import GOLDEN_RATIO_CONJUGATE

type NoveltyKind = Literal["missing", "new", "out_of_range", "stalled"]

NEW_VALUE_BLOCK_COUNT = BLOCK_COUNT // 2
"""A value stays new for half a window, so that a burst of it is flagged throughout."""

NOVELTY_RESULT_DTYPE = np.dtype(
    [
        ("surprisal", "f8"),  # the largest of any missing field, new value or range exceedance
        ("fingerprint", "f8"),  # equal for rows that the forest cannot tell apart
        ("score_offset", "f8"),  # the sum of the layout's score terms
        ("range_exceedance", "f8"),  # the largest of any column
        # The calibrator's at this row, if `surprisal` raised its score.
        ("dispersions", "f8", (2,)),
        ("out_of_range_column", "i8"),  # the forest column behind `surprisal`, if any
        ("is_out_of_range", "?"),
    ],
    align=True,
)
# For each field there are two of these: how often it is missing, and how often it is new, which
# for a counter means stalled.
_MISSING_INDEX = 0
_NEW_INDEX = 1
_RATE_DTYPE = np.dtype(
    [
        ("block_count", "f8"),  # occurrences in the current block
        ("surprisal", "f8"),
        ("run_length", "f8"),  # consecutive events without the field, or with an increment of 0
        ("mean_run_length", "f8"),  # of a counter's increments of 0 before each other increment
        ("long_term_rate", "f8"),
        ("block_rates", "f8", (BLOCK_COUNT,)),  # newest first
    ]
)
# Each category has a set-associative cache of its values.
_SET_COUNT = 128
_WAY_COUNT = 8
_CATEGORY_VALUE_DTYPE = np.dtype(
    [
        ("hash", "f8"),
        ("weight", "f8"),  # a decaying count
        ("new_blocks_remaining", "f8"),
        ("position", "f8"),
        ("last_seen", "f8"),  # the category's `value_count`; infinite if it has a successor
        ("mean_gap", "f8"),  # between its recent occurrences, while it is new
    ]
)
_CATEGORY_DTYPE = np.dtype(
    [
        ("value_count", "f8"),
        ("inserted_count", "f8"),
        ("typical_weight", "f8"),  # of the value of a randomly drawn event
        ("mode_hash", "f8"),
    ]
)
# A new value succeeds an old one after this many occurrences, if the old one has meanwhile been
# absent for nearly as many, and their shares of the events are within this ratio.
_SUCCESSION_COUNT = 48
_MAX_SUCCESSION_RATIO = 1.5
_MIN_RETIRED_RUN_LENGTH = 32
# A missing field or a stalled counter is accepted after this many events in a row.
_ACCEPTED_RUN_LENGTH = 500
# A counter is stalled once a run exceeds this length plus this multiple of the mean run.
_MIN_STALL_LENGTH, _STALL_FACTOR = 5, 20
_MAX_BURST_RATE = 0.003
_WEIGHT_DECAY = 0.5 ** (1 / BLOCK_COUNT)


class NoveltyState(msgspec.Struct):
    field_rates: np.ndarray
    category_values: np.ndarray
    categories: np.ndarray
    value_ranges: np.ndarray


class NoveltyArrays(NamedTuple):
    """The state, layout and outputs of a `NoveltyStage`, for its kernel."""

    field_rates: RecordArray  # _RATE_DTYPE, shape (field_count, 2)
    category_values: RecordArray  # _CATEGORY_VALUE_DTYPE, shape (category_count, cache_size)
    categories: RecordArray  # _CATEGORY_DTYPE, shape (category_count,)
    # For each forest column: its range, its index in the feature matrix, and its anomalous side.
    value_ranges: RecordArray
    source_columns: IntArray
    directions: IntArray
    term_columns: IntArray
    first_field_column: int
    first_counter_index: int
    number_count: int
    forest_inputs: FloatArray
    is_novel: BoolArray  # shape (row_count, field_count): whether it is missing, new or stalled
    results: RecordArray


class NoveltyStage:
    """One model's statistics of which fields and values occur.

    Attributes
    ----------
    forest_inputs : ndarray of shape (row_count, forest_column_count)
    results : ndarray of NOVELTY_RESULT_DTYPE, shape (row_count,)
        Both are indexed like the feature matrix.
    """

    def __init__(self) -> None:
        self._field_rates = np.zeros((0, 2), _RATE_DTYPE)
        self._category_values: RecordArray = np.zeros(
            (0, _SET_COUNT * _WAY_COUNT), _CATEGORY_VALUE_DTYPE
        )
        self._categories: RecordArray = np.zeros(0, _CATEGORY_DTYPE)
        self.value_ranges = create_value_ranges([], 0)
        self._column_keys: list[FeatureKey | None] = []
        self._field_keys: list[FeatureKey] = []
        self._category_keys: list[FeatureKey] = []

    def apply_layout(
        self, layout: MatrixLayout, column_keys: list[FeatureKey | None], is_late: bool
    ) -> None:
        """Remap the state. `is_late` means that the forest has been fitted without new columns."""
        fields, categories = layout.raw.fields, layout.raw.categories
        # A new field has no surprisal until it has a history.
        rates = create_records(
            (len(fields), 2),
            _RATE_DTYPE,
            block_count=0,
            run_length=0,
            mean_run_length=0,
            surprisal=0,
            long_term_rate=0,
            block_rates=1,
        )
        self._field_rates = remap_state(self._field_rates, self._field_keys, rates, fields)
        self._missing_run_lengths = self._field_rates["run_length"][:, _MISSING_INDEX]
        self._category_values, self._categories = (
            remap_state(
                old,
                self._category_keys,
                np.zeros((len(categories), *old.shape[1:]), old.dtype),
                categories,
            )
            for old in (self._category_values, self._categories)
        )
        ranges = create_value_ranges(column_keys, BLOCK_COUNT * is_late)
        self.value_ranges = remap_state(self.value_ranges, self._column_keys, ranges, column_keys)
        self._field_keys, self._category_keys = fields, categories
        self._column_keys = [*column_keys]
        self._first_field_column = layout.first_field_column
        self._number_count = len(layout.raw.numbers)
        self._first_counter_index = sum(key.kind == "number" for key in layout.raw.numbers)
        columns = layout.columns | layout.scored_columns
        sources = [columns.get(key, _NO_SOURCE) if key else _NO_SOURCE for key in column_keys]
        self._source_columns = np.array(sources, np.int64)
        self._directions = np.array([*map(layout.get_direction, column_keys)], np.int64)
        self._term_columns = np.array([*layout.score_terms.values()], np.int64)
        self.allocate_buffers(1)

    def allocate_buffers(self, row_count: int) -> None:
        """Replace the output arrays with ones for `row_count` rows."""
        self.forest_inputs = np.zeros((row_count, len(self._column_keys)))
        self.results = np.zeros(row_count, NOVELTY_RESULT_DTYPE)
        self._is_novel = np.zeros((row_count, len(self._field_keys)), np.bool_)

    def get_arrays(self) -> NoveltyArrays:
        """Return the arrays for `build_forest_inputs`. They are valid until buffers change."""
        return NoveltyArrays(
            self._field_rates,
            self._category_values,
            self._categories,
            self.value_ranges,
            self._source_columns,
            self._directions,
            self._term_columns,
            self._first_field_column,
            self._first_counter_index,
            self._number_count,
            self.forest_inputs,
            self._is_novel,
            self.results,
        )

    def close_block(self, blocks: BlockHistory) -> None:
        """Compute the surprisals for the next block, and decay the category weights."""
        advance_value_ranges(
            self.value_ranges, blocks.closed_block_count, blocks.closed_event_count
        )
        field_rates = self._field_rates.reshape(-1)
        block_rates, long_term_rates = field_rates["block_rates"], field_rates["long_term_rate"]
        block_rates[:, 1:] = block_rates[:, :-1]
        block_rates[:, 0] = field_rates["block_count"] / blocks.event_counts[0]
        field_rates["block_count"] = 0
        _, rates = compute_rates(block_rates * blocks.event_counts, blocks.event_counts)
        event_count = sum(blocks.event_counts.tolist())
        # Bursts that recur window after window become less surprising.
        latest_rates = np.minimum(block_rates[:, 0], _MAX_BURST_RATE)
        long_term_rates += (latest_rates - long_term_rates) / BLOCKS_PER_EPOCH
        rates = np.maximum(rates, long_term_rates)
        # Correction for multiple testing: the rate of anything at least this rare, in any field.
        sorted_rates = np.sort(rates)
        p_values = sorted_rates.cumsum()[sorted_rates.searchsorted(rates, "right") - 1]
        field_rates["surprisal"] = -np.log(np.minimum(p_values + 0.1 / event_count, 1))
        if len(values := self._category_values):
            _decay_categories.call(values, self._categories)

    def retire_replaced_fields(self) -> set[str]:
        """Accept the absence of fields that vanished as others appeared, and return their names.

        That is a renamed column or a rolling map key, so the field is not expected to return.
        """
        if not (absent := self._find_absent_fields()):
            return set()
        missing = self._field_rates[:, _MISSING_INDEX]
        has_appeared = missing["block_rates"][:, NEW_VALUE_BLOCK_COUNT - 1] == 1
        if not (has_appeared & (missing["run_length"] == 0)).any():
            return set()
        missing["block_rates"][absent], missing["surprisal"][absent] = 1, 0
        return {self._field_keys[index].field for index in absent}

    def list_absent_fields(self) -> set[str]:
        """Return the fields that normally occur, but are missing from all the latest events."""
        return {self._field_keys[index].field for index in self._find_absent_fields()}

    def list_novelties(
        self, feature_matrix: FloatArray, row_index: int
    ) -> list[tuple[FeatureKey, NoveltyKind, float]]:
        """Return what is missing, new or out of range in a computed row, with each surprisal."""
        result, surprisals = self.results[row_index], self._field_rates["surprisal"]
        novelties: list[tuple[FeatureKey, NoveltyKind, float]] = []
        if result["is_out_of_range"] and (key := self._column_keys[result["out_of_range_column"]]):
            novelties.append((key, "out_of_range", float(result["surprisal"])))
        values = feature_matrix[row_index, self._first_field_column :].tolist()
        for index in np.flatnonzero(self._is_novel[row_index]).tolist():
            key = self._field_keys[index]
            if math.isnan(values[index]):
                novelties.append((key, "missing", surprisals.item(index, _MISSING_INDEX)))
            else:
                kind: NoveltyKind = "new" if key.kind == "category" else "stalled"
                novelties.append((key, kind, surprisals.item(index, _NEW_INDEX)))
        return novelties

    def get_mode_hashes(self) -> dict[FeatureKey, float]:
        """Return the hash of each category's most frequent value."""
        return dict(zip(self._category_keys, self._categories["mode_hash"].tolist(), strict=True))

    def export_state(self) -> NoveltyState:
        """Return the state. It shares arrays with this stage."""
        return NoveltyState(
            self._field_rates, self._category_values, self._categories, self.value_ranges
        )

    def restore_state(self, state: NoveltyState) -> None:
        """Continue from `export_state`, under the same layout."""
        restore_array("field_rates", self._field_rates, state.field_rates)
        restore_array("category_values", self._category_values, state.category_values)
        restore_array("categories", self._categories, state.categories)
        restore_array("value_ranges", self.value_ranges, state.value_ranges)

    def _find_absent_fields(self) -> list[int]:
        return [
            index
            for index, run_length in enumerate(self._missing_run_lengths.tolist())
            if run_length >= _MIN_RETIRED_RUN_LENGTH
            and self._field_rates[index, _MISSING_INDEX]["surprisal"] > 1
        ]


_NO_SOURCE = -1  # the source column of an unused forest column


@compile_without_refcounts
def build_forest_inputs(
    arrays: NoveltyArrays,
    feature_matrix: FloatArray,
    start: int,
    stop: int,
    new_block_count: int,
    learn: bool,
) -> None:
    """Gather the forest's columns from `feature_matrix`, and score each row's novelty.

    A value that has not been seen stays new for `new_block_count` blocks.
    """
    field_rates, categories, is_novel = arrays.field_rates, arrays.categories, arrays.is_novel
    value_ranges, source_columns = arrays.value_ranges, arrays.source_columns
    first_field_column, number_count = arrays.first_field_column, arrays.number_count
    for row_index in range(start, stop):
        features, result = feature_matrix[row_index], arrays.results[row_index]
        surprisal = fingerprint = max_exceedance = 0.0
        result["is_out_of_range"], result["score_offset"] = False, 0.0
        for column in arrays.term_columns:
            if features[column] > 0:  # it is NaN in a row from before the term existed
                result["score_offset"] += features[column]
        for field_index in range(len(field_rates)):
            rate = field_rates[field_index, _MISSING_INDEX]
            is_missing = math.isnan(features[first_field_column + field_index])
            is_novel[row_index, field_index] = False
            if is_missing:
                rate["block_count"] += learn
                if rate["run_length"] < _ACCEPTED_RUN_LENGTH:
                    is_novel[row_index, field_index] = True
                    surprisal = max(surprisal, rate["surprisal"])
                fingerprint += math.sqrt(field_index + 2.5)
            if learn:
                rate["run_length"] = (rate["run_length"] + 1) * is_missing
        for field_index in range(arrays.first_counter_index, number_count):
            rate = field_rates[field_index, _NEW_INDEX]
            if _update_stall(rate, features[first_field_column + field_index], learn):
                is_novel[row_index, field_index] = True
                surprisal = max(surprisal, rate["surprisal"])
                fingerprint += math.sqrt(field_index + 2.6)
        for column in range(len(source_columns)):
            source = source_columns[column]
            value = np.nan if source == _NO_SOURCE else features[source]
            category_index = source - first_field_column - number_count
            if not math.isnan(value) and 0 <= category_index < len(categories):
                fingerprint += value * 2.0**-52 * math.sqrt(column + 1.7)
                value, is_new = _encode_category(
                    arrays.category_values[category_index],
                    categories[category_index],
                    value,
                    new_block_count,
                    learn,
                )
                is_novel[row_index, number_count + category_index] = is_new
                if is_new:
                    rate = field_rates[number_count + category_index, _NEW_INDEX]
                    rate["block_count"] += learn
                    surprisal = max(surprisal, rate["surprisal"])
            elif abs(value) < np.inf:
                fingerprint += _limit_magnitude(value) * math.sqrt(column + 1.7)
            arrays.forest_inputs[row_index, column] = value
            exceedance, range_surprisal = compute_range_exceedance(value_ranges[column], value)
            if exceedance:
                side = 1 if value > value_ranges[column]["maximum"] else -1
                if side == -arrays.directions[column] or 0 <= category_index < len(categories):
                    exceedance = range_surprisal = 0.0
            max_exceedance = max(max_exceedance, exceedance)
            if range_surprisal > surprisal:
                surprisal = range_surprisal
                result["is_out_of_range"], result["out_of_range_column"] = True, column
            if learn and not range_surprisal:
                update_value_range(value_ranges[column], value)
        result["surprisal"], result["fingerprint"] = surprisal, fingerprint
        result["range_exceedance"] = max_exceedance


@BoundKernel
@compile_without_refcounts
def _decay_categories(category_values: RecordArray, categories: RecordArray) -> None:
    """Age each category's values by one block, and update its typical weight and its mode."""
    for index in range(len(categories)):
        total_weight, square_sum, max_weight = 0.0, 0.0, -1.0
        for way in range(category_values.shape[1]):
            entry = category_values[index, way]
            weight = entry["weight"] = entry["weight"] * _WEIGHT_DECAY
            entry["new_blocks_remaining"] -= entry["new_blocks_remaining"] > 0
            total_weight, square_sum = total_weight + weight, square_sum + weight * weight
            if weight > max_weight:
                max_weight, categories[index]["mode_hash"] = weight, entry["hash"]
        categories[index]["typical_weight"] = square_sum / max(total_weight, 1e-9)


@compile_without_refcounts
def _update_stall(rate: Record, increment: float, learn: bool) -> bool:
    """Return whether a counter's run of zero increments is far longer than its usual runs."""
    if increment != 0:
        if learn and not math.isnan(increment):
            rate["mean_run_length"] += (rate["run_length"] - rate["mean_run_length"]) / 16
            rate["run_length"] = 0
        return False
    excess = rate["run_length"] - _MIN_STALL_LENGTH - _STALL_FACTOR * rate["mean_run_length"]
    is_stalled = bool(0 <= excess < _ACCEPTED_RUN_LENGTH)
    rate["run_length"] += learn
    rate["block_count"] += learn and is_stalled
    return is_stalled


@compile_without_refcounts
def _limit_magnitude(value: float) -> float:
    """Map a huge or tiny value to a distinct moderate one, so that a sum loses no term."""
    if not value or 2.0**-20 < abs(value) < 2.0**24:
        return value
    mantissa, exponent = math.frexp(value)
    return mantissa * 2.0**20 + exponent


@compile_without_refcounts
def _encode_category(
    values: RecordArray, category: Record, value_hash: float, new_block_count: int, learn: bool
) -> tuple[float, bool]:
    """Return a value's position for the forest, and whether the value is new.

    Frequent values have fixed positions in [0, 1), so that the forest can learn what occurs with
    each. Rare values lie above that, by the logarithm of their rarity.
    """
    first_way = int(value_hash) % _SET_COUNT * _WAY_COUNT
    slot = first_way
    for way in range(first_way, first_way + _WAY_COUNT):
        if values[way]["hash"] == value_hash:
            slot = way
            break
        if values[way]["weight"] < values[slot]["weight"]:
            slot = way
    entry = values[slot]
    is_known = entry["hash"] == value_hash
    weight = entry["weight"] if is_known else 0.0
    position = (
        entry["position"] if is_known else category["inserted_count"] * GOLDEN_RATIO_CONJUGATE % 1
    )
    is_new = not is_known or entry["new_blocks_remaining"] > 0
    if learn:
        entry["weight"] = weight + 1
        if not is_known:
            entry["hash"], entry["position"] = value_hash, position
            entry["new_blocks_remaining"] = new_block_count
            entry["last_seen"], entry["mean_gap"] = category["value_count"], 1.0
            category["inserted_count"] += 1
        category["value_count"] += 1
        if is_new:
            # Clipped, so that the pause between two bursts does not pass for a lower share.
            gap = min(category["value_count"] - entry["last_seen"], 4 * entry["mean_gap"])
            entry["mean_gap"] += (gap - entry["mean_gap"]) / 16
            if weight >= _SUCCESSION_COUNT and not int(weight) % 16:
                _replace_predecessor(values, entry, category["value_count"])
        entry["last_seen"] = category["value_count"]
    rarity = category["typical_weight"] / (8 * (weight + 0.5))
    return position + (math.log(rarity) if rarity > 1 else 0.0), is_new


@compile_without_refcounts
def _replace_predecessor(values: RecordArray, entry: Record, value_count: float) -> None:
    """Accept the new value `entry` if it has taken over from an old one, as a version does.

    It inherits that value's position and weight, so the forest sees no change.
    """
    total_weight = 0.0
    for other in values:
        total_weight += other["weight"] * (other["last_seen"] < np.inf)
    for other in values:
        share = other["weight"] / (total_weight - entry["weight"])
        ratio = share * entry["mean_gap"]
        is_gone = share * (value_count - other["last_seen"]) >= _SUCCESSION_COUNT * 2 / 3
        if is_gone and 1 / _MAX_SUCCESSION_RATIO <= ratio <= _MAX_SUCCESSION_RATIO:
            entry["weight"] += other["weight"]
            entry["position"], entry["new_blocks_remaining"] = other["position"], 0
            other["last_seen"] = np.inf
            return
