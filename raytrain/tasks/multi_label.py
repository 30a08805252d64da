"""Classification with any number of classes for each row."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from raytrain.tasks.classifier import Classification, tab_separated
from raytrain.tasks.metrics import average_precision
from raytrain.tasks.signature import Arguments, logits_in
from raytrain.tasks.task import Loss, Review, Sample, Slice


class MultiLabelClassification(Classification):
    """Trains each class as a yes or no of its own. Labels are (batch, classes), and from a half up they are a yes."""

    def logits(self, arguments: Arguments, rows: int) -> Tensor:
        logits = logits_in(arguments.call(self.model), rows)
        if logits.shape[1] != len(self.classes):
            raise self._wrong_width(logits)
        return logits

    def cross_entropy(self, logits: Tensor, labels: Tensor, shares: Tensor | float = 1.0) -> Tensor:
        """Averages the binary cross-entropy over the classes, as torch does, and sums that over the batch."""
        smoothing = self.settings.label_smoothing
        targets = labels * (1 - smoothing) + smoothing / 2
        weights = self.class_weights
        losses = F.binary_cross_entropy_with_logits(logits.float(), targets, pos_weight=weights, reduction="none")
        return (losses.mean(1) * shares).sum()

    def is_correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ((logits.detach() > 0) == (labels >= 0.5)).all(1)

    def evaluate(self, rows: Slice) -> Loss:
        labels = self.labels(rows)
        logits = self.logits(self.model_inputs.arguments(rows), len(labels)).float()
        total = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1).sum()
        terms = {"accuracy": self.is_correct(logits, labels).sum()}
        return Loss(total, len(labels), terms, gather={"scores": logits, "labels": labels >= 0.5})

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        if "scores" not in totals:
            return means
        true, predicted, hits, precisions = _by_class(totals)
        return {
            **means,
            # A class that is not in the split has no average precision, and no F1 unless it is predicted.
            "mean_average_precision": float(precisions[true > 0].mean()),
            "micro_f1": float(2 * hits.sum() / (true + predicted).sum()),
            "macro_f1": float((2 * hits / (true + predicted)).nanmean()),
        }

    def samples(self, review: Review) -> dict[str, Sample]:
        if review.example is None:
            return {}
        true, predicted, hits, precisions = _by_class(review.totals)
        shares = torch.stack([hits / predicted, hits / true, 2 * hits / (true + predicted), precisions], 1)
        lines = [
            [name, int(count), *("" if math.isnan(share) else f"{share:.4f}" for share in row)]
            for name, count, row in zip(self.classes, true.tolist(), shares.tolist(), strict=True)
        ]
        return {
            "classes": tab_separated(["class", "examples", "precision", "recall", "f1", "average_precision"], lines)
        }

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.double().sigmoid()

    def ranked(self, probabilities: Tensor, top: int | None) -> list[dict[str, Any]]:
        """Also gives each row its `classes`: those that are more likely than not."""
        predictions = super().ranked(probabilities, None)
        for prediction in predictions:
            ranking = prediction["probabilities"].items()
            prediction["classes"] = [name for name, chance in ranking if chance > 0.5]
            prediction["probabilities"] = dict(itertools.islice(ranking, top))
        return predictions

    def _metric_names(self) -> list[str]:
        return ["mean_average_precision", "micro_f1", "macro_f1", "accuracy"]

    def _weights(self, counts: Tensor) -> Tensor:
        """Returns torch's `pos_weight`. Under `balanced`, a class's positive rows weigh as much as its negative."""
        assert self.schema.multi_label
        if self.settings.class_weights != "balanced":
            return self._named_weights()
        return (self.schema.multi_label.rows - counts).clamp(min=1) / counts.clamp(min=1)


def _by_class(totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each class's true rows, predicted rows, rows that are both, and average precision, each (classes,)."""
    scores = totals["scores"].cpu()
    true = totals["labels"].cpu().bool()
    predicted = scores > 0
    precisions = torch.tensor(list(map(average_precision, scores.T, true.T)), dtype=torch.float64)
    return true.sum(0).double(), predicted.sum(0).double(), (true & predicted).sum(0).double(), precisions
