"""Turns the summary of a closed interval into the fields of an interval event.

Each statistic appears as measured, for people, and under `SCORED_PREFIX`, for the detector. The
scored form has about the same variance however few events the interval holds:

- The count goes through the Anscombe transform.
- Means, quantiles and entity statistics are shrunk to their recent median by the credibility
  weight (events in this interval) / (usual events in an interval). Those of a positive number
  are first put on a logarithmic scale.
- A category's shares become one number: the largest binomial deviance residual of any value.
- Discrete statistics are dithered. A forest has no unit, so in a column that is nearly always 0
  a single event would be an extreme value.

A statistic of no values is missing. But where empty intervals are rare, one that occurs by chance
must not look like a loss of fields, so each statistic then repeats a recent value.
"""

import heapq
import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from streamiforest.alerts.field_levels import UNADAPTED_PREFIX
from streamiforest.events.scalars import JsonScalar
from streamiforest.transforms.interval_fields import LOG_SCALE_SHARE, FieldState
from streamiforest.transforms.interval_summaries import IntervalSummary, NumberSummary, ValueSummary

SCORED_PREFIX = "scored."
ACTIVITY_FIELD = SCORED_PREFIX + "is_active"
"""A constant, which is missing once a run of empty intervals is improbable."""
MISSING_VALUE = "(missing)"

HIGH_QUANTILE = 0.95
RECENT_INTERVAL_COUNT = 31
COUNT_MEMORY_INTERVALS = 8192
MEAN_COUNT_MEMORY_INTERVALS = 64
SHARE_MEMORY_INTERVALS = 512
MAX_BASELINE_VALUES = 512
MAX_LISTED_SHARES = 10
MIN_EXPECTED_COUNT = 0.25
MIN_EXPECTED_COUNT_FOR_DROP = 3.0
# A surge starts above the first shift, and lasts while the shift's moving average is above the
# second. Only its first interval is learned, until it is accepted as the new shares.
SURGE_START_SHIFT, SURGE_END_SHIFT = 3.0, 1.5
SURGE_ACCEPTANCE_INTERVALS = 64
# A new value that has nearly all events, as after a deploy, is accepted sooner.
SUCCESSION_INTERVALS, MIN_SUCCESSION_SHARE = 12, 0.9
MIN_SHARE_HISTORY_INTERVALS = 32
MAX_ROLLBACK_INTERVALS = 8192
# Beyond this many expected events, a run of empty intervals is an outage, not a lower rate.
MAX_MISSED_EVENT_COUNT = 10.0
MAX_SPARSE_COUNT = 1.5  # up to this mean count, empty intervals are usual

_DITHER_SIZE = 1024
_DITHER = [NormalDist(0, 0.5).inv_cdf((i + 0.5) / _DITHER_SIZE) for i in range(_DITHER_SIZE)]
_MISSING_NUMBERS = NumberSummary()
_MISSING_VALUES = ValueSummary()


class ShareBaseline(msgspec.Struct):
    """Exponentially weighted counts of one category's values.

    New counts get a growing `weight`, so that old counts need no update to decay.
    """

    interval_count: int = 0
    weight: float = 1.0
    total: float = 0.0
    counts: dict[str, float] = {}
    dispersions: dict[str, float] = {}
    """The mean squared residual of each value: above 1 if it habitually comes in bursts."""

    def find_largest_shift(
        self, counts: Mapping[str, int], event_count: int, learn: bool
    ) -> tuple[float, str, float]:
        """Return the largest absolute residual, its value and that value's expected share."""
        scale = 1 / self.total if self.total else 0.0
        min_weight = MIN_EXPECTED_COUNT_FOR_DROP / event_count * self.total
        absent = {v: 0 for v, n in self.counts.items() if n >= min_weight and v not in counts}
        self.interval_count += learn
        gain = 1 / min(self.interval_count + 8, SHARE_MEMORY_INTERVALS)
        best_rank, best = -1.0, (0.0, "", 0.0)
        for value, count in (*counts.items(), *absent.items()):
            share = self.counts.get(value, 0.0) * scale if scale else count / event_count
            residual = compute_deviance_residual(count, event_count, share)
            dispersion = self.dispersions.get(value, 1.0)
            if learn:
                change = min(residual * residual, 9 * dispersion) - dispersion
                self.dispersions[value] = max(1.0, dispersion + gain * change)
            shift = abs(residual) / math.sqrt(dispersion)
            # One value's rise is another's drop, and the rise is the better explanation.
            rank = shift if residual >= 0 else shift / 1.5
            if rank > best_rank:
                best_rank, best = rank, (shift, value, min(share, 1.0))
        if learn:
            self._learn_counts(counts, event_count)
        return best

    def add_unused_values(self, other: ShareBaseline) -> None:
        """Give the values that only `other` has a count of 0, so that they are not new."""
        self.counts = dict.fromkeys(other.counts, 0.0) | self.counts
        self.dispersions = other.dispersions | self.dispersions
        self._prune_values()

    def _learn_counts(self, counts: Mapping[str, int], event_count: int) -> None:
        self.weight *= 1 + 1 / SHARE_MEMORY_INTERVALS
        self.total += self.weight * event_count
        for value, count in counts.items():
            self.counts[value] = self.counts.get(value, 0.0) + self.weight * count
        self._prune_values()

    def _prune_values(self) -> None:
        if len(self.dispersions) > 2 * MAX_BASELINE_VALUES or self.weight > 1e6:
            kept = heapq.nlargest(MAX_BASELINE_VALUES, self.counts, key=self.counts.__getitem__)
            self.counts = {value: self.counts[value] / self.weight for value in kept}
            self.dispersions = {value: self.dispersions[value] for value in kept}
            self.total, self.weight = self.total / self.weight, 1.0


class ShareTracker(msgspec.Struct):
    """One category's baseline, which a surge does not contaminate."""

    baseline: ShareBaseline = msgspec.field(default_factory=ShareBaseline)
    surge: ShareBaseline | None = None
    """Learns in place of `baseline` during a surge, and replaces it if the surge lasts."""
    mean_surge_shift: float = 0.0
    replaced: ShareBaseline | None = None
    """The previous baseline. It is restored if it fits better again, as after a recovery."""
    replaced_shift: float = 0.0
    """The latest interval's shift under `replaced`."""
    rollback_gain: float = 0.0
    """A moving average of how much less that is than the shift under `baseline`."""

    def has_value(self, value: str) -> bool:
        """Return whether `value` has been learned."""
        return any(each and value in each.counts for each in (self.baseline, self.surge))

    def update_shares(
        self, counts: Mapping[str, int], event_count: int
    ) -> tuple[float, str, float]:
        """Return `ShareBaseline.find_largest_shift`, and learn `counts`."""
        baseline, surge = self.baseline, self.surge
        result = baseline.find_largest_shift(counts, event_count, learn=surge is None)
        if baseline.interval_count > MAX_ROLLBACK_INTERVALS:
            self.replaced = None
        if replaced := self.replaced:
            previous = replaced.find_largest_shift(counts, event_count, learn=False)
            self.replaced_shift = previous[0]
            gain = min(max(result[0] - previous[0], -1.0), 8.0)
            self.rollback_gain += (gain - self.rollback_gain) / 2
            if self.rollback_gain > 1 and previous[0] < SURGE_START_SHIFT:
                replaced.add_unused_values(baseline)
                self.baseline, self.surge, self.replaced = replaced, None, None
                return previous
        if surge is None:
            has_history = baseline.interval_count > MIN_SHARE_HISTORY_INTERVALS
            if has_history and result[0] > SURGE_START_SHIFT:
                self.surge, self.mean_surge_shift = ShareBaseline(), SURGE_START_SHIFT
            return result
        surge.find_largest_shift(counts, event_count, learn=True)
        self.mean_surge_shift += (min(result[0], 4.0) - self.mean_surge_shift) / 4
        if self.mean_surge_shift < SURGE_END_SHIFT:
            self.surge = None
            baseline.add_unused_values(surge)
        elif surge.interval_count >= SURGE_ACCEPTANCE_INTERVALS or self._is_succession(surge):
            surge.add_unused_values(baseline)
            self.replaced_shift, self.rollback_gain = result[0], -1.0
            self.replaced, self.baseline, self.surge = baseline, surge, None
        return result

    def _is_succession(self, surge: ShareBaseline) -> bool:
        if surge.interval_count % SUCCESSION_INTERVALS:
            return False
        # The baseline has learned the surge's first interval, and nothing more of a new value.
        max_weight = 2 * surge.total / surge.interval_count * self.baseline.weight
        return any(
            weight >= MIN_SUCCESSION_SHARE * surge.total
            and self.baseline.counts.get(value, 0.0) <= max_weight
            for value, weight in surge.counts.items()
        )


class KeyBaseline(msgspec.Struct):
    """What the recent intervals of one key held."""

    key_values: list[JsonScalar]
    interval_count: int = 0
    empty_run_length: int = 0
    mean_count: float = 0.0
    paths: dict[str, None] = {}
    """The fields that this key has had. Every later interval event names their statistics."""
    usual_value_counts: dict[str, float] = {}
    recent_statistics: dict[str, list[float]] = {}
    shares: dict[str, ShareTracker] = {}

    def remove_field(self, path: str) -> None:
        """Forget a field that has expired."""
        del self.paths[path]
        self.usual_value_counts.pop(path, None)
        self.shares.pop(path, None)
        for name in [name for name in self.recent_statistics if name.rpartition(".")[0] == path]:
            del self.recent_statistics[name]


class IntervalEventBuilder:
    """Writes the statistics of one interval and key into `event`, and updates the baseline."""

    def __init__(self, event: dict[str, Any], baseline: KeyBaseline, dither_seed: int) -> None:
        self._event, self._baseline, self._dither_seed = event, baseline, dither_seed
        self._scored: dict[str, float] = {}

    def add_statistics(
        self, summary: IntervalSummary, fields: Mapping[str, FieldState], coverage: float
    ) -> None:
        """Add every statistic. `coverage` is the share of the interval that the input spans."""
        baseline = self._baseline
        baseline.interval_count += 1
        baseline.paths |= dict.fromkeys((*summary.numbers, *summary.values))
        self._add_count(summary.event_count, coverage)
        for path in list(baseline.paths):
            match fields[path].aggregation if path in fields else "none":
                case "number" | "integer":
                    self._add_number(
                        path, summary.numbers.get(path, _MISSING_NUMBERS), fields[path]
                    )
                case "counter":
                    self._add_counter(path, summary.numbers.get(path, _MISSING_NUMBERS))
                case "entity":
                    self._add_entity(path, summary.values.get(path, _MISSING_VALUES))
                case "category" | "text" as aggregation:
                    values = summary.values.get(path, _MISSING_VALUES)
                    self._add_shares(path, values, summary.event_count, aggregation == "text")
                case _:
                    baseline.remove_field(path)
        for name, value in self._scored.items():
            self._event[SCORED_PREFIX + name] = value

    def _add_count(self, count: int, coverage: float) -> None:
        baseline, scored_count = self._baseline, float(count)
        mean_count = baseline.mean_count if baseline.interval_count > 1 else count
        if coverage < 1:  # The end of the input is not a drop in traffic.
            scored_count = max(count, min(mean_count, count + (1 - coverage) * mean_count))
        gain = 1 / min(baseline.interval_count, MEAN_COUNT_MEMORY_INTERVALS)
        if baseline.empty_run_length * baseline.mean_count <= MAX_MISSED_EVENT_COUNT:
            baseline.mean_count += gain * (count - baseline.mean_count)
            self._event[ACTIVITY_FIELD] = "yes"
        self._event["count"], self._event["recent_mean_count"] = count, round(mean_count, 2)
        self._scored["count"] = 2 * math.sqrt(scored_count + 3 / 8) + self._get_dither("count") / 2

    def _add_number(self, path: str, numbers: NumberSummary, field: FieldState) -> None:
        count, step = numbers.value_count, float(field.aggregation == "integer")
        weight, usual_count = self._compute_credibility(path, count)
        mean = numbers.total / count if count else None
        quantile = numbers.get_quantile(HIGH_QUANTILE) if count else None
        self._event[f"{path}.mean"], self._event[f"{path}.p95"] = mean, quantile
        if scale := field.log_scale:
            step *= LOG_SCALE_SHARE / scale  # the slope of the logarithm at the median
            mean, quantile = (x if x is None else math.asinh(x / scale) for x in (mean, quantile))
        self._add_shrunk_statistic(f"{path}.mean", mean, weight, step / usual_count)
        self._add_shrunk_statistic(f"{path}.p95", quantile, weight, step)

    def _add_counter(self, path: str, numbers: NumberSummary) -> None:
        """A counter is scored by its mean rise per interval since it was last seen."""
        name, count = f"{path}.increase", numbers.value_count
        last = self._baseline.recent_statistics.setdefault(f"{path}.last", [])
        increase = None
        if count:
            maximum, position = numbers.sorted_points[-1], self._baseline.interval_count
            if last and maximum >= last[0]:
                increase = (maximum - last[0]) / (position - last[1])
            last[:] = maximum, float(position)
        self._event[name] = increase
        self._add_shrunk_statistic(name, increase, 1.0, 0.0)

    def _add_entity(self, path: str, values: ValueSummary) -> None:
        count, counts = values.value_count, values.counts
        weight, usual_count = self._compute_credibility(path, count)
        distinct_count = values.estimate_distinct_count()
        top_value = max(counts, key=counts.__getitem__, default=None)
        top_share = None if top_value is None else counts[top_value] / count
        self._event[f"{path}.count"] = count
        self._event[f"{path}.distinct"] = distinct_count
        self._event[f"{path}.top_value"], self._event[f"{path}.top_share"] = top_value, top_share
        distinct_share = distinct_count / count if count else None
        self._add_shrunk_statistic(f"{path}.distinct", distinct_share, weight, 1 / usual_count)
        self._add_shrunk_statistic(f"{path}.top_share", top_share, weight, 1 / usual_count)

    def _add_shares(self, path: str, values: ValueSummary, event_count: int, is_text: bool) -> None:
        counts, event = values.counts, self._event
        tracker = self._baseline.shares.setdefault(path, ShareTracker())
        if is_text:
            new_templates = [
                t for t in counts if tracker.baseline.total and not tracker.has_value(t)
            ]
            name = f"{path}.new_template"
            event[name] = max(new_templates, key=counts.__getitem__, default=None)
            self._scored[name] = 1.0 if new_templates else self._get_dither(name) / 2
        if values.value_count < event_count:
            counts = counts | {MISSING_VALUE: event_count - values.value_count}
        listed = sorted(counts, key=counts.__getitem__, reverse=True)[:MAX_LISTED_SHARES]
        event[f"{path}.shares"] = {value: counts[value] / event_count for value in listed}
        shift = value = expected_share = share = None
        if event_count:
            shift, value, expected_share = tracker.update_shares(counts, event_count)
            share = counts.get(value, 0) / event_count
            # Long enough for the incident to end, and no longer, or the next could not recover.
            if (
                tracker.replaced
                and tracker.baseline.interval_count < 2 * SURGE_ACCEPTANCE_INTERVALS
            ):
                event[f"{UNADAPTED_PREFIX}{SCORED_PREFIX}{path}.shift"] = tracker.replaced_shift
        event[f"{path}.shifted_value"] = value
        event[f"{path}.shifted_share"], event[f"{path}.expected_share"] = share, expected_share
        self._add_shrunk_statistic(f"{path}.shift", shift, 1.0, 1.0)

    def _compute_credibility(self, path: str, value_count: int) -> tuple[float, float]:
        """Return the weight of `value_count` values, and the usual count, which is at least 1."""
        baseline = self._baseline
        usual_count = baseline.usual_value_counts.get(path, max(value_count, 1.0))
        if value_count:
            change = min(value_count, 4 * usual_count) - usual_count
            usual_count += change / min(baseline.interval_count, COUNT_MEMORY_INTERVALS)
            baseline.usual_value_counts[path] = usual_count
        return min(1.0, value_count / usual_count), usual_count

    def _add_shrunk_statistic(
        self, name: str, value: float | None, weight: float, step: float
    ) -> None:
        """Score `value` with `weight`. `step` is the change that one event makes, or 0."""
        recent = self._baseline.recent_statistics.setdefault(name, [])
        if value is not None:
            median = sorted(recent)[len(recent) // 2] if recent else value
            recent.append(scored := median + weight * (value - median))
            del recent[:-RECENT_INTERVAL_COUNT]
        elif recent and not self._event["count"] and self._baseline.mean_count > MAX_SPARSE_COUNT:
            scored = recent[xxh3_64_intdigest(name.encode(), self._dither_seed ^ 1) % len(recent)]
        else:
            return
        self._scored[name] = scored + step * self._get_dither(name) if step else scored

    def _get_dither(self, name: str) -> float:
        """Return Gaussian noise of deviation 0.5 that depends only on the seed and `name`."""
        return _DITHER[xxh3_64_intdigest(name.encode(), self._dither_seed) % _DITHER_SIZE]


def compute_deviance_residual(count: int, event_count: int, expected_share: float) -> float:
    """Return the signed root of the binomial deviance: about N(0, 1) at `expected_share`.

    The expected count is kept `MIN_EXPECTED_COUNT` away from 0 and from `event_count`, so that
    one or two events of a rare value are never a large change.
    """
    expected = expected_share * event_count
    if count > expected:
        expected = max(expected, MIN_EXPECTED_COUNT)
    else:
        expected = min(expected, event_count - MIN_EXPECTED_COUNT)
        if count >= expected:
            return 0.0
    other_count = event_count - count
    deviance = count * math.log(count / expected) if count else 0.0
    if other_count:
        deviance += other_count * math.log(other_count / (event_count - expected))
    return math.copysign(math.sqrt(2 * max(deviance, 0.0)), count - expected)


def invert_count_transform(scored_count: float) -> float:
    """Return the mean count whose Anscombe transform has the mean `scored_count`."""
    return max(0.0, (max(scored_count, 0.0) / 2) ** 2 - 1 / 8)
