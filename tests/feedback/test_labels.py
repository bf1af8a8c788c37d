"""`Detector.learn_label`: its bookkeeping, and its effect on verdicts."""

import re
import subprocess
import sys

import numpy as np
import pytest

from streamiforest import Detector, EventError, SettingsError
from streamiforest.feedback.labels import parse_label
from tests.detector.streams import compute_alert_rate, generate_gaussian_events
from tests.feedback.payments import (
    compute_precision,
    create_detector,
    generate_payments,
    replay_labels,
)

EVENT_COUNT = 16_000


@pytest.fixture(scope="module")
def payments():
    return generate_payments(EVENT_COUNT)


@pytest.fixture(scope="module")
def unlabelled_verdicts(payments):
    return create_detector().process_many(payments[0])


def add_ids(events):
    return [{"id": index, **event} for index, event in enumerate(events)]


def test_verdicts_are_unchanged_without_labels(payments, unlabelled_verdicts):
    detector = Detector(time="ts", entities=["card", "terminal"], ignore="id")
    assert detector.process_many(payments[0]) == unlabelled_verdicts


def test_labels_are_counted_by_outcome():
    detector = Detector(event_id="id")
    detector.process_many(add_ids(generate_gaussian_events(300)))
    assert [detector.has_event(17.0), detector.has_event(300)] == [True, False]
    event_ids = [17, "17", 200, 200, 201, 201, 202, "other"]
    labels = [True, True, np.True_, 0, False, None, None, True]
    outcomes = list(map(detector.learn_label, event_ids, labels, strict=True))
    assert outcomes == [True] * 7 + [False]
    assert detector.label_counts == {
        "anomalous": 1,
        "normal": 1,
        "repeated": 1,
        "corrected": 2,
        "unknown": 1,
    }


@pytest.mark.slow
def test_the_classifier_is_imported_before_the_stream_starts():
    program = """
import sys
from streamiforest import Detector
Detector()
assert "sklearn" not in sys.modules
Detector(event_id="id")
assert "sklearn.ensemble" in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_invalid_labels_are_refused():
    with pytest.raises(SettingsError, match="`event_id`"):
        Detector().learn_label(1, True)
    for event_id, is_anomaly in [(1, "false"), (1, 2), (1, float("nan")), (None, True), ([], True)]:
        with pytest.raises(EventError, match="expected"):
            Detector(event_id="id").learn_label(event_id, is_anomaly)
    assert parse_label({"event_id": 7, "is_anomaly": 1, "analyst": "a"}) == (7, True)
    with pytest.raises(EventError, match="no 'is_anomaly'"):
        parse_label({"event_id": 7, "fraud": True})


@pytest.mark.slow
@pytest.mark.parametrize("coverage", ["frauds", "noisy"])
def test_labels_raise_precision_and_keep_the_alert_rate(payments, unlabelled_verdicts, coverage):
    events, labels = payments
    is_wrong = np.random.default_rng(1).random(EVENT_COUNT) < np.where(labels, 0.05, 0.0005)
    get_label = {
        "frauds": lambda index, _: labels[index] or None,
        "noisy": lambda index, _: labels[index] != is_wrong[index],
    }[coverage]
    verdicts = replay_labels(create_detector(), events, get_label)
    baseline = compute_precision(labels, unlabelled_verdicts)
    assert compute_precision(labels, verdicts) > baseline + 0.25
    # Over the whole stream: alerts follow the frauds, which come in waves.
    expected_rate = compute_alert_rate(unlabelled_verdicts)
    assert compute_alert_rate(verdicts) == pytest.approx(expected_rate, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("label_count", [1, 15, 40, 10**6])
def test_labels_on_alerts_never_lower_precision(payments, unlabelled_verdicts, label_count):
    events, labels = payments
    detector = create_detector()

    def get_label(index, verdict):
        counts = detector.label_counts
        is_reviewed = verdict.is_anomaly and counts["anomalous"] + counts["normal"] < label_count
        return labels[index] if is_reviewed and index > 2000 else None

    verdicts = replay_labels(detector, events, get_label)
    baseline = compute_precision(labels, unlabelled_verdicts)
    assert compute_precision(labels, verdicts) > baseline - 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("window", "night_seconds"), [(8192, 0), ("1d", 50_000)])
def test_reason_counts_the_entitys_labels(payments, window, night_seconds):
    events, labels = (part[:8000] for part in payments)
    events = [e | {"ts": e["ts"] + i // 300 * night_seconds} for i, e in enumerate(events)]
    verdicts = replay_labels(create_detector(window=window), events, lambda index, _: labels[index])
    pattern = (
        r"terminal (\d+) has (\d+) anomal\w+ among (\d+) labelled events?, the latest (.*) ago"
    )
    checked_count = 0
    for index, verdict in enumerate(verdicts):
        assert bool(verdict.reasons) == verdict.is_anomaly
        for match in filter(None, (re.fullmatch(pattern, r.text) for r in verdict.reasons)):
            terminal = events[index]["terminal"]
            own = [i for i in range(index - index % 200) if events[i]["terminal"] == terminal]
            assert [*map(int, match.groups()[:3])] == [terminal, labels[own].sum(), len(own)]
            age, unit = match[4].split()
            unit_seconds = {"minute": 60, "hour": 3600, "day": 86_400}[unit.rstrip("s")]
            expected_age = events[index]["ts"] - max(events[i]["ts"] for i in own if labels[i])
            assert float(age) * unit_seconds == pytest.approx(expected_age, rel=0.06)
            checked_count += 1
    assert checked_count > 20


@pytest.mark.slow
@pytest.mark.parametrize("width", [3, 30])
@pytest.mark.parametrize("has_frauds", [False, True])
def test_kind_marked_normal_stops_alerting_and_a_new_kind_alerts(width, has_frauds):
    events = add_ids(generate_gaussian_events(12_000, width))
    harmless, frauds = range(1000, 12_000, 400), range(1110, 12_000, 250) if has_frauds else ()
    for index in harmless:
        events[index]["x0"] += 15
    for index in frauds:
        events[index]["x1"] += 15
    detector = Detector(event_id="id")
    verdicts = replay_labels(
        detector, events, lambda index, verdict: index in frauds if verdict.is_anomaly else None
    )
    assert verdicts[harmless[0]].is_anomaly
    assert sum(verdicts[index].is_anomaly for index in harmless[10:]) <= 1
    assert all(verdicts[index].is_anomaly for index in frauds)
    assert 0.006 < compute_alert_rate(verdicts[6000:]) < 0.02
    for change in ({"x2": 15}, {"x0": -15}, {"x0": 15, "x2": 15}, {"x0": 1e4}, {"x2": None}):
        assert detector.evaluate_one(events[-1] | change).is_anomaly, change


@pytest.mark.slow
def test_reasons_respect_directions_with_labels(payments):
    events, labels = (part[:8000] for part in payments)
    detector = create_detector(alert_rate=0.05, directions={"amount": "high"})
    verdicts = replay_labels(detector, events, lambda index, _: labels[index])
    reasons = [reason for v in verdicts for reason in v.reasons[1:] if reason.field == "amount"]
    assert reasons
    assert [reason.text for reason in reasons if reason.value < 0.9 * reason.typical] == []


def test_normal_labels_on_one_category_leave_another_alerting():
    events = add_ids(generate_gaussian_events(4000, 2))
    for index, event in enumerate(events):
        event["country"] = "XX" if index >= 3000 and index % 100 == 0 else ["NL", "DE"][index % 2]
    detector = Detector(event_id="id")
    verdicts = replay_labels(detector, events, lambda _, v: False if v.is_anomaly else None, 50)
    assert [verdicts[3000].is_anomaly, verdicts[3900].is_anomaly] == [True, False]
    assert detector.evaluate_one(events[-1] | {"country": "YY"}).is_anomaly


def test_retracted_labels_leave_no_trace_on_the_decision():
    events, _ = generate_payments(3000, has_fraud=False)
    outlier = events[-1] | {"amount": 5000.0}
    detector = create_detector()
    for index in range(500, 3000, 400):
        events[index]["amount"] = 5000.0
    detector.process_many(events)
    for is_anomaly, is_alert_expected in [(False, False), (None, True), (True, True)]:
        for index in range(500, 3000, 400):
            detector.learn_label(f"tx-{index}", is_anomaly)
        assert detector.evaluate_one(outlier).is_anomaly == is_alert_expected


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"by": "region"}])
def test_results_do_not_depend_on_batches_previews_or_snapshots(payments, settings):
    events, labels = payments
    events = [
        event | {"region": index % 2} | ({"fee": index % 7} if index > 2500 else {})
        for index, event in enumerate(events[:3600])
    ]
    expected = replay_labels(create_detector(**settings), events, lambda index, _: labels[index])
    detector, actual = create_detector(**settings), []
    for start in range(0, len(events), 200):
        for event in events[start : start + 200]:
            preview = detector.evaluate_one(event)
            actual.append(detector.process_one(event))
            assert preview.score == actual[-1].score
        for index in range(start, start + 200):
            detector.learn_label(events[index]["id"], labels[index])
            if index % 700 == 50:
                detector = Detector.from_bytes(detector.to_bytes())
    assert detector.describe()["labels"]["tree_count"] > 0
    assert actual == expected
