"""Checks every checkpoint of a run against its manifest, for `raytrain verify`."""

from typing import Any, Literal

from pydantic import BaseModel

from raytrain.runs.checkpoints import MANIFEST, CheckpointName, Checkpoints
from raytrain.runs.folder import RunFolder
from raytrain.storage.records import DamagedFileError


class Finding(BaseModel):
    """What the check of one checkpoint found."""

    folder: str
    step: int
    state: Literal["sound", "damaged", "missing", "unfinished"]
    """An unfinished save is under way or was cut short. It does no harm, and the next save removes it."""
    problem: str | None = None


def verify_run(run: RunFolder) -> dict[str, Any]:
    findings = []
    for name in run.checkpoints.folders():
        if finding := _verify_checkpoint(run.checkpoints, name):
            findings.append(finding)
    best = run.checkpoints.best()
    if best and (run.checkpoints.location(best) / MANIFEST).read() is None:
        findings = [finding for finding in findings if finding.folder != str(best)]
        findings.append(Finding(folder=str(best), step=best.step, state="missing", problem="It was the best."))
    resume_step = next((finding.step for finding in findings if finding.state == "sound"), None)
    has_damage = any(finding.state in ("damaged", "missing") for finding in findings)
    return {
        "run": str(run),
        "sound": not has_damage and (resume_step is not None or not run.checkpoints.ever_saved()),
        "resume_step": resume_step,
        "checkpoints": [finding.model_dump() for finding in findings],
    }


def _verify_checkpoint(checkpoints: Checkpoints, name: CheckpointName) -> Finding | None:
    """Reads all its files. Returns None for a checkpoint that a live run has pruned in the meantime."""
    folder = checkpoints.location(name)
    try:
        for file in checkpoints.load(name, lambda _: False).manifest.files:
            checkpoints.load(name, file.__eq__)  # One at a time, to bound memory.
    except DamagedFileError as error:
        # A live run may have committed it since its manifest was looked for, or pruned it since that was read.
        if error.location != folder and (folder / MANIFEST).read() is not None:
            problem = f"{error.location.name} {error.problem}"
            return Finding(folder=str(name), step=name.step, state="damaged", problem=problem)
        return Finding(folder=str(name), step=name.step, state="unfinished") if folder.names() else None
    return Finding(folder=str(name), step=name.step, state="sound")
