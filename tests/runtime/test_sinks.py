"""The sinks' column-wise paths give the same bytes as their row-wise ones."""

import io
import math
from types import SimpleNamespace

import pyarrow as pa
import pytest

from streamiforest import Detector
from streamiforest.events.column_batch import ColumnBatch
from streamiforest.sinks.csv_writer import CsvSink
from streamiforest.sinks.json_lines import JsonLinesSink, encode_scored
from streamiforest.sinks.protocol import ScoredBatch
from streamiforest.sources import RecordBatch

VERDICTS = Detector().try_batch([{"x": 900 if n == 150 else n % 7} for n in range(200)])
EVENT_FACTORIES = {
    "nested": lambda n: {"a": n / 4, "geo": {"city": f'="{n}",', "at": {"x": n}}, "tags": [n]},
    "null_object": lambda n: {"a": None if n % 3 else n, "geo": None if n % 2 else {"x": n}},
    "same_dotted_name": lambda n: {"geo.x": n, "geo": {"x": -n}},
    "name_needs_escaping": lambda n: {'say "hi"': {"\n": n}},
    "plain_text": lambda n: {"id": f"Zürich-{n}", "empty": "", "note": None if n % 2 else "a"},
    "text_needs_escaping": lambda n: {"a": "\\" * (n == 70), "b": "-" * (n == 9), "c": f"\t{n}"},
}


def write_twice(create_sink, events):
    """The first batch sets a CSV header, so only the second can be written by column."""
    buffer = io.BytesIO()
    sink = create_sink(SimpleNamespace(write_bytes=buffer.write))
    for _ in range(2):
        sink.write_batch(ScoredBatch(RecordBatch(events, range(len(events))), VERDICTS))
    return buffer.getvalue()


@pytest.mark.parametrize("create_sink", [JsonLinesSink, lambda output: CsvSink(output, None)])
@pytest.mark.parametrize("shape", EVENT_FACTORIES)
def test_columns_and_records_are_written_alike(create_sink, shape):
    events = [EVENT_FACTORIES[shape](n) for n in range(len(VERDICTS))]
    output = write_twice(create_sink, events)
    assert write_twice(create_sink, ColumnBatch.from_arrow(pa.Table.from_pylist(events))) == output
    lines = output.splitlines()
    assert lines[-200:] == lines[-400:-200]
    assert b"x is 900" in lines[-50]


@pytest.mark.parametrize("shape", EVENT_FACTORIES)
def test_each_json_line_is_its_verdict_and_event(shape):
    events = [EVENT_FACTORIES[shape](n) | {"ratio": math.inf} for n in range(len(VERDICTS) + 5)]
    sliced_columns = ColumnBatch.from_arrow(pa.Table.from_pylist(events))[5:]
    lines = write_twice(JsonLinesSink, sliced_columns).splitlines()
    assert lines == 2 * list(map(encode_scored, VERDICTS, events[5:], strict=True))
