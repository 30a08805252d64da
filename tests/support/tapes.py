"""CUDA graphs for a CPU: a tape of torch's operators, replayed on the same memory with the same Python values."""

import contextlib
import random

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from raytrain.engine.step import capturable, replay

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
UNDISPATCHED = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.Tensor.__array__)


def waits(operator, args):
    """Says whether this call would make the host wait for a GPU."""
    if operator.overloadpacket in INDEXING:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    if (
        operator is aten.lift_fresh.default
    ):  # It has been made from Python's numbers, and would be copied from the host.
        return args[0].ndim > 0
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


class NoConversions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in UNDISPATCHED:
            raise RuntimeError(f"{function} is a synchronizing operation")
        return function(*args, **(kwargs or {}))


class Watch(TorchDispatchMode):
    """Fails on any read of a value."""

    allowed = ()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator not in self.allowed and waits(operator, args):
            raise RuntimeError(f"{operator} is a synchronizing operation")
        return self.call(operator, args, kwargs or {})

    def call(self, operator, args, kwargs):
        return operator(*args, **kwargs)


@contextlib.contextmanager
def reads_forbidden():
    watch = Watch()
    watch.allowed = [aten.lift_fresh.default]  # A slice arrives this way. A tape allows it nowhere.
    with NoConversions(), watch:
        yield


class Tape(Watch):
    """Stands in for a CudaGraph. A capture must run the operators, so it then takes back what they have written."""

    def __init__(self):
        super().__init__()
        self.entries = []
        self.overwritten = []

    def call(self, operator, args, kwargs):
        if operator.is_view or torch.Tag.inplace_view in operator.tags or operator.namespace != "aten":
            return operator(*args, **kwargs)
        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        for each in operator._schema.arguments:
            if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_"):
                written = [tensor for tensor in tree_leaves(named.get(each.name)) if tensor is not None]
                self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]
        result = operator(*args, **kwargs)
        aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
        self.entries.append((operator, torch.is_grad_enabled(), *aliases))
        return result

    @contextlib.contextmanager
    def capturing(self):
        try:
            with torch.random.fork_rng(), NoConversions(), self:
                yield
        finally:
            while self.overwritten:
                tensor, values = self.overwritten.pop()
                tensor.data.copy_(values)

    @contextlib.contextmanager
    def branch(self, index):
        self.entries.append(index)
        yield

    def join(self):
        pass

    def replay(self, seeds):
        for entry in self.entries:
            if isinstance(entry, int):
                torch.default_generator.manual_seed(seeds[entry])
                continue
            operator, has_grad, args, kwargs, result = entry
            with torch.set_grad_enabled(has_grad):
                fresh = operator(*args, **kwargs)
            for target, source in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != source.data_ptr():
                    target.copy_(source)


class Tapes:
    """Stands in for CudaGraphs."""

    spare = 1 << 40, 0

    def __init__(self, device):
        pass

    @staticmethod
    def run_on(device):
        return True

    def spare_bytes(self):
        return self.spare

    def host_generators(self):
        return random.getstate(), repr(np.random.get_state()[1:3])

    def new(self, slices):
        return Tape()

    def tidy_up(self):
        pass

    def limit_lead(self):
        pass


def use_tapes(set_attribute=setattr):
    set_attribute(replay, "CudaGraphs", Tapes)
    set_attribute(capturable, "_lacks_gpu", lambda config: False)
