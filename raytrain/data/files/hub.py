"""Turns the address of a dataset on the Hugging Face hub into those of one split's files, at one commit."""

import posixpath
import re
from collections import Counter
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from raytrain.config.section import SettingError, suggestion
from raytrain.storage.compression import COMPRESSIONS
from raytrain.storage.filesystems import storage_errors
from raytrain.storage.location import Location
from raytrain.storage.retries import RETRY_POLICY

HUB = "hf://"
_ADDRESS = re.compile(
    r"hf://(?:datasets/)?+(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/\w+/[^/#]+|[^/#]+))?"
    r"(?:/(?P<path>[^#]*))?(?:#(?P<choices>.*))?"
)
_SPLIT_NAMES = {"valid": ("validation", "valid", "val", "dev")}
_NOT_DATA = re.compile(r"\..*|readme.*|licen[cs]e.*|dataset_(infos?|dict)\.json|.*\.(md|py)", re.IGNORECASE)
_TIMEOUT_SECONDS = 30


class HubFiles(NamedTuple):
    """These are a split's files in one commit of a repository."""

    root: Location
    patterns: list[str]
    """Paths, folders or globs below the root. With none, nothing tells the split's files from the others."""


def hub_files(split: str, address: str) -> HubFiles:
    """An address without a path takes the files that the dataset's card gives to the split."""
    parts = _ADDRESS.fullmatch(address)
    choices = dict(parse_qsl(parts["choices"] or "", keep_blank_values=True)) if parts else {}
    if not parts or choices.keys() - {"config", "split"} or (choices and parts["path"]):
        raise SettingError(
            split, f"cannot be {address}. Write hf://datasets/OWNER/NAME, and then /PATH or #config=NAME&split=NAME."
        )
    info = _dataset_info(address, parts["repository"], unquote(parts["revision"] or "main"))
    root = Location(f"{HUB}datasets/{parts['repository']}@{info.sha}")
    if parts["path"]:
        return HubFiles(root, [parts["path"]])
    configs = {str(each.get("config_name", "default")): each for each in (info.card_data or {}).get("configs") or ()}
    if not configs and choices:
        raise SettingError(split, f"is {address}, whose card lists no configs or splits. Name its files by a /PATH.")
    if not configs:
        return HubFiles(root, [])
    config = _chosen_config(split, address, configs, choices.get("config"))
    folder = config.get("data_dir") or ""
    by_split = _patterns_by_split(config.get("data_files") or "")
    wanted = [choices["split"]] if "split" in choices else _SPLIT_NAMES.get(split, [split])
    if (name := next((name for name in wanted if name in by_split), None)) is None:
        problem = f"is {address}, whose splits are {', '.join(by_split)}"
        raise SettingError(split, f"{problem}. Choose one with #split=NAME at its end.")
    return HubFiles(root, [posixpath.join(folder, pattern) for pattern in by_split[name]])


def data_among(files: list[Location]) -> list[Location]:
    """Of a whole repository, the files of the commonest format, apart from those that only describe it."""
    candidates = [file for file in files if not _NOT_DATA.fullmatch(file.name)]
    commonest = [suffix for suffix, _ in Counter(map(_format_suffix, candidates)).most_common(1)]
    return [file for file in candidates if _format_suffix(file) in commonest]


def _format_suffix(file: Location) -> str:
    stem, suffix = posixpath.splitext(file.name.lower())
    return posixpath.splitext(stem)[1] if suffix in COMPRESSIONS else suffix


@RETRY_POLICY.retry
def _dataset_info(address: str, repository: str, revision: str) -> Any:
    from huggingface_hub import HfApi

    with storage_errors("list", address):
        return HfApi().dataset_info(repository, revision=revision, expand=["sha", "cardData"], timeout=_TIMEOUT_SECONDS)


def _chosen_config(split: str, address: str, configs: dict[str, Any], name: str | None) -> dict[str, Any]:
    if name is None:
        defaults = [key for key, each in configs.items() if each.get("default") or key == "default"]
        if len(configs) > 1 and not defaults:
            problem = f"is {address}, whose configs are {', '.join(list(configs)[:20])}"
            raise SettingError(split, f"{problem}. Choose one with #config=NAME at its end.")
        name = (defaults or list(configs))[0]
    if name not in configs:
        raise SettingError(split, f"names the config {name!r}, which the dataset lacks. {suggestion(name, configs)}")
    return dict(configs[name])


def _patterns_by_split(data_files: str | list[Any]) -> dict[str, list[str]]:
    """A card gives a pattern, a list of them, or a list of splits with one or several each. The first two are train."""
    patterns: dict[str, list[str]] = {}
    for entry in [data_files] if isinstance(data_files, str) else data_files:
        split, path = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        patterns.setdefault(str(split), []).extend([path] if isinstance(path, str) else path)
    return patterns
