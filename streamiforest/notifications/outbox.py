"""Saves a stream's undelivered notifications beside its state, so that a crash loses none."""

import logging
from collections.abc import Callable, Iterable

import msgspec

from streamiforest.notifications.dispatcher import NotificationDispatcher
from streamiforest.notifications.journal import JournalEntry
from streamiforest.notifications.notification import IncidentUpdate

logger = logging.getLogger("streamiforest.notifications")


class _OutboxState(msgspec.Struct):
    queued_entries: list[tuple[str, JournalEntry]] = []
    """What each channel, by name, has not accepted yet."""
    updates: list[IncidentUpdate] = []
    """Not submitted yet. They are valid once the stream is committed up to `position`."""
    position: int = 0


class Outbox:
    """The transactional outbox of one stream, whose incident keys begin with `key_prefix`.

    Call `add_updates` and `save_changes`, then commit the stream, and then call `submit_updates`.
    Call `save_changes` periodically too: a restart repeats what was delivered since the last call.
    """

    def __init__(self, dispatcher: NotificationDispatcher, key_prefix: str = "") -> None:
        self._dispatcher = dispatcher
        self._key_prefix = key_prefix
        self._state = _OutboxState()
        self._saved_data = b""
        self._saved_dequeued_count: int | None = dispatcher.dequeued_count

    @property
    def has_updates(self) -> bool:
        """Whether updates are waiting for a commit."""
        return bool(self._state.updates)

    def restore_state(self, data: bytes, committed_position: int) -> None:
        """Continue from the `data` of the last `save_changes`, by this process or another."""
        if data != self._saved_data:  # Otherwise the dispatcher's queues are more recent.
            try:
                self._state = msgspec.json.decode(data or b"{}", type=_OutboxState)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                logger.warning("cannot read the queued notifications: %s", error)
            self._dispatcher.restore_entries(self._state.queued_entries)
        if self._state.position > committed_position:
            self._state.updates = []
        self._saved_data = data
        self.submit_updates()
        self._saved_dequeued_count = None

    def add_updates(self, updates: Iterable[IncidentUpdate], position: int) -> None:
        """Hold `updates` until the stream has been committed up to `position`."""
        for update in updates:
            if update.outcome and not self._is_paged(update.incident_key):
                continue
            self._state.updates.append(update)
            self._state.position, self._saved_dequeued_count = position, None

    def submit_updates(self) -> None:
        """Queue the held updates for delivery."""
        for update in self._state.updates:
            if update.outcome and not self._dispatcher.has_incident(update.incident_key):
                page = msgspec.structs.replace(update, outcome=None)  # Sent before a restart.
                self._dispatcher.submit_update(page, is_replay=True)
            self._dispatcher.submit_update(update)
            self._saved_dequeued_count = None
        self._state.updates = []

    def save_changes(self, write_data: Callable[[bytes], None]) -> None:
        """Call `write_data` if the state has changed; with b"" if nothing is undelivered."""
        if (count := self._dispatcher.dequeued_count) == self._saved_dequeued_count:
            return
        state = self._state
        state.queued_entries = self._dispatcher.list_pending_entries(self._key_prefix)
        data = msgspec.json.encode(state) if state.queued_entries or state.updates else b""
        if data != self._saved_data:
            write_data(data)
        self._saved_data, self._saved_dequeued_count = data, count

    def discard_pending(self) -> None:
        """Leave the undelivered notifications to the process that has taken over the stream."""
        self._dispatcher.discard_pending(self._key_prefix)

    def _is_paged(self, incident_key: str) -> bool:
        held_keys = (update.incident_key for update in reversed(self._state.updates))
        return self._dispatcher.has_incident(incident_key) or incident_key in held_keys
