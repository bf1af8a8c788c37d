"""Saving, loading, copying and forking."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading

import pytest

from streamiforest import Detector, SnapshotError, StreamingIsolationForest
from streamiforest.forest import Ensemble
from tests.forest.streams import (
    convert_to_events,
    create_ensemble,
    generate_gaussian_rows,
    insert_missing_values,
    process_rows,
    train_forest,
)


@pytest.mark.slow
@pytest.mark.parametrize("learned_count", [0, 1, 95, 777, 20_001])
@pytest.mark.parametrize("window_size", [300, 50_000])
def test_loaded_or_copied_forest_continues_bit_for_bit(tmp_path, learned_count, window_size):
    stream = convert_to_events(
        insert_missing_values(generate_gaussian_rows(learned_count + 600, 3), 0.1)
    )
    stream = [x | {("late", i // 5): 1, ("later", i // 200): i % 7} for i, x in enumerate(stream)]
    model = StreamingIsolationForest(window_size=window_size, seed=None)
    for x in stream[:learned_count]:
        model.learn_one(x)
    model.save(tmp_path / "forest")
    loaded = StreamingIsolationForest.load(tmp_path / "forest")
    replicas = loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    expected = [model.score_learn_one(x) for x in stream[learned_count:]]
    for replica in replicas:
        assert [replica.score_learn_one(x) for x in stream[learned_count:]] == expected
        assert repr(replica) == repr(model)


def test_corrupt_and_foreign_files_are_rejected(tmp_path):
    path = tmp_path / "forest"
    train_forest(generate_gaussian_rows(200, 2)).save(path)
    data = path.read_bytes()
    altered = data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]
    cases = {"truncated": data[:-9], "checksum": altered, "holds a": Detector().to_bytes()}
    for message, content in cases.items():
        path.write_bytes(content)
        with pytest.raises(SnapshotError, match=message):
            StreamingIsolationForest.load(path)


def test_unserializable_feature_name_is_rejected(tmp_path):
    model = StreamingIsolationForest()
    model.learn_one({frozenset("a"): 1})
    with pytest.raises(SnapshotError, match="frozenset"):
        model.save(tmp_path / "forest")


@pytest.mark.parametrize(
    ("array_name", "field_name", "value", "message"),
    [
        ("status", "next_tree_index", 100, r"next_tree_index has \[100\]; expected 0 to 99"),
        ("status", "row_count", 7, r"window_rows has shape \(200, 2\); expected \(7, 2\)"),
        ("columns", "learned_weight", -1, r"learned_weight has \[-1.0, -1.0\]"),
        ("slots", "scale", float("nan"), "slots.scale has NaN"),
        ("key_indices", ..., 4, "key_indices has .*4.*; expected 0 to 3"),
    ],
)
def test_invalid_state_error_names_field_and_value(array_name, field_name, value, message):
    ensemble = create_ensemble(2)
    process_rows(ensemble, generate_gaussian_rows(200, 2))
    state = ensemble.export_state()
    getattr(state, array_name)[field_name] = value
    with pytest.raises(SnapshotError, match=message):
        Ensemble.from_state(state)


@pytest.mark.slow
def test_corrupted_snapshots_never_take_a_kernel_out_of_bounds():
    command = [sys.executable, "-m", "tests.forest.fuzz_snapshots", "600"]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    assert 100 < int(subprocess.check_output(command, env=environment, timeout=900)) < 500


@pytest.mark.slow
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_fork_gets_a_consistent_forest_while_a_thread_is_learning():
    rows = generate_gaussian_rows(20_000, 3)
    model, stop_event = train_forest(rows), threading.Event()

    def learn_until_stopped():
        while not stop_event.wait(0.001):
            model.learn_many(rows)

    def score_in_child():
        assert model.score_many(rows, n_jobs=2).mean() < model.score_one({0: 9, 1: 9, 2: 9})

    thread = threading.Thread(target=learn_until_stopped)
    thread.start()
    try:
        for _ in range(3):
            child = multiprocessing.get_context("fork").Process(target=score_in_child, daemon=True)
            child.start()
            child.join(60)
            assert child.exitcode == 0
    finally:
        stop_event.set()
        thread.join()
