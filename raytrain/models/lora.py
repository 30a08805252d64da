"""Low-rank adapters (Hu et al., 2021): adding them to any model through PEFT, and merging them into its weights."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from raytrain.config.models import LoraSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.deferred import computed, replacing
from raytrain.extras import import_peft
from raytrain.nested import Tensors

ADAPTER = "default"
"""PEFT's name for a model's one adapter."""
DOWN = f".lora_A.{ADAPTER}.weight"
UP = f".lora_B.{ADAPTER}.weight"
BASE_LAYER = ".base_layer."
"""PEFT puts this between the name of an adapted layer and those of its own tensors."""


def add_adapters(model: nn.Module, settings: LoraSettings) -> None:
    """Adapts the model in place, and freezes the rest of it. What trains is in fp32, and the base keeps its type."""
    peft = import_peft()
    from raytrain.models.lora_layer import speed_up

    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise SettingError("lora", "cannot adapt a model with lazy modules. Give those their sizes.")
    if any(isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer) for module in model.modules()):
        raise SettingError("lora", "is set, and the model has adapters already. Build it without them.")
    trained = nn.ModuleList(map(model.get_submodule, trained_in_full(model, settings)))
    in_full = set(trained.modules())
    targets = _targets(model, settings, in_full)
    with warnings.catch_warnings(action="ignore"):  # PEFT warns that it transposes for GPT-2's Conv1D.
        peft.inject_adapter_in_model(peft_config(settings, "|".join(map(re.escape, targets))), model)
    trained.requires_grad_()
    base = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    for parameter in base:
        vars(parameter)["is_lora_base"] = True
    _widen_trained(model, set(trained.parameters()), max(base, key=Tensor.numel))
    speed_up(model)
    if getattr(getattr(model, "config", None), "model_type", None) == "reformer":
        cast(Any, model).enable_input_require_grads()  # Its reversible layers have no gradients otherwise.
    for module in model.modules():
        if getattr(module, "track_running_stats", False) and module not in in_full:
            module.eval()
        # torch's fused inference reads the layers' weights itself, and so would skip the adapters. A hook turns it off.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.register_forward_pre_hook(_do_nothing)
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def peft_config(settings: LoraSettings, targets: str | list[str], **others: Any) -> Any:
    alpha = settings.scale * settings.rank
    return import_peft().LoraConfig(
        r=settings.rank,
        lora_alpha=round(alpha) if abs(alpha - round(alpha)) < 1e-9 else alpha,
        lora_dropout=settings.dropout,
        target_modules=targets,
        **others,
    )


def is_base(parameter: Tensor) -> bool:
    """Whether `add_adapters` has frozen it, and the task's constructor has not thawed it."""
    return getattr(parameter, "is_lora_base", False) and not parameter.requires_grad


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def trained_in_full(model: nn.Module, settings: LoraSettings) -> list[str]:
    """Names the outermost modules that train without an adapter."""
    names = [name for name, module in model.named_modules() if name and list(module.parameters())]
    chosen = {*getattr(model, "new_modules", ()), *_matching(settings.trainable, names, "trainable")}
    return [name for name in names if name in chosen and not any(name.startswith(f"{other}.") for other in chosen)]


def merge_adapters(weights: Tensors, scale: float, transposed: Collection[str]) -> Tensors:
    """Returns the weights of the model without adapters that computes the same. Each is rounded to its type once.

    `transposed` names the layers whose weight is (inputs, outputs).
    """
    merged = {name.replace(BASE_LAYER, "."): tensor for name, tensor in weights.items() if not is_adapter(name)}

    def merge(layer: str, weight: Tensor) -> Tensor:
        update = computed(weights[layer + UP]) @ computed(weights[layer + DOWN])
        return (weight + scale * (update.T if layer in transposed else update)).to(weight.dtype)

    for layer in (name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)):
        merged[f"{layer}.weight"] = replacing(merged[f"{layer}.weight"], partial(merge, layer))
    return merged


def merge_in_place(model: nn.Module, scale: float) -> None:
    """Turns an adapted model into a plain one, with all that has trained in the type of its base."""
    layers = adapted_layers(model)
    dtype = next(iter(layers.values())).base_layer.weight.dtype
    for name, layer in layers.items():
        weights = merge_adapters(layer.state_dict(prefix="layer."), scale, ["layer"] if layer.fan_in_fan_out else [])
        layer.base_layer.weight.data = weights["layer.weight"]
        model.set_submodule(name, layer.base_layer)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.is_floating_point():
            parameter.data = parameter.to(dtype)


def _targets(model: nn.Module, settings: LoraSettings, trained: set[nn.Module]) -> list[str]:
    """Names the layers to adapt. A tied one is never among them, since merging would change both its uses."""
    from transformers.pytorch_utils import Conv1D

    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    layers = {
        name: module
        for name, module in model.named_modules()
        if name and (isinstance(module, Conv1D) or _is_linear(module)) and module not in trained
        if uses[id(module.weight)] <= 1 and not _is_bypassed(model, name)
    }
    if settings.include:
        return _matching(settings.include, list(layers), "include")
    head = _language_head(model)
    if not (targets := [name for name, module in layers.items() if module is not head]):
        raise SettingError("lora", "finds no linear layer to adapt in this model. Remove it.")
    return targets


def _is_linear(module: nn.Module) -> bool:
    """Whether it computes what nn.Linear does. A subclass may be a router, or mask its weight, so it is tried."""
    if not isinstance(module, nn.Linear):
        return False
    if type(module).forward is nn.Linear.forward:
        return True
    draw = partial(torch.randint, -2, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    weights = {name: draw(parameter.shape) for name, parameter in module.named_parameters(recurse=False)}
    inputs = draw((1, 2, module.in_features))
    try:
        outputs = torch.func.functional_call(module, weights, inputs)
        return bool(outputs.equal(F.linear(inputs, weights["weight"], weights.get("bias"))))
    except Exception:
        return False


def _is_bypassed(model: nn.Module, name: str) -> bool:
    """Whether its owner reads its weight without calling it, as torch's attention and Mamba's kernels do."""
    owner_name, _, own_name = name.rpartition(".")
    owner = model.get_submodule(owner_name)
    is_state_space = hasattr(owner, "A_log") and hasattr(owner, "D")
    return own_name == "out_proj" and (is_state_space or isinstance(owner, nn.MultiheadAttention))


def _language_head(model: Any) -> nn.Module | None:
    if hasattr(model, "get_output_embeddings"):
        head: nn.Module | None = model.get_output_embeddings()
        return head
    has_tokens = isinstance(getattr(model, "embedding", None), nn.Embedding)
    output = getattr(model, "output", None)
    return output if has_tokens and getattr(output, "out_features", None) == model.embedding.num_embeddings else None


def _matching(patterns: list[str], names: list[str], key: str) -> list[str]:
    """Keeps the names of which a pattern matches some whole parts. A pattern that matches none is refused."""
    found = set()
    for pattern in patterns:
        matches = {name for name in names if pattern == "all-linear" or fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            ends = {name.rpartition(".")[2] for name in names}
            advice = suggestion(pattern, [end for end in ends if not end.isdecimal()] or names)
            raise SettingError(f"lora.{key}", f"has {pattern!r}, which matches no module that it can take. {advice}")
        found |= matches
    return [name for name in names if name in found]


def _widen_trained(model: nn.Module, in_full: set[nn.Parameter], base: Tensor) -> None:
    """Turns half-precision parameters that train into fp32. Their modules still take and give the type of `base`."""
    narrow = {parameter for parameter in model.parameters() if parameter.requires_grad and parameter.itemsize < 4}
    for module in model.modules():
        if any(parameter in narrow and parameter in in_full for parameter in module.parameters(recurse=False)):
            module.register_forward_pre_hook(_cast_inputs)
            module.register_forward_hook(partial(_cast_outputs, base))
    for parameter in narrow:
        parameter.data = parameter.float()


def _cast_inputs(_: nn.Module, inputs: Iterable[Any]) -> Any:
    return _cast(inputs, torch.float32)


def _cast_outputs(base: Tensor, _: nn.Module, __: Any, outputs: Any) -> Any:
    return _cast(outputs, base.dtype)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values)


def _do_nothing(*_: Any) -> None:
    pass
