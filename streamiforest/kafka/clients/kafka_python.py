"""The client protocols on kafka-python."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import kafka
from kafka import errors
from kafka.admin import ConfigResource

from streamiforest.kafka.clients import kafka_python_internals as internals
from streamiforest.kafka.clients import protocols
from streamiforest.kafka.clients.kafka_python_options import convert_properties
from streamiforest.kafka.clients.protocols import (
    REQUEST_TIMEOUT_SECONDS,
    Commit,
    Message,
    Partition,
    Record,
)
from streamiforest.kafka.clients.record_batches import encode_batches
from streamiforest.kafka.clients.timeout import call_with_timeout
from streamiforest.kafka.errors import KafkaError, RecordRejectedError, RetriableKafkaError

_CONNECTION_LOGGER = logging.getLogger("kafka.net.manager")
_REQUEST_TIMEOUT_MS = int(REQUEST_TIMEOUT_SECONDS * 1000)
_REJECTION_ERRORS = (
    errors.InvalidRecordError,
    errors.InvalidTimestampError,
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
)
_FATAL_ERRORS = (
    errors.AuthorizationError,
    errors.CorruptRecordError,
    errors.FencedInstanceIdError,
    errors.InconsistentGroupProtocolError,
    errors.InvalidSessionTimeoutError,
    errors.KafkaConfigurationError,
    errors.SaslAuthenticationFailedError,
    errors.UnsupportedCodecError,
    errors.UnsupportedVersionError,
)


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except _REJECTION_ERRORS as error:
        raise RecordRejectedError(str(error)) from None
    except _FATAL_ERRORS as error:
        raise KafkaError(str(error)) from None
    except errors.KafkaError as error:
        raise RetriableKafkaError(str(error)) from None


class Client:
    def __init__(self, properties: Mapping[str, str]) -> None:
        self._options = convert_properties(properties)
        # Its debug log holds passwords and records, so it must not inherit an application's DEBUG.
        if logging.getLogger("kafka").getEffectiveLevel() < logging.INFO:
            logging.getLogger("kafka").setLevel(logging.INFO)

    def open_admin(self) -> protocols.Admin:
        return _Admin(self._open_client(kafka.KafkaAdminClient))

    def open_reader(self, group: str, *, read_committed: bool = False) -> protocols.PartitionReader:
        level = "read_committed" if read_committed else "read_uncommitted"
        return _PartitionReader(
            self._open_client(kafka.KafkaConsumer, group_instance_id=None, isolation_level=level)
        )

    def open_consumer(self, group: str, topics: Sequence[str]) -> protocols.GroupConsumer:
        options = {"group_id": group, "isolation_level": "read_committed"}
        return _GroupConsumer(self._open_client(kafka.KafkaConsumer, **options), topics)

    def open_producer(
        self, batch_bytes: int, transactional_id: str | None = None, *, use_zstd: bool = False
    ) -> protocols.Producer:
        options = {"batch_size": batch_bytes, "transactional_id": transactional_id}
        if use_zstd:
            options["compression_type"] = "zstd"
        return _Producer(self._open_client(kafka.KafkaProducer, **options))

    @_translate_errors()
    def _open_client(self, client_class: Any, **overrides: object) -> Any:
        defaults = client_class.DEFAULT_CONFIG
        options = {name: value for name, value in self._options.items() if name in defaults}
        network_clients: list[Any] = []
        causes: list[Exception] = []

        def create_network_client(**config: object) -> Any:
            network_clients.append(defaults["kafka_client"](**config))
            internals.disable_topic_creation(network_clients[-1])
            return network_clients[-1]

        def collect_causes(log_record: logging.LogRecord) -> bool:
            causes.extend(arg for arg in log_record.args or () if isinstance(arg, Exception))
            return True

        # A failed bootstrap leaves the I/O thread running, and reports its cause only to the log.
        _CONNECTION_LOGGER.addFilter(collect_causes)
        try:
            return client_class(**options | overrides, kafka_client=create_network_client)
        except errors.KafkaTimeoutError as timeout:
            network_clients[0].close()
            raise self._describe_failure(causes or [timeout]) from None
        finally:
            _CONNECTION_LOGGER.removeFilter(collect_causes)

    def _describe_failure(self, causes: list[Exception]) -> Exception:
        cause = next((each for each in causes if isinstance(each, _FATAL_ERRORS)), causes[0])
        mismatch = "security.protocol does not match the broker's listener"
        if isinstance(cause, errors.IllegalSaslStateError) or "EOF occurred" in str(cause):
            return RetriableKafkaError(f"{mismatch}: {cause}")
        if "socket disconnected" not in str(cause):
            return (
                cause if isinstance(cause, errors.KafkaError) else RetriableKafkaError(repr(cause))
            )
        # The client loses the response to a failed login if the disconnection follows at once.
        login = "authentication failed, or " if "sasl_mechanism" in self._options else ""
        return RetriableKafkaError(f"the broker closed the connection: {login}{mismatch}")


class _Admin:
    def __init__(self, admin: Any) -> None:
        self._admin = admin

    @_translate_errors()
    def count_partitions(self, topic: str) -> int | None:
        (metadata,) = self._admin.describe_topics([topic])
        error = errors.for_code(metadata["error_code"])
        if error not in (errors.NoError, errors.UnknownTopicOrPartitionError):
            raise error(topic)
        return len(metadata["partitions"]) or None

    @_translate_errors()
    def get_config(self, topic: str) -> dict[str, str]:
        resource = ConfigResource("TOPIC", topic)
        configs = self._admin.describe_configs([resource], config_filter="all")
        return {name: entry["value"] for name, entry in configs["topic"][topic].items()}

    @_translate_errors()
    def create_topic(self, topic: str, partition_count: int, config: Mapping[str, str]) -> None:
        request = {topic: {"num_partitions": partition_count, "configs": config}}
        (result,) = self._admin.create_topics(request, raise_errors=False)["topics"]
        error = errors.for_code(result["error_code"])
        if error not in (errors.NoError, errors.TopicAlreadyExistsError):
            raise KafkaError(result["error_message"] or error.__name__)

    def close(self) -> None:
        self._admin.close()


class _Consumer:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        internals.enable_batch_decoding(consumer)

    def close(self) -> None:
        with contextlib.suppress(errors.KafkaError):
            self._consumer.close(autocommit=False, timeout_ms=1000)


class _PartitionReader(_Consumer):
    @_translate_errors()
    def get_offset_ranges(self, partitions: Sequence[Partition]) -> dict[Partition, range]:
        native = [kafka.TopicPartition(*partition) for partition in partitions]
        timeout_ms = protocols.CONNECT_TIMEOUT_SECONDS * 1000
        deadline = time.monotonic() + protocols.CONNECT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            # If only some leaders are known, the library requests metadata and raises KeyError.
            with contextlib.suppress(KeyError):
                starts = self._consumer.beginning_offsets(native, timeout_ms)
                ends = self._consumer.end_offsets(native, timeout_ms)
                return {p: range(starts[p], ends[p]) for p in partitions}
            time.sleep(0.02)
        raise RetriableKafkaError(f"one of {', '.join(map(str, partitions))} has no leader")

    def read_records(self, partition: Partition, offsets: range) -> Iterator[Record]:
        native = kafka.TopicPartition(*partition)
        with _translate_errors():
            self._consumer.assign([native])
            self._consumer.seek(native, offsets.start)
            deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
            while (self._consumer.position(native, _REQUEST_TIMEOUT_MS) or 0) < offsets.stop:
                if records := self._consumer.poll(50).get(native):
                    yield from (record for record in records if record.offset in offsets)
                    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
                elif time.monotonic() > deadline:
                    raise RetriableKafkaError(f"reading {partition} timed out")


class _GroupConsumer(_Consumer, kafka.ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: Any, topics: Sequence[str]) -> None:
        super().__init__(consumer)
        self.assignment: list[Partition] | None = None
        self.is_reassigned = False
        consumer.subscribe(topics, listener=self)
        with _translate_errors():  # A group leader that lacks this metadata assigns nothing.
            for topic in topics:
                consumer.partitions_for_topic(topic)

    # These two run on the client's I/O thread during a poll, and must not send requests.
    def on_partitions_revoked(self, _: object) -> None:
        self.assignment = None

    def on_partitions_assigned(self, assigned: Iterable[Any]) -> None:
        for native in assigned:
            self._consumer.pause(native)
            self._consumer.seek(native, 0)  # Otherwise the client looks up a position itself.
        # Read now: an expelled member's metadata is blank later, and the broker would not fence it.
        self._group_metadata = self._consumer.group_metadata()
        self.assignment = [Partition(*native) for native in assigned]
        self.is_reassigned = True

    @_translate_errors()
    def poll_records(
        self, max_count: int, timeout_seconds: float
    ) -> Mapping[Partition, Sequence[Record]]:
        polled = self._consumer.poll(timeout_seconds * 1000, max_count)
        return {Partition(*native): records for native, records in polled.items()}

    def start_partitions(self, offsets: Mapping[Partition, int]) -> None:
        for partition, offset in offsets.items():
            self._consumer.seek(kafka.TopicPartition(*partition), offset)
            self._consumer.resume(kafka.TopicPartition(*partition))
        self.is_reassigned = False

    @_translate_errors()
    def get_position(self, partition: Partition) -> int | None:
        position: int | None = self._consumer.position(kafka.TopicPartition(*partition), 1000)
        return position

    @_translate_errors()
    def get_commits(self, partitions: Sequence[Partition]) -> dict[Partition, Commit]:
        commits = {}
        for partition in partitions:
            native = kafka.TopicPartition(*partition)
            if committed := self._consumer.committed(native, True, _REQUEST_TIMEOUT_MS):
                commits[partition] = Commit(committed.offset, committed.metadata or "")
        return commits

    @_translate_errors()
    def commit_offsets(self, commits: Mapping[Partition, Commit]) -> None:
        self._consumer.commit(_convert_commits(commits), _REQUEST_TIMEOUT_MS)

    def get_group_metadata(self) -> object:
        return self._group_metadata


class _Producer:
    def __init__(self, producer: Any) -> None:
        self._producer = producer
        internals.disable_batch_splitting(producer)
        if producer.config["transactional_id"]:
            try:
                with _translate_errors():
                    call_with_timeout(producer.init_transactions)
            except KafkaError:
                self.close()
                raise

    @_translate_errors()
    def send_messages(self, messages: Mapping[Partition, Iterable[Message]]) -> None:
        futures, max_bytes = [], self._producer.config["batch_size"]
        try:
            for partition, partition_messages in messages.items():
                for batch in encode_batches(list(partition_messages), max_bytes):
                    futures.append(internals.enqueue_batch(self._producer, partition, batch))
            self._producer.flush(REQUEST_TIMEOUT_SECONDS)
        finally:
            # One rejection fails other batches too, and it is the cause to report.
            if failures := [future.exception for future in futures if future.exception]:
                raise next((e for e in failures if isinstance(e, _REJECTION_ERRORS)), failures[0])
        for future in futures:
            future.get(REQUEST_TIMEOUT_SECONDS)

    @_translate_errors()
    def begin_transaction(self) -> None:
        self._producer.begin_transaction()

    @_translate_errors()
    def commit_transaction(
        self, commits: Mapping[Partition, Commit], group_metadata: object
    ) -> None:
        def finish_transaction() -> None:
            self._producer.send_offsets_to_transaction(_convert_commits(commits), group_metadata)
            self._producer.commit_transaction()

        call_with_timeout(finish_transaction)

    def close(self) -> None:
        try:
            self._producer.close(timeout=0)
        except errors.KafkaError:
            internals.stop_sender(self._producer)


def _convert_commits(commits: Mapping[Partition, Commit]) -> dict[Any, Any]:
    return {
        kafka.TopicPartition(*partition): kafka.OffsetAndMetadata(*commit, -1)
        for partition, commit in commits.items()
    }
