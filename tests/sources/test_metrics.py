import json
import math

import pytest


def test_influx_line_protocol(read):
    result = read(
        "# comment\n"
        "cpu,region=eu,host=a\\ b idle=97.5,cores=8i,up=t 1709634030000000000\n"
        'disk\\,1 note="a, \\"b\\" c=d",free=1e3,time=2u 1709634031000000000\n'
        "cpu,host=a idle=\n"
    )
    assert result.events == [
        {"time": 1709634030000000000, "series": 'cpu{host="a b",region="eu"}'}
        | {
            "measurement": "cpu",
            "region": "eu",
            "host": "a b",
            "idle": 97.5,
            "cores": 8,
            "up": True,
        },
        {"time": 1709634031000000000, "series": "disk,1", "measurement": "disk,1"}
        | {"note": 'a, "b" c=d', "free": 1000, "time_field": 2},
    ]
    assert (result.rejected, result.time_field, result.by_field) == ([4], "time", "series")


def test_prometheus_text(read):
    result = read(
        "# HELP requests_total Requests, in all.\n# TYPE requests_total counter\n"
        'requests_total{path="/a,}",code="200"} 1027 1709634030000\n'
        'latency_bucket{le="+Inf"} +Inf 1709634030000 # {trace_id="a"} 0.6\n'
        "load 0.5 1709634030000\nload high\n# EOF\n"
    )
    assert result.events == [
        {"time": 1709634030000, "series": 'requests_total{code="200",path="/a,}"}', "value": 1027},
        {"time": 1709634030000, "series": 'latency_bucket{le="+Inf"}', "value": math.inf},
        {"time": 1709634030000, "series": "load", "value": 0.5},
    ]
    assert (result.rejected, result.time_field, result.by_field) == ([6], "time", "series")


def test_a_scrape_without_timestamps_has_no_time_field(read):
    result = read("# TYPE load gauge\nload 0.5\n")
    assert (result.events, result.time_field) == ([{"series": "load", "value": 0.5}], None)


@pytest.mark.parametrize("indent", [None, 2])
def test_prometheus_range_reply_is_read_in_time_order(read, indent):
    results = [
        {"metric": {"__name__": "load", "host": host}, "values": [[10, "1.5"], [20, value]]}
        for host, value in (("a", "2"), ("b", "3"))
    ]
    reply = {"status": "success", "data": {"resultType": "matrix", "result": results}}
    result = read(json.dumps(reply, indent=indent))
    assert [tuple(event.values()) for event in result.events] == [
        (10, 'load{host="a"}', 1.5),
        (10, 'load{host="b"}', 1.5),
        (20, 'load{host="a"}', 2),
        (20, 'load{host="b"}', 3),
    ]
    assert (result.time_field, result.by_field, result.notes) == ("time", "series", [])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"status": "error", "errorType": "bad_data", "error": "no step"}, "failed: no step"),
        ({"status": "success", "data": {"resultType": "streams"}}, "'streams'"),
        ({"status": "success", "data": {"resultType": "matrix", "result": [3]}}, "malformed"),
    ],
)
def test_an_unusable_prometheus_reply_names_the_cause(read, reply, cause):
    result = read(json.dumps(reply))
    assert (result.events, result.rejected) == ([], [1])
    assert cause in result.rejections[0].cause


def test_an_event_that_mentions_an_error_type_is_not_a_prometheus_reply(read):
    event = {"status": "error", "errorType": "Timeout", "took": 5}
    assert read(f"{json.dumps(event)}\n" * 3).events == [event] * 3


def encode_otlp(signal, items_key, items, indent=None):
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "cart"}}]}
    group = {"resource": resource, f"scope{signal}": [{"scope": {}, items_key: items}]}
    return json.dumps({f"resource{signal}": [group]}, indent=indent) + "\n"


@pytest.mark.parametrize("indent", [None, 2])
def test_otlp_logs(read, indent):
    attributes = [
        {"key": "code", "value": {"intValue": "500"}},
        {"key": "tags", "value": {"arrayValue": {"values": [{"boolValue": True}]}}},
    ]
    records = [
        {"timeUnixNano": "20", "severityNumber": 17, "attributes": attributes, "traceId": "ab"},
        {"observedTimeUnixNano": "10", "severityText": "INFO", "body": {"stringValue": "ready"}},
    ]
    result = read(encode_otlp("Logs", "logRecords", records, indent) * 2)
    common = {"service": "cart", "trace_id": None, "attributes": {}, "resource": {}}
    assert result.events == 2 * [
        common | {"time": 10, "level": "INFO", "message": "ready"},
        common
        | {"time": 20, "level": "ERROR", "message": None, "trace_id": "ab"}
        | {"attributes": {"code": 500, "tags": [True]}},
    ]
    assert (result.positions, result.time_field, result.by_field) == ([1, 1, 2, 2], "time", None)


def test_otlp_spans(read):
    span = {"name": "GET", "startTimeUnixNano": "1000000", "endTimeUnixNano": "3500000"}
    (event,) = read(encode_otlp("Spans", "spans", [span | {"status": {"code": 2}}])).events
    assert (event["name"], event["duration_ms"], event["status"]) == ("GET", 2.5, "ERROR")


def test_otlp_metrics(read):
    metrics = [
        {"name": "load", "gauge": {"dataPoints": [{"timeUnixNano": "1", "asInt": "3"}]}},
        {
            "name": "took",
            "histogram": {"dataPoints": [{"timeUnixNano": 2, "count": "4", "sum": 9}]},
        },
    ]
    result = read(encode_otlp("Metrics", "metrics", metrics) + '{"other": 1}\n')
    assert result.events == [
        {"time": 1, "series": 'load{service.name="cart"}', "value": 3},
        {"time": 2, "series": 'took{service.name="cart"}', "count": 4, "sum": 9},
    ]
    assert (result.rejected, result.by_field) == ([2], "series")
