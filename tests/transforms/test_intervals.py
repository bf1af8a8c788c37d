"""The statistics, event time and state of `IntervalAggregator`."""

import json
import math
import random
import statistics
from collections import Counter, defaultdict
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from streamiforest import EventError, SettingsError
from streamiforest.transforms.intervals import IntervalAggregator
from tests.transforms.request_logs import (
    START_TIME,
    aggregate_events,
    create_aggregator,
    generate_requests,
)


def create_ticks(start_seconds, stop_seconds, per_second=2, **fields):
    steps = range(start_seconds * per_second, stop_seconds * per_second)
    return [{"ts": START_TIME + step / per_second, **fields} for step in steps]


def get_counts(interval_events):
    return [(event["ts"] - START_TIME, event["count"]) for event in interval_events]


def test_statistics_match_a_naive_recomputation():
    events = list(generate_requests(200))
    groups = defaultdict(list)
    for event in events:
        groups[event["ts"] // 10 * 10, event["service"]].append(event)
    interval_events = aggregate_events(create_aggregator(by="service", entities="client"), events)
    assert [(e["ts"], e["service"], e["count"]) for e in interval_events if e["count"]] == [
        (e["ts"], e["service"], len(groups[e["ts"], e["service"]])) for e in interval_events
    ]
    assert len(interval_events) == len(groups) == 80
    for event in interval_events[4:]:
        group = groups[event["ts"], event["service"]]
        latencies = sorted(request["latency_ms"] for request in group)
        clients = Counter(request["client"] for request in group)
        statuses = Counter(str(request["status"]) for request in group)
        assert event["latency_ms.mean"] == pytest.approx(statistics.mean(latencies))
        assert event["latency_ms.p95"] == latencies[math.ceil(0.95 * len(group)) - 1]
        assert event["client.distinct"] == len(clients)
        assert event["client.top_share"] == max(clients.values()) / len(group)
        assert event["status.shares"] == {k: n / len(group) for k, n in statuses.items()}


def test_large_interval_is_summarized_in_bounded_state():
    rng, aggregator = random.Random(0), create_aggregator(entities="user")
    events = [
        {"ts": START_TIME, "user": index if index % 5 else "bot", "size": rng.random()}
        for index in range(8192 * 6)
    ]
    aggregator.add_events(events[: 8192 * 2])
    early_size = len(aggregator.to_bytes())
    aggregator.add_events(events[8192 * 2 :])
    assert len(aggregator.to_bytes()) < 1.2 * early_size
    [event] = aggregator.close_intervals()
    assert event["user.distinct"] == pytest.approx(0.8 * len(events), rel=0.1)
    assert (event["user.top_value"], round(event["user.top_share"], 3)) == ("bot", 0.2)
    assert event["size.p95"] == pytest.approx(0.95, abs=0.01)


def test_nested_fields_several_keys_and_selection():
    events = [
        {"ts": t, "host": {"name": "a"}, "zone": t % 2, "http": {"ms": t % 7 + 0.5, "skip": t % 3}}
        for t in range(200)
    ]
    aggregator = create_aggregator(by=["host.name", "zone"], ignore="http.skip")
    last_event = aggregate_events(aggregator, events)[-1]
    assert aggregator.field_aggregations == {"http.ms": "number"}
    assert (last_event["host.name"], last_event["zone"], last_event["count"]) == ("a", 1, 5)


def test_free_text_is_counted_by_template():
    events = [{"ts": t / 5, "message": f"job {t} finished in {t % 9} ms"} for t in range(100)]
    assert aggregate_events(create_aggregator(), events)[-1]["message.shares"] == {
        "job <*> finished in <*> ms": 1.0
    }


def test_counter_gives_its_increase():
    events = [{"ts": t, "bytes_total": 1000 + 7 * t} for t in range(200)]
    assert aggregate_events(create_aggregator(), events)[-1]["bytes_total.increase"] == 70


def test_silent_key_gives_empty_intervals_and_then_expires():
    events = create_ticks(0, 20, service="cart") + create_ticks(0, 4000, 1, service="api")
    events.sort(key=lambda event: event["ts"])
    interval_events = aggregate_events(create_aggregator(by="service"), events)
    assert [e["count"] for e in interval_events if e["service"] == "cart"] == [20, 20] + [0] * 360


def test_keys_past_max_keys_share_one_key():
    events = [{"ts": 1, "host": f"host-{index}"} for index in range(50)]
    interval_events = aggregate_events(create_aggregator(by="host", max_keys=2), events)
    assert [(e["host"], e["count"]) for e in interval_events] == [
        ("host-0", 1),
        ("host-1", 1),
        ("(other)", 48),
    ]


def test_event_within_lateness_is_kept_and_one_past_it_is_counted():
    aggregator = create_aggregator()
    events = [*create_ticks(0, 204), {"ts": START_TIME + 195}, {"ts": START_TIME + 185}]
    counts = dict(get_counts(aggregate_events(aggregator, events)))
    assert (aggregator.lateness_seconds, aggregator.late_event_count) == (5, 1)
    assert (counts[180], counts[190]) == (20, 21)


def test_lateness_follows_habitual_disorder():
    rng = random.Random(0)
    events = [{"ts": event["ts"] - rng.uniform(0, 60)} for event in create_ticks(0, 2000)]
    adaptive, fixed = create_aggregator(), create_aggregator(lateness="5s")
    assert sum(event["count"] for event in aggregate_events(adaptive, events)) == len(events)
    kept_count = sum(event["count"] for event in aggregate_events(fixed, events))
    assert fixed.late_event_count == len(events) - kept_count > 1000


@pytest.mark.parametrize("position", [0, 1, 500, 1000])
@pytest.mark.parametrize("outlier_time", [0, START_TIME + 10**9])
def test_isolated_time_changes_no_interval(position, outlier_time):
    events, aggregator = create_ticks(0, 500), create_aggregator()
    expected = get_counts(aggregate_events(create_aggregator(), events))
    events.insert(position, {"ts": outlier_time})
    assert get_counts(aggregate_events(aggregator, events)) == expected
    assert aggregator.late_event_count + aggregator.future_event_count == 1


def test_slightly_future_time_makes_no_event_late():
    events, aggregator = create_ticks(0, 1000), create_aggregator()
    events.insert(600, {"ts": START_TIME + 900})
    counts = dict(get_counts(aggregate_events(aggregator, events)))
    assert (aggregator.late_event_count, counts[890], counts[900]) == (0, 20, 21)


def test_confirmed_jump_gives_a_bounded_number_of_empty_intervals():
    events = create_ticks(0, 20) + create_ticks(10**8, 10**8 + 20)
    counts = [event["count"] for event in aggregate_events(create_aggregator(), events)]
    assert counts == [20, 20, *[0] * 360, 20, 20]


def test_clock_recovers_from_a_run_of_future_times():
    events = create_ticks(0, 200) + create_ticks(10**8, 10**8 + 20) + create_ticks(200, 1000)
    aggregator = create_aggregator()
    assert get_counts(aggregate_events(aggregator, events))[-1] == (990, 20)
    assert aggregator.late_event_count == 256


def test_sparse_stream_loses_no_event():
    events = [{"ts": START_TIME + 600 * index} for index in range(40)]
    counts = get_counts(aggregate_events(create_aggregator(), events))
    assert counts == [(10 * index, int(index % 60 == 0)) for index in range(39 * 60 + 1)]


def test_idle_timeout_closes_intervals_and_replays():
    aggregator, replica = create_aggregator(), create_aggregator()
    assert aggregator.get_idle_watermark(1000) is None
    for each in (aggregator, replica):
        assert get_counts(each.add_events(create_ticks(0, 200)).events)[-1] == (180, 20)
    assert aggregator.get_idle_watermark(5) is None
    until = aggregator.get_idle_watermark(26)
    closed_events = aggregator.close_intervals(until)
    assert get_counts(closed_events) == [(190, 20), (200, 0), (210, 0)]
    assert aggregator.get_idle_watermark(26) is None
    assert replica.close_intervals(until) == closed_events


def test_idle_timeout_closes_the_first_few_events():
    aggregator = create_aggregator()
    aggregator.add_events(create_ticks(0, 2))
    assert get_counts(aggregator.close_intervals(aggregator.get_idle_watermark(20))) == [(0, 4)]


def test_results_do_not_depend_on_batches_or_snapshots():
    rng = random.Random(1)
    events = list(generate_requests(480))
    for event in events[::7]:
        event["ts"] += rng.choice([-20, -3, 40, 10**7])
        event["extra"] = rng.choice([{"a": [1, 2]}, Decimal("2.5"), math.nan, " x ", True, 10**30])
    settings = {"by": "service", "entities": "client"}
    expected = aggregate_events(create_aggregator(**settings), events)
    aggregator, actual, start = create_aggregator(**settings), [], 0
    while start < len(events):
        actual += aggregator.add_event(events[start])
        stop = start + rng.randrange(1, 900)
        actual += aggregator.add_events(events[start + 1 : stop]).events
        aggregator, start = IntervalAggregator.from_bytes(aggregator.to_bytes()), stop
    assert actual + aggregator.close_intervals() == expected


def test_closing_indices_name_the_event_that_passed_the_watermark():
    result = create_aggregator(lateness="2s").add_events(create_ticks(0, 30))
    assert result.closing_indices == [24, 44]


def test_iterator_may_reuse_one_dict():
    def generate_events():
        event = {}
        for index in range(100):
            event.update(ts=1, size=index % 10 + 0.5)
            yield event

    assert aggregate_events(create_aggregator(), generate_events())[0]["size.mean"] == 5


def test_extreme_numbers_give_finite_statistics():
    values = [math.inf, -math.inf, math.nan, 10**400, 1e308, "n/a"] + [1.5, 2.5] * 50
    [event] = aggregate_events(create_aggregator(), [{"ts": 1, "x": x} for x in values])
    assert math.isfinite(event["scored.x.mean"])


def test_bad_events_are_rejected_by_index():
    aggregator = create_aggregator()
    good_event = {"ts": datetime.fromtimestamp(START_TIME, UTC)}
    result = aggregator.add_events([good_event, [1], {"ts": "soon"}, {"tss": 1}, good_event])
    assert list(result.errors) == [1, 2, 3]
    assert "did you mean 'tss'" in str(result.errors[3])
    assert get_counts(aggregator.close_intervals()) == [(0, 2)]
    with pytest.raises(EventError, match="needs each event's time"):
        IntervalAggregator("10s").add_event({"x": 1})


def test_bad_settings_are_named():
    with pytest.raises(SettingsError, match="`interval` '10' is not valid"):
        IntervalAggregator("10", time="ts")
    with pytest.raises(SettingsError, match="cannot be 'count'"):
        create_aggregator(by="count")
    aggregator = create_aggregator(by="servce", entities="client")
    aggregate_events(aggregator, list(generate_requests(20)))
    with pytest.raises(SettingsError, match=r"`by` names the field 'servce'.*'service'"):
        aggregator.check_fields()


def test_quantities_and_embedded_json_are_aggregated():
    events = [
        {"ts": t / 10, "body": json.dumps({"took": f"{t % 10 + 1}00ms" if t % 10 < 9 else "1s"})}
        for t in range(300)
    ]
    assert aggregate_events(create_aggregator(), events)[-1]["body.took.mean"] == 550


@pytest.mark.parametrize("interval", ["100ms", "10s", "1h"])
def test_runs_give_the_same_result_as_the_general_path(monkeypatch, interval):
    rng = random.Random(2)
    events = [
        event | {"ts": round(event["ts"], 1) - rng.choice([0] * 20 + [0.1, 2, 9, 400])}
        for event in generate_requests(450 if interval == "10s" else 60)
    ]
    aggregators = [IntervalAggregator(interval, time="ts", by="service") for _ in range(2)]
    actual = aggregators[0].add_events(events)
    monkeypatch.setattr(IntervalAggregator, "_add_run", lambda self, batch, start: start)
    assert actual == aggregators[1].add_events(events)
    assert aggregators[0].to_bytes() == aggregators[1].to_bytes()
