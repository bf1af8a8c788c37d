"""The service's state machine. Each input is logged and then applied; a restart replays the log."""

import logging
import sqlite3
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from streamiforest.errors import EventError, StreamiforestError
from streamiforest.events.field_paths import get_field_value
from streamiforest.notifications import NotificationDispatcher
from streamiforest.report.text import format_value
from streamiforest.runtime.field_values import list_field_values
from streamiforest.runtime.processor import ProcessedBatch, StreamCounts, StreamProcessor
from streamiforest.service.activity import ActivityHistory, RecentEvents
from streamiforest.service.alert_store import Alert, AlertStore
from streamiforest.service.event_log import (
    EventLog,
    EventsRecord,
    FollowedAlert,
    FollowedAlertsRecord,
    LabelsRecord,
    LogRecord,
    SettingsRecord,
    WatermarkRecord,
)
from streamiforest.service.request_decoding import EventRequest, decode_request
from streamiforest.service.state_directory import DATABASE_NAME, fork_checkpoint, write_checkpoint
from streamiforest.service.verdict_cache import (
    VerdictCache,
    normalize_event_id,
    normalize_event_ids,
)
from streamiforest.sources import Event, RecordBatch
from streamiforest.verdict import Incident, Verdict

logger = logging.getLogger("streamiforest.service")

_MAX_PENDING_STATEMENTS = 500
_INTERVAL_EVENT_BYTES = 256
_MAX_LIVE_ALERT_AGE_SECONDS = 300  # A followed topic's backlog is not current activity.

type EventResult = Verdict | EventError | None
"""None for an event that was added to an interval."""


class StorageError(StreamiforestError):
    """The state directory cannot be written. The input was not accepted."""


class RunnerState(msgspec.Struct):
    """The runner's part of a checkpoint."""

    instance_id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:8])
    """The prefix of incident keys, which differs after a cold start."""
    sequence: int = 0
    """The last log record that the checkpoint includes."""
    given_settings: dict[str, Any] = {}
    """The decision settings on the command line of the last start."""
    followed_topic: str | None = None
    followed_offsets: list[tuple[int, int]] = []
    """(partition, next offset) of the followed topic."""


class ServiceRunner:
    """Applies inputs to a `StreamProcessor` and the alert store. Use it from one thread.

    The order for each input is: append to the log, apply, queue notifications, reply. The
    constructor replays the log from the checkpoint that `processor` was restored from.
    """

    def __init__(
        self,
        directory: Path,
        processor: StreamProcessor,
        dispatcher: NotificationDispatcher,
        max_alerts: int,
    ) -> None:
        self.directory = directory
        self.processor = processor
        self.state = msgspec.convert(processor.runner_state.get("serve", {}), RunnerState)
        self.checkpoint_sequence = self.state.sequence
        self.followed_offsets = dict(self.state.followed_offsets)
        self.store = AlertStore(directory / DATABASE_NAME, max_alerts)
        self.event_log = EventLog(directory, self.state.sequence)
        self.activity = ActivityHistory()
        self._unpublished_counts = StreamCounts()
        self.storage_problem: str | None = None
        self.last_input_time: float | None = None
        self.last_rejection: str | None = None
        settings = processor.settings
        self._dispatcher = dispatcher
        self._id_field, self._group_fields = settings.event_id, settings.group_fields
        self._recent_events = RecentEvents(settings.group_fields, bool(settings.by_fields))
        self._cache = VerdictCache()
        self._is_store_failing = False
        self._time = 0.0
        for verdicts in self.store.read_verdicts():
            self._cache.add_verdicts(verdicts)
        self._replay_log()

    def submit_events(
        self, requests: Sequence[EventRequest], arrival_time: float | None = None
    ) -> list[EventResult]:
        """Log, score and learn the events of `requests`, and return one result for each."""
        items = [item for request in requests for item in request.items]
        event_ids, retries = self._get_event_ids(items), {}
        if event_ids and (cached := self._cache.verdicts).keys() & event_ids:
            retries = {i: cached[key] for i, key in enumerate(event_ids) if key in cached}
        if len(retries) == len(items):
            return list(retries.values())
        record = EventsRecord([request.body for request in requests], list(retries))
        self._append_record(record, arrival_time or time.time())
        self.last_input_time = self._time
        results = self._apply_events(record, items, event_ids)
        for index, verdict in retries.items():
            results[index] = verdict
        return results

    def submit_record(self, record: LogRecord) -> None:
        """Log and apply any input other than events."""
        self._append_record(record, time.time())
        self._apply_record(record)

    def pop_counts(self) -> StreamCounts:
        """Return the counts since the last call."""
        counts, self._unpublished_counts = self._unpublished_counts, StreamCounts()
        counts += self.processor.pop_deferred_counts()
        return counts

    def format_incident_key(self, incident_number: int) -> str:
        return f"{self.state.instance_id}-{incident_number}"

    def commit_store(self) -> None:
        """Commit the store's buffer. While that fails, inputs are refused."""
        try:
            self.store.commit_writes()
        except sqlite3.Error as error:
            self._is_store_failing = True
            raise self.record_storage_error(error) from None
        self._is_store_failing = False

    def write_checkpoint(self) -> None:
        """Write a checkpoint in this thread, as at startup and exit."""
        self._prepare_checkpoint()
        self._finish_checkpoint(
            partial(write_checkpoint, self.directory, self.processor.export_state())
        )

    def begin_checkpoint(self) -> Callable[[], None]:
        """Start a background checkpoint. The returned function finishes it, in any thread."""
        self._prepare_checkpoint()
        install_checkpoint = fork_checkpoint(self.directory, self.processor.export_state)
        return partial(self._finish_checkpoint, install_checkpoint)

    def sync_files(self) -> None:
        """Make what has been accepted safe from a power failure. May run in any thread."""
        self.event_log.sync_segments()
        self.store.sync_database()

    def record_storage_error(self, error: Exception) -> StorageError:
        problem = f"cannot write to the state directory: {error}"
        if self.storage_problem is None:
            logger.error("%s", problem)
        self.storage_problem = problem
        return StorageError(problem)

    def close(self) -> None:
        self.event_log.close()
        self.store.close()

    def _prepare_checkpoint(self) -> None:
        self.commit_store()
        self.event_log.start_segment()
        self.state.sequence = self.event_log.last_sequence
        self.state.followed_offsets = list(self.followed_offsets.items())
        self.processor.runner_state["serve"] = msgspec.to_builtins(self.state)

    def _finish_checkpoint(self, install_checkpoint: Callable[[], None]) -> None:
        install_checkpoint()
        self.sync_files()
        self.event_log.delete_old_segments()
        self.checkpoint_sequence = self.state.sequence

    def _replay_log(self) -> None:
        for record_time, record in self.event_log.replay_records():
            self._begin_record(record_time)
            try:
                self._apply_record(record)
            except Exception as error:  # It failed at the same point when it was accepted.
                logger.info("log record %d fails again: %s", self.event_log.last_sequence, error)
        if replayed_count := self.event_log.last_sequence - self.checkpoint_sequence:
            logger.info("replayed %d log records", replayed_count)
        self.activity = ActivityHistory()
        self.pop_counts()
        if self.store.sequence > self.event_log.last_sequence:
            logger.warning("the end of the event log was lost, as after a power failure")
            self.event_log.last_sequence = self.store.sequence
            self.write_checkpoint()

    def _append_record(self, record: LogRecord, record_time: float) -> None:
        if self._is_store_failing or self.store.pending_count > _MAX_PENDING_STATEMENTS:
            self.commit_store()
        try:
            self.event_log.append_record(record_time, record)
        except OSError as error:
            raise self.record_storage_error(error) from None
        self._begin_record(record_time)

    def _begin_record(self, record_time: float) -> None:
        self._time = record_time
        # The store commits more often than checkpoints are written, so it may be ahead in a replay.
        self._is_new_to_store = self.event_log.last_sequence > self.store.sequence
        if self._is_new_to_store:
            self.store.sequence = self.event_log.last_sequence

    def _apply_record(self, record: LogRecord) -> None:
        match record:
            case EventsRecord(bodies):
                items = [item for body in bodies for item in decode_request(body).items]
                self._apply_events(record, items, self._get_event_ids(items))
            case LabelsRecord(labels):
                for label in labels:
                    if self._is_new_to_store:
                        self.store.add_label(label, self._time)
                    if label.event_id is not None and self.processor.detector.settings.event_id:
                        self.processor.learn_label(label.event_id, label.is_anomaly)
            case SettingsRecord(settings):
                self.processor.update_settings(**settings)
            case WatermarkRecord(until):
                self._record_batch(self.processor.close_intervals(until), 0)
            case FollowedAlertsRecord(encoded_alerts, next_offsets):
                self.followed_offsets = next_offsets
                for alert in msgspec.json.decode(encoded_alerts, type=list[FollowedAlert]):
                    self._apply_followed_alert(alert)

    def _get_event_ids(self, items: Sequence[Event | EventError]) -> list[str | None]:
        if not self._id_field:
            return []
        events = [item if type(item) is dict else {} for item in items]
        return normalize_event_ids(list_field_values(events, self._id_field))

    def _apply_events(
        self, record: EventsRecord, items: list[Any], event_ids: list[str | None]
    ) -> list[EventResult]:
        """Return the result of each item, except at `record.retry_indices`."""
        self._recent_events.record_input_size(sum(map(len, record.bodies)))
        has_repeated_id = len(set(event_ids)) < len(event_ids)
        if not (record.retry_indices or has_repeated_id or EventError in map(type, items)):
            return self._process_events(items, event_ids)

        results, retry_indices = list(items), set(record.retry_indices)
        first_indices: dict[str | None, int] = {}
        pending_indices: list[int] = []

        def process_pending_events() -> None:
            pending_ids = [event_ids[index] for index in pending_indices if event_ids]
            outcomes = self._process_events([items[i] for i in pending_indices], pending_ids)
            for index, outcome in zip(pending_indices, outcomes, strict=True):
                results[index] = outcome
            pending_indices.clear()

        for index, event_id in enumerate(event_ids or [None] * len(items)):
            if isinstance(items[index], EventError):
                self._record_rejection(items[index])
            elif index not in retry_indices:
                first_index = first_indices.get(event_id)
                # A repeated id is a retry only if its first event is accepted.
                if first_index is not None and results[first_index] is items[first_index]:
                    process_pending_events()
                if first_index is not None and not isinstance(results[first_index], EventError):
                    results[index] = results[first_index]
                    continue
                pending_indices.append(index)
                if event_id is not None:
                    first_indices[event_id] = index
        process_pending_events()
        return results

    def _process_events(self, events: list[Event], event_ids: list[str | None]) -> list[Any]:
        """Score and learn `events`, and return their results."""
        results: list[Any]
        if len(events) == 1 and not self.processor.aggregator:
            try:
                verdict, ended_incidents = self.processor.process_event(events[0])
            except EventError as error:
                self._record_rejection(error)
                return [error]
            results = [verdict]
            self._record_verdicts(events, results, [0] * verdict.is_anomaly, ended_incidents, 1)
        else:
            batch = self.processor.process_batch(RecordBatch(events, range(len(events))))
            rejections = batch.records.rejections
            accepted_count = len(events) - len(rejections)
            self._record_batch(batch, accepted_count)
            results = [None] * accepted_count if self.processor.aggregator else [*batch.verdicts]
            for index, cause, _ in rejections:
                results.insert(index, EventError(cause))
                self.last_rejection = cause
        if event_ids and self._is_new_to_store:
            accepted = {
                event_id: result
                for event_id, result in zip(event_ids, results, strict=True)
                if event_id and type(result) is not EventError
            }
            self._cache.add_verdicts(accepted)
            self.store.add_verdicts(accepted)
        return results

    def _record_rejection(self, error: EventError) -> None:
        self._unpublished_counts.rejected_count += 1
        self.last_rejection = str(error)

    def _record_batch(self, batch: ProcessedBatch, input_count: int) -> None:
        self._unpublished_counts += batch.counts
        events, alert_indices = batch.records.events, batch.find_alert_indices()
        if self.processor.aggregator:  # Interval events also arise without input.
            self._recent_events.record_input_size(_INTERVAL_EVENT_BYTES * len(events))
        self._record_verdicts(
            events, batch.verdicts, alert_indices, batch.ended_incidents, input_count
        )

    def _record_verdicts(
        self,
        events: Sequence[Event],
        verdicts: Sequence[Verdict],
        alert_indices: list[int],
        ended_incidents: Sequence[Incident],
        input_count: int,
    ) -> None:
        if not self._is_new_to_store:
            self._recent_events.add_events(events)
            return
        self.activity.add_events(input_count, verdicts)
        start_index = 0
        for index in alert_indices:
            self._recent_events.add_events(events[start_index:index])
            event, verdict, start_index = events[index], verdicts[index], index
            self._record_alert(
                event,
                verdict,
                self.format_incident_key(verdict.incident) if verdict.incident else None,
                self._time,
                self.store.event_count + index + 1,
                self._recent_events.build_context(event, verdict),
            )
        self._recent_events.add_events(events[start_index:])
        self.store.event_count += len(verdicts)
        for incident in ended_incidents:
            incident_key = self.format_incident_key(incident.number)
            assert incident.outcome is not None
            self.store.end_incident(incident_key, incident.outcome)
            self._dispatcher.submit_end(incident_key, incident.outcome)

    def _apply_followed_alert(self, alert: FollowedAlert) -> None:
        self.last_input_time = alert.time
        if not self._is_new_to_store or alert.source in self._cache.verdicts:
            return
        if alert.source is not None:
            self._cache.add_verdicts({alert.source: None})
            self.store.add_verdicts({alert.source: None})
        self._record_alert(alert.event, alert.verdict, alert.incident_key, alert.time)

    def _record_alert(
        self,
        event: Event,
        verdict: Verdict,
        incident_key: str | None,
        alert_time: float,
        event_number: int | None = None,
        context: Any = None,
    ) -> None:
        event_id = self._id_field and normalize_event_id(get_field_value(event, self._id_field))
        group_values = {
            field: format_value(value, 200)
            for field in self._group_fields
            if (value := get_field_value(event, field)) is not None
        }
        self.store.add_alert(
            Alert(
                event_number,
                alert_time,
                event,
                verdict,
                event_id,
                incident_key,
                group_values,
                context,
            )
        )
        if alert_time > self._time - _MAX_LIVE_ALERT_AGE_SECONDS:
            self.activity.add_alert(self.store.alert_count, verdict.score)
        if incident_key:  # In a replay, the dispatcher's journal knows what was sent already.
            reasons = [reason.text for reason in verdict.reasons]
            self._dispatcher.submit_page(incident_key, verdict.severity, reasons, group_values)
