"""A trained language model at work: next-token probabilities, scores and samples, in time linear in the length."""

import copy
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from raytrain.tasks.typed_text import TypedText

_Item = TypeVar("_Item")

_TOKENS_AT_ONCE = 256
# Text that follows is taken to change no more tokens than these.
_UNSETTLED_TOKENS = 16
# A lone space, in byte-level vocabularies and in SentencePiece's.
_SPACES = ("Ġ", "▁")


@dataclass(frozen=True)
class State:
    """What a model has read. It never changes, so it can be kept and continued in several ways."""

    log_probabilities: Tensor
    """Of the next token."""
    recent: tuple[int, ...]
    """The tokens that a model with a limited context attends to."""
    memory: Any
    """Recurrent state, or keys and values."""
    last: tuple[int, ...] = ()
    """The last few tokens of the current document, which decide how more text is tokenized."""

    @property
    def probabilities(self) -> Tensor:
        return self.log_probabilities.exp()


class LanguageModel:
    """When a transformer's context is full, it goes on from the later half. Text is given and returned forwards."""

    def __init__(self, model: nn.Module, text: TypedText, window: int, reverse: bool) -> None:
        self.model = model
        self.text = text
        self.tokenizer = text.tokenizer
        self.vocabulary = text.tokenizer.vocabulary
        self._reverse = reverse
        self._recurrent = getattr(model, "recurrent", False)
        most = getattr(model.config, "max_position_embeddings", None) if _is_huggingface(model) else None
        # A model that started from nothing has learnt no position beyond the window.
        self.context: int = most if most and getattr(model, "pretrained", True) else min(window, most or window)
        self.end_tokens: set[int] = set()
        """Those that end what the model writes."""
        if text.ending != "running line":
            self.end_tokens = {self.tokenizer.end, *getattr(model, "end_tokens", ())}

    def encode(self, text: str) -> list[int]:
        """In the order that the model reads."""
        return self._turned(self.text.encode(text))

    def read(self, text: str | Sequence[int] = "", state: State | None = None) -> State:
        """The state after this text or these ids. Without a `state`, it starts as a new document does."""
        ids = self._ids(text, state)
        for _, after in self._feed(ids if state else [self.tokenizer.end, *ids], state):
            state = after
        assert state is not None
        return state

    def token_scores(self, text: str | Sequence[int], state: State | None = None) -> list[tuple[str, float]]:
        """Each token with its natural log-probability, in the order that they are read."""
        state = state or self.read()
        ids = self._ids(text, state)
        scores = [float(state.log_probabilities[index]) for index in ids[:1]]
        for rows, _ in self._feed(ids[:-1], state):
            targets = torch.tensor(ids[len(scores) : len(scores) + len(rows)], device=rows.device)
            scores += rows.gather(1, targets[:, None]).flatten().tolist()
        return [(self.tokenizer.decode([index]), score) for index, score in zip(ids, scores, strict=True)]

    def line_scorer(self, context: str, end: bool) -> Callable[[str, str], list[tuple[str, float]]]:
        """Gives `token_scores` for a line, after `context` and a context of its own.

        They are tokenized in one piece, as in training. A token that lies across the seam counts with the line.
        """
        settled = self.encode(context)[:-_UNSETTLED_TOKENS]
        shared = self.read(settled)
        line_break = "\n" if end and self.text.ending == "file" else ""
        end_token = [self.tokenizer.end] if end and not line_break else []

        def scores(line: str, own_context: str) -> list[tuple[str, float]]:
            before = self.encode(self.text.joined(self._turned([context, own_context])))
            ids = self.encode(self.text.joined(self._turned([context, own_context, line, line_break])))
            given = [index for index, _ in itertools.takewhile(_are_equal, zip(before, ids, strict=False))]
            state = self.read(given[len(settled) :], shared) if given[: len(settled)] == settled else self.read(given)
            return self.token_scores([*ids[len(given) :], *end_token], state)

        return scores

    def generate(
        self,
        prompt: str,
        length: int,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: bool = True,
    ) -> str:
        """The prompt and at most `length` more tokens: after it, or before it if the model reads backwards.

        With `stop`, it ends at one of `end_tokens`, which is left out.
        """
        ids = self.encode(prompt)
        # Training joined a space to the word after it. So a last space is taken back, and the first token brings it.
        ends_in_space = bool(ids) and prompt.endswith(" ") and self.vocabulary[ids[-1]] in _SPACES
        space = self.vocabulary[ids.pop()] if ends_in_space and length and not self._reverse else ""
        state = self.read(ids)
        for count in range(length):
            chances = state.log_probabilities.cpu().double()
            if space and not count:
                chances[torch.tensor([not token.startswith(space) for token in self.vocabulary])] = -math.inf
            index = draw(chances, temperature, top_k, top_p)
            if stop and index in self.end_tokens:
                break
            ids.append(index)
            ((_, state),) = self._feed([index], state, is_shared=False)
        return self.tokenizer.decode(self._turned(ids))

    def _turned(self, items: list[_Item]) -> list[_Item]:
        """From the order of the text to the order that the model reads, or back."""
        return items[::-1] if self._reverse else items

    def _ids(self, text: str | Sequence[int], state: State | None) -> list[int]:
        if not isinstance(text, str):
            return list(text)
        return self.text.encode_after(state.last, text) if state and not self._reverse else self.encode(text)

    def _feed(self, ids: list[int], state: State | None, is_shared: bool = True) -> Iterator[tuple[Tensor, State]]:
        """For each stretch of `ids`, the log-probabilities after each of its tokens, and the state after all."""
        recent, memory = (state.recent, state.memory) if state else ((), None)
        last = state.last if state else ()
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
            for index in fresh[-_UNSETTLED_TOKENS:]:
                last = () if index == self.tokenizer.end else (*last, index)[-_UNSETTLED_TOKENS:]
            yield rows, State(rows[-1].clone(), recent, memory, last)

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


def _are_equal(pair: tuple[int, int]) -> bool:
    return pair[0] == pair[1]


def _is_huggingface(model: nn.Module) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(model, "config")
