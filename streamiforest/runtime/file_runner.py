"""Runs a file or pipe through a processor: the loop of `score`, `evaluate` and `demo`."""

import os
import stat
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain

import msgspec

from streamiforest.errors import FieldWarning, SettingsError
from streamiforest.runtime import preflight
from streamiforest.runtime.backtest import Backtest, adapt_backtest_settings
from streamiforest.runtime.checkpoint import (
    CheckpointWriter,
    apply_given_settings,
    load_processor,
    lock_state_file,
)
from streamiforest.runtime.field_monitor import FieldMonitor
from streamiforest.runtime.input_cursor import (
    InputCursor,
    ProcessedRecordFilter,
    compute_record_hashes,
)
from streamiforest.runtime.output_checks import check_outputs
from streamiforest.runtime.processor import ProcessedBatch, StreamProcessor
from streamiforest.runtime.run_config import FileRunConfig, RunListener, RunStatistics
from streamiforest.runtime.run_outputs import RunFiles, RunMonitoring
from streamiforest.runtime.shutdown import ShutdownHandler
from streamiforest.schema.validation import list_named_fields
from streamiforest.settings import Settings
from streamiforest.sources import STANDARD_INPUT, ReadOptions, RecordBatch, Source, open_source

_STALLED_OUTPUT_TIMEOUT_SECONDS = 5.0
_NOTIFICATION_FLUSH_SECONDS = 10.0
_MIN_IDLE_SECONDS = 2.0  # A shorter wait may be only the reader or the producer being busy.
_MAX_LEADING_EMPTY_BATCHES = 8
_INPUT_HASH_COUNT = 1024
_RUNNER_NAME = "file"


class _FileRunnerState(msgspec.Struct):
    """What this runner adds to a checkpoint."""

    stream_id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:12])
    """The prefix of incident keys, which makes them unique across state files."""
    cursor: InputCursor | None = None
    input_hashes: list[int] = []
    """The `first_hashes` of the earliest and the latest inputs."""
    was_live: bool = False
    """Whether the input was a pipe that was still open when the state was saved."""


def run_file(config: FileRunConfig, listener: RunListener) -> RunStatistics:
    """Score an input to its end, or until a signal.

    Each batch is scored, written, checkpointed if that is due, and only then notified. So saved
    state never holds an event whose verdict was not written, even if this raises.
    """
    check_outputs(config)
    with ExitStack() as cleanup:
        if config.state:
            cleanup.enter_context(lock_state_file(config.state))
        # The runner checks the fields itself, and reports to the listener.
        cleanup.enter_context(warnings.catch_warnings(action="ignore", category=FieldWarning))
        run = _FileRun(config, listener, cleanup)
        try:
            run.process_input()
        except OSError:
            listener.show_unsaved_work(run.statistics)
            raise
    return run.statistics


class _FileRun:
    def __init__(self, config: FileRunConfig, listener: RunListener, cleanup: ExitStack) -> None:
        self.statistics = RunStatistics()
        self._config = config
        self._listener = listener
        self._cleanup = cleanup
        self._given_settings = config.given_settings
        if config.label is not None:
            self._given_settings = adapt_backtest_settings(config, config.label)
        self._is_restored = config.state is not None and os.path.exists(config.state)
        if config.state and self._is_restored:
            self._processor = load_processor(config.state)
            if config.label is None:  # A backtest may replace the state; see `_select_processor`.
                apply_given_settings(self._processor, self._given_settings, config.interval)
        else:
            settings = Settings.read(self._given_settings)
            self._processor = StreamProcessor.from_settings(settings, config.interval)
        self._runner_state = msgspec.convert(
            self._processor.runner_state.get(_RUNNER_NAME, {}), _FileRunnerState
        )
        self._is_live = not _is_regular_file(config.input)
        self._checkpoints: CheckpointWriter | None = None
        # A file is learned whole or not at all, unless `resume` can skip the part that is saved.
        if config.state and config.label is None and (self._is_live or config.resume):
            self._checkpoints = CheckpointWriter(config.state, config.checkpoint_interval)
        self._field_monitor = FieldMonitor(self._processor, listener)
        self._has_unsaved_input = False
        self._is_new_input = True
        self._expects_input = self._runner_state.was_live
        self._source = Source(iter(()))
        self._read_options = self._build_read_options()
        self._files: RunFiles | None = None
        self._backtest: Backtest | None = None
        self._shutdown = cleanup.enter_context(
            ShutdownHandler(
                timeout_seconds=_STALLED_OUTPUT_TIMEOUT_SECONDS,
                on_abort=lambda: listener.show_unsaved_work(self.statistics),
            )
        )
        self._monitoring = RunMonitoring(config, self._processor, self._create_key, cleanup)
        cleanup.callback(self._flush_notifications)

    def process_input(self) -> None:
        batches = self._read_batches()
        head: list[RecordBatch] = []
        for records in batches:
            head.append(records)
            if records.events or len(head) == _MAX_LEADING_EMPTY_BATCHES:
                break
        record_filter = self._select_processor(head[-1] if head else RecordBatch())
        self._check_input(head)
        if (label := self._config.label) is not None:
            delay, unit = self._config.label_delay, self._source.position_unit
            self._backtest = Backtest(self._processor, label, delay, unit)
        # Outputs are opened only now, so that a mistyped setting does not truncate them.
        self._open_files()
        start_time = time.perf_counter()
        for records in chain(head, batches):
            self._process_records(
                record_filter.drop_processed(records) if record_filter else records
            )
            self.statistics.elapsed_seconds = time.perf_counter() - start_time
            self._listener.show_progress(self.statistics, self._source.get_progress())
        self.statistics.signal_number = self._shutdown.signal_number
        if record_filter and not self.statistics.signal_number:
            record_filter.check_cursor_reached()
        self._finish_run()

    def _build_read_options(self) -> ReadOptions:
        settings, given = self._processor.settings, Settings.read(self._given_settings)
        roles = settings.roles | given.roles
        aggregator, detector = self._processor.aggregator, self._processor.detector
        saved_fields = aggregator.field_aggregations if aggregator else detector.field_roles
        label = [] if self._config.label is None else [self._config.label]
        return replace(
            self._config.read_options,
            text_columns=frozenset(name for name in roles if roles[name] in ("id", "text")),
            known_fields=frozenset(
                (*list_named_fields(settings), *list_named_fields(given), *saved_fields, *label)
            ),
        )

    def _read_batches(self) -> Iterator[RecordBatch]:
        """Yield the input's batches until a signal, and do the periodic work while waiting."""

        def read_source() -> Generator[RecordBatch]:  # Opening a pipe blocks too.
            with open_source(self._config.input, self._read_options) as self._source:
                self.statistics.position_unit = self._source.position_unit
                yield from self._source.batches

        def close_source() -> None:
            with suppress(ValueError):  # The reading thread is still blocked in the generator.
                batches.close()

        batches = read_source()
        self._cleanup.callback(close_source)
        last_input_time = time.monotonic()
        for records in self._shutdown.iterate_until_stopped(batches, self._is_live):
            self._monitoring.record_heartbeat()
            if records is None:
                self._close_idle_intervals(time.monotonic() - last_input_time)
                self._commit_progress()
            else:
                yield records
                if records.events:
                    last_input_time, self._expects_input = time.monotonic(), True

    def _close_idle_intervals(self, idle_seconds: float) -> None:
        # A batch job's producer may be slow to start, and a backtest's may pause. Neither says
        # anything about event time.
        aggregator = self._processor.aggregator
        if not (aggregator and self._expects_input and self._config.label is None):
            return
        if idle_seconds < min(_MIN_IDLE_SECONDS, aggregator.interval_seconds):
            return
        if (until := self._processor.get_idle_watermark(idle_seconds)) is not None:
            self._process_step(lambda stage: stage.close_intervals(until))

    def _select_processor(self, first_records: RecordBatch) -> ProcessedRecordFilter | None:
        """Choose the processor, now that the input is open. Return a filter if resuming it."""
        config, cursor, unit = self._config, self._runner_state.cursor, self._source.position_unit
        if not (cursor and first_records.events and cursor.matches_first_batch(first_records)):
            cursor = None
        if config.label is not None and (cursor or self._is_earlier_input(first_records)):
            # Scoring events that the model has learned would overstate every metric.
            if not (cursor and cursor.is_only_input):
                raise SettingsError(
                    f"`state` {config.state} has already learned this input, and others; "
                    "remove it, or give another path"
                )
            self._listener.show_note(f"replacing {config.state}, which was learned from this input")
            self._is_restored, self._runner_state, cursor = False, _FileRunnerState(), None
        if not self._is_restored:
            settings = preflight.apply_source_defaults(self._given_settings, self._source)
            if config.label is not None:  # Later runs on the saved model must not score it either.
                ignore = (*settings.ignore, config.label)
                settings = msgspec.structs.replace(settings, ignore=ignore)
            self._processor = StreamProcessor.from_settings(settings, config.interval)
        if config.label is not None:
            self._processor.label_field = config.label
        if config.label is not None and self._is_restored:
            apply_given_settings(self._processor, self._given_settings, config.interval)
        self._is_new_input = not (cursor and config.resume)
        if cursor and config.resume:
            self._listener.show_note(f"resuming after {unit} {cursor.position}")
            return ProcessedRecordFilter(cursor, unit)
        if cursor:
            self._listener.show_note(
                f"{config.state} has already learned an input that begins like this one, up to "
                f"{unit} {cursor.position}; `resume` would skip that part"
            )
        return None

    def _is_earlier_input(self, first_records: RecordBatch) -> bool:
        hashes = compute_record_hashes(first_records, 0) if first_records.events else []
        return not set(hashes).isdisjoint(self._runner_state.input_hashes)

    def _check_input(self, head: list[RecordBatch]) -> None:
        def read_again() -> Iterator[RecordBatch]:
            with open_source(self._config.input, self._read_options) as source:
                yield from source.batches

        can_reread = not self._is_live and self._config.input != STANDARD_INPUT
        lookahead = preflight.Lookahead(self._source, head, read_again if can_reread else None)
        self._field_monitor = FieldMonitor(self._processor, self._listener, can_reread)
        preflight.check_input(
            self._processor, self._given_settings, self._config.label, lookahead, self._listener
        )

    def _open_files(self) -> RunFiles:
        if self._files is None:
            self._files = RunFiles(self._config, self._processor, self._source, self._cleanup)
            self.statistics.has_started = True
        return self._files

    def _process_records(self, records: RecordBatch) -> None:
        self._show_source_notes()
        self._process_step(lambda stage: stage.process_batch(records), len(records.events))
        if records.events:
            self.statistics.last_position = records.positions[-1]
            if self._config.state:
                self._advance_cursor(records)
        self._commit_progress()

    def _process_step(
        self, step: Callable[[StreamProcessor | Backtest], ProcessedBatch], event_count: int = 0
    ) -> None:
        with self._shutdown.suspend_timeout():  # The first batch may compile the kernels.
            batch = step(self._backtest or self._processor)
        self._field_monitor.check_progress(event_count)
        labels = self._backtest.last_labels if self._backtest else None
        self._open_files().write_batch(batch, labels)
        for rejection in batch.records.rejections:
            self._listener.show_rejection(rejection, self._source.position_unit)
        if batch.counts.late_count and not self.statistics.counts.late_count:
            self._listener.show_note("dropping events that arrive after their interval has closed")
        self.statistics.counts += batch.counts
        self._monitoring.record_batch(self._processor, batch)
        self._has_unsaved_input |= bool(event_count or len(batch))

    def _advance_cursor(self, records: RecordBatch) -> None:
        if self._is_new_input or self._runner_state.cursor is None:
            self._runner_state.cursor = InputCursor.from_first_batch(records, not self._is_restored)
            self._runner_state.input_hashes += self._runner_state.cursor.first_hashes
            del self._runner_state.input_hashes[_INPUT_HASH_COUNT // 2 : -_INPUT_HASH_COUNT // 2]
            self._is_new_input = False
        self._runner_state.cursor.advance_past(records)

    def _commit_progress(self) -> None:
        """Save a checkpoint if one is due, and then send the notifications that it covers."""
        if self._checkpoints and self._has_unsaved_input:
            if self._checkpoints.is_save_due(is_urgent=self._monitoring.has_held_notifications):
                self._save_checkpoint(self._checkpoints, is_input_open=True)
            elif self._monitoring.has_held_notifications:
                return
        self._monitoring.send_notifications()

    def _save_checkpoint(self, writer: CheckpointWriter, is_input_open: bool) -> None:
        self._runner_state.was_live = self._is_live and is_input_open
        self._processor.runner_state[_RUNNER_NAME] = msgspec.to_builtins(self._runner_state)
        with self._shutdown.suspend_timeout():
            self._monitoring.save_outbox()
            writer.save_checkpoint(self._processor)
        self._has_unsaved_input = False
        self.statistics.checkpoint_position = self.statistics.last_position

    def _create_key(self, incident_number: int) -> str:
        return f"{self._runner_state.stream_id}-{incident_number}"

    def _finish_run(self) -> None:
        config, statistics = self._config, self.statistics
        self._show_source_notes()
        if self._processor.interval and not config.state:  # Otherwise the next run continues them.
            self._process_step(lambda stage: stage.close_intervals())
        self._listener.stop_progress()
        self._field_monitor.check_end(end_of_input=not statistics.signal_number)
        statistics.window_span = self._processor.detector.window_span
        self._open_files().finish_verdicts()
        # A run that was stopped before its first event has not verified its settings.
        if config.state and (
            self._is_restored or statistics.last_position or not statistics.signal_number
        ):
            self._save_checkpoint(
                CheckpointWriter(config.state, 0), is_input_open=bool(statistics.signal_number)
            )
        self._monitoring.send_notifications()
        with self._shutdown.suspend_timeout():
            evaluation = self._backtest.finish_evaluation(statistics) if self._backtest else None
            self._open_files().write_report(evaluation)

    def _flush_notifications(self) -> None:
        is_stopping = self._shutdown.signal_number is not None
        with self._shutdown.suspend_timeout():
            self._monitoring.close_dispatcher(
                _STALLED_OUTPUT_TIMEOUT_SECONDS if is_stopping else _NOTIFICATION_FLUSH_SECONDS
            )

    def _show_source_notes(self) -> None:
        while self._source.notes:
            self._listener.show_note(self._source.notes.pop(0))


def _is_regular_file(path: str) -> bool:
    return stat.S_ISREG(os.stat(sys.stdin.fileno() if path == STANDARD_INPUT else path).st_mode)
