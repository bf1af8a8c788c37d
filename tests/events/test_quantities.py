import pytest

from streamiforest.events.quantities import convert_unit, parse_number_token


@pytest.mark.parametrize(
    ("text", "to_unit", "expected"),
    [
        *(("40.1 ms", "ms", 40.1), ("31.5s", "ms", 31_500), ("250µs", "ms", 0.25)),
        *(("1m30s", "ms", 90_000), ("PT1M30.5S", "s", 90.5), ("2 Minutes", "s", 120)),
        *(("5m", "s", 300), ("5m", "km", 0.005), ("1h 30m", "min", 90), ("7", "ms", 7)),
        *(("1.5 GB", "MB", 1500), ("2KiB", "B", 2048), ("3kb", "bytes", 3000), ("1Gi", "Mi", 1024)),
        *(("$339.60", "$", 339.6), ("-$1,234.50", "$", -1234.5), ("($12)", "$", -12)),
        *(("1.234,50 €", "€", 1234.5), ("USD 12", "$", 12), ("12 EUR", "$", 12)),
        *(("12%", "%", 12), ("212°F", "°C", 100), ("100℃", "°F", 212), ("1 MW", "mW", 1e9)),
        *(("1.2k", "", 1200), ("40.1 ms", "", 40.1), ("12 rpm", "rpm", 12)),
        *(("3 kg", "ms", None), ("12 rpm", "ms", None)),
    ],
)
def test_quantity_is_converted_to_the_target_unit(text, to_unit, expected):
    token = parse_number_token(text)
    assert convert_unit(token.to_number("."), token.unit, to_unit) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text", ["2xx", "1st", "1080p", "25 March", "1.9.4", "10.0.0.1", "a1", "12-34", "5 apples", ""]
)
def test_other_text_is_not_a_number(text):
    assert parse_number_token(text) is None


def test_decimal_mark_decides_an_ambiguous_number():
    token = parse_number_token("1,234")
    assert token.is_ambiguous
    assert (token.to_number("."), token.to_number(",")) == (1234, 1.234)
