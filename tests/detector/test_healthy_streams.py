"""At default settings, a stream without anomalies alerts at about the requested rate."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from streamiforest import Detector
from tests.detector.streams import compute_alert_rate

pytestmark = pytest.mark.slow

START_TIME = 1_709_510_400  # a Monday, 27 days before Europe's clock change
MINUTES = np.arange(30 * 1440)
DAYS = MINUTES / 1440
DAILY_LOAD = 1 + 0.6 * np.sin(2 * np.pi * DAYS)
FIRST_MEASURED_INDEX = 14 * 1440


def generate_autoregression(noise, coefficient):
    values = [0.0]
    for step in noise[1:].tolist():
        values.append(coefficient * values[-1] + step)
    return np.array(values)


def generate_job(first_minute, last_minute):
    return 65 * ((first_minute <= MINUTES % 1440) & (last_minute >= MINUTES % 1440))


def convert_to_timed_events(values):
    return [{"ts": START_TIME + 60 * i, "value": value} for i, value in enumerate(values.tolist())]


GENERATORS = {
    "white noise": lambda noise: 30 + 3 * noise,
    "random walk": lambda noise: generate_autoregression(noise, 1.0),
    "autoregression": lambda noise: generate_autoregression(noise, 0.99),
    "growth": lambda noise: 100 * 1.01**DAYS + 3 * noise,
    "steep trend": lambda noise: 0.01 * MINUTES + noise,
    "quiet weekends": lambda noise: DAILY_LOAD * np.where(DAYS % 7 >= 5, 40, 100) + 3 * noise,
    "nightly job": lambda noise: 20 + generate_job(120, 149) + 2 * noise,
    "nightly job within bins": lambda noise: 20 + generate_job(127, 152) + 2 * noise,
    "becomes constant": lambda noise: np.where(DAYS < 3, 50 + 5 * noise, 0.0),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_healthy_series_keeps_the_alert_rate(name):
    values = GENERATORS[name](np.random.default_rng(7).normal(size=len(MINUTES)))
    verdicts = Detector(time="ts").process_many(convert_to_timed_events(values))
    verdicts = verdicts[FIRST_MEASURED_INDEX:]
    assert compute_alert_rate(verdicts) <= 0.02
    assert name == "becomes constant" or compute_alert_rate(verdicts) >= 0.004
    assert min(verdict.p_value for verdict in verdicts) > 1e-7


def test_nightly_job_is_learned_and_flagged_at_another_hour():
    values = 20 + generate_job(120, 149) + np.random.default_rng(0).normal(0, 2, len(MINUTES))
    usual, moved = 9 * 1440 + 120, 9 * 1440 + 800
    values[moved : moved + 30] += 65
    verdicts = Detector(time="ts").process_many(convert_to_timed_events(values[: 10 * 1440]))
    assert compute_alert_rate(verdicts[usual : usual + 30]) <= 0.1
    assert compute_alert_rate(verdicts[moved : moved + 30]) == 1
    assert any(verdict.severity for verdict in verdicts[moved : moved + 30])


def test_season_follows_local_time_across_a_clock_change():
    rng, zone, events = np.random.default_rng(0), ZoneInfo("Europe/Berlin"), []
    for seconds in range(START_TIME + 17 * 86_400, START_TIME + 30 * 86_400, 300):
        time = datetime.fromtimestamp(seconds, UTC).astimezone(zone)
        events.append(
            {"ts": time.isoformat(), "rps": rng.normal(20 + 80 * (9 <= time.hour < 17), 5)}
        )
    verdicts = Detector(time="ts").process_many(events)
    assert compute_alert_rate(verdicts[10 * 288 :]) <= 0.025  # an hour's error would flag 8%


def test_fleet_keeps_the_alert_rate():
    rng, host_count, events = np.random.default_rng(0), 4, []
    totals = [0] * host_count
    for minute in range(0, 18 * 1440, 2):
        load = 100 * DAILY_LOAD[minute] * (0.6 if DAYS[minute] % 7 >= 5 else 1)
        for host in range(host_count):
            request_rate = rng.normal(load * (1 + host / 4), 5)
            totals[host] += int(120 * request_rate)
            events.append(
                {
                    "ts": START_TIME + 60 * minute,
                    "host": f"host-{host}",
                    "version": f"v1.{int((DAYS[minute] + 5.5) // 7)}-rc",
                    "cpu": rng.normal(5 + request_rate / 4, 2),
                    "request_total": totals[host],
                    "disk_used": round(30 + 0.2 * DAYS[minute] + rng.normal(0, 0.01), 2),
                }
            )
    verdicts = Detector(time="ts", by="host").process_many(events)
    assert 0.003 <= compute_alert_rate(verdicts[14 * 720 * host_count :]) <= 0.02


@pytest.mark.parametrize("seed", range(4))
def test_uniform_noise_keeps_a_low_alert_rate(seed):
    values = np.random.default_rng(seed + 20).random((100_000, 1))
    verdicts = Detector(alert_rate=0.001, seed=seed).process_many(values)
    assert 0.0007 <= compute_alert_rate(verdicts) <= 0.0014


def test_exactly_periodic_values_never_drift_into_alerts():
    verdicts = Detector().process_many(np.arange(90_000.0)[:, None] % 23 * 3 % 7)
    assert compute_alert_rate(verdicts[10_000:]) <= 0.01
