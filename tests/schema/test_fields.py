import base64
import datetime as dt
import enum
from collections import OrderedDict
from decimal import Decimal

import numpy as np
import pytest

from streamiforest import Detector, EventError, SettingsError
from streamiforest.events.field_paths import flatten_event
from streamiforest.events.limits import MAX_DEPTH, MAX_FIELDS
from tests.detector.streams import (
    START_TIME,
    compute_alert_rate,
    generate_gaussian_events,
    generate_payments,
    get_scores,
)


def infer_roles(events, **settings):
    detector = Detector(**settings)
    detector.process_many(events)
    return detector.field_roles


def test_roles_are_inferred():
    assert infer_roles(generate_payments(600, cards=5000)) == {
        **dict.fromkeys(["amount", "geo.km", "online", "items.length"], "number"),
        **dict.fromkeys(["items.0", "items.1", "items.2"], "number"),
        **dict.fromkeys(["shop", "geo.country"], "category"),
        **{"id": "id", "card": "id", "ts": "time", "total": "counter"},
    }


class Color(enum.Enum):
    RED = 1
    BLUE = 2


@pytest.mark.parametrize(
    ("name", "value", "role"),
    [
        ("v", lambda i, rng: Decimal(int(rng.integers(999))) / 100, "number"),
        ("v", lambda i, rng: f" {rng.normal():.2f}", "number"),
        ("v", lambda i, rng: "N/A" if i % 3 else rng.normal(), "number"),
        ("v", lambda i, rng: "#DIV/0!" if i % 3 else rng.normal(), "number"),
        ("v", lambda i, rng: np.float32(rng.normal()), "number"),
        ("v", lambda i, rng: dt.timedelta(seconds=rng.random()), "number"),
        ("v", lambda i, rng: np.sin(i / 150), "number"),
        ("bytes", lambda i, rng: int(rng.normal(1.6e9, 1e7)), "number"),
        ("response_time_ns", lambda i, rng: int(rng.normal(1.2e9, 1e8)), "number"),
        ("v", lambda i, rng: int(2e9 + 2e4 * i + rng.normal(0, 3e5)) + 0.5, "number"),
        ("file_size", lambda i, rng: int(rng.integers(10**6, 10**9)), "number"),
        ("v", lambda i, rng: f"store-{rng.integers(250)}", "category"),
        ("v", lambda i, rng: dt.datetime(2024, 1, 1) + dt.timedelta(hours=i), "time"),
        ("v", lambda i, rng: np.datetime64("2024-01-01") + np.timedelta64(i // 200, "D"), "time"),
        ("v", lambda i, rng: f"{1 + i // 99:02}/03/2024 10:15", "time"),
        ("v", lambda i, rng: 20240101 + i // 99, "time"),
        ("createdAt", lambda i, rng: START_TIME - int(rng.integers(10**7)), "time"),
        ("userId", lambda i, rng: int(rng.integers(10**5)), "id"),
        ("user", lambda i, rng: int(rng.integers(10**5)), "id"),
        ("cpu.user", lambda i, rng: int(rng.integers(10**5)), "number"),
        ("cpu_user", lambda i, rng: int(rng.integers(100)), "number"),
        ("bytes_per_host", lambda i, rng: int(rng.integers(10**5)), "number"),
        ("pid", lambda i, rng: 100 + i // 50, "id"),
        ("cpu.id", lambda i, rng: int(rng.integers(8)), "category"),
        ("v", lambda i, rng: 20240305102030000 + i * 7, "time"),
        ("card", lambda i, rng: f"${rng.integers(999)}", "number"),
        ("v", lambda i, rng: f"{rng.integers(10**6):,}", "number"),
        ("v", lambda i, rng: f"{rng.integers(900)} rpm", "number"),
        ("v", lambda i, rng: f"{rng.integers(3, 6)}G", "category"),
        ("v", lambda i, rng: rng.choice(["200 OK"] * 20 + ["404 Error"]), "category"),
        ("v", lambda i, rng: f"{rng.integers(1, 30)}{'ABCDEF'[i % 6]}", "category"),
        ("v", lambda i, rng: f"192.168.100.{rng.integers(100, 200)}", "category"),
        ("v", lambda i, rng: f"+47 912 345 {rng.integers(100, 200)}", "category"),
        ("v", lambda i, rng: rng.choice(["POST", "HEAD", "BTC/USDT"]), "category"),
        ("v", lambda i, rng: base64.b64encode(rng.bytes(4)).decode(), "id"),
        ("v", lambda i, rng: base64.b64encode(rng.bytes(16)).decode(), "id"),
        ("msg", lambda i, rng: "connection closed", "text"),
        ("http_status", lambda i, rng: int(rng.choice([200, 404, 500])), "category"),
        ("v", lambda i, rng: Color(int(rng.integers(1, 3))), "category"),
        ("v", lambda i, rng: f"could not open file {rng.integers(10**6)}", "text"),
    ],
)
def test_role_is_inferred_from_name_and_values(name, value, role):
    rng = np.random.default_rng(0)
    assert infer_roles([{name: value(i, rng), "n": i % 5} for i in range(1100)])[name] == role


def test_user_beside_system_and_idle_is_a_cpu_mode():
    events = [{"user": index % 9, "system": index % 7, "idle": index % 5} for index in range(100)]
    assert set(infer_roles(events).values()) == {"number"}


def test_settings_choose_fields_and_roles():
    roles = infer_roles(generate_payments(200), fields=["geo", "total", "shop"], ignore="geo.km")
    assert {name for name in roles if roles[name] != "ignored"} == {"geo.country", "total", "shop"}
    roles = infer_roles(generate_payments(200), roles={"total": "number", "items": "category"})
    assert (roles["total"], roles["items.0"]) == ("number", "category")


def test_an_ignored_field_has_no_effect():
    events = generate_gaussian_events(1000)
    labelled = [{**event, "truth": {"label": i % 97}} for i, event in enumerate(events)]
    assert Detector(ignore=["truth"]).process_many(labelled) == Detector().process_many(events)


@pytest.mark.parametrize(
    "reformat_event",
    [
        flatten_event,
        lambda event: OrderedDict(reversed(event.items())),
        lambda event: {name: str(value) for name, value in flatten_event(event).items()},
        lambda event: {name.upper(): value for name, value in event.items()},
        lambda event: {**event, "shop": event["shop"].upper()} if event["online"] else event,
        lambda event: {**event, "amount": Decimal(str(event["amount"])), "gone": None},
    ],
)
@pytest.mark.slow
def test_formatting_does_not_change_scores(reformat_event):
    events = generate_payments(1500)
    expected = get_scores(Detector().process_many(events))
    assert (get_scores(Detector().process_many(map(reformat_event, events))) == expected).all()


@pytest.mark.parametrize("history_length", [300, 3000, 20_000])
@pytest.mark.slow
def test_a_new_value_and_an_absent_field_are_flagged_among_many_numbers(history_length):
    events = [
        {**event, "country": "ABC"[i % 3], "id": f"e{i}"}
        for i, event in enumerate(generate_gaussian_events(history_length + 4, width=40))
    ]
    detector = Detector()
    detector.process_many(events[:history_length])
    new = detector.process_one({**events[-1], "country": "Z"})
    assert (new.reasons[0].field, new.reasons[0].value) == ("country", "Z")
    assert new.reasons[0].typical in "ABC"
    for name, event in zip(["x7", "country", "id"], events[history_length:], strict=False):
        del event[name]
        reason = detector.process_one(event).reasons[0]
        assert (reason.field, reason.value) == (name, None)


@pytest.mark.slow
def test_often_missing_fields_and_open_categories_keep_the_alert_rate():
    rng = np.random.default_rng(0)
    events = generate_gaussian_events(20_000)
    for event in events:
        event["page"] = f"/p/{rng.zipf(1.5)}"
        if rng.random() < 0.3:
            del event["x0"]
    verdicts = Detector().process_many(events)
    assert 0.007 < compute_alert_rate(verdicts) < 0.013
    assert (
        compute_alert_rate([v for v, e in zip(verdicts, events, strict=True) if "x0" not in e])
        < 0.02
    )


@pytest.mark.slow
def test_a_field_that_arrives_late_is_used_and_one_that_leaves_is_dropped(caplog):
    detector = Detector()
    detector.process_many({**event, "old": 1.0} for event in generate_gaussian_events(1000))
    later = [
        {**event, "new": event["x0"] % 1} for event in generate_gaussian_events(30_000, seed=1)
    ]
    assert 0.005 < compute_alert_rate(detector.process_many(later)[16_384:]) < 0.015
    assert "old" not in detector.field_roles
    assert "field 'old' has long been absent" in caplog.text
    assert detector.process_one({**later[0], "new": 500}).reasons[0].field == "new"


@pytest.mark.slow
def test_unbounded_keys_and_values_do_not_grow_the_state():
    detector, sizes = Detector(entities="who", max_entities=2000, series=False), []
    for start in range(0, 100_000, 25_000):
        detector.process_many(
            {"x": i % 11, f"k{i}": 1, f"run{i // 500}": i % 3, "tag": f"t{i // 9}", "who": i}
            for i in range(start, start + 25_000)
        )
        sizes.append(len(detector.to_bytes()))
    assert sizes[-1] < 1.15 * sizes[1]


def build_nested_event(depth):
    return {"a": build_nested_event(depth - 1)} if depth > 1 else {"a": 1}


@pytest.mark.parametrize("history_length", [10, 300])
@pytest.mark.parametrize(
    ("event", "message"),
    [
        (build_nested_event(MAX_DEPTH + 1), "levels deep"),
        (dict.fromkeys(range(MAX_FIELDS + 1), 1), "more than 10,000 fields"),
        ({"a": [[0] * 1000] * 1000}, "more than 10,000 fields"),
        ([1, 2], "not list"),
        ({"ts": "soon"}, "ts: cannot read 'soon'"),
    ],
)
def test_invalid_event_is_rejected_and_changes_nothing(history_length, event, message):
    detector = Detector(time="ts")
    detector.process_many(generate_payments(history_length))
    before = detector.to_bytes()
    for call in (detector.process_one, detector.score_one, detector.learn_one):
        with pytest.raises(EventError, match=message):
            call(event)
    assert detector.to_bytes() == before
    detector.process_one(build_nested_event(MAX_DEPTH))


@pytest.mark.parametrize(
    "settings",
    [
        {"alert_rate": 0},
        {"alert_rate": "1%"},
        {"threshold": 2},
        {"window": "6 parsecs"},
        {"window": 0},
        {"n_trees": 0},
        {"scoring": "best"},
        {"roles": {"a": "colour"}},
        {"entities": [3]},
        {"time_format": "iso"},
    ],
)
def test_invalid_setting_is_named(settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        Detector(**settings)


def test_slow_total_is_a_counter_among_other_counters():
    totals = np.random.default_rng(0).poisson(9, (200, 3)).cumsum(axis=0).tolist()
    events = [
        {"http": {"2xx": a, "3xx": b, "all": c, "5xx": 442 + i // 150, "open": a % 5}, "version": 6}
        for i, (a, b, c) in enumerate(totals)
    ]
    roles = infer_roles(events[:100])
    assert [roles[name] for name in ("http.5xx", "http.open", "version")] == ["counter"] + 2 * [
        "number"
    ]


@pytest.mark.parametrize("window", [8192, 100_000])
def test_a_late_field_is_scored_within_a_few_hundred_events(window):
    detector = Detector(window=window)
    detector.process_many(generate_gaussian_events(20_000))
    later = [
        {**event, "new": 30 + event.pop("x5")}
        for event in generate_gaussian_events(600, width=6, seed=1)
    ]
    assert compute_alert_rate(detector.process_many(later)) < 0.025
    verdicts = detector.process_many({**event, "new": 10_000} for event in later[:100])
    assert [verdict.reasons[0].field for verdict in verdicts] == ["new"] * 100


@pytest.mark.parametrize(("key_count", "keys_per_event"), [(200, 4), (100, 5), (30, 3)])
@pytest.mark.slow
def test_sparse_keys_keep_the_alert_rate(key_count, keys_per_event):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        keys = (rng.choice(key_count, keys_per_event, replace=False) for _ in range(3072))
        verdicts = Detector().process_many({f"k{j}": rng.normal() for j in js} for js in keys)
        assert max(compute_alert_rate(verdicts[i : i + 256]) for i in range(0, 3072, 256)) < 0.06


@pytest.mark.parametrize("setting", ["entities", "by"])
def test_an_absent_entity_or_key_is_flagged(setting):
    *history, event = generate_payments(3000)
    detector = Detector(**{setting: "shop"})
    detector.process_many(history)
    del event["shop"]
    assert detector.process_one(event).reasons[0].text == "shop is missing"
