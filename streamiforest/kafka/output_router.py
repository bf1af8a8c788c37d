"""Converts results to messages for the output and dead-letter topics. It does no I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from compression import zstd
from dataclasses import dataclass, field
from itertools import chain, compress, islice
from typing import Any

import msgspec
import numpy as np

from streamiforest.errors import EventError
from streamiforest.kafka.clients.protocols import (
    DROPPED_HEADERS_NOTICE,
    MAX_RECORD_BYTES,
    NO_TIMESTAMP,
    Headers,
    Message,
    Partition,
    Record,
)
from streamiforest.kafka.config import WorkerConfig
from streamiforest.kafka.partition_state import SOURCE_HEADER, RecordResult, ResultBatch
from streamiforest.kafka.partitioning import hash_fields
from streamiforest.kafka.topics import Topic
from streamiforest.sinks.json_lines import encode_scored
from streamiforest.verdict import Verdict

HEADER_PREFIX = "streamiforest."

_RECORD_OVERHEAD_BYTES = 96  # A batch header, and the record's own lengths and deltas.
_HEADER_OVERHEAD_BYTES = 6
_MAX_NORMAL_VERDICT_BYTES = 1024
_MAX_CAUSE_BYTES = 1000
_PART_HEADER_BYTES = 64
_SCORE = "streamiforest.score"
_P_VALUE = "streamiforest.p_value"
_NO_REASONS = ("streamiforest.reasons", b"[]")
_NOT_ANOMALY = ("streamiforest.is_anomaly", b"false")
_WARMING_UP = ("streamiforest.warming_up", b"true")

_encode_json = msgspec.json.Encoder().encode


@dataclass
class Outputs:
    """The messages for some results, by destination.

    Attributes
    ----------
    segments : dict
        Each destination's messages, in consecutive parts. Those of normal records are created as
        they are read, so that the client takes each while it is in the CPU cache.
    dead_letters : list of (Partition, int, str)
        The input partition, offset and cause of each dead letter.
    needs_compression : bool
        Whether a message fits its topic only when compressed.
    """

    segments: dict[Partition, list[Iterable[Message]]] = field(default_factory=dict)
    dead_letters: list[tuple[Partition, int, str]] = field(default_factory=list)
    needs_compression: bool = False

    def add_messages(self, destination: Partition, messages: Iterable[Message]) -> None:
        self.segments.setdefault(destination, []).append(messages)

    def chain_messages(self) -> dict[Partition, Iterable[Message]]:
        """Return each destination's messages, which can be read once."""
        return {key: chain.from_iterable(parts) for key, parts in self.segments.items()}


class OutputRouter:
    """Routes input partition p to partition p of each output, modulo its count, in order."""

    def __init__(self, config: WorkerConfig, topics: Mapping[str, Topic]) -> None:
        self._config = config
        self._topics = topics
        names = config.topics
        self._normal_topics = self._get_topics(names.scored, names.normal)
        self._alert_topics = self._get_topics(names.scored, names.anomalies)
        self._page_topics = self._get_topics(names.scored, names.anomalies, names.incidents)

    def route_batches(self, batches: Sequence[ResultBatch]) -> Outputs:
        outputs = Outputs()
        for batch in batches:
            if batch.records:
                self._route_batch(batch, outputs)
        return outputs

    def _route_batch(self, batch: ResultBatch, outputs: Outputs) -> None:
        """Forward normal records without individual checks, where the batch's extremes pass."""
        topics, count = self._normal_topics, len(batch.records)
        indices: Iterable[int] = range(count)
        normal_messages: dict[Partition, Iterator[Message]] = {}
        if not topics or len(batch.exceptions) == count:
            indices = sorted(batch.exceptions)
        elif not self._config.envelope and self._accepts_all(batch.records):
            indices = sorted(batch.exceptions)
            normal_messages = {
                topic.select_partition(batch.partition.number): _generate_normal_messages(batch)
                for topic in topics
            }
        start = 0
        for index in (*indices, count):
            for destination, messages in normal_messages.items() if start < index else ():
                outputs.add_messages(destination, islice(messages, index - start))
            if index < count:
                self._route_record(batch, index, outputs)
            start = index + 1

    def _route_record(self, batch: ResultBatch, index: int, outputs: Outputs) -> None:
        record, result = batch.records[index], batch.get_result(index)
        if isinstance(result, EventError):
            return self._add_dead_letter(batch, record, str(result), outputs)
        event: Any = batch.events[index] if batch.events else None
        number, value, topics = batch.partition.number, record.value, self._normal_topics
        if rekeyed_topic := self._config.topics.rekeyed.get(batch.partition.topic):
            key_hash = hash_fields(event, self._config.rekey_fields)
            number, topics = number if key_hash is None else key_hash, [self._topics[rekeyed_topic]]
        elif result and result.is_anomaly:
            topics = self._page_topics if result.severity > 0 else self._alert_topics
        if self._config.envelope and result and topics:
            try:
                value = encode_scored(result, event)
            except (TypeError, ValueError, OverflowError, RecursionError) as error:
                cause = f"the event cannot be written as JSON: {error}"
                return self._add_dead_letter(batch, record, cause, outputs)
        headers = _create_headers(batch, record, result)
        message, causes = (record.key, value, headers, record.timestamp), []
        for topic in topics:
            if rejection_cause := _add_message(message, topic, number, outputs):
                causes.append(rejection_cause)
        if causes:
            self._add_dead_letter(batch, record, "; ".join(causes), outputs)

    def _accepts_all(self, records: Sequence[Record]) -> bool:
        max_size = _MAX_NORMAL_VERDICT_BYTES + max(
            [
                _estimate_size(r.key, r.value, r.headers)
                if r.headers
                else len(r.key or b"") + len(r.value or b"")
                for r in records
            ]
        )
        have_keys = None not in [record.key for record in records]
        timestamps = [record.timestamp for record in records]
        return not any(
            topic.find_rejection_cause(max_size, have_keys, timestamp)
            for topic in self._normal_topics
            for timestamp in (max(min(timestamps), 0), max(timestamps))
        )

    def _add_dead_letter(
        self, batch: ResultBatch, record: Record, cause: str, outputs: Outputs
    ) -> None:
        topic = self._topics[self._config.topics.get_dead_letter_topic(batch.partition.topic)]
        outputs.dead_letters.append((batch.partition, record.offset, cause))
        headers = _create_headers(batch, record, None)
        # A dead letter gets the current time, since its own timestamp may be the cause.
        details: Headers = [
            ("streamiforest.error", cause.encode(errors="replace")[:_MAX_CAUSE_BYTES]),
            ("streamiforest.timestamp", b"%d" % record.timestamp),
        ]
        message = (record.key, record.value, headers + details, NO_TIMESTAMP)
        if not _add_message(message, topic, batch.partition.number, outputs):
            return
        packed = msgspec.msgpack.encode(
            {"key": record.key, "value": record.value, "headers": record.headers}
        )
        details.insert(0, headers[-1])  # The source header.
        overhead = _estimate_size(None, None, details) + _PART_HEADER_BYTES
        part_size = max(topic.max_bytes - overhead, 1)
        starts = range(0, len(packed), part_size)
        for part_number, start in enumerate(starts, 1):
            part_header = ("streamiforest.part", b"%d/%d" % (part_number, len(starts)))
            part = (None, packed[start : start + part_size], [*details, part_header], NO_TIMESTAMP)
            outputs.add_messages(topic.select_partition(batch.partition.number), [part])

    def _get_topics(self, *names: str | None) -> list[Topic]:
        return [self._topics[name] for name in names if name is not None]


def _add_message(message: Message, topic: Topic, number: int, outputs: Outputs) -> str | None:
    """Add `message` to `outputs`, or return why `topic` would reject it."""
    key, value, headers, timestamp = message
    size = _estimate_size(key, value, headers)
    if needs_compression := topic.max_bytes < size <= MAX_RECORD_BYTES:
        content = b"".join((key or b"", value or b"", *(text or b"" for _, text in headers)))
        size += len(zstd.compress(content)) - len(content)
    if cause := topic.find_rejection_cause(size, key is not None, timestamp):
        return cause
    outputs.needs_compression |= needs_compression
    outputs.add_messages(topic.select_partition(number), [message])
    return None


def _generate_normal_messages(batch: ResultBatch) -> Iterator[Message]:
    """Yield the message of each normal record, with `_create_headers` in bulk."""
    is_normal = np.ones(len(batch.records), bool)
    is_normal[list(batch.exceptions)] = False
    results = batch.scores[is_normal]
    scores, p_values = (
        _encode_json(results[name].tolist())[1:-1].split(b",") for name in ("score", "p_value")
    )
    records = compress(batch.records, is_normal.tolist())
    source_format = None if batch.has_source else f"{batch.partition}:%d".encode()
    for record, score, p_value, is_warming_up in zip(
        records, scores, p_values, results["warming_up"].tolist(), strict=True
    ):
        headers: Headers = [(_SCORE, score), (_P_VALUE, p_value), _NOT_ANOMALY, _NO_REASONS]
        if is_warming_up:
            headers.append(_WARMING_UP)
        if source_format:
            headers.append((SOURCE_HEADER, source_format % record.offset))
        if record.headers:
            headers[:0] = _select_input_headers(batch, record)
        yield record.key, record.value, headers, record.timestamp


def _create_headers(batch: ResultBatch, record: Record, result: RecordResult) -> Headers:
    headers = _select_input_headers(batch, record)
    if type(result) is Verdict:
        headers += ((_SCORE, _encode_json(result.score)), (_P_VALUE, _encode_json(result.p_value)))
        if result.is_anomaly:
            headers += (
                ("streamiforest.is_anomaly", b"true"),
                ("streamiforest.reasons", _encode_json(result.reasons)),
                ("streamiforest.incident", _encode_json(result.incident)),
                ("streamiforest.incident_key", f"{batch.key_prefix}{result.incident}".encode()),
                ("streamiforest.severity", _encode_json(result.severity)),
            )
        else:
            headers += (_NOT_ANOMALY, _NO_REASONS)
        if result.warming_up:
            headers.append(_WARMING_UP)
    if not batch.has_source:
        headers.append((SOURCE_HEADER, f"{batch.partition}:{record.offset}".encode()))
    return headers


def _select_input_headers(batch: ResultBatch, record: Record) -> Headers:
    """Drop the headers of an upstream worker, whose verdict would contradict this one."""
    return [
        header
        for header in record.headers
        if not header[0].startswith(HEADER_PREFIX)
        or batch.has_source
        or header is DROPPED_HEADERS_NOTICE
    ]


def _estimate_size(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    size = _RECORD_OVERHEAD_BYTES + len(key or b"") + len(value or b"")
    for name, content in headers:
        size += _HEADER_OVERHEAD_BYTES + len(name.encode()) + len(content or b"")
    return size
