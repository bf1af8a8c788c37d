"""What the default score detects, and what it ignores."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks import hard_cases
from streamiforest import StreamingIsolationForest
from streamiforest.forest import Ensemble
from tests.forest.streams import (
    compute_raw_scores,
    create_ensemble,
    generate_correlated_rows,
    generate_gaussian_rows,
    insert_missing_values,
    process_rows,
    train_forest,
)

MIN_QUALITY = {
    "2% break the correlations": 0.8,
    "2% lie between two modes": 0.7,
    "10% far out, 40 noise features": 0.97,
    "A dense group, 10%": 0.99,
    "A dense group, 20%": 0.95,
    "A dense group, 30%": 0.85,
    "2% far out, beside a normal 25% mode": 0.8,
    "0.2% break one pair of 32 features": 0.9,
    "0.2% break one pair of 100 features": 0.8,
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MIN_QUALITY)
def test_hard_cases(case):
    assert (
        np.mean([hard_cases.measure_quality(case, "enhanced", seed) for seed in range(3)])
        >= MIN_QUALITY[case]
    )


@pytest.mark.parametrize(("column_count", "radius"), [(2, 4), (12, 5)])
def test_axes_and_diagonals_score_alike(column_count, radius):
    classic, default = (
        hard_cases.measure_axis_bias(column_count, radius, s, 0) for s in hard_cases.SCORING_MODES
    )
    assert (np.abs(default) < np.abs(classic) / 2).all()


@pytest.mark.parametrize("column_count", [1, 10, 100])
def test_score_increases_with_distance(column_count):
    test_rows = np.zeros((6, column_count))
    test_rows[:, 0] = 0, 10, 1e3, 1e6, 1e12, np.inf
    model = train_forest(generate_gaussian_rows(3000, column_count))
    assert (np.diff(model.score_many(test_rows)) > 0).all()
    assert (np.diff(model.score_many(-test_rows)) > 0).all()


@pytest.mark.parametrize("column_count", [0, 9])
def test_changed_constant_scores_high(column_count):
    rows = np.c_[np.full(2000, 2.0), generate_gaussian_rows(2000, column_count)]
    model, test_rows = train_forest(rows), np.zeros((2, column_count + 1))
    test_rows[:, 0] = 3, 3000
    small, large = model.score_many(test_rows)
    assert np.quantile(model.score_many(rows), 0.995) < small < large


def test_identical_rows_then_a_different_one():
    same, different = train_forest(np.ones((100, 3))).score_many([[1, 1, 1], [1, 2, 1]])
    assert 0 < same < 0.4
    assert different > 0.7


@pytest.mark.parametrize("scoring", ["enhanced", "classic"])
def test_score_is_invariant_to_scale_and_shift(scoring):
    rows = generate_correlated_rows(3000, 5)
    transformed = rows * [1e-9, 1, 3, 1e12, 1] + [0, -50, 1e6, 0, 1e9]
    one, other = (StreamingIsolationForest(scoring=scoring) for _ in range(2))
    assert one.score_learn_many(rows) == pytest.approx(
        other.score_learn_many(transformed), abs=1e-3
    )


@pytest.mark.slow
def test_spike_raises_the_score_for_every_seed():
    for seed in range(100):
        rows = np.r_[np.random.default_rng(seed).uniform(4, 6, 150), 41, 5, 41][:, None]
        scores = StreamingIsolationForest(seed=seed).score_learn_many(rows)
        assert min(scores[150], scores[152]) > max(*scores[:150], scores[151])


@pytest.mark.parametrize(
    "values", [(1.0, np.nextafter(1, 2)), (1e308, -1e308), (0, 5e-324), (np.inf, -np.inf, np.nan)]
)
@pytest.mark.parametrize("scoring", ["enhanced", "classic"])
def test_extreme_floats_give_valid_scores(values, scoring):
    rows = np.random.default_rng(0).choice(values, (600, 3))
    model = StreamingIsolationForest(scoring=scoring)
    scores = model.score_learn_many(rows)[100:]
    assert ((scores > 0.1) & (scores < 0.9)).all()
    assert sum(model.explain_one(dict(enumerate(rows[0]))).values()) == pytest.approx(1)


@pytest.mark.parametrize("corrupt_value", [np.nan, np.inf, -1e300, 500, 60])
@pytest.mark.parametrize("row_count", [200, 5000])
def test_one_corrupt_value_does_not_mask_anomalies(corrupt_value, row_count):
    rows, test_rows = generate_gaussian_rows(row_count, 3), generate_gaussian_rows(1000, 3, seed=1)
    rows[row_count // 2, 0] = corrupt_value
    test_rows[:100, 0] = 7
    assert roc_auc_score(np.arange(1000) < 100, train_forest(rows).score_many(test_rows)) > 0.99


@pytest.mark.parametrize("generate_rows", [generate_gaussian_rows, generate_correlated_rows])
@pytest.mark.parametrize("column", [0, 5])
def test_missing_value_is_anomalous_only_if_rare(generate_rows, column):
    rows, test_rows = generate_rows(6000, 6), generate_rows(2000, 6, seed=1)
    test_rows[:1000, column] = np.nan
    is_missing = np.arange(2000) < 1000
    assert roc_auc_score(is_missing, train_forest(rows).score_many(test_rows)) > 0.99
    rows[:, column] = insert_missing_values(rows[:, column], 0.3)
    assert 0.35 < roc_auc_score(is_missing, train_forest(rows).score_many(test_rows)) < 0.65


@pytest.mark.parametrize("column_count", [1, 5])
def test_empty_event_does_not_get_the_lowest_score(column_count):
    rows = insert_missing_values(generate_gaussian_rows(4000, column_count), 0.3)
    model = train_forest(rows)
    assert model.score_one({}) > np.quantile(
        model.score_many(generate_gaussian_rows(500, column_count)), 0.1
    )


@pytest.mark.parametrize("column_count", [1, 10])
@pytest.mark.parametrize("spread", [0, 0.3])
@pytest.mark.parametrize("history_length", [3000, 20_000])
def test_repeated_burst_keeps_high_scores(column_count, spread, history_length):
    ensemble = create_ensemble(column_count)
    threshold = np.quantile(
        process_rows(ensemble, generate_gaussian_rows(history_length, column_count))[-2000:], 0.99
    )
    for seed in (1, 2):
        assert (
            process_rows(ensemble, 8 + spread * generate_gaussian_rows(500, column_count, seed))
            > threshold
        ).mean() >= 0.95
        process_rows(ensemble, generate_gaussian_rows(1000, column_count, seed + 2))


@pytest.mark.parametrize("column_count", [1, 10])
def test_lasting_shift_becomes_normal(column_count):
    ensemble, window = create_ensemble(column_count, window_size=4096), 4096
    threshold = np.quantile(
        process_rows(ensemble, generate_gaussian_rows(3 * window, column_count))[-window:], 0.99
    )
    after = process_rows(ensemble, 10 + generate_gaussian_rows(3 * window, column_count, seed=1))
    assert (after[:100] > threshold).all()
    # After one window the last model from before the shift is replaced.
    assert (after[window * 9 // 8 :][:500] > threshold).mean() < 0.03
    assert (after[2 * window :] > threshold).mean() < 0.02
    assert (
        compute_raw_scores(ensemble, generate_gaussian_rows(100, column_count)) > threshold
    ).all()


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [1, 10, 40])
def test_raw_score_distribution_is_stable_after_warmup(column_count):
    runs = np.array(
        [
            process_rows(
                create_ensemble(column_count, seed=s),
                generate_correlated_rows(10_000, column_count, s),
            )
            for s in range(8)
        ]
    )
    threshold = np.quantile(runs[:, 8000:], 0.95)
    for start, stop in ((100, 300), (300, 1000), (1000, 4000)):
        assert 0.025 < (runs[:, start:stop] > threshold).mean() < 0.1


@pytest.mark.parametrize("generate_rows", [generate_gaussian_rows, generate_correlated_rows])
def test_attribution_names_the_outlying_column(generate_rows):
    rows, ensemble = generate_rows(5000, 10), create_ensemble(10)
    process_rows(ensemble, rows)
    correct_count = 0
    for i, row in enumerate(generate_rows(300, 10, seed=1)):
        row[i % 10] = 5 * rows[:, i % 10].std() * (-1) ** (i // 10)
        attributions = ensemble.compute_attribution(row)
        assert (attributions >= 0).all()
        correct_count += attributions.argmax() == i % 10
    assert correct_count >= 0.97 * 300


def test_attribution_names_the_column_that_breaks_a_correlation():
    rows, ensemble = generate_correlated_rows(5000, 10), create_ensemble(10)
    process_rows(ensemble, rows)
    correct_count = 0
    for i, row in enumerate(generate_correlated_rows(300, 10, seed=1)):
        row[i % 10] -= np.sign(row[i % 10]) * 1.5 * max(rows[:, i % 10].std(), 1)
        correct_count += ensemble.compute_attribution(row).argmax() == i % 10
    assert correct_count >= 0.95 * 300


def test_weights_scale_a_column_and_zero_ignores_it():
    ensemble = create_ensemble(3)
    ensemble.set_weights(np.array([1, 0.1, 0]))
    process_rows(ensemble, generate_gaussian_rows(3000, 3))
    full, reduced, ignored, baseline = compute_raw_scores(
        ensemble, np.r_[4 * np.eye(3), np.zeros((1, 3))]
    )
    assert full > reduced > ignored == baseline


def test_reset_column_can_be_reused():
    ensemble, rows = create_ensemble(4, window_size=1000), generate_correlated_rows(3000, 4)
    threshold = np.quantile(process_rows(ensemble, rows), 0.99)
    ensemble.reset_column(0)
    rows[:, 0] = 1e6 + generate_gaussian_rows(3000, 1).ravel()
    assert (process_rows(ensemble, rows) > threshold).mean() < 0.03
    assert compute_raw_scores(ensemble, rows[:1] * [0, 1, 1, 1]) > threshold


@pytest.mark.parametrize("direction", [1, -1])
def test_one_sided_column_is_anomalous_only_in_its_direction(direction):
    rows = generate_correlated_rows(12_000, 6)
    ensemble = create_ensemble(6)
    ensemble.set_directions(np.array([direction, 0, 0, 0, 0, 0]))
    raw_scores = process_rows(ensemble, rows)[2000:]
    threshold = np.quantile(raw_scores, 0.99)
    # Normal rows on the ignored side do not appear to violate their correlations.
    assert (raw_scores[direction * rows[2000:, 0] < 0] > threshold).mean() < 0.015
    ensemble, test_rows = Ensemble.from_state(ensemble.export_state()), rows[:500]
    test_rows[:, 0] = direction * 10 * rows[:, 0].std()
    assert (compute_raw_scores(ensemble, test_rows) > threshold).all()
    test_rows[:, 0] *= -1000
    assert (compute_raw_scores(ensemble, test_rows) > threshold).mean() < 0.03
    assert ensemble.compute_attribution(test_rows[0])[0] == 0


def test_disabled_violation_term_lowers_the_score_and_is_saved():
    ensemble, rows = create_ensemble(20), generate_correlated_rows(3000, 20)
    process_rows(ensemble, rows)
    rows[0, 10] += 1
    enabled_score = compute_raw_scores(ensemble, rows[:1])
    ensemble.set_violation_scoring(False)
    restored = Ensemble.from_state(ensemble.export_state())
    assert compute_raw_scores(restored, rows[:1]) < enabled_score - 0.5
