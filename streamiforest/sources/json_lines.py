"""Reads JSON Lines, and decodes single JSON objects within the limits on an event."""

import gc
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from streamiforest.errors import EventError
from streamiforest.events.limits import MAX_DEPTH, MAX_EVENT_BYTES
from streamiforest.sources.source import Event, RecordBatch, RejectedRecord
from streamiforest.sources.text_lines import TOO_LARGE, LineBlock

TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


def _create_value_type(max_depth: int) -> Any:
    """Return the type of the JSON values that have at most `max_depth` levels of containers."""
    scalar = int | float | str | bool | None
    if not max_depth:
        return scalar
    member = _create_value_type(max_depth - 1)
    return scalar | list[member] | dict[str, member]  # type: ignore[valid-type]


# The decoder checks the depth at no cost, but its type doubles in size with each level.
_decode_shallow_json = msgspec.json.Decoder(dict[str, _create_value_type(4)]).decode  # type: ignore[misc]
_decode_standard_json = msgspec.json.Decoder(dict[str, Any]).decode
_decode_extended_json = json.JSONDecoder(strict=False).decode


def read_json_lines(blocks: Iterable[LineBlock]) -> Iterator[RecordBatch]:
    """Yield a batch for each block. Blank lines are skipped."""
    for block in blocks:
        first_line_number, lines, rejections = block
        encoded_lines = list(map(str.encode, lines))
        if (events := decode_standard_events(encoded_lines)) is None:
            yield _decode_each_line(block)
        else:
            positions = range(first_line_number, first_line_number + len(lines))
            yield RecordBatch(events, positions, lines, encoded_lines, rejections)


def decode_standard_events(values: Sequence[bytes]) -> list[Event] | None:
    """Decode `values` without a Python call for each. None if any needs `decode_event`."""
    try:
        with suppress(msgspec.ValidationError):
            return list(map(_decode_shallow_json, values))
        events = list(map(_decode_standard_json, values))
    except ValueError, msgspec.DecodeError, RecursionError:
        return None
    return None if exceeds_max_depth(events) else events


def decode_event(data: bytes) -> Event:
    """Decode one JSON object, which may hold NaN or Infinity.

    Raises
    ------
    EventError
        If `data` is not a JSON object in UTF-8, or exceeds `MAX_EVENT_BYTES` or `MAX_DEPTH`.
    """
    if len(data) > MAX_EVENT_BYTES:
        raise EventError(TOO_LARGE)
    try:
        event = _decode_standard_json(data)
        if data.count(b"{") + data.count(b"[") <= MAX_DEPTH or not exceeds_max_depth([event]):
            return event
    except ValueError, msgspec.DecodeError, RecursionError:
        pass
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise EventError(f"not valid JSON: byte {error.start + 1} is not UTF-8") from None
    return decode_extended_json(text)[0]


def decode_extended_json(text: str) -> tuple[Event, bytes]:
    """Decode an object that may hold NaN, Infinity and control characters, or raise EventError.

    Returns the event, and the event as standard JSON, with null for NaN and Infinity.
    """
    try:
        event = _decode_extended_json(text)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise EventError(f"not valid JSON: {problem} at character {error.pos + 1}") from None
    except RecursionError:
        raise EventError(TOO_DEEP) from None
    except ValueError:
        raise EventError("a number has too many digits") from None
    return event, encode_checked_event(event)


def encode_checked_event(value: Any) -> bytes:
    """Encode a decoded value as standard JSON. Raises EventError if it is not a valid event."""
    if not isinstance(value, dict):
        raise EventError("not a JSON object")
    if exceeds_max_depth([value]):
        raise EventError(TOO_DEEP)
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise EventError("not valid JSON: a \\u escape is half of a surrogate pair") from None


def exceeds_max_depth(events: list[Event]) -> bool:
    """Return whether any of the decoded `events` has more than `MAX_DEPTH` levels."""
    # `get_referents` returns the members of dicts and lists, so each level costs one C call.
    values: list[Any] = events
    for _ in range(MAX_DEPTH):
        if not (values := gc.get_referents(*values)):
            return False
    return any(isinstance(value, dict | list) for value in values)


def _decode_each_line(block: LineBlock) -> RecordBatch:
    events, positions, texts, encoded_events = [], [], [], []
    for line_number, line in enumerate(block.lines, block.first_line_number):
        try:
            event, encoded_event = _decode_standard_json(line), line.encode()
        except msgspec.DecodeError, RecursionError:
            event = None
        if event is None or exceeds_max_depth([event]):
            if not line.strip():
                continue
            try:
                event, encoded_event = decode_extended_json(line.rstrip().removesuffix(","))
            except EventError as error:
                block.rejections.append(RejectedRecord(line_number, str(error), line))
                continue
        events.append(event)
        positions.append(line_number)
        texts.append(line)
        encoded_events.append(encoded_event)
    return RecordBatch(events, positions, texts, encoded_events, block.rejections)
