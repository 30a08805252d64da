"""Summarises the plain Python attributes of a task and its modules, so that the dry run can name what differs."""

import itertools
import random
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from raytrain.engine.step.snapshot import MutableState
from raytrain.tasks.modules import HELD

_MAX_DEPTH = 4
_MAX_ITEMS = 200
_OF_EVERY_MODULE = vars(nn.Module()).keys()


class Summary(NamedTuple):
    """Stands for an attribute's value in comparisons."""

    content: Any
    is_collection: bool
    """Such an attribute may well be a cache or a log."""


Attributes = dict[str, Summary]


def attributes_of(state: MutableState) -> Attributes:
    """Summarises each attribute under a name such as `task.count` or `model.blocks.0.temperature`."""
    owners: dict[str, object] = {HELD: state.root.task}
    for name, module in state.modules.items():
        if module is not state.root.held:
            is_held = name.startswith(f"{HELD}.")
            owners[name if is_held else f"model.{name}".rstrip(".")] = module
    seen = set(map(id, owners.values()))
    return {
        f"{owner}.{key}": Summary(_summarize(value, seen, 0), isinstance(value, Mapping | list | tuple | set | deque))
        for owner, item in owners.items()
        for key, value in vars(item).items()
        if key not in _OF_EVERY_MODULE
    }


def _summarize(item: Any, skipped: set[int], depth: int) -> Any:
    if id(item) in skipped or depth > _MAX_DEPTH or isinstance(item, nn.Parameter | nn.Module | type):
        return None
    if isinstance(item, str | bytes | int | float | np.generic):
        return repr(item)
    if isinstance(item, Tensor):
        is_readable = item.layout == torch.strided and not (item.is_quantized or item.is_meta or item.is_nested)
        return (item.shape, repr(item.detach().sum().item())) if is_readable else None
    if isinstance(item, np.ndarray):
        return item.shape, hash(item.flat[:_MAX_ITEMS].tobytes()) if item.dtype != object else None
    if (state := _generator_state(item)) is not None:
        return state
    parts: Collection[Any]
    if isinstance(item, Mapping):
        parts = item.values()
    elif isinstance(item, list | tuple | deque | set):
        parts = item
    else:
        parts = getattr(item, "__dict__", {}).values()
    return len(parts), [_summarize(part, skipped, depth + 1) for part in itertools.islice(parts, _MAX_ITEMS)]


def _generator_state(item: Any) -> str | None:
    if isinstance(item, torch.Generator):
        return item.get_state().numpy().tobytes().hex()
    if isinstance(item, np.random.Generator):
        return repr(item.bit_generator.state)
    if isinstance(item, np.random.RandomState):
        return repr(item.get_state())
    return repr(item.getstate()) if isinstance(item, random.Random) else None
