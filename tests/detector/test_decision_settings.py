"""Settings that change while a detector runs: rates, budgets, thresholds and rules."""

import inspect
import random
from collections import Counter
from datetime import datetime
from decimal import Decimal

import numpy as np
import pytest

from streamiforest import Detector, FieldWarning, Settings, SettingsError
from streamiforest.alerts.rules import SuppressionRules
from tests.detector.streams import (
    DAY,
    START_TIME,
    add_times,
    compute_alert_rate,
    generate_gaussian_events,
    generate_payments,
    get_scores,
)


def generate_daily_traffic(daily_counts, seed=0):
    """Events whose rate peaks at noon. One in 200 has an outlying amount."""
    rng = random.Random(seed)
    return [
        {
            "ts": START_TIME + DAY * (day + fraction),
            "amount": rng.gauss(50, 10) if rng.random() > 0.005 else rng.uniform(120, 400),
            "km": rng.gauss(10, 2),
            "channel": rng.choice(["web", "app", "test"]),
        }
        for day, count in enumerate(daily_counts)
        for fraction in sorted(rng.triangular() for _ in range(count))
    ]


def count_alerts_by_day(events, verdicts):
    pairs = zip(events, verdicts, strict=True)
    counts = Counter((event["ts"] - START_TIME) // DAY for event, v in pairs if v.is_anomaly)
    return [counts[day] for day in range(int(max(counts)) + 1)]


def test_constructor_matches_the_settings_and_their_defaults():
    assert set(inspect.signature(Detector).parameters) == set(Settings.__struct_fields__)
    assert Detector().settings == Settings()


def test_a_new_alert_rate_takes_effect_and_keeps_the_model():
    events = generate_gaussian_events(12_000)
    detector, unchanged = Detector(), Detector()
    detector.process_many(events[:4000])
    detector.alert_rate = 0.1
    detector = Detector.from_bytes(detector.to_bytes())
    verdicts, expected = detector.process_many(events[4000:]), unchanged.process_many(events)[4000:]
    assert detector.alert_rate == detector.clone().alert_rate == 0.1
    assert compute_alert_rate(verdicts) == pytest.approx(0.1, rel=0.2)
    assert get_scores(verdicts).tolist() == get_scores(expected).tolist()


def test_alert_rate_replaces_a_threshold_and_river_can_mutate_it():
    detector = Detector(threshold=0.9)
    detector.mutate({"alert_rate": 0.2})
    assert (detector.alert_rate, detector.threshold) == (0.2, None)


def test_model_settings_are_read_only():
    detector = Detector()
    with pytest.raises(AttributeError, match="`window` is a model setting"):
        detector.window = 100
    with pytest.raises(SettingsError, match="`n_trees` is a model setting"):
        detector.update_settings(alert_rate=0.2, n_trees=5)
    assert detector.settings == Settings()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alert_rate": 0.9}, "`alert_rate` 0.9"),
        ({"alert_rate": "100 a day"}, "such as '100/d'"),
        ({"incident_rate": "0/d"}, "`incident_rate` '0/d'"),
        ({"alert_rate": "5/h"}, "is in event time: set `time`"),
        ({"alert_rate": 0.2, "suppress": "amount <"}, "Syntax error"),
        ({"suppress": "lower(shop) == 'a'"}, "no function 'lower'"),
        ({"suppress": "amount + 1"}, "not a condition"),
        ({"suppress": "a || " * 500 + "b"}, "more than 2,000 characters"),
    ],
)
def test_an_invalid_change_is_refused_and_changes_nothing(changes, message):
    detector = Detector()
    detector.process_many(generate_gaussian_events(150))
    before = detector.to_bytes()
    with pytest.raises(SettingsError, match=message):
        detector.update_settings(**changes)
    assert detector.to_bytes() == before


def test_a_budget_needs_times():
    with pytest.raises(SettingsError, match="`alert_rate` '100/d' is in event time"):
        Detector("100/d").process_one({"amount": 1})


@pytest.mark.parametrize("suppress", [None, "channel != 'web'"])
def test_a_budget_holds_as_traffic_changes_and_goes_to_the_outliers(suppress):
    events = generate_daily_traffic([3000] * 6 + [6000] * 4 + [2000] * 4)
    verdicts = Detector("60/d", time="ts", suppress=suppress).process_many(events)
    assert all(35 <= count <= 85 for count in count_alerts_by_day(events, verdicts)[2:])
    assert sum(count_alerts_by_day(events, verdicts)[2:]) == pytest.approx(12 * 60, rel=0.07)
    outliers = [
        verdict
        for event, verdict in zip(events[6000:], verdicts[6000:], strict=True)
        if event["amount"] > 120 and (suppress is None or event["channel"] == "web")
    ]
    assert compute_alert_rate(outliers) > 0.9


@pytest.mark.parametrize("silent_day_count", [2, 30, 300])
def test_a_silence_saves_no_budget(silent_day_count):
    events = generate_daily_traffic([3000] * 4 + [0] * silent_day_count + [3000] * 2)
    counts = count_alerts_by_day(events, Detector("100/d", time="ts").process_many(events))
    assert all(70 <= count <= 120 for count in counts[-2:])


@pytest.mark.parametrize("window", [8192, "6h"])
def test_a_budget_counts_regular_gaps_whatever_the_window(window):
    events = generate_daily_traffic([2000] * 8)
    for event in events:  # eight hours of traffic a day
        event["ts"] -= (event["ts"] - START_TIME) % DAY * 2 / 3
    verdicts = Detector("100/d", time="ts", window=window).process_many(events)
    assert all(70 <= count <= 120 for count in count_alerts_by_day(events, verdicts)[3:])


@pytest.mark.parametrize("initial_rate", [0.001, 0.1, "10/d"])
def test_a_budget_holds_when_set_on_a_running_detector(initial_rate):
    events, detector = generate_daily_traffic([3000] * 6), Detector(initial_rate, time="ts")
    detector.process_many(events[:9000])
    detector.alert_rate = "100/d"
    counts = count_alerts_by_day(events[9000:], detector.process_many(events[9000:]))
    assert all(70 <= count <= 120 for count in counts[3:])


def test_a_budget_survives_a_run_of_future_times():
    events = generate_daily_traffic([3000] * 7)
    misdated = [e | {"ts": e["ts"] + 20 * DAY * (9000 <= i < 9010)} for i, e in enumerate(events)]
    counts = count_alerts_by_day(events, Detector("100/d", time="ts").process_many(misdated))
    assert all(70 <= count <= 120 for count in counts[3:])


def test_a_flood_cannot_exceed_the_budget():
    events = generate_daily_traffic([3000] * 5)
    for event in events[12_000:]:
        event["amount"] *= 1000
    verdicts = Detector("60/d", time="ts").process_many(events)
    assert 60 <= count_alerts_by_day(events, verdicts)[4] <= 2 * 60


def test_budget_share_divides_the_budget_and_is_saved():
    events, detector = generate_daily_traffic([3000] * 8), Detector("120/d", time="ts")
    detector.budget_share = 0.25
    verdicts = Detector.from_bytes(detector.to_bytes()).process_many(events)
    assert sum(count_alerts_by_day(events, verdicts)[2:]) == pytest.approx(6 * 30, rel=0.15)


@pytest.mark.slow
def test_budgets_and_rules_resume_exactly_at_any_batch_boundary():
    events = add_times(generate_payments(3000), 30)
    settings = {"alert_rate": "8/h", "time": "ts", "by": "shop", "suppress": "geo.country == 'FR'"}
    expected = list(map(Detector(**settings).process_one, events))
    detector, verdicts = Detector(**settings), []
    for start in range(0, 3000, 700):
        verdicts += detector.process_many(events[start : start + 700])
        detector = Detector.from_bytes(detector.to_bytes())
    assert verdicts == expected
    assert compute_alert_rate(verdicts) > 0.03


def test_suppressed_events_keep_their_scores_and_are_counted():
    events = generate_payments(3000)
    detector = Detector(0.05, suppress=["geo.country == 'NL'", "unknown_field > 1"])
    with pytest.warns(FieldWarning, match="unknown_field"):
        verdicts = detector.process_many(events)
    unsuppressed = Detector(0.05).process_many(events)
    is_match = [event["geo"]["country"] == "NL" for event in events]
    pairs = list(zip(unsuppressed, is_match, strict=True))
    assert [v.is_anomaly for v in verdicts] == [v.is_anomaly and not match for v, match in pairs]
    assert detector.suppressed_count == sum(v.is_anomaly and match for v, match in pairs) > 0
    assert get_scores(verdicts).tolist() == get_scores(unsuppressed).tolist()


@pytest.mark.parametrize(
    ("expression", "event", "expected"),
    [
        ("amount < 5.0", {"amount": 3}, True),
        ("amount < 5", {"amount": 7.5}, False),
        ("amount < 5.0", {"amount": None}, False),
        ("amount < 5.0", {"amount": "abc"}, False),
        ("amount != 5.0", {"amount": None}, False),
        ("geo.country == 'NL'", {"geo.country": "NL"}, True),
        ("geo.country != 'NL'", {"geo": {}}, False),
        ("path.startsWith('/health') && size(tags) == 1", {"path": "/healthz", "tags": [1]}, True),
        ("message.contains('end') && message.matches('^x+')", {"message": "x" * 900 + "end"}, True),
        ("tags.exists(tag, tag == 'test')", {"tags": ("a", "test")}, True),
        ("double(amount) < 5.0 && string(id) == '7'", {"amount": "3.5", "id": 7}, True),
        ("is_test", {"is_test": True}, True),
        ("is_test", {"is_test": 1}, False),
        ("is_test == true", {"is_test": "True"}, True),
        ("amount < 5", {"amount": "$3.50"}, True),
        ("latency > 1000", {"latency": "2000us"}, False),
        ("zip == '007' && id != 9007199254740993", {"zip": "007", "id": 2**53}, True),
        ("zip == '7'", {"zip": "007"}, False),
        ("'7' in tags && codes['a'] == '7'", {"tags": ["7"], "codes": {"a": "7"}}, True),
        ("note == 'room 5' && amount < 1e+2", {"note": "room 5", "amount": 3}, True),
        ("size(tags) - 1 == 0 && tags[0] == 4", {"tags": np.array([4])}, True),
        ("payload.amount < 5", {"payload": '{"amount": "3"}'}, True),
        ("payload.contains('amount')", {"payload": '{"amount": 3}'}, True),
        ("amount < 340", {"amount": {"scale": 2, "value": "AISo"}}, True),
        ("timestamp(ts).getHours() == 3", {"ts": "2024-03-05 03:20:00"}, True),
        ("timestamp(ts).getHours() == 3", {"ts": datetime(2024, 3, 5, 3, 20)}, True),
        ("timestamp(ts).getHours() == 3", {"ts": START_TIME + 3 * 3600}, True),
        ("timestamp(ts).getHours() == 3", {"ts": "soon"}, False),
        ("geo.city == 'Oslo' || fee < 2", {"geo.km": 1, "fee": 1}, True),
        ("!has(geo.city)", {"geo.km": 1}, True),
        ("geo.km == 1 && size(geo) == 2", {"geo": {"km": 1, "city": "Oslo"}}, True),
        ("geo.km == 1 && geo.size () == 2", {"geo": {"km": 1, "city": "Oslo"}}, True),
        ("geo.km == 1 && geo['city'] == 'Oslo'", {"geo.km": 1, "geo.city": "Oslo"}, True),
        ("geo.exists(key, key == 'km')", {"geo": {"km": 1}}, True),
        ("order.items[0].price < 5", {"order": {"items": [{"price": 3}]}}, True),
    ],
)
def test_rules_match_fields_as_events_hold_them(expression, event, expected):
    assert SuppressionRules([expression]).is_suppressed(event) is expected


@pytest.mark.parametrize(
    "expression",
    [
        "order.amount == 300",
        "300.0 == order.amount",
        "order.amount in [5, 300]",
        "!(order.amount != 300)",
        "order.amount * 2 > 599 && order.amount * 0.5 < 151",
        "order.amount / 200 > 1.2",
        "order.amount % 100 == 0 && fee * 1.5 > 1",
        "order.amount > fee",
        "order.amount == '300'",
        "order.amount in ['a', '300']",
        "order.amount.startsWith('30') && fee < 2",
    ],
)
def test_rules_do_not_depend_on_how_a_number_is_written(expression):
    rules = SuppressionRules([expression])
    for number_type in (int, float, str, Decimal, np.int32):
        assert rules.is_suppressed({"order": {"amount": number_type(300)}, "fee": number_type(1)})
        assert not rules.is_suppressed({"order.amount": number_type(1), "fee": number_type(1)})


def test_misspelt_field_in_a_rule_warns_after_warmup_and_when_the_rule_changes():
    message = "`suppress`: the input has no field 'amuont'.*did you mean 'amount'"
    detector = Detector(suppress="amuont < 5")
    with pytest.warns(FieldWarning, match=message):
        detector.process_many(generate_payments(150))
    with pytest.warns(FieldWarning, match=message):
        detector.suppress = ["amuont < 6"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{}, {"ignore": "geo"}, {"fields": "amount"}, {"by": "shop"}])
def test_rule_on_existing_fields_does_not_warn(settings):
    rule = "geo.country == 'NL' && shop != 'a' && items.exists(item, item == id)"
    rule += " && type(id) == string"
    detector = Detector(suppress=rule, **settings)
    assert len(detector.process_many(generate_payments(150))) == 150


def test_rule_reads_only_the_values_that_it_names():
    read_keys = []

    class RecordingEvent(dict):
        def __getitem__(self, key):
            read_keys.append(key)
            return super().__getitem__(key)

    event = RecordingEvent({"amount": 3, "geo.km": 1, "geo.city": "Oslo"})
    assert SuppressionRules(["geo.city.startsWith('O')"]).is_suppressed(event)
    assert read_keys == ["geo.city"]


def test_evaluate_one_gives_the_verdict_and_changes_nothing():
    *history, event = generate_payments(1500)
    detector = Detector("50/h", time="ts", entities="card", by="shop")
    detector.process_many(history)
    before, event = detector.to_bytes(), event | {"amount": 1e6}
    preview = detector.evaluate_one(event)
    assert detector.to_bytes() == before
    verdict = detector.process_one(event)
    assert preview.is_anomaly
    assert (preview.score, preview.reasons) == (verdict.score, verdict.reasons)


def test_describe_shows_an_entitys_baseline():
    events, detector = generate_payments(3000), Detector(entities="card")
    detector.process_many(events)
    amounts = [event["amount"] for event in events if event["card"] == "card-7"]
    card = detector.describe({"card": "card-7"})["entities"]["card"]
    assert card["event_count"] == len(amounts)
    assert card["baselines"]["amount"] == pytest.approx(sum(amounts) / len(amounts), rel=0.1)
    assert detector.describe({"card": "unknown"})["entities"]["card"]["baselines"] == {}
