"""Suppression rules, in the Common Expression Language (CEL).

CEL converts no types, but whether a value arrives as 7, 7.0 or "7" depends on the input format.
So a field is converted to the type that the rule uses it as, and arithmetic is done in doubles.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import lru_cache, partial
from typing import Any, Literal

lazy import cel

from streamiforest.errors import EventError, SettingsError
from streamiforest.events.envelopes import decode_embedded_json, unwrap_connect_envelope
from streamiforest.events.field_paths import get_members, is_subpath
from streamiforest.events.limits import MAX_DEPTH, MAX_FIELDS
from streamiforest.events.quantities import parse_number_token
from streamiforest.events.scalars import JsonScalar, normalize_scalar
from streamiforest.events.timestamps import TimestampParser

MAX_EXPRESSION_LENGTH = 2000

type FieldType = Literal["number", "integer", "boolean", "text", "time"]

_ARITHMETIC_OPERATORS = {"_+_", "_-_", "_*_", "_/_", "_%_", "-_", "size"}
_TYPE_NAMES = {"bool", "bytes", "double", "int", "list", "map", "null_type", "string", "uint"}
_EVALUATION_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError)
_MAX_EXACT_INTEGER = 2**53

# The library exposes no syntax tree, so these patterns read the expression's text.
_STRING_LITERAL = r"""\b[rR](?:"[^"]*"|'[^']*')|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*\'"""
_FIELD = r"(?<![\w.])(?:\w+\.)*([A-Za-z_]\w*)(?![\w.(\[])"
_PATH = r"[A-Za-z_]\w*+(?:\.[A-Za-z_]\w*+(?!\s*(?:\(|//)))*"  # without the name of a method
_COMPARISON = r"\s*(?:[=!<>]=|[<>])\s*"
_COMPARISON_OR_LIST = rf"(?:{_COMPARISON}|\s+in\s*\[\s*)"
_NUMERIC_OPERATOR = r"\s*(?:[<>]=?|[-+*/])\s*"
_LOOP_VARIABLE = r"\.(?:all|exists|exists_one|filter|map)\(\s*(\w+)"
# Each captures the last name of a field's path. A later type overrides an earlier one.
_FIELD_TYPE_PATTERNS: dict[FieldType, str] = {
    "number": rf"{_FIELD}(?={_NUMERIC_OPERATOR}|{_COMPARISON_OR_LIST}-?\d)"
    rf"|(?:{_NUMERIC_OPERATOR}|\d{_COMPARISON}){_FIELD}",
    "integer": rf"{_FIELD}\s*%",
    "boolean": rf"{_FIELD}{_COMPARISON}(?:true|false)\b",
    "text": rf"{_FIELD}(?:{_COMPARISON_OR_LIST}|\s*\+\s*)'|'(?:{_COMPARISON}|\s*\+\s*){_FIELD}"
    rf"|\b(\w+)\.(?:startsWith|endsWith|contains|matches|size)\(|\bsize\(\s*{_FIELD}",
    "time": rf"\btimestamp\(\s*{_FIELD}\s*\)",
}
# The group is an integer literal. Indices, and the divisor and comparand of `%`, stay integers.
_INTEGER_LITERAL = re.compile(
    rf"{_STRING_LITERAL}|\[\s*\d+\s*\]|%\s*\d+|\d[eE][-+]\d+|(?<![\w.])(\d{{1,15}})(?![\w.])"
)


class SuppressionRules:
    """A list of CEL expressions over an event's fields.

    Parameters
    ----------
    expressions : sequence of str
        Conditions such as `amount < 5.0 && geo.country == "NL"`. An invalid one raises
        SettingsError.
    """

    def __init__(self, expressions: Sequence[str]) -> None:
        self._rules = list(map(_Rule, expressions))

    def list_fields(self) -> list[str]:
        """Return the top-level fields that the rules read."""
        names = {name for rule in self._rules for name in rule.variables - rule.loop_variables}
        return sorted(names - _TYPE_NAMES)

    def is_suppressed(self, event: Mapping[Any, Any]) -> bool:
        """Return whether any rule is true of `event`. A missing or mistyped field is no match."""
        if not self._rules:
            return False
        event = unwrap_connect_envelope(event)
        return any(rule.matches_event(event) for rule in self._rules)


class _Rule:
    def __init__(self, expression: str) -> None:
        program = _compile_expression(expression)
        self.variables = set(program.variables())
        self.loop_variables = set(re.findall(_LOOP_VARIABLE, expression))
        self._field_types = _infer_field_types(expression)
        self._is_read = lru_cache(MAX_FIELDS)(
            partial(_overlaps_any_path, _list_paths(expression, self.variables))
        )
        with_doubles = _INTEGER_LITERAL.sub(
            lambda match: match[0] + ".0" * bool(match[1]), expression
        )
        # The rule as written is the fallback, for what needs integers, such as `size(tags) - 1`.
        self._programs = [(program, False)]
        with suppress(ValueError):
            self._programs.insert(0, (cel.compile(with_doubles), True))

    def matches_event(self, event: Mapping[Any, Any]) -> bool:
        for program, uses_doubles in self._programs:
            try:
                return program.execute(self._convert_members(event, "", uses_doubles, 0)) is True
            except _EVALUATION_ERRORS:
                continue
        return False

    def _convert_value(self, value: Any, path: str, uses_doubles: bool, depth: int) -> Any:
        """Convert to CEL's types. None means that the value is missing."""
        field_type = self._field_types.get(path.rpartition(".")[2])
        if type(value) in (str, bytes) and field_type is None:
            value = decode_embedded_json(value)
        if get_members(value) is None:
            scalar = _convert_scalar(value, field_type)
            is_exact_integer = type(scalar) is int and abs(scalar) < _MAX_EXACT_INTEGER
            is_double = uses_doubles and is_exact_integer and field_type != "integer"
            return float(scalar or 0) if is_double else scalar
        if depth > MAX_DEPTH:
            return None
        if isinstance(value, Mapping):
            return self._convert_members(value, path + ".", uses_doubles, depth)
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [self._convert_value(item, path + ".", uses_doubles, depth + 1) for item in items]

    def _convert_members(
        self, mapping: Mapping[Any, Any], prefix: str, uses_doubles: bool, depth: int
    ) -> dict[str, Any]:
        """Convert what the rule reads. Dotted keys become nested maps, and nulls are dropped."""
        members: dict[str, Any] = {}
        for key in mapping:
            if not self._is_read(path := f"{prefix}{key}"):
                continue
            converted = self._convert_value(mapping[key], path, uses_doubles, depth + 1)
            if converted is None:
                continue
            *parent_names, name = str(key).split(".", MAX_DEPTH)
            parent = members
            for parent_name in parent_names:
                if not isinstance(parent.get(parent_name), dict):
                    parent[parent_name] = {}
                parent = parent[parent_name]
            parent[name] = members[str(key)] = converted
        return members


def _compile_expression(expression: str) -> Any:
    prefix = f"`suppress` {expression[:200]!r} is not valid"
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise SettingsError(f"{prefix}: it has more than {MAX_EXPRESSION_LENGTH:,} characters")
    try:
        program = cel.compile(expression)
    except ValueError as error:
        raise SettingsError(f"{prefix}: {str(error).partition('ERROR: ')[2] or error}") from None
    functions = set(program.functions())
    # The library looks functions up only at evaluation, where an error means no match.
    for name in sorted(functions):
        if name.isidentifier() and not _is_function_defined(name):
            raise SettingsError(f"{prefix}: there is no function {name!r}")
    if not program.variables() or (functions and functions <= _ARITHMETIC_OPERATORS):
        raise SettingsError(f"{prefix}: it is not a condition on the event's fields")
    return program


def _is_function_defined(name: str) -> bool:
    calls = [f"{name}('a')", f"'a'.{name}('a')", f"timestamp('2024-01-01T00:00:00Z').{name}()"]
    for call in calls:
        try:
            cel.evaluate(call)
        except _EVALUATION_ERRORS as error:
            if "Undefined" in str(error):
                continue
        return True
    return False


def _list_paths(expression: str, variables: set[str]) -> list[str]:
    """Return dotted paths that contain every value that `expression` reads."""
    if "has" in re.findall(r"\w+", expression):  # it needs the parent of an absent field
        return [*variables]
    paths = re.findall(_PATH, expression)
    return [path for path in paths if path.partition(".")[0] in variables]


def _overlaps_any_path(paths: Sequence[str], path: str) -> bool:
    """Return whether `path` is one of `paths`, contains one, or is nested in one."""
    return any(is_subpath(path, other) or is_subpath(other, path) for other in paths)


def _infer_field_types(expression: str) -> dict[str, FieldType]:
    """Return the type that `expression` uses each field as, by the last name of its path."""
    code = re.sub(_STRING_LITERAL, "''", expression)
    return {
        match[match.lastindex or 0]: field_type
        for field_type, pattern in _FIELD_TYPE_PATTERNS.items()
        for match in re.finditer(pattern, code)
    }


def _convert_scalar(value: Any, field_type: FieldType | None) -> JsonScalar:
    """Return `value` as `field_type` if it can be read as one, and None if it is missing."""
    if field_type == "time":
        with suppress(EventError, ValueError, OverflowError):
            if timestamp := TimestampParser().parse_timestamp(value):
                zone = timezone(timedelta(seconds=timestamp[1]))
                return datetime.fromtimestamp(timestamp[0], zone).isoformat()
    # Text is not shortened, so that a rule can match any part of a long message.
    is_text = type(value) is str
    scalar = value.encode(errors="replace").decode() if is_text else normalize_scalar(value)
    if type(scalar) is str and field_type == "boolean":
        return {"true": True, "false": False}.get(scalar.lower(), scalar)
    if type(scalar) is str and field_type in ("number", "integer"):
        token = parse_number_token(scalar.strip())
        # A rule states no unit, so of the units only a sign such as $ or % is dropped.
        if token and not (token.unit and scalar[-1].isalpha()):
            scalar = token.to_number(".")
    if type(scalar) is float and scalar.is_integer() and field_type in ("integer", "text"):
        scalar = int(scalar)
    return str(scalar) if field_type == "text" and type(scalar) in (int, float) else scalar
