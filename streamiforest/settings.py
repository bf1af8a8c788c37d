"""The one definition of a detector's parameters. Arguments, flags, TOML and snapshots map to it."""

import difflib
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec
from msgspec import Meta

from streamiforest.errors import SettingsError

Role = Literal["number", "category", "counter", "id", "text", "time"]
Direction = Literal["high", "low"]

DECISION_SETTINGS = ("alert_rate", "threshold", "incident_rate", "suppress")
"""Settings that can change at any time. All others are model settings, and are read-only."""

MAX_EVENT_SHARE = 0.5

_SEQUENCE_SETTINGS = ("entities", "fields", "ignore", "suppress")
_MAPPING_SETTINGS = ("roles", "directions")
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER_PATTERN = r"\d+(?:\.\d+)?"
_DURATION_PATTERN = re.compile(
    rf"\s*({_NUMBER_PATTERN})\s*({'|'.join(_SECONDS_PER_UNIT)})\s*", re.IGNORECASE
)
_RATE_PATTERN = re.compile(rf"\s*({_NUMBER_PATTERN})\s*/\s*({_NUMBER_PATTERN})?(.*)")

EventShare = Annotated[float, Meta(gt=0, le=MAX_EVENT_SHARE)]


class TimeRate(NamedTuple):
    """A count per period of event time, such as "100/d"."""

    event_count: float
    period_seconds: float


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A detector's settings, under the names that `Detector` takes. Build it with `read`."""

    alert_rate: EventShare | str = 0.01
    threshold: Annotated[float, Meta(gt=0, le=1)] | None = None
    incident_rate: EventShare | str | None = None
    suppress: tuple[str, ...] = ()
    window: Annotated[int, Meta(ge=2)] | str = 8192
    time: str | None = None
    time_format: str | None = None
    entities: tuple[str, ...] = ()
    by: str | tuple[str, ...] | None = None
    series: bool | None = None
    shingle: Annotated[int, Meta(ge=1, le=1000)] = 1
    directions: dict[str, Direction] = {}
    event_id: str | None = None
    fields: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    roles: dict[str, Role] = {}
    max_entities: Annotated[int, Meta(ge=1)] = 1_000_000
    max_keys: Annotated[int, Meta(ge=1)] = 1000
    n_trees: int = 100
    sample_size: int = 256
    max_depth: int | None = None
    max_features: int | float = 1.0
    grace_period: Annotated[int, Meta(ge=2, le=100_000)] = 100
    scoring: str = "enhanced"
    seed: int | None = 0

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Settings:
        """Validate plain values, such as a TOML table. Absent names keep their defaults."""
        normalized = {}
        for name, value in values.items():
            if name not in cls.__struct_fields__:
                suggestion = format_name_suggestion(name, cls.__struct_fields__)
                raise SettingsError(f"unknown setting {name!r}{suggestion}")
            if value is not None or name not in (*_SEQUENCE_SETTINGS, *_MAPPING_SETTINGS):
                normalized[name] = _normalize_value(name, value)
        try:
            settings = msgspec.convert(normalized, cls)
        except msgspec.ValidationError as error:
            problem, _, location = str(error).partition(" - at ")
            name = re.findall(r"\$\.(\w+)", location)[0]
            if name in _MAPPING_SETTINGS:
                choices = get_args(Role if name == "roles" else Direction)
                problem += f"; the {name} are {', '.join(choices)}"
            raise SettingsError(f"`{name}` {values[name]!r} is not valid. {problem}") from None
        settings._check_consistency()
        return settings

    @property
    def by_fields(self) -> tuple[str, ...]:
        """`by` as a tuple of field names."""
        return (self.by,) if isinstance(self.by, str) else self.by or ()

    @property
    def group_fields(self) -> tuple[str, ...]:
        """The fields whose values have their own counters and incidents."""
        return self.by_fields or self.entities[:1]

    @property
    def window_seconds(self) -> float | None:
        """The window's length in event time, or None if it counts events."""
        if isinstance(self.window, int):
            return None
        return parse_duration(self.window, "window")

    def _check_consistency(self) -> None:
        _ = self.window_seconds
        for name in ("alert_rate", "incident_rate"):
            if isinstance(rate := getattr(self, name), str):
                parse_time_rate(rate, name)
        for name in self.fields:
            if name in self.ignore:
                raise SettingsError(f"{name!r} is in both `fields` and `ignore`")
        key_fields = (*self.entities, *self.by_fields)
        if self.time in key_fields:
            raise SettingsError(f"{self.time!r} cannot be the time and also an entity or key")
        if self.event_id is not None and self.event_id in (self.time, *key_fields):
            raise SettingsError(f"`event_id` {self.event_id!r} is also the time, an entity or key")


def parse_duration(text: str, parameter_name: str = "duration") -> float:
    """Convert a positive duration such as "90s" or "6h" to seconds, or raise SettingsError."""
    match = _DURATION_PATTERN.fullmatch(text)
    if not match or not float(match[1]):
        alternative = "a number of events, or " if parameter_name == "window" else ""
        raise SettingsError(
            f"`{parameter_name}` {text!r} is not valid. "
            f"Give {alternative}a duration such as '90s', '15m', '6h' or '7d'"
        )
    return float(match[1]) * _SECONDS_PER_UNIT[match[2].lower()]


def parse_time_rate(text: str, parameter_name: str) -> TimeRate:
    """Parse a positive rate such as "100/d" or "5/10m", or raise SettingsError."""
    match = _RATE_PATTERN.fullmatch(text)
    period = f"{match[2] or 1}{match[3]}" if match else ""
    if not (
        match and float(match[1]) * float(match[2] or 1) and _DURATION_PATTERN.fullmatch(period)
    ):
        raise SettingsError(
            f"`{parameter_name}` {text!r} is not valid. Give a share of events such as 0.01, "
            "or a count per s, m, h, d or w such as '100/d'"
        )
    return TimeRate(float(match[1]), parse_duration(period))


def format_name_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a "did you mean" clause for a misspelt name, or "" if no known name is close."""
    by_folded = {candidate.casefold(): candidate for candidate in known_names}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=1, cutoff=0.5)
    return f"; did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def _normalize_value(name: str, value: Any) -> Any:
    """Give equal settings one representation, in the built-in types that msgspec requires."""
    if name in _SEQUENCE_SETTINGS and isinstance(value, str):
        return [value]
    if name == "by" and isinstance(value, list | tuple):
        names = [field for index, field in enumerate(value) if field not in value[:index]]
        return names if len(names) > 1 else next(iter(names), None)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)
