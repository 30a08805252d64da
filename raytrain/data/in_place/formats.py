"""Chooses the shards among a split's files."""

from raytrain.config.in_place import InPlaceSettings
from raytrain.config.section import SettingError
from raytrain.data.files.overlaps import require_apart
from raytrain.data.files.sources import Files, Source, names_for_split
from raytrain.data.files.streams import packed_suffix
from raytrain.data.notes import Note

_ENDINGS = {"webdataset": (".tar",), "parquet": (".parquet", ".pq")}


def shards_among(settings: InPlaceSettings, files: Files, note: Note) -> Files:
    """Of a folder, each split takes the files of the format that are its own. A file that is named is always taken."""
    chosen = {split: _shards(settings.kind, split, found, note) for split, found in files.items()}
    for split in chosen.keys() - {"train"}:
        require_apart(split, chosen[split], chosen.get("train", []), note)
    return chosen


def _shards(kind: str, split: str, files: list[Source], note: Note) -> list[Source]:
    found = [file.relative for file in files if not file.named and _kind_of(file) == kind]
    own = set(names_for_split(found, split, "The folder of shards", note, strictly=True))
    shards = [file for file in files if file.named or file.relative in own]
    for file in shards or files:
        if (other := _kind_of(file)) not in (None, kind):
            raise SettingError(split, f"has {file}, which data.kind={kind} cannot read. Set data.kind={other}.")
        if file.sha256:
            raise SettingError(split, "has a #sha256=, and data that is read in place has its own checks. Remove it.")
    if not shards:
        raise SettingError(split, f"has no {_ENDINGS[kind][0]} file. Correct the path.")
    return shards


def _kind_of(file: Source) -> str | None:
    name = file.relative.lower().removesuffix(packed_suffix(file.relative))
    return next((kind for kind, endings in _ENDINGS.items() if name.endswith(endings)), None)
