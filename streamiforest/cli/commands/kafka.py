"""Score and filter Kafka topics."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

from streamiforest.cli.messages import configure_logging
from streamiforest.cli.options import (
    add_metrics_options,
    add_notify_option,
    add_settings_options,
    read_given_settings,
)
from streamiforest.errors import SettingsError
from streamiforest.runtime.shutdown import ShutdownHandler
from streamiforest.settings import Settings
lazy from streamiforest import kafka
lazy from streamiforest.kafka import properties
lazy from streamiforest.notifications import read_notification_urls
lazy from streamiforest.runtime.checkpoint import apply_given_settings, load_processor
lazy from streamiforest.runtime.processor import StreamProcessor

logger = logging.getLogger("streamiforest.kafka")

_WORKER_ARGUMENTS = (
    *("input", "group", "scored", "normal", "dead_letter", "labels", "state_topic", "envelope"),
    *("exactly_once", "record_time", "rekey", "allow_unkeyed", "snapshot_interval"),
    *("metrics_port", "metrics_host"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("topics").add_argument
    add("--input", required=True, action="append", metavar="TOPIC", help="read this; repeatable")
    add("--group", required=True, help="the consumer group; its workers share the partitions")
    add("--scored", metavar="TOPIC", help="write every record here")
    add("--anomalies", metavar="TOPIC", help="write the flagged records here")
    add("--normal", metavar="TOPIC", help="write the other records here")
    add(
        "--incidents",
        nargs="?",
        const=True,
        metavar="TOPIC",
        help="write alerts that open or escalate an incident here; alone, narrows --anomalies",
    )
    add("--dead-letter", metavar="TOPIC", help="for bad records (default INPUT.dead-letter)")
    add("--labels", metavar="TOPIC", help="learn from the labels in this topic; needs --event-id")
    add("--state-topic", metavar="TOPIC", help="for detectors (default GROUP.streamiforest-state)")

    add = parser.add_argument_group("records").add_argument
    add("--exactly-once", action="store_true", help="use transactions, so nothing is repeated")
    add("--envelope", action="store_true", help="write verdict and event as one JSON value")
    add("--record-time", action="store_true", help="take event time from record timestamps")
    add(
        "--rekey",
        nargs="?",
        const=True,
        default=False,
        metavar="FIELD",
        help="first repartition a topic that is not keyed by its --entity or --by fields",
    )
    add("--allow-unkeyed", action="store_true", help="score such a topic as it is")

    add_connection_options(parser)

    group = parser.add_argument_group("running")
    add = group.add_argument
    add("--initial-state", metavar="PATH", help="start new partitions from this state file")
    add(
        "--snapshot-interval",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="how often to save each detector (default %(default)g)",
    )
    add("--until-caught-up", action="store_true", help="exit at the end of the input")
    add("--verbose", action="store_true", help="show the client library's log too")
    add_notify_option(group)
    add_metrics_options(group)
    add_settings_options(parser)


def add_connection_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `read_connection_arguments` reads."""
    add = parser.add_argument_group("Kafka connection").add_argument
    add("--bootstrap-servers", "-b", metavar="HOST:PORT", help="or set KAFKA_BOOTSTRAP_SERVERS")
    add("-F", dest="properties_file", type=Path, metavar="FILE", help="a client properties file")
    add(
        "-X",
        dest="properties",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a client property; for secrets, set STREAMIFOREST_KAFKA_NAME instead",
    )
    add(
        "--client",
        choices=("kafka-python", "confluent"),
        default="kafka-python",
        help="the client library (default %(default)s)",
    )
    add("--schema-registry", metavar="URL", help="read Avro, Protobuf and framed JSON")


def read_connection_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Return the connection arguments of `KafkaWorker` and `AlertFeed`."""
    file_entries = properties.read_properties_file(path) if (path := args.properties_file) else {}
    entries = [*file_entries.items(), *properties.read_environment(os.environ).items()]
    entries += map(properties.parse_property, args.properties)
    names = ("bootstrap_servers", "client", "schema_registry")
    return {name: getattr(args, name) for name in names} | {"properties": dict(entries)}


def run_command(args: argparse.Namespace) -> int:
    worker: kafka.KafkaWorker | None = None
    with ShutdownHandler(
        lambda: worker.stop() if worker else os._exit(0),  # Before that, nothing needs saving.
        on_abort=lambda: logger.warning("exiting without a snapshot; the last commit is intact"),
        abort_status=1,
        ignore_after_exit=True,
    ):
        configure_logging(args, ("kafka", "librdkafka") if args.verbose else ())
        worker = _create_worker(args)
        worker.run(args.until_caught_up)
    logger.info("stopped after %s", ", ".join(f"{n:,} {name}" for name, n in worker.totals.items()))
    return 0


def _create_worker(args: argparse.Namespace) -> kafka.KafkaWorker:
    given_settings = read_given_settings(args)
    anomalies, incidents = args.anomalies, args.incidents
    if incidents is True:
        if anomalies is None:
            raise SettingsError("--incidents needs a topic of its own, or --anomalies to narrow")
        anomalies, incidents = None, anomalies
    if args.initial_state:
        template = load_processor(args.initial_state)
        apply_given_settings(template, given_settings, args.interval)
    else:
        template = StreamProcessor.from_settings(Settings.read(given_settings), args.interval)
    return kafka.KafkaWorker(
        template,
        anomalies=anomalies,
        incidents=incidents,
        notify=read_notification_urls(args.notify),
        **read_connection_arguments(args),
        **{name: getattr(args, name) for name in _WORKER_ARGUMENTS},
    )
