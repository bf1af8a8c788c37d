import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamiforest import Detector
from streamiforest.service import routes, verdict_cache
from tests.notifications.receivers import WebhookReceiver, wait_until
from tests.service.harness import (
    SETTINGS,
    compute_expected_verdicts,
    convert_verdicts,
    generate_payments,
    run_in_thread,
)

pytestmark = pytest.mark.slow


def test_verdicts_equal_those_of_one_detector(client):
    events = generate_payments(700)
    verdicts = client.post_events(events[:290])
    verdicts += [client.post_events(event) for event in events[290:310]]
    verdicts += client.post_events([]) + client.post_events(events[310:])
    assert verdicts == compute_expected_verdicts(events)
    assert verdicts[299]["reasons"][0]["field"] == "amount"


def test_concurrent_requests_each_get_their_own_verdicts(client):
    client.post_events(generate_payments(299))
    batches = [generate_payments(size, 1000 * size - 1) for size in range(1, 25)]
    with ThreadPoolExecutor(8) as executor:
        replies = list(executor.map(client.post_events, batches))
    assert list(map(len, replies)) == list(map(len, batches))
    assert replies == [client.post_events(batch) for batch in batches]
    assert client.get_json("/v1/status")["event_count"] == 299 + sum(map(len, batches))


def test_learn_false_only_scores(client):
    events = generate_payments(301)
    expected = compute_expected_verdicts(events)
    client.post_events(events[:299])
    for _ in range(2):
        verdict = client.post("/v1/events?learn=false", json=events[299]).json()
        assert (verdict["is_anomaly"], verdict["score"]) == (True, expected[299]["score"])
    assert client.post_events(events[299:]) == expected[299:]
    assert client.post("/v1/events?lern=false", json=events[0]).status_code == 400


def test_retry_gets_the_first_verdict_and_is_not_learned(client):
    events = generate_payments(400)
    expected = compute_expected_verdicts(events)
    client.post_events(events[:300])
    assert client.post_events(events[299] | {"amount": 50}) == expected[299]
    indices = [299, 300, 300, 301, 5, 300, *range(302, 400)]
    assert client.post_events([events[i] for i in indices]) == [expected[i] for i in indices]
    assert client.get_json("/v1/status")["event_count"] == 400


def test_only_accepted_events_with_an_id_are_deduplicated(client):
    event = generate_payments(1)[0]
    anonymous = {name: value for name, value in event.items() if name != "id"}
    numbered = [event | {"id": 7}, event | {"id": "7"}]
    results = client.post_events([event | {"time": "x"}, event, anonymous, anonymous, *numbered])
    assert ["error" in result for result in results] == [True] + [False] * 5
    assert client.get_json("/v1/status")["event_count"] == 4


def test_verdict_cache_is_bounded(client, monkeypatch):
    monkeypatch.setattr(verdict_cache, "CAPACITY", 10)
    events = generate_payments(30)
    client.post_events(events)
    client.post_events(events[19:])
    assert client.get_json("/v1/status")["event_count"] == 31


@pytest.mark.parametrize(
    ("invalid_text", "cause"),
    [
        ("7", "not a JSON object"),
        ('{"time": "yesterday"}', "yesterday"),
        ('{"a":' * 40 + "1" + "}" * 40, "32"),
        ('{"a": "\\ud800"}', "surrogate"),
        ('{"a": ' + "9" * 5000 + "}", "digits"),
    ],
    ids=["number", "time", "depth", "surrogate", "digits"],
)
def test_invalid_event_costs_no_other(client, invalid_text, cause):
    events = generate_payments(300)
    texts = list(map(json.dumps, events))
    texts.insert(150, invalid_text)
    results = client.post("/v1/events", content=f"[{','.join(texts)}]").json()
    error = results.pop(150)
    assert error["index"] == 150
    assert cause in error["error"]
    assert results == compute_expected_verdicts(events)
    response = client.post("/v1/events", content=invalid_text)
    assert response.status_code in (400, 422)
    assert cause in response.json()["error"]


def test_nan_and_byte_order_mark_are_accepted(client):
    events = generate_payments(300)
    events[250]["amount"], events[260]["amount"] = math.nan, math.inf
    response = client.post("/v1/events", content=json.dumps(events).encode("utf-8-sig"))
    assert response.json() == compute_expected_verdicts(events)


def test_invalid_requests_get_json_errors(client):
    for method, path, body, status, cause in [
        ("POST", "/v1/events", "", 400, "not valid JSON"),
        ("POST", "/v1/events", "[{},", 400, "not valid JSON"),
        ("POST", "/v1/events", "[" * 10**6, 400, "not valid JSON"),
        ("GET", "/v1/events", "", 405, "GET /v1/events"),
        ("GET", "/v2", "", 404, "/openapi.json"),
        ("GET", "/assets/routes.py", "", 404, "routes.py"),
        ("GET", "/v1/alerts?limit=0", "", 400, "limit"),
        ("GET", "/v1/alerts/1", "", 404, "alert 1"),
        ("GET", f"/v1/alerts/{2**64}", "", 400, "int"),
        ("POST", "/v1/labels", '{"event_id": "a"}', 400, "is_anomaly"),
        ("POST", "/v1/labels", '{"is_anomaly": true}', 400, "event_id"),
        ("POST", "/v1/labels", b'{"event_id": "\xff", "is_anomaly": true}', 400, "UTF-8"),
        ("POST", "/v1/labels", '{"alert_id": 1, "is_anomaly": true}', 404, "alert 1"),
        ("PATCH", "/v1/settings", '{"window": 100}', 400, "window"),
        ("PATCH", "/v1/settings", '{"alert_rate": 2}', 400, "alert_rate"),
        ("PATCH", "/v1/settings", '{"suppress": ["amount <"]}', 400, "amount <"),
        ("PATCH", "/v1/settings", '{"suppress":' + "[" * 10**6, 400, "recursion|overflow"),
    ]:
        response = client.request(method, path, content=body)
        assert response.status_code == status, path
        assert re.search(cause, response.json()["error"])


def test_alerts_are_paged_searched_and_filtered(client):
    events = generate_payments(1000)
    verdicts = client.post_events(events)
    expected = [(e, v) for e, v in zip(events, verdicts, strict=True) if v["is_anomaly"]][::-1]
    alerts, parameters = [], {}
    while parameters.get("before", 0) is not None:
        page = client.get_json("/v1/alerts", limit=3, **parameters)
        alerts += page["alerts"]
        parameters = {"before": page["next_before"]}
    assert len(alerts) == len(expected) > 6
    for alert, (event, verdict) in zip(alerts, expected, strict=True):
        assert alert.items() >= (verdict | {"event": event, "label": None}).items()

    def list_event_ids(**parameters):
        return [
            alert["event_id"] for alert in client.get_json("/v1/alerts", **parameters)["alerts"]
        ]

    assert list_event_ids(search="PAY-399 amount") == ["pay-399"]
    assert list_event_ids(search="%") == list_event_ids(search="pay_399") == []
    assert list_event_ids(field="amount") == [
        event["id"] for event, v in expected if "amount" in [r["field"] for r in v["reasons"]]
    ]
    assert list_event_ids(pages_only=True) == [e["id"] for e, v in expected if v["severity"]]


def test_alert_has_its_entitys_recent_values_and_earlier_alerts(client):
    events = generate_payments(400)
    card = events[399]["card"] = events[299]["card"]
    client.post_events(events + generate_payments(50, 400))
    (listed,) = client.get_json("/v1/alerts", search="pay-399")["alerts"]
    alert = client.get_json(f"/v1/alerts/{listed['id']}")
    amounts = [event["amount"] for event in events if event["card"] == card]
    assert alert["context"]["values"]["amount"] == amounts[-41:]
    assert "pay-299" in [earlier["event_id"] for earlier in alert["earlier_alerts"]]
    assert {earlier["event"]["card"] for earlier in alert["earlier_alerts"]} == {card}


def test_incidents_match_the_detectors(client):
    events, detector = generate_payments(1000), Detector(**SETTINGS)
    client.post_events(events)
    detector.process_many(events)
    for state, expected in (
        ("open", detector.open_incidents),
        ("ended", detector.pop_ended_incidents()),
    ):
        incidents = client.get_json("/v1/incidents", state=state)["incidents"]
        assert incidents
        assert {i["number"]: (i["group"], i["alert_count"], i["outcome"]) for i in incidents} == {
            i.number: (i.key, i.alert_count, i.outcome) for i in expected
        }


def test_labels_reach_the_store_and_the_detector(client):
    events, detector = generate_payments(1000), Detector(**SETTINGS)
    client.post_events(events[:600])
    detector.process_many(events[:600])
    (alert,) = client.get_json("/v1/alerts", search="pay-499")["alerts"]
    labels = [{"event_id": f"pay-{index}", "is_anomaly": True} for index in (299, 399)]
    client.post("/v1/labels", json=labels).raise_for_status()
    client.post("/v1/labels", json={"alert_id": alert["id"], "is_anomaly": False})
    client.post("/v1/labels", json={"event_id": "pay-399", "is_anomaly": None})
    for index, label in (299, True), (399, True), (499, False), (399, None):
        detector.learn_label(f"pay-{index}", label)
    for label, event_id in ("true", "pay-299"), ("false", "pay-499"):
        (alert,) = client.get_json("/v1/alerts", label=label)["alerts"]
        assert (alert["event_id"], alert["label"]) == (event_id, label == "true")
    assert client.service.runner.processor.detector.label_counts == detector.label_counts
    assert client.post_events(events[600:]) == convert_verdicts(detector.process_many(events[600:]))


def test_labels_find_long_and_numeric_ids(client):
    event_ids = ["x" * 1000, 2**70, 17]
    payments = generate_payments(3, 200)
    client.post_events(generate_payments(200))
    client.post_events([p | {"id": value} for p, value in zip(payments, event_ids, strict=True)])
    labels = [{"event_id": value, "is_anomaly": False} for value in (*event_ids, 17.0, "absent")]
    assert client.post("/v1/labels", json=labels).json() == {"accepted": 5, "unknown": 1}


def test_without_event_id_labels_need_an_alert_id():
    with run_in_thread({}) as client:
        client.post_events(generate_payments(300))
        label = {"event_id": "pay-299", "is_anomaly": True}
        assert client.post("/v1/labels", json=label).status_code == 409
        client.post("/v1/labels", json={"alert_id": 1, "is_anomaly": True}).raise_for_status()
        assert client.get_json("/v1/alerts/1")["label"] is True


def test_settings_change_and_preview(client):
    events, detector = generate_payments(1500), Detector(**SETTINGS)
    client.post_events(events[:1000])
    verdicts = detector.process_many(events[:1000])
    changes = {"alert_rate": 0.005, "suppress": ['geo.country == "NL"']}
    preview = client.post("/v1/settings/preview", json=changes).json()
    remaining = [
        event
        for event, verdict in zip(events, verdicts, strict=False)
        if verdict.is_anomaly and verdict.p_value <= 0.005 and event["geo"]["country"] != "NL"
    ]
    assert 0 < preview["remaining_count"] == len(remaining) < preview["alert_count"]
    # The events are a second apart, so both rates are 0.5%.
    assert (
        client.post("/v1/settings/preview", json=changes | {"alert_rate": "18/h"}).json() == preview
    )
    assert client.get_json("/v1/status")["settings"]["suppress"] == []

    assert client.patch("/v1/settings", json=changes).json().items() >= changes.items()
    detector.update_settings(**changes)
    assert client.post_events(events[1000:]) == convert_verdicts(
        detector.process_many(events[1000:])
    )


def test_rule_on_an_unknown_field_applies_with_a_warning(client, caplog):
    client.post_events(generate_payments(200))
    assert "warnings" not in client.patch("/v1/settings", json={"suppress": ["amount<3"]}).json()
    for _ in range(2):
        reply = client.patch("/v1/settings", json={"suppress": ["amout<3"]}).json()
        (warning,) = reply["warnings"]
        assert reply["suppress"] == ["amout<3"]
        assert "'amout'" in warning
        assert "'amount'" in warning
    assert caplog.messages[-1].startswith("PATCH /v1/settings: so far, suppress: ")


def test_interval_fields_have_their_measured_names():
    with run_in_thread({"time": SETTINGS["time"]}, interval="2s") as client:
        client.post_events(generate_payments(600))
        roles = client.get_json("/v1/status")["field_roles"]
    assert roles.items() >= {"count": "number", "amount.mean": "number"}.items()
    assert not [name for name in roles if name.startswith("scored.")]


def test_status_reports_each_state(client, monkeypatch):
    states = [client.get_json("/v1/status")["state"]]
    for events in generate_payments(50), generate_payments(250, 50):
        client.post_events(events)
        states.append(client.get_json("/v1/status")["state"])
    monkeypatch.setattr(routes, "MIN_STALL_SECONDS", 0)
    wait_until(lambda: client.get_json("/v1/status")["state"] == "stalled")
    assert states == ["waiting", "warming_up", "scoring"]
    assert client.get_json("/v1/status")["field_roles"]["geo.country"] == "category"
    assert "streamiforest_events_total 300.0" in client.get("/metrics").text
    buckets = client.get_json("/v1/activity", span="1h")["buckets"]
    assert sum(bucket["event_count"] for bucket in buckets) == 300


def test_mistyped_field_is_reported():
    with run_in_thread({"entities": ["crad"]}) as client:
        client.post_events(generate_payments(300))
        (problem,) = wait_until(lambda: client.get_json("/v1/status")["problems"])
        assert "crad" in problem


def test_openapi_describes_every_route(client):
    document = client.get_json("/openapi.json")
    described = {
        (method.upper(), path) for path, item in document["paths"].items() for method in item
    }
    served = {
        (method, route.path)
        for route in client.service.routes.router.routes
        for method in route.methods - {"HEAD"}
        if route.path not in ("/", "/assets/{name}", "/openapi.json")
    }
    assert described == served | {("POST", "/v1/events")}
    references = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(document)))
    assert references <= document["components"]["schemas"].keys()


def test_intervals_are_scored_and_stored():
    events = [{"time": 1_700_000_000 + second, "size": 5 + second % 3} for second in range(3000)]
    for event in events[2500:2510]:
        event["size"] = 900
    with run_in_thread({"time": "time"}, interval="10s") as client:
        response = client.post("/v1/events", json=[*events, {"size": 1}])
        *results, error = response.json()
        assert (response.status_code, results) == (202, [{"aggregated": True}] * 3000)
        assert error["index"] == 3000
        alerts = client.get_json("/v1/alerts")["alerts"]
        assert 1_700_002_500 in [alert["event"]["time"] for alert in alerts]


def test_pages_and_ends_are_sent_once_across_a_restart(tmp_path):
    events = generate_payments(298)
    outliers = [e | {"card": "card-1", "amount": 1e6} for e in generate_payments(10, 298)]
    with WebhookReceiver() as receiver:
        options = {"state_directory": tmp_path, "notification_urls": [f"json://{receiver.address}"]}
        with run_in_thread(**options) as client:
            client.post_events(events + outliers)
            wait_until(lambda: receiver.payloads)
            (incident,) = client.get_json("/v1/incidents", pages_only=True)["incidents"]
        page_count = len(receiver.payloads)
        with run_in_thread(**options) as client:
            normal_events = [
                e | {"card": "card-1", "amount": 50} for e in generate_payments(80, 308)
            ]
            client.post_events(outliers + normal_events)
            wait_until(lambda: receiver.payloads[-1]["type"] == "success")
    title = f"Anomaly in card=card-1 (incident {incident['key']})"
    types = [payload["type"] for payload in receiver.payloads if payload["title"] == title]
    assert types == ["failure"] * page_count + ["success"]


def test_invalid_utf8_costs_only_its_event_beside_nan(client):
    body = b'[{"card": "\xff"}, {"amount": NaN}, {"amount": 1}]'
    results = client.post("/v1/events", content=body).json()
    assert ["error" in result for result in results] == [True, False, False]
