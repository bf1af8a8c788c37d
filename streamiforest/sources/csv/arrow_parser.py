"""Parses regular blocks of CSV lines with Arrow, without a Python object for each cell.

Every function returns exactly what `Dialect` and `ColumnParser` would, or defers to them.
"""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamiforest.events.column_batch import Column
from streamiforest.sources.csv.columns import ColumnParser
from streamiforest.sources.csv.layout import CsvLayout

# The characters that `str.strip` removes. The last is U+3000.
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_GRAPHIC_ASCII = bytes(range(ord("!"), ord("~") + 1))
_DIGITS = b"0123456789"


class ArrowSplitter:
    """Splits lines of one layout into columns of strings. An empty cell is null."""

    def __init__(self, layout: CsvLayout) -> None:
        delimiter = layout.dialect.delimiter
        names = list(map(str, range(layout.width)))
        self._options = {
            "read_options": pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=2**30
            ),
            "parse_options": pyarrow.csv.ParseOptions(delimiter=delimiter),
            "convert_options": pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        }
        separators = rf"\x{ord(delimiter):02x}\n"
        cell = rf'(?:"(?:[^"\n]|"")*"|[^"{separators}]*)'
        self._well_quoted_pattern = rf"\A{cell}(?:[{separators}]{cell})*\z"

    def split_columns(self, lines: list[str]) -> list[Any] | None:
        """Return the columns, or None unless each line is one well-formed row of full width."""
        data = "\n".join(lines).encode()
        # Arrow accepts misplaced quotes that `Dialect` rejects or reads differently.
        if b'"' in data and not self._is_well_quoted(data):
            return None
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(data), **self._options)
        except pa.ArrowInvalid:
            return None
        return [column.chunk(0) for column in table.columns] if len(table) == len(lines) else None

    def _is_well_quoted(self, data: bytes) -> bool:
        # Built from buffers, since converting a Python value makes pyarrow import pandas.
        text = pa.Array.from_buffers(pa.binary(len(data)), 1, [None, pa.py_buffer(data)])
        matches = pc.match_substring_regex(text.cast(pa.binary()), self._well_quoted_pattern)
        return bool(matches.true_count)


def find_matching_rows(cells: Any, pattern: str) -> list[int]:
    """Return the indices of the `cells` that are empty, or match the RE2 `pattern`."""
    matches = pc.or_kleene(pc.match_substring_regex(cells, pattern), cells.is_null())
    return list(pc.indices_nonzero(matches).to_pylist())


def parse_arrow_cells(parser: ColumnParser, cells: Any) -> Column:
    """Parse a column of strings to the values of `parser.parse_cells`."""
    parser.has_invalid_cells = False
    _, offsets, characters = cells.buffers()
    data = characters.to_pybytes()[: memoryview(offsets).cast("B").cast("i")[len(cells)]]
    if parser.format.kind == "text":
        values = _strip_strings(cells) if data.translate(None, _GRAPHIC_ASCII) else cells
    elif parser.format.kind == "boolean":
        values = _cast_booleans(cells)
    else:
        values = _cast_numbers(cells, data, parser.decimal_mark)
    return (
        parser.parse_cells([cell or "" for cell in cells.to_pylist()]) if values is None else values
    )


def _strip_strings(cells: Any) -> Any:
    cells = pc.utf8_trim(cells, _WHITESPACE)
    return pc.if_else(
        pc.binary_length(cells).cast(pa.bool_()), cells, pa.nulls(len(cells), cells.type)
    )


def _cast_booleans(cells: Any) -> Any:
    encoded = cells.dictionary_encode()
    if all(word.lower() in ("true", "false") for word in encoded.dictionary.to_pylist()):
        return encoded.dictionary.cast(pa.bool_()).take(encoded.indices)
    return None


def _cast_numbers(cells: Any, data: bytes, decimal_mark: str | None) -> Any:
    """Cast cells that are all integers or all decimals. A mixture must keep each cell's type."""
    symbols = data.translate(None, _DIGITS + b"-")
    try:
        if not symbols:
            return None if _has_leading_zeros(cells, data) else cells.cast(pa.int64())
        if decimal_mark and symbols.translate(None, b"eE+") == decimal_mark.encode() * (
            len(cells) - cells.null_count
        ):
            return (cells if decimal_mark == "." else pc.replace_substring(cells, ",", ".")).cast(
                pa.float64()
            )
    except pa.ArrowInvalid:
        pass
    return None


def _has_leading_zeros(cells: Any, data: bytes) -> bool:
    lengths = pc.binary_length(cells.filter(pc.starts_with(cells, "0")))
    return b"-0" in data or (pc.max(lengths).as_py() or 0) > 1
