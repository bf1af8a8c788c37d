"""Normalization, parsing and hashing of an event's scalar values."""

import math
import numbers
import unicodedata
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from streamiforest.events.envelopes import decode_variable_scale_decimal
from streamiforest.events.limits import TEXT_LENGTH
from streamiforest.events.missing_values import MISSING_VALUE_TOKENS

JsonScalar = bool | int | float | str | None

_BOOLEAN_WORDS = {"true": 1.0, "false": 0.0}


def normalize_scalar(value: Any) -> JsonScalar:
    """Convert a scalar to a bounded value that JSON and snapshots can hold. None is missing."""
    value_type = type(value)
    if value_type is str:
        text = value.strip()
        return (
            text if len(text) <= TEXT_LENGTH and text.isascii() else truncate_text(text)
        ) or None
    if value_type is float:
        return None if math.isnan(value) else value
    if value_type is int:
        return value if -(2**63) <= value < 2**63 else _normalize_large_integer(value)
    if value_type is bool or value is None:
        return value  # type: ignore[no-any-return]
    return _normalize_object(value)


def truncate_text(text: str) -> str:
    """Return valid Unicode of at most `TEXT_LENGTH` characters. A hash replaces the excess."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).encode("utf-8", "backslashreplace").decode()
    if len(text) <= TEXT_LENGTH:
        return text
    return f"{text[: TEXT_LENGTH - 17]}…{xxh3_64_intdigest(text.encode()):016x}"


def parse_number(value: JsonScalar) -> float:
    """Convert a number, a boolean or their plain text to a float. Anything else is NaN."""
    if value is None:
        return math.nan
    try:
        return float(value)
    except ValueError:
        return _BOOLEAN_WORDS.get(str(value).lower(), math.nan)


def is_missing_value(value: JsonScalar) -> bool:
    """Whether `value` is None, or a token such as "N/A"."""
    return value is None or (type(value) is str and value.lower() in MISSING_VALUE_TOKENS)


def hash_value(value: JsonScalar) -> float:
    """Hash to an integer from 1 to 2**52, equal in every process and for 7, 7.0 and "7"."""
    if type(value) is str:
        return hash_text(value)
    if value is None:
        return math.nan
    if type(value) is bool:
        value = "true" if value else "false"
    elif type(value) is float and value.is_integer():
        value = int(value)
    return hash_text(str(value))


def hash_category(value: JsonScalar) -> float:
    """Like `hash_value`, but equal for "Oslo" and "OSLO"."""
    if type(value) is str:
        value = unicodedata.normalize("NFKC", value).casefold()
    return hash_value(value)


def hash_text(text: str) -> float:
    """Compute `hash_value` for text that is already normalized."""
    return (xxh3_64_intdigest(text.encode()) >> 12) + 1.0


def encode_presence(value: JsonScalar) -> float:
    """Return NaN for None, and 1 for any other value."""
    return math.nan if value is None else 1.0


def _normalize_large_integer(value: int) -> str | float:
    """Digits keep a 128-bit id exact, and still parse as a number."""
    if value.bit_length() <= 512:
        return str(value)
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _normalize_object(value: Any) -> JsonScalar:
    if type(value).__name__ in ("NaTType", "NAType"):
        return None
    if isinstance(value, Enum):
        return normalize_scalar(value.name)
    if isinstance(value, np.timedelta64):
        return normalize_scalar(value / np.timedelta64(1, "s"))
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return normalize_scalar(int(value))
    if isinstance(value, Decimal):
        if value.is_finite() and value.adjusted() < 100 and value == value.to_integral_value():
            return normalize_scalar(int(value))
        return None if value.is_nan() else float(value)
    if isinstance(value, numbers.Real):
        return normalize_scalar(float(value))
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bytes | bytearray):
        return normalize_scalar(value.decode("utf-8", "backslashreplace"))
    if isinstance(value, dict) and (number := decode_variable_scale_decimal(value)) is not None:
        return number
    return truncate_text(str.__str__(str(value)).strip()) or None
