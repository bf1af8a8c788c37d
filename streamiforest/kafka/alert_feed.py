"""Follows a group's anomalies topic, and writes to its labels topic."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Self

import msgspec

from streamiforest.errors import SettingsError
from streamiforest.kafka.clients import load_client
from streamiforest.kafka.clients.protocols import (
    MAX_BATCH_BYTES,
    NO_TIMESTAMP,
    Message,
    Partition,
    PartitionReader,
    Producer,
    Record,
)
from streamiforest.kafka.decoding import RecordDecoder
from streamiforest.kafka.errors import KafkaError
from streamiforest.kafka.output_router import HEADER_PREFIX
from streamiforest.kafka.properties import validate_properties
from streamiforest.kafka.topics import Topic, describe_input
from streamiforest.verdict import Verdict

_OFFSETS_PER_POLL = 2000
_METADATA_MAX_AGE_SECONDS = 60.0


class FeedAlert(NamedTuple):
    """An alert read from Kafka. `source` is equal for the duplicates that a crash can cause."""

    partition: int
    offset: int
    source: str
    verdict: Verdict
    incident_key: str | None
    event: Mapping[str, Any]
    """Empty if the value cannot be decoded."""
    timestamp: float
    """The record's timestamp in epoch seconds."""


class AlertFeed:
    """Reads committed alerts without joining a group, and sends labels.

    One thread may poll while others send. Connections are opened on first use. After a
    `KafkaError` the same call can be repeated, and reconnects.

    Parameters
    ----------
    anomalies : str
        Any output topic of the workers. Records that are not alerts are skipped.
    labels : str, optional
        The workers' labels topic.
    group : str
        A group that this principal may read. It is never joined, and nothing is committed.
    bootstrap_servers, client, properties, schema_registry
        As for `KafkaWorker`.
    """

    def __init__(
        self,
        anomalies: str,
        labels: str | None = None,
        *,
        group: str = "streamiforest",
        bootstrap_servers: str | Sequence[str] | None = None,
        client: str = "kafka-python",
        properties: Mapping[str, object] | None = None,
        schema_registry: str | None = None,
    ) -> None:
        validated = validate_properties(properties, bootstrap_servers, schema_registry)
        self._anomalies, self._labels, self._group = anomalies, labels, group
        self._client = load_client(client, validated.client)
        self._decoder = RecordDecoder(validated.registry)
        self._topics: dict[str, tuple[float, Topic]] = {}
        self._reader: PartitionReader | None = None
        self._producer: Producer | None = None
        self._producer_lock = threading.Lock()

    def poll_alerts(
        self, offsets: Mapping[int, int], timeout_seconds: float = 0.0
    ) -> tuple[list[FeedAlert], dict[int, int]]:
        """Read the next records of each partition.

        Parameters
        ----------
        offsets : mapping
            The next offset by partition number. An absent partition is read from its start.
        timeout_seconds : float
            How long to sleep if there are no new records.

        Returns
        -------
        alerts : list of FeedAlert
        next_offsets : dict
            `offsets` for the next call.
        """
        alerts: list[FeedAlert] = []
        next_offsets = dict(offsets)
        try:
            partitions = self._describe_topic(self._anomalies).partitions
            self._reader = self._reader or self._client.open_reader(
                self._group, read_committed=True
            )
            for partition, retained in self._reader.get_offset_ranges(partitions).items():
                start = offsets.get(partition.number, retained.start)
                if not retained.start <= start <= retained.stop:  # Expired, or a recreated topic.
                    start = retained.start
                if new_offsets := range(start, retained.stop)[:_OFFSETS_PER_POLL]:
                    records = self._reader.read_records(partition, new_offsets)
                    alerts += filter(None, (self._parse_alert(partition, r) for r in records))
                    next_offsets[partition.number] = new_offsets.stop
        except KafkaError:
            self._close_reader()
            raise
        if next_offsets == offsets:
            time.sleep(timeout_seconds)
        return alerts, next_offsets

    def send_labels(self, labels: Iterable[tuple[str | int, bool | None]]) -> None:
        """Send (event_id, is_anomaly) pairs, and wait for acknowledgement. None retracts."""
        if self._labels is None:
            raise SettingsError("labels cannot be sent without a `labels` topic")
        with self._producer_lock:
            topic = self._describe_topic(self._labels)
            messages: dict[Partition, list[Message]] = defaultdict(list)
            for event_id, is_anomaly in labels:
                # Workers merge partitions by timestamp, so any stable partitioning keeps order.
                key = str(event_id).encode()
                value = msgspec.json.encode({"event_id": event_id, "is_anomaly": is_anomaly})
                messages[topic.select_partition(sum(key))].append((key, value, [], NO_TIMESTAMP))
            batch_bytes = min(MAX_BATCH_BYTES, topic.max_bytes)
            self._producer = self._producer or self._client.open_producer(batch_bytes)
            try:
                self._producer.send_messages(messages)
            except KafkaError:
                self._close_producer()
                raise

    def close(self) -> None:
        self._close_reader()
        with self._producer_lock:
            self._close_producer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _parse_alert(self, partition: Partition, record: Record) -> FeedAlert | None:
        headers = {
            name.removeprefix(HEADER_PREFIX): value.decode(errors="replace")
            for name, value in record.headers
            if name.startswith(HEADER_PREFIX) and value is not None
        }
        if headers.get("is_anomaly") != "true":
            return None
        try:
            names = headers.keys() & Verdict.__struct_fields__
            fields = {name: msgspec.json.decode(headers[name]) for name in names}
            verdict = msgspec.convert({"warming_up": False} | fields, Verdict)
        except msgspec.DecodeError, msgspec.ValidationError:
            return None
        event = self._decoder.decode_records([record])[0][0] or {}
        if event.get("score") == verdict.score and isinstance(event.get("event"), dict):
            event = event["event"]  # An envelope.
        source = headers.get("source", f"{partition}:{record.offset}")
        details = (source, verdict, headers.get("incident_key"), event, record.timestamp / 1000)
        return FeedAlert(partition.number, record.offset, *details)

    def _describe_topic(self, name: str) -> Topic:
        if name not in self._topics or time.monotonic() > self._topics[name][0]:
            with closing(self._client.open_admin()) as admin:
                topic = describe_input(admin, name)
            self._topics[name] = time.monotonic() + _METADATA_MAX_AGE_SECONDS, topic
        return self._topics[name][1]

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None

    def _close_producer(self) -> None:
        if self._producer:
            self._producer.close()
        self._producer = None
