"""Reads every checkpoint of a run against its manifest."""

from typing import Any, Literal

from pydantic import BaseModel

from raytrain.runs.checkpoints import MANIFEST, CheckpointName, Checkpoints
from raytrain.runs.folder import RunFolder
from raytrain.storage.records import DamagedError


class Finding(BaseModel):
    folder: str
    step: int
    state: Literal["sound", "damaged", "missing", "unfinished"]
    """An unfinished save is under way or was cut short. It does no harm, and the next save removes it."""
    problem: str | None = None


def verify_run(run: RunFolder) -> dict[str, Any]:
    findings = [finding for name in run.checkpoints.folders() if (finding := _examine(run.checkpoints, name))]
    newest = run.checkpoints.newest()
    best = CheckpointName.parse(newest.best or "") if newest else None
    if best and (run.checkpoints.location(best) / MANIFEST).read() is None:
        findings = [each for each in findings if each.folder != str(best)]
        findings.append(Finding(folder=str(best), step=best.step, state="missing", problem="It was the best."))
    resume_step = next((each.step for each in findings if each.state == "sound"), None)
    harmed = any(each.state in ("damaged", "missing") for each in findings)
    return {
        "run": str(run),
        "sound": not harmed and (resume_step is not None or not run.checkpoints.ever_saved()),
        "resume_step": resume_step,
        "checkpoints": [each.model_dump() for each in findings],
    }


def _examine(checkpoints: Checkpoints, name: CheckpointName) -> Finding | None:
    """None for one that a live run pruned in the meantime."""
    folder = checkpoints.location(name)
    try:
        for file in checkpoints.load(name, lambda _: False).manifest.files:
            checkpoints.load(name, file.__eq__)  # One at a time, to bound memory.
    except DamagedError as error:
        if (folder / MANIFEST).read() is not None:
            problem = str(error).removeprefix(f"{folder}/").removesuffix(" Restore it from a copy.")
            return Finding(folder=str(name), step=name.step, state="damaged", problem=problem)
        return Finding(folder=str(name), step=name.step, state="unfinished") if folder.names() else None
    return Finding(folder=str(name), step=name.step, state="sound")
