"""Downloads into the machine's cache: single files under a lock, and the files of models on the Hugging Face hub."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from raytrain.config.section import SettingError
from raytrain.data.notes import Note, throttled
from raytrain.errors import InputError
from raytrain.storage.disk import cache_folder
from raytrain.storage.filesystems import storage_errors
from raytrain.storage.location import Location

LOCK_POLL_SECONDS = 0.005
_SECONDS_BETWEEN_NOTES = 3


class ChecksumError(InputError):
    """A file does not have the SHA-256 that it should."""


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_sha256(path: Path, sha256: str | None, name: str) -> None:
    if not sha256:
        return
    if (found := file_sha256(path)) != sha256:
        raise ChecksumError(
            f"{name} has the SHA-256 {found}, not {sha256}. If you trust the new file, change #sha256=."
        )


def cached_download(remote: Location, version: Any, sha256: str | None, note: Note) -> Path:
    """Downloads a file once for each machine, and again only if the server has another `version` of it."""
    folder = cache_folder() / "downloads"
    path = folder / (sha256 or hashlib.sha256(json.dumps([remote.url, version]).encode()).hexdigest())
    with storage_errors("keep a download in", str(folder)):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")).acquire(poll_interval=LOCK_POLL_SECONDS):
            if not path.exists() or (sha256 and file_sha256(path) != sha256):
                note(f"Downloading {remote}...")
                with drafted(path) as draft:
                    download_checked(remote, sha256, draft, note)
    return path


def download_checked(remote: Location, sha256: str | None, path: Path, note: Note = lambda _: None) -> None:
    show = throttled(note, _SECONDS_BETWEEN_NOTES)

    def progress(done: int, size: int | None) -> None:
        total = f" of {size / 1e6:,.0f}" if size else ""
        show(f"Downloaded {done / 1e6:,.0f}{total} MB.")

    remote.download(path, progress)
    require_sha256(path, sha256, str(remote))


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Gives a path to write, which becomes `path` if the block succeeds. The caller holds the lock of both."""
    draft = path.with_suffix(".partial")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def name_and_revision(model: str) -> tuple[str, str | None]:
    """Splits a model's `name@revision`. A folder has no revision, even with an @ in its name."""
    folder = os.path.expanduser(model)
    if os.path.isdir(folder):
        return folder, None
    name, _, revision = model.partition("@")
    return name, revision or None


def model_file(model: str, file: str) -> bytes | None:
    location = locate_model_file(model, file)
    return location.read() if location else None


def locate_model_file(model: str, file: str) -> Location | None:
    """Finds one file of a model in its folder, or downloads it from the hub.

    Returns None only if the model is known to have no such file. A hub that cannot say is an error.
    """
    name, revision = name_and_revision(model)
    if os.path.isdir(name) or "://" in name:
        location = Location.of(name) / file
        return location if location.info() else None
    from huggingface_hub import errors, hf_hub_download, snapshot_download, utils
    from huggingface_hub.utils.tqdm import disable_progress_bars

    utils.logging.set_verbosity_error()
    try:
        return Location.of(hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The hub's errors, its HTTP client's and the disk's share no base class.
        cause = error.__cause__
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            # A mirror's bare 404 does not say what is missing. This caches the list of the model's files, which does.
            with contextlib.suppress(Exception), disable_progress_bars():
                snapshot_download(name, revision=revision, allow_patterns=[file])
        if isinstance(error, errors.LocalEntryNotFoundError) and _is_known_absent(name, revision, file):
            return None
        raise unreachable(model, error, f"its {file}") from None


def json_file(model: str, file: str) -> dict[str, Any]:
    """Parses one JSON file of a model, or gives {} if there is none. A failure is reported under the setting `name`."""
    try:
        return dict(json.loads(model_file(model, file) or "{}"))
    except InputError as error:
        raise SettingError("name", f"cannot be loaded. {error}") from None
    except (ValueError, TypeError):
        raise SettingError("name", f"is {model}, whose {file} is damaged. Download or save it again.") from None


def unreachable(model: str, error: Exception, what: str = "it") -> InputError:
    """The error for a model that a library could not load, with the first sentence of the library's reason."""
    if _is_gated(error):
        return InputError(
            f"{model} is a gated model. Ask for access at https://huggingface.co/{name_and_revision(model)[0]}, and "
            "then run `hf auth login`, or set HF_TOKEN to a token of that account."
        )
    first_line = str(error).strip().partition("\n")[0]
    reason = first_line.partition(". ")[0].rstrip(".")
    if os.path.isdir(os.path.expanduser(model)):
        return InputError(f"{model} cannot be read: {reason}. Download or save it again.")
    return InputError(
        f"{model} is not a folder here, and the Hugging Face hub does not give {what}: {reason}. "
        "Check the name, the network and HF_TOKEN."
    )


def _is_gated(error: BaseException | None) -> bool:
    from huggingface_hub.errors import GatedRepoError

    return error is not None and (isinstance(error, GatedRepoError) or _is_gated(error.__cause__))


def _is_known_absent(name: str, revision: str | None, file: str) -> bool:
    """Asks the hub's cache, which records each file that the hub lacked, and lists the files of a whole model."""
    from huggingface_hub import _CACHED_NO_EXIST, errors, get_cached_repo_tree, try_to_load_from_cache

    if try_to_load_from_cache(name, file, revision=revision) is _CACHED_NO_EXIST:
        return True
    try:
        return all(entry.path != file for entry in get_cached_repo_tree(name, revision=revision))
    except errors.CachedRepoTreeNotFoundError:
        return False
