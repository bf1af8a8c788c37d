"""Parses a table of known layout into batches of events."""

import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from itertools import chain

from streamiforest.events.column_batch import Column, ColumnBatch
from streamiforest.sources.csv.columns import ColumnParser, InvalidCell
from streamiforest.sources.csv.dialect import RowBlock
from streamiforest.sources.csv.header import is_blank_row
from streamiforest.sources.csv.layout import CsvLayout, infer_csv_layout
from streamiforest.sources.source import ReadOptions, RecordBatch, RejectedRecord, Source
from streamiforest.sources.text_lines import LineBlock
lazy from streamiforest.sources.csv.arrow_parser import (
    ArrowSplitter,
    find_matching_rows,
    parse_arrow_cells,
)

_TOTALS_WORD = "(?:grand |sub)?(?:totals?|sum|summe|gesamt)"
_TOTALS = re.compile(rf"\s*{_TOTALS_WORD}:?\s*", re.IGNORECASE)
_PADDING = r"[\x00-\x20\x{85}\pZ,;:]*"  # In RE2 syntax.
# Arrow repays its import only in a long table, and its calls only in a long block.
_MIN_ARROW_LINE_NUMBER = 20_000
_MIN_ARROW_BLOCK_LINES = 256
_MAX_ROW_NOTES = 20


def open_csv(head: LineBlock, blocks: Iterator[LineBlock], options: ReadOptions) -> Source:
    """Infer a table's layout from `head`, and read `head` and then `blocks`."""
    if is_blank_row(head.lines):
        return Source(iter(()))
    reader = TableReader(infer_csv_layout(head.lines, options))
    batches = reader.read_lines(chain([head], blocks))
    return Source(batches, columns=reader.names, notes=reader.notes)


class TableReader:
    """Parses the lines or rows of a table, in order.

    Attributes
    ----------
    names : list of str
    notes : list of str
        The layout's notes, and then those about single rows.
    """

    def __init__(self, layout: CsvLayout) -> None:
        self.names = layout.names
        self.notes = list(layout.notes)
        self._layout = layout
        self._parsers = list(map(ColumnParser, layout.columns))
        self._row_note_count = 0
        self._arrow_splitter: ArrowSplitter | None = None
        delimiter, escape_character = layout.dialect.delimiter, layout.dialect.escape_character
        self._can_use_arrow = (
            delimiter.isascii()
            and delimiter != " "
            and not escape_character
            and find_spec("pyarrow") is not None
        )

    def read_lines(self, blocks: Iterable[LineBlock]) -> Iterator[RecordBatch]:
        """Yield a batch for each of `blocks`, which start at line 1."""
        dialect, width = self._layout.dialect, self._layout.width
        pending_lines: list[str] = []
        end = 1
        for first_line_number, lines, rejections in blocks:
            end = first_line_number + len(lines)
            skipped_count = max(0, self._layout.skipped_line_count + 1 - first_line_number)
            lines = pending_lines + lines[skipped_count:]
            if not pending_lines and (batch := self._parse_with_arrow(end - len(lines), lines)):
                batch.rejections += rejections
                yield batch
                continue
            block = dialect.split_rows(end - len(lines), lines, width, is_final=False)
            pending_lines = block.pending_lines
            block.rejections += rejections
            yield self.parse_rows(block)
        start = end - len(pending_lines)
        yield self.parse_rows(dialect.split_rows(start, pending_lines, width, is_final=True))

    def parse_rows(self, block: RowBlock) -> RecordBatch:
        """Parse rows from below the header. Each becomes an event, is skipped or is rejected."""
        for note in block.notes:
            self._add_row_note(note)
        cell_columns = self._transpose_regular_rows(block.rows)
        if cell_columns is None:
            block = self._filter_data_rows(block)
            cell_columns = list(zip(*block.rows, strict=False)) or [()] * len(self.names)
        columns = list(map(ColumnParser.parse_cells, self._parsers, cell_columns, strict=False))
        return self._build_batch(columns, block.line_numbers, block.texts, block.rejections)

    def _parse_with_arrow(self, first_line_number: int, lines: list[str]) -> RecordBatch | None:
        """Parse `lines` by column, or return None if any is not a regular data row."""
        is_long = (
            first_line_number >= _MIN_ARROW_LINE_NUMBER and len(lines) >= _MIN_ARROW_BLOCK_LINES
        )
        if not (self._can_use_arrow and is_long):
            return None
        self._arrow_splitter = self._arrow_splitter or ArrowSplitter(self._layout)
        cell_columns = self._arrow_splitter.split_columns(lines)
        if not cell_columns or any(c.null_count < len(c) for c in cell_columns[len(self.names) :]):
            return None
        # This matches the first cell of every skipped row, and few others.
        first_name = "".join(rf"\x{{{ord(c):x}}}" for c in (self._layout.header or [""])[0])
        pattern = f"(?i)^{_PADDING}(?:{_TOTALS_WORD}|{first_name})?{_PADDING}$"
        for index in find_matching_rows(cell_columns[0], pattern):
            if self._is_skipped(self._layout.dialect.split_line(lines[index])):
                return None
        columns = list(map(parse_arrow_cells, self._parsers, cell_columns, strict=False))
        line_numbers = range(first_line_number, first_line_number + len(lines))
        return self._build_batch(columns, line_numbers, lines, [])

    def _build_batch(
        self,
        columns: list[Column],
        line_numbers: Sequence[int],
        texts: list[str],
        rejections: list[RejectedRecord],
    ) -> RecordBatch:
        """Build a batch of the parsed `columns`, and reject each row with an `InvalidCell`."""
        batch = RecordBatch(ColumnBatch(self.names, columns), line_numbers, texts, None, rejections)
        causes = {
            index: value.cause
            for parser, column in zip(self._parsers, columns, strict=False)
            if parser.has_invalid_cells
            for index, value in enumerate(column)
            if isinstance(value, InvalidCell)
        }
        if not causes:
            return batch
        rejections += [
            RejectedRecord(line_numbers[i], cause, texts[i]) for i, cause in causes.items()
        ]
        return batch.select_rows([index for index in range(len(texts)) if index not in causes])

    def _transpose_regular_rows(self, rows: list[list[str]]) -> Sequence[Sequence[str]] | None:
        """Return the columns of `rows`, or None if any row must be skipped or rejected."""
        if set(map(len, rows)) != {self._layout.width}:
            return None
        columns = list(zip(*rows, strict=True))
        if not all(map(is_blank_row, columns[len(self.names) :])):
            return None
        first_cells = set(filter(self._may_start_skipped_row, set(columns[0])))
        if first_cells and any(self._is_skipped(row) for row in rows if row[0] in first_cells):
            return None
        return columns

    def _may_start_skipped_row(self, cell: str) -> bool:
        header = self._layout.header
        if header and cell == header[0]:
            return True
        return not cell[-1:].isdigit() and (is_blank_row([cell]) or self._is_totals_row([cell]))

    def _is_skipped(self, row: list[str]) -> bool:
        """Return whether `row` is blank, a row of totals, or the header of a concatenated file."""
        is_header = len(row) > 1 and tuple(row) == self._layout.header and not row[-1].isdigit()
        return is_header or is_blank_row(row) or self._is_totals_row(row)

    def _is_totals_row(self, row: list[str]) -> bool:
        return self._layout.may_have_totals and bool(row and _TOTALS.fullmatch(row[0]))

    def _filter_data_rows(self, block: RowBlock) -> RowBlock:
        data = RowBlock(rejections=block.rejections)
        column_count = len(self.names)
        for row, line_number, text in zip(block.rows, block.line_numbers, block.texts, strict=True):
            if self._is_skipped(row):
                if self._is_totals_row(row):
                    self._add_row_note(f"skipped as a row of totals: line {line_number}")
            elif len(row) < column_count or not is_blank_row(row[column_count:]):
                cause = f"expected {column_count:,} cells, but found {len(row):,}"
                data.rejections.append(RejectedRecord(line_number, cause, text))
            else:
                data.append_row(row, line_number, text)
        return data

    def _add_row_note(self, note: str) -> None:
        self._row_note_count += 1
        if self._row_note_count < _MAX_ROW_NOTES:
            self.notes.append(note)
        elif self._row_note_count == _MAX_ROW_NOTES:
            self.notes.append(f"{note}; later notes about single rows are omitted")
