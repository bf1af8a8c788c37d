"""Decodes chunks of bytes, and splits them into blocks of numbered lines."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from streamiforest.events.limits import MAX_EVENT_BYTES
from streamiforest.sources.byte_stream import ByteStream
from streamiforest.sources.source import RejectedRecord

TOO_LARGE = f"larger than the limit of {MAX_EVENT_BYTES // 2**20} MiB for an event"
EXCERPT_LENGTH = 1000

_ESCAPED_BYTE = re.compile("[\udc00-\udcff]")


class LineBlock(NamedTuple):
    """Consecutive lines, without line terminators. A rejected line is replaced by ""."""

    first_line_number: int
    lines: list[str]
    rejections: list[RejectedRecord]


def _escape_invalid_bytes(error: UnicodeError) -> tuple[str, int]:
    """Act as "surrogateescape" does, but also for bytes below 128, which UTF-16 needs."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("streamiforest.escape", _escape_invalid_bytes)


def decode_text(stream: ByteStream, encoding: str) -> Iterator[str]:
    """Yield each chunk as text, with every line terminator translated to a newline."""
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding)("streamiforest.escape"), translate=True
    )
    for chunk in stream.read_chunks():
        # Concatenated files have a byte-order mark where each began.
        yield decoder.decode(chunk).removeprefix("\ufeff").replace("\n\ufeff", "\n")
    yield decoder.decode(b"", final=True)


def check_decoding(position: int, text: str, encoding: str) -> RejectedRecord | None:
    """Return a rejection if `text` was decoded from bytes that are not valid in `encoding`."""
    if text.isascii() or not _ESCAPED_BYTE.search(text):
        return None
    printable_text = _ESCAPED_BYTE.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)
    cause = (
        f"not valid {encoding}; if the file has another encoding, such as cp1252, set `encoding`"
    )
    return RejectedRecord(position, cause, printable_text)


def read_line_blocks(stream: ByteStream, encoding: str) -> Iterator[LineBlock]:
    """Yield the lines that each chunk completes."""
    line_number = 1
    partial_line = ""
    for text in decode_text(stream, encoding):
        lines = text.split("\n")
        if len(partial_line) <= MAX_EVENT_BYTES:  # The rest of an oversized line is dropped.
            partial_line += lines[0]
        if len(lines) > 1:
            lines[0], partial_line = partial_line, lines.pop()
            is_valid_text = _is_encodable(lines[0]) and _is_encodable(text)
            line_count = len(lines)
            yield _validate_lines(line_number, lines, encoding, is_valid_text)
            line_number += line_count
    if cause := stream.decompression_error:
        rejection = RejectedRecord(line_number, cause, partial_line[:EXCERPT_LENGTH])
        yield LineBlock(line_number, [], [rejection])
    elif partial_line:
        yield _validate_lines(line_number, [partial_line], encoding, is_valid_text=False)


def _validate_lines(
    first_line_number: int, lines: list[str], encoding: str, is_valid_text: bool
) -> LineBlock:
    rejections = []
    # Only the first line can have begun in an earlier chunk, so only it can be too large.
    if len(lines[0].encode(errors="replace")) > MAX_EVENT_BYTES:
        rejections.append(RejectedRecord(first_line_number, TOO_LARGE, lines[0][:EXCERPT_LENGTH]))
        lines[0] = ""
    if not is_valid_text:
        for index, line in enumerate(lines):
            if rejection := check_decoding(first_line_number + index, line, encoding):
                rejections.append(rejection)
                lines[index] = ""
    return LineBlock(first_line_number, lines, rejections)


def _is_encodable(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
