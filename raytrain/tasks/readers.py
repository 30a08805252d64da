"""Runs any causal language model on a slice, and stops before its output layer wherever that can be done."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raytrain.tasks import huggingface, packing
from raytrain.tasks.cross_entropy import Head
from raytrain.tasks.signature import Signature
from raytrain.tasks.task import Slice

_FEATURES_ONLY = {"output_hidden_states": True, "logits_to_keep": 1}
_SMALL_LOGIT = 2.0**-10
_HUGE_LOGIT = 1e6


class Readout(NamedTuple):
    """This is what a model makes of a slice's tokens."""

    features: Tensor
    """(rows, time, width)"""
    head: Head
    carry: Any = None
    auxiliary_loss: Tensor | None = None
    """What the model's family adds to the mean cross-entropy."""


class Reader:
    """Reads with a model that maps tokens to logits, or with `recurrent = True` tokens and a state to both.

    If its `forward` takes `apply_output=False`, it then leaves out its last layer, `output`.
    """

    packs = False
    """Whether it takes a slice's documents as one sequence."""
    has_auxiliary_loss = False

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = model
        self._options = {"apply_output": False} if "apply_output" in Signature(model).names else {}

    def __call__(self, rows: Slice, with_auxiliary_loss: bool = False) -> Readout:
        model = self._model
        carry = None
        if getattr(model, "recurrent", False):
            features, carry = model(rows["inputs"], rows.carry, **self._options)
        else:
            features = model(rows["inputs"], **self._options)
        return Readout(features, output_head(model.output) if self._options else Head.of_logits(features), carry)


class HuggingFaceReader(Reader):
    """Reads with a model from transformers. A few tokens show how its family ends, and whether it can be packed.

    The findings go into the model's architecture, so that every attempt of a run computes in the same way.
    """

    def __init__(self, model: Any, vocabulary_size: int, window: int, wants_packing: bool) -> None:
        self._model = model
        if getattr(model, "untried", False):
            huggingface.require_causal(model, vocabulary_size, window)
        self.has_auxiliary_loss = huggingface.has_auxiliary_loss(model)
        self._auxiliary = huggingface.AuxiliaryLoss(model) if self.has_auxiliary_loss else None
        self._longest_without_mask = packing.longest_without_mask(model)
        tokens = huggingface.trial_tokens(model, vocabulary_size, window)
        found = getattr(model, "architecture", {}).setdefault("trials", {})
        with huggingface.trials(model):
            if "ending" not in found:
                found["ending"] = self._find_ending(tokens)
            if wants_packing and "packs" not in found:
                found["packs"] = packing.keeps_documents_apart(model, tokens)
        self._ending = found["ending"]
        self.packs = wants_packing and found["packs"]
        if self.packs:
            packing.enable_packing(model)
        if self._ending:  # Left to the first call, this would make torch.compile give that call other kernels.
            huggingface.install_capturing_hooks(model)

    def __call__(self, rows: Slice, with_auxiliary_loss: bool = False) -> Readout:
        options: dict[str, Any] = {"use_cache": False, **(_FEATURES_ONLY if self._ending else {})}
        auxiliary = self._auxiliary if with_auxiliary_loss else None
        if "positions" in rows:
            options |= packing.packed_options(rows["lengths"].tolist(), rows["positions"], self._longest_without_mask)
        elif auxiliary and "mask" in rows:  # Padding comes last, so only a balancing loss would see it.
            options["attention_mask"] = rows["mask"]
        output = (auxiliary or self._model)(rows["inputs"], **options)
        addition = output.loss if auxiliary else None
        if not self._ending:
            return Readout(output.logits, Head.of_logits(output.logits), None, addition)
        layer = self._model.get_output_embeddings()
        head = output_head(layer)
        if self._ending != {"scale": 1, "cap": None}:
            head = head._replace(project=partial(_capped, layer, **self._ending))
        return Readout(output.hidden_states[-1].to(layer.weight.dtype), head, None, addition)

    def _find_ending(self, tokens: Tensor) -> dict[str, Any] | None:
        """Returns the scale and the soft cap that the family puts on its output layer, or None if it does more.

        The layer's result is replaced by known values, so the model's weights play no part.
        """
        model = self._model
        calls = []

        def probe(_: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
            values = torch.linspace(-100, 100, logits.shape[-1], device=logits.device)
            values[:2] = values.new_tensor([_SMALL_LOGIT, _HUGE_LOGIT])
            calls.append((inputs[0], values))
            return values.expand(logits.shape).clone()

        try:
            layer = model.get_output_embeddings()
            with layer.register_forward_hook(probe):
                whole = huggingface.try_on(model, tokens).logits[0, -1].float()
                short = huggingface.try_on(model, tokens, **_FEATURES_ONLY)
            (features, values), _ = calls
            if short.logits.shape[1] != 1 or not short.hidden_states[-1].to(features.dtype).equal(features):
                return None
            if self._auxiliary:
                added = self._auxiliary(tokens, use_cache=False).loss
                if not added.allclose(self._auxiliary(tokens, use_cache=False, **_FEATURES_ONLY).loss, 1e-6, 0):
                    return None
            scale = float(whole[0]) / _SMALL_LOGIT
            scale = 1 if abs(scale - 1) < 1e-6 else scale
            cap = float(whole[1]) if whole[1] < scale * _HUGE_LOGIT / 2 else None
            expected = _capped(torch.alias_copy, values, scale, cap)
            fits = len(values) == layer.out_features and torch.allclose(expected, whole, rtol=1e-5, atol=1e-5)
        except Exception:  # A family may raise anything for an argument that it does not know.
            return None
        return {"scale": scale, "cap": cap} if fits else None


def reader_for(model: nn.Module, vocabulary_size: int, window: int, wants_packing: bool = False) -> Reader:
    if huggingface.is_huggingface(model):
        return HuggingFaceReader(model, vocabulary_size, window, wants_packing)
    return Reader(model)


def output_head(layer: Any) -> Head:
    return Head(layer, layer.out_features)


def _capped(layer: Callable[[Tensor], Tensor], features: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = layer(features) * scale
    return logits if cap is None else (logits / cap).tanh() * cap
