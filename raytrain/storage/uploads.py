"""A time limit for uploads to S3. aiohttp starts its own only once the server has taken the whole body."""

import asyncio
import inspect
import socket
from collections.abc import AsyncIterator
from typing import Any

from aiobotocore.httpsession import AIOHTTPSession  # type: ignore[import-untyped]
from botocore.exceptions import ReadTimeoutError  # type: ignore[import-untyped]

_PIECE_BYTES = 1 << 18
_COPY_PATIENCE = 4


class WatchedSession(AIOHTTPSession):  # type: ignore[misc]
    """Gives up an upload that has not moved for as long as a read may be silent, however long it has been going."""

    async def send(self, request: Any) -> Any:
        body = request.body
        seconds = self._timeout.sock_read
        if "x-amz-copy-source" in request.headers:  # Some stores say nothing until the copy is complete.
            request.context["read_timeout"] = seconds * _COPY_PATIENCE
        if not hasattr(body, "read"):
            return await super().send(request)
        try:
            async with asyncio.timeout(seconds) as limit:
                request.body = _pieces(body, limit, seconds)
                return await super().send(request)
        except TimeoutError:
            raise ReadTimeoutError(endpoint_url=request.url) from None
        finally:
            request.body = body  # botocore rewinds it for another try.


async def _pieces(body: Any, limit: asyncio.Timeout, seconds: float) -> AsyncIterator[bytes]:
    """aiohttp asks for a piece when the last has left. A body that ends in its checksum is read asynchronously."""
    while True:
        limit.reschedule(asyncio.get_running_loop().time() + seconds)
        piece = body.read(_PIECE_BYTES)
        if inspect.isawaitable(piece):
            piece = await piece
        if not piece:
            return
        yield piece


def shallow_socket(address: tuple[Any, ...]) -> socket.socket:
    """The kernel would queue megabytes, and their slow departure would look like silence."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _PIECE_BYTES)
    return made
