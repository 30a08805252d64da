"""Decides from the settings and the task whether the steps can be replayed as CUDA graphs."""

import torch

from raytrain.config.section import Custom
from raytrain.config.settings import Config
from raytrain.engine.step.compiling import uses_cuda_graphs
from raytrain.engine.step.snapshot import MutableState
from raytrain.rng import CPU
from raytrain.tasks.modules import TaskModules
from raytrain.tasks.task import Task

NO_GPU = "this run has no GPU"


def obstacle(config: Config, state: MutableState) -> str | None:
    """Names what keeps the steps eager, if anything does."""
    train = config.train
    modules = state.root
    task = modules.task
    if train.shard_model:
        return "train.shard_model has the workers exchange weights in the midst of each pass"
    if train.activation_checkpointing:
        return "train.activation_checkpointing saves memory, and a graph would take more"
    if uses_cuda_graphs(train.compile):
        return f"train.compile={train.compile} makes graphs of its own, which train.compile=true does not"
    if any(isinstance(config.optimizer.for_phase(phase.name), Custom) for phase in task.phases()):
        return "an optimizer of your own takes its learning rate as a Python number"
    if not task.capturable:
        if isinstance(config.task, Custom):
            return "your task does not set capturable = True"
        if config.task.references():
            return "task.augmentation is your own code, which only a task of your own can declare capturable"
        if config.model.package:
            return f"a model from {config.model.package} is not known to be capturable"
        return "your model does not set capturable = True"
    if state.task_state() or state.extra_state():
        return "the task or its model has state that is neither a parameter nor a buffer"
    if any(tensor.layout is not torch.strided for tensor in (*modules.parameters(), *modules.buffers())):
        return "the model has a sparse tensor"
    return None


def require_capturable(config: Config, task: Task) -> None:
    """Refuses a run that demands graphs, where the driver can already tell that it will get none."""
    if config.train.cuda_graphs is not True:
        return
    state = MutableState(TaskModules(task), CPU)
    if reason := obstacle(config, state) or (NO_GPU if _lacks_gpu(config) else None):
        raise refusal(config, reason)


def refusal(config: Config, reason: str) -> Exception:
    return config.mistake("train.cuda_graphs", f"is true, but {reason}. Set it to auto, to train without graphs.")


def _lacks_gpu(config: Config) -> bool:
    is_here = config.cluster.launcher in ("local", "torchrun")
    return config.cluster.gpus_per_worker == 0 or (is_here and not torch.cuda.is_available())
