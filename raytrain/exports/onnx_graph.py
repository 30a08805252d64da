"""Describes what an ONNX export computes: a trained task, with its preprocessing as operations on tensors."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain.data.images.schema import ImageSchema
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.tables.schema import TableSchema
from raytrain.data.text.tokenizers.base import tokenizer_of
from raytrain.engine.checkpoint.trained import Trained
from raytrain.errors import InputError
from raytrain.exports.classes import require_one_each
from raytrain.exports.onnx_images import fitted
from raytrain.tasks.classifier import Classification
from raytrain.tasks.gan import Generation
from raytrain.tasks.huggingface import is_huggingface
from raytrain.tasks.inputs import DatasetInputs
from raytrain.tasks.modules import TaskModules
from raytrain.tasks.pairing import language_model_of
from raytrain.tasks.regression import Regression
from raytrain.tasks.seq2seq import Seq2Seq
from raytrain.tasks.serving_inputs import input_keys, named_outputs
from raytrain.tasks.task import Slice
from raytrain.tasks.transforms import as_input
from raytrain.user_dataset.samples import nested, path_of
from raytrain.user_dataset.schema import DatasetSchema

Tensors = dict[str, Tensor]
_ADVICE = "Choose --format mlflow or safetensors."


@dataclass(frozen=True)
class Port:
    """One input of the graph."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    """That of one row, in the example that is traced."""
    free: dict[int, str] = field(default_factory=dict)
    """Names the dimensions of a row that should take any size."""
    high: int = 2
    """Whole numbers lie below this."""
    categories: list[str] | None = None
    """The names that it takes in place of their codes."""


class Graph(nn.Module):
    """Maps the ports' tensors, in order, to the task's outputs."""

    def __init__(self, trained: Trained, classes: list[str] | None) -> None:
        super().__init__()
        self.held = TaskModules(trained.task).held
        self.model = trained.task.model
        self.metadata: dict[str, str] = {}
        self.classes = classes or getattr(trained.task, "classes", None)
        if isinstance(trained.task, Generation) and not trained.task.conditional:
            self.classes = None
        self._trained = trained
        self._names_outputs = classes is not None
        self.ports, self._compute = self._plan()
        if self.classes:
            self.metadata["classes"] = json.dumps(self.classes)
        if tokenizer := tokenizer_of(trained.schema):
            values = tokenizer.to_json()
            self.metadata["tokenizer"] = json.dumps(values.get("definition") or {"vocabulary": tokenizer.vocabulary})

    def outputs(self, *inputs: Tensor) -> Tensors:
        return self._compute(dict(zip(self.ports, inputs, strict=True)))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(*inputs).values())

    def _plan(self) -> tuple[dict[str, Port], Callable[[Tensors], Tensors]]:
        trained = self._trained
        task = trained.task
        if isinstance(task, Seq2Seq):
            raise InputError(f"A text-to-text model writes in a loop, which one ONNX graph does not hold. {_ADVICE}")
        if isinstance(task, Generation):
            ports = {"noise": Port(torch.float32, (task.networks.latent,))}
            if task.conditional:
                ports["label"] = Port(torch.int64, (), high=len(task.classes))
            return ports, self._draw
        if language := language_model_of(task, trained.config, trained.schema):
            length = max(2, min(8, language.context - 1))
            return {"input_ids": Port(torch.int64, (length,), {0: "tokens"}, len(language.vocabulary))}, self._continue
        ports, columns = self._inputs()
        return ports, lambda inputs: self._predict(columns(inputs), next(iter(inputs.values())).shape[0])

    def _inputs(self) -> tuple[dict[str, Port], Callable[[Tensors], Any]]:
        """Returns the ports, and the function that makes a slice's columns of their tensors."""
        task = self._trained.task
        schema = self._trained.schema
        is_built_in = isinstance(task, Classification | Regression)
        keys = input_keys(task, schema)
        match schema:
            case ImageSchema():
                height, width, channels = schema.shape
                dtype = torch.float32 if schema.levels else torch.uint8
                port = Port(dtype, (height + 5, width + 9, channels), {0: "height", 1: "width"}, 256)
                scale = (
                    (lambda pixels: pixels.to(torch.uint8)) if is_built_in else (lambda pixels: as_input(pixels) / 255)
                )
                return {"image": port}, lambda inputs: {"image": scale(fitted(inputs["image"], schema))}
            case TableSchema():
                names = schema.inputs if is_built_in else list(map(str, keys))
                ports = {name: _column_port(schema.columns[name]) for name in schema.sources(names)}
                return ports, lambda inputs: {name: _joined(schema, name, inputs) for name in names}
            case TextsSchema():
                names = list(
                    schema.inputs_of([("text",) * len(schema.text_columns)]) if is_built_in else map(str, keys)
                )
                self.metadata |= {"max_length": str(schema.max_length), "pad_id": str(schema.pad)}
                return {name: _text_port(name, schema) for name in names}, dict
            case DatasetSchema():
                return self._dataset_inputs(schema, keys)
        raise InputError(f"The inputs of this task are not known, so it has no graph. {_ADVICE}")

    def _dataset_inputs(
        self, schema: DatasetSchema, keys: list[Any]
    ) -> tuple[dict[str, Port], Callable[[Tensors], Any]]:
        model_inputs = getattr(self._trained.task, "model_inputs", None)
        is_classifier = isinstance(model_inputs, DatasetInputs)
        fields = (
            schema.inputs if is_classifier else [each for key in keys for each in schema.fields if each["key"] == key]
        )
        used = model_inputs.used_fields() if isinstance(model_inputs, DatasetInputs) else [True] * len(fields)
        names = [_field_name(each) if is_used else None for each, is_used in zip(fields, used, strict=True)]
        ports = {}
        for name, described in zip(names, fields, strict=True):
            if name and not isinstance(getattr(torch, described["dtype"], None), torch.dtype):
                raise InputError(f"The input {name} is not a tensor, so ONNX cannot take it. {_ADVICE}")
            if name:
                free = {index: f"{name}_{index + 1}" for index in range(len(described["shape"]))}
                ports[name] = Port(getattr(torch, described["dtype"]), tuple(described["shape"]), free)
        if not ports:
            raise InputError(f"The inputs of this task are not known, so it has no graph. {_ADVICE}")

        def columns(inputs: Tensors) -> Any:
            items = nested(fields, [inputs[name] if name else None for name in names])
            return {"inputs": items} if is_classifier else items

        return ports, columns

    def _predict(self, columns: Any, rows: int) -> Tensors:
        task = self._trained.task
        if isinstance(task, Regression):
            return {"value": task.predict(Slice(columns))}
        if isinstance(task, Classification):
            logits = task.logits(task.model_inputs.arguments(Slice(columns)), rows).float()
            return self._classified(logits[:, : len(task.classes)], task.probabilities(logits))
        outputs = {name or "output": tensor for name, tensor in named_outputs(task.predict(Slice(columns))).items()}
        if not self._names_outputs:
            return outputs
        logits = outputs.get("logits", next(iter(outputs.values())))
        require_one_each(self.classes or [], logits.shape[1] if logits.ndim == 2 else 0)
        return self._classified(logits, logits.softmax(1))

    def _classified(self, logits: Tensor, probabilities: Tensor) -> Tensors:
        return {
            "logits": logits,
            "probabilities": probabilities[:, : logits.shape[1]].float(),
            "class": logits.argmax(1),
        }

    def _draw(self, inputs: Tensors) -> Tensors:
        noise = inputs["noise"]
        labels = inputs.get("label", noise.new_zeros(noise.shape[0], dtype=torch.int64))
        networks: Any = self.model
        return {"image": networks.generator(noise, labels).float().clamp(0, 1).permute(0, 2, 3, 1)}

    def _continue(self, inputs: Tensors) -> Tensors:
        tokens = inputs["input_ids"]
        if is_huggingface(self.model):
            return {"logits": self.model(tokens, use_cache=False).logits.float()}
        logits = self.model(tokens, None)[0] if getattr(self.model, "recurrent", False) else self.model(tokens)
        return {"logits": logits.float()}


def _column_port(column: dict[str, Any]) -> Port:
    if "categories" in column:
        return Port(torch.int64, (), high=len(column["categories"]), categories=column["categories"])
    return Port(torch.from_numpy(np.zeros(0, column["dtype"])).dtype, tuple(column["shape"]))


def _joined(schema: TableSchema, name: str, inputs: Tensors) -> Tensor:
    """Does what `TableSchema.joined` does."""
    source = schema.tensors[name]
    if isinstance(source, str):
        return inputs[source]
    dtype = torch.from_numpy(schema.zeros()[name]).dtype
    return torch.cat([inputs[column].to(dtype).reshape(inputs[column].shape[0], -1) for column in source], 1)


def _text_port(name: str, schema: TextsSchema) -> Port:
    high = len(schema.tokenizer.vocabulary) if name.endswith("input_ids") else 2
    length = max(2, min(6, schema.max_length - 1))
    return Port(torch.int64, (length,), {0: "pair_tokens" if name.startswith("pair_") else "tokens"}, high)


def _field_name(described: dict[str, Any]) -> str:
    """A tokenizer's keys keep their names, although the batch has them at a position."""
    path = path_of(described)
    name = ".".join(map(str, path[1:] if path[0] == 0 and len(path) > 1 else path))
    return f"input_{name}" if name[0].isdecimal() else name
