"""Values, durations and rates as they appear in reasons."""

from streamiforest.events.scalars import JsonScalar

_MAX_EXACT_LENGTH = 13
_NUMBER_TYPES = (float, int)
_TIME_UNITS = (("second", 1), ("minute", 60), ("hour", 3600), ("day", 86_400))


def format_value(value: JsonScalar) -> str:
    """Format a value from an event. A number is exact, unless it has more digits than any typed."""
    if type(value) is float:
        text = f"{value:.15g}"
        if len(text) <= _MAX_EXACT_LENGTH:
            return text
        return f"{value:.6g}" if -1e4 < value < 1e4 else f"{value:.12g}"
    if isinstance(value, bool):
        return "true" if value else "false"
    return "unknown" if value is None else repr(value)


def format_estimate(value: JsonScalar) -> str:
    """Format a computed value. A number keeps four significant digits, or all its whole ones."""
    if type(value) is float:
        return f"{value:.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return format_value(value)


def format_expected(expected: JsonScalar, actual: JsonScalar, estimate: str) -> str:
    """Return `estimate`, the text of `expected`, or more digits if it would read as `actual`."""
    if type(expected) is float and isinstance(actual, _NUMBER_TYPES):
        difference = expected - actual
        if -1 < difference < 1 and abs(difference) < 1e-3 * abs(expected):
            return f"{expected:.12g}"
    return estimate


def format_count(count: float, noun: str) -> str:
    """Format a count to two significant digits, or all its whole ones, with its noun."""
    text = f"{count:.0f}" if count >= 10 else f"{count:.2g}"
    return f"{text} {noun}" if text == "1" else f"{text} {noun}s"


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which it has at least two, such as "12 minutes"."""
    unit, size = next(
        (unit for unit in _TIME_UNITS[::-1] if seconds >= 2 * unit[1]), _TIME_UNITS[0]
    )
    return format_count(seconds / size, unit)


def format_rate(events_per_second: float) -> str:
    """Format a rate in the smallest unit in which it is at least one, such as "2 a day"."""
    units = (unit for unit in _TIME_UNITS if events_per_second * unit[1] >= 1)
    unit, size = next(units, _TIME_UNITS[-1])
    count = events_per_second * size
    return f"{count:.{'0f' if count >= 10 else '2g'}} {'an' if unit == 'hour' else 'a'} {unit}"
