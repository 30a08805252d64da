"""Finds the tokenizer that `data.tokenizer` names: a file, a model's folder or name, or a run."""

import difflib
import json
from typing import Any

from raytrain.config.data import FITTED_TOKENIZERS, TokenSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.files.downloads import model_file
from raytrain.data.files.sources import Source
from raytrain.data.prepared.schema import SCHEMA_FILE, parse_schema
from raytrain.data.text.tokenizers.base import Tokenizer, tokenizer_of
from raytrain.data.text.tokenizers.subword import MissingTokenError, SubwordTokenizer
from raytrain.errors import InputError
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location

_CONFIG_FILE = "tokenizer_config.json"
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def existing_tokenizer(name: str, end_token: str | None = None) -> Tokenizer:
    location = Location.of(name)
    run = RunFolder(location)
    if not _is_file(name) and run.record():
        return _from_run(run)
    if name.isalpha() and not location.info():  # A typo should not wait for the hub.
        close = difflib.get_close_matches(name[:4].lower(), FITTED_TOKENIZERS, n=1, cutoff=0.7)
        if close:
            raise SettingError("tokenizer", f"cannot be {name!r}. Did you mean {close[0]}?")
    content, config = _read_files(name)
    try:
        definition = json.loads(content)
        described = json.loads(config or "{}")
        return SubwordTokenizer(definition, end_token or _end_token(definition, described))
    except MissingTokenError:
        problem = f"cannot be {end_token!r}: {name} has no such token. Name one, or unset it."
        raise SettingError("end_token", problem) from None
    except KeyError:
        raise SettingError("tokenizer", f"names {name}, which is not a tokenizer.json. Name that file.") from None
    except SettingError:
        raise
    except Exception as error:  # The library raises the bare class.
        problem = f"names {name}, which cannot be read: {error}. Name a tokenizer.json."
        raise SettingError("tokenizer", problem) from None


def tokenizer_files(settings: TokenSettings, _: list[Source]) -> list[Source]:
    """The files that the tokenizer is read from, unless they are on the hub."""
    return files_of(settings.tokenizer)


def files_of(tokenizer: str, *others: str) -> list[Source]:
    """The files that exist of a tokenizer's own, and of the `others` in its folder."""
    if tokenizer in FITTED_TOKENIZERS:
        return []
    location = Location.of(tokenizer)
    if _is_file(tokenizer):
        files = [location, location.parent / _CONFIG_FILE]
    else:
        files = [location / name for name in ("run.json", "tokenizer.json", _CONFIG_FILE, *others)]
    return [Source(file, file.name) for file in files if file.info()]


def _is_file(name: str) -> bool:
    return name.lower().endswith(".json")


def _from_run(run: RunFolder) -> Tokenizer:
    checkpoint = run.checkpoints.choose("latest", lambda _: None, lambda file: file == SCHEMA_FILE)
    schema = parse_schema(checkpoint.files[SCHEMA_FILE])
    if (tokenizer := tokenizer_of(schema)) is None:
        raise SettingError("tokenizer", f"names the run {run}, which was not trained on text. Name another.")
    return tokenizer


def _read_files(name: str) -> tuple[bytes, bytes | None]:
    """Reads the tokenizer.json of a file's or a model's name, and the config beside it if there is one."""
    try:
        if _is_file(name):
            location = Location.of(name)
            content = location.read()
            config = (location.parent / _CONFIG_FILE).read()
            if_absent = "does not exist. Correct the path"
        else:
            content = model_file(name, "tokenizer.json")
            config = model_file(name, _CONFIG_FILE)
            if_absent = "has no tokenizer.json. Save one with save_pretrained"
    except InputError as error:
        hint = "" if "/" in name else f" {suggestion(name, FITTED_TOKENIZERS)}"
        raise SettingError("tokenizer", f"cannot be {name!r}. {error}{hint}") from None
    if content is None:
        raise SettingError("tokenizer", f"names {name}, which {if_absent}.")
    return content, config


def _end_token(definition: dict[str, Any], described: dict[str, Any]) -> str:
    """The token that the config names to end a text, or else the first usual one that the vocabulary has."""
    added = [token["content"] for token in definition["added_tokens"]]
    for token in (described.get("eos_token"), described.get("sep_token"), *_USUAL_ENDS):
        if isinstance(token, dict):
            token = token["content"]
        if token in added or (isinstance(definition["model"]["vocab"], dict) and token in definition["model"]["vocab"]):
            return str(token)
    raise SettingError(
        "end_token", f"must say which token ends a document. Its special ones: {', '.join(added[:20]) or 'none'}."
    )
