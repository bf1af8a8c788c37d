import numpy as np
import pytest

from streamiforest import Detector
from tests.detector.streams import (
    compute_alert_rate,
    convert_to_events,
    generate_gaussian_events,
    generate_payments,
    get_scores,
)

WINDOW = 8192


@pytest.mark.parametrize(
    "draw_sample",
    [
        lambda rng, n: rng.normal(size=(n, 6)),
        lambda rng, n: rng.lognormal(0, 1.5, (n, 3)),
        lambda rng, n: rng.random((n, 1)),
        lambda rng, n: rng.poisson(4, (n, 5)),
    ],
)
@pytest.mark.slow
def test_clean_streams_alert_at_the_requested_rate(draw_sample):
    events = convert_to_events(draw_sample(np.random.default_rng(0), 60_000))
    assert 0.007 < compute_alert_rate(Detector().process_many(events)) < 0.013
    assert 0.0005 < compute_alert_rate(Detector(alert_rate=0.001).process_many(events)) < 0.0015


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"window": 1000},
        {"time": "ts", "window": "2d"},
        {"time": "ts", "entities": ["card"]},
        {"by": "shop"},
        {"series": True, "fields": ["geo.km"]},
        {"scoring": "classic"},
    ],
)
@pytest.mark.slow
def test_raw_events_alert_at_the_requested_rate(settings):
    assert (
        0.007
        < compute_alert_rate(Detector(**settings).process_many(generate_payments(30_000)))
        < 0.013
    )


def test_p_values_are_uniform_and_decide_the_alerts():
    verdicts = Detector(alert_rate=0.05).process_many(generate_gaussian_events(20_000))[4000:]
    p_values = np.array([verdict.p_value for verdict in verdicts])
    for level in (0.05, 0.2, 0.5, 0.8):
        assert (p_values <= level).mean() == pytest.approx(level, rel=0.15)
    assert all(verdict.is_anomaly == (verdict.p_value <= 0.05) for verdict in verdicts)


def test_the_reported_threshold_is_where_alerts_begin():
    detector = Detector(alert_rate=0.1)
    assert detector.alert_threshold is None
    detector.process_many(generate_gaussian_events(3000))
    for event in generate_gaussian_events(500, seed=1):
        threshold, verdict = detector.alert_threshold, detector.process_one(event)
        assert verdict.is_anomaly == (verdict.score >= threshold)


def test_a_fixed_threshold_replaces_the_rate():
    events = generate_gaussian_events(3000)
    threshold = float(np.quantile(get_scores(Detector().process_many(events)), 0.9))
    verdicts = Detector(threshold=threshold).process_many(events)
    assert all(verdict.is_anomaly == (verdict.score >= threshold) for verdict in verdicts)
    assert compute_alert_rate(verdicts) == pytest.approx(0.1, abs=0.01)


def test_warm_up_is_stated_and_raises_no_alert():
    events = generate_gaussian_events(60)
    events[45]["x0"] = 1e9
    verdicts = Detector(grace_period=50).process_many(events)
    assert [verdict.warming_up for verdict in verdicts] == [True] * 50 + [False] * 10
    assert {(v.score, v.p_value, v.is_anomaly) for v in verdicts[:50]} == {(0.0, 1.0, False)}


ATTACKS = {
    "identical": lambda events: [{**events[0], **dict.fromkeys(["x0", "x1"], 6.0)}] * len(events),
    "similar": lambda events: [{**e, "x0": e["x0"] + 8, "x1": e["x1"] - 8} for e in events],
    "one new value": lambda events: [{**e, "kind": "evil"} for e in events],
    "many new values": lambda events: [{**e, "kind": f"k{e['x0']}"} for e in events],
    "absent field": lambda events: [{**e, "x2": None} for e in events],
}


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("history", [3000, 16_200])
@pytest.mark.parametrize("alert_rate", [0.01, 0.001])
def test_a_burst_and_its_repeat_are_flagged(attack, history, alert_rate):
    events = [
        {**e, "kind": "ab"[i % 2]} for i, e in enumerate(generate_gaussian_events(history + 1300))
    ]
    detector = Detector(alert_rate=alert_rate)
    detector.process_many(events[:history])
    assert compute_alert_rate(detector.process_many(ATTACKS[attack](events[-1300:-800]))) >= 0.95
    assert compute_alert_rate(detector.process_many(events[-800:-300])) <= 0.025
    assert compute_alert_rate(detector.process_many(ATTACKS[attack](events[-300:]))) >= 0.95


@pytest.mark.parametrize(("center", "spread"), [(3, 1), (10, 1), (1000, 1), (0, 5), (6, 0.2)])
@pytest.mark.slow
def test_lasting_shift_is_flagged_then_accepted_at_the_requested_rate(center, spread):
    detector = Detector()
    detector.process_many(generate_gaussian_events(2 * WINDOW + 300))
    after = detector.process_many(
        generate_gaussian_events(3 * WINDOW, seed=1, center=center, spread=spread)
    )
    assert compute_alert_rate(after[:100]) > 0.9
    for start in range(WINDOW, 3 * WINDOW, WINDOW // 2):
        assert 0.004 < compute_alert_rate(after[start : start + WINDOW // 2]) < 0.02


def test_small_shift_is_accepted_at_the_requested_rate():
    detector = Detector()
    detector.process_many(generate_gaussian_events(2 * WINDOW + 300))
    after = detector.process_many(generate_gaussian_events(2 * WINDOW, seed=1, center=1))
    assert compute_alert_rate(after[:1000]) > 0.05
    for start in range(WINDOW // 2, 2 * WINDOW, WINDOW // 2):
        assert 0.004 < compute_alert_rate(after[start : start + WINDOW // 2]) < 0.04
