"""Chooses the columns that the `predict` of a user's task gets, and takes its outputs apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.schema import Schema
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.tables.schema import TableSchema
from raytrain.errors import InputError
from raytrain.tasks.signature import Signature
from raytrain.tasks.task import Task
from raytrain.user_dataset.samples import LABEL_KEYS, Key
from raytrain.user_dataset.schema import DatasetSchema


def input_keys(task: Task, schema: Schema) -> list[Key]:
    """Returns the task's `inputs`, or else the columns that its model takes by name, or else the first."""
    if task.inputs:
        return list(task.inputs)
    available = _columns(schema)
    if type(task).predict is Task.predict:
        signature = Signature(task.model)
        named: list[Key] = [key for key in available if key in signature.names and key not in LABEL_KEYS]
        if named and set(signature.required) <= set(named):
            return named
        if len(signature.required) > 1:
            return available[: len(signature.required)]
    return available[:1]


def named_outputs(outputs: Any) -> dict[str | None, Tensor]:
    """Returns a prediction's tensors by name. A lone tensor has none, and those of a tuple are numbered."""
    if isinstance(outputs, tuple | list):
        outputs = {f"output_{index}": item for index, item in enumerate(outputs)}
    elif not isinstance(outputs, Mapping):
        outputs = {None: outputs}
    tensors = {name: item for name, item in outputs.items() if isinstance(item, Tensor) and item.ndim}
    if not tensors:
        raise InputError("The task's predict must return a tensor with a row for each input, or a mapping of those.")
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def _columns(schema: Schema) -> list[Key]:
    keys: Sequence[Key] = []
    if isinstance(schema, ImageSchema):
        keys = ["image"]
    elif isinstance(schema, TableSchema):
        keys = schema.inputs
    elif isinstance(schema, TextsSchema):
        keys = list(schema.inputs_of([("text",) * len(schema.text_columns)]))
    elif isinstance(schema, DatasetSchema):
        keys = [field["key"] for field in schema.fields]
    return list(keys)
