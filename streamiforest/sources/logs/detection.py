"""Recognizes a log's format from its first lines, and distinguishes logs from tables."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import filterfalse, islice

from streamiforest.events.timestamps import is_timestamp_text
from streamiforest.sources.csv.dialect import DELIMITERS, Dialect
from streamiforest.sources.line_reader import LineFormat, LineParser, remove_control_sequences
from streamiforest.sources.logs.access_log import W3cLogParser, parse_access_line
from streamiforest.sources.logs.container_log import (
    ContainerLogParser,
    is_pipe_table,
    unwrap_continuations,
)
from streamiforest.sources.logs.key_values import parse_logfmt_line
from streamiforest.sources.logs.line_pattern import TIME_FIELD_NAMES
from streamiforest.sources.logs.text_log import LEVEL_NAME, TextLogParser, match_stack_trace_line
from streamiforest.sources.logs.timestamps import match_timestamp
from streamiforest.sources.source import Event

_SAMPLE_LINES = 300
_SAMPLE_LINE_LENGTH = 4000
_MAX_HEADER_INDEX = 30
_MIN_PROSE_LINES = 4
_MIN_EPOCH_SECONDS = 1e9
_STACK_FRAME = re.compile(r'\s+(?:at \S|File ".*", line \d|/\S+\.go:\d)')
_WORD = re.compile(r"[^\W\d_]{2,}")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_MILLISECONDS_COMMA = re.compile(r"(?<=\d:\d\d),(?=\d{3}[ \]])")
_NOT_IN_HEADER = re.compile(r"\w=\S|\d:\d\d|^<\d|\d{6}|\{\"|^\S+[-_]\d+ +\|")
_COLUMN_NAME = re.compile(r"(?:\S++ ?){0,6}")


def detect_log_format(lines: list[str], is_complete: bool, is_log: bool) -> LineFormat | None:
    """Return the format of a log that starts with `lines`.

    Parameters
    ----------
    lines : list of str
    is_complete : bool
        Whether the input has no more lines.
    is_log : bool
        Whether the input is known to be a log. If not, a table gives None.

    Returns
    -------
    LineFormat or None
        None also if `lines` are too few to show the format.
    """
    sample = _sample_lines(lines)
    if any(line.startswith("#Fields: date time ") for line in sample[:10]) or any(
        line.startswith("#Version: 1.") for line in sample[:2]
    ):
        return LineFormat("a W3C extended log", W3cLogParser().parse_line)
    records = _sample_lines(filterfalse(match_stack_trace_line, lines))
    line_format = _detect_structured_format(records)
    if line_format is None:
        if not is_log and _is_numeric_table(records):
            return None
        parser = TextLogParser()
        events = [event for event in map(parser.parse_line, records) if event]
        message_count = sum(bool(_WORD.search(event["message"])) for event in events)
        if events and 4 * message_count >= len(records):
            if not is_log and _is_headerless_table(records, events):
                return None
            time_field = "time" if any("time" in event for event in events) else None
            line_format = LineFormat("a text log", TextLogParser().parse_line, bool, time_field)
        elif (
            (is_complete or len(sample) >= _MIN_PROSE_LINES) and (is_log or _is_prose(records))
        ) or (is_complete and is_stack_trace(lines)):
            return LineFormat("a text log", TextLogParser().parse_any_line, bool, None)
    return line_format if line_format and (is_log or not _has_header(sample)) else None


def is_stack_trace(lines: list[str]) -> bool:
    """Return whether `lines` are all part of a stack trace, as the tail of a log may be."""
    sample = _sample_lines(lines)
    return all(map(match_stack_trace_line, sample)) and any(map(_STACK_FRAME.match, sample))


def _sample_lines(lines: Iterable[str]) -> list[str]:
    nonblank_lines = islice(filter(str.strip, lines), _SAMPLE_LINES)
    return remove_control_sequences([line[:_SAMPLE_LINE_LENGTH] for line in nonblank_lines])


def _detect_structured_format(lines: Sequence[str]) -> LineFormat | None:
    def parse_majority(parse_line: LineParser) -> list[Event]:
        events = [event for event in map(parse_line, lines) if event]
        return events if 2 * len(events) >= len(lines) else []

    if (events := parse_majority(ContainerLogParser().parse_line)) and not is_pipe_table(lines):
        parse_line: LineParser = ContainerLogParser().parse_line
        return LineFormat(
            "a container log",
            parse_line,
            bool,
            _find_time_field(events),
            transform_blocks=unwrap_continuations,
        )
    if parse_majority(parse_access_line):
        return LineFormat("an access log", _add_fallback(parse_access_line, TextLogParser()))
    if events := parse_majority(parse_logfmt_line):
        time_field = _find_time_field(events)
        parse_line = _add_fallback(parse_logfmt_line, TextLogParser(), time_field or "time")
        return LineFormat("logfmt", parse_line, bool, time_field)
    if _is_syslog(parse_majority(TextLogParser().parse_syslog_line), lines):
        parser = TextLogParser()
        return LineFormat("syslog", _add_fallback(parser.parse_syslog_line, parser), bool)
    return None


def _add_fallback(
    parse_line: LineParser, fallback: TextLogParser, time_field: str = "time"
) -> LineParser:
    """Parse the other lines as a text log, since one stream often mixes two programs' output."""

    def parse_either(line: str) -> Event | None:
        if (event := parse_line(line)) is not None:
            return event
        if (event := fallback.parse_line(line)) and time_field != "time" and "time" in event:
            event[time_field] = event.pop("time")
        return event

    return parse_either


def _find_time_field(events: Sequence[Event]) -> str | None:
    names = (name for name in TIME_FIELD_NAMES if any(_is_time(e.get(name)) for e in events))
    return next(names, None)


def _is_time(value: object) -> bool:
    if isinstance(value, int | float):
        return value > _MIN_EPOCH_SECONDS
    return isinstance(value, str) and is_timestamp_text(value)


def _is_syslog(events: Sequence[Event], lines: Sequence[str]) -> bool:
    """Distinguish "TIME host program: text" from "TIME INFO logger: text" and from prose."""
    tagged = [
        e for e in events if e.keys() >= {"host", "program"} and not LEVEL_NAME.fullmatch(e["host"])
    ]
    if any("facility" in event for event in events):
        return True
    has_syslog_marks = any("pid" in event for event in tagged) or any(
        event["program"] == "kernel" or line[:3].isalpha()
        for event, line in zip(tagged, lines, strict=False)
    )
    return 2 * len(tagged) > len(events) and has_syslog_marks


def _has_header(lines: Sequence[str]) -> bool:
    """Return whether an early line has as many names as most later lines have cells."""
    parser = TextLogParser()
    names_by_index = {
        index: line
        for index, line in enumerate(lines[:_MAX_HEADER_INDEX])
        if not (
            _NOT_IN_HEADER.search(line) or match_stack_trace_line(line) or parser.parse_line(line)
        )
    }
    lines = [
        _MILLISECONDS_COMMA.sub(".", line) if "level" in (parser.parse_line(line) or ()) else line
        for line in (lines if names_by_index else ())
    ]
    for delimiter in DELIMITERS + " ":
        if not (indices := [i for i, line in names_by_index.items() if delimiter in line]):
            continue
        rows = [row for row in Dialect(delimiter).split_rows(1, lines, None, True).rows if row]
        for index in indices:
            names = Dialect(delimiter).split_line(lines[index])
            if all(_COLUMN_NAME.fullmatch(name.strip()) for name in names):
                widths = list(map(len, rows[index + 1 :]))
                min_share = 1 if delimiter == " " else 0.8
                if len(names) > 1 and widths.count(len(names)) >= min_share * len(widths) > 0:
                    return True
    return False


def _is_headerless_table(lines: Sequence[str], events: Sequence[Event]) -> bool:
    """Return whether the time is a cell of its own, in lines that lack a log's other marks."""
    suffixes = [line[match.end() :] for line in lines if (match := match_timestamp(line))]
    counts = Counter(suffix.lstrip(" ")[:1] for suffix in suffixes)
    delimiter = next((d for d in DELIMITERS if 2 * counts[d] > len(suffixes)), None)
    if delimiter is None:
        return False
    has_levels = 2 * sum("level" in event for event in events) > len(events)
    if delimiter in ",;":  # Windows writes "TIME, Info     component", with padding.
        return not (has_levels and all("  " in suffix for suffix in suffixes))
    word_counts = {len(suffix.rpartition(delimiter)[2].split()) for suffix in suffixes}
    return not has_levels and len(word_counts) < 4


def _is_numeric_table(lines: Sequence[str]) -> bool:
    """Return whether `lines` have equally many tokens, and at least half of those are numbers."""
    rows = [line.split() for line in lines]
    if len(rows) < _MIN_PROSE_LINES or len(set(map(len, rows))) > 1:
        return False
    number_count = sum(bool(_NUMBER.fullmatch(token)) for row in rows for token in row)
    return 2 * number_count >= len(rows) * len(rows[0])


def _is_prose(lines: Sequence[str]) -> bool:
    """Return whether most `lines`, and the first, are several words and not delimited cells."""

    def is_sentence(line: str) -> bool:
        is_cell = line.startswith('"') or is_timestamp_text(line)
        return line.count(" ") > 1 and len(_WORD.findall(line)) > 1 and not is_cell

    if not lines:
        return False
    for delimiter in DELIMITERS:
        count, frequency = Counter(line.count(delimiter) for line in lines).most_common(1)[0]
        unspaced_count = sum(bool(re.search(rf"[{delimiter}]\S", line)) for line in lines)
        if (count and frequency > 0.8 * len(lines)) or 2 * unspaced_count > len(lines):
            return False
    return " " in lines[0] and 2 * sum(map(is_sentence, lines)) > len(lines)
