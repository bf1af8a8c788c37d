"""Kafka errors, classified by how the worker responds to them."""

from streamiforest.errors import StreamiforestError


class KafkaError(StreamiforestError):
    """A fatal error, such as a missing topic, refused credentials or no broker at start-up."""


class RetriableKafkaError(KafkaError):
    """A lost connection or group membership. The worker reconnects and resumes at its commit."""


class RecordRejectedError(KafkaError):
    """The broker permanently rejected at least one of the records just sent."""
