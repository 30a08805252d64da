"""Opens MLflow's client, and fits names and values to what it accepts."""

import contextlib
import fcntl
import getpass
import logging
import os
import re
from typing import TYPE_CHECKING, Any

from raytrain.collector import collector_paused
from raytrain.redaction import redact
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.mlflow_failures import DeletedError

if TYPE_CHECKING:
    from mlflow import MlflowClient

STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED", "lost": "FAILED"}
_MAX_VALUE_LENGTH = 5000
# With MLflow's own defaults, one call to a dead server blocks for four minutes. One retry, which is made at once, is
# needed all the same: the server closes a connection that has been idle for 5 s, perhaps as a request leaves on it.
_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def quiet_mlflow() -> Any:
    """Imports MLflow, with short timeouts and without its logging or telemetry."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    with collector_paused():
        import mlflow

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return mlflow


def connect(address: TrackingAddress) -> "MlflowClient":
    """Opens a client, which for a new SQLite file also creates its tables."""
    quiet_mlflow()
    from mlflow import MlflowClient

    if address.database is None:
        return MlflowClient(address.uri, address.uri)
    address.database.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(address.database.parent, os.O_RDONLY)
    try:
        # Runs that start together must not both create the tables. Some network disks cannot lock a folder.
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)
        return MlflowClient(address.uri, address.uri)
    finally:
        os.close(folder)


def experiment_id(client: "MlflowClient", address: TrackingAddress, name: str) -> str:
    """Finds or creates the experiment."""
    if found := client.get_experiment_by_name(name):
        require_active(found)
        return str(found.experiment_id)
    # Left to MLflow, artifacts would go to ./mlruns of whichever folder the first run started in.
    artifacts = (address.database.parent / "mlartifacts").as_uri() if address.database else None
    try:
        return client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
    except Exception:
        if found := client.get_experiment_by_name(name):  # Another run was quicker.
            return str(found.experiment_id)
        raise


def tagged_run(client: "MlflowClient", experiments: list[str], tag: str, identifier: str) -> Any:
    """Returns the first run that has this identifier in that tag, or None."""
    query = f"tags.`{tag}` = '{re.sub('[^0-9a-f]', '', identifier)}'"
    return next(iter(client.search_runs(experiments, query, max_results=1)), None) if experiments else None


def require_active(experiment: Any) -> None:
    """A deleted experiment keeps its name, so none can be created in its place."""
    if experiment.lifecycle_stage == "deleted":
        raise DeletedError(
            f"its experiment {experiment.name} is deleted. Name another in tracking.experiment, or run `mlflow "
            f"experiments restore --experiment-id {experiment.experiment_id}` with that address in MLFLOW_TRACKING_URI."
        )


def as_value(text: str) -> str:
    return redact(text)[:_MAX_VALUE_LENGTH]


def as_key(name: str) -> str:
    """Turns a name into one that MLflow accepts. One that it refused would lose the whole batch."""
    parts = re.sub(r"[^/\w.\- ]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else f"_{part[1:]}" for part in parts)


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"
