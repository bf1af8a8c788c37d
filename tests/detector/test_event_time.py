import pytest

from streamiforest import Detector, SettingsError
from tests.detector.streams import (
    DAY,
    START_TIME,
    add_times,
    compute_alert_rate,
    generate_gaussian_events,
)


@pytest.mark.parametrize("step_seconds", [0.1, 2])
@pytest.mark.slow
def test_time_window_expires_events_at_any_event_rate(step_seconds):
    hour = int(3600 / step_seconds)
    events = add_times(
        generate_gaussian_events(hour, 2)
        + generate_gaussian_events(5 * hour // 2, 2, seed=1, center=20),
        step_seconds,
    )
    detector = Detector(time="ts", window="1h")
    detector.process_many(events[: hour + hour // 4])
    old, new = {"x0": 0, "x1": 0}, {"x0": 20, "x1": 20}
    assert detector.score_one(old) < detector.score_one(new)
    detector.process_many(events[hour + hour // 4 :])
    assert detector.process_one(old).is_anomaly
    assert detector.window_span == pytest.approx(3600)
    assert len(detector.to_bytes()) < 3 * 2**20


def test_window_span_of_a_slow_stream_matches_the_retained_rows():
    detector = Detector(time="ts", window="1h")
    detector.process_many(add_times(generate_gaussian_events(3000), 60))
    row_count = len(detector._pipeline.shared_model.forest.export_state().window_rows)
    assert detector.window_span == pytest.approx(60 * row_count, rel=0.02)


def test_window_span_is_reported_for_a_count_window():
    detector = Detector(time="ts")
    detector.process_many(add_times(generate_gaussian_events(20_000), 1e-4))
    assert detector.window_span == pytest.approx(0.8192, rel=0.02)
    assert Detector().window_span is None


def test_time_window_requires_times():
    with pytest.raises(SettingsError, match="name the time field"):
        Detector(window="6h").process_one({"x": 1})


@pytest.mark.parametrize(
    "corrupt_time",
    [
        lambda i, ts: ts - 5 * DAY * (i % 10 == 0),
        lambda i, ts: ts - ts % 600,
        lambda i, ts: START_TIME,
        lambda i, ts: None if i % 3 else ts,
        lambda i, ts: ts + 9000 * DAY * (i % 500 == 0),
        lambda i, ts: ts + 9000 * DAY * (i % 1000 > 980),
        lambda i, ts: ts + 9000 * DAY * (i // 100 % 2),
        lambda i, ts: ts + 90 * DAY * (i // 5000),
    ],
    ids="late coarse repeated missing future future-runs two-clocks silences".split(),  # noqa: SIM905
)
def test_corrupt_times_leave_alerts_unaffected(corrupt_time):
    events = add_times(generate_gaussian_events(20_000, 3), 5)
    for i, event in enumerate(events):
        event |= {"ts": corrupt_time(i, event["ts"]), "x0": event["x0"] + 12 * (i % 997 == 996)}
    detector = Detector(time="ts", window="6h")
    verdicts = detector.process_many(events)
    assert compute_alert_rate(verdicts[996::997]) == 1
    assert 0.006 < compute_alert_rate(verdicts) < 0.015
    assert not any(verdict.warming_up for verdict in verdicts[100:])


def test_far_future_times_do_not_extend_window_span():
    events = add_times(generate_gaussian_events(3000), 1)
    for event in events[1500:1530]:
        event["ts"] += 9000 * DAY
    detector = Detector(time="ts")
    detector.process_many(events)
    assert detector.window_span == pytest.approx(3000, rel=0.2)
