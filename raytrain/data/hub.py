"""The files of a Hugging Face model, by its name on the hub or its folder."""

import os
from pathlib import Path

from raytrain.errors import InputError
from raytrain.storage.location import Location


def name_and_revision(model: str) -> tuple[str, str | None]:
    if os.path.isdir(folder := os.path.expanduser(model)):
        return folder, None
    name, _, revision = model.partition("@")
    return name, revision or None


def model_file(model: str, file: str) -> bytes | None:
    """None if the model has no such file."""
    name, revision = name_and_revision(model)
    if os.path.isdir(name) or "://" in name:
        return (Location.of(name) / file).read()
    from huggingface_hub import errors, hf_hub_download, utils

    utils.logging.set_verbosity_error()
    try:
        return Path(hf_hub_download(name, file, revision=revision)).read_bytes()
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The hub's errors, its HTTP client's and the disk's share no base class.
        if isinstance(error, errors.LocalEntryNotFoundError) and _is_cached(name, revision):
            return None
        raise unreachable(model, error) from None


def unreachable(model: str, error: Exception) -> InputError:
    reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return InputError(
        f"{model} is not a folder here, and the Hugging Face hub does not give it: {reason}. "
        "Check the name, the network and HF_TOKEN."
    )


def _is_cached(name: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return any(
        isinstance(try_to_load_from_cache(name, file, revision=revision), str)
        for file in ("config.json", "tokenizer.json")
    )
