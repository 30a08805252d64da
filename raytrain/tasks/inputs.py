"""Turns a slice of each kind of data into the arguments of a classifier's model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.data.images.schema import ImageSchema
from raytrain.data.sequences.schema import TextsSchema
from raytrain.data.tables.schema import TableSchema
from raytrain.tasks.signature import Arguments, Signature
from raytrain.tasks.task import Slice
from raytrain.tasks.transforms import as_input
from raytrain.user_dataset.samples import OTHER, TEXT, Field, nested
from raytrain.user_dataset.schema import DatasetSchema

LabelledSchema = ImageSchema | TableSchema | TextsSchema | DatasetSchema
Crop = Callable[[Tensor], Tensor]
"""Changes images (rows, height, width, channels) while they are still bytes, which is quicker."""


class Inputs(ABC):
    """Knows where one kind of data has its inputs and its labels."""

    label = "label"
    are_images = False
    """Whether the first argument is images (rows, channels, height, width)."""

    @abstractmethod
    def arguments(self, rows: Slice, crop: Crop | None = None) -> Arguments: ...

    @abstractmethod
    def example(self, device: torch.device) -> Arguments:
        """Makes up the arguments for one row."""


class ImageInputs(Inputs):
    """Passes prepared images as floats from 0 to 1."""

    are_images = True

    def __init__(self, schema: ImageSchema) -> None:
        self._shape = schema.shape

    def arguments(self, rows: Slice, crop: Crop | None = None) -> Arguments:
        return Arguments([as_input(crop(rows["image"]) if crop else rows["image"])])

    def example(self, device: torch.device) -> Arguments:
        return Arguments([as_input(torch.zeros(1, *self._shape, device=device))])


class TableInputs(Inputs):
    """Passes a table's tensors by name or by position, or to a model of one input as features (rows, features)."""

    def __init__(self, schema: TableSchema, model: nn.Module) -> None:
        self.label = str(schema.label)
        self._schema = schema
        self._tensors = schema.inputs
        self._dtype = _float_dtype(model)
        # Only an embedding has a use for whole numbers.
        self._keeps_integers = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())
        signature = Signature(model)
        are_named = set(signature.required) <= set(self._tensors) <= set(signature.names)
        self._names = self._tensors if are_named or not signature.positions else None
        self._joins = self._names is None and len(signature.required) <= 1
        if not (self._names or self._joins or len(signature.required) == len(self._tensors)):
            raise signature.mismatch(", ".join(self._tensors))

    def arguments(self, rows: Slice, crop: Crop | None = None) -> Arguments:
        values = [self._cast(rows[name]) for name in self._tensors]
        if self._joins and (len(values) > 1 or values[0].ndim == 1):
            values = [torch.cat([value.reshape(len(value), -1) for value in values], 1)]
        return Arguments(values, self._names)

    def example(self, device: torch.device) -> Arguments:
        tensors = self._schema.zeros()
        return self.arguments(Slice({name: torch.tensor(rows, device=device) for name, rows in tensors.items()}))

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor if self._keeps_integers and tensor.dtype == torch.int64 else tensor.to(self._dtype)


class TextInputs(Inputs):
    """Passes padded token ids and their mask, by transformers' names for them or else by position."""

    label = "labels"

    def __init__(self, schema: TextsSchema, model: nn.Module) -> None:
        self._schema = schema
        self._signature = Signature(model)

    def arguments(self, rows: Slice, crop: Crop | None = None) -> Arguments:
        inputs = {name: column for name, column in rows.columns.items() if name != self.label}
        if "input_ids" in self._signature.names or not self._signature.positions:
            arguments = self._signature.for_mapping(inputs)
        else:
            arguments = self._signature.for_sequence(list(inputs.values()), [])
        if "pair_input_ids" in inputs and not _holds(arguments.values, inputs["pair_input_ids"]):
            raise self._signature.mismatch(", ".join(inputs))
        return arguments

    def example(self, device: torch.device) -> Arguments:
        inputs = self._schema.inputs_of([("text",) * len(self._schema.text_columns)])
        return self.arguments(Slice({name: torch.tensor(rows, device=device) for name, rows in inputs.items()}))


class DatasetInputs(Inputs):
    """Passes what a Dataset's collate function gives as it is, except that images of bytes are scaled to 0 to 1."""

    def __init__(self, schema: DatasetSchema, model: nn.Module) -> None:
        self._schema = schema
        self._signature = Signature(model)
        self._dtype = _float_dtype(model)
        first = self._matched(self._example_inputs(torch.device("cpu"))[1]).values[0]
        is_pixels = isinstance(first, Tensor) and (first.is_floating_point() or first.dtype == torch.uint8)
        self.are_images = is_pixels and first.ndim == 4

    def arguments(self, rows: Slice, crop: Crop | None = None) -> Arguments:
        arguments = self._matched(rows.columns["inputs"])
        if not self.are_images:
            return arguments
        pixels = arguments.values[0].permute(0, 2, 3, 1)
        if crop:
            pixels = crop(pixels)
        return arguments.with_first(pixels.permute(0, 3, 1, 2) if pixels.dtype == self._dtype else as_input(pixels))

    def example(self, device: torch.device) -> Arguments:
        return self.arguments(Slice({"inputs": self._example_inputs(device)[1]}))

    def used_fields(self) -> list[bool]:
        """Says of each of the schema's inputs whether the model gets it."""
        leaves, inputs = self._example_inputs(torch.device("cpu"))
        values = self._matched(inputs).values
        return [_holds(values, leaf) for leaf in leaves]

    def _matched(self, inputs: dict[Any, Any]) -> Arguments:
        label = self._schema.label_at
        if 0 not in inputs and label != 0:
            return self._signature.for_mapping(inputs)
        before = [value for key, value in inputs.items() if isinstance(label, str) or key < label]
        return self._signature.for_sequence(before, list(inputs.values())[len(before) :])

    def _example_inputs(self, device: torch.device) -> tuple[list[Any], dict[Any, Any]]:
        """Makes up a value for each field, and nests those as a batch does."""
        leaves = [_example(field, device) for field in self._schema.inputs]
        return leaves, nested(self._schema.inputs, leaves)


def inputs_for(schema: LabelledSchema, model: nn.Module) -> Inputs:
    if isinstance(schema, ImageSchema):
        return ImageInputs(schema)
    if isinstance(schema, TextsSchema):
        return TextInputs(schema, model)
    return TableInputs(schema, model) if isinstance(schema, TableSchema) else DatasetInputs(schema, model)


def _example(field: Field, device: torch.device) -> Any:
    if field["dtype"] == TEXT:
        return ["text"]
    if field["dtype"] == OTHER:
        return object()
    # Ones, since a length or a mask of 0 would leave nothing to read.
    return torch.ones(1, *field["shape"], dtype=getattr(torch, field["dtype"]), device=device)


def _holds(value: Any, leaf: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return value is leaf or (isinstance(value, list) and any(_holds(item, leaf) for item in value))


def _float_dtype(model: nn.Module) -> torch.dtype:
    return next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
