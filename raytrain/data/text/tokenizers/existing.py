"""Finds the tokenizer that `data.tokenizer` names: a file, a model's folder or name, or a run."""

import json
from typing import Any

from raytrain.config.data import FITTED_TOKENIZERS, TokenSettings
from raytrain.config.section import SettingError, suggestion
from raytrain.data.files.downloads import model_file
from raytrain.data.files.sources import Source
from raytrain.data.prepared.schema import SCHEMA_FILE, parse_schema
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.tokenizers.subword import SubwordTokenizer
from raytrain.errors import InputError
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def existing_tokenizer(settings: TokenSettings) -> Tokenizer:
    name, location = settings.tokenizer, Location.of(settings.tokenizer)
    if not name.lower().endswith(".json") and (run := RunFolder(location)).record():
        schema = parse_schema(run.checkpoints.choose("latest", lambda _: None, SCHEMA_FILE.__eq__).files[SCHEMA_FILE])
        if not isinstance(schema, Tokenizer):
            raise SettingError("tokenizer", f"names the run {run}, which was not trained on text. Name another.")
        return schema
    if name.isalpha() and not location.info():  # A slip of the pen should not wait for the hub.
        advice = suggestion(name[:4], FITTED_TOKENIZERS)
        if advice.startswith("Did"):
            raise SettingError("tokenizer", f"cannot be {name!r}. {advice}")
    is_file = name.lower().endswith(".json")
    try:
        content = location.read() if is_file else model_file(name, "tokenizer.json")
        settings_file = (
            (location.parent / "tokenizer_config.json").read() if is_file else model_file(name, "tokenizer_config.json")
        )
    except InputError as error:
        hint = "" if "/" in name else f" {suggestion(name, FITTED_TOKENIZERS)}"
        raise SettingError("tokenizer", f"cannot be {name!r}. {error}{hint}") from None
    if content is None:
        problem = (
            "does not exist. Correct the path" if is_file else "has no tokenizer.json. Save one with save_pretrained"
        )
        raise SettingError("tokenizer", f"names {name}, which {problem}.")
    try:
        definition, described = json.loads(content), json.loads(settings_file or "{}")
        return SubwordTokenizer(definition, settings.end_token or _end_token(definition, described))
    except KeyError as error:
        if settings.end_token not in error.args:
            raise SettingError("tokenizer", f"names {name}, which is not a tokenizer.json. Name that file.") from None
        raise SettingError(
            "end_token", f"cannot be {error}: {name} has no such token. Name one, or unset it."
        ) from None
    except SettingError:
        raise
    except Exception as error:  # The library raises the bare class.
        raise SettingError(
            "tokenizer", f"names {name}, which cannot be read: {error}. Name a tokenizer.json."
        ) from None


def tokenizer_files(settings: TokenSettings, _: list[Source]) -> list[Source]:
    """The files that the tokenizer is read from, unless they are on the hub."""
    if settings.tokenizer in FITTED_TOKENIZERS:
        return []
    location = Location.of(settings.tokenizer)
    folder = location.parent if settings.tokenizer.lower().endswith(".json") else location
    names = ("run.json", "tokenizer.json") if folder == location else (location.name,)
    files = (folder / name for name in (*names, "tokenizer_config.json"))
    return [Source(file, file.name) for file in files if file.info()]


def _end_token(definition: dict[str, Any], described: dict[str, Any]) -> str:
    added = [token["content"] for token in definition["added_tokens"]]
    named = [
        each["content"] if isinstance(each, dict) else each for each in map(described.get, ("eos_token", "sep_token"))
    ]
    for token in (*named, *_USUAL_ENDS):
        if token in added or (isinstance(definition["model"]["vocab"], dict) and token in definition["model"]["vocab"]):
            return str(token)
    raise SettingError(
        "end_token", f"must say which token ends a document. Its special ones: {', '.join(added[:20]) or 'none'}."
    )
