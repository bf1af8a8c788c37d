"""Sends results, and then commits their offsets; in one transaction if there is an id for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from streamiforest.errors import EventError
from streamiforest.kafka.clients.protocols import (
    MAX_BATCH_BYTES,
    Commit,
    GroupConsumer,
    Partition,
    Producer,
)
from streamiforest.kafka.config import WorkerConfig
from streamiforest.kafka.errors import KafkaError, RecordRejectedError
from streamiforest.kafka.output_router import OutputRouter, Outputs
from streamiforest.kafka.partition_state import ResultBatch
from streamiforest.kafka.topics import Topic


class Committer:
    def __init__(
        self, config: WorkerConfig, topics: Mapping[str, Topic], consumer: GroupConsumer
    ) -> None:
        self._config = config
        self._consumer = consumer
        self._router = OutputRouter(config, topics)
        # A topic's size limit applies to whole batches.
        limits = [t.max_bytes for name, t in topics.items() if name not in config.topics.inputs]
        self._batch_bytes = min(MAX_BATCH_BYTES, *limits)
        self._uses_zstd = False
        self._is_in_transaction = False
        self._producer: Producer | None = None
        self._get_producer()  # A transactional producer fences its predecessor when it opens.

    def deliver_batches(
        self, batches: Sequence[ResultBatch], commits: Mapping[Partition, Commit]
    ) -> Outputs:
        """Return once each record is in its outputs or the dead letters, and `commits` are made."""
        outputs = self._router.route_batches(batches)
        try:
            self._send_outputs(outputs)
        except RecordRejectedError:
            accepted = [part for batch in batches for part in self._send_by_bisection(batch)]
            outputs = self._router.route_batches(accepted)
            if self._config.transactional_id:  # Each rejection aborted what had been sent before.
                self.close()
                self._send_outputs(outputs)
        self.commit_offsets(commits)
        return outputs

    def commit_offsets(self, commits: Mapping[Partition, Commit]) -> None:
        if self._config.transactional_id:
            self._begin_sending().commit_transaction(commits, self._consumer.get_group_metadata())
            self._is_in_transaction = False
        else:
            self._consumer.commit_offsets(commits)

    def close(self) -> None:
        if self._producer:
            self._producer.close()
        self._producer, self._is_in_transaction = None, False

    def _send_outputs(self, outputs: Outputs) -> None:
        if outputs.needs_compression and not self._uses_zstd:
            self._uses_zstd = True
            self.close()
        try:
            if outputs.segments:
                self._begin_sending().send_messages(outputs.chain_messages())
        except RecordRejectedError:
            self.close()  # A producer's sequence and transaction do not survive a rejection.
            raise

    def _send_by_bisection(self, batch: ResultBatch) -> list[ResultBatch]:
        """Send `batch` in parts that the broker accepts, with rejected records as dead letters."""
        try:
            self._send_outputs(self._router.route_batches([batch]))
            return [batch]
        except RecordRejectedError as error:
            count = len(batch.records)
            if middle := count // 2:
                parts = [batch.select_range(0, middle), batch.select_range(middle, count)]
            elif isinstance(batch.get_result(0), EventError):
                source = f"{batch.partition}:{batch.records[0].offset}"
                raise KafkaError(f"the dead-letter topic rejected {source}: {error}") from None
            else:
                cause = EventError(f"the broker rejected it: {error}")
                parts = [replace(batch, exceptions={0: cause})]
        return [accepted for part in parts for accepted in self._send_by_bisection(part)]

    def _begin_sending(self) -> Producer:
        producer = self._get_producer()
        if self._config.transactional_id and not self._is_in_transaction:
            producer.begin_transaction()
            self._is_in_transaction = True
        return producer

    def _get_producer(self) -> Producer:
        self._producer = self._producer or self._config.client.open_producer(
            self._batch_bytes, self._config.transactional_id, use_zstd=self._uses_zstd
        )
        return self._producer
