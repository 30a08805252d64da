"""Folder markers: the objects by which tools make a folder appear in a store that has none. They are not files."""

import posixpath
from collections.abc import Mapping
from typing import Any

Listing = Mapping[str, Mapping[str, Any]]
"""fsspec's details, by path."""

HADOOP_SUFFIX = "_$folder$"


def folders_in(listing: Listing) -> set[str]:
    """The paths that stand for a folder: `a/` as consoles write it, and an empty `a` beside `a/b` as mounts do."""
    parents = set()
    for path in listing:
        while (path := path.rpartition("/")[0]) and path not in parents:
            parents.add(path)
    return {path for path in listing if path.endswith("/") or (path in parents and _is_empty(listing[path]))}


def without_markers(listing: Listing) -> list[str]:
    folders = folders_in(listing)
    return [
        path
        for path, details in listing.items()
        if details["type"] == "directory" or not (path in folders or _is_placeholder(path, details))
    ]


def _is_placeholder(path: str, details: Mapping[str, Any]) -> bool:
    """With neither content nor an extension, it is an empty folder's marker, or a `.keep` that holds one open."""
    return path.endswith(HADOOP_SUFFIX) or (_is_empty(details) and not posixpath.splitext(path)[1])


def _is_empty(details: Mapping[str, Any]) -> bool:
    return details.get("size") == 0
