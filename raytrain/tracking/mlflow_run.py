"""Keeps the one MLflow run that mirrors a run folder, across all of its attempts."""

import contextlib
import fcntl
import getpass
import logging
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.collector import collector_paused
from raytrain.config.settings import TrackingSettings, flatten, show
from raytrain.redaction import is_same_setting, redact, redact_settings
from raytrain.runs.folder import RunFolder, RunRecord
from raytrain.runs.journal import Entry, JournalReader
from raytrain.runs.status import read_status
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.mlflow_failures import DeletedError

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

_ID_TAG = "raytrain.run_id"
_UNTAGGED = ("run", "metrics", "state", "step", "epoch", "waiting")
_BATCH_METRICS = 1000
_BATCH_TAGS = 100
_MAX_VALUE_LENGTH = 5000
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED", "lost": "FAILED"}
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


class MlflowRun:
    """Finds or creates a run folder's MLflow run, and sends it what the server lacks of the journal."""

    def __init__(self, address: TrackingAddress, folder: RunFolder, settings: TrackingSettings) -> None:
        self._client = connect(address)
        self._folder = folder
        self._settings = settings
        self._journal = JournalReader(folder)
        record = folder.record()
        assert record is not None
        run = self._find(record) or self._client.create_run(
            self._experiment_id(address),
            start_time=int(record.created * 1000),
            tags={_ID_TAG: record.id, "mlflow.user": _user(), "mlflow.source.name": "raytrain", **_git_tags()},
            run_name=settings.name or folder.location.name,
        )
        self.id = run.info.run_id
        self.view = address.how_to_view(run.info.experiment_id, self.id)
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._first_settings = _flat_settings(record.config)
        self._tags: dict[str, str] = dict(run.data.tags)
        self._pending_samples: list[str] = []
        self._uploaded: set[str] | None = None
        self._attempt_tags: dict[str, str] = {}
        self._cluster_metrics: dict[str, float] = {}
        self._logged_params = set(run.data.params)
        self._fingerprint = record.fingerprint

    def begin(self) -> None:
        """Sends the settings, and marks the run as running until `end` is called."""
        self._log_params()
        self._set_tags({"raytrain.data_fingerprint": self._fingerprint})
        with self._naming_deletion():
            self._client.update_run(self.id, "RUNNING", self._settings.name)

    def log_metrics(self) -> int:
        """Reads the journal's new entries, sends their metrics, and returns how many it sent."""
        sent = 0
        metrics = self._new_metrics()
        while batch := list(islice(metrics, _BATCH_METRICS)):
            self._log_batch(metrics=batch)
            sent += len(batch)
        return sent

    def log_samples(self) -> int:
        """Uploads the samples that `log_metrics` has come across, and returns how many the server lacked."""
        sent = 0
        while self._pending_samples:
            if self._upload(self._pending_samples[0]):
                sent += 1
            del self._pending_samples[0]
        return sent

    def update_tags(self) -> None:
        """Tags the run with its status, and with the settings that have changed, as MLflow never changes a param."""
        status = read_status(self._folder)
        url = self._folder.location.url
        newest = self._folder.attempts.newest()
        current = _flat_settings(newest[1].config) if newest else {}
        tags = dict(redact_settings(self._settings.tags, "tracking.tags"))
        for key, value in current.items():
            if not is_same_setting(key, self._first_settings.get(key), value) or _key(f"changed.{key}") in self._tags:
                tags[f"changed.{key}"] = show(value)
        facts = {name: value for name, value in status if name not in _UNTAGGED and value is not None}
        for name, value in {"run_dir": url, "checkpoints": f"{url}/checkpoints", **facts}.items():
            tags[f"raytrain.{name}"] = str(value)
        if status.error is None and "raytrain.error" in self._tags:
            self._client.delete_tag(self.id, "raytrain.error")
            del self._tags["raytrain.error"]
        self._set_tags(tags | self._attempt_tags)

    def end(self, state: str) -> None:
        with self._naming_deletion():
            self._client.set_terminated(self.id, _STATUSES.get(state, "FAILED"))

    def _log_batch(self, **entries: Any) -> None:
        with self._naming_deletion():
            self._client.log_batch(self.id, **entries, synchronous=True)

    @contextlib.contextmanager
    def _naming_deletion(self) -> Iterator[None]:
        """MLflow refuses a deleted run with the code that it gives any bad value."""
        try:
            yield
        except Exception as error:
            if getattr(error, "error_code", None) == "INVALID_PARAMETER_VALUE":
                info = self._client.get_run(self.id).info
                _require_active(self._client.get_experiment(info.experiment_id))
                if info.lifecycle_stage == "deleted":
                    raise DeletedError("its run was deleted there, so a new one takes its place.") from None
            raise

    def _new_metrics(self) -> Iterator["Metric"]:
        """Yields only steps above the server's last for each metric, so that a step that ran twice appears once."""
        from mlflow.entities import Metric

        for entry in self._journal.new_entries():
            self._track_attempt(entry)
            if entry.file:
                self._pending_samples.append(entry.file)
            values = {**entry.metrics, **(entry.usage or {})}
            if "train/lr" in entry.metrics:
                values |= {"train/epoch": entry.epoch or 0.0, **self._cluster_metrics}
            for name, value in values.items():
                key = _key(name)
                if entry.step > self._last_steps.get(key, -1):
                    self._last_steps[key] = entry.step
                    yield Metric(key, value, int(entry.time * 1000), entry.step)

    def _track_attempt(self, entry: Entry) -> None:
        """Records restarts and resizes, which show as two curves and as a tag that says why each attempt began."""
        if entry.kind in ("restart", "started"):
            key = f"raytrain.attempt.{entry.attempt:04d}"
            summary = (entry.text or "").partition(": ")[0]  # A stored journal has no field for it.
            self._attempt_tags[key] = f"{self._attempt_tags.get(key, '')} {summary}".strip()
        if entry.workers:
            self._cluster_metrics = {"cluster/workers": entry.workers, "cluster/attempt": entry.attempt}

    def _upload(self, file: str) -> bool:
        """Uploads one sample unless the server has it, and returns whether it did."""
        if self._uploaded is None:
            self._uploaded = {artifact.path for artifact in self._client.list_artifacts(self.id, "samples")}
        if file in self._uploaded or not re.fullmatch(r"samples/[^/]+", file):
            return False
        content = (self._folder.location / file).read()
        if content is not None:
            with tempfile.TemporaryDirectory() as scratch:
                copy = Path(scratch, Path(file).name)
                copy.write_bytes(content)
                self._client.log_artifact(self.id, str(copy), "samples")
        self._uploaded.add(file)
        return content is not None

    def _find(self, record: RunRecord) -> Any:
        """Looks for the MLflow run in every experiment that the run folder's settings have ever named."""
        attempts = filter(None, (attempt.record() for attempt in self._folder.attempts.all()))
        configs = [record.config, *(attempt.config for attempt in attempts)]
        names = {self._settings.experiment, *(config["tracking"]["experiment"] for config in configs)}
        ids = [found.experiment_id for found in map(self._client.get_experiment_by_name, sorted(names)) if found]
        query = f"tags.`{_ID_TAG}` = '{re.sub('[^0-9a-f]', '', record.id)}'"
        return next(iter(self._client.search_runs(ids, query, max_results=1)), None) if ids else None

    def _experiment_id(self, address: TrackingAddress) -> str:
        """Finds or creates the experiment."""
        name = self._settings.experiment
        if found := self._client.get_experiment_by_name(name):
            _require_active(found)
            return str(found.experiment_id)
        # Left to MLflow, artifacts would go to ./mlruns of whichever folder the first run started in.
        artifacts = (address.database.parent / "mlartifacts").as_uri() if address.database else None
        try:
            return self._client.create_experiment(
                name, artifacts, {"mlflow.experimentKind": "custom_model_development"}
            )
        except Exception:
            if found := self._client.get_experiment_by_name(name):  # Another run was quicker.
                return str(found.experiment_id)
            raise

    def _log_params(self) -> None:
        from mlflow.entities import Param

        values = {_key(key): _value(show(value)) for key, value in self._first_settings.items()}
        if params := [Param(key, value) for key, value in values.items() if key not in self._logged_params]:
            self._log_batch(params=params)

    def _set_tags(self, tags: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        tags = {_key(key): _value(value) for key, value in tags.items()}
        changed = [RunTag(key, value) for key, value in tags.items() if self._tags.get(key) != value]
        for start in range(0, len(changed), _BATCH_TAGS):
            self._log_batch(tags=changed[start : start + _BATCH_TAGS])
        self._tags.update(tags)


def _require_active(experiment: Any) -> None:
    """A deleted experiment keeps its name, so none can be created in its place."""
    if experiment.lifecycle_stage == "deleted":
        raise DeletedError(
            f"its experiment {experiment.name} is deleted. Name another in tracking.experiment, or run `mlflow "
            f"experiments restore --experiment-id {experiment.experiment_id}` with that address in MLFLOW_TRACKING_URI."
        )


def _flat_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Flattens stored settings to dotted keys. They are redacted again, as an earlier release masked less."""
    return flatten(redact_settings({name: section for name, section in config.items() if name != "tracking"}))


def _value(text: str) -> str:
    return redact(text)[:_MAX_VALUE_LENGTH]


def _key(name: str) -> str:
    """Turns a name into one that MLflow accepts. One that it refused would lose the whole batch."""
    parts = re.sub(r"[^/\w.\- ]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else f"_{part[1:]}" for part in parts)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"


def _git_tags() -> dict[str, str]:
    """Returns MLflow's tags for the current folder's commit, or none outside a repository."""
    commit = _git("rev-parse", "--verify", "--quiet", "HEAD")
    if not commit:
        return {}
    dirty = "true" if _git("status", "--porcelain", "--untracked-files=no") else "false"
    return {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": dirty}


def _git(*arguments: str) -> str:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
