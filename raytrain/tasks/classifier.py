"""Classification, with one class for each row."""

import csv
import io
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from raytrain.config.section import SettingError, suggestion
from raytrain.config.settings import EvalSettings
from raytrain.config.tasks import AdversarialSettings, ClassifierSettings, CustomAugmentationSettings
from raytrain.errors import InputError
from raytrain.tasks.inputs import LabelledSchema, TextInputs, inputs_for
from raytrain.tasks.metrics import auroc
from raytrain.tasks.pictures import confusion_picture, image_grid
from raytrain.tasks.robustness import ROBUST, Robustness
from raytrain.tasks.signature import Arguments, logits_in
from raytrain.tasks.task import Loss, Mode, Review, Sample, Slice, Task, evaluation_mode
from raytrain.tasks.transforms import color_jitter, crop_and_flip, custom_augmentation, mixup, resized_crop

# With more classes than this, each one's accuracy is in the table only, and is not a curve of its own.
_MAX_CLASS_CURVES = 100
_ATTACK_SAMPLES = 10
_IMAGE_SETTINGS = ("crop_padding", "flip", "resized_crop", "color_jitter")


class Classification(Task):
    """Trains a model that maps a slice's inputs to logits (batch, classes).

    A label is a class, or from a Dataset a distribution over the classes.
    """

    def __init__(
        self, model: nn.Module, settings: ClassifierSettings, schema: LabelledSchema, evaluation: EvalSettings
    ) -> None:
        super().__init__(model)
        self.settings = settings
        self.schema = schema
        self.classes = schema.classes or []
        if len(self.classes) < 2:
            raise SettingError(
                "kind",
                f"needs two classes or more, and the data has only {self.classes[0]!r}. Check the labels. For "
                "images, put each class in a folder of its own, or name a CSV of paths and labels in data.train.",
            )
        counts = schema.class_counts or [1] * len(self.classes)
        self._trained_classes = max((index + 1 for index, count in enumerate(counts) if count), default=0)
        device = next(model.parameters(), torch.zeros(())).device
        self.class_weights = self._weights(torch.tensor(counts, dtype=torch.float64)).float().to(device)
        trained_epsilon = settings.attack.epsilons[0] if isinstance(settings, AdversarialSettings) else None
        self.robustness = Robustness(evaluation.attack, trained_epsilon) if evaluation.attack else None
        self.model_inputs = inputs_for(schema, model)
        self._require_suitable_inputs()
        self._custom_augmentation = None
        if isinstance(settings.augmentation, CustomAugmentationSettings):
            self._custom_augmentation = custom_augmentation(settings.augmentation)
        self._class_metrics = []
        if len(self.classes) <= _MAX_CLASS_CURVES:
            self._class_metrics = [f"class_accuracy/{name}" for name in self.classes]
        maximised: dict[str, Mode] = dict.fromkeys(self._metric_names(), "max")
        self.metrics = {**maximised, "loss": "min"}

    def loss(self, rows: Slice) -> Loss:
        arguments = self._augmented_arguments(rows)
        labels = self.labels(rows)
        if self.settings.mixup:
            blend, others, shares = mixup(arguments.values[0], labels, self.settings.mixup)
            logits = self.logits(arguments.with_first(blend), len(labels))
            total = self.cross_entropy(logits, labels, 1 - shares) + self.cross_entropy(logits, others, shares)
            is_other = shares > 0.5  # Accuracy goes by the larger share.
            labels = others.where(is_other if labels.ndim == 1 else is_other[:, None], labels)
        else:
            logits = self.logits(arguments, len(labels))
            total = self.cross_entropy(logits, labels)
        return Loss(total, len(labels), {"accuracy": self.is_correct(logits, labels).sum()})

    def augmented(self, rows: Slice) -> tuple[Tensor, Tensor]:
        """Returns a slice's images (batch, channels, height, width), randomly augmented, and its labels (batch,)."""
        return self._augmented_arguments(rows).values[0], self.labels(rows)

    def labels(self, rows: Slice) -> Tensor:
        """Returns a slice's classes (batch,), or its share of each class (batch, classes)."""
        labels = rows[self.model_inputs.label]
        return labels.long() if labels.ndim == 1 else labels.float()

    def logits(self, arguments: Arguments, rows: int) -> Tensor:
        """Runs the model. One logit for two classes is that of the second, as in binary cross-entropy."""
        logits = logits_in(arguments.call(self.model), rows)
        if logits.shape[1] == 1 and len(self.classes) == 2:
            return F.pad(logits, (1, 0))
        if logits.shape[1] < self._trained_classes:
            raise self._wrong_width(logits)
        return logits

    def cross_entropy(self, logits: Tensor, labels: Tensor, shares: Tensor | float = 1.0) -> Tensor:
        """Sums the smoothed cross-entropy over the batch, weighting each row by its class and by its share."""
        smoothing = self.settings.label_smoothing
        if labels.ndim == 1:
            losses = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)  # (batch,)
            return (losses * (self.class_weights[labels] * shares)).sum()
        surprise = -logits.float().log_softmax(1)
        losses = surprise.lerp(surprise.mean(1, keepdim=True), smoothing)  # (batch, classes): were each the true one
        return ((losses * labels * self.class_weights).sum(1) * shares).sum()

    def is_correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        return correct(logits, _likeliest(labels))

    def evaluate(self, rows: Slice) -> Loss:
        """Scores with the plain cross-entropy, so that runs with other class weights or smoothing compare."""
        arguments = self.model_inputs.arguments(rows)
        targets = self.labels(rows)
        labels = _likeliest(targets)
        logits = self.logits(arguments, len(labels)).float()
        count = max(len(self.classes), logits.shape[1])  # A model may have outputs for classes that the data lacks.
        terms = {
            "accuracy": correct(logits, labels).sum(),
            "top5_accuracy": (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).sum(),
            "confusion": torch.bincount(labels * count + logits.argmax(1), minlength=count**2).view(count, count),
        }
        if self.robustness:
            model = _OfImages(self, arguments)
            terms |= self.robustness.counts(model, arguments.values[0], labels, correct(logits, labels))
        gather = {"scores": logits[:, 1] - logits[:, 0], "labels": labels} if len(self.classes) == 2 else {}
        return Loss(F.cross_entropy(logits, targets, reduction="sum"), len(labels), terms, gather=gather)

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
        count = len(self.classes)
        samples: dict[str, Sample] = {"confusion": confusion_picture(confusion[:count, :count], self.classes)}
        by_class = zip(self.classes, confusion.diag().tolist(), confusion.sum(1).tolist(), strict=False)
        lines = ([name, total, f"{hits / total:.4f}" if total else ""] for name, hits, total in by_class)
        samples["classes"] = tab_separated(["class", "examples", "accuracy"], lines)
        if self.robustness and self.robustness.curve_names:
            samples["robustness"] = self.robustness.curve_picture(review.metrics)
        if self.robustness:
            arguments = self.model_inputs.arguments(review.example)
            images = arguments.values[0][:_ATTACK_SAMPLES]
            labels = _likeliest(self.labels(review.example))[:_ATTACK_SAMPLES]
            attacked = self.robustness.attack.against_labels(_OfImages(self, arguments), images, labels)
            delta = attacked - images
            delta = 0.5 + delta / (2 * delta.abs().max().clamp(min=1e-12))  # Stretched around grey, to be visible.
            samples["attack"] = image_grid(torch.cat([images, attacked, delta]), len(images))
        return samples

    def flops(self) -> float:
        """Counts them on a made-up row the size of the first. It gives 0 if the model cannot read that."""
        if isinstance(self.model_inputs, TextInputs):  # No one row stands for texts.
            return 0.0
        try:
            with evaluation_mode(self.model), torch.no_grad(), FlopCounterMode(display=False) as counter:
                self.model_inputs.example(self.class_weights.device).call(self.model)
        except Exception:  # The user's model may raise anything, and the count is only for a report.
            return 0.0
        return 3 * float(counter.get_total_flops())  # The backward pass costs two forward passes.

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.double().softmax(1)

    def results(self, rows: Slice, count: int, top: int | None = None) -> list[dict[str, Any]]:
        """Gives each of `count` rows its likeliest `class`, that one's `probability`, and the `top` `probabilities`."""
        return self.ranked(self.probabilities(self.logits(self.model_inputs.arguments(rows), count)), top)

    def ranked(self, probabilities: Tensor, top: int | None) -> list[dict[str, Any]]:
        return ranked_classes(probabilities, self.classes, top)

    def _metric_names(self) -> list[str]:
        """The first one chooses the best checkpoint."""
        names = ["accuracy", "top5_accuracy", "macro_f1"]
        if self.robustness:
            names = [ROBUST, *names, *self.robustness.curve_names.values()]
        if len(self.classes) == 2:
            names.append("auroc")
        return names + self._class_metrics

    def _weights(self, counts: Tensor) -> Tensor:
        """Returns weights (classes,) that average 1 over the training set, so the learning rate keeps its meaning."""
        weights = 1 / counts.clamp(min=1) if self.settings.class_weights == "balanced" else self._named_weights()
        total = (weights * counts).sum()
        if total == 0:
            raise SettingError("class_weights", "are all 0, so nothing would be learnt. Raise one.")
        return weights * counts.sum() / total

    def _named_weights(self) -> Tensor:
        given = self.settings.class_weights if isinstance(self.settings.class_weights, dict) else {}
        for name in given:
            if name not in self.classes:
                raise SettingError(f"class_weights.{name}", f"is not a class. {suggestion(name, self.classes)}")
        return torch.tensor([given.get(name, 1.0) for name in self.classes], dtype=torch.float64)

    def _require_suitable_inputs(self) -> None:
        for key in _IMAGE_SETTINGS:
            if getattr(self.settings, key) and not self.model_inputs.are_images:
                raise SettingError(key, "is for images (channels, height, width), and this data has none. Remove it.")
        first, *others = self.model_inputs.example(torch.device("cpu")).values
        if self.settings.mixup and (others or not isinstance(first, Tensor) or not first.is_floating_point()):
            raise SettingError("mixup", "blends one tensor of floats, and the model's input is not that. Remove it.")

    def _augmented_arguments(self, rows: Slice) -> Arguments:
        settings = self.settings
        arguments = self.model_inputs.arguments(rows, self._crop)
        first = arguments.values[0]
        if settings.resized_crop:
            first = resized_crop(first, settings.resized_crop)
        if settings.color_jitter:
            first = color_jitter(first, settings.color_jitter)
        if self._custom_augmentation:
            first = self._custom_augmentation(first)
        return arguments.with_first(first)

    def _crop(self, pixels: Tensor) -> Tensor:
        return crop_and_flip(pixels, self.settings.crop_padding, self.settings.flip)

    def _wrong_width(self, logits: Tensor) -> InputError:
        return InputError(
            f"The model gives {logits.shape[1]:,} logits for a row, and the data has {len(self.classes):,} classes. "
            "Give it one for each. Its constructor gets their number by naming the parameter class_count."
        )


class _OfImages(nn.Module):
    """Presents a task's model as an attack needs it: as a map from images to logits."""

    def __init__(self, task: Classification, arguments: Arguments) -> None:
        super().__init__()
        self.model = task.model
        self._task = task
        self._arguments = arguments

    def forward(self, images: Tensor) -> Tensor:
        return self._task.logits(self._arguments.with_first(images), len(images))


def ranked_classes(probabilities: Tensor, classes: list[str], top: int | None = None) -> list[dict[str, Any]]:
    """Names the likeliest classes of each row of probabilities (rows, classes)."""
    shares, order = probabilities[:, : len(classes)].sort(descending=True, stable=True)
    predictions = []
    for row, indices in zip(shares[:, :top].tolist(), order[:, :top].tolist(), strict=True):
        ranking = {classes[index]: share for index, share in zip(indices, row, strict=True)}
        predictions.append({"class": classes[indices[0]], "probability": row[0], "probabilities": ranking})
    return predictions


def correct(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.detach().argmax(1) == labels


def tab_separated(header: list[str], lines: Iterable[list[Any]]) -> str:
    table = io.StringIO()
    csv.writer(table, delimiter="\t", lineterminator="\n").writerows([header, *lines])
    return table.getvalue()


def _likeliest(labels: Tensor) -> Tensor:
    return labels if labels.ndim == 1 else labels.argmax(1)
