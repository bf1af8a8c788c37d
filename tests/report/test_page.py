"""The page's content, for each type of value that events can hold."""

import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamiforest import StreamiforestError
from streamiforest.errors import MissingExtraError
from tests.report.streams import (
    START_TIME,
    create_scored_report,
    create_stub_report,
    create_verdict,
    generate_readings,
    render_report,
)


def get_field_scale(values, output_directory, alerts=()):
    report = create_stub_report()
    report.add(
        [{"x": value} for value in (*values, *alerts)],
        [create_verdict(0.5)] * len(values) + [create_verdict(0.9)] * len(alerts),
    )
    return render_report(report, output_directory)[1]["fields"][0]["scale"]


def get_x_positions(times, output_directory):
    report = create_stub_report(time="meta.at")
    report.add(
        [{"x": 1, "meta": {"at": time}} for time in times], [create_verdict(0.5)] * len(times)
    )
    data = render_report(report, output_directory)[1]
    return [x / 1000 - START_TIME if data["has_times"] else x for x in data["points"]["x"]]


@pytest.mark.parametrize(
    "format_time",
    [
        datetime.isoformat,
        pd.Timestamp,
        np.datetime64,
        lambda time: time,
        lambda time: time.replace(tzinfo=UTC).timestamp() * 1000,
    ],
)
def test_the_axis_is_event_time(tmp_path, format_time):
    times = [format_time(datetime(2024, 1, 1) + timedelta(days=day)) for day in range(20)]
    assert get_x_positions(times, tmp_path) == [86_400 * day for day in range(20)]


def test_dates_use_the_inferred_day_order(tmp_path):
    report = create_stub_report(time="at")
    report.detector.time_reader.parse_seconds("31/12/2023")
    report.add([{"x": 1, "at": "02/01/2024"}], [create_verdict(0.5)])
    assert render_report(report, tmp_path)[1]["points"]["time"] == ["2024-01-02 00:00:00"]


def test_outlying_and_missing_times_do_not_extend_the_axis(tmp_path):
    times = [START_TIME + second for second in range(500)]
    times[10], times[20], times[30] = 0, "2999-01-01", None
    positions = get_x_positions(times, tmp_path)
    assert (positions[10], positions[20], positions[30], positions[40]) == (0, 499, 31, 40)


def test_without_any_time_the_axis_counts_events(tmp_path):
    assert get_x_positions([None] * 3, tmp_path) == [1, 2, 3]


@pytest.mark.parametrize(
    "field_settings", [{"ignore": ["note", "disk"]}, {"fields": ["load", "zone"]}]
)
def test_excluded_fields_are_not_plotted(tmp_path, field_settings):
    _, data = render_report(
        create_scored_report(generate_readings(), **field_settings)[0], tmp_path
    )
    assert sorted(field["scale"]["name"] for field in data["fields"]) == ["load", "zone"]


def test_fields_are_ordered_by_attribution(tmp_path):
    names = [f"f{index:03}" for index in range(100)]
    report = create_stub_report(dict.fromkeys(names, "number"))
    verdicts = [
        create_verdict(0.5),
        create_verdict(0.9, ["f090", "f070"]),
        create_verdict(0.8, ["f090"]),
    ]
    report.add([dict.fromkeys(names, value) | {"f000": 0} for value in range(3)], verdicts)
    fields = render_report(report, tmp_path)[1]["fields"]
    leading_fields = [
        (field["scale"]["name"], field["share"], field["attributed_indices"]) for field in fields
    ]
    assert leading_fields[:3] == [("f090", 0.75, [1, 2]), ("f070", 0.25, [1]), ("f001", 0, [])]


def test_attributed_entity_has_a_chart_but_no_scatter_axis(tmp_path):
    report = create_stub_report({"card": "entity", "shop": "entity", "x": "number"})
    events = [{"card": f"c{index}", "shop": "s", "x": index} for index in range(100)]
    report.add(events, [create_verdict(0.5)] * 99 + [create_verdict(0.9, ["card"])])
    data = render_report(report, tmp_path)[1]
    assert [field["scale"]["name"] for field in data["fields"]] == ["card", "x"]
    assert "c99" in [label for _, label in data["fields"][0]["scale"]["ticks"]]
    assert data["scatter"] == [1]


def test_outlier_is_clamped_to_the_axis(tmp_path):
    scale = get_field_scale(np.linspace(4, 6, 200).tolist(), tmp_path, alerts=[1e300, 7.5, None])
    assert scale["ticks"] is None
    assert scale["markers"] == {"200": "above", "202": "missing"}
    assert scale["labels"][200:] == ["1e+300", "7.5", "(missing)"]
    assert (
        scale["positions"][202] < 4 < scale["positions"][201] == 7.5 < scale["positions"][200] < 13
    )


def test_heavy_tails_get_a_log_scale_with_correct_ticks(tmp_path):
    values = [0, 100, 10_000, *np.random.default_rng(0).lognormal(6, 2, 500).tolist()]
    scale = get_field_scale(values, tmp_path)
    ticks = {label: position for position, label in scale["ticks"]}
    assert [ticks["0"], ticks["100"], ticks["10k"]] == pytest.approx(
        scale["positions"][:3], abs=1e-3
    )


def test_numbers_of_any_type_are_plotted(tmp_path):
    values = ["1.5", Decimal("2.5"), np.float32(3), np.int64(4), True, "false", timedelta(0, 2)]
    assert get_field_scale(values, tmp_path)["positions"] == [1.5, 2.5, 3, 4, 1, 0, 2]


def test_invisible_characters_are_escaped(tmp_path):
    report = create_stub_report(title="bad\udcff name")
    report.add([{"x": 1, "who\0": "a\u202eb\ud800\x1b", 7: b"\xff"}], [create_verdict(0.9)])
    page, _ = render_report(report, tmp_path)
    assert r"<dt>who\x00</dt><dd>a\u202eb\ud800\x1b</dd>" in page
    assert r"<h1>bad\udcff name</h1>" in page


def test_ignored_field_may_exceed_the_depth_limit(tmp_path):
    deep = {}
    for _ in range(100):
        deep = {"a": deep}
    events = [event | {"raw": deep} for event in generate_readings()]
    page, data = render_report(create_scored_report(events, ignore=["raw"])[0], tmp_path)
    assert "too large to show" in page
    assert "load" in [field["scale"]["name"] for field in data["fields"]]


def test_events_are_copied(tmp_path):
    report, event = create_stub_report(), {"x": 1}
    for event["x"] in (1, 2, 3):
        report.add([event], [create_verdict(0.5)])
    assert render_report(report, tmp_path)[1]["fields"][0]["scale"]["positions"] == [1, 2, 3]


LEAVES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.datetimes()
)
VALUES = LEAVES | st.lists(LEAVES, max_size=2) | st.dictionaries(LEAVES, LEAVES, max_size=2)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.floats(), VALUES, VALUES, st.floats(0, 1)), min_size=1, max_size=8))
def test_every_alert_has_a_position_for_any_values(tmp_path_factory, rows):
    report = create_stub_report({"x": "number", "y": "number", "z": "category"}, time="at")
    events = [{"x": x, "y": y, "z": y, "at": at} for x, y, at, _ in rows]
    report.add(events, [create_verdict(row[-1]) for row in rows])
    data = render_report(report, tmp_path_factory.getbasetemp())[1]
    assert None not in data["points"]["x"]
    for field in data["fields"]:
        kinds_and_positions = zip(data["points"]["kind"], field["scale"]["positions"], strict=True)
        assert all(
            abs(position) < 1e200 for kind, position in kinds_and_positions if kind == "alert"
        )


def test_lengths_must_match():
    with pytest.raises(StreamiforestError, match="1 verdicts but 2 events"):
        create_stub_report().add([{}, {}], [create_verdict(0.5)])
    with pytest.raises(StreamiforestError, match="1 verdicts but 0 labels"):
        create_stub_report().add([{}], [create_verdict(0.5)], [])


@pytest.mark.parametrize("package", ["plotly", "jinja2"])
def test_constructor_reports_a_missing_extra(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(MissingExtraError, match=r"pip install '\.\[report\]'"):
        create_stub_report()
