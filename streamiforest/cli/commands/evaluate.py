"""Measure the detector against labelled history, and choose an alert rate."""

import argparse

import msgspec

from streamiforest.cli.input_options import (
    add_input_options,
    add_quiet_option,
    add_report_option,
    build_run_config,
)
from streamiforest.cli.options import add_settings_options
lazy from streamiforest.cli.console import run_on_console
lazy from streamiforest.evaluation import Summary

_ROW_FORMAT = "{:>14}  {:>9}  {:>9}  {:>9}  {:>6}  {:>5}  {:>12}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FILE] --label FIELD [options]"
    add_flag = parser.add_argument
    add_flag(
        "--label",
        required=True,
        metavar="FIELD",
        help="the field that marks anomalies (1, true, yes, ...); it is never scored",
    )
    add_flag(
        "--label-delay",
        metavar="SPAN",
        help="also learn each label this long after its event, such as 7d, and compare",
    )
    add_flag("--state", metavar="PATH", help="save the model here, to go live with it")
    add_flag("--json", action="store_true", help="print the metrics as JSON")
    add_report_option(parser)
    add_quiet_option(parser)
    add_settings_options(parser)
    add_input_options(parser)


def run_command(args: argparse.Namespace) -> int:
    config = build_run_config(args, label=args.label, label_delay=args.label_delay)
    statistics, status = run_on_console(config, args.flag_names, args.quiet)
    if statistics.evaluation_error:
        raise statistics.evaluation_error
    summary = statistics.evaluation
    assert summary is not None
    baseline, label_counts = statistics.evaluation_without_labels, statistics.label_counts
    if args.json:
        extras = {"without_labels": baseline, "label_counts": label_counts} if baseline else {}
        text = msgspec.json.encode(msgspec.structs.asdict(summary) | extras).decode()
    elif baseline and label_counts:
        text = (
            f"Without labels\n\n{_format_summary(baseline)}\n\n"
            f"With labels, {args.label_delay} late ({label_counts['anomalous']:,} anomalous and "
            f"{label_counts['normal']:,} normal learned; {label_counts['unknown']:,} for events "
            f"not stored; {label_counts['pending']:,} not yet due)\n\n{_format_summary(summary)}"
        )
    else:
        text = _format_summary(summary)
    print(text, flush=True)
    return status


def _format_summary(summary: Summary) -> str:
    anomaly_share = summary.anomalies / summary.events
    titles = ("--alert-rate", "alerts", "true", "precision", "recall", "F1")
    lines = [
        f"Events             {summary.events:,} after warm-up"
        + (f", over {summary.days:,.1f} days" if summary.days else "")
        + (f", and {summary.unlabelled:,} without a label" if summary.unlabelled else ""),
        f"Anomalies          {summary.anomalies:,} ({anomaly_share:.2%})",
        f"ROC AUC            {summary.roc_auc:.3f}  (chance is 0.500)",
        f"Average precision  {summary.average_precision:.3f}  (chance is {anomaly_share:.3f})",
        "",
        _ROW_FORMAT.format(*titles, "alerts a day" if summary.days else ""),
    ]
    for row in (*summary.rates, summary.flagged):
        cells = (
            "this run" if row.alert_rate is None else f"{row.alert_rate:g}",
            *(f"{count:,}" for count in (row.alerts, row.true_alerts)),
            *(f"{ratio:.3f}" for ratio in (row.precision, row.recall, row.f1)),
            "" if row.alerts_per_day is None else f"{row.alerts_per_day:,.1f}",
        )
        lines.append(_ROW_FORMAT.format(*cells))
    return "\n".join(map(str.rstrip, lines))
