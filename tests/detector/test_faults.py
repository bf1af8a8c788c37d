"""Inputs that are known to trip anomaly detectors up."""

import math
import uuid

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from streamiforest import Detector
from tests.detector.streams import (
    START_TIME,
    compute_alert_rate,
    convert_to_events,
    generate_gaussian_events,
    get_scores,
)


def create_fitted_detector(events, **settings):
    detector = Detector(**settings)
    detector.process_many(events)
    return detector


@pytest.mark.parametrize("other", [{"a": 1.0, "b": 2.5, "c": "x"}, {"a": 1.0, "b": 2.0, "c": "y"}])
def test_after_identical_rows_only_a_different_one_is_flagged(other):
    same = {"a": 1.0, "b": 2.0, "c": "x"}
    detector = create_fitted_detector([same] * 100)
    verdict = detector.process_one(same)
    assert not verdict.is_anomaly
    assert not verdict.warming_up
    assert detector.process_one(other).is_anomaly


def test_identical_rows_never_alert():
    assert compute_alert_rate(Detector().process_many([{"a": 1.0, "b": "x"}] * 20_000)) == 0


def test_score_of_a_changed_constant_rises_with_the_change():
    events = [{**event, "c": 2} for event in generate_gaussian_events(3000, width=3)]
    near, far = (
        create_fitted_detector(events).process_one({**events[0], "c": c}) for c in (3, 3000)
    )
    assert near.is_anomaly
    assert far.is_anomaly
    assert far.score > near.score
    assert near.reasons[0].field == "c"


def test_two_equal_features_keep_the_requested_rate():
    events = [{**event, "twin": event["x0"]} for event in generate_gaussian_events(30_000, width=1)]
    assert 0.007 < compute_alert_rate(Detector().process_many(events)) < 0.013


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.9, 0.07, 0.03], [0.2] * 5, [0.985, 0.015]])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_tied_scores_do_not_raise_the_rate(shares, width):
    rows = np.random.default_rng(1).choice(len(shares), (20_000, width), p=shares)
    assert compute_alert_rate(Detector().process_many(convert_to_events(rows))) < 0.013


def test_two_spikes_close_together_are_both_flagged():
    detector = create_fitted_detector(generate_gaussian_events(1000, width=1))
    verdicts = detector.process_many(convert_to_events([[30], [0], [30]]))
    assert [verdict.is_anomaly for verdict in verdicts] == [True, False, True]


def test_a_value_far_outside_always_scores_above_the_rest():
    for seed in range(30):
        rows = np.random.default_rng(seed).uniform(4, 6, (150, 1))
        *before, last = Detector(seed=seed).process_many(convert_to_events([*rows, [41]]))
        assert last.score > get_scores(before).max()
        assert last.is_anomaly


@pytest.mark.parametrize("pair", [(1.0, math.nextafter(1.0, 2)), (1e308, -1e308), (0.0, 5e-324)])
@pytest.mark.parametrize("context", [{}, {"series": True, "entities": ["who"], "time": "ts"}])
def test_extreme_values_give_scores_in_range(pair, context):
    picks = np.random.default_rng(0).integers(2, size=1500)
    events = [{"x": pair[p], "who": i % 7, "ts": START_TIME + 900 * i} for i, p in enumerate(picks)]
    verdicts = Detector(**context).process_many(events)[100:]
    assert all(0 < verdict.score <= 1 and 0 < verdict.p_value <= 1 for verdict in verdicts)


def generate_labelled_events(n=6000, seed=3):
    rng = np.random.default_rng(seed)
    rows, labels = rng.normal(size=(n, 4)), rng.random(n) < 0.02
    rows[labels] = rng.normal(0, 3, (labels.sum(), 4))
    return convert_to_events(rows), labels


def compute_average_precision(events, labels, **settings):
    return average_precision_score(
        labels[1000:], get_scores(Detector(**settings).process_many(events))[1000:]
    )


@pytest.mark.parametrize("outlier", [math.nan, math.inf, -math.inf, 1e300, 10**400])
@pytest.mark.parametrize("index", [20, 700])
@pytest.mark.parametrize("context", [{}, {"entities": ["who"]}])
def test_one_outlier_does_not_lower_later_precision(outlier, index, context):
    events, labels = generate_labelled_events()
    events = [{**event, "who": f"w{i * 7 % 20}"} for i, event in enumerate(events)]
    clean = compute_average_precision(events, labels, **context)
    events[index]["x0"] = outlier
    assert compute_average_precision(events, labels, **context) > clean - 0.03


def test_nan_is_not_the_most_normal_event():
    detector = create_fitted_detector(generate_gaussian_events(2000))
    normal_scores = [detector.score_one(event) for event in generate_gaussian_events(200, seed=1)]
    assert detector.score_one(convert_to_events([[math.nan] * 5])[0]) > max(normal_scores)


def test_fields_absent_from_the_first_event_are_all_used():
    detector = create_fitted_detector([{"x0": 0.0}, *generate_gaussian_events(1000, width=10)])
    for j in range(10):
        event = {f"x{k}": 50.0 * (k == j) for k in range(10)}
        assert detector.process_one(event).reasons[0].field == f"x{j}"


@pytest.mark.parametrize(
    "extra",
    [
        lambda i, rng: 1000 * START_TIME + 37 * i,
        lambda i, rng: 1000 * START_TIME + 37 * i + int(rng.integers(500)),
        lambda i, rng: str(START_TIME + i // 50),
        lambda i, rng: f"2024-03-{1 + i // 300:02}",
        lambda i, rng: str(uuid.UUID(bytes=rng.bytes(16))),
        lambda i, rng: int(rng.integers(2**62)),
        lambda i, rng: i,
        lambda i, rng: i + int(rng.integers(10)),
        lambda i, rng: 0.25 * (i % 2000),
        lambda i, rng: f"the user typed {rng.integers(10**6)} and left",
    ],
)
def test_times_ids_counters_and_text_do_not_lower_precision(extra):
    events, labels = generate_labelled_events()
    rng = np.random.default_rng(0)
    extended_events = [{**event, "extra": extra(i, rng)} for i, event in enumerate(events)]
    assert (
        compute_average_precision(extended_events, labels)
        > compute_average_precision(events, labels) - 0.03
    )


def test_alert_rate_is_calibrated_after_warmup():
    initial_verdicts = [
        Detector(seed=s).process_many(generate_gaussian_events(400, seed=s))[100:]
        for s in range(20)
    ]
    assert np.mean([compute_alert_rate(verdicts) for verdicts in initial_verdicts]) < 0.015
    assert max(compute_alert_rate(verdicts) for verdicts in initial_verdicts) < 0.04
