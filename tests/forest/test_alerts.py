"""Properties of the forest's score that decide which events a `Detector` flags."""

import numpy as np
import pytest

from streamiforest import Detector
from streamiforest.forest import Ensemble
from tests.forest.streams import (
    compute_raw_scores,
    convert_to_events,
    create_ensemble,
    generate_gaussian_rows,
    process_rows,
)

EVENT_COUNT, WARMUP_COUNT = 20_000, 3000


def detect_anomalies(events):
    return np.array([verdict.is_anomaly for verdict in Detector().process_many(events)])


def measure_recall_and_rate(events, anomaly_indices):
    is_flagged = detect_anomalies(events)
    return is_flagged[anomaly_indices].mean(), is_flagged[WARMUP_COUNT:].mean()


def generate_requests(rng, check_share, jitter=0.0):
    """Return latency, size and load, and whether each row is a health check."""
    rows = rng.normal([100, 2000, 5], [8, 300, 1], (EVENT_COUNT, 3))
    is_check = rng.random(EVENT_COUNT) < check_share
    rows[is_check, :2] = rng.normal([1, 20], jitter, (is_check.sum(), 2))
    return rows, is_check


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [40, 200])
def test_one_flipped_sign_among_correlated_fields_is_flagged_and_named(column_count):
    rng = np.random.default_rng(column_count)
    rows = rng.normal(size=(6000, 1)) + 0.1 * rng.normal(size=(6000, column_count))
    # The sign of a value within the noise carries no information.
    candidates = np.flatnonzero(abs(rows.mean(axis=1)) > 0.4)
    row_indices = candidates[candidates > WARMUP_COUNT][::150][:12]
    column_indices = rng.integers(column_count, size=12)
    rows[row_indices, column_indices] *= -1
    verdicts = Detector().process_many(convert_to_events(rows))
    named_count = sum(
        verdicts[row].is_anomaly and verdicts[row].reasons[0].field == f"x{column}"
        for row, column in zip(row_indices, column_indices, strict=True)
    )
    assert named_count >= 10


@pytest.mark.slow
@pytest.mark.parametrize(("check_share", "jitter"), [(0.015, 0), (0.015, 0.3), (0.2, 0.5)])
def test_health_checks_do_not_take_the_alerts(check_share, jitter):
    recalls = []
    for share in (0, check_share):
        rows, is_check = generate_requests(np.random.default_rng(0), share, jitter)
        anomaly_indices = np.flatnonzero(~is_check)[WARMUP_COUNT::300]
        rows[anomaly_indices, 0] = 130
        recalls.append(measure_recall_and_rate(convert_to_events(rows), anomaly_indices)[0])
    assert recalls[0] > 0.8
    assert recalls[1] >= 0.9 * recalls[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flag", "amount"])
@pytest.mark.parametrize("share", [0.05, 0.1, 0.2])
def test_sparse_field_costs_no_recall_on_other_fields(kind, share):
    rng, rows = np.random.default_rng(0), generate_gaussian_rows(EVENT_COUNT, 3, seed=1)
    anomaly_indices = np.arange(WARMUP_COUNT, EVENT_COUNT, 150)
    rows[anomaly_indices, 0] = np.resize([3, -3.5, 4, -4.5, -3, 3.5], len(anomaly_indices))
    events = convert_to_events(rows)
    expected_recall, _ = measure_recall_and_rate(events, anomaly_indices)
    values = rng.random(EVENT_COUNT) < share
    if kind == "amount":
        values = values * rng.exponential(50, EVENT_COUNT)
    events = [event | {kind: value} for event, value in zip(events, values.tolist(), strict=True)]
    recall, alert_rate = measure_recall_and_rate(events, anomaly_indices)
    assert recall >= expected_recall - 0.1 > 0.2
    assert alert_rate < 0.015


def test_recurring_mode_hides_only_its_own_rows_and_columns():
    rng, ensemble = np.random.default_rng(0), create_ensemble(3, window_size=4096)
    rows, _ = generate_requests(rng, 0.02)
    threshold = np.quantile(process_rows(ensemble, rows[:8000])[WARMUP_COUNT:], 0.99)
    ensemble = Ensemble.from_state(ensemble.export_state())
    test_rows = np.array([[1, 20, 5], [1, 20, 15], [1, 2000, 5], [40, 20, 5], [np.nan, 20, 5]])
    is_flagged = compute_raw_scores(ensemble, test_rows) > threshold
    assert is_flagged.tolist() == [False, True, True, True, True]
    assert ensemble.compute_attribution(test_rows[1])[:2].tolist() == [0, 0]
    process_rows(ensemble, generate_requests(rng, 0)[0][:8000])
    assert compute_raw_scores(ensemble, test_rows[:1]) > threshold


def test_recurring_modes_are_independent_of_batch_boundaries():
    rows = generate_requests(np.random.default_rng(0), 0.05)[0][:2000]
    ensemble = create_ensemble(3)
    expected = process_rows(create_ensemble(3), rows, one_by_one=True)
    assert process_rows(ensemble, rows).tolist() == expected.tolist()
    assert ensemble.export_state().columns["mode_bits"].tolist() == [1, 1, 0]


def test_repeated_burst_of_one_value_is_not_a_recurring_mode():
    ensemble, (rows, _) = create_ensemble(3), generate_requests(np.random.default_rng(0), 0)
    is_burst = np.arange(EVENT_COUNT) % 1000 >= 990
    rows[is_burst, :2] = 1, 20
    raw_scores = process_rows(ensemble, rows)
    assert np.median(raw_scores[is_burst][-50:]) > np.quantile(raw_scores[~is_burst], 0.99)


def test_frequent_value_near_the_others_keeps_its_correlations():
    rng, ensemble = np.random.default_rng(0), create_ensemble(2)
    amounts = rng.normal(100, 10, 6000)
    fees = np.where(amounts < 90, 7.8, amounts / 10 + rng.normal(0, 0.05, 6000))
    threshold = np.quantile(process_rows(ensemble, np.c_[amounts, fees])[WARMUP_COUNT:], 0.99)
    assert compute_raw_scores(ensemble, np.array([[105, 7.8]])) > threshold


def test_health_checks_among_skewed_latencies_score_as_normal():
    rng, ensemble = np.random.default_rng(0), create_ensemble(2)
    rows, is_check = rng.lognormal([4.6, 7.6], 0.3, (12_000, 2)), rng.random(12_000) < 0.015
    rows[is_check] = 1, 20
    raw_scores = process_rows(ensemble, rows)[WARMUP_COUNT:]
    assert (raw_scores[is_check[WARMUP_COUNT:]] > np.quantile(raw_scores, 0.99)).mean() < 0.05
