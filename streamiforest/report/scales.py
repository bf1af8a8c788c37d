"""Maps a field's values to axis positions, so that normal values and outliers are visible."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamiforest.events.scalars import normalize_scalar, parse_number
from streamiforest.report import text

MAX_CATEGORY_COUNT = 8
_MAX_LABEL_LENGTH = 24
_MAX_MAGNITUDE = 1e150  # Far above this, arithmetic on an axis overflows.
_OTHER_LABEL = "(other)"


class Scale(msgspec.Struct):
    """One field of the plotted events."""

    name: str
    positions: list[float | None]
    labels: list[str]
    markers: dict[int, str] = {}
    """By point index, why its position is not its value: "above", "below" or "missing"."""
    ticks: list[tuple[float, str]] | None = None
    """None where the axis is linear."""
    is_category: bool = False


def compute_axis_bounds(normal_values: NDArray[np.float64]) -> tuple[float, float]:
    """Return the 1st and 99th percentiles, each extended by three times their distance."""
    low, high = np.quantile(normal_values, [0.01, 0.99], method="nearest").tolist()
    margin = 3 * (high - low) or math.inf
    return max(low - margin, -_MAX_MAGNITUDE), min(high + margin, _MAX_MAGNITUDE)


def build_number_scale(name: str, values: Sequence[Any], is_alert: list[bool]) -> Scale | None:
    """Build a linear scale, or a symlog one for heavy tails. None if no value is a number."""
    numbers = np.array([parse_number(normalize_scalar(value)) for value in values])
    is_finite = np.isfinite(numbers)
    if not is_finite.any():
        return None
    is_normal = is_finite & ~np.array(is_alert)
    if not is_normal.any():
        is_normal = is_finite
    linear_threshold = _find_linear_threshold(numbers[is_normal], numbers[is_finite])
    transformed = numbers if linear_threshold is None else _apply_symlog(numbers, linear_threshold)
    low, high = compute_axis_bounds(transformed[is_normal])
    inliers = transformed[(transformed >= low) & (transformed <= high)]
    margin = 0.12 * float(np.ptp(inliers)) or 1.0
    low = inliers.min() - margin * (transformed < low).any()
    high = inliers.max() + margin * (transformed > high).any()
    positions: list[float | None] = transformed.clip(low, high).tolist()
    markers = dict.fromkeys(np.flatnonzero(transformed > high).tolist(), "above")
    markers |= dict.fromkeys(np.flatnonzero(transformed < low).tolist(), "below")
    for index in np.flatnonzero(np.isnan(numbers)).tolist():
        positions[index] = float(low - margin) if is_alert[index] else None
        if is_alert[index]:
            markers[index] = "missing"
    labels = [
        text.format_number(number)
        if not math.isnan(number)
        else text.format_value(value, _MAX_LABEL_LENGTH * is_flagged or 12)
        for number, value, is_flagged in zip(numbers.tolist(), values, is_alert, strict=True)
    ]
    if linear_threshold is None:
        return Scale(name, positions, labels, markers)
    positions = [None if position is None else round(position, 4) for position in positions]
    return Scale(
        name, positions, labels, markers, _select_symlog_ticks(linear_threshold, low, high)
    )


def build_category_scale(
    name: str, values: Sequence[Any], is_alert: list[bool], attribution_flags: list[bool]
) -> Scale:
    """Give a row to each most frequent or most attributed value, and one row to the rest."""
    categories = [text.format_value(value, 100) for value in values]
    counts = Counter(categories)
    attributed_counts = Counter(
        category
        for category, is_attributed in zip(categories, attribution_flags, strict=True)
        if is_attributed
    )
    candidates = [
        *counts.most_common(3),
        *attributed_counts.most_common(),
        *counts.most_common(MAX_CATEGORY_COUNT),
    ]
    selected = list(dict(candidates))[:MAX_CATEGORY_COUNT]
    rows = {
        category: row
        for row, category in enumerate(sorted(selected, key=counts.__getitem__, reverse=True))
    }
    ticks = [(float(row), text.truncate_name(category, 16)) for category, row in rows.items()]
    if len(counts) > len(rows):
        ticks.append((len(rows), _OTHER_LABEL))
    # Jitter within the row prevents overplotting.
    jitter = np.random.default_rng(list(name.encode())).uniform(-0.3, 0.3, len(categories)).tolist()
    positions: list[float | None] = [
        round(rows.get(category, len(rows)) + offset, 2)
        for category, offset in zip(categories, jitter, strict=True)
    ]
    # An unflagged event is labelled by its row's tick, which keeps long values out of the file.
    labels = [
        text.truncate_text(category, _MAX_LABEL_LENGTH) * is_flagged
        for category, is_flagged in zip(categories, is_alert, strict=True)
    ]
    return Scale(name, positions, labels, ticks=ticks, is_category=True)


def _find_linear_threshold(
    normal_values: NDArray[np.float64], all_values: NDArray[np.float64]
) -> float | None:
    """Return the magnitude below which a symlog axis is linear, or None for a linear axis."""
    low, high = np.quantile(normal_values, [0.01, 0.99], method="nearest").tolist()
    # If the normal values are constant, the outliers determine the scale.
    magnitudes = np.abs(all_values if low == high else normal_values)
    if not magnitudes.any():
        return None
    small, median, large = np.quantile(
        magnitudes[magnitudes > 0], [0.02, 0.5, 1 if low == high else 0.99], method="nearest"
    ).tolist()
    return small if large > 6 * median or large > 1e100 or small < 1e-100 else None


def _apply_symlog(numbers: NDArray[np.float64], linear_threshold: float) -> NDArray[np.float64]:
    """Compute sign(x) * log10(1 + |x| / linear_threshold) without overflow."""
    with np.errstate(divide="ignore", invalid="ignore"):
        magnitude = np.logaddexp(
            0, np.log(np.abs(numbers)) - math.log(linear_threshold)
        ) / math.log(10)
    return np.asarray(np.sign(numbers) * magnitude)


def _select_symlog_ticks(
    linear_threshold: float, low: float, high: float
) -> list[tuple[float, str]]:
    """Select zero, then powers of ten, then their triples, subject to a minimum spacing."""
    powers = 10.0 ** np.arange(math.floor(math.log10(linear_threshold)), 308)
    values = np.array([0, *powers, *-powers, *(3 * powers), *(-3 * powers)])
    min_spacing = (high - low) / 7
    ticks: list[tuple[float, str]] = []
    for position, value in zip(
        _apply_symlog(values, linear_threshold).tolist(), values.tolist(), strict=True
    ):
        if low - min_spacing <= position <= high + min_spacing and all(
            abs(position - p) > min_spacing for p, _ in ticks
        ):
            ticks.append((position, text.format_round_number(value)))
    return sorted(ticks)
