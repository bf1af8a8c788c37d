"""Seeded row generators, and functions that run rows through a forest."""

import numpy as np

from streamiforest import StreamingIsolationForest
from streamiforest.forest import Ensemble, ForestParameters


def generate_gaussian_rows(row_count, column_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, column_count))


def generate_correlated_rows(row_count, column_count, seed=0):
    loadings = generate_gaussian_rows(3, column_count, seed=1000)
    noise = 0.1 * generate_gaussian_rows(row_count, column_count, seed + 500)
    return generate_gaussian_rows(row_count, 3, seed) @ loadings + noise


def insert_missing_values(rows, share, seed=0):
    return np.where(np.random.default_rng(seed).random(rows.shape) < share, np.nan, rows)


def convert_to_events(rows):
    return [{f"x{j}": value for j, value in enumerate(row)} for row in rows.tolist()]


def train_forest(rows, **parameters):
    model = StreamingIsolationForest(**parameters)
    model.learn_many(np.asarray(rows))
    return model


def create_ensemble(column_count, is_timed=False, **parameters):
    ensemble = Ensemble(ForestParameters(**parameters), is_timed)
    ensemble.add_columns(column_count)
    return ensemble


def compute_raw_scores(ensemble, rows):
    raw_scores = np.zeros(len(rows))
    ensemble.score_rows(np.ascontiguousarray(rows, float), 0, len(rows), raw_scores)
    return raw_scores


def process_rows(ensemble, rows, time_steps=None, one_by_one=False):
    """Score and then learn each row, and return the raw scores."""
    rows, raw_scores, start = np.ascontiguousarray(rows, float), np.zeros(len(rows)), 0
    while start < len(rows):
        stop = start + 1 if one_by_one else len(rows)
        stop = ensemble.find_next_update_index(start, stop, time_steps)
        ensemble.score_rows(rows, start, stop, raw_scores)
        ensemble.learn_rows(rows, start, stop, time_steps)
        start = stop
    return raw_scores


def get_window_rows(ensemble):
    """Return the window's rows, oldest first."""
    return ensemble.export_state().window_rows
