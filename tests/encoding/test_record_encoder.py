"""The generated function encodes every event as flattening does."""

import datetime as dt

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from streamiforest import Detector, EventError, Settings
from streamiforest.encoding.generated_encoder import generate_encode_function
from streamiforest.encoding.record_encoder import RecordEncoder
from streamiforest.encoding.value_encoders import build_field_encoders
from streamiforest.schema.feature_layout import RawLayout
from streamiforest.schema.field_statistics import FieldStatistics
from streamiforest.schema.tracker import SchemaState, SchemaTracker

CODE_KEY = "'); import os #"
ROLES = {"n": "number", "c": "category", "i": "id", "o.n": "number", "o.o.c": "category"}
ROLES |= {"l.0": "number", "l.length": "number", "n.c": "category", CODE_KEY: "number"}
SETTINGS = Settings(entities=("e",), by="e", ignore=("s",), time="ts", event_id="x")
FIELDS = {path: FieldStatistics(role) for path, role in ROLES.items()}
SCHEMA = SchemaTracker(
    SETTINGS, SchemaState(FIELDS, reserved_fields={"s": "ignored", "ts": "time"})
)
LAYOUT = RawLayout(SETTINGS, FIELDS)
ENCODER_ARGUMENTS = build_field_encoders(LAYOUT, SCHEMA), LAYOUT.width, SCHEMA.path_filter
GENERATED_FUNCTIONS = [generate_encode_function(*ENCODER_ARGUMENTS, flat) for flat in (True, False)]

# A fixed list: generating arbitrary Unicode text fails Hypothesis's speed check on a cold cache.
SCALARS = [
    *(None, True, False, 0, -7, 2**63, 10**400, 0.5, float("nan"), float("inf"), b"\xff"),
    *("", " ", "7", "a", " A", "é", "\ud800", "\x1f", "true", "1e400", "$3", "x" * 300),
    *(2**1023, -(10**400), "\u3000", "\u3000a", "e1", "eyJuIjogMX0=", '"a"', " 7 "),
    *('{"n": 1}', "[2]", "[INFO]", "{", dt.date(2024, 1, 1), {"scale": 1, "value": "AQ=="}),
]
keys = st.sampled_from([*"nciolexs", 0, "ts", CODE_KEY])
values = st.recursive(
    st.sampled_from(SCALARS),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(keys, children, max_size=4),
    max_leaves=8,
)
events = st.dictionaries(keys, values, max_size=6)


def assert_generated_functions_match_flattening(event):
    expected_rows, rows = np.zeros((2, 2, LAYOUT.width))
    encoder = RecordEncoder(*ENCODER_ARGUMENTS)
    expected_unknown_values = dict(encoder.encode_record(event, expected_rows, 1))
    for function in GENERATED_FUNCTIONS:
        encoder.encode_known_fields = function
        assert dict(encoder.encode_record(event, rows, 1)) == expected_unknown_values
        np.testing.assert_array_equal(rows, expected_rows)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(events)
def test_generated_function_matches_flattening(event):
    assert_generated_functions_match_flattening(event)


def test_generated_function_matches_flattening_for_every_scalar():
    for value in SCALARS:
        assert_generated_functions_match_flattening(dict.fromkeys([*"nciolexs", "ts"], value))


def test_known_fields_are_written_and_unknown_ones_returned():
    rows = np.zeros((1, LAYOUT.width))
    encoder = RecordEncoder(*ENCODER_ARGUMENTS)
    event = {"n": "7", "o": '{"n": 2.5, "new": " a "}', "l": [4, 5], CODE_KEY: True}
    assert dict(encoder.encode_record(event, rows, 0)) == {"o.new": "a", "l.1": 5}
    numbers = {key.field: rows[0, LAYOUT.columns[key]] for key in LAYOUT.numbers}
    assert numbers == {"n": 7, "o.n": 2.5, "l.0": 4, "l.length": 2, CODE_KEY: 1}


def test_generated_source_holds_no_text_from_events():
    assert all("import" not in function.source for function in GENERATED_FUNCTIONS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::streamiforest.FieldWarning")
@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(events, min_size=1, max_size=20))
@example([{"n": 1, "e": "a", "c": "b", "ts": 5}, {"ts": "soon"}])
def test_only_invalid_times_are_rejected_and_resume_is_exact(sample):
    detector = Detector(grace_period=10, time="ts", entities="e", by="c", series=True)
    stream = sample * (300 // len(sample))
    for event, result in zip(stream, detector.try_many(stream), strict=True):
        if isinstance(result, EventError):
            assert str(result).startswith("ts: ")
            assert event["ts"] not in (None, 5)
        else:
            assert 0 <= result.score <= 1
    resumed = Detector.from_bytes(detector.to_bytes())
    assert repr(resumed.try_many(sample)) == repr(detector.try_many(sample))
