"""Finds the address of the MLflow server or database, without importing MLflow."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from raytrain.config.environment import resolve_env
from raytrain.config.settings import Config
from raytrain.redaction import redact

_SQLITE = "sqlite:///"
_SERVER_URI = re.compile(r"(https?|postgresql|mysql|mssql)(\+\w+)?://.+|databricks(://.*)?|arn:.+")


@dataclass(frozen=True)
class TrackingAddress:
    """An MLflow tracking URI. As text it shows no credentials."""

    uri: str

    @classmethod
    def of(cls, config: Config) -> "TrackingAddress | None":
        """Takes `tracking.uri`, or MLFLOW_TRACKING_URI, or ./mlflow.db. Returns None if tracking is off."""
        uri = resolve_env(config.tracking.uri, "MLflow", "tracking.uri")
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
        if uri.lower() == "none":
            return None
        if uri.startswith(_SQLITE):
            return cls(_SQLITE + os.path.abspath(os.path.expanduser(uri.removeprefix(_SQLITE))))
        if not _SERVER_URI.fullmatch(uri):
            given = repr(uri) if config.tracking.uri else f"{uri!r}, from MLFLOW_TRACKING_URI"
            raise config.mistake("tracking.uri", f"cannot be {given}. Use http://HOST:PORT, sqlite:///FILE or none.")
        return cls(uri.rstrip("/"))

    def __str__(self) -> str:
        return redact(self.uri)

    @property
    def database(self) -> Path | None:
        """The SQLite file, if the address is one."""
        return Path(self.uri.removeprefix(_SQLITE)) if self.uri.startswith(_SQLITE) else None

    def how_to_view(self, experiment_id: str, run_id: str) -> str:
        """Returns a link to the run, or for a database the command that starts MLflow's UI on it."""
        if self.uri.startswith("http"):
            # Without the last part, a new browser shows the run among MLflow's tools for chat models.
            return f"{self}/#/experiments/{experiment_id}/runs/{run_id}?workflowType=machine_learning"
        sibling = Path(sys.executable).with_name("mlflow")
        program = str(sibling) if sibling.exists() and not shutil.which("mlflow") else "mlflow"
        return shlex.join([program, "ui", "--backend-store-uri", str(self)])
