"""Receivers of notifications. A URL contains secrets, so no log record or error includes one."""

import base64
import contextlib
import contextvars
import http.client
import logging
import re
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Protocol
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec

from streamiforest.errors import MissingExtraError, SettingsError
from streamiforest.notifications.notification import Notification

_REQUEST_TIMEOUT_SECONDS = 10
_is_handling_secrets = contextvars.ContextVar("is_handling_secrets", default=False)


class DeliveryError(Exception):
    """A receiver did not accept a request. The message contains no part of the URL."""


class Channel(Protocol):
    name: str
    """The URL's scheme and its position in `urls`, for logs and metrics."""
    batch_size: int
    """The maximum number of notifications in one request."""
    requests_per_second: float
    """The sustained rate limit of requests that contain pages."""
    refresh_seconds: float | None
    """The interval at which open pages are sent again, or None if they do not expire."""

    def send_notifications(self, notifications: Sequence[Notification]) -> None:
        """Send one request, or raise DeliveryError."""


def create_channel(url: str, position: int) -> Channel:
    """Create the channel for `url`. `position`, from 1, identifies the URL in messages."""
    is_alertmanager = url.lower().startswith(("alertmanager://", "alertmanagers://"))
    return (AlertmanagerChannel if is_alertmanager else AppriseChannel)(url, position)


class AppriseChannel:
    """Any service that Apprise supports: Slack, PagerDuty, email, webhooks and others."""

    batch_size = 1
    requests_per_second = 10 / 60
    refresh_seconds: float | None = None

    def __init__(self, url: str, position: int) -> None:
        try:
            import apprise
        except ModuleNotFoundError as error:
            raise MissingExtraError("`notify`", "notify") from error
        plugins: Any = apprise.plugins
        service = None
        with _suppress_library_logs():
            if arguments := plugins.url_to_dict(url):
                # By default PagerDuty and others would open a second incident for an end.
                plugin = plugins.N_MGR[arguments["schema"]]
                if "map" in plugin.template_args.get("action", {}).get("values", ()):
                    arguments.setdefault("action", "map")
                asset = apprise.AppriseAsset(async_mode=False, interpret_emojis=False)
                service = apprise.Apprise.instantiate(arguments, asset)
        if service is None or arguments is None:
            raise SettingsError(
                f"URL {position} of `notify` is not a valid Apprise or alertmanager:// URL "
                "(it is not shown, because it may contain secrets)"
            )
        self.name = f"{arguments['schema']}-{position}"
        self._service: Any = service
        self._client = apprise.Apprise(service)
        # Splunk On-Call identifies incidents by this attribute, and not by the title.
        self._sets_entity_id = hasattr(service, "entity_id") and not arguments.get("entity_id")

    def send_notifications(self, notifications: Sequence[Notification]) -> None:
        (notification,) = notifications
        if self._sets_entity_id:
            self._service.entity_id = notification.incident_key
        with (
            _suppress_library_logs(),
            self._client.notify(
                notification.format_body(),
                notification.format_title(),
                "success" if notification.outcome else "failure",
                body_format="text",
            ) as result,
        ):
            if not result:
                raise DeliveryError("the receiver is unreachable or rejected the request")


class AlertmanagerChannel:
    """Prometheus Alertmanager, through `POST /api/v2/alerts`.

    The URL is `alertmanager[s]://[user:password@]host[:port][/prefix][?name=value...]`. The query
    parameter `token` is a bearer token, `min_duration` is in seconds, and any other is a label.
    """

    batch_size = 200
    requests_per_second = 5.0
    refresh_seconds: float | None = 60.0
    expiry_seconds = 300.0

    def __init__(self, url: str, position: int) -> None:
        try:
            parts = urlsplit(url)
            self._labels = dict(parse_qsl(parts.query))
            self._is_secure = parts.scheme == "alertmanagers"
            self._port = parts.port or (443 if self._is_secure else 9093)
            # An alert that resolves within `group_wait`, 30 s by default, notifies no one.
            self._min_duration_seconds = int(self._labels.pop("min_duration", 40))
            if not parts.hostname:
                raise ValueError
        except ValueError:
            raise SettingsError(
                f"URL {position} of `notify` must have the form alertmanager://HOST[:PORT], "
                "and min_duration must be a whole number of seconds"
            ) from None
        self.name = f"alertmanager-{position}"
        self._host = parts.hostname
        self._path = parts.path.rstrip("/").removesuffix("/api/v2/alerts") + "/api/v2/alerts"
        self._headers = {"Content-Type": "application/json"}
        if token := self._labels.pop("token", None):
            self._headers["Authorization"] = f"Bearer {token}"
        elif parts.username:
            credentials = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(credentials).decode()}"

    def send_notifications(self, notifications: Sequence[Notification]) -> None:
        body = msgspec.json.encode(list(map(self._build_alert, notifications)))
        # http.client follows no redirect, which would turn the POST into a successful GET.
        connect = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        connection = connect(self._host, self._port, timeout=_REQUEST_TIMEOUT_SECONDS)
        try:
            connection.request("POST", self._path, body, self._headers)
            status = connection.getresponse().status
        except (OSError, http.client.HTTPException) as error:
            raise DeliveryError(type(error).__name__) from None
        finally:
            connection.close()
        if not 200 <= status < 300:
            raise DeliveryError(f"HTTP status {status}")

    def _build_alert(self, notification: Notification) -> dict[str, Any]:
        # Labels identify an alert, so values that change during an incident are annotations.
        labels = {"alertname": "StreamiforestAnomaly"} | self._labels | notification.labels
        labels = {_format_label_name(name): value for name, value in labels.items()}
        annotations = {
            "summary": notification.format_title(),
            "description": notification.format_body(),
            "severity": f"{notification.severity:.3g}",
        }
        end_time = time.time() + self.expiry_seconds
        if notification.outcome:
            annotations["outcome"] = notification.outcome
            end_time = max(time.time(), notification.start_time + self._min_duration_seconds)
        return {
            "labels": labels | {"incident_key": notification.incident_key},
            "annotations": annotations,
            "startsAt": datetime.fromtimestamp(notification.start_time, UTC),
            "endsAt": datetime.fromtimestamp(end_time, UTC),
        }


def _format_label_name(name: str) -> str:
    return re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)


def _is_loggable(_: logging.LogRecord) -> bool:
    return not _is_handling_secrets.get()


@contextlib.contextmanager
def _suppress_library_logs() -> Iterator[None]:
    """Drop the log records of Apprise and urllib3 in this context only: they quote URLs."""
    for logger_name in ("apprise", "urllib3.connectionpool", "urllib3.poolmanager"):
        logging.getLogger(logger_name).addFilter(_is_loggable)
    with _is_handling_secrets.set(True):
        yield
