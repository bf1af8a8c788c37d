"""The Arrow parser must give exactly the events and rejections of the row parser."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamiforest.sources import ReadOptions
from streamiforest.sources.csv import reader
from streamiforest.sources.csv.layout import infer_csv_layout
from streamiforest.sources.text_lines import LineBlock

HEADER = ["n", "x", "text", "ok", "took"]
ROW = ["12", "-1.5", "São Paulo", "true", "4ms"]
IRREGULAR_CELLS = [
    *("", " ", "0", "-0", "007", "-007", "+3", "3-", "1e3", "0x1f", "9" * 25, "NA", "inf", " 4"),
    *(".5", "5.", ".", "-.5e+3", "1.5e999", "1.234", "1.2.3", "00.5", "1e5.", "+1.5", "0.1e-400"),
    *('"1,5"', '"1,234"', '""', '"a""b"', ' "a"', '"a" ', '"a"b"', 'a"', '"a', "\xa0a\x1c", "\0"),
    *("TRUE", "False", "1", "Total", " sum: ", "n", "2s", ";", ",", "\t", "\ufeff"),
]


def parse_blocks(blocks, delimiter, can_use_arrow):
    head = [delimiter.join(HEADER), *[delimiter.join(ROW)] * 3]
    head = [line.replace(".", ",") for line in head] if delimiter == ";" else head
    table_reader = reader.TableReader(infer_csv_layout(head, ReadOptions()))
    line_blocks, line_number = [], 1
    for lines in [head, *blocks]:
        line_blocks.append(LineBlock(line_number, lines, []))
        line_number += len(lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_MIN_ARROW_LINE_NUMBER", 0 if can_use_arrow else 10**9)
        patch.setattr(reader, "_MIN_ARROW_BLOCK_LINES", 1)
        return list(table_reader.read_lines(line_blocks))


def assert_parsers_agree(rows, delimiter):
    lines = [delimiter.join(row) for row in rows]
    lines = [line.replace("1.5", "1,5") for line in lines] if delimiter == ";" else lines
    actual, expected = (
        [
            (repr(list(batch.events)), list(batch.positions), batch.texts, batch.rejections)
            for batch in parse_blocks([lines[:3], lines[3:]], delimiter, can_use_arrow)
        ]
        for can_use_arrow in (True, False)
    )
    assert actual == expected


@pytest.mark.parametrize("delimiter", ",;")
def test_regular_rows_are_parsed_by_arrow(delimiter):
    columns = parse_blocks([], delimiter, can_use_arrow=True)[0].events.columns
    assert [str(column.type) for column in columns[:4]] == ["int64", "double", "string", "bool"]
    assert columns[4] == [4, 4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("column", range(len(ROW)))
def test_parsers_agree_on_each_irregular_cell(column, delimiter):
    for cell in IRREGULAR_CELLS:
        assert_parsers_agree([ROW, [*ROW[:column], cell, *ROW[column + 1 :]], ROW, ROW], delimiter)


@pytest.mark.slow
@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(
        st.sampled_from([ROW, HEADER, [""], [""] * 5, ROW[:4], [*ROW, ""]])
        | st.tuples(*(st.just(cell) | st.sampled_from(IRREGULAR_CELLS) for cell in ROW)),
        max_size=6,
    ),
    st.sampled_from(",;\t"),
)
def test_parsers_agree_on_any_rows(rows, delimiter):
    assert_parsers_agree(rows, delimiter)
