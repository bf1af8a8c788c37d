"""Sends each partition's pages and ends, through an outbox that is kept in the state topic."""

from collections.abc import Collection, Iterable
from functools import partial

from streamiforest.kafka.clients.protocols import Partition
from streamiforest.kafka.partition_state import PartitionState
from streamiforest.kafka.state_store import StateStore
from streamiforest.notifications import NotificationDispatcher
from streamiforest.notifications.outbox import Outbox
from streamiforest.runtime.paging import describe_incident


class Notifier:
    """It outlives each connection, so that queued pages are delivered during a broker outage."""

    def __init__(self, dispatcher: NotificationDispatcher) -> None:
        self._dispatcher = dispatcher
        self._outboxes: dict[Partition, Outbox] = {}

    def restore_partition(self, state: PartitionState, store: StateStore) -> None:
        """Queue what the group has not delivered, and register the incidents that it has paged."""
        assert state.processor
        if not self._dispatcher.queues:
            return
        partition = state.partition
        outbox = self._outboxes.setdefault(partition, Outbox(self._dispatcher, f"{partition}:"))
        outbox.restore_state(store.get_outbox(partition), state.committed_offset)
        for incident in state.processor.detector.open_incidents:
            if incident.peak_severity > state.progress.unsent_severities.get(incident.number, 0):
                update = describe_incident(incident, state.create_incident_key)
                self._dispatcher.submit_update(update, is_replay=True)

    def release_incidents(self, state: PartitionState) -> None:
        """Stop refreshing the open incidents of a state that is discarded."""
        incidents = state.processor.detector.open_incidents if state.processor else ()
        self._dispatcher.release_incidents([state.create_incident_key(i.number) for i in incidents])

    def retain_partitions(self, partitions: Collection[Partition]) -> None:
        """Leave the notifications of all other partitions to their new owners."""
        for partition in self._outboxes.keys() - set(partitions):
            self._outboxes.pop(partition).discard_pending()

    def register_replayed_updates(self, state: PartitionState) -> None:
        # The warm-up of a new detector has incidents of which no one was ever paged.
        for update in state.incident_updates if state.is_restored else ():
            self._dispatcher.submit_update(update, is_replay=True)
        state.incident_updates.clear()

    def hold_updates(self, state: PartitionState, store: StateStore) -> None:
        """Save the state's new updates. Call it before their records are committed."""
        if outbox := self._outboxes.get(state.partition):
            outbox.add_updates(state.incident_updates, state.position)
            self.save_outboxes([state.partition], store)
        state.incident_updates.clear()

    def submit_updates(self, partition: Partition) -> None:
        """Queue the held updates. Call it after the commit."""
        if outbox := self._outboxes.get(partition):
            outbox.submit_updates()

    def save_outboxes(self, partitions: Iterable[Partition], store: StateStore) -> None:
        for partition in partitions:
            if outbox := self._outboxes.get(partition):
                outbox.save_changes(partial(store.write_outbox, partition))
