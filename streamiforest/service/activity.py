"""Bounded in-memory history for the dashboard: throughput, scores and recent field values."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from streamiforest.report.text import format_value
from streamiforest.runtime.field_values import list_field_values
from streamiforest.sources import Event
from streamiforest.verdict import Verdict

BUCKET_COUNT = 150
SPAN_SECONDS = {"5m": 300, "1h": 3600, "24h": 86_400}

_HISTORY_LENGTH = 40
_MIN_ENTITY_HISTORY_LENGTH = 4
_CONTEXT_FIELD_COUNT = 2
_GENERATION_BYTES = 2**21


class ActivityBucket(msgspec.Struct, gc=False):
    start_time: int
    seconds: float = 0.0
    """The time covered, which is less than the bucket's width in the first and last bucket."""
    event_count: int = 0
    alert_count: int = 0
    unflagged_count: int = 0
    unflagged_score_sum: float = 0.0
    max_unflagged_score: float = 0.0
    max_alert_score: float = 0.0
    max_alert_id: int | None = None
    """The id of the alert with `max_alert_score`."""
    threshold: float | None = None

    def merge_bucket(self, later: ActivityBucket) -> None:
        self.seconds += later.seconds
        self.event_count += later.event_count
        self.alert_count += later.alert_count
        self.unflagged_count += later.unflagged_count
        self.unflagged_score_sum += later.unflagged_score_sum
        self.max_unflagged_score = max(self.max_unflagged_score, later.max_unflagged_score)
        if later.max_alert_score > self.max_alert_score:
            self.max_alert_score, self.max_alert_id = later.max_alert_score, later.max_alert_id
        self.threshold = later.threshold


class ActivityHistory:
    """`BUCKET_COUNT` buckets of wall-clock time for each of `SPAN_SECONDS`."""

    def __init__(self) -> None:
        self.buckets = {span: deque[ActivityBucket](maxlen=BUCKET_COUNT) for span in SPAN_SECONDS}
        self._pending = ActivityBucket(0)
        self._publish_time: float | None = None

    def add_events(self, event_count: int, verdicts: Sequence[Verdict]) -> None:
        bucket = self._pending
        bucket.event_count += event_count
        if scores := [v.score for v in verdicts if not (v.is_anomaly or v.warming_up)]:
            bucket.unflagged_count += len(scores)
            bucket.unflagged_score_sum += sum(scores)
            bucket.max_unflagged_score = max(bucket.max_unflagged_score, max(scores))

    def add_alert(self, alert_id: int, score: float) -> None:
        bucket = self._pending
        bucket.alert_count += 1
        if score > bucket.max_alert_score:
            bucket.max_alert_score, bucket.max_alert_id = score, alert_id

    def publish_pending(self, time: float, threshold: float | None) -> None:
        """Move what was added since the last call into the buckets that contain `time`."""
        pending, self._pending = self._pending, ActivityBucket(0)
        time = max(time, self._publish_time or time)  # The wall clock can step back.
        pending.threshold, pending.seconds = threshold, time - (self._publish_time or time)
        self._publish_time = time
        for span, buckets in self.buckets.items():
            start_time = int(time - time % (SPAN_SECONDS[span] // BUCKET_COUNT))
            if not buckets or buckets[-1].start_time != start_time:
                buckets.append(ActivityBucket(start_time))
            buckets[-1].merge_bucket(pending)


class RecentEvents:
    """The latest events of the stream and of each group, in two generations of bounded bytes."""

    def __init__(self, group_fields: Sequence[str], has_keyed_models: bool) -> None:
        self._group_fields = group_fields
        self._min_group_length = 0 if has_keyed_models else _MIN_ENTITY_HISTORY_LENGTH
        self._stream_events = deque[Event](maxlen=_HISTORY_LENGTH)
        self._generations: list[dict[str, list[Event]]] = [{}, {}]
        self._byte_count = 0

    def record_input_size(self, byte_count: int) -> None:
        """Account for the encoded size of the next events, and drop a generation when due."""
        self._byte_count += byte_count
        if self._byte_count > _GENERATION_BYTES:
            self._generations, self._byte_count = [self._generations[1], {}], byte_count

    def add_events(self, events: Sequence[Event]) -> None:
        self._stream_events.extend(events)
        if self._group_fields:
            events_by_group = self._generations[1]
            for key, event in zip(self._get_group_keys(events), events, strict=True):
                events_by_group.setdefault(key, []).append(event)

    def build_context(self, event: Event, verdict: Verdict) -> dict[str, Any]:
        """Return the values of an alert's leading fields, oldest first and ending with its own."""
        history, scope = list(self._stream_events), "stream"
        if self._group_fields:
            (key,) = self._get_group_keys([event])
            older, newer = (events.get(key, [])[-_HISTORY_LENGTH:] for events in self._generations)
            if len(older) + len(newer) >= self._min_group_length:
                history, scope = (older + newer)[-_HISTORY_LENGTH:], "group"
        history.append(event)
        fields = dict.fromkeys(
            r.field for r in verdict.reasons if r.field not in self._group_fields
        )
        values = {
            field: list(map(_abbreviate_value, list_field_values(history, field)))
            for field in list(fields)[:_CONTEXT_FIELD_COUNT]
        }
        return {"scope": scope, "values": values}

    def _get_group_keys(self, events: Sequence[Event]) -> Iterator[str]:
        columns = [list_field_values(events, field) for field in self._group_fields]
        return map(str, columns[0] if len(columns) == 1 else zip(*columns, strict=True))


def _abbreviate_value(value: Any) -> Any:
    if type(value) in (float, int) or value is None or (type(value) is str and len(value) <= 40):
        return value
    return format_value(value, 40)
