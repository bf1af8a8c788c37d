"""`--state`: locking, checkpoints, stalled output, and resuming an input."""

import gzip
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from streamiforest import Detector
from streamiforest.runtime.checkpoint import load_processor
from tests.cli.conftest import (
    TIMEOUT_SECONDS,
    encode_json_lines,
    generate_payments,
    read_output_line,
    wait_until,
    write_events,
)

EVENTS = generate_payments()
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def count_saved_events(path="s"):
    return Detector.load(path).n_events if os.path.exists(path) else 0


def feed_events(process, events):
    """Write each event and read its verdict, so that neither pipe can fill."""
    lines = []
    for event in events:
        process.stdin.write(encode_json_lines([event]))
        lines.append(read_output_line(process).decode())
    return "".join(lines)


def test_state_file_and_detector_snapshot_are_interchangeable(run_cli):
    expected = [verdict.score for verdict in Detector().process_many(EVENTS)]
    detector = Detector()
    detector.process_many(EVENTS[:200])
    detector.save("s")
    rows = run_cli("score", write_events("in.jsonl", EVENTS[200:400]), "--state", "s").parse_rows()
    assert [row["score"] for row in rows] == expected[200:400]
    assert [v.score for v in Detector.load("s").process_many(EVENTS[400:])] == expected[400:]


@pytest.mark.slow
def test_second_run_on_a_state_in_use_is_refused(start_cli, run_cli):
    first = start_cli("score", "--state", "s", bufsize=0)
    feed_events(first, EVENTS[:3])
    os.symlink("s", "link")
    path = write_events("in.jsonl", EVENTS)
    for name in ("s", "link"):
        result = run_cli("score", path, "--state", name)
        assert (result.status, result.out) == (2, "")
        assert "in use by another run" in result.err
    first.communicate(timeout=TIMEOUT_SECONDS)
    assert count_saved_events() == 3
    assert run_cli("score", path, "--state", "s").status == 0


@pytest.mark.slow
def test_idle_pipe_is_checkpointed_and_resumes_after_sigkill(start_cli, run_cli):
    expected = run_cli("score", write_events("all.jsonl", EVENTS)).out
    flags = ("--state", "s", "--resume", "--checkpoint-interval", "0.1")
    first = start_cli("score", *flags, bufsize=0)
    output = feed_events(first, EVENTS[:460])
    wait_until(lambda: count_saved_events() == 460)
    first.kill()
    first.wait()
    # As `tail -n +1 -f` does, the producer starts again from the first line.
    rest, _ = start_cli("score", *flags).communicate(encode_json_lines(EVENTS), TIMEOUT_SECONDS)
    assert output + rest.decode() == expected


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("stderr", ["separate", "shared"])
def test_sigterm_ends_a_run_whose_output_is_stalled(start_cli, run_cli, stderr):
    run_cli("score", write_events("first.jsonl", EVENTS[::-1]), "--state", "s")
    saved = Path("s").read_bytes()
    path = write_events("in.jsonl", EVENTS * 20)
    options = {"stderr": subprocess.STDOUT} if stderr == "shared" else {}
    process = start_cli("score", path, "--state", "s", "-q", bufsize=0, **options)
    read_output_line(process)
    process.terminate()
    assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
    assert Path("s").read_bytes() == saved
    assert options or b"s is unchanged" in process.stderr.read()


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_resume_scores_only_what_was_appended(run_cli, name):
    expected = run_cli("score", write_events(name, EVENTS)).out
    outputs = [
        run_cli("score", write_events(name, EVENTS[:count]), "--state", "s", "--resume").out
        for count in (1, 250, 250, 600)
    ]
    assert "".join(outputs) == expected
    assert count_saved_events() == len(EVENTS)


def test_resume_scores_all_of_a_rotated_file(run_cli):
    for events in (EVENTS[:200], EVENTS[200:]):
        result = run_cli("score", write_events("in.jsonl", events), "--state", "s", "--resume")
        assert [row["event"] for row in result.parse_rows()] == events


@pytest.mark.parametrize("events", [EVENTS[:100], EVENTS[:100] + EVENTS[101:]])
def test_resume_refuses_an_input_that_has_changed(run_cli, events):
    run_cli("score", write_events("in.jsonl", EVENTS[:200]), "--state", "s")
    result = run_cli("score", write_events("in.jsonl", events), "--state", "s", "--resume")
    assert (result.status, result.out, count_saved_events()) == (2, "", 200)
    assert "line 200 is missing or has changed" in result.err


def test_repeated_input_without_resume_is_scored_and_reported(run_cli):
    run_cli("score", write_events("in.jsonl", EVENTS), "--state", "s")
    result = run_cli("score", "in.jsonl", "--state", "s")
    assert len(result.parse_rows()) == len(EVENTS)
    assert "--resume would skip that part" in result.err


@pytest.mark.slow
def test_evaluate_saves_a_model_and_never_scores_what_it_has_learned(run_cli):
    labelled = [event | {"y": index % 10 == 0} for index, event in enumerate(EVENTS)]
    write_events("a.jsonl", labelled[:400])
    write_events("b.jsonl", labelled[400:])
    flags = ("--label", "y", "--state", "s", "--json")
    run_cli("evaluate", "a.jsonl", *flags, "--seed", "5")
    assert run_cli("evaluate", "a.jsonl", *flags).out == run_cli("evaluate", "a.jsonl", *flags).out
    assert (count_saved_events(), Detector.load("s").settings.seed) == (400, 0)
    assert json.loads(run_cli("evaluate", "b.jsonl", *flags).out)["warming_up"] == 0
    assert "has already learned this input" in run_cli("evaluate", "b.jsonl", *flags).err
    assert "has already learned this input" in run_cli("evaluate", "a.jsonl", *flags).err
    expected = Detector().process_many([*EVENTS, EVENTS[0]])[-1]
    assert Detector.load("s").process_one(EVENTS[0]) == expected


@pytest.mark.parametrize("flags", ["", "--ignore city", "--ignore city --ignore y"])
def test_a_backtests_model_never_scores_the_label(run_cli, flags):
    labelled = [event | {"y": int(index % 50 == 0)} for index, event in enumerate(EVENTS)]
    write_events("a.csv", labelled[:200])
    run_cli("evaluate", "a.csv", "--label", "y", "--ignore", "city", "--state", "s")
    result = run_cli("score", write_events("b.csv", labelled[200:]), "--state", "s", *flags.split())
    expected = Detector(ignore="city").process_many(EVENTS)[200:]
    assert [row["score"] for row in result.parse_rows()] == [v.score for v in expected]


def test_a_backtests_model_does_not_need_the_label(run_cli):
    write_events("a.csv", [event | {"y": index % 2} for index, event in enumerate(EVENTS[:200])])
    flags = ("--ignore", "city", "--state", "s")
    run_cli("evaluate", "a.csv", "--label", "y", *flags)
    result = run_cli("score", write_events("b.csv", EVENTS[200:]), *flags)
    assert (result.status, "streamiforest:" in result.err) == (0, False)
    load_processor("s").check_fields()


def test_inspect_counts_labels(run_cli):
    detector = Detector(event_id="ts")
    detector.process_many(EVENTS)
    for event_id in (EVENTS[7]["ts"], "absent"):
        detector.learn_label(event_id, True)
    detector.save("s")
    assert "Labels          1 anomalous, 1 unknown\n" in run_cli("inspect", "s").out


def test_a_rule_on_an_absent_field_is_reported(run_cli):
    rules = ("--suppress", "amuont < 5", "--suppress", "[1, 2].exists(n, n == items)")
    result = run_cli("score", write_events("in.csv", EVENTS), *rules)
    assert (result.status, result.err.count("has no field")) == (0, 1)
    assert "no field 'amuont'; did you mean 'amount'?" in result.err


def test_decision_settings_change_and_the_model_is_kept(run_cli):
    detector = Detector(threshold=0.9)
    detector.process_many(EVENTS[:300])
    detector.save("s")
    flags = ("--state", "s", "--alert-rate", "0.2", "--suppress", "amount > 1000.0")
    result = run_cli("score", write_events("in.jsonl", EVENTS[300:]), *flags)
    detector.update_settings(alert_rate=0.2, suppress=["amount > 1000.0"])
    expected = [(v.score, v.is_anomaly) for v in detector.process_many(EVENTS[300:])]
    assert [(row["score"], row["is_anomaly"]) for row in result.parse_rows()] == expected
    assert sum(is_anomaly for _, is_anomaly in expected) > 30
    assert "1 suppressed" in result.err
    assert Detector.load("s").settings == detector.settings


@pytest.mark.parametrize("flags", [(), ("--interval", "1m")])
def test_new_time_format_is_accepted_with_saved_state(run_cli, flags):
    def write_days(pattern, days):
        return write_events("in.csv", [{"ts": pattern.format(n), "x": n} for n in days])

    run_cli("score", write_days("{}/01/2024", [13]), "--time=ts", "--state=s", *flags)
    path = write_days("2024 {:03}", [13, 14])
    assert run_cli("score", path, "--state=s").status == 2
    assert run_cli("score", path, "--state=s", "--time-format=%Y %j", "--alert-rate=2%").status == 0
    settings = json.loads(run_cli("inspect", "s", "--json").out)["settings"]
    assert (settings["time_format"], settings["alert_rate"]) == ("%Y %j", 0.02)


def test_format_1_state_continues_with_the_command(run_cli):
    directory = Path(__file__).parents[1] / "reference/snapshots_v1"
    Path("s").write_bytes(gzip.decompress((directory / "numbers.state.gz").read_bytes()))
    detector = Detector.load("s")
    events = [dict.fromkeys(detector.field_roles, n / 10) for n in range(5)]
    rows = run_cli("score", write_events("in.jsonl", events), "--state", "s").parse_rows()
    assert [row["score"] for row in rows] == [v.score for v in detector.process_many(events)]
    assert not rows[0]["warming_up"]


def test_inspect_shows_the_model_and_an_entity(run_cli):
    events = [{"card": n % 20, "amount": 10 * (1 + n % 20) + n % 3 - 1} for n in range(600)]
    run_cli("score", write_events("in.csv", events), "--entity=card", "--state=s")
    text = run_cli("inspect", "s", "--entity", "card=4").out
    assert f"score {Detector.load('s').alert_threshold:.4f}" in text
    assert re.search(r'entities +\["card"\]\n\nFields\n +amount +number\n +card +entity', text)
    assert float(re.search(r"from 30 events\n +amount +(.*)", text)[1]) == pytest.approx(50, abs=2)
    assert "from 0 events: none" in run_cli("inspect", "s", "--entity", "card=99").out
    assert run_cli("inspect", "s", "--entity", "crad=4").status == 2
    assert "not a streamiforest snapshot" in run_cli("inspect", "in.csv").err
