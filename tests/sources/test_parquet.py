import io
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamiforest.events.timestamps import TimestampParser

ROW_COUNT = 3000


def encode_parquet(columns, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, **options)
    return buffer.getvalue()


def test_parquet_types(read):
    moment = datetime(2024, 3, 25, 18, 5, 9, tzinfo=UTC)
    columns = {
        "id": [2**62 + 1, None],
        "x": [0.5, 1.5],
        "ok": [True, False],
        "city": pa.array(["Oslo", None]).dictionary_encode(),
        "at": pa.array([moment, None], pa.timestamp("ns", "Europe/Oslo")),
        "took": [timedelta(seconds=1.5), None],
        "price": [Decimal("1.10"), None],
        "geo": [{"lat": 1.0}, None],
        "tags": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
        "__index_level_0__": [5, 9],
    }
    first, second = read(encode_parquet(columns)).events
    assert TimestampParser().parse_seconds(first.pop("at")) == moment.timestamp()
    assert first == {
        **{"id": 2**62 + 1, "x": 0.5, "ok": True, "city": "Oslo", "took": 1.5},
        **{"price": Decimal("1.10"), "geo": {"lat": 1.0}, "tags": {"k": 1}},
    }
    assert {name for name, value in second.items() if value is not None} == {"x", "ok"}


def test_utc_times_keep_their_zone_and_nanoseconds(read):
    times = pa.array([1, None], pa.timestamp("ns", "UTC"))
    events = read(encode_parquet({"at": times})).events
    assert events == [{"at": "1970-01-01 00:00:00.000000001Z"}, {"at": None}]


def nest_array(array, container):
    """Put each value of `array` in a container of its own."""
    offsets = list(range(len(array) + 1))
    match container:
        case "struct":
            return pa.StructArray.from_arrays([array], ["key"])
        case "list":
            return pa.ListArray.from_arrays(offsets, array)
        case "map":
            return pa.MapArray.from_arrays(offsets, pa.array(["key"] * len(array)), array)
    return array


@pytest.mark.parametrize("container", [None, "struct", "list", "map"])
@pytest.mark.parametrize(
    "data_type",
    [pa.timestamp("us"), pa.timestamp("ms", "Europe/Oslo"), pa.duration("s"), pa.date32()],
    ids=str,
)
def test_an_out_of_range_value_loses_no_other_row(read, data_type, container):
    ticks = list(range(ROW_COUNT))
    ticks[2500] = 2 ** (data_type.bit_width - 2)
    values = pa.array(ticks, pa.int32() if data_type.bit_width == 32 else pa.int64()).cast(
        data_type
    )
    result = read(encode_parquet({"n": range(ROW_COUNT), "x": nest_array(values, container)}))
    assert result.rejected in ([], [2501])
    assert [event["n"] + 1 for event in result.events] == result.positions
    assert len(result.events) + len(result.rejected) == ROW_COUNT


@pytest.mark.parametrize("container", ["struct", "list", "map"])
@pytest.mark.parametrize("data_type", [pa.timestamp("ns"), pa.duration("ns")], ids=str)
def test_nested_times_equal_top_level_times(read, data_type, container):
    values = pa.array([None, *range(1, ROW_COUNT)]).cast(data_type)
    events = read(encode_parquet({"top": values, "x": nest_array(values, container)})).events
    key = 0 if container == "list" else "key"
    assert len(events) == ROW_COUNT
    assert [event["x"][key] for event in events] == [event["top"] for event in events]


@pytest.mark.parametrize("container", [None, "struct", "list"])
def test_invalid_text_rejects_only_its_row(read, container):
    text = pa.array([b"ok", b"\xff", b"ok"]).view(pa.string())
    result = read(encode_parquet({"n": [1, 2, 3], "text": nest_array(text, container)}))
    assert ([event["n"] for event in result.events], result.rejected) == ([1, 3], [2])


def test_a_corrupt_row_group_is_counted_and_later_groups_are_read(read):
    content = bytearray(encode_parquet({"n": range(ROW_COUNT)}, row_group_size=1000))
    metadata = pq.read_metadata(io.BytesIO(content))
    offset = metadata.row_group(1).column(0).data_page_offset
    content[offset : offset + 20] = b"\xff" * 20
    result = read(bytes(content))
    assert [event["n"] for event in result.events] == [*range(1000), *range(2000, ROW_COUNT)]
    assert result.rejected == list(range(1001, 2001))
    assert "row group 1 is corrupt" in result.rejections[0].cause
