"""State files: locking, loading, reconciling with given settings, and scheduling of saves."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import filelock

from streamiforest.errors import SettingsError, SnapshotError
from streamiforest.runtime.processor import StreamProcessor
from streamiforest.serialization.container import AnyPath, write_atomically
from streamiforest.settings import DECISION_SETTINGS, Settings, parse_duration
from streamiforest.sinks.json_lines import encode_value

_MUTABLE_SETTINGS = (*DECISION_SETTINGS, "time_format")
_UNORDERED_SETTINGS = ("fields", "ignore")
# After a save, work for this many times as long, so that a large state cannot dominate the run.
_WORK_TO_SAVE_RATIO = 10


def load_processor(path: AnyPath) -> StreamProcessor:
    """Open a file that any command's `state`, or `Detector.save`, has written."""
    try:
        return StreamProcessor.restore_state(Path(path).read_bytes())
    except SnapshotError as error:
        raise SnapshotError(f"{path}: {error}") from None


def apply_given_settings(
    processor: StreamProcessor, given_settings: Mapping[str, Any], interval: str | None = None
) -> None:
    """Apply the given decision settings and `time_format` to a restored processor.

    Raises SettingsError, and changes nothing, if `interval` or a given model setting differs.
    """
    if interval is not None:
        saved_seconds = processor.aggregator and processor.aggregator.interval_seconds
        if parse_duration(interval, "interval") != saved_seconds:
            raise _create_conflict_error("interval", processor.interval, interval)
    given = Settings.read(given_settings)
    changes = {name: value for name, value in given_settings.items() if name in _MUTABLE_SETTINGS}
    for name in given_settings:
        new_value, saved_value = getattr(given, name), getattr(processor.settings, name)
        if name == "ignore" and processor.label_field in saved_value:  # A backtest added it.
            new_value = (*new_value, processor.label_field)
        if name in _UNORDERED_SETTINGS:
            new_value, saved_value = sorted(set(new_value)), sorted(set(saved_value))
        if new_value != saved_value and name not in changes:
            raise _create_conflict_error(name, saved_value, new_value)
    if any(getattr(given, name) != getattr(processor.settings, name) for name in changes):
        processor.update_settings(**changes)


def _create_conflict_error(name: str, saved_value: object, new_value: object) -> SettingsError:
    return SettingsError(
        f"the state was saved with `{name}` {encode_value(saved_value).decode()}, not "
        f"{encode_value(new_value).decode()}; leave that setting out to keep it, or start with a "
        "new state"
    )


def get_sibling_path(state_path: str, extension: str) -> Path:
    """Return the path of a hidden file that belongs to the state file at `state_path`."""
    directory, name = os.path.split(os.path.realpath(state_path))
    return Path(directory, f".{name}.{extension}")


@contextmanager
def lock_state_file(path: str) -> Iterator[None]:
    """Hold the lock on a state file, or raise SettingsError if another process has it.

    The lock is on a file beside it, since each save replaces the state file. The operating system
    releases the lock when the process ends, however it ends.
    """
    try:
        lock = filelock.FileLock(get_sibling_path(path, "lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise SettingsError(f"`state` {path} is in use by another run") from None
    with lock:
        yield


class CheckpointWriter:
    """Saves a processor to `path`, and says when the next periodic save is due."""

    def __init__(self, path: str, interval_seconds: float) -> None:
        self._path = path
        self._interval_seconds = interval_seconds
        self._last_save_time = time.monotonic()
        self._last_save_seconds = 0.0

    def is_save_due(self, is_urgent: bool) -> bool:
        """Return whether to save now. An urgent save does not wait for the interval."""
        delay_seconds = max(
            0.0 if is_urgent else self._interval_seconds,
            _WORK_TO_SAVE_RATIO * self._last_save_seconds,
        )
        return time.monotonic() >= self._last_save_time + delay_seconds

    def save_checkpoint(self, processor: StreamProcessor) -> None:
        """Replace the file atomically."""
        start_time = time.monotonic()
        write_atomically(self._path, processor.export_state())
        self._last_save_time = time.monotonic()
        self._last_save_seconds = self._last_save_time - start_time
