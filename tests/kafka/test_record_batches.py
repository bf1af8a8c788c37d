"""The batch codec for kafka-python, against that library's own record-by-record codec."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from streamiforest.kafka.clients import kafka_python_internals
from streamiforest.kafka.clients.protocols import Record
from streamiforest.kafka.clients.record_batches import decode_records, encode_batches

HEADER_BYTES = DefaultRecordBatchBuilder.header_size_in_bytes()

contents = st.none() | st.binary(max_size=20) | st.sampled_from([63, 64, 8191, 8192]).map(bytes)
headers = st.lists(st.tuples(st.text(max_size=5), contents), max_size=3)
timestamps = st.sampled_from([0, 1, 64, 65, 10_000]) | st.integers(0, 2**62)
message_lists = st.lists(st.tuples(contents, contents, headers, timestamps), min_size=1, max_size=6)


def encode_with_library(messages):
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, batch_size=2**30)
    for offset, (key, value, record_headers, timestamp) in enumerate(messages):
        builder.append(offset, timestamp, key, value, record_headers)
    return bytes(builder.build()[HEADER_BYTES:])


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None)
@given(message_lists)
def test_codec_matches_the_library(messages):
    (batch,) = encode_batches(messages, 2**30)
    assert batch.payload == encode_with_library(messages)
    assert batch.max_timestamp == max(message[3] for message in messages)
    assert decode_records(batch.payload, len(messages), 100, batch.base_timestamp) == [
        Record(offset, timestamp, key, value, record_headers)
        for offset, (key, value, record_headers, timestamp) in enumerate(messages, 100)
    ]


def test_batches_are_split_at_the_size_limit():
    messages = [(None, bytes(5000 if n == 150 else 10), [], n) for n in range(300)]
    batches, start = list(encode_batches(messages, 2000)), 0
    for batch in batches:
        assert batch.payload == encode_with_library(messages[start : start + batch.record_count])
        assert len(batch.payload) + HEADER_BYTES <= 2000 or batch.record_count == 1
        start += batch.record_count
    assert start == 300
    assert len(batches) <= 7


def test_truncated_payload_is_an_error():
    payload = encode_with_library([(b"key", b"value", [("name", b"text")], 0)])
    for size in range(len(payload)):
        with pytest.raises((IndexError, ValueError)):
            decode_records(payload[:size], 1, 0, 0)


def test_other_users_of_kafka_python_are_not_affected():
    assert kafka_python_internals.DefaultRecordBatch is DefaultRecordBatch
    functions = [value for value in vars(DefaultRecordBatch).values() if callable(value)]
    assert {function.__module__ for function in functions} == {DefaultRecordBatch.__module__}
