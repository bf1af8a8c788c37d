"""Expands OpenTelemetry's OTLP/JSON export requests into log records, spans and data points."""

from collections.abc import Iterator
from typing import Any

from streamiforest.errors import EventError
from streamiforest.sources.metrics import format_series
from streamiforest.sources.source import Event

_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL")
_SEVERITIES_PER_LEVEL = 4
_SPAN_STATUSES = ("UNSET", "OK", "ERROR")
_METRIC_TYPES = ("gauge", "sum", "histogram", "exponentialHistogram", "summary")
_POINT_VALUES = {"asDouble": "value", "asInt": "value", "count": "count", "sum": "sum"}
_NANOSECONDS_PER_MILLISECOND = 1e6


def expand_otlp_request(request: Event) -> list[Event]:
    """Return the events of one request, in time order. Times are nanoseconds since the epoch."""
    if not request.keys() & {"resourceLogs", "resourceSpans", "resourceMetrics"}:
        raise EventError("not an OTLP request: no resourceLogs, resourceSpans or resourceMetrics")
    events = [
        *(_convert_log_record(*item) for item in _iterate_items(request, "Logs", "logRecords")),
        *(_convert_span(*item) for item in _iterate_items(request, "Spans", "spans")),
    ]
    for metric, resource in _iterate_items(request, "Metrics", "metrics"):
        events += _convert_metric(metric, resource)
    return sorted(events, key=lambda event: event["time"] or 0)


def _iterate_items(request: Event, signal: str, items_key: str) -> Iterator[tuple[Event, Event]]:
    """Yield each item of one signal, with the attributes of its resource."""
    for group in request.get(f"resource{signal}", ()):
        resource = _convert_attributes(group.get("resource", {}))
        for scope in group.get(f"scope{signal}") or group.get(
            f"instrumentationLibrary{signal}", ()
        ):
            for item in scope.get(items_key, ()):
                yield item, resource


def _convert_log_record(record: Event, resource: Event) -> Event:
    level = record.get("severityText")
    if not level and isinstance(number := record.get("severityNumber"), int) and number > 0:
        level = _LEVELS[(number - 1) // _SEVERITIES_PER_LEVEL]
    time = int(record.get("timeUnixNano", 0)) or int(record.get("observedTimeUnixNano", 0))
    return {
        "time": time or None,
        "level": level,
        "message": _convert_value(record.get("body", {})),
        **_convert_common_fields(record, resource),
    }


def _convert_span(span: Event, resource: Event) -> Event:
    start_time, end_time = int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])
    status = span.get("status", {}).get("code", 0)
    return {
        "time": end_time,  # Spans are exported in the order in which they end.
        "name": span.get("name"),
        "duration_ms": (end_time - start_time) / _NANOSECONDS_PER_MILLISECOND,
        "status": _SPAN_STATUSES[status] if isinstance(status, int) else status,
        **_convert_common_fields(span, resource),
    }


def _convert_common_fields(item: Event, resource: Event) -> Event:
    return {
        "service": resource.get("service.name"),
        "trace_id": item.get("traceId") or None,
        "attributes": _convert_attributes(item),
        "resource": {name: value for name, value in resource.items() if name != "service.name"},
    }


def _convert_metric(metric: Event, resource: Event) -> Iterator[Event]:
    for metric_type in _METRIC_TYPES:
        for point in metric.get(metric_type, {}).get("dataPoints", ()):
            yield {
                "time": int(point["timeUnixNano"]),
                "series": format_series(metric["name"], resource | _convert_attributes(point)),
                **{name: float(point[key]) for key, name in _POINT_VALUES.items() if key in point},
            }


def _convert_attributes(owner: Event, key: str = "attributes") -> Event:
    return {pair["key"]: _convert_value(pair.get("value", {})) for pair in owner.get(key, ())}


def _convert_value(any_value: Event) -> Any:
    """Unwrap an AnyValue, in which a 64-bit integer is a string."""
    match any_value:
        case {"intValue": value}:
            return int(value)
        case {"doubleValue": value}:
            return float(value)
        case {"arrayValue": array}:
            return list(map(_convert_value, array.get("values", ())))
        case {"kvlistValue": pairs}:
            return _convert_attributes(pairs, "values")
    return next(iter(any_value.values()), None)
