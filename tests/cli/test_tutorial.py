"""The tutorial's Python and shell blocks run in order, and show what its text says."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def run_block(language, code):
    shell_prefix = f'streamiforest() {{ {shlex.quote(sys.executable)} -m streamiforest "$@"; }}\n'
    command = (
        ["sh", "-ec", shell_prefix + code] if language == "sh" else [sys.executable, "-c", code]
    )
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")
def test_tutorial_runs():
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE)
    outputs = [run_block(language, code) for language, code in blocks]
    _, water, top, evaluation, description, live, python = outputs
    assert "page  incident" in water
    _, without_entity, with_entity = top.split("p-value")
    assert "this card" not in without_entity
    assert "this card" in with_entity
    assert with_entity.count("fraud=1") == 3
    assert float(re.search(r"ROC AUC +([\d.]+)", evaluation)[1]) > 0.95
    assert "Baselines of card 'card-7'" in description
    assert json.loads(live)["reasons"][0]["field"] == "amount"
    assert python.startswith("True amount is 3000")
