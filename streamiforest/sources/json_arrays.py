"""Reads JSON objects that are not one to a line: arrays of objects, and indented objects.

After a syntax error, brackets and quotes cannot be trusted. The reader resynchronizes at the next
object that the text after it shows to be at the top level, and rejects the text before that.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from streamiforest.errors import EventError
from streamiforest.events.limits import MAX_EVENT_BYTES
from streamiforest.sources.byte_stream import ByteStream
from streamiforest.sources.json_lines import TOO_DEEP, encode_checked_event, exceeds_max_depth
from streamiforest.sources.source import Event, RecordBatch, RejectedRecord
from streamiforest.sources.text_lines import EXCERPT_LENGTH, TOO_LARGE, check_decoding, decode_text

_decode_array = msgspec.json.Decoder(list[dict[str, Any]]).decode
_decode_prefix = json.JSONDecoder(strict=False).raw_decode
_SEPARATORS = re.compile(r"[\s,]*")
_BEFORE_OBJECT = re.compile(r"[^{]*")
_REST_OF_LINE = re.compile(r"[^\n{]*")
_WHITESPACE = re.compile(r"\s*")
_FIRST_KEY = re.compile(r"""\{\s*(["']?[^"':{}]{0,200}["']?)""")
_MAX_BULK_ATTEMPTS = 3
_MAX_FIRST_KEYS = 1000
_MIN_WINDOW_CHARACTERS = 2**11
_LOOKAHEAD_CHARACTERS = 2**18
# A token that the end of the text cuts, such as -Infinity, fails within this distance of the end.
_MAX_TOKEN_LENGTH = 9


def read_json_records(stream: ByteStream, encoding: str) -> Iterator[RecordBatch]:
    """Yield a batch for each chunk of `stream`. Positions count records."""
    return _RecordReader(stream, encoding).read_batches()


class _DecodeResult(NamedTuple):
    """A JSON value and the offset of its end, or an error and the offset that was reached."""

    value: Any
    end: int
    error: str | None = None


class _TextBuffer:
    """A window on a stream of text. Offsets count characters from the start of the stream."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._text = ""
        self._start = 0
        self.end = 0
        self.retained_offset = 0
        """Text before this offset is dropped at the next read."""

    def get_text(self, start: int, end: int) -> str:
        return self._text[start - self._start : end - self._start]

    def read_chunk(self) -> bool:
        """Append the next chunk. Returns False at the end of the stream."""
        if not (chunk := next(filter(None, self._chunks), "")):
            return False
        self._text = self.get_text(self.retained_offset, self.end) + chunk
        self._start = self.retained_offset
        self.end += len(chunk)
        return True

    def skip_buffered(self, pattern: re.Pattern[str], offset: int) -> int:
        """Return the end of the match of `pattern`, which must also match "", at `offset`."""
        match = pattern.match(self._text, offset - self._start)
        assert match is not None
        return self._start + match.end()

    def find_token(self, offset: int, skipped: re.Pattern[str] = _WHITESPACE) -> tuple[str, int]:
        """Return the first character after `skipped`, or "" at the end, and its offset."""
        limit = offset + MAX_EVENT_BYTES
        while (offset := self.skip_buffered(skipped, offset)) == self.end:
            if offset > limit or not self.read_chunk():
                break
        return self.get_text(offset, offset + 1), offset

    def get_first_key(self, offset: int) -> str | None:
        """Return the text of the first key of the object at `offset`, even if it is malformed."""
        match = _FIRST_KEY.match(self._text, offset - self._start)
        return match[1] if match else None

    def decode_value(self, start: int) -> _DecodeResult:
        """Decode the value at `start`, reading as many chunks as that needs."""
        # A JSONDecodeError scans all the text before it, so the decoder gets only a window.
        window_length = _MIN_WINDOW_CHARACTERS
        while True:
            text = self.get_text(start, start + window_length)
            try:
                value, length = _decode_prefix(text)
                result = _DecodeResult(value, start + length)
                if type(value) not in (int, float) or length < len(text) - _MAX_TOKEN_LENGTH:
                    return result
            except json.JSONDecodeError as error:
                problem = f"not valid JSON: {error.msg.removesuffix(' at')} at character"
                result = _DecodeResult(None, start + error.pos, f"{problem} {error.pos + 1}")
                is_in_string = error.msg.startswith("Unterminated")
                if not is_in_string and error.pos < len(text) - _MAX_TOKEN_LENGTH:
                    return result
            except RecursionError:
                return _DecodeResult(None, start + window_length // 4, TOO_DEEP)
            except ValueError:
                return _DecodeResult(None, start, "a number has too many digits")
            if len(text) > MAX_EVENT_BYTES:
                return _DecodeResult(None, start + len(text), TOO_LARGE)
            if len(text) == window_length:
                window_length = min(4 * window_length, MAX_EVENT_BYTES + 1)
            elif not self._read_to_possible_end(start + 2 * len(text)):
                return result

    def _read_to_possible_end(self, limit: int) -> bool:
        """Read until a record may have ended, or to `limit`, so that decoding stays linear."""
        if not self.read_chunk():
            return False
        while self.end < limit and not self._text[-80:].rstrip(", \n").endswith(("}", "]")):
            if not self.read_chunk():
                break
        return True


class _RecordReader:
    def __init__(self, stream: ByteStream, encoding: str) -> None:
        self._stream = stream
        self._encoding = encoding
        self._buffer = _TextBuffer(decode_text(stream, encoding))
        self._is_in_array = False
        self._first_keys: set[str | None] = set()
        self._record_count = 0
        self._events: list[Event] = []
        self._positions: list[int] = []
        self._rejections: list[RejectedRecord] = []

    def read_batches(self) -> Iterator[RecordBatch]:
        buffer = self._buffer
        offset = 0
        while offset < buffer.end or buffer.read_chunk():
            offset = self._read_buffered_records(offset)
            yield self._pop_batch()
        if self._stream.decompression_error or self._is_in_array:
            cause = "not valid JSON: the input ends before the array is closed"
            self._reject_record(self._stream.decompression_error or cause, "")
            yield self._pop_batch()

    def _read_buffered_records(self, offset: int) -> int:
        """Read the records that start in the text that is buffered now, and return their end."""
        buffer = self._buffer
        chunk_end = buffer.end
        can_decode_in_bulk = True
        while (offset := buffer.skip_buffered(_SEPARATORS, offset)) < chunk_end:
            buffer.retained_offset = offset
            character = buffer.get_text(offset, offset + 1)
            if character == ("]" if self._is_in_array else "["):
                self._is_in_array = not self._is_in_array
                offset += 1
            elif character in "/`#":  # A comment, or a Markdown fence.
                end = buffer.find_token(offset, _REST_OF_LINE)[1]
                self._reject_record("not a JSON object", buffer.get_text(offset, end))
                offset = end
            elif character == "{" and self._is_in_array and can_decode_in_bulk:
                can_decode_in_bulk = False
                offset += self._decode_in_bulk(buffer.get_text(offset, chunk_end))
            else:
                offset = self._read_record(offset)
        buffer.retained_offset = offset
        return offset

    def _decode_in_bulk(self, text: str) -> int:
        """Decode the leading records of `text` in one call, and return their length."""
        # Records usually have the same first key, and the objects nested in them have another.
        record_start = _FIRST_KEY.match(text)
        assert record_start is not None
        end = len(text)
        for _ in range(_MAX_BULK_ATTEMPTS):
            end = text.rfind(record_start[0], 1, end)
            if not 0 < end < MAX_EVENT_BYTES // 4:
                break
            try:  # If `end` is inside a record, this fails.
                events = _decode_array(f"[{text[:end].rstrip().removesuffix(',')}]")
            except ValueError, msgspec.DecodeError, RecursionError:
                continue
            if exceeds_max_depth(events):
                break
            self._add_events(events)
            return end
        return 0

    def _read_record(self, start: int) -> int:
        """Accept or reject the record at `start`, and return its end."""
        buffer = self._buffer
        value, end, error = buffer.decode_value(start)
        if len(self._first_keys) < _MAX_FIRST_KEYS:
            self._first_keys.add(buffer.get_first_key(start))
        if isinstance(value, str) and buffer.find_token(end)[0] == ":":
            error = "not valid JSON: a key is outside any object"
        if error:
            return self._skip_invalid_text(start, end, error)
        text = buffer.get_text(start, end)
        if len(text.encode(errors="replace")) > MAX_EVENT_BYTES:
            self._reject_record(TOO_LARGE, text[:EXCERPT_LENGTH])
        elif rejection := check_decoding(0, text, self._encoding):
            self._reject_record(rejection.cause, rejection.text)
        else:
            try:
                encode_checked_event(value)
                self._add_events([value])
            except EventError as event_error:
                self._reject_record(str(event_error), text)
        return end

    def _skip_invalid_text(self, start: int, error_offset: int, cause: str) -> int:
        """Reject the text from `start` to the next top-level record, and return its offset."""
        buffer = self._buffer
        excerpt = buffer.get_text(start, start + EXCERPT_LENGTH)
        dropped_line_count = 0
        offset = error_offset if cause == TOO_DEEP else start + 1
        while True:
            if offset - start > MAX_EVENT_BYTES:  # Keep only what `_find_next_record` examines.
                retained_offset = max(buffer.retained_offset, offset - EXCERPT_LENGTH)
                dropped_text = buffer.get_text(buffer.retained_offset, retained_offset)
                dropped_line_count += dropped_text.count("\n")
                buffer.retained_offset = retained_offset
            offset, is_record_start = self._find_next_record(offset, error_offset, cause)
            if is_record_start:
                break
        text = buffer.get_text(buffer.retained_offset, offset).rstrip(", \t\n")
        if offset == buffer.end:
            self._is_in_array = False
        if line_count := dropped_line_count + text.count("\n"):
            cause += f"; skipped {line_count + 1:,} lines"
        elif offset - start > EXCERPT_LENGTH:
            cause += f"; skipped {offset - start:,} characters"
        if offset - start > MAX_EVENT_BYTES:
            text = excerpt
        rejection = check_decoding(0, text, self._encoding)
        self._reject_record(cause, rejection.text if rejection else text)
        return offset

    def _find_next_record(self, offset: int, error_offset: int, cause: str) -> tuple[int, bool]:
        """Examine the next object. Returns (its offset, True), or (where to continue, False)."""
        buffer = self._buffer
        if offset == buffer.end and not buffer.read_chunk():
            return offset, True
        start = buffer.skip_buffered(_BEFORE_OBJECT, offset)
        if start == buffer.end:
            return start, False
        preceding_text = buffer.get_text(max(buffer.retained_offset, start - 200), start)
        preceding_tokens = "".join(preceding_text.split())
        if preceding_tokens.endswith((":", "[")) and not preceding_tokens.endswith("]["):
            return start + 1, False
        _, end, error = buffer.decode_value(start)
        is_known_record = buffer.get_first_key(start) in self._first_keys
        if error == TOO_DEEP:
            return end, False
        if error:
            return (start, True) if is_known_record else (start + 1, False)
        # The decoder took the objects before `error_offset` for members of the invalid record.
        if not is_known_record and (start < error_offset or cause == TOO_LARGE):
            return end, False
        nested_end = self._find_end_of_nested_array(end, start < error_offset)
        return (start, True) if nested_end is None else (nested_end, False)

    def _find_end_of_nested_array(self, offset: int, is_before_error: bool) -> int | None:
        """Return the end of the array that continues at `offset`, or None for the outermost."""
        buffer = self._buffer
        limit = offset + _LOOKAHEAD_CHARACTERS
        while offset < limit:
            token, offset = buffer.find_token(offset)
            if token in ("{", "[", ""):  # A nested value is followed by a comma or a bracket.
                break
            if token == ",":
                token, offset = buffer.find_token(offset + 1)
            if token == "]":
                return offset if buffer.find_token(offset + 1)[0] in (",", "}", "]") else None
            if token in ("}", ":"):  # The array lacks its bracket, or this is another error.
                return offset if is_before_error else None
            _, offset, error = buffer.decode_value(offset)
            if error:
                break
        return None

    def _add_events(self, events: list[Event]) -> None:
        self._events += events
        self._positions += range(self._record_count + 1, self._record_count + 1 + len(events))
        self._record_count += len(events)

    def _reject_record(self, cause: str, text: str) -> None:
        self._record_count += 1
        self._rejections.append(RejectedRecord(self._record_count, cause, text))

    def _pop_batch(self) -> RecordBatch:
        batch = RecordBatch(self._events, self._positions, rejections=self._rejections)
        self._events, self._positions, self._rejections = [], [], []
        return batch
