"""Nested events as dotted field paths.

A list is an object of its indices and its length. A string that holds a JSON object or array is
that object or array.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from streamiforest.errors import EventError
from streamiforest.events.envelopes import (
    JSON_OPENERS,
    decode_embedded_json,
    decode_variable_scale_decimal,
)
from streamiforest.events.limits import MAX_DEPTH, MAX_FIELDS, MAX_LIST_ITEMS, TEXT_LENGTH
from streamiforest.events.scalars import truncate_text

LENGTH_KEY = "length"

type PathPredicate = Callable[[str], bool]

_INDEX_KEYS = [str(index) for index in range(MAX_LIST_ITEMS)]
_SCALAR_TYPES = {float, int, str, bool, type(None)}


class PathFilter(NamedTuple):
    """The parts of an event that flattening does not enter."""

    is_ignored: PathPredicate | None = None
    """Selects paths whose value becomes None."""
    opaque_paths: Container[str] = ()
    """Paths whose strings are not decoded as JSON."""


def get_members(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's members by key, or None for a scalar."""
    value_type = type(value)
    if value_type is dict:
        is_decimal = "scale" in value and decode_variable_scale_decimal(value) is not None
        return None if is_decimal else value
    if value_type in _SCALAR_TYPES:
        return None
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        members: dict[str, Any] = dict(zip(_INDEX_KEYS, value, strict=False))
        members[LENGTH_KEY] = len(value)
        return members
    return value if isinstance(value, Mapping) else None


def decode_members(value: Any) -> Mapping[Any, Any] | None:
    """Like `get_members`, but a string that holds a JSON object or array is a container too."""
    return get_members(decode_embedded_json(value) if type(value) in (str, bytes) else value)


def validate_event_type(event: Any) -> Mapping[Any, Any]:
    """Return `event` if it is a mapping, or raise EventError."""
    if not isinstance(event, Mapping):
        raise EventError(f"an event is an object of named fields, not {type(event).__name__}")
    return event


def build_records_from_columns(
    names: Sequence[Any], columns: Iterable[Sequence[Any]]
) -> list[dict[Any, Any]]:
    """Return a table's rows as dicts, with no loop in Python."""
    return list(map(dict, map(zip, repeat(names), zip(*columns, strict=True))))


def check_event_size(depth: int, field_count: int) -> None:
    """Raise EventError if `depth` or `field_count` exceeds its limit."""
    if depth > MAX_DEPTH:
        raise EventError(f"the event is nested more than {MAX_DEPTH} levels deep")
    if field_count > MAX_FIELDS:
        raise EventError(f"the event has more than {MAX_FIELDS:,} fields")


def flatten_event(event: Any, is_ignored: PathPredicate | None = None) -> dict[str, Any]:
    """Return an event's scalars by dotted path. Paths that `is_ignored` selects become None."""
    leaves: dict[str, Any] = {}
    flatten_into(leaves, validate_event_type(event), PathFilter(is_ignored))
    return leaves


def flatten_into(
    leaves: dict[str, Any],
    members: Mapping[Any, Any],
    path_filter: PathFilter,
    prefix: str = "",
    depth: int = 1,
    field_count: int = 0,
) -> int:
    """Add the scalars of `members` to `leaves`, and return `field_count` plus their number."""
    field_count += len(members)
    check_event_size(depth, field_count)
    is_ignored, opaque_paths = path_filter
    for key, value in members.items():
        path = f"{prefix}{key}"
        if len(path) > TEXT_LENGTH or not path.isascii():
            path = truncate_text(path)
        if is_ignored and is_ignored(path):
            leaves[path] = None
            continue
        may_be_json = value.startswith(JSON_OPENERS) if type(value) is str else type(value) is bytes
        if may_be_json and path not in opaque_paths:
            value = decode_embedded_json(value)
        if type(value) in _SCALAR_TYPES or (nested := get_members(value)) is None:
            leaves[path] = value
        else:
            field_count = flatten_into(
                leaves, nested, path_filter, path + ".", depth + 1, field_count
            )
    return field_count


def get_field_value(event: Any, path: str) -> Any:
    """Return the value at a dotted path, or None."""
    is_plain = type(event) is dict and "scale" not in event
    members = event if is_plain else decode_members(event)
    if members is None:
        return None
    if path in members:
        return members[path]
    for head, tail in list_path_splits(path):
        if head in members and (value := get_field_value(members[head], tail)) is not None:
            return value
    return None


@lru_cache(1024)
def list_path_splits(path: str) -> tuple[tuple[str, str], ...]:
    """Return each split of `path` at a dot. Keys may contain dots themselves."""
    return tuple((path[:i], path[i + 1 :]) for i, character in enumerate(path) if character == ".")


def is_subpath(path: str, ancestor: str) -> bool:
    """Whether `path` is `ancestor` or is nested in it."""
    return path.startswith(ancestor) and path[len(ancestor) : len(ancestor) + 1] in ("", ".")
