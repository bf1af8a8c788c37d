"""Parsing of dates and times written as text in formats other than ISO 8601.

The time of day is matched first and removed. What remains, the date and zone, repeats from event
to event, so its slow parse by dateutil is cached.
"""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

lazy from dateutil import parser as dateutil_parser

type Timestamp = tuple[float, float]
"""Seconds since 1970 UTC, and the UTC offset of the written time in seconds."""

EPOCH = datetime(1970, 1, 1)
MAX_TIMESTAMP_LENGTH = 100

# BST is British, IST Indian, and CST and PST North American. Other ambiguous ones are left out.
_ZONE_ABBREVIATIONS = {
    -10: "HST",
    -9: "AKST HDT",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "CST MDT",
    -5: "EST CDT COT PET",
    -4: "EDT CLT VET BOT",
    -3.5: "NST",
    -3: "ADT BRT ART UYT CLST",
    -2.5: "NDT",
    -2: "BRST",
    0: "Z UT UTC GMT WET",
    1: "CET MET MEZ WEST BST WAT",
    2: "CEST MEST MESZ EET SAST CAT",
    3: "EEST MSK EAT IDT TRT",
    5: "PKT",
    5.5: "IST",
    5.75: "NPT",
    7: "ICT WIB",
    8: "SGT HKT MYT PHT AWST WITA",
    9: "JST KST WIT",
    9.5: "ACST",
    10: "AEST",
    10.5: "ACDT",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
_ZONES = {
    name: timezone(timedelta(hours=hours))
    for hours, names in _ZONE_ABBREVIATIONS.items()
    for name in names.split()
}
ZONE_ABBREVIATION = "|".join(_ZONES)
_MONTH_NAMES = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE_WORD = re.compile(f"{_MONTH_NAMES}|mon|tue|wed|thu|fri|sat|sun", re.IGNORECASE)
_MONTH_NAME = re.compile(_MONTH_NAMES, re.IGNORECASE)
_TIME_OF_DAY = re.compile(
    # Dots (18.00.00) make a time of day only after a date; alone they could be a date.
    r"(?:(?<!\d)(?=\d\d?:)|(?<=\d[ T])(?=\d\d?\.\d\d(?:\.\d\d|$))|(?<=-\d\d-\d\d-))"
    r"([01]?\d|2[0-4])[:.]([0-5]\d)(?:[:.]((?:[0-5]\d|60)(?:[.,]\d+)?))?(?![\d:])"
)
_MERIDIEM = re.compile(r"\s*([ap])\.?m\b\.?", re.IGNORECASE)
_ZONE_NAME = rf"(?:[A-Z][A-Za-z]+(?:/[A-Z][\w-]+)+|[A-Z]{{2,5}}|(?i:{ZONE_ABBREVIATION}))\b"
_ZONE = re.compile(
    rf"(?:^|\s)\s*(?:\[?(?P<name>{_ZONE_NAME})\]?|(?=[+-]\d))"
    r"(?:\s*(?P<sign>[+-])(?P<hours>[01]?\d):?(?P<minutes>[0-5]\d)?\b)?"
    # Go and JavaScript repeat the zone as a name after the offset. Go adds its monotonic clock.
    r"(?:\s*[A-Z]{3,5}(?: m=\S+)?$|\s*[(\[].*[)\]]$)?"
)
_YEAR_LAST_DATE = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_YEAR_FIRST_DATE = re.compile(r"((?:1[6-9]|2\d)\d\d)[./年-] ?(\d\d?)(?:[./月-] ?(\d\d?)日?)?")
_LEADING_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* +", re.IGNORECASE)
_SEPARATORS = re.compile(r"^[ ,:_\[\]-]+|(?:(?<=\d)T)?[ ,:_@\[\]-]*$")


class UnknownZoneError(ValueError):
    """The text is a valid time, but for its zone name, which is the exception's argument."""


class _DateAndZone(NamedTuple):
    """Everything in a timestamp but the time of day. Dates are midnights in local seconds."""

    day_first_date: float | None
    month_first_date: float | None
    meridiem_hours: int | None
    zone: tzinfo | str
    """A string if the name is unknown."""


def convert_datetime(moment: datetime) -> Timestamp:
    """Convert a datetime to a timestamp. One without a zone is UTC."""
    offset = moment.utcoffset()
    if offset is None:
        return (moment - EPOCH).total_seconds(), 0.0
    return moment.timestamp(), offset.total_seconds()


def compute_utc_seconds(*date_parts: int) -> float | None:
    """Convert year, month, day and so on to epoch seconds. None if there is no such date."""
    try:
        return datetime(*date_parts, tzinfo=UTC).timestamp()  # type: ignore[arg-type, misc]
    except ValueError:
        return None


# A busy stream repeats each second's text many times.
@lru_cache(maxsize=256)
def parse_time_text(text: str) -> tuple[Timestamp | None, Timestamp | None]:
    """Parse stripped text with the day first, and with the month first.

    Each result is None if that order gives no valid time. Raises UnknownZoneError.
    """
    if len(text) > MAX_TIMESTAMP_LENGTH:
        return None, None
    if text[8:9] == "T" and text[:8].isdigit():
        try:  # ISO 8601 basic format: 20240131T235959Z
            timestamp = convert_datetime(datetime.fromisoformat(text))
        except ValueError:
            return None, None
        return timestamp, timestamp
    match = _TIME_OF_DAY.search(text)
    if match is None:
        day_first, month_first, _, zone = _parse_date_and_zone(text, None)
        seconds = 0.0
    else:
        before, after = text[: match.start()], text[match.end() :]
        day_first, month_first, meridiem_hours, zone = _parse_date_and_zone(before, after)
        hour = int(match[1]) if meridiem_hours is None else int(match[1]) % 12 + meridiem_hours
        seconds = 3600 * hour + 60 * int(match[2]) + float((match[3] or "0").replace(",", "."))
    first = None if day_first is None else _localize_seconds(day_first + seconds, zone)
    if month_first == day_first:
        return first, first
    return first, None if month_first is None else _localize_seconds(month_first + seconds, zone)


@lru_cache(maxsize=256)
def parse_with_pattern(text: str, pattern: str) -> Timestamp:
    """Call `strptime`, whose %Z knows only UTC and the names of the machine's own zone."""
    if "%Z" in pattern and "%z" not in pattern:
        for match in re.finditer(_ZONE_NAME, text):
            if isinstance(zone := _find_zone(match[0]), tzinfo):
                moment = datetime.strptime(text, pattern.replace("%Z", match[0]))
                return convert_datetime(moment.replace(tzinfo=zone))
        raise ValueError(text)
    return convert_datetime(datetime.strptime(text, pattern))


def _localize_seconds(local_seconds: float, zone: tzinfo | str) -> Timestamp:
    if isinstance(zone, str):
        raise UnknownZoneError(zone)
    moment = None if type(zone) is timezone else EPOCH + timedelta(seconds=local_seconds)
    offset = (zone.utcoffset(moment) or timedelta()).total_seconds()
    return local_seconds - offset, offset


def _find_zone(name: str) -> tzinfo | str:
    try:
        return ZoneInfo(name) if "/" in name else _ZONES[name.upper()]
    except ZoneInfoNotFoundError, KeyError, ValueError, OSError:
        return name


def _resolve_zone(name: str | None, offset_seconds: int | None) -> tzinfo | int | None:
    """Serve dateutil's `tzinfos`, for times without minutes such as "5 Mar 2024 10 PM SGT"."""
    zone = _find_zone(name) if name else offset_seconds
    if isinstance(zone, str):
        raise ValueError(zone)
    return zone


@lru_cache(maxsize=4096)
def _parse_date_and_zone(before: str, after: str | None) -> _DateAndZone:
    """Parse the text `before` and `after` the time of day. `after` is None if there is none."""
    meridiem_hours = None
    if after and (meridiem := _MERIDIEM.match(after)):
        meridiem_hours, after = 12 * (meridiem[1] in "pP"), after[meridiem.end() :]
    zone: tzinfo | str = UTC
    for match in _ZONE.finditer(after or ""):
        name, sign, hours, minutes = match.groups()
        if after and (sign or (name and not _DATE_WORD.match(name))):
            if sign:
                offset = timedelta(hours=int(hours), minutes=int(minutes or 0))
                zone = timezone(-offset if sign == "-" else offset)
            else:
                zone = _find_zone(name)
            after = after[: match.start()] + after[match.end() :]
            break
    date_text = _SEPARATORS.sub("", f"{before} {after or ''}")
    if not date_text and after is not None:
        # "10:30 ERROR" is not a time in an unknown zone.
        midnight = None if isinstance(zone, str) else 0.0
        return _DateAndZone(midnight, midnight, meridiem_hours, zone)
    return _DateAndZone(*_parse_date(date_text), meridiem_hours, zone)


@lru_cache(maxsize=4096)
def _parse_date(text: str) -> tuple[float | None, float | None]:
    """Return the date's midnight in seconds with the day first, and with the month first."""
    text = _LEADING_WEEKDAY.sub("", text)
    if match := _YEAR_LAST_DATE.fullmatch(text):
        first, second, year = int(match[1]), int(match[3]), int(match[4])
        if len(match[4]) == 2:
            if match[2] == "." and len(text) < 8:  # 1.9.24 is a version
                return None, None
            year += 2000 if year < 69 else 1900
        day_first = compute_utc_seconds(year, second, first)
        # Where dates are written with dots, the day comes first.
        if match[2] == "." and day_first is not None:
            return day_first, day_first
        return day_first, compute_utc_seconds(year, first, second)
    seconds = None
    if match := _YEAR_FIRST_DATE.fullmatch(text):
        seconds = compute_utc_seconds(int(match[1]), int(match[2]), int(match[3] or 1))
    elif len(text) == 8 and text.isdecimal():
        seconds = compute_utc_seconds(int(text[:4]), int(text[4:6]), int(text[6:]))
    elif _MONTH_NAME.search(text) and re.search(r"\d", text) and len(text) > 4:
        try:  # Logs may omit the year; a leap year allows 29 February.
            moment = dateutil_parser.parse(
                text, default=datetime(2000, 1, 1), tzinfos=_resolve_zone
            )
            seconds = convert_datetime(moment)[0]
        except ValueError, ArithmeticError:
            seconds = None
    return seconds, seconds
