import math
import re

import numpy as np
import pytest

from streamiforest import Detector
from streamiforest.features.entity_baselines import (
    BASELINE_DTYPE,
    POPULATION_DTYPE,
    standardize_and_update_baseline,
)
from streamiforest.statistics.record_arrays import create_records
from tests.detector.orders import generate_orders
from tests.detector.streams import (
    START_TIME,
    compute_alert_rate,
    convert_to_events,
    generate_payments,
    generate_purchases,
)


@pytest.mark.parametrize("time", ["ts", None])
def test_amount_anomalous_only_for_its_card_is_flagged(time):
    *history, event = generate_payments(6000)
    amounts = {past["card"]: past["amount"] for past in history}
    card = min(amounts, key=amounts.get)
    event |= {"card": card, "amount": 12 * amounts[card]}
    plain_detector, entity_detector = (
        Detector(ignore="card"),
        Detector(entities=["card"], time=time),
    )
    for detector in (plain_detector, entity_detector):
        detector.process_many(history)
    assert not plain_detector.process_one(event).is_anomaly
    reason = entity_detector.process_one(event).reasons[0]
    assert reason.field == "amount"
    assert reason.typical == pytest.approx(amounts[card], rel=0.5)
    assert "x this card's usual" in reason.text


@pytest.mark.parametrize("time", ["ts", None])
def test_burst_of_payments_is_flagged_with_its_span(time):
    events = generate_payments(6000, cards=300)
    detector = Detector(entities=["card"], time=time, fields=["amount", "geo"])
    detector.process_many(events)
    burst = [{**events[-1], "ts": events[-1]["ts"] + 6 * i} for i in range(1, 11)]
    reason = detector.process_many(burst)[-1].reasons[0]
    assert reason.field == "card"
    span = "60 seconds" if time else "10 events of the stream"
    assert reason.text.startswith(f"11 events in {span} for card")


OUTLIERS = [4294967295, -1e100, math.inf]


@pytest.mark.parametrize("outlier", OUTLIERS)
@pytest.mark.parametrize("outlier_index", [0, 1, 2])
def test_initial_outlier_does_not_corrupt_baselines(outlier, outlier_index):
    events = generate_purchases(4000)
    events[outlier_index]["amount"] = outlier
    anomaly_indices = [i for i in range(2000, 4000, 50) if events[i]["amount"] < 100]
    for i in anomaly_indices:
        events[i]["amount"] *= 2  # normal for other cards
    verdicts = Detector(entities="card", ignore="ts", alert_rate=0.02).process_many(events)
    assert compute_alert_rate([verdicts[i] for i in anomaly_indices]) > 0.9
    card_indices = [
        i for i in range(500, 4000) if events[i]["card"] == events[outlier_index]["card"]
    ]
    assert (
        compute_alert_rate([verdicts[i] for i in card_indices if i not in anomaly_indices]) < 0.15
    )


@pytest.mark.parametrize("outlier", OUTLIERS)
@pytest.mark.parametrize("outlier_index", [0, 1, 2, 10])
def test_new_card_recovers_from_an_outlier(outlier, outlier_index):
    events = generate_purchases(5000)
    card_events = events[2000::100]
    for event, amount in zip(card_events, np.random.default_rng(1).normal(60, 3, 30), strict=True):
        event |= {"card": "new", "amount": amount}
    card_events[outlier_index]["amount"] = outlier
    detector = Detector(entities="card", ignore="ts")
    verdicts = detector.process_many(events)[2000::100]
    assert verdicts[outlier_index].is_anomaly
    assert compute_alert_rate(verdicts[outlier_index + 3 :]) < 0.15
    reason = detector.process_one({"card": "new", "amount": 150}).reasons[0]
    assert reason.typical == pytest.approx(60, rel=0.05)


def test_entity_far_from_the_population_may_have_a_wide_spread():
    (population,), (small, large) = (
        create_records(1, POPULATION_DTYPE),
        create_records(2, BASELINE_DTYPE),
    )
    random = np.random.default_rng(0)
    for amount in [0.9e6, 1e6, 1.1e6] * 200:
        for normal in random.normal(100, 30, 20):
            standardize_and_update_baseline(small, population, normal)
        standardize_and_update_baseline(large, population, amount + random.normal(0, 1e4))
    assert large["center"] == pytest.approx(1e6, rel=0.01)


@pytest.mark.parametrize("outlier", [0, 4e9, None, START_TIME - 86_400, START_TIME + 86_400])
def test_outlying_first_time_affects_neither_bursts_nor_window_span(outlier):
    events = generate_purchases(4000)
    clean_detector, detector = (
        Detector(entities="card", time="ts"),
        Detector(entities="card", time="ts"),
    )
    clean_detector.process_many(events)
    events[0]["ts"] = outlier
    detector.process_many(events)
    assert detector.window_span == pytest.approx(clean_detector.window_span, rel=0.01)
    burst = [{**events[-1], "ts": events[-1]["ts"] + i} for i in range(1, 11)]
    reason = detector.process_many(burst)[-1].reasons[0]
    assert re.match(r"1\d events in \d+ (seconds|minutes) for card", reason.text)


@pytest.mark.parametrize("share", [0.02, 0.05, 0.1, 0.4])
def test_rarely_set_flag_keeps_its_spread(share):
    (population,), cards = create_records(1, POPULATION_DTYPE), create_records(100, BASELINE_DTYPE)
    for i, is_set in enumerate(np.random.default_rng(0).random(40_000) < share):
        standardize_and_update_baseline(cards[i % 100], population, float(is_set))
    assert cards["center"].mean() == pytest.approx(share, rel=0.15)
    _, pooled_deviation = standardize_and_update_baseline(
        cards[0], population, cards[0]["center"] + 1
    )
    assert 1 / pooled_deviation == pytest.approx(2 * share * (1 - share), rel=0.15)


@pytest.mark.parametrize("placeholder", [None, 0, "0001-01-01T00:00:00Z", "9999-12-31"])
def test_missing_times_cause_no_activity_alerts(placeholder):
    events = generate_purchases(6000)
    for event in events[3000:]:
        event["ts"] = placeholder
    verdicts = Detector(entities="card", time="ts", window="6h").process_many(events)[3000:]
    assert compute_alert_rate(verdicts) < 0.03
    assert not any(" for card " in reason.text for v in verdicts for reason in v.reasons)


def test_broken_ratio_outranks_a_large_order():
    events = generate_orders(5000)
    detector = Detector(entities="product")
    detector.process_many(events)
    event = events[-1] | {
        "quantity": 20.0,
        "total": 20 * events[-1]["total"] / events[-1]["quantity"],
    }
    normal, large, mispriced = (
        detector.evaluate_one(event | {name: factor * event[name] for name in names})
        for factor, names in [(1, ()), (30, ("quantity", "total")), (2, ("total",))]
    )
    assert not normal.is_anomaly
    assert mispriced.is_anomaly
    assert mispriced.score > large.score
    assert "a ratio of" in mispriced.reasons[0].text


def test_a_low_amount_does_not_alert_through_its_ratio_to_another_number():
    rng = np.random.default_rng(0)
    events = [
        {"card": card, "amount": amount, "fee": amount * rng.lognormal(-4, 0.03)}
        for card in rng.integers(100, size=5000).tolist()
        for amount in [rng.lognormal(3 + card / 50, 0.4)]
    ]
    for event in events[::100]:  # Refunds keep `amount` on a linear scale.
        event["amount"] = -500.0
    detector = Detector(entities="card", directions={"amount": "high"})
    detector.process_many(events)
    verdicts = [detector.evaluate_one(event | {"amount": 0.01}) for event in events[-99:]]
    assert not [r.text for v in verdicts for r in v.reasons if "a ratio of" in r.text]


def test_ratio_respects_directions():
    events = generate_orders(5000)
    detector = Detector(entities="product", directions={"total": "high", "quantity": "high"})
    detector.process_many(events)
    event = events[-1] | {
        "quantity": 20.0,
        "total": 20 * events[-1]["total"] / events[-1]["quantity"],
    }
    high, low = (detector.evaluate_one(event | {"total": f * event["total"]}) for f in (4, 1 / 4))
    assert [high.is_anomaly, low.is_anomaly] == [True, False]


def test_rounding_of_an_exact_ratio_is_no_reason():
    rng = np.random.default_rng(0)
    events = [
        {"product": index % 50, "litres": litres, "total": round(litres * (1.1 + index % 50), 2)}
        for index, litres in enumerate(rng.lognormal(3, 0.8, 6000).tolist())
    ]
    events[-1]["total"] *= 1.1
    verdicts = Detector(entities="product").process_many(events)
    has_ratio = [any("a ratio of" in reason.text for reason in v.reasons) for v in verdicts]
    assert np.flatnonzero(has_ratio).tolist() == [5999]


@pytest.mark.parametrize("number_count", [5, 11, 40])
def test_table_holds_as_many_entities_as_format_1(number_count):
    released_limit = min(4000, 4000 * 240 // (56 + 16 * number_count))
    rows = np.random.default_rng(0).normal(size=(released_limit, number_count))
    events = [event | {"card": index} for index, event in enumerate(convert_to_events(rows))]
    detector = Detector(entities="card", max_entities=4000)
    detector.process_many(events)
    assert detector.describe({"card": 0})["entities"]["card"]["event_count"] == 1


def test_runs_of_one_entitys_events_are_not_taken_for_a_series():
    rng = np.random.default_rng(0)
    events = [
        {"product": product, "quantity": rng.lognormal(level, 1), "price": rng.lognormal(level, 1)}
        for product, level in enumerate(rng.normal(3, 1.5, 60).tolist())
        for _ in range(100)
    ]
    verdicts = Detector(0.05, entities="product").process_many(events)[1000:]
    texts = [reason.text for verdict in verdicts for reason in verdict.reasons]
    assert len(texts) > 100
    assert [text for text in texts if "expected" in text] == []
