"""What a file command writes to stderr: roles, rejected records, progress and a summary."""

import logging
import os
import shutil
import signal
import stat
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate

lazy import rich.console
lazy import rich.progress

from streamiforest.cli.messages import format_message
from streamiforest.runtime.file_runner import run_file
from streamiforest.runtime.processor import StreamCounts
from streamiforest.runtime.run_config import FileRunConfig, RunStatistics
from streamiforest.sinks.text import escape_control_characters, format_count
from streamiforest.sources import RejectedRecord
lazy from streamiforest.report.text import format_duration

EXIT_REJECTED = 1

_MAX_REJECTIONS_ON_TERMINAL = 20
_MAX_CHARACTERS_PER_ROLE = 600
_REDRAW_SECONDS = 0.1
_UNSCORED_ROLES = ("id", "ignored")


def run_on_console(
    config: FileRunConfig, flag_names: Mapping[str, str], quiet: bool
) -> tuple[RunStatistics, int]:
    """Run `config`, and return its statistics and the exit status."""
    console = _Console(config, flag_names, quiet)
    logger = logging.getLogger("streamiforest")
    logger.addHandler(console)
    try:
        statistics = run_file(config, console)
    finally:
        logger.removeHandler(console)
        console.stop_progress()
    console.show_summary(statistics)
    if statistics.signal_number:
        return statistics, 128 + statistics.signal_number
    return statistics, EXIT_REJECTED if statistics.counts.rejected_count else 0


class _Console(logging.Handler):
    """A `RunListener`, and the handler of the package's log, which reports changes of role."""

    def __init__(self, config: FileRunConfig, flag_names: Mapping[str, str], quiet: bool) -> None:
        super().__init__(logging.WARNING)
        self._config = config
        self._flag_names = flag_names
        self._quiet = quiet
        self._can_draw_progress = not quiet and _is_terminal_free(config)
        self._progress_bar: rich.progress.Progress | None = None
        self._next_redraw_time = time.monotonic() + 3 * _REDRAW_SECONDS
        self._rejection_count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.show_note(record.getMessage())

    def show_note(self, message: str) -> None:
        self._print_line(f"streamiforest: {format_message(message, self._flag_names)}")

    def show_roles(self, roles: Mapping[str, str]) -> None:
        if self._quiet:
            return
        names_by_role = defaultdict(list)
        for name, role in roles.items():
            names_by_role[role].append(escape_control_characters(name))
        self._print_line("Fields (change them with --role or --ignore):")
        width = max(40, shutil.get_terminal_size().columns - 12)
        for role in sorted(names_by_role, key=_UNSCORED_ROLES.__contains__):
            names = names_by_role[role]
            lengths = accumulate(len(name) + 2 for name in names)
            shown_count = max(1, sum(length <= _MAX_CHARACTERS_PER_ROLE for length in lengths))
            text = ", ".join(names[:shown_count])
            text += f" and {len(names) - shown_count:,} more" if len(names) > shown_count else ""
            text += " (not scored)" if role == "id" else ""
            lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
            for index, line in enumerate(lines):
                self._print_line(f"  {'' if index else role:<9} {line}")

    def show_rejection(self, rejection: RejectedRecord, position_unit: str) -> None:
        self._rejection_count += 1
        if self._rejection_count <= _MAX_REJECTIONS_ON_TERMINAL or not sys.stderr.isatty():
            self.show_note(f"{position_unit} {rejection.position}: {rejection.cause}")
        elif self._rejection_count == _MAX_REJECTIONS_ON_TERMINAL + 1:
            self.show_note(
                f"further bad {position_unit}s are only counted; --rejects keeps them all"
            )

    def show_progress(self, statistics: RunStatistics, fraction_read: float | None) -> None:
        if not self._can_draw_progress or time.monotonic() < self._next_redraw_time:
            return
        self._next_redraw_time = time.monotonic() + _REDRAW_SECONDS
        counts = statistics.counts
        text = f"{_format_event_count(counts)}, {format_count(counts.alert_count, 'alert')}"
        with suppress(OSError):
            bar = self._progress_bar or _start_progress_bar(has_total=fraction_read is not None)
            self._progress_bar = bar
            bar.update(bar.task_ids[0], completed=fraction_read, description=text, refresh=True)

    def stop_progress(self) -> None:
        if self._progress_bar is not None:
            with suppress(OSError):
                self._progress_bar.stop()
            self._progress_bar = None

    def show_unsaved_work(self, statistics: RunStatistics) -> None:
        self.stop_progress()
        state, report = self._config.state, self._config.report
        if not statistics.has_started:
            return
        if state and statistics.checkpoint_position is None:
            self.show_note(f"{state} is unchanged, as this run did not finish")
        elif state:
            position = f"{statistics.position_unit} {statistics.checkpoint_position}"
            self.show_note(f"this run did not finish; {state} holds the input up to {position}")
        if report:
            self.show_note(f"{report} was not written, as this run did not finish")

    def show_summary(self, statistics: RunStatistics) -> None:
        config, counts, unit = self._config, statistics.counts, statistics.position_unit
        if statistics.signal_number:
            name = signal.Signals(statistics.signal_number).name
            self.show_note(f"stopped by {name} after {unit} {statistics.last_position}")
        if counts.rejected_count:
            hint = (
                f"they are in {config.rejects}" if config.rejects else "--rejects PATH keeps them"
            )
            self.show_note(
                f"{format_count(counts.rejected_count, unit)} could not be scored; {hint}"
            )
        for count, cause in (
            (counts.late_count, "arrived after the interval had closed"),
            (counts.future_count, "had a time far ahead of the others"),
        ):
            if count:
                self.show_note(f"dropped {format_count(count, 'event')} that {cause}")
        if not counts.event_count:
            has_open_intervals = counts.aggregated_count > 0
            self.show_note(
                "no interval has closed yet" if has_open_intervals else "found no events to score"
            )
        elif counts.warmup_count == counts.event_count:
            self.show_note(
                f"the input ended during warm-up, after {_format_event_count(counts)}"
                ", so none was scored; give more events or a lower --grace-period, or continue "
                "with --state"
            )
        if self._quiet:
            return
        if counts.event_count > counts.warmup_count:
            self._print_line(_format_totals(statistics))
        if statistics.window_span is not None:
            self._print_line(f"The window spans {format_duration(statistics.window_span)}.")
        if statistics.checkpoint_position is not None:
            self._print_line(f"State saved to {config.state}")
        if config.report:
            self._print_line(f"Report saved to {config.report}")

    def _print_line(self, line: str) -> None:
        with suppress(OSError):  # A closed terminal must not keep the state from being saved.
            if self._progress_bar is not None:
                self._progress_bar.console.out(escape_control_characters(line), highlight=False)
            else:
                print(escape_control_characters(line), file=sys.stderr)


def _is_terminal_free(config: FileRunConfig) -> bool:
    """Return whether a progress bar can be drawn without verdicts or a pager overwriting it."""
    if not sys.stderr.isatty():
        return False
    if config.write_options is None or config.write_options.path:
        return True
    if sys.stdout.isatty():
        return bool(config.write_options.top)
    mode = os.fstat(sys.stdout.fileno()).st_mode
    return stat.S_ISREG(mode) or stat.S_ISCHR(mode)


def _start_progress_bar(has_total: bool) -> rich.progress.Progress:
    progress = rich.progress
    bar = progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn() if has_total else progress.TimeElapsedColumn(),
        console=rich.console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", total=1 if has_total else None)
    bar.start()
    return bar


def _format_event_count(counts: StreamCounts) -> str:
    if not counts.aggregated_count:
        return format_count(counts.event_count, "event")
    raw_count = format_count(counts.aggregated_count, "event")
    return f"{raw_count} in {format_count(counts.event_count, 'interval')}"


def _format_totals(statistics: RunStatistics) -> str:
    counts = statistics.counts
    alert_share = counts.alert_count / (counts.event_count - counts.warmup_count)
    warmup = f" ({counts.warmup_count:,} in warm-up)" if counts.warmup_count else ""
    suppressed = f"; {counts.suppressed_count:,} suppressed" if counts.suppressed_count else ""
    return (
        f"{_format_event_count(counts)}{warmup} in {statistics.elapsed_seconds:.1f} s: "
        f"{format_count(counts.alert_count, 'alert')} ({alert_share:.2%}) in "
        f"{format_count(counts.incident_count, 'incident')}, "
        f"{format_count(counts.page_count, 'page')}{suppressed}."
    )
