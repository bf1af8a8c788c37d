"""The outermost ASGI application: access control, load limits and `POST /v1/events`.

Events are handled here, and not by a Starlette route, whose per-request objects cost more than
scoring an event.
"""

import asyncio
import sqlite3
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from streamiforest.errors import EventError, StreamiforestError
from streamiforest.service.access_control import find_access_problem
from streamiforest.service.request_batcher import RequestBatcher
from streamiforest.service.request_decoding import decode_request
from streamiforest.service.runner import EventResult, ServiceRunner, StorageError
from streamiforest.sinks.json_lines import encode_value
from streamiforest.verdict import Verdict

MAX_BODY_BYTES = 8 * 2**20
MAX_EVENTS_PER_REQUEST = 20_000
MAX_ACTIVE_REQUESTS = 1024
MAX_ACTIVE_BODY_BYTES = 64 * 2**20
MAX_PENDING_EVENTS = 50_000
BODY_TIMEOUT_SECONDS = 30.0

_JSON_TYPE = (b"content-type", b"application/json")
_HEADERS_BY_STATUS = {
    401: [(b"www-authenticate", b'Basic realm="streamiforest: the password is the token"')],
    408: [(b"connection", b"close")],
    503: [(b"retry-after", b"1")],
}
_OVERLOAD_MESSAGE = "the service is overloaded; retry later"
_decode_query = {b"": True, b"learn=true": True, b"learn=false": False}.get


class RequestError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Gateway:
    """Reads each body within the limits, and converts each expected error to a JSON reply."""

    def __init__(
        self,
        routes: ASGIApp,
        runner: ServiceRunner,
        batcher: RequestBatcher | None,
        token: str | None,
    ) -> None:
        self._routes = routes
        self._runner = runner
        self._batcher = batcher
        self._token = token
        self._active_request_count = 0
        self._active_body_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path, headers = scope["method"], scope["path"], dict(scope["headers"])
        chunks: list[bytes] = []
        is_admitted = False
        try:
            if problem := find_access_problem(self._token, method, path, headers):
                raise RequestError(*problem)
            await self._read_body(receive, int(headers.get(b"content-length", 0)), chunks)
            # Counted only now, so that clients that stall before their body do not exclude others.
            if self._active_request_count >= MAX_ACTIVE_REQUESTS:
                raise RequestError(503, _OVERLOAD_MESSAGE)
            is_admitted = True
            self._active_request_count += 1
            if path != "/v1/events" or method != "POST":
                scope["body"] = b"".join(chunks)
                return await self._routes(scope, receive, send)
            status, content = await self._handle_events(b"".join(chunks), scope["query_string"])
        except RequestError as error:
            status, content = error.status, {"error": str(error)}
        except (StorageError, sqlite3.Error) as error:
            status, content = 503, {"error": str(error)}
        except (StreamiforestError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            status, content = 400, {"error": str(error)}
        finally:
            self._active_request_count -= is_admitted
            self._active_body_bytes -= sum(map(len, chunks))
        body = encode_value(content)
        reply_headers = [_JSON_TYPE, (b"content-length", b"%d" % len(body))]
        reply_headers += _HEADERS_BY_STATUS.get(status, ())
        await send({"type": "http.response.start", "status": status, "headers": reply_headers})
        await send({"type": "http.response.body", "body": body})

    async def _read_body(self, receive: Receive, declared_bytes: int, chunks: list[bytes]) -> None:
        """Append the body to `chunks`, and count it in `_active_body_bytes`."""
        byte_count, deadline = 0, None
        while max(byte_count, declared_bytes) <= MAX_BODY_BYTES:
            message = await (receive() if deadline is None else _receive_before(receive, deadline))
            if message["type"] == "http.disconnect":
                raise RequestError(400, "the connection closed before the end of the body")
            chunks.append(chunk := message.get("body", b""))
            byte_count += len(chunk)
            self._active_body_bytes += len(chunk)
            if self._active_body_bytes > MAX_ACTIVE_BODY_BYTES:
                raise RequestError(503, _OVERLOAD_MESSAGE)
            if not message.get("more_body") and byte_count <= MAX_BODY_BYTES:
                return
            # Most bodies arrive in one message, and need no timer.
            deadline = deadline or asyncio.get_running_loop().time() + BODY_TIMEOUT_SECONDS
        raise RequestError(413, f"the body is larger than {MAX_BODY_BYTES:,} bytes")

    async def _handle_events(self, body: bytes, query: bytes) -> tuple[int, Any]:
        if self._batcher is None:
            raise RequestError(409, "this service follows a Kafka group; send events to its input")
        should_learn = _decode_query(query.lower())
        if should_learn is None:
            raise RequestError(400, "the only query parameter is learn=true or learn=false")
        if self._batcher.pending_event_count > MAX_PENDING_EVENTS:
            raise RequestError(503, _OVERLOAD_MESSAGE)
        request = decode_request(body)
        if len(request.items) > MAX_EVENTS_PER_REQUEST:
            raise RequestError(413, f"the array has more than {MAX_EVENTS_PER_REQUEST:,} events")
        if should_learn:
            results = await self._batcher.submit_request(request)
        elif self._runner.processor.interval:
            raise RequestError(400, "learn=false does not apply with an interval")
        else:
            results = list(map(self._evaluate_event, request.items))
        status = 202 if self._runner.processor.interval else 200
        if request.is_array:
            return status, [
                result if type(result) is Verdict else _format_result(result, index=index)
                for index, result in enumerate(results)
            ]
        result = results[0]
        if type(result) is Verdict:
            return status, result
        return status if result is None else 422, _format_result(result)

    def _evaluate_event(self, item: Any) -> EventResult:
        try:
            detector = self._runner.processor.detector
            return item if isinstance(item, EventError) else detector.evaluate_one(item)
        except EventError as error:
            return error


def _format_result(result: EventResult, **members: int) -> dict[str, Any]:
    return {"aggregated": True} if result is None else {"error": str(result), **members}


async def _receive_before(receive: Receive, deadline: float) -> Message:
    try:
        async with asyncio.timeout_at(deadline):
            return await receive()
    except TimeoutError:
        raise RequestError(408, f"the body took over {BODY_TIMEOUT_SECONDS:g} s") from None
