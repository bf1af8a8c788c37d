import json
import math

import pytest

from streamiforest.errors import EventError
from streamiforest.events.limits import MAX_DEPTH, MAX_EVENT_BYTES
from streamiforest.sources.json_lines import decode_event

EVENTS = [{"n": n, "text": 'é "},{" ]\\', "in": [{"a": 1}, {"b": [2]}]} for n in range(300)]
LINES = "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in EVENTS)
VARIANTS = {
    "lines": LINES,
    "crlf and empty lines": LINES.replace("\n", "\r\n \r\n"),
    "commas after lines": LINES.replace("\n", ",\n"),
    "byte-order mark": LINES.encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "array": json.dumps(EVENTS),
    "indented array": json.dumps(EVENTS, indent=2).encode("utf-16"),
    "array with a last comma": json.dumps(EVENTS)[:-1] + ",]",
    "joined arrays": json.dumps(EVENTS[:7]) + "\n" + json.dumps(EVENTS[7:]),
    "hanging indent": "\n".join(json.dumps(e, indent=2).replace("\n ", "", 1) for e in EVENTS),
    "indented objects": "\n".join(json.dumps(event, indent=2) for event in EVENTS),
}


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_every_layout_gives_the_same_events(read, request, name, is_chunked):
    if is_chunked:
        request.getfixturevalue("tiny_chunks")
    result = read(VARIANTS[name])
    assert result.events == EVENTS
    assert result.rejections == []


@pytest.mark.parametrize("layout", ["{}\n", "[{}]"])
def test_nan_infinity_and_long_integers(read, layout):
    (event,) = read(layout.format('{"a":NaN,"b":-Infinity,"id":123456789012345678901234}')).events
    assert math.isnan(event["a"])
    assert (event["b"], event["id"]) == (-math.inf, 123456789012345678901234)


CAUSES = {
    b'{"a": }': "not valid JSON",
    b"[1, 2]": "not a JSON object",
    b"42": "not a JSON object",
    b'{"a": "\xff"}': "UTF-8|`encoding`",
    b'{"a": "\\ud800"}': "surrogate",
    b'{"a": ' + b"9" * 5000 + b"}": "too many digits",
    b'{"a":' * 50_000 + b"1" + b"}" * 50_000: "deeper than",
    b'{"a": "' + b"x\\\\" * (MAX_EVENT_BYTES // 2) + b'"}': "larger than",
}


@pytest.mark.parametrize("record", CAUSES, ids=range(len(CAUSES)))
@pytest.mark.parametrize(("start", "between", "end"), [(b"", b"\n", b""), (b"[", b",", b"]")])
def test_only_the_invalid_record_is_rejected(read, record, start, between, end):
    result = read(start + between.join([b'{"n": 1}', record, b'{"n": 3}']) + end)
    assert (result.events, result.positions) == ([{"n": 1}, {"n": 3}], [1, 3])
    assert result.rejected == [2]
    assert any(cause in result.rejections[0].cause for cause in CAUSES[record].split("|"))


@pytest.mark.parametrize("record", CAUSES, ids=range(len(CAUSES)))
def test_decoding_one_event_names_the_cause(record):
    with pytest.raises(EventError, match=CAUSES[record]):
        decode_event(record)


def test_a_truncated_first_line_does_not_hide_the_format(read):
    result = read('1, "b": 2}\n{"a": 1}\n{"a": 2}\n')
    assert (result.rejected, len(result.events)) == ([1], 2)


@pytest.mark.parametrize("text", ['[{"a": 1}, {"a": 2', '[{"a": 1},'])
def test_a_truncated_array_keeps_its_whole_records(read, text):
    result = read(text)
    assert (result.events, result.rejected) == ([{"a": 1}], [2])


def test_events_wrapped_in_an_object_are_noted(read):
    assert "'.data[]'" in read(json.dumps({"count": 300, "data": EVENTS})).notes[0]
    assert read(LINES).notes == []


def build_nested_record(depth, opening, closing):
    return '{"a":' + opening * (depth - 2) + "{}" + closing * (depth - 2) + "}"


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"}":', "}"), ('["]]",', "]")])
@pytest.mark.parametrize("layout", ["{0}\n{1}\n{0}\n", "[{0},{1},{0},{0}]"])
def test_depth_limit_is_exact(read, opening, closing, layout):
    deepest = build_nested_record(MAX_DEPTH, opening, closing)
    too_deep = build_nested_record(MAX_DEPTH + 1, opening, closing)
    result = read(layout.format(deepest, too_deep))
    assert [(r.position, "deeper than" in r.cause) for r in result.rejections] == [(2, True)]
    assert result.events[:2] == [json.loads(deepest)] * 2 == [decode_event(deepest.encode())] * 2
    with pytest.raises(EventError, match="deeper than"):
        decode_event(too_deep.encode())


def test_brackets_in_strings_and_siblings_are_not_depth(read):
    event = {"text": "{[" * 100, "items": [{"a": [1]}] * 100}
    assert read(json.dumps(event)).events == [event] == [decode_event(json.dumps(event).encode())]


ORDERS = [
    {"id": n, "user": {"id": 7}, "items": [{"id": 1}, {"id": 2}, {"id": 3}], "note": "a, b"}
    for n in range(40)
]
LAYOUTS = {
    "one line": (None, "[", ",", "]"),
    "one record a line": (None, "[\n", ",\n", "\n]\n"),
    "indented array": (2, "[\n", ",\n", "\n]\n"),
    "indented objects": (2, "", "\n", "\n"),
}


def join_records(layout, corrupt_record, corrupt_indices):
    indent, start, separator, end = LAYOUTS[layout]
    records = [json.dumps(order, indent=indent) for order in ORDERS]
    for index in corrupt_indices:
        records[index] = corrupt_record(records[index])
    return start + separator.join(records) + end


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("corrupt_indices", [[0], [20], [39], [10, 11, 30]])
@pytest.mark.parametrize(
    "corrupt_record",
    [
        pytest.param(lambda text: text[:-1], id="no closing brace"),
        pytest.param(lambda text: text.replace("]", ""), id="no closing bracket"),
        pytest.param(lambda text: text.replace("[", ""), id="no opening bracket"),
        pytest.param(lambda text: text.replace("[", "[["), id="extra bracket"),
        pytest.param(lambda text: text.replace("}", "", 1), id="no inner closing brace"),
        pytest.param(lambda text: text.replace('b"', "b"), id="no closing quote"),
        pytest.param(lambda text: text.replace('"user', "user"), id="no opening quote"),
        pytest.param(lambda text: text.replace(",", "", 1), id="no comma"),
        pytest.param(lambda text: text[: text.index("items")], id="truncated"),
    ],
)
def test_reading_resumes_after_a_syntax_error(read, layout, corrupt_record, corrupt_indices):
    result = read(join_records(layout, corrupt_record, corrupt_indices), input_format="json")
    assert result.events == [order for order in ORDERS if order["id"] not in corrupt_indices]
    assert result.rejected == [index + 1 for index in corrupt_indices]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_recovery_does_not_depend_on_chunks(read, request, layout):
    text = join_records(layout, lambda text: text.replace("]", ""), [5, 6, 20])
    expected = read(text)
    request.getfixturevalue("tiny_chunks")
    assert read(text, input_format="json") == expected


def test_a_rejection_has_the_skipped_text_and_its_line_count(read):
    result = read('[\n{"a": 1},\n{\n"a": 2,\n"b": 3,\n{"c": 4}\n]')
    assert result.events == [{"a": 1}, {"c": 4}]
    (rejection,) = result.rejections
    assert rejection.text == '{\n"a": 2,\n"b": 3'
    assert rejection.cause.endswith("skipped 3 lines")


@pytest.mark.parametrize("corrupt", ['"a": 2, "b": {"c": 3}}', '{"a": [1, 2', '{"a": 2}}'])
def test_unbalanced_brackets_lose_no_later_record(read, corrupt):
    result = read(f'[{{"a": 1}}, {corrupt}, ' + ", ".join(['{"a": 5}'] * 3000) + "]")
    assert result.events[-3001:] in ([{"a": n}] + [{"a": 5}] * 3000 for n in (1, 2))
    assert len(result.rejections) == 1


def test_a_comment_before_an_array_loses_no_record(read):
    result = read('// export\n```json\n[{"a": 1}, {"a": 2}]\n```')
    assert (result.events, result.rejected) == ([{"a": 1}, {"a": 2}], [1, 2, 5])


def test_array_on_one_line_that_lacks_its_first_brace_loses_only_that_record(read):
    result = read(json.dumps([{"n": n} for n in range(50)]).replace("{", "", 1))
    assert result.events == [{"n": n} for n in range(1, 50)]
    assert result.rejections
