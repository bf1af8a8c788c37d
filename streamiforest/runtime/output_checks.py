"""Checks, before any work, that each output is writable and would destroy no other file."""

import errno
import os
import stat
from collections.abc import Hashable
from itertools import combinations

from streamiforest.errors import SettingsError
from streamiforest.runtime.run_config import FileRunConfig
from streamiforest.sources import STANDARD_INPUT
lazy from streamiforest.report import require_extra

_STANDARD_STREAMS = {"standard output": 1, "standard error": 2}
_ATOMIC_OUTPUTS = ("`report`", "`state`")
_UNWRITABLE_COMPRESSION = (".bz2", ".xz", ".zst", ".zip")


def check_outputs(config: FileRunConfig) -> None:
    """Refuse a run that would write to a file that it reads, to one file twice, or not at all."""
    outputs = {
        "`output`": config.write_options.path if config.write_options else None,
        "`rejects`": config.rejects,
        "`ended_incidents`": config.ended_incidents,
        "`report`": config.report,
        "`state`": config.state,
    }
    files: dict[str, str | int | None] = {
        "the input": 0 if config.input == STANDARD_INPUT else config.input,
        "`config`": config.config,
        **outputs,
        **_STANDARD_STREAMS,
    }
    file_ids = {name: _get_file_id(file) for name, file in files.items() if file is not None}
    for (first, first_id), (second, second_id) in combinations(file_ids.items(), 2):
        if first_id is None or first_id != second_id or first in _STANDARD_STREAMS:
            continue
        paths = (f" ({file})" for file in (files[first], files[second]) if isinstance(file, str))
        raise SettingsError(
            f"{second} is the same file as {first}{next(paths, '')}; not writing to it"
        )
    for name, path in outputs.items():
        if path is not None:
            _check_file_name(name, path)
            _check_writable(path, is_atomic=name in _ATOMIC_OUTPUTS)
    if config.report:
        require_extra()


def _get_file_id(file: str | int) -> Hashable:
    """Return one value for all names and links of a file; None for pipes and devices."""
    try:
        status = os.stat(file)
    except OSError:
        return os.path.normcase(os.path.realpath(file)) if isinstance(file, str) else None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _check_file_name(parameter: str, path: str) -> None:
    if path in ("", "-"):
        raise SettingsError(f"{parameter} needs the name of a file, not {path!r}")
    if parameter in _ATOMIC_OUTPUTS:
        if os.path.exists(path) and not os.path.isfile(path):
            raise SettingsError(f"{parameter} needs a regular file, and {path} is not one")
    elif path.lower().endswith(_UNWRITABLE_COMPRESSION):
        raise SettingsError(
            f"{parameter}: cannot write {path}; to compress it, end its name in .gz"
        )


def _check_writable(path: str, is_atomic: bool) -> None:
    """Raise the OSError that writing would. An atomic write needs a writable directory."""
    directory = os.path.dirname(os.path.realpath(path))
    exists = os.path.exists(path)
    if os.path.isdir(path) or path.endswith(os.sep):
        error_number = errno.EISDIR
    elif not exists and not os.path.isdir(directory):
        error_number = errno.ENOENT
    elif not os.access(path if exists and not is_atomic else directory, os.W_OK):
        error_number = errno.EACCES
    else:
        return
    raise OSError(error_number, os.strerror(error_number), path)
