"""The event store, the exported trees and the rank mapping, each against a plain reference."""

import math

import numpy as np
import pytest

from streamiforest import Detector
from streamiforest.feedback import event_store
from streamiforest.feedback.boosted_trees import (
    add_contributions,
    compute_log_odds,
    export_trees,
    fit_classifier,
)
from streamiforest.feedback.rank_mapping import (
    PRIOR_LOG_ODDS,
    convert_log_odds_to_surprisal,
    fit_rank_mapping,
)
from tests.detector.streams import generate_gaussian_events


def test_exported_trees_equal_the_classifier():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2000, 5)).astype(np.float32)
    features[rng.random(features.shape) < 0.1] = np.nan
    labels = (features[:, 0] * features[:, 1] > 1) | np.isnan(features[:, 2])
    features[:, 4] = np.nan
    classifier = fit_classifier(features, labels, 3)
    trees = export_trees(classifier, log_odds_offset=-2.0)
    log_odds = [compute_log_odds(trees, row) for row in features]
    assert log_odds == pytest.approx(classifier.decision_function(features) - 2, abs=1e-4)
    contributions = np.zeros(5)
    add_contributions(trees, features[0], contributions)
    root_log_odds = trees["log_odds"][:, 0].sum()
    assert contributions.sum() + root_log_odds == pytest.approx(log_odds[0], abs=1e-4)


def test_rank_mapping_keeps_the_distribution_of_p_values():
    rng = np.random.default_rng(0)
    surprisals, log_odds = rng.exponential(size=20_000), rng.normal(-6, 3, 20_000)
    mapping = fit_rank_mapping(log_odds, surprisals, surprisals / 20)
    p_values = np.exp([-convert_log_odds_to_surprisal(mapping, value) for value in log_odds])
    for rate in (0.001, 0.01, 0.1):
        expected_rate = (np.exp(-surprisals) <= rate).mean()
        assert (p_values <= rate).mean() == pytest.approx(expected_rate, rel=0.15)
    identity = fit_rank_mapping(PRIOR_LOG_ODDS + surprisals, surprisals, surprisals / 20)
    for surprisal in (0.5, 5.0, 50.0):
        assert convert_log_odds_to_surprisal(identity, PRIOR_LOG_ODDS + surprisal) == pytest.approx(
            surprisal
        )


def test_large_tie_is_not_given_a_small_p_value():
    surprisals = np.random.default_rng(0).exponential(size=10_000)
    mapping = fit_rank_mapping(np.repeat([-9.0, -1.0], [9000, 1000]), surprisals, surprisals / 20)
    assert math.exp(-convert_log_odds_to_surprisal(mapping, -1.0)) == pytest.approx(0.1, rel=0.1)


def test_store_is_bounded_and_keeps_alerts_longest(monkeypatch):
    monkeypatch.setattr(event_store, "MAX_EVENT_COUNT", 2000)
    events = [{"id": i, **event} for i, event in enumerate(generate_gaussian_events(10_000))]
    detector = Detector(event_id="id")
    verdicts = detector.process_many(events[:7000])
    restored = Detector.from_bytes(detector.to_bytes())
    verdicts += detector.process_many(events[7000:])
    restored.process_many(events[7000:])
    stored_ids = {index for index in range(10_000) if detector.has_event(index)}
    assert stored_ids == {index for index in range(10_000) if restored.has_event(index)}
    assert len(stored_ids) == 2000
    assert stored_ids >= {index for index, verdict in enumerate(verdicts) if verdict.is_anomaly}
    assert stored_ids >= set(range(8500, 10_000))
    assert not detector.learn_label(min(set(range(10_000)) - stored_ids), True)


def test_repeated_id_names_its_latest_event():
    events = [{"id": i % 50 or None, **e} for i, e in enumerate(generate_gaussian_events(500))]
    detector = Detector(event_id="id")
    detector.process_many(events)
    detector = Detector.from_bytes(detector.to_bytes())
    detector.learn_label(7, True)
    stored_events = detector._pipeline.labels.store.events
    assert stored_events["event_index"][stored_events["label"] == 1].tolist() == [457]
