"""What the worker needs from a Kafka client library. Calls raise only this package's errors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

CONNECT_TIMEOUT_SECONDS = 8.0
REQUEST_TIMEOUT_SECONDS = 30.0
MAX_RECORD_BYTES = 64 * 2**20
"""The clients' own size limit. It is high, so that each topic's limit decides."""
MAX_BATCH_BYTES = 512 * 2**10
NO_TIMESTAMP = -1
DROPPED_HEADERS_NOTICE = ("streamiforest.error", b"headers left out: a name is not UTF-8")

type Headers = list[tuple[str, bytes | None]]
type Message = tuple[bytes | None, bytes | None, Headers, int]
"""Key, value, headers and timestamp in ms. `NO_TIMESTAMP` stands for the time of sending."""


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}:{self.number}"


class Record(msgspec.Struct, gc=False):
    offset: int
    timestamp: int
    """Epoch milliseconds, or `NO_TIMESTAMP`."""
    key: bytes | None
    value: bytes | None
    headers: Headers


class Commit(NamedTuple):
    """A group's committed offset, and the text that Kafka stores with it."""

    offset: int
    metadata: str = ""


class Admin(Protocol):
    def count_partitions(self, topic: str) -> int | None:
        """Return the partition count, or None if the topic does not exist."""

    def get_config(self, topic: str) -> dict[str, str]:
        """Return the topic's configuration, which is empty without permission to describe it."""

    def create_topic(self, topic: str, partition_count: int, config: Mapping[str, str]) -> None:
        """Create a topic, unless it exists."""

    def close(self) -> None: ...


class PartitionReader(Protocol):
    """Reads offset ranges without joining a group."""

    def get_offset_ranges(self, partitions: Sequence[Partition]) -> dict[Partition, range]:
        """Return the offsets that each partition retains and that this reader may read."""

    def read_records(self, partition: Partition, offsets: range) -> Iterator[Record]: ...

    def close(self) -> None: ...


class GroupConsumer(Protocol):
    """A member of a consumer group. It reads committed records only, and never auto-commits."""

    assignment: list[Partition] | None
    """None during a rebalance."""
    is_reassigned: bool
    """Set by a rebalance. No records arrive until `start_partitions` clears it."""

    def poll_records(
        self, max_count: int, timeout_seconds: float
    ) -> Mapping[Partition, Sequence[Record]]:
        """Return up to `max_count` records, as soon as there are any."""

    def start_partitions(self, offsets: Mapping[Partition, int]) -> None:
        """Start reading the assigned partitions at `offsets`."""

    def get_position(self, partition: Partition) -> int | None:
        """Return the next offset to read, which is past any transaction markers."""

    def get_commits(self, partitions: Sequence[Partition]) -> dict[Partition, Commit]:
        """Return the group's commit for each of `partitions` that has one."""

    def commit_offsets(self, commits: Mapping[Partition, Commit]) -> None: ...

    def get_group_metadata(self) -> object:
        """Return the generation of the assignment, by which the broker fences a transaction."""

    def close(self) -> None: ...


class Producer(Protocol):
    def send_messages(self, messages: Mapping[Partition, Iterable[Message]]) -> None:
        """Return once the brokers have acknowledged every message, in order, or raise."""

    def begin_transaction(self) -> None: ...

    def commit_transaction(
        self, commits: Mapping[Partition, Commit], group_metadata: object
    ) -> None:
        """Commit the sent messages and the group's offsets atomically."""

    def close(self) -> None: ...


class Client(Protocol):
    def open_admin(self) -> Admin: ...

    def open_reader(self, group: str, *, read_committed: bool = False) -> PartitionReader:
        """Open a reader. `group` is never joined, but the client may need access to it."""

    def open_consumer(self, group: str, topics: Sequence[str]) -> GroupConsumer: ...

    def open_producer(
        self, batch_bytes: int, transactional_id: str | None = None, *, use_zstd: bool = False
    ) -> Producer:
        """Open a producer. With an id, this aborts that id's open transaction, if there is one."""
