"""Writes one JSON line for each event: the verdict's fields, and the input under "event"."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from streamiforest.detector.verdict_batch import VerdictBatch
from streamiforest.events.column_batch import ColumnBatch, convert_to_list
from streamiforest.sinks.output_file import OutputFile
from streamiforest.sinks.protocol import ScoredBatch
from streamiforest.sinks.text_columns import (
    LinePart,
    TextColumn,
    join_columns,
    read_string_column,
    split_struct_column,
)
from streamiforest.sources import Event, RecordBatch, RejectedRecord
from streamiforest.verdict import Incident, Verdict

_encoder = msgspec.json.Encoder(enc_hook=str, decimal_format="number")
_EVENT_KEY = b',"event":'
_NORMAL_VERDICTS = (Verdict(0.0, 1.0, False, False), Verdict(0.0, 1.0, False, True))
# The fixed cost of a column equals that of this many values in dicts.
_MIN_COLUMNAR_ROW_COUNT = 128


class JsonLinesSink:
    """NaN and infinity are written as null, so the output is always valid JSON."""

    def __init__(self, output: OutputFile) -> None:
        self._output = output

    def write_batch(self, batch: ScoredBatch) -> None:
        if len(batch):
            verdict, event = _encode_verdicts(batch.verdict_batch), _encode_events(batch.records)
            parts = [*verdict, _EVENT_KEY, *event, b"}\n"]
            self._output.write_bytes(join_columns(parts, len(batch)))

    def finish_output(self) -> None:
        pass


def encode_scored(verdict: Verdict, event: Event) -> bytes:
    """Encode one line of the sink's output, without its line end."""
    return b"".join((_encoder.encode(verdict)[:-1], _EVENT_KEY, encode_value(event), b"}"))


def encode_value(value: object) -> bytes:
    """Encode an event, or any part of one, as JSON."""
    try:
        return _encoder.encode(value)
    except TypeError:  # A mapping has keys that JSON does not allow.
        return _encoder.encode(_convert_keys_to_text(value))


def encode_event_safely(event: object) -> bytes:
    """Encode an event that may be invalid. One that JSON cannot represent gives b""."""
    try:
        return encode_value(event)
    except RecursionError, ValueError:
        return b""


def encode_rejections(rejections: Iterable[RejectedRecord], position_unit: str) -> bytes:
    """Encode the lines of a rejects file."""
    return _encoder.encode_lines(
        {
            position_unit: position,
            "error": _escape_surrogates(cause),
            "text": _escape_surrogates(text),
        }
        for position, cause, text in rejections
    )


def encode_incidents(incidents: Iterable[Incident]) -> bytes:
    """Encode a line for each incident."""
    return _encoder.encode_lines(incidents)


def _encode_verdicts(verdicts: VerdictBatch) -> Iterator[LinePart]:
    """Yield the parts of each verdict's JSON object, without its closing brace."""
    results = verdicts.results
    yield from (b'{"score":', _encode_column(results["score"].tolist()))
    yield from (b',"p_value":', _encode_column(results["p_value"].tolist()))
    # Only alerts differ in their other fields.
    texts = map(_encoder.encode, (*_NORMAL_VERDICTS, *verdicts.alerts.values()))
    endings = TextColumn.from_texts([text[text.index(b',"is_anomaly"') : -1] for text in texts])
    indices = results["warming_up"].astype(np.int64)
    indices[list(verdicts.alerts)] = len(_NORMAL_VERDICTS) + np.arange(len(verdicts.alerts))
    yield endings.select_rows(indices)


def _encode_events(records: RecordBatch) -> Iterable[LinePart]:
    if records.encoded_events:
        return [TextColumn.from_texts(records.encoded_events)]
    return _encode_objects(records.events)


def _encode_objects(objects: Sequence[Event]) -> Iterator[LinePart]:
    """Yield the parts of each object's JSON; those of a `ColumnBatch` without building dicts."""
    if not (
        isinstance(objects, ColumnBatch)
        and len(objects) >= _MIN_COLUMNAR_ROW_COUNT
        and objects.names
    ):
        yield _encode_column(list(objects))
        return
    for index, (name, column) in enumerate(objects.columns_by_name.items()):
        yield b"%b%b:" % (b"," if index else b"{", _encoder.encode(str(name)))
        if members := split_struct_column(column):
            yield from _encode_objects(members)
        elif (strings := read_string_column(column)) and not _needs_escaping(strings.data):
            yield from (b'"', strings, b'"')
        else:
            yield _encode_column(convert_to_list(column))
    yield b"}"


def _needs_escaping(text: bytes) -> bool:
    return _encoder.encode(text.decode())[1:-1] != text


def _encode_column(values: list[Any]) -> TextColumn:
    try:
        return TextColumn.from_lines(_encoder.encode_lines(values))
    except TypeError:
        return TextColumn.from_texts(list(map(encode_value, values)))


def _convert_keys_to_text(value: object) -> object:
    if isinstance(value, dict):
        return {str(key): _convert_keys_to_text(item) for key, item in value.items()}
    return list(map(_convert_keys_to_text, value)) if isinstance(value, list) else value


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
