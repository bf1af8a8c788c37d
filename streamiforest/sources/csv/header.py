"""Finds a table's header among titles, export details and rows of units."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from streamiforest.events.missing_values import MISSING_VALUE_TOKENS
from streamiforest.events.quantities import parse_number_token
from streamiforest.events.timestamps import is_timestamp_text
from streamiforest.sources.csv.columns import NOT_FINITE
from streamiforest.sources.source import InputError

_MAX_SEARCHED_ROWS = 200
_MAX_SAMPLED_COLUMNS = 50
_MAX_SAMPLED_ROWS = 15

type Row = Sequence[str]


class HeaderLocation(NamedTuple):
    """The row index of the header, if there is one, and that of the first data row."""

    header_index: int | None
    data_index: int


def is_blank_row(cells: Row) -> bool:
    """Return whether `cells` are empty, or hold only the stray delimiters of a spreadsheet."""
    return not "".join(cells).strip(" \t\xa0,;\x1a")


def find_header(rows: Sequence[Row]) -> HeaderLocation:
    """Find the row with the most names above the first row of numbers and times."""
    row_indices = [i for i, row in enumerate(rows[:_MAX_SEARCHED_ROWS]) if not is_blank_row(row)]
    sample = [rows[i] for i in row_indices[len(row_indices) // 2 :]][-_MAX_SAMPLED_ROWS:]
    width = max(Counter(map(len, sample)).items(), key=lambda item: item[::-1])[0]
    sample = [row for row in sample if len(row) == width]
    while all(is_blank_row(row[width - 1 : width]) for row in sample):
        width -= 1  # Trailing delimiters do not make columns.
    typed_columns = [
        column
        for column in range(min(width, _MAX_SAMPLED_COLUMNS))
        if is_typed_column([row[column] for row in sample])
    ]

    def is_data_row(index: int) -> bool:
        if len(rows[index]) < width:
            return False
        cells = [rows[index][column] for column in typed_columns]
        present_cells = list(filter(_is_present, cells))
        if not present_cells or not all(map(_is_number_or_time, present_cells)):
            return False
        return index > row_indices[0] or not _are_numeric_names(cells)

    data_index = next(filter(is_data_row, row_indices), None)
    if data_index is None:  # All text, or no data yet: only a title differs from the header.
        wide_indices = (i for i in row_indices if 2 * sum(map(bool, rows[i])) > width)
        header_index = next(wide_indices, row_indices[0])
        return HeaderLocation(header_index, header_index + 1)
    candidates = [i for i in row_indices if i < data_index]
    name_counts = {i: _count_names(rows[i]) for i in candidates if not _is_title(rows[i], width)}
    if not name_counts:
        return HeaderLocation(None, data_index)
    # A blank row separates details such as "Site,Oslo" from the table, so rows below it win a tie.
    blank_index = max((i for i in range(candidates[-1]) if i not in candidates), default=-1)
    header_index = max(name_counts, key=lambda i: (name_counts[i], i > blank_index, -i))
    # Only the row directly under the header can be its units; later rows are data, valid or not.
    next_index = next(i for i in row_indices if i > header_index)
    has_units_row = (
        next_index < data_index
        and len(rows[next_index]) >= width
        and _is_units_row(rows[next_index], typed_columns, sample)
    )
    return HeaderLocation(header_index, (next_index if has_units_row else header_index) + 1)


def build_column_names(header: Row | None, rows: Sequence[Row]) -> list[str]:
    """Return a distinct name for each column. Trailing columns with no name or value get none."""
    modal_width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    header_names = [""] * modal_width if header is None else [name.strip() for name in header]
    while header_names and is_blank_row(header_names[-1:]):
        last_index = len(header_names) - 1
        if not all(is_blank_row(row[last_index : last_index + 1]) for row in rows):
            break
        header_names.pop()
    if not header_names:
        raise InputError("the header is empty; set `header_line` to its line number")
    # R omits the name of its column of row labels.
    if header and len(rows) > 1 and all(len(row) == len(header) + 1 and row[-1] for row in rows):
        if rows[0][0] != "1":
            raise InputError(
                f"the header has {len(header)} names, but the rows have {len(header) + 1} cells; "
                "check `delimiter` and `header_line`"
            )
        header_names.insert(0, "")
    names: dict[str, None] = {}
    duplicate_counts: Counter[str] = Counter()
    for column_number, header_name in enumerate(header_names, 1):
        name = stem = header_name or f"column_{column_number}"
        while name in names:
            duplicate_counts[stem] += 1
            name = f"{stem}_{duplicate_counts[stem] + 1}"
        names[name] = None
    return list(names)


def is_typed_column(cells: Row) -> bool:
    """Return whether most of the cells that are not missing hold a number or a time."""
    present_cells = list(filter(_is_present, cells))
    return 2 * sum(map(_is_number_or_time, present_cells)) > len(present_cells)


def _is_number_or_time(cell: str) -> bool:
    cell = cell.strip()
    return bool(parse_number_token(cell) or NOT_FINITE.fullmatch(cell) or is_timestamp_text(cell))


def _is_units_row(row: Row, typed_columns: Sequence[int], sample: Sequence[Row]) -> bool:
    """Return whether `row` has words above numbers or times, and none above text."""
    if set(row) <= {"", "-"}:
        return True
    columns = [i for i, cell in enumerate(row[:_MAX_SAMPLED_COLUMNS]) if _is_present(cell)]
    text_columns = [i for i in columns if i not in typed_columns and i < len(sample[0])]
    return (
        any(i in typed_columns for i in columns)
        and not any(_is_present(data_row[i]) for i in text_columns for data_row in sample)
        and not any(map(_is_number_or_time, row))
    )


def _is_present(cell: str) -> bool:
    return cell.strip().lower() not in MISSING_VALUE_TOKENS


def _count_names(row: Row) -> int:
    return sum(not _is_number_or_time(name) for name in set(filter(_is_present, row)))


def _is_title(row: Row, width: int) -> bool:
    """Return whether `row` has too few cells to name `width` columns."""
    return len(row) < width - 1 or (len(row) == 1 < width)


def _are_numeric_names(cells: Row) -> bool:
    """Return whether `cells` are consecutive years, or 0, 1, 2 as pandas names columns."""
    if len(cells) < 2 or not all(cell.isdecimal() and len(cell) <= 4 for cell in cells):
        return False
    first = int(cells[0])
    is_consecutive = list(map(int, cells)) == list(range(first, first + len(cells)))
    return is_consecutive and (first == 0 or 1900 <= first <= 2100)
