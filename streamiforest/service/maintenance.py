"""The service's periodic work: commits, disk flushes, checkpoints, intervals and metrics."""

import asyncio
import contextlib
import logging
import sqlite3
import time

from streamiforest.errors import SettingsError
from streamiforest.runtime.metrics import Metrics
from streamiforest.service.event_log import WatermarkRecord
from streamiforest.service.runner import ServiceRunner, StorageError
from streamiforest.service.state_directory import CHECKPOINT_NAME

logger = logging.getLogger("streamiforest.service")

CHECKPOINT_INTERVAL_SECONDS = 300.0
CHECKPOINT_LOG_BYTES = 64 * 2**20
_TICK_SECONDS = 0.25
_RETRY_DELAY_RATIO = 3  # To the duration of a failed checkpoint.
_SYNC_INTERVAL_SECONDS = 1.0


class Maintenance:
    """Its two loops run on the event loop, and pass blocking disk calls to a thread."""

    def __init__(self, runner: ServiceRunner, metrics: Metrics) -> None:
        self.metrics = metrics
        self.field_problems: list[str] = []
        self._runner = runner
        self._start_time = time.time()

    async def run_bookkeeping_loop(self) -> None:
        runner = self._runner
        while True:
            with contextlib.suppress(StorageError):
                idle_seconds = time.time() - (runner.last_input_time or self._start_time)
                if (until := runner.processor.get_idle_watermark(idle_seconds)) is not None:
                    runner.submit_record(WatermarkRecord(until))
                runner.commit_store()
            self.publish_statistics()
            await asyncio.sleep(_TICK_SECONDS)

    async def run_storage_loop(self) -> None:
        runner = self._runner
        checkpoint_time, synced_sequence = time.monotonic(), runner.checkpoint_sequence
        checkpoint_bytes = 0  # The log may grow as large, which bounds write amplification.
        while True:
            await asyncio.sleep(_SYNC_INTERVAL_SECONDS)
            start_time = time.monotonic()
            sequence = runner.event_log.last_sequence
            is_checkpoint_due = sequence > runner.checkpoint_sequence and (
                runner.event_log.segment_bytes > max(CHECKPOINT_LOG_BYTES, checkpoint_bytes)
                or time.monotonic() > checkpoint_time + CHECKPOINT_INTERVAL_SECONDS
            )
            try:
                # After a storage error, a checkpoint frees the log's space, and tests the disk.
                if is_checkpoint_due or runner.storage_problem:
                    await asyncio.to_thread(runner.begin_checkpoint())
                    checkpoint_time = time.monotonic()
                    checkpoint_bytes = (runner.directory / CHECKPOINT_NAME).stat().st_size
                    if runner.storage_problem:
                        logger.info("the state directory is writable again")
                    runner.storage_problem = None
                elif sequence > synced_sequence:
                    await asyncio.to_thread(runner.sync_files)
                    self._check_fields()
                synced_sequence = sequence
            except (OSError, sqlite3.Error) as error:
                runner.record_storage_error(error)
                await asyncio.sleep(_RETRY_DELAY_RATIO * (time.monotonic() - start_time))
            except StorageError:
                pass

    def publish_statistics(self) -> None:
        runner, detector = self._runner, self._runner.processor.detector
        runner.activity.publish_pending(time.time(), detector.alert_threshold)
        self.metrics.record_counts(runner.pop_counts())
        self.metrics.update_gauges(detector)

    def _check_fields(self) -> None:
        """Log each new problem. Unlike a file run, the service keeps answering its clients."""
        processor, problems = self._runner.processor, []
        try:
            if processor.detector.field_roles:
                processor.check_fields()
        except SettingsError as error:
            problems = str(error).split("\n")
        if len(problems) > len(self.field_problems):
            logger.error("%s", "\n".join(problems))
        self.field_problems = problems
