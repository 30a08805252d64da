"""Google Cloud Storage, through gcsfs."""

import logging
from typing import Any

from aiohttp import ClientTimeout
from gcsfs.core import GCSFileSystem  # type: ignore[import-untyped]
from gcsfs.retry import retry_request  # type: ignore[import-untyped]

# It would print a traceback for each request that fails.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class MissingBucketError(Exception):
    """gcsfs has one error for a missing file and a missing bucket. This one has S3's code for the second."""

    error_code = "NoSuchBucket"


class FileSystem(GCSFileSystem):  # type: ignore[misc]
    """gcsfs, with few tries of its own."""

    # gcsfs has no option for its six tries, which pause for 31 s before `retries.py` hears of a fault, and which a
    # download nests. A second try saves a long transfer from one failed part.
    _request_twice = retry_request(retries=2)(GCSFileSystem._request.__wrapped__)
    _get_file_request = GCSFileSystem._get_file_request.__wrapped__
    _get_file_concurrent = GCSFileSystem._get_file_concurrent.__wrapped__

    def __init__(self, idle_seconds: float, **options: Any) -> None:
        timeout = ClientTimeout(sock_connect=idle_seconds, sock_read=idle_seconds)
        super().__init__(**{"requests_timeout": timeout, **options})

    async def _request(self, method: str, path: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return await self._request_twice(method, path, *args, **kwargs)
        except FileNotFoundError:
            if path.endswith("/o"):  # A listing or an upload, which needs only the bucket to exist.
                raise MissingBucketError from None
            raise
