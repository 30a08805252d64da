"""Image classification."""

import csv
import io
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raytrain.config.section import SettingError, suggestion
from raytrain.config.settings import EvalSettings
from raytrain.config.tasks import ClassifierSettings, CustomAugmentationSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.tasks.attacks import Attack
from raytrain.tasks.flops import counted_flops
from raytrain.tasks.images import as_input, color_jitter, crop_and_flip, mixup, own_augmentation, resized_crop
from raytrain.tasks.metrics import auroc
from raytrain.tasks.pictures import confusion_picture, image_grid
from raytrain.tasks.task import Loss, Mode, Review, Sample, Slice, Task

# With more classes than this, each one's accuracy is in the table only, and is not a curve of its own.
_MOST_CLASS_CURVES = 100
_PICTURED_IMAGES = 10


class Classification(Task):
    """The model maps images from 0 to 1 to logits."""

    def __init__(
        self, model: nn.Module, settings: ClassifierSettings, schema: ImageSchema, evaluation: EvalSettings
    ) -> None:
        super().__init__(model)
        if len(schema.classes) < 2:
            raise SettingError(
                "kind",
                f"needs two classes or more, and the data has only {schema.classes[0]!r}. "
                "Put each class in a folder of its own, or name a CSV of paths and labels in data.train.",
            )
        self.settings, self.schema, self.classes = settings, schema, schema.classes
        self.evaluation_attack = Attack.of(evaluation.attack) if evaluation.attack else None
        self.class_weights = _class_weights(settings, schema).to(next(model.parameters()).device)
        curves = self.classes if len(self.classes) <= _MOST_CLASS_CURVES else []
        self._class_metrics = [f"class_accuracy/{name}" for name in curves]
        names = ["robust_accuracy"] * bool(self.evaluation_attack) + ["accuracy", "top5_accuracy", "macro_f1"]
        names += ["auroc"] * (len(self.classes) == 2)
        own = settings.augmentation
        self._own_augmentation = own_augmentation(own) if isinstance(own, CustomAugmentationSettings) else None
        best: dict[str, Mode] = dict.fromkeys([*names, *self._class_metrics], "max")
        self.metrics = {**best, "loss": "min"}

    def loss(self, rows: Slice) -> Loss:
        images, labels = self.augmented(rows)
        if not self.settings.mixup:
            logits = self.model(images)
            return Loss(self.cross_entropy(logits, labels), len(labels), {"accuracy": correct(logits, labels).sum()})
        images, others, shares = mixup(images, labels, self.settings.mixup)
        logits = self.model(images)
        total = self.cross_entropy(logits, labels, 1 - shares) + self.cross_entropy(logits, others, shares)
        return Loss(total, len(labels), {"accuracy": correct(logits, others.where(shares > 0.5, labels)).sum()})

    def augmented(self, rows: Slice) -> tuple[Tensor, Tensor]:
        settings = self.settings
        images = as_input(crop_and_flip(rows["image"], settings.crop_padding, settings.flip))
        if settings.resized_crop:
            images = resized_crop(images, settings.resized_crop)
        if settings.color_jitter:
            images = color_jitter(images, settings.color_jitter)
        return self._own_augmentation(images) if self._own_augmentation else images, rows["label"].long()

    def cross_entropy(self, logits: Tensor, labels: Tensor, shares: Tensor | float = 1.0) -> Tensor:
        each = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=self.settings.label_smoothing)
        return (each * (self.class_weights[labels] * shares)).sum()

    def evaluate(self, rows: Slice) -> Loss:
        """The loss is the plain cross-entropy, so that runs with other weights or smoothing compare."""
        images, labels, count = as_input(rows["image"]), rows["label"].long(), len(self.classes)
        logits = self.model(images).float()
        terms = {
            "accuracy": correct(logits, labels).sum(),
            "top5_accuracy": (logits.topk(min(5, count)).indices == labels[:, None]).sum(),
            "confusion": torch.bincount(labels * count + logits.argmax(1), minlength=count**2).view(count, count),
        }
        if self.evaluation_attack:
            attacked = self.evaluation_attack.against_labels(self.model, images, labels)
            terms["robust_accuracy"] = (correct(logits, labels) & correct(self.model(attacked), labels)).sum()
        gather = {"scores": logits[:, 1] - logits[:, 0], "labels": labels} if count == 2 else {}
        return Loss(F.cross_entropy(logits, labels, reduction="sum"), len(labels), terms, gather=gather)

    def summarize(self, means: dict[str, float], totals: Mapping[str, Tensor]) -> dict[str, float]:
        if "confusion" not in totals:
            return means
        if "scores" in totals:
            means = {**means, "auroc": auroc(totals["scores"], totals["labels"])}
        confusion = totals["confusion"].double()  # (true, predicted)
        hits, true, predicted = confusion.diag(), confusion.sum(1), confusion.sum(0)
        # A class that is neither in the split nor predicted has no F1.
        macro_f1 = float((2 * hits / (true + predicted)).nanmean())
        by_class = zip(self._class_metrics, hits.tolist(), true.tolist(), strict=False)
        return {**means, "macro_f1": macro_f1, **{name: right / total for name, right, total in by_class if total}}

    def samples(self, review: Review) -> dict[str, Sample]:
        if review.example is None:
            return {}
        confusion = review.totals["confusion"]
        samples: dict[str, Sample] = {"confusion": confusion_picture(confusion, self.classes)}
        samples["classes"] = self._class_table(confusion)
        if self.evaluation_attack:
            images = as_input(review.example["image"][:_PICTURED_IMAGES])
            labels = review.example["label"][:_PICTURED_IMAGES].long()
            attacked = self.evaluation_attack.against_labels(self.model, images, labels)
            change = attacked - images
            change = 0.5 + change / (2 * change.abs().max().clamp(min=1e-12))
            samples["attack"] = image_grid(torch.cat([images, attacked, change]), len(images))
        return samples

    def flops(self) -> float:
        return 3 * counted_flops(self.model, as_input(self.class_weights.new_zeros(1, *self.schema.shape)))

    def ranked_classes(self, pixels: Tensor) -> list[list[tuple[str, float]]]:
        """For each of these stored images, the classes with their probabilities, the likeliest first."""
        rows = self.model(as_input(pixels)).double().softmax(1).tolist()
        return [sorted(zip(self.classes, row, strict=True), key=lambda pair: -pair[1]) for row in rows]

    def _class_table(self, confusion: Tensor) -> str:
        writer = csv.writer(table := io.StringIO(), delimiter="\t", lineterminator="\n")
        writer.writerow(["class", "examples", "accuracy"])
        for name, hits, count in zip(self.classes, confusion.diag().tolist(), confusion.sum(1).tolist(), strict=True):
            writer.writerow([name, count, f"{hits / count:.4f}" if count else ""])
        return table.getvalue()


def correct(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.detach().argmax(1) == labels


def _class_weights(settings: ClassifierSettings, schema: ImageSchema) -> Tensor:
    """Scaled so that a training example weighs 1 on average, and the learning rate keeps its meaning."""
    counts = torch.tensor(schema.class_counts, dtype=torch.float64)
    if settings.class_weights == "balanced":
        weights = 1 / counts.clamp(min=1)
    else:
        given = settings.class_weights or {}
        for name in given.keys() - schema.classes:
            raise SettingError(f"class_weights.{name}", f"is not a class. {suggestion(name, schema.classes)}")
        weights = torch.tensor([given.get(name, 1.0) for name in schema.classes], dtype=torch.float64)
    if not (total := (weights * counts).sum()):
        raise SettingError("class_weights", "are all 0, so nothing would be learnt. Raise one.")
    return (weights * counts.sum() / total).float()
