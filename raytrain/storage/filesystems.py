"""Makes fsspec file systems, and turns their many failures into StorageError."""

import errno
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raytrain.errors import InputError, OutageError, RaytrainError, StorageError

IDLE_TIMEOUT_SECONDS = 30.0
"""A request that moves no byte for this long has failed. One that moves may take any time."""
_CONNECT_SECONDS = 5
_KEYS_ADVICE = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY on this machine, and what they may access."
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRYABLE_CODES = ("RequestTimeout", "ConditionalRequestConflict", "IncompleteBody")
_FULL_CODES = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")
# By name, so that neither botocore nor aiohttp is imported for a local path.
_NETWORK_ERRORS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
    "TimeoutError",
}


def filesystem(protocol: str) -> Any:
    """Returns a cached file system. A client does not survive a fork or notice new credentials, so it is made anew."""
    if protocol == "file":
        return _filesystem(protocol)
    aws_variables = [(name, value) for name, value in os.environ.items() if name.startswith("AWS_")]
    return _filesystem(protocol, os.getpid(), *aws_variables)


@functools.lru_cache(maxsize=16)
def _filesystem(protocol: str, *_cache_key: object) -> Any:
    import fsspec

    try:
        # Cached listings would hide what other processes write.
        fs = fsspec.filesystem(protocol, skip_instance_cache=True, use_listings_cache=False, **_options(protocol))
    except (ValueError, ImportError, TypeError) as error:
        raise InputError(f"Cannot use {protocol}:// addresses: {error}. Use a path or an s3:// URL.") from None
    if protocol == "s3":
        fs.retries = 1
    return fs


def _options(protocol: str) -> dict[str, Any]:
    if protocol == "s3":
        from raytrain.storage.uploads import IdleTimeoutSession, small_buffer_socket

        client = {
            "connect_timeout": _CONNECT_SECONDS,
            "read_timeout": IDLE_TIMEOUT_SECONDS,
            # botocore's second try saves a long upload from one failed part. The rest is left to `retries`.
            "retries": {"total_max_attempts": 2},
            "http_session_cls": IdleTimeoutSession,
            "connector_args": {"socket_factory": small_buffer_socket},
        }
        return {"config_kwargs": client}
    if protocol in ("http", "https"):
        from aiohttp import ClientTimeout

        # aiohttp's default would cut any download after five minutes.
        timeout = ClientTimeout(sock_connect=IDLE_TIMEOUT_SECONDS, sock_read=IDLE_TIMEOUT_SECONDS)
        return {"client_kwargs": {"trust_env": True, "timeout": timeout}}
    return {}


@contextmanager
def storage_errors(action: str, url: str) -> Iterator[None]:
    """Turns any failure in the block into a StorageError that says "Cannot `action` `url`", why, and what to do.

    FileNotFoundError passes through, but only if the store answered that this one file is absent.
    """
    try:
        yield
    except RaytrainError:
        raise
    except Exception as error:  # botocore's and aiohttp's errors share no base class with OSError.
        if s3_code(error) == "NoSuchBucket":
            raise StorageError(f"Cannot {action} {url}: no such bucket. Create it, or correct the name.") from error
        cause = error.__cause__
        # The HTTP file system calls an unreachable host a missing file.
        unreachable = url.startswith("http") and cause is not None and getattr(cause, "status", None) != 404
        if isinstance(error, FileNotFoundError) and not unreachable:
            raise
        shown = cause if unreachable else error
        reason = (getattr(shown, "strerror", None) or str(shown) or type(shown).__name__).rstrip(".")
        kind = OutageError if "://" in url and _is_retryable(error) else StorageError
        raise kind(f"Cannot {action} {url}: {reason}. {_advice(error, url)}") from error


def s3_code(error: BaseException) -> str | None:
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _is_retryable(error: BaseException) -> bool:
    for failure in filter(None, (error, error.__cause__)):
        response = getattr(failure, "response", None)
        metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        status = metadata.get("HTTPStatusCode") or getattr(failure, "status", None)
        if status:
            return status in _RETRYABLE_STATUSES or s3_code(error) in _RETRYABLE_CODES
        if _NETWORK_ERRORS.intersection(kind.__name__ for kind in type(failure).__mro__):
            return True
    return False


def _advice(error: Exception, url: str) -> str:
    if s3_code(error) in _FULL_CODES or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space, then run the same command again."
    if url.startswith("s3"):
        denied = isinstance(error, PermissionError) or "Credentials" in type(error).__name__
        return _KEYS_ADVICE if denied else "Check the address, the network and AWS_ENDPOINT_URL."
    if "://" in url:
        return "Check the address and the network, or download the file and name its path."
    return "Check the path and its permissions."
