"""An in-memory cluster behind the client protocols, with one group member at a time."""

import itertools
import re
import time
import zlib
from dataclasses import dataclass, field

from streamiforest.kafka.clients.protocols import Commit, Partition, Record
from streamiforest.kafka.errors import RecordRejectedError
from tests.kafka.cluster import Cluster, ConsumedRecord, encode_value

DEFAULT_CONFIG = {
    "cleanup.policy": "delete",
    "max.message.bytes": "1048588",
    "message.timestamp.after.max.ms": "3600000",
    "message.timestamp.type": "CreateTime",
    "retention.bytes": "-1",
    "retention.ms": "604800000",
}


class SimulatedCrash(BaseException):
    """Ends a worker as SIGKILL would: nothing more is sent or committed."""


@dataclass
class PartitionLog:
    records: list = field(default_factory=list)
    start_offset: int = 0
    end_offset: int = 0

    def append_message(self, key, value, headers, timestamp):
        timestamp = int(time.time() * 1000) if timestamp < 0 else timestamp
        self.records.append(Record(self.end_offset, timestamp, key, value, list(headers)))
        self.end_offset += 1


class FakeCluster(Cluster):
    """The test's helper, and also the client, admin and reader of the worker under test.

    `on_write` is called with a description before each send or commit, and may raise.
    """

    def __init__(self):
        super().__init__("127.0.0.1:1")
        self.logs, self.configs, self.commits = {}, {}, {}
        self.on_write = lambda description: None
        self.select_assignment = lambda partitions: partitions
        self.poll_counts = []
        self._round_robin = itertools.count()

    def create_topic(self, topic, partition_count=1, config=None):
        self.configs[topic] = DEFAULT_CONFIG | dict(config or {})
        self.add_partitions(topic, partition_count)

    def add_partitions(self, topic, total_count):
        for number in range(total_count):
            self.logs.setdefault(Partition(topic, number), PartitionLog())

    def send_record(self, value, key=None, headers=(), timestamp=-1, topic=None, partition=0):
        log = self.logs[Partition(topic or self.input, partition)]
        log.append_message(key, encode_value(value), headers, timestamp)

    def send_events(self, events, topic=None, key_field=None):
        count = self.count_partitions(topic or self.input)
        for event in events:
            key = key_field and str(event[key_field]).encode()
            number = zlib.crc32(key) if key else next(self._round_robin)
            self.send_record(event, key, topic=topic, partition=number % count)

    def read_topic(self, topic):
        return [
            ConsumedRecord(*partition, r.offset, r.key, r.value, r.headers, r.timestamp)
            for partition, log in sorted(self.logs.items())
            if partition.topic == topic
            for r in log.records
        ]

    def get_committed_offsets(self):
        return {p.number: c.offset for p, c in self.commits.items() if p.topic == self.input}

    def reset_offset(self, offset):
        self.commits[Partition(self.input, 0)] = Commit(offset)

    def delete_records_before(self, offset):
        log = self.logs[Partition(self.input, 0)]
        log.records, log.start_offset = [r for r in log.records if r.offset >= offset], offset

    def compact_topic(self, topic):
        for partition, log in self.logs.items():
            if partition.topic == topic:
                latest = {record.key: record for record in log.records}
                log.records = [r for r in log.records if latest[r.key] is r and r.value is not None]

    def run_until_crash(self, should_crash, detector=None, **options):
        """Run a worker until `should_crash(description)` holds for a write, or return False."""

        def check_write(description):
            if should_crash(description):
                raise SimulatedCrash

        self.on_write = check_write
        try:
            self.run_until_caught_up(detector, **options)
        except SimulatedCrash:
            return True
        finally:
            self.on_write = lambda description: None
        return False

    def run_without_final_snapshot(self, detector=None, **options):
        """Deliver all the input, and crash at the first snapshot after that."""
        ends = {p.number: log.end_offset for p, log in self.logs.items() if p.topic == self.input}

        def is_final_snapshot(description):
            return description == "snapshot" and self.get_committed_offsets() == ends

        assert self.run_until_crash(is_final_snapshot, detector, **options)

    def open_admin(self):
        return self

    def open_reader(self, group, read_committed=False):
        return self

    def open_consumer(self, group, topics):
        return FakeConsumer(self, topics)

    def open_producer(self, batch_bytes, transactional_id=None, use_zstd=False):
        return FakeProducer(self, transactional_id is not None)

    def count_partitions(self, topic):
        return sum(partition.topic == topic for partition in list(self.logs)) or None

    def get_config(self, topic):
        return dict(self.configs[topic])

    def get_offset_ranges(self, partitions):
        return {p: range(self.logs[p].start_offset, self.logs[p].end_offset) for p in partitions}

    def read_records(self, partition, offsets):
        return (record for record in self.logs[partition].records if record.offset in offsets)

    def close(self):
        pass


class FakeConsumer:
    def __init__(self, cluster, topics):
        self._cluster, self._positions = cluster, {}
        partitions = sorted(partition for partition in cluster.logs if partition.topic in topics)
        self.assignment, self.is_reassigned = cluster.select_assignment(partitions), True

    def poll_records(self, max_count, timeout_seconds):
        polled = {}
        for partition, position in self._positions.items():
            offsets = range(position, self._cluster.logs[partition].end_offset)
            available = self._cluster.read_records(partition, offsets)
            if records := list(itertools.islice(available, max_count)):
                polled[partition], self._positions[partition] = records, records[-1].offset + 1
                max_count -= len(records)
        self._cluster.poll_counts.append(sum(map(len, polled.values())))
        if not polled:
            time.sleep(0.002)
        return polled

    def start_partitions(self, offsets):
        self._positions, self.is_reassigned = dict(offsets), False

    def get_position(self, partition):
        return self._positions[partition]

    def get_commits(self, partitions):
        return {p: self._cluster.commits[p] for p in partitions if p in self._cluster.commits}

    def commit_offsets(self, commits):
        self._cluster.on_write("commit")
        self._cluster.commits.update(commits)

    def get_group_metadata(self):
        return None

    def close(self):
        pass


class FakeProducer:
    def __init__(self, cluster, is_transactional):
        self._cluster, self._is_transactional, self._uncommitted = cluster, is_transactional, None

    def send_messages(self, messages):
        cluster = self._cluster
        for partition, iterable in messages.items():
            partition_messages = list(iterable)
            max_bytes = int(cluster.configs[partition.topic]["max.message.bytes"])
            for index, message in enumerate(partition_messages):
                if partition.topic == cluster.state:
                    kind = re.search(rb'"is_(segment|outbox)"', message[0])
                    cluster.on_write(kind[1].decode() if kind else "snapshot")
                elif index in (0, len(partition_messages) // 2):
                    cluster.on_write("output")
                if len(message[1] or b"") > max_bytes:
                    raise RecordRejectedError("MESSAGE_TOO_LARGE")
                if self._is_transactional:
                    self._uncommitted.append((partition, message))
                else:
                    cluster.logs[partition].append_message(*message)

    def begin_transaction(self):
        assert self._uncommitted is None, "a transaction is already open"
        self._uncommitted = []

    def commit_transaction(self, commits, group_metadata):
        self._cluster.on_write("commit")
        for partition, message in self._uncommitted:
            self._cluster.logs[partition].append_message(*message)
        self._cluster.commits.update(commits)
        self._uncommitted = None

    def close(self):
        pass
