"""Reads a file or pipe as chunks of decompressed bytes, without delaying a slow pipe."""

import bz2
import gzip
import io
import lzma
import os
import re
import select
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from typing import Any

_HEAD_BYTES = 2**20
_HEAD_LINES = 10_000
_HEAD_TIMEOUT_SECONDS = 0.2
_READ_BYTES = 2**16
# A chunk has enough lines to amortize a batch's fixed costs, and few enough to stay in cache.
_CHUNK_LINES = 1024
_CHUNK_BYTES = 2**21
_DECOMPRESSORS: dict[bytes, Callable[[Any], io.BufferedIOBase]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": zstd.open,
}


class ByteStream:
    """Reads an unbuffered binary file, and decompresses it if it has a known magic number.

    Attributes
    ----------
    head : bytes
        The first bytes, for format detection.
    is_compressed : bool
    chunk_line_count : int
        The approximate number of lines in a chunk. A reader may change it.
    decompression_error : str or None
        Why compressed input ended early, once it has.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        status = os.fstat(file.fileno())
        self._file_size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self._read: Callable[[int], bytes] = file.read
        self.decompression_error: str | None = None
        self.is_compressed = False
        self.chunk_line_count = _CHUNK_LINES
        self.head = self._read_head()
        for magic, open_compressed in _DECOMPRESSORS.items():
            if re.match(magic, self.head):
                self._read = open_compressed(_PrefixedReader(self.head, file)).read1
                self.is_compressed = True
                self.head = self._read_head()
                break

    def read_chunks(self) -> Iterator[bytes]:
        """Yield all the bytes, `head` first. A chunk ends early if a pipe has no more data."""
        yield self.head
        # Counting lines is slow, so the head's mean line length converts lines to bytes.
        line_length = len(self.head) // (self.head.count(b"\n") + 1) + 1
        while chunk := self._read_chunk(min(_CHUNK_BYTES, self.chunk_line_count * line_length), 0):
            yield chunk

    def get_progress(self) -> float | None:
        """Return the fraction of the file that has been read, or None for a pipe."""
        if not self._file_size:
            return None
        return 1.0 if self._file.closed else min(1.0, self._file.tell() / self._file_size)

    def wait_for_data(self, timeout_seconds: float) -> bool:
        """Return whether a read would not block, after waiting up to `timeout_seconds`."""
        if self._file_size is not None:
            return True
        if os.name == "nt":  # Windows cannot select on a pipe.
            return False
        return bool(select.select([self._file], [], [], max(0, timeout_seconds))[0])

    def _read_head(self) -> bytes:
        return self._read_chunk(_HEAD_BYTES, _HEAD_TIMEOUT_SECONDS, _HEAD_LINES)

    def _read_chunk(self, max_bytes: int, timeout_seconds: float, max_lines: int = 0) -> bytes:
        """Block for the first bytes, then read until a limit or the timeout is reached."""
        parts = [self._read_available()]
        byte_count = line_count = 0
        deadline = time.monotonic() + timeout_seconds
        while parts[-1] and (byte_count := byte_count + len(parts[-1])) < max_bytes:
            if max_lines and (line_count := line_count + parts[-1].count(b"\n")) >= max_lines:
                break
            if not self.wait_for_data(deadline - time.monotonic()):
                break
            parts.append(self._read_available())
        return b"".join(parts)

    def _read_available(self) -> bytes:
        if self.decompression_error:
            return b""
        try:
            # None means that the parent process left the descriptor non-blocking.
            while (data := self._read(_READ_BYTES)) is None:
                select.select([self._file], [], [])
        except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise
            self.decompression_error = (
                f"the compressed input is truncated or corrupt ({error}); "
                "nothing after this point was read"
            )
            return b""
        return data


class _PrefixedReader:
    """Reads `prefix` and then `file`, in place of a seek, which a pipe does not support."""

    def __init__(self, prefix: bytes, file: io.FileIO) -> None:
        self._prefix = io.BytesIO(prefix)
        self._file = file

    def read(self, size: int) -> bytes:
        data = self._prefix.read(size) or self._file.read(size)
        # gzip requires complete reads of its header fields; only its bulk reads may be short.
        while 0 < len(data) < size < 16 and (remainder := self._file.read(size - len(data))):
            data += remainder
        return data
