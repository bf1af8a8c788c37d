"""`StreamingIsolationForest` through each of its interfaces."""

import doctest
import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from river import anomaly, checks, datasets, evaluate, metrics, preprocessing

from streamiforest import EventError, SettingsError, StreamingIsolationForest
from streamiforest.forest import estimator
from tests.forest.streams import (
    convert_to_events,
    generate_correlated_rows,
    generate_gaussian_rows,
    get_window_rows,
    insert_missing_values,
    train_forest,
)


def score_and_learn_events(model, stream):
    scores = []
    for x in stream:
        scores.append(model.score_one(x))
        model.learn_one(x)
    return scores


def test_docstring_examples():
    assert doctest.testmod(estimator) == (0, 4)


@pytest.mark.slow
def test_river_estimator_checks(monkeypatch):
    monkeypatch.setattr(datasets, "CreditCard", datasets.Shuttle)  # the first needs a download
    checks.check_estimator(StreamingIsolationForest())


def test_river_pipelines_filters_and_validation():
    model = preprocessing.StandardScaler() | StreamingIsolationForest()
    auc = metrics.ROCAUC()
    assert evaluate.progressive_val_score(datasets.Shuttle().take(3000), model, auc).get() > 0.95
    quantile_filter = anomaly.QuantileFilter(
        StreamingIsolationForest(), q=0.98, protect_anomaly_detector=True
    )
    score_and_learn_events(quantile_filter, convert_to_events(generate_gaussian_rows(2000, 2)))
    assert quantile_filter.classify(quantile_filter.score_one({"x0": 9, "x1": 0}))
    assert not quantile_filter.classify(quantile_filter.score_one({"x0": 0, "x1": 0}))


def test_score_is_zero_only_during_warmup():
    model = StreamingIsolationForest(grace_period=50)
    assert model.explain_one({"x0": 1}) == {}
    scores = score_and_learn_events(model, convert_to_events(generate_gaussian_rows(60, 2)))
    assert scores[:50] == [0.0] * 50
    assert all(type(score) is float and 0 < score <= 1 for score in scores[50:])


@pytest.mark.slow
@pytest.mark.parametrize("scoring", ["enhanced", "classic"])
def test_every_interface_gives_the_same_scores(scoring):
    rows = insert_missing_values(generate_correlated_rows(1500, 12), 0.1)
    rows[:400, 5] = rows[:, 7] = np.nan
    rows[0, :5] = 1.0
    stream, names = convert_to_events(rows), [f"x{j}" for j in range(12)]

    def create_model():
        return StreamingIsolationForest(scoring=scoring, window_size=700)

    expected = score_and_learn_events(create_model(), stream)
    sparse = [{k: v for k, v in reversed(x.items()) if not np.isnan(v)} for x in stream]
    with_none = [{k: None if np.isnan(v) else v for k, v in x.items()} for x in stream]
    assert score_and_learn_events(create_model(), sparse) == expected
    assert list(map(create_model().score_learn_one, with_none)) == expected
    frame = pd.DataFrame(rows, columns=names)
    tables = (
        frame[names[::-1]],
        frame.astype("Float64"),
        pl.DataFrame(with_none, infer_schema_length=None),
    )
    for table in (rows, np.asfortranarray(rows), rows.tolist(), *tables):
        assert create_model().score_learn_many(table).tolist() == expected
    model = create_model()
    model.learn_many(frame[:333])
    assert score_and_learn_events(model, stream[333:555]) == expected[333:555]
    assert model.score_learn_many(frame[555:]).tolist() == expected[555:]
    assert model.score_many(frame).tolist() == [model.score_one(x) for x in stream]


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.lists(st.floats(), min_size=3, max_size=3), min_size=30, max_size=60),
    st.lists(st.integers(0, 60), max_size=4),
    st.fixed_dictionaries(
        {
            "n_trees": st.integers(1, 30),
            "sample_size": st.integers(2, 40),
            "window_size": st.integers(2, 40),
            "max_depth": st.none() | st.integers(1, 7),
            "max_features": st.sampled_from([1, 0.5, 1.0, 9]),
            "grace_period": st.integers(2, 20),
            "scoring": st.sampled_from(["enhanced", "classic"]),
        }
    ),
)
def test_results_are_independent_of_batch_boundaries(rows, split_indices, parameters):
    rows, model = np.array(rows), StreamingIsolationForest(**parameters)
    expected = score_and_learn_events(
        model.clone(), [dict(enumerate(row)) for row in rows.tolist()]
    )
    scores = []
    for part in np.split(rows, sorted(split_indices)):
        scores += model.score_learn_many(part).tolist()
        model = pickle.loads(pickle.dumps(model))
    assert scores == expected
    assert all(0 < score <= 1 for score in scores[parameters["grace_period"] :])


def test_seed_determines_the_scores():
    rows = generate_gaussian_rows(300, 2)
    scores = [
        train_forest(rows, seed=seed).score_many(rows).tolist() for seed in (1, 1, 2, None, None)
    ]
    assert scores[0] == scores[1]
    assert len(set(map(tuple, scores))) == 4


def test_scoring_and_explaining_do_not_change_the_model():
    model, replica = StreamingIsolationForest(), StreamingIsolationForest()
    for x in convert_to_events(generate_gaussian_rows(600, 3)):
        model.score_one(x)
        model.score_one({"x0": 50, "other": 1})
        model.explain_one({"x1": 9})
        assert model.score_learn_one(x) == replica.score_learn_one(x)


def test_dict_mutated_after_scoring_is_learned_with_its_new_values():
    model, x = StreamingIsolationForest(), {"a": 0.0}
    for value in range(1, 5):
        model.score_one(x)
        x["a"] = value
        model.learn_one(x)
    assert get_window_rows(pickle.loads(pickle.dumps(model))._ensemble).ravel().tolist() == [
        1,
        2,
        3,
        4,
    ]


def test_other_numeric_and_mapping_types():
    model = train_forest(generate_gaussian_rows(300, 3))
    expected = model.score_one({0: 1.0, 1: 2.5, 2: np.inf})
    assert model.score_one({0: True, 1: Decimal("2.5"), 2: 10**400}) == expected
    assert model.score_one(pd.Series([1, 2.5, np.inf])) == expected
    default_dict = defaultdict(float, {0: 1, 1: 2, "other": 3})
    assert model.score_one(default_dict) == model.score_one({0: 1, 1: 2, 2: pd.NA})
    assert 2 not in default_dict
    masked = np.ma.array([[1, 2, 3]], mask=[[0, 0, 1]])
    assert model.score_many(masked)[0] == model.score_one(default_dict)


def test_late_features_are_scored():
    model = StreamingIsolationForest()
    score_and_learn_events(
        model, [{"x0": 0.0}, *convert_to_events(generate_gaussian_rows(500, 10))]
    )
    for name in convert_to_events(generate_gaussian_rows(1, 10))[0]:
        x = dict.fromkeys(convert_to_events(generate_gaussian_rows(1, 10))[0], 0.0) | {name: 20}
        assert model.score_one(x) > 0.7
        assert next(iter(model.explain_one(x))) == name


@pytest.mark.slow
def test_changing_keys_take_bounded_memory():
    model, values = (
        StreamingIsolationForest(window_size=500),
        generate_gaussian_rows(20_000, 1).ravel(),
    )
    for i, value in enumerate(values):
        model.learn_one({"steady": value, f"id{i}": 1, f"session{i // 100}": value})
    assert model._ensemble.column_count < 20
    assert len(model._allocator._occurrence_counts) <= 20_001
    assert next(iter(model.explain_one({"steady": 30}))) == "steady"


@pytest.mark.parametrize(
    "invalid_value",
    ["7", b"7", [1], {"a": 1}, 1j, datetime(2020, 1, 1), np.str_("7")],
)
def test_non_numeric_value_is_rejected_and_model_is_unchanged(invalid_value):
    stream = convert_to_events(generate_gaussian_rows(300, 2))
    model, replica = StreamingIsolationForest(), StreamingIsolationForest()
    score_and_learn_events(model, stream[:150])
    score_and_learn_events(replica, stream[:150])
    for method in (model.score_one, model.learn_one, model.score_learn_one, model.explain_one):
        for x in (
            {"x0": 1, "x1": invalid_value},
            {"new": 1, "x1": invalid_value},
            {"x1": invalid_value},
        ):
            with pytest.raises(EventError, match="'x1'"):
                method(x)
    with pytest.raises(EventError, match="'x1'"):
        model.learn_many(
            pd.DataFrame({"x0": [1, 2], "x1": pd.Series([1, invalid_value], dtype=object)})
        )
    assert score_and_learn_events(model, stream[150:]) == score_and_learn_events(
        replica, stream[150:]
    )


def test_numpy_datetime_is_rejected():
    with pytest.raises(EventError, match="'when'"):
        StreamingIsolationForest().learn_one({"when": np.datetime64(5, "ns")})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.zeros(5), "2-D"),
        ([[1, 2], [3]], "not a table"),
        ([[1, "a"]], "feature 1 is 'a'"),
        (np.zeros((1, 3)), "3 columns.*2 features"),
        (np.zeros((1, 10_001)), "limit of 10,000"),
        (pl.DataFrame({"x0": ["a"]}), "'x0'"),
        (pl.DataFrame({"when": [datetime(2020, 1, 1)]}), "'when'"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "unique"),
        (pl.LazyFrame({"x0": [1]}), "data frame"),
    ],
)
@pytest.mark.filterwarnings("ignore::polars.exceptions.PerformanceWarning")
def test_invalid_tables_are_rejected(table, message):
    model = StreamingIsolationForest()
    model.learn_one({"x0": 1, "x1": 2})
    with pytest.raises(EventError, match=message):
        model.score_learn_many(table)


def test_array_columns_follow_the_order_of_first_occurrence():
    frame = pd.DataFrame(generate_gaussian_rows(300, 2) * [1, 100], columns=["b", "a"])
    model = StreamingIsolationForest()
    model.learn_many(frame)
    assert model.score_many(frame.to_numpy()).tolist() == model.score_many(frame).tolist()
    assert model.score_many([]).shape == (0,)


@pytest.mark.parametrize(
    "parameter",
    [
        {"n_trees": 0},
        {"n_trees": True},
        {"sample_size": 1},
        {"window_size": "6h"},
        {"max_depth": 40},
        {"max_features": 1.5},
        {"max_features": float("nan")},
        {"grace_period": 2.5},
        {"scoring": "best"},
        {"seed": -1},
        {"n_jobs": 0},
        {"n_trees": 10_000, "max_depth": 16},
    ],
)
def test_invalid_parameters_are_rejected_by_name(parameter):
    with pytest.raises(SettingsError, match=next(iter(parameter))):
        StreamingIsolationForest(**parameter)


def test_model_parameters_are_read_only():
    model = StreamingIsolationForest(n_trees=7)
    for name, value in model._get_params().items():
        if name != "n_jobs":
            with pytest.raises(AttributeError, match=f"`{name}` is read-only"):
                setattr(model, name, value)
    model.mutate({"n_jobs": 2})
    with pytest.raises(SettingsError, match="`n_jobs` 0"):
        model.n_jobs = 0
    clone = model.clone({"sample_size": 64})
    assert (clone.n_trees, clone.sample_size, clone.n_jobs) == (7, 64, 2)


def test_max_features_limits_each_tree():
    ensemble = train_forest(
        generate_gaussian_rows(500, 8), max_features=2, n_trees=1, scoring="classic"
    )._ensemble
    thresholds, key_indices, _ = ensemble._trees
    assert len(set(key_indices[1:][thresholds[1:] < 2**64 - 1] // 2)) == 2


def test_thread_count_does_not_change_scores():
    rows = generate_gaussian_rows(30_000, 5)
    model = train_forest(rows, n_jobs=3)
    assert model.score_many(rows).tolist() == model.score_many(rows, n_jobs=1).tolist()


def test_threads_may_share_a_forest():
    model, rows = StreamingIsolationForest(), generate_gaussian_rows(6000, 3)

    def process_part(part):
        return (
            score_and_learn_events(model, convert_to_events(part[:1000]))
            + model.score_learn_many(part[1000:]).tolist()
        )

    with ThreadPoolExecutor(4) as pool:
        scores = np.array(list(pool.map(process_part, np.split(rows, 4))))
    assert (scores == 0).sum() < 110
    assert (scores < 0.9).all()
    learned = get_window_rows(pickle.loads(pickle.dumps(model))._ensemble)
    assert sorted(learned.tolist()) == sorted(rows.tolist())
