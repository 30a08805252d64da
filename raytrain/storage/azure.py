"""Azure Blob Storage, through adlfs."""

import asyncio
import contextlib
import logging
from typing import Any

import pyarrow as pa
from adlfs import AzureBlobFileSystem  # type: ignore[import-untyped]
from fsspec.asyn import sync_wrapper

from raytrain.errors import InputError

_COPY_POLL_SECONDS = 0.5

# It would print a page for each token that it cannot get.
logging.getLogger("azure").addHandler(logging.NullHandler())


class FileSystem(AzureBlobFileSystem):  # type: ignore[misc]
    """adlfs, made to behave as s3fs does."""

    def __init__(self, idle_seconds: float, **options: Any) -> None:
        super().__init__(**{"read_timeout": idle_seconds, **options})
        # Azure's client would pause for 84 s in all before `retries.py` hears of a fault, and adlfs has no option for
        # that. One more try, after a second, saves a long upload from one failed block.
        policy = self.service_client._config.retry_policy
        policy.total_retries = 1
        policy.initial_backoff = 0
        policy.increment_base = 1
        policy.random_jitter_range = 0

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        """adlfs would cut a name at its #, and pass over an account in the address for the one in the variables."""
        path = path.split("://", 1)[-1].lstrip("/")
        if {"@", "."} & set(path.partition("/")[0]):
            raise InputError(
                f"Cannot use an Azure address that names its account, as {path} does. "
                "Write az://CONTAINER/PATH, and set AZURE_STORAGE_ACCOUNT_NAME."
            )
        return path

    async def _pipe_file(self, path: str, value: bytes | bytearray, **options: Any) -> Any:
        # Azure's client takes no bytearray, and `bytes` would copy a whole checkpoint.
        return await super()._pipe_file(path, pa.BufferReader(value), length=len(value), **options)

    async def _find(self, path: str, detail: bool = False, **options: Any) -> Any:
        """For a lone file adlfs gives no details, and nothing at all if its first request fails."""
        found = await super()._find(path, detail=True, **options)
        if isinstance(found, list) or not found:
            found = {}
            with contextlib.suppress(FileNotFoundError):
                details = await self._info(path)
                found = {details["name"]: details} if details["type"] == "file" else {}
        return found if detail else list(found)

    async def _cp_file(self, source: str, target: str, **options: Any) -> None:
        """adlfs only starts the copy, which fails if its source is then deleted."""
        await super()._cp_file(source, target, **options)
        container, name, _ = self.split_path(target)
        async with self.service_client.get_blob_client(container, name) as blob:
            while (copy := (await blob.get_blob_properties()).copy).status == "pending":
                await asyncio.sleep(_COPY_POLL_SECONDS)
        if copy.status != "success":
            raise OSError(f"the copy ended as {copy.status}: {copy.status_description}")

    # adlfs binds these to its own methods, not to a subclass's.
    pipe_file = sync_wrapper(_pipe_file)
    cp_file = sync_wrapper(_cp_file)
