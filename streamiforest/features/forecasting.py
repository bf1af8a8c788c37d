"""One-step forecasts of a series, and the features that are derived from their residuals.

Three baselines compete: a slow level alone, and a slow level added to the daily or the weekly
profile. Where the winner's residual wanders, as that of a random walk or a trend does, a local
level and slope (Holt's method) are removed from it too. Every update is clipped at a multiple of
the mean absolute error, so an anomaly hardly moves the forecast that it is measured against.
"""

import enum
import math

import numpy as np

from streamiforest.array_types import FloatArray, Record
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.features.seasonality import BinMeans, interpolate_profile, update_profile
from streamiforest.statistics.robust_estimators import clip_magnitude, compute_small_median


class ForecastBasis(enum.IntEnum):
    """What an expected value rests on."""

    NONE = 0  # the field is not a series
    LEVEL = 1
    TREND = 2
    DAILY = 3
    WEEKLY = 4
    PERIOD = 5  # a period that was detected without times


_BASELINE_COUNT = 3  # flat, then the seasonal profiles in their own order
FORECAST_DTYPE = np.dtype(
    [
        ("forecast_count", "f8"),  # 0 until `start_forecast`
        ("anchor", "f8"),  # added to the residual, so that it continues the field's own values
        ("baseline", "i8"),  # the selected one
        ("levels", "f8", (_BASELINE_COUNT,)),  # NaN until the baseline has a forecast
        ("scales", "f8", (_BASELINE_COUNT,)),  # recent mean absolute residuals
        ("last_residuals", "f8", (_BASELINE_COUNT,)),
        ("squared_errors", "f8", (_BASELINE_COUNT,)),  # long-run means
        ("squared_changes", "f8", (_BASELINE_COUNT,)),  # the same, of changes in the residual
        ("has_trend", "i8"),
        ("local_level", "f8"),
        ("local_slope", "f8"),
        ("global_error", "f8"),  # long-run mean absolute residual, before Holt's method
        ("local_error", "f8"),  # and after it
        ("fast_level", "f8"),
        ("fast_scale", "f8"),
        ("last_residual", "f8"),
        ("shift", "f8"),
        ("variance", "f8"),
        ("usual_volatility", "f8"),
        ("repeat_count", "f8"),  # consecutive values equal to the one before
        ("longest_repeat", "f8"),  # of the finished runs, slowly forgotten
    ]
)

# Smoothing rates, per event.
_SLOW_RATE = 0.002
_SCALE_RATE = 0.01
_LOCAL_RATE = 0.02
_FAST_RATE = 0.1
_SHIFT_RATE = 0.4
_VARIANCE_RATE = 0.3
_LONG_RUN_RATE = 1 / 4096
# Clipping limits, in multiples of the mean of what is clipped.
_LEVEL_CLIP = 3.0
_SCALE_CLIP = 5.0
_ERROR_CLIP = 10.0
_MEMORY_CLIP = 200.0  # bounds how long `shift` and `variance` remember an outlier
_RESOLUTION = 1e-5  # of the flat scale: smaller residuals are rounding errors
_MAX_STEP_COUNT = 4
_MIN_TREND_GAIN = 2.5
_MIN_FIRST_PERIOD_TREND_GAIN = 1.5
_SELECTION_MARGIN = 4.0
# Repeats after which a constant is accepted: if such runs are usual, and if they are not.
_STEADY_REPEAT_COUNT = 32
_STUCK_REPEAT_COUNT = 128


@compile_without_refcounts
def start_forecast(state: Record, sample: FloatArray) -> None:
    """Initialize a FORECAST_DTYPE record from the median and spread of a few values."""
    level = compute_small_median(sample, np.nan)
    scale = 1.2 * compute_small_median(sample, level)
    state["forecast_count"], state["anchor"] = 4, level
    for baseline in range(_BASELINE_COUNT):
        state["levels"][baseline] = np.nan if baseline else level
    state["scales"][0] = state["fast_scale"] = state["usual_volatility"] = scale
    state["global_error"] = state["local_error"] = scale
    state["squared_errors"][0] = state["squared_changes"][0] = 1.0
    state["variance"] = scale * scale


@compile_without_refcounts
def update_forecast(
    state: Record,
    season: Record,
    ring: BinMeans,
    position: float,
    value: float,
    is_repeat: bool,
    direction: float,
) -> tuple[float, float, float, float, int]:
    """Compare `value` with its forecast, and then learn it.

    Parameters
    ----------
    state, season : records of FORECAST_DTYPE and SEASON_DTYPE
    ring : ndarray of shape (capacity,)
        The series' bin means, which are only read.
    position : float
        In bins.
    direction : float
        1 or -1 if only residuals of that sign are anomalous; otherwise 0.

    Returns
    -------
    expected, residual, shift, volatility : float
        In the unit of `value`. `shift` is a moving average of the residual against its own recent
        level, and `volatility` the root mean square of its last few changes, less the usual one.
    basis : int
        A `ForecastBasis`.
    """
    state["forecast_count"] += 1
    if is_repeat:
        state["repeat_count"] += 1
    else:
        longest_repeat = state["longest_repeat"] * (1 - _LONG_RUN_RATE / 2)
        state["longest_repeat"] = max(longest_repeat, state["repeat_count"])
        state["repeat_count"] = 0
    excess_repeat_count = max(state["repeat_count"] - 2 * state["longest_repeat"] - 2, 0.0)
    basis = ForecastBasis.LEVEL.value
    if state["baseline"]:
        timed_basis = ForecastBasis.DAILY.value + state["baseline"] - 1
        basis = ForecastBasis.PERIOD.value if season["bin_width"] else timed_basis
    # A series that has never varied has no scale, so its magnitude stands in.
    flat_scale = state["scales"][0] or abs(state["levels"][0]) or 1.0
    resolution = _RESOLUTION * flat_scale
    unit = max(state["scales"][state["baseline"]], resolution) if state["scales"][0] else flat_scale
    residual, change, is_constant = _update_baselines(
        state, season, ring, position, value, unit, excess_repeat_count
    )
    if is_constant:
        state["local_level"] = state["local_slope"] = state["fast_level"] = state["shift"] = 0.0
        return value, 0.0, 0.0, 0.0, basis
    local_residual = _update_trend(state, residual, unit)
    # Until a profile exists, the season itself looks like a trend.
    is_first_period = season["period"] and math.isnan(state["levels"][1])
    min_gain = _MIN_FIRST_PERIOD_TREND_GAIN if is_first_period else _MIN_TREND_GAIN
    min_gain *= 0.8 if state["has_trend"] else 1.0
    state["has_trend"] = state["global_error"] > min_gain * state["local_error"]
    if state["has_trend"]:
        residual = local_residual
        basis = ForecastBasis.TREND.value if basis == ForecastBasis.LEVEL.value else basis
    # Over a long step the moving averages forget as they would over several events.
    step_count = (
        1 if season["bin_width"] else int(min(max(season["usual_step"] / 3, 1), _MAX_STEP_COUNT))
    )
    if abs(residual) < resolution:
        residual = change = 0.0
    one_sided = residual if residual * direction >= 0 else 0.0
    if direction:
        change, state["last_residual"] = one_sided - state["last_residual"], one_sided
    shift, volatility = _smooth_residual(state, one_sided, change, unit, step_count)
    if abs(shift) + math.sqrt(state["variance"]) < resolution:
        state["fast_level"] = state["shift"] = state["variance"] = shift = volatility = 0.0
    # No change at all is only a little calmer than usual, so a long run of repeats counts extra.
    volatility -= state["usual_volatility"] * min(excess_repeat_count, _STEADY_REPEAT_COUNT) / 4
    return value - residual, residual, shift, volatility, basis


@compile_without_refcounts
def get_seasonal_offset(state: Record, expected: float) -> float:
    """Return the part of the latest forecast, `expected`, that is neither level nor trend."""
    if not state["baseline"]:
        return 0.0
    level = state["levels"][state["baseline"]] + state["has_trend"] * state["local_level"]
    return float(expected - level - state["anchor"])


@compile_without_refcounts
def _update_baselines(
    state: Record,
    season: Record,
    ring: BinMeans,
    position: float,
    value: float,
    unit: float,
    excess_repeat_count: float,
) -> tuple[float, float, bool]:
    """Update each baseline, and select one for the next value.

    Returns the residual of the one selected so far, its change, and whether the series is constant.
    """
    levels, scales, last_residuals = state["levels"], state["scales"], state["last_residuals"]
    errors, changes = state["squared_errors"], state["squared_changes"]
    selected, initial_rate = state["baseline"], 1 / state["forecast_count"]
    error_rate = max(initial_rate, 2 * _LONG_RUN_RATE)
    has_profile = season["period"] > 0
    if has_profile:
        update_profile(season, ring, position, levels[0])
        # The errors cover seven periods, so that they include the last weekend.
        error_rate = max(initial_rate, min(season["usual_step"] / season["period"], 1 / 24) / 7)
    # Errors are relative to the recent ones, so that a volatile stretch does not decide.
    error_weight, change_weight = 1 / unit, 1 / max(state["fast_scale"], 1e-3 * unit)
    # A challenger must win by more than the sampling error of the losses.
    margin = 1.03 + _SELECTION_MARGIN * math.sqrt(max(initial_rate, _LONG_RUN_RATE / 2))
    is_stuck = excess_repeat_count > _STUCK_REPEAT_COUNT
    is_usual_run = state["repeat_count"] >= _STEADY_REPEAT_COUNT and not excess_repeat_count
    result, min_loss = (0.0, 0.0, False), np.inf
    for baseline in range(_BASELINE_COUNT if has_profile else 1):
        seasonal, is_new = 0.0, math.isnan(levels[baseline])
        if baseline:
            target = value if is_new else value - levels[baseline]
            seasonal = interpolate_profile(
                season, baseline - 1, position, target, state["usual_volatility"]
            )
            if math.isnan(seasonal):
                if is_new:
                    continue
                seasonal = levels[0] - levels[baseline]  # a gap in the history: as flat
            elif is_new:
                levels[baseline], scales[baseline], last_residuals[baseline] = 0.0, scales[0], 0.0
                errors[baseline], changes[baseline] = errors[0], changes[0]
        residual = value - seasonal - levels[baseline]
        change = residual - last_residuals[baseline]
        is_steady = is_usual_run and abs(change) <= 1e-6 * unit
        step = residual
        if not (is_stuck or is_steady):
            scale = max(scales[baseline], 1e-3 * unit) if scales[baseline] else unit
            step = max(_SLOW_RATE, initial_rate) * clip_magnitude(residual, _LEVEL_CLIP * scale)
            magnitude = min(abs(residual), _SCALE_CLIP * scale)
            scales[baseline] += max(_SCALE_RATE, initial_rate) * (magnitude - scales[baseline])
            squared_error = clip_magnitude(residual * error_weight, _ERROR_CLIP) ** 2 + 1e-9
            squared_change = clip_magnitude(change * change_weight, _ERROR_CLIP) ** 2 + 1e-9
            errors[baseline] += error_rate * (squared_error - errors[baseline])
            changes[baseline] += error_rate * (squared_change - changes[baseline])
        levels[baseline] += step
        last_residuals[baseline] = residual - step
        loss = math.sqrt(errors[baseline]) * math.sqrt(math.sqrt(changes[baseline]))
        if baseline == selected:
            result, loss = (residual, change, is_stuck or is_steady), loss / margin
        if loss < min_loss:
            state["baseline"], min_loss = baseline, loss
    return result


@compile_without_refcounts
def _update_trend(state: Record, residual: float, unit: float) -> float:
    """Return what Holt's linear method leaves of `residual`, and update the long-run errors."""
    initial_rate = 1 / state["forecast_count"]
    local_residual = residual - state["local_level"]
    limit = _LEVEL_CLIP * max(state["fast_scale"], state["local_error"], 1e-3 * unit)
    step = max(_LOCAL_RATE, initial_rate) * clip_magnitude(local_residual, limit)
    state["local_slope"] += _LOCAL_RATE / 8 * step
    state["local_level"] += step + state["local_slope"]
    rate = max(_LONG_RUN_RATE, initial_rate)
    error = min(abs(residual), _SCALE_CLIP * (state["global_error"] or unit))
    state["global_error"] += rate * (error - state["global_error"])
    error = min(abs(local_residual), _SCALE_CLIP * (state["local_error"] or unit))
    state["local_error"] += rate * (error - state["local_error"])
    return float(local_residual)


@compile_without_refcounts
def _smooth_residual(
    state: Record, residual: float, change: float, unit: float, step_count: int
) -> tuple[float, float]:
    """Return the shift and the excess volatility that include this residual."""
    initial_rate = 1 / state["forecast_count"]
    deviation, scale = residual - state["fast_level"], state["fast_scale"] or unit
    state["fast_level"] += _FAST_RATE * clip_magnitude(deviation, _LEVEL_CLIP * scale)
    magnitude = min(abs(deviation), _SCALE_CLIP * scale)
    state["fast_scale"] += max(_SCALE_RATE, initial_rate) * (magnitude - state["fast_scale"])

    shift, variance = state["shift"], state["variance"]
    for _ in range(step_count):
        shift += _SHIFT_RATE * (deviation - shift)
        variance += _VARIANCE_RATE * (change * change - variance)
    volatility, usual = math.sqrt(variance), state["usual_volatility"]
    limit = _MEMORY_CLIP * (usual or unit)
    state["shift"], state["variance"] = clip_magnitude(shift, limit), min(variance, limit * limit)
    magnitude = min(volatility, (_SCALE_CLIP + 1) * (usual or unit))
    state["usual_volatility"] += max(_SLOW_RATE, initial_rate) * (magnitude - usual)
    return float(shift), float(volatility - usual)
