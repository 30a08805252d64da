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
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.tables.schema import TableSchema
from raytrain.engine.checkpoint.trained import Trained
from raytrain.engine.step.transfer import on_device
from raytrain.errors import InputError
from raytrain.exports.classes import require_one_each
from raytrain.rng import reseed
from raytrain.tasks.classifier import Classification, ranked_classes
from raytrain.tasks.gan import Generation
from raytrain.tasks.generation import LanguageModel
from raytrain.tasks.inputs import DatasetInputs
from raytrain.tasks.pairing import language_model_of
from raytrain.tasks.pictures import png_bytes, to_pil_image
from raytrain.tasks.regression import Regression
from raytrain.tasks.seq2seq import Seq2Seq
from raytrain.tasks.serving_inputs import input_keys, named_outputs
from raytrain.tasks.task import Slice
from raytrain.tasks.transforms import as_input
from raytrain.user_dataset.samples import TEXT, nested, path_of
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

    def _results(self, tensors: dict[str, torch.Tensor]) -> Columns:
        """Gives a built-in task's results."""
        return _by_column(self._task.results(Slice(tensors), len(next(iter(tensors.values())))))

    def _tokens(self, batch: Columns) -> Any:
        """Tokenizes a request's texts as training did."""
        texts = zip(*(map(str, batch[name]) for name in self._schema.text_columns), strict=True)
        return on_device(self._schema.inputs_of(list(texts)), self._device)

    def _pixels(self, files: Iterable[Any]) -> torch.Tensor:
        """Decodes image files as training did, to (batch, height, width, channels)."""
        schema = self._schema
        images = [
            to_pixels(bytes(file), "that was sent", schema.shape, schema.levels, crop=schema.crop) for file in files
        ]
        return torch.tensor(np.stack(images), device=self._device)


def _by_column(rows: list[dict[str, Any]]) -> Columns:
    """Any list or mapping becomes JSON."""
    return {
        name: [json.dumps(row[name]) if isinstance(first, list | dict) else row[name] for row in rows]
        for name, first in rows[0].items()
    }


class _RawTable:
    """Describes the columns that some of a table's tensors are made of, and reads a request's as training did."""

    def __init__(self, trained: Trained, keys: list[Any]) -> None:
        assert isinstance(trained.schema, TableSchema)
        self._schema = trained.schema
        self._keys = keys
        self._device = trained.runtime.device
        self._allows_missing = getattr(trained.config.data, "missing", None) == "nan"
        self.fields = []
        self.example = {}
        for name in self._schema.sources(keys):
            column = self._schema.columns[name]
            dtype = "string" if "categories" in column else column["dtype"].replace("32", "64")
            self.fields.append(Field(name, dtype, tuple(column["shape"])))
            self.example[name] = column.get("categories", [np.zeros(column["shape"], column["dtype"]).tolist()])[:1]

    def tensors(self, batch: Columns) -> Any:
        arrays = {
            name: self._schema.reader(name, self._allows_missing).read(list(rows), lambda _: "A row that was sent")
            for name, rows in batch.items()
        }
        return on_device(self._schema.joined(arrays, self._keys), self._device)


class _TextGenerator(Predictor):
    """Continues prompts with a language model, or answers them with a chat model."""

    inputs = [Field("prompt", "string")]
    outputs = [Field("text", "string")]
    params = {"tokens": 100, "temperature": 0.8, "top_k": 0, "top_p": 1.0, "seed": 0}

    def __init__(self, trained: Trained, model: LanguageModel) -> None:
        super().__init__(trained)
        self._model = model

    def predict(self, batch: Columns, params: Params) -> Columns:
        tokens = params["tokens"]
        sampling = (params["temperature"], params["top_k"], params["top_p"])
        if not 0 <= tokens <= _MAX_TOKENS or min(sampling) < 0:
            raise InputError(f"Ask for 0 to {_MAX_TOKENS:,} tokens, and for no negative temperature, top_k or top_p.")
        return {"text": [self._model.generate(prompt, tokens, *sampling) for prompt in batch["prompt"]]}


def _class_fields(is_multi_label: object) -> list[Field]:
    """Lists a classifier's outputs. Its `probabilities` and, where a row may have several, its `classes` are JSON."""
    fields = [Field("class", "string"), Field("probability", "float64"), Field("probabilities", "string")]
    return [*fields, Field("classes", "string")] if is_multi_label else fields


class _Classifier(Predictor):
    """Names each row's class."""

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        self.outputs = _class_fields(self._schema.multi_label)


class _ImageClassifier(_Classifier):
    """Classifies image files."""

    inputs = [Field("image", "binary")]

    def predict(self, batch: Columns, params: Params) -> Columns:
        return self._results({"image": self._pixels(batch["image"])})


class _TableClassifier(_Classifier):
    """Classifies rows of a table's raw columns."""

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        self._table = _RawTable(trained, self._schema.inputs)
        self.inputs = self._table.fields

    def predict(self, batch: Columns, params: Params) -> Columns:
        return self._results(self._table.tensors(batch))


class _TextTask(Predictor):
    """Gives texts, under the names of their columns in training, a class, a number or a text."""

    def __init__(self, trained: Trained, outputs: list[Field]) -> None:
        super().__init__(trained)
        self.inputs = [Field(name, "string") for name in self._schema.text_columns]
        self.outputs = outputs

    def predict(self, batch: Columns, params: Params) -> Columns:
        return self._results(self._tokens(batch))


class _DatasetClassifier(Predictor):
    """Maps inputs like those that a Dataset's collate function gives, of any size, to logits."""

    outputs = [Field(None, "float32", (-1,))]
    tabular_inputs = False
    tabular_outputs = False

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        used = self._task.model_inputs.used_fields()
        self._fields: list[Field | None] = []
        for described, is_used in zip(self._schema.inputs, used, strict=True):
            path = path_of(described)
            if is_used and described["dtype"] not in (TEXT, *np.sctypeDict):
                raise InputError(
                    f"The input {path[-1]!r} is neither texts nor an array with a row for each sample, so it cannot "
                    "be served. Choose --format safetensors."
                )
            # A tokenizer's keys keep their names, although the batch has them at a position.
            name = ".".join(map(str, path[1:] if path[0] == 0 and len(path) > 1 else path)) if sum(used) > 1 else None
            field = Field(name, described["dtype"], (-1,) * len(described["shape"]))
            self._fields.append(field if is_used else None)
        self.inputs = [field for field in self._fields if field]

    def predict(self, batch: Columns, params: Params) -> Columns:
        values = [self._values(field, batch) if field else None for field in self._fields]
        arguments = self._task.model_inputs.arguments(Slice({"inputs": nested(self._schema.inputs, values)}))
        logits = self._task.logits(arguments, len(batch[self.inputs[0].name]))
        return {None: logits.float().cpu().numpy()}

    def _values(self, field: Field, batch: Columns) -> Any:
        rows = np.asarray(batch[field.name])
        return rows.tolist() if field.dtype == TEXT else on_device(rows, self._device)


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
        outputs = named_outputs(self._task.predict(Slice(self._tensors(batch))))
        return {name: rows.cpu().numpy() for name, rows in outputs.items()}

    @abstractmethod
    def _tensors(self, batch: Columns) -> Any: ...

    @torch.no_grad()
    def _infer_outputs(self, example: Columns) -> list[Field]:
        return [Field(name, rows.dtype.name, rows.shape[1:]) for name, rows in self.predict(example, {}).items()]


class _TablePredictor(_CustomPredictor):
    """Serves a user's task from a table's raw columns."""

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        self._table = _RawTable(trained, input_keys(trained.task, trained.schema))
        self.inputs = self._table.fields
        self.outputs = self._infer_outputs(self._table.example)

    def _tensors(self, batch: Columns) -> Any:
        return self._table.tensors(batch)


class _ImagePredictor(_CustomPredictor):
    """Serves a user's task from image files."""

    inputs = _ImageClassifier.inputs

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        blank = Image.new("I;16", (8, 8))  # A run on 16-bit images takes no other kind.
        self.outputs = self._infer_outputs({"image": [png_bytes(blank)]})

    def _tensors(self, batch: Columns) -> Any:
        return {"image": as_input(self._pixels(batch["image"]))}


class _TextPredictor(_CustomPredictor):
    """Serves a user's task from texts."""

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        self.inputs = [Field(name, "string") for name in self._schema.text_columns]
        self.outputs = self._infer_outputs({name: ["text"] for name in self._schema.text_columns})

    def _tensors(self, batch: Columns) -> Any:
        tokens = self._tokens(batch)
        return {name: tokens[name] for name in input_keys(self._task, self._schema)}


class _DatasetPredictor(_CustomPredictor):
    """Serves a user's task from tensors like those of the user's Dataset."""

    tabular_inputs = False

    def __init__(self, trained: Trained) -> None:
        super().__init__(trained)
        keys = input_keys(trained.task, trained.schema)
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


class _NamedClasses(Predictor):
    """Names the classes of another predictor's logits."""

    def __init__(self, trained: Trained, inner: Predictor, classes: list[str]) -> None:
        super().__init__(trained)
        self._inner = inner
        self._classes = classes
        self._logits = next((field for field in inner.outputs if field.name == "logits"), inner.outputs[0])
        self._is_built_in = isinstance(trained.task, Classification)
        if not self._is_built_in:
            require_one_each(classes, self._logits.shape[0] if len(self._logits.shape) == 1 else 0)
        self.inputs = inner.inputs
        self.tabular_inputs = inner.tabular_inputs
        self.outputs = _class_fields(self._is_built_in and self._schema.multi_label)

    def predict(self, batch: Columns, params: Params) -> Columns:
        logits = torch.tensor(self._inner.predict(batch, params)[self._logits.name])
        if self._is_built_in:
            return _by_column(self._task.ranked(self._task.probabilities(logits), None))
        return _by_column(ranked_classes(logits.double().softmax(1), self._classes))


def predictor_for(trained: Trained, classes: list[str] | None = None) -> Predictor:
    """With `classes`, it gives their names in place of the data's, or of logits."""
    predictor = _plain_predictor(trained)
    if classes is None:
        return predictor
    if isinstance(trained.task, Classification):
        trained.task.classes = classes
    elif not isinstance(predictor, _CustomPredictor):
        raise InputError("--classes names the classes of a classifier, and this model is none. Remove it.")
    return predictor if predictor.tabular_outputs else _NamedClasses(trained, predictor, classes)


def _plain_predictor(trained: Trained) -> Predictor:
    if model := language_model_of(trained.task, trained.config, trained.schema):
        return _TextGenerator(trained, model)
    match trained.task, trained.schema:
        case Generation(), _:
            return _ImageGenerator(trained)
        case Regression(), _:
            return _TextTask(trained, [Field("value", "float64")])
        case Seq2Seq(), _:
            return _TextTask(trained, [Field("text", "string")])
        case Classification(), TextsSchema() as schema:
            return _TextTask(trained, _class_fields(schema.multi_label))
        case Classification(), ImageSchema():
            return _ImageClassifier(trained)
        case Classification(), TableSchema():
            return _TableClassifier(trained)
        case Classification(model_inputs=DatasetInputs()), _:
            return _DatasetClassifier(trained)
        case _, TableSchema():
            return _TablePredictor(trained)
        case _, TextsSchema():
            return _TextPredictor(trained)
        case _, ImageSchema():
            return _ImagePredictor(trained)
        case _, DatasetSchema(fields=fields) if fields:
            return _DatasetPredictor(trained)
    raise InputError("The inputs of this task are not known, so it cannot be served. Choose --format safetensors.")
