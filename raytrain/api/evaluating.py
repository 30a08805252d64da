"""Evaluates a checkpoint on a whole split, or on other files."""

import os
import sys
from contextlib import redirect_stdout
from typing import Any

from raytrain.api.eval_data import eval_data
from raytrain.api.eval_record import keep_evaluation
from raytrain.config.data import SPLITS
from raytrain.config.parsing import Origins, Override, parse_overrides
from raytrain.config.settings import differences, flatten
from raytrain.data.batches.base import LaneSizes
from raytrain.engine.building import build_lanes, require_evaluable
from raytrain.engine.checkpoint.trained import Trained, open_trained, require_average, weights_override
from raytrain.engine.distributed.group import Group
from raytrain.engine.evaluation import EvalSplit, Evaluator
from raytrain.engine.monitoring.reporting import prefixed
from raytrain.launch.failures import WorkerFailure
from raytrain.runs.checkpoints import AVERAGE_FILE
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import Entry
from raytrain.tasks.pictures import png_bytes
from raytrain.tasks.robustness import ROBUST
from raytrain.tracking.terminal import Terminal
from raytrain.user_dataset.loaders import loaders_for


def evaluate(
    run: str | os.PathLike[str],
    *overrides: Override,
    split: str | None = None,
    checkpoint: str | int = "best",
    weights: str | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Scores a whole split in this process: `test` if the run has one, and else `valid`.

    An override such as "data.test=other.txt" scores those files as they are now, read as the run's own were.
    The figures are added to the run's journal and its MLflow run, with the settings that they were measured under.
    """
    folder = RunFolder.open(run)
    terminal = Terminal()
    whole_split = {"eval.max_batches": None}
    settings = [whole_split, *overrides, *weights_override(weights)]
    # An attack's library may print, and standard output is for the result.
    with (
        open_trained(folder, checkpoint, settings, trust, terminal.warn, "evaluation") as trained,
        redirect_stdout(sys.stderr),
    ):
        require_average(trained.files, weights)
        config = trained.config
        require_evaluable(config, trained.schema)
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
    report["weights"] = config.eval.weights if AVERAGE_FILE in trained.files else "raw"
    pictures = {}
    if config.eval.attack:
        report["attack"] = config.eval.attack.resolved()
    if (robustness := getattr(trained.task, "robustness", None)) and robustness.curve_names:
        report["curve"] = [{"epsilon": key, ROBUST: report.pop(name)} for key, name in robustness.curve_names.items()]
        pictures["robustness.png"] = png_bytes(robustness.curve_picture(metrics))
    conditions = {key: report[key] for key in ("split", "weights", "attack") if key in report} | _changes(trained)
    entry = Entry(kind="evaluation", step=progress.step, metrics=prefixed(split, metrics), settings=conditions)
    keep_evaluation(folder, entry, pictures, overrides, trust)
    return report


def _changes(trained: Trained) -> dict[str, Any]:
    """Returns the feature model, and the settings that the command has changed, as far as they bear on the figures."""
    changes = {key: new for key, (_, new) in differences(trained.stored, trained.config).items()}
    features = flatten(trained.config.stored_values()["eval"]["features"] or {}, "eval.features.")
    wanted = ("data.", "task.", "run.seed", "train.precision", "train.batch_size", "train.micro_batch_size")
    changes["eval.max_batches"] = trained.config.eval.max_batches
    kept = {
        key: new for key, new in changes.items() if key.startswith((*wanted, "eval.max_batches")) and new is not None
    }
    return features | kept


def _overridden_splits(overrides: tuple[Override, ...]) -> list[str]:
    """Lists the splits for which the overrides name files, with `test` first."""
    data = parse_overrides(overrides, Origins()).get("data")
    return [split for split in reversed(SPLITS) if isinstance(data, dict) and data.get(split) is not None]
