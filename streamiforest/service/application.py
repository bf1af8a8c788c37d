"""Starts and stops the service."""

import asyncio
import contextlib
import gc
import logging
import socket
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import uvicorn

from streamiforest.errors import SettingsError
from streamiforest.notifications import NotificationDispatcher
from streamiforest.runtime.checkpoint import apply_given_settings, load_processor
from streamiforest.runtime.metrics import Metrics
from streamiforest.runtime.processor import StreamProcessor
from streamiforest.runtime.shutdown import ShutdownHandler
from streamiforest.service.access_control import TOKEN_VARIABLE, is_loopback_host
from streamiforest.service.alert_queries import AlertQueries, IncidentFilter
from streamiforest.service.demo import feed_demo_payments
from streamiforest.service.gateway import Gateway
from streamiforest.service.http_protocol import BufferedHttpProtocol
from streamiforest.service.kafka_follower import KafkaFollower
from streamiforest.service.kernel_warmup import compile_kernels
from streamiforest.service.maintenance import Maintenance
from streamiforest.service.request_batcher import RequestBatcher
from streamiforest.service.routes import ServiceRoutes
from streamiforest.service.runner import RunnerState, ServiceRunner, StorageError
from streamiforest.service.state_directory import (
    CHECKPOINT_NAME,
    JOURNAL_NAME,
    lock_state_directory,
    write_checkpoint,
)
from streamiforest.settings import DECISION_SETTINGS, Settings
lazy from streamiforest.kafka import AlertFeed

logger = logging.getLogger("streamiforest.service")

_SHUTDOWN_STEP_SECONDS = 3
_GC_THRESHOLD = 100_000  # Above the objects that `RecentEvents` retains, which have no cycles.
_MAX_RESUMED_INCIDENTS = 10_000


@dataclass(frozen=True)
class ServiceConfig:
    """The parameters of `streamiforest serve`; see docs/service.md."""

    given_settings: dict[str, Any] = field(default_factory=dict)
    interval: str | None = None
    host: str = "127.0.0.1"
    port: int = 8080
    token: str | None = field(default=None, repr=False)
    state_directory: Path | None = None
    initial_state: Path | None = None
    max_alerts: int = 200_000
    notification_urls: Sequence[str] = field(default=(), repr=False)
    is_demo: bool = False
    feed: AlertFeed | None = None
    """Reads `followed_topic` and writes `labels_topic`. With it, no event is scored."""
    followed_topic: str | None = None
    labels_topic: str | None = None


class Service:
    """An opened service. `serve_requests` runs it until `request_stop` is called."""

    def __init__(
        self,
        config: ServiceConfig,
        runner: ServiceRunner,
        metrics: Metrics,
        listener: socket.socket,
    ) -> None:
        self.runner = runner
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self._listener = listener
        maintenance = Maintenance(runner, metrics)
        self._loops: list[Callable[[], Coroutine[Any, Any, None]]] = [
            maintenance.run_bookkeeping_loop,
            maintenance.run_storage_loop,
        ]
        follower, feed = None, config.feed
        learns_labels = bool(runner.processor.detector.settings.event_id)
        if feed is not None:
            learns_labels = config.labels_topic is not None
            follower = KafkaFollower(feed, runner, learns_labels)
            self._loops.append(follower.run_poll_loop)
        if config.is_demo:
            self._loops.insert(0, lambda: feed_demo_payments(runner))  # Its history is oldest.
        description = {
            "mode": "demo" if config.is_demo else "follow" if follower else "serve",
            "followed_topic": config.followed_topic,
            "is_durable": config.state_directory is not None,
            "learns_labels": learns_labels,
        }
        self.routes = ServiceRoutes(runner, maintenance, follower, description)
        batcher = None if follower else RequestBatcher(runner)
        self._server = _Server(
            uvicorn.Config(
                Gateway(self.routes, runner, batcher, config.token),
                http=BufferedHttpProtocol,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                date_header=False,
                timeout_keep_alive=75,  # Longer than the idle timeout of common load balancers.
                timeout_graceful_shutdown=_SHUTDOWN_STEP_SECONDS,
            )
        )

    def serve_requests(self) -> None:
        asyncio.run(self._serve_with_loops(), loop_factory=self._server.config.get_loop_factory())

    def request_stop(self) -> None:
        """May be called from any thread."""
        self._server.should_exit = True

    async def _serve_with_loops(self) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run_loop()) for run_loop in self._loops]
            await self._server.serve([self._listener])
            for task in tasks:
                task.cancel()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `ShutdownHandler` handles them, as for the other commands.


def run_service(config: ServiceConfig) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP."""
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(open_service(config))
        gc.freeze()  # Full collections would otherwise scan every imported module between requests.
        gc.set_threshold(_GC_THRESHOLD)
        with ShutdownHandler(
            service.request_stop, abort_status=1, ignore_after_exit=True
        ) as shutdown:
            logger.info("the dashboard and the API are at %s", service.url)
            service.serve_requests()
            with shutdown.suspend_timeout():
                stack.close()


@contextlib.contextmanager
def open_service(config: ServiceConfig) -> Iterator[Service]:
    """Bind the address, recover the state and compile the kernels. Nothing is served until then."""
    if config.token is None and not is_loopback_host(config.host):
        raise SettingsError(
            f"`host` {config.host!r} is not a loopback address, so a token is required: "
            f"set {TOKEN_VARIABLE}, or give `token_file`"
        )
    with contextlib.ExitStack() as stack:
        dispatcher = NotificationDispatcher(config.notification_urls)
        stack.callback(dispatcher.close, 0)  # For an error before the journal is open.
        stack.enter_context(config.feed or contextlib.nullcontext())
        listener = stack.enter_context(_bind_socket(config.host, config.port))
        directory = stack.enter_context(lock_state_directory(config.state_directory))
        processor = _load_or_create_processor(config, directory)
        if config.state_directory is not None:
            dispatcher.open_journal(directory / JOURNAL_NAME)
        stack.callback(dispatcher.close, _SHUTDOWN_STEP_SECONDS)  # While the lock is held.
        runner = ServiceRunner(directory, processor, dispatcher, config.max_alerts)
        stack.callback(runner.close)
        _check_followed_topic(config, runner)
        _apply_changed_settings(config, runner)
        if config.feed is None:
            logger.info("loading kernels; the first start compiles them")
            compile_kernels(processor.detector.settings)
        if config.state_directory is None and not config.is_demo:
            logger.warning("without `state_directory`, the model and alerts are discarded at exit")
        if dispatcher.queues:
            _resume_notifications(runner, dispatcher)
        metrics = Metrics()
        metrics.registry.register(dispatcher)
        listener.listen()
        yield Service(config, runner, metrics, listener)
        if config.state_directory is not None:
            runner.write_checkpoint()


def _bind_socket(host: str, port: int) -> socket.socket:
    """Bind without listening, so that clients are refused, and not queued, until it is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host.strip("[]"), port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise SettingsError(f"cannot listen on `host` {host}, `port` {port}: {error}") from None
    return listener


def _load_or_create_processor(config: ServiceConfig, directory: Path) -> StreamProcessor:
    if (directory / CHECKPOINT_NAME).exists():
        logger.info("continuing from the state in %s", directory)
        return load_processor(directory / CHECKPOINT_NAME)
    if config.initial_state is None:
        settings = Settings.read(config.given_settings)
        processor = StreamProcessor.from_settings(settings, config.interval)
    else:
        processor = load_processor(config.initial_state)
        apply_given_settings(processor, config.given_settings, config.interval)
    state = RunnerState(
        given_settings=_select_decision_settings(config), followed_topic=config.followed_topic
    )
    processor.runner_state = {"serve": msgspec.to_builtins(state)}
    write_checkpoint(directory, processor.export_state())
    return processor


def _check_followed_topic(config: ServiceConfig, runner: ServiceRunner) -> None:
    if config.followed_topic != runner.state.followed_topic:
        raise SettingsError(
            f"the state was saved with `follow` {runner.state.followed_topic!r}, not "
            f"{config.followed_topic!r}; give another `state_directory`"
        )


def _apply_changed_settings(config: ServiceConfig, runner: ServiceRunner) -> None:
    """A decision flag applies if it differs from the last start's, so a restart keeps a PATCH."""
    previous_flags, flags = runner.state.given_settings, _select_decision_settings(config)
    unchanged_names = {name for name in flags if previous_flags.get(name, ...) == flags[name]}
    if not unchanged_names >= flags.keys() & {"alert_rate", "threshold"}:
        unchanged_names -= {"alert_rate", "threshold"}
    changes = {n: value for n, value in config.given_settings.items() if n not in unchanged_names}
    previous_settings = runner.processor.settings
    apply_given_settings(runner.processor, changes, config.interval)
    if flags != previous_flags or runner.processor.settings != previous_settings:
        runner.state.given_settings = flags
        runner.write_checkpoint()


def _select_decision_settings(config: ServiceConfig) -> dict[str, Any]:
    settings = {n: value for n, value in config.given_settings.items() if n in DECISION_SETTINGS}
    return msgspec.json.decode(msgspec.json.encode(settings), type=dict[str, Any])


def _resume_notifications(runner: ServiceRunner, dispatcher: NotificationDispatcher) -> None:
    """Account for the incidents that opened or ended while nothing was written to the journal."""
    incidents = runner.processor.detector.open_incidents
    open_keys = {runner.format_incident_key(incident.number) for incident in incidents}
    for key in set(dispatcher.list_open_keys()) - open_keys:
        dispatcher.submit_end(key, "recovered")
    with contextlib.suppress(StorageError):  # A full disk must not prevent the start.
        runner.commit_store()
    query = IncidentFilter(_MAX_RESUMED_INCIDENTS, state="open", pages_only=True)
    for incident in AlertQueries(runner.store.path).list_incidents(query)["incidents"]:
        if incident["key"] not in open_keys:
            continue
        dispatcher.submit_page(
            incident["key"],
            incident["peak_severity"],
            [incident["reason"]],
            incident["group"],
            is_replay=True,
        )
