"""Joins the Ray cluster that this command runs on, or starts a private one."""

import atexit
import contextlib
import ctypes
import logging
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from raytrain.errors import InputError
from raytrain.launch.interrupts import handlers_restored
from raytrain.launch.on_ray.nodes import accepts_connections
from raytrain.launch.on_ray.private import PrivateRay, private_ray
from raytrain.launch.on_ray.timeouts import RAY_CALLS, RayTimeoutError
from raytrain.runs.logs import RunLog

# Read by Ray Train's controller. Its defaults take seconds to notice a dead worker.
_CONTROLLER_VARIABLES = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",  # For resources that the driver has just seen free.
    "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": "inf",  # The driver watches for hangs, and for drain notices.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # A worker's lines would reach the driver twice.
}
_DRIVER_VARIABLES = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
_LOCAL_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen on the loopback address only.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
}


class Connection:
    """Connects to the caller's own Ray session, a cluster or a private instance. `cleanup` undoes all of it."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self.borrowed = _is_connected()
        """Whether the caller has called `ray.init`, so that Ray's job outlasts this command."""
        self._address = cluster_address()
        self._cleanup = cleanup
        # A job's own runtime environment is in os.environ by now, and Ray refuses a second value for any of its keys.
        self._variables = {name: value for name, value in _CONTROLLER_VARIABLES.items() if name not in os.environ}
        cleanup.enter_context(_default_variables({**self._variables, **_DRIVER_VARIABLES}))
        self.private: PrivateRay | None = None
        """It must be started before `connect`."""
        if self._address is None:
            cleanup.enter_context(_default_variables(_LOCAL_VARIABLES))
            self.private = cleanup.enter_context(private_ray())

    @property
    def activity(self) -> str:
        """What to tell the user while `connect` runs."""
        if self.borrowed:
            return "Joining the Ray session that is open..."
        return "Starting a local Ray instance..." if self.private else f"Joining the Ray cluster at {self._address}..."

    def connect(self) -> None:
        import ray

        # Ray's handlers keep the stream that they found at its import, and the caller has redirected it since.
        for handler in logging.getLogger("ray").handlers:
            if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
                self._cleanup.callback(handler.setStream, handler.stream)
                handler.setStream(sys.stderr)
        if self.borrowed:
            return
        self._cleanup.callback(_disconnect)
        with _own_sigterm_handler():
            if self.private:
                ray.init(self.private.address())
            else:
                _join(str(self._address), self._variables)


def quietly() -> contextlib.AbstractContextManager[None]:
    """Keeps Ray's messages off the terminal during a block that has no run to keep them in."""
    return RunLog().capturing(lambda line: ("ray", line), echo=False)


@contextlib.contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """`ray.init` begins by installing a handler that exits with status 15. The command's own gets that signal too."""
    try:
        with handlers_restored():
            yield
    except SystemExit as ending:
        if ending.code == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)
        raise


def _disconnect() -> None:
    import ray

    try:
        RAY_CALLS.with_timeout(ray.shutdown)()
    except RayTimeoutError:
        atexit.unregister(ray.shutdown)
        # Ray's threads run on, and C++'s destructors would crash under them. glibc can skip those and keep the status.
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.on_exit(libc["_exit"], None)


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def cluster_address() -> str | None:
    """Returns the address of the cluster that this command would join, or None if it would start its own."""
    if _is_connected():
        return "auto"
    address = os.environ.get("RAY_ADDRESS") or _running_cluster()
    return None if address == "local" else address


def joined_address() -> str:
    """Returns the address at which another process can join the cluster that this one is connected to."""
    import ray

    return str(ray.get_runtime_context().gcs_address)


def _join(address: str, variables: dict[str, str]) -> None:
    import ray

    advice = "Correct RAY_ADDRESS, or unset it to train on this machine."
    if address.startswith("ray://"):
        raise InputError("Ray Train does not run through Ray Client (ray://). Run this command with `ray job submit`.")
    if address != "auto" and "://" not in address and not _is_listening(address):
        raise InputError(f"No Ray cluster answers at {address}. {advice}")
    try:
        ray.init(address, runtime_env={"env_vars": variables})
    except Exception as error:  # A refused token, a wrong version and a wrong address each raise another class.
        raise InputError(f"Cannot join the Ray cluster at {address}: {error} {advice}") from None


def _running_cluster() -> str | None:
    """Returns the address of the cluster that `ray start` left on this machine. Its address file outlives it."""
    root = os.environ.get("RAY_TMPDIR")
    if not root and sys.platform == "linux":
        root = os.environ.get("TMPDIR")
    with contextlib.suppress(OSError):
        address = Path(root or "/tmp", "ray", "ray_current_cluster").read_text().strip()
        return address if _is_listening(address) else None
    return None


def _is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    return accepts_connections(host.strip("[]"), port, timeout=5)


@contextlib.contextmanager
def _default_variables(variables: dict[str, str]) -> Iterator[None]:
    """Sets those of the environment variables that are unset, for the block."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
