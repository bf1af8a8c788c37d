"""Tests that need a separate process: pipes, signals, terminals and resource limits."""

import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from streamiforest import Detector
from tests.cli.conftest import (
    TIMEOUT_SECONDS,
    encode_json_lines,
    generate_payments,
    parse_json_lines,
    read_output_line,
    write_events,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals"),
]

EVENTS = generate_payments()


@pytest.mark.parametrize(
    ("name", "stop"),
    [("in.csv", signal.SIGINT), ("in.jsonl", signal.SIGTERM), ("in.jsonl", signal.SIGHUP)],
)
def test_verdicts_are_flushed_and_a_signal_saves_state(start_cli, name, stop):
    lines = Path(write_events(name, EVENTS[:5])).read_bytes().splitlines(keepends=True)
    process = start_cli("score", "-", "--state", "s", bufsize=0)
    process.stdin.write(b"".join(lines[:-5]))
    for line, event in zip(lines[-5:], EVENTS, strict=False):
        process.stdin.write(line)
        assert (
            parse_json_lines(read_output_line(process).decode())[0]["event"]["amount"]
            == event["amount"]
        )
    process.send_signal(stop)
    assert process.wait(TIMEOUT_SECONDS) == 128 + stop
    assert Detector.load("s").n_events == 5


def test_state_after_a_signal_matches_the_written_verdicts(start_cli, run_cli):
    events = EVENTS * 60
    process = start_cli("score", write_events("in.jsonl", events), "--state", "s", bufsize=0)
    first = read_output_line(process)
    process.terminate()
    written = (first + process.stdout.read()).decode()
    assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
    count = written.count("\n")
    assert count < len(events)
    rest = run_cli("score", write_events("rest.jsonl", events[count:]), "--state", "s").out
    assert (written + rest).splitlines() == run_cli("score", "in.jsonl").out.splitlines()


def test_closed_output_pipe_exits_with_status_0(start_cli):
    process = start_cli("score", write_events("in.csv", EVENTS * 20), "-q")
    read_output_line(process)
    process.stdout.close()
    assert (process.wait(TIMEOUT_SECONDS), process.stderr.read()) == (0, b"")


def test_gzip_on_standard_input_and_a_misspelt_field_there(start_cli):
    packed = gzip.compress(Path(write_events("in.jsonl", EVENTS)).read_bytes())
    out, err = start_cli("score", "--ignore", "amuont").communicate(packed, TIMEOUT_SECONDS)
    assert [row["event"] for row in parse_json_lines(out.decode())] == EVENTS
    assert err.count(b"did you mean 'amount'") == 1


def test_a_shell_redirect_onto_the_input_is_refused(start_cli):
    before = Path(write_events("in.jsonl", EVENTS)).read_bytes()
    with open("in.jsonl", "ab") as out, open("in.jsonl", "rb") as source:
        process = start_cli("score", stdin=source, stdout=out)
    assert b"standard output is the same file as the input" in process.stderr.read()
    assert Path("in.jsonl").read_bytes() == before


def test_a_terminal_gets_a_table(start_cli):
    primary, secondary = os.openpty()
    process = start_cli("score", write_events("in.csv", EVENTS), "--top", "1", stdout=secondary)
    assert process.wait(TIMEOUT_SECONDS) == 0
    shown = os.read(primary, 10_000)
    os.close(primary)
    os.close(secondary)
    assert b"p-value" in shown
    assert b"ALERT" in shown


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
@pytest.mark.parametrize(("opening", "between"), [(b"", b"\n"), (b"[", b",")])
def test_event_larger_than_memory_is_rejected(start_cli, opening, between):
    import resource

    cap = 600 * 2**20
    process = start_cli("score", env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
    process.stdin.write(opening + b'{"a": 1}' + between + b'{"a": "')
    for _ in range(cap // 2**20):
        process.stdin.write(b"x" * 2**20)
    out, err = process.communicate(
        b'"}' + between + b'{"a": 3}' + b"]" * len(opening), TIMEOUT_SECONDS
    )
    assert [row["event"]["a"] for row in parse_json_lines(out.decode())] == [1, 3]
    assert b" 2: larger than the limit" in err


def test_help_does_not_import_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "streamiforest", "score", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "numba", "river", "rich", "kafka", "pyarrow"}


def test_misspelt_entity_on_a_pipe_stops_the_run(start_cli):
    process = start_cli("score", "--entity", "crad")
    _, errors = process.communicate(encode_json_lines(EVENTS), TIMEOUT_SECONDS)
    assert process.returncode == 2
    assert b"--entity: the input has no field 'crad'; did you mean 'card'?" in errors
