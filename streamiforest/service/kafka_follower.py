"""Copies a Kafka group's alerts into the store, and writes labels to its labels topic."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from streamiforest.errors import StreamiforestError
from streamiforest.service.event_log import FollowedAlert, FollowedAlertsRecord, Label
from streamiforest.service.gateway import RequestError
from streamiforest.service.runner import ServiceRunner
from streamiforest.sinks.json_lines import encode_value
lazy from streamiforest.kafka.alert_feed import AlertFeed, FeedAlert

logger = logging.getLogger("streamiforest.service")

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 2.0


class KafkaFollower:
    """Offsets are in the service's own log, so each alert is stored once across restarts."""

    def __init__(self, feed: AlertFeed, runner: ServiceRunner, has_labels_topic: bool) -> None:
        self.problem: str | None = None
        self._feed = feed
        self._runner = runner
        self._has_labels_topic = has_labels_topic

    async def run_poll_loop(self) -> None:
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1) as executor:
            while True:
                try:
                    offsets = dict(self._runner.followed_offsets)
                    poll = self._feed.poll_alerts
                    self._store_alerts(
                        *await loop.run_in_executor(executor, poll, offsets, _POLL_SECONDS)
                    )
                    self.problem = None
                except StreamiforestError as error:
                    if self.problem is None:
                        logger.warning("cannot follow Kafka: %s; retrying", error)
                    self.problem = f"cannot follow Kafka: {error}"
                    await asyncio.sleep(_RETRY_SECONDS)

    async def send_labels(self, labels: Sequence[Label]) -> None:
        """Return once the broker has acknowledged the labels that have an event id."""
        pairs = [(str(label.event_id), label.is_anomaly) for label in labels if label.event_id]
        if pairs and self._has_labels_topic:
            try:
                await asyncio.to_thread(self._feed.send_labels, pairs)
            except StreamiforestError as error:
                raise RequestError(503, f"cannot write to the labels topic: {error}") from None

    def _store_alerts(self, feed_alerts: Sequence[FeedAlert], offsets: dict[int, int]) -> None:
        alerts = [
            FollowedAlert(a.source, a.verdict, a.incident_key, dict(a.event), a.timestamp)
            for a in feed_alerts
        ]
        if offsets != self._runner.followed_offsets:
            self._runner.submit_record(FollowedAlertsRecord(encode_value(alerts), offsets))
