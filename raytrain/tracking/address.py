"""Where MLflow is, and how to look at it. This does not import MLflow."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from raytrain.config.environment import supplied
from raytrain.config.settings import Config
from raytrain.redaction import redact

_SQLITE = "sqlite:///"
_KNOWN = re.compile(r"(https?|postgresql|mysql|mssql)(\+\w+)?://.+|databricks(://.*)?|arn:.+")


@dataclass(frozen=True)
class TrackingAddress:
    uri: str

    @classmethod
    def of(cls, config: Config) -> "TrackingAddress | None":
        uri = supplied(config.tracking.uri, "MLflow", "tracking.uri")
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
        if uri.lower() == "none":
            return None
        if uri.startswith(_SQLITE):
            return cls(_SQLITE + os.path.abspath(os.path.expanduser(uri.removeprefix(_SQLITE))))
        if not _KNOWN.fullmatch(uri):
            given = repr(uri) if config.tracking.uri else f"{uri!r}, from MLFLOW_TRACKING_URI"
            raise config.mistake("tracking.uri", f"cannot be {given}. Use http://HOST:PORT, sqlite:///FILE or none.")
        return cls(uri.rstrip("/"))

    def __str__(self) -> str:
        return redact(self.uri)

    @property
    def database(self) -> Path | None:
        return Path(self.uri.removeprefix(_SQLITE)) if self.uri.startswith(_SQLITE) else None

    def how_to_view(self, experiment_id: str, run_id: str) -> str:
        if self.uri.startswith("http"):
            # Without the last part, a new browser shows the run among MLflow's tools for chat models.
            return f"{self}/#/experiments/{experiment_id}/runs/{run_id}?workflowType=machine_learning"
        beside = Path(sys.executable).with_name("mlflow")
        program = str(beside) if beside.exists() and not shutil.which("mlflow") else "mlflow"
        return shlex.join([program, "ui", "--backend-store-uri", str(self)])
