"""A timeout for client calls that have none, or that ignore theirs."""

import threading
from collections.abc import Callable

from streamiforest.kafka.clients.protocols import REQUEST_TIMEOUT_SECONDS
from streamiforest.kafka.errors import RetriableKafkaError


def call_with_timeout(function: Callable[[], object]) -> None:
    """Call `function` in a thread. After a timeout it keeps running, so discard its client."""
    results: list[Exception | None] = []

    def store_result() -> None:
        try:
            function()
            results.append(None)
        except Exception as error:
            results.append(error)

    thread = threading.Thread(target=store_result, daemon=True)
    thread.start()
    thread.join(REQUEST_TIMEOUT_SECONDS)
    if not results:
        raise RetriableKafkaError(
            f"the coordinator did not respond within {REQUEST_TIMEOUT_SECONDS:g} s"
        )
    if results[0]:
        raise results[0]
