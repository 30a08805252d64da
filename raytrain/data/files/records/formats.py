"""Chooses a reader for each file by its name, and the files of a folder that are data."""

import re
from collections.abc import Callable, Iterator, Sequence

from raytrain.config.formats import FORMATS
from raytrain.config.importing import resolve
from raytrain.data.files.records.segment import Choose, Record, Reject, Segment
from raytrain.data.files.sources import Source, own_names
from raytrain.data.files.streams import packed_suffix

Reader = Callable[[Segment, Choose, Reject], Iterator[Record]]

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e).*|.*\.(md|py|ipynb|crc)|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE
)


def format_of(file: Source) -> str:
    name = file.relative.lower().removesuffix(packed_suffix(file.relative))
    return next((kind for kind, each in FORMATS.items() if name.endswith(each.suffixes)), "text")


def read_records(segment: Segment, choose: Choose, reject: Reject) -> Iterator[Record]:
    read: Reader = resolve(f"{__package__}.{FORMATS[segment.format].reader}")
    return read(segment, choose, reject)


def data_files(files: list[Source], split: str, note: Callable[[str], None]) -> list[Source]:
    """A folder of records, as a hub publishes it, also holds notes about them, and often the other splits."""
    kept = []
    for entry in sorted({file.entry for file in files}):
        own = [file for file in files if file.entry == entry]
        data = [file for file in own if file.named or not _ABOUT_THE_DATA.fullmatch(file.location.name)]
        if len(data) < len(own) and any(format_of(file) != "text" for file in data):
            skipped = [file.relative for file in own if _ABOUT_THE_DATA.fullmatch(file.location.name)]
            note(f"Skipped {', '.join(skipped[:3])}{' and more' * (len(skipped) > 3)} in data.{split}: not data.")
            own = data
        if len(own) > 1:
            folder = own[0].location.url.removesuffix(f"/{own[0].relative}")
            names = set(own_names([file.relative for file in own], split, folder, note, strictly=True))
            own = [file for file in own if file.relative in names]
        kept += own
    return kept


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """The column of that name, or else the only one that differs in letter case or spacing."""

    def plain(text: str) -> str:
        return re.sub(r"[\s_-]+", "_", text.strip().casefold())

    similar = [name] if name in columns else [column for column in columns if plain(column) == plain(name)]
    return similar[0] if len(similar) == 1 else None
