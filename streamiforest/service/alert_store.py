"""Writes alerts, incidents, labels and cached verdicts to SQLite, with bounded retention.

The tables are a projection of the event log. Writes are buffered, and each transaction records the
last log record that it covers, so that a replay applies each record exactly once.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from streamiforest.report.sampled_events import MAX_EVENT_BYTES, copy_event
from streamiforest.service import verdict_cache
from streamiforest.service.event_log import Label
from streamiforest.sinks.json_lines import encode_value
from streamiforest.sources.json_lines import exceeds_max_depth
from streamiforest.verdict import Verdict

MAX_DATABASE_BYTES = 2**30

# Contexts have their own table so that a search does not read them.
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 4000;
PRAGMA journal_size_limit = 16777216;
CREATE TABLE IF NOT EXISTS progress (
    id INTEGER PRIMARY KEY, sequence INTEGER, event_count INTEGER, alert_count INTEGER);
CREATE TABLE IF NOT EXISTS alerts (
    id INTEGER PRIMARY KEY, event_number INTEGER, received_time REAL, label INTEGER,
    severity REAL, event_id TEXT, incident_key TEXT, group_values TEXT, reason_fields TEXT,
    reason_texts TEXT, event TEXT, verdict TEXT);
CREATE TABLE IF NOT EXISTS contexts (alert_id INTEGER PRIMARY KEY, context TEXT);
CREATE INDEX IF NOT EXISTS alerts_by_label ON alerts (label);
CREATE INDEX IF NOT EXISTS alerts_by_event_id ON alerts (event_id) WHERE event_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS alerts_by_incident ON alerts (incident_key);
CREATE INDEX IF NOT EXISTS alerts_by_group ON alerts (group_values);
CREATE TABLE IF NOT EXISTS incidents (
    key TEXT UNIQUE, number INTEGER, group_values TEXT, start_time REAL, last_time REAL,
    last_alert_id INTEGER, alert_count INTEGER, peak_severity REAL, reason TEXT, outcome TEXT);
CREATE INDEX IF NOT EXISTS incidents_by_last_alert ON incidents (last_alert_id);
CREATE INDEX IF NOT EXISTS open_incidents
    ON incidents (last_alert_id, peak_severity) WHERE outcome IS NULL;
CREATE TABLE IF NOT EXISTS labels (event_id TEXT UNIQUE, is_anomaly INTEGER, received_time REAL);
CREATE TABLE IF NOT EXISTS verdict_blocks (stop_index INTEGER PRIMARY KEY, verdicts BLOB);
"""
_INSERT_ALERT = """
INSERT INTO alerts VALUES (
    :id, :event_number, :time, (SELECT is_anomaly FROM labels WHERE event_id = :event_id),
    :severity, :event_id, :incident_key, :group_values, :reason_fields, :reason_texts, :event,
    :verdict)
"""
_UPDATE_INCIDENT = """
INSERT INTO incidents VALUES (
    :incident_key, :incident, :group_values, :time, :time, :id, 1, :severity, :reason, NULL)
ON CONFLICT (key) DO UPDATE SET
    last_time = :time, last_alert_id = :id, alert_count = alert_count + 1,
    reason = CASE WHEN :severity > peak_severity THEN :reason ELSE reason END,
    peak_severity = max(peak_severity, :severity)
"""


class Alert(msgspec.Struct):
    event_number: int | None
    """The position among the scored events, from 1. None for an alert from Kafka."""
    time: float
    event: dict[str, Any]
    verdict: Verdict
    event_id: str | None
    incident_key: str | None
    group_values: dict[str, str]
    context: Any = None


class AlertStore:
    """The only writer of the database. It keeps the last `max_alerts` alerts and labels."""

    def __init__(self, path: Path, max_alerts: int) -> None:
        self.path = path
        self._max_alerts = max_alerts
        # SQLite gives its WAL and shared-memory files the mode of the database.
        os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
        self._connection = sqlite3.connect(path)
        self._connection.executescript(_SCHEMA)
        row = self._connection.execute("SELECT * FROM progress").fetchone() or (0, 0, 0, 0)
        self.sequence: int = row[1]
        """The last log record that has been applied."""
        self.event_count: int = row[2]
        self.alert_count: int = row[3]
        self._committed_sequence = self.sequence
        self._statements: list[tuple[str, Any]] = []
        self._verdicts: dict[str, Verdict | None] = {}

    @property
    def pending_count(self) -> int:
        """The approximate size of the write buffer, in statements."""
        return len(self._statements) + len(self._verdicts) // 16

    def add_alert(self, alert: Alert) -> None:
        verdict = alert.verdict
        self.alert_count += 1
        values = {
            "id": self.alert_count,
            "event_number": alert.event_number,
            "time": alert.time,
            "severity": verdict.severity,
            "event_id": alert.event_id,
            "incident": verdict.incident,
            "incident_key": alert.incident_key,
            "group_values": _encode_json(alert.group_values),
            "reason": verdict.reasons[0].text if verdict.reasons else "",
            "reason_fields": _encode_json([reason.field for reason in verdict.reasons]),
            "reason_texts": _encode_json([reason.text for reason in verdict.reasons]),
            "event": _encode_bounded_event(alert.event, verdict),
            "verdict": _encode_json(verdict),
            "context": _encode_json(alert.context),
        }
        self._statements.append((_INSERT_ALERT, values))
        self._statements.append(("INSERT INTO contexts VALUES (:id, :context)", values))
        if alert.incident_key is not None:
            self._statements.append((_UPDATE_INCIDENT, values))

    def end_incident(self, incident_key: str, outcome: str) -> None:
        sql = "UPDATE incidents SET outcome = ? WHERE key = ?"
        self._statements.append((sql, (outcome, incident_key)))

    def add_label(self, label: Label, time: float) -> None:
        event_id = verdict_cache.normalize_event_id(label.event_id)
        if event_id is None:
            sql = "UPDATE alerts SET label = ? WHERE id = ?"
            self._statements.append((sql, (label.is_anomaly, label.alert_id)))
            return
        self._statements += [
            ("REPLACE INTO labels VALUES (?, ?, ?)", (event_id, label.is_anomaly, time)),
            ("UPDATE alerts SET label = ? WHERE event_id = ?", (label.is_anomaly, event_id)),
        ]

    def add_verdicts(self, verdicts: dict[str, Verdict | None]) -> None:
        self._verdicts |= verdicts

    def read_verdicts(self) -> Iterator[dict[str, Verdict | None]]:
        """Yield blocks of verdicts by event id, oldest first."""
        sql = "SELECT verdicts FROM verdict_blocks ORDER BY stop_index"
        return (verdict_cache.decode_verdicts(block) for (block,) in self._connection.execute(sql))

    def commit_writes(self) -> None:
        """Write the buffer in one transaction. After a sqlite3.Error the buffer is unchanged."""
        if self.sequence == self._committed_sequence:
            return
        with self._connection as connection:
            for sql, parameters in self._statements:
                connection.execute(sql, parameters)
            if self._statements:
                self._delete_expired_rows()
            if self._verdicts:
                self._write_verdict_block()
            progress = (self.sequence, self.event_count, self.alert_count)
            connection.execute("REPLACE INTO progress VALUES (0, ?, ?, ?)", progress)
        self._statements, self._verdicts = [], {}
        self._committed_sequence = self.sequence

    def sync_database(self) -> None:
        """Flush committed transactions to the disk. May run in any thread."""
        with closing(sqlite3.connect(self.path)) as connection:
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        # A checkpoint that a reader blocks does not flush the WAL. SQLite holds no lock on it.
        with open(f"{self.path}-wal", "rb") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        self._connection.close()

    def _query_number(self, sql: str) -> int:
        return self._connection.execute(sql).fetchone()[0] or 0

    def _write_verdict_block(self) -> None:
        execute = self._connection.execute
        stop_index = self._query_number("SELECT max(stop_index) FROM verdict_blocks")
        stop_index += len(self._verdicts)
        block = verdict_cache.encode_verdicts(self._verdicts)
        execute("INSERT INTO verdict_blocks VALUES (?, ?)", (stop_index, block))
        expired_index = stop_index - verdict_cache.CAPACITY
        execute("DELETE FROM verdict_blocks WHERE stop_index <= ?", (expired_index,))

    def _delete_expired_rows(self) -> None:
        execute, query_number = self._connection.execute, self._query_number
        expired_id = self.alert_count - self._max_alerts
        page_count = query_number("PRAGMA page_count") - query_number("PRAGMA freelist_count")
        if page_count * query_number("PRAGMA page_size") > MAX_DATABASE_BYTES:
            oldest_id = query_number("SELECT min(id) FROM alerts")
            expired_id = max(expired_id, oldest_id + (self.alert_count - oldest_id) // 20)
        execute("DELETE FROM alerts WHERE id <= ?", (expired_id,))
        execute("DELETE FROM contexts WHERE alert_id <= ?", (expired_id,))
        execute("DELETE FROM incidents WHERE last_alert_id <= ?", (expired_id,))
        expired_row = query_number("SELECT max(rowid) FROM labels") - self._max_alerts
        execute("DELETE FROM labels WHERE rowid <= ?", (expired_row,))


def _encode_json(value: Any) -> str:
    return encode_value(value).decode()


def _encode_bounded_event(event: dict[str, Any], verdict: Verdict) -> str:
    """Encode the event, or, if it is large or deep, its attributed fields and others that fit."""
    if not exceeds_max_depth([event]) and len(text := _encode_json(event)) <= MAX_EVENT_BYTES:
        return text
    return _encode_json(copy_event(0, None, None, event, verdict).decode_fields())
