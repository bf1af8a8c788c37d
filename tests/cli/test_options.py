"""Flag parsing, for every command."""

import argparse

import pytest

from streamiforest import Settings
from streamiforest.cli.main import build_parser
from streamiforest.cli.options import read_settings
from tests.cli.conftest import generate_payments, write_events

[COMMAND_PARSERS] = [
    action.choices
    for action in build_parser()._actions
    if isinstance(action, argparse._SubParsersAction)
]
KAFKA_ARGUMENTS = ["kafka", "--input", "in", "--group", "g"]


@pytest.mark.parametrize("command", ["score", "evaluate", "kafka"])
def test_every_setting_has_a_flag(command):
    assert set(Settings.__struct_fields__) <= set(COMMAND_PARSERS[command].get_flag_names())


@pytest.mark.parametrize("command", COMMAND_PARSERS)
def test_no_command_accepts_an_abbreviated_flag(command, capsys):
    with pytest.raises(SystemExit) as raised:
        build_parser().parse_args([command, "--hel"])
    assert (raised.value.code, capsys.readouterr().out) == (2, "")


@pytest.mark.parametrize("argument", ["json://127.0.0.1/SECRET", "sasl.password=SECRET"])
def test_a_misplaced_secret_is_not_echoed(argument, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args([*KAFKA_ARGUMENTS, "--notfy", argument])
    message = capsys.readouterr().err
    assert "unrecognized arguments: --notfy" in message
    assert "SECRET" not in message


def test_state_is_not_taken_for_state_topic(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args([*KAFKA_ARGUMENTS, "--state", "bt.state"])
    assert "unrecognized arguments: --state" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        "score --time a --time b",
        "score -o a --output b",
        "score --config a --config b",
        "score --series --no-series",
        "evaluate --label a --label b",
        "demo --report a --report b",
        "kafka --input in --group g --group h",
    ],
)
def test_conflicting_repeats_of_a_flag_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(arguments.split())
    assert "given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--by a --by b", {"by": ("a", "b")}),
        ("--by a --time t --time t", {"by": "a", "time": "t"}),
        ("--direction a=high --direction b=low", {"directions": {"a": "high", "b": "low"}}),
        ("--alert-rate 100/d --incident-rate 0.1%", {"alert_rate": "100/d", "incident_rate": 1e-3}),
        ("--suppress a<1 --suppress b>2", {"suppress": ("a<1", "b>2")}),
        ("--no-series --event-id id", {"series": False, "event_id": "id"}),
        ("--max-features 3 --max-keys 9", {"max_features": 3, "max_keys": 9}),
    ],
)
def test_flags_map_to_settings(flags, expected):
    assert read_settings(build_parser().parse_args(["score", *flags.split()])) == Settings(
        **expected
    )


def test_two_roles_for_one_field_are_refused(run_cli):
    path = write_events("in.csv", generate_payments(5))
    result = run_cli("score", path, "--role", "items=id", "--role", "items=number")
    assert result.status == 2
    assert "--role gives 'items' both 'id' and 'number'" in result.err
