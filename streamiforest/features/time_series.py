"""Decides which numbers are time series, and writes their forecast features and their lags."""

import math

import msgspec
import numpy as np

from streamiforest.array_types import FloatArray, IntArray, Record, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.discords import DISCORD_DTYPE, update_discord
from streamiforest.features.forecasting import (
    FORECAST_DTYPE,
    get_seasonal_offset,
    start_forecast,
    update_forecast,
)
from streamiforest.features.matrix_layout import (
    ELAPSED_COLUMN,
    EVENT_OFFSET_COLUMN,
    EVENT_TIME_COLUMN,
    GROUP_COUNT_COLUMN,
    MatrixLayout,
)
from streamiforest.features.seasonality import (
    BIN_SECONDS,
    BINS_PER_DAY,
    MAX_BIN_COUNT,
    SEASON_DTYPE,
    BinMeans,
    SeasonBuffer,
    record_value,
)
from streamiforest.features.stage_kernel import StageKernel
from streamiforest.schema.feature_layout import KEY_COLUMN, FeatureKey
from streamiforest.serialization.container import check_invariant
from streamiforest.settings import Settings
from streamiforest.statistics.lru_table import (
    ColumnGroup,
    LruHashTable,
    LruHashTableState,
    copy_slot,
    find_slot,
)
from streamiforest.statistics.record_arrays import create_records
from streamiforest.statistics.robust_estimators import MAX_MAGNITUDE, compute_small_median

SERIES_KINDS = ("shift", "volatility")
"""The features that a model scores, besides "adjusted", for each number that is a series."""

_FORECAST_KINDS = ("adjusted", "expected", "basis", "seasonal_offset")
_OUTPUT_KINDS = (*_FORECAST_KINDS, *SERIES_KINDS, "repeat_count", "discord")
_DISCORD_SCORE = FeatureKey("discord_score")
_REFERENCE_COUNT = 13  # prime, so that the lags of the order test alias with no common period
_SERIES_DTYPE = np.dtype(
    [
        ("skip_count", "i8"),  # values to pass through untested
        ("value_count", "i8"),
        ("last_value", "f8"),
        ("is_series", "i8"),
        ("comparison_count", "f8"),
        ("serial_dependence", "f8"),  # from -1 to 1; 0 for independent values
        ("is_event_log", "i8"),  # independent numbers, or the events of many entities
        ("regularity", "f8"),  # share of the steps in time that are about the usual one
        ("first_utc_offset", "f8"),
        ("last_elapsed", "f8"),
        ("references", "f8", (_REFERENCE_COUNT,)),  # earlier values, up to about 200 events old
        ("season", SEASON_DTYPE),
        ("forecast", FORECAST_DTYPE),
        ("discord", DISCORD_DTYPE),
    ]
)
_PARAMETERS_DTYPE = np.dtype(
    [
        # The first column of each block of features. A block has one column for each number.
        *((name, "i8") for name in ("value", "linear_value", "lag", *_OUTPUT_KINDS)),
        *((name, "i8") for name in ("raw_group_column", "discord_score", "lag_count", "is_forced")),
        ("min_group_event_count", "i8"),
    ]
)
# A discord adds to the raw score between these bounds, by this much for each factor of e.
_MIN_SCORED_DISCORD, _MAX_SCORED_DISCORD = 0.7, 2.1
_DISCORD_WEIGHT = 0.7
# Up to this many regularly sampled numbers have a discord even if their values are independent.
_MAX_SAMPLED_COUNT = 2
_MIN_DEPENDENCE = 0.15
# In a log of events, related events come in runs. That dependence is not worth a forecast.
_STRONG_DEPENDENCE = 0.75
_MIN_TEST_COUNT = 64
_MIN_KEY_EVENT_COUNT = 4
_MAX_COMPARISON_COUNT = 2048
# Every field is forecast for its first values, so that one found to be a series starts warm.
_TRIAL_VALUE_COUNT = 256
_MIN_MAINTENANCE_INTERVAL = 16
_MAX_MAINTENANCE_INTERVAL = 4096


class SeasonalHistory(msgspec.Struct):
    """Bin means to start from, in a snapshot that has no forecasts."""

    keys: list[float]
    last_bin: int
    means: np.ndarray  # (number_count, MAX_BIN_COUNT + 1), up to and including `last_bin`


class TimeSeriesState(msgspec.Struct):
    groups: LruHashTableState
    bin_means: np.ndarray | None = None
    """None if `groups` has only lags: forecasts then start afresh, from `histories`."""
    event_count: int = 0
    next_maintenance_count: int = _MIN_MAINTENANCE_INTERVAL
    histories: list[SeasonalHistory] = []


class TimeSeriesStage:
    """Writes the features of `series` and `shingle`, from each group's own past.

    A group is a `by` key. Without `by` it is the whole stream, or the first entity if `series` is
    True or `shingle` is set. For each number, the features are:

    adjusted
        The value if it is not a series, else its residual plus a constant. The forest scores this
        in place of the value.
    expected, basis
        The forecast (NaN if it is not a series) and its `ForecastBasis`.
    seasonal_offset
        The part of the forecast that is due to a season; 0 without one.
    shift, volatility, repeat_count
        See `update_forecast`. The first two are 0 if it is not a series.
    discord
        See `update_discord`. NaN unless it is a series or regularly sampled.
    """

    def __init__(self, settings: Settings) -> None:
        self._is_per_entity = bool(settings.series) or settings.shingle > 1
        group_fields = settings.group_fields if self._is_per_entity else settings.by_fields
        self._groups = LruHashTable(settings.max_entities if group_fields else 1)
        self._has_entities = bool(settings.entities) and not settings.series
        self._buffer = SeasonBuffer()
        self._event_count = np.zeros(1, np.int64)
        self._next_maintenance_count = _MIN_MAINTENANCE_INTERVAL
        self.is_enabled = settings.series is not False or settings.shingle > 1

    def apply_layout(self, layout: MatrixLayout) -> None:
        """Add this stage's columns to `layout`, and remap the state."""
        settings = layout.raw.settings
        numbers, lags = layout.raw.numbers, range(1, settings.shingle)
        # A shingle is the user's own model of the order, so it turns the automatic one off.
        series = numbers if settings.series or (settings.series is None and not lags) else []
        self._groups.apply_columns(
            series=ColumnGroup(series, np.zeros((), _SERIES_DTYPE)),
            lags=ColumnGroup([(key, lag) for key in numbers for lag in lags], np.array(np.nan)),
        )
        self._directions = np.array([layout.get_direction(key) for key in series], np.float64)
        columns = {kind: layout.add_number_features(kind) for kind in _OUTPUT_KINDS if series}
        if series:
            columns["discord_score"] = layout.add_score_term(_DISCORD_SCORE)
        if not lags:  # beside its lags, the value itself is scored
            layout.scored_columns |= {key: columns["adjusted"] + i for i, key in enumerate(series)}
        self._parameters = create_records(
            1,
            _PARAMETERS_DTYPE,
            raw_group_column=layout.raw.group_column if self._is_per_entity else KEY_COLUMN,
            min_group_event_count=_MIN_KEY_EVENT_COUNT if settings.by_fields and not lags else 0,
            lag_count=len(lags),
            is_forced=bool(settings.series),
            value=layout.first_field_column,
            linear_value=layout.first_linear_column,
            lag=layout.width,
            **columns,
        )
        for lag in lags:
            layout.add_number_features("lag", 1.0, lag=lag)

    @property
    def events_until_maintenance(self) -> int:
        """How many events can be learned before `run_maintenance` is due."""
        return self._next_maintenance_count - int(self._event_count.item())

    def prepare_rows(self, row_count: int) -> StageKernel:
        """Reserve capacity for the next `row_count` rows."""
        groups = self._groups
        groups.reserve_slots(row_count)
        arguments = (
            self._parameters,
            self._event_count,
            self._directions,
            groups.slots,
            groups.key_count,
            groups.arrays["series"],
            groups.arrays["lags"],
            self._buffer.bin_means,
        )
        return StageKernel(_compute_series_features, arguments)

    def export_state(self) -> TimeSeriesState:
        """Return the state. It shares the seasonal history with this stage."""
        counts = self._event_count.item(), self._next_maintenance_count
        return TimeSeriesState(self._groups.export_state(), self._buffer.bin_means, *counts)

    def restore_state(self, state: TimeSeriesState) -> None:
        """Continue from `export_state`, under the same layout."""
        if state.bin_means is None:
            shape = len(state.groups.keys), len(self._directions)
            state.groups.arrays["series"] = np.zeros(shape, _SERIES_DTYPE)
        self._groups.restore_state(state.groups)
        series = self._groups.arrays["series"][self._groups.get_used_slots()]
        baselines, counts = series["forecast"]["baseline"], series["value_count"]
        check_invariant(((baselines >= 0) & (baselines < 3) & (counts >= 0)).all(), "series state")
        check_invariant(state.event_count < state.next_maintenance_count, "series event count")
        self._event_count[0] = state.event_count
        self._next_maintenance_count = state.next_maintenance_count
        if state.bin_means is not None:
            self._buffer.restore_state(state.bin_means, series["season"])
        else:
            keys = state.groups.keys
            has_history = np.isin(keys, [key for each in state.histories for key in each.keys])
            is_eligible = np.broadcast_to(has_history[:, None], series.shape)
            self._buffer.assign_rows(series["season"], is_eligible, keys)
            series["last_elapsed"] = np.nan
            for history in state.histories:
                for seasons in (
                    series["season"][i] for i in np.isin(keys, history.keys).nonzero()[0]
                ):
                    self._buffer.import_history(seasons, history.last_bin, history.means)

    def run_maintenance(self, elapsed_seconds: float) -> None:
        """Classify groups, allocate history and search for periods. Call it when it is due."""
        series = self._groups.arrays["series"][self._groups.get_used_slots()]
        interval = min(self._event_count.item() // 4, _MAX_MAINTENANCE_INTERVAL)
        self._next_maintenance_count += max(interval, _MIN_MAINTENANCE_INTERVAL, 4 * len(series))
        dependence = np.abs(series["serial_dependence"])
        dependent_counts = (dependence > _MIN_DEPENDENCE).sum(axis=1, keepdims=True)
        strong_counts = (dependence > _STRONG_DEPENDENCE).sum(axis=1, keepdims=True)
        is_mostly_independent = 2 * (dependent_counts + strong_counts) < series.shape[1]
        # Runs of one entity's events are dependent too, and its baseline accounts for them.
        series["is_event_log"] = is_mostly_independent | self._has_entities
        seasons = series["season"]
        is_idle = elapsed_seconds - series["last_elapsed"] > MAX_BIN_COUNT * BIN_SECONDS
        is_eligible = (series["value_count"] >= _REFERENCE_COUNT) | (seasons["row"] > 0)
        # In an untimed log of events, an independent field keeps no history, and is tested on only
        # a quarter of the events until the next call.
        is_skipped = (series["is_event_log"] > series["is_series"]) & (seasons["bin_width"] > 0)
        is_skipped &= (series.shape[1] > _MAX_SAMPLED_COUNT) & (
            series["value_count"] >= _MIN_TEST_COUNT
        )
        is_tested = series["value_count"] >= _TRIAL_VALUE_COUNT
        series["skip_count"] = (is_skipped & is_tested) * (3 * interval // 4 // max(len(series), 1))
        keys = self._groups.slots["key"][self._groups.get_used_slots()]
        self._buffer.assign_rows(seasons, is_eligible & ~is_idle & ~is_skipped, keys)
        self._buffer.grow_capacity(seasons)
        self._buffer.search_periods(seasons)


@compile_without_refcounts
def _compute_series_features(
    parameter_records: RecordArray,
    event_count: IntArray,
    directions: FloatArray,
    group_slots: RecordArray,
    group_count: IntArray,
    series: RecordArray,
    lags: FloatArray,
    bin_means: BinMeans,
    raw_values: FloatArray,
    feature_matrix: FloatArray,
    start: int,
    stop: int,
    learn: bool,
) -> None:
    """Write the forecast features and the lags of rows `start:stop`.

    Parameters
    ----------
    directions : ndarray of shape (number_count or 0,)
    series : ndarray of _SERIES_DTYPE, shape (slot_count, number_count or 0)
    lags : ndarray of shape (slot_count, number_count * lag_count)
        Each number's previous values, newest first.
    bin_means : ndarray of shape (row_count, capacity)
        See `SeasonBuffer`.
    """
    parameters = parameter_records[0]
    lag_count = parameters["lag_count"]
    event_count[0] += (stop - start) * learn
    for row_index in range(start, stop):
        features = feature_matrix[row_index]
        key = raw_values[row_index, parameters["raw_group_column"]]
        # Most keys of some streams never return, so the first events of a key leave no state.
        is_stored = learn and features[GROUP_COUNT_COLUMN] >= parameters["min_group_event_count"]
        slot, source = find_slot(
            group_slots, group_count, 0.0 if math.isnan(key) else key, is_stored
        )
        copy_slot(series, slot, source)
        copy_slot(lags, slot, source)
        discord_sum = discord_count = 0.0
        for index in range(series.shape[1]):
            state, value = series[slot, index], features[parameters["value"] + index]
            # An infinite value is scored as it is, and a missing one has no features.
            adjusted, expected, discord, basis = value, np.nan, np.nan, state["is_series"]
            seasonal_offset = 0.0
            shift = volatility = np.nan if math.isnan(value) else 0.0
            if state["skip_count"] > 0:
                state["skip_count"] -= 1
            elif abs(value) < MAX_MAGNITUDE:
                season, direction = state["season"], directions[index]
                position, ring = _advance_position(state, features), bin_means[season["row"]]
                _update_order_test(state, value)
                if _select_mode(state, position, parameters["is_forced"], series.shape[1]):
                    is_repeat = value == state["last_value"]
                    forecast = update_forecast(
                        state["forecast"], season, ring, position, value, is_repeat, direction
                    )
                    if state["is_series"]:
                        forecast_value, residual, shift, volatility, basis = forecast
                        adjusted = state["forecast"]["anchor"] + residual
                        seasonal_offset = get_seasonal_offset(state["forecast"], forecast_value)
                        if parameters["is_forced"] or state["value_count"] >= _MIN_TEST_COUNT:
                            expected = forecast_value
                        else:
                            basis = 0
                discord = _measure_discord(state, value, expected, direction, series.shape[1])
                if is_stored and season["row"]:
                    record_value(season, ring, position, value)
                state["value_count"] += 1
                state["last_value"] = value
            discord_count += not math.isnan(discord)
            if discord > _MIN_SCORED_DISCORD:
                discord_sum += math.log(min(discord, _MAX_SCORED_DISCORD) / _MIN_SCORED_DISCORD)
            features[parameters["adjusted"] + index] = adjusted
            features[parameters["expected"] + index] = expected
            features[parameters["basis"] + index] = basis
            features[parameters["seasonal_offset"] + index] = seasonal_offset
            features[parameters["shift"] + index] = shift
            features[parameters["volatility"] + index] = volatility
            repeat_count = state["forecast"]["repeat_count"] if basis else 0.0
            features[parameters["repeat_count"] + index] = repeat_count
            features[parameters["discord"] + index] = discord
        if series.shape[1]:
            # Among many series, some state is always without precedent.
            term = _DISCORD_WEIGHT * discord_sum / max(discord_count, 1.0) ** 2
            features[parameters["discord_score"]] = term
        number_count = lags.shape[1] // max(lag_count, 1)
        for index in range(number_count):
            value = newer = features[parameters["linear_value"] + index]
            history = lags[slot, index * lag_count :]
            for lag_index in range(lag_count):
                older = newer if math.isnan(history[lag_index]) else history[lag_index]
                features[parameters["lag"] + lag_index * number_count + index] = older
                if not math.isnan(value):
                    history[lag_index] = newer
                newer = older


@compile_without_refcounts
def _advance_position(state: Record, features: FloatArray) -> float:
    """Return the position of a series' next value, in bins, and update its usual step."""
    season, count = state["season"], state["value_count"]
    time, utc_offset = features[EVENT_TIME_COLUMN], features[EVENT_OFFSET_COLUMN]
    utc_offset = 0.0 if math.isnan(utc_offset) else utc_offset
    is_timed = abs(time) < 1e15
    if not count or is_timed == (season["bin_width"] > 0):
        season["bin_width"], season["period"] = (0.0, BINS_PER_DAY) if is_timed else (1.0, 0.0)
        season["usual_step"], season["profile_bin"] = 0.0 if is_timed else 1.0, np.nan
        state["first_utc_offset"] = utc_offset
        if count or not is_timed:  # a history in other units is of no use
            season["open_count"] = 0
    if not is_timed:
        return float(count / season["bin_width"])
    position = (time + utc_offset - state["first_utc_offset"]) * (1 / BIN_SECONDS)
    if count:
        step, usual_step = position - season["last_position"], season["usual_step"]
        rate = 1 / count if count < 16 else 1 / 16
        is_regular = abs(step - usual_step) < 0.2 * usual_step
        state["regularity"] += rate * (is_regular - state["regularity"])
        season["usual_step"] += rate * (min(max(step, 0.0), 2 * usual_step + 12) - usual_step)
    season["last_position"], state["last_elapsed"] = position, features[ELAPSED_COLUMN]
    return float(position)


@compile_without_refcounts
def _update_order_test(state: Record, value: float) -> None:
    """Update a sign test: is a value nearer to the one before it than to a much earlier one?

    For independent values of any distribution, both outcomes are equally likely. A burst or a
    change of level affects only the comparisons that straddle it.
    """
    cycle, index = divmod(state["value_count"], _REFERENCE_COUNT)
    if cycle:
        near, far = abs(value - state["last_value"]), abs(value - state["references"][index])
        # A sampled signal that is mostly constant is tested on the values that are not.
        if near != far or state["regularity"] < 0.5:
            count = min(state["comparison_count"] + 1, _MAX_COMPARISON_COUNT)
            outcome = np.sign(far - near)
            state["serial_dependence"] += (outcome - state["serial_dependence"]) / count
            state["comparison_count"] = count
    if cycle < 8 or (cycle + index) & 15 == 0:
        state["references"][index] = value


@compile_without_refcounts
def _select_mode(state: Record, position: float, is_forced: int, number_count: int) -> bool:
    """Update `is_series`, as a sequential test. Returns whether to forecast this value."""
    season, forecast, count = state["season"], state["forecast"], state["value_count"]
    if count < _REFERENCE_COUNT:
        return False
    is_regular = state["regularity"] >= 0.5
    if count == _REFERENCE_COUNT:
        start_forecast(forecast, state["references"])
        if not season["open_count"]:
            season["origin"] = forecast["anchor"]
        state["is_series"] = is_forced or is_regular  # regular times suggest a sampled signal
    if season["is_round_robin"] and not is_forced:
        state["is_series"] = False
        return False
    is_event_log = state["is_event_log"] and not is_regular
    excess = abs(state["serial_dependence"]) - (
        _STRONG_DEPENDENCE if is_event_log else _MIN_DEPENDENCE
    )
    squared_z_score = excess * excess * state["comparison_count"]
    has_season = season["open_count"] and 0 < season["period"] < position - season["first_bin"] + 1
    # One value in each bin is enough to notice that an independent field has a season.
    is_new_bin = not 0 <= position - season["open_bin"] < 1
    is_forecast = (has_season and is_new_bin) or count < _TRIAL_VALUE_COUNT
    if state["is_series"]:
        # The adjusted value must be close to the value, or leaving would look like a shift.
        is_settled = abs(forecast["levels"][0] - forecast["anchor"]) <= forecast["scales"][0]
        # Among several numbers, a false series also dilutes the others, so it is left sooner.
        min_squared_z_score = 16 if number_count <= _MAX_SAMPLED_COUNT else 4
        is_independent = excess < 0 and squared_z_score > (
            0.25 if count < _TRIAL_VALUE_COUNT else min_squared_z_score
        )
        if (
            is_independent
            and is_settled
            and not (is_forced or forecast["baseline"] or count < _MIN_TEST_COUNT)
        ):
            state["is_series"] = False
    elif forecast["baseline"] or (excess > 0 and squared_z_score > (2 if is_regular else 9)):
        if not (has_season or is_forecast):  # the level is out of date
            forecast["levels"][0] = compute_small_median(state["references"], np.nan)
        state["is_series"], forecast["anchor"] = True, forecast["levels"][0]
    return bool(state["is_series"] or is_forecast)


@compile_without_refcounts
def _measure_discord(
    state: Record, value: float, expected: float, direction: float, number_count: int
) -> float:
    """Return the discord of a series, or of a regularly sampled number; NaN for any other."""
    is_sampled = state["regularity"] >= 0.5 and number_count <= _MAX_SAMPLED_COUNT
    is_measured = state["is_series"] or is_sampled
    if not is_measured and state["value_count"] >= _TRIAL_VALUE_COUNT:
        return np.nan
    center = state["forecast"]["levels"][0] if math.isnan(expected) else expected
    is_harmless = (value - center) * direction < 0 and state["forecast"]["forecast_count"] > 0
    discord = update_discord(state["discord"], center if is_harmless else value)
    return (0.0 if is_harmless else discord) if is_measured else np.nan
