"""The kernels against a slow reference, against NumPy and scikit-learn, and with the JIT off."""

import json
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from sklearn.ensemble import IsolationForest

from streamiforest.forest import normalize_score, normalize_scores
from streamiforest.forest.column_statistics import sort_subsample
from tests.forest import naive_scoring
from tests.forest.streams import (
    compute_raw_scores,
    create_ensemble,
    generate_correlated_rows,
    generate_gaussian_rows,
    insert_missing_values,
    process_rows,
    train_forest,
)


@pytest.mark.parametrize("scoring", ["enhanced", "classic"])
@pytest.mark.parametrize("column_count", [1, 7, 32, 33, 60, 300])
def test_scores_match_the_reference(scoring, column_count):
    rows = generate_correlated_rows(1500, column_count)
    rows[:, 3:4] = 2.0
    rows[:, 1:3] = insert_missing_values(rows[:, 1:3], 0.2)
    ensemble = create_ensemble(column_count, scoring=scoring, n_trees=23)
    process_rows(ensemble, rows)
    test_rows = np.vstack(
        [
            rows[:5],
            30 * rows[5:8],
            insert_missing_values(generate_gaussian_rows(5, column_count), 0.3),
        ]
    )
    expected = [naive_scoring.compute_score(ensemble.export_state(), row) for row in test_rows]
    assert [normalize_score(s) for s in compute_raw_scores(ensemble, test_rows)] == pytest.approx(
        expected, abs=1e-4
    )


def test_classic_leaves_hold_the_path_length():
    rows = generate_gaussian_rows(60, 3).round(1)
    ensemble = create_ensemble(3, scoring="classic", n_trees=1, sample_size=64, grace_period=60)
    process_rows(ensemble, rows)
    paths = [naive_scoring.traverse_tree(ensemble.export_state(), 0, row) for row in rows]
    counts = Counter(leaf for leaf, _, _ in paths)
    assert naive_scoring.compute_average_path_length(4) == pytest.approx(2.167, abs=1e-3)
    assert max(counts.values()) > 2
    for leaf, split_count, stored in paths:
        path = split_count + naive_scoring.compute_average_path_length(counts[leaf])
        assert stored / 4096 == pytest.approx(
            path / naive_scoring.compute_average_path_length(60), abs=1 / 4096
        )


def test_models_whiten_their_sample_and_draw_landmarks_from_it():
    rows = generate_correlated_rows(200, 9)
    ensemble = create_ensemble(9, n_trees=1, grace_period=200)
    process_rows(ensemble, rows)
    slots = ensemble.export_state().slots
    for model_index in (0, 7):
        positions = (rows - slots["center"][:, model_index]) * slots["scale"][:, model_index]
        covariance = np.cov(positions.T, bias=True) + 1e-4 * np.eye(9)
        expected = np.linalg.inv(np.linalg.cholesky(covariance))
        assert naive_scoring.build_whitening_matrix(slots, model_index) == pytest.approx(
            expected, abs=1e-3
        )
        for landmark in naive_scoring.decode_landmarks(slots, model_index):
            assert np.isclose(positions, landmark, rtol=2**-8).all(axis=1).any()


@pytest.mark.parametrize("count", [1, 2, 17, 64])
def test_subsample_is_sorted_with_ties(count):
    values, sorted_values = generate_gaussian_rows(count, 1).ravel().round(), np.zeros(128)
    assert sort_subsample(values, sorted_values) == count
    assert sorted_values[:count].tolist() == sorted(values)


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [300, 3000, 20_000])
def test_classic_agrees_with_scikit_learn(row_count):
    rows, test_rows = (
        generate_correlated_rows(row_count, 6),
        1.5 * generate_correlated_rows(500, 6, seed=1),
    )
    expected = -IsolationForest(n_estimators=300, random_state=0).fit(rows).score_samples(test_rows)
    assert (
        np.abs(train_forest(rows, scoring="classic").score_many(test_rows) - expected).mean() < 0.02
    )


def test_normalization_matches_its_formula():
    raw_scores = np.r_[0, np.geomspace(0.01, 1e6, 300)]
    scores = np.empty_like(raw_scores)
    normalize_scores(raw_scores, scores)
    assert scores == pytest.approx(raw_scores**2 / (raw_scores**2 + 4.5), rel=1e-12)
    assert normalize_score(4.5**0.5) == pytest.approx(0.5)
    assert scores[0] == 0
    assert scores[-1] <= 1
    assert (np.diff(scores) > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [3, 33])
def test_interpreted_kernels_match_compiled_kernels(column_count):
    program = f"""
from tests.forest.streams import *
rows = insert_missing_values(generate_correlated_rows(60, {column_count}), 0.05)
ensemble = create_ensemble({column_count}, n_trees=4, grace_period=56)
raw_scores = process_rows(ensemble, rows)[56:]
print(raw_scores.tolist() + ensemble.compute_attribution(9 * rows[0]).tolist())
"""
    compiled, interpreted = (
        subprocess.check_output(
            [sys.executable, "-W", "ignore", "-c", program],
            env=os.environ | {"NUMBA_DISABLE_JIT": disabled},
        )
        for disabled in "01"
    )
    assert json.loads(interpreted) == pytest.approx(json.loads(compiled), abs=1e-3)
