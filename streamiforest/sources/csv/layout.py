"""Infers a table's layout from its first lines. Parsing then needs no further inference."""

from dataclasses import dataclass

from streamiforest.events.limits import MAX_FIELDS
from streamiforest.events.quantities import parse_number_token
from streamiforest.events.timestamps import is_timestamp_text
from streamiforest.sources.csv.columns import ColumnFormat, infer_column_formats
from streamiforest.sources.csv.dialect import Dialect, RowBlock, detect_dialect
from streamiforest.sources.csv.header import (
    build_column_names,
    find_header,
    is_blank_row,
    is_typed_column,
)
from streamiforest.sources.source import InputError, ReadOptions

MAX_DETECTION_LINES = 50

_SINGLE_COLUMN_DIALECT = Dialect("\x1f")


@dataclass(frozen=True)
class CsvLayout:
    """Everything that is inferred about a table.

    Attributes
    ----------
    dialect : Dialect
    header : tuple of str, or None
        The header's cells as written, to recognize a repeat of it.
    skipped_line_count : int
        The number of lines above the data: titles, the header and units.
    width : int
        Cells in a row, including trailing empty cells that are not columns.
    columns : tuple of ColumnFormat
    may_have_totals : bool
        Whether the first column holds numbers or times, so that "Total" marks a row of totals.
    notes : tuple of str
        What was assumed or skipped, for the user.
    """

    dialect: Dialect
    header: tuple[str, ...] | None
    skipped_line_count: int
    width: int
    columns: tuple[ColumnFormat, ...]
    may_have_totals: bool
    notes: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]


def infer_csv_layout(lines: list[str], options: ReadOptions) -> CsvLayout:
    """Infer the layout of delimited text from its first `lines`, or raise InputError."""
    dialect = _select_dialect(lines, options)
    block = dialect.split_rows(1, lines, width=None, is_final=True)
    if all(map(is_blank_row, block.rows)):
        raise InputError("found no table: a quote is not closed, or the cells are empty")
    return infer_row_layout(block, dialect, options)


def infer_row_layout(block: RowBlock, dialect: Dialect, options: ReadOptions) -> CsvLayout:
    """Infer the layout of a table from its first rows, of which at least one is not blank."""
    notes: list[str] = []
    header, data_index = _locate_header(block, options.header_line, notes)
    skipped_line_count = 0
    if data_index:
        last_index = data_index - 1
        skipped_line_count = block.line_numbers[last_index] + block.texts[last_index].count("\n")
    sample = {
        line_number: row
        for line_number, row in zip(block.line_numbers, block.rows, strict=True)
        if line_number > skipped_line_count and not is_blank_row(row)
    }
    width = len(header or next(iter(sample.values()), ()))
    if width > MAX_FIELDS:
        raise InputError(f"{width:,} columns are more than the limit of {MAX_FIELDS:,}")
    names = build_column_names(header, list(sample.values()))
    _match_column_case(names, options.known_fields, notes)
    sample = {line_number: row for line_number, row in sample.items() if len(row) >= len(names)}
    sample_columns = list(zip(*sample.values(), strict=False))[: len(names)] or [()] * len(names)
    return CsvLayout(
        dialect=dialect,
        header=None if header is None else tuple(header),
        skipped_line_count=skipped_line_count,
        width=max(width, len(names)),
        columns=infer_column_formats(
            names, sample_columns, list(sample), dialect.delimiter, options
        ),
        may_have_totals=is_typed_column(sample_columns[0][:-1][:MAX_DETECTION_LINES]),
        notes=tuple(notes),
    )


def can_infer_layout(lines: list[str], options: ReadOptions) -> bool:
    """Return whether a slow pipe has sent enough `lines`: at least two rows of equal width."""
    table_lines = [line for line in _skip_to_header(lines, options) if line.strip()]
    if options.header_line == 0 or len(table_lines) >= MAX_DETECTION_LINES:
        return bool(table_lines)
    dialect = _select_dialect(lines, options)
    rows = dialect.split_rows(1, table_lines, width=None, is_final=False).rows
    if len(rows) < 2 or not any(len(row) == len(rows[-1]) for row in rows[:-1]):
        return False
    return len(rows[-1]) > 1 or len(rows) > 3 or parse_number_token(rows[-1][0]) is not None


def _skip_to_header(lines: list[str], options: ReadOptions) -> list[str]:
    return lines[max(0, (options.header_line or 0) - 1) :]


def _select_dialect(lines: list[str], options: ReadOptions) -> Dialect:
    if options.delimiter:
        return Dialect(options.delimiter)
    lines = _skip_to_header(lines, options)
    dialect = detect_dialect(lines)
    header, *body = [line.strip() for line in lines[:MAX_DETECTION_LINES] if line.strip()] or [""]
    # One name above 1,5 and 2,25 is one column with decimal commas.
    if dialect.delimiter == "," and "," not in header and any("," in line for line in body):
        number_count = sum(parse_number_token(line) is not None for line in body)
        if number_count > 0.9 * len(body) and parse_number_token(body[0]):
            return _SINGLE_COLUMN_DIALECT
    # Spaces delimit numbers, as NumPy and MATLAB save them, or a regular table that has numbers.
    if body and dialect.delimiter not in body[-1] and not parse_number_token(body[-1]):
        tokens = list(map(parse_number_token, body[-1].split()))
        is_regular = all(len(line.split()) == len(tokens) > 2 for line in (header, *body))
        if all(tokens) or (is_regular and any(tokens) and not is_timestamp_text(body[-1])):
            return Dialect(" ")
    return dialect


def _locate_header(
    block: RowBlock, header_line: int | None, notes: list[str]
) -> tuple[list[str] | None, int]:
    """Return the header's cells, and the index of the first data row."""
    if header_line == 0:
        return None, 0
    if header_line is not None:
        if header_line not in block.line_numbers:
            raise InputError(f"`header_line` {header_line}: no row starts on that line")
        index = block.line_numbers.index(header_line)
        return block.rows[index], index + 1
    header_index, data_index = find_header(block.rows)
    if header_index is None:
        notes.append("found no header, so columns are numbered; see `header_line`")
    if skipped_lines := [
        str(block.line_numbers[index])
        for index in range(data_index)
        if index != header_index and not is_blank_row(block.rows[index])
    ]:
        line_list = ", ".join(skipped_lines)
        notes.append(f"skipped as titles or units: line {line_list}; see `header_line`")
    return None if header_index is None else block.rows[header_index], data_index


def _match_column_case(names: list[str], known_fields: frozenset[str], notes: list[str]) -> None:
    """Rename, in `names`, each column that is the only case-insensitive match of a known field."""
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if name not in known_fields:
            indices_by_name.setdefault(name.casefold(), []).append(index)
    for field_name in sorted(known_fields.difference(names)):
        if len(indices := indices_by_name.pop(field_name.casefold(), [])) == 1:
            notes.append(f"read the column {names[indices[0]]!r} as {field_name!r}")
            names[indices[0]] = field_name
