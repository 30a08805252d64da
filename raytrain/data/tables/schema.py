"""The schema of a prepared table."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from raytrain.data.arrays import Array, Columns
from raytrain.data.labels import MultiLabel
from raytrain.data.prepared.schema import Schema
from raytrain.data.tables.columns import Column
from raytrain.errors import InputError


@dataclass(frozen=True)
class TableSchema(Schema):
    """This says which columns make up each of a table's tensors, and which names their codes stand for."""

    kind = "table"
    tensors: dict[str, str | list[str]]
    """For each tensor its column, or the columns that are joined in it."""
    columns: dict[str, dict[str, Any]]
    """Each one's `dtype` and `shape`, its `categories` if it holds names, and `holds` if it holds times."""
    label: str | None
    """The tensor that holds each row's class."""
    weight: str | None
    multi_label: MultiLabel | None = None
    statistics: dict[str, list[Any]] | None = None
    """For the classifier, the training rows' `class_counts`, and the `mean` and `deviation` of each feature."""

    @property
    def classes(self) -> list[str]:
        classes: list[str] = self.columns[str(self.tensors[self.label])]["categories"] if self.label else []
        return classes

    @property
    def class_counts(self) -> list[int] | None:
        return self.statistics["class_counts"] if self.statistics else None

    @property
    def inputs(self) -> list[str]:
        """The tensors other than the label and the weight."""
        return [name for name in self.tensors if name not in (self.label, self.weight)]

    def features(self) -> list[str]:
        """The column of each feature. The features are the inputs, flattened and side by side."""
        sources = [self.tensors[name] for name in self.inputs]
        columns = [column for source in sources for column in ([source] if isinstance(source, str) else source)]
        return [column for column in columns for _ in range(math.prod(self.columns[column]["shape"]))]

    def reader(self, column: str, allows_missing: bool) -> Column:
        """A reader that takes new cells of a column as the training rows were taken."""
        described = self.columns[column]
        if "categories" in described:
            holds = "names"
        elif described["shape"]:
            holds = "lists"
        else:
            holds = described.get("holds", "numbers")
        is_label = column == self.tensors.get(self.label or "")
        if is_label and self.multi_label:  # New rows may combine the classes in new ways.
            return Column(column, holds, allows_missing, is_label)
        reader = Column(column, holds, allows_missing, is_label, described.get("categories"))
        reader.shape = tuple(described["shape"])
        return reader

    def joined(self, columns: Columns, names: list[str] | None = None) -> Columns:
        """Makes the tensors, or those with these `names`, from columns that hold final codes."""
        tensors = {}
        for name in names or self.tensors:
            source = self.tensors[name]
            if isinstance(source, str):
                tensors[name] = _cast(columns[source], self.columns[source]["dtype"], source)
                continue
            dtypes = {self.columns[column]["dtype"] for column in source}
            dtype = max(dtypes & {"float32", "float64"}, default="int64")
            parts = [_cast(columns[column], dtype, column) for column in source]
            tensors[name] = np.concatenate([part.reshape(len(part), -1) for part in parts], 1)
        return tensors

    def sources(self, names: list[str]) -> list[str]:
        """The columns that these tensors are made of."""
        return columns_of(self.tensors[name] for name in names)

    def zeros(self) -> Columns:
        """The tensors of one row of zeros."""
        return self.joined({name: np.zeros((1, *column["shape"])) for name, column in self.columns.items()})

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "shapes": {name: list(tensor.shape[1:]) for name, tensor in self.zeros().items()},
            "categories": {
                name: column["categories"] for name, column in self.columns.items() if "categories" in column
            },
            "feature_count": len(self.features()),
        }
        if labels := self.labels():
            facts["class_count"] = len(labels[1])
        return facts

    def summary(self) -> dict[str, Any]:
        summary = {"shapes": self.facts()["shapes"]}
        if labels := self.labels():
            summary["classes"] = labels[1]
        return summary

    def labels(self) -> tuple[str, list[str]] | None:
        return (self.label, self.classes) if self.label else None

    def weights(self) -> str | None:
        return self.weight

    def to_json(self) -> dict[str, Any]:
        values = {key: value for key, value in asdict(self).items() if value or key in ("label", "weight")}
        return {"kind": self.kind, **values, "tensors": list(self.tensors.items())}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "TableSchema":
        return cls(
            dict(values["tensors"]),
            values["columns"],
            values["label"],
            values["weight"],
            MultiLabel.from_json(values.get("multi_label")),
            values.get("statistics"),
        )


def _cast(values: Array, dtype: str, column: str) -> Array:
    """Casts, and refuses to lose a value. New rows for a trained model may not fit the type it was trained on."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    lost = np.isinf(cast) != np.isinf(values) if cast.dtype.kind == "f" else cast != values
    if lost.any():
        raise InputError(f"The model takes {column} as {dtype}, which cannot hold {values[lost][0]}. Correct the row.")
    return cast


def columns_of(tensors: Iterable[str | list[str]]) -> list[str]:
    """The distinct columns of some tensors, each of which is one column or a list of them."""
    lists = ([source] if isinstance(source, str) else source for source in tensors)
    return list(dict.fromkeys(column for columns in lists for column in columns))
