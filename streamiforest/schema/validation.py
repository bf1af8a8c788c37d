"""Validation of the field names in the settings against the fields that events have."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from streamiforest.errors import EventError, SettingsError
from streamiforest.events.column_batch import ColumnBatch
from streamiforest.events.field_paths import (
    decode_members,
    flatten_event,
    get_members,
    is_subpath,
    list_path_splits,
)
from streamiforest.events.limits import MAX_FIELDS
from streamiforest.settings import Settings, format_name_suggestion

# These name one scalar, and a run is meaningless without it. The others may name objects.
_SCALAR_PARAMETERS = ("time", "by", "entities", "event_id")
_OPTIONAL_PARAMETERS = ("fields", "ignore", "roles", "directions")
_MAX_LISTED_PATHS = 12
_EXAMPLE_EVENTS_PER_BATCH = 20


class FieldProblem(NamedTuple):
    """One conflict between the settings and the events."""

    parameter: str
    """The setting that names the field, or that would solve the problem."""
    field: str | None
    message: str
    is_fatal: bool
    """False if the results may still be right, as when an optional field has not appeared."""


class FieldError(SettingsError):
    """The settings do not fit the events. The message has one line for each of `problems`."""

    def __init__(self, problems: Sequence[FieldProblem]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        return "\n".join(problem.message for problem in self.problems)

    @property
    def is_fatal(self) -> bool:
        """Whether a run should stop, and not only warn."""
        return any(problem.is_fatal for problem in self.problems)


def list_named_fields(settings: Settings) -> dict[str, str]:
    """Map each field that `settings` names to the strictest parameter that names it."""
    named_fields: dict[str, str] = {}
    for parameter in (*_OPTIONAL_PARAMETERS, *_SCALAR_PARAMETERS):
        value = getattr(settings, parameter) or ()
        named_fields |= dict.fromkeys([value] if type(value) is str else value, parameter)
    return named_fields


def find_name_problems(
    named_fields: Mapping[str, str], field_paths: Collection[str]
) -> list[FieldProblem]:
    """Return a problem for each field that is absent from `field_paths`, or is an object.

    `named_fields` maps fields to the parameters that name them, as `list_named_fields` does.
    """
    problems = []
    for name, parameter in named_fields.items():
        if name in field_paths:
            continue
        nested_paths = [path for path in field_paths if is_subpath(path, name)]
        if not nested_paths:
            advice = _format_advice(name, parameter, field_paths)
            message = f"`{parameter}`: the input has no field {name!r}{advice}"
        elif parameter in _SCALAR_PARAMETERS:
            message = (
                f"`{parameter}`: {name!r} is an object or a list, not a single value; "
                f"name one of {_format_paths(nested_paths)}"
            )
        else:
            continue
        is_fatal = parameter not in _OPTIONAL_PARAMETERS
        problems.append(FieldProblem(parameter, name, message, is_fatal))
    return problems


def validate_field_names(
    named_fields: Mapping[str, str],
    event_batches: Iterable[Sequence[Mapping[Any, Any]]],
    columns: Sequence[str] | None = None,
) -> None:
    """Read events until all `named_fields` have appeared, and raise FieldError for any problems.

    `columns` are the top-level names, if the input declares them. A null counts as present.
    An input with no events and no columns passes.
    """
    unseen_names = set(named_fields)
    if columns is not None:
        unseen_names = {n for n in unseen_names if any(is_subpath(n, c) for c in columns)}
    field_paths: dict[str, Any] = {}
    for events in event_batches if unseen_names else ():
        if len(field_paths) < MAX_FIELDS:
            for event in events[:_EXAMPLE_EVENTS_PER_BATCH]:
                with suppress(EventError):
                    field_paths |= flatten_event(event)
        for name in sorted(unseen_names):
            if paths := _find_paths(events, name):
                field_paths |= dict.fromkeys(paths)
                unseen_names.remove(name)
        if not unseen_names:
            break
    for column in columns or ():
        if column not in field_paths and not any(is_subpath(p, column) for p in field_paths):
            field_paths[column] = None
    if field_paths and (problems := find_name_problems(named_fields, field_paths)):
        raise FieldError(problems)


def _find_paths(events: Sequence[Mapping[Any, Any]], name: str) -> list[str]:
    """Return `name` if it is a scalar in `events`, or else some of the paths nested in it."""
    keys = set(events.names if isinstance(events, ColumnBatch) else chain.from_iterable(events))

    def get_values(key: str) -> list[Any]:
        if isinstance(events, ColumnBatch):
            return events.get_values(key)
        return [event[key] for event in events if key in event]

    if name in keys:
        members = [get_members(value) for value in get_values(name) if value is not None]
        if not members or None in members:
            return [name]
        return [f"{name}.{key}" for key in members[0] or ()] or [name]
    if paths := [str(key) for key in keys if is_subpath(str(key), name)]:
        return sorted(paths)
    for head, tail in list_path_splits(name):
        parents = [*filter(None, map(decode_members, get_values(head)))] if head in keys else []
        if paths := _find_paths(parents, tail):
            return [f"{head}.{path}" for path in paths]
    return []


def _format_advice(name: str, parameter: str, field_paths: Collection[str]) -> str:
    if "," in name and all(part.strip() in field_paths for part in name.split(",")):
        return f"; give `{parameter}` each field separately"
    suggestion = format_name_suggestion(name, field_paths)
    return suggestion or (f"; its fields are {_format_paths(field_paths)}" if field_paths else "")


def _format_paths(paths: Collection[str]) -> str:
    listed = ", ".join(map(repr, [*paths][:_MAX_LISTED_PATHS]))
    return listed + ", ..." * (len(paths) > _MAX_LISTED_PATHS)
