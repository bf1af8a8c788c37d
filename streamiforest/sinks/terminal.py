"""Writes verdicts as a table for people to read."""

import os
import shutil
import sys

lazy from rich.cells import cell_len, set_cell_size

from streamiforest.sinks.json_lines import encode_value
from streamiforest.sinks.output_file import OutputFile
from streamiforest.sinks.protocol import ScoredBatch
from streamiforest.sinks.text import escape_control_characters, format_count
from streamiforest.sources import Event
from streamiforest.verdict import Incident, Verdict

_BOLD, _DIM, _ALERT, _RESET = "\x1b[1m", "\x1b[2m", "\x1b[1;31m", "\x1b[0m"
_ROW_FORMAT = "{:>8}  {:>6}  {:>7}  {:<7}  "
_DETAIL_SUFFIXES = (
    *("recent_mean_count", ".shares", ".shifted_value", ".shifted_share", ".expected_share"),
    *(".count", ".top_value", ".top_share"),
)
_INDENT = len(_ROW_FORMAT.format("", "", "", ""))


class TableSink:
    """Writes a row for each event, under each alert its reasons, and pages and their ends."""

    def __init__(self, output: OutputFile, position_unit: str, has_intervals: bool) -> None:
        self._output = output
        self._has_intervals = has_intervals
        self._header: str | None = (
            _ROW_FORMAT.format(position_unit, "score", "p-value", "verdict") + "event"
        )
        is_color_disabled = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self._uses_color = output.is_terminal and not is_color_disabled

    def write_batch(self, batch: ScoredBatch) -> None:
        ends = {end.number: end for end in batch.list_paged_ends()}
        if not (len(batch) or ends):
            return
        lines = [self._apply_style(self._header, _BOLD)] if self._header else []
        self._header = None
        # An end is shown after its incident's last row, or first if that was in an earlier batch.
        last_rows = {alert.incident: row for row, alert in batch.verdict_batch.alerts.items()}
        lines += [_format_end(end) for number, end in ends.items() if number not in last_rows]
        max_width = max(20, shutil.get_terminal_size().columns - _INDENT)
        rows = zip(batch.records.positions, batch.records.events, batch.verdicts, strict=True)
        for row, (position, event, verdict) in enumerate(rows):
            event_text = _format_event(
                _abbreviate_interval(event) if self._has_intervals else event
            )
            if self._output.is_terminal:
                event_text = _truncate_text(event_text, max_width)
            lines.append(self._format_row(position, verdict, event_text))
            lines += [
                f"{reason.share:>{_INDENT - 2}.0%}  {escape_control_characters(reason.text)}"
                for reason in verdict.reasons
            ]
            if verdict.severity:
                page = f"incident {verdict.incident}, severity {verdict.severity:.1f}"
                lines.append(f"{'page':>{_INDENT - 2}}  {page}")
            if verdict.incident in ends and last_rows[verdict.incident] == row:
                lines.append(_format_end(ends[verdict.incident]))
        encoding = sys.stdout.encoding if self._output.is_terminal else "utf-8"
        self._output.write_bytes(("\n".join(lines) + "\n").encode(encoding, "backslashreplace"))

    def finish_output(self) -> None:
        pass

    def _format_row(self, position: int, verdict: Verdict, event: str) -> str:
        if verdict.warming_up:
            return self._apply_style(_ROW_FORMAT.format(position, "", "", "warm-up") + event, _DIM)
        numbers = f"{verdict.score:.4f}", f"{verdict.p_value:.2g}"
        if verdict.is_anomaly:
            return (
                self._apply_style(_ROW_FORMAT.format(position, *numbers, "ALERT"), _ALERT) + event
            )
        return _ROW_FORMAT.format(position, *numbers, "") + event

    def _apply_style(self, text: str, style: str) -> str:
        return f"{style}{text}{_RESET}" if self._uses_color else text


def _format_end(incident: Incident) -> str:
    alerts = format_count(incident.alert_count, "alert")
    return f"{'end':>{_INDENT - 2}}  incident {incident.number}: {incident.outcome} after {alerts}"


def _format_event(event: Event) -> str:
    pairs = [
        f"{name}={value if isinstance(value, str | int | float) else encode_value(value).decode()}"
        for name, value in event.items()
    ]
    return escape_control_characters(" ".join(pairs))


def _abbreviate_interval(event: Event) -> Event:
    """Round an interval event's statistics, and omit those that only its reasons need."""
    return {
        name: _round_statistic(value) if isinstance(value, float) else value
        for name, value in event.items()
        if value is not None and not name.endswith(_DETAIL_SUFFIXES)
    }


def _round_statistic(value: float) -> float:
    return round(value, 1) if abs(value) >= 100 else float(f"{value:.4g}")


def _truncate_text(text: str, max_width: int) -> str:
    if text.isascii():
        return text if len(text) <= max_width else text[: max_width - 3] + "..."

    text = text[: 2 * max_width]
    return text if cell_len(text) <= max_width else set_cell_size(text, max_width - 3) + "..."
