from copy import copy
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from streamiforest.errors import EventError, SettingsError
from streamiforest.events.timestamps import (
    AmbiguousDateError,
    TimestampParser,
    is_newest_first,
    is_timestamp_text,
)

EXPECTED_SECONDS = datetime(2024, 3, 25, 18, 5, 9, tzinfo=UTC).timestamp()
MIDNIGHT_SECONDS = datetime(2024, 3, 25, tzinfo=UTC).timestamp()
TIMESTAMP_TEXTS = [
    "2024-03-25T18:05:09",
    "2024-03-25 18:05:09",
    " 2024-03-25T18:05:09Z ",
    "2024-03-25T19:05:09+01:00",
    "2024-03-25 18:05:09 UTC",
    "2024-03-25 14:35:09 -0330",
    "2024-03-25 19:05:09 +0100 CET",
    "2024-03-25 19:05:09 +0100 CET m=+0.001",
    "Mar 25, 2024 @ 18:05:09.000",
    "2024-03-25T19:05:09+01:00[Europe/Paris]",
    "2024-03-25 18:05:09,000",
    "2024/3/25 18:05:09",
    "20240325T180509Z",
    "25/03/2024 18:05:09",
    "25/03/2024 18.05.09",
    "25.03.2024, 18:05:09",
    "3/25/2024 6:05:09 PM",
    "3/25/24 6:05:09 p.m.",
    "25-Mar-2024 18:05:09",
    "25/Mar/2024:11:05:09 -0700",
    "Mon, 25 Mar 2024 18:05:09 GMT",
    "Mon Mar 25 14:05:09 EDT 2024",
    "Mon Mar 25 2024 19:05:09 GMT+0100 (Central European Standard Time)",
    "March 25th, 2024 at 6:05:09 pm",
    "2024年3月25日 18:05:09",
]


@pytest.mark.parametrize("text", TIMESTAMP_TEXTS)
def test_text_formats_give_the_same_seconds(text):
    assert TimestampParser().parse_seconds(text) == EXPECTED_SECONDS
    assert is_timestamp_text(text)


@pytest.mark.parametrize(
    "value",
    [
        *(int(EXPECTED_SECONDS) * 10**power for power in (0, 3, 6, 9)),
        *(str(int(EXPECTED_SECONDS) * 10**power) for power in (0, 3, 6, 9)),
        EXPECTED_SECONDS,
        20240325180509,
        Decimal(int(EXPECTED_SECONDS)),
        np.int64(EXPECTED_SECONDS),
        np.datetime64("2024-03-25T18:05:09", "ns"),
        pd.Timestamp("2024-03-25T19:05:09+01:00"),
        datetime(2024, 3, 25, 18, 5, 9),
    ],
)
def test_numbers_and_objects_give_the_same_seconds(value):
    assert TimestampParser().parse_seconds(value) == pytest.approx(EXPECTED_SECONDS, abs=1e-6)


@pytest.mark.parametrize("value", [date(2024, 3, 25), "25 March 2024", "20240325", 20240325])
def test_dates_are_midnight(value):
    assert TimestampParser().parse_seconds(value) == MIDNIGHT_SECONDS


@pytest.mark.parametrize("value", [None, "", " ", "N/A", np.nan, pd.NaT, np.datetime64("NaT", "s")])
def test_missing_values_give_none(value):
    assert TimestampParser().parse_seconds(value) is None


@pytest.mark.parametrize("text", ["NaT", "#N/A", "?", "--", "\\N", "<NA>", "undefined"])
def test_missing_value_tokens_give_none(text):
    assert TimestampParser().parse_seconds(text) is None


@pytest.mark.parametrize(
    "pattern",
    [
        *("%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT", "%a %b %e %H:%M:%S %Y"),
        *("%a %b %d %H:%M:%S UTC %Y", "%a %b %d %Y %H:%M:%S GMT+0000 (UTC)", "%d %b %Y %H:%M:%S"),
        *("%A, %B %d, %Y %I:%M:%S %p", "%B %d, %Y at %I:%M:%S %p", "%d/%b/%Y:%H:%M:%S +0000"),
        *("[%a %b %d %H:%M:%S.%f %Y]", "%H:%M:%S %d %b %Y", "%H:%M:%S %a %d %B %Y", "%d%b%Y:%T"),
        *("%a %Y-%m-%d %H:%M:%S UTC", "%d.%m.%Y %H:%M:%S", "%Y/%m/%d %T", "%Y%m%d %H:%M:%S"),
        *("%Y-%m-%d-%H.%M.%S.%f", "%Y%m%dT%H%M%SZ", "%Y%m%d%H%M%S", "%Y%m%d%H%M%S000"),
    ],
)
@pytest.mark.parametrize("convert_case", [str, str.upper])
def test_formats_hold_for_every_weekday_month_and_hour(pattern, convert_case):
    parser = TimestampParser()
    for month in range(1, 13):
        for day in range(8, 15):
            moment = datetime(2024, month, day, (month * 7 + day) % 24, 20, 30, tzinfo=UTC)
            text = convert_case(moment.strftime(pattern))
            assert parser.parse_timestamp(text) == (moment.timestamp(), 0), text


@pytest.mark.parametrize(
    ("value", "offset_hours"),
    [
        ("2024-03-26 02:05:09 SGT", 8),
        ("Tue Mar 26 02:05:09 SGT 2024", 8),
        ("Tue Mar 26 07:05:09 2024 NZDT", 13),
        ("26 Mar 2024 2:05:09 AM hkt", 8),
        ("2024-03-25 23:35:09 +05:30", 5.5),
        ("2024-03-25T11:05:09-07:00", -7),
        ("2024-03-25 15:05:09 UTC-3", -3),
        ("2024-03-25 14:05:09 America/New_York", -4),
        ("2024-03-25T19:05:09[Europe/Paris]", 1),
        ("2024-03-25 22:05:09 +0400 GST", 4),
        (pd.Timestamp("2024-03-26T03:05:09", tz="Asia/Tokyo"), 9),
        ("2024-03-25 18:05:09", 0),
        (EXPECTED_SECONDS, 0),
    ],
)
def test_zone_gives_the_utc_offset(value, offset_hours):
    assert TimestampParser().parse_timestamp(value) == (EXPECTED_SECONDS, 3600 * offset_hours)


@pytest.mark.parametrize(
    "text", ["2024-03-25 18:05:09 XYZT", "Mon Mar 25 18:05:09 XYZT 2024", "25/3/24 6:05 pm XYZT"]
)
def test_unknown_zone_is_rejected_by_name(text):
    with pytest.raises(EventError, match="time zone 'XYZT'"):
        TimestampParser().parse_seconds(text)
    assert is_timestamp_text(text)


def test_zone_of_a_time_without_minutes_is_not_ignored():
    assert TimestampParser().parse_seconds("25 Mar 2024 8 AM SGT") == MIDNIGHT_SECONDS
    with pytest.raises(EventError, match="cannot read"):
        TimestampParser().parse_seconds("25 Mar 2024 8 AM XYZT")


def test_pattern_reads_zone_abbreviations():
    parser = TimestampParser("%Y %j %H%M%S %Z")
    assert parser.parse_timestamp("2024 086 020509 SGT") == (EXPECTED_SECONDS, 8 * 3600)


@pytest.mark.parametrize(
    ("value", "extra_seconds"),
    [
        *((20240325180509123, 0.123), ("20240325180509123", 0.123), (20240325180509000.0, 0)),
        *(("20240325180509123456", 0.123456), ("20240325180509.5", 0.5)),
        *((202403251805, -9), (2024032518, -309)),
    ],
)
def test_compact_times_of_every_length(value, extra_seconds):
    expected = pytest.approx(EXPECTED_SECONDS + extra_seconds, abs=1e-6)
    assert TimestampParser().parse_seconds(value) == expected


@pytest.mark.parametrize("first_value", [20240131, "20240131235959", 0, 7, -1, 1.7e9, "13/01/2024"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (EXPECTED_SECONDS, EXPECTED_SECONDS),
        (int(EXPECTED_SECONDS) * 1000, EXPECTED_SECONDS),
        (20240325, MIDNIGHT_SECONDS),
        ("03/25/2024", MIDNIGHT_SECONDS),
        (12.5, 12.5),
    ],
)
def test_first_value_does_not_decide_later_ones(first_value, value, expected):
    parser = TimestampParser()
    parser.parse_seconds(first_value)
    assert parser.parse_seconds(value) == expected


@pytest.mark.parametrize(("start", "step"), [(0, 86_400), (20_239_900, 1), (2_024_032_430, 1)])
def test_count_of_seconds_is_never_read_as_a_date(start, step):
    parser, counts = TimestampParser(), range(start, start + 1500 * step, step)
    assert [parser.parse_seconds(count) for count in counts] == list(counts)


@pytest.mark.parametrize("value", [133541076300000000, "638452308300000000", 2024030510203000])
def test_windows_ticks_and_centiseconds_are_not_read_as_epoch_units(value):
    assert TimestampParser().parse_seconds(value) == pytest.approx(1_709_634_030, abs=1e-3)


def test_invalid_date_among_compact_dates_is_rejected():
    parser = TimestampParser()
    for day in range(80):
        parser.parse_seconds(f"{date(2024, 1, 1) + timedelta(day):%Y%m%d}")
    with pytest.raises(EventError, match="cannot read 20240431"):
        parser.parse_seconds(20240431)


def test_ambiguous_date_follows_the_majority_of_recent_dates():
    parser = TimestampParser()
    with pytest.raises(EventError, match=r"'01/03/2024'.*time_format"):
        parser.parse_seconds("01/03/2024")
    first_of_march = MIDNIGHT_SECONDS - 24 * 86_400
    for text in ["25/03/2024"] * 100 + ["03/25/2024"]:
        assert parser.parse_seconds(text) == MIDNIGHT_SECONDS
    assert copy(parser).parse_seconds("01/03/2024") == first_of_march
    for _ in range(20):
        parser.parse_seconds("03/25/2024")
    assert parser.parse_seconds("03/01/2024") == first_of_march


def test_date_against_a_configured_order_is_rejected():
    with pytest.raises(EventError, match="does not match `time_format` 'day-first'"):
        TimestampParser("day-first").parse_seconds("03/25/2024")


def test_newest_first_needs_nearly_all_steps_to_go_backward():
    assert is_newest_first([time // 3 for time in range(100, 0, -1)])
    assert not is_newest_first(range(100))
    assert not is_newest_first([5] * 100)
    assert not is_newest_first(np.random.default_rng(0).permutation(100))


@pytest.mark.parametrize(
    ("time_format", "value", "expected"),
    [
        ("month-first", "03/01/2024", MIDNIGHT_SECONDS - 24 * 86_400),
        ("%Y|%j", "2024|085", MIDNIGHT_SECONDS),
        ("ms", 1500, 1.5),
        ("excel", 45376.5, MIDNIGHT_SECONDS + 43_200),
    ],
)
def test_time_format_overrides_inference(time_format, value, expected):
    assert TimestampParser(time_format).parse_seconds(value) == pytest.approx(expected, abs=1e-3)


def test_an_unknown_time_format_is_refused():
    with pytest.raises(SettingsError, match="DD/MM"):
        TimestampParser("DD/MM/YYYY")


@pytest.mark.parametrize("value", ["soon", "2024-13-45", True, [1], float("inf"), 10**400])
def test_unreadable_values_name_the_setting(value):
    with pytest.raises(EventError, match="time_format"):
        TimestampParser().parse_seconds(value)


@pytest.mark.parametrize("text", ["18:05", "18.00.00", "6:05 PM", "10/03/2004", "Mar  5 01:02:03"])
def test_partial_times_are_timestamp_text(text):
    assert is_timestamp_text(text)


@pytest.mark.parametrize(
    "text",
    [
        *("12.5", "1711389909", "1.9.4", "1.10.12", "10.0.0.1", "10.0.0.1:80", "May", "march"),
        *("decimal 5", "host-12", "00:11:22:33:44:55", "failed at 10:30", "12-34", "mar1"),
    ],
)
def test_other_text_is_not_timestamp_text(text):
    assert not is_timestamp_text(text)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*"0123456789-/:.,+ TZ²٣", "2024", "Mar", "pm", "12:30", "1e9"])))
@example(["2024", "-03-25 ", "12:30"])
def test_any_text_gives_a_finite_time_or_event_error(parts):
    text = "".join(parts)
    try:
        seconds = TimestampParser().parse_seconds(text)
    except AmbiguousDateError:
        assert is_timestamp_text(text)
    except EventError as error:
        message = str(error)
        assert "cannot read" in message or "time zone" in message
        assert text != "2024-03-25 12:30"
    else:
        assert seconds is None or np.isfinite(seconds)
