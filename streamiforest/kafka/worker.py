"""`KafkaWorker`: validates the configuration, and reconnects after each outage."""

import contextlib
import logging
import time
import uuid
from collections.abc import Mapping, Sequence

from streamiforest.detector import Detector
from streamiforest.errors import SettingsError
from streamiforest.kafka.clients import load_client
from streamiforest.kafka.config import WorkerConfig
from streamiforest.kafka.consumer_loop import ConsumerLoop
from streamiforest.kafka.decoding import RecordDecoder, ValueDecoder
from streamiforest.kafka.errors import KafkaError, RetriableKafkaError
from streamiforest.kafka.metrics import WorkerMetrics
from streamiforest.kafka.notifier import Notifier
from streamiforest.kafka.properties import split_names, validate_properties
from streamiforest.kafka.topics import TopicConfig
from streamiforest.notifications import NotificationDispatcher
from streamiforest.runtime.checkpoint import apply_given_settings, load_processor
from streamiforest.runtime.processor import StreamProcessor
from streamiforest.serialization.container import AnyPath
from streamiforest.settings import Settings, format_name_suggestion

logger = logging.getLogger("streamiforest.kafka")

MAX_POLL_RECORDS = 30_000

_MIN_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 10.0
_BACKOFF_RESET_SECONDS = 60.0
_FLUSH_SECONDS = 10.0
_STOP_FLUSH_SECONDS = 2.0


class KafkaWorker:
    """Scores the records of Kafka topics and forwards them, as one member of a consumer group.

    Each partition has its own copy of `detector`. The copies are saved in Kafka, so any worker
    that takes over a partition gives the same scores as an uninterrupted run. No connection is
    opened before `run`.

    Parameters
    ----------
    detector : Detector or StreamProcessor, optional
        The template, which may have been trained on history. Assigning one of its decision
        settings, such as `alert_rate`, changes that setting in every partition.
    input : str or sequence of str
        The topics to score.
    group : str
        The consumer group. Its workers share the partitions.
    bootstrap_servers : str or sequence of str, optional
        "host:port" of one or more brokers, unless `properties` has them.
    scored, anomalies, normal, incidents : str, optional
        The topics for all records, alerts, other records, and alerts with `severity` > 0.
    dead_letter : str, optional
        The topic for records that cannot be scored or sent. By default, INPUT.dead-letter.
    initial_state : path, optional
        A state file to use as the template, in place of `detector`.
    labels : str, optional
        A topic of {"event_id": ..., "is_anomaly": ...} records. Needs the `event_id` setting.
    interval : str, optional
        A duration such as "10s". Interval events are then scored and sent in place of records.
    envelope : bool
        Replace each value by a JSON object with the verdict and the event.
    exactly_once : bool
        Commit outputs and offsets in one transaction.
    record_time : bool
        Use record timestamps as event time.
    rekey : bool or str
        Repartition the input by its `by` or `entities` fields first, or by the named one of them.
    allow_unkeyed : bool
        Score an input even if it is not partitioned by those fields.
    client : {"kafka-python", "confluent"}
    properties : mapping, optional
        Client properties by their dotted names.
    schema_registry : str, optional
        The URL of a Schema Registry, for Avro, Protobuf and framed JSON.
    decoder : callable, optional
        Converts a value's bytes to a dict, deterministically. If it raises ConnectionError or
        TimeoutError the record is retried; any other exception makes it a dead letter.
    state_topic : str, optional
        The compacted topic for snapshots. By default, GROUP.streamiforest-state.
    snapshot_interval : float
        Seconds between a partition's snapshots.
    notify : str or sequence of str
        Apprise or Alertmanager URLs that receive pages and their ends.
    metrics_port : int, optional
        Serve /metrics and /health on this port of `metrics_host`.
    """

    def __init__(
        self,
        detector: Detector | StreamProcessor | None = None,
        *,
        input: str | Sequence[str],
        group: str,
        bootstrap_servers: str | Sequence[str] | None = None,
        scored: str | None = None,
        anomalies: str | None = None,
        normal: str | None = None,
        incidents: str | None = None,
        dead_letter: str | None = None,
        initial_state: AnyPath | None = None,
        labels: str | None = None,
        interval: str | None = None,
        envelope: bool = False,
        exactly_once: bool = False,
        record_time: bool = False,
        rekey: bool | str = False,
        allow_unkeyed: bool = False,
        client: str = "kafka-python",
        properties: Mapping[str, object] | None = None,
        schema_registry: str | None = None,
        decoder: ValueDecoder | None = None,
        state_topic: str | None = None,
        snapshot_interval: float = 60.0,
        notify: str | Sequence[str] = (),
        metrics_port: int | None = None,
        metrics_host: str = "127.0.0.1",
    ) -> None:
        outputs = (scored, anomalies, normal, incidents, dead_letter, state_topic)
        topics = TopicConfig(group, tuple(split_names(input)), *outputs, labels, bool(rekey))
        validated = validate_properties(properties, bootstrap_servers, schema_registry)
        if initial_state and detector is not None:
            raise SettingsError("give `detector` or `initial_state`, not both")
        template = load_processor(initial_state) if initial_state else detector or Detector()
        if isinstance(template, StreamProcessor):
            apply_given_settings(template, {}, interval)
            interval = template.interval
        elif interval is not None:
            StreamProcessor.from_detector(template, interval)  # Validates the interval.
        settings = template.settings
        if not snapshot_interval > 0:
            raise SettingsError(f"`snapshot_interval` {snapshot_interval!r} must be above 0")
        if record_time and settings.time:
            raise SettingsError("give `time` or `record_time`, not both")
        if labels and (interval or not settings.event_id):
            raise SettingsError("`labels` needs `event_id`, and cannot be used with `interval`")
        rates = (settings.alert_rate, settings.incident_rate)
        needs_time = interval or settings.window_seconds or str in map(type, rates)
        partition_keys = _list_partition_keys(settings, interval)
        self._config = WorkerConfig(
            client=load_client(client, validated.client),
            topics=topics,
            template=template,
            interval=interval,
            decoder=RecordDecoder(validated.registry, decoder),
            label_decoder=RecordDecoder(validated.registry if labels else {}),
            # Rekeying needs transactions too: a duplicate would be learned twice.
            transactional_id=f"{group}-{uuid.uuid4()}" if exactly_once or rekey else None,
            envelope=envelope,
            record_time=record_time or bool(needs_time and not settings.time),
            starts_at_latest=validated.starts_at_latest,
            max_poll_records=min(validated.max_poll_records or MAX_POLL_RECORDS, MAX_POLL_RECORDS),
            snapshot_interval=snapshot_interval,
            partition_keys=partition_keys,
            rekey_fields=_select_rekey_fields(rekey, settings, partition_keys),
            allow_unkeyed=allow_unkeyed or bool(rekey),
        )
        self._servers = validated.client["bootstrap.servers"]
        self._notification_urls = [notify] if isinstance(notify, str) else notify
        self._metrics = WorkerMetrics()
        self._metrics_address = None if metrics_port is None else (metrics_host, metrics_port)
        self._is_stopping = False  # Not an Event, whose lock could deadlock a signal handler.

    @property
    def totals(self) -> dict[str, int]:
        """The events, alerts and dead letters that this worker has committed."""
        counts = self._metrics.totals
        totals = {"events": counts.event_count, "alerts": counts.alert_count}
        return totals | {"dead letters": self._metrics.dead_letter_count}

    def run(self, until_caught_up: bool = False) -> None:
        """Work until `stop` is called, or until this worker's partitions have no records left.

        Once connected, the worker retries through any outage. It raises KafkaError for a fatal
        error, and SettingsError if the settings do not fit the events.
        """
        with contextlib.ExitStack() as cleanup:
            dispatcher = NotificationDispatcher(self._notification_urls, is_durable=True)
            cleanup.callback(self._close_dispatcher, dispatcher)
            self._metrics.registry.register(dispatcher)
            cleanup.callback(self._metrics.registry.unregister, dispatcher)
            if self._metrics_address:
                cleanup.enter_context(self._metrics.serve_http(*self._metrics_address))
            self._run_with_retries(dispatcher, until_caught_up)

    def stop(self) -> None:
        """Make `run` commit, save, leave the group and return. Safe in a signal handler."""
        self._is_stopping = True

    def _close_dispatcher(self, dispatcher: NotificationDispatcher) -> None:
        """After `stop`, a dead receiver must not use up the time allowed for a shutdown."""
        dispatcher.close(_STOP_FLUSH_SECONDS if self._is_stopping else _FLUSH_SECONDS)

    def _run_with_retries(self, dispatcher: NotificationDispatcher, until_caught_up: bool) -> None:
        has_connected, backoff_seconds = False, _MIN_BACKOFF_SECONDS
        notifier = Notifier(dispatcher)
        while not self._is_stopping:
            start_time = time.monotonic()
            with contextlib.ExitStack() as cleanup:
                try:
                    loop = ConsumerLoop(
                        self._config, self._metrics, notifier, lambda: self._is_stopping, cleanup
                    )
                    has_connected = True
                    loop.run(until_caught_up)
                    self._close_dispatcher(dispatcher)
                    return loop.save_all_states()
                except RetriableKafkaError as error:
                    if not has_connected:
                        raise KafkaError(f"cannot start on {self._servers}: {error}") from None
                    self._metrics.health_problem = "reconnecting"
                    self._metrics.reconnects.inc()
                    logger.warning("%s; reconnecting, to resume at the last commit", error)
            if time.monotonic() > start_time + _BACKOFF_RESET_SECONDS:
                backoff_seconds = _MIN_BACKOFF_SECONDS
            resume_time = time.monotonic() + backoff_seconds
            while time.monotonic() < resume_time and not self._is_stopping:
                time.sleep(0.05)
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)


def _list_partition_keys(settings: Settings, interval: str | None) -> tuple[tuple[str, ...], ...]:
    """An entity's baseline is within its `by` key, and intervals keep no entity baselines."""
    if settings.by_fields:
        return (settings.by_fields,)
    return () if interval else tuple((name,) for name in settings.entities)


def _select_rekey_fields(
    rekey: bool | str, settings: Settings, partition_keys: tuple[tuple[str, ...], ...]
) -> tuple[str, ...]:
    if rekey and not partition_keys:
        raise SettingsError("`rekey` needs `entities` or `by`, to define the partitioning key")
    if isinstance(rekey, str):
        if rekey not in (names := (*settings.by_fields, *settings.entities)):
            suggestion = format_name_suggestion(rekey, names)
            raise SettingsError(f"`rekey` {rekey!r} is not in `entities` or `by`{suggestion}")
        return (rekey,)
    return partition_keys[0] if rekey and len(partition_keys) == 1 else ()
