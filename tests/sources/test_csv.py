import csv
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamiforest.events.limits import MAX_FIELDS
from streamiforest.sources.csv.columns import ColumnFormat, ColumnParser
from streamiforest.sources.source import InputError

CLEAN = (
    "time,city,id,amount,ok\n"
    "2024-01-01,Zürich,007,1234.5,true\n"
    "2024-01-02,São Paulo,012,-2.25,false\n"
    "2024-01-03,Orléans,345,,true\n"
)
EVENTS = [
    {"time": "2024-01-01", "city": "Zürich", "id": "007", "amount": 1234.5, "ok": True},
    {"time": "2024-01-02", "city": "São Paulo", "id": "012", "amount": -2.25, "ok": False},
    {"time": "2024-01-03", "city": "Orléans", "id": "345", "amount": None, "ok": True},
]
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")
VARIANTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": SEMICOLONS,
    "spaces after separators": CLEAN.replace(",", ", "),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("-2.25", '"-2,25"'),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1234", "1\u202f234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.50"'),
    "accountants": CLEAN.replace("1234.5", '"$1,234.50"').replace("-2.25", "($2.25)"),
    "units": CLEAN.replace("1234.5", "1234.5 kg").replace("-2.25", "\u22122.25 kg"),
    "not available": CLEAN.replace(",,", ",#N/A,"),
    "capital booleans": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "title": "Payments, January\n\n" + CLEAN,
    "padded title": "Payments,,,,\n,,,,\n" + CLEAN,
    "export details": "# Exported: 2024-02-01\n# Rows: 3\n" + CLEAN,
    "group names": "Who,,,What,\n" + CLEAN,
    "units row": f"{HEADER}\n,,,EUR,\n{BODY}",
    "row of no units": f"{HEADER}\n,,-,-,\n{BODY}",
    "sep line": "sep=;\n" + SEMICOLONS,
    "empty rows": f"\n{HEADER}\n\n{BODY}  \n,,,,\n,,,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "separators after data only": HEADER + "\n" + BODY.replace("\n", ",,,\n"),
    "ragged trailing junk": SEMICOLONS.replace("\n", ";;,,\n", 2),
    "totals": CLEAN + "Total,,,1232.25,\n",
    "header repeated": CLEAN + "\ufeff" + HEADER + "\n",
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_saved_variants_equal_the_clean_table(read, name):
    result = read(VARIANTS[name])
    assert result.events == EVENTS
    assert result.rejections == []


def test_skipped_lines_are_noted_and_keep_line_numbers(read):
    result = read("Payments\n\n" + CLEAN)
    assert result.positions == [4, 5, 6]
    assert "line 1" in result.notes[0]


def test_details_as_wide_as_the_table_are_not_its_header(read):
    result = read("Site,Oslo\nRows,2\n\ntime,value\n2024-01-01,1\n2024-01-02,2\n2024-01-03,3\n")
    assert result.columns == ["time", "value"]


@pytest.mark.parametrize(
    ("text", "columns", "count"),
    [
        ("1,5\n3,4\n", ["column_1", "column_2"], 2),
        ("1.5\n2.5\n", ["column_1"], 2),
        ("0,1\n3.5,4\n1.5,2\n", ["0", "1"], 2),
        ("name,2020,2021\na,5,9\nb,1,7\n", ["name", "2020", "2021"], 2),
        (",a,a\n0,1.5,2\n1,2.5,3\n", ["column_1", "a", "a_2"], 2),
        ('"a","b"\n"1",2,3\n"2",4,5\n', ["column_1", "a", "b"], 2),
        ("user,action\nann,login\nbob,logout\n", ["user", "action"], 2),
        ("Size, mm;Mass, kg\n1,5;2,5\n1,6;2,7\n", ["Size, mm", "Mass, kg"], 2),
        ("a,b\n", ["a", "b"], 0),
        ("  x   y\n 1.5  2.5\n-3.0  4e2 \n", ["x", "y"], 2),
        ("a,b,c,d\n1,2,,\n3,4,,\n", ["a", "b", "c", "d"], 2),
        ("a,b\nx,y\n1,2\n3,4\n5,6\n", ["a", "b"], 3),
    ],
)
def test_column_names(read, text, columns, count):
    result = read(text)
    assert (result.columns, len(result.events)) == (columns, count)


def test_options_override_inference(read):
    result = read("x y\n7 8\n1 2\n", delimiter=" ", header_line=2)
    assert result.events == [{"7": 1, "8": 2}]
    assert len(read("a,b\n1,2\n", header_line=0).events) == 2


def test_one_column_with_decimal_commas(read):
    assert read("level\n1,5\n2\n2,25\n").events == [{"level": 1.5}, {"level": 2}, {"level": 2.25}]


@pytest.mark.parametrize("text", ["a;b\n1.234;x\n987;y\n", 'a,b\n"1,234",x\n987,y\n'])
def test_ambiguous_decimal_mark_raises_and_names_the_parameter(read, text):
    with pytest.raises(InputError, match=r"line 2: '1.234' in column 'a'.*`decimal`"):
        read(text)
    values = {read(text, decimal=mark).events[0]["a"] for mark in ".,"}
    assert values == {1234, 1.234}


def test_another_cell_or_column_determines_the_decimal_mark(read):
    assert read("a;b\n1.234;2,5\n").events == [{"a": 1234, "b": 2.5}]
    assert read("a;b\n1.234;x\n0.250;y\n").events[0]["a"] == 1.234
    assert read("a,b\n1.234,x\n987,y\n").events[0]["a"] == 1.234


def test_a_mark_that_first_appears_late(read):
    result = read("a;b\n" + "1;2\n" * 40_000 + "1.234;2\n2;2,5\n")
    assert result.rejected == [40_002]
    assert "`decimal`" in result.rejections[0].cause
    assert result.events[-1] == {"a": 2, "b": 2.5}


def test_codes_stay_text(read):
    result = read(
        "long,hex,zip,version,list,country,x\n"
        '12345678901234567890123,12e3,90210,1.2.3,"1,2",NA,0.5\n'
        '12345678901234567890124,ab12,02134,1.10,"3,4",NO,1.5\n'
        '12345678901234567890125,cd34,10001,2.0.1,"5,6",SE,2.5\n'
        "12345678901234567890126,ef56,10002,2.0.2,7,DK,3.5\n",
    )
    assert result.events[0] == {
        **{"long": "12345678901234567890123", "hex": "12e3", "zip": "90210", "version": "1.2.3"},
        **{"list": "1,2", "country": "NA", "x": 0.5},
    }
    assert (result.events[1]["zip"], result.events[1]["version"]) == ("02134", "1.10")


@pytest.mark.parametrize("cell", ["192.168.100.200", "+4791234567"])
def test_addresses_and_phone_numbers_are_no_numbers(read, cell):
    assert read(f"a;b\n{cell};1,5\n").events == [{"a": cell, "b": 1.5}]


def test_a_column_can_be_kept_as_text(read):
    assert read("v,x\n1.10,2\n", text_columns={"v"}).events == [{"v": "1.10", "x": 2}]


def test_irregular_cells_in_a_number_column(read):
    cells = ["0042", "NaN", "-inf", "broken", "+3", "1e999", "98765432109876543210987"]
    result = read("a,b\n" + "1.5,1\n" * 30_000 + "".join(f"{cell},1\n" for cell in cells))
    assert [event["a"] for event in result.events[30_000:]] == [
        *("0042", None, -math.inf, "broken", 3, math.inf, 98765432109876543210987)
    ]


@pytest.mark.slow
@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([*"0115.,.,+-e $;", "234", "NA"]), max_size=7).map("".join),
    st.sampled_from([".", ",", None]),
    st.sampled_from(["", "$"]),
)
def test_a_cells_value_does_not_depend_on_its_neighbours(cell, mark, unit):
    def parse_beside(neighbour):
        return ColumnParser(ColumnFormat("a", "number", unit, mark)).parse_cells([cell, neighbour])[
            0
        ]

    assert parse_beside("1") == parse_beside("broken")


INVALID_ROWS = (
    'a,b\n1,x\n2,"two\nlines"\n3\n4,"open\n5,y\n6,y,z\n7,"say ""hi"""\n8,"never closed\n9,z\n'
)


def assert_only_invalid_rows_are_rejected(result):
    assert [event["a"] for event in result.events] == [1, 2, 5, 7, 9]
    assert [event["b"] for event in result.events] == ["x", "two\nlines", "y", 'say "hi"', "z"]
    assert result.positions == [2, 3, 7, 9, 11]
    assert [(r.position, r.text) for r in result.rejections] == [
        (5, "3"),
        (6, '4,"open'),
        (8, "6,y,z"),
        (10, '8,"never closed'),
    ]


def test_only_invalid_rows_are_rejected(read):
    assert_only_invalid_rows_are_rejected(read(INVALID_ROWS))


@pytest.mark.usefixtures("tiny_chunks")
def test_chunk_boundaries_change_nothing(read):
    assert_only_invalid_rows_are_rejected(read(INVALID_ROWS.replace("\n", "\r\n").encode("utf-16")))


def test_late_bytes_of_another_encoding_name_the_parameter(read):
    content = ("a,b\n" + "1,Oslo\n" * 30_000 + "2,Orléans\n3,Rome\n").encode("cp1252")
    result = read(content)
    assert (result.rejected, len(result.events)) == ([30_002], 30_001)
    assert "`encoding`" in result.rejections[0].cause
    assert read(content, encoding="cp1252").events[-2]["b"] == "Orléans"


def test_too_many_columns(read):
    with pytest.raises(InputError, match="more than the limit"):
        read((",".join(f"c{i}" for i in range(MAX_FIELDS + 1)) + "\n") * 2)


@pytest.mark.parametrize("others", ["/index", "", "_count", "10.0.0.1"])
def test_total_is_a_value_in_a_column_of_text(read, others):
    result = read("name,x\n" + f"{others},1\n" * 6 + "total,2\nsum,3\n")
    assert [event["name"] for event in result.events[6:]] == ["total", "sum"]


def test_a_first_event_with_a_word_for_its_number_is_no_row_of_units(read):
    result = read("user,ms\nann,timeout\nbob,2\ncy,4\ndi,6\n")
    assert (result.events[0], result.notes) == ({"user": "ann", "ms": "timeout"}, [])


def test_a_column_without_readings_can_have_a_unit(read):
    result = read("wind,rain\nm/s,mm\n1.5,NAN\n2.5,NAN\n3.5,NAN\n")
    assert [event["wind"] for event in result.events] == [1.5, 2.5, 3.5]


@pytest.mark.parametrize("distance", [2, 600])
@pytest.mark.parametrize("first_index", [0, 5, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("row_format", ["{n},{text},1.5", "{text};{n}", "user{n}\t{text}"])
def test_two_stray_quotes_do_not_swallow_the_rows_between(read, row_format, first_index, distance):
    texts = ["ok"] * (first_index + 700)
    texts[first_index], texts[first_index + distance] = '"oops', 'x"'
    header = row_format.format(n="n", text="text").replace("1.5", "x")
    result = read(
        "\n".join([header, *(row_format.format(n=n, text=t) for n, t in enumerate(texts))])
    )
    assert result.rejected == [first_index + 2]
    del texts[first_index]
    assert [event["text"] for event in result.events] == texts


def test_stray_quotes_in_a_single_number_column(read):
    result = read('x\n1\n"2\n3\n4"\n5\n')
    assert (result.rejected, [event["x"] for event in result.events]) == ([3], [1, 3, '4"', 5])


@pytest.mark.parametrize(
    "cell", ["a\nb,c", "Dear Ann,\nyes, we can\nno, not yet\nso, bye", "1\n2\n3"]
)
@pytest.mark.parametrize("key", ["7", "ann"])
def test_a_quoted_cell_may_have_newlines_and_delimiters(read, key, cell):
    result = read(f'key,text\n{key},x\n{key},"{cell}"\n{key},y\n')
    assert ([event["text"] for event in result.events], result.rejected) == (["x", cell, "y"], [])


def test_a_multi_line_cell_that_could_be_rows_is_noted(read):
    result = read('text\na\nb\nc\n"oops\nd\ne\nx"\nf\n')
    assert result.notes == ["read lines 5 to 8 as one row, because a quoted cell spans them"]


def test_a_long_cell_is_read_without_raising_the_process_limit(read):
    assert read(f'a,b\n1,"{"x" * 500_000}"\n').events == [{"a": 1, "b": "x" * 500_000}]
    assert csv.field_size_limit() == 128 * 1024


@pytest.mark.parametrize("row_count", [3, 12_000])
def test_units_are_converted_to_the_unit_of_the_column(read, row_count):
    result = read("n,took\n" + "1,40.1ms\n" * row_count + "2,31.5s\n3,250 us\n4,1m30s\n")
    assert [event["took"] for event in result.events[-4:]] == [40.1, 31_500, 0.25, 90_000]


@pytest.mark.parametrize(("usual", "other"), [("40", "31.5s"), ("$5", "€5"), ("40ms", "3 kg")])
def test_a_unit_that_cannot_be_converted_is_not_stripped(read, usual, other):
    assert read("n,x\n" + f"1,{usual}\n" * 12_000 + f"2,{other}\n").events[-1]["x"] == other


def test_one_late_cell_does_not_fix_the_decimal_mark(read):
    result = read("a,b\n" + "1,2\n" * 12_000 + '"1,5",2\n2.5,2\n1.234,2\n')
    assert [event["a"] for event in result.events[-3:]] == [1.5, 2.5, 1.234]


@pytest.mark.parametrize("labels", [["4G", "5G"], ["200 OK", "200 OK"]])
def test_few_labels_that_look_like_quantities_stay_text(read, labels):
    events = read("kind,n\n" + "".join(f"{label},1\n" for label in labels * 20)).events
    assert [event["kind"] for event in events] == labels * 20
