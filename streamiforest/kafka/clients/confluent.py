"""The client protocols on confluent-kafka, which wraps librdkafka."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import confluent_kafka
from confluent_kafka import KafkaError as ErrorCode
from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic  # type: ignore[attr-defined]

from streamiforest.kafka.clients import protocols
from streamiforest.kafka.clients.protocols import (
    REQUEST_TIMEOUT_SECONDS,
    Commit,
    Message,
    Partition,
    Record,
)
from streamiforest.kafka.clients.timeout import call_with_timeout
from streamiforest.kafka.errors import KafkaError, RecordRejectedError, RetriableKafkaError

_LEAVE_TIMEOUT_SECONDS = 2.0
_COMMON_CONFIG = {
    "logger": logging.getLogger("librdkafka"),
    "reconnect.backoff.max.ms": 1000,
    "retry.backoff.ms": 20,
    "socket.nagle.disable": True,
}
_CONSUMER_CONFIG = {
    "auto.offset.reset": "error",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "check.crcs": True,
    "fetch.queue.backoff.ms": 10,  # The default idles for a second whenever the queue fills.
    "fetch.wait.max.ms": 100,
}
_PRODUCER_CONFIG = {
    "allow.auto.create.topics": False,
    "delivery.report.only.error": True,
    "enable.idempotence": True,
    "linger.ms": 20,  # Every batch ends in a flush, so this only makes requests fuller.
    "message.max.bytes": protocols.MAX_RECORD_BYTES,
    # A rebootstrap leaves a dead group coordinator in the cache, and the next transaction waits
    # for it (librdkafka issue 5511). The worker's reconnection uses the bootstrap servers anyway.
    "metadata.recovery.strategy": "none",
    # `send_messages` waits for each batch, which bounds the queue.
    "queue.buffering.max.kbytes": 2**31 - 1,
    "queue.buffering.max.messages": 0,
}
# librdkafka replaces a timestamp of 0 by the current time, so 1 ms is the closest to 0.
_NATIVE_TIMESTAMPS = {protocols.NO_TIMESTAMP: 0, 0: 1}
_REJECTION_CODES = {
    ErrorCode.INVALID_RECORD,
    ErrorCode.INVALID_TIMESTAMP,
    ErrorCode.MSG_SIZE_TOO_LARGE,
    ErrorCode.RECORD_LIST_TOO_LARGE,
}
_PURGE_CODES = {ErrorCode._PURGE_QUEUE, ErrorCode._PURGE_INFLIGHT}
_FATAL_CODES = {
    ErrorCode._AUTHENTICATION,
    ErrorCode._BAD_COMPRESSION,
    ErrorCode._BAD_MSG,
    ErrorCode._INVALID_ARG,
    ErrorCode._UNSUPPORTED_FEATURE,
    ErrorCode.CLUSTER_AUTHORIZATION_FAILED,
    ErrorCode.FENCED_INSTANCE_ID,
    ErrorCode.GROUP_AUTHORIZATION_FAILED,
    ErrorCode.INCONSISTENT_GROUP_PROTOCOL,
    ErrorCode.INVALID_SESSION_TIMEOUT,
    ErrorCode.TOPIC_AUTHORIZATION_FAILED,
    ErrorCode.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except KafkaException as exception:
        error = exception.args[0]
        message = f"{error.name().lstrip('_')}: {error.str()}"
        if error.code() in _REJECTION_CODES:
            raise RecordRejectedError(message) from None
        raise (KafkaError if error.code() in _FATAL_CODES else RetriableKafkaError)(
            message
        ) from None


class Client:
    def __init__(self, properties: Mapping[str, str]) -> None:
        # librdkafka warns about a property that is meant for the other kind of client.
        self._consumer_config: dict[str, Any] = _COMMON_CONFIG | _CONSUMER_CONFIG | {**properties}
        self._consumer_config.pop("transaction.timeout.ms", None)
        self._producer_properties = {**properties}
        self._producer_properties.pop("session.timeout.ms", None)

    @_translate_errors()
    def open_admin(self) -> protocols.Admin:
        config = _COMMON_CONFIG | {"allow.auto.create.topics": False}
        return _Admin(config | self._producer_properties)

    @_translate_errors()
    def open_reader(self, group: str, *, read_committed: bool = False) -> protocols.PartitionReader:
        # librdkafka looks up the coordinator of `group.id`, which needs access to that group.
        config = self._consumer_config | {"group.id": group, "enable.partition.eof": True}
        config["isolation.level"] = "read_committed" if read_committed else "read_uncommitted"
        config.pop("group.instance.id", None)
        return _PartitionReader(confluent_kafka.Consumer(config))

    @_translate_errors()
    def open_consumer(self, group: str, topics: Sequence[str]) -> protocols.GroupConsumer:
        config = self._consumer_config | {"group.id": group, "isolation.level": "read_committed"}
        return _GroupConsumer(confluent_kafka.Consumer(config), topics)

    @_translate_errors()
    def open_producer(
        self, batch_bytes: int, transactional_id: str | None = None, *, use_zstd: bool = False
    ) -> protocols.Producer:
        config = _COMMON_CONFIG | _PRODUCER_CONFIG | self._producer_properties
        config["batch.size"] = batch_bytes
        if transactional_id:
            config["transactional.id"] = transactional_id
        if use_zstd:
            config["compression.type"] = "zstd"
        return _Producer(config)


class _Admin:
    def __init__(self, config: dict[str, Any]) -> None:
        errors: list[Any] = []
        config["error_cb"] = errors.append
        self._admin = AdminClient(config)
        # A failed connection is reported only to the callback; the calls themselves time out.
        deadline = time.monotonic() + protocols.CONNECT_TIMEOUT_SECONDS
        while True:
            try:
                self._admin.cluster_id(0.25)
                return
            except KafkaException as timeout:
                self._admin.poll(0)
                causes = [error for error in errors if error.code() != ErrorCode._ALL_BROKERS_DOWN]
                cause = causes[-1] if causes else timeout.args[0]
                if cause.code() in _FATAL_CODES or time.monotonic() > deadline:
                    raise KafkaException(cause) from None

    @_translate_errors()
    def count_partitions(self, topic: str) -> int | None:
        metadata = self._admin.list_topics(topic, protocols.CONNECT_TIMEOUT_SECONDS).topics[topic]
        if metadata.error and metadata.error.code() != ErrorCode.UNKNOWN_TOPIC_OR_PART:
            raise KafkaException(metadata.error)
        return len(metadata.partitions) or None

    @_translate_errors()
    def get_config(self, topic: str) -> dict[str, str]:
        (future,) = self._admin.describe_configs([ConfigResource("topic", topic)]).values()
        if future.exception():
            return {}
        return {name: entry.value for name, entry in future.result().items()}

    def create_topic(self, topic: str, partition_count: int, config: Mapping[str, str]) -> None:
        request = NewTopic(topic, partition_count, config=dict(config))
        failure = self._admin.create_topics([request])[topic].exception()
        if failure and failure.args[0].code() != ErrorCode.TOPIC_ALREADY_EXISTS:
            raise KafkaError(failure.args[0].str())

    def close(self) -> None:
        del self._admin


class _Consumer:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer

    def close(self) -> None:
        with contextlib.suppress(KafkaException):
            self._consumer.close()


class _PartitionReader(_Consumer):
    @_translate_errors()
    def get_offset_ranges(self, partitions: Sequence[Partition]) -> dict[Partition, range]:
        get_watermarks, timeout = (
            self._consumer.get_watermark_offsets,
            protocols.CONNECT_TIMEOUT_SECONDS,
        )
        return {p: range(*get_watermarks(TopicPartition(*p), timeout)) for p in partitions}

    def read_records(self, partition: Partition, offsets: range) -> Iterator[Record]:
        with _translate_errors():
            self._consumer.assign([TopicPartition(*partition, offsets.start)])
            while offsets:
                message = self._consumer.poll(REQUEST_TIMEOUT_SECONDS)
                if message is None:
                    raise RetriableKafkaError(f"reading {partition} timed out")
                if message.error() and message.error().code() != ErrorCode._PARTITION_EOF:
                    raise KafkaException(message.error())
                if message.error() or message.offset() >= offsets.stop:
                    break
                yield _convert_message(message)
                if message.offset() == offsets.stop - 1:
                    break
            self._consumer.unassign()


class _GroupConsumer(_Consumer):
    def __init__(self, consumer: Any, topics: Sequence[str]) -> None:
        super().__init__(consumer)
        self.assignment: list[Partition] | None = None
        self.is_reassigned = False
        consumer.subscribe(list(topics), on_assign=self._on_assign, on_revoke=self._on_revoke)

    def _on_revoke(self, *_: object) -> None:
        self.assignment = None

    def _on_assign(self, consumer: Any, assigned: list[Any]) -> None:
        consumer.assign([])  # Fetch nothing until `start_partitions` gives the offsets.
        # Read now: an expelled member's metadata is blank later, and the broker would not fence it.
        self._group_metadata = consumer.consumer_group_metadata()
        self.assignment = [Partition(native.topic, native.partition) for native in assigned]
        self.is_reassigned = True

    @_translate_errors()
    def poll_records(
        self, max_count: int, timeout_seconds: float
    ) -> Mapping[Partition, Sequence[Record]]:
        # `consume` would wait for all `max_count` records, so only the first is waited for.
        first = self._consumer.poll(timeout_seconds)
        if first is None:
            return {}
        messages = [first, *(self._consumer.consume(max_count - 1, 0) if max_count > 1 else ())]
        if self.is_reassigned or self.assignment is None:
            return {}  # They are of the previous assignment; `start_partitions` will seek back.
        polled: dict[Partition, list[Record]] = {}
        topic = number = None
        for message in messages:
            if message.error():
                raise KafkaException(message.error())
            if message.partition() != number or message.topic() != topic:
                topic, number = message.topic(), message.partition()
                append = polled.setdefault(Partition(topic, number), []).append
            append(_convert_message(message))
        return polled

    @_translate_errors()
    def start_partitions(self, offsets: Mapping[Partition, int]) -> None:
        self._consumer.assign([TopicPartition(*p, offset) for p, offset in offsets.items()])
        self.is_reassigned = False

    @_translate_errors()
    def get_position(self, partition: Partition) -> int | None:
        (native,) = self._consumer.position([TopicPartition(*partition)])
        return native.offset if native.offset >= 0 else None

    @_translate_errors()
    def get_commits(self, partitions: Sequence[Partition]) -> dict[Partition, Commit]:
        request = [TopicPartition(*partition) for partition in partitions]
        response = self._consumer.committed(request, REQUEST_TIMEOUT_SECONDS)
        _raise_partition_error(response)
        return {
            Partition(native.topic, native.partition): Commit(native.offset, native.metadata or "")
            for native in response
            if native.offset >= 0
        }

    @_translate_errors()
    def commit_offsets(self, commits: Mapping[Partition, Commit]) -> None:
        offsets = _convert_commits(commits)
        _raise_partition_error(self._consumer.commit(offsets=offsets, asynchronous=False))

    def get_group_metadata(self) -> object:
        return self._group_metadata

    def close(self) -> None:
        # A rebalance callback that runs inside `close` can block forever, holding the GIL
        # (librdkafka issue 4884). So leave the group first, and run the callbacks here.
        # Static members leave too: polling for a pending callback can trigger another.
        deadline = time.monotonic() + _LEAVE_TIMEOUT_SECONDS
        with contextlib.suppress(KafkaException):
            self._consumer.unsubscribe()
            while time.monotonic() < deadline:
                if self._consumer.poll(0.02) is None and self.assignment is None:
                    break
        super().close()


class _Producer:
    def __init__(self, config: dict[str, Any]) -> None:
        failures: list[tuple[Any, str]] = []
        self._failures = failures
        config["on_delivery"] = lambda error, message: failures.append((error, message.topic()))
        self._producer: Any = confluent_kafka.Producer(config)
        self._is_transactional = "transactional.id" in config
        if self._is_transactional:
            self._producer.init_transactions(REQUEST_TIMEOUT_SECONDS)

    @_translate_errors()
    def send_messages(self, messages: Mapping[Partition, Iterable[Message]]) -> None:
        produce = self._producer.produce
        try:
            for (topic, number), partition_messages in messages.items():
                for key, value, headers, timestamp in partition_messages:
                    native = timestamp if timestamp > 0 else _NATIVE_TIMESTAMPS.get(timestamp, 0)
                    produce(topic, value, key, number, None, None, native, headers)
        finally:
            unacknowledged_count = self._producer.flush(REQUEST_TIMEOUT_SECONDS)
            if self._failures:
                self._raise_root_cause()
        if unacknowledged_count:
            raise RetriableKafkaError(
                f"the brokers did not acknowledge {unacknowledged_count:,} records"
            )

    @_translate_errors()
    def begin_transaction(self) -> None:
        self._producer.begin_transaction()

    @_translate_errors()
    def commit_transaction(
        self, commits: Mapping[Partition, Commit], group_metadata: object
    ) -> None:
        # This call ignores its timeout while the coordinator is down (librdkafka issue 5456).
        arguments = (_convert_commits(commits), group_metadata, REQUEST_TIMEOUT_SECONDS)
        call_with_timeout(partial(self._producer.send_offsets_to_transaction, *arguments))
        self._producer.commit_transaction(REQUEST_TIMEOUT_SECONDS)

    def close(self) -> None:
        with contextlib.suppress(KafkaException):
            self._producer.purge(blocking=False)
            self._producer.poll(0)
        self._producer = None

    def _raise_root_cause(self) -> None:
        """Raise the first failure that is not a purge, since one failure purges other records."""
        causes = [pair for pair in self._failures if pair[0].code() not in _PURGE_CODES]
        if not causes and self._is_transactional:
            # The transaction has failed, and this call raises the cause.
            self._producer.commit_transaction(REQUEST_TIMEOUT_SECONDS)
        error, topic = (causes or self._failures)[0]
        raise KafkaException(ErrorCode(error.code(), f"{error.str()} ({topic})"))


def _convert_message(message: Any) -> Record:
    offset, timestamp = message.offset(), message.timestamp()[1]
    try:
        # On a name that is not UTF-8, `headers` leaves an error pending for the next call to raise.
        return Record(offset, timestamp, message.key(), message.value(), message.headers() or [])
    except SystemError, UnicodeDecodeError:
        headers: protocols.Headers = [protocols.DROPPED_HEADERS_NOTICE]
        return Record(offset, timestamp, message.key(), message.value(), headers)


def _convert_commits(commits: Mapping[Partition, Commit]) -> list[Any]:
    return [TopicPartition(*partition, *commit) for partition, commit in commits.items()]


def _raise_partition_error(partitions: list[Any]) -> None:
    for native in partitions:
        if native.error:
            raise KafkaException(native.error)
