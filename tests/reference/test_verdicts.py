"""Verdicts against stored ones, so that a refactoring cannot change every score unnoticed."""

import json

import pytest

from tests.reference.cases import CASES
from tests.reference.write_verdicts import OUTPUT_DIRECTORY, compute_reference_rows


@pytest.mark.parametrize("case_name", CASES)
def test_verdicts_match_reference(case_name):
    lines = (OUTPUT_DIRECTORY / f"{case_name}.jsonl").read_text().splitlines()
    # The tolerance covers rounding differences between processors.
    expected_rows = [
        [pytest.approx(value, rel=1e-5) if type(value) is float else value for value in row]
        for row in map(json.loads, lines)
    ]
    assert compute_reference_rows(case_name) == expected_rows
