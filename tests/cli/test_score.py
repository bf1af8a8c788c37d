import csv
import io
import json
import os
import re
import tomllib
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from streamiforest import Detector, Settings
from tests.cli.conftest import SPIKE_INDEX, generate_payments, parse_json_lines, write_events

EVENTS = generate_payments()


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "in.json", "in.parquet"])
def test_every_format_gives_the_detectors_verdicts_and_echoes_the_event(run_cli, name):
    if name == "in.parquet":
        pq.write_table(pa.Table.from_pylist(EVENTS), name)
    elif name == "in.json":
        Path(name).write_text(json.dumps(EVENTS, indent=1))
    else:
        write_events(name, EVENTS)
    result = run_cli("score", name)
    verdicts = json.loads(msgspec.json.encode(Detector().process_many(EVENTS)))
    assert result.parse_rows() == [{**v, "event": e} for v, e in zip(verdicts, EVENTS, strict=True)]
    assert result.status == 0
    assert result.err.count("Fields") == 1
    assert "600 events" in result.err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--entity card --time ts", {"entities": ["card"], "time": "ts"}),
        ("--by city --window 300", {"by": "city", "window": 300}),
        ("--time ts --window 2h", {"time": "ts", "window": "2h"}),
        ("--series --field amount", {"series": True, "fields": ["amount"]}),
        ("--shingle 3 --seed 5", {"shingle": 3, "seed": 5}),
        ("--role items=category --ignore city", {"roles": {"items": "category"}, "ignore": "city"}),
        ("--config c.toml --alert-rate 5%", {"alert_rate": 0.05, "n_trees": 20}),
    ],
)
def test_flags_are_the_python_settings(run_cli, flags, expected):
    Path("c.toml").write_text("alert_rate = 0.2\nn_trees = 20\n")
    result = run_cli("score", write_events("in.csv", EVENTS), *flags.split())
    verdicts = Detector(**expected).process_many(EVENTS)
    assert [(row["score"], row["is_anomaly"]) for row in result.parse_rows()] == [
        (verdict.score, verdict.is_anomaly) for verdict in verdicts
    ]
    assert "window spans" in result.err or "--time" not in flags


def test_output_filters_select_the_expected_rows(run_cli):
    rows = run_cli("score", write_events("in.jsonl", EVENTS)).parse_rows()
    assert rows[SPIKE_INDEX]["severity"] > 0
    assert run_cli("score", "in.jsonl", "--only-anomalies").parse_rows() == [
        row for row in rows if row["is_anomaly"]
    ]
    assert run_cli("score", "in.jsonl", "--incidents").parse_rows() == [
        r for r in rows if r["severity"]
    ]
    assert (
        run_cli("score", "in.jsonl", "--top", 7).parse_rows()
        == sorted(rows, key=lambda r: -r["score"])[:7]
    )


def test_invalid_lines_are_rejected_without_affecting_others(run_cli):
    clean = run_cli("score", write_events("in.jsonl", EVENTS)).out
    lines = Path("in.jsonl").read_text().splitlines()
    bad = ['{"amount": ', '{"a":' * 40 + "1" + "}" * 40]
    Path("in.jsonl").write_text(
        "\n".join([*lines[:2], bad[0], *lines[2:400], bad[1], *lines[400:]])
    )
    result = run_cli("score", "in.jsonl", "--rejects", "bad.jsonl")
    assert (result.status, result.out) == (1, clean)
    assert "line 3: not valid JSON" in result.err
    assert "line 402: " in result.err
    kept = [json.loads(line) for line in Path("bad.jsonl").read_text().splitlines()]
    assert [(entry["line"], entry["text"]) for entry in kept] == [(3, bad[0]), (402, bad[1])]


def test_output_is_valid_json_whatever_the_numbers(run_cli):
    non_finite = [
        {**EVENTS[0], "amount": float(text), "id": 10**25} for text in ("nan", "inf", "-inf")
    ]
    for name in ("in.jsonl", "in.csv"):
        result = run_cli("score", write_events(name, [{**e, "id": 1} for e in EVENTS] + non_finite))
        echoed = [row["event"] for row in result.parse_rows()[-3:]]
        assert [(event["amount"], int(event["id"])) for event in echoed] == [(None, 10**25)] * 3


@pytest.mark.slow
def test_csv_output_has_no_formulas_and_loses_no_field(run_cli):
    texts = ["=1+1", "@x", " -2+3", "+A1", "a;=B2", "\t=C", "-5", 'say "hi", \n bye']
    events = [{"n": -1.5, "geo": {"=k": text}, "tags": [1, "a"]} for text in texts]
    events += [{"n": 0}] * 20_000 + [{"late": 1}]
    run_cli("score", write_events("in.jsonl", events), "-o", "out.csv")
    rows = list(csv.DictReader(io.StringIO(Path("out.csv").read_text())))
    assert [row["event.geo.=k"] for row in rows[:8]] == [
        *("'=1+1", "'@x", "' -2+3", "'+A1", "a;'=B2", "'\t'=C", "-5", texts[-1])
    ]
    assert (rows[0]["event.n"], rows[0]["event.tags"]) == ("-1.5", '[1,"a"]')
    assert (rows[0]["warming_up"], rows[-1]["other_fields"]) == ("true", '{"late":1}')


def test_terminal_control_characters_are_escaped(run_cli):
    events = [{**event, "\x1b[2J": "ok"} for event in EVENTS] + [{"\x1b[2J": "\x9b1m\x1b]0;x\x07"}]
    result = run_cli("score", write_events("in.jsonl", events), "--format", "table")
    assert "\\x1b[2J=\\x9b1m" in result.out
    assert "ALERT" in result.out
    assert (result.out + result.err).replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
@pytest.mark.parametrize("flag", ["--ignore", "--time", "--entity", "--by", "--field"])
def test_a_misspelt_field_is_an_error_before_any_output(run_cli, name, flag):
    Path("out.jsonl").write_text("earlier results")
    result = run_cli("score", write_events(name, EVENTS), flag, "amuont", "-o", "out.jsonl")
    assert result.status == 2
    assert f"{flag}: the input has no field 'amuont'; did you mean 'amount'?" in result.err
    assert Path("out.jsonl").read_text() == "earlier results"


@pytest.mark.parametrize("flag", ["--ignore", "--time", "--entity", "--by", "--field"])
@pytest.mark.slow
def test_uppercase_header_matches_flags(run_cli, flag):
    events = [{"step": n // 100, "x": n * n % 97} for n in range(600)]
    clean = run_cli("score", write_events("clean.csv", events), flag, "step")
    uppercase_events = [{"STEP": event["step"], "x": event["x"]} for event in events]
    result = run_cli("score", write_events("in.csv", uppercase_events), flag, "step")
    assert (result.status, result.parse_rows()) == (0, clean.parse_rows())
    assert "read the column 'STEP' as 'step'" in result.err


def test_uppercase_header_matches_saved_state(run_cli):
    events = [{"card": f"c{n % 9}", "amount": n * n % 97} for n in range(600)]
    uppercase_events = [{name.upper(): value for name, value in event.items()} for event in events]
    results = []
    for state, second in (("a.state", events), ("b.state", uppercase_events)):
        run_cli("score", write_events("first.csv", events), "--entity", "card", "--state", state)
        results.append(
            run_cli("score", write_events("second.csv", second), "--state", state).parse_rows()
        )
    assert len(results[0]) == len(events)
    assert results[0] == results[1]


def test_columns_that_differ_only_in_case_are_not_guessed_between(run_cli):
    path = write_events("in.csv", [{"Step": n, "STEP": n % 7, "x": n % 5} for n in range(200)])
    result = run_cli("score", path, "--ignore", "step")
    assert result.status == 2
    assert "no field 'step'; did you mean" in result.err
    assert list(run_cli("score", path, "--ignore", "Step").parse_rows()[0]["event"]) == [
        "Step",
        "STEP",
        "x",
    ]


def test_an_unreadable_time_names_the_flag(run_cli):
    events = [
        {"ts": "soon" if n == 150 else f"2024-01-{1 + n // 10:02}", "x": n} for n in range(200)
    ]
    result = run_cli("score", write_events("in.jsonl", events), "--time", "ts")
    assert result.status == 1
    assert "line 151: ts: cannot read 'soon' as a time" in result.err
    assert "--time-format" in result.err


@pytest.mark.slow
def test_a_rare_field_is_not_taken_for_a_misspelling(run_cli):
    events = [{"a": n % 7} for n in range(30_000)] + [{"a": 1, "geo": {"note": None}}]
    assert run_cli("score", write_events("in.jsonl", events), "--ignore", "geo.note").status == 0


@pytest.mark.slow
def test_date_order_comes_from_lookahead_or_time_format(run_cli):
    def score_dates(pattern, days, *flags):
        events = [{"day": pattern.format(1 + n // 2000), "x": n % 11} for n in range(days * 2000)]
        result = run_cli("score", write_events("in.csv", events), "--time", "day", *flags)
        return result.status, [row["score"] for row in result.parse_rows()], result.err

    assert score_dates("{:02}/01/2024", 13)[:2] == score_dates("2024-01-{:02}", 13)[:2]
    status, written, message = score_dates("{:02}/01/2024", 2)
    assert (status, written) == (2, [])
    assert "line 2002: '02/01/2024'" in message
    assert "--time-format day-first" in message
    assert score_dates("{:02}/01/2024", 2, "--time-format", "day-first")[0] == 0
    assert "--time-format excel" in score_dates("4530{}.5", 1)[2]


@pytest.mark.parametrize(
    "flags",
    [
        *(f"{flag} in.csv" for flag in ("--output", "--rejects", "--report", "--state")),
        *("-o link", "-o hard", "-o x --rejects ./x", "--state x --report x"),
        "--config c.toml -o c.toml",
    ],
)
def test_no_output_may_overwrite_the_input_or_another(run_cli, flags):
    before = Path(write_events("in.csv", EVENTS)).read_bytes()
    os.symlink("in.csv", "link")
    os.link("in.csv", "hard")
    Path("c.toml").write_text("seed = 1")
    result = run_cli("score", "in.csv", *flags.split())
    assert (result.status, Path("in.csv").read_bytes()) == (2, before)
    assert "same file" in result.err
    assert not Path("x").exists()


def test_state_resumes_exactly_with_its_own_settings(run_cli):
    flags = ["--alert-rate", "0.05", "--time", "ts", "--ignore", "items"]
    whole = run_cli("score", write_events("all.csv", EVENTS), *flags).out
    first = run_cli("score", write_events("a.csv", EVENTS[:333]), "--state", "s", *flags).out
    saved = Path("s").read_bytes()
    conflict = run_cli("score", "a.csv", "--state", "s", "--seed", "2")
    assert (conflict.status, conflict.out, Path("s").read_bytes()) == (2, "", saved)
    assert "--seed 0, not 2" in conflict.err
    assert (
        first + run_cli("score", write_events("b.csv", EVENTS[333:]), "--state", "s").out == whole
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("absent.csv", "absent.csv: No such file"),
        ("in.csv --state no/such/s", "no/such/s: No such file"),
        ("in.csv --state c.toml", "c.toml: this is not a streamiforest snapshot"),
        ("in.csv --config c.toml", "did you mean 'alert_rate'"),
        ("in.csv --alert-rate 5", "--alert-rate 5.0"),
        ("in.csv --window 6h", "give --time"),
        ("in.csv --interval 1m", "--interval 1m needs event times"),
        ("in.csv --resume", "--resume needs --state"),
        ("in.csv --time city", "no value of 'city' can be read as a time"),
        ("in.csv --time ts --time-format %d", "no value of 'ts' can be read as a time"),
        ("in.csv -o out.parquet", "cannot write .parquet"),
        ("in.csv -o out.html", "cannot write .html"),
        ("in.csv -o out.bz2 --format csv", "end its name in .gz"),
        ("in.csv --rejects bad.xz", "end its name in .gz"),
        ("in.csv --report -", "--report needs the name of a file"),
        ("in.csv --state=", "--state needs the name of a file"),
        (f"in.csv --report {os.devnull}", "needs a regular file"),
    ],
)
def test_invalid_options_give_one_error_line_before_any_output(run_cli, flags, cause):
    write_events("in.csv", EVENTS)
    Path("c.toml").write_text("alertrate = 0.1")
    result = run_cli("score", *flags.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


def test_input_ending_in_warmup_is_reported(run_cli):
    assert "ended during warm-up" in run_cli("score", write_events("in.csv", EVENTS[:9]), "-q").err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_leaves_the_state_as_it_was(run_cli):
    run_cli("score", write_events("in.csv", EVENTS), "--state", "s")
    saved = Path("s").read_bytes()
    result = run_cli("score", "in.csv", "--state", "s", "-o", "/dev/full")
    assert (result.status, Path("s").read_bytes()) == (2, saved)
    assert "/dev/full: No space left" in result.err


NAMES = [*Detector().settings.__struct_fields__, "bogus"]
VALUES = [
    *("0", "1", "-1", "3", "0.2", "1e400", "nan", "true", "9223372036854775808", "2024-01-01"),
    *('""', '"ts"', '"amount"', '"6h"', '"%Y%Y"', '"classic"', '["card"]', "[[]]", '{items="id"}'),
]


@pytest.mark.slow
@settings(derandomize=True, max_examples=80, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(NAMES), st.sampled_from(VALUES), min_size=1, max_size=2))
def test_arbitrary_settings_run_or_give_an_error_that_names_them(run_cli, values):
    Path("c.toml").write_text("\n".join(f"{name} = {value}" for name, value in values.items()))
    result = run_cli("score", write_events("in.jsonl", EVENTS[:150]), "--config", "c.toml")
    if result.status:
        # A flag may be the singular of its setting, so only the start of the name is compared.
        message = result.err.replace("-", "_")
        assert any(name[:4] in message for name in values), result.err
    else:
        assert len(result.parse_rows()) == 150


VALID_SETTINGS = {
    "alert_rate": "0.2", "threshold": "0.6", "incident_rate": "0.01", "window": "300",
    "suppress": '["amount < 5.0"]', "time": '"ts"', "time_format": '"day-first"',
    "entities": '["card"]', "by": '["city", "items"]', "series": "true", "shingle": "3",
    "directions": '{amount="high"}', "event_id": '"ts"', "fields": '["amount"]',
    "ignore": '["city"]', "roles": '{items="id"}', "max_entities": "5", "max_keys": "1",
    "n_trees": "3", "sample_size": "16", "max_depth": "3", "max_features": "0.5",
    "grace_period": "20", "scoring": '"classic"', "seed": "3",
}  # fmt: skip


@pytest.mark.parametrize("name", Settings.__struct_fields__)
@pytest.mark.slow
def test_every_setting_is_accepted_from_a_config_file(run_cli, name):
    Path("c.toml").write_text(f"{name} = {VALID_SETTINGS[name]}")
    result = run_cli(
        "score", write_events("in.jsonl", EVENTS[:150]), "--config=c.toml", "--state=s"
    )
    assert (result.status, len(result.parse_rows())) == (0, 150)
    assert Detector.load("s").settings == Settings.read(tomllib.loads(Path("c.toml").read_text()))


@pytest.mark.slow
def test_csv_output_keeps_a_nested_column_that_starts_empty(run_cli):
    pq.write_table(pa.table({"n": range(10_001), "geo": [None] * 10_000 + [{"lat": 1.5}]}), "in")
    rows = list(csv.DictReader(io.StringIO(run_cli("score", "in", "--format", "csv").out)))
    assert rows[-1]["event.geo"] == '{"lat":1.5}'


@pytest.mark.slow
def test_closed_pipe_reports_the_unwritten_report(start_cli):
    process = start_cli("score", write_events("in.jsonl", EVENTS * 20), "--report", "page.html")
    process.stdout.readline()
    process.stdout.close()
    assert b"page.html was not written" in process.stderr.read()
    assert not Path("page.html").exists()


@pytest.mark.slow
def test_leading_invalid_times_reject_only_their_events(run_cli):
    events = [{**EVENTS[0], "ts": "soon"}] * 12_000 + EVENTS
    result = run_cli("score", write_events("in.csv", events), "--time", "ts")
    assert (result.status, len(result.parse_rows())) == (1, len(EVENTS))


@pytest.mark.parametrize(("closed", "flags"), [(0, ""), (1, "in.csv"), (2, "in.csv -o out.jsonl")])
@pytest.mark.slow
def test_a_closed_standard_stream_is_an_empty_one(start_cli, closed, flags):
    write_events("in.csv", EVENTS)
    process = start_cli("score", *flags.split(), preexec_fn=lambda: os.close(closed))
    assert (process.communicate()[0], process.returncode) == (b"", 0)


@pytest.mark.parametrize("flags", ["--window 6h", "--interval 1m", "--entity card"])
def test_newest_first_input_is_refused_where_order_matters(run_cli, flags):
    result = run_cli("score", write_events("in.csv", EVENTS[::-1]), "--time", "ts", *flags.split())
    assert (result.status, result.out) == (2, "")
    assert f"from newest to oldest, and {flags.split()[0]}" in result.err


def test_newest_first_input_is_reported_otherwise(run_cli):
    result = run_cli("score", write_events("in.csv", EVENTS[::-1]), "--time", "ts")
    assert (result.status, result.err.count("from newest to oldest")) == (0, 1)


@pytest.mark.parametrize(
    "create_event",
    [
        lambda n: {},
        lambda n: {"id": f"{n * 7919:032x}"},
        lambda n: {"version": 2, "payload": f"{n * 7919:032x}"},
    ],
)
def test_run_in_which_no_varying_field_is_scored_fails(run_cli, create_event):
    result = run_cli(
        "score", write_events("in.jsonl", [*map(create_event, range(700))]), "--state=s"
    )
    assert (result.status, os.path.exists("s")) == (2, False)
    assert "Set --role" in result.err.splitlines()[-1] or not create_event(0)


@pytest.mark.slow
def test_entity_that_first_occurs_late_in_a_file_is_accepted(run_cli):
    events = [{"a": n % 7} for n in range(12_000)] + [{"a": 1, "user": "u"}]
    result = run_cli("score", write_events("in.jsonl", events), "--entity", "user", "-q")
    assert (result.status, result.err) == (0, "")


def test_entity_that_names_an_object_is_refused(run_cli):
    events = [{"a": n % 7, "user": {"id": n % 5}} for n in range(200)]
    result = run_cli("score", write_events("in.jsonl", events), "--entity", "user")
    assert (result.status, result.out) == (2, "")
    assert "'user.id'" in result.err


@pytest.mark.slow
def test_role_change_is_reported_even_when_quiet(run_cli):
    events = [
        {"x": n % 13, "path": f"/p{n % 4}" if n < 200 else n * n % 97 + 0.5} for n in range(5000)
    ]
    result = run_cli("score", write_events("in.jsonl", events), "-q")
    assert re.search(r"'path'.*category.*number", result.err)


def test_several_by_fields_are_all_used(run_cli):
    rows = run_cli("score", write_events("in.csv", EVENTS), "--by=city", "--by=items").parse_rows()
    expected = Detector(by=["city", "items"]).process_many(EVENTS)
    assert [row["score"] for row in rows] == [verdict.score for verdict in expected]


def test_log_is_scored_with_its_own_time_field(run_cli):
    lines = [
        f"2024-01-20 10:{n // 60:02}:{n % 60:02} INFO served in {n % 9} ms" for n in range(600)
    ]
    Path("app.log").write_text("\n".join(lines))
    rows = run_cli("score", "app.log", "--interval", "1m").parse_rows()
    assert [row["event"]["count"] for row in rows] == [60] * 10
    pattern = r"(?P<time>\S+ \S+) \w+ served in (?P<ms>\d+) ms"
    rows = run_cli("score", "app.log", "--line-pattern", pattern, "--window", "1h").parse_rows()
    assert [row["event"]["ms"] for row in rows] == [n % 9 for n in range(600)]


def test_incident_ends_are_written_and_shown_in_the_table(run_cli):
    path = write_events("in.csv", EVENTS)
    number = run_cli("score", path, "--ended-incidents=ends").parse_rows()[SPIKE_INDEX]["incident"]
    ends = {end["number"]: end for end in parse_json_lines(Path("ends").read_text())}
    assert (ends[number]["outcome"], ends[number]["fields"][0]) == ("recovered", "amount")
    table = run_cli("score", path, "--incidents", "--format", "table").out
    assert re.search(rf"page  incident {number},.*\n +end  incident {number}: recovered", table)


@pytest.mark.parametrize("name", ["plain", 'needs "escaping"'])
def test_parquet_rows_are_echoed_whatever_their_types(run_cli, name):
    events = [
        {
            name: n % 7,
            "geo": {"a": {"b": n / 4}, "c": None},
            "tags": [n],
            "opt": {"x": n} if n % 2 else None,
        }
        for n in range(300)
    ]
    pq.write_table(pa.Table.from_pylist(events), "in.parquet")
    assert [row["event"] for row in run_cli("score", "in.parquet").parse_rows()] == events
