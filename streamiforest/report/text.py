"""Formats values as short, visible text. Markup is escaped later, by the template or chart."""

import html
import re
from datetime import datetime, timedelta
from typing import Any

from streamiforest.events.scalars import normalize_scalar

# Control characters, bidirectional overrides and lone surrogates.
_INVISIBLE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_EPOCH = datetime(1970, 1, 1)


def truncate_text(text: str, max_length: int) -> str:
    """Escape invisible characters, and truncate to `max_length` characters."""
    escaped_text = _INVISIBLE_PATTERN.sub(
        lambda match: ascii(match[0])[1:-1], text[: max_length + 1]
    )
    if len(escaped_text) <= max_length and count_html_bytes(escaped_text) <= 2 * max_length:
        return escaped_text
    escaped_text = escaped_text[: max_length - 1]
    while count_html_bytes(escaped_text) > 2 * max_length:  # Bounds the size after escaping.
        escaped_text = escaped_text[: len(escaped_text) * 7 // 8]
    return escaped_text + "…"


def count_html_bytes(text: str) -> int:
    """Count the UTF-8 bytes of `text` after HTML escaping."""
    return len(html.escape(text).encode())


def truncate_name(name: str, max_length: int) -> str:
    """Truncate the middle of a field name, since nested names differ most at the end."""
    if len(name) > max_length:
        name = f"{name[: max_length // 3]}…{name[max_length // 3 + 1 - max_length :]}"
    return truncate_text(name, max_length)


def format_value(value: Any, max_length: int) -> str:
    """Format a field's value as it was in the event."""
    value = normalize_scalar(value)
    if value is None:
        return "(missing)"
    return str(value).lower() if isinstance(value, bool) else truncate_text(str(value), max_length)


def format_number(value: float) -> str:
    """Format with six significant digits, or as an integer if that has more."""
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:,.6g}"


def format_round_number(value: float) -> str:
    """Format a tick value with an SI suffix, as Plotly's axes do."""
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e12:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def format_percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def format_time(seconds: float) -> str:
    """Format epoch seconds as a UTC date and time."""
    try:
        return (_EPOCH + timedelta(seconds=seconds)).isoformat(" ", "seconds")
    except OverflowError:
        return f"{seconds:g} s after 1970"


def format_duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{format_number(round(seconds / size, 1))} {unit}"
    return f"{seconds:.3g} s"
