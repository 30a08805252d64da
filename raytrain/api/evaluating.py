"""Scoring a checkpoint."""

import os
from typing import Any

from raytrain.config.data import SPLITS
from raytrain.config.origins import Origins
from raytrain.config.parsing import Override, parse_overrides
from raytrain.data.batches.base import LaneSizes
from raytrain.engine.checkpoint.trained import Trained, open_trained
from raytrain.engine.distributed.group import Group
from raytrain.engine.evaluation import EvalSplit, Evaluator
from raytrain.launch.failures import WorkerFailure
from raytrain.launch.scored_data import scored_data
from raytrain.runs.folder import RunFolder
from raytrain.tracking.terminal import Terminal
from raytrain.user_dataset.loading import loaders_for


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
    folder, terminal = RunFolder.open(run), Terminal()
    with open_trained(
        folder, checkpoint, [{"eval.max_batches": None}, *overrides], trust, terminal.warn, with_data=True
    ) as trained:
        config, progress, newest = trained.config, trained.progress, folder.attempts.newest()
        named = _named_splits(overrides)
        split = split or _default_split(trained, named)
        slice_size = config.train.micro_batch_size or (newest[1].slice_size if newest else config.train.batch_size)
        sizes = LaneSizes(config.train.batch_size, slice_size, config.eval.max_batches)
        with scored_data(folder, trained, split, split in named, terminal.note) as dataset, trained.runtime.applied():
            trial = EvalSplit(
                split, trained.task.lanes(dataset.splits[split], sizes), loaders_for(config, dataset, [split])[split]
            )
            evaluator = Evaluator(
                trained.task, trained.runtime, Group(trained.runtime.device, alone=True), config.run.seed
            )
            try:
                return {
                    "split": split,
                    "step": progress.step,
                    **evaluator.score(trial, progress.step, progress.epochs_done).metrics,
                    **({"attack": config.eval.attack.resolved()} if config.eval.attack else {}),
                }
            except Exception as error:
                raise WorkerFailure.of(error, "The evaluation").as_error() from error


def _named_splits(overrides: tuple[Override, ...]) -> list[str]:
    data = parse_overrides(overrides, Origins()).get("data")
    return [split for split in reversed(SPLITS) if isinstance(data, dict) and data.get(split) is not None]


def _default_split(trained: Trained, named: list[str]) -> str:
    return next(iter(named), "test" if "test" in trained.config.data.given() else "valid")
