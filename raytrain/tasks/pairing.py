"""Checks that a built-in task and a built-in model can read the data."""

from raytrain.config.settings import Config
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.schema import Schema


def require_readable(config: Config, schema: Schema) -> None:
    offered = schema.offered()
    if config.task.data_kind == "images" and not isinstance(offered["schema"], ImageSchema):
        problem = f"is {config.task.kind}, which needs samples of an image (channels, height, width) and a class"
        raise config.mistake("task.kind", f"{problem}. Name a task of your own.")
    if config.model.family and (config.model.family == "language") != ("vocabulary_size" in offered):
        raise config.mistake(
            "model.kind", f"is {config.model.kind}, which cannot read this data. Name a model of your own."
        )
