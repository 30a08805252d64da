"""Keeps the one MLflow run that mirrors a run folder, across all of its attempts."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.config.settings import TrackingSettings, flatten, show
from raytrain.redaction import is_same_setting, redact_settings
from raytrain.runs.evaluations import EvaluationReader
from raytrain.runs.folder import RunFolder, RunRecord
from raytrain.runs.journal import Entry, JournalReader
from raytrain.runs.status import read_status
from raytrain.runs.sweeps import SweepFolder
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.mlflow_client import (
    STATUSES,
    as_key,
    as_value,
    connect,
    experiment_id,
    require_active,
    tagged_run,
    user,
)
from raytrain.tracking.mlflow_failures import DeletedError
from raytrain.tracking.mlflow_sweep import parent_id

if TYPE_CHECKING:
    from mlflow.entities import Metric

_ID_TAG = "raytrain.run_id"
_UNTAGGED = ("run", "metrics", "state", "step", "epoch", "waiting", "seconds_left")
_BATCH_METRICS = 1000
_BATCH_TAGS = 100


class MlflowRun:
    """Finds or creates a run folder's MLflow run, and sends it what the server lacks of the journal."""

    def __init__(self, address: TrackingAddress, folder: RunFolder, settings: TrackingSettings) -> None:
        self._client = connect(address)
        self._folder = folder
        self._settings = settings
        self._journal = JournalReader(folder)
        self._evaluations = EvaluationReader(folder)
        record = folder.record()
        assert record is not None
        run = self._find(record) or self._create(address, record)
        self.id = run.info.run_id
        self.view = address.how_to_view(run.info.experiment_id, self.id)
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._first_settings = _flat_settings(record.config)
        self._tags: dict[str, str] = dict(run.data.tags)
        self._pending_samples: list[str] = []
        self._uploaded: set[str] | None = None
        self._journal_tags: dict[str, str] = {}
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
            if not is_same_setting(key, self._first_settings.get(key), value) or as_key(f"changed.{key}") in self._tags:
                tags[f"changed.{key}"] = show(value)
        facts = {name: value for name, value in status if name not in _UNTAGGED and value is not None}
        for name, value in {"run_dir": url, "checkpoints": f"{url}/checkpoints", **facts}.items():
            tags[f"raytrain.{name}"] = str(value)
        if status.error is None and "raytrain.error" in self._tags:
            self._client.delete_tag(self.id, "raytrain.error")
            del self._tags["raytrain.error"]
        self._set_tags(tags | self._journal_tags)

    def end(self, state: str, ended: float | None = None) -> None:
        with self._naming_deletion():
            self._client.set_terminated(self.id, STATUSES.get(state, "FAILED"), int(ended * 1000) if ended else None)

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
                require_active(self._client.get_experiment(info.experiment_id))
                if info.lifecycle_stage == "deleted":
                    raise DeletedError("its run was deleted there, so a new one takes its place.") from None
            raise

    def _new_metrics(self) -> Iterator["Metric"]:
        """Yields only steps above the server's last for each metric, so that a step that ran twice appears once."""
        from mlflow.entities import Metric

        for entry in chain(self._journal.new_entries(), self._evaluations.new_entries()):
            self._track_attempt(entry)
            for name, value in flatten(entry.settings or {}).items():
                self._journal_tags[f"{entry.text}.{name}"] = show(value)
            if entry.file:
                self._pending_samples.append(entry.file)
            values = {**entry.metrics, **(entry.usage or {})}
            if "train/lr" in entry.metrics:
                values |= {"train/epoch": entry.epoch or 0.0, **self._cluster_metrics}
            for name, value in values.items():
                key = as_key(name)
                if entry.step > self._last_steps.get(key, -1):
                    self._last_steps[key] = entry.step
                    yield Metric(key, value, int(entry.time * 1000), entry.step)

    def _track_attempt(self, entry: Entry) -> None:
        """Records restarts and resizes, which show as two curves and as a tag that says why each attempt began."""
        if entry.kind in ("restart", "started"):
            key = f"raytrain.attempt.{entry.attempt:04d}"
            summary = (entry.text or "").partition(": ")[0]  # A stored journal has no field for it.
            self._journal_tags[key] = f"{self._journal_tags.get(key, '')} {summary}".strip()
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
        return tagged_run(self._client, ids, _ID_TAG, record.id)

    def _create(self, address: TrackingAddress, record: RunRecord) -> Any:
        experiment = experiment_id(self._client, address, self._settings.experiment)
        tags = {_ID_TAG: record.id, "mlflow.user": user(), "mlflow.source.name": "raytrain", **_git_tags()}
        if (sweep := SweepFolder.holding(self._folder)) and (sweep_record := sweep.record()):
            tags["mlflow.parentRunId"] = parent_id(self._client, experiment, sweep, sweep_record)
        name = self._settings.name or self._folder.location.name
        return self._client.create_run(experiment, int(record.created * 1000), tags, name)

    def _log_params(self) -> None:
        from mlflow.entities import Param

        values = {as_key(key): as_value(show(value)) for key, value in self._first_settings.items()}
        if params := [Param(key, value) for key, value in values.items() if key not in self._logged_params]:
            self._log_batch(params=params)

    def _set_tags(self, tags: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        tags = {as_key(key): as_value(value) for key, value in tags.items()}
        changed = [RunTag(key, value) for key, value in tags.items() if self._tags.get(key) != value]
        for start in range(0, len(changed), _BATCH_TAGS):
            self._log_batch(tags=changed[start : start + _BATCH_TAGS])
        self._tags.update(tags)


def _flat_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Flattens stored settings to dotted keys. They are redacted again, as an earlier release masked less."""
    return flatten(redact_settings({name: section for name, section in config.items() if name != "tracking"}))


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
