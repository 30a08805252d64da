"""The `init` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raytrain.config.data import Encoding
from raytrain.config.patterns import Selection
from raytrain.config.section import SettingError, Text, Whole, one_message

Which = Annotated[Literal["best", "latest"] | Whole, one_message("should be best, latest or a step.")]


class _Choices(Selection):
    checkpoint: Which | None = Field(
        None, description="Of a run: `best`, `latest` or a step. Unset: `best`, or `latest` for a fork."
    )
    weights: Literal["raw", "averaged"] = Field("raw", description="Of a run.")
    rename: dict[str, str] = Field(
        {}, description="New beginnings for the source's names, as in `{encoder: backbone}`."
    )


class SourceSettings(_Choices):
    source: Text


def _entries(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [entry if isinstance(entry, dict) else {"source": entry} for entry in entries]


class InitSettings(_Choices):
    shorthand = "source"
    source: Annotated[list[SourceSettings], BeforeValidator(_entries)] = Field(
        [],
        description="A run, or a `.safetensors`, `.pt` or `.npz` file; or a list, in which the later win. An entry may "
        "be a mapping with its own `source` and the keys above.",
    )
    fork: bool = Field(False, description="Also take the run's step, position and optimizer state.")
    vectors: Text | None = Field(None, description="GloVe or word2vec text vectors, for the embedding.")
    encoding: Encoding = Field("utf-8", description="Of `vectors`.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        partial = any(each.include or each.exclude or each.rename or each.weights != "raw" for each in self.sources())
        if self.fork and (len(self.source) != 1 or partial or self.vectors):
            raise SettingError("fork", "takes one run, whole. Set init.source to it, and remove the other init keys.")
        return self

    def sources(self) -> list[SourceSettings]:
        """Each with this section's choices, where it has none of its own."""
        own = {key: getattr(self, key) for key in _Choices.model_fields}
        return [
            each.model_copy(update={key: value for key, value in own.items() if _is_default(each, key)})
            for each in self.source
        ]


def _is_default(settings: SourceSettings, key: str) -> bool:
    return bool(getattr(settings, key) == SourceSettings.model_fields[key].default)
