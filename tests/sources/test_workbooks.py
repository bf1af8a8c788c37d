import io
import zipfile
from datetime import date, datetime, timedelta

import openpyxl
import pytest

from streamiforest.sources import InputError

HEADER = ["time", "day", "id", "amount", "count", "ok", "took"]
ROWS = [
    [datetime(2024, 3, 5, 10, 20, 30), date(2024, 3, 5), "007", 1.234, 3, True, timedelta(0, 90)],
    [datetime(2024, 3, 6, 11, 0, 15), date(2024, 3, 6), "012", None, 4, False, timedelta(0, 30)],
]
EVENTS = [
    dict(zip(HEADER, row, strict=True))
    for row in (
        ["2024-03-05T10:20:30", "2024-03-05", "007", 1.234, 3, True, 90],
        ["2024-03-06T11:00:15", "2024-03-06", "012", None, 4, False, 30],
    )
]


def encode_workbook(**rows_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def test_cells_keep_their_types_and_dates_are_times(read):
    result = read(encode_workbook(data=[HEADER, *ROWS]))
    assert (result.events, result.positions, result.notes) == (EVENTS, [2, 3], [])


@pytest.mark.parametrize("margin", [[], [None, None]])
def test_titles_margins_and_totals_are_skipped(read, margin):
    rows = [[], ["Payments"], [], HEADER, *ROWS, ["Total", None, None, 1.234]]
    result = read(encode_workbook(data=[margin + row for row in rows]))
    assert (result.events, result.positions, result.rejections) == (EVENTS, [5, 6], [])


def test_the_largest_sheet_is_read_and_named(read):
    result = read(encode_workbook(empty=[], cover=[["Export"], [1]], data=[HEADER, *ROWS]))
    assert (result.events, result.notes) == (EVENTS, ["read only 'data', the largest of 3 sheets"])


def test_an_empty_workbook_has_no_events(read):
    assert read(encode_workbook(empty=[])).events == []


def test_a_zip_archive_is_refused_by_name(read):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("events.csv", "a,b\n1,2\n")
    with pytest.raises(InputError, match="zip archive"):
        read(buffer.getvalue())
