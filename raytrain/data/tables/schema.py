"""The tensors of a table, and the names behind its codes."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from raytrain.data.schema import Schema
from raytrain.data.shards import Columns
from raytrain.data.tables.columns import Column


@dataclass(frozen=True)
class TableSchema(Schema):
    kind = "table"
    tensors: dict[str, str | list[str]]
    """For each tensor its column, or the columns that are joined in it."""
    columns: dict[str, dict[str, Any]]
    """Each one's `dtype` and `shape`, and its `categories` if it holds names."""
    label: str | None
    weight: str | None

    def reader(self, column: str, allows_missing: bool) -> Column:
        categories = self.columns[column].get("categories")
        return Column(column, categories is not None, allows_missing, categories)

    def joined(self, columns: Columns, names: list[str] | None = None) -> Columns:
        """The tensors, or those with these `names`, from columns that hold final codes."""
        tensors = {}
        for name in names or self.tensors:
            sources = self.tensors[name]
            parts = [columns[each].astype(self.columns[each]["dtype"]) for each in _listed(sources)]
            if isinstance(sources, list):
                dtype = "float32" if any(part.dtype.kind == "f" for part in parts) else "int64"
                parts = [np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=dtype)]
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


def _listed(sources: str | list[str]) -> list[str]:
    return [sources] if isinstance(sources, str) else sources
