"""Decides what is sharded and what is gathered together, and refuses what cannot be sharded."""

import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from raytrain.config.settings import Config
from raytrain.deferred import memory_of
from raytrain.engine.blocks import blocks_of
from raytrain.tasks.modules import TaskModules


def require_shardable(config: Config, modules: TaskModules) -> None:
    phases = modules.task.phases()
    problem = None
    if len(phases) > 1:
        problem = f"a task with {len(phases)} phases"
    for name, module in modules.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            problem = f"the TorchScript module {name or 'that is the model'}"
    for name, parameter in modules.named_parameters():
        is_usual = parameter.dtype in (torch.float32, torch.float64) and parameter.layout == torch.strided
        if parameter.requires_grad and not is_usual:
            kind = str(parameter.dtype if parameter.layout == torch.strided else parameter.layout)
            raise config.mistake(
                "train.shard_model",
                f"cannot train {name}, which is {kind.removeprefix('torch.')}. Keep what trains in dense fp32, and "
                "compute in half precision with train.precision.",
            )
    for name in views_of_weights(modules):
        problem = f"the buffer {name}, which is a view of a weight"
    if problem:
        raise config.mistake("train.shard_model", f"cannot take {problem}. Remove it.")


def views_of_weights(model: nn.Module) -> dict[str, Tensor]:
    """Finds the buffers that share memory with a parameter."""

    def is_dense(tensor: Tensor) -> bool:
        return not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided

    weights = set(map(memory_of, filter(is_dense, model.parameters())))
    return {name: buffer for name, buffer in model.named_buffers() if is_dense(buffer) and memory_of(buffer) in weights}


def sharded_parameters(modules: TaskModules) -> dict[str, Tensor]:
    """Finds the parameters that are cut by rows, under all their names. The others stay whole on every rank.

    Those are scalars, what the task holds outside of a module, and the weights of recurrent layers, which cuDNN moves.
    """
    recurrent = (module for module in modules.modules() if isinstance(module, nn.RNNBase))
    whole = {*modules.held.parameters(recurse=False), *(each for layer in recurrent for each in layer.parameters())}
    stored = modules.model.state_dict(keep_vars=True) | modules.held_state_dict()
    named = dict(modules.named_parameters(remove_duplicate=False))
    whole |= {parameter for name, parameter in modules.named_parameters() if stored.get(name) is not parameter}
    return {
        name: parameter
        for name, parameter in named.items()
        if parameter not in whole and parameter.ndim and parameter.numel()
        if parameter.is_floating_point() and parameter.layout == torch.strided
    }


def gathered_blocks(modules: TaskModules) -> list[nn.Module]:
    """Lists the blocks whose weights are gathered only while they run. All else is gathered for a whole pass.

    A block that shares a layer with the rest of the model is left to the rest.
    """
    roots = (modules.model, *modules.held.children())
    blocks = list(dict.fromkeys(block for root in roots for block in _blocks_in(root)))
    parts = [set(block.modules()) for block in blocks] + [set(_outside(root, set(blocks))) for root in roots]
    uses = Counter(module for part in parts for module in part if list(module.parameters(recurse=False)))
    return [
        block
        for block in blocks
        if type(block).forward is not nn.Module.forward and all(uses[module] <= 1 for module in block.modules())
    ]


def rows_of(rank: int, ranks: int, rows: int) -> slice:
    """Returns a rank's rows of a parameter, as FSDP2 cuts them. The last ranks may get fewer, or none."""
    most = math.ceil(rows / ranks)
    return slice(min(rank * most, rows), min((rank + 1) * most, rows))


def _blocks_in(root: nn.Module) -> list[nn.Module]:
    """Takes the classes that `_no_split_modules` names, as a model from transformers has it, or else any blocks."""
    lists = [getattr(module, "_no_split_modules", None) for module in root.modules()]
    if all(names is None for names in lists):
        return list(blocks_of(root))
    classes = {name for names in lists for name in names or ()}
    named = list(_members_named(root, classes))
    return named or (list(blocks_of(root)) if classes else [])


def _members_named(module: nn.Module, classes: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict) and type(child).__name__ in classes:
            yield child
        else:
            yield from _members_named(child, classes)


def _outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in blocks:
        yield module
        for child in module.children():
            yield from _outside(child, blocks)
