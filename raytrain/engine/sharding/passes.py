"""Runs a task's code on a sharded model, and keeps the ranks in step while they gather its blocks.

Before each block the ranks tell each other which one they want. Without gradients they may differ, so one can go on
generating while the others only lend their rows. In training they must agree.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from raytrain.engine.checksum import checksum
from raytrain.engine.sharding.shards import ModelShards, Unit
from raytrain.errors import InputError
from raytrain.tasks.task import Loss

T = TypeVar("T")

_uncompiled: Callable[[T], T] = torch.compiler.disable
_AS_ONE = "Or name other blocks by their classes in the model's _no_split_modules, where [] gathers it all at once."


class Passes:
    """Is the only way to run a sharded model. All ranks must call its methods together."""

    def __init__(self, shards: ModelShards) -> None:
        self.shards = shards
        self._is_watching = False
        self._group = shards.group
        self._stage: Literal["between", "inference", "forward", "backward"] = "between"
        self._calls: list[Unit] = []
        self._calls_of_batch: list[Unit] | None = None
        self._on_finished: Callable[[Unit], None] = lambda _: None
        self._checksums: dict[Unit, list[Tensor]] = {}
        self._is_written = False
        for block in shards.blocks:
            block.module.register_forward_pre_hook(partial(self._before_gather, block), prepend=True)
            block.module.register_forward_pre_hook(partial(self._after_gather, block))
            block.module.register_forward_hook(partial(self._before_release, block), prepend=True)
            block.module.register_forward_hook(_without_views, prepend=True)
            block.module.register_forward_hook(self._after_forward)

    def infer(self, call: Callable[[], T]) -> T:
        """Runs code that needs no gradients, and then lends this rank's rows until all ranks are done."""

        def run() -> T:
            result = call()
            while wanted := self._wanted(None):
                self._lend(wanted, None)
            return result

        with self._pass("inference"):
            return self._within_root(run)

    def begin_batch(self) -> None:
        """All its slices must run the same blocks, even on one rank, or the run could not go on with more."""
        self._calls_of_batch = None

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Holds one slice's `forward` and `backward`."""
        self._calls = []
        with self._pass("forward"):
            yield
        if any(parameter.grad is not None for parameter in self.shards.parameters.values()):
            raise _refusal(
                "a parameter that is used through a reference of its own. Read it from its module each time."
            )

    def forward(self, compute: Callable[[], Loss]) -> Loss:
        loss = self._within_root(compute)
        if isinstance(loss, Loss):
            if any(isinstance(leaf, DTensor) for leaf in tree_leaves((loss.total, dict(loss.terms)))):
                raise _reading_refusal()
            has_gradient = getattr(loss.total, "requires_grad", False)
            *wanted, some, none = self._tell(None, has_gradient, not has_gradient)
            if any(wanted) or (some and none) or self._calls_of_batch not in (None, self._calls):
                raise _branching_refusal()
            self._calls_of_batch = self._calls
        return loss

    def backward(self, run: Callable[[], None], on_finished: Callable[[Unit], None]) -> None:
        """Reports each unit once, as soon as its gradients are complete, and in the same order on all ranks."""
        units = [self.shards.root, *self._calls, *self.shards.blocks]
        self._first_calls = {unit: self._calls.index(unit) for unit in dict.fromkeys(self._calls)}
        self._unfinished = list(dict.fromkeys(units))
        self._on_finished = on_finished
        self._stage = "backward"
        run()
        while self._unfinished:
            on_finished(self._unfinished.pop())
        if any(slot.gathered is not None and slot.gathered.grad is not None for unit in units for slot in unit.slots):
            raise _reading_refusal()

    @contextlib.contextmanager
    def elementwise(self, hook: str) -> Iterator[None]:
        """Lets a hook change the weights where they lie, as an average does. It must not look across their rows."""
        with self.shards.distributed(), _RowwiseMode(hook), _explained(partial(_hook_refusal, hook)):
            yield
        for parameter, distributed in ((slot.own, slot.distributed) for slot in self.shards.slots):
            parameter.requires_grad = distributed.requires_grad

    @contextlib.contextmanager
    def read_only(self, hook: str | None = None) -> Iterator[None]:
        """Refuses any write to a sharded weight in the block, which would be lost, or reach only one rank's rows.

        That reads all the weights several times more. A `hook` that runs on one rank may not reduce them either.
        """
        parameters = list(dict.fromkeys(self.shards.parameters.values()))
        before = list(map(checksum, parameters))
        was_watching = self._is_watching
        self._is_watching = True
        with _RowwiseMode(hook) if hook else contextlib.nullcontext():
            yield
        self._is_watching = was_watching
        if self._group.any(self._is_written or not all(map(Tensor.equal, before, map(checksum, parameters))))[0]:
            raise _refusal("weights that are written while the model runs or is evaluated. Change them in after_step.")

    @contextlib.contextmanager
    def _pass(self, stage: Literal["inference", "forward"]) -> Iterator[None]:
        self._stage = stage
        try:
            with self.shards.distributed(), _explained(_reading_refusal):
                yield
                self.shards.root.module.reshard()
        finally:
            self._stage = "between"

    def _within_root(self, call: Callable[[], T]) -> T:
        root = self.shards.root
        results = []

        def run() -> None:
            self._after_gather(root)
            results.append(call())
            self._before_release(root)

        root.module(run)
        return results[0]

    @_uncompiled
    def _before_gather(self, block: Unit, *_: Any) -> None:
        if self._stage == "between":
            raise _refusal("a task that runs its model outside of loss, evaluate, samples and after_evaluation.")
        if self._stage == "inference":
            self._lend(self._wanted(block), block)
        elif self._stage == "forward":
            self._calls.append(block)
            if sum(self._tell(block, False, False)) > 1:
                raise _branching_refusal()

    @_uncompiled
    def _after_gather(self, unit: Unit, *_: Any) -> None:
        for slot in unit.slots:
            slot.gathered = slot.current()
        if self._is_watching and self._stage != "backward":
            self._checksums[unit] = [checksum(slot.current()) for slot in unit.slots]

    @_uncompiled
    def _before_release(self, unit: Unit, *_: Any) -> None:
        if before := self._checksums.pop(unit, None):
            self._is_written |= not all(map(Tensor.equal, before, (checksum(slot.current()) for slot in unit.slots)))

    @_uncompiled
    def _after_forward(self, _: Any, __: Any, output: Any) -> None:
        if self._stage != "backward":  # Otherwise the block is being recomputed.
            for leaf in tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.requires_grad:
                    leaf.register_hook(partial(self._reach, len(self._calls) - 1))

    def _reach(self, call: int, _: Tensor) -> None:
        """Notes that autograd has come back to a call's output. It runs the newest nodes first, so the rest is done."""
        if self._stage != "backward":
            raise _refusal("a task that takes gradients by itself, as an attack or a gradient penalty does.")
        for unit in reversed([unit for unit in self._unfinished if self._first_calls.get(unit, -1) > call]):
            self._unfinished.remove(unit)
            self._on_finished(unit)

    def _tell(self, block: Unit | None, *flags: bool) -> list[bool]:
        with self._group.tracker.waiting():
            return self._group.any(*(each is block for each in self.shards.blocks), *flags)

    def _wanted(self, block: Unit | None) -> list[Unit]:
        blocks = self.shards.blocks
        return [each for each, is_wanted in zip(blocks, self._tell(block), strict=True) if is_wanted] if blocks else []

    def _lend(self, wanted: list[Unit], own: Unit | None) -> None:
        for block in wanted if wanted != [own] else ():
            block.module.unshard()
            if block is not own:
                block.module.reshard()


class _RowwiseMode(TorchFunctionMode):
    """Refuses any operation whose result is not cut as the weights are, since its rounding would depend on the cuts."""

    def __init__(self, hook: str) -> None:
        super().__init__()
        self._hook = hook

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(leaf, DTensor) and leaf.placements != (Shard(0),) for leaf in tree_leaves(result)):
            raise _hook_refusal(self._hook)
        return result


@_uncompiled
def _without_views(_: Any, __: Any, output: Any) -> Any:
    """Copies the views among a block's results. A write to one would drop the hook that gathers the block again."""

    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad and leaf._is_view()

    if not any(map(is_view, tree_leaves(output))):
        return output
    return tree_map(lambda leaf: leaf.clone() if is_view(leaf) else leaf, output)


@contextlib.contextmanager
def _explained(refusal: Callable[[], InputError]) -> Iterator[None]:
    """Names the cause when torch meets a parameter that is not gathered. It gives that error no type."""
    try:
        yield
    except (RuntimeError, AssertionError, NotImplementedError) as error:
        if "DTensor" not in str(error):
            raise
        raise refusal() from error


def _reading_refusal() -> InputError:
    return _refusal(f"a block's weights being used outside of that block's forward. Use them in it. {_AS_ONE}")


def _branching_refusal() -> InputError:
    return _refusal(f"slices that run different blocks, as with LayerDrop. Run every block for every slice. {_AS_ONE}")


def _hook_refusal(hook: str) -> InputError:
    return _refusal(
        f"a task whose {hook} needs a weight as a whole. Only elementwise work on weights is possible there."
    )


def _refusal(what: str) -> InputError:
    return InputError(f"train.shard_model cannot take {what} Or train with train.shard_model=false.")
