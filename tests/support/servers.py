"""Real servers for the tests. Each runs in a process group of its own, which is ended afterwards."""

import base64
import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from tests.support.site import warm_python

BIN = Path(sys.executable).parent


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not here")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(pause)
    return result


def process_tree(pid):
    """The process and its descendants, with those that the warm Python runs for them."""
    try:
        parent = psutil.Process(pid)
        tree = [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []
    forks = filter(None, [warm_python.fork_of(process.pid) for process in tree])
    return tree + [process for fork in forks for process in process_tree(fork)]


def kill_tree(pid, number=signal.SIGKILL):
    """Sends the signal to each process of the tree. After SIGKILL, it returns once they are dead."""
    tree = process_tree(pid)
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    if number == signal.SIGKILL:
        wait_for(lambda: not any(map(is_alive, tree)), "the killed processes to end", pause=0.01)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def warm_python_server():
    """Yields its folder. Requests wait at the socket while it imports."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(f"{folder}/socket")
        listener.listen(64)
        command = [sys.executable, "-u", warm_python.__file__, folder, str(listener.fileno())]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "start_new_session": True}
        with subprocess.Popen(command, pass_fds=[listener.fileno()], **options) as server:
            listener.close()
            try:
                yield folder
            finally:
                kill_tree(server.pid)


@contextlib.contextmanager
def running(command, log, variables=None):
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=Path(log).parent,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
        process.wait()


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


class Server:
    """It can be killed, and started again on the same port with the same data."""

    def __init__(self, command, folder, variables, health):
        self._launch = (command, Path(folder, "log"), variables)
        self._health = health
        self._running = contextlib.ExitStack()

    def start(self):
        process = self._running.enter_context(running(*self._launch))
        wait_for(lambda: self.is_ready() or process.poll() is not None, self._health)
        assert process.poll() is None, self._launch[1].read_text()
        return self

    def is_ready(self):
        return answers(self._health)

    def kill(self):
        self._running.close()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Minio(Server):
    def __init__(self, folder):
        require(shutil.which("minio"), "MinIO")
        address = f"127.0.0.1:{free_port()}"
        user = secrets.token_hex(8)
        password = secrets.token_hex(16)
        self.url = f"http://{address}"
        self.variables = {"AWS_ENDPOINT_URL": self.url, "AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password}
        own = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        command = ["minio", "server", folder / "data", "--address", address, "--quiet", "--certs-dir", folder / "certs"]
        super().__init__(command, folder, own, f"{self.url}/minio/health/cluster")


class Azurite(Server):
    """Microsoft's emulator of Azure Blob Storage."""

    def __init__(self, folder):
        require(shutil.which("azurite-blob"), "Azurite")
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.key = base64.b64encode(secrets.token_bytes(32)).decode()
        command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port, "--silent", "--disableTelemetry"]
        command += ["--inMemoryPersistence", "--skipApiVersionCheck"]
        super().__init__(command, folder, {"AZURITE_ACCOUNTS": f"tests:{self.key}"}, self.url)

    def is_ready(self):
        """It has no page that answers without a key."""
        return "successfully listens" in self._launch[1].read_text()

    def connection_string(self, url):
        return f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={self.key};BlobEndpoint={url}/tests"


class Mlflow(Server):
    def __init__(self, folder):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [BIN / "mlflow", "server", "--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--workers", "1"]
        command += ["--artifacts-destination", folder / "artifacts", "--host", "127.0.0.1", "--port", port]
        super().__init__(command, folder, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, f"{self.url}/health")
