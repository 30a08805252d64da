"""Regression from texts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from raytrain.config.tasks import RegressionSettings
from raytrain.data.sequences.schema import TextsSchema
from raytrain.errors import InputError
from raytrain.tasks.inputs import TextInputs
from raytrain.tasks.metrics import pearson, spearman
from raytrain.tasks.signature import logits_in
from raytrain.tasks.task import Loss, Mode, Slice, Task


class Regression(Task):
    """Trains a model that maps a text, or a pair of texts, to one number. The loss is the mean squared error."""

    metrics: Mapping[str, Mode] = {"pearson": "max", "spearman": "max", "mse": "min", "loss": "min"}

    def __init__(self, model: nn.Module, settings: RegressionSettings, schema: TextsSchema) -> None:
        super().__init__(model)
        self.model_inputs = TextInputs(schema, model)

    def loss(self, rows: Slice) -> Loss:
        values = self.predict(rows)
        labels = rows["labels"]
        return Loss((values - labels).square().sum(), len(labels), gather={"values": values, "labels": labels})

    def predict(self, rows: Slice) -> Tensor:
        """Returns the numbers (rows,)."""
        outputs = logits_in(self.model_inputs.arguments(rows).call(self.model), len(rows["input_ids"]))
        if outputs.shape[1] != 1:
            raise InputError(f"The model gives {outputs.shape[1]:,} numbers for a row. Give it one output.")
        return outputs[:, 0].float()

    def results(self, rows: Slice, count: int) -> list[dict[str, Any]]:
        return [{"value": value} for value in self.predict(rows).tolist()]

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        if "values" not in totals:
            return means
        pair = totals["values"], totals["labels"]
        return {**means, "pearson": pearson(*pair), "spearman": spearman(*pair), "mse": means["loss"]}
