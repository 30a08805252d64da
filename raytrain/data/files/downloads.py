"""Web addresses are downloaded once for each machine, and again only if the server has another version."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from raytrain.config.section import SettingError
from raytrain.data.prepared.shards import file_sha256
from raytrain.errors import InputError
from raytrain.storage.cache_folder import cache_folder
from raytrain.storage.filesystems import explained
from raytrain.storage.location import Location

_SECONDS_BETWEEN_NOTES = 3


def cached_download(location: Location, version: Any, sha256: str | None, note: Callable[[str], None]) -> Path:
    folder = cache_folder() / "downloads"
    path = folder / (sha256 or hashlib.sha256(json.dumps([location.url, version]).encode()).hexdigest())
    with explained("keep a download in", str(folder)):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or (sha256 and file_sha256(path) != sha256):
                note(f"Downloading {location}...")
                draft = path.with_suffix(".partial")
                try:
                    location.download(draft, _progress(note))
                    require_digest(draft, sha256, str(location))
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)
    return path


def require_digest(path: Path, sha256: str | None, name: str) -> None:
    if sha256 and (found := file_sha256(path)) != sha256:
        raise InputError(f"{name} has the SHA-256 {found}, not {sha256}. If you trust the new file, change #sha256=.")


def _progress(note: Callable[[str], None]) -> Callable[[int, int | None], None]:
    due = time.monotonic() + _SECONDS_BETWEEN_NOTES

    def show(done: int, size: int | None) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _SECONDS_BETWEEN_NOTES
            note(f"Downloaded {done / 1e6:,.0f}{f' of {size / 1e6:,.0f}' if size else ''} MB.")

    return show


def name_and_revision(model: str) -> tuple[str, str | None]:
    if os.path.isdir(folder := os.path.expanduser(model)):
        return folder, None
    name, _, revision = model.partition("@")
    return name, revision or None


def model_file(model: str, file: str) -> bytes | None:
    """None only if the model is known to have no such file. A hub that cannot say is an error."""
    name, revision = name_and_revision(model)
    if os.path.isdir(name) or "://" in name:
        return (Location.of(name) / file).read()
    from huggingface_hub import errors, hf_hub_download, snapshot_download, utils
    from huggingface_hub.utils.tqdm import disable_progress_bars

    utils.logging.set_verbosity_error()
    try:
        return Path(hf_hub_download(name, file, revision=revision)).read_bytes()
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The hub's errors, its HTTP client's and the disk's share no base class.
        if isinstance(cause := error.__cause__, errors.HfHubHTTPError) and cause.response.status_code == 404:
            # A mirror's bare 404 does not say what is missing. This caches the list of the model's files, which does.
            with contextlib.suppress(Exception), disable_progress_bars():
                snapshot_download(name, revision=revision, allow_patterns=[file])
        if isinstance(error, errors.LocalEntryNotFoundError) and _is_known_absent(name, revision, file):
            return None
        raise unreachable(model, error, f"its {file}") from None


def json_file(model: str, file: str) -> dict[str, Any]:
    """Empty if the model has no such file. A fault is laid at the key `name`."""
    try:
        return dict(json.loads(model_file(model, file) or "{}"))
    except InputError as error:
        raise SettingError("name", f"cannot be loaded. {error}") from None
    except (ValueError, TypeError):
        raise SettingError("name", f"is {model}, whose {file} is damaged. Download or save it again.") from None


def unreachable(model: str, error: Exception, what: str = "it") -> InputError:
    reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    if os.path.isdir(os.path.expanduser(model)):
        return InputError(f"{model} cannot be read: {reason}. Download or save it again.")
    return InputError(
        f"{model} is not a folder here, and the Hugging Face hub does not give {what}: {reason}. "
        "Check the name, the network and HF_TOKEN."
    )


def _is_known_absent(name: str, revision: str | None, file: str) -> bool:
    """The cache notes each file that the hub said it lacks, and a whole model comes with the list of its files."""
    from huggingface_hub import _CACHED_NO_EXIST, errors, get_cached_repo_tree, try_to_load_from_cache

    if try_to_load_from_cache(name, file, revision=revision) is _CACHED_NO_EXIST:
        return True
    try:
        return all(each.path != file for each in get_cached_repo_tree(name, revision=revision))
    except errors.CachedRepoTreeNotFoundError:
        return False
