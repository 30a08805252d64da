"""A task's model together with the other modules and parameters that the task holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from raytrain.models.lora import is_base
from raytrain.tasks.task import Phase, Task

HELD = "task"


class TaskModules(nn.Module):
    """Presents all of them as one module. The model's tensors keep their names, and the others begin with `task.`."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model = task.model
        self.held = nn.Module()
        self.task: Task
        vars(self)["task"] = task  # A task may itself be a module, and must not become a child.
        of_model = set(map(id, (*task.model.modules(), *task.model.parameters())))
        for name, item in _members("", vars(task), set()):
            if id(item) in of_model:
                continue
            if isinstance(item, nn.Module):
                self.held._modules[name] = item
            else:
                self.held._parameters[name] = item

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        memo = set()
        yield from self.model.named_modules(memo, "", remove_duplicate)
        yield from self.held.named_modules(memo, HELD, remove_duplicate)

    def held_state_dict(self) -> dict[str, Any]:
        """Returns the state of what is held, less the model's own tensors, which a held wrapper would list again."""
        of_model = set(map(id, (*self.model.parameters(), *self.model.buffers())))
        state = self.held.state_dict(prefix=f"{HELD}.", keep_vars=True)
        return {name: item for name, item in state.items() if id(item) not in of_model}

    def base(self) -> set[str]:
        """Names the parameters that `model.lora` has frozen. No phase has them."""
        return {name for name, parameter in self.model.named_parameters() if is_base(parameter)}

    def members_of(self, phase: Phase) -> list[nn.Module]:
        """Lists the modules whose parameters a phase trains.

        A phase of the whole model also trains what the task holds, unless that is in evaluation mode, as a teacher is.
        """
        members = list(phase.module.modules())
        if phase.module is self.model:
            members += [module for module in self.held.modules() if module.training]
        return members


def _members(path: str, item: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Finds the modules and the trainable tensors in nested dicts, lists and tuples."""
    if id(item) in seen:
        return
    seen.add(id(item))
    is_trainable = isinstance(item, Tensor) and item.is_leaf and item.requires_grad
    if is_trainable or isinstance(item, nn.Module | nn.Parameter):
        yield path, item
    elif isinstance(item, Mapping | list | tuple):
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            if not isinstance(value, str | int | float):
                yield from _members(f"{path}.{key}".lstrip("."), value, seen)
