"""The `init` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raytrain.config.data import Encoding
from raytrain.config.fields import Text, Whole, as_list, one_message
from raytrain.config.section import Selection, SettingError

CheckpointChoice = Annotated[Literal["best", "latest"] | Whole, one_message("should be best, latest or a step.")]


class _SourceOptions(Selection):
    """The keys that say what to take from a source. They may be set for one source, or for all."""

    checkpoint: CheckpointChoice | None = Field(
        None,
        description="Which checkpoint to take when the source is a run: `best`, `latest` or a step. Unset: `best`, "
        "or `latest` for a fork.",
    )
    weights: Literal["raw", "averaged"] = Field(
        "raw",
        description="Whether to take a run's weights as they were trained, or their average from `optimizer.average`.",
    )
    rename: dict[str, str] = Field(
        {}, description="Replaces the beginnings of the source's tensor names, as in `{encoder: backbone}`."
    )


class SourceSettings(_SourceOptions):
    """One run or file to take weights from."""

    source: Text


def _entries(value: Any) -> Any:
    if value is None:
        return []
    return [entry if isinstance(entry, dict) else {"source": entry} for entry in as_list(value)]


class InitSettings(_SourceOptions):
    """Starts a run from existing weights, such as another run's, instead of random ones."""

    shorthand = "source"
    source: Annotated[list[SourceSettings], BeforeValidator(_entries)] = Field(
        [],
        description="A run folder, or a `.safetensors`, `.pt` or `.npz` file. In a list of them, later entries "
        "override earlier ones. An entry may also be a mapping with its own `source` and the keys above.",
    )
    fork: bool = Field(False, description="Also take the source run's step, position in the data and optimizer state.")
    vectors: Text | None = Field(
        None, description="A text file of GloVe or word2vec vectors to initialize the embedding with."
    )
    encoding: Encoding = Field("utf-8", description="The text encoding of the `vectors` file.")

    @model_validator(mode="after")
    def _check_fork(self) -> Self:
        is_partial = any(
            source.include or source.exclude or source.rename or source.weights != "raw" for source in self.sources()
        )
        if self.fork and (len(self.source) != 1 or is_partial or self.vectors):
            raise SettingError("fork", "takes one run, whole. Set init.source to it, and remove the other init keys.")
        return self

    def sources(self) -> list[SourceSettings]:
        """Lists the sources, each with this section's options where it has none of its own."""
        completed = []
        for source in self.source:
            unset = [key for key, field in _SourceOptions.model_fields.items() if getattr(source, key) == field.default]
            completed.append(source.model_copy(update={key: getattr(self, key) for key in unset}))
        return completed
