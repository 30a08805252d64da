"""The model's part of the training state, and the part that the model's own state dict leaves out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.engine.checkpoint.frozen import FrozenWeights
from raytrain.engine.checkpoint.weights import (
    ReadFile,
    load_state,
    load_weights,
    read_state,
    stored_weights,
    weights_sha256,
)
from raytrain.engine.distributed.group import host_copy
from raytrain.engine.step.replacements import BufferRecord
from raytrain.engine.step.snapshot import REPLACED, SWITCHES, MutableState
from raytrain.nested import from_tensors, placed, to_tensors
from raytrain.runs.checkpoints import TASK_FILE
from raytrain.tasks.modules import HELD

_NON_PERSISTENT = "Non-persistent buffers"
_REWRITTEN = "Rewritten parameters"


@dataclass(frozen=True)
class ModelState:
    """Presents the model as a part of the training state, less what the run has stored once."""

    model: nn.Module
    device: torch.device
    frozen: FrozenWeights

    def state_dict(self) -> dict[str, Any]:
        state = self.model.state_dict(keep_vars=self.frozen.file is not None)
        return {"tensors": to_tensors(self.frozen.without_unchanged(state))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_weights(self.model, state["tensors"], self.device, loaded=self.frozen)


class TaskState:
    """Saves what the task holds and its `state_dict`, and what training has changed in the model without a trace.

    That is buffers that were replaced, the values of non-persistent ones, and which modules and parameters train. Make
    it right after building, and load it before the model's weights, since it gives the buffers their shapes.
    """

    def __init__(self, state: MutableState, frozen: FrozenWeights) -> None:
        self._state = state
        self._frozen = frozen
        self._as_built = BufferRecord(state.modules)
        self._digests = {name: _digest(buffer) for name, buffer in self._non_persistent().items()}

    def state_dict(self) -> dict[str, Any]:
        mutable = self._state
        replaced = self._as_built.replacements()
        moved = {
            name: buffer
            for name, buffer in self._non_persistent().items()
            if name.rpartition(".")[2] not in replaced.get(name.rpartition(".")[0], {}).get("buffers", ())
            and _digest(buffer) != self._digests.get(name)
        }
        changes = {
            REPLACED: replaced,
            _NON_PERSISTENT: moved,
            SWITCHES: mutable.flipped_switches(),
            _REWRITTEN: sorted(mutable.rewritten),
        }
        state = self._frozen.without_unchanged(mutable.root.held_state_dict()) | mutable.task_state() | mutable.notes()
        state |= {name: value for name, value in changes.items() if value}
        return {"tensors": to_tensors(state)} if state else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        mutable = self._state
        self._as_built.undo()
        current = to_tensors(mutable.root.held_state_dict() | mutable.task_state())
        saved = from_tensors(placed(state["tensors"], current, mutable.device))
        mutable.load({SWITCHES: [], **saved})
        mutable.rewritten |= mutable.parameters.keys() & saved.get(_REWRITTEN, ())
        buffers = self._non_persistent()
        for name, values in saved.get(_NON_PERSISTENT, {}).items():
            if name in buffers and buffers[name].shape == values.shape:
                buffers[name].copy_(values)
        held = {name.removeprefix(f"{HELD}."): item for name, item in saved.items() if name.startswith(f"{HELD}.")}
        load_state(mutable.root.held, held, strict=False)

    def load_with_weights(
        self, files: Mapping[str, bytes], averaged: bool = False, strict: bool = True, read: ReadFile = read_state
    ) -> None:
        """Gives the task and its model their state from a checkpoint's files."""
        tensors = read(TASK_FILE, files[TASK_FILE]) if TASK_FILE in files else {}
        weights = stored_weights(files, averaged, read)
        self._frozen.load(self._state.root)
        self.load_state_dict({"tensors": tensors})
        load_weights(self._state.root.model, weights, self._state.device, strict, self._frozen)

    def _non_persistent(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": buffer.detach()
            for name, module in self._state.modules.items()
            for key in sorted(module._non_persistent_buffers_set)
            if (buffer := module._buffers.get(key)) is not None
            and buffer.layout == torch.strided
            and not torch.nn.parameter.is_lazy(buffer)
        }


def _digest(buffer: Tensor) -> str:
    return weights_sha256(host_copy({"": buffer}))
