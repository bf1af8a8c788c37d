"""Uvicorn's HTTP protocol, with one system call for each response."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class BufferedHttpProtocol(HttpToolsProtocol):
    """Uvicorn sends a response's head and body separately, and each send wakes the client."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _BufferedTransport(transport)))

    def eof_received(self) -> None:
        """A client may close its side and then read. The event loop closes the transport next."""
        cast(_BufferedTransport, self.transport).flush_chunks()
        super().eof_received()


class _BufferedTransport:
    """Joins the writes of one iteration of the event loop."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._chunks: list[bytes] = []
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._chunks:
            self._call_soon(self.flush_chunks)
        self._chunks.append(data)

    def close(self) -> None:
        self.flush_chunks()
        self._transport.close()

    def flush_chunks(self) -> None:
        chunks, self._chunks = self._chunks, []
        if chunks and not self.is_closing():
            self._transport.write(b"".join(chunks))
