"""Finds the timestamp near the start of a log line, and rewrites it in ISO 8601."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone
from functools import lru_cache

from streamiforest.errors import EventError
from streamiforest.events.time_text import ZONE_ABBREVIATION
from streamiforest.events.timestamps import TimestampParser, is_timestamp_text

# The date of a timestamp that lacks one. A leap year, so that 29 February is valid.
DEFAULT_DATE = date(2000, 1, 1)

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_MONTH = f"(?:{'|'.join(_MONTHS)})"
TIMESTAMP = rf"""
    (?P<timestamp>
        (?:(?P<weekday>Mon|Tue|Wed|Thu|Fri|Sat|Sun),?\ )?
        (?:
            (?P<date>
                  \d{{4}}[-/.]\d\d[-/.]\d\d
                | \d\d?[-/\ ]{_MONTH}[-/\ ]\d{{4}}
                | {_MONTH}\ \ ?\d\d?(?:,?\ \d{{4}})?
                | \d\d/\d\d/\d\d(?=\ [\d:]{{8}}\ [A-Z]{{4,5}}\ \S+:\ )  # Spark: the year is first
                | (?:19|20)\d{{6}} | \d{{6}}
                | \d\d[-./]\d\d | (?<=^[IWEF])\d{{4}}                 # Android, klog: no year
            )
            | (?P<ambiguous_date>\d\d?[-/.]\d\d?[-/.](?:\d\d){{1,2}})
        )(?:,?\ ++|[T_:-])
        (?P<clock>\d\d?[:.]\d\d?[:.]\d\d? | (?<=\d{{6}}.)\d{{6}} | \d\d:\d\d(?![:\d]))
        (?P<fraction>[.:]\d{{1,9}} | ,\d{{3,6}}(?![,.]))?+(?!\d)
        (?:\ (?P<half>[AP]M)\b)?
        (?P<offset>Z\b | \ ?[+-]\d\d:?\d\d\b | \ [+-]\d\d(?=\ \[))?
        (?:\ (?P<zone>
            (?:{ZONE_ABBREVIATION})(?=[\s\]:]|$) | (?:UTC|GMT)\b
            | [A-Z]{{2,4}}T(?=\ \[|\ \d{{4}}\b|[\]:])
        ))?
        (?:\ (?P<year>(?:19|20)\d\d)(?(weekday)\b|(?=\]|:\ )))?
    | (?P<epoch>1\d{{9}}(?:\.\d{{1,9}}|\d{{3}})?)(?=[\s\]|])
    | (?<![^\[])(?P<time_of_day>\d\d:\d\d:\d\d(?:[.,]\d{{1,9}})?)(?=[\s\]|])
    )
"""
# Up to five tokens may precede the timestamp, such as a level, a thread or a host.
_PREFIXED_TIMESTAMP = re.compile(
    rf"(?P<prefix>[IWEF]|(?:[^\s\[\]|]{{0,200}}+[\s\[\]|]{{1,40}}+){{0,5}}?){TIMESTAMP}", re.VERBOSE
)
match_timestamp = _PREFIXED_TIMESTAMP.match

_DATE_PARTS = re.compile(r"\d+|[A-Za-z]+")
_HALF_DAY = timedelta(hours=12)
_HALF_YEAR_MONTHS = 6


class TimestampFormatter:
    """Rewrites one log's timestamps, in order.

    A missing year or date is that of the line before, or of `DEFAULT_DATE`, and advances when the
    timestamps wrap around.
    """

    def __init__(self) -> None:
        self._year = DEFAULT_DATE.year
        self._month = 1
        self._last_time = datetime.combine(DEFAULT_DATE, time())
        self._has_month = False
        self._last_groups: tuple[str | None, ...] = ()
        self._last_texts = "", ""

    def format_timestamp(self, match: re.Match[str]) -> str | None:
        """Return the time of a match of `TIMESTAMP`, or None if it is not a valid time."""
        try:
            if match["date"]:
                # Consecutive lines of a busy log differ only in the fraction of a second.
                groups = match.group("date", "clock", "half", "offset", "zone", "year")
                if groups != self._last_groups:
                    self._last_groups = ()
                    self._last_texts, self._last_groups = self._format_second(match), groups
                return _format_fraction(match["fraction"]).join(self._last_texts)
            if match["ambiguous_date"]:  # `time_format` or a later date settles the order.
                text = f"{match['ambiguous_date']} {_format_clock(match)}"
                text += _format_fraction(match["fraction"]) + (match["offset"] or "").lstrip()
                return text if is_timestamp_text(text) else None
            if epoch := match["epoch"]:
                seconds = float(epoch) / (1000 if epoch.isdigit() and len(epoch) > 10 else 1)
                return datetime.fromtimestamp(seconds, UTC).isoformat()
            return self._format_time_of_day(match["time_of_day"])
        except ValueError:
            return None

    def _format_second(self, match: re.Match[str]) -> tuple[str, str]:
        """Return the text before the fraction and the text after it. Raises ValueError."""
        text = f"{self._format_date(match)}T{_format_clock(match)}"
        offset, zone = (match["offset"] or "").lstrip(), match["zone"]
        datetime.fromisoformat(text + offset)
        return text, _format_zone(zone) if zone and not offset else offset

    def _format_date(self, match: re.Match[str]) -> str:
        year, month, month_and_day = _parse_date(match["date"])
        if year := year or match["year"]:
            self._year, self._month, self._has_month = int(year), month, True
            return year + month_and_day
        if self._has_month and abs(month - self._month) > _HALF_YEAR_MONTHS:
            # A December line may come just after the first of January.
            self._year += 1 if month < self._month else -(self._year > DEFAULT_DATE.year)
        if month_and_day == "-02-29":
            self._year += -self._year % 4
        self._month, self._has_month = month, True
        return f"{self._year}{month_and_day}"

    def _format_time_of_day(self, clock: str) -> str:
        moment = datetime.fromisoformat(f"{self._last_time.date()}T{clock}")
        if self._last_time - moment > _HALF_DAY:
            moment += timedelta(days=1)
        elif moment - self._last_time > _HALF_DAY and moment.date() > DEFAULT_DATE:
            moment -= timedelta(days=1)
        self._last_time = moment
        return moment.isoformat()


def format_access_time(text: str) -> str:
    """Rewrite "17/May/2015:10:05:03 +0000", the Common Log Format's time. Raises ValueError."""
    return _format_access_minute(text[:18], text[20:]).replace("S", text[18:20])


@lru_cache(maxsize=64)
def _format_access_minute(minute: str, offset: str) -> str:
    year, _, month_and_day = _parse_date(minute[:11])
    return f"{year}{month_and_day}T{minute[12:]}S{offset.replace(' ', '')}"


@lru_cache(maxsize=64)
def _parse_date(text: str) -> tuple[str | None, int, str]:
    """Return the year if there is one, the month, and the date's end, as in "-05-17"."""
    parts = _DATE_PARTS.findall(text)
    if len(parts) == 1:
        parts = [part for part in (text[:-4], text[-4:-2], text[-2:]) if part]
    if parts[0] in _MONTHS:
        month, day, *years = parts
    elif parts[1] in _MONTHS:
        day, month, *years = parts
    else:
        *years, month, day = parts
    month_number = _MONTHS.index(month) + 1 if month in _MONTHS else int(month)
    date(DEFAULT_DATE.year, month_number, int(day))  # Raises ValueError.
    year = ("20" + years[0])[-4:] if years else None
    return year, month_number, f"-{month_number:02}-{int(day):02}"


def _format_clock(match: re.Match[str]) -> str:
    clock, half = match.group("clock", "half")
    if len(clock) != 8 or clock[2] != ":" or half:
        parts = re.findall(r"\d\d?", clock)
        hour, minute, second = map(int, [*parts, "0"][:3])
        hour = hour % 12 + 12 * (half == "PM") if half else hour
        clock = f"{hour:02}:{minute:02}:{second:02}"
    return clock


def _format_fraction(fraction: str | None) -> str:
    if not fraction:
        return ""
    # After a colon, the digits count milliseconds and may be unpadded.
    return "." + (fraction[1:].zfill(3) if fraction[0] == ":" else fraction[1:])


@lru_cache(maxsize=64)
def _format_zone(zone: str) -> str:
    """Return an abbreviation's offset, or "" to keep local time, as in a log with no zone."""
    try:
        seconds = TimestampParser().parse_seconds(f"1970-01-01 00:00:00 {zone}") or 0
    except EventError:
        return ""
    return time(tzinfo=timezone(timedelta(seconds=-seconds))).strftime("%:z")
