"""Page size and memory are bounded, and the highest alerts are retained."""

import gc
import tracemalloc

import numpy as np
import pytest

from streamiforest.report import sampled_events
from streamiforest.report.summary import TOP_ALERT_COUNT, UNIFORM_SAMPLE_SIZE
from tests.report.streams import create_stub_report, create_verdict, render_report

pytestmark = pytest.mark.slow


def add_scores(report, scores, batch=5000, create_event=lambda index: {"x": index}, **options):
    for start in range(0, len(scores), batch):
        part = scores[start : start + batch]
        events = [create_event(start + offset) for offset in range(len(part))]
        report.add(events, [create_verdict(float(score), **options) for score in part])
    return report


def test_highest_and_isolated_alerts_are_plotted(tmp_path):
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.3, 0.6, 300_000)
    scores[100_000:120_000] = rng.uniform(0.8, 1, 20_000)
    isolated_indices = [5, 60_000, 299_999]
    scores[isolated_indices] = 0.71
    page, data = render_report(add_scores(create_stub_report(), scores), tmp_path)
    highest = (np.argsort(-scores)[:TOP_ALERT_COUNT] + 1).tolist()
    plotted_numbers = data["points"]["number"]
    assert {*highest, *(index + 1 for index in isolated_indices)} <= set(plotted_numbers)
    assert len(plotted_numbers) < 7000
    assert data["fields"][0]["scale"]["positions"] == [number - 1 for number in plotted_numbers]
    assert sum(data["histogram"]["flagged"]) == 20_003
    rows = [page.index(f'id="event-{number}"') for number in highest[:50]]
    assert rows == sorted(rows)


def test_sample_is_uniform_and_not_aliased(tmp_path):
    _, data = render_report(add_scores(create_stub_report(), np.full(160_000, 0.5)), tmp_path)
    numbers = np.array(data["points"]["number"])
    for groups in (numbers % 8, (numbers - 1) // 20_000):
        assert np.bincount(groups) == pytest.approx([UNIFORM_SAMPLE_SIZE / 8] * 8, rel=0.15)


def test_page_is_independent_of_batch_size(tmp_path):
    scores = np.random.default_rng(0).uniform(0.3, 0.8, 12_000).round(2)
    pages = [
        render_report(add_scores(create_stub_report(), scores, batch), tmp_path)[0]
        for batch in (7, 12_000)
    ]
    assert len(set(pages)) == 1


def test_the_threshold_follows_the_verdicts_within_one_batch(tmp_path):
    scores = np.random.default_rng(0).uniform(0.3, 0.9, 20_000).tolist()
    verdicts = [
        create_verdict(s, threshold=0.5 if i < 10_000 else 0.7) for i, s in enumerate(scores)
    ]
    report = create_stub_report()
    report.add([{"x": 1}] * len(scores), verdicts)
    positions, levels = np.array(render_report(report, tmp_path)[1]["threshold"]).T
    assert levels[positions < 9000] == pytest.approx(0.5, abs=0.02)
    assert levels[positions > 10_100] == pytest.approx(0.7)


def test_large_incident_is_not_evicted(tmp_path):
    report = create_stub_report()
    incidents = [1] * 40 + [number // 2 for number in range(4, 24_004)]
    report.add([{"x": 1}] * len(incidents), [create_verdict(0.8, incident=n) for n in incidents])
    page, data = render_report(report, tmp_path)
    assert data["incidents"][0] == [1, 40, "incident 1: 40 alerts"]
    assert "<b>12,001</b><span>incidents" in page


@pytest.mark.parametrize("symbol", ["<", "é", "\N{GRINNING FACE}"])
def test_worst_case_text_stays_under_ten_megabytes(tmp_path, symbol):
    names = [f"{index}{symbol * 190}" for index in range(1000)]
    report = create_stub_report(dict.fromkeys(names, "category"))
    scores = np.random.default_rng(0).uniform(0.3, 0.72, 60_000)
    values = [f"{index}{symbol * 300}" for index in range(20)]
    narrow = [dict.fromkeys(names[:6], value) for value in values]
    options = {"attributed_fields": names[:5], "text": symbol * 1000}
    add_scores(report, scores, create_event=lambda index: narrow[index % 20], **options)
    wide = dict.fromkeys(names[:100], values[0])
    add_scores(report, np.full(50, 0.9), create_event=lambda _: wide, **options)
    page, data = render_report(report, tmp_path)
    assert len(data["fields"]) == 6
    assert len(page.encode()) < 10_000_000


@pytest.mark.parametrize(
    "create_event",
    [
        lambda index: {"x": index, "blob": f"{index}".ljust(200_000)},
        lambda index: {f"field{field}": 0.5 for field in range(1000)} | {"x": index},
    ],
    ids=["long text", "many fields"],
)
def test_memory_is_bounded_in_bytes(monkeypatch, create_event):
    monkeypatch.setattr(sampled_events, "MAX_SAMPLE_BYTES", 500_000)
    tracemalloc.start()
    report = add_scores(
        create_stub_report(), np.full(400, 0.5), batch=20, create_event=create_event
    )
    gc.collect()
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.title
    assert retained_bytes < 1_500_000


def test_attributed_field_of_a_large_event_is_retained(tmp_path):
    event = {f"field{index}": "text" * 40 for index in range(5000)} | {"x": 123.25}
    report = create_stub_report()
    report.add([event], [create_verdict(0.9)])
    page, data = render_report(report, tmp_path)
    assert data["fields"][0]["scale"]["positions"] == [123.25]
    assert "<dd>123.25</dd>" in page
    assert "and more fields" in page
