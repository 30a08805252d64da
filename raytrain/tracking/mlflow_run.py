"""One run folder's MLflow run, across all of its attempts."""

import contextlib
import fcntl
import getpass
import logging
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.collector import collector_paused
from raytrain.config.settings import TrackingSettings, flatten, show
from raytrain.redaction import is_same_setting, redact, redact_settings
from raytrain.runs.folder import RunFolder, RunRecord
from raytrain.runs.journal import Entry
from raytrain.runs.status import read_status
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.provenance import git_tags

if TYPE_CHECKING:
    from mlflow import MlflowClient

_ID_TAG = "raytrain.run_id"
_BATCH_METRICS, _BATCH_TAGS = 1000, 100
_VALUE_CHARACTERS = 5000
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED", "lost": "FAILED"}
# With MLflow's own defaults, one call to a dead server blocks for four minutes.
_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def quiet_mlflow() -> Any:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    with collector_paused():
        import mlflow

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return mlflow


def connect(address: TrackingAddress) -> "MlflowClient":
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
    def __init__(self, client: "MlflowClient", address: TrackingAddress, run: RunFolder, settings: TrackingSettings):
        record = run.record()
        assert record is not None
        self._client, self._folder, self._settings = client, run, settings
        found = self._find(record) or client.create_run(
            self._experiment(address),
            start_time=int(record.created * 1000),
            tags={_ID_TAG: record.id, "mlflow.user": _user(), "mlflow.source.name": "raytrain", **git_tags()},
            run_name=settings.name or run.location.name,
        )
        self.id, self.experiment_id = found.info.run_id, found.info.experiment_id
        self._highest = {metric.key: metric.step for metric in found.data.to_proto().metrics}
        self._first = _settings(record.config)
        self._tags: dict[str, str] = dict(found.data.tags)
        self._uploaded: set[str] | None = None
        self.metrics_sent = 0
        self._starts: dict[str, str] = {}
        self._cluster: dict[str, float] = {}
        parameters = {_key(key): _value(show(value)) for key, value in self._first.items()}
        self._log(params={key: value for key, value in parameters.items() if key not in found.data.params})
        self._tag({"raytrain.data_fingerprint": record.fingerprint})
        client.update_run(self.id, "RUNNING", settings.name)

    def send_metrics(self, entries: Iterable[Entry]) -> None:
        """Only steps above the server's highest for a metric are sent, so a step that ran twice appears once."""
        from mlflow.entities import Metric

        fresh = []
        for entry in entries:
            self._note_start(entry)
            own = {"train/epoch": entry.epoch or 0.0, **self._cluster} if "train/lr" in entry.metrics else {}
            for name, value in {**entry.metrics, **(entry.usage or {}), **own}.items():
                if entry.step > self._highest.get(key := _key(name), -1):
                    self._highest[key] = entry.step
                    fresh.append(Metric(key, value, int(entry.time * 1000), entry.step))
        for start in range(0, len(fresh), _BATCH_METRICS):
            self._client.log_batch(self.id, metrics=fresh[start : start + _BATCH_METRICS], synchronous=True)
        self.metrics_sent += len(fresh)

    def send_sample(self, file: str) -> bool:
        """Returns whether the server lacked it."""
        if self._uploaded is None:
            self._uploaded = {artifact.path for artifact in self._client.list_artifacts(self.id, "samples")}
        if file in self._uploaded or not re.fullmatch(r"samples/[^/]+", file):
            return False
        if (content := (self._folder.location / file).read()) is not None:
            with tempfile.TemporaryDirectory() as scratch:
                (copy := Path(scratch, Path(file).name)).write_bytes(content)
                self._client.log_artifact(self.id, str(copy), "samples")
        self._uploaded.add(file)
        return content is not None

    def describe(self) -> None:
        """Tags the run with where its checkpoints are, and with what has changed. MLflow never changes a parameter."""
        status, url = read_status(self._folder), self._folder.location.url
        newest = self._folder.attempts.newest()
        current = _settings(newest[1].config) if newest else {}
        changed = {
            f"changed.{key}": show(value)
            for key, value in current.items()
            if not is_same_setting(key, self._first.get(key), value) or _key(f"changed.{key}") in self._tags
        }
        facts = {"run_dir": url, "checkpoints": f"{url}/checkpoints", **status.model_dump(exclude={"run", "metrics"})}
        del facts["state"], facts["step"], facts["epoch"], facts["waiting"]
        own = {f"raytrain.{name}": str(value) for name, value in facts.items() if value is not None}
        if status.error is None and "raytrain.error" in self._tags:
            self._client.delete_tag(self.id, "raytrain.error")
            del self._tags["raytrain.error"]
        self._tag({**redact_settings(self._settings.tags, "tracking.tags"), **changed, **own, **self._starts})

    def end(self, state: str) -> None:
        self._client.set_terminated(self.id, _STATUSES.get(state, "FAILED"))

    def _note_start(self, entry: Entry) -> None:
        """Restarts and resizes show as two curves, and as a tag for each attempt that says why it began."""
        if entry.kind in ("restart", "started"):
            key = f"raytrain.attempt.{entry.attempt:04d}"
            self._starts[key] = f"{self._starts.get(key, '')} {(entry.text or '').partition(': ')[0]}".strip()
        if entry.workers:
            self._cluster = {"cluster/workers": entry.workers, "cluster/attempt": entry.attempt}

    def _find(self, record: RunRecord) -> Any:
        attempts = filter(None, (attempt.record() for attempt in self._folder.attempts.all()))
        configs = [record.config, *(attempt.config for attempt in attempts)]
        names = {self._settings.experiment, *(config["tracking"]["experiment"] for config in configs)}
        ids = [found.experiment_id for found in map(self._client.get_experiment_by_name, sorted(names)) if found]
        query = f"tags.`{_ID_TAG}` = '{re.sub('[^0-9a-f]', '', record.id)}'"
        return next(iter(self._client.search_runs(ids, query, max_results=1)), None) if ids else None

    def _experiment(self, address: TrackingAddress) -> str:
        name = self._settings.experiment
        if found := self._client.get_experiment_by_name(name):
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

    def _tag(self, tags: dict[str, str]) -> None:
        cleaned = {_key(key): _value(value) for key, value in tags.items()}
        fresh = [(key, value) for key, value in cleaned.items() if self._tags.get(key) != value]
        for start in range(0, len(fresh), _BATCH_TAGS):
            self._log(tags=dict(fresh[start : start + _BATCH_TAGS]))
        self._tags.update(cleaned)

    def _log(self, params: dict[str, str] | None = None, tags: dict[str, str] | None = None) -> None:
        from mlflow.entities import Param, RunTag

        if params or tags:
            self._client.log_batch(
                self.id,
                params=[Param(*item) for item in (params or {}).items()],
                tags=[RunTag(*item) for item in (tags or {}).items()],
                synchronous=True,
            )


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Masked again, since an earlier release stored more in the clear."""
    return flatten(redact_settings({name: section for name, section in config.items() if name != "tracking"}))


def _value(text: str) -> str:
    return redact(text)[:_VALUE_CHARACTERS]


def _key(name: str) -> str:
    """A name that MLflow accepts. One that it refuses would lose the whole batch."""
    parts = re.sub(r"[^/\w.\- ]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else f"_{part[1:]}" for part in parts)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"
