"""The `data` section for samples that stay in their own files: tar shards and Parquet."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr

from raytrain.config.data import LoadingSettings, PictureSettings
from raytrain.config.fields import Factor, Text, Whole
from raytrain.config.models import ModelSettings
from raytrain.config.section import Choice, Custom, SettingError
from raytrain.config.tasks import ClassifierSettings, TaskSettings


class TransformSettings(Choice):
    """What becomes of each sample of tar shards or Parquet before it is collated. You write it yourself."""

    kind: str = ""


class CustomTransformSettings(TransformSettings, Custom):
    """Your own function or class. It takes a dict of a sample's decoded fields, and may name `train` or `split`."""


class InPlaceSettings(PictureSettings, LoadingSettings):
    """Samples in tar shards or Parquet files, which are counted once and then read where they are."""

    target = "raytrain.user_dataset.in_place_preparation:prepare_in_place"
    selection = "raytrain.data.in_place.formats:shards_among"
    companions = "raytrain.data.images.classes:class_files"
    replaces: ClassVar = {**PictureSettings.replaces, "transform": ("size", "resized_crop", "center_crop")}
    kind: Literal["webdataset", "parquet"] = "webdataset"
    image_column: Text | None = Field(
        None,
        description="The field with a sample's image, or several as in `jpg;png`. Unset: found by its type or name.",
    )
    label_column: Text | None = Field(
        None, description="The field with its label, or a key within one as in `json.label`. Unset: found by its name."
    )
    resized_crop: Factor | None = Field(
        None,
        description="Train on a random part of each image, cut at the image's own size and scaled to `size`. The part "
        "covers at least this share of its area.",
    )
    center_crop: Factor | None = Field(
        None, description="Otherwise, as in evaluations and `predict`, keep this share of each side, around the centre."
    )
    skip_damaged: Whole = Field(
        0, description="How many damaged samples may be left out. They are found, and named, when the data is counted."
    )
    transform: TransformSettings | None = None

    _needs_labels: bool = PrivateAttr(False)

    @property
    def needs_labels(self) -> bool:
        """Whether a sample without a class is damaged. Otherwise classes are noted only if all samples have one."""
        return self._needs_labels

    @property
    def is_preprocessed_by_user(self) -> bool:
        return self.transform is not None

    def completed_for(self, task: TaskSettings, model: ModelSettings) -> Self:
        if task.data_kind not in (None, "images"):
            raise SettingError(
                "data.kind",
                f"must be {task.data_kind} for task.kind={task.kind}, which trains on tokens that are prepared once. "
                "That reads Parquet, S3 and hf:// too. To read text in place, name a task of your own.",
            )
        for key in ("size", "resized_crop", "center_crop"):
            if self.transform and getattr(self, key):
                raise SettingError(f"data.{key}", "does nothing beside data.transform, which sizes images. Remove it.")
        if task.data_kind and self.collate:
            raise SettingError("data.collate", f"is for a task of your own, and this is {task.kind}. Remove it.")
        if getattr(task, "resized_crop", None) and not self.transform:
            raise SettingError("task.resized_crop", "would crop images that are scaled down. Set data.resized_crop.")
        completed = self._squared_for(model)
        completed._for_built_in_task = task.data_kind is not None
        is_asked = bool(self.label_column or self.classes) or self.sampling != "shuffled"
        completed._needs_labels = is_asked or isinstance(task, ClassifierSettings)
        return completed

    def content_values(self) -> dict[str, Any]:
        values = {**super().content_values(), "built_in": self._for_built_in_task, "labels": self._needs_labels}
        del values["resized_crop"]
        return values
