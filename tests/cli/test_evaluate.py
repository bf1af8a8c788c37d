import json
import random
import re
from pathlib import Path

import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from streamiforest import Detector
from tests.cli.conftest import EPOCH_START, generate_payments, write_events

EVENTS = generate_payments()
# Labels that have nothing to do with the events: only a leak could find them.
LABELS = random.Random(1).choices([True, False], [1, 19], k=len(EVENTS))


@pytest.mark.parametrize(
    ("name", "label", "format_label"),
    [
        ("in.csv", "fraud", lambda flag: {"fraud": "Yes" if flag else "no"}),
        ("in.csv", "meta.y", lambda flag: {"meta.y": float(flag)}),
        ("in.jsonl", "meta.y", lambda flag: {"meta": {"y": flag}}),
    ],
)
def test_metrics_match_a_detector_without_the_label(run_cli, name, label, format_label):
    write_events(
        name, [event | format_label(flag) for event, flag in zip(EVENTS, LABELS, strict=True)]
    )
    result = run_cli("evaluate", name, "--label", label, "--ignore", label, "--json")
    pairs = zip(LABELS, Detector().process_many(EVENTS), strict=True)
    truth, scores = zip(*((flag, v.score) for flag, v in pairs if not v.warming_up), strict=True)
    metrics = json.loads(result.out)
    assert metrics["roc_auc"] == pytest.approx(roc_auc_score(truth, scores), abs=1e-4)
    assert metrics["average_precision"] == pytest.approx(average_precision_score(truth, scores))
    assert "streamiforest:" not in result.err


@pytest.fixture
def labelled_path():
    rows = zip(EVENTS, LABELS, strict=True)
    return write_events("in.csv", [{**event, "label": int(flag)} for event, flag in rows])


def test_the_table_includes_the_chosen_rate(run_cli, labelled_path):
    result = run_cli("evaluate", labelled_path, "--label", "label", "--alert-rate", "0.03")
    assert "ROC AUC" in result.out
    assert re.search(r"^ +0\.03 +\d+ ", result.out, re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--label lable", "did you mean 'label'"),
        ("--label label --entity label", "is the label"),
        ("--label city", "line 2: the label"),
    ],
)
def test_invalid_label_options_are_refused(run_cli, labelled_path, flags, cause):
    result = run_cli("evaluate", labelled_path, *flags.split())
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


@pytest.mark.parametrize("command", ["score in.csv", "evaluate in.csv --label label"])
@pytest.mark.slow
def test_report_is_written(run_cli, labelled_path, command):
    assert run_cli(*command.split(), "--report", "page.html").status == 0
    assert "in.csv" in Path("page.html").read_text()


@pytest.mark.slow
def test_demo_prints_metrics_and_writes_the_report(run_cli):
    result = run_cli("demo", "--report", "page.html")
    assert float(re.search(r"ROC AUC +([\d.]+)", result.out)[1]) > 0.95
    assert result.out.count("ALERT") == 5
    assert "events a second" in result.out
    assert "7% of this data is anomalous" in result.out
    default_recall, highest_recall = map(int, re.findall(r"cover (?:only )?(\d+)%", result.out))
    assert default_recall < highest_recall
    assert "Shuttle" in Path("page.html").read_text()


def test_the_demo_prints_nothing_before_refusing_its_report(run_cli, monkeypatch):
    assert run_cli("demo", "--report", "no/such/page.html").out == ""
    monkeypatch.setattr("streamiforest.report.renderer.find_spec", lambda name: None)
    result = run_cli("demo", "--report", "page.html")
    assert (result.status, result.out) == (2, "")
    assert "'report' extra" in result.err


@pytest.mark.slow
def test_report_is_written_when_labels_have_one_class(run_cli):
    rows = zip(EVENTS, LABELS, strict=True)
    write_events("in.csv", [{**event, "label": "yes" if flag else ""} for event, flag in rows])
    result = run_cli("evaluate", "in.csv", "--label", "label", "--report", "page.html")
    assert (result.status, result.out) == (2, "")
    assert "Report saved to page.html" in result.err
    assert "have an empty label" in result.err.splitlines()[-1]
    assert "in.csv" in Path("page.html").read_text()


def test_a_rejected_record_keeps_its_label(run_cli):
    events = [{**event, "label": flag} for event, flag in zip(EVENTS, LABELS, strict=True)]
    bad = {"ts": "soon", "label": True}
    Path("in.json").write_text(json.dumps([*events, bad]))
    run_cli("evaluate", "in.json", "--label", "label", "--time", "ts", "--rejects", "bad.jsonl")
    assert json.loads(json.loads(Path("bad.jsonl").read_text())["text"]) == bad


def test_alerts_a_day_follow_from_the_times(run_cli, labelled_path):
    flags = ("evaluate", labelled_path, "--label", "label", "--time", "ts")
    summary = json.loads(run_cli(*flags, "--json").out)
    assert summary["days"] == pytest.approx(500 / 1440)
    for row in (*summary["rates"], summary["flagged"]):
        assert row["alerts_per_day"] == pytest.approx(row["alerts"] * 1440 / 500)
    assert "alerts a day" in run_cli(*flags).out


def write_fraud_history(name):
    """One payment a minute. Fraud has a normal amount, so only labels can reveal it."""
    rng = random.Random(0)
    amounts = [round(rng.uniform(10, 90), 2) for _ in range(4000)]
    return write_events(
        name,
        [
            {"id": f"p{n}", "ts": EPOCH_START + 60 * n, "amount": x, "y": int(48 < x < 52)}
            for n, x in enumerate(amounts)
        ],
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), [("in.csv", []), ("in.jsonl", ["--event-id=id"])])
def test_delayed_labels_help_only_once_they_have_arrived(run_cli, name, flags):
    command = ["evaluate", write_fraud_history(name), "--label=y", "--time=ts", "--json", *flags]
    plain = json.loads(run_cli(*command).out)
    late = json.loads(run_cli(*command, "--label-delay=3d").out)
    assert late.pop("label_counts")["pending"] == 4000
    assert late.pop("without_labels") == late == plain
    early = json.loads(run_cli(*command, "--label-delay=1h").out)
    assert early["without_labels"] == plain
    assert 60 <= early["label_counts"]["pending"] <= 70
    assert early["average_precision"] > 5 * plain["average_precision"]
    text = run_cli(*(part for part in command if part != "--json"), "--label-delay=3d").out
    assert re.search(r"Without labels.*ROC AUC.*With labels, 3d late.*ROC AUC", text, re.DOTALL)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--label-delay 7", "--label-delay '7' is not valid"),
        ("--label-delay 7d", "give --time"),
        ("--label-delay 7d --time ts --state s", "needs --event-id"),
        ("--label-delay 7d --time ts --interval 1h", "cannot be combined with --interval"),
    ],
)
def test_invalid_label_delay_is_refused(run_cli, labelled_path, flags, cause):
    result = run_cli("evaluate", labelled_path, "--label", "label", *flags.split())
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
