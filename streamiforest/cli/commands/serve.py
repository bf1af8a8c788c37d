"""Serve verdicts over HTTP, with a dashboard."""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from streamiforest.cli.commands.kafka import add_connection_options, read_connection_arguments
from streamiforest.cli.messages import configure_logging
from streamiforest.cli.options import (
    add_notify_option,
    add_settings_options,
    parse_count,
    read_given_settings,
)
from streamiforest.errors import MissingExtraError, SettingsError
lazy from streamiforest.kafka import AlertFeed
lazy from streamiforest.notifications import read_notification_urls
lazy from streamiforest.service.access_control import read_token
lazy from streamiforest.service.application import ServiceConfig, run_service
lazy from streamiforest.service.demo import DEMO_SETTINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("service")
    add_flag = group.add_argument
    add_flag(
        "--host",
        default="127.0.0.1",
        help="the address to listen on (default %(default)s); any but loopback needs a token",
    )
    add_flag("--port", type=parse_count, default=8080, help="0 is any free port (default 8080)")
    add_flag("--token-file", type=Path, metavar="PATH", help="or set STREAMIFOREST_TOKEN")
    add_flag(
        "--state-directory",
        type=Path,
        metavar="DIR",
        help="keep the model, alerts and labels here, and continue from them",
    )
    add_flag(
        "--initial-state",
        type=Path,
        metavar="PATH",
        help="start from this saved detector, if the state directory is new",
    )
    add_flag(
        "--max-alerts",
        type=partial(parse_count, minimum=1),
        default=200_000,
        metavar="N",
        help="alerts to retain (default %(default)s)",
    )
    add_flag("--demo", action="store_true", help="score simulated card payments")
    add_notify_option(group)
    add_flag = parser.add_argument_group("following Kafka workers").add_argument
    add_flag("--follow", metavar="TOPIC", help="show the alerts of this topic, and score nothing")
    add_flag("--labels", metavar="TOPIC", help="write marks to the workers' labels topic")
    add_flag("--group", default="streamiforest", help="a group that the ACLs allow; never joined")
    add_connection_options(parser)
    add_settings_options(parser)


def run_command(args: argparse.Namespace) -> int:
    if not all(map(find_spec, ("starlette", "uvicorn", "plotly"))):
        raise MissingExtraError("the service", "serve")
    configure_logging(args, ("uvicorn", "asyncio"))
    given_settings = read_given_settings(args)
    notification_urls = read_notification_urls(args.notify or ())
    if args.demo:
        if args.state_directory:
            raise SettingsError("`demo` takes no `state_directory`: its events are simulated")
        # Simulated fraud must not page the receivers in the environment.
        given_settings, notification_urls = DEMO_SETTINGS | given_settings, args.notify or []
    feed = None
    if args.follow:
        if args.demo or args.notify or args.interval or args.initial_state:
            raise SettingsError(
                "`follow` takes none of `demo`, `notify`, `interval` and `initial_state`: "
                "the Kafka workers score and notify"
            )
        if args.labels and not given_settings.get("event_id"):
            raise SettingsError("`labels` needs the workers' `event_id`")
        feed = AlertFeed(
            args.follow, args.labels, group=args.group, **read_connection_arguments(args)
        )
        notification_urls = []
    elif args.labels:
        raise SettingsError("`labels` is a Kafka topic, and needs `follow`")
    run_service(
        ServiceConfig(
            given_settings=given_settings,
            interval=args.interval,
            host=args.host,
            port=args.port,
            token=read_token(args.token_file),
            state_directory=args.state_directory,
            initial_state=args.initial_state,
            max_alerts=args.max_alerts,
            notification_urls=notification_urls,
            is_demo=args.demo,
            feed=feed,
            followed_topic=args.follow,
            labels_topic=args.labels,
        )
    )
    return 0
