"""Next-token prediction."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.data import TokenSettings
from raytrain.config.section import SettingError
from raytrain.config.tasks import LanguageSettings
from raytrain.data.batches.base import Batches, Lanes, LaneSizes
from raytrain.data.batches.mixing import MixedStreams, MixedWindows
from raytrain.data.batches.tokens import (
    IGNORE_INDEX,
    ParallelStreams,
    ReversedTokens,
    ShuffledWindows,
    TokenSequence,
    VariableStreams,
    stream_lanes,
    window_lanes,
)
from raytrain.data.prepared.split import Split
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.tasks import huggingface
from raytrain.tasks.generation import LanguageModel
from raytrain.tasks.prompts import PromptEncoder
from raytrain.tasks.task import Loss, Mode, Review, Sample, Slice, Task

_BLOCK_CLASSES = 128


class LanguageModelling(Task):
    """Trains a model that maps tokens (batch, time) to logits (batch, time, vocabulary) for the next token.

    A model with `recurrent = True` maps tokens and a state to logits and the next state, which becomes the carry.
    """

    unit = "tokens"
    metrics: Mapping[str, Mode] = {"loss": "min", "perplexity": "min", "accuracy": "max"}

    def __init__(
        self,
        model: nn.Module,
        settings: LanguageSettings,
        schema: Tokenizer,
        data: TokenSettings | None = None,
    ) -> None:
        super().__init__(model)
        self.settings = settings
        self.recurrent = getattr(model, "recurrent", False)
        self.language_model = LanguageModel(model, PromptEncoder.of(schema, data), settings.window, settings.reverse)
        self._corpus_weights = data.weights if data else None
        self._penalized = bool(settings.activation_penalty or settings.temporal_penalty)
        self._is_huggingface = huggingface.is_huggingface(model)
        self._auxiliary_loss = None
        if self._is_huggingface and huggingface.has_auxiliary_loss(model):
            self._auxiliary_loss = huggingface.AuxiliaryLoss(model)
        if settings.variable_window and not self.recurrent:
            raise SettingError("variable_window", "is for recurrent models. Remove it.")
        if self._penalized and not hasattr(model, "with_activations"):
            key = "activation_penalty" if settings.activation_penalty else "temporal_penalty"
            raise SettingError(key, "needs a model that shows its activations. Use awd_lstm, qrnn, lstm, gru or rnn.")
        context = self.language_model.context
        if settings.window > context and not self.recurrent:
            raise SettingError("window", f"must be at most {context}, which is all that this model can attend to.")
        if getattr(model, "untried", False) and self._is_huggingface:
            huggingface.require_causal(model, len(schema.vocabulary), settings.window)

    def loss(self, rows: Slice) -> Loss:
        """Returns the cross-entropy, plus the model's auxiliary loss or the AR and TAR of Merity et al. (2018)."""
        if self._auxiliary_loss:
            logits, auxiliary = self._auxiliary_loss(rows["inputs"], rows["targets"])
            loss = _cross_entropy(logits, rows["targets"])
            return _with_penalties(loss, auxiliary_loss=auxiliary * loss.count)
        if not self._penalized:
            return self._unpenalized_loss(rows)
        model: Any = self.model
        logits, carry, hidden, dropped = model.with_activations(rows["inputs"], rows.carry)
        loss = _cross_entropy(logits, rows["targets"], carry)
        changes = hidden.float().diff(dim=1).square()  # (batch, time - 1, width)
        activation = self.settings.activation_penalty * loss.count * dropped.float().square().mean()
        temporal = self.settings.temporal_penalty * loss.count * changes.sum() / max(1, changes.numel())
        return _with_penalties(loss, activation_penalty=activation, temporal_penalty=temporal)

    def evaluate(self, rows: Slice) -> Loss:
        return self._unpenalized_loss(rows) if self._penalized or self._auxiliary_loss else self.loss(rows)

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        entropy = means.get("cross_entropy", means["loss"])
        return {**means, "perplexity": math.inf if entropy > 700 else math.exp(entropy)}  # exp would overflow.

    def samples(self, review: Review) -> dict[str, Sample]:
        """Generates past the end of a document, so that samples are of one length and show how the model ends."""
        length = self.settings.sample_tokens
        return {"sample": self.language_model.generate("", length, stop=False)} if length else {}

    def flops(self) -> float:
        """Counts as Chowdhery et al. (2022) do, since torch's own counter misses recurrent kernels."""
        attention_widths = getattr(self.model, "attention_widths", None) or huggingface.attention_widths(self.model)
        return float(6 * huggingface.weights_per_token(self.model) + 12 * attention_widths * self.settings.window)

    def batches(self, split: Split, batch_size: int, seed: int) -> Batches:
        """Gives a recurrent model unbroken streams, one for each row, and any other model shuffled windows."""
        window = self.settings.window
        text = self._in_reading_order(split)
        corpora = [self._in_reading_order(corpus) for corpus in split.corpora()]
        if not self.recurrent:
            if self._corpus_weights:
                return MixedWindows(corpora, self._corpus_weights, batch_size, window, seed)
            return ShuffledWindows(text, batch_size, window, seed)
        streams = (
            VariableStreams(text, batch_size, window, seed)
            if self.settings.variable_window
            else ParallelStreams(text, batch_size, window)
        )
        return MixedStreams(streams, corpora, self._corpus_weights) if self._corpus_weights else streams

    def lanes(self, split: Split, sizes: LaneSizes) -> Lanes:
        make_lanes = stream_lanes if self.recurrent else window_lanes
        return make_lanes(self._in_reading_order(split), sizes, self.settings.window, self.language_model.tokenizer.end)

    def _in_reading_order(self, text: TokenSequence) -> TokenSequence:
        return ReversedTokens(text) if self.settings.reverse else text

    def _unpenalized_loss(self, rows: Slice) -> Loss:
        if self.recurrent:
            logits, carry = self.model(rows["inputs"], rows.carry)
            return _cross_entropy(logits, rows["targets"], carry)
        if self._is_huggingface:
            return _cross_entropy(self.model(rows["inputs"], use_cache=False).logits, rows["targets"])
        return _cross_entropy(self.model(rows["inputs"]), rows["targets"])


def argmax(logits: Tensor) -> Tensor:
    """Gives `logits.argmax(1)` for logits (tokens, vocabulary), with the same answer for ties and NaNs.

    On a CPU argmax is a scalar loop and amax is vectorised, so amax first finds the block that holds the maximum.
    """
    classes = logits.shape[1]
    if classes < 4 * _BLOCK_CLASSES or logits.device.type != "cpu":
        return logits.argmax(1)
    whole_blocks = logits.unfold(1, _BLOCK_CLASSES, _BLOCK_CLASSES).amax(2)  # (tokens, blocks)
    last_block = logits[:, -_BLOCK_CLASSES:].amax(1, keepdim=True)  # It overlaps, so that nothing is padded.
    block = torch.cat([whole_blocks, last_block], 1).argmax(1)
    start = (block * _BLOCK_CLASSES).clamp(max=classes - _BLOCK_CLASSES)
    return start + logits.gather(1, start[:, None] + torch.arange(_BLOCK_CLASSES)).argmax(1)


def _with_penalties(loss: Loss, **penalties: Tensor) -> Loss:
    terms = {**loss.terms, "cross_entropy": loss.total, **penalties}
    return Loss(sum(penalties.values(), loss.total), loss.count, terms, loss.carry)


def _cross_entropy(logits: Tensor, targets: Tensor, carry: Any = None) -> Loss:
    logits = logits.flatten(0, 1).float()  # (tokens, vocabulary)
    targets = targets.flatten()  # (tokens,)
    correct = (argmax(logits.detach()) == targets).sum()
    total = F.cross_entropy(logits, targets, reduction="sum", ignore_index=IGNORE_INDEX)
    return Loss(total, (targets != IGNORE_INDEX).sum(), {"accuracy": correct}, carry)
