"""Decoding of values that producers wrap: JSON inside strings, and Kafka Connect's decimals."""

import binascii
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec

from streamiforest.events.limits import MAX_DEPTH

# An object that was serialized twice starts with a quote, and one in base64 with "eyJ" or "ewo".
JSON_OPENERS = ("{", "[", '"{', "eyJ", "ewo")

_DECIMAL_SCHEMA_NAME = "org.apache.kafka.connect.data.Decimal"
# DECIMAL(38), the largest that most databases have, takes 16 bytes.
_MAX_DECIMAL_BYTES = 16
_MAX_DECIMAL_SCALE = 100


def decode_embedded_json(value: str | bytes) -> Any:
    """Return the object or array that `value` holds as JSON, or else `value` itself."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not text.startswith(JSON_OPENERS):
        return value
    members = _decode_container(text)
    return value if members is None else members


def decode_base64_bytes(text: str) -> bytes | None:
    """Return the bytes of a base64 decimal's unscaled value, or None if `text` cannot be one."""
    try:
        data = binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        return None
    return data if 0 < len(data) <= _MAX_DECIMAL_BYTES else None


def decode_base64_decimal(value: Any, scale: Any = 0) -> float | None:
    """Decode a big-endian two's complement integer in base64, and divide it by 10**`scale`."""
    data = decode_base64_bytes(value) if type(value) is str else None
    if data is None or type(scale) is not int or abs(scale) > _MAX_DECIMAL_SCALE:
        return None
    return float(int.from_bytes(data, signed=True) / 10**scale)


def decode_variable_scale_decimal(value: Mapping[Any, Any]) -> float | None:
    """Decode Debezium's `{"scale": 2, "value": "AISo"}`. Return None for any other object."""
    if len(value) != 2 or "scale" not in value:
        return None
    return decode_base64_decimal(value.get("value"), value["scale"])


def unwrap_connect_envelope(event: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Apply the `schema` of a Kafka Connect envelope to its `payload`, and set it to None.

    The schema describes the event and is not data. Any other event is returned as it is.
    """
    schema = event.get("schema")
    if type(schema) is not dict or "type" not in schema or "payload" not in event:
        return event
    if "optional" not in schema and "fields" not in schema:
        return event
    return {**event, "schema": None, "payload": _decode_decimals(event["payload"], schema, 1)}


# An event's time, keys and reasons each look into the same string.
@lru_cache(maxsize=2)
def _decode_container(text: str) -> dict[str, Any] | list[Any] | None:
    try:
        if text[0] == "e":
            text = binascii.a2b_base64(text, strict_mode=True).decode()
        elif text[0] == '"':
            text = msgspec.json.decode(text, type=str)
        if not text.rstrip().endswith(("}", "]")):
            return None
        # Only the slower decoder accepts NaN and Infinity.
        decode = json.loads if "NaN" in text or "Infinity" in text else msgspec.json.decode
        return decode(text)  # type: ignore[no-any-return]
    except ValueError, RecursionError:
        return None


def _decode_decimals(value: Any, schema: Any, depth: int) -> Any:
    """Return a copy of `value` with the decimals that `schema` declares as floats."""
    if type(schema) is not dict or depth > MAX_DEPTH:
        return value
    if type(value) is str and schema.get("name") == _DECIMAL_SCHEMA_NAME:
        try:
            number = decode_base64_decimal(value, int(schema["parameters"]["scale"]))
        except LookupError, TypeError, ValueError, OverflowError:
            return value
        return value if number is None else number
    if type(value) is list:
        return [_decode_decimals(item, schema.get("items"), depth + 1) for item in value]
    if type(value) is dict and type(fields := schema.get("fields")) is list:
        value = value.copy()
        for field in fields:
            if type(field) is dict and type(name := field.get("field")) is str and name in value:
                value[name] = _decode_decimals(value[name], field, depth + 1)
    return value
