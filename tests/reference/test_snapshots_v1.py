"""Snapshots written by commit a17eb4a open with all that they learned."""

import gzip
import json

import numpy as np
import pytest

from streamiforest import Detector, StreamingIsolationForest
from tests.reference.cases import CASES, generate_numbers, generate_payments
from tests.reference.write_snapshots_v1 import CONTINUED_COUNT, OUTPUT_DIRECTORY

GENERATORS = {name: case[0] for name, case in CASES.items()} | {"warmup": generate_payments}
INDEPENDENT_CASES = {"default", "numbers", "wide", "classic", "shingle"}
# Their series or seasonal features were replaced by forecasts.
SERIES_CASES = {"by", "series", "by_series"}
# Their forest column for correlated pairs was replaced by a score term, and they recalibrate.
ENTITY_CASES = {"entities", "by_entities"}


def read_fixture(name):
    snapshot = gzip.decompress((OUTPUT_DIRECTORY / f"{name}.state.gz").read_bytes())
    return snapshot, json.loads((OUTPUT_DIRECTORY / f"{name}.json").read_text())


def generate_continuation(generate_events, expected):
    return generate_events(expected["event_count"] + CONTINUED_COUNT)[expected["event_count"] :]


def assert_scores_continue(scores, expected_scores):
    """Scores move slightly once a subspace model is refitted, and where a value is missing."""
    assert scores[:5] == pytest.approx(expected_scores[:5], rel=1e-5)
    assert np.isclose(scores, expected_scores, rtol=1e-5, atol=0).mean() >= 0.9
    assert scores == pytest.approx(expected_scores, abs=0.005)


@pytest.mark.parametrize("name", GENERATORS)
def test_detector_snapshot_continues_as_released(name):
    snapshot, expected = read_fixture(name)
    detector = Detector.from_bytes(snapshot)
    assert detector.n_events == expected["event_count"]
    assert detector.field_roles == expected["field_roles"]
    assert detector.window_span == expected["window_span"]
    verdicts = detector.process_many(generate_continuation(GENERATORS[name], expected))
    scores = [verdict.score for verdict in verdicts]
    assert [score == 0 for score in scores] == [score == 0 for score in expected["scores"]]
    assert np.mean([verdict.is_anomaly for verdict in verdicts]) <= 0.1
    if name in INDEPENDENT_CASES:
        assert_scores_continue(scores, expected["scores"])
    elif name in ENTITY_CASES:
        assert np.corrcoef(scores, expected["scores"])[0, 1] > 0.9
    elif name not in SERIES_CASES:
        # Forecasts need 13 values of a field, and until then the model is as it was.
        assert scores[:13] == pytest.approx(expected["scores"][:13], rel=1e-5)


@pytest.mark.parametrize("name", sorted(GENERATORS.keys() - SERIES_CASES - ENTITY_CASES))
def test_snapshot_keeps_its_threshold_and_takes_the_new_default_of_series(name):
    snapshot, expected = read_fixture(name)
    detector = Detector.from_bytes(snapshot)
    assert detector.alert_threshold == expected["alert_threshold"]
    assert detector.series is None


@pytest.mark.parametrize("name", sorted(SERIES_CASES))
@pytest.mark.parametrize("event_count", [0, 20, 150])
def test_migrated_series_flags_an_outlier_while_forecasts_warm_up(name, event_count):
    snapshot, expected = read_fixture(name)
    events = generate_continuation(GENERATORS[name], expected)
    detector = Detector.from_bytes(snapshot)
    detector.process_many(events[:event_count])
    verdict = detector.process_one(events[event_count] | {"cpu": 150.0})
    assert verdict.is_anomaly
    assert verdict.reasons[0].field == "cpu"


def test_migrated_series_keeps_its_daily_profile():
    snapshot, expected = read_fixture("series")
    events = generate_continuation(GENERATORS["series"], expected)
    detector = Detector.from_bytes(snapshot)
    detector.process_many(events[:60])  # 15 hours, too few to learn a profile from
    reason = detector.process_one(events[60] | {"cpu": 150.0}).reasons[0]
    assert "at this time of day" in reason.text
    assert reason.typical == pytest.approx(events[60]["cpu"], abs=3)


@pytest.mark.parametrize("name", GENERATORS)
def test_migrated_snapshot_saves_and_resumes_exactly(name):
    snapshot, expected = read_fixture(name)
    events = generate_continuation(GENERATORS[name], expected)
    migrated = Detector.from_bytes(snapshot)
    resumed = Detector.from_bytes(migrated.to_bytes())
    assert resumed.process_many(events) == migrated.process_many(events)


def test_forest_snapshot_continues_as_released(tmp_path):
    snapshot, expected = read_fixture("forest")
    (tmp_path / "forest.state").write_bytes(snapshot)
    forest = StreamingIsolationForest.load(tmp_path / "forest.state")
    scores = []
    for event in generate_continuation(generate_numbers, expected):
        scores.append(forest.score_one(event))
        forest.learn_one(event)
    assert scores == pytest.approx(expected["scores"], rel=1e-5)
