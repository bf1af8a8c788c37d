"""Records what each channel has been sent, so that a restart neither loses nor repeats it."""

import logging
import os
import sqlite3
import threading
from pathlib import Path
from typing import NamedTuple

import msgspec

from streamiforest.notifications.notification import Notification

logger = logging.getLogger("streamiforest.notifications")

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS entries (
    channel_name TEXT, incident_key TEXT, entry BLOB, UNIQUE (channel_name, incident_key));
"""


class JournalEntry(NamedTuple):
    """The delivery state of one incident on one channel."""

    notification: Notification
    """The latest: a page, or the end."""
    is_page_pending: bool
    is_end_pending: bool


class DeliveryJournal:
    """The last `max_entries` entries, in SQLite. It is thread-safe.

    A write that fails, as on a full disk, is logged and does not stop the delivery.
    """

    def __init__(self, path: Path, max_entries: int) -> None:
        os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
        self._max_entries = max_entries
        self._lock = threading.Lock()
        self._is_failing = False
        self._connection: sqlite3.Connection | None = sqlite3.connect(path, check_same_thread=False)
        self._previous_rows: list[tuple[str, bytes]] = []
        try:
            self._connection.executescript(_SCHEMA)
            sql = "SELECT channel_name, entry FROM entries ORDER BY rowid"
            self._previous_rows = self._connection.execute(sql).fetchall()
        except sqlite3.Error as error:
            logger.warning("cannot read %s: %s; queued notifications may be lost", path, error)

    def pop_previous_entries(self) -> list[tuple[str, JournalEntry]]:
        """Return (channel name, entry) for what earlier processes recorded, oldest first."""
        rows, self._previous_rows = self._previous_rows, []
        return [(name, msgspec.json.decode(entry, type=JournalEntry)) for name, entry in rows]

    def write_entry(self, channel_name: str, entry: JournalEntry) -> None:
        """Replace the incident's entry. It survives SIGKILL once this returns."""
        row = (channel_name, entry.notification.incident_key, msgspec.json.encode(entry))
        with self._lock:
            if self._connection is None:  # A request outlasted the shutdown timeout.
                return
            try:
                with self._connection as connection:
                    cursor = connection.execute("REPLACE INTO entries VALUES (?, ?, ?)", row)
                    expired_row = (cursor.lastrowid or 0) - self._max_entries
                    connection.execute("DELETE FROM entries WHERE rowid <= ?", (expired_row,))
                self._is_failing = False
            except sqlite3.Error as error:
                if not self._is_failing:
                    logger.warning("cannot record the delivery of notifications: %s", error)
                self._is_failing = True

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None
