"""Find the anomalies in NASA's Shuttle data, which comes with River."""

import argparse
from dataclasses import replace

lazy from river.datasets import Shuttle

from streamiforest.cli.input_options import add_report_option
from streamiforest.settings import Settings
lazy from streamiforest.cli.console import run_on_console
lazy from streamiforest.evaluation import Summary
lazy from streamiforest.runtime.output_checks import check_outputs
lazy from streamiforest.runtime.run_config import FileRunConfig
lazy from streamiforest.sinks.sink_factory import WriteOptions

_TOP_COUNT = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_report_option(parser)


def run_command(args: argparse.Namespace) -> int:
    data = Shuttle()
    base_config = FileRunConfig(str(data.path), {}, label="anomaly", title="NASA Shuttle")
    config = replace(
        base_config, write_options=WriteOptions(format="table", top=_TOP_COUNT), report=args.report
    )
    check_outputs(config)
    print(f"Streaming {data.n_samples:,} real readings from NASA's Space Shuttle, labels hidden.")
    print(f"The {_TOP_COUNT} highest scores, and why:\n", flush=True)
    statistics, status = run_on_console(config, args.flag_names, quiet=True)
    if statistics.signal_number:
        return status
    # The first pass includes loading the kernels, so a second one measures the throughput.
    second_pass, status = run_on_console(base_config, args.flag_names, quiet=True)
    events_per_second = second_pass.counts.event_count / second_pass.elapsed_seconds
    assert statistics.evaluation is not None
    print(f"\n{_format_summary(statistics.evaluation)}")
    print(f"Speed    {events_per_second:,.0f} events a second, on one core")
    if args.report:
        print(f"Report   {args.report}")
    print("\nNext, try your own events: streamiforest score FILE --top 10", flush=True)
    return status


def _format_summary(summary: Summary) -> str:
    default, highest = summary.flagged, summary.rates[-1]
    return (
        f"ROC AUC  {summary.roc_auc:.3f} (average precision {summary.average_precision:.3f})\n"
        f"Alerts   {default.alerts:,} at the default alert rate of {Settings().alert_rate:.0%}, "
        f"and {default.precision:.0%} of them are real anomalies.\n"
        f"         But {summary.anomalies / summary.events:.0%} of this data is anomalous, "
        f"so the alerts cover only {default.recall:.0%} of those.\n"
        f"         At an alert rate of {highest.alert_rate:.0%} they cover {highest.recall:.0%}, "
        f"and {highest.precision:.0%} of them are real."
    )
