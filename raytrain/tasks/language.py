"""Next-token prediction."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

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
from raytrain.tasks.cross_entropy import cross_entropy
from raytrain.tasks.generation import LanguageModel
from raytrain.tasks.metrics import perplexity
from raytrain.tasks.prompts import PromptEncoder
from raytrain.tasks.readers import Reader, Readout, output_head, reader_for
from raytrain.tasks.task import Loss, Mode, Review, Sample, Slice, Task


class NextTokenPrediction(Task):
    """Trains a causal model by the cross-entropy of a slice's `targets`. A subclass says what the slices hold."""

    unit = "tokens"
    metrics: Mapping[str, Mode] = {"loss": "min", "perplexity": "min", "accuracy": "max"}
    reader: Reader
    _penalized = False

    def loss(self, rows: Slice) -> Loss:
        """Returns the cross-entropy, plus the auxiliary loss of a model that has one."""
        readout = self.reader(rows, with_auxiliary_loss=True)
        loss = self.cross_entropy(readout, rows)
        if readout.auxiliary_loss is None:
            return loss
        return _with_penalties(loss, auxiliary_loss=readout.auxiliary_loss * loss.count)

    def evaluate(self, rows: Slice) -> Loss:
        """Scores with `loss`, as any task does, unless that adds something to the cross-entropy."""
        if self._penalized or self.reader.has_auxiliary_loss:
            return self.cross_entropy(self.reader(rows), rows)
        return self.loss(rows)

    def cross_entropy(self, readout: Readout, rows: Slice) -> Loss:
        targets = rows["targets"].flatten()
        total, correct = cross_entropy(readout.features.flatten(0, 1), targets, readout.head)
        return Loss(total, (targets != IGNORE_INDEX).sum(), {"accuracy": correct}, readout.carry)

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        return {**means, "perplexity": perplexity(means.get("cross_entropy", means["loss"]))}


class LanguageModelling(NextTokenPrediction):
    """Trains on windows of running text. The state of a model with `recurrent = True` becomes the carry."""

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
        if settings.variable_window and not self.recurrent:
            raise SettingError("variable_window", "is for recurrent models. Remove it.")
        if self._penalized and not hasattr(model, "with_activations"):
            key = "activation_penalty" if settings.activation_penalty else "temporal_penalty"
            raise SettingError(key, "needs a model that shows its activations. Use awd_lstm, qrnn, lstm, gru or rnn.")
        context = self.language_model.context
        if settings.window > context and not self.recurrent:
            raise SettingError("window", f"must be at most {context}, which is all that this model can attend to.")
        self.reader = reader_for(model, len(schema.vocabulary), settings.window)

    def loss(self, rows: Slice) -> Loss:
        """Adds the AR and TAR of Merity et al. (2018), if the settings ask for them."""
        if not self._penalized:
            return super().loss(rows)
        model: Any = self.model
        dropped, carry, hidden = model.with_activations(rows["inputs"], rows.carry)
        loss = self.cross_entropy(Readout(dropped, output_head(model.output), carry), rows)
        changes = hidden.float().diff(dim=1).square()  # (batch, time - 1, width)
        activation = self.settings.activation_penalty * loss.count * dropped.float().square().mean()
        temporal = self.settings.temporal_penalty * loss.count * changes.sum() / max(1, changes.numel())
        return _with_penalties(loss, activation_penalty=activation, temporal_penalty=temporal)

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


def _with_penalties(loss: Loss, **penalties: Tensor) -> Loss:
    terms = {**loss.terms, "cross_entropy": loss.total, **penalties}
    return Loss(sum(penalties.values(), loss.total), loss.count, terms, loss.carry)
