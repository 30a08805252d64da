"""Describes a sweep's outcome: its trials from best to worst, and the command that trains the best one alone."""

import json
import os
import shlex
from typing import Any

from raytrain.config.parsing import Origins, parse_overrides
from raytrain.config.settings import show
from raytrain.config.space import Sweep, leaves
from raytrain.launch.remote.job_bundle import CONFIG_FILE
from raytrain.redaction import redact
from raytrain.runs.driver_heartbeat import starting_drivers
from raytrain.runs.folder import RunFolder
from raytrain.runs.sweeps import PLOT_FILE, SweepFolder, SweepRecord, Trial


def sweep_report(folder: SweepFolder, record: SweepRecord, sweep: Sweep | None = None) -> dict[str, Any]:
    best = record.best if record.state == "finished" else None
    scores = [result.score for trial in record.trials for result in trial.results]
    is_lost = record.state == "running" and not starting_drivers(RunFolder(folder.location))
    return {
        "run": str(folder),
        "state": "lost" if is_lost else record.state,
        "metric": scores[0].metric if scores else None,
        "best": str(folder.run_of(best)) if best else None,
        "command": _command(folder, record, best, sweep) if best else None,
        "plot": str(folder.location / PLOT_FILE) if scores and record.state != "running" else None,
        "steps": sum(trial.results[-1].step for trial in record.trials if trial.results),
        "trials": [_described(folder, trial) for trial in record.ranking()],
    }


def _described(folder: SweepFolder, trial: Trial) -> dict[str, Any]:
    last = trial.results[-1] if trial.results else None
    return {
        "run": str(folder.run_of(trial)),
        "state": trial.state,
        "step": last.step if last else 0,
        "value": last.score.value if last else None,
        "settings": trial.settings,
        "error": trial.error,
    }


def _command(folder: SweepFolder, record: SweepRecord, best: Trial, sweep: Sweep | None) -> str:
    """Names the config's file where the reader has it, and else the trial, whose folder holds its settings and code."""
    target = f"run.dir={folder}-best"
    file = sweep.origins.file if sweep else None
    if not sweep or not file or os.path.basename(file) == CONFIG_FILE or sweep.config.lifted_sources:
        trust = ["--trust"] if record.code.files else []
        return shlex.join(["raytrain", "train", str(folder.run_of(best)), target, *trust])
    overrides = {".".join(key): value for key, value in leaves(sweep.overrides_for(best.settings))}
    overrides.pop("run.dir", None)
    config = sweep.config_for(best.settings)
    depends_on_machine = config.cluster.workers == "auto" or config.train.micro_batch_size == "auto"
    if depends_on_machine and not config.train.slice_size and (newest := folder.run_of(best).attempts.newest()):
        overrides["train.micro_batch_size"] = newest[1].slice_size
    words = [f"{key}={_typed(value)}" for key, value in overrides.items()]
    name = os.path.relpath(file) if os.path.isabs(file) else file
    return redact(shlex.join(["raytrain", "train", name, *words, target]))


def _typed(value: Any) -> str:
    """Writes a value so that the command line reads it back as it is."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    is_plain = not str(value).startswith(("[", "{", '"', "'"))
    if is_plain and parse_overrides([f"key={show(value)}"], Origins())["key"] == value:
        return show(value)
    return json.dumps(value)
