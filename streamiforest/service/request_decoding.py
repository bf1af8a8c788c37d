"""Decodes the body of `POST /v1/events`, so that an invalid event affects no other."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from streamiforest.errors import EventError
from streamiforest.sources import Event, decode_event
from streamiforest.sources.json_lines import encode_checked_event

_decode_valid_body = msgspec.json.Decoder(dict[str, Any] | list[dict[str, Any]]).decode
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


class EventRequest(NamedTuple):
    body: bytes
    items: list[Event | EventError]
    is_array: bool


def decode_request(body: bytes) -> EventRequest:
    """Decode a JSON object or array. Raise EventError if the body as a whole is invalid."""
    try:
        value: Any = _decode_valid_body(body)
    except ValueError, msgspec.DecodeError, RecursionError:
        if not body.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"["):
            return EventRequest(body, [decode_event(body)], False)
        return EventRequest(body, _decode_each_item(body), True)
    is_array = type(value) is list
    return EventRequest(body, value if is_array else [value], is_array)


def _decode_each_item(body: bytes) -> list[Event | EventError]:
    try:
        return [_catch_event_error(decode_event, bytes(item)) for item in _split_array(body)]
    except ValueError, msgspec.DecodeError, RecursionError:
        pass
    try:  # Many JSON encoders write NaN and Infinity, which msgspec does not accept.
        # An invalid byte becomes a surrogate, which invalidates only the event that holds it.
        items = json.loads(body.decode("utf-8-sig", "surrogateescape"), strict=False)
    except (ValueError, RecursionError) as error:
        raise EventError(f"not valid JSON: {error}") from None
    return [_catch_event_error(_validate_event, item) for item in items]


def _validate_event(item: Any) -> Any:
    encode_checked_event(item)
    return item


def _catch_event_error(decode: Callable[[Any], Event], item: Any) -> Event | EventError:
    try:
        return decode(item)
    except EventError as error:
        return error
