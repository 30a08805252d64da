"""Cuts a model's parameters by rows, and has FSDP2 gather them while the model runs.

Between passes each parameter is a plain tensor with this rank's rows. So the optimizer, the average and the saved state
are those of a whole model, only smaller. FSDP2's own parameters share that memory, and are in place only during a pass.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_leaves

from raytrain.deferred import DeferredTensor, assign, computed
from raytrain.engine.distributed.group import Group, wait
from raytrain.engine.sharding.layout import gathered_blocks, rows_of, sharded_parameters
from raytrain.errors import InputError
from raytrain.optim.gradients import whole_shape
from raytrain.tasks.modules import TaskModules


@dataclass(eq=False)
class Slot:
    """Is one parameter within one unit, in its three forms."""

    own: Any
    """This rank's rows. It is the object that the model was built with."""
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    distributed: Any = None
    gathered: Tensor | None = None
    """What the last forward pass has seen, and the backward pass leaves the gradient in."""

    def put(self, parameter: Any) -> None:
        for module, key in self.places:
            module._parameters[key] = parameter

    def current(self) -> Any:
        module, key = self.places[0]
        return module._parameters[key]


@dataclass(eq=False)
class Unit:
    """Is a module whose parameters are gathered together: a block, or the root with all that is in no block."""

    name: str
    module: Any
    slots: list[Slot]


class _Root(nn.Module):
    """Wraps whatever the task calls, since FSDP2 gathers the root's parameters only for its `forward`."""

    def __init__(self, modules: TaskModules) -> None:
        super().__init__()
        self.model = modules.model
        self.held = modules.held

    def forward(self, call: Callable[[], None]) -> None:
        call()


class ModelShards:
    """Shards a task's modules in place. Their parameters may be deferred, and then only this rank's rows are made."""

    def __init__(self, modules: TaskModules, group: Group) -> None:
        if dist.get_world_size() != group.world_size:
            raise InputError(
                "train.shard_model cannot run alone in a process that has joined a process group. "
                "Set cluster.launcher=torchrun, or call it before init_process_group."
            )
        self.group = group
        self.parameters = sharded_parameters(modules)
        self._rows = {each: rows_of(group.rank, group.world_size, len(each)) for each in self.parameters.values()}
        self.whole = [parameter for parameter in modules.parameters() if parameter not in self]
        for parameter in modules.parameters():
            self._place(parameter)
        modules.to(group.device)
        if group.device.type != "cpu":
            _move_attributes(modules.task, group.device)
        names = {module: name for name, module in modules.named_modules()}
        self.blocks = [self._unit(names[block], block, set()) for block in gathered_blocks(modules)]
        within = {module for block in self.blocks for module in block.module.modules()}
        self.root = self._unit("the model", _Root(modules), within)
        self.blocks = [block for block in self.blocks if block.slots]
        self.slots = [slot for unit in (*self.blocks, self.root) for slot in unit.slots]
        self._apply_fsdp()

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor in self._rows

    def rows(self, parameter: Tensor) -> slice:
        return self._rows[parameter]

    @contextlib.contextmanager
    def distributed(self) -> Iterator[None]:
        """Gives the modules FSDP2's parameters for the block. Those have their whole shapes."""
        for slot in self.slots:
            slot.distributed.requires_grad = slot.own.requires_grad
            slot.put(slot.distributed)
        for own, copy in self._copies:
            copy.copy_(own.detach())
        try:
            yield
        finally:
            for slot in self.slots:
                slot.put(slot.own)

    def gather(self, parameter: Tensor, rows: Tensor) -> Tensor:
        """Returns the whole of a tensor that is cut as this parameter is. All ranks must call it."""
        if parameter not in self or self.group.world_size == 1:
            return rows.detach()
        length, *rest = whole_shape(parameter)
        padded = rows.new_empty(self.group.world_size, math.ceil(length / self.group.world_size), *rest)
        own = torch.empty_like(padded[0])
        own[: len(rows)] = rows.detach()
        wait(dist.all_gather(list(padded), own, async_op=True))
        return padded.flatten(0, 1)[:length]

    def _place(self, parameter: Tensor) -> None:
        device = self.group.device
        if parameter in self:
            vars(parameter)["whole_shape"] = parameter.shape
            rows = computed(parameter, self.rows(parameter))
            assign(parameter, rows.to(device, copy=True, memory_format=torch.contiguous_format))
        elif isinstance(parameter, DeferredTensor):
            assign(parameter, computed(parameter))

    def _unit(self, name: str, top: nn.Module, excluded: set[nn.Module]) -> Unit:
        slots: dict[Tensor, Slot] = {}
        for module in top.modules():
            for key, parameter in module._parameters.items():
                if parameter is not None and parameter in self and module not in excluded:
                    slots.setdefault(parameter, Slot(parameter)).places.append((module, key))
        return Unit(name, top, list(slots.values()))

    def _apply_fsdp(self) -> None:
        """Lets FSDP2 shard stand-ins on the meta device, and then hands it the rows, as loading with `assign` would."""
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.group.device.type)  # type: ignore[arg-type]
        root = self.root.module
        load_hooks = {module: dict(module._load_state_dict_post_hooks) for module in root.modules()}
        for slot in self.slots:
            # They are frozen at first, or FSDP2 would insist on one type for the gradients that it never sums.
            slot.put(nn.Parameter(torch.empty(whole_shape(slot.own), dtype=slot.own.dtype, device="meta"), False))
        for unit in (*self.blocks, self.root):
            is_block = unit is not self.root
            fully_shard(unit.module, mesh=mesh, reshard_after_forward=is_block, ignored_params=set(self.whole))
        root.set_requires_gradient_sync(False)  # The gradients go through the tree instead.
        # By default FSDP2 would prefetch what ran last, and after an evaluation that differs from rank to rank.
        for earlier, block in zip((self.root, *self.blocks), self.blocks, strict=False):
            block.module.set_modules_to_backward_prefetch([earlier.module])
        for slot in self.slots:
            layout = slot.current()
            rows = DTensor.from_local(slot.own.detach(), mesh, [Shard(0)], shape=layout.shape, stride=layout.stride())
            slot.put(nn.Parameter(rows, False))
        with torch.no_grad():
            root(lambda: None)
        root.reshard()
        self._share_memory()
        for module in root.modules():
            if hasattr(module, "generate"):  # On seeing this mark, transformers would wait for all ranks to generate.
                vars(module).pop("_is_fsdp_managed_module", None)
        for module, hooks in load_hooks.items():  # FSDP2's would take the plain rows for new parameters of its own.
            for key in module._load_state_dict_post_hooks.keys() - hooks:
                del module._load_state_dict_post_hooks[key]

    def _share_memory(self) -> None:
        """Follows FSDP2 where it has moved rows into padded memory. A tie across units may then need a copy."""
        self._copies: list[tuple[Tensor, Tensor]] = []
        seen = set()
        for slot in self.slots:
            slot.distributed = slot.current()
            rows = slot.distributed.to_local()
            if slot.own not in seen:
                slot.own.data = rows
            elif rows.data_ptr() != slot.own.data_ptr():
                self._copies.append((slot.own, rows.detach()))
            seen.add(slot.own)
            slot.put(slot.own)


def _move_attributes(task: object, device: torch.device) -> None:
    """Moves what a task's constructor has put beside the model, which was on the CPU then."""
    for name, value in vars(task).items():
        if isinstance(value, torch.device):
            setattr(task, name, device)
        for leaf in tree_leaves(value):
            if isinstance(leaf, Tensor) and leaf.device != device:
                leaf.data = leaf.to(device)


@contextlib.contextmanager
def process_group_for(is_sharded: bool) -> Iterator[None]:
    """Gives a sharded run that has one process the process group that FSDP2 needs."""
    if not is_sharded or dist.is_initialized():
        yield
        return
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
