"""Correlated columns of wide data are moved into one block, whatever their indices."""

import numpy as np
import pytest

from streamiforest import SnapshotError
from streamiforest.forest import Ensemble
from streamiforest.forest.dtypes import BLOCK_SIZE
from tests.forest.streams import (
    compute_raw_scores,
    create_ensemble,
    generate_correlated_rows,
    generate_gaussian_rows,
    insert_missing_values,
    process_rows,
)


def choose_column_groups(column_count, group_count):
    """Return four random column indices for each group."""
    return (
        np.random.default_rng(column_count)
        .permutation(column_count)[: 4 * group_count]
        .reshape(group_count, 4)
    )


def get_slot_columns(ensemble):
    return ensemble.export_state().slots["column_index"]


def share_block_in_every_group(ensemble, one, other):
    """Neither column may be 0, which is also the index in empty slots."""
    blocks = [
        {
            (model_index, slot_index // BLOCK_SIZE)
            for slot_index, model_index in np.argwhere(get_slot_columns(ensemble) == column)
        }
        for column in (one, other)
    ]
    return blocks[0] == blocks[1]


def measure_recall(rows, broken_columns):
    """Move one of `broken_columns` in each row by two deviations, to a common value."""
    ensemble = create_ensemble(rows.shape[1])
    threshold = np.quantile(process_rows(ensemble, rows)[-2000:], 0.99)
    cells = np.arange(500), np.resize(broken_columns, 500)
    rows[cells] -= 2 * np.sign(rows[cells])
    return (compute_raw_scores(ensemble, rows[:500]) > threshold).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generate_rows", "column_count"),
    [
        (generate_correlated_rows, 40),
        (generate_correlated_rows, 70),
        (generate_correlated_rows, 100),
        (generate_gaussian_rows, 100),
        (generate_gaussian_rows, 1100),
    ],
)
def test_broken_pair_of_distant_columns_is_detected(generate_rows, column_count):
    rows, (left, right) = generate_rows(4000, column_count), choose_column_groups(column_count, 2)
    rows[:, left] = generate_gaussian_rows(4000, 4, seed=1)
    rows[:, right] = rows[:, left] + 0.02 * generate_gaussian_rows(4000, 4, seed=2)
    assert measure_recall(rows, right) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [40, 100, 300])
def test_inconsistent_total_is_detected(column_count):
    rows, (one, other, total) = (
        generate_gaussian_rows(6000, column_count),
        choose_column_groups(column_count, 3),
    )
    rows[:, total] = (rows[:, one] + rows[:, other]) / 2**0.5
    assert measure_recall(rows, total) > 0.9


@pytest.mark.parametrize(
    "relation",
    [
        lambda x: (x, 5 - 1e9 * x),
        lambda x: (np.exp(3 * x), x),
        lambda x: (x > 0.5, x <= 0.5),
        lambda x: insert_missing_values(np.array([x, x]), 0.1),
        lambda x: [insert_missing_values(x, 0.7)] * 2,
    ],
    ids=["opposed", "skewed", "flags", "missing values", "optional together"],
)
def test_related_columns_share_a_block(relation):
    rows, ensemble = generate_gaussian_rows(1000, 100), create_ensemble(100)
    assert not share_block_in_every_group(ensemble, 7, 80)
    rows[:, 7], rows[:, 80] = relation(rows[:, 7].copy())
    process_rows(ensemble, rows)
    assert share_block_in_every_group(ensemble, 7, 80)


def test_late_correlation_is_found_and_resumes_exactly():
    rows, ensemble = generate_gaussian_rows(4000, 70), create_ensemble(70, window_size=1000)
    process_rows(ensemble, rows[:2000])
    assert not share_block_in_every_group(ensemble, 3, 60)
    rows[:, 60] = rows[:, 3]
    for part in np.split(rows[2000:], 4):
        replica = Ensemble.from_state(ensemble.export_state())
        assert (
            process_rows(ensemble, part).tolist()
            == process_rows(replica, part, one_by_one=True).tolist()
        )
    ensemble.add_columns(9)
    assert share_block_in_every_group(Ensemble.from_state(ensemble.export_state()), 3, 60)


@pytest.mark.parametrize("drift", [0, 0.002])
def test_independent_columns_are_not_moved(drift):
    ensemble = create_ensemble(100)
    initial_columns = get_slot_columns(ensemble)
    process_rows(ensemble, generate_gaussian_rows(10_000, 100) + drift * np.arange(10_000)[:, None])
    assert np.array_equal(get_slot_columns(ensemble), initial_columns)


@pytest.mark.parametrize("column", [1, 70, 2**32 - 1])
def test_state_with_duplicate_or_unknown_column_is_rejected(column):
    state = create_ensemble(70).export_state()
    state.slots["column_index"][2, 5] = column
    with pytest.raises(SnapshotError, match="not a partition of 70 columns"):
        Ensemble.from_state(state)
