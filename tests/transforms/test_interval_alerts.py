"""What a detector makes of interval events: pages, silence on healthy streams, and reasons."""

import random
import re

import pytest

from streamiforest import Detector, IntervalAggregator
from tests.transforms.request_logs import (
    START_TIME,
    aggregate_events,
    create_aggregator,
    generate_requests,
    score_intervals,
)

INCIDENT_START = 3600
REASON_PATTERNS = {
    "error_rate": r"status 500 is (\d+)% of (\d+) events; expected (1|0\.[89])%",
    "silence": r"(no events|1 event) from service 'cart'; expected about (4[6-9]|5[0-4])",
    "client_flood": r"the most frequent client, '10.0.0.7', is (\d+)% of (\d+) events; expected 5%",
    "latency_creep": r"(mean|95th percentile of) latency_ms is [\d.]+ over \d+ events; expected .*",
}


def list_pages(results, start_seconds=0):
    return [
        (event, verdict)
        for event, verdict in results
        if verdict.severity > 0 and event["ts"] >= START_TIME + start_seconds
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("incident", REASON_PATTERNS)
def test_incident_pages_in_time_with_its_reason(incident, seed):
    deadline_seconds = 600 if incident == "latency_creep" else 30
    events = generate_requests(
        INCIDENT_START + deadline_seconds, seed, incident=incident, incident_start=INCIDENT_START
    )
    results = score_intervals(create_aggregator(by="service", entities="client"), list(events))
    pages = list_pages(results, INCIDENT_START)
    assert len(list_pages(results)) - len(pages) <= 1
    event, verdict = pages[0]
    reason = next(r for r in verdict.reasons if re.fullmatch(REASON_PATTERNS[incident], r.text))
    assert reason.value == event[reason.field]
    if incident == "latency_creep":
        # The mean and the 95th percentile of lognormal(4, 0.5).
        expected = 61.9 if reason.field.endswith("mean") else 124.3
        assert reason.typical == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.05, 0.5, 20])
def test_small_counts_do_not_page(rate):
    """Intervals hold about 0.1, 1 or 50 events, with rare values and a long tail."""
    rng = random.Random(0)
    events = list(generate_requests(9000 if rate < 20 else 4000, rate=rate))
    for event in events:
        event["status"] = rng.choices([200, 500, 404, 503], [1000, 10, 1, 0.1])[0]
        event["retry_count"] = int(rng.random() < 0.002)
    results = score_intervals(create_aggregator(by="service", entities="client"), events)
    assert len(list_pages(results)) <= 1
    assert sum(verdict.is_anomaly for _, verdict in results) < 0.025 * len(results)


def test_quiet_interval_is_not_blamed_for_its_shares_or_means():
    events = list(generate_requests(2000, rate=5))
    quiet_event = {"ts": START_TIME + 2005, "status": 500, "latency_ms": 250.0, "client": "a"}
    events += [quiet_event, {"ts": START_TIME + 2011}]
    results = score_intervals(create_aggregator(entities="client", ignore="service"), events)
    event, verdict = results[-2]
    assert (event["count"], event["status.shares"]) == (1, {"500": 1.0})
    assert verdict.reasons[0].field == "count"
    assert not any(reason.field.startswith("latency") for reason in verdict.reasons)


def test_end_of_input_is_not_a_drop_in_traffic():
    results = score_intervals(create_aggregator(by="service"), list(generate_requests(1501)))
    assert [event["count"] < 15 for event, _ in results[-4:]] == [True] * 4
    assert not any(verdict.is_anomaly for _, verdict in results[-4:])


def generate_messages(extra_messages):
    rng = random.Random(0)
    kinds = ["request {} served in time", "cache miss for key {}", "retrying upstream call {}"]
    messages = [rng.choices(kinds, [80, 18, 2])[0].format(index) for index in range(15_000)]
    messages[14_000 : 14_000 + len(extra_messages)] = extra_messages
    return [{"ts": START_TIME + i / 5, "message": text} for i, text in enumerate(messages)]


def test_message_of_a_new_kind_is_flagged():
    results = score_intervals(create_aggregator(), generate_messages(["disk 3 is now read-only"]))
    assert (
        results[280][1].reasons[0].text == "message is of a new kind: 'disk <*> is now read-only'"
    )


def test_surge_of_one_kind_of_message_is_flagged():
    messages = [f"retrying upstream call {index}" for index in range(20)]
    text = score_intervals(create_aggregator(), generate_messages(messages))[280][1].reasons[0].text
    assert re.fullmatch(r"message 'retrying upstream call <\*>' is 4\d% of 50 events; .* 2%", text)


def test_directions_apply_to_a_fields_statistics():
    events = list(generate_requests(2010, rate=5))
    for event in events:
        event["latency_ms"] *= 0.3 if event["ts"] >= START_TIME + 2000 else 1
    alerts = [
        score_intervals(create_aggregator(directions=directions), events)[-1][1].is_anomaly
        for directions in ({}, {"latency_ms": "high"})
    ]
    assert alerts == [True, False]


def insert_errors(events, periods):
    """Give a fifth of the events in each (start, stop) of `periods` the status 500."""
    rng = random.Random(0)
    for event in events:
        seconds = event["ts"] - START_TIME
        if any(start <= seconds < stop for start, stop in periods) and rng.random() < 0.2:
            event["status"] = 500
    return events


def list_paged_outcomes(aggregator, events):
    detector = Detector.from_settings(aggregator.detector_settings)
    detector.process_many(aggregate_events(aggregator, events))
    return [ended.outcome for ended in detector.pop_ended_incidents() if ended.peak_severity]


@pytest.mark.parametrize(
    ("periods", "outcomes"),
    [
        ([(3000, 3500)], ["recovered"]),
        ([(3000, 7000)], ["accepted"]),
        ([(3000, 4200), (5000, 5200)], ["accepted", "recovered"]),
    ],
)
def test_error_surge_is_one_page_with_the_right_outcome(periods, outcomes):
    events = insert_errors(list(generate_requests(7000, rate=10)), periods)
    assert list_paged_outcomes(create_aggregator(fields="status"), events) == outcomes


@pytest.mark.slow
def test_recurring_error_surge_pages_every_time_against_the_same_share():
    starts = range(3600, 30_000, 7200)
    periods = [(start, start + 60) for start in starts]
    events = insert_errors(list(generate_requests(25_400, rate=8)), periods)
    pages = list_pages(score_intervals(create_aggregator(entities="client"), events), 3600)
    assert {(event["ts"] - START_TIME) // 60 * 60 for event, _ in pages} == set(starts)
    assert all(verdict.reasons[0].typical < 0.015 for _, verdict in pages)


@pytest.mark.slow
def test_deploy_is_accepted_and_hides_no_error_surge():
    events = insert_errors(list(generate_requests(3500, rate=10)), [(3300, 3500)])
    for event in events:
        event["version"] = "a" if event["ts"] < START_TIME + 3000 else "b"
    results = score_intervals(create_aggregator(fields=["status", "version"]), events)
    fields = [verdict.reasons[0].field for _, verdict in list_pages(results, 3000)]
    assert fields == ["version.shifted_share", "status.shifted_share"]


@pytest.mark.slow
def test_silence_of_all_keys_is_one_page_and_keeps_its_expected_count():
    events = [e for e in generate_requests(3700) if not 2000 <= e["ts"] - START_TIME < 3500]
    results = score_intervals(create_aggregator(by="service", entities="client"), events)
    assert len([event for event, _ in list_pages(results, 2000) if not event["count"]]) == 1
    empty_events = [event for event, _ in results if not event["count"]]
    assert min(event["recent_mean_count"] for event in empty_events) > 45


@pytest.mark.slow
def test_lasting_change_in_all_keys_pages_once():
    events = list(generate_requests(5500))
    for event in events:
        event["latency_ms"] *= 1 + (event["ts"] >= START_TIME + 4000)
    results = score_intervals(create_aggregator(by="service", entities="client"), events)
    assert len(list_pages(results, 4000)) == 1


def test_burst_with_a_wrong_clock_does_not_make_the_following_events_late():
    times = [index / 5 for index in range(10_000)]
    times[2000:2040] = [seconds + 1800 for seconds in times[2000:2040]]
    aggregator = IntervalAggregator("10s", time="ts")
    events = aggregate_events(aggregator, [{"ts": START_TIME + seconds} for seconds in times])
    assert aggregator.late_event_count == 256
    assert sum(event["count"] for event in events) == 10_000 - 256
