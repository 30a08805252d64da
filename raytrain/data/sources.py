"""Finds the files that `data.train`, `data.valid` and `data.test` name."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.config.section import SettingError
from raytrain.storage.location import Location

PYTHON_DOCS = "builtin:python-docs"
_LITTER = re.compile(r"\..*|__MACOSX|__pycache__|thumbs\.db|desktop\.ini|_SUCCESS|.*~|~\$.*", re.IGNORECASE)
_VERSION_KEYS = ("size", "mtime", "ino", "ETag", "Last-Modified", "LastModified")


@dataclass(frozen=True)
class Source:
    location: Location
    relative: str
    """Its path below the folder or pattern that found it."""
    named: bool = True
    """False if it was found in a folder."""

    def __str__(self) -> str:
        return str(self.location)

    def fetch(self, scratch: Path) -> Path:
        """The file itself if it is local, or else a copy in `scratch`."""
        copy = scratch / hashlib.sha256(self.location.url.encode()).hexdigest()
        if self.location.url == PYTHON_DOCS:
            copy.write_bytes(_python_docs())
        elif self.location.is_local:
            return Path(self.location.url)
        elif not copy.exists():
            self.location.download(copy)
        return copy

    def version(self) -> Any:
        """Something that changes when the file does, or None if its store offers nothing of the kind."""
        if self.location.url == PYTHON_DOCS:
            return hashlib.sha256(_python_docs()).hexdigest()
        if self.location.is_local:
            stat = os.stat(self.location.url) if os.path.exists(self.location.url) else None
            return (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) if stat else "absent"
        info = self.location.info() or {}
        known = {key: str(info[key]) for key in _VERSION_KEYS if info.get(key) is not None}
        return known if set(known) - {"size"} else None


def find_sources(names: dict[str, list[str]]) -> dict[str, list[Source]]:
    """Each split's files, in a stable order."""
    return {split: [source for name in listed for source in _expand(split, name)] for split, listed in names.items()}


def stamp(sources: dict[str, list[Source]], settings: dict[str, Any]) -> str | None:
    """A cheap digest of the sources and how they are read. While it stays the same, so does the prepared data."""
    files = [(split, file.location.url, file.version()) for split, listed in sources.items() for file in listed]
    if any(version is None for _, _, version in files):
        return None
    return hashlib.sha256(json.dumps([files, settings], sort_keys=True).encode()).hexdigest()


def _expand(split: str, name: str) -> list[Source]:
    if name == PYTHON_DOCS:
        return [Source(Location(name), name)]
    root = Location.of(name)
    if name.startswith(("http://", "https://")):
        return [Source(root, root.name.partition("?")[0])]
    files = root.files()
    if files == [root]:
        return [Source(root, root.name)]
    in_folder = bool(files)
    if not files and (pattern := re.search(r"/[^/]*[*?\[]", root.url)):
        files = list(dict.fromkeys(file for match in root.matches() for file in match.files()))
        root = Location(root.url[: pattern.start()])
    found = [Source(file, file.url.removeprefix(root.url + "/"), not in_folder) for file in files]
    found = [source for source in found if not any(map(_LITTER.fullmatch, source.relative.split("/")))]
    if not found:
        start = f" Relative paths start from {os.getcwd()}." if root.is_local and not os.path.isabs(name) else ""
        raise SettingError(split, f"finds no file at {name}. Correct the path.{start}")
    for source in found:
        if source.location.is_local and not os.path.isfile(source.location.url):
            raise SettingError(split, f"includes {source}, which is a broken link or not a plain file. Remove it.")
    return found


def _python_docs() -> bytes:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()
