"""Supervised fine-tuning on the assistant's turns of chats."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from raytrain.config.sequences import ChatSettings
from raytrain.config.tasks import CausalSettings
from raytrain.data.arrays import Columns, lengths_of, ragged
from raytrain.data.batches.ragged import Collation, Width, padded
from raytrain.data.batches.tokens import IGNORE_INDEX
from raytrain.data.sequences.schema import ChatSchema
from raytrain.errors import InputError
from raytrain.tasks.generation import ChatModel
from raytrain.tasks.huggingface import first_setting
from raytrain.tasks.language import NextTokenPrediction
from raytrain.tasks.readers import Readout, reader_for
from raytrain.tasks.task import Loss, Review, Sample, Slice, Task


class ChatTask(Task):
    """Trains a causal model on whole conversations, and shows how it answers."""

    def __init__(self, model: nn.Module, settings: CausalSettings, schema: ChatSchema, data: ChatSettings) -> None:
        super().__init__(model)
        self.language_model = ChatModel(model, schema)
        self._prefixes = schema.prefixes
        self._sample_tokens = settings.sample_tokens
        context = min(self.language_model.context, getattr(model, "context", schema.max_length))
        if schema.max_length > context:
            raise InputError(
                f"The model reads {context:,} tokens at most, and rows may be longer. Set task.window to that."
            )
        self.reader = reader_for(model, len(schema.tokenizer.vocabulary), schema.max_length, data.pack)
        self.cannot_pack = data.pack and not self.reader.packs

    def collation(self, padding: Collation) -> Collation:
        packs = self.reader.packs and not padding.steady
        collation = replace(padding, arrange=partial(arrange, self._prefixes, packs, padding.steady), packs=packs)
        if packs and (width := first_setting(self.model, ("hidden_size",))):
            # The FLOPs are equal at 6 times the width, and attention's run at about half the rate of a linear layer's.
            return replace(collation, costly_length=3 * width)
        return collation

    def samples(self, review: Review) -> dict[str, Sample]:
        """Answers the first prompt of the split."""
        if not self._sample_tokens or review.example is None:
            return {}
        rows = review.example
        first_trained = int(rows["trained"][rows["targets"] != IGNORE_INDEX][0])
        prompt = rows["inputs"][0, : first_trained + 1].tolist()
        model = self.language_model
        return {"sample": model.tokenizer.decode(prompt) + model.answer(prompt, self._sample_tokens)}


class ChatModelling(ChatTask, NextTokenPrediction):
    """Trains by the cross-entropy of the assistant's tokens. No other token reaches the output layer."""

    def cross_entropy(self, readout: Readout, rows: Slice) -> Loss:
        features = trained_features(readout, rows)[None]
        return super().cross_entropy(Readout(features, readout.head), rows)


def trained_features(readout: Readout, rows: Slice) -> Tensor:
    """Returns the features (targets, width) that predict a slice's targets."""
    return readout.features.flatten(0, 1).index_select(0, rows["trained"])


def arrange(prefixes: Sequence[str], packs: bool, steady: bool, rows: Columns, width: Width) -> Columns:
    """Makes a slice of the rows' conversations, each up to its last trained token.

    `inputs` is (conversations, time), or packed (1, tokens) with `positions`. Each of the `targets` has its place
    among the flattened inputs in `trained`, and its conversation in `owners`.
    """
    inputs = []
    labels = []
    for prefix in prefixes:
        for tokens, is_trained in zip(rows[f"{prefix}tokens"], rows[f"{prefix}trained"], strict=True):
            last = np.flatnonzero(is_trained)[-1]
            inputs.append(tokens[:last].astype(np.int64))
            labels.append(np.where(is_trained, tokens.astype(np.int64), IGNORE_INDEX)[1 : last + 1])
    lengths = lengths_of(ragged(inputs))
    if packs:
        columns = {
            "lengths": lengths.astype(object),  # As objects they stay on the host, where attention needs them.
            "inputs": np.concatenate(inputs)[None],
            "positions": np.concatenate(list(map(np.arange, lengths)))[None],
        }
        targets = np.concatenate(labels)
        owners = np.arange(len(inputs)).repeat(lengths)
    else:
        columns = {"inputs": padded(ragged(inputs), width, 0)}
        time = np.arange(columns["inputs"].shape[1])
        columns["mask"] = (time < lengths[:, None]).astype(np.int64)
        targets = padded(ragged(labels), width, IGNORE_INDEX).ravel()
        owners = np.arange(len(inputs)).repeat(len(time))
    trained = np.arange(len(targets)) if steady else np.flatnonzero(targets != IGNORE_INDEX)
    return {**columns, "trained": trained, "targets": targets[trained], "owners": owners[trained]}
