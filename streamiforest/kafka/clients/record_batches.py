"""Encodes and decodes the records of a Kafka record batch (magic 2), a batch at a time.

A record is: length, attributes (one byte), timestamp delta, offset delta, key, value, header count
and headers. Numbers are zigzag varints. A key, value, header name or header value is a length, -1
for null, and the bytes. See "Record Batch" in Apache Kafka's documentation.
"""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kafka.record.util import decode_varint, encode_varint

from streamiforest.kafka.clients.protocols import Headers, Message, Record

_BATCH_HEADER_BYTES = 61
_MAX_VARINT_BYTES = 5
_MAX_CACHED_VARINT = 2**14
_NULL = b"\x01"  # The length -1.


class EncodedBatch(NamedTuple):
    """Encoded records, and the values that their batch header needs."""

    payload: bytes
    record_count: int
    base_timestamp: int
    max_timestamp: int


class _VarintTable(dict[int, bytes]):
    def __missing__(self, number: int) -> bytes:
        encoded = bytearray()
        encode_varint(number, encoded.append)
        if abs(number) < _MAX_CACHED_VARINT:
            self[number] = bytes(encoded)
        return bytes(encoded)


_VARINTS = _VarintTable()


@functools.lru_cache(1024)
def _encode_header_name(name: str) -> bytes:
    return _VARINTS[len(name.encode())] + name.encode()


def encode_batches(messages: Sequence[Message], max_bytes: int) -> Iterator[EncodedBatch]:
    """Split `messages` into batches of at most `max_bytes`, or of a single larger record."""
    now, varints, start = int(time.time() * 1000), _VARINTS, 0
    timestamps = [now if message[3] < 0 else message[3] for message in messages]
    while start < len(messages):
        encoded: list[bytes] = []
        base_timestamp, free_bytes = timestamps[start], max_bytes - _BATCH_HEADER_BYTES
        for index in range(start, len(messages)):
            key, value, headers, _ = messages[index]
            parts = [
                b"\0",
                varints[timestamps[index] - base_timestamp],
                varints[index - start],
                _NULL if key is None else varints[len(key)],
                key or b"",
                _NULL if value is None else varints[len(value)],
                value or b"",
                varints[len(headers)],
            ]
            for name, content in headers:
                length = _NULL if content is None else varints[len(content)]
                parts += (_encode_header_name(name), length, content or b"")
            body = b"".join(parts)
            free_bytes -= len(body) + _MAX_VARINT_BYTES
            if free_bytes < 0 and encoded:
                break
            encoded += (varints[len(body)], body)
        stop = start + len(encoded) // 2
        max_timestamp = max(timestamps[start:stop])
        yield EncodedBatch(b"".join(encoded), stop - start, base_timestamp, max_timestamp)
        start = stop


def decode_records(
    payload: bytes, record_count: int, base_offset: int, base_timestamp: int
) -> list[Record]:
    """Decode an uncompressed payload. Raises IndexError or ValueError if it is malformed."""
    records, index = [], 0
    for _ in range(record_count):
        while payload[index] > 127:  # The record's length is implied by its fields.
            index += 1
        timestamp_delta, index = decode_varint(payload, index + 2)
        offset_delta, index = decode_varint(payload, index)
        length, index = decode_varint(payload, index)
        key = None if length < 0 else payload[index : (index := index + length)]
        length, index = decode_varint(payload, index)
        value = None if length < 0 else payload[index : (index := index + length)]
        if payload[index]:
            headers, index = _decode_headers(payload, index)
        else:
            headers, index = [], index + 1
        offset, timestamp = base_offset + offset_delta, base_timestamp + timestamp_delta
        records.append(Record(offset, timestamp, key, value, headers))
    if index != len(payload):
        raise ValueError(f"{record_count} records end at byte {index} of {len(payload)}")
    return records


def _decode_headers(payload: bytes, index: int) -> tuple[Headers, int]:
    headers: Headers = []
    header_count, index = decode_varint(payload, index)
    for _ in range(header_count):
        length, index = decode_varint(payload, index)
        # As in the Java client, a name that is not UTF-8 must not block the partition.
        name = payload[index : (index := index + length)].decode(errors="replace")
        length, index = decode_varint(payload, index)
        headers.append((name, None if length < 0 else payload[index : (index := index + length)]))
    return headers, index
