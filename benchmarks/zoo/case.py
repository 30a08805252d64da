"""What a case is, and the sizes that all cases share."""

import importlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

LIBRARIES = ("torchvision", "timm", "transformers", "diffusers")

SEED = 3
STEPS = 5
EVERY = 2
"""The steps between validations, and between saves."""
# A batch has four slices, of which the last is short. Step 3 ends the epoch, and has only three.
BATCH_SIZE = 15
SLICE_SIZE = 4
ROWS = {"train": 41, "valid": 8}

CLIP = 1.0
SGD = {"kind": "sgd", "lr": 0.02, "momentum": 0.9, "weight_decay": 0.02}
# Some gradients are 0 but for rounding, such as a key bias's. With its usual eps, Adam would make steps of that noise.
ADAMW = {"kind": "adamw", "lr": 0.002, "eps": 1e-4, "weight_decay": 0.1}


@dataclass(frozen=True)
class Case:
    """An architecture, with the task, the data and the optimizer that it trains with."""

    model: Callable
    task: type
    dataset: type
    dataset_args: dict
    optimizer: dict

    @property
    def name(self) -> str:
        return self.model.__name__

    @property
    def library(self) -> str:
        return self.model.__module__.rpartition(".from_")[2]


_CASES: dict[str, list[Case]] = defaultdict(list)


def case(task: type, dataset: type, optimizer: dict, **dataset_args) -> Callable:
    """Registers a function that builds a model."""

    def register(model: Callable) -> Callable:
        new = Case(model, task, dataset, dataset_args, optimizer)
        _CASES[new.library].append(new)
        return model

    return register


def cases_of(library: str) -> list[Case]:
    importlib.import_module(f"{__package__}.from_{library}")
    return _CASES[library]
