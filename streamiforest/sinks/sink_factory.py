"""Builds the sink that a set of output options describes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from streamiforest.errors import SettingsError
from streamiforest.sinks.csv_writer import CsvSink
from streamiforest.sinks.filters import FilterSink, TopScoresSink
from streamiforest.sinks.json_lines import JsonLinesSink
from streamiforest.sinks.output_file import OutputFile
from streamiforest.sinks.protocol import ScoredBatch, Sink
from streamiforest.sinks.terminal import TableSink

_UNWRITABLE_EXTENSIONS = (".parquet", ".xlsx", ".xls", ".tsv", ".html")


@dataclass(frozen=True)
class WriteOptions:
    """Where verdicts go, in what form, and which of them."""

    path: str | None = None
    """None for standard output."""
    format: str | None = None
    """"jsonl", "csv" or "table". With None the path's extension or a terminal decides."""
    only_anomalies: bool = False
    only_incidents: bool = False
    top: int | None = None


@contextmanager
def open_sink(
    options: WriteOptions, columns: Sequence[str] | None, position_unit: str, has_intervals: bool
) -> Iterator[Sink]:
    """Open the sink. `columns` and `position_unit` are those of the `Source`."""
    extension = os.path.splitext((options.path or "").lower().removesuffix(".gz"))[1]
    if extension in _UNWRITABLE_EXTENSIONS and not options.format:
        raise SettingsError(f"cannot write {extension} files; name the output .jsonl or .csv")
    with OutputFile(options.path) as output:
        output_format = options.format or ("table" if output.is_terminal else extension[1:])
        sink: Sink
        if output_format == "table":
            sink = TableSink(output, position_unit, has_intervals)
        elif output_format == "csv":
            sink = CsvSink(output, None if has_intervals else columns)
        else:
            sink = JsonLinesSink(output)
        if options.top:
            sink = TopScoresSink(sink, options.top)
        if options.only_incidents:
            sink = FilterSink(sink, ScoredBatch.find_page_indices)
        elif options.only_anomalies:
            sink = FilterSink(sink, ScoredBatch.find_alert_indices)
        yield sink
