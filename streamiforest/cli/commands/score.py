"""Score the events in a file or on standard input."""

import argparse
from functools import partial

from streamiforest.cli.input_options import (
    add_input_options,
    add_quiet_option,
    add_report_option,
    build_run_config,
)
from streamiforest.cli.options import (
    add_metrics_options,
    add_notify_option,
    add_settings_options,
    parse_count,
    parse_seconds,
)
from streamiforest.errors import SettingsError
lazy from streamiforest.cli.console import run_on_console
lazy from streamiforest.notifications import read_notification_urls
lazy from streamiforest.sinks.sink_factory import WriteOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FILE] [options]"
    group = parser.add_argument_group("output")
    add_flag = group.add_argument
    add_flag("-o", "--output", metavar="PATH", help="write here instead of to standard output")
    add_flag(
        "--format",
        choices=("jsonl", "csv", "table"),
        help="default: table on a terminal, csv for a .csv file, and otherwise jsonl",
    )
    add_flag("--only-anomalies", action="store_true", help="write only the flagged events")
    add_flag("--incidents", action="store_true", help="only pages: alerts with a severity above 0")
    add_flag(
        "--top", type=partial(parse_count, minimum=1), metavar="N", help="only the N highest scores"
    )
    add_flag("--ended-incidents", metavar="PATH", help="write each paged incident here as it ends")
    add_report_option(group)
    add_quiet_option(group)

    group = parser.add_argument_group("running live")
    add_flag = group.add_argument
    add_flag("--state", metavar="PATH", help="continue from this file if it exists, and save to it")
    add_flag("--resume", action="store_true", help="skip the part of the input that --state holds")
    add_flag(
        "--checkpoint-interval",
        type=parse_seconds,
        default=10.0,
        metavar="SECONDS",
        help="how often to save --state, on a pipe or with --resume (default %(default)g)",
    )
    add_notify_option(group)
    add_metrics_options(group)
    add_settings_options(parser)
    add_input_options(parser)


def run_command(args: argparse.Namespace) -> int:
    if args.resume and args.state is None:
        raise SettingsError("--resume needs --state, which holds the position in the input")
    write_options = WriteOptions(
        path=None if args.output in ("-", "/dev/stdout") else args.output,
        format=args.format,
        only_anomalies=args.only_anomalies,
        only_incidents=args.incidents,
        top=args.top,
    )
    config = build_run_config(
        args,
        write_options=write_options,
        ended_incidents=args.ended_incidents,
        resume=args.resume,
        checkpoint_interval=args.checkpoint_interval,
        notify=read_notification_urls(args.notify),
        metrics_port=args.metrics_port,
        metrics_host=args.metrics_host,
    )
    return run_on_console(config, args.flag_names, args.quiet)[1]
