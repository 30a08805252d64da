"""Reads, writes and lists files, on a local disk or in a remote store."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.errors import StorageError
from raytrain.redaction import redact
from raytrain.storage.disk import atomic_write, files_below, try_link
from raytrain.storage.failures import Failure
from raytrain.storage.filesystems import filesystem, storage_errors
from raytrain.storage.retries import RETRY_POLICY
from raytrain.storage.stores import S3, store_of

Listing = Mapping[str, Mapping[str, Any]]
"""The details that fsspec gives of each path."""

_HADOOP_SUFFIX = "_$folder$"


@dataclass(frozen=True)
class Location:
    """A file or folder, local or remote. Every write is atomic, and a failure is never mistaken for absence."""

    url: str
    """An absolute path, or a URL."""

    @classmethod
    def of(cls, name: str | os.PathLike[str]) -> "Location":
        """Resolves a relative path against the current folder, once."""
        text = os.fspath(name).removeprefix("file://")
        return cls(text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text)))

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    def __str__(self) -> str:
        """Returns it as a user sees it: relative to the current folder, and without credentials."""
        return self.url.removeprefix(os.getcwd() + os.sep) if self.is_local else redact(self.url)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.url)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        """The folder above. A bucket is its own parent."""
        above = self.url.rpartition("/")[0]
        return self if above.endswith(":/") else Location(above or "/")

    @property
    def _protocol(self) -> str:
        return "file" if self.is_local else self.url.partition("://")[0]

    @property
    def _fs(self) -> Any:
        return filesystem(self._protocol)

    @RETRY_POLICY.retry
    def read(self) -> bytes | None:
        """The file's bytes, or None if there is no such file."""
        with suppress(FileNotFoundError), storage_errors("read", self.url):
            return bytes(self._fs.cat_file(self.url))
        return None

    @RETRY_POLICY.retry
    def read_range(self, start: int, stop: int) -> bytes:
        with suppress(FileNotFoundError), storage_errors("read", self.url):
            content = bytes(self._fs.cat_file(self.url, start=start, end=stop))
            if len(content) > stop - start:
                raise StorageError(f"The server of {self} sends no part of a file. Download it, and name its path.")
            return content
        raise self._not_found()

    @RETRY_POLICY.retry
    def info(self) -> dict[str, Any] | None:
        """The details that fsspec gives, such as `type` and `size`, or None if nothing is there."""
        with suppress(FileNotFoundError), storage_errors("read", self.url), suppress(NotADirectoryError):
            details = dict(self._fs.info(self.url))
            may_be_marker = details.get("size") == 0 and not self.is_local and not self.url.startswith("http")
            return {**details, "type": "directory"} if may_be_marker and self.names() else details
        return None

    @RETRY_POLICY.retry
    def names(self) -> list[str]:
        """What the folder holds, sorted. A folder that does not exist holds nothing."""
        with suppress(FileNotFoundError), storage_errors("list", self.url), suppress(NotADirectoryError):
            if self.is_local:
                return sorted(name for name in os.listdir(self.url) if not name.endswith(_HADOOP_SUFFIX))
            prefix = self._fs._strip_protocol(self.url)
            # Where a folder and its marker have one name, the folder stands.
            entries = sorted(self._fs.ls(self.url, detail=True), key=lambda entry: entry["type"] == "directory")
            found = self._locations({entry["name"]: entry for entry in entries if entry["name"].rstrip("/") != prefix})
            return sorted(location.name for location in found)
        return []

    @RETRY_POLICY.retry
    def folders(self) -> list["Location"]:
        """The folders that this one holds, sorted. Links are left out."""
        with suppress(FileNotFoundError), storage_errors("list", self.url):
            if self.is_local:
                names = [entry.name for entry in os.scandir(self.url) if entry.is_dir(follow_symlinks=False)]
            else:
                paths = [each["name"] for each in self._fs.ls(self.url, detail=True) if each["type"] == "directory"]
                own = self._fs._strip_protocol(self.url)
                names = [path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != own]
            return [self / name for name in sorted(names)]
        return []

    @RETRY_POLICY.retry
    def total_size(self) -> int:
        """The bytes of all the files at or below this location."""
        with storage_errors("list", self.url):
            if not self.is_local:
                return sum(details.get("size") or 0 for details in self._objects().values())
            total = 0
            for folder, _, names in os.walk(self.url):
                for name in names:
                    with suppress(FileNotFoundError):  # A run may be pruning it.
                        total += os.lstat(os.path.join(folder, name)).st_size
            return total

    @RETRY_POLICY.retry
    def files(self) -> list["Location"]:
        """Every file at or below this location, sorted."""
        with storage_errors("list", self.url):
            if self.is_local and os.path.isdir(self.url):
                return self._locations({path: {} for path in files_below(self.url)})
            return self._locations(self._objects())

    @RETRY_POLICY.retry
    def matches(self) -> list["Location"]:
        """What this location matches when it is read as a glob, sorted."""
        with storage_errors("list", self.url):
            return self._locations(self._fs.glob(self.url, detail=True))

    def _objects(self) -> Listing:
        """All that is stored at or below this location, folder markers included."""
        return dict(self._fs.find(self.url, detail=True))

    def _locations(self, listing: Listing) -> list["Location"]:
        """Turns a listing into sorted locations, without its folder markers."""
        if self.is_local:  # Hadoop's markers are the only ones that a copy of a bucket can hold.
            return [Location(path) for path in sorted(listing) if not path.endswith(_HADOOP_SUFFIX)]
        paths = [path.rstrip("/") for path in sorted(without_markers(listing))]
        if store_of(self._protocol):  # fsspec would turn az:// into abfs://, and the files would not lie below this.
            return [Location(f"{self._protocol}://{path}") for path in paths]
        return [Location(self._fs.unstrip_protocol(path)) for path in paths]

    @RETRY_POLICY.retry
    def write(self, content: bytes | bytearray) -> None:
        with storage_errors("write", self.url):
            if self.is_local:
                try:
                    with atomic_write(Path(self.url)) as file:
                        file.write(content)
                except FileNotFoundError:
                    raise StorageError(f"Cannot write {self}: its folder has gone. Run the command again.") from None
            else:
                self._fs.pipe_file(self.url, content)

    @RETRY_POLICY.retry
    def create(self, content: bytes) -> bool:
        """Writes the file only if it does not exist. Of any number of racing callers, one gets True."""
        with storage_errors("write", self.url):
            try:
                if self.is_local:
                    with atomic_write(Path(self.url), exclusive=True) as file:
                        file.write(content)
                else:
                    self._fs.pipe_file(self.url, content, mode="create")
            except OSError as error:
                if isinstance(error, FileExistsError) or Failure(error).code == "PreconditionFailed":
                    # A retried request loses to its own first try, if only the reply was lost.
                    return not self.is_local and self.read() == content
                raise
        return True

    @RETRY_POLICY.retry
    def upload(self, source: Path) -> None:
        with storage_errors("write", self.url):
            if self.is_local:
                with source.open("rb") as original, atomic_write(Path(self.url)) as file:
                    shutil.copyfileobj(original, file)
            else:
                self._fs.put_file(str(source), self.url)
        self.expect_size(source.stat().st_size)

    @RETRY_POLICY.retry
    def download(self, target: Path, progress: Callable[[int, int | None], None] = lambda done, size: None) -> None:
        from fsspec.callbacks import Callback

        callback = Callback(hooks={"progress": lambda size, done, **_: progress(done, size)})
        try:
            with storage_errors("download", self.url):
                self._fs.get_file(self.url, str(target), callback=callback)
        except FileNotFoundError:
            raise self._not_found() from None

    def copy_from(self, source: "Location", may_link: bool = False) -> None:
        """Copies the file at `source` here. `may_link` allows a hard link, which suits files that never change."""
        try:
            if source.is_local:
                is_linked = may_link and self.is_local and try_link(Path(source.url), Path(self.url))
                if not is_linked:
                    self.upload(Path(source.url))
            elif source._protocol == self._protocol:
                self._copy_within_store(source)
            else:
                with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
                    copy = Path(scratch, "copy")
                    source.download(copy)
                    self.upload(copy)
        except FileNotFoundError:
            raise source._not_found() from None

    @RETRY_POLICY.retry
    def _copy_within_store(self, source: "Location") -> None:
        with storage_errors("write", self.url):
            self._fs.cp_file(source.url, self.url)

    def _not_found(self) -> StorageError:
        return StorageError(f"{self} does not exist. Check the address.")

    def expect_size(self, size: int) -> None:
        found = (self.info() or {}).get("size")
        if found != size:
            raise StorageError(f"{self} was written with {size} bytes and has {found}. Check the storage.")

    @RETRY_POLICY.retry
    def remove(self) -> None:
        """Deletes the file, or the folder with all that it holds. Of a link, only the link goes."""
        with suppress(FileNotFoundError), storage_errors("delete", self.url):
            if not self.is_local:
                # fsspec's recursive rm would read [ and * in a name as a pattern.
                for path in self._objects():
                    self._fs.rm_file(path)
            elif os.path.isdir(self.url) and not self.is_link:
                shutil.rmtree(self.url)
            elif os.path.lexists(self.url):
                os.unlink(self.url)

    @RETRY_POLICY.retry
    def move(self, target: "Location") -> None:
        with storage_errors("move", self.url):
            if self.is_local:
                os.makedirs(target.parent.url, exist_ok=True)
                os.rename(self.url, target.url)
                return
            prefix = self._fs._strip_protocol(self.url)
            objects = self._objects()
            for path in sorted(objects.keys() - _folder_markers(objects)):
                self._fs.cp_file(path, target.url + path.removeprefix(prefix))
        self.remove()

    @RETRY_POLICY.retry
    def abort_uploads(self, before: "Location") -> None:
        """Frees the parts of the unfinished uploads below this folder that are older than the file `before`.

        Only S3 would keep them for ever.
        """
        if store_of(self._protocol) is S3 and (details := before.info()):
            with storage_errors("abort the unfinished uploads in", self.url):
                self._fs.abort_uploads(self.url, details["LastModified"])


def without_markers(listing: Listing) -> list[str]:
    """Drops the folder markers: the objects by which tools make a folder appear in a store that has no folders."""
    markers = _folder_markers(listing)
    for path, details in listing.items():
        # With neither content nor an extension, it marks an empty folder, or is a `.keep` that holds one open.
        is_placeholder = details.get("size") == 0 and not posixpath.splitext(path)[1]
        if is_placeholder or path.endswith(_HADOOP_SUFFIX):
            markers.add(path)
    return [path for path, details in listing.items() if details["type"] == "directory" or path not in markers]


def _folder_markers(listing: Listing) -> set[str]:
    """Finds what stands for a folder: `a/` as consoles write it, and an empty `a` beside `a/b` as mounts do."""
    parents = set()
    for path in listing:
        parent = path.rpartition("/")[0]
        while parent and parent not in parents:
            parents.add(parent)
            parent = parent.rpartition("/")[0]
    return {path for path in listing if path.endswith("/") or (path in parents and listing[path].get("size") == 0)}
