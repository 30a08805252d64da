"""Finds the files that `data.train`, `data.valid` and `data.test` name."""

import functools
import hashlib
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from raytrain.config.environment import supplied
from raytrain.config.section import SettingError
from raytrain.data.files.downloads import cached_download, require_digest
from raytrain.errors import InputError
from raytrain.storage.location import Location

PYTHON_DOCS = "builtin:python-docs"
_LITTER = re.compile(
    r"\..*|__MACOSX|__pycache__|thumbs\.db|desktop\.ini|_SUCCESS|_(started|committed)_\d+|_(common_)?metadata|.*:Zone\.Identifier|Icon\r|#.*#|.*~|~\$.*",
    re.IGNORECASE,
)
WEB = ("http://", "https://")
_VERSION_KEYS = ("size", "mtime", "ino", "ETag", "etag", "Digest", "Content-MD5", "Last-Modified", "LastModified")


@dataclass(frozen=True)
class Source:
    """One file of a split, and how it was found."""

    location: Location
    relative: str
    """Its path below the folder or pattern that found it."""
    named: bool = True
    """False if it was found in a folder."""
    entry: int = 0
    """Which of its split's list of names found it."""
    sha256: str | None = None

    def __str__(self) -> str:
        return str(self.location)

    @property
    def size(self) -> int:
        return int(self._info.get("size") or 0) if self.location.url != PYTHON_DOCS else 0

    @property
    def identity(self) -> Hashable:
        """The same for every name and link of one file."""
        return self._info.get("inode", self.location.url) if self.location.is_local else self.location.url

    @property
    def modified(self) -> float | None:
        """When it was last written, if its store says."""
        if self._is_on_web:
            return None
        time = self._info.get("mtime") or self._info.get("LastModified")
        return time.timestamp() if isinstance(time, datetime) else time

    @property
    def can_seek(self) -> bool:
        return not self.sha256 and not self._is_on_web

    def fetch(self, scratch: Path) -> Path:
        """The file itself if it is local, or else a copy: in the machine's cache, or in `scratch`."""
        if cached := self.download(lambda _: None):
            return cached
        copy = scratch / hashlib.sha256(self.location.url.encode()).hexdigest()
        if self.location.url == PYTHON_DOCS:
            copy.write_bytes(_python_docs())
        elif self.location.is_local:
            copy = Path(self.location.url)
        elif not copy.exists():
            self.location.download(copy)
        require_digest(copy, self.sha256, str(self))
        return copy

    def download(self, note: Callable[[str], None]) -> Path | None:
        """Puts a file from the web in the machine's cache, if it can be told when such a copy is stale."""
        if self._is_on_web and (version := self.version()):
            return cached_download(self.location, version, self.sha256, note)
        return None

    def version(self) -> Any:
        """Something that changes when the file does, or None if its store offers nothing of the kind."""
        if self.location.url == PYTHON_DOCS:
            return hashlib.sha256(_python_docs()).hexdigest()
        if self.location.is_local:
            return [self._info.get("size"), self._info.get("times"), self.sha256]
        known = {key: str(self._info[key]) for key in _VERSION_KEYS if self._info.get(key) is not None}
        return self.sha256 or (known if set(known) - {"size"} else None)

    @property
    def _is_on_web(self) -> bool:
        return self.location.url.startswith(WEB)

    @functools.cached_property
    def _info(self) -> dict[str, Any]:
        if not self.location.is_local:
            return {} if self._is_on_web and self.sha256 else self.location.info() or {}
        if not os.path.exists(self.location.url):
            return {}
        stat = os.stat(self.location.url)
        return {
            "size": stat.st_size,
            "mtime": stat.st_mtime,
            "times": [stat.st_mtime_ns, stat.st_ctime_ns],
            # Some network file systems have no inode numbers.
            "inode": (stat.st_dev, stat.st_ino or os.path.realpath(self.location.url)),
        }


Files = dict[str, list[Source]]
"""By split."""


def find_sources(names: dict[str, list[str]]) -> Files:
    """Each split's files, in a stable order."""
    return {
        split: [replace(source, entry=entry) for entry, name in enumerate(listed) for source in _pinned(split, name)]
        for split, listed in names.items()
    }


def stamp(sources: Files, settings: dict[str, Any]) -> str | None:
    """A cheap digest of the sources and how they are read. While it stays the same, so does the prepared data."""
    with ThreadPoolExecutor(32) as pool:
        list(
            pool.map(
                Source.version, (file for listed in sources.values() for file in listed if not file.location.is_local)
            )
        )
    files = [
        (split, file.entry, file.relative, file.named, file.location.url, file.version())
        for split, listed in sources.items()
        for file in listed
    ]
    if any(version is None for *_, version in files):
        return None
    return hashlib.sha256(json.dumps([files, settings], sort_keys=True).encode()).hexdigest()


def _pinned(split: str, name: str) -> list[Source]:
    name, mark, digest = supplied(name, "The config", split).partition("#sha256=")
    found = _expand(split, name)
    if mark and (len(found) > 1 or not re.fullmatch("[0-9a-fA-F]{64}", digest)):
        raise SettingError(split, "has a #sha256= that is not 64 hex digits after the name of one file. Correct it.")
    return [replace(found[0], sha256=digest.lower())] if mark else found


def _expand(split: str, name: str) -> list[Source]:
    if name == PYTHON_DOCS:
        return [Source(Location(name), name)]
    root = Location.of(name)
    if name.startswith(WEB):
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
    # macOS stores an accented name in another form than Linux.
    return sorted(found, key=lambda source: unicodedata.normalize("NFC", source.relative))


def _python_docs() -> bytes:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()


_WORDS = {"train": "train|training|data_batch", "valid": "val|valid|validation|dev", "test": "test|testing|t10k"}
_PATTERNS = {split: re.compile(f"(?<![a-z])({words})(?![a-z])") for split, words in _WORDS.items()}
_NUMBERING = re.compile(r"[0-9a-f]{8,}|\d+")


def split_of(name: str) -> str | None:
    found = [split for split, pattern in _PATTERNS.items() if pattern.search(name.lower())]
    return found[0] if len(found) == 1 else None


def splits_among(names: Sequence[str], strictly: bool) -> dict[str, str]:
    """The split of each name that has one. Empty unless there are several splits.

    A folder of books may hold "The Train". So with `strictly`, where some names have no split, only those count that
    differ from another in nothing but the split and the numbering.
    """
    splits = {name: split for name in names if (split := split_of(name))}
    if strictly and len(splits) < len(names):
        shapes = {name: _NUMBERING.sub("", _PATTERNS[split].sub("*", name.lower())) for name, split in splits.items()}
        by_shape = defaultdict(set)
        for name, shape in shapes.items():
            by_shape[shape].add(splits[name])
        splits = {name: split for name, split in splits.items() if len(by_shape[shapes[name]]) > 1}
    return splits if len(set(splits.values())) > 1 else {}


def own_names(
    names: Sequence[str], split: str, where: str, note: Callable[[str], None], strictly: bool = False
) -> list[str]:
    """Of things named for several splits, this split's. With `strictly`, training also takes those named for none."""
    splits = splits_among(names, strictly)
    if not splits:
        return list(names)
    present = set(splits.values())
    unnamed = "train" if strictly else None
    own = split if split in present else {"valid": "test", "test": "valid", "train": unnamed}.get(split)
    chosen = [name for name in names if own and splits.get(name, unnamed) == own]
    if not chosen:
        problem = f"has {' and '.join(sorted(present))} data, and none for data.{split}"
        raise InputError(f"{where} {problem}. Name the files that it should take.")
    note(f"{where} holds several splits. data.{split} takes its {own} part.")
    return chosen
