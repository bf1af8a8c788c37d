"""Loops, batches, frames, River, threads and processes all reach the same path."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from river import anomaly, checks, compose, datasets

from streamiforest import Detector, EventError
from tests.detector.streams import (
    compute_alert_rate,
    convert_to_events,
    generate_gaussian_events,
    generate_payments,
)

SETTINGS = [
    {},
    {"time": "ts", "entities": ["card", "shop"], "max_entities": 60},
    {"time": "ts", "window": "4d", "series": True, "shingle": 3},
    {"by": "card", "entities": ["card"], "max_keys": 5, "grace_period": 20, "window": 300},
]


def generate_changing_schema(n):
    """A stream whose fields come and go."""
    events = generate_payments(n, step_seconds=600)
    for i, event in enumerate(events):
        event["daily"] = 10 * np.sin(i * np.pi / 72) + event["geo"]["km"]
        if i > n // 3:
            event["late"] = {"size": i % 13, "kind": "ab"[i % 2]}
        if i % 211 == 0:
            del event["card"], event["ts"]
    return events


@pytest.mark.parametrize("settings", SETTINGS)
def test_verdicts_do_not_depend_on_batch_boundaries(settings):
    events = generate_changing_schema(4000)
    loop, batched = Detector(**settings), Detector(**settings)
    expected = [loop.process_one(event) for event in events]
    boundaries = [0, *np.sort(np.random.default_rng(0).integers(4000, size=25)), 4000]
    parts = map(events.__getitem__, map(slice, boundaries, boundaries[1:], strict=False))
    assert [verdict for part in parts for verdict in batched.process_many(part)] == expected
    assert compute_alert_rate(expected) > 0


@pytest.mark.parametrize("settings", [*SETTINGS, {"threshold": 0.6, "event_id": "id"}])
def test_single_events_previews_and_batches_can_be_interleaved(settings):
    events, random = generate_changing_schema(3000), np.random.default_rng(0)
    detector, verdicts = Detector(**settings), []
    while remaining := events[len(verdicts) :]:
        part = remaining[: random.choice([1, 2, 9, 70])]
        if random.random() < 0.3:
            detector.evaluate_one(remaining[-1])
        is_batch = random.random() < 0.5
        verdicts += detector.process_many(part) if is_batch else map(detector.process_one, part)
    assert verdicts == Detector(**settings).process_many(events)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.slow
def test_score_one_matches_the_verdict_and_changes_no_state(settings):
    events = generate_changing_schema(3000)
    detector, reference = Detector(**settings), Detector(**settings)
    for event, verdict in zip(events, reference.process_many(events), strict=True):
        detector.score_one({"card": "unknown", "amount": 1e9, "shop": "new", "ts": 4e9, "z": 1})
        assert detector.score_one(event) == verdict.score
        assert detector.learn_one(event) is None
    assert detector.process_many(events) == reference.process_many(events)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.slow
def test_a_loaded_detector_continues_bit_for_bit(settings, tmp_path):
    events = generate_changing_schema(4000)
    detector, verdicts = Detector(**settings), []
    boundaries = [0, 0, 7, 100, 130, 256, 1000, 1400, 2999, 4000]
    for part in map(slice, boundaries, boundaries[1:], strict=False):
        verdicts += detector.process_many(events[part])
        detector.save(tmp_path / "state")
        detector = Detector.load(tmp_path / "state")
    assert verdicts == Detector(**settings).process_many(events)


def test_events_are_not_modified():
    events = generate_changing_schema(500)
    before = copy.deepcopy(events)
    Detector(**SETTINGS[1]).process_many(events)
    assert events == before


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_match_their_rows(frame):
    events = [
        {**e, "kind": "ab"[i % 2] if i % 9 else None}
        for i, e in enumerate(generate_gaussian_events(800))
    ]
    assert Detector().process_many(frame(events)) == Detector().process_many(events)


@pytest.mark.parametrize(
    "create_frame", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, pa.RecordBatch.from_pylist]
)
def test_process_frame_returns_the_verdicts_in_a_frame_of_the_same_kind(create_frame):
    events = generate_gaussian_events(5000) + generate_gaussian_events(1, center=50)
    frame = create_frame(events)
    result = Detector().process_frame(frame)
    assert type(result) is type(frame)
    expected_rows = [
        msgspec.structs.asdict(verdict)
        | {"reasons": " | ".join(reason.text for reason in verdict.reasons) or None}
        for verdict in Detector().process_many(events)
    ]
    assert pa.table(result).to_pylist() == expected_rows
    assert expected_rows[-1]["severity"] > 0


@pytest.mark.parametrize(
    "create_frame", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, pa.RecordBatch.from_pylist]
)
def test_process_frame_has_the_same_column_types_with_and_without_alerts(create_frame):
    events = generate_gaussian_events(500) + generate_gaussian_events(1, center=50)
    tables = [pa.table(Detector().process_frame(create_frame(events[:n]))) for n in (0, 5, 501)]
    assert [table["reasons"].null_count < len(table) for table in tables] == [False, False, True]
    assert tables[0].schema.types == tables[1].schema.types == tables[2].schema.types


@pytest.mark.parametrize("create_frame", [pl.LazyFrame, list])
def test_process_frame_refuses_other_types_and_learns_nothing(create_frame):
    detector = Detector()
    with pytest.raises(EventError, match="expected a data frame"):
        detector.process_frame(create_frame(generate_gaussian_events(5)))
    assert detector.n_events == 0


def test_process_frame_keeps_a_pandas_index():
    frame = pd.DataFrame(generate_gaussian_events(200), index=range(400, 0, -2))
    assert Detector().process_frame(frame).index.equals(frame.index)


def test_a_matrix_matches_its_rows():
    matrix = np.random.default_rng(0).normal(size=(700, 3))
    assert Detector().process_many(matrix) == Detector().process_many(convert_to_events(matrix))


def test_try_many_skips_invalid_events():
    events = generate_gaussian_events(700)
    mixed = list(events)
    for index in (600, 257, 256, 256, 100, 99, 0):
        mixed.insert(index, "not an event")
    results = Detector().try_many(mixed)
    assert [isinstance(r, EventError) for r in results] == [type(e) is str for e in mixed]
    assert [r for r in results if not isinstance(r, EventError)] == Detector().process_many(events)


def test_process_many_stops_at_a_bad_event_as_a_loop_would():
    detector = Detector()
    with pytest.raises(EventError, match="event 300: an event is an object"):
        detector.process_many([*generate_gaussian_events(300), None, *generate_gaussian_events(5)])
    assert detector.n_events == 300


def test_times_can_be_passed_in_place_of_a_field():
    events = generate_payments(2000)
    times = [event["ts"] for event in events]
    passed = Detector(window="6h", ignore="ts").process_many(events, times)
    assert passed == Detector(window="6h", time="ts").process_many(events)


def test_detector_works_in_river_pipelines():
    model = compose.Discard("x4") | anomaly.QuantileFilter(Detector(ignore=None).clone(), q=0.99)
    for event in generate_gaussian_events(1000):
        model.learn_one(event)
    far = model.score_one({"x0": 40, "x1": 0, "x2": 0, "x3": 0})
    assert model["QuantileFilter"].classify(far)
    assert Detector(entities=["card"]).clone({"seed": 3}).settings.entities == ("card",)


def test_pickles_and_copies_continue_alike():
    detector = Detector(entities="card")
    detector.process_many(generate_payments(500))
    copies = [pickle.loads(pickle.dumps(detector)), copy.deepcopy(detector)]
    expected = detector.process_many(generate_payments(500, seed=1))
    assert [reference.process_many(generate_payments(500, seed=1)) for reference in copies] == [
        expected
    ] * 2


def test_threads_each_get_the_verdict_on_their_own_event():
    detector = Detector()
    detector.process_many(generate_gaussian_events(2000))

    def score_events(thread):
        for i, event in enumerate(generate_gaussian_events(1500, seed=thread)):
            if i % 250:
                detector.score_one(event)
                detector.process_one(event)
            else:
                value = 1000.0 * (thread + 1) + i
                assert detector.process_one({**event, "x0": value}).reasons[0].value == value

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(score_events, range(4)))
    assert detector.n_events == 8000
    assert (
        compute_alert_rate(
            Detector.from_bytes(detector.to_bytes()).process_many(generate_gaussian_events(3000))
        )
        < 0.02
    )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_is_scoring_gets_a_working_detector():
    detector, events, done = Detector(), generate_gaussian_events(500), threading.Event()
    detector.process_many(events)

    def score_events():
        while not done.wait(0.001):
            detector.process_many(events)

    thread = threading.Thread(target=score_events)
    thread.start()
    try:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(
                target=detector.process_many, args=[events], daemon=True
            )
            child.start()
            child.join(60)
            assert child.exitcode == 0
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
def test_detector_passes_rivers_estimator_checks(monkeypatch):
    monkeypatch.setattr(datasets, "CreditCard", datasets.Shuttle)  # the first needs a download
    checks.check_estimator(Detector())


def test_a_loaded_detector_can_be_cloned():
    loaded = Detector.from_bytes(Detector(entities="card").to_bytes())
    assert loaded.clone().settings == loaded.settings


def test_a_generator_may_reuse_its_dict_or_fail():
    events, detector = generate_gaussian_events(900), Detector()

    def yield_reused_dict():
        event = {}
        for each in events:
            event.update(each)
            yield event

    def yield_then_fail():
        yield from events
        raise ConnectionError

    assert Detector().process_many(yield_reused_dict()) == Detector().process_many(events)
    times = range(len(events))
    assert Detector().process_many(yield_reused_dict(), times) == Detector().process_many(
        events, times
    )
    with pytest.raises(ConnectionError):
        detector.process_many(yield_then_fail())
    assert detector.n_events == len(events)
    with pytest.raises(ConnectionError):
        detector.process_many(yield_then_fail(), range(1000))
    assert detector.n_events == 2 * len(events)
    with pytest.raises(EventError, match="900 events but 5 times"):
        detector.process_many(iter(events), range(5))
    assert detector.n_events == 2 * len(events)
