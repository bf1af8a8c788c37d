import math

import numpy as np
import pytest

from streamiforest import Detector
from streamiforest.features.seasonality import estimate_period
from tests.detector.streams import DAY, START_TIME, compute_alert_rate, generate_gaussian_events


def generate_daily_peaks(day_count, seed=0, step_seconds=300):
    seconds = np.arange(0, day_count * DAY, step_seconds)
    peak = 40 * np.exp(-(((seconds % DAY) / 3600 - 14) ** 2) / 8)
    values = 20 + peak + np.random.default_rng(seed).normal(0, 2, len(seconds))
    return [
        {"ts": START_TIME + int(s), "load": float(v)} for s, v in zip(seconds, values, strict=True)
    ]


def test_daytime_value_at_night_is_flagged():
    *history, event = generate_daily_peaks(14)
    detector = Detector(time="ts")
    detector.process_many(history)
    reason = detector.process_one(event | {"load": 50}).reasons[0]
    assert "at this time of day" in reason.text
    assert reason.typical == pytest.approx(20, abs=3)


FAULTS = {
    "spike": lambda values: np.r_[values[0] + 30, values[1:]],
    "level": lambda values: values + 8,
    "flat": lambda values: np.full(len(values), values[0]),
    "noise": lambda values: values + np.random.default_rng(1).normal(0, 6, len(values)),
    "missing peak": lambda values: np.random.default_rng(1).normal(20, 2, len(values)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_has_the_most_evidence_in_days(fault):
    events = generate_daily_peaks(16)
    start = 15 * 288 + (120 if fault == "missing peak" else 12)
    faulty = FAULTS[fault](np.array([event["load"] for event in events[start : start + 72]]))
    for event, value in zip(events[start:], faulty, strict=False):
        event["load"] = float(value)
    p_values = np.array([verdict.p_value for verdict in Detector(time="ts").process_many(events)])
    evidence = np.convolve(-np.log(p_values), np.ones(72), "valid")  # Fisher's method
    assert evidence[start] > evidence[start - 1500 : start - 72].max()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("length", "height"), [(12, 80), (24, 17)])
def test_a_nightly_job_that_fails_to_run_is_flagged(seed, length, height):
    rng = np.random.default_rng(seed)
    steps = np.arange(16 * 288)
    skipped = slice(15 * 288, 15 * 288 + length)
    job = np.where(steps % 288 < length, height * rng.normal(1, 0.05, len(steps)), 0)
    job[skipped] = 0
    values = job + rng.normal(10, 1, len(steps))
    events = [
        {"ts": START_TIME + 300 * i, "load": value} for i, value in enumerate(values.tolist())
    ]
    verdicts = Detector(time="ts", series=True, seed=seed).process_many(events)
    assert compute_alert_rate(verdicts[skipped]) > 0.8
    assert "at this time of day" in verdicts[skipped][-1].reasons[0].text


def test_a_series_finds_its_time_field():
    events = generate_daily_peaks(8)
    expected = Detector(series=True, time="ts").process_many(events)
    detector = Detector(series=True)
    assert detector.process_many(events) == expected
    assert not detector.process_one({**events[-1], "ts": "unreadable"}).warming_up


def test_shingles_flag_normal_values_in_a_new_order():
    values = np.sin(np.arange(5000) / 8) + np.random.default_rng(0).normal(0, 0.02, 5000)
    values[4900] = values[4900] - np.sign(values[4900])
    events = [{"v": value} for value in values.tolist()]
    assert not Detector(series=False).process_many(events)[4900].is_anomaly
    assert Detector(shingle=3).process_many(events)[4900].is_anomaly


def test_a_fleets_series_finds_the_time_that_its_hosts_share():
    events = [{**event, "host": host} for event in generate_daily_peaks(2) for host in "abcd"]
    detector = Detector(by="host", series=True)
    detector.process_many(events)
    assert detector.window_span == pytest.approx(2 * DAY, rel=0.25)


OUTLIERS = [4294967295, -1e100, math.inf]


def generate_daily_wave(day_count):
    steps = np.arange(288 * day_count)
    noise = np.random.default_rng(0).normal(0, 2, len(steps))
    values = 100 + 30 * np.sin(steps * 2 * np.pi / 288) + noise
    return [{"ts": START_TIME + 300 * i, "load": value} for i, value in enumerate(values.tolist())]


@pytest.mark.parametrize("outlier", OUTLIERS)
@pytest.mark.parametrize("length", [1, 10])
def test_alert_rate_recovers_soon_after_outliers(outlier, length):
    events = generate_daily_wave(12)
    for event in events[2400 : 2400 + length]:
        event["load"] = outlier
    verdicts = Detector(series=True, time="ts").process_many(events)
    assert verdicts[2400].is_anomaly
    assert compute_alert_rate(verdicts[2400 + length + 32 :]) < 0.02


@pytest.mark.parametrize("outlier", OUTLIERS)
def test_daily_profile_is_robust_to_an_outlier(outlier):
    *history, event = generate_daily_wave(14)
    history[2400]["load"] = outlier
    detector = Detector(time="ts")
    detector.process_many(history)
    assert "at this time of day" in detector.process_one(event | {"load": 120}).reasons[0].text


@pytest.mark.parametrize("period", [7, 24, 50.3, 288, 1440])
def test_period_is_estimated(period):
    steps = np.arange(4096)
    values = np.sin(2 * np.pi * steps / period) ** 3 + steps / 4096
    values += np.random.default_rng(0).normal(0, 0.2, len(steps))
    assert estimate_period(values.astype(np.float32)) == pytest.approx(period, rel=0.005)


def test_white_noise_has_no_period():
    assert estimate_period(np.random.default_rng(0).normal(size=2048).astype(np.float32)) == 0


def test_season_is_found_without_times():
    *history, event = ({"load": event["load"]} for event in generate_daily_peaks(14))
    detector = Detector()
    detector.process_many(history)
    reason = detector.process_one(event | {"load": 50}).reasons[0]
    assert "at this point of its cycle" in reason.text
    assert reason.typical == pytest.approx(20, abs=3)


def test_independent_events_are_scored_as_without_series():
    events = generate_gaussian_events(3000)
    assert Detector().process_many(events) == Detector(series=False).process_many(events)


def test_each_field_and_key_is_decided_separately():
    rng, detector = np.random.default_rng(0), Detector(by="host")
    for index in range(1500):
        wave = 10 * math.sin(index / 30) + rng.normal()
        detector.process_one({"host": "a", "x": wave, "y": rng.normal()})
        detector.process_one({"host": "b", "x": rng.normal(), "y": wave})

    def has_forecast(host, field):
        verdict = detector.evaluate_one({"host": host, "x": 0.0, "y": 0.0} | {field: 500.0})
        return "expected" in verdict.reasons[0].text

    assert [has_forecast(host, field) for host in "ab" for field in "xy"] == [
        True,
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("time", ["ts", None])
def test_series_is_independent_of_batches_previews_and_snapshots(time):
    events = [
        {"host": host, "load": event["load"] * scale} | ({time: event["ts"]} if time else {})
        for event in generate_daily_peaks(9, step_seconds=1200)
        for host, scale in (("a", 1), ("b", -2))
    ]
    expected = Detector(time=time, by="host").process_many(events)
    detector, verdicts = Detector(time=time, by="host"), []
    for start in range(0, len(events), 97):
        first, *others = events[start : start + 97]
        detector.score_one(first | {"load": 1e6})
        verdicts += [detector.process_one(first), *detector.process_many(others)]
        detector = Detector.from_bytes(detector.to_bytes())
    assert verdicts == expected


def test_round_robin_index_has_no_season():
    detector = Detector()
    detector.process_many({"shard": index % 10} for index in range(1000))
    assert not detector.process_one({"shard": 4}).is_anomaly
