"""Seasonal forecasts from a ring buffer of bin means, and period detection.

A series' position is measured in bins: local time divided by `BIN_SECONDS`, or, without times,
its event count divided by its bin width. Bin `b` is stored at index `b % capacity` of the series'
row in a shared buffer, whose capacity grows with the longest series.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamiforest.array_types import BoolArray, FloatArray, Record, RecordArray
from streamiforest.compiler.decorators import compile_without_refcounts
from streamiforest.serialization.container import check_invariant

type BinMeans = NDArray[np.float32]

BIN_SECONDS = 300.0
BINS_PER_DAY = 288
MAX_BIN_COUNT = 4096  # two weeks, and a margin
MAX_BUFFER_BYTES = 320 * 2**20
DAILY, WEEKLY = range(2)

_MIN_BIN_COUNT = 64
_DAYS_PER_WEEK = 7
_DAILY_CYCLE_COUNT = 5
_JUMP_CONFIRMATION_COUNT = 32
_MAX_BIN_WIDTH = 16
_FIRST_SEARCH_BIN_COUNT = 128
_MIN_PERIOD_CORRELATION = 0.2
_MAX_ROUND_ROBIN_LENGTH = 16
# Adjacent bins that differ by this many mean absolute changes enclose a step of the profile.
_STEP_SIZE = 6.0

SEASON_DTYPE = np.dtype(
    [
        ("row", "i8"),  # in the buffer; 0 if the series has none
        ("origin", "f8"),  # subtracted before storing, to keep float32 precise
        ("bin_width", "f8"),  # events in a bin; 0 if bins are measured in time
        ("period", "f8"),  # in bins; 0 if unknown
        ("is_round_robin", "i8"),  # a short cycle that repeats exactly: an index, not a measurement
        ("next_search_bin", "f8"),
        ("first_bin", "f8"),
        ("open_bin", "f8"),
        ("open_sum", "f8"),
        ("open_count", "f8"),  # 0 if the series has no history
        ("last_position", "f8"),
        ("usual_step", "f8"),  # bins between consecutive events
        ("jump_count", "f8"),  # consecutive events that are far from `open_bin`
        ("profile_bin", "f8"),  # the bin for which `profile` was computed
        ("profile", "f8", (2, 3)),  # DAILY and WEEKLY, for the previous, own and next bin
    ]
)


class SeasonBuffer:
    """The bin means of all series. Row 0 is never assigned."""

    def __init__(self) -> None:
        self.bin_means: BinMeans = np.zeros((1, _MIN_BIN_COUNT), np.float32)

    def assign_rows(self, seasons: RecordArray, is_eligible: BoolArray, keys: FloatArray) -> None:
        """Give a row to each eligible series while `MAX_BUFFER_BYTES` allows; free the others'.

        `seasons` has shape (key_count, number_count). Lower `keys` are served first.
        """
        rows = seasons["row"]
        rows[~is_eligible] = seasons["open_count"][~is_eligible] = 0
        waiting = np.nonzero(is_eligible & (rows == 0))
        order = keys[waiting[0]].argsort(kind="stable")
        max_row_count = MAX_BUFFER_BYTES // (MAX_BIN_COUNT * self.bin_means.itemsize)
        used_count = int(np.count_nonzero(rows))
        if count := min(len(waiting[0]), max(max_row_count - used_count, 0)):
            candidates = np.arange(1, used_count + count + 1)
            free_rows = np.setdiff1d(candidates, rows)[:count]
            rows[tuple(indices[order[:count]] for indices in waiting)] = free_rows
            missing_count = max(free_rows[-1] + 1 - len(self.bin_means), 0)
            self.bin_means = np.pad(self.bin_means, ((0, missing_count), (0, 0)))

    def grow_capacity(self, seasons: RecordArray) -> None:
        """Make room for twice the bins that the longest series has."""
        capacity = self.bin_means.shape[1]
        span = (seasons["open_bin"] - seasons["first_bin"])[seasons["open_count"] > 0].max(
            initial=0
        )
        # A series that is slower than its bins fills them before the next call.
        span += 32 * seasons["usual_step"][seasons["row"] > 0].max(initial=0)
        if capacity < min(2 * span, MAX_BIN_COUNT):
            new_capacity = min(2 ** math.ceil(math.log2(2 * span)), MAX_BIN_COUNT)
            seasons["first_bin"] = np.maximum(seasons["first_bin"], seasons["open_bin"] - capacity)
            # Tiling keeps each bin at its index modulo the capacity.
            self.bin_means = np.tile(self.bin_means, new_capacity // capacity)

    def search_periods(self, seasons: RecordArray) -> None:
        """Estimate the period of each untimed series whose history has doubled."""
        is_due = (seasons["open_count"] > 0) & (seasons["bin_width"] > 0)
        is_due &= seasons["open_bin"] >= np.maximum(
            seasons["next_search_bin"], seasons["first_bin"] + _FIRST_SEARCH_BIN_COUNT
        )
        for index in zip(*np.nonzero(is_due), strict=True):
            season = seasons[index]
            ring, stop = self.bin_means[season["row"]], int(season["open_bin"])
            start = max(int(season["first_bin"]), stop - len(ring))
            means = ring.take(np.arange(start, stop), mode="wrap")
            period = season["period"] = estimate_period(means) or season["period"]
            lag = round(period)
            is_exact = 0 < lag <= _MAX_ROUND_ROBIN_LENGTH and (means[lag:] == means[:-lag]).all()
            season["is_round_robin"] = is_exact
            is_too_short = not 0 < _DAYS_PER_WEEK * period < MAX_BIN_COUNT
            if (
                len(means) == MAX_BIN_COUNT
                and is_too_short
                and season["bin_width"] < _MAX_BIN_WIDTH
            ):
                _merge_bin_pairs(season, ring, means)
            bin_count = min(season["open_bin"] - season["first_bin"], MAX_BIN_COUNT)
            season["next_search_bin"] = season["open_bin"] + min(
                bin_count, MAX_BIN_COUNT - bin_count or 4 * MAX_BIN_COUNT
            )

    def import_history(self, seasons: RecordArray, last_bin: int, means: FloatArray) -> None:
        """Set the timed histories of series with rows. `means` has one row for each series."""
        expected_shape = len(seasons), MAX_BIN_COUNT + 1
        check_invariant(means.shape == expected_shape, f"a history has shape {means.shape}")
        if self.bin_means.shape[1] < MAX_BIN_COUNT:
            self.bin_means = np.zeros((len(self.bin_means), MAX_BIN_COUNT), np.float32)
        for season, history in zip(seasons, means, strict=True):
            if season["row"] and len(known := history[np.abs(history) < 1e38]):
                season["origin"], season["open_sum"] = np.median(known), known[-1]
                season["open_bin"], season["open_count"] = last_bin, 1
                season["first_bin"] = last_bin - MAX_BIN_COUNT
                centered = np.clip(history[:-1] - season["origin"], -1e38, 1e38)
                self.bin_means[season["row"]] = np.roll(centered, last_bin)

    def restore_state(self, bin_means: BinMeans, seasons: RecordArray) -> None:
        """Continue from stored `bin_means`, which the rows in `seasons` must index."""
        check_invariant(
            bin_means.dtype == np.float32
            and bin_means.ndim == 2
            and bin_means.shape[1] >= _MIN_BIN_COUNT
            and MAX_BIN_COUNT % bin_means.shape[1] == 0
            and ((seasons["row"] >= 0) & (seasons["row"] < len(bin_means))).all(),
            "seasonal history",
        )
        self.bin_means = bin_means


def _merge_bin_pairs(season: Record, ring: BinMeans, means: BinMeans) -> None:
    """Halve the resolution of a full ring, so that it can hold longer periods."""
    stop, odd_count = divmod(int(season["open_bin"]), 2)
    merged = means[odd_count : len(means) - odd_count].reshape(-1, 2).mean(axis=1)
    ring.put(np.arange(stop - len(merged), stop), merged, mode="wrap")
    season["first_bin"], season["open_bin"] = stop - len(merged), stop
    season["bin_width"] *= 2
    for name in ("period", "last_position", "usual_step"):
        season[name] /= 2


def estimate_period(values: BinMeans) -> float:
    """Estimate the period of `values` in samples, or return 0 if they have none.

    It is the first peak of the normalized square difference function that comes close to the
    highest (McLeod and Wyvill, "A smarter way to find pitch", 2005), refined on its multiples.
    """
    count = len(values)
    ordered = np.sort(values)
    low, high = ordered[count // 128], ordered[-1 - count // 128]
    if not low < high:
        return 0.0
    centered = (np.clip(np.nan_to_num(values), low, high, dtype=np.float64) - low) / (high - low)
    ramp = np.linspace(-1, 1, count)
    centered -= centered.mean() + ramp * (centered @ ramp / (ramp @ ramp))
    size = 1 << (count * 8 // 5).bit_length()
    products = np.fft.irfft(np.abs(np.fft.rfft(centered, size)) ** 2)[: count * 3 // 5]
    energy = np.cumsum(centered**2)
    overlap_energy = energy[::-1] + energy[-1] - (energy - centered**2)
    similarity = 2 * products / np.maximum(overlap_energy[: len(products)], 1e-12)
    # The lobe around lag 0 is no period.
    similarity[: np.argmax(similarity < 0) or len(similarity)] = -1
    highest = similarity[: count // 2].max()
    if highest < _MIN_PERIOD_CORRELATION + 4 / math.sqrt(count):
        return 0.0
    period = float(np.argmax(similarity >= 0.85 * highest))
    multiple, radius = 1, period / 4
    while (stop := round(multiple * period + radius) + 2) <= len(similarity):
        start = max(round(multiple * period - radius) - 1, 1)
        period = (start + int(similarity[start:stop].argmax())) / multiple
        multiple, radius = 2 * multiple, period / 8
    return period if period >= 2 else 0.0


@compile_without_refcounts
def update_profile(season: Record, ring: BinMeans, position: float, level: float) -> None:
    """Compute `season["profile"]` for the bin of `position`, unless it is up to date.

    DAILY is the median of the same bin in the last five periods, and WEEKLY that of the same bin
    7 and 14 periods ago. A tie is broken by `level`, or by DAILY, so one anomaly has no echo.
    """
    own_bin = np.floor(position)
    if own_bin == season["profile_bin"]:
        return
    is_next_bin = own_bin == season["profile_bin"] + 1 and season["period"] > 2
    season["profile_bin"], profile, period = own_bin, season["profile"], season["period"]
    for offset in range(3):
        if is_next_bin and offset < 2:
            profile[DAILY, offset] = profile[DAILY, offset + 1]
            profile[WEEKLY, offset] = profile[WEEKLY, offset + 1]
            continue
        target = own_bin + offset - 1
        daily = _compute_cycle_median(season, ring, target, period, _DAILY_CYCLE_COUNT, level)
        weekly = _compute_cycle_median(season, ring, target, _DAYS_PER_WEEK * period, 2, daily)
        profile[DAILY, offset] = daily
        profile[WEEKLY, offset] = daily if math.isnan(weekly) else weekly


@compile_without_refcounts
def _compute_cycle_median(
    season: Record, ring: BinMeans, target: float, period: float, cycle_count: int, tie: float
) -> float:
    """Return the median of at most five bins, `period` apart before `target`; NaN if none."""
    lowest = middle = highest = np.inf  # the three smallest values
    count = 0
    for cycle in range(1, cycle_count + 2):
        if cycle <= cycle_count:
            value = _get_bin_mean(season, ring, np.floor(target - cycle * period + 0.5))
        else:
            value = tie if count and count % 2 == 0 else np.nan
        if not math.isnan(value):
            count += 1
            highest = min(highest, max(middle, value))
            middle = min(middle, max(lowest, value))
            lowest = min(lowest, value)
    return highest if count > 4 else middle if count > 2 else lowest if count else np.nan


@compile_without_refcounts
def _get_bin_mean(season: Record, ring: BinMeans, bin_number: float) -> float:
    age = season["open_bin"] - bin_number
    if not (season["open_count"] and 0 <= age <= len(ring) and bin_number >= season["first_bin"]):
        return np.nan
    if age == 0:
        return float(season["open_sum"] / season["open_count"])
    return float(ring[int(bin_number) & (len(ring) - 1)] + season["origin"])


@compile_without_refcounts
def interpolate_profile(
    season: Record, cycle: int, position: float, value: float, noise: float
) -> float:
    """Return the seasonal forecast of `cycle` (DAILY or WEEKLY) at `position`; NaN if unknown.

    Within a bin the slope is limited as by minmod (Roe, 1986), so steps stay sharp. Next to a
    step, whose time within the bin is unknown, the forecast is the level nearest to `value`.
    """
    profile = season["profile"]
    previous, own, following = profile[cycle, 0], profile[cycle, 1], profile[cycle, 2]
    if season["usual_step"] > 0.75 or math.isnan(previous + following):
        return float(own)
    if abs(following - previous) > _STEP_SIZE * noise:
        return float(min(max(value, min(previous, own, following)), max(previous, own, following)))
    rise, next_rise = own - previous, following - own
    slope = max(min(rise, next_rise), 0.0) + min(max(rise, next_rise), 0.0)
    return float(own + slope * (position - season["profile_bin"] + season["usual_step"] / 2 - 0.5))


@compile_without_refcounts
def record_value(season: Record, ring: BinMeans, position: float, value: float) -> None:
    """Add `value` to its bin. Late values are left out, and a jump in time needs confirmation."""
    own_bin = np.floor(position)
    gap = own_bin - season["open_bin"]
    if gap or not season["open_count"]:
        if season["open_count"] and abs(gap) > max(BINS_PER_DAY, 4 * season["usual_step"]):
            season["jump_count"] += 1
            if season["jump_count"] < _JUMP_CONFIRMATION_COUNT:
                return
            if not 0 < gap < len(ring):
                season["open_count"] = 0
        if not season["open_count"]:
            season["first_bin"], season["next_search_bin"] = own_bin, 0.0
        elif gap < 0:
            return
        else:
            _close_bin(season, ring, int(gap), value)
        season["open_bin"], season["open_sum"], season["open_count"] = own_bin, 0.0, 0.0
    season["jump_count"] = 0
    season["open_sum"] += value
    season["open_count"] += 1


@compile_without_refcounts
def _close_bin(season: Record, ring: BinMeans, gap: int, next_value: float) -> None:
    """Store the open bin. Empty bins take the nearest value, or NaN if the gap is an outage."""
    mean, first = season["open_sum"] / season["open_count"], int(season["open_bin"])
    is_outage = gap > 2 + 3 * season["usual_step"]
    for offset in range(max(0, gap - len(ring)), gap):
        value = np.nan if offset and is_outage else mean if 2 * offset <= gap else next_value
        ring[(first + offset) & (len(ring) - 1)] = min(max(value - season["origin"], -1e38), 1e38)
