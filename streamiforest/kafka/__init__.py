"""Scores and filters Kafka topics, with at-least-once or exactly-once delivery."""

from streamiforest.kafka.alert_feed import AlertFeed
from streamiforest.kafka.errors import KafkaError
from streamiforest.kafka.worker import KafkaWorker

__all__ = ["AlertFeed", "KafkaError", "KafkaWorker"]
