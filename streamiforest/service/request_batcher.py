"""Group commit: requests that arrive together share one log write and one detector call."""

import asyncio

from streamiforest.service.request_decoding import EventRequest
from streamiforest.service.runner import EventResult, ServiceRunner


class RequestBatcher:
    """Collects the requests of one event loop iteration. A single request is not delayed."""

    def __init__(self, runner: ServiceRunner) -> None:
        self.pending_event_count = 0
        self._runner = runner
        self._requests: list[EventRequest] = []
        self._futures: list[asyncio.Future[list[EventResult]]] = []

    def submit_request(self, request: EventRequest) -> asyncio.Future[list[EventResult]]:
        loop = asyncio.get_running_loop()
        if not self._requests:
            loop.call_soon(self._process_requests)
        future = loop.create_future()
        self._requests.append(request)
        self._futures.append(future)
        self.pending_event_count += len(request.items)
        return future

    def _process_requests(self) -> None:
        requests, futures = self._requests, self._futures
        self._requests, self._futures, self.pending_event_count = [], [], 0
        try:
            results = self._runner.submit_events(requests)
        except Exception as error:
            for future in futures:
                if not future.cancelled():
                    future.set_exception(error)
            return
        stop_index = 0
        for request, future in zip(requests, futures, strict=True):
            start_index, stop_index = stop_index, stop_index + len(request.items)
            if not future.cancelled():
                future.set_result(results[start_index:stop_index])
