"""Changes that are accepted, and rare faults that are not missed."""

import numpy as np
import pytest

from streamiforest import Detector
from tests.detector.streams import DAY, START_TIME, compute_alert_rate


def generate_labelled_events(versions, seed=0):
    values = np.random.default_rng(seed).normal(30, 3, len(versions)).tolist()
    return [{"version": v, "cpu": cpu} for v, cpu in zip(versions, values, strict=True)]


def test_new_version_is_accepted_and_hides_no_outage():
    detector = Detector()
    detector.process_many(generate_labelled_events("a" * 10_000))
    verdicts = detector.process_many(generate_labelled_events("b" * 100, seed=1))
    assert verdicts[0].is_anomaly
    assert compute_alert_rate(verdicts[60:]) <= 0.1
    outage = detector.process_one({"version": "b", "cpu": 95})
    assert outage.severity > 0
    assert outage.reasons[0].field == "cpu"
    for versions in ("b" * 2000, "a" * 2000):  # the second is a rollback
        verdicts = detector.process_many(generate_labelled_events(versions, seed=2))
        assert compute_alert_rate(verdicts) <= 0.025


def test_new_version_of_one_service_among_several_is_accepted():
    verdicts = Detector().process_many(generate_labelled_events("abc" * 3000 + "abd" * 600))
    assert verdicts[9002].is_anomaly
    assert compute_alert_rate(verdicts[9300:]) <= 0.025


def test_new_value_that_replaces_nothing_stays_anomalous():
    verdicts = Detector().process_many(generate_labelled_events("a" * 9000 + "aaax" * 300))
    assert compute_alert_rate(verdicts[9003::4]) >= 0.95


def test_renamed_field_is_accepted():
    rows = np.random.default_rng(0).normal(size=(12_000, 2)).tolist()
    events = [{"x": x, "old" if i < 9000 else "new": y} for i, (x, y) in enumerate(rows)]
    verdicts = Detector().process_many(events)
    assert verdicts[9000].reasons[0].text.startswith("old is missing")
    assert compute_alert_rate(verdicts[9300:]) <= 0.03


@pytest.mark.parametrize("seed", range(5))
def test_counter_that_stops_pages(seed):
    totals = np.random.default_rng(seed).normal(600, 30, 5000).astype(int).cumsum().tolist()
    verdicts = Detector().process_many({"sent": total} for total in totals + totals[-1:] * 100)
    assert any(verdict.severity for verdict in verdicts[5000:])


@pytest.mark.parametrize("constant", [0.0, 50.0])
def test_number_that_becomes_constant_is_one_incident_and_then_accepted(constant):
    values = np.r_[np.random.default_rng(0).normal(50, 5, 5000), np.full(30_000, constant)]
    verdicts = Detector(series=True).process_many(values[:, None])[5000:]
    assert compute_alert_rate(verdicts[20:120]) >= 0.9
    assert "has stayed at" in verdicts[50].reasons[0].text
    assert len({verdict.incident for verdict in verdicts if verdict.is_anomaly}) == 1
    assert compute_alert_rate(verdicts[200:]) == 0


@pytest.mark.parametrize("spread", [0, 2])
def test_outlier_in_a_field_of_one_event_in_500_is_flagged(spread):
    rng = np.random.default_rng(0)
    events = [{"x": x} for x in rng.normal(size=30_000).tolist()]
    for event in events[250::500]:
        event["rare"] = rng.normal(20, spread)
    for event in events[15_250::2500]:
        event["rare"] = 1e9
    verdicts = Detector().process_many(events)
    assert [verdict.reasons[0].field for verdict in verdicts[15_250::2500]] == ["rare"] * 6
    assert sum(verdict.is_anomaly for verdict in verdicts[250::500]) <= 6 + 3


@pytest.mark.parametrize("step_seconds", [60, 300])
@pytest.mark.parametrize("height", [10, 40])
def test_missing_peak_of_half_an_hour_is_flagged(step_seconds, height):
    seconds = np.arange(0, 11 * DAY, step_seconds)
    is_peak = abs(seconds % DAY - 14.25 * 3600 + 1) < 900
    is_missing = is_peak & (seconds > 10 * DAY)
    values = np.random.default_rng(0).normal(20, 1, len(seconds)) + height * (is_peak & ~is_missing)
    pairs = zip((START_TIME + seconds).tolist(), values.tolist(), strict=True)
    verdicts = Detector(time="ts").process_many({"ts": ts, "load": load} for ts, load in pairs)
    missing = [verdicts[index] for index in np.flatnonzero(is_missing)]
    assert compute_alert_rate(missing) >= 0.6
    assert missing[len(missing) // 2].reasons[0].typical == pytest.approx(20 + height, abs=2)


def test_huge_constant_does_not_make_different_events_recur():
    events = [{"kind": "ab"[index % 2], "count": 2**60 + 1} for index in range(600)]
    assert Detector().process_many([*events, events[0] | {"kind": "new"}])[-1].is_anomaly


@pytest.mark.parametrize("series", [False, True])
@pytest.mark.parametrize(("direction", "sign"), [("high", 1), ("low", -1)])
def test_only_the_stated_direction_is_anomalous(series, direction, sign):
    values = np.random.default_rng(0).normal(100, 3, (4000, 1))
    values[2000:2020] -= 40 * sign
    values[3500] += 40 * sign
    events = [{"ms": value} for value in values[:, 0].tolist()]
    verdicts = Detector(series=series, directions={"ms": direction}).process_many(events)
    assert not any(verdict.is_anomaly for verdict in verdicts[2000:2020])
    assert compute_alert_rate(verdicts[2020:2400]) <= 0.03
    assert verdicts[3500].is_anomaly


def test_series_that_starts_after_a_long_constant_is_accepted_within_two_blocks():
    values = np.r_[np.zeros(10_000), np.random.default_rng(0).normal(30_000, 3000, 6000)]
    verdicts = Detector(series=True).process_many(values[:, None])
    assert compute_alert_rate(verdicts[10_000:10_500]) >= 0.95
    assert compute_alert_rate(verdicts[12_000:]) <= 0.02


@pytest.mark.parametrize("seed", range(3))
def test_counter_with_dispersed_increments_pages_when_it_stops(seed):
    rng = np.random.default_rng(seed)
    increments = np.r_[rng.exponential(600, 5000), np.zeros(30)]
    pairs = zip(increments.astype(int).cumsum().tolist(), rng.normal(size=5030), strict=True)
    verdicts = Detector().process_many({"sent": total, "x": x} for total, x in pairs)
    (page,) = [verdict for verdict in verdicts[5000:] if verdict.severity]
    assert page.reasons[0].text.startswith("sent rose by 0")


def test_counter_that_is_usually_idle_is_not_stalled():
    totals = 1000 + (np.random.default_rng(0).random(20_000) < 0.03).cumsum()
    detector = Detector(roles={"errors": "counter"})
    verdicts = detector.process_many({"errors": total} for total in totals.tolist())
    assert compute_alert_rate(verdicts[2000:]) <= 0.02


@pytest.mark.parametrize("dropped_field", ["cpu", "version"])
@pytest.mark.parametrize("start", [1200, 9000])
def test_dropped_field_is_one_incident_and_then_accepted(dropped_field, start):
    events = generate_labelled_events("ab" * (start // 2 + 3000))
    for index, x in enumerate(np.random.default_rng(1).normal(size=len(events)).tolist()):
        events[index]["x"] = x
        if index >= start:
            del events[index][dropped_field]
    detector = Detector()
    verdicts = detector.process_many(events)[start:]
    assert compute_alert_rate(verdicts[:500]) == 1
    assert sum(verdict.severity > 0 for verdict in verdicts[:500]) == 1
    assert compute_alert_rate(verdicts[500:1300]) <= 0.04
    assert compute_alert_rate(verdicts[500:]) <= 0.02
    (paged,) = [incident for incident in detector.pop_ended_incidents() if incident.peak_severity]
    assert (paged.number, paged.outcome) == (verdicts[0].incident, "accepted")


def test_events_that_lack_a_field_among_normal_ones_stay_flagged():
    events = generate_labelled_events("a" * 11_000)
    for event in events[9000::2]:
        del event["cpu"]
    assert compute_alert_rate(Detector().process_many(events)[9000::2]) == 1


@pytest.mark.parametrize("start", [3750, 8750])
def test_outlier_among_the_first_values_of_a_sparse_field_is_flagged(start):
    events = [{"x": x} for x in np.random.default_rng(0).normal(size=12_000).tolist()]
    for event in events[250::500]:
        event["rare"] = 20
    for event in events[start::1000]:
        event["rare"] = 1e9
    assert compute_alert_rate(Detector().process_many(events)[start::1000]) == 1


@pytest.mark.slow
def test_alerts_continue_when_a_long_stable_series_becomes_independent():
    rows = np.random.default_rng(0).normal(size=(70_000, 2))
    correlations = np.interp(np.arange(len(rows)), [20_000, 90_000], [0.7, 0])
    for index, correlation in enumerate(correlations[1:], 1):
        rows[index, 1] = np.dot(
            (correlation, np.sqrt(1 - correlation**2)), rows[index - 1 :][:2, 1]
        )
    is_anomaly = Detector().try_batch(rows).results["is_anomaly"]
    block_rates = is_anomaly[40_000:].reshape(-1, 2000).mean(axis=1)
    # Without correcting the score history for the dropped features, 4,000 events had no alert.
    assert 0 < block_rates.min() <= block_rates.max() <= 0.03
