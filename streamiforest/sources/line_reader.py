"""Reads formats with one event a line, of which some allow continuation lines."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from streamiforest.events.limits import MAX_EVENT_BYTES
from streamiforest.sources.source import Event, RecordBatch, RejectedRecord
from streamiforest.sources.text_lines import LineBlock

MAX_CONTINUATION_LINES = 10_000
CONTINUATION_TIMEOUT_SECONDS = 0.5

# Terminal colours, and the zero bytes that truncating an open log file leaves.
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[0-9;]*[mK]|\0+")

type LineParser = Callable[[str], Event | None]


@dataclass(frozen=True)
class LineFormat:
    """A line-oriented format.

    Attributes
    ----------
    description : str
        A noun phrase for messages, such as "an access log".
    parse_line : callable
        Returns a line's event, an empty dict for a comment, or None if the line does not match.
    is_continuation : callable, optional
        Returns whether a line that does not match belongs to the event before it. Other lines
        that do not match are rejected.
    time_field, by_field : str, optional
        As in `Source`.
    transform_blocks : callable
        Applied to the blocks of lines before they are parsed.
    """

    description: str
    parse_line: LineParser
    is_continuation: Callable[[str], object] | None = None
    time_field: str | None = "time"
    by_field: str | None = None
    transform_blocks: Callable[[Iterable[LineBlock]], Iterable[LineBlock]] = iter


def remove_control_sequences(lines: list[str]) -> list[str]:
    """Return `lines` without colour codes and zero bytes."""
    text = "".join(lines)
    if "\x1b" in text or "\0" in text:
        return [_CONTROL_SEQUENCE.sub("", line) for line in lines]
    return lines


def read_line_events(
    blocks: Iterable[LineBlock], line_format: LineFormat, wait_for_data: Callable[[float], bool]
) -> Iterator[RecordBatch]:
    """Yield a batch for each block.

    If the format has continuation lines, a block's last event is held until the next block, or
    until `wait_for_data` reports that nothing arrived within `CONTINUATION_TIMEOUT_SECONDS`.
    """
    builder = _BatchBuilder(line_format)
    for block in line_format.transform_blocks(blocks):
        builder.add_block(block)
        yield builder.pop_batch(hold_last_event=line_format.is_continuation is not None)
        if builder.events and not wait_for_data(CONTINUATION_TIMEOUT_SECONDS):
            yield builder.pop_batch(hold_last_event=False)
    yield builder.pop_batch(hold_last_event=False)


class _BatchBuilder:
    def __init__(self, line_format: LineFormat) -> None:
        self.events: list[Event] = []
        self._format = line_format
        self._positions: list[int] = []
        self._texts: list[str] = []
        self._rejections: list[RejectedRecord] = []
        self._continuation_lines: list[str] = []
        self._continuation_length = 0

    def add_block(self, block: LineBlock) -> None:
        lines = remove_control_sequences(block.lines)
        events = list(map(self._format.parse_line, lines))
        self._rejections += block.rejections
        if events and all(events):
            self._close_last_event()
            self.events += filter(None, events)
            self._positions += range(block.first_line_number, block.first_line_number + len(lines))
            self._texts += lines
            return
        for line_number, line, event in zip(count(block.first_line_number), lines, events):
            if event:
                self._add_event(event, line_number, line)
            elif event is None and line.strip():
                self._add_unmatched_line(line_number, line)

    def pop_batch(self, hold_last_event: bool) -> RecordBatch:
        if not hold_last_event:
            self._close_last_event()
        end = -1 if hold_last_event else len(self.events)
        batch = RecordBatch(self.events[:end], self._positions[:end], self._texts[:end])
        del self.events[:end], self._positions[:end], self._texts[:end]
        batch.rejections, self._rejections = self._rejections, []
        return batch

    def _add_event(self, event: Event, line_number: int, line: str) -> None:
        self._close_last_event()
        self.events.append(event)
        self._positions.append(line_number)
        self._texts.append(line)

    def _add_unmatched_line(self, line_number: int, line: str) -> None:
        is_continuation = self._format.is_continuation
        if not (is_continuation and is_continuation(line)):
            cause = f"not a line of {self._format.description}"
            self._rejections.append(RejectedRecord(line_number, cause, line))
        elif (
            self.events
            and len(self._continuation_lines) < MAX_CONTINUATION_LINES
            and self._continuation_length + len(line) < MAX_EVENT_BYTES
        ):
            self._continuation_lines.append(line)
            self._continuation_length += len(line)
        else:
            self._add_event({"message": line.strip()}, line_number, line)

    def _close_last_event(self) -> None:
        if self._continuation_lines:
            self.events[-1]["stack_trace"] = text = "\n".join(self._continuation_lines)
            self._texts[-1] += f"\n{text}"
            self._continuation_lines, self._continuation_length = [], 0
