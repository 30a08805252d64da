"""Chooses the loader of each split, by the kind of data."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from raytrain.config.data import CustomDataSettings
from raytrain.config.in_place import InPlaceSettings
from raytrain.config.section import SettingError
from raytrain.config.settings import Config
from raytrain.data.images.schema import ImageSchema
from raytrain.data.in_place.pieces import PieceTable
from raytrain.data.prepared.dataset import Dataset
from raytrain.errors import InputError
from raytrain.user_dataset.datasets import collate_of, make_dataset, origins
from raytrain.user_dataset.in_place import InPlaceLoader
from raytrain.user_dataset.labels import LabelCoding
from raytrain.user_dataset.loading import Loader, SampleLoader
from raytrain.user_dataset.samples import Collate, Key, inputs_and_labels
from raytrain.user_dataset.schema import DatasetSchema
from raytrain.user_dataset.streams import StreamLoader


@dataclass(frozen=True)
class _LabelledCollate:
    """Collates for a built-in task, which gets the `inputs` by their keys, or one `image`, and the coded `label`."""

    collate: Collate
    label_key: Key | None
    coding: LabelCoding
    as_images: bool
    checks_classes: bool

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        inputs, labels = inputs_and_labels(self.collate, samples, self.label_key)
        labels = self.coding.tensor(labels)
        if self.checks_classes and labels.ndim == 1 and labels.max() >= len(self.coding.classes):
            raise InputError(
                f"A sample has the class {int(labels.max())}, and the stream's first samples had only "
                f"{len(self.coding.classes):,} classes. List them all in the Dataset's attribute `classes`."
            )
        if not self.as_images:
            return {"inputs": inputs, "label": labels}
        # From (rows, channels, height, width) to channels last, as prepared images are.
        images = next(iter(inputs.values())).permute(0, 2, 3, 1)
        return {"image": images, "label": labels if labels.ndim == 1 else labels.argmax(1)}


def loaders_for(config: Config, prepared: Dataset, splits: Iterable[str]) -> dict[str, Loader]:
    """A loader for each split. Splits that are read from one Dataset share it, so it is built once."""
    settings = config.data
    try:
        if isinstance(settings, CustomDataSettings):
            origin_of = origins(settings)
            wanted = {split: origin_of[split] for split in splits}
            loaders = {
                origin: _of_dataset(config, settings, prepared, origin) for origin in dict.fromkeys(wanted.values())
            }
            return {split: loaders[origin] for split, origin in wanted.items()}
        if isinstance(settings, InPlaceSettings):
            images = prepared.schema if isinstance(prepared.schema, ImageSchema) else None
            locate = PieceTable(prepared).with_pieces
            loader = InPlaceLoader(settings, images, locate, config.run.seed, config.task.takes_any_input)
            return dict.fromkeys(splits, loader)
    except SettingError as error:
        raise config.mistake(f"data.{error.key}", error.problem) from None
    return dict.fromkeys(splits, Loader())


def _of_dataset(config: Config, settings: CustomDataSettings, prepared: Dataset, origin: str) -> Loader:
    schema = prepared.schema
    assert isinstance(schema, DatasetSchema)
    dataset = make_dataset(settings, origin)
    collate = collate_of(settings, dataset)
    is_stream = origin in prepared.streams
    if settings.for_built_in_task:
        coding = LabelCoding(schema.classes or [], schema.multi_label)
        collate = _LabelledCollate(collate, schema.label_at, coding, not config.task.takes_any_input, is_stream)
    if is_stream:
        return StreamLoader(collate, config.run.seed)
    sharing = [split for split, other in origins(settings).items() if other == origin]
    indexed = sum(len(rows) for split, rows in prepared.splits.items() if split in sharing)
    # Data that was prepared for one split alone has only part of the index.
    if len(dataset) != indexed and len(prepared.splits) >= len(sharing):
        problem = f"has {len(dataset):,} samples here, and had {indexed:,} when the run began"
        raise SettingError(origin, f"{problem}. Restore its files, or use a new run.dir.")
    return SampleLoader(dataset, collate, config.run.seed, settings.loaders)
