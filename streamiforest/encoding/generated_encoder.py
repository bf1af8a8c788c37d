"""Generation of a function that encodes an event's known fields without a loop.

Walking an event costs more than scoring it, so the function has one statement for each field, as
`dataclasses` generates `__init__`. Whatever it does not expect, it passes to `flatten_into`, which
defines the result. Keys reach it as variables, so no text from an event is part of its source.
"""

import math
import struct
import textwrap
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

from streamiforest.array_types import FloatArray
from streamiforest.encoding.value_encoders import FieldEncoder
from streamiforest.events.envelopes import JSON_OPENERS
from streamiforest.events.field_paths import (
    PathFilter,
    check_event_size,
    decode_members,
    flatten_into,
)
from streamiforest.events.limits import MAX_DEPTH, MAX_FIELDS
from streamiforest.events.scalars import normalize_scalar, parse_number
from streamiforest.schema.feature_layout import UTC_OFFSET_COLUMN

type EncodeFunction = Callable[[Mapping[Any, Any], FloatArray, int], dict[str, Any]]

# For each kind of field: statements that replace the common scalars in {value} by their encoding.
# Each is followed by `_OTHER_VALUE`.
_NUMBER = """\
if (kind := type({value})) is float or kind is int or kind is bool: pass
elif kind is str and {is_plain_text}: {value} = {convert}(normalize_scalar({value}))"""
_HASH = """\
if (type({value}) is str or type({value}) is int) and (found := {hashes}[{value}]):
 {value} = found"""
_PRESENCE = """\
if (kind := type({value})) is str and {is_plain_text} or kind is int: {value} = 1.0
elif kind is float and not isnan({value}): {value} = 1.0"""
# Its first character shows that nearly every string is neither blank nor JSON.
_IS_PLAIN_TEXT = """\
({value}[:1] not in SPECIAL_STARTS or {value}.strip() and not {value}.startswith(JSON_OPENERS))"""
_SPECIAL_STARTS = frozenset(
    ("", *(opener[0] for opener in JSON_OPENERS), *filter(str.isspace, map(chr, range(0x3001))))
)
_OTHER_VALUE = """
elif {value} is None: {value} = nan
else: {value}, count = nan, flatten_members(leaves, {{{key}: {value}}}, {prefix}, {depth}, count)"""
# One call reads all the values of a dict that has exactly the known keys.
_OBJECT = """\
count += (size := len({members}))
if is_exact := size == {size} and type({members}) is dict:
 try: {values} = {get_values}({members})
 except KeyError: is_exact = False
if not is_exact:
 {values} = map({members}.get, {keys})
 if not {key_set}.issuperset({members}):
  unknown = {{key: value for key, value in {members}.items() if key not in {key_set}}}
  count = flatten_members(leaves, unknown, {prefix}, {depth}, count)"""
# A dict with the key "scale" may be a decimal.
_CHILD = """\
if type({value}) is not dict or 'scale' in {value}:
 if (found := decode_members({value})) is None and {key} in {members}: leaves[{path}] = {value}
 {value} = NO_MEMBERS if found is None else found"""
# Packing fails only for an integer beyond the range of floats.
_PACK_ROW = """\
try: pack_row(raw_values, row_index * {row_bytes}, {cells})
except PackError: raw_values[row_index] = [parse_number(normalize_scalar(x)) for x in ({cells})]"""


def generate_encode_function(
    field_encoders: Mapping[str, FieldEncoder],
    row_width: int,
    path_filter: PathFilter,
    is_flat: bool,
) -> EncodeFunction:
    """Return a function with the contract of `RecordEncoder.encode_known_fields`.

    With `is_flat` it is fast for dotted keys, as in a table, and otherwise for nested objects.
    Its `source` attribute holds its text.
    """

    def flatten_members(
        leaves: dict[str, Any], members: Mapping[Any, Any], prefix: str, depth: int, count: int
    ) -> int:
        """Flatten `members`, which `count` already includes. Returns the new field count."""
        return flatten_into(leaves, members, path_filter, prefix, depth, count - len(members))

    namespace: dict[str, Any] = {
        "nan": math.nan,
        "isnan": math.isnan,
        "JSON_OPENERS": JSON_OPENERS,
        "SPECIAL_STARTS": _SPECIAL_STARTS,
        "PackError": (struct.error, OverflowError),
        "normalize_scalar": normalize_scalar,
        "parse_number": parse_number,
        "NO_MEMBERS": {},
        "check_event_size": check_event_size,
        "decode_members": decode_members,
        "flatten_members": flatten_members,
        "pack_row": struct.Struct(f"{row_width}d").pack_into,
    }
    blocks = ["leaves, count = {}, 0"]
    cells = ["nan"] * row_width
    cells[UTC_OFFSET_COLUMN] = "0.0"

    def bind_constant(value: Any) -> str:
        namespace[name := f"constant_{len(namespace)}"] = value
        return name

    def emit_object(
        members: str, encoders: Mapping[str, FieldEncoder], prefix: str, depth: int
    ) -> None:
        scalars: dict[str, FieldEncoder] = {}
        children: dict[str, dict[str, FieldEncoder]] = {}
        for key, encoder in encoders.items():
            head, dot, tail = key.partition(".")
            is_nested = dot and not is_flat and depth < MAX_DEPTH and head not in encoders
            if is_nested and prefix + head not in path_filter.opaque_paths:
                children.setdefault(head, {})[tail] = encoder
            else:
                scalars[key] = encoder
        keys = (*scalars, *children)
        variables = {key: f"{members}_{index}" for index, key in enumerate(keys)}
        names = {"members": members, "prefix": bind_constant(prefix), "depth": depth}
        # `itemgetter` returns a tuple only for two keys or more.
        get_values = itemgetter(*keys) if len(keys) > 1 else lambda m: [m[key] for key in keys]
        blocks.append(
            _OBJECT.format(
                **names,
                values=f"[{', '.join(variables.values())}]",
                size=len(keys),
                keys=bind_constant(keys),
                key_set=bind_constant(frozenset(keys)),
                get_values=bind_constant(get_values),
            )
        )
        for key, encoder in scalars.items():
            if encoder.column is not None:
                cells[encoder.column] = variables[key]
            elif path_filter.is_ignored and path_filter.is_ignored(prefix + key):
                continue
            template = _PRESENCE if encoder.hashes is None else _HASH
            blocks.append(
                ((_NUMBER if encoder.is_numeric else template) + _OTHER_VALUE).format(
                    **names,
                    value=variables[key],
                    key=bind_constant(key),
                    is_plain_text=_IS_PLAIN_TEXT.format(value=variables[key]),
                    convert=bind_constant(encoder.convert),
                    hashes=bind_constant(encoder.hashes),
                )
            )
        for key, child_encoders in children.items():
            value, path = variables[key], prefix + key
            blocks.append(
                _CHILD.format(
                    **names, value=value, key=bind_constant(key), path=bind_constant(path)
                )
            )
            emit_object(value, child_encoders, path + ".", depth + 1)

    emit_object("event", field_encoders, "", 1)
    blocks.append(f"if count > {MAX_FIELDS}: check_event_size(1, count)")
    blocks.append(_PACK_ROW.format(row_bytes=8 * row_width, cells=", ".join(cells)))
    body = textwrap.indent("\n".join([*blocks, "return leaves"]), " ")
    source = f"def encode(event, raw_values, row_index):\n{body}"
    exec(compile(source, "<generated event encoder>", "exec"), namespace)
    namespace["encode"].source = source
    return namespace["encode"]  # type: ignore[no-any-return]
