import math

import numpy as np
import pytest

from streamiforest import Detector
from streamiforest.detector import keyed_models
from tests.detector.streams import (
    compute_alert_rate,
    generate_fleet_events,
    generate_purchases,
)


def test_each_host_keeps_its_own_counter():
    random, totals, events = np.random.default_rng(0), [0, 10**6, 5 * 10**7], []
    for i in range(4000):
        totals[i % 3] += int(random.poisson(50))
        events.append({"host": f"h{i % 3}", "sent": totals[i % 3]})
    for settings in ({"by": "host"}, {"entities": ["host"]}):
        detector = Detector(**settings)
        assert compute_alert_rate(detector.process_many(events)) < 0.015
        assert detector.field_roles["sent"] == "counter"
        reason = detector.process_one({"host": "h0", "sent": totals[0] + 900}).reasons[0]
        assert reason.text.startswith("sent rose by 900")


def test_counters_of_hosts_that_started_together_are_not_read_as_one_counter():
    random, totals, events = np.random.default_rng(0), [0] * 20, []
    for i in range(6000):
        totals[i % 20] += int(random.normal(6000, 100))
        events.append({"host": f"h{i % 20}", "sent": totals[i % 20]})
    detector = Detector(by="host")
    detector.process_many(events)
    reason = detector.process_one({"host": "h0", "sent": totals[0] + 50}).reasons[0]
    assert reason.text.startswith("sent rose by 50;")


def test_models_of_one_size_share_their_temporary_arrays():
    detector = Detector(by="host", series=False)
    detector.process_many(generate_fleet_events(1000, 4))
    for pipeline in (detector._pipeline, Detector.from_bytes(detector.to_bytes())._pipeline):
        models = [pipeline.shared_model, *pipeline.keyed_models._models.values()]
        assert len(models) == 5
        assert len({id(model.forest._buffers) for model in models}) == 1


def test_each_key_is_scored_by_its_own_model():
    detector = Detector(by="host")
    detector.process_many(generate_fleet_events(3000, 4))
    assert not detector.process_one({"host": "h2", "cpu": 40}).is_anomaly
    reason = detector.process_one({"host": "h1", "cpu": 40}).reasons[0]
    assert reason.typical == pytest.approx(20, abs=0.5)


def test_a_rare_key_is_scored_by_the_shared_model():
    detector = Detector(by="host")
    detector.process_many(generate_fleet_events(6000, 4))
    normal, outlier = detector.process_many({"host": "rare", "cpu": cpu} for cpu in (40, 900))
    assert (normal.warming_up, normal.is_anomaly, outlier.is_anomaly) == (False, False, True)


def test_rare_keys_use_little_memory_and_models_are_limited_to_max_keys():
    detector = Detector(by="host", max_keys=3)
    detector.process_many(generate_fleet_events(3000, 3))
    size = len(detector.to_bytes())
    assert not any(
        verdict.warming_up for verdict in detector.process_many(generate_fleet_events(8000, 8))
    )
    detector.process_many({"host": f"once{i}", "cpu": 1.0} for i in range(2000))
    assert len(detector._pipeline.keyed_models.export_state().models) == 3
    assert len(detector.to_bytes()) < 1.5 * size + 2000 * 300


def test_an_idle_keys_model_is_evicted():
    detector = Detector(by="host", max_keys=2)
    detector.process_many(generate_fleet_events(1000, 2))
    detector.process_many(
        {**e, "host": "new-" + e["host"]} for e in generate_fleet_events(1000, 2, seed=1)
    )
    assert detector.process_one({"host": "new-h0", "cpu": 20}).is_anomaly


def test_keys_get_models_when_more_arrive_in_rotation_than_buffers_can_hold(monkeypatch):
    monkeypatch.setattr(keyed_models, "_MIN_BUFFER_BUDGET_BYTES", 0)
    detector = Detector(by="host", max_keys=5)
    detector.process_many(generate_fleet_events(50 * 330, 50))
    assert detector.describe()["key_count"] == 5


def test_counters_are_found_among_a_thousand_hosts():
    steps = (
        np.random.default_rng(0).poisson(50, (6, 1000)).cumsum(axis=0)
        + 1000 * np.arange(1000) % 7919
    )
    detector = Detector(entities="host")
    detector.process_many(
        {"host": i % 1000, "sent": n} for i, n in enumerate(steps.ravel().tolist())
    )
    assert detector.field_roles["sent"] == "counter"


OUTLIERS = [4294967295, -1e100, math.inf]


@pytest.mark.parametrize("outlier", OUTLIERS)
def test_an_early_outlier_in_one_counter_does_not_affect_other_groups(outlier):
    events, totals = generate_purchases(4000, cards=50), {}
    events[1]["card"] = events[0]["card"]
    anomaly_indices = [i for i in range(2000, 4000, 50) if events[i]["amount"] < 100]
    for i, event in enumerate(events):
        spent = event["amount"] * (2 if i in anomaly_indices else 1)
        event["amount"] = totals[event["card"]] = totals.get(event["card"], 0) + spent
    events[1]["amount"] = outlier
    settings = {"ignore": "ts", "roles": {"amount": "counter"}, "alert_rate": 0.02}
    verdicts = Detector(entities="card", **settings).process_many(events)
    assert compute_alert_rate([verdicts[i] for i in anomaly_indices]) > 0.9
    assert compute_alert_rate(verdicts[2000:]) < 0.04
