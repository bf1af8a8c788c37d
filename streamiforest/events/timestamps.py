"""Parsing of a time field's values into epoch seconds and a UTC offset."""

import math
import numbers
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from itertools import pairwise
from typing import Any

from streamiforest.errors import EventError, SettingsError
from streamiforest.events.missing_values import MISSING_VALUE_TOKENS
from streamiforest.events.time_text import (
    EPOCH,
    Timestamp,
    UnknownZoneError,
    compute_utc_seconds,
    convert_datetime,
    parse_time_text,
    parse_with_pattern,
)

DAY_FIRST = "day-first"
MONTH_FIRST = "month-first"
# From 1998 to 2033. In this range no number, in any epoch unit, is also a compact date.
MIN_RECENT_SECONDS, MAX_RECENT_SECONDS = 8.8e8, 1.99e9

# Ticks in a second, and the epoch seconds of tick 0.
_NUMERIC_UNITS = {
    "s": (1.0, 0.0),
    "ms": (1e3, 0.0),
    "us": (1e6, 0.0),
    "ns": (1e9, 0.0),
    "excel": (1 / 86_400, (datetime(1899, 12, 30) - EPOCH).total_seconds()),
}
# Windows FILETIME and .NET ticks count 100 ns from these years.
_TICK_ORIGINS = [(datetime(year, 1, 1) - EPOCH).total_seconds() for year in (1601, 1)]
_MAX_DATE_ORDER_VOTES = 16
# More than the longest run of valid compact dates, 60, that a plain count passes through.
_MAX_COMPACT_VOTES = 64
_MIN_BACKWARD_STEPS = 8
_MISSING_TOKENS = MISSING_VALUE_TOKENS | {"nat"}
_DOTTED_TIME_OF_DAY = re.compile(r"([01]\d|2[0-3])\.[0-5]\d\.[0-5]\d")
_COMPACT_DATE = re.compile(
    r"((?:19|20)\d\d)(\d\d)(\d\d)(?:(\d\d)(?:(\d\d)(?:(\d\d)(\d{1,9}|\.\d+)?)?)?)?"
)
_DECIMAL = re.compile(r"[+-]?\d+(?:[.,]\d*)?(?:[eE][+-]?\d+)?")


class AmbiguousDateError(EventError):
    """A date such as 01/02/2024, before any value has shown whether days or months come first."""


@dataclass(slots=True)
class TimestampParser:
    """Parses the values of one time field. Times without a zone are UTC.

    A value with one valid reading always gets that reading. A value with two gets the one that
    most recent values support, counted by saturating votes, so a wrong guess does not last.
    A value that raises EventError casts no vote. The attributes are the whole state.

    Parameters
    ----------
    time_format : str, optional
        A `strptime` pattern, "day-first", "month-first", or the unit of numeric times: "s",
        "ms", "us", "ns" or "excel". None infers the format from the values.
    day_first_votes : int
        Positive if dates such as 01/02/2024 have the day first, negative for the month.
    compact_votes : int
        Negative if numbers such as 20240131 are a count of seconds, and not dates.
    last_voting_number : float
        The last number that changed `compact_votes`; its repeats do not vote.
    """

    time_format: str | None = None
    day_first_votes: int = 0
    compact_votes: int = 0
    last_voting_number: float = 0.0

    def __post_init__(self) -> None:
        names = (DAY_FIRST, MONTH_FIRST, *_NUMERIC_UNITS)
        if self.time_format not in (None, *names) and "%" not in (self.time_format or ""):
            raise SettingsError(
                f"`time_format` {self.time_format!r} is not valid. Give a pattern such as "
                f"'%d/%m/%Y %H:%M', or one of {', '.join(names)}"
            )

    @property
    def date_order(self) -> str | None:
        """The inferred order: "day-first", "month-first", or None without evidence."""
        votes = self.day_first_votes
        return None if not votes else DAY_FIRST if votes > 0 else MONTH_FIRST

    @date_order.setter
    def date_order(self, order: str | None) -> None:
        sign = (order == DAY_FIRST) - (order == MONTH_FIRST)
        self.day_first_votes = sign * _MAX_DATE_ORDER_VOTES

    @property
    def is_date_order_confirmed(self) -> bool:
        """Whether enough values agree on `date_order` for a look-ahead to stop."""
        return abs(self.day_first_votes) >= _MAX_DATE_ORDER_VOTES

    def parse_seconds(self, value: Any) -> float | None:
        """Return the value in epoch seconds, or None if it is missing."""
        timestamp = self.parse_timestamp(value)
        return None if timestamp is None else timestamp[0]

    def parse_timestamp(self, value: Any) -> Timestamp | None:
        """Return the epoch seconds and the UTC offset in seconds, or None if the value is missing.

        The offset is 0 if the value has none. Raises EventError if the value is not a time.
        """
        try:
            value_type = type(value)
            if value_type is str:
                return self._parse_text(value)
            if value_type is int or value_type is float:
                return self._parse_number(value)
            return self._parse_object(value)
        except EventError:
            raise
        except UnknownZoneError as error:
            raise EventError(
                f"{value!r} has the unknown or ambiguous time zone {error.args[0]!r}; write a "
                "UTC offset such as +08:00, or give a `time_format` that spells the zone out, "
                "to read these times as UTC"
            ) from None
        except ValueError, ArithmeticError, re.error:
            shown = "a huge number" if isinstance(value, int) and abs(value) > 1e60 else value
            problem = f"cannot read {shown!r:.80} as a time"
            if self.time_format:
                raise EventError(f"{problem} with `time_format` {self.time_format!r}") from None
            raise EventError(f"{problem}; set `time_format`, such as '%d/%m/%Y %H:%M'") from None

    def _parse_text(self, text: str) -> Timestamp | None:
        time_format = self.time_format
        has_pattern = time_format is not None and "%" in time_format
        if text[4:5] == "-" and not has_pattern:
            try:
                return convert_datetime(datetime.fromisoformat(text))
            except ValueError:
                pass
        text = text.strip()
        if text.lower() in _MISSING_TOKENS:
            return None
        if time_format and has_pattern:
            return parse_with_pattern(text, time_format)
        if _DECIMAL.fullmatch(text):
            # A float cannot hold the 17 digits of 20240305102030001.
            return self._parse_number(
                int(text) if text.isdigit() else float(text.replace(",", "."))
            )
        day_first, month_first = parse_time_text(text)
        if day_first is None and month_first is None:
            raise ValueError(text)
        if day_first == month_first:
            return day_first
        if time_format in (DAY_FIRST, MONTH_FIRST):
            timestamp = day_first if time_format == DAY_FIRST else month_first
            if timestamp is None:
                raise EventError(f"{text!r} does not match `time_format` {time_format!r}")
            return timestamp
        if day_first is None or month_first is None:
            vote = 1 if month_first is None else -1
            # The latest value breaks a tie.
            votes = _add_vote(self.day_first_votes, vote, _MAX_DATE_ORDER_VOTES)
            self.day_first_votes = votes or vote
            return day_first or month_first
        if not self.day_first_votes:
            raise AmbiguousDateError(
                f"{text!r} could have the day or the month first; "
                f"set `time_format` to {DAY_FIRST!r} or {MONTH_FIRST!r}"
            )
        return day_first if self.day_first_votes > 0 else month_first

    def _parse_number(self, number: float) -> Timestamp | None:
        if time_format := self.time_format:
            if "%" in time_format:
                return self._parse_text(str(number).removesuffix(".0"))
            if time_format in _NUMERIC_UNITS and abs(number) <= 1e21:
                ticks_per_second, origin_seconds = _NUMERIC_UNITS[time_format]
                return number / ticks_per_second + origin_seconds, 0.0
        size = abs(number)
        seconds = number / (
            1.0 if size < 1e11 else 1e3 if size < 1e14 else 1e6 if size < 1e17 else 1e9
        )
        if MIN_RECENT_SECONDS <= seconds < MAX_RECENT_SECONDS:
            return seconds, 0.0
        for origin_seconds in _TICK_ORIGINS:
            if MIN_RECENT_SECONDS <= number / 1e7 + origin_seconds < MAX_RECENT_SECONDS:
                return number / 1e7 + origin_seconds, 0.0
        if math.isnan(number):
            return None
        match = _COMPACT_DATE.fullmatch(str(int(number) if number == int(number) else number))
        compact_seconds = None
        if match:
            *date_parts, fraction = match.groups("0")
            compact_seconds = compute_utc_seconds(*map(int, date_parts))
            if compact_seconds is not None:
                compact_seconds += float("0." + fraction.lstrip("."))
        is_invalid_date = match is not None and self.compact_votes >= _MAX_COMPACT_VOTES
        if compact_seconds is None and (size > 1e21 or is_invalid_date):
            raise ValueError(number)
        if number > 0 and float(number) != self.last_voting_number:  # 0 often means "unknown"
            vote = -1 if compact_seconds is None else 1
            self.compact_votes = _add_vote(self.compact_votes, vote, _MAX_COMPACT_VOTES)
            self.last_voting_number = float(number)
        if compact_seconds is None or self.compact_votes < 0:
            return seconds, 0.0
        return compact_seconds, 0.0

    def _parse_object(self, value: Any) -> Timestamp | None:
        if value is None or type(value).__name__ in ("NaTType", "NAType"):
            return None
        if isinstance(value, datetime):
            return convert_datetime(value)
        if isinstance(value, date):
            return convert_datetime(datetime(value.year, value.month, value.day))
        if isinstance(value, str):
            return self._parse_text(str(value))
        if type(value).__name__ == "datetime64":
            return self._parse_object(value.astype("datetime64[us]").item())
        if isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool):
            is_integer = isinstance(value, numbers.Integral)
            return self._parse_number(int(value) if is_integer else float(value))  # type: ignore[arg-type]
        raise ValueError(value)


def is_timestamp_text(text: str) -> bool:
    """Whether text is a date, a time of day or both, and not a number, version or address."""
    text = text.strip()
    if len(text) < 4 or _DECIMAL.fullmatch(text):
        return False
    with suppress(UnknownZoneError, OverflowError):
        return bool(_DOTTED_TIME_OF_DAY.fullmatch(text)) or parse_time_text(text) != (None, None)
    return True


def is_newest_first(seconds: Iterable[float]) -> bool:
    """Whether at least nine in ten of the steps between these times go backward."""
    steps = [later - earlier for earlier, later in pairwise(seconds)]
    backward_count = sum(step < 0 for step in steps)
    return backward_count >= max(_MIN_BACKWARD_STEPS, 9 * sum(step > 0 for step in steps))


def _add_vote(votes: int, vote: int, limit: int) -> int:
    return max(-limit, min(limit, votes + vote))
