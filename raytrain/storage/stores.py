"""The object stores that can hold a run, and what to tell their users."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Store:
    """One kind of object store. Its module is imported only when an address names it."""

    protocols: tuple[str, ...]
    module: str
    """The module of this package whose `FileSystem` class reaches the store."""
    library: str
    oldest_release: str
    variables: tuple[str, ...]
    """How the names of the variables begin that its client reads."""
    credentials: str
    """What supplies them."""
    endpoint: str
    """The variable that chooses the server."""
    bucket: str = "bucket"

    @property
    def requirement(self) -> str:
        return f"{self.library}>={self.oldest_release}"


S3 = Store(
    protocols=("s3", "s3a"),
    module="s3",
    library="s3fs",
    oldest_release="2026.9",
    variables=("AWS_",),
    credentials="AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role,",
    endpoint="AWS_ENDPOINT_URL",
)
AZURE = Store(
    protocols=("az", "abfs", "abfss"),
    module="azure",
    library="adlfs",
    oldest_release="2026.8",
    variables=("AZURE_",),
    credentials="AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_KEY or the identity,",
    endpoint="AZURE_STORAGE_ACCOUNT_NAME",
    bucket="container",
)
GCS = Store(
    protocols=("gs", "gcs"),
    module="gcs",
    library="gcsfs",
    oldest_release="2026.12",
    variables=("GOOGLE_", "STORAGE_EMULATOR_HOST"),
    credentials="GOOGLE_APPLICATION_CREDENTIALS, or the service account,",
    endpoint="STORAGE_EMULATOR_HOST",
)
STORES = (S3, AZURE, GCS)


def store_of(protocol: str) -> Store | None:
    return next((store for store in STORES if protocol in store.protocols), None)
