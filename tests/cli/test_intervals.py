"""`--interval` on files and pipes."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest

from streamiforest import Detector, IntervalAggregator
from streamiforest.runtime.checkpoint import load_processor
from tests.cli.conftest import (
    EPOCH_START,
    TIMEOUT_SECONDS,
    encode_json_lines,
    generate_requests,
    read_output_line,
    write_events,
)

REQUESTS = generate_requests(2000)
FLAGS = ("--time", "ts", "--interval", "10s", "--by", "service")


def test_every_event_is_counted_in_its_interval(run_cli):
    result = run_cli("score", write_events("in.jsonl", REQUESTS), *FLAGS)
    counts = {
        (e["ts"], e["service"]): e["count"] for e in (r["event"] for r in result.parse_rows())
    }
    expected = dict.fromkeys(counts, 0)
    for request in REQUESTS:
        expected[request["ts"] // 10 * 10, request["service"]] += 1
    assert (result.status, counts) == (0, expected)
    assert "10,000 events in 400 intervals" in result.err
    assert "scored." not in result.out + result.err


@pytest.mark.slow
def test_open_intervals_are_saved_with_the_state(run_cli):
    expected = run_cli("score", write_events("all.jsonl", REQUESTS), *FLAGS, "--state", "a").out
    first = run_cli("score", write_events("1.jsonl", REQUESTS[:7001]), *FLAGS, "--state", "b").out
    second = run_cli("score", write_events("2.jsonl", REQUESTS[7001:]), "--state", "b").out
    assert first + second == expected
    assert second.count("\n") > 100
    conflict = run_cli("score", "1.jsonl", "--state", "b", "--interval", "1m")
    assert 'saved with --interval "10s", not "1m"' in conflict.err


@pytest.mark.slow
def test_state_that_python_saves_again_keeps_its_intervals_and_position(run_cli):
    for name in ("a", "b"):
        run_cli("score", write_events("in.jsonl", REQUESTS[:7001]), *FLAGS, "--state", name)
    detector = Detector.load("b")
    detector.alert_rate = 0.2
    detector.save("b")
    assert load_processor("b").settings.alert_rate == 0.2
    path = write_events("in.jsonl", REQUESTS)
    expected = run_cli("score", path, "--state=a", "--resume", "--alert-rate=0.2").out
    assert run_cli("score", path, "--state=b", "--resume").out == expected
    assert 100 < expected.count("\n") < 130


def generate_slow_period():
    return [
        request | {"latency": 900.0} if 1500 <= request["ts"] - EPOCH_START < 1530 else request
        for request in REQUESTS
    ]


@pytest.mark.slow
def test_no_output_names_the_scored_fields(run_cli):
    flags = ("--incidents", "--format=table", "--ended-incidents=ends", "--report=r.html")
    result = run_cli("score", write_events("in.jsonl", generate_slow_period()), *FLAGS, *flags)
    ends, page = Path("ends").read_text(), Path("r.html").read_text()
    incident = max(map(json.loads, ends.splitlines()), key=lambda end: end["peak_severity"])
    assert {"latency.mean", "latency.p95"} & set(incident["fields"])
    assert re.search(r"latency is 900 over \d+ events; expected (99|100)", incident["reasons"][0])
    assert re.search(
        r" ts=\d+ service=\w+ count=\d+ latency.mean=900.0 latency.p95=900.0\n", result.out
    )
    assert "<figcaption><b>latency.mean" in page
    assert not re.search(r"scored\.(latency|count|is_active)", ends + page + result.out)


def test_incidents_of_a_plain_detector_are_in_terms_of_the_raw_events():
    aggregator = IntervalAggregator("10s", time="ts")
    events = aggregator.add_events(generate_slow_period()).events
    detector = Detector.from_settings(aggregator.detector_settings)
    verdict = aggregator.explain_verdict(events[150], detector.process_many(events[:151])[-1])
    incident = Detector.from_bytes(detector.to_bytes()).open_incidents[-1]
    assert incident.reasons == tuple(reason.text for reason in verdict.reasons)
    assert incident.fields[: len(verdict.reasons)] == tuple(r.field for r in verdict.reasons)
    assert incident.fields[0].startswith("latency.")


def test_late_events_are_counted(run_cli):
    result = run_cli("score", write_events("in.jsonl", REQUESTS + REQUESTS[:3]), *FLAGS)
    assert "dropped 3 events that arrived after the interval had closed" in result.err


@pytest.mark.slow
def test_evaluate_labels_an_interval_by_its_events(run_cli):
    events = [
        request | {"latency": 900.0, "bad": True} if 9000 <= index < 9040 else request | {"bad": 0}
        for index, request in enumerate(REQUESTS)
    ]
    result = run_cli("evaluate", write_events("in.jsonl", events), *FLAGS, "--label=bad", "--json")
    summary = json.loads(result.out)
    assert summary["anomalies"] == len({(e["ts"] // 10, e["service"]) for e in events if e["bad"]})
    assert summary["roc_auc"] > 0.9


@pytest.mark.slow
def test_idle_timeout_closes_intervals_on_a_silent_pipe_and_after_a_restart(start_cli):
    events = [{"ts": EPOCH_START + index / 100} for index in range(300)]
    start_times = []
    for data in (encode_json_lines(events), b""):
        process = start_cli("score", "--time=ts", "--interval=200ms", "--state=s", bufsize=0)
        process.stdin.write(data)
        rows = [json.loads(read_output_line(process))]
        while rows[-1]["event"]["count"]:
            rows.append(json.loads(read_output_line(process)))
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
        rows += map(json.loads, process.stdout)
        assert sum(row["event"]["count"] for row in rows) == data.count(b"\n")
        start_times += [round((row["event"]["ts"] - EPOCH_START) * 5) for row in rows]
    assert start_times == list(range(len(start_times)))


@pytest.mark.slow
def test_slow_start_of_a_batch_producer_closes_no_interval(start_cli, run_cli):
    events = [{"ts": EPOCH_START + index / 100} for index in range(600)]
    flags = ("--time=ts", "--interval=200ms")
    expected = run_cli("score", write_events("all.jsonl", events), *flags, "--state=a").out
    first = run_cli("score", write_events("in.jsonl", events[:300]), *flags, "--state=b").out
    os.mkfifo("pipe")
    process = start_cli("score", "pipe", "--state=b")
    with open("pipe", "wb") as pipe:  # It blocks until the run has started to wait for input.
        time.sleep(1)
        pipe.write(encode_json_lines(events[300:]))
    second, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (first + second.decode()).startswith(expected)
    assert b"dropp" not in errors
