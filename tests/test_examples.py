"""Each example runs, and finds the anomalies injected into its data."""

import runpy
from datetime import datetime
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()


def test_river_pipeline_finds_most_faults(run_example):
    precision, recall = run_example("river_pipeline")
    assert precision > 0.7
    assert recall > 0.7


def test_host_fleet_pages_for_the_busy_host_at_once_and_seldom_otherwise(run_example):
    pages = run_example("host_fleet")
    start, end = datetime(2025, 3, 4, 16), datetime(2025, 3, 4, 16, 30)
    fault = [(r, v) for r, v in pages if r["host"] == "web-2" and start <= r["time"] < end]
    reading, verdict = fault[0]
    assert reading["time"] == start
    assert verdict.reasons[0].field == "cpu"
    assert len({v.incident for _, v in fault}) == 1
    assert len(fault) <= 3
    assert max(pages, key=lambda page: page[1].severity) in fault
    assert len(pages) - len(fault) <= 8


def test_card_fraud_catches_most_frauds_and_writes_the_report(run_example, tmp_path):
    summary = run_example("card_fraud")
    assert summary.flagged.recall > 0.7
    assert summary.flagged.precision > 0.35
    assert "this card&#39;s usual" in (tmp_path / "card_fraud.html").read_text("utf-8")


def test_a_primed_detector_scores_its_first_live_event(run_example):
    verdicts = run_example("prime_then_live")
    assert not any(verdict.warming_up for verdict in verdicts)
    leading_fields = [
        verdict.reasons[0].field if verdict.is_anomaly else None for verdict in verdicts
    ]
    assert leading_fields == ["latency_ms", None, "status", "response.bytes"]
