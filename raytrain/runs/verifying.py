"""Checks every checkpoint of a run against its manifest, for `raytrain verify`."""

import functools
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from raytrain.runs.checkpoints import MANIFEST, MODEL_FILE, CheckpointName, Checkpoints, StoredFile
from raytrain.runs.folder import RunFolder
from raytrain.runs.frozen import FROZEN_FILE, FrozenRecord
from raytrain.runs.pieces import PieceReader, TensorIndex
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedFileError


class Finding(BaseModel):
    """What the check of one checkpoint found."""

    folder: str
    step: int
    state: Literal["sound", "damaged", "missing", "unfinished"]
    """An unfinished save is under way or was cut short. It does no harm, and the next save removes it."""
    problem: str | None = None
    weights_sha256: str | None = None


def verify_run(run: RunFolder) -> dict[str, Any]:
    findings = []
    check_frozen = functools.cache(functools.partial(_frozen_problem, run.location))
    for name in run.checkpoints.folders():
        if finding := _verify_checkpoint(run.checkpoints, name, check_frozen):
            findings.append(finding)
    missing = _missing(run.checkpoints)
    findings = [finding for finding in findings if finding.folder not in missing]
    findings += missing.values()
    resume_step = next((finding.step for finding in findings if finding.state == "sound"), None)
    has_damage = any(finding.state in ("damaged", "missing") for finding in findings)
    return {
        "run": str(run),
        "sound": not has_damage and (resume_step is not None or not run.checkpoints.ever_saved()),
        "resume_step": resume_step,
        "checkpoints": [finding.model_dump() for finding in findings],
    }


def _missing(checkpoints: Checkpoints) -> dict[str, Finding]:
    """Looks for the older checkpoints that the newest one names."""
    newest = checkpoints.newest()
    if newest is None:
        return {}
    needed = dict.fromkeys(newest.anchors, "A rollback may need it.") | {newest.best or "": "It was the best."}
    missing = {}
    for folder, problem in needed.items():
        name = CheckpointName.parse(folder)
        if name and (checkpoints.location(name) / MANIFEST).read() is None:
            missing[folder] = Finding(folder=folder, step=name.step, state="missing", problem=problem)
    # A live run may have saved again meanwhile, and pruned what it no longer needs.
    return missing if not missing or checkpoints.newest() == newest else _missing(checkpoints)


def _frozen_problem(run: Location, content: bytes) -> str | None:
    """Reads the frozen weights that a checkpoint names, piece by piece, and says what is wrong with them."""
    record = FrozenRecord.model_validate_json(content)
    file = record.location(run)
    found = StoredFile.at(file)
    if found == record.stored:
        return None
    return f"frozen/{file.name} {'does not match its checksum' if found else 'is missing'}."


def _verify_checkpoint(
    checkpoints: Checkpoints, name: CheckpointName, check_frozen: Callable[[bytes], str | None]
) -> Finding | None:
    """Reads all its files. Returns None for a checkpoint that a live run has pruned in the meantime."""
    folder = checkpoints.location(name)
    try:
        checkpoint = checkpoints.check(name)
        if FROZEN_FILE in checkpoint.files and (problem := check_frozen(checkpoint.files[FROZEN_FILE])):
            return Finding(folder=str(name), step=name.step, state="damaged", problem=problem)
        weights_sha256 = checkpoint.manifest.weights_sha256
        if not weights_sha256 and (index := TensorIndex.unpack(checkpoint.files[MODEL_FILE])):
            weights_sha256 = PieceReader(index).weights_sha256()
    except DamagedFileError as error:
        # A live run may have committed it since its manifest was looked for, or pruned it since that was read.
        if error.location != folder and (folder / MANIFEST).read() is not None:
            problem = f"{error.location.name} {error.problem}"
            return Finding(folder=str(name), step=name.step, state="damaged", problem=problem)
        return Finding(folder=str(name), step=name.step, state="unfinished") if folder.names() else None
    return Finding(folder=str(name), step=name.step, state="sound", weights_sha256=weights_sha256)
