"""The dashboard in headless Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from streamiforest.service import routes
from tests.browser import launch_browser
from tests.notifications.receivers import TIMEOUT_SECONDS, wait_until
from tests.service.harness import generate_payments, run_in_thread

pytestmark = pytest.mark.browser
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Open a view. A script error, policy violation, dialog or outside request fails the test."""
    contexts, problems = [], []

    def open_page(client, view="live", width=1280, **options):
        url = client.service.url
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request))
        page.on("console", lambda log: "Security Policy" in log.text and problems.append(log.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.goto(f"{url}/#{view}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []


def list_labels(client):
    return [alert["label"] for alert in client.get_json("/v1/alerts", limit=3)["alerts"]]


def test_live_view_shows_each_state(client, open_page, monkeypatch):
    page = open_page(client)
    expect(page.locator("#state")).to_have_text("Waiting for events")
    expect(page.locator("#welcome")).to_contain_text(f"curl {client.service.url}/v1/events")
    example = json.loads(page.locator("#example-command").inner_text().split("'")[1])
    assert example.keys() == {"id", "time", "card", "amount"}
    assert client.post("/v1/events?learn=false", json=example).status_code == 200
    client.post_events(generate_payments(40))
    expect(page.locator("#banners")).to_contain_text("Warming up: 40 of 100 events")
    client.post_events(generate_payments(960, 40))
    expect(page.locator("#state")).to_have_text("Scoring")
    expect(page.locator("#tiles")).to_contain_text("1,000 scored in all")
    expect(page.locator("#incidents .row").first).to_contain_text("card-")
    page.locator("#score-chart .point").last.click(force=True)
    expect(page.locator("#detail h2")).to_contain_text("amount")
    monkeypatch.setattr(routes, "MIN_STALL_SECONDS", 0)
    expect(page.locator("#banners")).to_contain_text("No event has arrived")
    expect(page).to_have_title(re.compile("Input stalled"))


def test_review_by_keyboard(client, open_page):
    client.post_events(generate_payments(1000))
    newest = client.get_json("/v1/alerts")["alerts"][0]
    page = open_page(client)
    page.keyboard.press("2")
    expect(page.locator("#detail h2")).to_have_text(newest["reasons"][0]["text"])
    expect(page.locator("#detail .attributed dd").first).to_have_text(
        str(newest["event"]["amount"])
    )
    chart = page.locator("#detail .js-plotly-plot").first
    _, expected, alert = chart.evaluate("(chart) => chart.data.map((trace) => trace.y)")
    assert (expected[0], alert) == (newest["reasons"][0]["typical"], [newest["event"]["amount"]])

    page.keyboard.type("tjf")
    wait_until(lambda: list_labels(client) == [True, None, False])
    expect(page.locator("#alerts .row").nth(2)).to_contain_text("false alert")
    page.keyboard.press("u")
    wait_until(lambda: list_labels(client) == [True, None, None])
    expect(page.locator("#alerts .row").nth(2)).to_have_attribute("aria-current", "true")

    page.keyboard.type("/pay-399 amount")  # The letters t and u must not mark or undo.
    expect(page.locator("#alerts .row")).to_have_count(1)
    assert list_labels(client) == [True, None, None]
    page.keyboard.type("x")
    expect(page.locator("#list-message")).to_have_text("No alert matches these filters.")
    page.get_by_label("Search").fill("")
    page.get_by_label("Label").select_option("true")
    expect(page.locator("#alerts .row")).to_have_text([re.compile(newest["event_id"])])
    page.keyboard.press("Escape")
    page.keyboard.press("?")
    expect(page.locator("#help")).to_be_visible()


def test_new_alerts_do_not_move_the_list_and_older_ones_load(open_page):
    with run_in_thread({"alert_rate": 0.1, "event_id": "id"}) as client:
        page = open_page(client, "review")
        expect(page.locator("#list-message")).to_contain_text("No alerts yet")
        client.post_events(generate_payments(1500))
        expect(page.locator("#alerts .row")).to_have_count(50)
        page.get_by_text("Load older alerts").click()
        expect(page.locator("#alerts .row")).to_have_count(100)
        client.post_events(generate_payments(1, 1599))
        expect(page.locator("#new-alerts")).to_have_text("Show 1 new alert")
        assert "pay-1599" not in page.locator("#alerts").inner_text()
        page.keyboard.press("n")
        expect(page.locator("#detail dl")).to_contain_text("pay-1599")


def test_settings_are_previewed_and_applied(client, open_page):
    client.post_events(generate_payments(1000))
    changes = {"alert_rate": 0.005, "suppress": ['geo.country == "NL"']}
    counts = client.post("/v1/settings/preview", json=changes).json()
    page = open_page(client, "settings")
    expect(page.locator("#roles")).to_contain_text("geo.countrycategory")
    page.get_by_label("Suppression rules").fill("amount <")
    expect(page.locator("#preview .error")).to_contain_text("is not valid")
    page.get_by_label("Suppression rules").fill(changes["suppress"][0])
    page.locator("[name=alert_rate]").fill("0.5%")
    summary = f"{counts['remaining_count']} of the last {counts['alert_count']} alerts"
    expect(page.locator("#preview")).to_contain_text(summary)
    page.keyboard.press("Enter")
    expect(page.locator("#apply")).to_be_disabled()
    assert client.get_json("/v1/status")["settings"].items() >= changes.items()


def test_disconnection_reverts_a_mark_and_recovers(open_page, tmp_path):
    options = {"state_directory": tmp_path, "token": "test-token"}
    with run_in_thread(**options) as client:
        client.auth = ("", "test-token")
        client.post_events(generate_payments(400))
        credentials = {"username": "any", "password": "test-token"}
        page = open_page(client, "review", http_credentials=credentials)
        expect(page.locator("#detail h2")).to_be_visible()
    expect(page.locator("#state")).to_have_text("Disconnected")
    page.locator("#mark-true").click()
    expect(page.locator("#toast")).to_contain_text("The mark was not saved")
    expect(page.locator("#alerts .marked")).to_have_count(0)
    with run_in_thread(**options, port=client.base_url.port):
        expect(page.locator("#state")).to_have_text("Waiting for events")
        expect(page.locator("#banners")).to_be_empty()


def test_narrow_screen_has_no_horizontal_scrolling(client, open_page):
    client.post_events(generate_payments(1000))
    page = open_page(client, width=360)

    def check_width(selector):
        expect(page.locator(selector).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    check_width("#throughput-chart .plot-container")
    page.get_by_role("link", name="Settings").click()
    check_width("#roles table")
    page.locator("nav [href='#review']").click()
    check_width("#alerts .row")
    page.locator("#alerts .row").first.click()
    check_width("#detail dl")
    page.locator("#mark-false").click()
    wait_until(lambda: list_labels(client)[0] is False)
    page.locator("#back").click()
    expect(page.locator("#detail")).to_be_hidden()


def test_event_text_stays_text(open_page):
    name, value = "<img src=x onerror=alert(1)>", "<a href=x>%{x}</a>"
    events = [
        {name: p["geo"]["country"], "card": name, "id": 2**60 + 1, "amount": p["amount"]}
        for p in generate_payments(290)
    ]
    with run_in_thread({"entities": ["card"], "ignore": ["id"]}) as client:
        client.post_events([*events, events[0] | {name: value}])
        page = open_page(client)
        page.locator("#latest-alerts .row").first.click()
        expect(page.locator("#detail dd")).to_have_text(
            [value, name, str(2**60 + 1), str(events[0]["amount"])]
        )
        expect(page.locator("#detail figcaption b").first).to_have_text(name)
        expect(page.locator("#detail .ytick").first).to_have_text(value)
        page.keyboard.press("3")
        expect(page.locator("#roles")).to_contain_text(name)
        assert page.locator("img, svg a, a[href=x]").count() == 0


def test_another_origin_cannot_post_or_read(client, browser):
    """The other site is a page of a second local service."""
    script = """async (url) => {
        await fetch(`${url}/v1/events`, { method: "POST", mode: "no-cors", body: "{}" });
        return fetch(`${url}/v1/alerts`).then(() => "read", () => "blocked");
    }"""
    with run_in_thread() as other_client, browser.new_context(bypass_csp=True) as context:
        page = context.new_page()
        page.goto(f"{other_client.service.url}/health")
        assert page.evaluate(script, client.service.url) == "blocked"
        assert page.evaluate(script, other_client.service.url) == "read"
        assert other_client.get_json("/v1/status")["event_count"] == 1
    assert client.get_json("/v1/status")["event_count"] == 0


def test_numeric_entity_and_id_are_shown_with_their_names(client, open_page):
    events = generate_payments(300)
    client.post_events([e | {"id": index, "card": 845} for index, e in enumerate(events)])
    row = open_page(client).locator("#latest-alerts .row").first
    expect(row).to_contain_text("card 845 · id 299")
