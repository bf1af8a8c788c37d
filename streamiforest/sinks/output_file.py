"""The file or pipe that a sink writes to."""

import sys
from typing import IO, Self
lazy import gzip


class OutputFile:
    """A file, or standard output if `path` is None. Writes are flushed; errors name the file."""

    def __init__(self, path: str | None) -> None:
        self._name = path or "standard output"
        self._file: IO[bytes]
        if path is None:
            self._file = open(sys.stdout.fileno(), "wb", closefd=False)  # noqa: SIM115
        elif path.lower().endswith(".gz"):
            self._file = gzip.open(path, "wb", compresslevel=1)  # type: ignore[assignment] # noqa: SIM115
        else:
            self._file = open(path, "wb")  # noqa: SIM115
        self.is_terminal = self._file.isatty()

    def write_bytes(self, data: bytes | memoryview) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._name) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        try:
            self._file.close()
        except OSError as error:
            if exception_type is None:
                raise OSError(error.errno, error.strerror, self._name) from None
