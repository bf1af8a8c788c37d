"""Builds a line format from the user's regular expression."""

import re

from streamiforest.sources.line_reader import LineFormat
from streamiforest.sources.logs.key_values import parse_value
from streamiforest.sources.logs.text_log import match_stack_trace_line
from streamiforest.sources.source import Event, InputError

TIME_FIELD_NAMES = ("time", "timestamp", "@timestamp", "ts", "t", "datetime")

# Perl, Java and JavaScript write a named group without Python's P.
_NAMED_GROUP = re.compile(r"(?<!\\)\(\?<(?=[^=!])")


def compile_line_pattern(line_pattern: str, text_fields: frozenset[str]) -> LineFormat:
    """Return the format whose fields are the named groups of `line_pattern`.

    Numbers are converted, except in `text_fields`. Raises InputError if the pattern is not valid.
    """
    try:
        pattern = re.compile(_NAMED_GROUP.sub("(?P<", line_pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"`line_pattern` {line_pattern!r} is not valid: {error}") from None
    if not pattern.groupindex:
        raise InputError(
            f"`line_pattern` {line_pattern!r} has no named group, such as (?P<level>\\w+)"
        )
    time_field = next((name for name in TIME_FIELD_NAMES if name in pattern.groupindex), None)
    unconverted_fields = text_fields | {time_field}

    def parse_line(line: str) -> Event | None:
        if not (match := line.strip() and pattern.search(line)):
            return None
        return {
            name: text if text is None or name in unconverted_fields else parse_value(text.strip())
            for name, text in match.groupdict().items()
        }

    return LineFormat(
        "the format in `line_pattern`", parse_line, match_stack_trace_line, time_field
    )
