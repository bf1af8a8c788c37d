"""Drives a real broker through confluent-kafka, independently of the adapters under test."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
    OffsetSpec,
)

from tests.kafka.cluster import (
    TIMEOUT_SECONDS,
    Cluster,
    ConsumedRecord,
    encode_value,
    generate_payments,
    wait_until,
)


class BrokerCluster(Cluster):
    """A context manager that deletes the test's topics on exit."""

    def __init__(self, address):
        super().__init__(address)
        self._config = {"bootstrap.servers": address, "log_level": 0}
        self._config["reconnect.backoff.max.ms"] = 500
        self.reconnect_clients()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        names = [name for name in self.list_topics() if name.startswith(self.name)]
        for future in self.admin.delete_topics(names).values() if names else ():
            future.result()
        self._offset_reader.close()

    def reconnect_clients(self):
        """Call after a broker restart: an old client can wait a minute for a lost request."""
        self.admin = AdminClient(self._config)
        config = {"group.id": self.group, "isolation.level": "read_uncommitted"}
        self._offset_reader = Consumer(self._config | config | {"enable.auto.commit": False})

    def list_topics(self):
        return self.admin.list_topics(timeout=TIMEOUT_SECONDS).topics

    def create_topic(self, topic, partition_count=1, config=None):
        request = NewTopic(topic, partition_count, config=config or {})
        self.admin.create_topics([request])[topic].result()
        wait_until(lambda: topic in self.list_topics(), topic)

    def set_topic_setting(self, topic, name, value):
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        self.admin.incremental_alter_configs([resource])[resource].result()

        def get_value():
            (future,) = self.admin.describe_configs([ConfigResource("topic", topic)]).values()
            return future.result()[name].value

        wait_until(lambda: get_value() == value, f"{name}={value}")

    def create_producer(self, config=None):
        defaults = {"enable.idempotence": True, "message.max.bytes": 10**8}
        return Producer(self._config | defaults | (config or {}))

    def send_events(self, events, topic=None, key_field=None, config=None, partition=-1):
        failures = []
        producer = self.create_producer({"sticky.partitioning.linger.ms": 0} | (config or {}))
        for event in events:
            producer.produce(
                topic or self.input,
                encode_value(event),
                key_field and event[key_field],
                partition,
                on_delivery=lambda error, _: error and failures.append(error),
            )
        assert (producer.flush(TIMEOUT_SECONDS), failures) == (0, [])

    @contextlib.contextmanager
    def produce_continuously(self):
        """Send up to 500 payments a second, keyed by card, while the block runs."""
        producer, is_done = self.create_producer(), threading.Event()

        def send_payments():
            seed = 0
            while not is_done.wait(0.04):
                for event in generate_payments(20, seed := seed + 1):
                    producer.produce(self.input, encode_value(event), event["card"])
                producer.poll(0)

        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(send_payments)
            try:
                yield
            finally:
                is_done.set()
            future.result()
        assert producer.flush(TIMEOUT_SECONDS) == 0

    def open_consumer(self):
        config = {"group.id": self.group, "enable.auto.commit": False, "fetch.wait.max.ms": 20}
        return contextlib.closing(Consumer(self._config | config))

    def get_end_offsets(self, topic):
        numbers = self.list_topics()[topic].partitions
        request = {TopicPartition(topic, number): OffsetSpec.latest() for number in numbers}
        return {p.partition: f.result().offset for p, f in self.admin.list_offsets(request).items()}

    def read_topic(self, topic):
        """Return every committed record, in order, once any open transaction has ended."""
        ends, records = self.get_end_offsets(topic), []
        with self.open_consumer() as consumer:
            starts = {n: consumer.get_watermark_offsets(TopicPartition(topic, n))[0] for n in ends}
            partitions = [TopicPartition(topic, n, starts[n]) for n in ends if starts[n] < ends[n]]
            consumer.assign(partitions)

            def read_available():
                while messages := consumer.consume(10_000, 0.05):
                    for m in messages:
                        assert not m.error()
                        content = (m.key(), m.value(), m.headers() or [], m.timestamp()[1])
                        records.append(ConsumedRecord(topic, m.partition(), m.offset(), *content))
                return all(p.offset >= ends[p.partition] for p in consumer.position(partitions))

            wait_until(read_available, f"the end of {topic}")
        return sorted(records, key=lambda record: record[:3])

    def get_committed_offsets(self):
        """Ask a consumer: librdkafka's admin call crashes while the coordinator is loading."""

        def fetch_offsets():
            numbers = self.list_topics()[self.input].partitions
            request = [TopicPartition(self.input, number) for number in numbers]
            with contextlib.suppress(KafkaException):
                response = self._offset_reader.committed(request, timeout=5)
                return not any(partition.error for partition in response) and response

        partitions = wait_until(fetch_offsets, "the group's offsets")
        return {p.partition: p.offset for p in partitions if p.offset >= 0}

    def get_group_state(self):
        return (group := self._describe_group()) and group.state.name

    def count_members(self):
        """Count the members that have partitions; 0 unless the group is stable."""
        if not (group := self._describe_group()) or group.state.name != "STABLE":
            return 0
        return sum(bool(member.assignment.topic_partitions) for member in group.members)

    def delete_records_before(self, offset):
        for future in self.admin.delete_records([TopicPartition(self.input, 0, offset)]).values():
            future.result()

    def _describe_group(self):
        future = self.admin.describe_consumer_groups([self.group], request_timeout=5)[self.group]
        return None if future.exception() else future.result()
