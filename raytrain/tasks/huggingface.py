"""What next-token prediction needs to know of a causal language model from transformers, of whichever family."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.data.sequences.tokenizers import POSITION_LIMITS
from raytrain.errors import InputError, TrainingError
from raytrain.extras import quiet_transformers
from raytrain.rng import generators_restored
from raytrain.tasks.task import evaluation_mode

_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "moe_topk", "moe_k")
_TRIAL_TOKENS = 8


def is_huggingface(model: nn.Module) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(model, "config")


def position_limit(model: Any) -> int | None:
    """Returns the most tokens that the model can read at once, if its config has a limit."""
    limit = first_setting(model, POSITION_LIMITS)
    if limit is None or limit < 1:
        return None
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return int(limit - module.padding_idx - 1)  # As in RoBERTa, positions count on from the padding's.
    return limit


def has_auxiliary_loss(model: Any) -> bool:
    """Tells whether the config adds to the cross-entropy: by the routers' switch, or by another loss's coefficient."""
    settings = vars(_text_config(model))
    coefficients = [value for key, value in settings.items() if "loss" in key and "aux_loss" not in key]
    is_weighted = any(isinstance(value, int | float) and value > 0 for value in coefficients)
    return is_weighted or bool(settings.get("output_router_logits"))


class AuxiliaryLoss:
    """Gets whatever a family's own forward pass adds to the cross-entropy, such as a balancing loss or a z-loss.

    The model is given labels while its `loss_function` returns zero, so the loss that comes out is that addition alone.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # A wrapper, such as PEFT's, would not pass the replacement on to the model within it.
        owners: list[Any] = [module for module in model.modules() if hasattr(type(module), "loss_function")]
        with quiet_transformers():
            self._originals = [(owner, owner.loss_function) for owner in owners]
        # Left to the first call, these changes to the model would make torch.compile give that call other kernels.
        self._restore()
        install_capturing_hooks(model)

    def __call__(self, tokens: Tensor, **options: Any) -> Any:
        """Returns the model's output, whose `loss` is the addition to the mean loss, with its coefficients."""
        calls = []

        def zero(*_: Any, **__: Any) -> Tensor:
            calls.append(True)
            return torch.zeros((), device=tokens.device)

        try:
            for owner, _ in self._originals:
                owner.loss_function = zero
            output = self._model(tokens, labels=tokens, **options)
        finally:
            self._restore()
        if not calls:
            raise TrainingError(
                f"{type(self._model).__name__} has an auxiliary loss in its config, and task lm cannot tell it from "
                "the cross-entropy. Compute that with self.loss_function, or name a task of your own."
            )
        return output

    def _restore(self) -> None:
        for owner, original in self._originals:
            owner.loss_function = original


def install_capturing_hooks(model: nn.Module) -> None:
    """Does now what transformers does when the model is first asked for its hidden states or its routers' logits."""
    from transformers.utils.output_capturing import maybe_install_capturing_hooks

    for module in model.modules():
        if hasattr(type(module), "loss_function"):
            maybe_install_capturing_hooks(module.base_model)  # type: ignore[arg-type]


def weights_per_token(model: Any) -> float:
    """Counts the weights in the matrices that multiply one token: not those of other experts, or of a vision tower."""
    is_composite = is_huggingface(model) and _text_config(model) is not model.config
    parts = [model.get_decoder(), model.get_output_embeddings()] if is_composite else [model]
    chosen = first_setting(model, _EXPERTS_PER_TOKEN)
    total = 0.0
    for module in nn.ModuleList(filter(None, parts)).modules():
        for parameter in module.parameters(recurse=False):
            if chosen and parameter.ndim == 3 and len(parameter) == getattr(module, "num_experts", None):
                total += chosen * parameter[0].numel()
            elif parameter.ndim > 1 and not isinstance(module, nn.Embedding):
                total += parameter.numel()
    return total


def attention_widths(model: Any) -> int:
    """Adds up the widths of the layers that attend to every earlier token, which a state space layer does not."""
    config = _text_config(model)
    if not first_setting(model, ("num_attention_heads",)):
        return 0
    recurrent = sum(kind in ("linear_attention", "conv") for kind in getattr(config, "layer_types", None) or ())
    layers = first_setting(model, ("num_hidden_layers",)) or 0
    return (layers - recurrent) * (first_setting(model, ("hidden_size",)) or 0)


def require_causal(model: Any, vocabulary_size: int, window: int) -> None:
    """Refuses a model that next-token prediction cannot train. Every run builds its task on a CPU first."""
    if model.device.type != "cpu":
        return
    with trials(model):
        objection = _objection(model, vocabulary_size, window)
    if objection:
        raise InputError(
            f"model.name is a {model.config.model_type} model that {objection}, so task lm cannot train it. "
            "Change its config with model.args, name another model, or name a task of your own."
        )


@contextlib.contextmanager
def trials(model: Any) -> Iterator[None]:
    """Lets the block run the model with `try_on`, and leaves it as training needs it."""
    versions = [parameter._version for parameter in model.parameters()]
    with quiet_transformers(), torch.no_grad(), generators_restored(model.device):
        with evaluation_mode(model):
            yield
        if versions != [parameter._version for parameter in model.parameters()]:
            # RWKV rescales its weights for inference, and takes that back in its next pass in training mode.
            model(torch.zeros(1, 2, dtype=torch.int64, device=model.device), use_cache=False)


def trial_tokens(model: Any, vocabulary_size: int, window: int) -> Tensor:
    length = max(2, min(window, _TRIAL_TOKENS))
    return torch.arange(-length, 0, device=model.device)[None] % vocabulary_size


def are_close(first: Tensor, second: Tensor, roundings: int = 4) -> bool:
    """Whether logits differ by no more than some roundings of their type, or in fp32 by a few digits."""
    tolerance = max(1e-4, roundings * torch.finfo(first.dtype).eps)
    return not (second - first).abs().max() > tolerance * first.abs().max()


def _objection(model: nn.Module, vocabulary_size: int, window: int) -> str | None:
    """Runs the model on a few tokens, and says why next-token prediction would not train it as transformers does."""
    tokens = trial_tokens(model, vocabulary_size, window)
    layers = list(model.modules())
    try:
        logits = try_on(model, tokens).logits
    except Exception as error:  # A family may raise anything for an input that it misses.
        if torch.cuda.is_available():  # It may have kernels that run only there.
            return None
        reason = " ".join(str(error).split()).rstrip(".")
        return f"fails on tokens alone ({type(error).__name__}: {reason})"
    if list(model.modules()) != layers:
        return "replaces its own layers as it runs"
    if logits.shape[:-1] != tokens.shape:
        return "does not give one prediction for each token"
    # An expert multiplies all of its tokens at once. So rounding can differ, and in one text may even change a route.
    if all(_reads_ahead(model, text, vocabulary_size) for text in (tokens, tokens.flip(1))):
        return "reads the tokens that it is to predict"
    if not has_auxiliary_loss(model) and _has_another_loss(model, tokens, logits[0]):
        return "has a loss other than the next token's cross-entropy"
    return None


def _reads_ahead(model: nn.Module, tokens: Tensor, vocabulary_size: int) -> bool:
    half = tokens.shape[1] // 2
    changed = torch.cat([tokens[:, :half], (tokens[:, half:] - 1) % vocabulary_size], 1)
    before, after = (try_on(model, text).logits[:, :half] for text in (tokens, changed))
    return not are_close(before, after)


def _has_another_loss(model: nn.Module, tokens: Tensor, logits: Tensor) -> bool:
    """Compares the model's loss with the cross-entropy. Most families shift their labels, and older ones do not."""
    try:
        loss = try_on(model, tokens, labels=tokens).loss.item()
    except Exception:  # Then a plain script would have to take the cross-entropy of the logits too.
        return False
    entropies = [F.cross_entropy(logits[:-1].float(), tokens[0, 1:]), F.cross_entropy(logits.float(), tokens[0])]
    tolerance = max(1e-5, torch.finfo(logits.dtype).eps) * (1 + loss)
    return all(abs(entropy.item() - loss) > tolerance for entropy in entropies)


def try_on(model: Any, tokens: Tensor, **inputs: Any) -> Any:
    """Runs the model with the same random numbers at each call, since some draw them in evaluation too."""
    with torch.random.fork_rng(devices=[]):
        return model(tokens, use_cache=False, **inputs)


def _text_config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def first_setting(model: Any, names: tuple[str, ...]) -> int | None:
    """Reads a number that families name in several ways. Where layers differ in it, it is the first layer's."""
    config = _text_config(model)
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[0]
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), None)
