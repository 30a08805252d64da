"""Finds the files that `data.train`, `data.valid` and `data.test` name, and tells a split from a file's name."""

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from raytrain.config.environment import resolve_env
from raytrain.config.section import SettingError
from raytrain.data.files.braces import expand_braces
from raytrain.data.files.downloads import cached_download, require_sha256
from raytrain.data.files.hub import HUB, data_among, hub_files
from raytrain.data.notes import Note
from raytrain.errors import InputError
from raytrain.storage.location import Location

PYTHON_DOCS = "builtin:python-docs"
WEB = ("http://", "https://")
# What operating systems, editors and Spark leave among the data.
_IGNORED_NAMES = re.compile(
    r"\..*|__MACOSX|__pycache__|thumbs\.db|desktop\.ini|_SUCCESS|_(started|committed)_\d+|_(common_)?metadata"
    r"|.*:Zone\.Identifier|Icon\r|#.*#|.*~|~\$.*",
    re.IGNORECASE,
)
_VERSION_KEYS = (
    "size",
    "mtime",
    "ino",
    "ETag",
    "etag",
    "blob_id",
    "Digest",
    "Content-MD5",
    "Last-Modified",
    "LastModified",
)
_SPLIT_WORDS = {"train": "train|training|data_batch", "valid": "val|valid|validation|dev", "test": "test|testing|t10k"}
_SPLIT_PATTERNS = {split: re.compile(f"(?<![a-z])({words})(?![a-z])") for split, words in _SPLIT_WORDS.items()}
_LOOKUPS_AT_ONCE = 32
_NUMBERING = re.compile(r"[0-9a-f]{8,}|\d+")


@dataclass(frozen=True)
class Source:
    """A source is one file of a split, with how it was found."""

    location: Location
    relative: str
    """Its path below the folder or pattern that found it."""
    named: bool = True
    """False if it was found in a folder."""
    entry: int = 0
    """The index, in its split's list, of the name that found it."""
    sha256: str | None = None

    def __str__(self) -> str:
        return str(self.location)

    @property
    def size(self) -> int:
        return int(self._info.get("size") or 0)

    @property
    def identity(self) -> Hashable:
        """A value that is the same for every name and link of one file."""
        return self._info.get("inode", self.location.url) if self.location.is_local else self.location.url

    @property
    def modified(self) -> float | None:
        """When it was last written, if its store says."""
        if self._is_on_web:
            return None
        time = self._info.get("mtime") or self._info.get("LastModified") or self._info.get("last_modified")
        return time.timestamp() if isinstance(time, datetime) else time

    @property
    def can_seek(self) -> bool:
        """Whether it may be read in ranges. A checksum can be checked only on the whole file."""
        return not self.sha256 and not self._is_on_web

    def fetch(self, scratch: Path) -> Path:
        """Gives a local path: the file itself, or a copy in the machine's cache or in `scratch`."""
        if cached := self.download(lambda _: None):
            return cached
        copy = scratch / hashlib.sha256(self.location.url.encode()).hexdigest()
        if self.location.url == PYTHON_DOCS:
            copy.write_bytes(_python_docs())
        elif self.location.is_local:
            copy = Path(self.location.url)
        elif not copy.exists():
            self.location.download(copy)
        require_sha256(copy, self.sha256, str(self))
        return copy

    def download(self, note: Note) -> Path | None:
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
        if self.sha256:
            return self.sha256
        known = {key: str(self._info[key]) for key in _VERSION_KEYS if self._info.get(key) is not None}
        return known if set(known) - {"size"} else None

    def content_version(self) -> Any:
        """Like `version`, but the same for a copy elsewhere, if its store knows files by a hash of their content."""
        if digest := self._info.get("blob_id") or (self.location.url.startswith("s3") and self._info.get("ETag")):
            return [self.location.name, self.size, digest]
        return [self.location.url, version] if (version := self.version()) else None

    @property
    def is_file(self) -> bool:
        return os.path.isfile(self.location.url) if self.location.is_local else self._info.get("type") == "file"

    @property
    def _is_on_web(self) -> bool:
        return self.location.url.startswith(WEB)

    @functools.cached_property
    def _info(self) -> dict[str, Any]:
        if self._is_on_web and self.sha256:  # A cached copy then serves without the server.
            return {}
        if not self.location.is_local:
            return self.location.info() or {}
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
"""The files of each split."""


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
        yield Path(folder)


def all_files(files: Files) -> list[Source]:
    return [file for found in files.values() for file in found]


def find_sources(names: dict[str, list[str]]) -> Files:
    """Expands each split's paths, folders, globs and URLs to its files, in a stable order."""
    return {
        split: [replace(source, entry=entry) for entry, name in enumerate(listed) for source in _find(split, name)]
        for split, listed in names.items()
    }


def stamp(sources: Files, settings: dict[str, Any]) -> str | None:
    """A cheap digest of the sources and how they are read. While it stays the same, so does the prepared data.

    It is None if some file has no version.
    """
    remote = [file for file in all_files(sources) if not file.location.is_local]
    # A file keeps its store's answer, so the loop below waits for none.
    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
        list(pool.map(Source.version, remote))
    files = [
        (split, file.entry, file.relative, file.named, file.location.url, file.version())
        for split, listed in sources.items()
        for file in listed
    ]
    if any(version is None for *_, version in files):
        return None
    return hashlib.sha256(json.dumps([files, settings], sort_keys=True).encode()).hexdigest()


def _find(split: str, name: str) -> list[Source]:
    """The files of one name, which may end in `#sha256=` and the digest that its one file must have."""
    name, mark, digest = resolve_env(name, "The config", split).partition("#sha256=")
    found = _on_the_hub(split, name) if name.startswith(HUB) else _with_braces(split, name)
    if mark and (len(found) > 1 or not re.fullmatch("[0-9a-fA-F]{64}", digest)):
        raise SettingError(split, "has a #sha256= that is not 64 hex digits after the name of one file. Correct it.")
    return [replace(found[0], sha256=digest.lower())] if mark else found


def _on_the_hub(split: str, address: str) -> list[Source]:
    root, patterns = hub_files(split, address)
    if patterns:
        return [source for pattern in patterns for source in _with_braces(split, (root / pattern).url)]
    found = _expand(split, root.url)
    data = set(data_among([source.location for source in found]))
    if not data:
        raise SettingError(split, f"finds no data files in {address}. raytrain runs no script from the hub.")
    return [source for source in found if source.location in data]


def _with_braces(split: str, pattern: str) -> list[Source]:
    """Every name that a brace pattern stands for must exist. A file whose own name has braces is taken as it is."""
    names = expand_braces(split, pattern)
    if names == [pattern] or (not pattern.startswith(WEB) and Location.of(pattern).info()):
        return _expand(split, pattern)

    def files_of(name: str) -> list[Source]:
        file = Source(Location.of(name), name.partition("?")[0].rpartition("/")[2])
        return [file] if file.is_file else _expand(split, name)

    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
        return [source for found in pool.map(files_of, names) for source in found]


def is_clutter(path: str) -> bool:
    return any(map(_IGNORED_NAMES.fullmatch, path.split("/")))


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
    found = [source for source in found if not is_clutter(source.relative)]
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


def split_of(name: str) -> str | None:
    """The split that a name mentions, if it mentions exactly one."""
    found = [split for split, pattern in _SPLIT_PATTERNS.items() if pattern.search(name.lower())]
    return found[0] if len(found) == 1 else None


def splits_among(names: Sequence[str], strictly: bool) -> dict[str, str]:
    """The split of each name that has one. Empty unless there are several splits.

    A folder of books may hold "The Train". So with `strictly`, where some names have no split, only those count that
    differ from another in nothing but the split and the numbering.
    """
    splits = {name: split for name in names if (split := split_of(name))}
    if strictly and len(splits) < len(names):
        stems = {
            name: _NUMBERING.sub("", _SPLIT_PATTERNS[split].sub("*", name.lower())) for name, split in splits.items()
        }
        by_stem = defaultdict(set)
        for name, stem in stems.items():
            by_stem[stem].add(splits[name])
        splits = {name: split for name, split in splits.items() if len(by_stem[stems[name]]) > 1}
    return splits if len(set(splits.values())) > 1 else {}


def names_for_split(names: Sequence[str], split: str, where: str, note: Note, strictly: bool = False) -> list[str]:
    """Picks one split's names out of those of several splits. If they show no splits, it takes them all.

    With `strictly`, training also takes the names that have no split.
    """
    splits = splits_among(names, strictly)
    if not splits:
        return list(names)
    present = set(splits.values())
    unnamed = "train" if strictly else None
    substitutes = {"valid": "test", "test": "valid", "train": unnamed}
    part = split if split in present else substitutes.get(split)
    chosen = [name for name in names if part and splits.get(name, unnamed) == part]
    if not chosen:
        problem = f"has {' and '.join(sorted(present))} data, and none for data.{split}"
        raise InputError(f"{where} {problem}. Name the files that it should take.")
    note(f"{where} holds several splits. data.{split} takes its {part} part.")
    return chosen
