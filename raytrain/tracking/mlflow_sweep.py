"""Keeps the MLflow run that is the parent of a sweep's trials."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from raytrain.config.settings import TrackingSettings, show
from raytrain.errors import RaytrainError
from raytrain.redaction import redact_settings
from raytrain.runs.sweeps import PLOT_FILE, SweepFolder, SweepRecord
from raytrain.tracking.address import TrackingAddress
from raytrain.tracking.mlflow_client import STATUSES, as_key, as_value, connect, experiment_id, tagged_run, user
from raytrain.tracking.mlflow_failures import explain

if TYPE_CHECKING:
    from mlflow import MlflowClient

_ID_TAG = "raytrain.sweep_id"


def parent_id(
    client: "MlflowClient", experiment: str, folder: SweepFolder, record: SweepRecord, name: str | None = None
) -> str:
    """Finds or creates the sweep's run in that experiment."""
    run = tagged_run(client, [experiment], _ID_TAG, record.id) or client.create_run(
        experiment,
        start_time=int(record.created * 1000),
        tags={_ID_TAG: record.id, "mlflow.user": user(), "mlflow.source.name": "raytrain"},
        run_name=name or folder.location.name,
    )
    return str(run.info.run_id)


def sync_sweep(address: TrackingAddress, folder: SweepFolder, settings: TrackingSettings) -> str:
    """Sends what the sweep varies, its state, its best trial and its plot. Returns how to view them."""
    record = folder.record()
    assert record is not None
    picture = (folder.location / PLOT_FILE).read() if record.state != "running" else None
    try:
        client = connect(address)
        experiment = experiment_id(client, address, settings.experiment)
        run_id = parent_id(client, experiment, folder, record, settings.name)
        _send_facts(client, run_id, folder, record, settings)
        if record.state == "running":
            client.update_run(run_id, "RUNNING")
        else:
            client.set_terminated(run_id, STATUSES[record.state])
        if picture:
            with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
                Path(scratch, PLOT_FILE).write_bytes(picture)
                client.log_artifact(run_id, str(Path(scratch, PLOT_FILE)))
    except Exception as error:  # Whatever MLflow, its database or its artifact store raises.
        raise RaytrainError(f"Cannot log to MLflow at {address}: {explain(error)}") from None
    return address.how_to_view(experiment, run_id)


def _send_facts(
    client: "MlflowClient", run_id: str, folder: SweepFolder, record: SweepRecord, settings: TrackingSettings
) -> None:
    from mlflow.entities import Metric, Param, RunTag

    tags = {**redact_settings(settings.tags, "tracking.tags"), "raytrain.run_dir": folder.location.url}
    metrics = []
    if record.state == "finished" and (best := record.best):
        score = best.results[-1].score
        tags["best.trial"] = best.name
        tags |= {f"best.{key}": show(value) for key, value in best.settings.items()}
        metrics.append(
            Metric(as_key(f"best/{score.metric}"), score.value, int(record.created * 1000), len(record.trials))
        )
    logged = client.get_run(run_id).data.params
    params = {as_key(key): as_value(show(value)) for key, value in record.plan.items()}
    client.log_batch(
        run_id,
        metrics,
        [Param(key, value) for key, value in params.items() if key not in logged],
        [RunTag(as_key(key), as_value(value)) for key, value in tags.items()],
        synchronous=True,
    )
