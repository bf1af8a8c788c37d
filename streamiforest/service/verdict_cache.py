"""The verdicts of recent event ids, which make retried requests idempotent."""

import math
from collections import deque
from itertools import repeat
from typing import Any

import msgspec

from streamiforest.events.limits import TEXT_LENGTH
from streamiforest.events.scalars import truncate_text
from streamiforest.sinks.json_lines import encode_value
from streamiforest.verdict import Verdict

CAPACITY = 250_000


def normalize_event_id(value: Any) -> str | None:
    """Return an id as text, so that 17 and "17" are equal. Return None if it is absent."""
    if type(value) is not str:
        if type(value) not in (int, float) or (type(value) is float and math.isnan(value)):
            return None
        value = str(int(value) if value.is_integer() else value)
    return truncate_text(value.strip()) or None


def normalize_event_ids(values: list[Any]) -> list[str | None]:
    """Apply `normalize_event_id` to each value, without a Python call for the usual kinds of id."""
    types = set(map(type, values))
    if types == {int} or types == {str}:
        texts: list[Any] = list(map(str if int in types else str.strip, values))
        if all(texts) and max(map(len, texts)) <= TEXT_LENGTH and "".join(texts).isascii():
            return texts
    return list(map(normalize_event_id, values))


class _VerdictBlock(msgspec.Struct, array_like=True):
    """Verdicts by column, which is a fifth of their size as JSON objects."""

    event_ids: list[str]
    scores: list[float]
    p_values: list[float]
    exceptions: bytes
    """A JSON map from id to result, for all but the normal events that were scored."""


def encode_verdicts(verdicts: dict[str, Verdict | None]) -> bytes:
    """Encode verdicts by event id, in order."""
    scores = [verdict.score if verdict else 0.0 for verdict in verdicts.values()]
    p_values = [verdict.p_value if verdict else 0.0 for verdict in verdicts.values()]
    exceptions = {key: v for key, v in verdicts.items() if not v or v.is_anomaly or v.warming_up}
    block = _VerdictBlock(list(verdicts), scores, p_values, encode_value(exceptions))
    return msgspec.msgpack.encode(block)


def decode_verdicts(data: bytes) -> dict[str, Verdict | None]:
    """Invert `encode_verdicts`."""
    block = msgspec.msgpack.decode(data, type=_VerdictBlock)
    verdicts = map(Verdict, block.scores, block.p_values, repeat(False), repeat(False))
    exceptions = msgspec.json.decode(block.exceptions, type=dict[str, Verdict | None])
    return dict(zip(block.event_ids, verdicts, strict=True)) | exceptions


class VerdictCache:
    """A first-in, first-out map of `CAPACITY` ids. An aggregated event's verdict is None."""

    def __init__(self) -> None:
        self.verdicts: dict[str, Verdict | None] = {}
        self._event_ids = deque[str]()

    def add_verdicts(self, verdicts: dict[str, Verdict | None]) -> None:
        self.verdicts |= verdicts
        self._event_ids.extend(verdicts)
        for _ in range(len(self._event_ids) - CAPACITY):
            self.verdicts.pop(self._event_ids.popleft(), None)
