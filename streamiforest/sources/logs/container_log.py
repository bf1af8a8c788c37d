"""Parses container logs, in which Kubernetes (CRI) or Docker Compose prefixes each line."""

import re
from collections.abc import Iterable, Iterator, Sequence

from streamiforest.errors import EventError
from streamiforest.events.limits import MAX_EVENT_BYTES
from streamiforest.sources.json_lines import decode_event
from streamiforest.sources.logs.access_log import parse_access_line
from streamiforest.sources.logs.key_values import parse_logfmt_line
from streamiforest.sources.logs.text_log import TextLogParser, match_stack_trace_line
from streamiforest.sources.source import Event
from streamiforest.sources.text_lines import LineBlock

_CRI_PREFIX = re.compile(r"(\d{4}-\d\d-\d\dT\S++) (stdout|stderr) ([FP])(?: |$)")
_COMPOSE_PREFIX = re.compile(r"([a-zA-Z][\w.-]*[-_]\d+) +\|(?: |$)")
_LOG_TEXT = re.compile(r'\{"|\w=|[^\s|] [^\s|]+ [^\s|]')


def is_pipe_table(lines: Sequence[str]) -> bool:
    """Return whether `lines` are rows such as "web-1 | 42 | ok", and not Compose's output."""
    texts = [line[match.end() :] for line in lines if (match := _COMPOSE_PREFIX.match(line))]
    has_equal_widths = len({text.count("|") for text in texts}) == 1
    return has_equal_widths and not any(map(_LOG_TEXT.search, texts))


class ContainerLogParser:
    """Parses the wrapped line as JSON, an access log, logfmt or text. The runtime's time wins."""

    def __init__(self) -> None:
        self._parse_text = TextLogParser().parse_any_line

    def parse_line(self, line: str) -> Event | None:
        if match := _CRI_PREFIX.match(line):
            wrapper = {"time": match[1], "stream": match[2]}
        elif match := _COMPOSE_PREFIX.match(line):
            wrapper = {"container": match[1]}
        else:
            return None
        text = line[match.end() :]
        event = (
            _parse_json_line(text)
            or parse_access_line(text)
            or parse_logfmt_line(text)
            or self._parse_text(text)
            or {}
        )
        return event and wrapper | event | wrapper


def unwrap_continuations(blocks: Iterable[LineBlock]) -> Iterator[LineBlock]:
    """Join each partial record to the next of its stream, and unwrap the lines of stack traces."""
    partial_lines: dict[str, str] = {}
    end = 1
    for first_line_number, lines, rejections in blocks:
        end = first_line_number + len(lines)
        for index, line in enumerate(lines):
            if not (match := _CRI_PREFIX.match(line)):
                if (match := _COMPOSE_PREFIX.match(line)) and match_stack_trace_line(
                    line[match.end() :]
                ):
                    lines[index] = line[match.end() :]
                continue
            stream, text = match[2], line[match.end() :]
            if stream in partial_lines:
                line = lines[index] = partial_lines.pop(stream) + text
            elif match_stack_trace_line(text) and match[3] == "F":
                lines[index] = text
            if match[3] == "P" and len(line) < MAX_EVENT_BYTES // 2:
                partial_lines[stream], lines[index] = line, ""
        yield LineBlock(first_line_number, lines, rejections)
    yield LineBlock(end - len(partial_lines), list(partial_lines.values()), [])


def _parse_json_line(text: str) -> Event | None:
    try:
        return decode_event(text.encode()) if text.startswith("{") else None
    except EventError:
        return None
