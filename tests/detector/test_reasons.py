import copy

import msgspec
import numpy as np
import pytest

from streamiforest import Detector
from tests.detector.streams import convert_to_events, generate_gaussian_events, generate_payments


@pytest.mark.parametrize("correlated", [False, True])
def test_the_disturbed_field_of_ten_ranks_first(correlated):
    random = np.random.default_rng(0)
    rows = random.normal(size=(44_000, 10))
    if correlated:
        rows = 0.3 * rows + random.normal(size=(len(rows), 3)) @ random.normal(size=(3, 10))
    rows *= np.logspace(-3, 6, 10)
    spreads = rows.std(axis=0)
    disturbed = {index: int(random.integers(10)) for index in range(4000, len(rows), 200)}
    for index, column in disturbed.items():
        rows[index, column] = 6 * spreads[column] * random.choice([-1, 1])
    verdicts = Detector().process_many(convert_to_events(rows))
    is_ranked_first = [
        [r.field for r in verdicts[i].reasons[:1]] == [f"x{j}"] for i, j in disturbed.items()
    ]
    assert np.mean(is_ranked_first) >= 0.95


def test_a_reason_gives_the_users_name_the_value_and_what_is_typical():
    *history, event = generate_payments(3000)
    detector = Detector()
    detector.process_many(history)
    event["geo"]["km"] = "900.5"
    reason = detector.process_one(event).reasons[0]
    assert (reason.field, reason.value) == ("geo.km", 900.5)
    assert reason.typical == pytest.approx(2.67, abs=0.4)
    assert reason.text == f"geo.km is 900.5; usually {reason.typical:.4g}"


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"total": 10**6}, "total rose by 9850"),
        ({"amount": "n/a"}, "amount is 'n/a', not a number; usually"),
        ({"amount": {"eur": 3}}, "amount is 'a dict', not a number"),
        ({"shop": "shop-9"}, "shop is 'shop-9', a new value; usually 'shop-"),
        ({"online": None}, "online is missing"),
    ],
)
def test_reason_text_describes_the_change(change, expected_text):
    *history, event = generate_payments(3000)
    detector = Detector()
    detector.process_many(history)
    assert detector.process_one(event | change).reasons[0].text.startswith(expected_text)


def test_only_alerts_have_reasons_and_their_shares_are_ranked():
    verdicts = Detector(alert_rate=0.1).process_many(generate_payments(3000))
    for verdict in verdicts:
        shares = [reason.share for reason in verdict.reasons]
        assert bool(shares) == verdict.is_anomaly == (verdict.incident is not None)
        assert shares == sorted(shares, reverse=True)
        assert sum(shares) <= 1 + 1e-9


def test_non_text_keys_and_invalid_unicode_give_an_encodable_verdict():
    detector = Detector()
    detector.process_many({0: event["x0"], "k": "a"} for event in generate_gaussian_events(500))
    verdict = detector.process_one({0: 80.0, "k": "\ud800" + "x" * 10**6})
    assert {reason.field: reason.value for reason in verdict.reasons}["0"] == 80.0
    assert len(msgspec.json.encode(verdict)) < 2000


def test_typical_follows_a_category_that_has_changed():
    detector = Detector()
    colours = ["blue"] * 5000 + ["green"] * 10_000
    detector.process_many(
        {**e, "colour": c} for e, c in zip(generate_gaussian_events(15_000), colours, strict=True)
    )
    assert (
        detector.process_one({**generate_gaussian_events(1)[0], "colour": "red"}).reasons[0].typical
        == "green"
    )


def test_later_alerts_in_a_batch_do_not_reorder_a_missing_field_and_a_number():
    *history, event = generate_gaussian_events(3000)
    detector = Detector()
    detector.process_many([other | {"id": f"id-{index}"} for index, other in enumerate(history)])
    # Bisect for the number at which the forest's score begins to outrank the missing id.
    low, high = 0.0, 1000.0
    for _ in range(30):
        middle = (low + high) / 2
        is_outranked = detector.evaluate_one(event | {"x0": middle}).reasons[0].field == "x0"
        low, high = (low, middle) if is_outranked else (middle, high)
    outliers = [event | {"x1": 50.0 + index, "id": f"outlier-{index}"} for index in range(3)]
    for number, expected_field in ((low, "id"), (high, "x0")):
        verdicts = copy.deepcopy(detector).process_many([event | {"x0": number}, *outliers])
        assert verdicts[0].reasons[0].field == expected_field
