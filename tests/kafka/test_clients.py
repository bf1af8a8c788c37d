"""The client adapters alone, in states that a whole worker reaches only by chance."""

import threading

import pytest

from streamiforest.kafka.clients import confluent, load_client, timeout
from streamiforest.kafka.errors import RetriableKafkaError
from tests.kafka.cluster import wait_until


def test_call_with_timeout_raises_the_calls_error_or_a_retriable_one(monkeypatch):
    with pytest.raises(ZeroDivisionError):
        timeout.call_with_timeout(lambda: 1 / 0)
    monkeypatch.setattr(timeout, "REQUEST_TIMEOUT_SECONDS", 0.01)
    is_released = threading.Event()
    with pytest.raises(RetriableKafkaError, match=r"within 0\.01 s"):
        timeout.call_with_timeout(is_released.wait)
    is_released.set()


def test_member_has_left_its_group_before_librdkafka_closes(cluster, monkeypatch):
    """A revocation inside the library's `close` can deadlock the process."""
    cluster.create_topic(cluster.input)
    # The session outlasts the test, so that only leaving removes the member.
    properties = {"bootstrap.servers": cluster.address, "session.timeout.ms": "290000"}
    consumer = load_client("confluent", properties).open_consumer(cluster.group, [cluster.input])
    wait_until(lambda: consumer.poll_records(1, 0.05) or consumer.assignment, "an assignment")
    close, assignments_at_close = confluent._Consumer.close, []

    def record_and_close(self):
        assignments_at_close.append(self.assignment)
        close(self)

    monkeypatch.setattr(confluent._Consumer, "close", record_and_close)
    consumer.close()
    assert assignments_at_close == [None]
    wait_until(lambda: cluster.get_group_state() == "EMPTY", "an empty group")
