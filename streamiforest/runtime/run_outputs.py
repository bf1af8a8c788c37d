"""Where a file run's results go: its output files, and its metrics and notifications."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

from streamiforest.evaluation import Evaluation
from streamiforest.runtime.checkpoint import get_sibling_path
from streamiforest.runtime.processor import ProcessedBatch, StreamProcessor
from streamiforest.runtime.run_config import FileRunConfig
from streamiforest.serialization.container import write_atomically
from streamiforest.sinks.json_lines import encode_incidents, encode_rejections
from streamiforest.sinks.output_file import OutputFile
from streamiforest.sinks.sink_factory import open_sink
from streamiforest.sources import STANDARD_INPUT, Source
from streamiforest.verdict import Verdict
lazy from streamiforest.notifications import NotificationDispatcher
lazy from streamiforest.notifications.outbox import Outbox
lazy from streamiforest.report import Report
lazy from streamiforest.runtime.metrics import Metrics
lazy from streamiforest.runtime.paging import describe_incident, list_incident_updates


class RunFiles:
    """The verdict sink, the rejects file, the incident log and the report; each is optional.

    Creating it truncates the files, and `cleanup` closes them.
    """

    def __init__(
        self, config: FileRunConfig, processor: StreamProcessor, source: Source, cleanup: ExitStack
    ) -> None:
        self._report_path = config.report
        self._position_unit = source.position_unit
        self._sink = self._report = None
        if config.write_options:
            options, has_intervals = config.write_options, bool(processor.interval)
            sink = open_sink(options, source.columns, source.position_unit, has_intervals)
            self._sink = cleanup.enter_context(sink)
        self._rejects, self._incident_log = (
            cleanup.enter_context(OutputFile(path)) if path else None
            for path in (config.rejects, config.ended_incidents)
        )
        if config.report:
            is_stdin = config.input == STANDARD_INPUT
            name = "standard input" if is_stdin else os.path.basename(config.input)
            self._report = Report(config.title or name, processor.detector)

    def write_batch(self, batch: ProcessedBatch, labels: list[bool | None] | None) -> None:
        """Write and flush a batch. `labels` are for the report."""
        if self._sink:
            self._sink.write_batch(batch)
        if self._incident_log and (incidents := batch.list_paged_ends()):
            self._incident_log.write_bytes(encode_incidents(incidents))
        if self._rejects and (rejections := batch.records.rejections):
            self._rejects.write_bytes(encode_rejections(rejections, self._position_unit))
        if self._report and len(batch):
            verdicts = cast(Sequence[Verdict], batch.verdict_batch)  # It has no errors.
            self._report.add(batch.records.events, verdicts, labels)

    def finish_verdicts(self) -> None:
        """Write what the sink has held back until the end."""
        if self._sink:
            self._sink.finish_output()

    def write_report(self, evaluation: Evaluation | None) -> None:
        if self._report and self._report_path:
            self._report.write(self._report_path, evaluation)


class RunMonitoring:
    """The metrics server and the notification dispatcher; each is optional.

    With `state`, undelivered notifications are kept in a file beside it.
    """

    def __init__(
        self,
        config: FileRunConfig,
        processor: StreamProcessor,
        create_key: Callable[[int], str],
        cleanup: ExitStack,
    ) -> None:
        self._create_key = create_key
        self._dispatcher = self._outbox = self._metrics = None
        self._outbox_path = get_sibling_path(config.state, "outbox") if config.state else None
        if config.notify:
            self._dispatcher = NotificationDispatcher(config.notify, is_durable=bool(config.state))
            self._outbox = Outbox(self._dispatcher)
            if self._outbox_path and self._outbox_path.exists():
                data = self._outbox_path.read_bytes()
                self._outbox.restore_state(data, processor.detector.n_events)
            for incident in processor.detector.open_incidents:  # So that their ends are sent.
                update = describe_incident(incident, create_key)
                self._dispatcher.submit_update(update, is_replay=True)
        if config.metrics_port is not None:
            metrics = self._metrics = Metrics()
            cleanup.enter_context(metrics.serve_http(config.metrics_host, config.metrics_port))
            if self._dispatcher:
                metrics.registry.register(self._dispatcher)

    @property
    def has_held_notifications(self) -> bool:
        """Whether `send_notifications` has anything to submit."""
        return bool(self._outbox and self._outbox.has_updates)

    def record_heartbeat(self) -> None:
        if self._metrics:
            self._metrics.record_heartbeat()

    def record_batch(self, processor: StreamProcessor, batch: ProcessedBatch) -> None:
        """Count a batch that has been written, and hold its notifications."""
        if self._metrics:
            self._metrics.record_counts(batch.counts)
            self._metrics.update_gauges(processor.detector)
        if self._outbox:
            updates = list_incident_updates(processor, batch, self._create_key)
            self._outbox.add_updates(updates, processor.detector.n_events)

    def save_outbox(self) -> None:
        """Save the notifications that are held or queued. Call it before each checkpoint."""
        if self._outbox and self._outbox_path:
            self._outbox.save_changes(partial(_write_outbox, self._outbox_path))

    def send_notifications(self) -> None:
        """Submit the held notifications. Call it once their batches are committed."""
        if self._outbox:
            self._outbox.submit_updates()
            self.save_outbox()

    def close_dispatcher(self, timeout_seconds: float) -> None:
        """Wait at most `timeout_seconds` for the submitted notifications to be delivered."""
        if self._dispatcher:
            self._dispatcher.close(timeout_seconds)
            self.save_outbox()


def _write_outbox(path: Path, data: bytes) -> None:
    if data:
        write_atomically(path, data)
    else:
        path.unlink(missing_ok=True)
