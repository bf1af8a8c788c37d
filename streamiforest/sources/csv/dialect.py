"""Detects a table's delimiter and escape character, and splits its lines into rows of cells."""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

lazy import clevercsv

from streamiforest.events.limits import MAX_EVENT_BYTES
from streamiforest.sources.source import RejectedRecord
from streamiforest.sources.text_lines import EXCERPT_LENGTH, TOO_LARGE

DELIMITERS = ",;\t|"
# Bounds the lookahead after a quote that is never closed.
MAX_ROW_LINES = 1000

_SAMPLE_LINES = 40
_SAMPLE_CHARACTERS = 20_000
_NUMBER_START = re.compile(r"\s*[-+.]?\d")
_UNCLOSED_QUOTE = "a quote is not closed where its cell ends"


def _load_csv_parser() -> Any:
    """Load a second instance of the C parser, whose `field_size_limit` is not the process's."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_EVENT_BYTES)
    return module


_csv = _load_csv_parser()


@dataclass
class RowBlock:
    """Consecutive rows of a table.

    Attributes
    ----------
    rows : list of list of str
    line_numbers : list of int
        The first line of each row.
    texts : list of str
        The source text of each row.
    rejections : list of RejectedRecord
    pending_lines : list of str
        The last lines of the input, if they end inside a quoted cell.
    notes : list of str
    """

    rows: list[list[str]] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    rejections: list[RejectedRecord] = field(default_factory=list)
    pending_lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def append_row(self, row: list[str], line_number: int, text: str) -> None:
        self.rows.append(row)
        self.line_numbers.append(line_number)
        self.texts.append(text)


@dataclass(frozen=True)
class Dialect:
    """How cells are separated and escaped."""

    delimiter: str
    escape_character: str | None = None

    def split_rows(
        self, first_line_number: int, lines: list[str], width: int | None, is_final: bool
    ) -> RowBlock:
        """Split `lines` into rows. A line with a stray quote is rejected on its own.

        Parameters
        ----------
        first_line_number : int
        lines : list of str
        width : int or None
            The number of cells that a row of several lines must have, if it is known.
        is_final : bool
            Whether the input ends here. If not, an incomplete row goes to `pending_lines`.
        """
        try:
            rows = list(self._create_reader(lines))
            if len(rows) == len(lines):
                line_numbers = range(first_line_number, first_line_number + len(lines))
                return RowBlock(rows, list(line_numbers), lines)
        except _csv.Error:
            pass
        block = RowBlock()
        start = 0
        while start < len(lines):
            line_number = first_line_number + start
            try:
                row, line_count = self._read_row(lines, start, width)
            except EOFError:
                if not is_final:
                    block.pending_lines = lines[start:]
                    break
                row, line_count = None, 1
            if row and line_count > 1:
                row_lines = lines[start : start + line_count]
                match_count = self._count_row_like_lines(row_lines, width)
                if match_count > 1 and 2 * match_count >= line_count:
                    row, line_count = None, 1
                elif match_count:
                    last_line_number = line_number + line_count - 1
                    block.notes.append(
                        f"read lines {line_number} to {last_line_number} as one row, "
                        "because a quoted cell spans them"
                    )
            text = "\n".join(lines[start : start + line_count])
            if row is None:
                block.rejections.append(RejectedRecord(line_number, _UNCLOSED_QUOTE, text))
            elif len(text) > MAX_EVENT_BYTES:
                excerpt = text[:EXCERPT_LENGTH]
                block.rejections.append(RejectedRecord(line_number, TOO_LARGE, excerpt))
            else:
                block.append_row(row, line_number, text)
            start += line_count
        return block

    def split_line(self, line: str) -> list[str]:
        """Split one line into cells, tolerating misplaced quotes."""
        cells: list[str] = next(self._create_reader([line], strict=False))
        return cells

    def _read_row(
        self, lines: list[str], start: int, width: int | None
    ) -> tuple[list[str] | None, int]:
        """Return one row and its line count. Raises EOFError if it may continue past `lines`."""

        def generate_lines() -> Iterator[str]:
            character_count = 0
            for index in range(start, start + MAX_ROW_LINES):
                if character_count > MAX_EVENT_BYTES:
                    return
                if index == len(lines):
                    raise EOFError
                character_count += len(lines[index])
                yield lines[index] + "\n"

        reader = self._create_reader(generate_lines())
        try:
            row = next(reader)
            if reader.line_num == 1 or width in (None, len(row)):
                return row, reader.line_num
        except _csv.Error:
            # Text after a closing quote is malformed, but not ambiguous.
            if reader.line_num == 1 and lines[start].count('"') % 2 == 0:
                return self.split_line(lines[start]), 1
        return None, 1

    def _count_row_like_lines(self, lines: list[str], width: int | None) -> int:
        """Count the lines of a multi-line row that would be rows if its quotes were stray.

        Such a line has the table's width. If the first line has numbers, it has one in the same
        column, and then the first line counts too. Text is not enough evidence in one column,
        or where a space follows the delimiter, as in prose.
        """
        before_quote, _, after_quote = lines[0].rpartition('"')
        first_row, *rows = map(self.split_line, [before_quote + after_quote, *lines[1:]])
        if width is None:
            width = Counter(map(len, rows)).most_common(1)[0][0] if len(rows) > 2 else 0
            width = width if width > 1 else len(first_row)
        number_indices = [
            i for i, cell in enumerate(first_row[:width]) if _NUMBER_START.match(cell)
        ]
        prose_separator = f"{self.delimiter} "
        if number_indices and len(first_row) == width:
            match_count = sum(
                len(row) == width and any(_NUMBER_START.match(row[i]) for i in number_indices)
                for row in rows
            )
            return match_count + bool(match_count)
        match_count = sum(
            len(row) == width and (prose_separator not in line or prose_separator in before_quote)
            for row, line in zip(rows, lines[1:], strict=True)
        )
        return match_count if width > 1 else min(match_count, 1)

    def _create_reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        return _csv.reader(
            lines,
            delimiter=self.delimiter,
            escapechar=self.escape_character,
            skipinitialspace=True,
            strict=strict,
        )


def detect_dialect(lines: Sequence[str]) -> Dialect:
    """Detect the dialect of a table from its first lines."""
    if lines and (declaration := re.fullmatch(r'"?sep=(.)"?\W*', lines[0])):
        return Dialect(declaration[1])
    sample = [line[:_SAMPLE_CHARACTERS] for line in islice(filter(None, lines), _SAMPLE_LINES)]
    while len(sample) > 2 and sum(map(len, sample)) > _SAMPLE_CHARACTERS:
        sample.pop()
    text = "\n".join(sample).replace("\0", "")
    candidates = [delimiter for delimiter in DELIMITERS if delimiter in text]
    # Decimal commas can be as regular as delimiters, so a semicolon or tab on every line wins.
    if '"' not in text:
        candidates = [d for d in ";\t" if all(d in line for line in sample)] or candidates
    default_dialect = Dialect(candidates[0] if candidates else ",")
    if len(candidates) < 2 and '\\"' not in text:
        return default_dialect
    try:
        detected = clevercsv.Sniffer().sniff(text, delimiters=candidates)
    except clevercsv.Error:
        return default_dialect
    if detected is None or detected.delimiter not in candidates:
        return default_dialect
    has_escapes = detected.escapechar == "\\" and '\\"' in text
    return Dialect(detected.delimiter, "\\" if has_escapes else None)
