"""Settings that do not fit the events are reported, with their cause and severity."""

import json
import warnings

import pytest

from streamiforest import Detector, FieldWarning, SettingsError
from streamiforest.events.column_batch import ColumnBatch
from streamiforest.schema.validation import FieldError, validate_field_names
from tests.detector.streams import START_TIME, generate_gaussian_events, generate_payments


def find_problems(events, end_of_input=False, **settings):
    detector = Detector(n_trees=10, **settings)
    with warnings.catch_warnings(action="ignore", category=FieldWarning):
        detector.process_many(events)
    try:
        detector.check_fields(end_of_input)
    except FieldError as error:
        return error.problems
    return []


@pytest.mark.parametrize("parameter", ["time", "by", "entities", "event_id", "fields", "ignore"])
def test_misspelt_field_is_reported_with_the_nearest_name(parameter):
    detector = Detector(**{parameter: "amuont"})
    with pytest.warns(FieldWarning, match=f"`{parameter}`: .*'amuont'.*did you mean 'amount'"):
        detector.process_many(generate_payments(150))
    with pytest.raises(SettingsError, match="did you mean 'amount'") as caught:
        detector.check_fields()
    assert caught.value.problems[0].is_fatal == (parameter not in ("fields", "ignore"))


@pytest.mark.parametrize("parameter", ["time", "by", "entities", "event_id"])
@pytest.mark.parametrize(("name", "member"), [("geo", "geo.country"), ("items", "items.0")])
def test_scalar_parameter_that_names_an_object_is_fatal(parameter, name, member):
    [problem] = find_problems(generate_payments(150), **{parameter: name})
    assert (problem.parameter, problem.field, problem.is_fatal) == (parameter, name, True)
    assert "is an object or a list" in problem.message
    assert member in problem.message


def test_present_and_null_fields_are_valid():
    events = [event | {"device": None} for event in generate_payments(150)]
    assert not find_problems(events, time="ts", entities="device", ignore=["geo", "items.2"])


def test_incomplete_warmup_is_not_a_problem():
    assert not find_problems(generate_gaussian_events(2))


def test_configured_number_without_numbers_is_reported():
    [problem] = find_problems(generate_payments(150), roles={"shop": "number"})
    assert "'shop' a number, but none of its values is" in problem.message


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_stream_with_nothing_to_score_is_reported():
    detector = Detector()
    with pytest.warns(FieldWarning, match=r"no field can be scored.*'id' \(id\)"):
        verdicts = detector.process_many({"id": f"u{index}"} for index in range(300))
    assert all(verdict.warming_up for verdict in verdicts)
    assert not detector.process_many(generate_gaussian_events(1500))[-1].warming_up


def test_constant_scored_fields_beside_varying_unscored_ones_are_fatal():
    events = [{"op": "c", "version": 2, "blob": f"x{index}y"} for index in range(8200)]
    assert not find_problems(events[:300])
    for problems in (find_problems(events), find_problems(events[:300], end_of_input=True)):
        [problem] = problems
        assert problem.is_fatal
        assert "no scored field has varied" in problem.message
        assert "'blob' (id)" in problem.message
    events[1000]["version"] = 3
    assert not find_problems(events)


def test_constant_metric_is_not_a_problem():
    assert not find_problems([{"ts": START_TIME + i, "errors": 0} for i in range(300)], True)


@pytest.mark.parametrize(("window", "is_fatal"), [("6h", True), (8192, False)])
@pytest.mark.parametrize("events_per_time", [1, 150])
def test_newest_first_input_is_reported(window, is_fatal, events_per_time):
    events = [{"ts": START_TIME + 60 * (i // events_per_time), "x": i % 7} for i in range(2000)]
    assert not find_problems(events, time="ts", window=window)
    [problem] = find_problems(events[::-1], time="ts", window=window)
    assert "sorted newest first" in problem.message
    assert problem.is_fatal == is_fatal


EVENT_BATCHES = [
    [{"a": 1, "geo": None, "body": json.dumps({"ts": 1})}],
    [{"geo": {"km": 2}, "late": None}],
]


@pytest.mark.parametrize("name", ["a", "late", "geo.km", "body.ts"])
def test_lookahead_stops_once_the_field_has_appeared(name):
    batches = iter([*EVENT_BATCHES, "unread"])
    validate_field_names({name: "time"}, batches)
    assert list(batches)[-1] == "unread"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("geo.kn", r"did you mean 'geo\.km'"),
        ("geo", r"an object or a list.*'geo\.km'"),
        ("a,b", "give `by` each field separately"),
        ("zzz", "its fields are 'a', 'b'"),
    ],
)
def test_lookahead_names_the_cause(name, message):
    batch = ColumnBatch(["a", "b", "geo"], [[1], [2], [{"km": 2}]])
    with pytest.raises(FieldError, match=message):
        validate_field_names({name: "by"}, [batch])
    with pytest.raises(FieldError, match="`by`"):
        validate_field_names({name: "by"}, [batch], batch.names)


def test_log_whose_only_template_hides_all_variation_is_fatal_at_its_end():
    events = [{"message": f"queue depth {index % 97}"} for index in range(300)]
    assert find_problems(events) == []
    [problem] = find_problems(events, end_of_input=True)
    assert problem.is_fatal
    assert "the values in 'message' ('queue depth <*>')" in problem.message


def test_direction_of_a_category_is_reported():
    events = [{"amount": index % 17 * 1.5, "channel": "ab"[index % 2]} for index in range(200)]
    with pytest.warns(
        FieldWarning, match="`directions` names 'channel', but it has the role categ"
    ):
        Detector(directions={"channel": "high", "amount": "high"}).process_many(events)
