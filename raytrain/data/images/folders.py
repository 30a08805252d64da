"""A folder for each class."""

from collections.abc import Iterator

from raytrain.data.images.examples import Example, Reading, as_label
from raytrain.data.sources import Source
from raytrain.data.split_names import split_of
from raytrain.errors import InputError


def read_folders(files: list[Source], reading: Reading) -> Iterator[Example]:
    """An image's class is the first folder below the one named, or else the folder that it is in."""
    nested = [file for file in files if "/" in file.relative]
    if nested and (loose := [file for file in files if "/" not in file.relative and not file.named]):
        raise InputError(f"{loose[0]} is beside the class folders, so it has no class. Move it into one, or remove it.")
    tops = sorted({file.relative.partition("/")[0] for file in nested})
    if nested and all(map(split_of, tops)) and all(file.relative.count("/") > 1 for file in nested):
        root = nested[0].location.url.removesuffix(nested[0].relative)
        raise InputError(
            f"{root} holds the splits {' and '.join(tops)}, not classes. Name one of them in data.{reading.split}."
        )
    for file in files:
        folder = file.relative.partition("/")[0] if "/" in file.relative else file.location.parent.name
        yield Example(str(file), file, as_label(folder, str(file)))
