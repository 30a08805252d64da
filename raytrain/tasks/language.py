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
    UNTRAINED,
    Backwards,
    ParallelStreams,
    ShuffledWindows,
    Text,
    VariableStreams,
    stream_lanes,
    window_lanes,
)
from raytrain.data.prepared.split import Split
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.models.kernels import likeliest
from raytrain.tasks.flops import token_flops
from raytrain.tasks.reading import LanguageModel, logits_of
from raytrain.tasks.task import Loss, Mode, Review, Sample, Slice, Task
from raytrain.tasks.typed_text import TypedText


class LanguageModelling(Task):
    """The model maps tokens to logits. One with `recurrent = True` maps tokens and a state to logits and a state."""

    unit = "tokens"
    metrics: Mapping[str, Mode] = {"loss": "min", "perplexity": "min", "accuracy": "max"}

    def __init__(
        self, model: nn.Module, settings: LanguageSettings, schema: Tokenizer, data: TokenSettings | None = None
    ) -> None:
        super().__init__(model)
        self.settings, self._weights = settings, data.weights if data else None
        self.recurrent = getattr(model, "recurrent", False)
        self.reader = LanguageModel(model, TypedText.of(schema, data), settings.window, settings.reverse)
        self._penalized = bool(settings.activation_penalty or settings.temporal_penalty)
        if settings.variable_window and not self.recurrent:
            raise SettingError("variable_window", "is for recurrent models. Remove it.")
        if self._penalized and not hasattr(model, "with_activations"):
            key = "activation_penalty" if settings.activation_penalty else "temporal_penalty"
            raise SettingError(key, "needs a model that shows its activations. Use awd_lstm, qrnn, lstm, gru or rnn.")
        if settings.window > self.reader.context and not self.recurrent:
            raise SettingError(
                "window", f"must be at most {self.reader.context}, which is all that this model can attend to."
            )

    def loss(self, rows: Slice) -> Loss:
        if not self._penalized:
            return self._plain(rows)
        network: Any = self.model
        logits, carry, raw, dropped = network.with_activations(rows["inputs"], rows.carry)  # (rows, time, width)
        plain = _cross_entropy(logits, rows["targets"], carry)
        changes = raw.float().diff(dim=1).square()
        terms = {
            "cross_entropy": plain.total,
            "activation_penalty": self.settings.activation_penalty * plain.count * dropped.float().square().mean(),
            "temporal_penalty": self.settings.temporal_penalty * plain.count * changes.sum() / max(1, changes.numel()),
        }
        total = plain.total + terms["activation_penalty"] + terms["temporal_penalty"]
        return Loss(total, plain.count, {**plain.terms, **terms}, carry)

    def evaluate(self, rows: Slice) -> Loss:
        return self._plain(rows) if self._penalized else self.loss(rows)

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        entropy = means.get("cross_entropy", means["loss"])
        return {**means, "perplexity": math.inf if entropy > 700 else math.exp(entropy)}

    def samples(self, review: Review) -> dict[str, Sample]:
        """As many documents as fit, so that samples are of one length and show how the model ends."""
        length = self.settings.sample_tokens
        return {"sample": self.reader.generate("", length, stop=False)} if length else {}

    def flops(self) -> float:
        return 3 * token_flops(self.model, self.settings.window)

    def batches(self, split: Split, batch_size: int, seed: int) -> Batches:
        window, text = self.settings.window, self._directed(split)
        corpora = [self._directed(corpus) for corpus in split.corpora()]
        if not self.recurrent:
            if self._weights:
                return MixedWindows(corpora, self._weights, batch_size, window, seed)
            return ShuffledWindows(text, batch_size, window, seed)
        streams = (
            VariableStreams(text, batch_size, window, seed)
            if self.settings.variable_window
            else ParallelStreams(text, batch_size, window)
        )
        return MixedStreams(streams, corpora, self._weights) if self._weights else streams

    def lanes(self, split: Split, sizes: LaneSizes) -> Lanes:
        cut = stream_lanes if self.recurrent else window_lanes
        return cut(self._directed(split), sizes, self.settings.window, self.reader.tokenizer.end)

    def _directed(self, text: Text) -> Text:
        return Backwards(text) if self.settings.reverse else text

    def _plain(self, rows: Slice) -> Loss:
        inputs = rows["inputs"]
        logits, carry = self.model(inputs, rows.carry) if self.recurrent else (logits_of(self.model, inputs), None)
        return _cross_entropy(logits, rows["targets"], carry)


def _cross_entropy(logits: Tensor, targets: Tensor, carry: Any) -> Loss:
    logits, targets = logits.flatten(0, 1).float(), targets.flatten()  # (tokens, vocabulary), (tokens,)
    correct = (likeliest(logits) == targets).sum()
    total = F.cross_entropy(logits, targets, reduction="sum", ignore_index=UNTRAINED)
    return Loss(total, (targets != UNTRAINED).sum(), {"accuracy": correct}, carry)
