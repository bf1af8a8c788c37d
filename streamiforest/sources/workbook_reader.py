"""Reads a sheet of an Excel or OpenDocument workbook, with the layout rules of a CSV table."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import date, time, timedelta
from itertools import batched, chain, islice
from typing import IO, Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from streamiforest.sources.csv.dialect import Dialect, RowBlock
from streamiforest.sources.csv.header import is_blank_row
from streamiforest.sources.csv.layout import infer_row_layout
from streamiforest.sources.csv.reader import TableReader
from streamiforest.sources.source import InputError, ReadOptions, Source

_HEAD_ROWS = 10_000
_BATCH_ROWS = 1024
_MAX_EXACT_INTEGER = 2**53


def open_workbook(file: IO[bytes], options: ReadOptions) -> Source:
    """Open the largest visible sheet, since others often hold only a cover or notes."""
    try:
        workbook = CalamineWorkbook.from_filelike(file)
        names = [s.name for s in workbook.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width, default=None)
    except CalamineError as error:
        raise InputError(
            f"not a readable Excel or OpenDocument workbook ({error}); "
            "if it is a zip archive, extract it"
        ) from None
    rows = _format_rows(sheet) if sheet and sheet.height else iter(())
    head = list(islice(rows, _HEAD_ROWS))
    if sheet is None or all(is_blank_row(row) for _, row in head):
        return Source(iter(()))
    options = replace(options, decimal=".")
    layout = infer_row_layout(_build_block(head), Dialect("\t"), options)
    reader = TableReader(layout)
    if len(names) > 1:
        reader.notes.append(f"read only {sheet.name!r}, the largest of {len(names)} sheets")
    data_rows = islice(chain(head, rows), layout.skipped_line_count, None)
    blocks = map(_build_block, batched(data_rows, _BATCH_ROWS, strict=False))
    return Source(map(reader.parse_rows, blocks), "row", reader.names, reader.notes)


def _format_rows(sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's number and cells, from row 1."""
    return enumerate((list(map(_format_cell, row)) for row in sheet.iter_rows()), 1)


def _build_block(numbered_rows: Iterable[tuple[int, list[str]]]) -> RowBlock:
    block = RowBlock()
    for row_number, row in numbered_rows:
        block.append_row(row, row_number, "\t".join(row).replace("\n", " "))
    return block


def _format_cell(value: Any) -> str:
    """Format a cell as text that parses back to the same value."""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER:
        value = int(value)
    return str(value)
