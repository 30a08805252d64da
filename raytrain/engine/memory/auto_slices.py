"""Chooses the slice for `train.micro_batch_size: auto`, once the workers' devices are known."""

import gc
import platform
from collections.abc import Callable

import torch

from raytrain.engine.assembly import TrainingSpec
from raytrain.engine.distributed.group import Group
from raytrain.engine.memory.needs import Arrangement, capacity_of, largest_slice, needs_of, way_to_fit
from raytrain.engine.memory.survey import Survey
from raytrain.engine.runtime import Runtime
from raytrain.errors import InputError


def fitted_slice_size(
    spec: TrainingSpec, files: dict[str, bytes], runtime: Runtime, group: Group, warn: Callable[[str], None]
) -> int:
    """Returns the largest slice, up to the spec's, that fits every worker. All ranks must call it."""
    device = runtime.device
    place = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else platform.node()
    sharing = group.all_gather_object(place).count(place)
    capacity = min(group.all_gather_object(capacity_of(device, spec.config, sharing)))
    arrangement = Arrangement.of(spec.config, group.world_size, spec.slice_size)
    choice = _choose(Survey(spec, files, runtime), arrangement, capacity, warn) if group.rank == 0 else 0
    gc.collect()
    choice = group.broadcast_object(choice)
    if isinstance(choice, InputError):
        raise choice
    return choice


def _choose(survey: Survey, arrangement: Arrangement, capacity: int, warn: Callable[[str], None]) -> int | InputError:
    if needs_of(survey, arrangement).activations is None:
        warn(
            "train.micro_batch_size=auto cannot size this task's activations, since it does not run on zeros. "
            "If a worker runs out of memory, set a number."
        )
    return largest_slice(survey, arrangement, capacity) or InputError(
        f"train.micro_batch_size=auto finds that not even one row fits a worker's {capacity / 1e9:.3g} GB. "
        f"{way_to_fit(survey, arrangement, capacity)}"
    )
