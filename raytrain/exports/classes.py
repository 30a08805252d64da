"""Finds the names that an export gives its classes."""

import json
from pathlib import Path

from raytrain.data.prepared.schema import Schema
from raytrain.errors import InputError
from raytrain.storage.location import Location

CLASSES_FILE = "classes.json"
OF_THE_DATA = "data"


def class_names(given: str, schema: Schema) -> list[str]:
    """Returns the data's own names, or those on the lines of a file, which stand in the order of the logits."""
    labels = schema.labels()
    own = labels[1] if labels else None
    if given == OF_THE_DATA:
        if not own:
            raise InputError("The run's data names no classes. Give --classes a file with a name on each line.")
        return own
    location = Location.of(given)
    if (content := location.read()) is None:
        raise InputError(f"--classes is {location}, which does not exist. Name a file with a name on each line.")
    try:
        names = [line.strip() for line in content.decode("utf-8-sig").strip().splitlines()]
    except UnicodeDecodeError:
        raise InputError(f"{location} is not UTF-8 text. Save it as UTF-8.") from None
    if not all(names) or len(set(names)) < max(len(names), 1):
        raise InputError(f"{location} has a blank line or a name twice. Give each class a line and a name of its own.")
    if own:
        require_one_each(names, len(own))
    return names


def name_classes(folder: Path, names: list[str]) -> None:
    """Puts the names into the config of a model in Hugging Face's format."""
    config = json.loads((folder / "config.json").read_bytes())
    require_one_each(names, len(config.get("id2label") or ()))
    config |= {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def require_one_each(names: list[str], classes: int) -> None:
    if len(names) != classes:
        raise InputError(f"--classes has {len(names):,} names, and the model has {classes:,} classes. Give one each.")
