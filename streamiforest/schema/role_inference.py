"""Inference of a field's role from its path and a sample of its values."""

import math
import re
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from streamiforest.array_types import FloatArray
from streamiforest.events.scalars import JsonScalar, is_missing_value, parse_number
from streamiforest.events.text_templates import extract_template
from streamiforest.events.timestamps import is_timestamp_text
from streamiforest.schema.field_statistics import NUMERIC_ROLES, FieldStatistics
from streamiforest.schema.number_formats import (
    MIN_NUMERIC_SHARE,
    NumberFormat,
    infer_number_format,
)

# These repeat for a while, but a new value is routine, so they are never categories.
_PROCESS_ID_WORDS = frozenset({"pid", "ppid", "tid"})
# Integers whose name ends in one of these words are identifiers, not measurements.
_IDENTIFIER_WORDS = frozenset(
    {"id", "uid", "uuid", "guid", "key", "hash", "token", "sku", "ref", "serial"}
    | _PROCESS_ID_WORDS
    | {"code", "status", "type", "kind", "category", "port", "zip", "postcode", "phone"}
    | {"userid", "customerid", "accountid", "sessionid", "orderid", "itemid", "zipcode"}
)
# So are these, unless the rest of the path names a measurement, as in `cpu.user`.
_ENTITY_WORDS = frozenset(
    {"user", "customer", "client", "account", "card", "merchant", "vendor", "store", "shop"}
    | {"device", "terminal", "host", "session", "product", "invoice"}
)
_AMOUNT_WORDS = frozenset(
    {"bytes", "total", "count", "size", "sum", "mem", "memory", "amount", "price", "balance"}
    | {"duration", "latency", "elapsed", "cpu"}
)
_MEASUREMENT_WORDS = (
    _AMOUNT_WORDS
    | {"usage", "load", "time", "times", "ticks", "seconds", "ms", "percent", "pct", "rate"}
    | {"per", "num", "avg", "mean", "max", "min", "connections", "requests", "errors"}
)
_CPU_MODE_NAMES = ("system", "sys", "idle")
_TIME_WORDS = frozenset({"time", "timestamp", "ts", "date", "datetime", "epoch", "at"})
_MESSAGE_WORDS = frozenset({"message", "msg", "log", "line", "text", "error", "exception"})
_TICKS_PER_SECOND = {"ms": 1e3, "millis": 1e3, "us": 1e6, "micros": 1e6, "ns": 1e9, "nanos": 1e9}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_YEAR_1998, _YEAR_2100 = 8.8e8, 4.1e9

# A category may have about this many equally common values.
_MAX_CATEGORY_CARDINALITY = 400
_MAX_CATEGORY_DISTINCT_SHARE = 0.55
_MAX_TEMPLATE_DISTINCT_SHARE = 0.8
# Widens both limits for a field that is a category, so that its role does not oscillate.
_CATEGORY_HYSTERESIS = 1.4
# Normalized text is truncated, at a point that varies with the lengths of its variable tokens.
_TEMPLATE_PREFIX_LENGTH = 120
_MAX_REORDERED_SHARE = 1 / 3


class InferredRole(NamedTuple):
    """The result of `infer_role`."""

    role: str
    number_format: NumberFormat
    is_group_counter: bool = False


def infer_role(path: str, statistics: FieldStatistics, known_paths: Container[str]) -> InferredRole:
    """Infer a role from `statistics.review_sample`, and add the sample's steps to its counts."""
    values, current_format = statistics.review_sample, statistics.number_format
    number_format, numbers = _parse_sample(statistics)
    is_numeric = ~np.isnan(numbers)
    missing_count = sum(is_missing_value(values[index]) for index in np.flatnonzero(~is_numeric))
    if missing_count == len(values) and statistics.role:
        return InferredRole(statistics.role, current_format, statistics.is_group_counter)
    if is_numeric.sum() < max(1, MIN_NUMERIC_SHARE * (len(values) - missing_count)):
        return InferredRole(infer_text_role(path, values, statistics.role), number_format)
    numbers = numbers[np.isfinite(numbers)]
    if not len(numbers):
        return InferredRole("number", number_format)
    statistics.rise_count += int((numbers[1:] > numbers[:-1]).sum())
    statistics.fall_count += int((numbers[1:] < numbers[:-1]).sum())
    rise_count, fall_count = statistics.rise_count, statistics.fall_count
    is_integer = bool((numbers == np.floor(numbers)).all())
    if not number_format.unit:
        words = _split_words(path.rpartition(".")[2])
        if _is_epoch_time(numbers, words, statistics) or (is_integer and _are_dates(numbers)):
            return InferredRole("time", number_format)
        is_random_id = is_integer and _AMOUNT_WORDS.isdisjoint(words) and _are_random_ids(numbers)
        if is_random_id or (is_integer and _is_identifier_name(path, known_paths)):
            return InferredRole(infer_text_role(path, values, statistics.role), number_format)
    statistics.is_nondecreasing_integer = is_integer and not fall_count and bool(numbers[-1] > 0)
    # A counter that arrives slightly out of order still trends up; a gauge has been seen to fall.
    has_trend = (
        statistics.role in (None, "counter") and is_integer and _compute_trend(numbers) > 0.97
    )
    # A large integer that has only ever risen counts something rare.
    is_slow_counter = is_integer and rise_count >= 3 and not fall_count and numbers[0] >= 100
    is_group_counter = _is_monotonic(statistics.group_rise_count, statistics.group_fall_count)
    # The counters of groups that started together also trend up as one stream, but often fall.
    has_trend &= not (is_group_counter and fall_count > _MAX_REORDERED_SHARE * rise_count)
    if has_trend or is_slow_counter or _is_monotonic(rise_count, fall_count):
        return InferredRole("counter", number_format)
    if is_group_counter:
        return InferredRole("counter", number_format, is_group_counter=True)
    return InferredRole("number", number_format)


def infer_text_role(path: str, values: Sequence[JsonScalar], current_role: str | None) -> str:
    """Choose among "time", "category", "text" and "id" for values that are not measurements."""
    examples = list(dict.fromkeys(map(str, values)))[:16]
    if sum(map(is_timestamp_text, examples)) >= 0.8 * len(examples):
        return "time"
    counts = Counter(str(value).casefold() for value in values)
    mean_space_count = sum(text.count(" ") for text in counts) / len(counts)
    last_word = _split_words(path)[-1]
    if last_word in _PROCESS_ID_WORDS and not mean_space_count:
        return "id"
    if mean_space_count >= 1 and last_word in _MESSAGE_WORDS:
        return "text"
    has_words = any(map(str.isalpha, "".join(examples)))
    is_sentence = has_words and mean_space_count >= 3
    if is_sentence and (current_role == "text" or _count_templates(values) <= len(counts) / 2):
        return "text"
    # The bias-corrected Chao1 estimate of cardinality, from the values seen once and twice.
    frequencies = Counter(counts.values())
    cardinality = len(counts) + frequencies[1] * (frequencies[1] - 1) / (2 * frequencies[2] + 2)
    margin = _CATEGORY_HYSTERESIS if current_role == "category" else 1.0
    has_few_values = len(values) >= 200 and cardinality <= margin * _MAX_CATEGORY_CARDINALITY
    if has_few_values or len(counts) <= margin * _MAX_CATEGORY_DISTINCT_SHARE * len(values):
        return "category"
    min_space_count = 1 if current_role == "text" else 2
    return "text" if has_words and mean_space_count >= min_space_count else "id"


def extract_value_template(value: JsonScalar) -> str | None:
    """Return the template by which a normalized value of a text field is scored."""
    return None if value is None else extract_template(str(value))[:_TEMPLATE_PREFIX_LENGTH]


def has_repeated_templates(values: Sequence[JsonScalar]) -> bool:
    """Whether templates repeat, as in log messages and not in names or prose."""
    return _count_templates(values) <= _MAX_TEMPLATE_DISTINCT_SHARE * len(values)


def find_slow_counters(fields: dict[str, FieldStatistics]) -> list[str]:
    """Return integers that have hardly moved, but are counters judging by the other fields."""
    counters = [path for path, statistics in fields.items() if statistics.role == "counter"]
    parents = {path.rpartition(".")[0] for path in counters} - {""}
    return [
        path
        for path, statistics in (fields.items() if len(counters) >= 3 else ())
        if statistics.role == "number"
        and statistics.is_nondecreasing_integer
        and (statistics.rise_count or path.rpartition(".")[0] in parents)
    ]


def estimate_log_unit(statistics: FieldStatistics) -> float:
    """Return the median of a sample that spans orders of magnitude, or else 0."""
    numbers = map(statistics.number_format.parse_value, statistics.review_sample)
    magnitudes = sorted(number for number in numbers if 1e-100 < number < 1e100)
    if len(magnitudes) < max(16, len(statistics.review_sample) / 2):
        return 0.0
    median, upper_decile = magnitudes[len(magnitudes) // 2], magnitudes[len(magnitudes) * 9 // 10]
    # An exponential distribution has a ratio of 3.3.
    return median if upper_decile > 3.5 * median else 0.0


def _parse_sample(statistics: FieldStatistics) -> tuple[NumberFormat, FloatArray]:
    """Return the review sample's number format, and its values as numbers or NaN."""
    values, current_format = statistics.review_sample, statistics.number_format
    if str not in set(map(type, values)):
        return current_format, np.array(values, np.float64)
    number_format = infer_number_format(values, current_format, statistics.role in NUMERIC_ROLES)
    parse_value = number_format.parse_value if number_format else parse_number
    numbers = {value: parse_value(value) for value in set(values)}
    return number_format or current_format, np.array([numbers[value] for value in values])


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)] or [""]


def _count_templates(values: Sequence[JsonScalar]) -> int:
    return len(set(map(extract_value_template, set(values))))


def _is_identifier_name(path: str, known_paths: Container[str]) -> bool:
    words = _split_words(path.rpartition(".")[2])
    if words[-1] in _IDENTIFIER_WORDS or words[0] == "id":
        return True
    if words[-1] not in _ENTITY_WORDS or not _MEASUREMENT_WORDS.isdisjoint(_split_words(path)):
        return False
    sibling_paths = (path.removesuffix("user") + name for name in _CPU_MODE_NAMES)
    return not any(sibling in known_paths for sibling in sibling_paths)


def _is_monotonic(rise_count: int, fall_count: int) -> bool:
    """Allow a few falls, since counters restart."""
    return rise_count >= 12 and fall_count <= 0.03 * rise_count


def _is_epoch_time(numbers: FloatArray, words: list[str], statistics: FieldStatistics) -> bool:
    median = float(np.sort(numbers)[len(numbers) // 2])
    units = [unit for unit in (1, 1e3, 1e6, 1e9) if _YEAR_1998 < median / unit < _YEAR_2100]
    if not units or _TICKS_PER_SECOND.get(words[-1], units[0]) != units[0]:
        return False
    is_amount = not _AMOUNT_WORDS.isdisjoint(words)
    if not _TIME_WORDS.isdisjoint(words) and not is_amount:
        return True
    if is_amount or words[-1] in ("sent", "received"):
        return False
    # Sizes and durations can look like dates. But a clock advances, by less than a year within
    # the sample, and if it often steps back then by minutes and not by days.
    seconds = numbers / units[0]
    backward_steps = -np.diff(seconds)[seconds[1:] < seconds[:-1]]
    is_erratic = len(backward_steps) > len(seconds) / 10 and np.median(backward_steps) > 3600
    never_falls = statistics.rise_count > 0 and statistics.fall_count == 0
    is_advancing = never_falls or _compute_trend(numbers) > 0.7
    return bool(is_advancing and not is_erratic and np.ptp(numbers) < median / 50)


def _are_dates(numbers: FloatArray) -> bool:
    """Whether all numbers start with a date as YYYYMMDD, alone or before a time of day."""
    digit_count = len(f"{numbers[0]:.0f}")
    dates = numbers // 10.0 ** (digit_count - 8)
    if digit_count not in (8, 12, 14, 17) or dates.min() < 19_900_101 or dates.max() > 20_991_231:
        return False
    months, days = dates // 100 % 100, dates % 100
    return bool(((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all())


def _are_random_ids(numbers: FloatArray) -> bool:
    """Whether numbers are large, distinct, and uniform by a Kolmogorov-Smirnov test."""
    ordered = np.sort(numbers)
    low, high = float(ordered[0]), float(ordered[-1])
    if len(ordered) < 16 or abs(high) < 1e8 or not abs(high) / 2 < high - low < math.inf:
        return False
    distance = np.abs((ordered - low) / (high - low) - np.linspace(0, 1, len(ordered))).max()
    return bool((ordered[1:] > ordered[:-1]).mean() > 0.98 and distance < 2 / len(ordered) ** 0.5)


def _compute_trend(numbers: FloatArray) -> float:
    """Return Spearman's correlation of the values with their order; 0 if many are equal."""
    count = len(numbers)
    if count < 16 or len(np.unique(numbers)) < count / 4:
        return 0.0
    rank_shifts = np.argsort(numbers, kind="stable") - np.arange(count)
    return 1 - 6 * int((rank_shifts * rank_shifts).sum()) / (count * (count * count - 1))
