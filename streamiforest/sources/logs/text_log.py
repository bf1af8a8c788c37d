"""Parses logs whose lines are a header and a message: syslog, and application logs in general."""

import re

from streamiforest.sources.logs.access_log import parse_access_line, parse_request
from streamiforest.sources.logs.key_values import parse_logfmt_line, parse_pairs
from streamiforest.sources.logs.timestamps import TIMESTAMP, TimestampFormatter, match_timestamp
from streamiforest.sources.source import Event

_LEVELS = (
    "TRACE|DEBUG[1-5]?|VERBOSE|INFO(?:RMATION)?|NOTICE|WARN(?:ING)?|ERROR|SEVERE|CRIT(?:ICAL)?"
    "|FATAL|ALERT|EMERG(?:ENCY)?|PANIC|FAILURE|SUCCESS|FINEST|FINER|FINE|TRC|DBG|INF|WRN|ERR|FTL"
)
LEVEL_NAME = re.compile(_LEVELS, re.IGNORECASE)
# `re` skips a branch quickly only if its first character is case-sensitive.
_ANY_CASE_LEVELS = "|".join(f"[{n[0]}{n[0].lower()}](?i:{n[1:]})" for n in _LEVELS.split("|"))
_LETTER_LEVELS = {
    name[0]: name for name in ("VERBOSE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
}
_LEVEL = re.compile(
    rf"""
    (?:^|(?=[A-Z])|(?<=[\[:<]))                                          # Fails fast elsewhere.
    (?:   ^[\s\[\]|,:-]*+(?P<leading>{_ANY_CASE_LEVELS})\b(?!\S*=)
        | ^\ ++\d++\ ++\d++\ (?P<letter>[VDIWEF])(?=\ )                  # Android
        | (?<![\w/=-])(?P<capitals>{_LEVELS}|(?:LOG|DETAIL|HINT|STATEMENT|CONTEXT)(?=:))(?![\w/=.])
        | (?<=[\[:<])(?P<bracketed>{_ANY_CASE_LEVELS}|(?i:note|system))(?=\ *[\]>])
    )[\s\]>|:]*+(?:-++\ )?
    """,
    re.VERBOSE,
)
_LEVEL_WITHOUT_TIME = re.compile(
    rf"\ {{0,2}}[\[<]?(?P<level>(?:{_LEVELS})\b|(?i:{_LEVELS}|fail|dbug|trce)(?=\ *[\]>:]))"
    r"[\s\]>|:]*+(?:-++\ )?"
)
_MAX_HEADER_LENGTH = 200
_PROSE = re.compile(r"[a-z]{2} [a-z]{2}")
_PADDING = " \t[]|,:-"

# The lines of a stack trace in Java, Python, Go, Node.js, .NET, PHP, Ruby and Rust.
match_stack_trace_line = re.compile(
    r"""
      \t | \ \ (?!\W*(?:\d\d|[A-Z]{4}\b))
    | (?:[\w$]++[.\\])*+[\w$]*(?:Error|Exception|Throwable|Interrupt|Exit)(?::|$)
    | (?:[a-z_][\w$]*+\.)++[A-Z][\w$]*+(?::\ |$)
    | Traceback\ \( | Caused\ by: | During\ handling\ of | The\ above\ exception
    | Exception\ in\ thread | goroutine\ \d | created\ by\ \S+\.\S
    | (?:panic|[\w/-]++\.[\w./-]*+)\(.*\)$
    | \#\d+\ | (?i:stack\ (?:back)?trace):
    """,
    re.VERBOSE,
).match

_SEVERITIES = ("EMERG", "ALERT", "CRIT", "ERROR", "WARNING", "NOTICE", "INFO", "DEBUG")
_FACILITIES = (
    *("kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron"),
    *("authpriv", "ftp", "ntp", "audit", "alert", "clock"),
    *(f"local{number}" for number in range(8)),
)
_RFC_3164 = re.compile(
    rf"""(?:\d{{1,5}}\ (?=<))?(?:<(?P<priority>\d{{1,3}})>)?{TIMESTAMP}\ ++
    (?:(?P<host>[\w.:-]++)(?<!:)\ ++)?
    (?:(?P<program>[^\s\[:]++(?:\ [^\s\[:]++(?=\[\d))?)(?:\[(?P<pid>\d{{1,10}})\])?(?:\ \(.*?\))?
    :(?:\ |$))?""",
    re.VERBOSE,
)
_RFC_5424 = re.compile(
    r"""(?:\d{1,5}\ )?<(?P<priority>\d{1,3})>1\ (?P<time>\S+)\ (?P<host>\S+)\ (?P<program>\S+)
    \ (?P<pid>\S+)\ (?P<message_id>\S+)
    \ (?:-|(?P<data>(?:\[(?:[^\]"]++|"(?:[^"\\]++|\\.)*+")*+\])++))?\ ?\ufeff?""",
    re.VERBOSE,
)
_DATA_ELEMENT = re.compile(r'\[([^\s\]]++)((?:[^\]"]++|"(?:[^"\\]++|\\.)*+")*+)\]')


class TextLogParser:
    """Parses the lines of one log, in order. A line with no time gets that of the line before."""

    def __init__(self) -> None:
        self._formatter = TimestampFormatter()
        self._last_time: str | None = None

    def parse_line(self, line: str) -> Event | None:
        """Parse `time`, `level`, `context` and `message`. None if there is no time and no level."""
        match = match_timestamp(line)
        if (not match or match["prefix"]) and match_stack_trace_line(line):
            return None
        if match and (time := self._formatter.format_timestamp(match)):
            self._last_time = time
            return _add_message_fields(
                _parse_around_time(time, match["prefix"], line[match.end() :])
            )
        if not (match := _LEVEL_WITHOUT_TIME.match(line)):
            return None
        event = _add_message_fields(
            {"level": match["level"].upper(), "message": line[match.end() :].rstrip()}
        )
        return {"time": self._last_time} | event if self._last_time else event

    def parse_any_line(self, line: str) -> Event | None:
        """Parse a line of a log with no headers. None only for a line of a stack trace."""
        if event := self.parse_line(line):
            return event
        return (
            None if match_stack_trace_line(line) or not line.strip() else {"message": line.strip()}
        )

    def parse_syslog_line(self, line: str) -> Event | None:
        """Parse RFC 5424 or RFC 3164 syslog, as sent or as rsyslog and journald print it."""
        if match := _RFC_5424.match(line):
            event: Event = {k: v for k, v in match.groupdict().items() if v not in (None, "-")}
            if data := event.pop("data", None):
                event["data"] = {
                    name: parse_pairs(pairs.replace("\\]", "]"))
                    for name, pairs in _DATA_ELEMENT.findall(data)
                }
            event.pop("priority")
        elif (match := _RFC_3164.match(line)) and (time := self._formatter.format_timestamp(match)):
            event = {"time": time}
            for name in ("host", "program", "pid"):
                if value := match[name]:
                    event[name] = value
        else:  # journalctl marks each boot with a line such as "-- Reboot --".
            return {} if line.startswith("-- ") and line.endswith(" --") else None
        if match["priority"]:
            facility, severity = divmod(int(match["priority"]), len(_SEVERITIES))
            event["facility"] = _FACILITIES[facility] if facility < len(_FACILITIES) else facility
            event["level"] = _SEVERITIES[severity]
        event["message"] = line[match.end() :].strip()
        return _add_message_fields(event)


def _add_message_fields(event: Event) -> Event:
    """Add the fields of a message that is a request or logfmt, since its template masks them."""
    message = event["message"]
    if fields := parse_request(message):
        fields = parse_access_line(message) or fields
    elif "=" in message:
        tag, _, untagged = message.partition(": ")  # Heroku writes "heroku[router]: at=info".
        fields = parse_logfmt_line(message) or (None if " " in tag else parse_logfmt_line(untagged))
    return event | fields | event if fields else event


def _parse_around_time(time: str, prefix: str, rest: str) -> Event:
    """Find the level before or after the time. The header's other tokens are the context."""
    event: Event = {"time": time}
    context = ""
    if prefix in _LETTER_LEVELS:  # klog: "I0102 15:04:05.000000 1 main.go:12] message"
        event["level"] = _LETTER_LEVELS[prefix]
        rest = rest.lstrip().partition(" ")[2]
    elif prefix and (match := _LEVEL.search(prefix)):
        event["level"] = match[match.lastgroup or 0].upper()
        context = prefix[: match.start()] + prefix[match.end() :]
    elif (match := _LEVEL.search(rest, 0, _MAX_HEADER_LENGTH)) and _is_header(
        rest[: match.start()]
    ):
        level = match[match.lastgroup or 0]
        event["level"] = _LETTER_LEVELS.get(level) or level.upper()
        context, rest = prefix + rest[: match.start()], rest[match.end() :]
    else:
        context = prefix
    if context := context.strip(_PADDING):
        event["pid" if context.isdecimal() else "context"] = context
    event["message"] = rest.lstrip(" \t]|,:").removeprefix("- ").rstrip()
    return event


def _is_header(text: str) -> bool:
    """Return whether `text`, which precedes a level's name, is not the start of a sentence."""
    return "[" in text or not _PROSE.search(text)
