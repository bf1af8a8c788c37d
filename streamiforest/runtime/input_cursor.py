"""The position in an input up to which saved state has learned, and skipping to it on restart."""

from bisect import bisect_right
from dataclasses import replace

import msgspec
import xxhash

from streamiforest.sinks.json_lines import encode_event_safely
from streamiforest.sources import InputError, RecordBatch


class InputCursor(msgspec.Struct):
    """Identifies an input by its first event, since a pipe has no name, and a position within it.

    Attributes
    ----------
    first_hashes, last_hashes : list of int
        `compute_record_hashes` of the first event, and of the last one that was processed.
    position : int
        The line, record or row number of that last event.
    is_only_input : bool
        Whether the state has learned nothing but this input.
    """

    first_hashes: list[int]
    last_hashes: list[int]
    position: int
    is_only_input: bool

    @classmethod
    def from_first_batch(cls, records: RecordBatch, is_only_input: bool) -> InputCursor:
        """Create a cursor before the first event of an input."""
        return cls(compute_record_hashes(records, 0), [], 0, is_only_input)

    def matches_first_batch(self, records: RecordBatch) -> bool:
        """Return whether `records` begin with the event that the cursor's input began with."""
        return not set(self.first_hashes).isdisjoint(compute_record_hashes(records, 0))

    def advance_past(self, records: RecordBatch) -> None:
        """Move the cursor to the last event of `records`."""
        if records.events:
            self.position = records.positions[-1]
            self.last_hashes = compute_record_hashes(records, -1)


class ProcessedRecordFilter:
    """Drops the records up to `cursor`, and verifies that the last of them is the cursor's."""

    def __init__(self, cursor: InputCursor, position_unit: str) -> None:
        self._position = cursor.position
        self._expected_hashes = set(cursor.last_hashes)
        self._position_unit = position_unit
        self._is_verified = False

    def drop_processed(self, records: RecordBatch) -> RecordBatch:
        """Return the part of `records` that follows the cursor."""
        start = bisect_right(records.positions, self._position)
        if start and not self._expected_hashes.isdisjoint(
            compute_record_hashes(records, start - 1)
        ):
            self._is_verified = True
        if start < len(records.events):
            self.check_cursor_reached()
        rejections = [entry for entry in records.rejections if entry.position > self._position]
        if start:
            records = records.select_rows(range(start, len(records.events)))
        return replace(records, rejections=rejections)

    def check_cursor_reached(self) -> None:
        """Raise InputError unless the cursor's event has been found at its position."""
        if not self._is_verified:
            raise InputError(
                "`resume`: the input begins like the one in `state`, but its "
                f"{self._position_unit} {self._position} is missing or has changed; "
                "leave out `resume` to score all of it"
            )


def compute_record_hashes(records: RecordBatch, index: int) -> list[int]:
    """Hash an event as decoded, and as its source text. Either one may match.

    The decoded form depends on how much of a table had arrived when its types were inferred, and
    the text is not always available.
    """
    forms = [encode_event_safely(records.events[index])]
    if records.texts:
        forms.append(records.texts[index].strip().encode(errors="replace"))
    return [xxhash.xxh3_64_intdigest(form) for form in forms]
