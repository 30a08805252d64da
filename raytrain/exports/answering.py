"""What a served model takes and answers, for each kind of task."""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from raytrain.data.images.pixels import to_pixels
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.shards import Array
from raytrain.data.tables.schema import TableSchema
from raytrain.engine.checkpoint.trained import Trained
from raytrain.engine.step.feed import on_device
from raytrain.errors import InputError
from raytrain.rng import reseed
from raytrain.tasks.classifier import Classification
from raytrain.tasks.gan import Gan
from raytrain.tasks.images import as_input
from raytrain.tasks.language import LanguageModelling
from raytrain.tasks.pictures import as_picture
from raytrain.tasks.task import Slice
from raytrain.user_dataset.schema import DatasetSchema

_ROWS_AT_ONCE = 64
_MOST_TOKENS = 100_000


@dataclass(frozen=True)
class Field:
    name: str | None
    dtype: str
    """NumPy's name, or `string` or `binary`."""
    shape: tuple[int, ...] = ()
    """Of one row."""


class Answerer(ABC):
    inputs: list[Field]
    outputs: list[Field]
    takes_columns = gives_columns = True
    """Or else tensors."""
    options: dict[str, int | float] = {}

    def __init__(self, trained: Trained) -> None:
        self._trained, self._device = trained, trained.runtime.device

    def __call__(self, columns: Mapping[Any, Any], options: Mapping[str, Any]) -> dict[Any, Any]:
        with self._trained.runtime.applied(), self._trained.runtime.autocast(), torch.no_grad():
            reseed(self._device, options.get("seed", 0), "generate")
            count = len(next(iter(columns.values())))
            blocks = (
                {name: each[start : start + _ROWS_AT_ONCE] for name, each in columns.items()}
                for start in range(0, count, _ROWS_AT_ONCE)
            )
            answers = [self.answer(block, {**self.options, **options}) for block in blocks]
        return {
            name: [row for each in answers for row in each[name]] for name in (field.name for field in self.outputs)
        }

    @abstractmethod
    def answer(self, columns: Mapping[Any, Any], options: Mapping[str, Any]) -> Mapping[Any, Any]: ...


class _Writer(Answerer):
    inputs, outputs = [Field("prompt", "string")], [Field("text", "string")]
    options = {"tokens": 100, "temperature": 0.8, "top_k": 0, "top_p": 1.0, "seed": 0}

    def answer(self, columns: Mapping[Any, Any], options: Mapping[str, Any]) -> Mapping[Any, Any]:
        task = cast(LanguageModelling, self._trained.task)
        tokens, *sampling = (options[name] for name in ("tokens", "temperature", "top_k", "top_p"))
        if not 0 <= tokens <= _MOST_TOKENS or min(sampling) < 0:
            raise InputError(f"Ask for 0 to {_MOST_TOKENS:,} tokens, and for no negative temperature, top_k or top_p.")
        return {"text": [task.reader.generate(prompt, tokens, *sampling) for prompt in columns["prompt"]]}


class _Classifier(Answerer):
    inputs = [Field("image", "binary")]
    outputs = [Field("class", "string"), Field("probability", "float64"), Field("probabilities", "string")]

    def answer(self, columns: Mapping[Any, Any], options: Mapping[str, Any]) -> Mapping[Any, Any]:
        task = cast(Classification, self._trained.task)
        pixels = _pixels(columns["image"], task.schema)
        ranked = task.ranked_classes(torch.tensor(pixels, device=self._device))
        return {
            "class": [each[0][0] for each in ranked],
            "probability": [each[0][1] for each in ranked],
            "probabilities": [json.dumps(dict(each)) for each in ranked],
        }


class _Painter(Answerer):
    inputs, outputs, options = [Field("label", "string")], [Field("image", "binary")], {"seed": 0}

    def answer(self, columns: Mapping[Any, Any], options: Mapping[str, Any]) -> Mapping[Any, Any]:
        task = cast(Gan, self._trained.task)
        labels = [task.class_index(str(label)) if task.conditional else 0 for label in columns["label"]]
        files = [io.BytesIO() for _ in labels]
        for file, image in zip(files, task.fakes(torch.tensor(labels, device=self._device)), strict=True):
            as_picture(image, plain=True).save(file, "PNG")
        return {"image": [file.getvalue() for file in files]}


class _Predictor(Answerer):
    """A user's task answers through its `predict`, from a table's raw columns or from a Dataset's tensors."""

    gives_columns = False

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        schema, wanted = trained.schema, trained.task.inputs
        if isinstance(schema, TableSchema):
            self._keys: list[Any] = list(
                wanted or [name for name in schema.tensors if name not in (schema.label, schema.weight)][:1]
            )
            described = {name: schema.columns[name] for name in schema.sources(self._keys)}
            self.inputs = [
                Field(
                    name, "string" if "categories" in each else each["dtype"].replace("32", "64"), tuple(each["shape"])
                )
                for name, each in described.items()
            ]
            example = {
                name: each.get("categories", [np.zeros(each["shape"], each["dtype"]).tolist()])[:1]
                for name, each in described.items()
            }
        elif isinstance(schema, ImageSchema):
            self._keys, self.inputs = ["image"], _Classifier.inputs
            Image.new("I;16", (8, 8)).save(blank := io.BytesIO(), "PNG")  # A run on 16-bit images takes no other.
            example = {"image": [blank.getvalue()]}
        elif isinstance(schema, DatasetSchema) and schema.fields:
            fields = [each for each in schema.fields if each["key"] in (wanted or [schema.fields[0]["key"]])]
            self._keys, self.takes_columns = [each["key"] for each in fields], False
            self.inputs = [
                Field(str(each["key"]) if len(fields) > 1 else None, each["dtype"], tuple(each["shape"]))
                for each in fields
            ]
            example = {each.name: np.zeros((1, *each.shape), each.dtype) for each in self.inputs}  # type: ignore[misc]
        else:
            raise InputError(
                "The inputs of this task are not known, so it cannot be served. Choose --format safetensors."
            )
        with torch.no_grad():
            self.outputs = [
                Field(name, each.dtype.name, each.shape[1:]) for name, each in self.answer(example, {}).items()
            ]

    def answer(self, columns: Mapping[Any, Any], options: Mapping[str, Any]) -> Mapping[Any, Array]:
        schema, task = self._trained.schema, self._trained.task
        if isinstance(schema, TableSchema):
            allows_missing = getattr(self._trained.config.data, "missing", None) == "nan"
            read = {
                name: schema.reader(name, allows_missing).read(list(each), lambda index: "A row that was sent")
                for name, each in columns.items()
            }
            rows = on_device(schema.joined(read, self._keys), self._device)
        elif isinstance(schema, ImageSchema):
            pixels = _pixels(columns["image"], schema)
            rows = {"image": as_input(torch.tensor(pixels, device=self._device))}
        else:
            rows = on_device(
                {key: np.asarray(columns[field.name]) for key, field in zip(self._keys, self.inputs, strict=True)},
                self._device,
            )
        outputs = task.predict(Slice(rows))
        named: Mapping[Any, torch.Tensor] = outputs if isinstance(outputs, Mapping) else {None: outputs}
        return {
            name: (each.float() if each.is_floating_point() else each).cpu().numpy() for name, each in named.items()
        }


def _pixels(files: Iterable[Any], schema: ImageSchema) -> Array:
    return np.stack([to_pixels(bytes(content), "that was sent", schema.shape, schema.levels) for content in files])


def answerer_for(trained: Trained) -> Answerer:
    if isinstance(trained.task, LanguageModelling):
        return _Writer(trained)
    if isinstance(trained.task, Gan):
        return _Painter(trained)
    is_classifier = isinstance(trained.task, Classification) and isinstance(trained.schema, ImageSchema)
    return _Classifier(trained) if is_classifier else _Predictor(trained)
