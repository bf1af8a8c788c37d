"""Opens a file or standard input, and selects its reader by its content."""

import codecs
import io
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import batched, chain
from typing import IO

lazy import chardet

from streamiforest.errors import EventError
from streamiforest.sources.byte_stream import ByteStream
from streamiforest.sources.json_arrays import read_json_records
from streamiforest.sources.json_lines import read_json_lines
from streamiforest.sources.source import (
    INPUT_FORMATS,
    STANDARD_INPUT,
    Event,
    InputError,
    ReadOptions,
    RecordBatch,
    RejectedRecord,
    Source,
)
from streamiforest.sources.text_lines import EXCERPT_LENGTH, LineBlock, read_line_blocks
lazy from streamiforest.sources.csv.layout import MAX_DETECTION_LINES, can_infer_layout
lazy from streamiforest.sources.csv.reader import open_csv
lazy from streamiforest.sources.line_reader import LineFormat, read_line_events
lazy from streamiforest.sources.logs.detection import detect_log_format, is_stack_trace
lazy from streamiforest.sources.logs.line_pattern import compile_line_pattern
lazy from streamiforest.sources.metrics import detect_metrics_format, expand_prometheus_reply
lazy from streamiforest.sources.otlp import expand_otlp_request
lazy from streamiforest.sources.parquet_reader import open_parquet
lazy from streamiforest.sources.workbook_reader import open_workbook

_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp1250", "cp932", "gb18030", "cp949", "big5"),
]
_UNSUPPORTED_FORMATS = {
    rb"\x89SIFOREST": "saved state, not events; give it as `state`",
    rb"Obj\x01": "an Avro file; convert it to JSON Lines or Parquet",
    rb"ARROW1": "an Arrow file; convert it to Parquet",
    rb"SQLite format 3\0": "an SQLite database; export a table as CSV",
    rb"LPKSHHRH": "a systemd journal; print it with journalctl --file",
    rb"ElfFile\0": "a Windows event log; export it as CSV",
    rb"(?s).{257}ustar[\0 ]": "a tar archive; extract it",
    rb"%PDF-": "a PDF document",
    rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:\?xml|!doctype html|html)": "XML or HTML; convert it to CSV",
}
_BINARY_FORMATS = {rb"PAR1(?:\x15|\Z)": "parquet", rb"PK\x03\x04|\xd0\xcf\x11\xe0": "xlsx"}
_BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xff\xfe"
_WRAPPED_ARRAY = re.compile(rb'\s*\{[^{\[]{0,999}"(\w+)"\s*:\s*\[\s*\{.{2000}', re.DOTALL)
_ARRAY_START = re.compile(rb'\s*\[\s*(?:$|\]\s*$|\{|\[\s*[-\d"]|[-\d.]+\s*,|"[^"]+"\s*:)')
_OTLP_START = re.compile(rb'[\s\[]*\{\s*"resource(Logs|Spans|Metrics)"\s*:')
_PROMETHEUS_REPLY_START = re.compile(
    rb"""(?sx) [\s\[]* \{ (?=\s*"(?:status|data)") .{0,200}?
    (?:"data":\s*\{\s*"resultType" | "errorType":\s*"(?:bad_data|execution)")"""
)
_MAX_EXPANDED_BATCH_SIZE = 2048
# A columnar batch has fixed costs for each column, and no objects to keep in cache.
_TABLE_CHUNK_LINES = 8192


@contextmanager
def open_source(path: str, options: ReadOptions) -> Iterator[Source]:
    """Open the file at `path`, or standard input if `path` is `STANDARD_INPUT`.

    Raises
    ------
    InputError
        If the input as a whole cannot be read, or its meaning is ambiguous.
    OSError
        If the file cannot be opened or read.
    """
    input_format = options.input_format
    if input_format not in (None, *INPUT_FORMATS):
        raise InputError(
            f"`input_format` {input_format!r} is not one of {', '.join(INPUT_FORMATS)}"
        )
    if options.line_pattern is not None:
        if input_format not in (None, "log"):
            raise InputError(f"`line_pattern` reads logs, but `input_format` is {input_format!r}")
        input_format = "log"
    with ExitStack() as stack:
        is_stdin = path == STANDARD_INPUT
        file = io.FileIO(sys.stdin.fileno() if is_stdin else path, closefd=not is_stdin)
        stream = ByteStream(stack.enter_context(file))
        if description := _match_magic_number(stream.head, _UNSUPPORTED_FORMATS):
            raise InputError(f"the input is {description}")
        input_format = input_format or _match_magic_number(stream.head, _BINARY_FORMATS)
        if input_format in ("parquet", "xlsx"):
            seekable_file = stack.enter_context(_open_seekable_file(file, stream))
            is_parquet = input_format == "parquet"
            yield (
                open_parquet(seekable_file) if is_parquet else open_workbook(seekable_file, options)
            )
        else:
            source = _open_json(stream, path, input_format, options)
            source = source or _open_text(stream, input_format, options)
            source.get_progress = stream.get_progress
            yield source


def _match_magic_number(head: bytes, names: dict[bytes, str]) -> str | None:
    return next((name for magic, name in names.items() if re.match(magic, head)), None)


def _open_seekable_file(file: io.FileIO, stream: ByteStream) -> IO[bytes]:
    """Return `file`, or a temporary copy of it, for a format whose index is at its end."""
    if file.seekable() and not stream.is_compressed:
        file.seek(0)
        return io.BufferedReader(file)
    copy = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    copy.writelines(stream.read_chunks())
    copy.seek(0)
    return copy


def _open_json(
    stream: ByteStream, path: str, input_format: str | None, options: ReadOptions
) -> Source | None:
    """Open the input if it is in a JSON format."""
    # Without its zero bytes, the punctuation of UTF-16 is ASCII.
    head = stream.head[: 2**16].replace(b"\0", b"").lstrip(_BYTE_ORDER_MARKS)
    otlp_match = _OTLP_START.match(head) if input_format in (None, "otlp") else None
    is_reply = input_format in (None, "prometheus") and _PROMETHEUS_REPLY_START.match(head)
    if input_format not in (None, "json", "jsonl", "otlp") and not is_reply:
        return None
    layout = input_format if input_format in ("json", "jsonl") else _detect_json_layout(head, path)
    if layout is None and input_format is None:
        return None
    encoding = _validate_encoding(
        options.encoding or json.detect_encoding(stream.head), stream.head
    )
    if layout == "jsonl" and not is_reply:
        source = Source(read_json_lines(read_line_blocks(stream, encoding)))
    else:
        source = Source(read_json_records(stream, encoding), "record")
    if is_reply or otlp_match or input_format == "otlp":
        expand_document = expand_prometheus_reply if is_reply else expand_otlp_request
        source.batches = _expand_documents(source.batches, expand_document)
        source.time_field = "time"
        source.by_field = "series" if is_reply or b'"resourceMetrics"' in head[:200] else None
    elif (wrapper := _WRAPPED_ARRAY.match(stream.head)) and b"\n{" not in stream.head:
        key = wrapper[1].decode()
        source.notes.append(
            f"an object is one event; if the events are in {key!r}, use jq -c '.{key}[]'"
        )
    return source


def _detect_json_layout(head: bytes, path: str) -> str | None:
    """Return "jsonl", "json" for an array or indented objects, or None if `head` is not JSON."""
    lines = [line for line in map(bytes.strip, head.splitlines()[:100]) if line]
    while lines and lines[0].startswith((b"//", b"```")):
        del lines[0]
    if not lines:
        return "jsonl"
    if _ARRAY_START.match(b"".join(lines[:2])) or lines[0] == b"{":
        return "json"
    if re.search(r"\.(?:jsonl|ndjson)(?:\.\w+)?$", path, re.IGNORECASE):
        return "jsonl"
    if re.match(rb'\{\s*"', lines[0]) and len(lines) > 1 and lines[1].startswith(b'"'):
        return "json"
    object_count = sum(re.match(rb"""\{\s*["'}]""", line) is not None for line in lines)
    return "jsonl" if 4 * object_count >= len(lines) else None


def _expand_documents(
    batches: Iterator[RecordBatch], expand_document: Callable[[Event], list[Event]]
) -> Iterator[RecordBatch]:
    """Replace each JSON document by the events in it, which all get its position."""
    for batch in batches:
        rows = []
        for position, document in zip(batch.positions, batch.events, strict=True):
            try:
                rows += [(event, position) for event in expand_document(document)]
            except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
                is_described = isinstance(error, EventError)
                cause = str(error) if is_described else f"the document is malformed: {error!r}"
                text = json.dumps(document)[:EXCERPT_LENGTH]
                batch.rejections.append(RejectedRecord(position, cause, text))
        for part in batched(rows, _MAX_EXPANDED_BATCH_SIZE, strict=False):
            yield RecordBatch([event for event, _ in part], [position for _, position in part])
        if batch.rejections:
            yield RecordBatch(rejections=batch.rejections)


def _open_text(stream: ByteStream, input_format: str | None, options: ReadOptions) -> Source:
    """Open a table, a log or metrics, after reading enough lines to detect which it is."""
    encoding = _validate_encoding(options.encoding or _detect_encoding(stream.head), stream.head)
    if input_format is None and (options.delimiter or options.header_line is not None):
        input_format = "csv"
    blocks = read_line_blocks(stream, encoding)
    head = LineBlock(1, [], [])
    for block in chain(blocks, [None]):
        if block is not None:
            head.lines.extend(block.lines)
            head.rejections.extend(block.rejections)
        line_format = _detect_line_format(head.lines, input_format, options, block is None)
        is_table = input_format == "csv" or not (input_format or is_stack_trace(head.lines))
        if line_format or (is_table and can_infer_layout(head.lines, options)):
            break
    if line_format:
        batches = read_line_events(chain([head], blocks), line_format, stream.wait_for_data)
        source = Source(batches, time_field=line_format.time_field, by_field=line_format.by_field)
    elif head.rejections and not any(head.lines[: head.rejections[0].position]):
        raise InputError(f"line {head.rejections[0].position}: {head.rejections[0].cause}")
    elif input_format in (None, "csv"):
        stream.chunk_line_count = _TABLE_CHUNK_LINES
        source = open_csv(head, blocks, options)
    else:
        source = Source(iter(()))
    if not (options.encoding or encoding.startswith("utf")):
        source.notes.insert(0, f"reading the text as {encoding}; see `encoding`")
    return source


def _detect_line_format(
    lines: list[str], input_format: str | None, options: ReadOptions, is_complete: bool
) -> LineFormat | None:
    """Return None for a table, and while `lines` are too few to show their format."""
    if options.line_pattern is not None:
        line_format = compile_line_pattern(options.line_pattern, options.text_columns)
        if any(map(line_format.parse_line, lines)):
            return line_format
        first_line = next(filter(str.strip, lines), None)
        if first_line and (is_complete or len(lines) >= MAX_DETECTION_LINES):
            raise InputError(
                f"`line_pattern` {options.line_pattern!r} matches none of the first "
                f"{len(lines):,} lines, such as {first_line[:200]!r}"
            )
        return None
    if input_format in (None, "influx", "prometheus") and (
        metrics_format := detect_metrics_format(lines, input_format)
    ):
        return metrics_format
    if input_format in (None, "log"):
        return detect_log_format(lines, is_complete, is_log=input_format == "log")
    return None


def _detect_encoding(head: bytes) -> str:
    result = chardet.detect(head, max_bytes=len(head) + 1, include_encodings=_ENCODINGS)
    return "utf-8" if result["encoding"] in (None, "ascii") else str(result["encoding"])


def _validate_encoding(name: str, head: bytes) -> str:
    """Return the canonical name of the text codec `name`, or raise InputError."""
    try:
        "".encode(name)
        codecs.getincrementaldecoder(name)("replace").decode(head[:64])
    except (LookupError, UnicodeError) as error:
        raise InputError(f"cannot read the input with `encoding` {name!r}: {error}") from None
    return codecs.lookup(name).name
