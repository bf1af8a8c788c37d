"""The flags that several commands share. Those of the detector are generated from `Settings`."""

import argparse
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from streamiforest.cli.parser import BooleanOnceAction
from streamiforest.errors import SettingsError
from streamiforest.settings import Settings, parse_duration


def parse_count(text: str, minimum: int = 0) -> int:
    """Convert an argument that is a whole number of at least `minimum`."""
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {minimum} or more")
    return int(text)


def parse_seconds(text: str) -> float:
    """Convert an argument that is a positive number of seconds, or a duration such as 5m."""
    try:
        return parse_duration(f"{text}s" if text[-1:].isdecimal() else text)
    except SettingsError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 30 or 5m") from None


def parse_assignment(text: str) -> tuple[str, str]:
    """Split FIELD=VALUE at its last equals sign."""
    field, separator, value = text.rpartition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} has no '='; see --help for the form")
    return field, value


def _parse_rate(text: str) -> float | str:
    try:
        if "/" in text:
            return text
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a rate such as 0.01, 1% or 100/d"
        ) from None


def _parse_integer_or(fallback: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:  # argparse shows this name in its error message.
        try:
            return int(text)
        except ValueError:
            return fallback(text)

    return number


class _Flag(NamedTuple):
    metavar: str | None
    help: str
    parse: Callable[[str], Any] = str
    names: tuple[str, ...] = ()
    """The flag's names, if they are not the setting's name with hyphens."""


_FLAGS_BY_GROUP = {
    "decisions (these may change while the state is kept)": {
        "alert_rate": _Flag("R", "normal events to flag: 0.01, 1%% or 100/d", _parse_rate),
        "threshold": _Flag("S", "flag scores from this value up, in place of a rate", float),
        "incident_rate": _Flag("R", "false pages to allow, such as 1/d or 0.0001", _parse_rate),
        "suppress": _Flag("EXPR", "never flag events that match this CEL expression"),
    },
    "fields (nested names are dotted)": {
        "ignore": _Flag("FIELD", "do not score this field"),
        "fields": _Flag("FIELD", "score only these fields", names=("--field", "--fields")),
        "roles": _Flag(
            "FIELD=ROLE",
            "read a field as number, category, counter, id, text or time",
            parse_assignment,
            ("--role",),
        ),
        "directions": _Flag(
            "FIELD=high|low", "only this side is anomalous", parse_assignment, ("--direction",)
        ),
        "event_id": _Flag("FIELD", "the field that identifies an event; it is not scored"),
    },
    "context": {
        "time": _Flag("FIELD", "the field that holds each event's time"),
        "time_format": _Flag(
            "FORMAT", "day-first, month-first, a unit (s, ms, us, ns, excel) or a strptime pattern"
        ),
        "entities": _Flag("FIELD", "compare events with this entity's history", str, ("--entity",)),
        "by": _Flag("FIELD", "keep a separate model for each value of this field"),
        "window": _Flag("N|SPAN", "events to remember, or a duration: 6h", _parse_integer_or(str)),
        "series": _Flag(None, "score numbers against a forecast (default: decided for each field)"),
        "shingle": _Flag("N", "score the last N events together", int),
    },
    "model": {
        "seed": _Flag("N", "seed for every random choice", int),
        "grace_period": _Flag("N", "events to learn before the first alert", int),
        "n_trees": _Flag("N", "trees in the forest", int),
        "sample_size": _Flag("N", "events sampled for each tree", int),
        "max_depth": _Flag("N", "depth limit of a tree", int),
        "max_features": _Flag("N|SHARE", "features for each tree", _parse_integer_or(float)),
        "max_entities": _Flag("N", "values to remember of each entity field", int),
        "max_keys": _Flag("N", "--by keys that may have their own model", int),
        "scoring": _Flag("enhanced|classic", "classic is the Isolation Forest paper's score"),
    },
}
_DEFAULTS = msgspec.structs.asdict(Settings())


def add_settings_options(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each setting. An omitted one is None, so a file or the state can supply it."""
    for title, flags in _FLAGS_BY_GROUP.items():
        group = parser.add_argument_group(title)
        for name, flag in flags.items():
            default = _DEFAULTS[name]
            options: dict[str, Any] = {"metavar": flag.metavar, "type": flag.parse}
            help_text = flag.help
            if flag.metavar is None:
                options = {"action": BooleanOnceAction}
            elif isinstance(default, tuple | dict) or name == "by":
                options["action"] = "append"
                help_text += "; repeatable"
            elif default is not None:
                help_text += f" (default {default})"
            names = flag.names or ("--" + name.replace("_", "-"),)
            group.add_argument(*names, dest=name, help=help_text, **options)
        if "time" in flags:
            group.add_argument(
                "--interval",
                metavar="SPAN",
                help="score counts and statistics of each interval, such as 10s, not single events",
            )
    group.add_argument(
        "--config", type=Path, metavar="TOML", help="settings by their Python names; flags win"
    )


def add_notify_option(parser: argparse._ActionsContainer) -> None:
    """Add `--notify`, a list that is empty by default."""
    parser.add_argument(
        "--notify",
        action="append",
        default=[],
        metavar="URL",
        help="send pages to this Apprise or alertmanager:// URL; or set STREAMIFOREST_NOTIFY",
    )


def add_metrics_options(parser: argparse._ActionsContainer) -> None:
    """Add `--metrics-port` and `--metrics-host`."""
    parser.add_argument(
        "--metrics-port", type=int, metavar="PORT", help="serve /metrics and /health"
    )
    parser.add_argument(
        "--metrics-host",
        default="127.0.0.1",
        metavar="HOST",
        help="the IPv4 or IPv6 address to serve them on (default %(default)s)",
    )


def read_given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return only the settings that the user gave, in `--config` or as flags."""
    values = _read_config(args.config) if args.config else {}
    for name, default in _DEFAULTS.items():
        if (value := getattr(args, name)) is not None:
            values[name] = _merge_assignments(name, value) if isinstance(default, dict) else value
    if args.alert_rate is not None:
        if args.threshold is not None:
            raise SettingsError("give --alert-rate or --threshold, not both")
        values["threshold"] = None
    elif "alert_rate" in values:  # A threshold in saved state would otherwise override the rate.
        values.setdefault("threshold", None)
    return values


def read_settings(args: argparse.Namespace) -> Settings:
    """Return the given settings, with defaults for the rest."""
    return Settings.read(read_given_settings(args))


def _merge_assignments(name: str, assignments: list[tuple[str, str]]) -> dict[str, str]:
    merged: dict[str, str] = {}
    for field, value in assignments:
        if merged.setdefault(field, value) != value:
            raise SettingsError(f"`{name}` gives {field!r} both {merged[field]!r} and {value!r}")
    return merged


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        Settings.read(values)
    except (ValueError, RecursionError) as error:
        # The file has Python names, so they must not be rewritten to flags.
        raise SettingsError(f"{path}: {str(error).replace('`', '')}") from None
    return values
