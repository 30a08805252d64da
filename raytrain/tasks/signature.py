"""Matches a batch's inputs to the parameters of a model's `forward`, and finds the logits in what that returns."""

import inspect
import math
import sys
from collections.abc import Mapping
from inspect import Parameter
from typing import Any, NamedTuple

from torch import Tensor, nn

from raytrain.errors import InputError


class Arguments(NamedTuple):
    """These are the arguments of one call of a model, in the order that the batch has them."""

    values: list[Any]
    names: list[str] | None = None
    """Their keywords, unless they go by position."""

    def with_first(self, value: Any) -> "Arguments":
        return Arguments([value, *self.values[1:]], self.names)

    def call(self, model: nn.Module) -> Any:
        if self.names is None:
            return model(*self.values)
        return model(**dict(zip(self.names, self.values, strict=True)))


class Signature:
    """This says what a model's `forward` takes."""

    def __init__(self, model: nn.Module) -> None:
        try:
            parameters = list(inspect.signature(model.forward).parameters.values())
        except (TypeError, ValueError):  # A traced model has no signature.
            parameters = [Parameter("inputs", Parameter.VAR_POSITIONAL)]
        kinds = [parameter.kind for parameter in parameters]
        plain = [each for each in parameters if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        self.names = [parameter.name for parameter in plain if parameter.kind != Parameter.POSITIONAL_ONLY]
        self.required = [parameter.name for parameter in plain if parameter.default is Parameter.empty]
        self.takes_any_keyword = Parameter.VAR_KEYWORD in kinds
        self.positions = len(plain) - kinds.count(Parameter.KEYWORD_ONLY)
        """How many arguments it takes by position."""
        if Parameter.VAR_POSITIONAL in kinds:
            self.positions = sys.maxsize

    def for_sequence(self, inputs: list[Any], extras: list[Any]) -> Arguments:
        """Passes the inputs that it has room for. `extras`, such as an index, go only to required parameters."""
        values = [*inputs, *extras][: max(1, min(len(inputs), self.positions), len(self.required))]
        if len(values) == 1 or len(inputs) == 1:
            if isinstance(values[0], Mapping) and (len(values) == 1 or set(self.required) <= values[0].keys()):
                return self.for_mapping(values[0])
            if self._spreads(values[0]):
                values = list(values[0])[: self.positions]
        if len(values) < len(self.required):
            raise self.mismatch(f"{len(values)} beside the label")
        return Arguments(values)

    def for_mapping(self, inputs: Mapping[str, Any]) -> Arguments:
        """Passes the inputs by their names if it can, else by position, and else as the one mapping."""
        names = [name for name in inputs if name in self.names]
        is_lone = len(inputs) == 1 and not names and self.positions > 0
        if self.takes_any_keyword and not is_lone:
            names = list(inputs)
        if names and set(self.required) <= set(names):
            return Arguments([inputs[name] for name in names], names)
        if len(self.required) > 1:
            if names or len(inputs) != len(self.required):
                raise self.mismatch(", ".join(inputs))
            return Arguments(list(inputs.values()))
        large = [value for value in inputs.values() if isinstance(value, Tensor) and value.ndim > 1]
        is_image = bool(large) and large[0].ndim == 4
        if self.required == ["batch"] and not (is_image and len(inputs) == 1):
            return Arguments([inputs])
        # Beside one tensor of several dimensions, a number or a text for each row is an id or a path.
        if is_image or len(large) == 1:
            return Arguments(large[:1])
        return Arguments(list(inputs.values()) if len(inputs) == 1 else [inputs])

    def mismatch(self, given: str) -> InputError:
        return InputError(
            f"The model's forward takes ({', '.join(self.names)}), and the inputs are {given}. Give its parameters "
            "the inputs' names, or name your own task in task.kind."
        )

    def _spreads(self, value: Any) -> bool:
        """Whether a lone input is a tuple of several. A list with an item for each row, such as a text, is not."""
        if type(value) not in (list, tuple) or self.positions < 2 or isinstance(value[0], str):
            return False
        are_batches = all(isinstance(item, Tensor) and item.ndim for item in value)
        is_tuple = are_batches and len(value) > 1 and len({len(item) for item in value}) == 1
        return len(value) >= len(self.required) > 1 or (is_tuple and len(value) <= self.positions)


def logits_in(outputs: Any, rows: int) -> Tensor:
    """Returns the logits (rows, width) from a tensor, from an object or mapping with `logits`, or from a tuple."""
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)
    if isinstance(logits, tuple | list) and logits:
        logits = logits[0]
    if not isinstance(logits, Tensor):
        raise InputError(
            f"The model returns a {type(outputs).__name__}, and the classifier needs logits: a tensor, or an object "
            "with `logits`. Return those, or name your own task in task.kind."
        )
    if logits.ndim == 2 and len(logits) == rows:
        return logits
    # A model may keep a dimension of one, or squeeze away that of a single row.
    row = logits.shape if rows == 1 else logits.shape[1:]
    if logits.numel() != rows * math.prod(row) or sum(side > 1 for side in row) > 1:
        raise InputError(
            f"The model returns the shape {tuple(logits.shape)} for {rows} rows, and the classifier needs "
            "(rows, classes). Pool over the other dimensions, or name your own task in task.kind."
        )
    return logits.reshape(rows, -1)
