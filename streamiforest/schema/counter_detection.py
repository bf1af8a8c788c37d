"""Detection of counters that each `by` key or entity increments separately.

A sample of consecutive events cannot show them: among a thousand hosts, none appears in it twice.
So a few groups are tracked from event to event.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from streamiforest.events.scalars import JsonScalar
from streamiforest.schema.field_statistics import FieldStatistics

MAX_TRACKED_GROUPS = 16
_EVENTS_PER_REVIEW = 64
# Tracking costs time on every event, so after this many samples it resumes only at intervals.
_SUFFICIENT_SAMPLE_COUNT = 128
_RESAMPLE_INTERVAL_EVENTS = 131_072
_MAX_NUMBERS_PER_GROUP = 1024


class TrackedGroup(msgspec.Struct):
    last_seen_at: int
    last_numbers: dict[str, float]


class GroupCounterSampler(msgspec.Struct):
    """The last numbers of each tracked group, by the group's hash."""

    remaining_event_count: int = _EVENTS_PER_REVIEW
    """How many more events to sample before the next review."""
    sample_count: int = 0
    groups: dict[int, TrackedGroup] = {}

    def select_events(self, group_hashes: Sequence[float]) -> Iterator[int]:
        """Yield the index of each event to sample. Call `sample_event` before taking the next."""
        groups = self.groups
        for index, group_hash in enumerate(group_hashes):
            is_eligible = group_hash in groups or len(groups) < MAX_TRACKED_GROUPS
            if is_eligible and self.remaining_event_count > 0:
                yield index

    def sample_event(
        self,
        group_hash: float,
        values: Mapping[str, JsonScalar],
        fields: Mapping[str, FieldStatistics],
        event_count: int,
    ) -> None:
        """Count each number's rise or fall since the group's last event, in `fields`."""
        self.remaining_event_count -= 1
        if math.isnan(group_hash):
            return
        self.sample_count += 1
        group = self.groups.setdefault(int(group_hash), TrackedGroup(0, {}))
        group.last_seen_at = event_count
        previous_numbers = group.last_numbers
        if len(previous_numbers) >= _MAX_NUMBERS_PER_GROUP:
            group.last_numbers = {}
        for path, statistics in fields.items():
            number = statistics.number_format.parse_value(values[path])
            if not math.isnan(number):
                previous = previous_numbers.get(path, number)
                statistics.group_rise_count += number > previous
                statistics.group_fall_count += number < previous
                group.last_numbers[path] = number

    def restart_sampling(self, event_count: int) -> None:
        """After a review, resume sampling if it is due, and drop groups that have gone."""
        is_due = event_count % _RESAMPLE_INTERVAL_EVENTS == 0
        needs_samples = is_due or self.sample_count < _SUFFICIENT_SAMPLE_COUNT
        self.remaining_event_count = _EVENTS_PER_REVIEW if needs_samples else 0
        self.groups = {
            group_hash: group
            for group_hash, group in self.groups.items()
            if event_count - group.last_seen_at < 2 * _RESAMPLE_INTERVAL_EVENTS
        }
