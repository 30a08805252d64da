"""Trains a case with raytrain: unbroken, and killed and resized."""

import itertools
import os
from collections import defaultdict
from functools import partial

import torch
from torch import nn

import raytrain
from benchmarks.zoo.case import BATCH_SIZE, CLIP, EVERY, ROWS, SEED, SGD, SLICE_SIZE, STEPS, Case
from benchmarks.zoo.processes import Failure, forked
from tests.support.ranks import KillAfter

_KILLED_AFTER = EVERY + 1

_seen = defaultdict(dict)
"""The slices of each step of `_Probe`, as the keys of a dict, since a dry run may train a step again."""


def config_of(case: Case, folder: str) -> dict:
    return {
        "run": {"dir": folder, "seed": SEED},
        "data": {"kind": _reference(case.dataset), "args": case.dataset_args, "loaders": 0},
        "model": {"kind": _reference(case.model)},
        "task": {"kind": _reference(case.task)},
        "optimizer": {**case.optimizer, "clip": CLIP},
        "train": {"steps": STEPS, "batch_size": BATCH_SIZE, "micro_batch_size": SLICE_SIZE},
        "eval": {"every_steps": EVERY},
        "checkpoint": {"every_steps": EVERY},
        "log": {"every_steps": 1},
        "cluster": {"launcher": "torchrun", "gpus_per_worker": 0, "cpus_per_worker": 1},
        "tracking": {"uri": "none"},
    }


def _reference(definition) -> str:
    return f"{definition.__module__}:{definition.__name__}"


def train_unbroken(case: Case, folder: str) -> raytrain.Status:
    return forked(partial(raytrain.train, config_of(case, folder), quiet=True))


def train_killed_and_resized(case: Case, folder: str, killed_on: int, resumed_on: int) -> raytrain.Status:
    """Kills the ranks a step past a checkpoint, and resumes on another number of them."""
    train = partial(raytrain.train, config_of(case, folder), quiet=True)

    def train_until_killed():
        KillAfter(_KILLED_AFTER)(int(os.environ["RANK"]))
        return train()

    forked(train_until_killed, killed_on)
    killed = raytrain.status(folder)
    if (killed.workers, killed.checkpoint_step) != (killed_on, EVERY):
        raise Failure(f"The run was not killed as planned: {killed}")
    resumed = forked(train, resumed_on)
    if (resumed.state, resumed.workers, resumed.attempts) != ("finished", resumed_on, 2):
        raise Failure(f"The run did not resume as planned: {resumed}")
    return resumed


def row_order() -> list[list[int]]:
    """Returns the rows of each step, which depend only on the seed and the sizes, as a toy's run sees them."""

    def watch():
        raytrain.train(config_of(Case(_one_weight, _Probe, _row_numbers, {}, SGD), "order"), quiet=True)
        return [list(itertools.chain(*_seen[step])) for step in range(STEPS)]

    return forked(watch)


def _one_weight():
    return nn.Linear(1, 1, bias=False)


def _row_numbers(split):
    return [{"row": torch.tensor(row)} for row in range(ROWS[split])]


class _Probe(raytrain.Task):
    """Notes the rows that it is given."""

    def loss(self, rows):
        if self.model.training:
            _seen[rows.step][tuple(rows["row"].tolist())] = None
        return raytrain.Loss(self.model.weight.sum(), len(rows["row"]))
