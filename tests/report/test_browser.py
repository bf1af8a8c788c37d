"""The page as a user sees it, in headless Chromium."""

import math

import numpy as np
import pytest

from streamiforest.evaluation import Evaluation
from tests.report.streams import (
    SPIKE_INDEX,
    create_scored_report,
    create_stub_report,
    create_verdict,
    generate_readings,
)

pytestmark = pytest.mark.browser

MARKUP = (
    "</script><img src=x onerror=alert(1)>",
    '<a href="x">a</a><br>&lt;',
    "<b>%{x}</b><!--",
    "{{7*7}} $x^2$ &mu;",
)


def get_trace(page, chart, name):
    find = "(chart, name) => chart.data.find((trace) => trace.name === name)"
    return page.locator(chart).evaluate(find, name)


def list_drawn_charts(page):
    return page.locator(".chart:has(.point)").evaluate_all("all => all.map((chart) => chart.id)")


def hover_over_point(page, point):
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_selector(".hovertext")


def create_labelled_run():
    events = generate_readings()
    labels = [index in (SPIKE_INDEX, 700) for index in range(len(events))]
    report, verdicts = create_scored_report(events, labels, time="at", ignore=["note"])
    evaluation = Evaluation()
    evaluation.add(verdicts, labels)
    return report, evaluation, verdicts


def test_a_labelled_run_shows_every_part(open_report):
    report, evaluation, verdicts = create_labelled_run()
    page = open_report(report, evaluation)
    assert list_drawn_charts(page) == [
        "scores",
        "field-0",
        "field-1",
        "field-2",
        "histogram",
        "scatter",
        "curve",
    ]

    alerts = get_trace(page, "#scores", "alert")
    assert alerts["customdata"] == [n for n, v in enumerate(verdicts, 1) if v.is_anomaly]
    # In UTC, although the browser is in New York.
    assert alerts["x"][alerts["customdata"].index(SPIKE_INDEX + 1)] == "2024-01-01T15:00:00.000"
    assert get_trace(page, "#scores", "missed")["customdata"] == [701]
    assert get_trace(page, "#scores", "threshold")["y"][-1] == pytest.approx(
        report.detector.alert_threshold, abs=0.02
    )
    counts = (
        get_trace(page, "#histogram", "flagged")["y"]
        + get_trace(page, "#histogram", "not flagged")["y"]
    )
    assert sum(filter(None, counts)) == sum(not v.warming_up for v in verdicts)

    assert sorted(page.locator("figcaption b").all_inner_texts()) == ["disk.wait", "load", "zone"]
    first = page.locator(".event").first.inner_text()
    for part in (
        "2024-01-01 15:00:00",
        verdicts[SPIKE_INDEX].reasons[0].text,
        "5000",
        "labelled anomaly",
    ):
        assert part in first
    rows = [row.split("\t")[:2] for row in page.locator("#fields tbody tr").all_inner_texts()]
    assert dict(rows) == report.detector.field_roles
    assert f"{evaluation.summary().roc_auc:.3f}\nROC AUC" in page.locator(".tiles").inner_text()
    assert page.locator("#rates tbody tr").count() == 8

    buttons = page.locator("#scores .modebar-btn")
    titles = buttons.evaluate_all("all => all.map((button) => button.dataset.title)")
    assert not any("share" in title.lower() or "cloud" in title.lower() for title in titles)
    with page.expect_download() as download:
        page.locator("#scores").hover()
        buttons.first.click()
    assert download.value.path().read_bytes().startswith(b"\x89PNG")


def test_zoom_is_shared_and_a_click_opens_the_event(open_report):
    report = create_stub_report()
    scores = [0.4] * 100 + [0.99 - index / 100 for index in range(20)]
    report.add([{"x": score} for score in scores], list(map(create_verdict, scores)))
    page = open_report(report)
    box = page.locator("#scores .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 2, box["y"] + 52, steps=5)
    page.mouse.up()
    page.locator("#field-0 .xtick text").get_by_text("20", exact=True).wait_for(state="detached")
    ranges = [
        page.locator(chart).evaluate("(chart) => chart.layout.xaxis.range")
        for chart in ("#scores", "#field-0")
    ]
    assert ranges[0] == ranges[1] == pytest.approx([60, 121], abs=2)

    assert not page.locator("#event-120 dl").is_visible()
    page.wait_for_timeout(500)  # Plotly reads a second press within 300 ms as a double click.
    hover_over_point(page, page.locator("#scores .trace").nth(-2).locator(".point").last)
    page.mouse.down()
    page.mouse.up()
    page.wait_for_selector("#event-120 dl")


def test_narrow_screen_has_no_horizontal_scrolling(open_report):
    report, evaluation, _ = create_labelled_run()
    page = open_report(report, evaluation, width=360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#scores .nsewdrag").bounding_box()["width"] > 220


def test_event_text_is_escaped(open_report):
    title, name, value, reason = MARKUP
    report = create_stub_report(
        {name: "category", value: "number", title: "key"}, title=title, by=title
    )
    events = [{name: "usual", value: index % 7, title: title} for index in range(50)]
    events += [{name: value, value: name, title: title}] * 2
    report.add(
        events, [create_verdict(0.4)] * 50 + [create_verdict(0.9, [name], reason + title)] * 2
    )
    page = open_report(report)

    assert page.title().startswith(title)
    assert page.locator("h1").inner_text() == title
    assert page.locator("figcaption b").all_inner_texts() == [name, value]
    assert page.locator("#field-0 .ytick").all_text_contents() == ["usual", value]
    assert page.locator("#scatter .xtitle").text_content() == name
    assert page.locator("#scatter .ytitle").text_content() == value
    assert page.locator("#event-51 dd").all_inner_texts() == [value, name, title]
    assert reason + title in page.locator("#incidents").inner_text()
    hover_over_point(page, page.locator("#scores .xy2 .point").first)
    assert page.locator(".hovertext").text_content() == f"incident 1 of {title}: 2 alerts"
    page.mouse.move(0, 0)
    page.wait_for_selector(".hovertext", state="detached")
    hover_over_point(page, page.locator("#field-0 .point").last)
    lines = page.locator(".hovertext tspan.line").all_text_contents()
    assert lines[1:] == [f"{name}: {value}", "score 0.900", reason + title]
    assert page.locator("body img, body a").count() == 0


def test_the_policy_allows_no_connection_and_no_other_script(open_report):
    page = open_report(create_scored_report(generate_readings(300))[0])
    policy = page.locator("meta[http-equiv=Content-Security-Policy]").get_attribute("content")
    rules = {name: sources for name, *sources in map(str.split, policy.split(";"))}
    assert rules["default-src"] == ["'none'"]
    assert [source[:8] for source in rules["script-src"]] == ["'sha256-"] * 2
    assert rules["img-src"] == ["data:", "blob:"]


@pytest.mark.parametrize(("size", "heading"), [(0, "No events"), (50, "Still warming up")])
def test_nothing_scored(open_report, size, heading):
    page = open_report(create_scored_report(generate_readings(size), time="at")[0])
    assert page.locator("h2").first.inner_text() == heading
    assert page.locator(".tile b").first.inner_text() == str(size)


def test_no_anomalies(open_report):
    page = open_report(create_scored_report([{"x": 1.0}] * 400)[0])
    assert list_drawn_charts(page) == ["scores", "field-0", "histogram", "scatter"]
    assert "No event was flagged" in page.locator("#top").inner_text()
    assert page.locator("#scores .xtitle").text_content() == "event"


def test_only_categories(open_report):
    rng = np.random.default_rng(0)
    events = [{"verb": str(rng.choice(["GET", "PUT"])), "os": "linux"} for _ in range(600)]
    page = open_report(create_scored_report([*events, {"verb": "BREW", "os": "linux"}])[0])
    assert list_drawn_charts(page) == ["scores", "field-0", "field-1", "histogram", "scatter"]
    assert "BREW" in page.locator("#field-0 .ytick").all_text_contents()


def test_extreme_numbers_are_drawn_inside_the_chart(open_report):
    outliers = [1.7e308, -1.7e308, math.inf, -math.inf, math.nan, None, "oops", 10**400, 5e-324]
    rng = np.random.default_rng(0)
    events = [{"x": rng.normal(5), "y": rng.choice([-1e308, 1e308])} for _ in range(300)]
    events += [{"x": value, "y": value} for value in outliers]
    report = create_stub_report({"x": "number", "y": "number"})
    report.add(
        events, [create_verdict(0.4)] * 300 + [create_verdict(0.9, ["x", "y"])] * len(outliers)
    )
    page = open_report(report)
    for chart in ("#field-0", "#field-1", "#scatter"):
        assert page.locator(f"{chart} .point").count() == len(events)
    low, high = page.locator("#field-0").evaluate("(chart) => chart.layout.yaxis.range")
    assert high - low < 18  # The normal values, about 2 to 8, keep a third of the axis.
    assert "x: 1.7e+308" in get_trace(page, "#field-0", "alert")["text"][0]
