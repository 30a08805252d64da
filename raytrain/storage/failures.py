"""Reads why a request failed from the errors of botocore, aiohttp, Azure's client and gcsfs, which share no class."""

import errno
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raytrain.storage.stores import S3, Store

_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRYABLE_CODES = (
    "RequestTimeout",
    "IncompleteBody",
    "NoSuchUpload",
    "ConditionalRequestConflict",
    "OperationAborted",
)
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")
_NO_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
_FULL_CODES = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")
# By name, so that no client library is imported for a local path.
_NETWORK_ERRORS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
    "ServiceRequestError",
    "ServiceResponseError",
    "TimeoutError",
    "TransportError",
}
_CREDENTIALS_MODULES = ("aiobotocore.credentials", "botocore.credentials", "azure.identity", "gcsfs.credentials")
_S3_PERMISSIONS = {
    "read": "s3:GetObject and s3:ListBucket. Without the second, S3 refuses even to say that a file is absent",
    "list": "s3:ListBucket",
    "write": "s3:PutObject, and a copy s3:GetObject",
    "delete": "s3:ListBucket and s3:DeleteObject",
    "move": "s3:ListBucket, s3:GetObject and s3:PutObject",
    "abort the unfinished uploads in": "s3:ListBucketMultipartUploads and s3:AbortMultipartUpload",
}
_S3_PERMISSIONS["download"] = _S3_PERMISSIONS["read"]


@dataclass(frozen=True)
class Failure:
    """The facts of a failed request, from its error and from those that caused it."""

    error: BaseException

    @property
    def status(self) -> int | None:
        """The reply's HTTP status, if there was a reply."""
        for error in self._causes():
            if status := _s3_reply(error, "ResponseMetadata").get("HTTPStatusCode"):
                return int(status)
            for name in ("status", "status_code", "code"):  # aiohttp's, Azure's and gcsfs's.
                if isinstance(status := getattr(error, name, None), int) and status:
                    return status
            if isinstance(status := getattr(getattr(error, "response", None), "status_code", None), int):  # The hub's.
                return status
        return None

    @property
    def code(self) -> str | None:
        """The store's own name for the error."""
        codes = (
            _s3_reply(error, "Error").get("Code") or getattr(error, "error_code", None) for error in self._causes()
        )
        return next(filter(None, codes), None)

    @property
    def is_passing(self) -> bool:
        """Whether the store is unreachable or busy, so that the same request may succeed later."""
        if self.code in _RETRYABLE_CODES or self.status in _RETRYABLE_STATUSES:
            return True
        return self._is_a(*_NETWORK_ERRORS) and self.status in (None, 200, 206)  # A good reply can break off.

    @property
    def lacks_bucket(self) -> bool:
        return self.code in _NO_BUCKET_CODES

    @property
    def has_expired(self) -> bool:
        return self.code in _EXPIRED_CODES

    @property
    def lacks_credentials(self) -> bool:
        """Whether the client had none to send. Fetching them can raise anything, so the traceback tells."""
        frames = (frame for error in self._causes() for frame, _ in traceback.walk_tb(error.__traceback__))
        was_fetching = any(frame.f_globals.get("__name__", "").startswith(_CREDENTIALS_MODULES) for frame in frames)
        return was_fetching or self._is_a("NoCredentialsError") or self.status == 401

    @property
    def reason(self) -> str:
        """The library's own words, on one line."""
        text = getattr(self.error, "strerror", None) or str(self.error) or type(self.error).__name__
        # Azure appends its whole reply, and the hub some paragraphs of advice.
        return " ".join(re.split(r"\nRequestId:|\(Request ID:|\n\n", text)[0].split()).rstrip(".")

    def advice(self, action: str, url: str, store: Store | None) -> str:
        if self.code in _FULL_CODES or getattr(self.error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return "Free some space, then run the same command again."
        if store:
            return self._advice_for(store, action)
        if url.startswith("hf://"):
            return "Check the name and the network. A private or gated dataset needs HF_TOKEN, on every node."
        if "://" in url:
            return "Check the address and the network, or download the file and name its path."
        return "Check the path and its permissions."

    def _advice_for(self, store: Store, action: str) -> str:
        check_credentials = f"Check {store.credentials} on this machine"
        if self.has_expired:
            return (
                "The temporary credentials have expired. Renew them, or give the machine a role, whose own are renewed."
            )
        if self.lacks_credentials:
            return f"There are no credentials to send. {check_credentials}."
        if store is S3 and self.code == "AccessDenied" and action in _S3_PERMISSIONS:
            return f"A policy forbids it. This needs {_S3_PERMISSIONS[action]}. docs/storage.md has a policy to copy."
        # gcsfs keeps nothing of a 403 but this word.
        if self.status == 403 or isinstance(self.error, PermissionError) or self.reason.startswith("Forbidden"):
            return f"{check_credentials}, and what they may access."
        if self.status in (429, 503):
            return "The store is throttling or down. Run the same command again later."
        return f"Check the address, the network and {store.endpoint}."

    def _causes(self) -> Iterator[BaseException]:
        error: BaseException | None = self.error
        while error:
            yield error
            error = error.__cause__

    def _is_a(self, *names: str) -> bool:
        return any(kind.__name__ in names for error in self._causes() for kind in type(error).__mro__)


def _s3_reply(error: BaseException, part: str) -> dict[str, Any]:
    response = getattr(error, "response", None)
    return dict(response.get(part, {})) if isinstance(response, dict) else {}
