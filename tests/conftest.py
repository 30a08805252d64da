import compileall
import contextlib
import importlib.util
import os
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers
from tests.support.site import warm_python

LONGEST_FILES = {"test_chaos.py", "test_private_ray.py", "test_registry.py", "test_examples.py", "test_docs.py"}
LONGEST_FILES |= {"test_features.py", "test_checkpoints.py", "test_replay.py", "test_slurm.py", "test_hosts.py"}

# `make test-vision` runs these in an environment of their own.
collect_ignore = [] if importlib.util.find_spec("timm") else ["vision"]

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_configure(config):
    """Sets the variables that every test's processes get. Those of pytest-xdist inherit them."""
    if hasattr(config, "workerinput"):
        return
    root = config.rootpath
    site = Path(warm_python.__file__).parent
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "MLFLOW_", "RAY_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        RAY_USAGE_STATS_ENABLED="0",
        OMP_NUM_THREADS="1",
        PYTHONPATH=os.pathsep.join(filter(None, [str(root), str(site), os.environ.get("PYTHONPATH")])),
    )
    for folder in (root / "raytrain", root / "tests" / "support"):  # PYTHONDONTWRITEBYTECODE may be set.
        compileall.compile_dir(folder, quiet=2)
    if hasattr(os, "pidfd_open") and warm_python.VARIABLE not in os.environ:
        servers_running = contextlib.ExitStack()
        config.add_cleanup(servers_running.close)
        os.environ[warm_python.VARIABLE] = servers_running.enter_context(servers.warm_python_server())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Gives tests that share a server to one process of pytest-xdist, and starts the longest files first."""
    for item in items:
        shares_mlflow = "mlflow_server" in item.fixturenames and not item.get_closest_marker("clusters")
        item.add_marker(pytest.mark.xdist_group("mlflow" if shares_mlflow else item.path.stem))
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(autouse=True)
def workspace(tmp_path, tmp_path_factory, monkeypatch):
    """Each test runs in an empty folder of its own, and never finds the developer's Ray cluster or cache."""
    private = tmp_path_factory.mktemp("private")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAYTRAIN_CACHE_DIR", str(private / "cache"))
    monkeypatch.setenv("RAY_TMPDIR", str(private))
    return tmp_path


@pytest.fixture
def cold_start(monkeypatch):
    """The test's processes start as a user's do: with all their imports, and as children of what starts them."""
    monkeypatch.setenv(warm_python.VARIABLE, "")


@pytest.fixture
def corpus(workspace):
    from tests.support.runs import write_corpus  # Here, so that the process that only hands out tests needs no torch.

    write_corpus(workspace)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server.variables


@pytest.fixture
def bucket(minio, monkeypatch):
    import s3fs

    for name, value in minio.items():
        monkeypatch.setenv(name, value)
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3fs.S3FileSystem(skip_instance_cache=True).mkdir(name)
    return f"s3://{name}"


@pytest.fixture(params=["disk", "s3"])
def anywhere(request, workspace):
    """The address of an empty folder."""
    return str(workspace / "store") if request.param == "disk" else request.getfixturevalue("bucket") + "/store"


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with servers.Mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server.url


@pytest.fixture
def images(workspace):
    from tests.support.images import write_images

    write_images()


@pytest.fixture
def sequences(workspace):
    """Files of chats, preferences and texts, and a tokenizer in `tiny`."""
    from tests.support.finetuning import write_files, write_tokenizer

    write_files()
    write_tokenizer()
