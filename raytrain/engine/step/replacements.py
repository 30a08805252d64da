"""Finds and undoes the replacement of buffers, as when a forward pass grows a cache or rebinds a running mean."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.nested import UnsavableError, pack

Replacements = dict[str, dict[str, Any]]
"""For each module's name: its new `buffers`, the names that are `non_persistent`, and its new `attributes`."""


class BufferRecord:
    """Remembers which tensor each buffer of some modules is, though not the values in a dense one.

    A module that replaces a buffer often notes that in an attribute, such as the length of a cache. So its changed
    attributes go with its buffers.
    """

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = modules
        self._attributes = [dict(vars(module)) for module in modules.values()]
        self._buffers = [dict(module._buffers) for module in modules.values()]
        self._aliases: dict[int, Tensor] = {}
        """A view of each dense buffer, which stays as it is if the buffer is resized or given other memory."""
        self._sparse: dict[int, tuple[Tensor, int]] = {}
        """A copy of each other buffer, and its version."""
        for buffers in filter(None, self._buffers):
            for buffer in buffers.values():
                if buffer is None or nn.parameter.is_lazy(buffer):
                    continue
                if buffer.layout == torch.strided:
                    self._aliases[id(buffer)] = buffer.detach()
                else:
                    self._sparse[id(buffer)] = buffer.detach().clone(), buffer._version

    @property
    def dense(self) -> list[Tensor]:
        return list(self._aliases.values())

    @property
    def holders(self) -> list[Tensor]:
        """The modules' own tensors for those in `dense`, in the same order."""
        by_id = {id(buffer): buffer for buffers in self._buffers for buffer in buffers.values() if buffer is not None}
        return [by_id[key] for key in self._aliases]

    def replacements(self) -> Replacements:
        found = {}
        for name, module, buffers, attributes in self._changed():
            found[name] = {
                "buffers": {key: new for key, new in module._buffers.items() if not self._is_kept(key, new, buffers)},
                "non_persistent": module._non_persistent_buffers_set,
                "attributes": _changed_attributes(module, attributes),
            }
        return found

    def undo(self) -> None:
        for _, module, buffers, attributes in self._changed():
            for key, buffer in buffers.items():
                if id(buffer) in self._sparse and not self._is_kept(key, buffer, buffers):
                    copy, _ = self._sparse.pop(id(buffer))
                    buffer = buffers[key] = copy.clone()
                    self._sparse[id(buffer)] = copy, buffer._version
                elif buffer is not None and id(buffer) in self._aliases:
                    alias = self._aliases[id(buffer)]
                    if buffer.grad_fn is None:
                        buffer.data = alias
                    else:
                        buffer = buffers[key] = alias.detach()
                        self._aliases[id(buffer)] = alias
            vars(module).clear()
            vars(module).update(attributes)
            module._buffers.clear()
            module._buffers.update(buffers)

    def _changed(self) -> list[tuple[str, nn.Module, dict[str, Tensor | None], dict[str, Any]]]:
        changed = []
        for (name, module), buffers, attributes in zip(
            self._modules.items(), self._buffers, self._attributes, strict=True
        ):
            now = module._buffers
            if (now or buffers) and not (now.keys() == buffers.keys() and self._all_kept(now, buffers)):
                changed.append((name, module, buffers, attributes))
        return changed

    def _all_kept(self, now: dict[str, Tensor | None], before: dict[str, Tensor | None]) -> bool:
        return all(self._is_kept(key, buffer, before) for key, buffer in now.items())

    def _is_kept(self, key: str, buffer: Tensor | None, before: dict[str, Tensor | None]) -> bool:
        if key not in before or buffer is not before[key]:
            return False
        if buffer is None:
            return True
        if id(buffer) in self._sparse:
            return buffer._version == self._sparse[id(buffer)][1]
        if id(buffer) not in self._aliases:  # It was lazy.
            return True
        # An update in place by a tensor with a gradient ties the buffer to that slice's graph.
        return buffer.grad_fn is None and buffer.is_set_to(self._aliases[id(buffer)])


def apply_replacements(modules: dict[str, nn.Module], replacements: Replacements) -> None:
    for name, replaced in replacements.items():
        if (module := modules.get(name)) is not None:
            module._buffers.update(replaced["buffers"])
            module._non_persistent_buffers_set = replaced["non_persistent"]
            vars(module).update(replaced["attributes"])


def _changed_attributes(module: nn.Module, before: dict[str, Any]) -> dict[str, Any]:
    changed = {}
    for key, value in vars(module).items():
        if key not in ("training", "_non_persistent_buffers_set") and (key not in before or value is not before[key]):
            with contextlib.suppress(UnsavableError):
                pack(value, key)
                changed[key] = value
    return changed
