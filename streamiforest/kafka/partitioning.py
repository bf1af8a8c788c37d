"""How events are distributed over partitions: key checks, rekeying and budget shares."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from streamiforest.events.field_paths import get_field_value
from streamiforest.events.scalars import hash_value, normalize_scalar
from streamiforest.kafka.clients.protocols import Partition, PartitionReader, Record
from streamiforest.kafka.decoding import RecordDecoder
from streamiforest.kafka.topics import Topic

_MAX_SAMPLE_RECORDS = 24_000
_MAX_RECORDS_PER_PARTITION = 4000
_MAX_SAMPLE_PARTITIONS = 24
# A few split values barely affect the baselines, and are no reason to stop.
_TOLERATED_SPLIT_SHARE = 0.1
_HASH_MULTIPLIER = 1_000_003

type TopicSample = dict[Partition, list[Record]]


class KeyDistribution(NamedTuple):
    """How the values of some fields are distributed over a topic's partitions, in a sample."""

    topic: str
    fields: tuple[str, ...]
    repeated_count: int
    """Values that occur more than once."""
    split_count: int
    """Repeated values that occur in several partitions."""
    miskeyed_count: int
    """Split values without one common record key. Adding partitions splits other values too."""

    @property
    def is_split(self) -> bool:
        return self.split_count > _TOLERATED_SPLIT_SHARE * self.repeated_count

    @property
    def is_miskeyed(self) -> bool:
        return self.miskeyed_count > _TOLERATED_SPLIT_SHARE * self.repeated_count

    def __str__(self) -> str:
        return (
            f"the topic {self.topic!r} is not keyed by {' and '.join(map(repr, self.fields))}: "
            f"{self.split_count:,} of {self.repeated_count:,} recent values are in several "
            "partitions, so each would be scored against a part of its history"
        )


class TrafficEstimator:
    """Estimates each partition's share of the records, from the growth of the end offsets.

    The first estimate uses the retained records. Counts decay exponentially, with a time constant
    of `MEMORY_RECORDS` records for each partition. Every worker sees nearly the same offsets, so
    the shares of a group add up to about 1 without coordination.
    """

    MEMORY_RECORDS = 2000
    PRIOR_RECORDS = 20
    """Added to each count, so that an empty partition has a share."""

    def __init__(self) -> None:
        self._counts: dict[Partition, float] = {}
        self._end_offsets: dict[Partition, int] = {}

    def estimate_shares(self, retained: Mapping[Partition, range]) -> dict[Partition, float]:
        new_counts = {
            partition: max(offsets.stop - self._end_offsets.get(partition, offsets.start), 0)
            for partition, offsets in retained.items()
        }
        memory = self.MEMORY_RECORDS * len(retained)
        scale = min(1.0, memory / (sum(self._counts.values()) or 1))
        scale *= math.exp(-sum(new_counts.values()) / memory)
        self._counts = {p: scale * self._counts.get(p, 0) + n for p, n in new_counts.items()}
        self._end_offsets = {partition: offsets.stop for partition, offsets in retained.items()}
        total = sum(self._counts.values()) + self.PRIOR_RECORDS * len(retained)
        return {p: (count + self.PRIOR_RECORDS) / total for p, count in self._counts.items()}


def hash_fields(event: Mapping[str, Any] | None, fields: Sequence[str]) -> int | None:
    """Hash the values as the detector does, on any machine. None if the event has none of them."""
    combined = None
    for name in fields:
        if (value := normalize_scalar(get_field_value(event, name))) is not None:
            combined = (combined or 0) * _HASH_MULTIPLIER + int(hash_value(value))
    return combined


def sample_topic(reader: PartitionReader, topic: Topic) -> TopicSample:
    """Read the latest records of a topic's partitions, including those of other workers."""
    partitions = topic.partitions[:_MAX_SAMPLE_PARTITIONS]
    count = min(_MAX_RECORDS_PER_PARTITION, _MAX_SAMPLE_RECORDS // len(partitions))
    return {
        partition: list(reader.read_records(partition, offsets[-count:]))
        for partition, offsets in reader.get_offset_ranges(partitions).items()
        if offsets
    }


def measure_key_distributions(
    topic: str, sample: TopicSample, keys: Sequence[tuple[str, ...]], decoder: RecordDecoder
) -> list[KeyDistribution]:
    """Return the distribution of each group of fields in `keys`."""
    located = [
        (event, (partition.number, record.key))
        for partition, records in sample.items()
        for record, event in zip(records, decoder.decode_records(records)[0], strict=True)
    ]
    distributions = []
    for fields in keys:
        locations_by_value = defaultdict(list)
        for event, location in located:
            locations_by_value[hash_fields(event, fields)].append(location)
        locations_by_value.pop(None, None)
        repeated = [locations for locations in locations_by_value.values() if len(locations) > 1]
        split = [each for each in repeated if len({number for number, _ in each}) > 1]
        key_sets = [{key for _, key in locations} for locations in split]
        miskeyed_count = sum(len(key_set) > 1 or None in key_set for key_set in key_sets)
        counts = (len(repeated), len(split), miskeyed_count)
        distributions.append(KeyDistribution(topic, fields, *counts))
    return distributions
