"""Converts nested state to named tensors and a JSON layout, so that it can be stored without a pickle."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor


def pack(state: Any, name: str, numbers: bool = True) -> tuple[str, dict[str, Tensor]]:
    """Returns the layout of `state`, and its tensors under their paths.

    `numbers` allows plain numbers and strings beside the tensors. `name` says in an error whose state it is.
    """
    tensors: dict[str, Tensor] = {}

    def layout(item: Any, path: tuple[str, ...]) -> Any:
        if isinstance(item, Tensor):
            key = "/".join(path)
            while key in tensors:  # Two paths can read the same, as those of the keys 0 and "0" do.
                key += "'"
            tensors[key] = item
            return {"tensor": key}
        if isinstance(item, Mapping) and all(isinstance(key, str | int) for key in item):
            return {"dict": [[key, layout(value, (*path, str(key)))] for key, value in item.items()]}
        if isinstance(item, list | tuple):
            parts = [layout(value, (*path, str(index))) for index, value in enumerate(item)]
            return {"list" if isinstance(item, list) else "tuple": parts}
        if item is None or (numbers and isinstance(item, str | int | float | np.generic)):
            return {"value": item.item() if isinstance(item, np.generic) else item}
        allowed = "tensors and numbers" if numbers else "tensors"
        raise TypeError(
            f"{name} holds a {type(item).__name__} at {'/'.join(path) or 'its top'}, which cannot be saved. "
            f"Use {allowed}, in dicts, lists and tuples."
        )

    return json.dumps(layout(state, ())), tensors


def unpack(layout: str, tensors: Mapping[str, Tensor]) -> Any:
    """Rebuilds the state that `pack` took apart."""
    builders: dict[str, Callable[[Any], Any]] = {
        "tensor": tensors.__getitem__,
        "value": lambda value: value,
        "dict": dict,
        "list": list,
        "tuple": tuple,
    }

    def build(node: dict[str, Any]) -> Any:
        ((kind, content),) = node.items()
        return builders[kind](content)

    return json.loads(layout, object_hook=build)
