"""Makes fsspec file systems, and turns their many failures into StorageError."""

import functools
import importlib
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from raytrain.errors import InputError, OutageError, RaytrainError, StorageError
from raytrain.storage.failures import Failure
from raytrain.storage.retries import UnprovenError
from raytrain.storage.stores import Store, store_of

IDLE_TIMEOUT_SECONDS = 30.0
"""A request that moves no byte for this long has failed. One that moves may take any time."""
# Cached listings would hide what other processes write.
_UNCACHED = {"skip_instance_cache": True, "use_listings_cache": False}

_proven: set[Hashable] = set()
"""The clients whose credentials a store has accepted."""


def filesystem(protocol: str) -> Any:
    """Returns a cached file system."""
    return _filesystem(protocol, _client_key(store_of(protocol)))


def trust_credentials(url: str) -> None:
    """Takes this machine's credentials for that store as proven, since another process here has used them."""
    _proven.add(_client_key(_store_at(url)))


def _store_at(url: str) -> Store | None:
    return store_of(url.partition("://")[0])


def _client_key(store: Store | None) -> Hashable:
    """A client does not survive a fork or notice new credentials, so it is made anew when this changes."""
    variables = [(name, os.environ[name]) for name in os.environ if name.startswith(store.variables)] if store else []
    return store, os.getpid(), *variables


@functools.lru_cache(maxsize=16)
def _filesystem(protocol: str, _key: Hashable) -> Any:
    import fsspec

    if store := store_of(protocol):
        return _store_filesystem(store, protocol)
    if protocol == "hf":
        from raytrain.storage.hub import FileSystem

        return FileSystem(IDLE_TIMEOUT_SECONDS, **_UNCACHED)
    try:
        return fsspec.filesystem(protocol, **_UNCACHED, **_options(protocol))
    except (ValueError, ImportError, TypeError) as error:
        raise InputError(f"Cannot use {protocol}:// addresses: {error}. Use a path, s3://, az:// or gs://.") from None


def _store_filesystem(store: Store, protocol: str) -> Any:
    try:
        module = importlib.import_module(f"raytrain.storage.{store.module}")
    except ImportError:
        raise InputError(
            f"{protocol}:// addresses need another package, on every node. Run: pip install '{store.requirement}'"
        ) from None
    return module.FileSystem(IDLE_TIMEOUT_SECONDS, **_UNCACHED)


def _options(protocol: str) -> dict[str, Any]:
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
    store = _store_at(url)
    try:
        yield
    except RaytrainError:
        raise
    except Exception as error:  # The clients' errors share no base class with OSError.
        failure = Failure(error)
        if store and failure.lacks_bucket:
            raise StorageError(
                f"Cannot {action} {url}: no such {store.bucket}. Create it, or correct the name."
            ) from error
        kind = OutageError if "://" in url and failure.is_passing else StorageError
        if store and (failure.lacks_credentials or failure.has_expired):
            kind = _credentials_error(store, failure)
            _filesystem.cache_clear()  # A new client looks for credentials again.
        elif url.startswith("http") and error.__cause__ and failure.status != 404:
            failure = Failure(error.__cause__)  # The HTTP file system calls an unreachable host a missing file.
        elif isinstance(error, FileNotFoundError) and kind is StorageError:
            raise
        raise kind(f"Cannot {action} {url}: {failure.reason}. {failure.advice(action, url, store)}") from error
    if store:
        _proven.add(_client_key(store))


def _credentials_error(store: Store, failure: Failure) -> type[StorageError]:
    """Credentials that have worked may come back, unless they were given in variables, which nothing renews."""
    if failure.has_expired and os.environ.get("AWS_ACCESS_KEY_ID"):
        return StorageError
    return OutageError if _client_key(store) in _proven else UnprovenError
