"""Inference of how a field writes its numbers: unit, decimal mark, or base64."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Literal

import msgspec
import numpy as np

from streamiforest.events.envelopes import decode_base64_bytes, decode_base64_decimal
from streamiforest.events.quantities import (
    PHONE_OR_IP_ADDRESS,
    are_labels,
    convert_unit,
    is_known_unit,
    parse_clock_duration,
    parse_number_token,
)
from streamiforest.events.scalars import JsonScalar, is_missing_value, parse_number
from streamiforest.events.timestamps import is_timestamp_text

MIN_NUMERIC_SHARE = 0.8

_MIN_DISTINCT_UNPADDED_DECIMALS = 16
# With fewer distinct values, "720p" and "4xx" are labels.
_MIN_DISTINCT_SUFFIXED_NUMBERS = 16
_EXAMPLE_COUNT = 16
_MAX_MEDIAN_DURATION_SECONDS = 4 * 3600
_SUFFIXED_NUMBER = re.compile(r"-?\d[\d.,]* ?([^\W\d_][^\W\d]*(?:[/ ][^\W\d]+)?)")


class NumberFormat(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one field's text converts to numbers."""

    unit: str = ""
    """The unit that other units are converted to."""
    decimal_mark: Literal[".", ","] = "."
    is_base64: bool = False
    """Text is a Kafka Connect decimal of unknown scale."""

    def parse_value(self, value: JsonScalar) -> float:
        """Convert a normalized value to a number in `unit`, or NaN if that is not possible."""
        if type(value) is not str:
            return math.nan if value is None else float(value)
        if self.is_base64 and (decoded := decode_base64_decimal(value)) is not None:
            return decoded
        if self.decimal_mark == "." or "." not in value:
            number = parse_number(value.removesuffix(self.unit).removeprefix(self.unit))
            if not math.isnan(number):
                return number
        if self.unit and not is_known_unit(self.unit):
            singular = self.unit.removesuffix("s")
            if value.endswith((singular, f"{singular}s")):
                value = value.rpartition(singular)[0].rstrip()
        token = parse_number_token(value)
        if token is None:
            seconds = parse_clock_duration(value) if self.unit else None
            converted = None if seconds is None else convert_unit(seconds, "s", self.unit)
            return parse_number(value) if converted is None else converted
        try:
            number = float(token.to_number(self.decimal_mark))
        except OverflowError:
            return math.nan
        converted = convert_unit(number, token.unit, self.unit)
        return math.nan if converted is None else converted


def infer_number_format(
    values: Sequence[JsonScalar], current_format: NumberFormat, is_numeric: bool
) -> NumberFormat | None:
    """Return the format that fits `values`, or None if only plain numbers among them count.

    `current_format` is kept wherever the sample does not contradict it. `is_numeric` says that
    the field is known to hold numbers, so that less evidence is needed.
    """
    texts = Counter(value for value in values if type(value) is str and not is_missing_value(value))
    if not texts:
        return current_format
    if _are_base64_decimals(list(texts), current_format.is_base64):
        return NumberFormat(is_base64=True)
    if _are_clock_durations(list(texts), is_numeric):
        is_duration = current_format.unit and convert_unit(1, "s", current_format.unit)
        return current_format if is_duration else NumberFormat("s")
    if unit := _find_unknown_unit(texts, is_numeric):
        return NumberFormat(unit, current_format.decimal_mark)
    if not any(map(parse_number_token, islice(texts, _EXAMPLE_COUNT))):
        return None
    tokens = [
        token
        for text, count in texts.items()
        if not PHONE_OR_IP_ADDRESS.fullmatch(text) and (token := parse_number_token(text))
        for _ in range(count)
    ]
    if not tokens:
        return None
    marks = Counter(token.decimal_marks for token in tokens)
    decimal_mark = current_format.decimal_mark
    if marks["."] != marks[","]:
        decimal_mark = "." if marks["."] > marks[","] else ","
    unit_counts = Counter(token.unit for token in tokens if token.unit)
    unit = current_format.unit
    if unit_counts:
        commonest_unit = unit_counts.most_common(1)[0][0]
        if not is_numeric and are_labels(commonest_unit, len(set(tokens))):
            return None
        is_multiplier = convert_unit(1, commonest_unit, "") != 1
        is_convertible = bool(unit) and convert_unit(1, commonest_unit, unit) is not None
        # A few values with a unit do not show the unit of the many that have none.
        if not is_multiplier and not is_convertible and unit_counts.total() >= len(tokens) / 2:
            unit = commonest_unit
    return NumberFormat(unit, decimal_mark)


def _are_clock_durations(texts: list[str], is_numeric: bool) -> bool:
    """Whether distinct `texts` such as "00:01:30", in stream order, are not times of day."""
    durations = (parse_clock_duration(text) for text in texts if ":" in text)
    seconds = [number for number in durations if number is not None]
    if len(seconds) < MIN_NUMERIC_SHARE * len(texts):
        return False
    if is_numeric or len(seconds) < _EXAMPLE_COUNT:
        return is_numeric
    # Times of day are in order, or else centre on the daytime.
    median = np.median(seconds)
    median_deviation = np.median(np.abs(np.subtract(seconds, median)))
    is_ordered = np.median(np.abs(np.diff(seconds))) < median_deviation / 2
    return bool(not is_ordered and median < _MAX_MEDIAN_DURATION_SECONDS)


def _find_unknown_unit(texts: Counter[str], is_numeric: bool) -> str | None:
    """Return the word after most numbers, if only its repetition shows that it is a unit."""
    if len(texts) < _MIN_DISTINCT_SUFFIXED_NUMBERS and not is_numeric:
        return None
    units = Counter(
        match[1]
        for text in texts
        if (match := _SUFFIXED_NUMBER.fullmatch(text)) and not parse_number_token(text)
    )
    unit = next((unit for unit, count in units.items() if count > 0.9 * len(texts)), None)
    return None if unit is None or is_timestamp_text(f"10 {unit}") else unit


def _are_base64_decimals(texts: list[str], was_base64: bool) -> bool:
    """Whether distinct `texts` are integers as Java's `BigInteger.toByteArray` writes them."""
    if not was_base64 and decode_base64_bytes(texts[0]) is None:
        return False
    decoded = [data for data in map(decode_base64_bytes, texts) if data is not None]
    if was_base64:
        return len(decoded) >= MIN_NUMERIC_SHARE * len(texts)
    if len(decoded) < len(texts) or all(data.isascii() and data[0] >= 32 for data in decoded):
        return False
    # That encoding has no redundant leading byte.
    if any(len(data) > 1 and (data[0], data[1] >> 7) in ((0, 0), (255, 1)) for data in decoded):
        return False
    # Random ids and checksums have one length, and half of them are negative.
    negative_count = sum(data[0] >= 128 for data in decoded)
    if negative_count > len(decoded) / 4 and len(set(map(len, decoded))) == 1:
        return False
    characters = "".join(texts)
    # Without padding, words and codes are valid base64 too, but use only part of its alphabet.
    uses_alphabet = all(re.search(part, characters) for part in (r"\+", r"\d", "[a-z]", "[A-Z]"))
    return "=" in characters or (uses_alphabet and len(texts) >= _MIN_DISTINCT_UNPADDED_DECIMALS)
