"""The contents of windows that are measured in events and in time."""

from weakref import WeakValueDictionary

import numpy as np
import pytest

from streamiforest.forest import Ensemble, ForestParameters
from tests.forest.streams import (
    compute_raw_scores,
    create_ensemble,
    generate_gaussian_rows,
    get_window_rows,
    process_rows,
)


def generate_row_numbers(row_count):
    return np.arange(1.0, row_count + 1)[:, None]


@pytest.mark.parametrize("window_size", [2, 4, 300, 8192])
def test_window_holds_the_last_events(window_size):
    ensemble = create_ensemble(1, window_size=window_size)
    ensemble.learn_rows(generate_row_numbers(5 * window_size), 0, 5 * window_size)
    assert get_window_rows(ensemble).ravel().tolist() == list(
        range(4 * window_size + 1, 5 * window_size + 1)
    )


@pytest.mark.parametrize(("window_size", "oldest_value"), [(100_000, 200_000), (10**12, 0)])
def test_long_window_is_a_uniform_sample_in_bounded_memory(window_size, oldest_value):
    ensemble = create_ensemble(1, window_size=window_size)
    ensemble.learn_rows(generate_row_numbers(300_000), 0, 300_000)
    retained = get_window_rows(ensemble).ravel()
    counts, _ = np.histogram(retained, 10, (oldest_value, 300_000))
    assert counts.sum() == len(retained) >= 4000
    assert counts.max() < 1.02 * counts.min()
    assert np.bincount(retained.astype(int) % 4).min() > 0.22 * len(retained)  # no aliasing
    assert ensemble.nbytes == create_ensemble(1).nbytes


def test_reduced_capacity_samples_the_whole_window_and_resumes():
    ensemble = Ensemble(ForestParameters(), capacity=1024)
    ensemble.add_columns(1)
    ensemble.learn_rows(generate_row_numbers(30_000), 0, 30_000)
    retained = get_window_rows(ensemble).ravel()
    assert 500 <= len(retained) <= 1024
    assert retained[[0, -1]] == pytest.approx([30_000 - 8192, 30_000], abs=40)
    replica, rows = Ensemble.from_state(ensemble.export_state()), generate_gaussian_rows(3000, 1)
    assert replica.nbytes == ensemble.nbytes
    assert process_rows(replica, rows).tolist() == process_rows(ensemble, rows).tolist()


def test_shared_scratch_buffers_do_not_change_scores():
    rows, scratch_cache = generate_gaussian_rows(500, 3), WeakValueDictionary()
    ensembles = [create_ensemble(3), create_ensemble(3)]
    for ensemble in ensembles:
        ensemble.share_scratch_buffers(scratch_cache)
    assert ensembles[0]._buffers is ensembles[1]._buffers
    for ensemble in ensembles:
        assert (
            process_rows(ensemble, rows).tolist() == process_rows(create_ensemble(3), rows).tolist()
        )


def test_ten_columns_take_under_one_megabyte():
    assert create_ensemble(10).nbytes < 1e6


@pytest.mark.parametrize("events_per_window", [1000, 50_000])
@pytest.mark.parametrize("burst_size", [1, 100])
def test_timed_window_follows_the_clock(events_per_window, burst_size):
    row_count = 4 * events_per_window
    time_steps = np.where(np.arange(row_count) % burst_size, 0, burst_size / events_per_window)
    ensemble = create_ensemble(1, is_timed=True)
    ensemble.learn_rows(generate_row_numbers(row_count), 0, row_count, time_steps)
    assert row_count - get_window_rows(ensemble)[0, 0] == pytest.approx(events_per_window, rel=0.06)


def test_timed_window_refills_when_the_rate_falls():
    time_steps = np.r_[np.full(200_000, 1e-5), np.full(6000, 1 / 3000)]
    ensemble = create_ensemble(1, is_timed=True)
    ensemble.learn_rows(generate_row_numbers(len(time_steps)), 0, len(time_steps), time_steps)
    assert len(get_window_rows(ensemble)) == pytest.approx(3000, abs=2)


@pytest.mark.parametrize("time_step", [0.0, 1e-15, 1.0])
def test_any_event_rate_warms_up_and_replaces_trees(time_step):
    ensemble, rows = create_ensemble(2, is_timed=True), generate_gaussian_rows(20_000, 2)
    scores = process_rows(ensemble, rows, np.full(len(rows), time_step))
    assert (scores[100:] > 0).all()
    assert len(get_window_rows(ensemble)) >= 500
    before = compute_raw_scores(ensemble, rows[:50])
    process_rows(ensemble, rows[:2000], np.full(2000, time_step))
    assert (compute_raw_scores(ensemble, rows[:50]) != before).any()


@pytest.mark.parametrize("window_size", [7, 500, 30_000])
@pytest.mark.parametrize("is_timed", [False, True])
def test_blocks_match_single_rows(window_size, is_timed):
    rows = generate_gaussian_rows(700 if window_size < 100 else 10_000, 3)
    time_steps = (
        np.random.default_rng(0).exponential(size=len(rows)) ** 4 / 1e5 if is_timed else None
    )
    one, other = (create_ensemble(3, is_timed, window_size=window_size) for _ in range(2))
    assert (
        process_rows(one, rows, time_steps).tolist()
        == process_rows(other, rows, time_steps, one_by_one=True).tolist()
    )


@pytest.mark.parametrize("start", [2**31 - 500, 2**53 - 500])
def test_large_learned_count_does_not_change_scores(start):
    rows, original = generate_gaussian_rows(30_000, 3), create_ensemble(3)
    process_rows(original, rows[:20_000])
    state = original.export_state()
    state.status["learned_count"] = start
    advanced = Ensemble.from_state(state)
    assert (
        process_rows(advanced, rows[20_000:]).tolist()
        == process_rows(original, rows[20_000:]).tolist()
    )
    assert advanced.learned_count == start + 10_000


def test_column_medians_and_recent_rows():
    ensemble = create_ensemble(3)
    assert np.isnan(ensemble.compute_column_medians()).all()
    rows = np.c_[generate_row_numbers(4000), np.full((4000, 2), np.nan)]
    rows[1001, 1] = 7
    process_rows(ensemble, rows)
    assert ensemble.compute_column_medians() == pytest.approx(
        [2000, 7, np.nan], abs=20, nan_ok=True
    )
    assert ensemble.sample_recent_rows(0.25, 3)[:, 0].tolist() == [3001, 3500, 4000]
