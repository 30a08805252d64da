"""S3, through s3fs."""

import contextlib
import logging
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from s3fs import S3FileSystem  # type: ignore[import-untyped]

from raytrain.storage.failures import Failure
from raytrain.storage.uploads import IdleTimeoutSession, small_buffer_socket

_CONNECT_SECONDS = 5

# It would print a traceback for each refresh of credentials that fails.
logging.getLogger("aiobotocore").addHandler(logging.NullHandler())


class FileSystem(S3FileSystem):  # type: ignore[misc]
    """s3fs, with few tries of its own, and with errors that keep their cause."""

    retries = 1

    def __init__(self, idle_seconds: float, **options: Any) -> None:
        client = {
            "connect_timeout": _CONNECT_SECONDS,
            "read_timeout": idle_seconds,
            # botocore's second try saves a long upload from one failed part. The rest is left to `retries.py`.
            "retries": {"total_max_attempts": 2},
            "http_session_cls": IdleTimeoutSession,
            "connector_args": {"socket_factory": small_buffer_socket},
        }
        super().__init__(**{**options, "config_kwargs": client})

    def abort_uploads(self, folder: str, before: datetime) -> None:
        """Aborts the multipart uploads below the folder that began before that time, by the store's clock."""
        bucket, key, _ = self.split_path(folder)
        for upload in self._uploads(bucket, f"{key}/" if key else ""):
            if upload["Initiated"] < before:
                with contextlib.suppress(FileNotFoundError):
                    self.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def _uploads(self, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
        # MinIO takes a `Prefix` for one whole key. So the listing starts at the prefix, and ends once it is past it.
        start = {"KeyMarker": prefix}
        while start["KeyMarker"].startswith(prefix):
            page = self.call_s3("list_multipart_uploads", Bucket=bucket, **start)
            yield from (upload for upload in page.get("Uploads", []) if upload["Key"].startswith(prefix))
            if not page["IsTruncated"]:
                return
            start = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    async def _call_s3(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super()._call_s3(method, *args, **kwargs)
        except OSError as error:
            failure = Failure(error)
            if isinstance(error, FileNotFoundError) and failure.lacks_credentials:
                raise OSError(str(error)) from error  # s3fs would take a missing token file for a missing object.
            if method == "head_object" and failure.code in ("400", "403"):
                # The reply to HEAD has no body to say why it was refused. The one to GET has.
                reply = await super()._call_s3("get_object", *args, **kwargs, Range="bytes=0-0")
                reply["Body"].close()
                return await super()._call_s3(method, *args, **kwargs)
            raise

    async def _abort_mpu(self, *upload: str) -> None:
        """s3fs calls this when an upload has failed. An error here would hide that one, which may be worth a retry."""
        with contextlib.suppress(Exception):
            await super()._abort_mpu(*upload)
