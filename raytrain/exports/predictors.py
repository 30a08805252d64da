"""The inputs, outputs and inference of an exported MLflow model, for each kind of task."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from raytrain.data.images.pixels import to_pixels
from raytrain.data.images.schema import ImageSchema
from raytrain.data.tables.schema import TableSchema
from raytrain.engine.checkpoint.trained import Trained
from raytrain.engine.step.transfer import on_device
from raytrain.errors import InputError
from raytrain.rng import reseed
from raytrain.tasks.classifier import Classification
from raytrain.tasks.gan import Gan
from raytrain.tasks.language import LanguageModelling
from raytrain.tasks.pictures import png_bytes, to_pil_image
from raytrain.tasks.task import Slice
from raytrain.tasks.transforms import as_input
from raytrain.user_dataset.schema import DatasetSchema

_BATCH_ROWS = 64
_MAX_TOKENS = 100_000

Columns = Mapping[Any, Any]
"""Each field's rows, by the field's name."""
Params = Mapping[str, Any]


@dataclass(frozen=True)
class Field:
    """One input or output in a model's signature. A lone tensor has no name."""

    name: str | None
    dtype: str
    """NumPy's name for it, or `string` or `binary`."""
    shape: tuple[int, ...] = ()
    """The shape of one row."""


class Predictor(ABC):
    """Describes a trained task's signature, and runs the task on the rows of a request."""

    inputs: list[Field]
    outputs: list[Field]
    params: dict[str, int | float] = {}
    """The parameters that a request may set, with their defaults."""
    tabular_inputs = True
    """Whether the inputs are a DataFrame's columns, rather than tensors."""
    tabular_outputs = True

    def __init__(self, trained: Trained) -> None:
        self._runtime = trained.runtime
        self._device = trained.runtime.device
        self._task: Any = trained.task
        self._schema: Any = trained.schema

    def __call__(self, columns: Columns, params: Params) -> dict[Any, Any]:
        outputs: dict[Any, Any] = {field.name: [] for field in self.outputs}
        with self._runtime.applied(), self._runtime.autocast(), torch.no_grad():
            reseed(self._device, params.get("seed", 0), "generate")
            for start in range(0, len(next(iter(columns.values()))), _BATCH_ROWS):
                batch = {name: rows[start : start + _BATCH_ROWS] for name, rows in columns.items()}
                predicted = self.predict(batch, {**self.params, **params})
                for name, rows in outputs.items():
                    rows.extend(predicted[name])
        return outputs

    @abstractmethod
    def predict(self, batch: Columns, params: Params) -> Columns: ...

    def _pixels(self, files: Iterable[Any]) -> torch.Tensor:
        """Decodes image files as training did, to (batch, height, width, channels)."""
        images = [to_pixels(bytes(file), "that was sent", self._schema.shape, self._schema.levels) for file in files]
        return torch.tensor(np.stack(images), device=self._device)


class _TextGenerator(Predictor):
    """Continues prompts with a language model."""

    inputs = [Field("prompt", "string")]
    outputs = [Field("text", "string")]
    params = {"tokens": 100, "temperature": 0.8, "top_k": 0, "top_p": 1.0, "seed": 0}

    def predict(self, batch: Columns, params: Params) -> Columns:
        tokens = params["tokens"]
        sampling = (params["temperature"], params["top_k"], params["top_p"])
        if not 0 <= tokens <= _MAX_TOKENS or min(sampling) < 0:
            raise InputError(f"Ask for 0 to {_MAX_TOKENS:,} tokens, and for no negative temperature, top_k or top_p.")
        return {"text": [self._task.language_model.generate(prompt, tokens, *sampling) for prompt in batch["prompt"]]}


class _ImageClassifier(Predictor):
    """Classifies image files."""

    inputs = [Field("image", "binary")]
    outputs = [Field("class", "string"), Field("probability", "float64"), Field("probabilities", "string")]

    def predict(self, batch: Columns, params: Params) -> Columns:
        rankings = self._task.ranked_classes(self._pixels(batch["image"]))
        return {
            "class": [ranking[0][0] for ranking in rankings],
            "probability": [ranking[0][1] for ranking in rankings],
            "probabilities": [json.dumps(dict(ranking)) for ranking in rankings],
        }


class _ImageGenerator(Predictor):
    """Generates a PNG file for each label with a GAN."""

    inputs = [Field("label", "string")]
    outputs = [Field("image", "binary")]
    params = {"seed": 0}

    def predict(self, batch: Columns, params: Params) -> Columns:
        gan = self._task
        labels = [gan.class_index(str(label)) if gan.conditional else 0 for label in batch["label"]]
        images = gan.generate(torch.tensor(labels, device=self._device))
        return {"image": [png_bytes(to_pil_image(image)) for image in images]}


class _CustomPredictor(Predictor):
    """Calls the `predict` of a user's task. Subclasses turn a request into the tensors that the task trained on."""

    tabular_outputs = False

    def predict(self, batch: Columns, params: Params) -> Columns:
        outputs = self._task.predict(Slice(self._tensors(batch)))
        if not isinstance(outputs, Mapping):
            outputs = {None: outputs}
        return {
            name: (rows.float() if rows.is_floating_point() else rows).cpu().numpy() for name, rows in outputs.items()
        }

    @abstractmethod
    def _tensors(self, batch: Columns) -> Any: ...

    @torch.no_grad()
    def _infer_outputs(self, example: Columns) -> list[Field]:
        return [Field(name, rows.dtype.name, rows.shape[1:]) for name, rows in self.predict(example, {}).items()]


class _TablePredictor(_CustomPredictor):
    """Serves a user's task from a table's raw columns."""

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        schema = self._schema
        features = [name for name in schema.tensors if name not in (schema.label, schema.weight)]
        self._keys = list(trained.task.inputs or features[:1])
        self._allows_missing = getattr(trained.config.data, "missing", None) == "nan"
        self.inputs = []
        example = {}
        for name in dict.fromkeys(schema.sources(self._keys)):
            column = schema.columns[name]
            dtype = "string" if "categories" in column else column["dtype"].replace("32", "64")
            self.inputs.append(Field(name, dtype, tuple(column["shape"])))
            example[name] = column.get("categories", [np.zeros(column["shape"], column["dtype"]).tolist()])[:1]
        self.outputs = self._infer_outputs(example)

    def _tensors(self, batch: Columns) -> Any:
        arrays = {
            name: self._schema.reader(name, self._allows_missing).read(list(rows), lambda _: "A row that was sent")
            for name, rows in batch.items()
        }
        return on_device(self._schema.joined(arrays, self._keys), self._device)


class _ImagePredictor(_CustomPredictor):
    """Serves a user's task from image files."""

    inputs = _ImageClassifier.inputs

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        blank = Image.new("I;16", (8, 8))  # A run on 16-bit images takes no other kind.
        self.outputs = self._infer_outputs({"image": [png_bytes(blank)]})

    def _tensors(self, batch: Columns) -> Any:
        return {"image": as_input(self._pixels(batch["image"]))}


class _DatasetPredictor(_CustomPredictor):
    """Serves a user's task from tensors like those of the user's Dataset."""

    tabular_inputs = False

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        keys = trained.task.inputs or [self._schema.fields[0]["key"]]
        fields = [field for field in self._schema.fields if field["key"] in keys]
        self._fields = {
            field["key"]: Field(str(field["key"]) if len(fields) > 1 else None, field["dtype"], tuple(field["shape"]))
            for field in fields
        }
        self.inputs = list(self._fields.values())
        self.outputs = self._infer_outputs(
            {field.name: np.zeros((1, *field.shape), field.dtype) for field in self.inputs}
        )

    def _tensors(self, batch: Columns) -> Any:
        return on_device({key: np.asarray(batch[field.name]) for key, field in self._fields.items()}, self._device)


def predictor_for(trained: Trained) -> Predictor:
    match trained.task, trained.schema:
        case LanguageModelling(), _:
            return _TextGenerator(trained)
        case Gan(), _:
            return _ImageGenerator(trained)
        case Classification(), ImageSchema():
            return _ImageClassifier(trained)
        case _, TableSchema():
            return _TablePredictor(trained)
        case _, ImageSchema():
            return _ImagePredictor(trained)
        case _, DatasetSchema(fields=fields) if fields:
            return _DatasetPredictor(trained)
    raise InputError("The inputs of this task are not known, so it cannot be served. Choose --format safetensors.")
