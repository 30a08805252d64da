"""Opens a sweep's record, and refuses a command under which earlier results would not compare with new ones."""

import time
import uuid
from collections.abc import Callable
from typing import Any

from raytrain.config.checking import check_stored
from raytrain.config.data import SPLITS, STORAGE_KEYS
from raytrain.config.settings import differences, show
from raytrain.config.space import Sweep
from raytrain.errors import InputError
from raytrain.periodic import ticks
from raytrain.redaction import redact_settings
from raytrain.runs.code import CodeRecord, require_storable
from raytrain.runs.driver_heartbeat import request_stop, starting_drivers, withdraw_stop
from raytrain.runs.folder import SWEEP_FILE, RunFolder
from raytrain.runs.sweeps import SweepFolder, SweepRecord
from raytrain.sweeps.sampling import learns
from raytrain.user_code.code import Code

NEW_SWEEP = "Use a new run.dir, or pass --fresh to set the old sweep aside."
# These change no score. The data may have other names, and is compared by its fingerprint.
_FREE = (
    "cluster.",
    "checkpoint.",
    "log.",
    "tracking.",
    "run.dir",
    "train.max_seconds",
    "train.profile",
    *(f"data.{key}" for key in (*STORAGE_KEYS, *SPLITS)),
)


def take_over(folder: SweepFolder, note: Callable[[str], None]) -> None:
    """Stops any other command that runs this sweep. One that died on another machine is waited for, up to a minute."""
    run = RunFolder(folder.location)
    asked: set[str] = set()
    for _ in ticks(0.25):
        if not (others := starting_drivers(run)):
            break
        if not asked:
            note(f"Another command runs {folder}. Waiting until it has stopped...")
        for name in others:
            request_stop(run, name)
            asked.add(name)
    for name in asked:
        withdraw_stop(run, name)


def open_record(sweep: Sweep, folder: SweepFolder, code: Code, fresh: bool, allow_change: bool) -> SweepRecord:
    """Returns the record to go on from, or a new one. Nothing is written."""
    parts = folder.parts()
    if RunFolder(folder.location).record():
        raise sweep.config.mistake("run.dir", f"is {folder}, which holds one run. Give the sweep a folder of its own.")
    if parts and SWEEP_FILE not in parts:
        raise sweep.config.mistake("run.dir", f"is {folder}, which has {parts[0]} in it and no sweep. Choose another.")
    require_storable(None if fresh else folder.location, code)
    new = SweepRecord(
        id=uuid.uuid4().hex,
        created=time.time(),
        plan=_plan(sweep),
        config=sweep.config.stored_values(),
        code=CodeRecord.of(code),
    )
    old = None if fresh else folder.record()
    if old is None:
        return new
    has_scores = any(trial.results for trial in old.trials)
    if problem := _incompatibility(sweep, folder, old, new):
        if has_scores or any(folder.run_of(trial).checkpoints.ever_saved() for trial in old.trials):
            raise InputError(f"{problem} {NEW_SWEEP}")
        return new  # There is nothing to protect.
    if has_scores and not allow_change and (edited := code.changed_since(old.code.load(folder.location))):
        raise InputError(
            f"{', '.join(edited)} has changed since {folder} scored its first trials. {NEW_SWEEP} "
            "To keep those scores, and train the rest with the new code, pass --allow-change."
        )
    if not has_scores or not (sweep.settings.stop_early or learns(sweep)):  # No decision rests on a failure.
        for trial in old.trials:
            if trial.state == "failed":
                trial.state = "pending"
                trial.error = None
    return old.model_copy(update={"plan": new.plan, "config": new.config, "code": new.code, "state": "running"})


def _plan(sweep: Sweep) -> dict[str, Any]:
    for name, each in sweep.varied.items():
        if redact_settings(each.probes, name) != each.probes:
            raise sweep.config.mistake(name, "has a credential among its choices. Write ${env:NAME} in its place.")
    settings = sweep.settings
    plan = {"sweep.sampler": sweep.sampler, "sweep.trials": sweep.trials, "sweep.stop_early": settings.stop_early}
    if not sweep.is_grid or sweep.trials < sweep.grid_size:
        plan |= {"sweep.seed": settings.seed, "sweep.wave": settings.wave}
    if settings.stop_early:
        plan |= {"sweep.rungs": sweep.rungs[:-1], "sweep.keep": settings.keep}
    return {name: str(each) for name, each in sweep.varied.items()} | plan


def _incompatibility(sweep: Sweep, folder: SweepFolder, old: SweepRecord, new: SweepRecord) -> str | None:
    """Says what differs from the first launch. Without halving, `sweep.trials` may rise."""
    changes = {key: (old.plan.get(key), new.plan.get(key)) for key in old.plan | new.plan}
    if old.plan["sweep.trials"] < sweep.trials and not sweep.settings.stop_early:
        del changes["sweep.trials"]
    settings = differences(check_stored(old.config, folder), sweep.config)
    changes |= {key: pair for key, pair in settings.items() if not key.startswith(_FREE) and key not in changes}
    for key, (before, now) in changes.items():
        if before != now:
            return f"{folder} began with {key}={show(before)}, and this command says {show(now)}."
    return None
