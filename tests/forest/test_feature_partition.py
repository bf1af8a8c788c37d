"""Wide data, where the subspace models partition the columns."""

import numpy as np
import pytest

from streamiforest.forest import Ensemble, feature_partition
from tests.forest.streams import (
    compute_raw_scores,
    create_ensemble,
    generate_correlated_rows,
    generate_gaussian_rows,
    insert_missing_values,
    process_rows,
)

COLUMN_COUNTS = 40, 70, 100, 300


@pytest.mark.parametrize("column_count", [0, 1, 32, 33, 47, 64, 65, 1000])
def test_each_group_covers_each_column_once_and_adjacent_columns_share_a_model(column_count):
    partition, group_size = (
        feature_partition.partition_features(column_count),
        feature_partition.compute_group_size(column_count),
    )
    for first in range(0, 16, group_size):
        assert sorted(np.concatenate(partition[first : first + group_size])) == list(
            range(column_count)
        )
    assert {j for indices in partition for j in indices if j + 1 in indices} == set(
        range(column_count - 1)
    )
    assert max(map(len, partition)) <= column_count / group_size + 6


def test_new_column_moves_no_other_column():
    for column_count in range(65, 200):
        for before, after in zip(
            feature_partition.partition_features(column_count),
            feature_partition.partition_features(column_count + 1),
            strict=True,
        ):
            assert before.tolist() == after[: len(before)].tolist()


@pytest.mark.parametrize("column_count", COLUMN_COUNTS)
@pytest.mark.parametrize("fault", ["extreme", "constant", "missing"])
def test_one_anomalous_column_is_detected_and_attributed(column_count, fault):
    rows, ensemble = generate_correlated_rows(3000, column_count), create_ensemble(column_count)
    columns = np.arange(1, column_count, 7)
    if fault == "constant":
        rows[:, columns] = 2.0
    threshold = np.quantile(process_rows(ensemble, rows)[-2000:], 0.99)
    for row, column in zip(rows, columns, strict=False):
        row[column] = {"extreme": 30, "constant": 3, "missing": np.nan}[fault]
        assert compute_raw_scores(ensemble, row[None]) > threshold
        assert ensemble.compute_attribution(row).argmax() == column


@pytest.mark.parametrize("column_count", [40, 70])
def test_broken_pair_of_adjacent_columns_is_detected(column_count):
    rows, ensemble = generate_correlated_rows(3000, column_count), create_ensemble(column_count)
    paired_columns = np.arange(1, column_count, 7)
    rows[:, paired_columns - 1] = generate_gaussian_rows(3000, len(paired_columns), seed=1)
    rows[:, paired_columns] = rows[:, paired_columns - 1] + 0.02 * generate_gaussian_rows(
        3000, len(paired_columns), seed=2
    )
    threshold = np.quantile(process_rows(ensemble, rows)[-2000:], 0.99)
    cells = np.arange(500), np.resize(paired_columns, 500)
    rows[cells] -= 2 * np.sign(rows[cells])
    assert (compute_raw_scores(ensemble, rows[:500]) > threshold).mean() > 0.9


def test_scores_are_stable_and_resume_exactly_while_columns_are_added():
    rows, ensemble = (
        insert_missing_values(generate_correlated_rows(10_000, 100), 0.001),
        create_ensemble(30),
    )
    threshold = np.quantile(process_rows(ensemble, rows[:3000, :30])[1000:], 0.99)
    for step, column_count in enumerate(range(35, 105, 5)):
        replica, part = (
            Ensemble.from_state(ensemble.export_state()),
            rows[3000 + 500 * step :][:500, :column_count],
        )
        ensemble.add_columns(5)
        replica.add_columns(5)
        scores = process_rows(ensemble, part)
        assert scores.tolist() == process_rows(replica, part, one_by_one=True).tolist()
        assert (scores > threshold).mean() < 0.1
        assert compute_raw_scores(ensemble, part[:1] + 30 * np.eye(1, column_count)) > threshold


def test_reset_column_is_ignored_by_every_group():
    ensemble, rows = create_ensemble(70), generate_correlated_rows(3000, 70)
    process_rows(ensemble, rows)
    ensemble.reset_column(41)
    before = compute_raw_scores(ensemble, rows)
    rows[:, 41] = 1e6
    assert compute_raw_scores(ensemble, rows).tolist() == before.tolist()
    assert ensemble.compute_attribution(rows[0])[41] == 0
