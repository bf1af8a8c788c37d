"""Writes verdicts as CSV that is safe to open in a spreadsheet."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from streamiforest.detector.verdict_batch import REASON_SEPARATOR
from streamiforest.events.column_batch import ColumnBatch, convert_to_list
from streamiforest.events.limits import MAX_FIELDS
from streamiforest.sinks.json_lines import encode_value
from streamiforest.sinks.output_file import OutputFile
from streamiforest.sinks.protocol import ScoredBatch
from streamiforest.sinks.text_columns import LinePart, TextColumn, join_columns, split_struct_column
from streamiforest.sources import Event
from streamiforest.verdict import Verdict

_UNQUOTED_TYPES = {int, float, bool, type(None)}
# A spreadsheet set to another separator starts a cell after any semicolon or tab.
_FORMULA_PREFIX = r'(?:[^\S\t\r\n]|")*+[=+\-@\uff1d\uff0b\uff0d\uff20]'
_FORMULA_START = re.compile(rf"^(?=[\t\r\n])|(?:^|(?<=[;\t\r\n]))(?={_FORMULA_PREFIX})")
_SIGNED_NUMBER = re.compile(r"[+-]\d+(?:\.\d+)?")
_FORMULA_CELL = re.compile(rf"\0{_FORMULA_PREFIX}")
_SPECIAL_CHARACTERS = ',;"\t\r\n'
_NEEDS_QUOTES = re.compile(f"[{_SPECIAL_CHARACTERS}]")
_NORMAL_VERDICT = Verdict(0.0, 1.0, False, False)

_encode_lines = msgspec.json.Encoder().encode_lines


class CsvSink:
    """Writes the verdict's columns, then the event's as "event.NAME".

    The header cannot grow, so where the input declares no columns it has those of the first
    events, and a last column, "other_fields", holds any later ones as JSON.
    """

    def __init__(self, output: OutputFile, columns: Sequence[str] | None) -> None:
        self._output = output
        self._declared_columns = None if columns is None else list(columns)
        self._field_names: dict[str, None] | None = None

    def write_batch(self, batch: ScoredBatch) -> None:
        if not len(batch):
            return
        verdicts = batch.verdict_batch
        event_columns = self._build_event_columns(batch.records.events)
        results = [verdicts.results[name].tolist() for name in verdicts.results.dtype.names or ()]
        # Only alerts differ in their other fields.
        details = [
            (
                REASON_SEPARATOR.join(reason.text for reason in each.reasons),
                each.incident,
                each.severity,
            )
            for each in (_NORMAL_VERDICT, *verdicts.alerts.values())
        ]
        indices = np.zeros(len(batch), np.int64)
        indices[list(verdicts.alerts)] = np.arange(1, len(details))
        self._write_columns(
            [
                *map(_format_column, results),
                *(_format_column(c).select_rows(indices) for c in zip(*details, strict=True)),
                *map(_format_column, event_columns),
            ]
        )

    def finish_output(self) -> None:
        if self._field_names is None:
            self._write_header([])

    def _build_event_columns(self, events: Sequence[Event]) -> list[list[Any]]:
        """Return the values under each of the header's event columns. The first call writes it."""
        is_declared = self._declared_columns is not None and self._field_names is not None
        if self._field_names is not None:
            columns_by_name = _flatten_by_column(events)
            if columns_by_name and columns_by_name.keys() <= self._field_names.keys():
                empty_column = [None] * len(events)
                columns = [columns_by_name.get(name, empty_column) for name in self._field_names]
                return columns if is_declared else [*columns, empty_column]
        # A declared column that was empty when the header was written keeps its objects whole.
        events = list(events) if is_declared else _flatten_events(list(events))
        names = self._write_header(events) if self._field_names is None else self._field_names
        columns = [[event.get(name) for event in events] for name in names]
        if self._declared_columns is None:
            columns.append([_select_other_fields(event, names) for event in events])
        return columns

    def _write_header(self, events: list[Event]) -> dict[str, None]:
        field_names = dict.fromkeys(
            chain.from_iterable(events) if events else self._declared_columns or ()
        )
        if self._declared_columns is not None and list(field_names) != self._declared_columns:
            self._declared_columns = None  # Nested columns, whose parts can vary from row to row.
        self._field_names = dict.fromkeys(list(field_names)[:MAX_FIELDS])
        header = [*Verdict.__struct_fields__, *(f"event.{name}" for name in self._field_names)]
        header += ["other_fields"] * (self._declared_columns is None)
        self._output.write_bytes((",".join(map(_format_cell, header)) + "\n").encode())
        return self._field_names

    def _write_columns(self, columns: list[TextColumn]) -> None:
        parts: list[LinePart] = [part for column in columns for part in (column, b",")]
        parts[-1] = b"\n"
        self._output.write_bytes(join_columns(parts, len(columns[0].starts)))


def _flatten_by_column(events: Sequence[Event], prefix: str = "") -> dict[str, list[Any]] | None:
    """Return the values of each dotted name, or None if the events differ in their nesting."""
    if isinstance(events, ColumnBatch):
        named_columns = zip(events.names, events.columns, strict=True)
    else:
        keys = list(dict.fromkeys(chain.from_iterable(events)))
        named_columns = zip(
            keys, ([event.get(key) for event in events] for key in keys), strict=True
        )
    flat: dict[str, list[Any]] = {}
    for key, column in named_columns:
        name = f"{prefix}{key}"
        values = split_struct_column(column) or convert_to_list(column)
        types = {dict} if isinstance(values, ColumnBatch) else set(map(type, values))
        leaves: dict[str, list[Any]] | None = None
        if isinstance(values, list) and dict not in types:
            leaves = {name: values}
        elif types == {dict} and (isinstance(values, ColumnBatch) or all(values)):
            leaves = _flatten_by_column(values, f"{name}.")
        if leaves is None or not flat.keys().isdisjoint(leaves):
            return None
        flat |= leaves
    return flat


def _flatten_events(events: list[Event]) -> list[Event]:
    """Replace nested objects by dotted names. Lists are not expanded."""
    if dict not in set(map(type, chain.from_iterable(map(dict.values, events)))):
        return events
    return [_flatten_into({}, "", event) for event in events]


def _flatten_into(flat: Event, prefix: str, nested: Event) -> Event:
    for key, value in nested.items():
        if type(value) is dict and value:
            _flatten_into(flat, f"{prefix}{key}.", value)
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _select_other_fields(event: Event, names: dict[str, None]) -> Event | None:
    if event.keys() <= names.keys():
        return None
    return {name: value for name, value in event.items() if name not in names}


def _format_column(values: Sequence[Any]) -> TextColumn:
    types = set(map(type, values))
    if types <= _UNQUOTED_TYPES:
        return TextColumn.from_lines(_encode_lines(values).replace(b"null", b""))
    if types == {str} and not _needs_escaping("\0" + "\0".join(values)):
        return TextColumn.from_lines(("\n".join(values) + "\n").encode())
    return TextColumn.from_texts([_format_cell(value).encode() for value in values])


def _needs_escaping(cells: str) -> bool:
    """Check cells that each follow a null character. One pattern for all is ten times slower."""
    return any(each in cells for each in _SPECIAL_CHARACTERS) or bool(_FORMULA_CELL.search(cells))


def _format_cell(value: Any) -> str:
    if value is None or value == "":
        return ""
    if not isinstance(value, str):
        encoded = encode_value(value).decode()
        if encoded[0] not in '"[{':
            return "" if encoded == "null" else encoded
        value = msgspec.json.decode(encoded) if encoded[0] == '"' else encoded
    text: str = value if _SIGNED_NUMBER.fullmatch(value) else _FORMULA_START.sub("'", value)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
