import bz2
import gzip
import lzma
from compression import zstd

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamiforest.sources import InputError, ReadOptions, open_source
from tests.sources.reading import read_input

TABLE = ("a,b\n" + "".join(f"{n},{n * n}\n" for n in range(12_000))).encode()


@pytest.mark.parametrize("codec", [gzip, bz2, lzma, zstd])
def test_compression_is_found_by_content(read, codec):
    assert read(codec.compress(TABLE)).events == read(TABLE).events


def test_truncated_gzip_gives_its_whole_lines_and_says_so(read):
    compressed = gzip.compress(TABLE)
    result = read(compressed[: len(compressed) // 2])
    assert len(result.events) > 4000
    assert result.events == read(TABLE).events[: len(result.events)]
    assert ["truncated" in rejection.cause for rejection in result.rejections] == [True]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"PAR1\x15truncated", {}, "not a readable Parquet"),
        (b"<?xml version='1.0'?>\n<a/>", {}, "XML"),
        (b"a,b\n1,2\n", {"input_format": "yaml"}, "`input_format` 'yaml'"),
        (b"PK\x03\x04rest", {}, "Excel"),
        (b"a,b\n1,2\n", {"encoding": "klingon"}, "klingon"),
        (b"a,b\n1,2\n", {"encoding": "base64"}, "base64"),
        (b"a,b\n1,2\n", {"header_line": 9}, "`header_line`"),
    ],
    ids=range(7),
)
def test_unreadable_input_names_the_cause(read, content, options, cause):
    with pytest.raises(InputError, match=cause):
        read(content, **options)


@pytest.mark.parametrize("content", ["", "\n\n", "[]", "\ufeff"])
def test_empty_input(read, content):
    result = read(content)
    assert (result.events, result.rejections) == ([], [])


FRAGMENTS = [
    *(bytes([byte]) for byte in b'{}[]",:;\t\n\n\r\\ .-019ae$(\0\xff'),
    *(b'{"a":1}', b"a,b\n", b"1,2\n", b"1.234", b"NaN", b"null", b"Total", b"sep=;", b"\\ud800"),
    *("é²٣".encode(), b"\xff\xfe", b"\xef\xbb\xbf", b"\x1f\x8b", b"PAR1", b"2024-01-01"),
    *(b"2024-01-01 10:00:00 ", b"Jan  5 10:00:00 ", b"INFO ", b"a=1 ", b"<13>1 ", b"# TYPE "),
]


@pytest.mark.slow
@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=30).map(b"".join),
    st.sampled_from([None, None, "csv", "jsonl", "json", "log", "influx", "prometheus"]),
)
def test_any_bytes_give_events_rejections_or_a_clear_error(tmp_path_factory, content, input_format):
    try:
        result = read_input(tmp_path_factory.getbasetemp(), content, input_format=input_format)
    except InputError:
        return
    assert all(isinstance(event, dict) for event in result.events)
    assert result.positions == sorted(set(result.positions) - set(result.rejected))


@pytest.mark.slow
@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.sampled_from([f for f in FRAGMENTS if f != b"\r"]), max_size=12).map(b"".join),
    st.sampled_from([(b"", b'{"n": %d}\n'), (b"n,text\n", b"%d,ok\n"), (b"", b"n=%d text=ok\n")]),
)
def test_any_bytes_between_valid_lines_lose_none_of_them(tmp_path_factory, noise, layout):
    header, line_format = layout
    lines = [line_format % n for n in range(1000, 1200)]
    content = b"".join([header, *lines[:100], noise, b"\n", *lines[100:]])
    result = read_input(tmp_path_factory.getbasetemp(), content, encoding="utf-8")
    numbers = [str(event.get("n")) for event in result.events]
    assert numbers[:100] + numbers[-100:] == list(map(str, range(1000, 1200)))


def test_progress_is_complete_after_the_source_is_closed(tmp_path):
    path = tmp_path / "header.csv"
    path.write_text("a,b\n")
    with open_source(str(path), ReadOptions()) as source:
        assert not any(batch.events for batch in source.batches)
    assert source.get_progress() == 1.0
