"""Opens the service's state: a checkpoint, the event log that follows it, and the database."""

import errno
import gc
import os
import signal
import sqlite3
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from streamiforest.errors import SettingsError, SnapshotError
from streamiforest.serialization.container import write_atomically

CHECKPOINT_NAME = "checkpoint.state"
DATABASE_NAME = "alerts.sqlite3"
JOURNAL_NAME = "notifications.sqlite3"
_EXPORT_TIMEOUT_SECONDS = 600


@contextmanager
def lock_state_directory(directory: Path | None) -> Iterator[Path]:
    """Create and lock `directory`, or for None a temporary one that is deleted afterwards."""
    with ExitStack() as stack:
        if directory is None:
            temporary = tempfile.TemporaryDirectory(prefix="streamiforest-")
            directory = Path(stack.enter_context(temporary))
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if not any(directory.iterdir()) and directory.stat().st_uid == os.getuid():
            directory.chmod(0o700)
        try:
            lock = filelock.FileLock(directory / "lock", mode=0o600)
            stack.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            raise SettingsError(
                f"`state_directory` {directory} is in use by another process"
            ) from None
        for path in directory.glob(f".{CHECKPOINT_NAME}.*.tmp"):  # Left by a killed process.
            path.unlink()
        if not (directory / CHECKPOINT_NAME).exists() and any(directory.glob("events-*.log")):
            raise SnapshotError(f"{directory} has an event log but no {CHECKPOINT_NAME}")
        try:
            yield directory
        except sqlite3.Error as error:
            raise SnapshotError(f"{directory / DATABASE_NAME}: {error}") from None


def write_checkpoint(directory: Path, data: bytes) -> None:
    write_atomically(directory / CHECKPOINT_NAME, data)
    _sync_directory(directory)


def fork_checkpoint(directory: Path, export_state: Callable[[], bytes]) -> Callable[[], None]:
    """Export a copy-on-write image of the state in a child process, as Redis's BGSAVE does.

    Exporting a large model would otherwise delay requests by a second. The returned function waits
    for the child and then replaces the checkpoint, so an orphaned child replaces nothing.
    """
    descriptor, path = tempfile.mkstemp(".tmp", f".{CHECKPOINT_NAME}.", directory)
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process_id = os.fork()
        if not process_id:
            _write_and_exit(descriptor, export_state)
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)

    def install_checkpoint() -> None:
        if status := os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]):
            os.unlink(path)
            raise OSError(os.strerror(status) if status > 0 else signal.strsignal(-status))
        os.replace(path, directory / CHECKPOINT_NAME)
        _sync_directory(directory)

    return install_checkpoint


def _write_and_exit(descriptor: int, export_state: Callable[[], bytes]) -> None:
    """Run in the child. Its exit status is 0 or an errno."""
    status = errno.ECANCELED
    try:
        gc.disable()  # A finalizer could wait for a lock that another thread held at the fork.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXPORT_TIMEOUT_SECONDS)
        # The child must not keep the port, the connections or the directory's lock.
        os.closerange(3, descriptor)
        os.closerange(descriptor + 1, os.sysconf("SC_OPEN_MAX"))
        os.nice(5)
        with open(descriptor, "wb") as file:
            file.write(export_state())
            file.flush()
            os.fsync(descriptor)
        status = 0
    except OSError as error:
        status = error.errno or status
    finally:
        os._exit(status)


def _sync_directory(directory: Path) -> None:
    """Flush a rename to the disk, so that the log segments that it replaces can be deleted."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
