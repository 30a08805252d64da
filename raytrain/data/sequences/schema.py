"""The schemas of chats, preferences and texts, and the tensors that a task gets of each."""

import functools
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

from raytrain.data.arrays import Array, Columns, ragged
from raytrain.data.batches.ragged import Collation, Width, padded
from raytrain.data.batches.tokens import IGNORE_INDEX
from raytrain.data.labels import MultiLabel
from raytrain.data.prepared.schema import Schema
from raytrain.data.sequences.templates import ChatTemplate
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.tokenizers.subword import SubwordTokenizer


@dataclass(frozen=True)
class SequenceSchema(Schema):
    """This holds the tokenizer of rows that vary in length."""

    tokenizer: Tokenizer
    config: dict[str, Any]
    """The tokenizer's special tokens and chat template, as in a tokenizer_config.json."""
    max_length: int

    @functools.cached_property
    def pad(self) -> int:
        token = self.config.get("pad_token")
        return self.tokenizer.vocabulary.index(token) if token else self.tokenizer.end

    def collation(self) -> Collation:
        """Pads rows on the right, under the names that transformers' models take."""
        return Collation(self.padded, self.max_length)

    def padded(self, rows: Columns, width: Width) -> Columns:
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        return {**self.tokenizer.facts(), "max_length": self.max_length}

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {**values, "kind": self.kind, "tokenizer": self.tokenizer.to_json()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        values = {**values, "tokenizer": Tokenizer.from_json(values["tokenizer"])}
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    def _inputs(self, tokens: Array, width: Width, prefix: str = "") -> Columns:
        return {
            f"{prefix}input_ids": padded(tokens, width, self.pad),
            f"{prefix}attention_mask": padded(ragged(map(np.ones_like, tokens)), width, 0),
        }


@dataclass(frozen=True)
class ChatSchema(SequenceSchema):
    """A chat's row has `tokens`, and `trained`, which marks those that the loss covers."""

    kind = "chat"
    prefixes: ClassVar[tuple[str, ...]] = ("",)
    """What the columns of each of a row's conversations begin with."""
    tokenizer: SubwordTokenizer
    stop_tokens: list[str]
    """The tokens at which its model stops generating."""

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.config, self.tokenizer.special_tokens(), self.stop_tokens, self.tokenizer.start())

    def padded(self, rows: Columns, width: Width) -> Columns:
        columns: Columns = {}
        for prefix in self.prefixes:
            columns |= self._inputs(rows[f"{prefix}tokens"], width, prefix)
            is_trained = padded(rows[f"{prefix}trained"], width, 0)
            columns[f"{prefix}labels"] = np.where(is_trained, columns[f"{prefix}input_ids"], IGNORE_INDEX)
        return columns


class PreferenceSchema(ChatSchema):
    """A preference's row has a chat's columns twice, with `chosen_` and with `rejected_` before their names."""

    kind = "preferences"
    prefixes = ("chosen_", "rejected_")


@dataclass(frozen=True)
class TextsSchema(SequenceSchema):
    """A text's row has `tokens`, and its `label` or its `target` tokens.

    A subword tokenizer joins a pair into one sequence, and may add `types`. With words, the second is in `pair`.
    """

    kind = "texts"
    text_columns: list[str]
    answer_column: str
    answers: str
    """What that column holds: classes, numbers or texts."""
    classes: list[str]
    class_counts: list[int]
    multi_label: MultiLabel | None
    mean: float
    """The mean of the training rows' numbers."""

    def encode(self, texts: list[tuple[str, ...]]) -> tuple[Columns, Array]:
        """Returns the columns of these texts or pairs, and which of them were cut."""
        tokenizer = self.tokenizer
        if not isinstance(tokenizer, SubwordTokenizer):
            words = [[tokenizer.encode_document(text) or [tokenizer.end] for text in row] for row in texts]
            sides = (self._ragged([ids[: self.max_length] for ids in side]) for side in zip(*words, strict=True))
            is_cut = np.array([max(map(len, row)) > self.max_length for row in words])
            return dict(zip(("tokens", "pair"), sides, strict=False)), is_cut
        encodings = tokenizer.encode_inputs([row[0] if len(row) == 1 else row for row in texts], self.max_length)
        columns = {"tokens": self._ragged([encoding.ids or [tokenizer.end] for encoding in encodings])}
        if len(texts[0]) == 2 and "token_type_ids" in self.config.get("model_input_names", ()):
            columns["types"] = ragged(np.array(encoding.type_ids, "u1") for encoding in encodings)
        return columns, np.array([bool(encoding.overflowing) for encoding in encodings])

    def padded(self, rows: Columns, width: Width) -> Columns:
        columns = self._inputs(rows["tokens"], width)
        if "types" in rows:
            columns["token_type_ids"] = padded(rows["types"], width, 0)
        if "pair" in rows:
            columns |= self._inputs(rows["pair"], width, "pair_")
        if "target" in rows:
            columns["labels"] = padded(rows["target"], width, IGNORE_INDEX)
        if "label" in rows:
            columns["labels"] = rows["label"]
        return columns

    def inputs_of(self, texts: list[tuple[str, ...]]) -> Columns:
        """Returns what a trained model takes for these texts or pairs."""
        return self.collation()(self.encode(texts)[0])

    def facts(self) -> dict[str, Any]:
        return super().facts() | ({"class_count": len(self.classes)} if self.classes else {})

    def summary(self) -> dict[str, Any]:
        columns = {"text_columns": self.text_columns, "answer_column": self.answer_column}
        return super().facts() | columns | ({"classes": self.classes} if self.classes else {})

    def labels(self) -> tuple[str, list[str]] | None:
        return ("label", self.classes) if self.classes else None

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "multi_label": self.multi_label and vars(self.multi_label)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return super().from_json({**values, "multi_label": MultiLabel.from_json(values["multi_label"])})

    def _ragged(self, rows: list[list[int]]) -> Array:
        return ragged(self.tokenizer.columns(ids)["tokens"] for ids in rows)
