"""Infers the type of each column of a table, and parses its cells to the values of JSON."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from streamiforest.events.missing_values import MISSING_VALUE_TOKENS
from streamiforest.events.quantities import (
    PHONE_OR_IP_ADDRESS,
    NumberToken,
    are_labels,
    convert_unit,
    parse_number_token,
)
from streamiforest.sources.source import InputError, ReadOptions

NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.IGNORECASE)

_BOOLEANS = {"true": True, "false": False}
_decode_numbers = msgspec.json.Decoder(list[int | float | None]).decode
_NULL_BY_MISSING_TOKEN = {
    variant: "null"
    for token in MISSING_VALUE_TOKENS
    for variant in (token, token.upper(), token.title())
} | {"NaN": "null"}
_PLUS_SIGN = re.compile(r"\+(?<![^;]\+)(?=[1-9]|0\D)")
# A thousands separator follows one to three digits, and precedes exactly three.
_MISPLACED_SEPARATOR = {
    separator: re.compile(
        rf"[{separator}](?:(?!\d{{3}}(?!\d))|(?<!\d.)|(?<=\d{{4}}.))|[{mark}]\d*[{separator}]"
    )
    for separator, mark in (",.", ".,")
}
_MAX_SAMPLED_CELLS = 10_000


@dataclass(frozen=True)
class ColumnFormat:
    """How the cells of one column are written.

    Attributes
    ----------
    name : str
    kind : {"text", "boolean", "number"}
    unit : str
        The unit of a number column. Cells in another unit of the same dimension are converted.
    decimal_mark : str or None
        None if the first rows do not show it.
    default_decimal_mark : str or None
        The mark to assume for a cell such as 1.234 while no cell has shown one.
    """

    name: str
    kind: Literal["text", "boolean", "number"]
    unit: str = ""
    decimal_mark: str | None = None
    default_decimal_mark: str | None = None


class InvalidCell(NamedTuple):
    """The value of a cell whose row must be rejected."""

    cause: str


class ColumnParser:
    """Parses one column's cells, a batch at a time.

    Attributes
    ----------
    decimal_mark : str or None
        The format's mark or, if it has none, that of the last cell that showed one.
    has_invalid_cells : bool
        Whether the last batch has an `InvalidCell`.
    """

    def __init__(self, column_format: ColumnFormat) -> None:
        self.format = column_format
        self.decimal_mark = column_format.decimal_mark
        self.has_invalid_cells = False

    def parse_cells(self, cells: Sequence[str]) -> list[Any]:
        """Return the value of each cell. A cell that is not of the column's kind stays text."""
        self.has_invalid_cells = False
        if self.format.kind == "number":
            return self._parse_numbers(cells)
        if self.format.kind == "boolean":
            value_by_cell = {cell: _parse_word(cell.strip()) for cell in set(cells)}
            return list(map(value_by_cell.__getitem__, cells))
        values = list(map(str.strip, cells))
        return [value or None for value in values] if "" in values else values

    def _parse_numbers(self, cells: Sequence[str]) -> list[Any]:
        values = self._decode_as_json(cells)
        if values is None and not _NULL_BY_MISSING_TOKEN.keys().isdisjoint(cells):
            values = self._decode_as_json([_NULL_BY_MISSING_TOKEN.get(c, c) for c in cells])
        if values is not None:
            return values
        if len(cells) <= 16:
            return [self._parse_number(cell.strip()) for cell in cells]
        # Irregular cells are usually few, so subdivide until they are isolated.
        step = math.ceil(len(cells) / 8)
        parts = (cells[start : start + step] for start in range(0, len(cells), step))
        return [value for part in parts for value in self._parse_numbers(part)]

    def _decode_as_json(self, cells: Sequence[str]) -> list[Any] | None:
        """Decode all of `cells` in one call, if a few replacements make them JSON numbers."""
        if unit := self.format.unit:
            cells = [c[len(unit) :] if c.startswith(unit) else c.removesuffix(unit) for c in cells]
        text = ";".join(cells)
        separator = "." if self.decimal_mark == "," else ","
        if self.decimal_mark is None and ("." in text or "," in text):
            return None
        if separator in text:
            if _MISPLACED_SEPARATOR[separator].search(text):
                return None
            text = text.replace(separator, "")
        if "+" in text:
            text = _PLUS_SIGN.sub("", text)
        try:
            values = _decode_numbers("[" + text.replace(",", ".").replace(";", ",") + "]")
        except msgspec.DecodeError, RecursionError:
            return None
        return values if len(values) == len(cells) else None

    def _parse_number(self, cell: str) -> Any:
        if cell.lower() in MISSING_VALUE_TOKENS:
            return None
        token = parse_number_token(cell)
        if token is None:
            return float(cell) if NOT_FINITE.fullmatch(cell) else _parse_word(cell)
        if token.is_code and token.digits[0] == "0":
            return cell
        if self.format.decimal_mark is None and len(token.decimal_marks) == 1:
            self.decimal_mark = token.decimal_marks
        if self.decimal_mark is None and token.is_ambiguous:
            default_mark = self.format.default_decimal_mark
            if default_mark is None or default_mark not in token.digits:
                self.has_invalid_cells = True
                return InvalidCell(
                    f"{cell!r} in column {self.format.name!r} could be a decimal or have a "
                    "thousands separator; set `decimal` to point or comma"
                )
            self.decimal_mark = default_mark
        number = token.to_number(self.decimal_mark or ".")
        if not _is_convertible(token.unit, self.format.unit):
            return cell
        return convert_unit(number, token.unit, self.format.unit)


def infer_column_formats(
    names: Sequence[str],
    sample_columns: Sequence[Sequence[str]],
    line_numbers: Sequence[int],
    delimiter: str,
    options: ReadOptions,
) -> tuple[ColumnFormat, ...]:
    """Infer each column's format from its first cells, which are on `line_numbers`.

    Raises
    ------
    InputError
        If a cell's value depends on a decimal mark that no cell shows.
    """
    distinct_limit = min(500, max(20, _MAX_SAMPLED_CELLS // len(names)))
    statistics = [_ColumnSampleStatistics(cells, distinct_limit) for cells in sample_columns]
    mark_counts = Counter(s.decimal_mark for s in statistics if s.is_numeric and s.decimal_mark)
    table_mark = max(".,", key=mark_counts.__getitem__) if mark_counts else None
    formats = []
    for name, sample, cells in zip(names, statistics, sample_columns, strict=True):
        # Between commas, a quoted "1,2" is a list, unless the whole table has decimal commas.
        is_list = delimiter == sample.decimal_mark == "," and (options.decimal or table_mark) != ","
        if not sample.is_numeric or is_list or name in options.text_columns:
            formats.append(ColumnFormat(name, "boolean" if sample.is_boolean else "text"))
            continue
        # 1.234 is a decimal, except between semicolons or, between tabs, beside 987.
        is_ambiguous = delimiter == ";" or (delimiter != "," and sample.has_small_integers)
        mark = options.decimal or sample.decimal_mark or table_mark
        if mark is None:
            default_mark = None if is_ambiguous else "."
            unmarked_format = ColumnFormat(name, "number", sample.unit, None, default_mark)
            if not (mark := _find_decimal_mark(unmarked_format, cells, line_numbers)):
                formats.append(unmarked_format)
                continue
        formats.append(ColumnFormat(name, "number", sample.unit, mark))
    return tuple(formats)


class _ColumnSampleStatistics:
    """The evidence of type, unit and decimal mark in a column's first distinct cells."""

    def __init__(self, cells: Sequence[str], distinct_limit: int) -> None:
        cell_counts = Counter(cells)
        distinct_cells = [
            cell
            for cell in list(cell_counts)[:distinct_limit]
            if cell.strip().lower() not in MISSING_VALUE_TOKENS
        ]
        tokens: list[NumberToken] = []
        unit_counts: Counter[str] = Counter()
        numeric_count = boolean_count = total_count = 0
        for cell in distinct_cells:
            text = cell.strip()
            if token := parse_number_token(text):
                tokens.append(token)
                unit_counts[token.unit] += cell_counts[cell]
            total_count += cell_counts[cell]
            numeric_count += cell_counts[cell] if token or NOT_FINITE.fullmatch(text) else 0
            boolean_count += cell_counts[cell] if text.lower() in _BOOLEANS else 0
        has_units = 2 * unit_counts[""] <= unit_counts.total()
        units = [unit for unit, _ in unit_counts.most_common() if unit and has_units]
        self.unit = units[0] if units else ""
        has_one_dimension = all(_is_convertible(unit, self.unit) for unit in units)
        marks = Counter(token.decimal_marks for token in tokens if len(token.decimal_marks) == 1)
        self.decimal_mark = max(".,", key=marks.__getitem__) if marks else None
        self.has_small_integers = any(len(token.digits) <= 3 for token in tokens)
        self.is_boolean = 2 * boolean_count > total_count
        has_codes = any(token.is_code for token in tokens) and not marks
        has_codes |= bool(tokens) and all(map(PHONE_OR_IP_ADDRESS.fullmatch, distinct_cells))
        has_codes |= bool(self.unit) and are_labels(self.unit, len(tokens))
        self.is_numeric = 2 * numeric_count >= total_count and has_one_dimension and not has_codes


def _find_decimal_mark(
    column_format: ColumnFormat, cells: Sequence[str], line_numbers: Sequence[int]
) -> str | None:
    """Search all of `cells` for the decimal mark. Raises InputError if a cell is ambiguous."""
    parser = ColumnParser(column_format)
    values = parser.parse_cells(cells)
    if parser.decimal_mark is None and parser.has_invalid_cells:
        index = next(i for i, value in enumerate(values) if isinstance(value, InvalidCell))
        raise InputError(f"line {line_numbers[index]}: {values[index].cause}")
    return parser.decimal_mark


def _is_convertible(unit: str, column_unit: str) -> bool:
    """Return whether a cell can lose `unit` with no loss of meaning, as a currency cannot."""
    if unit in ("", column_unit):
        return True
    is_currency = convert_unit(1, unit, "USD") is not None
    return bool(column_unit) and not is_currency and convert_unit(1, unit, column_unit) is not None


def _parse_word(text: str) -> Any:
    lower_text = text.lower()
    return None if lower_text in MISSING_VALUE_TOKENS else _BOOLEANS.get(lower_text, text)
