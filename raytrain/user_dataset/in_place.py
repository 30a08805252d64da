"""Loads samples from tar shards and Parquet: decodes them, transforms them and collates them."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Generator, Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from raytrain.config.importing import bound, resolve_custom
from raytrain.config.in_place import InPlaceSettings
from raytrain.config.section import SettingError
from raytrain.data.arrays import Array, Columns
from raytrain.data.images.cropping import random_crop
from raytrain.data.images.pixels import in_channels, is_deep, to_pixels, upright
from raytrain.data.images.schema import ImageSchema
from raytrain.data.in_place.pieces import PieceReader
from raytrain.data.in_place.samples import Fields, Row, image_field, label_field, value_at, with_images
from raytrain.data.labels import as_name
from raytrain.errors import InputError
from raytrain.storage.location import Location
from raytrain.user_code.importer import user_code_errors
from raytrain.user_dataset.fetching import fetched_ahead
from raytrain.user_dataset.loading import Request, SeededLoader
from raytrain.user_dataset.samples import Collate, plain

_PIPED_BYTES = 1 << 19

_shown = functools.lru_cache(maxsize=1 << 12)(Location.__str__)  # Hiding credentials takes as long as a small image.


class InPlaceLoader(SeededLoader):
    """Gives a built-in task its inputs and labels, and a task of the user's whatever the samples are collated into."""

    def __init__(
        self,
        settings: InPlaceSettings,
        images: ImageSchema | None,
        locate: Callable[[Columns], Columns],
        seed: int,
        takes_any_input: bool,
    ) -> None:
        """`images` says how to size them, if raytrain does. `locate` gives rows their pieces."""
        super().__init__(seed, settings.loaders)
        self._settings = settings
        self._images = images
        self._locate = locate
        self._takes_any_input = takes_any_input
        self._runs_users_code = bool(settings.references())
        self._reader = PieceReader(settings)
        self._collate: Collate | None = resolve_custom(settings.collate, "collate") if settings.collate else None
        self._transform = functools.cache(self._bind_transform)

    def load(self, requests: Iterable[Request]) -> Generator[Any, None, None]:
        located = (request._replace(rows=self._locate(request.rows)) for request in requests)
        with contextlib.closing(fetched_ahead(located, self._reader)) as fetched:
            yield from super().load(fetched)

    def reseed(self, seed: int) -> None:
        """raytrain's own crop draws only from Python's generator, and seeding the others would take longer."""
        if self._runs_users_code:
            super().reseed(seed)
        else:
            random.seed(seed)

    def sample(self, request: Request, index: int) -> Any:
        rows = request.rows
        piece = rows["piece"][index]
        stored = self._reader.read(piece, Row._make(int(rows[name][index]) for name in Row._fields))
        fields = stored.decode()
        name = f"{_shown(piece.shard)}, {stored.key},"
        main = image_field(fields, self._settings.image_column)
        if self._images and main:
            pixels = self._pixels(fields.pop(main).content, name, self._images, request.is_training)
            if self._settings.for_built_in_task:
                return pixels
            sample = {**_decoded(fields, name), "image": pixels}
            if self._settings.needs_labels or "label" not in sample:
                sample["label"] = rows["label"][index]
            return sample
        sample = _decoded(fields, name)
        if main and not is_deep(sample[main]):
            sample[main] = in_channels(sample[main], self._settings.channels or 3)
        if not self._settings.transform:
            return sample
        with user_code_errors(f"{self._settings.transform.kind}, on {name}"):
            result = self._transform(request.is_training, request.split)(sample)
        return self._input_in(result, fields, name) if self._settings.for_built_in_task else result

    def collated(self, request: Request, samples: list[Any]) -> Any:
        if not self._settings.for_built_in_task:
            with user_code_errors(self._settings.collate or "Collating the samples"):
                return (self._collate or (default_collate if self._settings.transform else _stacked))(samples)
        labels = request.rows["label"]
        if self._images:
            return {"image": _joined_pixels(samples), "label": labels}
        if len(shapes := {tuple(sample.shape) for sample in samples}) > 1:
            raise InputError(f"data.transform gives inputs of the shapes {sorted(shapes)[:2]}. Give them one size.")
        inputs = default_collate(samples)
        if self._takes_any_input:
            return {"inputs": {0: inputs}, "label": labels}
        return {"image": inputs.permute(0, 2, 3, 1), "label": labels}

    def _pixels(self, content: bytes, name: str, images: ImageSchema, is_training: bool) -> Any:
        if is_training and self._settings.resized_crop:
            return random_crop(upright(content, name), images.shape, self._settings.resized_crop)
        return to_pixels(content, name, images.shape, crop=images.crop)

    def _bind_transform(self, is_training: bool, split: str) -> Callable[[Fields], Any]:
        assert self._settings.transform
        try:
            return bound(self._settings.transform, {"train": is_training, "split": split})
        except SettingError as error:
            raise InputError(f"data.transform.{error}") from None

    def _input_in(self, result: Any, fields: Fields, name: str) -> Tensor:
        """The classes were counted from the stored labels, so a transform may pass one on but not change it."""
        if isinstance(result, tuple | list) and len(result) == 2:
            result, label = result
            stored = value_at(fields, label_field(fields, self._settings.label_column))
            if stored is not None and as_name(plain(label)) != as_name(plain(stored)):
                raise InputError(
                    f"data.transform gives {name} the label {plain(label)!r}, and it is stored with {stored!r}. A "
                    "built-in task trains on stored labels. Choose them with data.label_column, or name your own task."
                )
        elif isinstance(result, dict) and (main := image_field(fields, self._settings.image_column)) in result:
            label = label_field(fields, self._settings.label_column)
            changed = value_at(result, label)
            return self._input_in((result[main], value_at(fields, label) if changed is None else changed), fields, name)
        if isinstance(result, Image.Image):
            return torch.from_numpy(np.atleast_3d(np.array(result))).permute(2, 0, 1)
        if not isinstance(result, Tensor | np.ndarray):
            raise InputError(
                f"data.transform gives a {type(result).__name__} for {name} and a built-in task needs the model's "
                "input: a tensor, an array or a PIL image, alone or in a pair with the label."
            )
        return torch.as_tensor(result)


def _joined_pixels(images: list[Array]) -> Array | Tensor:
    """A loader process sends an array through a pipe. Shared memory, as for a tensor, pays only if it is large."""
    if len(images) * images[0].nbytes < _PIPED_BYTES:
        return np.stack(images)
    joined: Tensor = default_collate([image.copy() for image in images])  # torch takes no read-only array.
    return joined


def _decoded(fields: Fields, name: str) -> Fields:
    return {key: with_images(value, lambda content: upright(content, name)) for key, value in fields.items()}


def _stacked(samples: list[Fields]) -> Fields:
    """Joins samples field by field. Numbers of one shape become a tensor, and anything else stays a list."""
    batch: Fields = {}
    for name in dict.fromkeys(itertools.chain(*samples)):
        batch[name] = values = [sample.get(name) for sample in samples]
        if all(isinstance(value, int | float | list | np.ndarray | np.generic) for value in values):
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                batch[name] = torch.tensor(np.array(values) if hasattr(values[0], "dtype") else values)
    return batch
