"""Reads ahead, before any output, to find misspelt fields and ambiguous or unreadable times."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import islice
from typing import Any

from streamiforest.alerts.rules import SuppressionRules
from streamiforest.errors import EventError, SettingsError
from streamiforest.events.timestamps import AmbiguousDateError, TimestampParser, is_newest_first
from streamiforest.runtime.field_values import list_field_values
from streamiforest.runtime.labels import EVENT_NUMBER_FIELD
from streamiforest.runtime.processor import StreamProcessor
from streamiforest.runtime.run_config import RunListener
from streamiforest.schema.validation import FieldError, list_named_fields, validate_field_names
from streamiforest.settings import Settings
from streamiforest.sources import InputError, RecordBatch, Source

_YEAR_LAST_DATE = re.compile(r"(?<![\d/-])\d\d?([/-]) ?\d\d?\1 ?\d\d")
_SPREADSHEET_DAY_RANGE = (32_874, 55_153)  # 1990 to 2050
_FORMAT_SAMPLE_SIZE = 100
_ORDER_SAMPLE_SIZE = 2000


@dataclass(frozen=True)
class Lookahead:
    """The batches that can be inspected without consuming `source`.

    `head` has the batches read so far. `read_again` reopens the input, and is None for a pipe.
    """

    source: Source
    head: Sequence[RecordBatch]
    read_again: Callable[[], Iterator[RecordBatch]] | None

    def __iter__(self) -> Iterator[RecordBatch]:
        yield from self.head
        if self.read_again:
            yield from islice(self.read_again(), len(self.head), None)

    def iterate_values(self, field: str) -> Iterator[tuple[str, Any]]:
        """Yield the location, such as "line 7", and value of each event that has `field`."""
        for batch in self:
            values = list_field_values(batch.events, field)
            for position, value in zip(batch.positions, values, strict=True):
                if value is not None:
                    yield f"{self.source.position_unit} {position}", value


def apply_source_defaults(given_settings: Mapping[str, Any], source: Source) -> Settings:
    """Return the settings, with the `time` and `by` that the input's format defines as defaults."""
    named_fields = list_named_fields(Settings.read(given_settings))
    defaults = {
        parameter: field
        for parameter, field in (
            ("time", source.time_field),
            ("by", source.by_field),
        )
        if field is not None and field not in named_fields
    }
    return Settings.read({**defaults, **given_settings})


def check_input(
    processor: StreamProcessor,
    given_settings: Mapping[str, Any],
    label: str | None,
    lookahead: Lookahead,
    listener: RunListener,
) -> None:
    """Raise if the settings do not fit the input. Tell the time parser the order of its dates."""
    settings = processor.settings
    parameters_needing_time = [
        f"`{name}` {value}"
        for name, value in (
            ("interval", processor.interval),
            ("window", settings.window),
            ("alert_rate", settings.alert_rate),
            ("incident_rate", settings.incident_rate),
        )
        if isinstance(value, str)
    ]
    if settings.time is None and parameters_needing_time:
        raise SettingsError(f"{parameters_needing_time[0]} needs event times: give `time` too")
    # A field that only the saved state ignores, such as a label, need not be in new input.
    given_fields = list_named_fields(Settings.read(given_settings))
    required_fields = {
        name: parameter
        for name, parameter in list_named_fields(settings).items()
        if parameter not in ("ignore", "roles", "directions") or name in given_fields
        if not (processor.interval and parameter == "directions")  # It may name a statistic.
    }
    required_fields.pop(EVENT_NUMBER_FIELD, None)
    if label is not None:
        required_fields[label] = "label"
    columns = lookahead.source.columns
    try:
        validate_field_names(required_fields, (batch.events for batch in lookahead), columns)
    except FieldError as error:
        if lookahead.read_again or columns is not None:
            raise
        # On a pipe the field may still occur. The processor checks all but the label later.
        for problem in error.problems:
            if problem.parameter == "label":
                listener.show_note(f"so far, {problem.message}")
    if not processor.interval:  # Otherwise the rules see interval events.
        _report_absent_rule_fields(settings.suppress, lookahead, listener)
    if settings.time is None:
        return
    _infer_time_format(processor.time_reader, settings.time, lookahead)
    if is_newest_first(_sample_times(processor.time_reader, settings.time, lookahead)):
        cause = f"the times in {settings.time!r} run from newest to oldest"
        if parameters_needing_time or settings.entities:
            parameter = next(iter(parameters_needing_time), "`entities`")
            raise InputError(f"{cause}, and {parameter} needs them oldest first; sort the input")
        listener.show_note(f"{cause}, so events are compared with later ones; sort the input")


def _report_absent_rule_fields(
    expressions: Sequence[str], lookahead: Lookahead, listener: RunListener
) -> None:
    """A rule with a misspelt field never matches. It is no error, as the field may be optional."""
    named_fields = dict.fromkeys(SuppressionRules(expressions).list_fields(), "suppress")
    batches = (batch.events for batch in lookahead.head)
    try:
        validate_field_names(named_fields, batches, lookahead.source.columns)
    except FieldError as error:
        for problem in error.problems:
            listener.show_note(f"so far, {problem.message}")


def _infer_time_format(parser: TimestampParser, field: str, lookahead: Lookahead) -> None:
    """Set whether days or months come first in `parser`, or raise if no value shows it."""
    if parser.time_format or parser.date_order:
        return
    sample = [value for _, value in islice(lookahead.iterate_values(field), _FORMAT_SAMPLE_SIZE)]
    low, high = _SPREADSHEET_DAY_RANGE
    if sample and all(isinstance(value, int | float) and low <= value <= high for value in sample):
        raise InputError(
            f"times such as {sample[-1]} in {field!r} could be seconds or a spreadsheet's days; "
            "give `time_format` s or `time_format` excel"
        )
    if not any(isinstance(value, str) and _YEAR_LAST_DATE.search(value) for value in sample):
        return
    trial_parser = TimestampParser()
    ambiguous_value = None
    for location, value in lookahead.iterate_values(field):
        try:
            trial_parser.parse_seconds(value)
        except AmbiguousDateError:
            ambiguous_value = ambiguous_value or f"{location}: {value!r} in {field!r}"
        except EventError:
            continue  # It is rejected when the run reaches it.
        if trial_parser.is_date_order_confirmed:
            break
    if trial_parser.date_order:
        parser.date_order = trial_parser.date_order
    elif ambiguous_value:
        raise InputError(
            f"{ambiguous_value} could have the day or the month first; "
            "give `time_format` day-first or `time_format` month-first"
        )


def _sample_times(parser: TimestampParser, field: str, lookahead: Lookahead) -> list[float]:
    """Parse the first times. Raise if a file has none that parses, instead of rejecting it all."""
    trial_parser = copy(parser)
    times: list[float] = []
    first_invalid = None
    for location, value in lookahead.iterate_values(field):
        try:
            if (seconds := trial_parser.parse_seconds(value)) is not None:
                times.append(seconds)
        except EventError as error:
            first_invalid = first_invalid or f"{location}: {error}"
        if len(times) == _ORDER_SAMPLE_SIZE:
            break
    if first_invalid and not times and lookahead.read_again:
        raise InputError(f"`time`: no value of {field!r} can be read as a time; {first_invalid}")
    return times
