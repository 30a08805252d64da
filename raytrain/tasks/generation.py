"""Generates and scores text with a trained language model, in time linear in the length."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from raytrain.data.sequences.conversations import Conversation
from raytrain.data.sequences.schema import ChatSchema
from raytrain.data.text.documents import BadRecord
from raytrain.errors import InputError
from raytrain.tasks import huggingface
from raytrain.tasks.huggingface_cache import CacheUse, find_cache_use
from raytrain.tasks.prompts import PromptEncoder

_Item = TypeVar("_Item")

_CHUNK_TOKENS = 256
# Text that is appended is taken to change the tokenization of at most this many tokens before it.
_UNSTABLE_TOKENS = 16
# A lone space, in byte-level vocabularies and in SentencePiece's.
_SPACES = ("Ġ", "▁")


@dataclass(frozen=True)
class State:
    """Holds what a model has read. It never changes, so it can be kept and continued in several ways."""

    log_probabilities: Tensor
    """The natural log-probabilities (vocabulary,) of the next token."""
    attended: tuple[int, ...]
    """The tokens in the context of a model that is not recurrent."""
    cache: Any
    """The recurrent state, or the keys and values."""
    tail: tuple[int, ...] = ()
    """The last few tokens of the current document, which decide how more text is tokenized."""

    @property
    def probabilities(self) -> Tensor:
        return self.log_probabilities.exp()


class LanguageModel:
    """Pairs a model with its tokenizer, to read, score and generate text.

    When a transformer's context is full, it goes on from the later half. Text is given and returned forwards, even if
    the model reads backwards.
    """

    def __init__(self, model: nn.Module, encoder: PromptEncoder, window: int, reverse: bool) -> None:
        self.model = model
        self.tokenizer = encoder.tokenizer
        self.vocabulary = encoder.tokenizer.vocabulary
        self._encoder = encoder
        self._reverse = reverse
        self._recurrent = getattr(model, "recurrent", False)
        self._cache_use: CacheUse | None = None
        self.context = window
        """The most tokens that the model attends to."""
        if huggingface.is_huggingface(model) and (positions := huggingface.position_limit(model)):
            # A model that was trained from scratch has learnt no position beyond the window.
            self.context = positions if getattr(model, "pretrained", True) else min(window, positions)
        self.end_tokens: set[int] = set()
        """The ids at which generation stops."""
        if encoder.ending != "running line":
            self.end_tokens = {self.tokenizer.end, *getattr(model, "end_tokens", ())}

    def encode(self, text: str) -> list[int]:
        """Tokenizes text, in the order in which the model reads it."""
        return self._reorder(self._encoder.encode(text))

    def read(self, text: str | Sequence[int] = "", state: State | None = None) -> State:
        """Returns the state after this text or these ids. Without a `state`, it starts as a new document does."""
        ids = self._ids(text, state)
        return self._state_after(ids if state else [self.tokenizer.end, *ids], state)

    def token_scores(self, text: str | Sequence[int], state: State | None = None) -> list[tuple[str, float]]:
        """Lists each token with its natural log-probability, in the order in which they are read."""
        state = state or self.read()
        ids = self._ids(text, state)
        if not ids:
            return []
        scores = [float(state.log_probabilities[ids[0]])]
        for predictions, _ in self._feed(ids[:-1], state):
            targets = torch.tensor(ids[len(scores) : len(scores) + len(predictions)], device=predictions.device)
            scores += predictions.gather(1, targets[:, None]).flatten().tolist()
        return [(self.tokenizer.decode([token]), score) for token, score in zip(ids, scores, strict=True)]

    def line_scorer(self, context: str, end: bool) -> Callable[[str, str], list[tuple[str, float]]]:
        """Reads `context` once, and returns a function that gives `token_scores` for a line after a context of its own.

        Both contexts and the line are tokenized in one piece, as in training. A token that spans the boundary counts
        with the line. With `end`, the end of the line is scored too.
        """
        prefix = self.encode(context)[:-_UNSTABLE_TOKENS]
        prefix_state = self.read(prefix)
        line_break = "\n" if end and self._encoder.ending == "file" else ""

        def scores(line: str, line_context: str) -> list[tuple[str, float]]:
            ids = self.encode(self._encoder.join(self._reorder([context, line_context, line, line_break])))
            given = self.encode(self._encoder.join(self._reorder([context, line_context])))
            while ids[: len(given)] != given:  # The line has changed how the context's end is tokenized.
                given.pop()
            is_cached = given[: len(prefix)] == prefix
            state = self.read(given[len(prefix) :], prefix_state) if is_cached else self.read(given)
            if end and not line_break:
                ids.append(self.tokenizer.end)
            return self.token_scores(ids[len(given) :], state)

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
        """Returns the prompt and at most `length` more tokens: after it, or before it if the model reads backwards.

        With `stop`, it ends at one of `end_tokens`, which is left out.
        """
        ids = self.encode(prompt)
        # Training joined a space to the word after it. So a last space is taken back, and the first token brings it.
        ends_in_space = bool(ids) and prompt.endswith(" ") and self.vocabulary[ids[-1]] in _SPACES
        space = ""
        if ends_in_space and length and not self._reverse:
            space = self.vocabulary[ids.pop()]
        state = self.read(ids)
        if space:
            lacks_space = torch.tensor([not entry.startswith(space) for entry in self.vocabulary])
            state = replace(state, log_probabilities=state.log_probabilities.cpu().masked_fill(lacks_space, -math.inf))
        ids += self._sample(state, length, temperature, top_k, top_p, stop)
        return self.tokenizer.decode(self._reorder(ids))

    def _sample(
        self, state: State, length: int, temperature: float, top_k: int | None, top_p: float | None, stop: bool
    ) -> Iterator[int]:
        """Draws the tokens that follow a state, which it uses up."""
        for _ in range(length):
            token = sample_token(state.log_probabilities.cpu().double(), temperature, top_k, top_p)
            if stop and token in self.end_tokens:
                return
            yield token
            _, state = next(self._feed([token], state, copy_cache=False))

    def _reorder(self, items: list[_Item]) -> list[_Item]:
        """Converts between the order of the text and the order in which the model reads."""
        return items[::-1] if self._reverse else items

    def _ids(self, text: str | Sequence[int], state: State | None) -> list[int]:
        if not isinstance(text, str):
            return list(text)
        return self._encoder.encode_after(state.tail, text) if state and not self._reverse else self.encode(text)

    def _state_after(self, ids: list[int], state: State | None) -> State:
        for _, next_state in self._feed(ids, state):
            state = next_state
        assert state is not None
        return state

    def _feed(self, ids: list[int], state: State | None, copy_cache: bool = True) -> Iterator[tuple[Tensor, State]]:
        """Reads `ids` in chunks. For each it yields log-probabilities (chunk, vocabulary) and the state after it."""
        attended = state.attended if state else ()
        cache = state.cache if state else None
        tail = state.tail if state else ()
        done = 0
        while done < len(ids):
            if len(attended) == self.context:
                attended = attended[self.context - self.context // 2 :]
                cache = None
            chunk = tuple(ids[done : done + min(_CHUNK_TOKENS, self.context - len(attended))])
            # Without a cache, the model reads its whole context again.
            start = 0 if cache is None else len(attended)
            logits, cache = self._forward(attended[start:] + chunk, start, cache, copy_cache)
            done += len(chunk)
            if not self._recurrent:
                attended += chunk
            for token in chunk[-_UNSTABLE_TOKENS:]:
                tail = () if token == self.tokenizer.end else (*tail, token)[-_UNSTABLE_TOKENS:]
            predictions = logits[0, -len(chunk) :, : len(self.vocabulary)].float().log_softmax(1)
            yield predictions, State(predictions[-1].clone(), attended, cache, tail)

    @torch.no_grad()
    def _forward(self, ids: tuple[int, ...], start: int, cache: Any, copy_cache: bool) -> tuple[Tensor, Any]:
        """Returns logits (1, time, vocabulary) and the next cache, which is None for a model that keeps none."""
        model: Any = self.model
        tokens = torch.tensor([ids], device=next(model.parameters()).device)
        if self._recurrent:
            logits, cache = model(tokens, cache)
        elif hasattr(model, "with_cache"):
            logits, cache = model.with_cache(tokens, cache)
        elif huggingface.is_huggingface(model):
            self._cache_use = self._cache_use or find_cache_use(model, len(self.vocabulary), self.context)
            logits, cache = self._cache_use.forward(model, tokens, start, cache, copy_cache)
        else:
            logits = model(tokens)
        return logits, cache


class ChatModel(LanguageModel):
    """Answers a user's prompt, in the chat template that it was trained with."""

    def __init__(self, model: nn.Module, schema: ChatSchema) -> None:
        super().__init__(model, PromptEncoder(schema.tokenizer, "record"), schema.max_length, reverse=False)
        self._schema = schema

    def generate(
        self,
        prompt: str,
        length: int,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: bool = True,
        system: str = "",
    ) -> str:
        """Returns only the answer. A `system` prompt takes the place of the template's own."""
        messages = [{"role": "system", "content": system}] if system else []
        try:
            text = self._schema.template.prompt([*messages, {"role": "user", "content": prompt}])
        except BadRecord as problem:
            raise InputError(f"The prompt cannot be used: {problem}.") from None
        return self.answer(self.encode(text), length, temperature, top_k, top_p, stop)

    def answer(
        self,
        ids: list[int],
        length: int,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: bool = True,
    ) -> str:
        """Returns what follows the tokens of a rendered prompt."""
        return self.tokenizer.decode(self._sample(self._read_prompt(ids), length, temperature, top_k, top_p, stop))

    def line_scorer(self, context: str, end: bool) -> Callable[[str, str], list[tuple[str, float]]]:
        """Scores each line as the assistant's answer to its contexts."""

        def scores(line: str, line_context: str) -> list[tuple[str, float]]:
            messages = [{"role": "user", "content": context + line_context}, {"role": "assistant", "content": line}]
            documents = self._schema.template.documents(Conversation(messages, []))
            for ids, mask in self._schema.tokenizer.encode_with_masks(documents):
                start = mask.index(True)
                stop = start + sum(mask) - (not end)
                return self.token_scores(ids[start:stop], self._read_prompt(ids[:start]))
            return []

        return scores

    def _read_prompt(self, ids: list[int]) -> State:
        """Reads it with no token before it, since a template begins a text in its own way."""
        return self._state_after(ids or [self.tokenizer.end], None)


def sample_token(logits: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> int:
    """Draws a token from logits (vocabulary,). Nucleus sampling by `top_p` applies to what `top_k` leaves."""
    if temperature == 0 or logits.isnan().any():
        return int(logits.argmax())
    ids = torch.arange(len(logits))
    if top_k or top_p:
        logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probabilities = ((logits - logits.max()) / temperature).softmax(0)
    if top_p:
        probabilities[probabilities.cumsum(0) - probabilities >= top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1)])
