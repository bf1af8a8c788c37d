"""Labels as callers and messages give them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamiforest.errors import EventError
from streamiforest.events.field_paths import get_members
from streamiforest.events.scalars import hash_value, normalize_scalar
from streamiforest.feedback.event_store import NO_LABEL


class Label(NamedTuple):
    """The arguments of `Detector.learn_label`."""

    event_id: str | int | float
    is_anomaly: bool | None


def parse_label(message: Any) -> Label:
    """Read a decoded `{"event_id": ..., "is_anomaly": ...}` message, or raise EventError."""
    if not isinstance(message, Mapping):
        raise EventError(f"a label is an object with event_id and is_anomaly, not {message!r:.80}")
    for name in Label._fields:
        if name not in message:
            raise EventError(f"the label has no {name!r}; its fields are {[*message]!r:.200}")
    hash_event_id(message["event_id"])
    label = convert_label(message["is_anomaly"])
    return Label(message["event_id"], None if label == NO_LABEL else bool(label))


def hash_event_id(event_id: Any) -> float:
    """Return the hash that the encoder gives this id: the same for 17, 17.0 and "17"."""
    value = normalize_scalar(event_id) if get_members(event_id) is None else None
    if value is None:
        raise EventError(f"a label's event_id is {event_id!r:.80}; expected text or a number")
    return hash_value(value)


def convert_label(is_anomaly: Any) -> int:
    """Return 1, 0 or NO_LABEL. Text is refused, since "false" would count as true."""
    if is_anomaly is None:
        return NO_LABEL
    if isinstance(is_anomaly, int | float | np.bool_ | np.number) and is_anomaly in (0, 1):
        return int(is_anomaly == 1)
    raise EventError(f"a label's is_anomaly is {is_anomaly!r:.80}; expected true, false or null")
