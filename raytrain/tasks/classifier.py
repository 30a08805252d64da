"""Image classification."""

import csv
import io
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from raytrain.config.section import SettingError, suggestion
from raytrain.config.settings import EvalSettings
from raytrain.config.tasks import ClassifierSettings, CustomAugmentationSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.tasks.attacks import Attack
from raytrain.tasks.metrics import auroc
from raytrain.tasks.pictures import confusion_picture, image_grid
from raytrain.tasks.task import Loss, Review, Sample, Slice, Task, evaluation_mode
from raytrain.tasks.transforms import (
    as_input,
    color_jitter,
    crop_and_flip,
    custom_augmentation,
    images_and_labels,
    mixup,
    resized_crop,
)

# With more classes than this, each one's accuracy is in the table only, and is not a curve of its own.
_MAX_CLASS_CURVES = 100
_ATTACK_SAMPLES = 10


class Classification(Task):
    """Trains a model that maps images (batch, channels, height, width), from 0 to 1, to logits (batch, classes)."""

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
        self.settings = settings
        self.schema = schema
        self.classes = schema.classes
        self.evaluation_attack = Attack.of(evaluation.attack) if evaluation.attack else None
        self.class_weights = _class_weights(settings, schema).to(next(model.parameters()).device)
        self._custom_augmentation = None
        if isinstance(settings.augmentation, CustomAugmentationSettings):
            self._custom_augmentation = custom_augmentation(settings.augmentation)

        self._class_metrics = []
        if len(self.classes) <= _MAX_CLASS_CURVES:
            self._class_metrics = [f"class_accuracy/{name}" for name in self.classes]
        names = ["accuracy", "top5_accuracy", "macro_f1"]
        if self.evaluation_attack:
            names.insert(0, "robust_accuracy")  # The first one chooses the best checkpoint.
        if len(self.classes) == 2:
            names.append("auroc")
        self.metrics = {**dict.fromkeys(names + self._class_metrics, "max"), "loss": "min"}

    def loss(self, rows: Slice) -> Loss:
        images, labels = self.augmented(rows)
        if self.settings.mixup:
            images, others, shares = mixup(images, labels, self.settings.mixup)
            logits = self.model(images)
            total = self.cross_entropy(logits, labels, 1 - shares) + self.cross_entropy(logits, others, shares)
            labels = others.where(shares > 0.5, labels)  # Accuracy goes by the larger share.
        else:
            logits = self.model(images)
            total = self.cross_entropy(logits, labels)
        return Loss(total, len(labels), {"accuracy": correct(logits, labels).sum()})

    def augmented(self, rows: Slice) -> tuple[Tensor, Tensor]:
        """Returns a slice's images (batch, channels, height, width), randomly augmented, and its labels (batch,)."""
        settings = self.settings
        images = as_input(crop_and_flip(rows["image"], settings.crop_padding, settings.flip))
        if settings.resized_crop:
            images = resized_crop(images, settings.resized_crop)
        if settings.color_jitter:
            images = color_jitter(images, settings.color_jitter)
        if self._custom_augmentation:
            images = self._custom_augmentation(images)
        return images, rows["label"].long()

    def cross_entropy(self, logits: Tensor, labels: Tensor, shares: Tensor | float = 1.0) -> Tensor:
        """Sums the smoothed cross-entropy over the batch, weighting each row by its class and by its share."""
        smoothing = self.settings.label_smoothing
        losses = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)  # (batch,)
        return (losses * (self.class_weights[labels] * shares)).sum()

    def evaluate(self, rows: Slice) -> Loss:
        """Scores with the plain cross-entropy, so that runs with other class weights or smoothing compare."""
        images, labels = images_and_labels(rows)
        count = len(self.classes)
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
        hits = confusion.diag()
        true = confusion.sum(1)
        predicted = confusion.sum(0)
        # A class that is neither in the split nor predicted has no F1.
        macro_f1 = float((2 * hits / (true + predicted)).nanmean())
        by_class = zip(self._class_metrics, hits.tolist(), true.tolist(), strict=False)
        accuracies = {name: right / total for name, right, total in by_class if total}
        return {**means, "macro_f1": macro_f1, **accuracies}

    def samples(self, review: Review) -> dict[str, Sample]:
        if review.example is None:
            return {}
        confusion = review.totals["confusion"]
        samples: dict[str, Sample] = {"confusion": confusion_picture(confusion, self.classes)}
        samples["classes"] = self._class_table(confusion)
        if self.evaluation_attack:
            images, labels = images_and_labels(review.example, _ATTACK_SAMPLES)
            attacked = self.evaluation_attack.against_labels(self.model, images, labels)
            delta = attacked - images
            delta = 0.5 + delta / (2 * delta.abs().max().clamp(min=1e-12))  # Stretched around grey, to be visible.
            samples["attack"] = image_grid(torch.cat([images, attacked, delta]), len(images))
        return samples

    def flops(self) -> float:
        image = as_input(self.class_weights.new_zeros(1, *self.schema.shape))
        with evaluation_mode(self.model), torch.no_grad(), FlopCounterMode(display=False) as counter:
            self.model(image)
        return 3 * float(counter.get_total_flops())  # The backward pass costs two forward passes.

    def ranked_classes(self, pixels: Tensor) -> list[list[tuple[str, float]]]:
        """Lists the classes of each image (batch, height, width, channels) with their probabilities, highest first."""
        rows = self.model(as_input(pixels)).double().softmax(1).tolist()
        return [sorted(zip(self.classes, row, strict=True), key=lambda pair: -pair[1]) for row in rows]

    def _class_table(self, confusion: Tensor) -> str:
        table = io.StringIO()
        writer = csv.writer(table, delimiter="\t", lineterminator="\n")
        writer.writerow(["class", "examples", "accuracy"])
        for name, hits, count in zip(self.classes, confusion.diag().tolist(), confusion.sum(1).tolist(), strict=True):
            writer.writerow([name, count, f"{hits / count:.4f}" if count else ""])
        return table.getvalue()


def correct(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.detach().argmax(1) == labels


def _class_weights(settings: ClassifierSettings, schema: ImageSchema) -> Tensor:
    """Returns weights (classes,) that average 1 over the training set, so that the learning rate keeps its meaning."""
    counts = torch.tensor(schema.class_counts, dtype=torch.float64)
    if settings.class_weights == "balanced":
        weights = 1 / counts.clamp(min=1)
    else:
        given = settings.class_weights or {}
        for name in given:
            if name not in schema.classes:
                raise SettingError(f"class_weights.{name}", f"is not a class. {suggestion(name, schema.classes)}")
        weights = torch.tensor([given.get(name, 1.0) for name in schema.classes], dtype=torch.float64)
    total = (weights * counts).sum()
    if total == 0:
        raise SettingError("class_weights", "are all 0, so nothing would be learnt. Raise one.")
    return (weights * counts.sum() / total).float()
