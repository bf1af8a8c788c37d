"""The receivers' URLs. It imports no client library, since most runs have no receiver."""

import os
from collections.abc import Iterable

URLS_VARIABLE = "STREAMIFOREST_NOTIFY"


def read_notification_urls(urls: Iterable[str] = ()) -> list[str]:
    """Return `urls` and the whitespace-separated URLs in `STREAMIFOREST_NOTIFY`, each once."""
    return list(dict.fromkeys((*urls, *os.environ.get(URLS_VARIABLE, "").split())))
