"""Every route but `POST /v1/events`. `Gateway` has authorized the request and read its body."""

import asyncio
import contextlib
import logging
import time
import warnings
from collections.abc import Awaitable, Callable
from copy import copy
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
import xxhash
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from streamiforest.alerts.rules import SuppressionRules
from streamiforest.errors import FieldWarning, SettingsError
from streamiforest.report.renderer import read_asset
from streamiforest.report.tables import ROLE_DESCRIPTIONS
from streamiforest.service.activity import BUCKET_COUNT, SPAN_SECONDS
from streamiforest.service.alert_queries import AlertFilter, AlertQueries, IncidentFilter, RowId
from streamiforest.service.event_log import Label, LabelsRecord, SettingsRecord
from streamiforest.service.gateway import MAX_EVENTS_PER_REQUEST, RequestError
from streamiforest.service.kafka_follower import KafkaFollower
from streamiforest.service.maintenance import Maintenance
from streamiforest.service.openapi import build_openapi_document
from streamiforest.service.runner import ServiceRunner, StorageError
from streamiforest.service.settings_preview import PREVIEW_ALERT_COUNT, preview_settings
from streamiforest.service.verdict_cache import normalize_event_id
from streamiforest.settings import DECISION_SETTINGS, Settings
from streamiforest.sinks.json_lines import encode_value
from streamiforest.transforms.interval_reasons import rewrite_roles

logger = logging.getLogger("streamiforest.service")

MIN_STALL_SECONDS = 60.0
# Input has stalled after this many mean gaps between events.
_STALL_GAP_COUNT = 10

_SECURITY_HEADERS = {
    # Plotly sets inline styles. No inline script runs, and no other site may frame the page.
    "content-security-policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src data: blob:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
}
_DASHBOARD_FILES = {path.name: path for path in files(__package__).joinpath("dashboard").iterdir()}
_SHARED_ASSETS = ("theme.css", "charts.js", "plotly.js")

type Handler = Callable[[Request], Awaitable[Any]]


class ServiceRoutes:
    """An ASGI application. Handlers run on the event loop, and queries in a thread.

    Parameters
    ----------
    description : dict
        Constant members of the reply to `GET /v1/status`.
    """

    def __init__(
        self,
        runner: ServiceRunner,
        maintenance: Maintenance,
        follower: KafkaFollower | None,
        description: dict[str, Any],
    ) -> None:
        self._runner = runner
        self._maintenance = maintenance
        self._follower = follower
        self._description = description
        self._queries = AlertQueries(runner.store.path)
        self._start_time = time.time()
        handlers: list[tuple[str, str, Handler]] = [
            ("GET", "/", self._get_asset),
            ("GET", "/assets/{name}", self._get_asset),
            ("GET", "/openapi.json", self._get_openapi),
            ("GET", "/health", self._get_health),
            ("GET", "/metrics", self._get_metrics),
            ("GET", "/v1/status", self._get_status),
            ("GET", "/v1/activity", self._get_activity),
            ("GET", "/v1/alerts", self._list_alerts),
            ("GET", "/v1/alerts/{id}", self._get_alert),
            ("GET", "/v1/incidents", self._list_incidents),
            ("POST", "/v1/labels", self._add_labels),
            ("PATCH", "/v1/settings", self._update_settings),
            ("POST", "/v1/settings/preview", self._preview_settings),
        ]
        routes = [Route(path, _wrap_handler(h), methods=[method]) for method, path, h in handlers]
        self.router = Router(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # Starlette then raises for 404 and 405, in place of a text reply.
        try:
            await self.router(scope, receive, send)
        except HTTPException as error:
            status = 405 if scope["path"] == "/v1/events" else error.status_code
            message = f"there is no {scope['method']} {scope['path']}; see /openapi.json"
            raise RequestError(status, message) from None

    async def _run_query[Result](self, query: Callable[..., Result], *arguments: Any) -> Result:
        with contextlib.suppress(StorageError):  # Reading still works on a full disk.
            self._runner.commit_store()
        return await asyncio.to_thread(query, *arguments)

    async def _get_asset(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in _DASHBOARD_FILES and name not in _SHARED_ASSETS:
            raise HTTPException(404)
        content, entity_tag = _load_asset(name)
        headers = {"etag": entity_tag, "cache-control": "no-cache"}
        if request.headers.get("if-none-match") == entity_tag:
            return Response(None, 304, headers)
        return Response(content, 200, headers, _MEDIA_TYPES[name.rpartition(".")[2]])

    async def _get_openapi(self, _: Request) -> Any:
        return build_openapi_document()

    async def _get_health(self, _: Request) -> Response:
        if self._runner.storage_problem:  # The cause may name a path, and this route is public.
            return _create_json_response({"status": "storage error"}, 503)
        return _create_json_response({"status": "ready"})

    async def _get_metrics(self, _: Request) -> Response:
        self._maintenance.publish_statistics()
        content = generate_latest(self._maintenance.metrics.registry)
        return Response(content, media_type=CONTENT_TYPE_LATEST)

    async def _get_status(self, _: Request) -> Any:
        stored_counts = await self._run_query(self._queries.count_rows)
        self._maintenance.publish_statistics()
        runner, follower = self._runner, self._follower
        processor, detector = runner.processor, runner.processor.detector
        problems = [runner.storage_problem, follower and follower.problem]
        return {
            **self._description,
            "state": self._get_input_state(),
            "problems": [*filter(None, problems), *self._maintenance.field_problems],
            "time": time.time(),
            "last_input_time": runner.last_input_time,
            "event_count": runner.store.event_count,
            "alert_count": runner.store.alert_count,
            "warming_up": not follower and detector.alert_threshold is None,
            "threshold": detector.alert_threshold,
            "field_roles": rewrite_roles(detector.settings, detector.field_roles),
            "role_descriptions": ROLE_DESCRIPTIONS,
            "settings": processor.settings,
            "interval": processor.interval,
            "since_start": self._maintenance.metrics.totals,
            "last_rejection": runner.last_rejection,
            "stored": stored_counts,
            "detector": None if follower else processor.describe_state(),
        }

    def _get_input_state(self) -> str:
        last_input_time, totals = self._runner.last_input_time, self._maintenance.metrics.totals
        if self._follower:
            return "following"
        if last_input_time is None:
            return "waiting"
        input_count = max(totals.event_count, totals.aggregated_count, 1)
        mean_gap_seconds = (last_input_time - self._start_time) / input_count
        stall_seconds = max(MIN_STALL_SECONDS, _STALL_GAP_COUNT * mean_gap_seconds)
        if time.time() > last_input_time + stall_seconds:
            return "stalled"
        is_warming_up = self._runner.processor.detector.alert_threshold is None
        return "warming_up" if is_warming_up else "scoring"

    async def _get_activity(self, request: Request) -> Any:
        span = request.query_params.get("span", "5m")
        if span not in SPAN_SECONDS:
            raise RequestError(400, f"span is {span!r}; expected one of {', '.join(SPAN_SECONDS)}")
        self._maintenance.publish_statistics()
        return {
            "time": time.time(),
            "bucket_seconds": SPAN_SECONDS[span] // BUCKET_COUNT,
            "span_seconds": SPAN_SECONDS[span],
            "buckets": list(self._runner.activity.buckets[span]),
        }

    async def _list_alerts(self, request: Request) -> Any:
        query = msgspec.convert(dict(request.query_params), AlertFilter, strict=False)
        return await self._run_query(self._queries.list_alerts, query)

    async def _get_alert(self, request: Request) -> Any:
        alert_id = msgspec.convert(request.path_params["id"], RowId, strict=False)
        if (alert := await self._run_query(self._queries.get_alert, alert_id)) is None:
            raise RequestError(404, f"alert {alert_id} does not exist, or has expired")
        return alert

    async def _list_incidents(self, request: Request) -> Any:
        query = msgspec.convert(dict(request.query_params), IncidentFilter, strict=False)
        return await self._run_query(self._queries.list_incidents, query)

    async def _add_labels(self, request: Request) -> Any:
        value = msgspec.json.decode(request.scope["body"], type=Label | list[Label])
        labels: list[Label] = value if isinstance(value, list) else [value]
        if len(labels) > MAX_EVENTS_PER_REQUEST:
            raise RequestError(413, f"the array has more than {MAX_EVENTS_PER_REQUEST:,} labels")
        alert_ids = [label.alert_id for label in labels if label.alert_id is not None]
        ids_by_alert = (
            await self._run_query(self._queries.get_event_ids, alert_ids) if alert_ids else {}
        )
        for index, label in enumerate(labels):
            label.event_id = normalize_event_id(label.event_id)
            if (label.event_id is None) == (label.alert_id is None):
                raise RequestError(400, f"label {index} needs either event_id or alert_id")
            if label.alert_id is not None:
                if label.alert_id not in ids_by_alert:
                    raise RequestError(404, f"label {index}: alert {label.alert_id} is not stored")
                label.event_id = ids_by_alert[label.alert_id]
            elif not self._follower and not self._runner.processor.settings.event_id:
                raise RequestError(409, "the event_id setting is not set; give alert_id instead")
        if self._follower:
            await self._follower.send_labels(labels)
        self._runner.submit_record(LabelsRecord(labels))
        reply = {"accepted": len(labels)}
        if not self._follower and (detector := self._runner.processor.detector).settings.event_id:
            event_ids = [label.event_id for label in labels if label.event_id is not None]
            reply["unknown"] = sum(not detector.has_event(event_id) for event_id in event_ids)
        return reply

    async def _update_settings(self, request: Request) -> Any:
        changes, _ = self._read_setting_changes(request)
        with warnings.catch_warnings(record=True, action="always", category=FieldWarning) as caught:
            self._runner.submit_record(SettingsRecord(changes))
        reply = {name: getattr(self._runner.processor.settings, name) for name in DECISION_SETTINGS}
        if messages := [str(warning.message) for warning in caught]:
            reply["warnings"] = messages
        for message in messages:  # Without backticks, the log does not call the setting a flag.
            logger.warning("PATCH /v1/settings: %s", message.replace("`", ""))
        return reply

    async def _preview_settings(self, request: Request) -> Any:
        _, settings = self._read_setting_changes(request)
        page = await self._run_query(self._queries.list_alerts, AlertFilter(PREVIEW_ALERT_COUNT))
        time_parser = copy(self._runner.processor.detector.time_reader)
        return await asyncio.to_thread(preview_settings, settings, page["alerts"], time_parser)

    def _read_setting_changes(self, request: Request) -> tuple[dict[str, Any], Settings]:
        """Validate the body. Return the changes, and the settings that would result."""
        if self._follower:
            raise RequestError(409, "the Kafka workers' command line sets the decision settings")
        changes = msgspec.json.decode(request.scope["body"], type=dict[str, Any])
        if other_names := changes.keys() - set(DECISION_SETTINGS):
            raise SettingsError(
                f"{min(other_names)!r} cannot be changed; the decision settings are "
                + ", ".join(DECISION_SETTINGS)
            )
        if "alert_rate" in changes:  # An earlier threshold would override the rate.
            changes.setdefault("threshold", None)
        current = msgspec.structs.asdict(self._runner.processor.settings)
        settings = Settings.read(current | changes)
        SuppressionRules(settings.suppress)  # Raises for an invalid rule.
        return changes, settings


def _wrap_handler(handler: Handler) -> Handler:
    async def handle_request(request: Request) -> Response:
        result = await handler(request)
        response = result if isinstance(result, Response) else _create_json_response(result)
        for name, value in _SECURITY_HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    return handle_request


def _create_json_response(content: Any, status: int = 200) -> Response:
    return Response(encode_value(content), status, media_type="application/json")


@cache
def _load_asset(name: str) -> tuple[bytes, str]:
    """Return the content and the entity tag of a dashboard file."""
    if name == "plotly.js":
        content = files("plotly").joinpath("package_data", "plotly.min.js").read_bytes()
    elif name in _SHARED_ASSETS:
        content = read_asset(name).encode()
    else:
        content = _DASHBOARD_FILES[name].read_bytes()
    return content, f'"{xxhash.xxh3_64_hexdigest(content)}"'
