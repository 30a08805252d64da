"""The state that a forward pass may change, and snapshots that make such changes the same on any number of ranks."""

import contextlib
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.engine.distributed.group import Flat, Group, flatten, unflatten_into
from raytrain.engine.step.replacements import BufferRecord, apply_replacements
from raytrain.nested import Tensors, from_tensors, placed, to_tensors
from raytrain.tasks.modules import TaskModules

TASK_STATE = "The task's state_dict"
REPLACED = "Replaced buffers"
SWITCHES = "Switches"
NOTES = "Notes on rewritten parameters"

_TENSORS = frozenset({Tensor, nn.Parameter})
_FROZEN_BY_GRAPHS = _TENSORS | {bool, int, float, str, type(None)}


class MutableState:
    """Gives access to the buffers, the modules' extra state, the task's `state_dict`, and rewritten parameters."""

    def __init__(self, modules: TaskModules, device: torch.device) -> None:
        self.root = modules
        self.modules = dict(modules.named_modules())
        self.parameters = dict(modules.named_parameters())
        self.base = modules.base()
        """The parameters that `model.lora` has frozen."""
        self.sharded = {name for name, parameter in self.parameters.items() if "whole_shape" in vars(parameter)}
        """The parameters of which this rank has only some rows."""
        self.rewritten: set[str] = set()
        """The parameters that the forward pass itself writes, as a momentum encoder's. The dry run finds them."""
        self.device = device
        self._task = modules.task
        self._with_extra_state = {
            f"{name}._extra_state".lstrip("."): module
            for name, module in self.modules.items()
            if type(module).set_extra_state is not nn.Module.set_extra_state
        }
        self._built_switches = self._switches()
        self._built_scalars = {name: _scalars_of(module) for name, module in self.modules.items()}

    def task_state(self) -> dict[str, Any]:
        is_module = type(self._task).state_dict is nn.Module.state_dict  # type: ignore[comparison-overlap]
        state = {} if is_module else self._task.state_dict()
        return {TASK_STATE: state} if state else {}

    def extra_state(self) -> dict[str, Any]:
        return {name: module.get_extra_state() for name, module in self._with_extra_state.items()}

    def flipped_switches(self) -> list[str]:
        """Lists the parameters whose `requires_grad`, and the modules whose mode, is not as it was built."""
        return [name for name, value in self._switches().items() if value != self._built_switches[name]]

    def conditions(self) -> list[Any]:
        """Lists what a CUDA graph freezes: the plain attributes of the task and its modules, and where tensors lie."""
        owners = [vars(self._task)]
        for module in self.modules.values():
            owners += vars(module), module._parameters, module._buffers
        values = [value for owner in owners for value in owner.values() if type(value) in _FROZEN_BY_GRAPHS]
        return [(each.data_ptr(), each.requires_grad) if type(each) in _TENSORS else each for each in values]

    def notes(self) -> dict[str, Any]:
        """Returns the scalar attributes that have changed in the modules around the rewritten parameters.

        A module that rewrites its parameters often notes that in an attribute, such as `initialized`.
        """
        if not self.rewritten:
            return {}
        changed = {}
        for name in self._rewriting_modules():
            built = self._built_scalars[name]
            now = _scalars_of(self.modules[name])
            changed[name] = {key: value for key, value in now.items() if key not in built or built[key] != value}
        return {NOTES: changed}

    def load(self, state: dict[str, Any]) -> None:
        """Takes over those of the above that `state` has, and any replaced buffers."""
        apply_replacements(self.modules, state.get(REPLACED, {}))
        for name in self._with_extra_state.keys() & state.keys():
            self._with_extra_state[name].set_extra_state(state[name])
        if TASK_STATE in state:
            self._task.load_state_dict(state[TASK_STATE])
        for name in self.modules.keys() & state.get(NOTES, ()):
            attributes = vars(self.modules[name])
            for key in _scalars_of(self.modules[name]):
                del attributes[key]
            attributes.update(self._built_scalars[name] | state[NOTES][name])
        if SWITCHES in state:
            flipped = set(state[SWITCHES])
            for name, parameter in self.parameters.items():
                parameter.requires_grad = self._built_switches[name] != (name in flipped)
            for name, module in self.modules.items():
                module.training = self._built_switches[name] != (name in flipped)

    def broadcast(self, group: Group, loaded: Container[object]) -> None:
        """Gives a new run rank 0's start, in case the user's code has drawn it from a generator of its own.

        The parameters that every rank has `loaded` from the run folder are left out, and so are sharded ones.
        """
        parameters = [each for name, each in self.parameters.items() if each not in loaded and name not in self.sharded]
        group.broadcast_tensors([*parameters, *BufferRecord(self.modules).dense])
        own = to_tensors(self.extra_state() | self.task_state())
        self.load(from_tensors(placed(group.broadcast_named(own), own, self.device)))

    def _rewriting_modules(self) -> list[str]:
        paths = [name.split(".") for name in self.rewritten]
        return sorted(self.modules.keys() & {".".join(path[:depth]) for path in paths for depth in range(len(path))})

    def _switches(self) -> dict[str, bool]:
        modes = {name: module.training for name, module in self.modules.items()}
        return modes | {name: parameter.requires_grad for name, parameter in self.parameters.items()}


@dataclass(frozen=True)
class Changes:
    """Holds the state as a slice has left it."""

    dense: Flat
    """The values of the tensors that were there before."""
    other: Tensors
    """All the rest, packed. It is empty unless some of that has changed."""

    def broadcast(self, group: Group, has_other: bool) -> "Changes":
        """Returns rank 0's changes on every rank. All ranks must know whether those have more than dense values."""
        group.broadcast_flat(self.dense)
        return Changes(self.dense, group.broadcast_named(self.other) if has_other else {})


class Snapshot:
    """Holds a copy of the mutable state, to go back to.

    Every slice of an update starts from one snapshot, and slice 0's changes are kept, as DDP keeps rank 0's buffers.
    """

    def __init__(self, state: MutableState, whole: bool = False) -> None:
        """`whole` adds what only a hook may change: which parameters train, and all but a LoRA base or shards."""
        self._state = state
        self._whole = whole
        self._buffers = BufferRecord(state.modules)
        names = sorted(state.rewritten | (state.parameters.keys() - state.base - state.sharded if whole else set()))
        self._tensors = [*self._buffers.dense, *(state.parameters[name] for name in names)]
        self._values = flatten(self._tensors)
        declared = self._declared()
        self._declared_before = placed(declared, declared, state.device)

    def changes(self) -> Changes:
        other = self._declared()
        if replacements := self._buffers.replacements():
            other |= to_tensors({REPLACED: replacements})
        elif _are_equal(other, self._declared_before):
            other = {}
        return Changes(flatten(self._tensors), placed(other, other, self._state.device))

    def apply(self, changes: Changes) -> None:
        """Sets the state to the snapshot with these changes, whatever has happened to it since."""
        self._buffers.undo()
        unflatten_into(self._tensors, changes.dense)
        if changes.other or not _are_equal(self._declared(), self._declared_before):
            other = changes.other or self._declared_before
            self._state.load(from_tensors(placed(other, self._declared_before, self._state.device)))

    def restore(self) -> None:
        self.apply(Changes(self._values, {}))

    @contextlib.contextmanager
    def revisited(self, on_copies: bool, is_first: bool) -> Iterator[None]:
        """Starts a slice from the snapshot. Slices that run beside the first work on copies, which are then dropped."""
        originals = []
        if not is_first and not on_copies:
            self.restore()
        elif not is_first:
            holders = [*self._buffers.holders, *self._tensors[len(self._buffers.dense) :]]
            originals = [(holder, holder.data) for holder in holders]
            for holder in holders:
                holder.data = torch.empty_like(holder)
            unflatten_into(holders, self._values)
        try:
            yield
        finally:
            for holder, original in originals:
                holder.data = original

    def restore_unless(self, keep: Tensor, applied: Changes) -> None:
        """Takes back the changes of an update that was skipped. If only dense values changed, the device decides."""
        if not applied.other:
            now = flatten(self._tensors)
            unflatten_into(self._tensors, {dtype: now[dtype].where(keep, old) for dtype, old in self._values.items()})
        elif not keep:
            self.restore()

    def _declared(self) -> Tensors:
        state = self._state.extra_state() | self._state.task_state() | self._state.notes()
        if self._whole:
            state[SWITCHES] = self._state.flipped_switches()
        return to_tensors(state)


def _scalars_of(module: nn.Module) -> dict[str, Any]:
    return {
        key: value for key, value in vars(module).items() if type(value) in (bool, int, float) and key != "training"
    }


def _are_equal(first: Tensors, second: Tensors) -> bool:
    if first.keys() != second.keys():
        return False
    return all(tensor.device == second[name].device and tensor.equal(second[name]) for name, tensor in first.items())
