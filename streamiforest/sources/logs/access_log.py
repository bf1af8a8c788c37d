"""Parses web servers' access logs: the Common and Combined Log Formats, and W3C's extended one."""

import re

from streamiforest.sources.logs.key_values import parse_pairs, parse_value
from streamiforest.sources.logs.timestamps import format_access_time
from streamiforest.sources.source import Event

_W3C_FIELDS_DIRECTIVE = "#Fields:"
_QUOTED_TEXT = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
_ACCESS_LINE = re.compile(
    r"((?:[^ ,]++, )*+[^ ]++) [^ ]++ ([^ ]++) "
    r"\[(\d\d/\w{3}/\d{4}[: ]\d\d:\d\d:\d\d(?:\.\d+)?(?: [+-]\d{4})?|\d{4}-\d\d-\d\dT[^\] ]++)\] "
    rf'"(?:([A-Z-]++) ([^ ?"]*+)(?:\?([^ "]*+))? (HTTP/[\d.]++)|({_QUOTED_TEXT}))" '
    r"(\d{3}) (\d{1,18}+|-)"
    rf'(?: "({_QUOTED_TEXT})" "({_QUOTED_TEXT})(?:"|$))?(.*)'
)
_REQUEST = re.compile(
    r'"(?P<method>[A-Z]++) (?P<path>[^ ?"]++)(?:\?[^ "]*+)? HTTP/[\d.]++" '
    r"(?P<status>[1-5]\d\d)\b(?: (?P<bytes>\d{1,18}+)(?!\S))?"
)
_VIRTUAL_HOST = re.compile(r"([\w.:-]++) (?=[\da-fA-F.:]++ )")


def parse_access_line(line: str) -> Event | None:
    """Parse a line of an Apache or nginx access log. Values after the user agent are kept too."""
    if not (match := _ACCESS_LINE.match(line)):
        if (host := _VIRTUAL_HOST.match(line)) and _ACCESS_LINE.match(line, host.end()):
            event = parse_access_line(line[host.end() :])
            return event and event | {"host": host[1]}
        return None
    (client, user, time, method, path, query, protocol, request, status, size, referrer,
     user_agent, rest) = match.groups()  # fmt: skip
    try:
        time = time if time[4] == "-" else format_access_time(time)
    except ValueError, IndexError:
        return None
    event = {
        "time": time,
        "client": client,
        "user": None if user == "-" else user,
        "method": method,
        "path": path if method else request,
        "query": query,
        "protocol": protocol,
        "status": int(status),
        "bytes": 0 if size == "-" else int(size),
        "referrer": referrer,
        "user_agent": user_agent,
    }
    return parse_pairs(rest) | event if rest else event


def parse_request(message: str) -> Event | None:
    """Parse the quoted request and its status, as Django, uvicorn and Envoy write them."""
    if " HTTP/" not in message or not (match := _REQUEST.search(message)):
        return None
    return {name: parse_value(text) for name, text in match.groupdict().items() if text}


class W3cLogParser:
    """Parses the W3C Extended Log File Format of IIS and CloudFront. Directives name its fields."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def parse_line(self, line: str) -> Event | None:
        if line.startswith("#"):
            if line.startswith(_W3C_FIELDS_DIRECTIVE):
                self._names = line.removeprefix(_W3C_FIELDS_DIRECTIVE).split()
            return {}
        values = line.split("\t" if "\t" in line else None)
        if not values or len(values) != len(self._names):
            return None
        event = dict(zip(self._names, map(parse_value, values), strict=True))
        if "date" in event and "time" in event:
            event["time"] = f"{event.pop('date')}T{event['time']}Z"
        return event
