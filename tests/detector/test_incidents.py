import random

import pytest

from streamiforest import Detector
from tests.detector.streams import (
    DAY,
    START_TIME,
    add_times,
    generate_fleet_events,
    generate_gaussian_events,
)


@pytest.mark.parametrize("settings", [{"by": "host"}, {"entities": ["host"]}])
def test_a_fault_is_one_incident_for_each_host(settings):
    events = generate_fleet_events(20_000, 10)
    for event in events[16_000:]:
        event["cpu"] += 500 * (event["host"] in ("h3", "h7"))
    verdicts = Detector(**settings).process_many(events)[16_000:]
    h3, h7 = verdicts[3::10][:30], verdicts[7::10][:30]
    assert len({v.incident for v in h3}) == len({v.incident for v in h7}) == 1
    assert None is not h3[0].incident != h7[0].incident
    assert h3[0].severity > 0
    assert sum(verdict.severity > 0 for verdict in verdicts[3::10]) <= 5


def test_an_incident_escalates_and_a_later_fault_is_another():
    detector = Detector()
    detector.process_many(generate_gaussian_events(5000))
    first, same, worse = detector.process_many(
        generate_gaussian_events(1, center=c)[0] for c in (4, 4, 400)
    )
    assert first.incident == same.incident == worse.incident
    assert worse.severity > first.severity > same.severity == 0
    detector.process_many([dict.fromkeys(generate_gaussian_events(1)[0], 0.1)] * 100)
    later = detector.process_one(generate_gaussian_events(1, center=4)[0])
    assert later.incident > first.incident
    assert later.severity > 0


def test_an_entitys_alerts_days_apart_are_separate_incidents():
    detector = Detector(entities="host", time="ts")
    detector.process_many(add_times(generate_fleet_events(3000, 10), 1))
    outliers = [{"host": "h1", "cpu": 900, "ts": START_TIME + DAY * day} for day in (1, 1.1, 5)]
    first, soon, later = detector.process_many(outliers)
    assert first.incident == soon.incident != later.incident


def count_pages(verdicts):
    return sum(verdict.severity > 0 for verdict in verdicts)


def generate_cpu_events(event_count, seed=0, host_count=1):
    """One event a minute for each host."""
    rng = random.Random(seed)
    return [
        {
            "ts": START_TIME + 60 * (index // host_count),
            "host": f"h{index % host_count}",
            "cpu": rng.gauss(30, 3),
            "latency": rng.gauss(100, 8),
        }
        for index in range(event_count)
    ]


@pytest.mark.parametrize(
    ("settings", "max_page_count"),
    [
        ({"ignore": "ts"}, 2),
        ({"time": "ts"}, 60_000 // 1440),
        ({"time": "ts", "incident_rate": "1/w"}, 6),
        ({"incident_rate": 0.002}, 120),
    ],
)
@pytest.mark.slow
def test_healthy_streams_page_at_most_at_the_incident_rate(settings, max_page_count):
    verdicts = Detector(**settings).process_many(generate_cpu_events(60_000))
    assert count_pages(verdicts) <= max_page_count
    assert all(verdict.incident for verdict in verdicts if verdict.is_anomaly)


def test_a_higher_incident_rate_pages_more_often():
    detector, events = Detector(), generate_gaussian_events(40_000, 2)
    default_count = count_pages(detector.process_many(events[:20_000]))
    detector.incident_rate = 0.5
    verdicts = detector.process_many(events[20_000:])
    assert default_count <= 1
    assert count_pages(verdicts) >= len({v.incident for v in verdicts if v.is_anomaly}) - 1 > 100


def test_mild_alerts_page_only_once_their_evidence_has_accumulated():
    detector = Detector()
    detector.process_many(generate_gaussian_events(10_000, 2))
    detector.process_many([{"x0": 0.01 * index, "x1": 0.0} for index in range(40)])
    verdicts = detector.process_many([{"x0": 3.4 + 0.001 * i, "x1": 0.0} for i in range(20)])
    assert all(verdict.is_anomaly for verdict in verdicts)
    assert (verdicts[0].severity, count_pages(verdicts)) == (0, 1)


def test_a_new_field_escalates_an_open_incident():
    events = generate_cpu_events(6040)
    for index, event in enumerate(events[6000:]):
        event["latency"] += 400
        event["cpu"] += 400 * (index >= 20)
    verdicts = Detector(time="ts").process_many(events)[6000:]
    pages = [verdict for verdict in verdicts if verdict.severity]
    assert [page.reasons[0].field for page in pages] == ["latency", "cpu"]
    assert len({verdict.incident for verdict in verdicts}) == 1


def test_an_outage_just_after_a_deploy_pages():
    events = [event | {"version": "a"} for event in generate_cpu_events(10_200)]
    for index, event in enumerate(events[10_000:]):
        event["version"] = "b"
        event["cpu"] += 65 * (index >= 100)
    verdicts = Detector().process_many(events)[10_100:10_103]
    assert [verdict.reasons[0].field for verdict in verdicts if verdict.severity] == ["cpu"]


@pytest.mark.parametrize("settings", [{"by": "host"}, {"entities": ["host"]}])
@pytest.mark.slow
def test_one_cause_across_many_hosts_is_one_page_that_ends_with_the_last_host(settings):
    events, detector = generate_cpu_events(34_000, host_count=20), Detector(time="ts", **settings)
    for index, event in enumerate(events[30_000:]):
        event["latency"] += 300 * (index < (1000 if event["host"] == "h9" else 200))
    detector.process_many(events[:30_000])
    detector.pop_ended_incidents()
    assert count_pages(detector.process_many(events[30_000:31_000])) == 1
    assert not any(incident.peak_severity for incident in detector.pop_ended_incidents())
    detector.process_many(events[31_000:])
    (paged,) = [incident for incident in detector.pop_ended_incidents() if incident.peak_severity]
    assert (paged.key, paged.outcome) == ({"host": "h0"}, "recovered")


def test_faults_on_two_hosts_hours_apart_are_two_pages():
    events = generate_cpu_events(9000, host_count=3)
    for index, event in enumerate(events[8000:]):
        event["cpu"] += 60 * (event["host"] == "h0" or (event["host"] == "h1" and index > 360))
    verdicts = Detector(time="ts", by="host").process_many(events)
    paged_hosts = [
        e["host"] for e, v in zip(events[8000:], verdicts[8000:], strict=True) if v.severity
    ]
    assert paged_hosts[:2] == ["h0", "h1"]


@pytest.mark.parametrize(("fault_length", "outcome"), [(20, "recovered"), (12_000, "accepted")])
def test_an_incident_ends_as_recovered_or_accepted(fault_length, outcome):
    events, detector = generate_cpu_events(17_000), Detector(time="ts")
    for event in events[5000 : 5000 + fault_length]:
        event["cpu"] += 60
    number = detector.process_many(events[:5010])[5000].incident
    (incident,) = [incident for incident in detector.open_incidents if incident.number == number]
    assert (incident.start_time, incident.alert_count) == (events[5000]["ts"], 10)
    detector = Detector.from_bytes(detector.to_bytes())
    detector.process_many(events[5010:])
    (ended,) = [
        incident for incident in detector.pop_ended_incidents() if incident.number == number
    ]
    assert (ended.outcome, ended.reasons[0][:4]) == (outcome, "cpu ")
    assert detector.pop_ended_incidents() == []


def test_the_incident_of_a_host_that_stops_sending_ends():
    events, detector = generate_cpu_events(9000, host_count=2), Detector(time="ts", by="host")
    detector.process_many(events[:3000])
    number = detector.process_one(events[3000] | {"cpu": 900}).incident
    detector.process_many(events[3001::2])
    assert number in [incident.number for incident in detector.pop_ended_incidents()]


def test_ends_do_not_depend_on_batch_boundaries():
    events = generate_cpu_events(6000, host_count=4)
    looped, batched = Detector(0.05, by="host"), Detector(0.05, by="host")
    assert list(map(looped.process_one, events)) == batched.process_many(events)
    assert looped.pop_ended_incidents() == batched.pop_ended_incidents() != []


def test_one_cause_in_two_fields_across_many_hosts_is_one_page():
    events = generate_cpu_events(6200, host_count=10)
    for event in events[6000:]:
        event["cpu"] += 60
        event["latency"] += 160
    assert count_pages(Detector(time="ts", by="host").process_many(events)[6000:]) == 1


def find_outcome(events, first_index):
    """Return the outcome of the first incident that pages from `first_index` on."""
    detector = Detector(time="ts")
    verdicts = detector.process_many(events)[first_index:]
    number = next(verdict.incident for verdict in verdicts if verdict.severity)
    return {ended.number: ended.outcome for ended in detector.pop_ended_incidents()}[number]


def test_a_spike_in_another_field_does_not_decide_the_outcome():
    events = [event | {"version": "a"} for event in generate_cpu_events(5200)]
    for event in events[5000:]:
        event["version"] = "b"
    events[5005]["cpu"] = 95
    assert find_outcome(events, 5000) == "accepted"


@pytest.mark.parametrize("increment", [0, 3000])
@pytest.mark.parametrize(("fault_length", "outcome"), [(20, "recovered"), (6000, "accepted")])
def test_the_outcome_of_a_counter_depends_on_its_increments(increment, fault_length, outcome):
    events, rng, total = generate_cpu_events(11_000), random.Random(1), 0
    for index, event in enumerate(events):
        total += increment if 5000 <= index < 5000 + fault_length else int(rng.gauss(600, 30))
        event["sent"] = total
    assert find_outcome(events, 5000) == outcome


def test_a_missed_nightly_job_ends_as_recovered():
    events = generate_cpu_events(7 * 1440)
    for index, event in enumerate(events[: 6 * 1440]):
        event["cpu"] += 60 * (120 <= index % 1440 < 150)
    assert find_outcome(events, 6 * 1440 + 120) == "recovered"
