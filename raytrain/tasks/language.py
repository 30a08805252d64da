"""Next-token prediction."""

import math
from collections.abc import Mapping
from typing import Any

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
from raytrain.tasks.generation import LanguageModel, logits_of
from raytrain.tasks.prompts import PromptEncoder
from raytrain.tasks.task import Loss, Mode, Review, Sample, Slice, Task


class LanguageModelling(Task):
    """Trains a model that maps tokens (batch, time) to logits (batch, time, vocabulary) for the next token.

    A model with `recurrent = True` maps tokens and a state to logits and the next state, which becomes the carry.
    """

    unit = "tokens"
    metrics: Mapping[str, Mode] = {"loss": "min", "perplexity": "min", "accuracy": "max"}

    def __init__(
        self, model: nn.Module, settings: LanguageSettings, schema: Tokenizer, data: TokenSettings | None = None
    ) -> None:
        super().__init__(model)
        self.settings = settings
        self.recurrent = getattr(model, "recurrent", False)
        self.language_model = LanguageModel(model, PromptEncoder.of(schema, data), settings.window, settings.reverse)
        self._corpus_weights = data.weights if data else None
        self._penalized = bool(settings.activation_penalty or settings.temporal_penalty)
        if settings.variable_window and not self.recurrent:
            raise SettingError("variable_window", "is for recurrent models. Remove it.")
        if self._penalized and not hasattr(model, "with_activations"):
            key = "activation_penalty" if settings.activation_penalty else "temporal_penalty"
            raise SettingError(key, "needs a model that shows its activations. Use awd_lstm, qrnn, lstm, gru or rnn.")
        context = self.language_model.context
        if settings.window > context and not self.recurrent:
            raise SettingError("window", f"must be at most {context}, which is all that this model can attend to.")

    def loss(self, rows: Slice) -> Loss:
        """Returns the cross-entropy, plus the AR and TAR penalties of Merity et al. (2018) if they are set."""
        if not self._penalized:
            return self._unpenalized_loss(rows)
        model: Any = self.model
        logits, carry, hidden, dropped = model.with_activations(rows["inputs"], rows.carry)
        loss = _cross_entropy(logits, rows["targets"], carry)
        changes = hidden.float().diff(dim=1).square()  # (batch, time - 1, width)
        activation = self.settings.activation_penalty * loss.count * dropped.float().square().mean()
        temporal = self.settings.temporal_penalty * loss.count * changes.sum() / max(1, changes.numel())
        terms = {"cross_entropy": loss.total, "activation_penalty": activation, "temporal_penalty": temporal}
        return Loss(loss.total + activation + temporal, loss.count, {**loss.terms, **terms}, carry)

    def evaluate(self, rows: Slice) -> Loss:
        return self._unpenalized_loss(rows) if self._penalized else self.loss(rows)

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        entropy = means.get("cross_entropy", means["loss"])
        return {**means, "perplexity": math.inf if entropy > 700 else math.exp(entropy)}  # exp would overflow.

    def samples(self, review: Review) -> dict[str, Sample]:
        """Generates past the end of a document, so that samples are of one length and show how the model ends."""
        length = self.settings.sample_tokens
        return {"sample": self.language_model.generate("", length, stop=False)} if length else {}

    def flops(self) -> float:
        """Counts as Chowdhery et al. (2022) do, since torch's own counter misses recurrent kernels."""
        matrix_weights = sum(
            parameter.numel()
            for module in self.model.modules()
            for parameter in module.parameters(recurse=False)
            if parameter.ndim > 1 and not isinstance(module, nn.Embedding)
        )
        config = getattr(self.model, "config", None)
        configured_widths = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
        attention_widths = getattr(self.model, "attention_widths", configured_widths)
        return float(6 * matrix_weights + 12 * attention_widths * self.settings.window)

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
        return _cross_entropy(logits_of(self.model, rows["inputs"]), rows["targets"])


def _cross_entropy(logits: Tensor, targets: Tensor, carry: Any = None) -> Loss:
    logits = logits.flatten(0, 1).float()  # (tokens, vocabulary)
    targets = targets.flatten()  # (tokens,)
    correct = (logits.argmax(1) == targets).sum()
    total = F.cross_entropy(logits, targets, reduction="sum", ignore_index=IGNORE_INDEX)
    return Loss(total, (targets != IGNORE_INDEX).sum(), {"accuracy": correct}, carry)
