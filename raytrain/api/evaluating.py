"""Evaluates a checkpoint on a whole split, or on other files."""

import os
from typing import Any

from raytrain.api.eval_data import eval_data
from raytrain.config.data import SPLITS
from raytrain.config.parsing import Origins, Override, parse_overrides
from raytrain.data.batches.base import LaneSizes
from raytrain.engine.building import build_lanes
from raytrain.engine.checkpoint.trained import open_trained
from raytrain.engine.distributed.group import Group
from raytrain.engine.evaluation import EvalSplit, Evaluator
from raytrain.launch.failures import WorkerFailure
from raytrain.runs.folder import RunFolder
from raytrain.tracking.terminal import Terminal
from raytrain.user_dataset.loaders import loaders_for


def evaluate(
    run: str | os.PathLike[str],
    *overrides: Override,
    split: str | None = None,
    checkpoint: str | int = "best",
    trust: bool = False,
) -> dict[str, Any]:
    """Scores a whole split in this process: `test` if the run has one, and else `valid`.

    An override such as "data.test=other.txt" scores those files as they are now, read as the run's own were.
    """
    folder = RunFolder.open(run)
    terminal = Terminal()
    whole_split = {"eval.max_batches": None}
    with open_trained(folder, checkpoint, [whole_split, *overrides], trust, terminal.warn, with_data=True) as trained:
        config = trained.config
        progress = trained.progress
        overridden = _overridden_splits(overrides)
        if not split and overridden:
            split = overridden[0]
        elif not split:
            split = "test" if "test" in config.data.given() else "valid"
        newest = folder.attempts.newest()
        slice_size = config.train.slice_size or (newest[1].slice_size if newest else config.train.batch_size)
        sizes = LaneSizes(config.train.batch_size, slice_size, config.eval.max_batches)
        runtime = trained.runtime
        with eval_data(folder, trained, split, split in overridden, terminal.note) as dataset, runtime.applied():
            lanes = build_lanes(config, trained.task, dataset, split, sizes)
            eval_split = EvalSplit(split, lanes, loaders_for(config, dataset, [split])[split])
            evaluator = Evaluator(
                trained.task, trained.mutable, runtime, Group(runtime.device, alone=True), config.run.seed
            )
            try:
                metrics = evaluator.score(eval_split, progress.step, progress.epochs_done).metrics
            except Exception as error:
                raise WorkerFailure.of(error, "The evaluation").as_error() from error
    report = {"split": split, "step": progress.step, **metrics}
    if config.eval.attack:
        report["attack"] = config.eval.attack.resolved()
    return report


def _overridden_splits(overrides: tuple[Override, ...]) -> list[str]:
    """Lists the splits for which the overrides name files, with `test` first."""
    data = parse_overrides(overrides, Origins()).get("data")
    return [split for split in reversed(SPLITS) if isinstance(data, dict) and data.get(split) is not None]
