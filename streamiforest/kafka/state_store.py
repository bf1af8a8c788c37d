"""Snapshots, control log segments and outboxes in a compacted topic, for any worker to recover.

An object can exceed the record size limit, so it is written in chunks, under keys that contain a
random id. It is valid only when all its chunks are present, and older objects are deleted only
after that. A worker that crashes during a write, or that has been expelled, thus corrupts nothing.
"""

import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable
from itertools import batched
from typing import NamedTuple

import msgspec

from streamiforest.kafka.clients.protocols import (
    NO_TIMESTAMP,
    Message,
    Partition,
    PartitionReader,
    Producer,
)
from streamiforest.kafka.control_log import Progress, Segment
from streamiforest.kafka.topics import Topic

_MAX_CHUNK_BYTES = 900_000
_CHUNKS_PER_REQUEST = 16
_RECORD_OVERHEAD_BYTES = 256


class Snapshot(NamedTuple):
    offset: int
    """The first offset that the processor has not consumed."""
    record_time: bool
    progress: Progress
    data: bytes


class _ChunkKey(msgspec.Struct, omit_defaults=True):
    """The key of a state record, as JSON. Format 1 has only the fields without defaults."""

    group: str
    partition: str
    offset: int
    record_time: bool
    id: str
    chunks: int = 0
    chunk: int = -1
    progress: Progress | None = None
    is_segment: bool = False
    is_outbox: bool = False


class _StoredOutbox(NamedTuple):
    keys: list[bytes]
    data: bytes


class StateStore:
    """Reads and writes the state of one group. Call `read_state` before writing a partition."""

    def __init__(
        self, topic: Topic, group: str, reader: PartitionReader, producer: Producer
    ) -> None:
        self._topic = topic
        self._group = group
        self._reader = reader
        self._producer = producer
        self._live_keys: dict[Partition, list[bytes]] = {}
        self._outboxes: dict[Partition, _StoredOutbox] = {}

    def read_state(self, partition: Partition) -> tuple[list[Snapshot], dict[str, bytes]]:
        """Return the complete snapshots in the order written, and the segments by id."""
        state_partition = self._find_state_partition(partition)
        offsets = self._reader.get_offset_ranges([state_partition])[state_partition]
        live: dict[bytes, tuple[_ChunkKey, bytes]] = {}
        for record in self._reader.read_records(state_partition, offsets):
            if record.key and record.value is None:
                live.pop(record.key, None)
            elif record.key and record.value and (key := self._parse_key(record.key, partition)):
                live[record.key] = key, record.value
        outbox_keys = [encoded for encoded, (key, _) in live.items() if key.is_outbox]
        self._outboxes[partition] = _StoredOutbox(outbox_keys, b"")
        self._live_keys[partition] = [
            encoded for encoded, (key, _) in live.items() if not key.is_outbox
        ]
        snapshots, segments = [], {}
        chunks: dict[str, dict[int, bytes]] = defaultdict(dict)
        for key, chunk in live.values():
            chunks[key.id][key.chunk] = chunk
            if len(chunks[key.id]) != key.chunks:
                continue
            data = b"".join(chunk for _, chunk in sorted(chunks[key.id].items()))
            if key.is_segment:
                segments[key.id] = data
            elif key.is_outbox:
                self._outboxes[partition] = _StoredOutbox(outbox_keys, data)
            else:
                progress = key.progress or Progress(key.id[-12:], is_from_format_1=True)
                snapshots.append(Snapshot(key.offset, key.record_time, progress, data))
        return snapshots, segments

    def get_outbox(self, partition: Partition) -> bytes:
        """Return the last outbox that `read_state` found, or b""."""
        return self._outboxes[partition].data

    def write_outbox(self, partition: Partition, data: bytes) -> None:
        """Replace the partition's outbox, which snapshots leave in place. b"" deletes it."""
        key = self._create_key(partition, 0, is_segment=False)
        key.is_outbox = True
        self._replace_objects(partition, key, data, lambda: False)

    def write_segment(self, partition: Partition, segment: Segment) -> str:
        """Store a segment until the next snapshot, and return its id."""
        key = self._create_key(partition, segment.entries[0].offset, is_segment=True)
        self._write_chunks(partition, key, msgspec.msgpack.encode(segment), lambda: False)
        return key.id

    def write_snapshot(
        self, partition: Partition, snapshot: Snapshot, should_cancel: Callable[[], bool]
    ) -> bool:
        """Store a snapshot, then delete the older snapshots and segments. False if cancelled."""
        key = self._create_key(partition, snapshot.offset, is_segment=False)
        key.record_time, key.progress = snapshot.record_time, snapshot.progress
        return self._replace_objects(partition, key, snapshot.data, should_cancel)

    def _replace_objects(
        self, partition: Partition, key: _ChunkKey, data: bytes, should_cancel: Callable[[], bool]
    ) -> bool:
        live_keys = self._get_live_keys(partition, key)
        stale_keys = live_keys.copy()
        if not self._write_chunks(partition, key, data, should_cancel):
            return False
        self._send_messages(partition, [(stale, None, [], NO_TIMESTAMP) for stale in stale_keys])
        del live_keys[: len(stale_keys)]
        return True

    def _get_live_keys(self, partition: Partition, key: _ChunkKey) -> list[bytes]:
        return self._outboxes[partition].keys if key.is_outbox else self._live_keys[partition]

    def _create_key(self, partition: Partition, offset: int, is_segment: bool) -> _ChunkKey:
        object_id = uuid.uuid4().hex
        return _ChunkKey(
            self._group, str(partition), offset, False, object_id, is_segment=is_segment
        )

    def _write_chunks(
        self, partition: Partition, key: _ChunkKey, data: bytes, should_cancel: Callable[[], bool]
    ) -> bool:
        overhead = len(msgspec.json.encode(key)) + _RECORD_OVERHEAD_BYTES
        size = min(_MAX_CHUNK_BYTES, self._topic.max_bytes - overhead)
        starts = range(0, len(data), size)
        key.chunks = len(starts)
        for request in batched(enumerate(starts), _CHUNKS_PER_REQUEST, strict=False):
            if should_cancel():
                return False
            messages: list[Message] = []
            for chunk_index, start in request:
                encoded_key = msgspec.json.encode(msgspec.structs.replace(key, chunk=chunk_index))
                self._get_live_keys(partition, key).append(encoded_key)
                messages.append((encoded_key, data[start : start + size], [], NO_TIMESTAMP))
            self._send_messages(partition, messages)
        return True

    def _send_messages(self, partition: Partition, messages: list[Message]) -> None:
        self._producer.send_messages({self._find_state_partition(partition): messages})

    def _find_state_partition(self, partition: Partition) -> Partition:
        return self._topic.select_partition(zlib.crc32(partition.topic.encode()) + partition.number)

    def _parse_key(self, encoded_key: bytes, partition: Partition) -> _ChunkKey | None:
        """Return None for a record of another partition, group or program."""
        try:
            key = msgspec.json.decode(encoded_key, type=_ChunkKey)
        except msgspec.DecodeError, UnicodeDecodeError:
            return None
        return key if (key.group, key.partition) == (self._group, str(partition)) else None
