"""Write the format 1 fixtures. Run it with commit a17eb4a installed, never with later code."""

import gzip
import json
import tempfile
from pathlib import Path

from streamiforest import Detector, StreamingIsolationForest
from tests.reference.cases import CASES, generate_numbers, generate_payments

OUTPUT_DIRECTORY = Path(__file__).parent / "snapshots_v1"
LEARNED_COUNT = 1300
CONTINUED_COUNT = 200


def write_fixture(name, snapshot, expected):
    assert snapshot[12] == 1, "the installed code does not write format 1"
    (OUTPUT_DIRECTORY / f"{name}.state.gz").write_bytes(gzip.compress(snapshot, mtime=0))
    (OUTPUT_DIRECTORY / f"{name}.json").write_text(json.dumps(expected) + "\n")


def write_detector_fixture(name, generate_events, settings, learned_count):
    events = generate_events(learned_count + CONTINUED_COUNT)
    detector = Detector(n_trees=10, **settings)
    detector.process_many(events[:learned_count])
    snapshot = detector.to_bytes()
    expected = {
        "event_count": learned_count,
        "field_roles": detector.field_roles,
        "alert_threshold": detector.alert_threshold,
        "window_span": detector.window_span,
        "scores": [verdict.score for verdict in detector.process_many(events[learned_count:])],
    }
    write_fixture(name, snapshot, expected)


def write_forest_fixture():
    events = generate_numbers(400 + CONTINUED_COUNT)
    forest = StreamingIsolationForest(n_trees=10, window_size=300, seed=0)
    for event in events[:400]:
        forest.learn_one(event)
    with tempfile.TemporaryDirectory() as directory:
        forest.save(path := Path(directory) / "forest.state")
        snapshot = path.read_bytes()
    scores = []
    for event in events[400:]:
        scores.append(forest.score_one(event))
        forest.learn_one(event)
    write_fixture("forest", snapshot, {"event_count": 400, "scores": scores})


if __name__ == "__main__":
    for case_name, case in CASES.items():
        write_detector_fixture(case_name, *case, LEARNED_COUNT)
    write_detector_fixture("warmup", generate_payments, {"time": "ts", "entities": ["card"]}, 40)
    write_forest_fixture()
