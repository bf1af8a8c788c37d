"""Every use of kafka-python's private API. Only the clients that are passed in are changed.

The public API cannot send a null header value, or a null value without a key. It cannot read past
a header name that is not UTF-8, and it costs more for each record than scoring does. So records
enter and leave the library as whole batches. It still does the networking, group membership,
checksums, compression, idempotence and transactions.
"""

import types
from collections.abc import Iterator
from typing import Any

import kafka
from kafka.consumer.fetcher import Fetcher
from kafka.producer.future import FutureRecordMetadata
from kafka.producer.producer_batch import ProducerBatch
from kafka.record.default_records import DefaultRecord, DefaultRecordBatch
from kafka.record.memory_records import MemoryRecordsBuilder

from streamiforest.kafka.clients.protocols import NO_TIMESTAMP, Partition, Record
from streamiforest.kafka.clients.record_batches import EncodedBatch, decode_records

_MAGIC = 2


class _WholeBatch(DefaultRecordBatch):  # type: ignore[misc]
    """A batch that iterates as one record, whose value is the list of its records."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        super().__iter__()  # Decompresses the buffer.
        payload = bytes(memoryview(self._buffer)[self._pos :])
        try:
            records = decode_records(
                payload, self.records_count, self.base_offset, self.first_timestamp
            )
        except (IndexError, ValueError) as error:
            raise kafka.errors.CorruptRecordError(f"offset {self.base_offset}: {error}") from None
        if self.timestamp_type == self.LOG_APPEND_TIME:
            for record in records:
                record.timestamp = self.max_timestamp
        yield DefaultRecord(len(payload), self.last_offset, None, None, None, records, [])


class _PartitionRecords(Fetcher.PartitionRecords):  # type: ignore[misc]
    """One partition's part of a fetch response, which returns `Record` objects."""

    def __init__(self, offset: int, partition: Any, records: Any, **options: Any) -> None:
        def get_next_batch() -> Any:
            if type(batch := records.next_batch()) is DefaultRecordBatch:
                batch.__class__ = _WholeBatch
            return batch

        batches = types.SimpleNamespace(next_batch=get_next_batch)
        super().__init__(offset, partition, batches, **options)
        self._decoded: list[Record] = []

    def take(self, n: int) -> list[Record]:
        decoded = self._decoded
        while len(decoded) < n and self and (entries := super().take(1)):
            entry = entries[0]
            if type(entry.value) is not list:  # A record of a message format before magic 2.
                timestamp = NO_TIMESTAMP if entry.timestamp is None else entry.timestamp
                decoded.append(Record(entry.offset, timestamp, entry.key, entry.value, []))
            elif decoded:
                decoded += entry.value
            else:  # The first batch can start before the requested offset.
                decoded += [record for record in entry.value if record.offset >= self.fetch_offset]
        self._decoded = decoded[n:]
        if self and decoded:
            self.next_fetch_offset = decoded[:n][-1].offset + 1
        return decoded[:n]


def enable_batch_decoding(consumer: Any) -> None:
    """Make `consumer.poll` return `Record` objects."""
    consumer._fetcher.PartitionRecords = _PartitionRecords


def disable_batch_splitting(producer: Any) -> None:
    """Report an oversized batch as an error: splitting needs a future for each record."""
    producer._sender._can_split = lambda *_: False


def enqueue_batch(producer: Any, partition: Partition, encoded: EncodedBatch) -> Any:
    """Queue a batch as `producer.send` queues a record, and return its future."""
    native = kafka.TopicPartition(*partition)
    producer.partitions_for(partition.topic)  # Waits for the topic's metadata.
    if producer.config["transactional_id"]:
        producer._transaction_manager.maybe_add_partition_to_transaction(native)
    records = MemoryRecordsBuilder(_MAGIC, producer.config["compression_attrs"], batch_size=0)
    records.skip(encoded.record_count)
    builder = records._builder
    builder._buffer += encoded.payload
    builder._num_records, builder._last_offset = encoded.record_count, encoded.record_count - 1
    builder._first_timestamp, builder._max_timestamp = encoded.base_timestamp, encoded.max_timestamp
    batch = ProducerBatch(native, records)
    future = FutureRecordMetadata(batch.produce_future, 0, None, None, -1, -1, -1)
    accumulator = producer._accumulator
    with accumulator._tp_lock(native):
        accumulator._incomplete.add(batch)
        accumulator._batches[native].append(batch)
    producer._sender.wakeup()
    return future


def stop_sender(producer: Any) -> None:
    """Stop the I/O thread, which a failed `close` leaves running and sending."""
    producer._sender.force_close()
    producer._closed = True


def disable_topic_creation(network_client: Any) -> None:
    """Apply `allow_auto_create_topics=False`, which the clients accept but do not pass on."""
    network_client.cluster.config["allow_auto_create_topics"] = False
