"""The aggregates of a stream that a report shows, in bounded memory.

Each event costs a few array operations. Only alerts and sampled events are inspected.
"""

import heapq
from collections.abc import Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from streamiforest.errors import StreamiforestError
from streamiforest.evaluation import collect_results
from streamiforest.events.column_batch import view_events
from streamiforest.events.field_paths import get_field_value
from streamiforest.report.downsampling import DownsamplingBuckets
from streamiforest.report.sampled_events import (
    MAX_TEXT_LENGTH,
    PrioritySample,
    SampledEvent,
    copy_event,
)
from streamiforest.report.text import format_value
from streamiforest.settings import Settings
from streamiforest.verdict import Verdict

UNIFORM_SAMPLE_SIZE = 5000
TOP_ALERT_COUNT = 1000
TOP_UNFLAGGED_COUNT = 10
FALSE_NEGATIVE_SAMPLE_SIZE = 300
SCORE_BIN_COUNT = 1000
LARGEST_INCIDENT_COUNT = 10
# An incident is evicted once this many others have had a later alert, unless it is a largest one.
_RECENT_INCIDENT_COUNT = 5000


class IncidentSummary(msgspec.Struct, gc=False):
    number: int
    group_key: str
    first_event_number: int
    first_time: Any
    last_event_number: int = 0
    last_time: Any = None
    alert_count: int = 0
    peak_score: float = -1.0
    reason: str = ""
    """The first reason of the alert with `peak_score`."""


class IncidentSummaries:
    """Counts all incidents, and summarizes the recent and the largest."""

    def __init__(self, group_fields: Sequence[str]) -> None:
        self.count = 0
        self.group_fields = group_fields
        self._max_number = 0
        self._incidents: dict[int, IncidentSummary] = {}

    def add_alert(
        self, event_number: int, time: Any, event: Mapping[str, Any], verdict: Verdict
    ) -> None:
        if (number := verdict.incident) is None:
            return
        incident = self._incidents.get(number)
        if incident is None:
            if len(self._incidents) >= 2 * _RECENT_INCIDENT_COUNT:
                by_recency = sorted(self._incidents.values(), key=attrgetter("last_event_number"))
                retained = (*self.find_largest(), *by_recency[-_RECENT_INCIDENT_COUNT:])
                self._incidents = {summary.number: summary for summary in retained}
            values = (format_value(get_field_value(event, name), 60) for name in self.group_fields)
            incident = IncidentSummary(number, ", ".join(values), event_number, time)
            self._incidents[number] = incident
            self.count += number > self._max_number
            self._max_number = max(self._max_number, number)
        incident.last_event_number, incident.last_time = event_number, time
        incident.alert_count += 1
        if verdict.score > incident.peak_score:
            incident.peak_score = verdict.score
            reasons = verdict.reasons
            incident.reason = reasons[0].text[: MAX_TEXT_LENGTH + 1] if reasons else ""

    def find_largest(self) -> list[IncidentSummary]:
        """Return the incidents with the most alerts, of those with at least two."""
        candidates = (summary for summary in self._incidents.values() if summary.alert_count > 1)
        sort_key = attrgetter("alert_count", "peak_score")
        return heapq.nlargest(LARGEST_INCIDENT_COUNT, candidates, key=sort_key)


class StreamSummary:
    """Counts, a score histogram and event samples, independent of batch boundaries.

    Attributes
    ----------
    histogram : ndarray of shape (2, SCORE_BIN_COUNT)
        Counts of scores in [0, 1]: row 0 for unflagged events, row 1 for alerts.
    uniform_sample : PrioritySample
        Random, since every n-th event of hosts that report in turn would be of one host.
    """

    def __init__(self, settings: Settings) -> None:
        self.event_count = 0
        self.warmup_count = 0
        self.has_labels = False
        self.histogram = np.zeros((2, SCORE_BIN_COUNT), np.int64)
        self.uniform_sample = PrioritySample(UNIFORM_SAMPLE_SIZE)
        self.top_alerts = PrioritySample(TOP_ALERT_COUNT)
        self.top_unflagged = PrioritySample(TOP_UNFLAGGED_COUNT)
        self.false_negatives = PrioritySample(FALSE_NEGATIVE_SAMPLE_SIZE)
        self.buckets = DownsamplingBuckets()
        self.incidents = IncidentSummaries(settings.group_fields)
        self.first_time: Any = None
        self.last_time: Any = None
        self._time_field = settings.time
        self._random_generator = np.random.default_rng(0)

    @property
    def alert_count(self) -> int:
        return int(self.histogram[1].sum())

    def add_batch(
        self,
        events: Sequence[Mapping[str, Any]],
        verdicts: Sequence[Verdict],
        labels: Sequence[bool | None] | None,
        threshold: float | None,
    ) -> None:
        """Add a batch. `threshold` is the detector's alert threshold after it."""
        batch_size, first_number = len(verdicts), self.event_count + 1
        for name, values in (("events", events), ("labels", labels)):
            if values is not None and len(values) != batch_size:
                raise StreamiforestError(f"got {batch_size} verdicts but {len(values)} {name}")
        if not batch_size:
            return

        rows = view_events(events, 0, batch_size)

        def get_time(index: int) -> Any:
            return get_field_value(rows[index], self._time_field) if self._time_field else None

        @cache
        def get_copy(index: int) -> SampledEvent:
            label = None if labels is None else labels[index]
            number = first_number + index
            return copy_event(number, get_time(index), label, dict(rows[index]), verdicts[index])

        results = collect_results(verdicts)
        scores, is_alert, is_scored = (
            results["score"],
            results["is_anomaly"],
            ~results["warming_up"],
        )
        is_unflagged = is_scored & ~is_alert
        unflagged_scores = np.where(is_unflagged, scores, -np.inf)
        alert_scores = np.where(is_alert, scores, -np.inf)
        priorities = self._random_generator.random(batch_size)

        self.uniform_sample.add_batch(priorities, get_copy)
        self.top_alerts.add_batch(alert_scores, get_copy)
        self.top_unflagged.add_batch(unflagged_scores, get_copy)
        if labels is not None:
            self.has_labels = True
            is_missed = is_unflagged & np.array(labels, np.bool_)
            self.false_negatives.add_batch(np.where(is_missed, priorities, -np.inf), get_copy)
        self.buckets.add_batch(
            self.event_count, unflagged_scores, alert_scores, threshold, get_copy
        )
        for index in np.flatnonzero(is_alert).tolist():
            number = first_number + index
            self.incidents.add_alert(number, get_time(index), rows[index], verdicts[index])
        bins = np.minimum(scores * SCORE_BIN_COUNT, SCORE_BIN_COUNT - 1).astype(np.intp)
        np.add.at(self.histogram.ravel(), (bins + SCORE_BIN_COUNT * is_alert)[is_scored], 1)

        if not self.event_count:
            self.first_time = get_time(0)
        self.last_time = get_time(batch_size - 1)
        self.warmup_count += batch_size - int(np.count_nonzero(is_scored))
        self.event_count += batch_size

    def select_points(self) -> list[SampledEvent]:
        """Return the events to plot, in order of arrival."""
        points = (
            *self.uniform_sample,
            *self.top_alerts,
            *self.top_unflagged,
            *self.false_negatives,
            *self.buckets.peak_alerts.values(),
        )
        return [point for _, point in sorted({point.number: point for point in points}.items())]
