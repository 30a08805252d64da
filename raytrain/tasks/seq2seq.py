"""Text to text, with an encoder-decoder from transformers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from raytrain.config.section import SettingError
from raytrain.config.tasks import Seq2SeqSettings
from raytrain.data.batches.tokens import IGNORE_INDEX
from raytrain.data.sequences.schema import TextsSchema
from raytrain.extras import quiet_transformers
from raytrain.tasks.classifier import tab_separated
from raytrain.tasks.cross_entropy import argmax
from raytrain.tasks.metrics import perplexity
from raytrain.tasks.task import Loss, Mode, Review, Sample, Slice, Task

_SAMPLE_ROWS = 4
_SAMPLE_TOKENS = 64


class Seq2Seq(Task):
    """Trains by the model's own loss on the target's tokens."""

    unit = "tokens"
    metrics: Mapping[str, Mode] = {"loss": "min", "perplexity": "min", "accuracy": "max"}

    def __init__(self, model: nn.Module, settings: Seq2SeqSettings, schema: TextsSchema) -> None:
        super().__init__(model)
        if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise SettingError("kind", "is seq2seq, which needs an encoder-decoder from transformers. Name one.")
        self.schema = schema
        self._left_out = {schema.tokenizer.end, schema.pad, IGNORE_INDEX}
        if start := schema.config.get("bos_token"):
            self._left_out.add(schema.tokenizer.vocabulary.index(start))

    def loss(self, rows: Slice) -> Loss:
        labels = rows["labels"]
        output = self.model(rows["input_ids"], attention_mask=rows["attention_mask"], labels=labels, use_cache=False)
        count = (labels != IGNORE_INDEX).sum()
        correct = (argmax(output.logits.detach().flatten(0, 1)) == labels.flatten()).sum()
        return Loss(output.loss.float() * count, count, {"accuracy": correct})

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        return {**means, "perplexity": perplexity(means["loss"])}

    def write(self, rows: Slice, tokens: int | None = None, **sampling: Any) -> list[str]:
        """Writes each row's text, greedily unless the model's generation config or `sampling` says otherwise."""
        model: Any = self.model
        limit = min(tokens or self.schema.max_length, self.schema.max_length - 1)
        with quiet_transformers():
            written = model.generate(
                rows["input_ids"], attention_mask=rows["attention_mask"], max_new_tokens=limit, **sampling
            )
        return self._texts(written[:, 1:])  # The first is the decoder's start token.

    def results(self, rows: Slice, count: int) -> list[dict[str, Any]]:
        return [{"text": text} for text in self.write(rows)]

    def samples(self, review: Review) -> dict[str, Sample]:
        if review.example is None:
            return {}
        rows = Slice({name: column[:_SAMPLE_ROWS] for name, column in review.example.columns.items()})
        columns = self._texts(rows["input_ids"]), self._texts(rows["labels"]), self.write(rows, _SAMPLE_TOKENS)
        return {"sample": tab_separated(["text", "target", "written"], map(list, zip(*columns, strict=True)))}

    def _texts(self, ids: Tensor) -> list[str]:
        tokenizer = self.schema.tokenizer
        known = range(len(tokenizer.vocabulary))
        kept = ([token for token in row if token in known and token not in self._left_out] for row in ids.tolist())
        return [tokenizer.decode(row).strip() for row in kept]
