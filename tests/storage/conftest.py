import pytest

from raytrain.storage import retries
from tests.support.proxy import Proxy


@pytest.fixture
def s3(bucket, minio, monkeypatch):
    """A proxy in front of the store, whose `rule` injects faults. The pauses between retries are kept short."""
    with Proxy(minio["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setattr(retries, "_MAX_DELAY_SECONDS", 0.2)
        proxy.run = f"{bucket}/run"
        yield proxy
