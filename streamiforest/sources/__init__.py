"""Reads files and pipes as batches of events, in constant memory."""

from streamiforest.sources.source import (
    INPUT_FORMATS,
    STANDARD_INPUT,
    Event,
    InputError,
    ReadOptions,
    RecordBatch,
    RejectedRecord,
    Source,
)
lazy from streamiforest.sources.file_source import open_source
lazy from streamiforest.sources.json_lines import decode_event

__all__ = [
    "INPUT_FORMATS",
    "STANDARD_INPUT",
    "Event",
    "InputError",
    "ReadOptions",
    "RecordBatch",
    "RejectedRecord",
    "Source",
    "decode_event",
    "open_source",
]
