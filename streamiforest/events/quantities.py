"""Numbers written as text: digit grouping, decimal commas, currencies and convertible units."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from streamiforest.events.timestamps import is_timestamp_text

MAX_NUMBER_LENGTH = 400
PHONE_OR_IP_ADDRESS = re.compile(r"\+\d[\d ]{7,}|(?:[12]?\d?\d\.){3}[12]?\d?\d")

_CURRENCY_SYMBOL = r"(?:US|AU|CA|HK|NZ|[ACRS])?\$|[€£¥₹₩₽₺₪₫฿₱₦₴]"
_CURRENCY_CODES = (
    "USD EUR GBP CHF JPY CNY INR CAD AUD NZD SGD HKD KRW BRL MXN SEK NOK DKK PLN CZK ZAR TRY AED "
    "RUB UAH HUF RON ILS SAR EGP NGN KES THB IDR MYR TWD VND PKR ARS CLP COP kr zł Kč Rs Rp"
)
_CURRENCY = re.compile(f"{_CURRENCY_SYMBOL}|{_CURRENCY_CODES.replace(' ', '|')}")
# For each dimension, the names of each unit and its size in the smallest unit.
_UNIT_SIZES: dict[str, dict[str, float]] = {
    "multiplier": {"k K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12},
    "duration": {
        "ns nsec nanos nanosecond nanoseconds": 1,
        "us µs μs usec micros microsecond microseconds": 1e3,
        "ms msec msecs millis millisecond milliseconds": 1e6,
        "s sec secs second seconds": 1e9,
        "m min mins minute minutes": 60e9,
        "h hr hrs hour hours": 3600e9,
        "d day days": 86_400e9,
    },
    "size": {"B byte bytes": 1}
    | {f"{prefix}B": 1000**power for power, prefix in enumerate("kMGTP", 1)}
    | {f"{prefix}iB {prefix}i": 1024**power for power, prefix in enumerate("KMGTP", 1)},
    "bit rate": {"bps bit/s": 1}
    | {f"{prefix}bps {prefix}bit/s {prefix}b/s": 1000**n for n, prefix in enumerate("kMGT", 1)}
    | {"B/s": 8}
    | {f"{prefix}B/s": 8 * 1000**power for power, prefix in enumerate("kMGT", 1)}
    | {f"{prefix}iB/s": 8 * 1024**power for power, prefix in enumerate("KMGT", 1)},
    "length": {"mm": 1, "cm": 10, "m": 1e3, "km": 1e6, "ft": 304.8, "mi miles": 1_609_344},
    "speed": {"km/h kph": 1, "m/s": 3.6, "mph": 1.609344},
    "mass": {"mg": 1, "g": 1e3, "kg": 1e6, "oz": 28_349.523125, "lb lbs": 453_592.37},
    "volume": {"ml mL": 1, "l L": 1e3},
    "frequency": {"Hz": 1, "kHz": 1e3, "MHz": 1e6, "GHz": 1e9},
    "power": {"mW": 1, "W": 1e3, "kW": 1e6, "MW": 1e9},
    "energy": {"Wh": 1, "kWh": 1e3, "MWh": 1e6},
    "voltage": {"mV": 1, "V": 1e3, "kV": 1e6},
    "current": {"mA": 1, "A": 1e3},
    "pressure": {"Pa": 1, "hPa mbar": 100, "kPa": 1e3, "bar": 1e5, "MPa": 1e6, "psi": 6894.757},
    "ratio": {"‰": 1, "%": 10},
    "angle": {"°": 1},
    "temperature": {"°C ℃": 9, "°F ℉": 5},
}
_UNIT_ZEROS = {"°F": 32.0, "℉": 32.0}

_NUMBER = re.compile(
    rf"(?P<sign>[-+(]?)(?P<prefix>{_CURRENCY.pattern}|) *(?P<inner_sign>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<exponent>[eE][+-]?\d+|)"
    rf"(?P<suffix> *(?:{_CURRENCY_SYMBOL}|[%‰℃℉]|°[CF]?|[^\W\d][\w/]{{0,11}})|)(?P<closing>[-)]?)"
)
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)(ns|[muµ]s|[dhms]) ?")
_COMPOUND_DURATION = re.compile(
    rf"(?:{_DURATION_PART.pattern}){{2,6}}|PT(?:\d+(?:\.\d+)?[HMS]){{1,3}}"
)
_TYPOGRAPHY = str.maketrans("\u2212\u2013\xa0\u202f\u2009\u2019\uff0e\uff0c", "--   '.,")
_DIGIT_GROUPING = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[,' ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d*)?"),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,\d+)?"),
}
_TO_PLAIN_DIGITS = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
_MAX_UNKNOWN_UNIT_LENGTH = 5
_MIN_DISTINCT_WEAK_QUANTITIES = 5
_CLOCK_DURATION = re.compile(
    r"(?:(\d{1,5})(?: days?,? |\.))?(\d{1,6}):([0-5]\d):([0-5]\d(?:\.\d+)?)"
)


class NumberToken(NamedTuple):
    """Text that is a number under at least one decimal mark."""

    digits: str
    exponent: str
    is_negative: bool
    unit: str
    """The unit or currency as written, or an empty string."""
    decimal_marks: str
    """The decimal marks under which `digits` is valid: ".", "," or both."""

    @property
    def is_ambiguous(self) -> bool:
        """Whether the two decimal marks give different values, as for 1.234."""
        return len(self.decimal_marks) == 2 and ("." in self.digits or "," in self.digits)

    @property
    def is_code(self) -> bool:
        """Whether a float would lose information: leading zeros, or more than 15 digits."""
        digits = self.digits
        is_integer = digits.isdigit() and not self.exponent
        return is_integer and (len(digits) > 15 or (digits[0] == "0" and len(digits) > 1))

    def to_number(self, decimal_mark: str) -> int | float:
        """Return the value under `decimal_mark`, or under the other mark if only that is valid."""
        mark = decimal_mark if decimal_mark in self.decimal_marks else self.decimal_marks
        text = self.digits.translate(_TO_PLAIN_DIGITS[mark]) + self.exponent
        number = int(text) if text.isdigit() else float(text)
        return -number if self.is_negative else number


def parse_number_token(text: str) -> NumberToken | None:
    """Split stripped text such as "$1,234.50", "(12)" or "1m30s". None if it is not a number."""
    if len(text) > MAX_NUMBER_LENGTH:
        return None
    match = _NUMBER.fullmatch(text if text.isascii() else text.translate(_TYPOGRAPHY))
    if match is None:
        return _parse_compound_duration(text)
    sign, prefix, inner_sign, digits, exponent, suffix, closing = match.groups()
    signs, unit = sign + inner_sign + closing, prefix + suffix.strip()
    marks = "".join([mark for mark, regex in _DIGIT_GROUPING.items() if regex.fullmatch(digits)])
    if not marks or signs not in ("", "+", "-", "()"):
        return None
    if unit and not is_known_unit(unit):
        is_short_word = suffix[:1] == " " and len(suffix.strip()) <= _MAX_UNKNOWN_UNIT_LENGTH
        if not is_short_word or is_timestamp_text(text):
            return _parse_compound_duration(text)
    return NumberToken(digits, exponent, signs in ("-", "()"), unit, marks)


def is_known_unit(unit: str) -> bool:
    """Whether `unit` is a currency or a unit that `convert_unit` knows."""
    return bool(_find_unit_sizes(unit))


def are_labels(unit: str, distinct_count: int) -> bool:
    """Whether so few distinct values in `unit` are labels, such as "4G" or "200 OK"."""
    is_weak = not is_known_unit(unit) or bool(re.fullmatch("[A-Za-rt-z]", unit))
    return is_weak and distinct_count < _MIN_DISTINCT_WEAK_QUANTITIES


def parse_clock_duration(text: str) -> float | None:
    """Return the seconds in "0:01:30", pandas's "2 days 00:01:30" or .NET's "2.00:01:30"."""
    if not (match := _CLOCK_DURATION.fullmatch(text)):
        return None
    days, hours, minutes, seconds = map(float, match.groups("0"))
    return ((24 * days + hours) * 60 + minutes) * 60 + seconds


def convert_unit(number: float, from_unit: str, to_unit: str) -> float | None:
    """Convert between two units of one dimension. Return None if the dimensions differ.

    A number without a unit is taken to be in `to_unit`. If `to_unit` is empty, only multipliers
    such as "k" apply. Amounts in different currencies keep their face values.
    """
    if from_unit == to_unit or not from_unit:
        return number
    from_sizes = _find_unit_sizes(from_unit)
    if not to_unit:
        return number * from_sizes.get("multiplier", 1)
    for dimension, to_size in _find_unit_sizes(to_unit).items():
        if dimension in from_sizes:
            distance = (number - _UNIT_ZEROS.get(from_unit, 0)) * from_sizes[dimension]
            return distance / to_size + _UNIT_ZEROS.get(to_unit, 0)
    return None


@lru_cache(maxsize=1024)
def _find_unit_sizes(unit: str) -> dict[str, float]:
    """Return the unit's size in each dimension that has it: "m" is both minutes and metres."""
    if _CURRENCY.fullmatch(unit):
        return {"currency": 1}
    # Letter case is ignored only without an exact match, since mW is not MW.
    for normalize in (str, str.lower) if len(unit) > 1 else (str,):
        sizes = {
            dimension: size
            for dimension, units in _UNIT_SIZES.items()
            for names, size in units.items()
            if normalize(unit) in normalize(names).split()
        }
        if sizes:
            return sizes
    return {}


def _parse_compound_duration(text: str) -> NumberToken | None:
    """Parse a duration as Go ("1m30s") or ISO 8601 ("PT1M30S") writes it, into seconds."""
    if not _COMPOUND_DURATION.fullmatch(text):
        return None
    parts = _DURATION_PART.findall(text.lower())
    seconds = math.fsum(convert_unit(float(number), unit, "s") or 0 for number, unit in parts)
    return NumberToken(f"{seconds:.9f}", "", False, "s", ".") if seconds < math.inf else None
