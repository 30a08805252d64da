"""Continues a text from the cache of a Hugging Face model, in a way that is seen to work for its family."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.rng import generators_restored

_PREFIX_TOKENS = 3
_TRIAL_TOKENS = 8


@dataclass(frozen=True)
class CacheUse:
    """Says how a model is called with its cache. Called in another way, some families give wrong logits silently."""

    name: str | None = None
    """The argument and the output that hold the cache. Without one, the model reads its whole context at each call."""
    takes_positions: bool = False
    """Whether it is told the positions, which Bamba does not count on from its cache."""
    takes_chunks: bool = False
    """Whether several tokens may follow a cache at once. Mamba would forget its state."""

    def forward(self, model: nn.Module, tokens: Tensor, start: int, cache: Any, keep_cache: bool) -> tuple[Tensor, Any]:
        """Returns the logits of tokens (1, time) that follow the `start` tokens in `cache`, and the next cache."""
        if self.name is None:
            return model(tokens, use_cache=False).logits, None
        if keep_cache:  # The model writes into the one that it is given.
            cache = copy.deepcopy(cache)
        logits = []
        for piece in [tokens] if cache is None or self.takes_chunks else tokens.split(1, dim=1):
            positions = {"position_ids": _positions(piece, start)} if self.takes_positions else {}
            output = model(piece, use_cache=True, **{self.name: cache}, **positions)
            cache = output[self.name]
            logits.append(output.logits)
            start += piece.shape[1]
        return torch.cat(logits, 1), cache


@torch.no_grad()
def find_cache_use(model: nn.Module, vocabulary_size: int, context: int) -> CacheUse:
    """Finds the quickest use of the cache that gives the logits of reading a short text at once."""
    device = next(model.parameters()).device
    tokens = torch.arange(-min(_TRIAL_TOKENS, context), 0, device=device)[None] % vocabulary_size
    # The first sample of each attempt comes here, and must draw what it would have drawn without the trial.
    with torch.autocast(device.type, enabled=False), generators_restored(device):
        expected = model(tokens, use_cache=False).logits
        try:
            output = model(tokens, use_cache=True)
            name = next(name for name in ("cache", "state") if output.get(name) is not None)
            by_token = CacheUse(name, _counts_from_zero(model, tokens, expected))
            rounding = _error(by_token, model, tokens, expected)
        except Exception:  # The family returns no cache, or fails with its own.
            return CacheUse()
        if rounding > max(0.05, 32 * torch.finfo(expected.dtype).eps):
            return CacheUse()
        by_chunk = replace(by_token, takes_chunks=True)
        try:
            return by_chunk if _error(by_chunk, model, tokens, expected) <= 4 * rounding + 1e-6 else by_token
        except Exception:
            return by_token


def _counts_from_zero(model: nn.Module, tokens: Tensor, expected: Tensor) -> bool:
    """Tells whether the model takes positions and numbers them from 0, which RoBERTa does not."""
    try:
        return bool(model(tokens, use_cache=False, position_ids=_positions(tokens, 0)).logits.equal(expected))
    except Exception:
        return False


def _error(use: CacheUse, model: nn.Module, tokens: Tensor, expected: Tensor) -> float:
    """Measures how far the logits that follow a cache are from the expected ones, as a share of their deviation."""
    _, cache = use.forward(model, tokens[:, :_PREFIX_TOKENS], 0, None, keep_cache=False)
    logits, _ = use.forward(model, tokens[:, _PREFIX_TOKENS:], _PREFIX_TOKENS, cache, keep_cache=True)
    return float((logits - expected[:, _PREFIX_TOKENS:]).abs().max() / expected.std())


def _positions(tokens: Tensor, start: int) -> Tensor:
    return torch.arange(start, start + tokens.shape[1], device=tokens.device)[None]
