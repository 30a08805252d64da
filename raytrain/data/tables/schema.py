"""The tensors of a table, and the names behind its codes."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.shards import Array, Columns
from raytrain.data.tables.columns import Column
from raytrain.errors import InputError


@dataclass(frozen=True)
class TableSchema(Schema):
    kind = "table"
    tensors: dict[str, str | list[str]]
    """For each tensor its column, or the columns that are joined in it."""
    columns: dict[str, dict[str, Any]]
    """Each one's `dtype` and `shape`, its `categories` if it holds names, and `holds` if it holds times."""
    label: str | None
    weight: str | None

    def reader(self, column: str, allows_missing: bool) -> Column:
        described = self.columns[column]
        holds = "names" if "categories" in described else "lists" if described["shape"] else "numbers"
        reader = Column(column, described.get("holds", holds), allows_missing, described.get("categories"))
        reader.shape = tuple(described["shape"])
        reader.is_label = column == self.tensors.get(self.label or "")
        return reader

    def joined(self, columns: Columns, names: list[str] | None = None) -> Columns:
        """The tensors, or those with these `names`, from columns that hold final codes."""
        tensors = {}
        for name in names or self.tensors:
            sources = self.tensors[name]
            dtypes = {self.columns[each]["dtype"] for each in _listed(sources)}
            dtype = max(dtypes & {"float32", "float64"}, default="int64") if isinstance(sources, list) else dtypes.pop()
            parts = [_cast(columns[each], dtype, each) for each in _listed(sources)]
            if isinstance(sources, list):
                parts = [np.concatenate([part.reshape(len(part), -1) for part in parts], 1)]
            tensors[name] = parts[0]
        return tensors

    def sources(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(column for name in names for column in _listed(self.tensors[name])))

    def facts(self) -> dict[str, Any]:
        empty = {name: np.zeros((1, *column["shape"])) for name, column in self.columns.items()}
        facts: dict[str, Any] = {
            "shapes": {name: list(tensor.shape[1:]) for name, tensor in self.joined(empty).items()},
            "categories": {
                name: column["categories"] for name, column in self.columns.items() if "categories" in column
            },
        }
        return {**facts, "class_count": len(labels[1])} if (labels := self.labels()) else facts

    def summary(self) -> dict[str, Any]:
        labels = self.labels()
        return {"shapes": self.facts()["shapes"], **({"classes": labels[1]} if labels else {})}

    def labels(self) -> tuple[str, list[str]] | None:
        return (self.label, self.columns[str(self.tensors[self.label])]["categories"]) if self.label else None

    def weights(self) -> str | None:
        return self.weight

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self), "tensors": list(self.tensors.items())}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "TableSchema":
        return cls(dict(values["tensors"]), values["columns"], values["label"], values["weight"])


def _cast(values: Array, dtype: str, column: str) -> Array:
    """New rows for a trained model may not fit the type that it was trained on."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    if (lost := np.isinf(cast) != np.isinf(values) if cast.dtype.kind == "f" else cast != values).any():
        raise InputError(f"The model takes {column} as {dtype}, which cannot hold {values[lost][0]}. Correct the row.")
    return cast


def _listed(sources: str | list[str]) -> list[str]:
    return [sources] if isinstance(sources, str) else sources
