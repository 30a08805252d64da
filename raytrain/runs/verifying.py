"""Checks every checkpoint of a run against its manifest, for `raytrain verify`."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from raytrain.runs.checkpoints import MANIFEST, CheckpointName, Checkpoints
from raytrain.runs.folder import RunFolder
from raytrain.runs.frozen import FROZEN_FILE, FrozenRecord
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedFileError

_PIECE_BYTES = 1 << 26


class Finding(BaseModel):
    """What the check of one checkpoint found."""

    folder: str
    step: int
    state: Literal["sound", "damaged", "missing", "unfinished"]
    """An unfinished save is under way or was cut short. It does no harm, and the next save removes it."""
    problem: str | None = None


def verify_run(run: RunFolder) -> dict[str, Any]:
    findings = []
    check_frozen = functools.cache(functools.partial(_frozen_problem, run.location))
    for name in run.checkpoints.folders():
        if finding := _verify_checkpoint(run.checkpoints, name, check_frozen):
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


def _frozen_problem(run: Location, content: bytes) -> str | None:
    """Reads the frozen weights that a checkpoint names, piece by piece, and says what is wrong with them."""
    record = FrozenRecord.model_validate_json(content)
    file = record.location(run)
    if (size := (file.info() or {}).get("size")) is None:
        return f"frozen/{file.name} is missing."
    digest = hashlib.sha256()
    for start in range(0, size, _PIECE_BYTES):
        digest.update(file.read_range(start, min(size, start + _PIECE_BYTES)))
    return None if digest.hexdigest() == record.stored.sha256 else f"frozen/{file.name} does not match its checksum."


def _verify_checkpoint(
    checkpoints: Checkpoints, name: CheckpointName, check_frozen: Callable[[bytes], str | None]
) -> Finding | None:
    """Reads all its files. Returns None for a checkpoint that a live run has pruned in the meantime."""
    folder = checkpoints.location(name)
    try:
        manifest = checkpoints.load(name, lambda _: False).manifest
        for file in manifest.files | manifest.shared:
            content = checkpoints.load(name, file.__eq__).files[file]  # One at a time, to bound memory.
            if file == FROZEN_FILE and (problem := check_frozen(content)):
                return Finding(folder=str(name), step=name.step, state="damaged", problem=problem)
    except DamagedFileError as error:
        # A live run may have committed it since its manifest was looked for, or pruned it since that was read.
        if error.location != folder and (folder / MANIFEST).read() is not None:
            problem = f"{error.location.name} {error.problem}"
            return Finding(folder=str(name), step=name.step, state="damaged", problem=problem)
        return Finding(folder=str(name), step=name.step, state="unfinished") if folder.names() else None
    return Finding(folder=str(name), step=name.step, state="sound")
