"""Size-bounded copies of the events that a report shows."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamiforest.errors import EventError
from streamiforest.events.field_paths import flatten_event
from streamiforest.events.scalars import normalize_scalar
from streamiforest.statistics.top_k import BoundedTopK
from streamiforest.verdict import Verdict

MAX_REASON_COUNT = 5
MAX_TEXT_LENGTH = 200
MAX_EVENT_BYTES = 2**16
MAX_SAMPLE_BYTES = 2**25

_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_msgpack = msgspec.msgpack.Decoder().decode


class ReasonSummary(msgspec.Struct, gc=False):
    """A reason without its values, which may be of any size."""

    field: str
    share: float
    text: str


class SampledEvent(msgspec.Struct, gc=False):
    """An event and its verdict. The event is MessagePack, which is compact and immutable."""

    number: int
    """The event's position in the stream, from 1."""
    time: Any
    """The time field's unparsed value."""
    label: bool | None
    score: float
    p_value: float
    is_anomaly: bool
    warming_up: bool
    incident: int | None
    reasons: tuple[ReasonSummary, ...]
    encoded_event: bytes

    def decode_fields(self) -> dict[str, Any]:
        """Return the event's values by dotted name."""
        return _flatten_within_limits(_decode_msgpack(self.encoded_event))


def copy_event(
    number: int, time: Any, label: bool | None, event: Mapping[str, Any], verdict: Verdict
) -> SampledEvent:
    reasons = tuple(
        ReasonSummary(reason.field, reason.share, reason.text[: MAX_TEXT_LENGTH + 1])
        for reason in verdict.reasons[:MAX_REASON_COUNT]
    )
    return SampledEvent(
        number,
        time,
        label,
        verdict.score,
        verdict.p_value,
        verdict.is_anomaly,
        verdict.warming_up,
        verdict.incident,
        reasons,
        _encode_event(event, verdict),
    )


def _encode_event(event: Mapping[str, Any], verdict: Verdict) -> bytes:
    try:
        encoded_event = _encode_msgpack(event)
        is_small = len(encoded_event) <= min(2048 + 64 * len(event), MAX_EVENT_BYTES)
        if is_small and _decode_msgpack(encoded_event) == event:
            return encoded_event
    except TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError:
        pass
    # The event is large or holds unusual types. Attributed fields are truncated last.
    fields = _flatten_within_limits(event)
    attributed_values = {
        r.field: fields[r.field] for r in verdict.reasons[:MAX_REASON_COUNT] if r.field in fields
    }
    truncated_values, remaining_bytes = {}, MAX_EVENT_BYTES
    for name, value in (attributed_values | fields).items():
        truncated_values[name] = value = normalize_scalar(value)
        remaining_bytes -= len(name) + (len(value) if isinstance(value, str) else 0) + 10
        if remaining_bytes < 0:
            break
    return _encode_msgpack(truncated_values)


def _flatten_within_limits(event: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return flatten_event(event)
    except EventError:
        pass
    # The detector accepted the event because it ignores the part that exceeds the limits.
    values: dict[str, Any] = {}
    for name, value in event.items():
        try:
            values |= flatten_event({name: value})
        except EventError:
            values |= flatten_event({name: "(too large to show)"})
    return values


class PrioritySample:
    """The events of highest priority, within a limit on their count and on their total bytes.

    Of equal priorities, the earliest stays. Random priorities give a uniform sample.
    """

    def __init__(self, capacity: int) -> None:
        self._events = BoundedTopK[SampledEvent](capacity)
        self._byte_count = 0

    def add_batch(
        self, priorities: NDArray[np.float64], get_copy: Callable[[int], SampledEvent]
    ) -> None:
        """Add a batch. `get_copy(index)` is called only for the events that are admitted."""
        events = self._events
        indices = np.flatnonzero(priorities > events.admission_priority)
        indices = indices[np.argsort(-priorities[indices], kind="stable")[: events.capacity]]
        for index, priority in zip(indices.tolist(), priorities[indices].tolist(), strict=True):
            if priority <= events.admission_priority:
                break
            event = get_copy(index)
            evicted = events.add_item(priority, event)
            self._byte_count += len(event.encoded_event) - len(
                evicted.encoded_event if evicted else b""
            )
            while self._byte_count > MAX_SAMPLE_BYTES:
                self._byte_count -= len(events.reduce_capacity().encoded_event)

    def __iter__(self) -> Iterator[SampledEvent]:
        """Iterate from the highest priority down."""
        return iter(self._events.get_sorted_items())
