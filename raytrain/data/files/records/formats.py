"""Chooses a reader for each file by its name, and the files of a folder that are data."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator

from raytrain.config.formats import FORMATS
from raytrain.config.importing import resolve
from raytrain.data.files.records.segment import Choose, Record, Reject, Segment
from raytrain.data.files.sources import Files, Source, names_for_split
from raytrain.data.files.streams import packed_suffix
from raytrain.data.notes import Note

Reader = Callable[[Segment, Choose, Reject], Iterator[Record]]

_METADATA_FILE = re.compile(
    r"(readme|licen[cs]e).*|.*\.(md|py|ipynb|crc)|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE
)


def format_of(file: Source) -> str:
    name = file.relative.lower().removesuffix(packed_suffix(file.relative))
    return next((kind for kind, spec in FORMATS.items() if name.endswith(spec.suffixes)), "text")


def read_records(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    read: Reader = resolve(f"{__package__}.{FORMATS[segment.format].reader}")
    return read(segment, choose, reject)


def data_files(sources: Files, note: Note) -> Files:
    """Leaves out what else a folder of records holds, as a hub publishes it: its README, and often other splits."""
    kept: Files = {split: [] for split in sources}
    for split, files in sources.items():
        for _, of_entry in itertools.groupby(files, lambda file: file.entry):
            found = _without_metadata(list(of_entry), split, note)
            folder = found[0].location.url.removesuffix(f"/{found[0].relative}")
            names = set(names_for_split([file.relative for file in found], split, folder, note, strictly=True))
            kept[split] += [file for file in found if file.relative in names]
    return kept


def _without_metadata(files: list[Source], split: str, note: Note) -> list[Source]:
    """Leaves out READMEs and the like that lie among records. Among plain text they count as data."""
    data = [file for file in files if file.named or not _METADATA_FILE.fullmatch(file.location.name)]
    if len(data) == len(files) or all(format_of(file) == "text" for file in data):
        return files
    skipped = [file.relative for file in files if _METADATA_FILE.fullmatch(file.location.name)]
    more = " and more" if len(skipped) > 3 else ""
    note(f"Skipped {', '.join(skipped[:3])}{more} in data.{split}: not data.")
    return data


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of that name, or else the only one that differs in letter case or spacing."""

    def plain(text: str) -> str:
        return re.sub(r"[\s_-]+", "_", text.strip().casefold())

    if name in columns:
        return name
    similar = [column for column in columns if plain(column) == plain(name)]
    return similar[0] if len(similar) == 1 else None
