"""Record the reference verdicts again, after a change that is meant to alter them.

python -m tests.reference.write_verdicts
"""

import json
from pathlib import Path

from streamiforest import Detector
from tests.reference.cases import CASES

OUTPUT_DIRECTORY = Path(__file__).parent / "verdicts"
EVENT_COUNT = 5000
SAMPLE_INTERVAL = 100


def compute_reference_rows(case_name):
    """Return one row for each alert, and for every hundredth event."""
    generate_events, settings = CASES[case_name]
    verdicts = Detector(**settings).process_many(generate_events(EVENT_COUNT))
    return [
        [
            *(index, verdict.score, verdict.p_value, verdict.incident, verdict.severity),
            ",".join(reason.field for reason in verdict.reasons),
        ]
        for index, verdict in enumerate(verdicts)
        if verdict.is_anomaly or index % SAMPLE_INTERVAL == 0
    ]


if __name__ == "__main__":
    for name in CASES:
        lines = [json.dumps(row) + "\n" for row in compute_reference_rows(name)]
        (OUTPUT_DIRECTORY / f"{name}.jsonl").write_text("".join(lines))
