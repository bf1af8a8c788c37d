"""Every number in an entity's reason agrees with a naive recomputation from the input."""

import re
import statistics
from collections import Counter

import numpy as np
import pytest

from streamiforest import Detector
from tests.detector.orders import add_arrival_times, generate_orders

UNIT_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}
NUMBER = r"(-?[\d.]+(?:e[+-]?\d+)?)"
DURATION = rf"{NUMBER} (second|minute|hour|day)s?"
# Durations and rates have two significant digits.
ROUNDING = 0.05


@pytest.fixture(scope="module")
def explained_events():
    """Return each reason's text, with its event and the earlier events of the same product."""
    events, rng = generate_orders(8000), np.random.default_rng(2)
    for index in range(1000, 8000, 100):
        match index // 100 % 5:
            case 0:
                events[index]["total"] = round(events[index]["total"] * 3, 2)
            case 1:
                events[index] |= {"product": f"new-{index}", "quantity": 900.0, "total": 1049.99}
            case 2:
                events[index : index + 8] = [dict(events[index]) for _ in range(8)]
    for index in rng.integers(1000, 8000, 300):
        events[index]["quantity"] = None
    events = add_arrival_times(events, 120)
    verdicts = Detector(0.05, time="ts", entities="product").process_many(events)
    histories, explained = {}, []
    for event, verdict in zip(events, verdicts, strict=True):
        history = histories.setdefault(event["product"], [])
        explained += [(reason.text, event, list(history)) for reason in verdict.reasons]
        history.append(event)
    return explained


def find_matches(explained_events, pattern, min_count):
    matches = [
        (match.groups(), event, history)
        for text, event, history in explained_events
        if (match := re.search(pattern, text))
    ]
    assert len(matches) >= min_count
    return matches


def test_values_are_printed_exactly(explained_events):
    for (field, value), event, _ in find_matches(explained_events, rf"^(\w+) is {NUMBER}", 100):
        assert float(value) == event[field]
    assert find_matches(explained_events, r"1049\.99", 1)


def test_baseline_is_the_entitys_mean_over_the_stated_events(explained_events):
    pattern = rf"^(\w+) is .*?(?:{NUMBER}x )?this product's usual (?:is )?{NUMBER} \((\d+) earlier"
    count_errors = Counter()
    for (field, factor, usual, count), event, history in find_matches(
        explained_events, pattern, 50
    ):
        values = [past[field] for past in history if past[field] is not None]
        count_errors[len(values) - int(count)] += 1
        assert float(usual) == pytest.approx(statistics.mean(values[-int(count) :]), rel=0.35)
        if factor:
            assert float(factor) == pytest.approx(event[field] / float(usual), rel=ROUNDING)
    # The first nine values of the stream start the population's statistics and no baseline.
    assert set(count_errors) <= {0, 1, 2}
    assert count_errors[0] > 0.7 * count_errors.total()


def test_population_baseline_is_named_as_such(explained_events):
    pattern = rf"^quantity is ([^:]*); usually {NUMBER}(.*)"
    for (_, usual, rest), _, history in find_matches(explained_events, pattern, 5):
        assert float(usual) == pytest.approx(np.exp(3), rel=0.15)  # the median of a sample
        assert rest.startswith(" across all events")
        assert ("has no baseline yet" in rest) == all(e["quantity"] is None for e in history)


@pytest.mark.parametrize("entities", [None, "card"])
def test_usual_values_under_by_say_whose_they_are(entities):
    detector = Detector(by="shop", entities=entities)
    detector.process_many(
        {"shop": shop, "card": f"c{index % 9}", "amount": amount + index % 7, "country": country}
        for index in range(1000)
        for shop, amount, country in (("a", 20, "NL"), ("b", 500, "DE"))
    )
    event = {"card": "c1", "amount": None, "country": "NZ"}
    own_texts = {reason.text for reason in detector.evaluate_one(event | {"shop": "a"}).reasons}
    assert own_texts >= {
        "amount is missing; usually 23 for this shop",
        "country is 'NZ', a new value; usually 'NL' for this shop",
    }
    shared_texts = [reason.text for reason in detector.evaluate_one(event | {"shop": "c"}).reasons]
    assert shared_texts
    assert all(text.endswith(" across all events") for text in shared_texts if "usually" in text)


def test_ratio_and_usual_ratio(explained_events):
    pattern = rf"^(\w+) is .*, with (\w+) at {NUMBER}: a ratio of {NUMBER}, usually {NUMBER}"
    for groups, event, history in find_matches(explained_events, pattern, 10):
        field, partner, partner_value, ratio, usual_ratio = groups
        ratios = [past[field] / past[partner] for past in history if past["quantity"]]
        assert float(partner_value) == event[partner]
        assert float(ratio) == pytest.approx(event[field] / event[partner], rel=1e-3)
        assert float(usual_ratio) == pytest.approx(statistics.median(ratios), rel=0.05)


def test_burst_count_span_and_usual_rate(explained_events):
    pattern = rf"^(\d+) events in {DURATION} for .*; usually {NUMBER} an? (\w+), from (\d+) event"
    for groups, event, history in find_matches(explained_events, pattern, 20):
        count, span, span_unit, rate, rate_unit, earlier_count = groups
        start_time = history[1 - int(count)]["ts"]
        expected_span = event["ts"] - start_time
        assert float(span) * UNIT_SECONDS[span_unit] == pytest.approx(expected_span, rel=ROUNDING)
        assert int(earlier_count) == len(history) + 1 - int(count)
        expected_rate = int(earlier_count) / (start_time - history[0]["ts"])
        assert float(rate) / UNIT_SECONDS[rate_unit] == pytest.approx(expected_rate, rel=ROUNDING)


def test_pause_is_the_gap_since_the_entitys_last_event(explained_events):
    for (gap, unit), event, history in find_matches(
        explained_events, rf"^the first event in {DURATION}", 1
    ):
        expected_gap = event["ts"] - history[-1]["ts"]
        assert float(gap) * UNIT_SECONDS[unit] == pytest.approx(expected_gap, rel=ROUNDING)


def test_never_seen_entity_is_said_to_be_new(explained_events):
    for text, _, history in explained_events:
        if "has not been seen before" in text:
            assert not history
        elif not history:
            assert not re.search("usual |events in|first event", text)
