"""A trained language model at work: next-token probabilities, scores and samples, in time linear in the length."""

import copy
import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.data.tokenizers.base import Tokenizer

_TOKENS_AT_ONCE = 256


@dataclass(frozen=True)
class State:
    """What a model has read. It never changes, so it can be kept and continued in several ways."""

    log_probabilities: Tensor
    """Of the next token."""
    recent: tuple[int, ...]
    """The tokens that a model with a limited context attends to."""
    memory: Any
    """Recurrent state, or keys and values."""

    @property
    def probabilities(self) -> Tensor:
        return self.log_probabilities.exp()


class LanguageModel:
    """When a transformer's context is full, it goes on from the later half. Text is given and returned forwards."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, window: int, reverse: bool) -> None:
        self.model, self.tokenizer, self.vocabulary, self._reverse = model, tokenizer, tokenizer.vocabulary, reverse
        self._recurrent = getattr(model, "recurrent", False)
        pretrained = getattr(model.config, "max_position_embeddings", None) if _is_huggingface(model) else None
        self.context: int = pretrained or window

    def encode(self, text: str) -> list[int]:
        """In the order that the model reads."""
        return self.tokenizer.encode(text)[:: -1 if self._reverse else 1]

    def read(self, text: str | Sequence[int] = "", state: State | None = None) -> State:
        """The state after this text or these ids. Without a `state`, it starts as a new document does."""
        ids = self.encode(text) if isinstance(text, str) else list(text)
        for _, after in self._feed(ids if state else [self.tokenizer.end, *ids], state):
            state = after
        assert state is not None
        return state

    def token_scores(self, text: str | Sequence[int], state: State | None = None) -> list[tuple[str, float]]:
        """Each token with its natural log-probability, in the order that they are read."""
        ids, state = self.encode(text) if isinstance(text, str) else list(text), state or self.read()
        scores = [float(state.log_probabilities[index]) for index in ids[:1]]
        for rows, _ in self._feed(ids[:-1], state):
            targets = torch.tensor(ids[len(scores) : len(scores) + len(rows)], device=rows.device)
            scores += rows.gather(1, targets[:, None]).flatten().tolist()
        return [(self.tokenizer.decode([index]), score) for index, score in zip(ids, scores, strict=True)]

    def generate(
        self, prompt: str, length: int, temperature: float = 0.8, top_k: int | None = None, top_p: float | None = None
    ) -> str:
        """The prompt and `length` more tokens: after it, or before it if the model reads backwards."""
        state = self.read(ids := self.encode(prompt))
        for _ in range(length):
            ids.append(draw(state.log_probabilities.cpu().double(), temperature, top_k, top_p))
            ((_, state),) = self._feed(ids[-1:], state, is_shared=False)
        return self.tokenizer.decode(ids[:: -1 if self._reverse else 1])

    def _feed(self, ids: list[int], state: State | None, is_shared: bool = True) -> Iterator[tuple[Tensor, State]]:
        """For each stretch of `ids`, the log-probabilities after each of its tokens, and the state after all."""
        recent, memory = (state.recent, state.memory) if state else ((), None)
        done = 0
        while done < len(ids):
            again: tuple[int, ...] = ()
            if len(recent) == self.context:
                again = recent = recent[self.context - self.context // 2 :]
                memory = None
            fresh = tuple(ids[done : done + min(_TOKENS_AT_ONCE, self.context - len(recent))])
            logits, memory = self._extend(recent, again + fresh, memory, is_shared)
            recent, done = () if self._recurrent else recent + fresh, done + len(fresh)
            rows = logits[0, -len(fresh) :, : len(self.vocabulary)].float().log_softmax(1)
            yield rows, State(rows[-1].clone(), recent, memory)

    @functools.cached_property
    def _cache_name(self) -> str:
        """transformers renamed it within version 5."""
        return "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"

    @torch.no_grad()
    def _extend(
        self, recent: tuple[int, ...], fed: tuple[int, ...], memory: Any, is_shared: bool
    ) -> tuple[Tensor, Any]:
        model: Any = self.model
        device = next(model.parameters()).device
        tokens = torch.tensor([fed], device=device)
        if self._recurrent or hasattr(model, "with_cache"):
            logits, memory = (model if self._recurrent else model.with_cache)(tokens, memory)
            return logits, memory
        if _is_huggingface(model):  # It writes into its cache.
            name = self._cache_name
            output = model(tokens, **{name: copy.deepcopy(memory) if is_shared else memory}, use_cache=True)
            return output.logits, getattr(output, name)
        return logits_of(model, torch.tensor([recent + fed if memory else fed], device=device)), True


def logits_of(model: nn.Module, tokens: Tensor) -> Tensor:
    logits: Tensor = model(tokens, use_cache=False).logits if _is_huggingface(model) else model(tokens)
    return logits


def draw(logits: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> int:
    """`top_p` keeps the fewest likeliest tokens that have that much of the probability that `top_k` leaves."""
    if temperature == 0 or logits.isnan().any():
        return int(logits.argmax())
    best, ids = (
        logits.topk(min(top_k or len(logits), len(logits))) if top_k or top_p else (logits, torch.arange(len(logits)))
    )
    shares = ((best - best.max()) / temperature).softmax(0)
    if top_p:
        shares = shares * (shares.cumsum(0) - shares < top_p)
    return int(ids[torch.multinomial(shares, 1)])


def _is_huggingface(model: nn.Module) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(model, "config")
