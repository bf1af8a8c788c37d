"""The write-ahead log: every input that changes the service's state, in the order accepted."""

import logging
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from streamiforest.errors import SnapshotError
from streamiforest.verdict import Verdict

logger = logging.getLogger("streamiforest.service")

# Payload length and its complement, the payload's CRC-32, sequence number, wall-clock time.
_HEADER = struct.Struct("<iiIQd")


class Label(msgspec.Struct):
    """A label for the event with `event_id`, or for the stored alert with `alert_id`."""

    is_anomaly: bool | None
    """None retracts an earlier label."""
    event_id: str | int | float | None = None
    alert_id: int | None = None


class FollowedAlert(msgspec.Struct):
    """An alert that a Kafka worker raised."""

    source: str | None
    """The input record's position. At-least-once delivery may repeat it."""
    verdict: Verdict
    incident_key: str | None
    event: dict[str, Any]
    time: float


class EventsRecord(msgspec.Struct, tag="events", array_like=True):
    bodies: list[bytes]
    """Request bodies, as received."""
    retry_indices: list[int]
    """Indices, over all bodies, of the events that were answered from the verdict cache."""


class LabelsRecord(msgspec.Struct, tag="labels", array_like=True):
    labels: list[Label]


class SettingsRecord(msgspec.Struct, tag="settings", array_like=True):
    settings: dict[str, Any]


class WatermarkRecord(msgspec.Struct, tag="watermark", array_like=True):
    until: float


class FollowedAlertsRecord(msgspec.Struct, tag="followed_alerts", array_like=True):
    encoded_alerts: bytes
    """A JSON array of `FollowedAlert`: events may hold integers too large for MessagePack."""
    next_offsets: dict[int, int]


type LogRecord = (
    EventsRecord | LabelsRecord | SettingsRecord | WatermarkRecord | FollowedAlertsRecord
)

_encode_record = msgspec.msgpack.Encoder().encode
_decode_record = msgspec.msgpack.Decoder(LogRecord).decode


class EventLog:
    """Checksummed records in segment files, each named by its first sequence number.

    A record survives the process once `append_record` returns, and a power failure once
    `sync_segments` returns.
    """

    def __init__(self, directory: Path, checkpoint_sequence: int) -> None:
        self.last_sequence = checkpoint_sequence
        self.segment_bytes = 0
        self._directory = directory
        self._descriptor = -1
        self._closed_descriptors: list[int] = []
        self._segment_path = self._get_next_path()
        self._has_partial_record = False

    def replay_records(self) -> Iterator[tuple[float, LogRecord]]:
        """Yield (time, record) for each record after the checkpoint. Then open the log's end."""
        for path in self._list_segments():
            data, offset = memoryview(path.read_bytes()), 0
            while (start := offset + _HEADER.size) <= len(data):
                length, inverted_length, checksum, sequence, time = _HEADER.unpack_from(
                    data, offset
                )
                stop = start + length if length == ~inverted_length else start
                payload = data[start:stop]
                if not payload or len(payload) < length or zlib.crc32(payload) != checksum:
                    # A crash leaves an incomplete last record, or zeros after a power failure.
                    if any(data[stop:]):
                        raise SnapshotError(f"{path} is damaged at byte {offset}")
                    break
                offset = stop
                if sequence > self.last_sequence + 1:
                    raise SnapshotError(
                        f"{path} continues at record {sequence}, but the checkpoint and earlier "
                        f"segments end at record {self.last_sequence}"
                    )
                if sequence > self.last_sequence:
                    self.last_sequence = sequence
                    yield time, _decode_record(payload)
            if offset < len(data):
                logger.info("discarding an incomplete record at the end of %s", path)
                os.truncate(path, offset)
            self._segment_path, self.segment_bytes = path, offset
        self._descriptor = _open_for_append(self._segment_path)

    def append_record(self, time: float, record: LogRecord) -> None:
        """Append a record. After an OSError the record is not in the log."""
        payload = _encode_record(record)
        length, sequence = len(payload), self.last_sequence + 1
        data = _HEADER.pack(length, ~length, zlib.crc32(payload), sequence, time) + payload
        self._remove_partial_record()
        self._has_partial_record = True
        written_count = os.write(self._descriptor, data)
        while written_count < len(data):
            written_count += os.write(self._descriptor, data[written_count:])
        self._has_partial_record = False
        self.segment_bytes += len(data)
        self.last_sequence += 1

    def start_segment(self) -> None:
        """Direct later records to a new segment, so that a checkpoint can replace the others."""
        self._remove_partial_record()
        path = self._get_next_path()
        if path != self._segment_path:
            descriptor = _open_for_append(path)
            self._closed_descriptors.append(self._descriptor)
            self._descriptor, self._segment_path, self.segment_bytes = descriptor, path, 0

    def sync_segments(self) -> None:
        """Flush to the disk. May run in another thread than `append_record`."""
        while self._closed_descriptors:
            os.fsync(self._closed_descriptors[0])
            os.close(self._closed_descriptors.pop(0))
        os.fsync(self._descriptor)

    def delete_old_segments(self) -> None:
        for path in self._list_segments():
            if path != self._segment_path:
                path.unlink()

    def close(self) -> None:
        for descriptor in (*self._closed_descriptors, self._descriptor):
            os.close(descriptor)

    def _remove_partial_record(self) -> None:
        if self._has_partial_record:
            os.ftruncate(self._descriptor, self.segment_bytes)
            self._has_partial_record = False

    def _get_next_path(self) -> Path:
        return self._directory / f"events-{self.last_sequence + 1:016}.log"

    def _list_segments(self) -> list[Path]:
        return sorted(self._directory.glob("events-*.log"))


def _open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
