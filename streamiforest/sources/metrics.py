"""Parses metrics in InfluxDB's line protocol, Prometheus's text format and its query replies.

Each event has a `series` field that identifies its time series.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from operator import itemgetter
from typing import Any

lazy from prometheus_client.parser import text_string_to_metric_families

from streamiforest.errors import EventError
from streamiforest.sources.line_reader import LineFormat
from streamiforest.sources.logs.text_log import LEVEL_NAME
from streamiforest.sources.source import Event

_SAMPLE_LINES = 100
_MAX_CACHED_SERIES = 2**14
_MAX_SERIES_LENGTH = 4096

_NAME = r"(?:[^\\ ,=]|\\.)++"
_NUMBER = r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_INFLUX_FIELD = (
    rf"({_NAME})=(?:(-?\d{{1,20}})[iu]|({_NUMBER})|({_STRING})|((?i:t(?:rue)?|f(?:alse)?)))"
)
_INFLUX_FIELD_PATTERN = re.compile(_INFLUX_FIELD)
_INFLUX_LINE = re.compile(
    rf"\s*+(?P<series>{_NAME}(?:,{_NAME}={_NAME})*+) (?P<fields>(?:{_INFLUX_FIELD}(?:,|(?= |$)))++)"
    r"(?: (?P<time>-?\d{1,19}))?\s*"
)
_INFLUX_NAME = re.compile(_NAME)
_INFLUX_ESCAPE = re.compile(r'\\([\\ ,="])')
_PROMETHEUS_LINE = re.compile(
    rf'\s*((?:[a-zA-Z_:][\w:]*+|(?=\{{))(?: ?\{{(?:[^"}}]++|{_STRING})*+\}})?)\s++'
    rf"({_NUMBER}|[-+]?Inf|NaN)(?:\s++({_NUMBER}))?\s*(?:#.*)?"
)


def format_series(metric: str, labels: Mapping[str, Any]) -> str:
    """Return a series' name in Prometheus's notation, with sorted labels."""
    pairs = ",".join(f'{name}="{value}"' for name, value in sorted(labels.items()))
    return f"{metric}{{{pairs}}}" if pairs or not metric else metric


def parse_influx_line(line: str) -> Event | None:
    """Parse a point into `time`, `series`, `measurement`, its tags and its fields."""
    if not (match := _INFLUX_LINE.fullmatch(line)) or line.startswith("#"):
        return {} if line.startswith("#") else None
    if len(match["series"]) > _MAX_SERIES_LENGTH:
        return None
    event: Event = {"time": int(match["time"])} if match["time"] else {}
    event |= _parse_influx_series(match["series"])
    for name, integer, number, string, boolean in _INFLUX_FIELD_PATTERN.findall(match["fields"]):
        name = _unescape_text(name)
        name += "_field" * (name in event)
        if number or integer:
            event[name] = float(number) if number else int(integer)
        else:
            event[name] = boolean[0] in "tT" if boolean else _unescape_text(string[1:-1])
    return event


@lru_cache(maxsize=_MAX_CACHED_SERIES)
def _parse_influx_series(text: str) -> Event:
    measurement, *names = map(_unescape_text, _INFLUX_NAME.findall(text))
    tags = dict(zip(names[::2], names[1::2], strict=True))
    reserved = {"series": format_series(measurement, tags), "measurement": measurement}
    return reserved | {
        name + "_tag" * (name in reserved or name == "time"): value for name, value in tags.items()
    }


def _unescape_text(text: str) -> str:
    return _INFLUX_ESCAPE.sub(r"\1", text) if "\\" in text else text


def parse_prometheus_line(line: str) -> Event | None:
    """Parse a sample of the Prometheus or OpenMetrics text format."""
    if not (match := _PROMETHEUS_LINE.fullmatch(line)):
        return {} if line.lstrip().startswith("#") else None
    series, value, time = match.groups()
    if len(series) > _MAX_SERIES_LENGTH or not (series := _parse_prometheus_series(series)):
        return None
    event = {"series": series, "value": float(value)}
    return {"time": float(time)} | event if time else event


@lru_cache(maxsize=_MAX_CACHED_SERIES)
def _parse_prometheus_series(text: str) -> str | None:
    try:
        sample = next(iter(text_string_to_metric_families(f"{text} 0"))).samples[0]
    except ValueError, IndexError:
        return None
    return format_series(sample.name, sample.labels)


def expand_prometheus_reply(reply: Event) -> list[Event]:
    """Return the samples of a reply to a range or instant query, in time order."""
    if reply["status"] != "success":
        raise EventError(f"the Prometheus query failed: {reply.get('error')}")
    if (result_type := reply["data"]["resultType"]) not in ("matrix", "vector"):
        raise EventError(f"the reply's resultType is {result_type!r}; expected matrix or vector")
    events = []
    for result in reply["data"]["result"]:
        labels = dict(result["metric"])
        series = format_series(labels.pop("__name__", ""), labels)
        samples = result["values"] if result_type == "matrix" else [result["value"]]
        events += [{"time": time, "series": series, "value": float(v)} for time, v in samples]
    return sorted(events, key=itemgetter("time"))


def detect_metrics_format(lines: list[str], input_format: str | None) -> LineFormat | None:
    """Return the metrics format that `input_format` names or, if it is None, that `lines` have."""
    sample = list(islice(filter(str.strip, lines), _SAMPLE_LINES))
    data_lines = [line for line in sample if not line.startswith("#")]
    for name, description, parse_line in (
        ("influx", "InfluxDB line protocol", parse_influx_line),
        ("prometheus", "the Prometheus text format", parse_prometheus_line),
    ):
        events = [event for event in map(parse_line, data_lines) if event]
        # "INFO count=1" and "name 12" are valid in these formats, but are not evidence of them.
        if name == "influx":
            is_evident = not any(LEVEL_NAME.fullmatch(event["measurement"]) for event in events)
        else:
            is_evident = any(
                line.startswith(("# TYPE ", "# HELP ")) or '="' in line for line in sample
            )
        is_detected = is_evident and 2 * len(events) > len(data_lines)
        if data_lines and (name == input_format or (input_format is None and is_detected)):
            time_field = "time" if any("time" in event for event in events) else None
            return LineFormat(description, parse_line, None, time_field, "series")
    return None
