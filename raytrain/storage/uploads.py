"""A time limit for uploads to S3. aiohttp starts its own only once the server has taken the whole body."""

import asyncio
import inspect
import socket
from collections.abc import AsyncIterator
from typing import Any

from aiobotocore.httpsession import AIOHTTPSession  # type: ignore[import-untyped]
from botocore.exceptions import ReadTimeoutError  # type: ignore[import-untyped]

_CHUNK_BYTES = 1 << 18
_COPY_TIMEOUT_FACTOR = 4


class IdleTimeoutSession(AIOHTTPSession):  # type: ignore[misc]
    """An HTTP session that gives up an upload once it has made no progress for as long as the read timeout."""

    async def send(self, request: Any) -> Any:
        body = request.body
        seconds = self._timeout.sock_read
        if "x-amz-copy-source" in request.headers:  # Some stores say nothing until the copy is complete.
            request.context["read_timeout"] = seconds * _COPY_TIMEOUT_FACTOR
        if not hasattr(body, "read"):
            return await super().send(request)
        try:
            async with asyncio.timeout(seconds) as limit:
                request.body = _chunks(body, limit, seconds)
                return await super().send(request)
        except TimeoutError:
            raise ReadTimeoutError(endpoint_url=request.url) from None
        finally:
            request.body = body  # botocore rewinds it for another try.


async def _chunks(body: Any, limit: asyncio.Timeout, seconds: float) -> AsyncIterator[bytes]:
    """Yields the body in chunks, and restarts the timeout whenever aiohttp has sent one and asks for the next."""
    while True:
        limit.reschedule(asyncio.get_running_loop().time() + seconds)
        chunk = body.read(_CHUNK_BYTES)
        if inspect.isawaitable(chunk):  # A body that ends in its checksum is read asynchronously.
            chunk = await chunk
        if not chunk:
            return
        yield chunk


def small_buffer_socket(address: tuple[Any, ...]) -> socket.socket:
    """Makes a socket that queues little. Megabytes that left the kernel slowly would look like a stalled upload."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _CHUNK_BYTES)
    return connection
